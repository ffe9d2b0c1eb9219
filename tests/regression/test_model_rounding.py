"""The models' tolerances follow the data's rounding, whatever its units and offset."""

from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import anysolve
from anysolve.regression.data import read
from anysolve.regression.models.leave_one_out import leave_one_out
from anysolve.regression.models.ridge_grid import Grid
from anysolve.sklearn import RidgeCV


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("rows", [10, 4, 60])
def test_gls_refuses_a_singular_covariance(lib, rng, rows, dtype):
    X, y = lib(rng.standard_normal(rows)), lib(rng.standard_normal(rows))
    for _ in range(20):
        units = 10 ** rng.uniform(-6, 6, (rows, 1))
        cov = np.cov(units * rng.standard_normal((rows, rows)), dtype=dtype)
        with pytest.raises(anysolve.NotPositiveDefiniteError, match="error_cov"):
            anysolve.fit_gls(X, y, lib(cov))


@pytest.mark.float64
def test_gls_takes_an_ill_conditioned_covariance_in_any_units(lib, rng):
    X, y, units = rng.standard_normal(40), rng.standard_normal(40), np.logspace(-9, 9, 40)
    correlation = (1 - 1e-8) ** np.abs(np.subtract.outer(np.arange(40), np.arange(40)))
    cov = correlation * np.outer(units, units)
    found = anysolve.fit_gls(lib(X * units), lib(y * units), lib(cov), intercept=False)
    assert_allclose(lib.host(found.params), sm.GLS(y, X, sigma=correlation).fit().params, rtol=1e-5)


MODELS = {
    "fgls": anysolve.fit_fgls,
    "huber": anysolve.fit_robust,
    "bisquare": partial(anysolve.fit_robust, loss="bisquare"),
    "expectile": partial(anysolve.fit_expectile, share=0.8),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("dtype", "offset"), [("f4", 1e5), ("f4", 4e6), ("f8", 1e13), ("i8", 1e9)])
def test_an_offset_in_the_targets_changes_no_error(lib, rng, name, dtype, offset):
    if dtype != "f4" and not lib.has_float64:
        pytest.skip("float32 cannot hold these targets")
    X = rng.uniform(0, 4, (200, 1)).astype("f8" if dtype == "f8" else "f4")
    y = (offset + X[:, 0] + 0.02 * np.exp(1.3 * X[:, 0]) * rng.standard_normal(200)).astype(dtype)
    found, expected = MODELS[name](lib(X), lib(y)), MODELS[name](X, y.astype(float) - offset)
    rtol = 1e-4 if lib.has_float64 else 3e-3
    assert_allclose(lib.host(found.stderr), expected.stderr, rtol=rtol)
    assert_allclose(lib.host(found.params), expected.params + np.array([offset, 0]), rtol=rtol)


@pytest.mark.parametrize("offset", [1e6, 0.1])
def test_an_exact_robust_fit_with_an_offset_keeps_its_rows(lib, offset):
    x = np.arange(31.0) ** 2
    y = offset + 3 * x + 500 * (x == 25)
    rows = anysolve.fit_robust(lib(x), lib(y), loss="bisquare").diagnose(lib(x), lib(y))
    assert (lib.host(rows.weights) < 0.1).nonzero()[0].tolist() == [5]


def exact_residuals(X, y, w, ridge, intercept):
    """Each row's residual in the fit of the others, in rational arithmetic."""
    exact = np.vectorize(Fraction, otypes=[object])
    A, y, w = exact(np.c_[np.ones((len(y), int(intercept))), X]), exact(y), exact(w)
    n, residuals = A.shape[1], []
    penalty = exact(np.diag(ridge * (np.arange(n) >= intercept)))
    for i in range(len(y)):
        weighted = np.delete(A.T * w, i, axis=1)
        system = weighted @ np.delete(np.c_[A, y], i, axis=0)
        system[:, :n] += penalty
        for j in range(n):
            row = system[j] / system[j, j]
            system -= np.outer(system[:, j], row)
            system[j] = row
        residuals.append(float(y[i] - A[i] @ system[:, n]))
    return np.array(residuals)


RIDGES = np.array([1e-6, 1e-2, 1, 1e3])


