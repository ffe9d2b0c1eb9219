"""What is particular to CuPy: its device, its products, its reductions and its silent failures."""

import copy
import importlib
import inspect
import pickle
import sys
from functools import partial

import fake_cupy
import libraries
import numpy as np
import pytest
from helpers import DTYPES, draw, quiet_fit, sample
from numpy.testing import assert_allclose

import anysolve
from anysolve.backends import backend_of, kernels

pytestmark = pytest.mark.family("cupy")


@pytest.fixture
def cupy():
    library = libraries.load("cupy")
    with library.context():
        yield library


@pytest.fixture
def stand_in(cupy):
    if cupy.on_gpu:
        pytest.skip("this is about the stand-in")
    return cupy


def test_the_stand_in_is_not_left_installed():
    before = sys.modules.get("cupy")
    with fake_cupy.installed() as own:
        assert importlib.import_module("cupy") is own is not before
    assert sys.modules.get("cupy") is before


def test_the_stand_in_refuses_what_a_card_would(stand_in):
    x = stand_in(np.ones((1, 1 << 14, 8)))
    backend = backend_of(x)
    for call in (np.asarray, lambda x: x + np.ones(8), lambda x: np.ones(8) * x):
        with pytest.raises(TypeError):
            call(x)
    with pytest.raises(fake_cupy.Misuse, match="device 0"):
        backend.squares(x)
    with backend.computing():
        with pytest.raises(fake_cupy.Misuse, match="copies"):
            type(backend).__base__.product(backend, x.mT, x)
        with pytest.raises(fake_cupy.Misuse, match="slow"):
            kernels.householder(stand_in.xp, x)
        with pytest.raises(fake_cupy.Misuse, match="Jacobi"):
            type(backend).__base__.eigh(backend, x[:, :8])


def test_work_is_queued_on_the_callers_stream(cupy, rng):
    if not cupy.on_gpu:
        pytest.skip("needs a GPU")
    A, busy = cupy(draw(rng, (100_000, 32))), cupy(np.eye(4096))
    anysolve.lstsq(A, A.sum(1))  # which compiles the kernels
    with importlib.import_module("cupy").cuda.Stream(non_blocking=True):
        for _ in range(20):  # another stream would read b before it is written
            busy = busy @ busy
        assert_allclose(anysolve.lstsq(A, 2 * A.sum(1)).x.get(), 2)


def test_a_silent_cholesky_failure_is_caught(cupy):
    S = cupy([[[4.0, 2], [2, 10]], [[1, 2], [2, 1]], [[1, 1], [1, 1]]])
    with cupy.computing():
        L = cupy.host(backend_of(S).cholesky(S))
    assert_allclose(L[0], [[2, 0], [1, 3]])
    assert np.isnan(L[1:]).all()


