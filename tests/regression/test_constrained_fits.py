"""`fit` with bounds and equalities, against plain fits of the reparametrised model."""

import pickle

import numpy as np
import pytest
from helpers import close, dummy_trap, quiet_fit, sample
from numpy.testing import assert_allclose
from scipy.optimize import nnls

import anysolve
from anysolve import InferenceError, fit

#: β₂ = 1 - β₀ - β₁, as a map from the intercept, β₀ and β₁.
SUBSTITUTION = np.vstack([np.eye(3), [0, -1, -1]])


def test_bounds_leave_the_intercept_free(lib, rng):
    X, y = sample(rng)
    y = y - 2 * X[:, 1] - 50
    found, slopes = fit(lib(X), lib(y), bounds=(0, None)), nnls(X - X.mean(0), y - y.mean())[0]
    close(lib, found.params, [y.mean() - X.mean(0) @ slopes, *slopes])
    close(lib, found.predict(lib(X)), y.mean() + (X - X.mean(0)) @ slopes)
    with pytest.raises(InferenceError, match="bounded fit"):
        _ = found.stderr
    assert "No inference" in str(found.summary())


def test_an_offset_costs_no_digits(rng):
    X, y = rng.integers(0, 9, (40, 3)).astype(float), rng.integers(0, 9, 40).astype(float)
    options = {"bounds": (0, 0.35), "equality": ([1, 1, 1], 1)}
    near, far = fit(X, y, **options), fit(X + 1e10, y + 1e10, **options)
    assert_allclose(far.coef, near.coef, rtol=1e-14)
    assert_allclose(far.predict(X + 1e10) - 1e10, near.predict(X), atol=4e-6)


@pytest.mark.parametrize("cov_type", ["classical", "HC3", "cluster"])
def test_equalities_give_the_inference_of_the_substituted_model(lib, rng, cov_type):
    (X, y), weights = sample(rng), rng.uniform(0.5, 2, 60)
    options = {
        "cov_type": cov_type,
        "clusters": np.arange(60) % 9 if cov_type == "cluster" else None,
    }
    found = fit(lib(X), lib(y), weights=lib(weights), equality=([1, 1, 1], 1), **options)
    plain = fit(X[:, :2] - X[:, 2:], y - X[:, 2], weights=weights, **options)
    close(lib, found.params, SUBSTITUTION @ plain.params + [0, 0, 0, 1])
    close(lib, found.covariance, SUBSTITUTION @ plain.covariance @ SUBSTITUTION.T)
    for figure in ("df_resid", "sigma", "aic"):
        close(lib, getattr(found, figure), getattr(plain, figure))
    close(lib, found.pvalues[:3], plain.pvalues)
    close(lib, found.wald_test(np.eye(4)[1:3]).pvalue, plain.wald_test(np.eye(3)[1:]).pvalue)
    if lib.name == "jax":  # which would compile every further step
        return
    leverage = plain.diagnose(X[:, :2] - X[:, 2:], y - X[:, 2], weights=weights).leverage
    close(lib, found.diagnose(lib(X), lib(y), weights=lib(weights)).leverage, leverage)
    with pytest.raises(InferenceError, match="rule out that all slopes are zero"):
        _ = found.fvalue


def test_what_equalities_fix_has_no_test(rng):
    X, y = sample(rng, n=4)
    found = fit(X, y, equality=([[0.3, 0.7, 0.1, 0], [0, 0, 0, 1]], [0, 2]))
    assert found.stderr[4] == 0 and np.isnan(found.pvalues[4]) and found.coef[3] == 2
    assert np.isnan(found.contrast([0, 0.3, 0.7, 0.1, 0]).pvalue)
    assert np.isnan(found.wald_test(np.eye(5)[1:4]).pvalue)
    assert "x3" in str(found.summary())


@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
def test_effects_that_sum_to_zero(rng, cov_type):
    X, y = dummy_trap(rng, 50)[:, 1:], rng.standard_normal(50)
    found = fit(X, y, equality=([[1, 1, 1, 0, 0], [0, 0, 0, 1, 1]], 0), cov_type=cov_type)
    plain = fit(X[:, [0, 1, 3]] - X[:, [2, 2, 4]], y, cov_type=cov_type)
    assert_allclose(found.stderr[[0, 1, 2, 4]], plain.stderr)
    assert_allclose([found.fvalue, found.r2_adj], [plain.fvalue, plain.r2_adj])
    with pytest.warns(anysolve.CollinearityWarning, match="Intercept, x3, x4"):
        loose = fit(X, y, equality=([1, 1, 1, 0, 0], 0), cov_type=cov_type)
    assert_allclose(loose.params, found.params, atol=1e-14)  # which have the least norm
    assert_allclose(loose.stderr, [np.nan, *found.stderr[1:4], np.nan, np.nan])


