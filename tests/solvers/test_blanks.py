"""Columns and targets that are zero or constant, and those that only look so once squared."""

import numpy as np
import pytest
from helpers import quiet_fit
from numpy.testing import assert_allclose

import anysolve
from anysolve.solvers import ladder, rungs


@pytest.fixture
def only_gram_matrices(monkeypatch):
    """Neither a search for bad values nor Householder's QR may read the rows."""
    monkeypatch.delattr(ladder, "screen")
    monkeypatch.delattr(rungs, "triangulate")


def shortest(X, y, weights, intercept):
    """NumPy's minimum-norm solution, with the intercept left out of the norm."""
    X, y, roots = X.astype(float), y.astype(float), np.sqrt(weights)[:, None]
    means = [np.average(each, 0, weights) * intercept for each in (X, y)]
    slopes = np.linalg.lstsq(roots * (X - means[0]), roots * (y - means[1]), rcond=1e-9)[0]
    return np.vstack([means[1] - means[0] @ slopes, slopes])[1 - intercept :]


@pytest.mark.usefixtures("only_gram_matrices")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("repeated", [True, False])
@pytest.mark.parametrize("columns", [12, 130])
def test_any_number_of_blank_columns(lib, rng, columns, repeated, intercept, dtype):
    X, y = (rng.standard_normal((2, 1000, each)).astype(dtype) for each in (columns, 2))
    weights = 1.0 * (np.arange(1000) % 10 > 0)
    X[0, :, 4::3], X[1, weights > 0, 3], y[0, :, 1] = 0, 0, 0
    if repeated:
        X[:, :, 2] = X[:, :, 0]
    found = quiet_fit(lib(X), lib(y), weights=lib(weights, dtype), intercept=intercept)
    blank = np.array([len(range(4, columns, 3)), 1])
    assert (lib.host(found.rank) == columns + intercept - repeated - blank).all()
    for i, params in enumerate(lib.host(found.params)):
        expected = shortest(X[i], y[i], weights, intercept)
        assert_allclose(params, expected, atol=lib.tolerance(dtype))
    assert not lib.host(found.coef)[0, 4::3].any()


@pytest.mark.usefixtures("only_gram_matrices")
@pytest.mark.parametrize("value", [3.0, 0.0])
def test_a_constant_column_takes_the_intercept_with_it(lib, rng, value):
    X, y = rng.standard_normal((256, 4)), rng.standard_normal(256)
    X[:, 1] = value
    with pytest.warns(anysolve.CollinearityWarning, match="x1 is constant" if value else "x1"):
        found = anysolve.fit(lib(X), lib(y))
    expected = np.insert(anysolve.fit(np.delete(X, 1, 1), y).stderr, 2, np.nan)
    expected[0] = np.nan if value else expected[0]
    assert_allclose(lib.host(found.stderr), expected, rtol=lib.tolerance())


@pytest.mark.parametrize(("dtype", "tiny"), [(np.float32, 2.0**-90), (np.float64, 2.0**-600)])
@pytest.mark.parametrize("columns", [5, 100])
def test_values_too_small_to_square_are_not_blank(lib, rng, columns, dtype, tiny):
    if dtype is np.float64 and not lib.has_float64:
        pytest.skip("float32 cannot hold them")
    A, b = (rng.standard_normal((400, each)).astype(dtype) for each in (columns, 3))
    A[:, 0], b[:, 0] = 0, 0
    expected = np.linalg.lstsq(A.astype(float), b)[0]
    for of_A, of_b in ((tiny, 1), (1, tiny)):
        column, target = np.ones(columns, dtype), np.array([1, of_b, 1], dtype)
        column[1] = of_A
        found = anysolve.lstsq(lib(A * column), lib(b * target))
        assert lib.host(found.rank) == columns - 1
        x = lib.host(found.x).astype(float) * column[:, None] / target
        assert_allclose(x, expected, atol=lib.tolerance(dtype))


@pytest.mark.parametrize("shape", [(32, 4), (4, 9)])
def test_a_constant_target_needs_no_sync(lib, rng, shape):
    X, y = rng.standard_normal(shape), np.full(shape[0], -1.0)
    params = lib.host(anysolve.fit(lib(X), lib(y), ridge=0.1, sync=False).params)
    assert params.tolist() == [-1] + [0] * shape[1]


@pytest.mark.parametrize("method", ["auto", "svd"])
def test_half_precision_zeros(method):
    found = anysolve.lstsq(np.zeros((9, 3), np.float16), np.ones(9), method=method)
    assert found.rank == 0 and not found.x.any()


@pytest.mark.parametrize("intercept", [False, True])
def test_a_stream_with_blank_columns(lib, rng, monkeypatch, intercept):
    monkeypatch.delattr("anysolve.solvers.reduced.reduce_blocks")
    monkeypatch.setattr("anysolve.solvers.reduction._LEAST_ELEMENTS", 0)
    X, y = rng.standard_normal((600, 6)), rng.standard_normal((600, 1))
    X[:, 2], X[:300, 4] = 0, 0
    stream = anysolve.Accumulator(intercept=intercept)
    for rows in np.split(np.arange(600), 3):
        stream.update(lib(X[rows]), lib(y[rows]))
    with pytest.warns(anysolve.CollinearityWarning, match="x2"):
        params = lib.host(stream.fit().params)
    assert_allclose(params, shortest(X, y, np.ones(600), intercept), atol=lib.tolerance())
