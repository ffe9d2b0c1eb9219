"""Accumulators, Dask and partial_fit give what the in-memory fit gives, or say why not."""

import importlib.util
from functools import partial

import numpy as np
import pytest
from helpers import close, dummy_trap, sample, streamed, with_warnings
from numpy.testing import assert_allclose

import anysolve
from anysolve import AccuracyWarning, CollinearityWarning
from benchmarks.truth import conditioned, exact_solution, relative_error


def rows_of(x, rows):
    return x.iloc[rows] if hasattr(x, "iloc") else x[(rows, ...)]


def chunks(height, *arrays):
    for low in range(0, (count := arrays[0].shape[0]), height):
        yield [rows_of(x, slice(low, min(low + height, count))) for x in arrays]


def accumulated(X, y, height, *, intercept=True, ridge=0.0):
    stream = anysolve.Accumulator(intercept=intercept)
    for chunk in chunks(height, X, y):
        stream.update(*chunk)
    return stream.fit(ridge=ridge)


def merged(X, y, height, *, intercept=True, ridge=0.0):
    total = anysolve.Accumulator(intercept=intercept)
    for chunk in chunks(height, X, y):
        stream = anysolve.Accumulator(intercept=intercept)
        stream.update(*chunk)
        total.merge(stream)
    return total.fit(ridge=ridge)


def with_dask(X, y, height, **options):
    dask = pytest.importorskip("dask")
    if hasattr(X, "iloc"):
        X = importlib.import_module("dask.dataframe").from_pandas(X, chunksize=height)
    elif isinstance(X, np.ndarray):
        X = importlib.import_module("dask.array").from_array(X, chunks=(height, -1))
    else:
        pytest.skip("Dask's own arrays hold NumPy's")
    with dask.config.set(scheduler="synchronous"):
        return anysolve.fit(X, y, **options)


def estimator(intercept=True, ridge=0.0):
    ours = pytest.importorskip("anysolve.sklearn")
    kind = partial(ours.Ridge, ridge) if np.any(ridge) else ours.LinearRegression
    return kind(fit_intercept=intercept)


def partial_fits(X, y, height, *, intercept=True, ridge=0.0, first="partial_fit"):
    """Only the last call's warnings get out."""
    model, (*early, last) = estimator(intercept, ridge), chunks(height, X, y)
    for i, chunk in enumerate(early):
        with_warnings(partial(getattr(model, "partial_fit" if i else first), *chunk))
    return model.partial_fit(*last).result_


continued = partial(partial_fits, first="fit")
DOORS = {
    "update": accumulated,
    "merge": merged,
    "dask": with_dask,
    "partial_fit": partial_fits,
    "fit, partial_fit": continued,
}
each_door = pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)


def unexplained(fit):
    """1 - R², which a ridge fit stores but does not offer."""
    return fit._state.rss / fit._state.total


def warned_of_collinearity(door, caught):
    """The estimators keep silent on it, as scikit-learn's do."""
    return caught == (set() if door in (partial_fits, continued) else {CollinearityWarning})


@each_door
def test_a_frames_columns_keep_their_own_precision(rng, door):
    pd = pytest.importorskip("pandas")
    celsius = rng.uniform(-10, 35, 1000)
    frame = pd.DataFrame({"c": celsius.astype(np.float32), "f": 1.8 * celsius + 32})
    frame["t"] = 1.7e9 + rng.uniform(size=1000)  # which float32 could not tell from a constant
    y = 2 * celsius + (frame["t"].to_numpy() - 1.7e9) + 0.1 * rng.standard_normal(1000)
    found, caught = with_warnings(partial(door, frame, y, 300))
    assert warned_of_collinearity(door, caught) and found.rank == 3
    assert_allclose(found.coef, [2 / 4.24, 3.6 / 4.24, 1], rtol=0.03)


