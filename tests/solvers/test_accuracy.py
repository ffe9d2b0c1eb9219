"""Digits, against certified values and exact arithmetic."""

from functools import cache

import numpy as np
import pytest
import scipy.linalg

import anysolve
from benchmarks import truth
from benchmarks.truth import conditioned, digits, exact_solution, relative_error


@pytest.mark.float64
@pytest.mark.parametrize("name", truth.NIST_DEGREES)
def test_nist_coefficients(lib, shared, name):
    data = truth.nist(shared / "nist", name)
    exact = exact_solution(data.A, data.y)
    for precise in (False, True):
        by_lstsq = anysolve.lstsq(lib(data.A), lib(data.y), precise=precise).x
        by_fit = anysolve.fit(
            lib(data.X), lib(data.y), intercept=data.intercept, precise=precise
        ).params
        for x in map(lib.host, (by_lstsq, by_fit)):
            assert digits(x, data.params) >= (7.3 if name == "Filip" else 12)
            assert not precise or digits(x, exact) >= 14.9


@cache
def cell(shape, cond, residual, intercept):
    rng, problems = np.random.default_rng([*shape, int(np.log10(cond))]), []
    for _ in range(5):
        A, b = conditioned(rng, *shape, cond, residual)
        full = np.column_stack([np.ones(len(A)), A]) if intercept else A
        exact = exact_solution(full, b)
        problems.append(
            (A, b, exact, [relative_error(x, exact) for x in truth.lapack_solutions(full, b)])
        )
    return problems


@pytest.mark.float64
@pytest.mark.parametrize("cond", [1e12, 1, 1e2, 1e4, 1e6, 1e8, 1e10])
@pytest.mark.parametrize(
    ("shape", "residual", "intercept"),
    [
        ((60, 6), 10, False),
        ((60, 6), 1e-6, False),
        ((60, 6), 0, False),
        ((300, 3), 1, False),
        ((8, 8), 0, False),
        ((5, 9), 0, False),
        ((60, 6), 0, True),
        ((60, 6), 1, True),
    ],
)
def test_grid_beats_lapack_and_knows_its_error(lib, shape, residual, intercept, cond):
    errors, ratios, peers = [], [], []
    for A, b, exact, lapack in cell(shape, cond, residual, intercept):
        found = (anysolve.fit if intercept else anysolve.lstsq)(lib(A), lib(b))
        errors.append(relative_error(lib.host(found.params if intercept else found.x), exact))
        peers.append(lapack)
        if not intercept:
            ratios.append(lib.host(found.error) / max(errors[-1], 2.0**-54))
    ours, best = np.median(errors), np.median(peers, axis=0).min()
    assert ours <= max(3 * best, 1e-14)
    assert best < 1e-9 or ours < best / 1000
    # The estimate takes each rounding at its worst. Under a large residual that is 100 to 1,000
    # times the error, which itself differs several times over between BLAS kernels.
    assert intercept or (
        min(ratios) > 0.1 and np.median(ratios) < (5000 if residual >= 1 else 1000)
    )


@pytest.mark.parametrize("cond", [1e5, 1, 1e2, 1e3, 1e4])
@pytest.mark.parametrize(("shape", "residual"), [((200, 6), 1), ((200, 6), 0), ((6, 30), 0)])
def test_float32(lib, rng, shape, residual, cond):
    A, b = conditioned(rng, *shape, cond, residual, np.float32)
    exact = exact_solution(A, b)
    found = anysolve.lstsq(lib(A), lib(b))
    error = relative_error(lib.host(found.x), exact)
    householder = relative_error(truth.lapack_solutions(A, b)[0], exact)
    assert error < (1e-6 if lib.has_float64 else max(2 * householder, 1e-6))
    assert lib.host(found.error) > error / 10


@pytest.mark.float64
@pytest.mark.parametrize(
    ("shape", "cond"), [((300_000, 4), 1e5), ((3000, 128), 100), ((3000, 128), 1e4)]
)
def test_float32_with_many_rows_or_columns(lib, rng, shape, cond):
    A, b = conditioned(rng, *shape, cond, 0.01, np.float32)
    expected = scipy.linalg.lstsq(A.astype(float), b.astype(float))[0]
    assert relative_error(lib.host(anysolve.lstsq(lib(A), lib(b)).x), expected) < 1e-6


