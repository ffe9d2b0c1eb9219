"""Long chunks on a GPU: what an update asks of the card, and that no shortcut costs digits."""

from functools import partial

import numpy as np
import pytest
import scipy.linalg
from helpers import quiet_fit, with_warnings
from numpy.testing import assert_allclose

import anysolve
from benchmarks.truth import conditioned, lapack_solutions, relative_error

pytestmark = pytest.mark.family("torch")
ROWS, COLUMNS = 2048, 24


@pytest.fixture
def gpu(request, monkeypatch):
    """A card on which short chunks count as long ones."""
    import torch
    from posing_card import card_like

    monkeypatch.setattr("anysolve.solvers.precision._GPU_SINGLE_WORK", 0)
    monkeypatch.setattr("anysolve.solvers.reduction._LEAST_ELEMENTS", ROWS * COLUMNS)
    card, _, tf32 = getattr(request, "param", "RTX4090").partition(" ")
    matmul = torch.backends.cuda.matmul
    former, matmul.fp32_precision = matmul.fp32_precision, "tf32" if tf32 else "ieee"
    try:
        with card_like(card) as simulated:
            simulated.put = lambda x: x if x is None else torch.from_numpy(np.array(x)).cuda()
            yield simulated
    finally:
        matmul.fp32_precision = former


def problem(rng, chunks, cond=30, noise=0.1):
    mixing = conditioned(rng, COLUMNS, COLUMNS, cond)[0]
    X = (rng.standard_normal((chunks * ROWS, COLUMNS)) @ mixing + 0.5).astype(np.float32)
    y = X @ rng.standard_normal(COLUMNS) + noise * rng.standard_normal(len(X))
    return X, y.astype(np.float32)