@each_door
@pytest.mark.slow("jax")
def test_half_precision_rounding_is_no_signal_but_whole_numbers_are_exact(lib, rng, door):
    if "strict" in lib.description:
        pytest.skip("the standard has no half precision")
    celsius, year = rng.uniform(-10, 35, 600), rng.integers(2023, 2025, 600)
    X, y = np.c_[celsius, 1.8 * celsius + 32, year], 2 * celsius + 3 * (year - 2023)
    found, caught = with_warnings(partial(door, lib(X, np.float16), lib(y, np.float32), 250))
    assert warned_of_collinearity(door, caught) and lib.host(found.rank) == 3
    assert_allclose(lib.host(found.coef), [2 / 4.24, 3.6 / 4.24, 3], rtol=0.01)


@pytest.mark.parametrize("saved", [False, True])
def test_precision_is_kept_across_chunks_of_different_dtypes(rng, tmp_path, saved):
    celsius, year = rng.uniform(-10, 35, 200), rng.integers(2023, 2025, 200).astype(float)
    year[100:] += rng.uniform(size=100)
    X, y = np.c_[celsius, 1.8 * celsius + 32, year], 2 * celsius + 3 * (year - 2023)
    stream = anysolve.Accumulator()
    stream.update(X[:100].astype(np.float16), y[:100])
    if saved:
        stream.save(tmp_path / "stream")
        stream = anysolve.load(tmp_path / "stream")
    stream.update(X[100:], y[100:])
    with pytest.warns(CollinearityWarning, match="rank 3 of 4"):
        assert_allclose(stream.fit().coef, [2 / 4.24, 3.6 / 4.24, 3], rtol=0.01)


@pytest.mark.float64
@each_door
def test_a_tiny_ridge_on_dependent_columns_is_right_or_warns(lib, rng, door):
    a, b = rng.integers(0, 200_000, (2, 1000)).astype(float)
    X, y = np.c_[a, b, a + b], a - b + 1e4 * rng.standard_normal(1000)
    found, caught = with_warnings(partial(door, lib(X), lib(y), 300, ridge=1e-6))
    exact = exact_solution(X, y, ridge=1e-6, intercept=True)
    error = relative_error(lib.host(found.params), exact)
    assert error <= lib.host(found.error) and (error < 1e-2 or AccuracyWarning in caught)


