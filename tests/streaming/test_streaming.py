"""Accumulators, and the files that they and fits are saved in."""

import copy
import json
import os
import pickle
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, close, dummy_trap, quiet_fit, sample, streamed
from numpy.testing import assert_allclose, assert_array_equal

import anysolve
from anysolve.solvers import reduction
from benchmarks.truth import conditioned, exact_solution, lapack_solutions, relative_error

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("edges", [[0, 1, 1, 5, 10, 40], range(60), []])
@pytest.mark.parametrize("merged", [True, False])
@pytest.mark.parametrize("constant", ["intercept", "column", "none"])
def test_any_split_gives_the_in_memory_fit(lib, rng, edges, merged, constant):
    (X, y), w = sample(rng), rng.uniform(0.5, 2, 60)
    X, Y = np.c_[X, np.ones(60)] if constant == "column" else X, np.c_[y, y**2]
    X[5:10], w[5:10], intercept = np.nan, 0, constant == "intercept"
    with np.errstate(all="ignore"):
        stream = streamed(lib, X, Y, w, edges, intercept, merged)
        assert_same(lib, stream.fit(), anysolve.fit(X, Y, weights=w, intercept=intercept))
        close(
            lib,
            stream.fit(ridge=3).params,
            anysolve.fit(X, Y, weights=w, intercept=intercept, ridge=3).params,
        )


@pytest.mark.slow("jax")
def test_fewer_rows_than_columns_and_more_targets_than_either(lib, rng):
    X, Y = rng.standard_normal((4, 7)), rng.standard_normal((4, 20))
    close(lib, streamed(lib, X, Y, None, [2], merged=True).fit().params, anysolve.fit(X, Y).params)


@pytest.mark.float64
@pytest.mark.parametrize("cond", [1e10, 1e2, 1e5])
@pytest.mark.parametrize("residual", [0, 1])
@pytest.mark.filterwarnings("ignore::anysolve.AccuracyWarning")  # as Householder QR deserves
@pytest.mark.slow("jax")
def test_as_accurate_as_householder(lib, rng, cond, residual):
    ours, theirs = [], []
    for _ in range(7):
        A, b = conditioned(rng, 200, 5, cond, residual)
        exact = exact_solution(A, b)
        found = streamed(lib, A, b, None, [50, 100, 150], intercept=False, merged=True).fit()
        ours.append(relative_error(lib.host(found.params), exact))
        theirs.append(relative_error(lapack_solutions(A, b)[0], exact))
    assert np.median(ours) < 10 * np.median(theirs)


@pytest.mark.float64
@pytest.mark.slow("jax")
def test_offsets_and_stiff_float32_weights(lib, rng):
    X, y = sample(rng)
    found = streamed(lib, X + 1e9, y, None, [20, 40], merged=True).fit()
    assert_allclose(lib.host(found.params), exact_solution(X + 1e9, y, intercept=True), rtol=1e-12)
    X, y, w = X.astype(np.float32), y.astype(np.float32), np.ones(60, np.float32)
    w[30] = 1e16
    found = streamed(lib, X, y, w, [20, 40], merged=True).fit()
    assert_allclose(lib.host(found.params), exact_solution(X, y, w, intercept=True), rtol=1e-6)


@pytest.mark.parametrize("dtype", [float, np.float32])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.slow("jax")
def test_a_long_dummy_trap_keeps_its_rank(lib, rng, dtype, intercept):
    X = dummy_trap(rng, 600_000).astype(dtype)
    y = (X @ np.arange(6)).astype(dtype)
    with pytest.warns(anysolve.CollinearityWarning):
        found = streamed(lib, X, y, None, [100_000, 100_100, 250_000], intercept).fit()
    assert lib.host(found.rank) == 4
    expected = exact_solution(X[:60], y[:60], intercept=intercept)
    assert relative_error(lib.host(found.params), expected) < 10 * lib.tolerance(dtype)


@pytest.mark.slow("jax")
def test_it_remembers_float32_rounding(lib, rng):
    x = rng.uniform(size=200).astype(np.float32)
    with pytest.warns(anysolve.CollinearityWarning):
        found = streamed(lib, np.c_[x, x + 2], 4 * x, None, [100], merged=True).fit()
    assert lib.host(found.coef).dtype == np.float32
    assert_allclose(lib.host(found.coef), [2, 2], rtol=1e-4)