def run(gpu, X, y, w=None, edges=None, **options):
    """The stream, and the cost of each update."""
    stream, costs = anysolve.Accumulator(**options), []
    for rows in np.split(np.arange(len(X)), edges or len(X) // ROWS):
        chunk = [gpu.put(x if x is None else x[rows]) for x in (X, y, w)]
        costs.append(gpu.record(partial(stream.update, *chunk)))
    return stream, costs


def assert_accurate(found, X, y, w=None, limit=None):
    """As LAPACK's float32 QR, against its float64 one."""
    root = np.ones(len(X)) if w is None else np.sqrt(w.astype(float))
    A, b = np.c_[np.ones(len(X)), X][root > 0] * root[root > 0, None], (y * root)[root > 0]
    Qb, R = scipy.linalg.qr_multiply(A, b)
    x, inverse = scipy.linalg.solve_triangular(R, Qb), np.linalg.inv(R)
    error = relative_error(found.params.numpy(force=True), x)
    if error > (limit or 1e-6):
        single = lapack_solutions(A.astype(np.float32), b.astype(np.float32))[0]
        assert limit is None and error < 3 * relative_error(single, x)
    assert error < 2 * float(found.error) or error < 1e-13
    sigma = np.linalg.norm(b - A @ x) / np.sqrt(len(A) - len(x))
    assert_allclose(found.stderr.numpy(force=True), sigma * np.linalg.norm(inverse, axis=1), 1e-4)


@pytest.mark.parametrize("gpu", ["H100", "RTX4090", "RTX4090 TF32"], indirect=True)
@pytest.mark.parametrize("weighted", [False, True])
def test_an_update_is_one_sync_and_a_few_products(gpu, rng, weighted):
    (X, y), w = problem(rng, 3), None
    if weighted:
        w = rng.uniform(0, 2, len(X)).astype(np.float32)
        X[::50], w[::50] = np.nan, 0
    stream, (first, *later) = run(gpu, X, y, w)
    assert [cost.syncs for cost in (first, *later)] == [1, 1, 1]
    for cost in later:
        assert cost.launches <= 30 + 25 * weighted + 30 * ("tf32" in cost.flops)
        assert not any(name.startswith("linalg") and "norm" not in name for name in cost.operations)
        assert ("float64" in cost.flops) == (gpu.card.capability == (9, 0))
    assert_accurate(stream.fit(), X, y, w)


def test_short_and_very_long_chunks_are_one_sync_too(gpu, rng):
    X, y = problem(rng, 20, cond=3)
    stream, costs = run(gpu, X, y, edges=[100, 1000, 2048, 2050, 2500, 19 * ROWS])
    assert {cost.syncs for cost in costs} == {1}
    assert not any("linalg_qr" in cost.operations for cost in costs)
    assert_accurate(stream.fit(), X, y)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_precise_and_float64_keep_every_digit(gpu, rng, dtype):
    X, y = (x.astype(dtype) for x in problem(rng, 2, cond=1e4, noise=1e-4))
    stream, costs = run(gpu, X, y, precise=dtype is np.float32)
    assert all(set(cost.flops) == {"float64"} and cost.syncs == 1 for cost in costs)
    assert_accurate(stream.fit(), X, y, limit=1e-7 if dtype is np.float32 else 1e-10)


@pytest.mark.parametrize("gpu", ["RTX4090", "H100"], indirect=True)
@pytest.mark.parametrize(
    "kind", ["jump", "trend", "rare", "ill", "exact", "stiff", "stiff first", "float64"]
)
def test_a_doubtful_chunk_goes_through_float64(gpu, rng, kind):
    X, y = problem(rng, 3, cond=1e5 if kind == "ill" else 10, noise=0.1 * (kind != "exact"))
    w = None
    if kind == "jump":
        X[ROWS:] += 1e3 * rng.standard_normal((2 * ROWS, 1))
    elif kind == "trend":
        X[:, 0] = np.arange(len(X)) ** 2
    elif kind == "rare":
        X[:ROWS, 0] = 0
    elif kind.startswith("stiff"):
        w = np.ones(len(X), np.float32)
        w[5 if kind == "stiff first" else ROWS + 5] = 1e14
    stream, _ = run(gpu, X[: 2 * ROWS], y[: 2 * ROWS], None if w is None else w[: 2 * ROWS])
    last = [x[2 * ROWS :].astype(float if kind == "float64" else np.float32) for x in (X, y)]
    cost = gpu.record(partial(stream.update, *map(gpu.put, last)))
    assert kind != "float64" or set(cost.flops) == {"float64"}
    assert_accurate(stream.fit(), X, y, w)


def test_dependent_columns_and_bad_values_are_found(gpu, rng):
    X, y = problem(rng, 2, cond=1)
    stream, _ = run(gpu, X, y)
    bad = X[:ROWS].copy()
    bad[7, 3] = np.inf
    with pytest.raises(ValueError, match="X holds an infinity at row 7, column 3"):
        stream.update(gpu.put(bad), gpu.put(y[:ROWS]))
    with pytest.raises(ValueError, match="weights is negative"):
        stream.update(*map(gpu.put, (X, y, np.where(y > 0, 1, -1).astype(np.float32))))
    assert_accurate(stream.fit(), X, y)
    found, caught = with_warnings(run(gpu, X - X.mean(axis=1, keepdims=True) + 1, y)[0].fit)
    assert int(found.rank) == COLUMNS and caught == {anysolve.CollinearityWarning}


def test_layers_in_half_precision(gpu, rng):
    X, y = problem(rng, 2, cond=3)
    X = np.stack([X, X[::-1]]).astype(np.float16)
    X[0, :, 0] = rng.integers(2023, 2025, len(y))  # exact, though it varies by one ulp
    stream = anysolve.Accumulator()
    for rows in (slice(ROWS), slice(ROWS, None)):
        chunk = gpu.put(X[:, rows]), gpu.put(y[rows])
        assert gpu.record(partial(stream.update, *chunk)).syncs == 1
    found = stream.fit()
    assert found.rank.tolist() == [COLUMNS + 1] * 2
    for layer, coef in zip(X.astype(float), found.coef.numpy(force=True), strict=True):
        expected = np.linalg.lstsq(layer - layer.mean(axis=0), y - y.mean(dtype=float))[0]
        assert relative_error(coef, expected) < 1e-5


def normalised(X):
    return (X - X.mean(axis=1, keepdims=True)) / X.std(axis=1, keepdims=True)


def on_the_host(X, y, **options):
    return quiet_fit(X.astype(float), y.astype(float), **options)


@pytest.mark.parametrize("gpu", ["RTX4090", "RTX4090 TF32"], indirect=True)
@pytest.mark.parametrize("kind", ["dead", "one norm", "two norms", "half", "both"])
def test_weak_columns_keep_float32_products(gpu, rng, tmp_path, kind):
    X, y = problem(rng, 4, cond=3, noise=1)
    if kind == "dead":
        X[:, ::5], X[:, 1] = 0, 0.1
    else:
        X = np.hstack([normalised(x) for x in np.split(X, 1 + (kind == "two norms"), axis=1)])
    if kind == "both":
        X[:, 0], X[:, 1:] = 0, normalised(X[:, 1:])
    X = X.astype(np.float16 if kind == "half" else np.float32)
    stream, (_, *later) = run(gpu, X, y)
    gram = 2 * ROWS * COLUMNS**2
    assert all(cost.syncs == 1 and cost.flops["float64"] < 0.2 * gram for cost in later)
    found = stream.fit(ridge=0.003)
    error = relative_error(found.params.numpy(force=True), on_the_host(X, y, ridge=0.003).params)
    assert error < float(found.error) < 2e-3
    assert int(with_warnings(stream.fit)[0].rank) == quiet_fit(X, y).rank <= COLUMNS
    stream.save(tmp_path / "stream.npz")
    again = anysolve.load(tmp_path / "stream.npz").fit(ridge=0.003)
    assert_allclose(again.error, float(found.error), rtol=0.1)


@pytest.mark.parametrize("gpu", ["RTX4090", "H100"], indirect=True)
@pytest.mark.parametrize("kind", ["wakes", "stirs", "norm ends", "signal"])
@pytest.mark.parametrize("edge", [300, ROWS])
def test_a_weak_column_that_matters_after_all(gpu, rng, kind, edge):
    X, _ = problem(rng, 8, cond=3)
    if kind == "norm ends":
        X = normalised(X)
        X[edge:, 5] = 0
    elif kind == "signal":
        X[:, 5] = X[:, 4] + 1e-4 * rng.standard_normal(len(X))
    else:
        X[:edge, 5] = 0
    y = X @ rng.standard_normal(COLUMNS) + 1e-3 * rng.standard_normal(len(X))
    y = (y + 1e4 * (X[:, 5] - X[:, 4]) * (kind == "signal")).astype(np.float32)
    units = np.where((np.arange(COLUMNS + 1) == 6) & (kind == "stirs"), 2.0**-100, 1)
    found = run(gpu, X * units[1:].astype(np.float32), y, edges=[ROWS])[0].fit()
    expected = on_the_host(X, y)
    assert relative_error(found.params.numpy(force=True) * units, expected.params) < 1e-5
    assert_allclose(found.stderr.numpy(force=True) * units, expected.stderr, rtol=1e-4)