@pytest.mark.float64
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow("jax")
def test_the_error_is_honest_and_every_miss_warns(lib, seed):
    rng = np.random.default_rng(seed)
    rows, cond, residual = (60, 4)[seed % 4 == 3], 10.0 ** rng.uniform(0, 11), rng.choice([0, 1])
    X, y = conditioned(rng, rows, 5, cond, residual)
    options = {"intercept": seed % 2 == 0, "ridge": rng.choice([0, cond**-2])}
    found, caught = with_warnings(partial(merged, lib(X), lib(y), rows // 3, **options))
    error = relative_error(lib.host(found.params), exact_solution(X, y, **options))
    assert error <= lib.host(found.error)
    assert AccuracyWarning in caught if error > 1e-2 else cond > 1e5 or not caught


@each_door
@pytest.mark.parametrize("seed", range(12))
def test_the_doors_agree(door, seed):
    pd, rng = pytest.importorskip("pandas"), np.random.default_rng(seed)
    rows, width = (8, 14) if seed % 4 == 3 and door is not continued else (90, 4)
    values = rng.standard_normal((rows, width)) * 10.0 ** rng.integers(0, 3, width)
    values += rng.choice([0, 100], width)
    if seed % 3 == 0:
        values[:, -1] = 2 * values[:, 0]
    dtypes = rng.choice([np.float64, np.float32, np.int64], width)
    dtypes[0] = np.float64
    frame = pd.DataFrame({f"c{j}": values[:, j].astype(dtypes[j]) for j in range(width)})
    y = values @ rng.standard_normal(width) + rng.standard_normal(rows)
    options = {"intercept": seed % 2 == 0, "ridge": rng.choice([0, 0.5])}
    expected, _ = with_warnings(partial(anysolve.fit, frame, y, **options))
    found, caught = with_warnings(partial(door, frame, y, rows // 3 + 1, **options))
    assert found.rank == expected.rank and AccuracyWarning not in caught
    assert relative_error(found.params, expected.params) < 1e-6
    assert_allclose(unexplained(found), unexplained(expected), rtol=1e-7, atol=1e-20)


# Integers past 2⁵³


@pytest.mark.float64
@pytest.mark.parametrize("where", ["X", "y"])
@each_door
def test_integers_are_judged_over_the_whole_stream(lib, door, where):
    steps = np.arange(60)

    def fitted(gap):
        stamps = 1_700_000_000_000_000_000 + gap * steps
        X, y = (stamps[:, None], 1.0 * steps) if where == "X" else (1.0 * steps[:, None], stamps)
        return lib.host(door(lib(X), lib(y), 3).coef)

    gap = 1_000_000_007  # three rows span too little, and sixty enough
    if door is continued:  # for which `fit` judges the first three alone
        gap *= 20
    assert_allclose(fitted(gap), [1 / gap if where == "X" else gap], rtol=1e-8)
    told = partial(pytest.warns, AccuracyWarning)
    told = told if door is partial_fits else partial(pytest.raises, ValueError)
    with told(match=f"{where} holds integers that span.*Subtract an offset"):
        with_warnings(partial(fitted, 10)) if door is not partial_fits else fitted(100_001)


def test_integers_in_frames_in_files_and_in_absent_rows(tmp_path):
    pd = pytest.importorskip("pandas")
    steps, stream = np.arange(20.0), anysolve.Accumulator()
    stamps = np.uint64(2**64 - 200) + 10 * np.arange(20, dtype=np.uint64)
    stamps[0], frame = 0, pd.DataFrame({"x": steps})
    stream.update(frame.assign(t=stamps), steps, np.sign(steps))
    stream.save(tmp_path / "stream")
    with pytest.raises(ValueError, match="Column 't' of X holds integers"):
        anysolve.load(tmp_path / "stream").fit()
    targets = frame.assign(t=stamps)[1:]
    for door in (partial(accumulated, height=5), anysolve.fit):
        with pytest.raises(ValueError, match="Column 't' of y holds integers"):
            door(frame[1:], targets)
    constant = np.full(20, 2**60 + 1)
    assert_allclose(accumulated(steps, constant, 5).intercept, 2.0**60)


def test_the_estimators_see_integers_before_they_are_rounded():
    steps = np.arange(20)
    stamps = 1_700_000_000_000_000_000 + 10 * steps
    for X, y in ((steps[:, None], stamps), (stamps[:, None], steps)):
        with pytest.raises(ValueError, match="holds integers that span 190"):
            estimator().fit(X, y)


# partial_fit


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_column_lost_to_rounding_warns_and_a_dummy_trap_does_not(lib, rng, method):
    steps = np.arange(10, dtype=np.float32)
    with pytest.warns(CollinearityWarning, match="x0 varies"):
        getattr(estimator(), method)(lib((1.7e9 + 128 * steps)[:, None]), steps)
    X = dummy_trap(rng, 50).astype(np.float32)
    model, caught = with_warnings(partial(getattr(estimator(), method), lib(X), X[:, 1]))
    assert model.rank_ == 3 and not caught


@pytest.mark.parametrize("first", ["fit", "partial_fit"])
@pytest.mark.slow("jax")
def test_a_constant_column_is_not_taken_for_a_lost_one(lib, rng, first):
    X, y = sample(rng)
    X = np.c_[X, np.full((60, 3), [0.1, 1e9 / 3, -7.7])]
    found, caught = with_warnings(partial(partial_fits, lib(X), lib(y), 23, first=first))
    assert lib.host(found.rank) == 4 and not caught


@pytest.mark.float64
@pytest.mark.parametrize(("before", "after"), [(1, 1), (1, 50), (1, 0.01), ([0, 2], [3, 0.5])])
@pytest.mark.slow("jax")
def test_partial_fit_continues_an_ill_conditioned_ridge(lib, rng, before, after):
    t = rng.uniform(0, 100, 200)
    X, Y = t[:, None] ** np.arange(1, 11), np.c_[np.sin(t / 10), t] + rng.standard_normal((200, 2))
    model = estimator(ridge=before).fit(lib(X[:150]), Y[:150])
    model.set_params(alpha=after).partial_fit(lib(X[150:]), Y[150:])
    for j, ridge in enumerate(np.broadcast_to(after, 2)):
        exact = exact_solution(X, Y[:, j], ridge=ridge, intercept=True)
        assert relative_error(lib.host(model.result_.params)[:, j], exact) < 1e-6
        share = np.mean((Y[:, j] - exact[0] - X @ exact[1:]) ** 2) / Y[:, j].var()
        assert_allclose(lib.host(unexplained(model.result_)).ravel()[j], share, rtol=1e-6)


@pytest.mark.parametrize("ridge", [2.0, 0.0, [1e-3, 1e3]])
@pytest.mark.slow("jax")
def test_partial_fit_remembers_a_constant_column(lib, rng, ridge):
    X = np.c_[np.ones(80), rng.standard_normal(80), dummy_trap(rng, 80)]
    Y = 100 + rng.standard_normal((80, 2))
    found = continued(lib(X), lib(Y), 50, intercept=False, ridge=ridge)
    about_mean = np.sum((Y - X @ estimator(False, ridge).fit(X, Y).coef_.T) ** 2, 0) / Y.var(0) / 80
    assert_allclose(
        lib.host(unexplained(found)).ravel(), about_mean, rtol=1e-8 if lib.has_float64 else 0.05
    )


def test_partial_fit_refuses_to_lower_a_penalty_that_hid_the_rows(lib, rng):
    X, y = sample(rng)
    model = estimator(ridge=1e14).fit(lib(X[:50]), y[:50])
    with pytest.raises(ValueError, match="so much smaller an alpha"):
        model.set_params(alpha=1.0).partial_fit(lib(X[50:]), y[50:])
    model.set_params(alpha=1e14).partial_fit(lib(X[50:]), y[50:])
    close(lib, 1e14 * model.coef_, (X - X.mean(0)).T @ y)


# Dask's options


def test_dask_takes_rcond_and_ridge_weights_and_refuses_not_to_wait(rng):
    X, y = sample(rng)
    X[:, 2] = X[:, 1] + 1e-4 * X[:, 2]
    with pytest.warns(CollinearityWarning):
        found, expected = with_dask(X, y, 25, rcond=1e-3), anysolve.fit(X, y, rcond=1e-3)
    assert found.rank == 3
    assert_allclose(found.params, expected.params)
    options = {"ridge": 5.0, "ridge_weights": [0, 1, 4]}
    found = with_dask(X, y, 25, **options)
    assert found.ridge == 5
    assert_allclose(found.params, anysolve.fit(X, y, **options).params)
    with pytest.raises(ValueError, match="sync=False"):
        with_dask(X, y, 25, sync=False)


@pytest.mark.parametrize("merge", [False, True])
def test_no_features(lib, rng, merge):
    X, y = np.empty((30, 0)), rng.standard_normal(30)
    found = streamed(lib, X, y, None, [10], merged=merge).fit()
    close(lib, found.params, [y.mean()])
    close(lib, found.stderr, [y.std(ddof=1) / 30**0.5])
    found = streamed(lib, X, y, None, [10], intercept=False, merged=merge).fit()
    assert found.params.shape == (0,)
    close(lib, found.sigma, np.sqrt(y @ y / 30))


def test_dask_robust_errors_of_float32_rows_are_those_of_their_values(rng):
    X = rng.standard_normal((400, 16)).astype(np.float32)
    X[1] *= 1e4
    y = (X.sum(axis=1) + rng.standard_normal(400)).astype(np.float32)
    expected = anysolve.fit(X.astype(float), y.astype(float), cov_type="HC3").stderr
    assert_allclose(with_dask(X, y, 100, cov_type="HC3").stderr, expected, rtol=1e-5)
