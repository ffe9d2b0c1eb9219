"""A penalty for each column, against exact arithmetic."""

import numpy as np
import pytest
from helpers import quiet_fit

import anysolve
from benchmarks.truth import exact_solution, relative_error


@pytest.mark.parametrize("shape", [(30, 6), (4, 9)])
@pytest.mark.parametrize("method", ["auto", "qr", "pinv", "svd"])
@pytest.mark.parametrize("unpenalised", [0, 2])
@pytest.mark.parametrize("intercept", [False, True])
def test_each_column_has_its_own_penalty(lib, rng, shape, method, unpenalised, intercept):
    X, y, w = rng.standard_normal(shape), rng.standard_normal(shape[0]), rng.uniform(1, 2, shape[0])
    d = 10 ** rng.uniform(-2, 2, shape[1])
    d[:unpenalised] = 0
    options = {"weights": lib(w), "ridge": 0.5, "ridge_weights": d, "method": method}
    found = anysolve.fit(lib(X), lib(y), intercept=intercept, **options)
    exact = exact_solution(X, y, w, 0.5 * d, intercept)
    assert relative_error(lib.host(found.params), exact) < lib.tolerance()
    assert lib.host(found.ridge) == 0.5
    if not intercept:
        factored = anysolve.factorize(lib(X), **options)
        for solution in (anysolve.lstsq(lib(X), lib(y), **options), factored.solve(lib(y))):
            assert relative_error(lib.host(solution.x), exact) < lib.tolerance()


@pytest.mark.parametrize("rows", [30, 3])
def test_dependent_unpenalised_columns_share_their_coefficient(lib, rng, rows):
    X, y = rng.standard_normal((rows, 5)).astype(np.float32), rng.standard_normal(rows)
    X[:, 1], d = X[:, 0], np.array([0, 0, 1, 2, 3])
    found = quiet_fit(lib(X), lib(y, np.float32), ridge=1, ridge_weights=d)
    assert lib.host(found.rank) == 5
    exact = exact_solution(X, y.astype(np.float32), ridge=d, intercept=True)
    assert relative_error(lib.host(found.params), exact) < lib.tolerance(np.float32)


@pytest.mark.float64
def test_a_faint_penalty_beside_unpenalised_columns_is_not_rounding(lib, rng):
    X, y = (rng.standard_normal((6, 14)) + 3).astype(np.float32), rng.standard_normal(6, np.float32)
    d = np.r_[0, 0, 0, np.ones(11)]
    found = anysolve.fit(lib(X), lib(y), ridge=1e-13, ridge_weights=d)
    assert lib.host(found.rank) == 15
    exact = exact_solution(X, y, ridge=1e-13 * d, intercept=True)
    assert relative_error(lib.host(found.params), exact) < 1e-6


@pytest.mark.parametrize("shape", [(12, 4), (3, 6)])
def test_a_path_of_ridges_with_weights(lib, rng, shape):
    A, b, d = rng.standard_normal(shape), rng.standard_normal(shape[0]), rng.uniform(1, 9, shape[1])
    found = lib.host(anysolve.lstsq(lib(A), lib(b), ridge=[0, 0.1, 10], ridge_weights=d).x)
    for x, ridge in zip(found, (0, 0.1, 10), strict=True):
        assert relative_error(x, exact_solution(A, b, ridge=ridge * d)) < lib.tolerance()


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, -1], "-1 at column 1"), ([np.nan, 1], "nan at column 0"), ([1, 1, 1], "2 columns")],
)
def test_bad_ridge_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        anysolve.lstsq(np.eye(2), [1, 2], ridge=1, ridge_weights=weights)


@pytest.mark.family("torch")
@pytest.mark.parametrize("shape", [(7, 3), (3, 5)])
@pytest.mark.parametrize("intercept", [False, True])
def test_gradients_reach_the_ridge_weights(rng, shape, intercept):
    torch = pytest.importorskip("torch")
    values = rng.standard_normal(shape), rng.standard_normal(shape[0]), rng.uniform(1, 2, shape[1])

    def params(X, y, d, ridge):
        return anysolve.fit(X, y, ridge=ridge, ridge_weights=d, intercept=intercept).params

    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (*values, 0.3)]
    assert torch.autograd.gradcheck(params, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(params, inputs, fast_mode=True)


@pytest.mark.parametrize("ridges", [[1, 1e-8, 1], [1, 1e-14, 1e-14]])
def test_wide_members_that_need_different_rungs(rng, ridges):
    A, shares = rng.standard_normal((10, 50)), rng.uniform(0.5, 2, 50)
    A[1] = A[0]
    b = A @ rng.standard_normal(50)
    found = anysolve.lstsq(A, b, ridge=np.array(ridges), ridge_weights=shares).x
    U, values, Vh = np.linalg.svd(A / shares**0.5, full_matrices=False)
    for x, ridge in zip(found, ridges, strict=True):
        expected = Vh[:9].T @ (values / (values**2 + ridge) * (U.T @ b))[:9] / shares**0.5
        np.testing.assert_allclose(x, expected, atol=1e-9)