def test_a_refused_chunk_or_an_interrupt_changes_nothing(rng, monkeypatch):
    (X, y), (big, tall) = sample(rng), sample(rng, 200_000)
    stream = anysolve.Accumulator()
    stream.update(X, y)
    before = stream.fit().params
    X[:], y[:] = X + 1, 0  # the buffer holds copies
    for chunk, message in (
        ((X[:, :2], y), "2 features"),
        ((X, y * np.nan), "y holds NaN"),
        ((X, y, -np.ones(60)), "negative"),
        ((np.where(big > 5, np.inf, big), tall), "X holds an infinity"),
        ((X[None], y[None]), "batch axes"),
    ):
        with pytest.raises(ValueError, match=message):
            stream.update(*chunk)
    with pytest.raises(ValueError, match="intercept"):
        stream.merge(anysolve.Accumulator(intercept=False))

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(reduction, "reduce", interrupt)
        stream.update(big, tall)
    assert_array_equal(stream.fit().params, before)
    with pytest.raises(ValueError, match="no rows"):
        anysolve.Accumulator().fit()


def test_memory_does_not_grow_with_the_rows(rng):
    stream = anysolve.Accumulator()
    for _ in range(2100):
        stream.update(rng.standard_normal((2, 3)), rng.standard_normal(2))
    assert len(pickle.dumps(stream)) < 20_000
    assert stream.fit().nobs == 4200


@pytest.mark.parametrize("intercept", [True, False])
def test_a_checkpoint_resumes_on_any_back_end(lib, rng, tmp_path, intercept):
    (X, y), path = sample(rng), tmp_path / "checkpoint"
    streamed(np.array, X[:20], y[:20], None, [], intercept).save(path)
    stream = anysolve.load(path, like=lib([0.0]))
    stream.update(lib(X[20:40]), lib(y[20:40]))
    stream.save(path)
    stream = anysolve.load(path)
    stream.update(X[40:], y[40:])
    assert_allclose(
        stream.fit().stderr, anysolve.fit(X, y, intercept=intercept).stderr, rtol=lib.tolerance()
    )
    assert [each.name for each in tmp_path.iterdir()] == ["checkpoint"]
    anysolve.Accumulator().save(path)
    assert repr(anysolve.load(path)) == "<Accumulator: 0 rows>"


SAVED_MODELS = {
    "cluster": lambda X, y: anysolve.fit(X, y, cov_type="cluster", clusters=np.arange(60) % 9),
    "HAC": lambda X, y: anysolve.fit(X, y, cov_type="HAC", missing="drop", intercept=False),
    "collinear": lambda X, y: quiet_fit(X[:, :1] * X[:1, :], y),
    "robust": anysolve.fit_robust,
    "fgls": anysolve.fit_fgls,
}


@pytest.mark.parametrize("name", SAVED_MODELS)
def test_a_saved_fit_is_whole(lib, rng, tmp_path, name):
    X, y = sample(rng)
    found = SAVED_MODELS[name](lib(X), lib(y))
    found.save(tmp_path / "fit.npz")
    for like, host in ((None, np.asarray), (lib([0.0]), lib.host)):
        loaded = anysolve.load(tmp_path / "fit.npz", like=like)
        assert_array_equal(host(loaded.params), lib.host(found.params))
        assert_allclose(host(loaded.stderr), lib.host(found.stderr), rtol=lib.tolerance())
    assert str(loaded.summary()) == str(found.summary())