@pytest.mark.float64
@pytest.mark.parametrize("dtype", [np.float32, float])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("heavy", [1, 2, None])
def test_stiff_weights(lib, rng, dtype, intercept, heavy):
    A, b = rng.standard_normal((40, 4)).astype(dtype), rng.standard_normal(40).astype(dtype)
    w = (
        10 ** rng.uniform(-8, 8, 40)
        if heavy is None
        else np.r_[np.ones(40 - heavy), [1e16] * heavy]
    )
    w = w.astype(dtype)
    found = anysolve.fit(lib(A), lib(b), weights=lib(w), intercept=intercept)
    assert lib.host(found.rank) == 4 + intercept
    assert digits(lib.host(found.params), exact_solution(A, b, w, intercept=intercept)) >= (
        6 if dtype is not float else 10
    )


@pytest.mark.float64
@pytest.mark.parametrize("offset", [1e12, 1e3, 1e6, 1e9])
@pytest.mark.parametrize("ridge", [0, 1])
def test_offsets_lose_nothing(lib, rng, offset, ridge):
    X = rng.standard_normal((100, 3)) + offset * np.array([1, 0, -1])
    y = (X - X[0]) @ [1, 2, 3] + rng.standard_normal(100) + offset
    found, exact = (
        anysolve.fit(lib(X), lib(y), ridge=ridge),
        exact_solution(X, y, ridge=ridge, intercept=True),
    )
    assert digits(lib.host(found.params), exact) > 12.5
    moved = anysolve.fit(X - X[0], y - offset, ridge=ridge).predict(X - X[0]) + offset
    np.testing.assert_allclose(lib.host(found.predict(lib(X))), moved, rtol=1e-14)