@pytest.mark.parametrize("options", [{"bounds": (0, 0.5)}, {"equality": ([1, 1, 1], 1)}], ids=str)
def test_batches_files_and_pickles(rng, tmp_path, options):
    X, y = rng.standard_normal((2, 20, 3)), rng.standard_normal((2, 20, 2))
    y[1, 0, 0] = np.nan
    fits, alone = fit(X, y, missing="drop", **options), fit(X[1, 1:], y[1, 1:], **options)
    fits.save(tmp_path / "fits.npz")
    for copy in (anysolve.load(tmp_path / "fits.npz"), pickle.loads(pickle.dumps(fits))):
        for name, column in alone.table().items():
            assert copy[1].table()[name].tolist() == pytest.approx(column.tolist())


def test_constraints_by_name(rng):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("formulaic")
    X, y = sample(rng)
    frame = pandas.DataFrame(X, columns=["a", "b", "c"])
    expected = fit(X, y, bounds=([None, 1, None], None), equality=([1, 0, 2], 0)).params
    options = {"bounds": ({"b": 1}, None), "equality": (pandas.Series({"c": 2, "a": 1}), 0)}
    assert_allclose(fit(frame, y, **options).params, expected)
    assert_allclose(
        anysolve.fit_formula("y ~ a + b + c", frame.assign(y=y), **options).params, expected
    )
    with pytest.raises(ValueError, match="cannot be met at column 'b'"):
        fit(frame, y, bounds=({"b": 1}, 0))
    with pytest.raises(ValueError, match="labels of a constraint differ"):
        anysolve.lstsq(frame, y, bounds=(pandas.Series([0, 0, 1], list("cba")), None))


def test_what_cannot_be_combined_is_refused(rng):
    X, y = sample(rng)
    with pytest.raises(InferenceError, match="cannot be used with bounds"):
        fit(X, y, bounds=(0, None), cov_type="HC1")
    with pytest.raises(ValueError, match="need the rows in memory"):
        fit(pytest.importorskip("dask.array").from_array(X), y, bounds=(0, None))


@pytest.mark.family("torch")
@pytest.mark.parametrize(("rows", "bounds"), [(9, (0, None)), (3, None)])
def test_gradients_with_an_intercept(rng, rows, bounds):
    import torch

    def params(X, y, weights):
        return fit(X, y, weights=weights, bounds=bounds, equality=(np.ones(5), 1)).params

    given = [torch.tensor(rng.random(s) + 1, requires_grad=True) for s in ((rows, 5), rows, rows)]
    assert torch.autograd.gradcheck(params, given, check_forward_ad=True, fast_mode=True)


def test_comparing_with_a_restricted_fit_is_walds_test(rng):
    X, y = sample(rng, n=3)
    free, restricted = fit(X, y), fit(X, y, equality=([1, 1, 0], 0.5))
    assert_allclose(free.compare(restricted).pvalue, free.wald_test("x0 + x1 = 0.5").pvalue)


@pytest.mark.parametrize("options", [{"bounds": (0, 0.5)}, {"equality": ([1, 1, 1], 1)}], ids=str)
def test_gaps_for_each_target(rng, options):
    X, y = rng.standard_normal((30, 3)), rng.standard_normal((30, 2))
    y[:4, 1] = np.nan
    found = fit(X, y, missing="per_target", **options)
    assert_allclose(found.params[:, 0], fit(X, y[:, 0], **options).params)
    assert_allclose(found.params[:, 1], fit(X[4:], y[4:, 1], **options).params)


@pytest.mark.parametrize("seed", range(4))
def test_a_constant_column_takes_no_other_with_it(seed):
    X, y = sample(np.random.default_rng(seed), 30)
    X[:, 1] = 0.1  # whose mean is not exact, so that centring leaves noise
    assert quiet_fit(X, y, bounds=(-99, 99)).rank == 3
    found = quiet_fit(X, y, equality=([[1, 0, 1]], [4]))
    expected = fit(X[:, 0] - X[:, 2], y - 4 * X[:, 2])
    assert found.df_resid == expected.df_resid
    assert_allclose(found.stderr[[1, 3]], expected.stderr[1])