def test_bad_files(rng, tmp_path):
    path = tmp_path / "fit.npz"
    anysolve.fit(*sample(rng)).save(path)
    whole, arrays = path.read_bytes(), dict(np.load(path))
    newer = json.dumps(json.loads(str(arrays["header"])) | {"version": 3})
    for write, message in (
        (lambda: path.write_bytes(whole[: len(whole) // 2]), "truncated"),
        (lambda: path.write_bytes(b""), "truncated"),
        (lambda: path.write_bytes(pickle.dumps([1])), "another format"),
        (lambda: np.savez(path, x=[1]), "another format"),
        (lambda: np.savez(path, **(arrays | {"rss": np.array([None])})), "another format"),
        (lambda: np.savez(path, header=arrays["header"]), "damaged"),
        (lambda: np.savez(path, **(arrays | {"header": newer})), "version 3.*Upgrade"),
    ):
        write()
        with pytest.raises(ValueError, match=message):
            anysolve.load(path)


def test_a_failed_save_keeps_the_old_file(rng, tmp_path, monkeypatch):
    path, found = tmp_path / "fit.npz", anysolve.fit(*sample(rng))
    path.write_bytes(b"old")

    def full_disk(file, **_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match=r"fit\.npz"):
        found.save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_version_1_files_open():
    """Written from x = 0..9 and y = x², the accumulator holding the first six rows."""
    x = np.arange(10.0)
    found, stream = (
        anysolve.load(FIXTURES / "fit_v1.npz"),
        anysolve.load(FIXTURES / "accumulator_v1.npz"),
    )
    assert found.names == ["Intercept", "x"]
    assert_allclose(found.params, [-12, 9])
    assert_allclose(found.stderr, anysolve.fit(x, x * x, cov_type="HC3").stderr)
    stream.update(x[6:], x[6:] ** 2)
    assert_allclose(stream.fit().params, [-12, 9])
    assert_allclose(stream.fit().sigma, np.sqrt(528 / 8))


@pytest.mark.float64
def test_a_float64_chunk_is_not_rounded_to_an_earlier_float32_one(lib, rng):
    stream = anysolve.Accumulator()
    for x in (rng.random(10, np.float32), rng.random(500)):
        stream.update(lib(x), lib(2 * x))
    assert_allclose(lib.host(stream.fit().coef), [2], rtol=1e-13)


@pytest.mark.parametrize("ridge", [0.0, 1.0])
def test_a_wide_stream_costs_the_size_of_its_rows(rng, tmp_path, ridge):
    X, y = rng.standard_normal((20, 30_000)), rng.standard_normal(20)
    tracemalloc.start()
    try:
        stream = streamed(np.asarray, X, y, None, [5, 12], merged=True)
        found, peak = stream.fit(ridge=ridge), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    centred = X - X.mean(axis=0)
    dual = np.linalg.solve(centred @ centred.T + ridge * np.eye(20) + 1, y - y.mean())
    assert relative_error(found.coef, centred.T @ dual) < 1e-11
    stream.save(tmp_path / "stream")
    assert peak < 20 * X.nbytes and (tmp_path / "stream").stat().st_size < 1.2 * X.nbytes


def test_threads_that_share_a_stream_lose_no_rows(rng):
    (X, y), stream = sample(rng, 200_000), anysolve.Accumulator()
    edges = np.sort(np.r_[rng.integers(50_000, size=200), 50_000])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(stream.update, np.split(X, edges), np.split(y, edges)))
    for twin in (copy.copy(stream), copy.deepcopy(stream), pickle.loads(pickle.dumps(stream))):
        twin.update(X[:7], y[:7])
        assert twin.fit().nobs == 200_007
    stream.merge(stream)
    assert stream.fit().nobs == 400_000
    assert_allclose(stream.fit().params, np.linalg.lstsq(np.c_[y * 0 + 1, X], y)[0])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_process_does_not_inherit_the_lock_as_held(rng):
    (X, y), stream, reading = sample(rng), anysolve.Accumulator(), threading.Event()

    class Slow:
        def __array__(self, dtype=None, copy=None):
            reading.set()
            time.sleep(0.1)
            return X

    thread = threading.Thread(target=stream.update, args=(Slow(), y))
    thread.start()
    assert reading.wait(10)
    if (child := os.fork()) == 0:
        os._exit(stream._lock.locked() or repr(stream) != "<Accumulator: 60 rows>")
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_constant_target_that_is_predicted_scores_one(rng):
    X, y, stream = rng.standard_normal((600, 3)), np.full(600, 3.0), anysolve.Accumulator()
    stream.update(X, y)
    assert anysolve.fit(X, y).score(stream) == 1
    assert anysolve.fit(X, y + 1e-12).score(stream) == 0