LAYOUTS = {
    "packed": lambda x: x,
    "transposed": lambda x: x.mT,
    "corner": lambda x: x[:, 1:, 2:],
    "transposed corner": lambda x: x[:, 1:, 2:].mT,
    "every other row": lambda x: x[:, ::2],
    "every other column": lambda x: x[..., ::2],
    "reversed members": lambda x: x[::-1],
    "reversed rows": lambda x: x[:, ::-1],
    "one member": lambda x: x[1:2],
    "one row": lambda x: x[:, 2:3],
    "one column": lambda x: x[..., 2:3],
    "no rows": lambda x: x[:, :0],
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_products_of_any_layout(cupy, rng, monkeypatch, layout, dtype):
    values = draw(rng, (3, 6, 5), dtype)
    a, own = LAYOUTS[layout](values), LAYOUTS[layout](cupy(values))
    product, b = backend_of(own).product, draw(rng, (3, a.shape[2], 4), dtype)
    monkeypatch.setattr("anysolve.backends.cupy_products._MOST_MEMBERS", 2)
    with cupy.computing():
        assert_allclose(cupy.host(product(own, cupy(b))), a @ b, atol=1e-5)
        assert_allclose(cupy.host(product(cupy(b[:1].mT), own.mT)), b[:1].mT @ a.mT, atol=1e-5)
        with pytest.raises(ValueError, match=r"multiplied|mismatch|aligned"):
            product(own, cupy(np.ones((3, 9, 2)), dtype))


@pytest.mark.parametrize("order", ["C", "F"])
def test_cublas_reads_the_callers_matrix_in_place(stand_in, rng, monkeypatch, order):
    A = stand_in(rng.standard_normal((20_000, 8))).copy(order)
    cublas, operands = sys.modules["cupy_backends.cuda.libs.cublas"], []
    gemm = cublas.dgemmStridedBatched

    def recording(*arguments):
        operands.append((arguments[7], arguments[10]))
        gemm(*arguments)

    monkeypatch.setattr(cublas, "dgemmStridedBatched", recording)
    assert_allclose(anysolve.lstsq(A, A.sum(1)).x.get(), 1)
    assert (A.data.ptr, A.data.ptr) in operands


@pytest.mark.parametrize(
    "name", ["sum", "mean", "max", "min", "any", "all", "count_nonzero", "argmin"]
)
@pytest.mark.parametrize(("shape", "axis"), [((2, 20_003, 3), 1), ((1 << 21, 1), -2)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_long_reductions(cupy, name, shape, axis, keepdims):
    values = np.zeros(shape) if name == "any" else np.arange(np.prod(shape), 0.0, -1).reshape(shape)
    values[..., -1, 0] = name == "any"
    x = cupy(values)
    with cupy.computing():
        found = cupy.host(getattr(backend_of(x).xp, name)(x, axis=axis, keepdims=keepdims))
    expected = getattr(np, name)(values, axis=axis, keepdims=keepdims)
    np.testing.assert_array_equal(found, expected, strict=True)


def streamed(X, y):
    stream, other = anysolve.Accumulator(), anysolve.Accumulator()
    stream.update(X[:100], y[:100])
    other.update(X[100:], y[100:])
    stream.merge(other)
    return stream.fit()


def with_a_copied_column(X, y):
    return quiet_fit(X[:, [0, 1, 2, 0]], y)


MODELS = {
    "ordinary": anysolve.fit,
    "no intercept": partial(anysolve.fit, intercept=False),
    "weighted HC3": lambda X, y: anysolve.fit(X, y, weights=X[:, 0] ** 2 + 1, cov_type="HC3"),
    "HAC": partial(anysolve.fit, cov_type="HAC"),
    "cluster": lambda X, y: anysolve.fit(X, y, cov_type="cluster", clusters=np.arange(len(y)) % 9),
    "ridge": partial(anysolve.fit, ridge=1.0),
    "ridge by leave-one-out": partial(anysolve.fit_ridge_cv, ridges=[0.1, 1e4]),
    "ridge by folds": partial(anysolve.fit_ridge_cv, ridges=[0.1, 1e4], folds=3),
    "diagonal gls": lambda X, y: anysolve.fit_gls(X, y, X[:, 0] ** 2 + 1),
    "collinear": with_a_copied_column,
    "robust": anysolve.fit_robust,
    "expectile": partial(anysolve.fit_expectile, share=0.8),
    "fgls": anysolve.fit_fgls,
    "stream": streamed,
    **{method: partial(anysolve.fit, method=method) for method in ("qr", "pinv", "svd")},
}


def properties(value):
    """Each one that has a meaning for this model."""
    for name in dir(value):
        if not name.startswith("_"):
            try:
                found = getattr(value, name)
            except anysolve.InferenceError:
                continue
            if not inspect.ismethod(found):
                yield name, found


@pytest.mark.filterwarnings("ignore:The best ridge is at the end")
@pytest.mark.parametrize("model", MODELS)
def test_a_long_fit_and_every_property_on_a_device_that_is_not_current(cupy, rng, model):
    """Long enough for the stand-in to refuse a slow reduction or a copy."""
    X, y = sample(rng, 45_000)
    found, expected = MODELS[model](cupy(X), cupy(y)), MODELS[model](X, y)
    X = X[:, [0, 1, 2, 0]] if model == "collinear" else X
    pairs = [(each, expected) for each in (found, copy.deepcopy(found))]
    pairs.append((pickle.loads(pickle.dumps(found)), expected))
    if model in ("ordinary", "HAC", "collinear"):
        pairs.append((found.diagnose(cupy(X), cupy(y)), expected.diagnose(X, y)))
    for ours, theirs in pairs:
        for name, value in properties(ours):
            if hasattr(value, "device"):
                rtol = 0.1 if name == "cond" else 1e-5  # an estimate, of rows with another shift
                assert_allclose(cupy.host(value), getattr(theirs, name), rtol, 1e-8, err_msg=name)
    assert_allclose(cupy.host(found.score(cupy(X), cupy(y))), expected.score(X, y))
    assert repr(found) == repr(expected)
    assert str(found.summary()).split()[:9] == str(expected.summary()).split()[:9]


@pytest.mark.parametrize("shape", [(40_000, 6), (6, 40_000), (3, 20_000, 4)])
@pytest.mark.parametrize("method", ["auto", "qr", "pinv", "svd"])
def test_long_solves(cupy, rng, shape, method):
    A, b = rng.standard_normal(shape), rng.standard_normal((*shape[:-1], 5))
    inverse = np.linalg.pinv(A)
    assert_allclose(cupy.host(anysolve.pinv(cupy(A), method=method)), inverse, atol=1e-13)
    solution = anysolve.factorize(cupy(A), method=method).solve(cupy(b), precise=True)
    assert_allclose(cupy.host(solution.x), inverse @ b, atol=1e-13)


LONG_CALLS = {
    "qr": lambda X, y: abs(anysolve.qr(X)[0]),
    "local": lambda X, y: anysolve.fit_local(X[:, 0], y, at=X[:3, 0]),
    "ridge path": lambda X, y: anysolve.lstsq(X, y, ridge=np.arange(1.0, 30).tolist()).x,
    "wide ridge": lambda X, y: anysolve.fit(X.T, y[:8], ridge=1.0).params,
    "wide dependent": lambda X, y: anysolve.lstsq(X.T[[0, 1, 2, 3, 4, 5, 0]], y[:7]).x,
    "wide leave-one-out": lambda X, y: anysolve.fit_ridge_cv(X.T, y[:8], [1.0]).params,
    "many members": lambda X, y: anysolve.lstsq(X.reshape(900, 50, 8), y[:50], method="qr").x,
    "some columns": lambda X, y: anysolve.fit(X[:, 1:6], y).predict_interval(X[:, 1:6]),
    "column-major": lambda X, y: anysolve.fit_ridge_cv(X.T.copy().T, y, [1], intercept=False).coef,
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_long_calls(cupy, rng, name):
    X, y = sample(rng, 45_000, 8)
    found = LONG_CALLS[name](cupy(X), cupy(y))
    assert_allclose(cupy.host(found), LONG_CALLS[name](X, y), atol=1e-9)