@pytest.mark.parametrize("shape", [(20, 3), (7, 4), (5, 6)])
@pytest.mark.parametrize("cause", ["a spike", "two spikes", "a stiff weight"])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.slow("jax")
def test_leave_one_out_at_leverage_near_one(lib, rng, shape, cause, intercept):
    if cause == "two spikes" and not lib.has_float64:
        pytest.skip("the refits are past float32's reach, and warn of it")
    X, w = rng.standard_normal(shape).astype("f4").astype(float), np.ones(shape[0])
    y = (X[:, 0] + rng.standard_normal(shape[0])).astype("f4").astype(float)
    if cause == "a stiff weight":
        w[3] = 2.0**50
    else:
        X[:, -1] = 1e6 * (np.arange(shape[0]) == 3)
        X[1, -2] = 2.0**36 if cause == "two spikes" else X[1, -2]
    expected = np.array([exact_residuals(X, y, w, ridge, intercept) for ridge in RIDGES]).T
    weights = lib(w) if cause == "a stiff weight" else None
    data, rtol = read(lib(X), lib(y), weights), 1e-5 if lib.has_float64 else 2e-2
    with lib.computing():
        each = leave_one_out(data, Grid(lib(RIDGES), intercept), keep=True)
    assert_allclose(lib.host(each)[:, 0], expected, rtol=rtol, atol=rtol)
    with lib.computing():
        sums = leave_one_out(data, Grid(lib(RIDGES), intercept))
    assert_allclose(lib.host(sums)[0, 0], w @ expected**2, rtol=rtol)


@pytest.mark.slow("jax")
def test_each_member_and_the_estimator_choose_what_refitting_picks(lib, rng):
    X, y = rng.standard_normal((3, 20, 3)), rng.standard_normal((3, 20))
    X[:2, :, -1], y = 1e6 * np.eye(20)[[3, 11]], 0.3 * y + X[..., 0]
    errors = [
        [np.sum(exact_residuals(*member, np.ones(20), ridge, True) ** 2) for ridge in RIDGES]
        for member in zip(X, y, strict=True)
    ]
    best = RIDGES[np.argmin(errors, axis=1)]
    assert_allclose(lib.host(anysolve.fit_ridge_cv(lib(X), lib(y), RIDGES).ridge), best)
    estimator = RidgeCV(RIDGES).fit(lib(X[0]), y[0])
    assert_allclose(
        [estimator.alpha_, estimator.best_score_], [best[0], -min(errors[0]) / 20], 1e-4
    )


@pytest.mark.float64
@pytest.mark.parametrize("far", [1e4, 1e3])
def test_float32_coefficients_leave_no_rounding_in_a_row_of_high_leverage(lib, far):
    rng = np.random.default_rng(1)
    X = rng.standard_normal((400, 16)).astype(np.float32)
    X[1] *= far
    y = (X @ rng.standard_normal(16) + rng.standard_normal(400)).astype(np.float32)
    Q, R = np.linalg.qr(np.c_[np.ones(400), X.astype(float)])
    residuals, gaps = y - Q @ (Q.T @ y), 1 - np.sum(Q * Q, axis=1)
    found = anysolve.fit(lib(X), lib(y), cov_type="HC3")
    expected = np.linalg.norm(np.linalg.solve(R, Q.T * (residuals / gaps)), axis=1)
    np.testing.assert_allclose(lib.host(found.stderr), expected, rtol=1e-4)
    distances = (residuals / gaps) ** 2 * (1 - gaps) / (17 * np.sum(residuals**2) / 383)
    found = anysolve.fit(lib(X), lib(y)).diagnose(lib(X), lib(y)).cooks_distance
    np.testing.assert_allclose(lib.host(found), distances, rtol=1e-3)


def test_a_robust_fit_settles_on_columns_that_are_dependent_to_float32():
    rng = np.random.default_rng(2)
    X = rng.standard_normal((1500, 3))
    X = (X - X.mean(axis=1, keepdims=True)) / X.std(axis=1, keepdims=True)
    y, w = X @ [1, 2, 4] + 0.03 * rng.standard_normal(1500), np.exp(3 * rng.standard_normal(1500))
    with pytest.warns(anysolve.CollinearityWarning):
        found = anysolve.fit_robust(np.float32(X), np.float32(y), weights=np.float32(w))
    expected = anysolve.fit_robust(X[:, :2], y, weights=w).predict(X[:, :2])
    np.testing.assert_allclose(found.predict(X), expected, atol=1e-5)