@pytest.mark.parametrize("shape", [(30, 3), (5, 9)])
@pytest.mark.parametrize("junk", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("ridge", [0, 0.5])
def test_a_row_of_zero_weight_is_absent(lib, rng, shape, junk, ridge):
    A, b, w = rng.standard_normal(shape), rng.standard_normal(shape[0]), rng.uniform(1, 2, shape[0])
    A[1, 0], b[2], w[1:3] = junk, junk, 0
    for intercept in (False, True):
        with np.errstate(all="ignore"):
            found = anysolve.fit(lib(A), lib(b), weights=lib(w), ridge=ridge, intercept=intercept)
        exact = exact_solution(A[w > 0], b[w > 0], w[w > 0], ridge, intercept)
        assert relative_error(lib.host(found.params), exact) < lib.tolerance()


@pytest.mark.float64
@pytest.mark.parametrize("shape", [(30, 3), (3, 7)])
@pytest.mark.parametrize("method", ["auto", "qr", "svd"])
@pytest.mark.parametrize(
    ("of_A", "of_b", "of_w", "ridge"),
    [
        (1e170, 1, 1, 0),
        (1e-170, 1, 1, 0),
        (1, 1e200, 1, 0),
        (1e-170, 1e-200, 1, 0),
        (1, 1, 1e300, 0),
        (1e100, 1, 1e-300, 0),
        (1e150, 1, 1, 1e300),
        (1e-150, 1, 1, 1e-300),
        (1e-170, 1, 1, 1),
        (1, 1, 1, 1e100),
    ],
)
def test_extreme_scales(lib, rng, shape, method, of_A, of_b, of_w, ridge):
    A, b = rng.standard_normal(shape) * of_A, rng.standard_normal(shape[0]) * of_b
    w = rng.uniform(1, 2, shape[0]) * of_w
    for intercept in (False, True):
        with np.errstate(all="ignore"):
            found = anysolve.fit(
                lib(A), lib(b), weights=lib(w), ridge=ridge, intercept=intercept, method=method
            )
        exact = exact_solution(A, b, w, ridge, intercept)
        assert digits(lib.host(found.params), exact) > 11


@pytest.mark.float64
@pytest.mark.parametrize("shape", [(30, 4), (4, 9)])
@pytest.mark.parametrize("ridge", [1e-12, 1e-6, 1e-20])
def test_a_small_ridge_on_a_singular_matrix(lib, rng, shape, ridge):
    A, b = rng.standard_normal(shape), rng.standard_normal(shape[0])
    A[:, 1], A[1] = A[:, 0], A[0]
    A[:, 1] = A[:, 0]
    found = anysolve.lstsq(lib(A), lib(b), ridge=ridge)
    error = relative_error(lib.host(found.x), exact_solution(A, b, ridge=ridge))
    assert error < (1e-9 if ridge > 1e-15 else 1e-5)
    assert lib.host(found.error) > error / 10


@pytest.mark.float64
def test_complex_problems_gain_digits_too(lib, rng):
    (A, b), turn = conditioned(rng, 30, 4, 1e9, 1), np.exp(1j * rng.uniform(0, 6, 30))
    A, b = A * turn[:, None], b * turn * (1 + 2j)
    parts = exact_solution(np.block([[A.real, -A.imag], [A.imag, A.real]]), np.r_[b.real, b.imag])
    assert (
        relative_error(lib.host(anysolve.lstsq(lib(A), lib(b)).x), parts[:4] + 1j * parts[4:])
        < 1e-11
    )


@pytest.mark.float64
def test_an_exact_fit_has_an_honest_residual_sum(lib, rng):
    A = rng.standard_normal((200, 4))
    b = A @ np.ones(4) + 1e-7 * rng.standard_normal(200)
    np.testing.assert_allclose(
        lib.host(anysolve.lstsq(lib(A), lib(b)).rss), np.linalg.lstsq(A, b)[1][0], rtol=1e-7
    )


@pytest.mark.float64
def test_warns_when_no_digits_are_left(lib, rng):
    A, b = rng.standard_normal((30, 4)), rng.standard_normal(30)
    A[:, 1] = A[:, 0] * (1 + 2e-16 * rng.standard_normal(30))
    with pytest.warns(anysolve.AccuracyWarning, match="Fewer than two digits") as caught:
        found = anysolve.lstsq(lib(A), lib(b), rcond=0)
    assert not lib.host(found.error) <= 1e-2
    assert [each.filename for each in caught if each.category is anysolve.AccuracyWarning] == [
        __file__
    ]


@pytest.mark.float64
def test_a_wide_float32_ridge_fit_with_timestamps(lib, rng):
    X, y = rng.standard_normal((5, 8), np.float32), rng.standard_normal(5, np.float32)
    X[:, 0] = 1.7e9 + 86400 * rng.integers(3000, size=5)
    found = anysolve.fit(lib(X), lib(y), ridge=1)
    assert digits(lib.host(found.params), exact_solution(X, y, ridge=1, intercept=True)) > 6


@pytest.mark.float64
@pytest.mark.parametrize("heavy", [1e16, 1e12])
def test_a_stiff_weight_with_an_offset_and_a_ridge(lib, rng, heavy):
    X, y = np.c_[1.7e9 + np.arange(20), np.eye(2)[np.arange(20) % 2]], rng.standard_normal(20)
    w = np.where(np.arange(20) == 3, heavy, 1)
    found = anysolve.fit(lib(X), lib(y), weights=lib(w), ridge=1)
    assert digits(lib.host(found.params), exact_solution(X, y, w, 1, intercept=True)) > 8


@pytest.mark.float64
def test_rounding_does_not_pile_up_over_sorted_rows(lib, rng):
    A, b = np.c_[np.ones(12), rng.standard_normal((12, 3)) + 3], rng.standard_normal(12)
    found = anysolve.lstsq(lib(np.repeat(A, 30_000, axis=0)), lib(np.repeat(b, 30_000)))
    error = relative_error(lib.host(found.x), exact_solution(A, b))
    assert error < min(3e-13, 30 * lib.host(found.error))


@pytest.mark.float64
@pytest.mark.parametrize(("of_A", "of_b"), [(1e-12, 1e-35), (1e10, 1e30), (1e20, 1), (1e-25, 1)])
def test_float32_products_that_leave_the_range(lib, rng, of_A, of_b):
    A = (rng.standard_normal((400, 100)) * of_A).astype(np.float32)
    b = (rng.standard_normal(400) * of_b).astype(np.float32)
    expected = np.linalg.lstsq(A.astype(float), b.astype(float))[0]
    assert relative_error(lib.host(anysolve.lstsq(lib(A), lib(b)).x), expected) < 1e-6
