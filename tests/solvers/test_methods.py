"""Each method's own solution, with no refinement to hide a fault; and each rung of the ladder."""

import numpy as np
import pytest
from helpers import draw

import anysolve
from anysolve.solvers import refine, rungs
from benchmarks.truth import conditioned, exact_solution, relative_error

METHODS = ["cholesky", "qr", "pinv", "svd"]


@pytest.fixture
def unrefined(monkeypatch):
    def only_estimated(factor, rhs, policy, now):
        return now._replace(estimate=refine.step(factor, rhs, now).estimate), None

    monkeypatch.setattr(refine, "in_working_precision", only_estimated)


@pytest.mark.filterwarnings("ignore::anysolve.AccuracyWarning")  # no step has measured the error
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(30, 4), (4, 30)])
@pytest.mark.parametrize("ridge", [0, 0.5])
@pytest.mark.parametrize("intercept", [False, True])
def test_the_first_solution(lib, rng, unrefined, method, shape, ridge, intercept):
    X, y, w = draw(rng, shape), draw(rng, shape[0]), rng.uniform(0.5, 2, shape[0])
    options = {"weights": lib(w), "ridge": ridge, "method": method, "intercept": intercept}
    found = anysolve.fit(lib(X), lib(y), **options)
    exact = exact_solution(X, y, w, ridge, intercept)
    assert relative_error(lib.host(found.params), exact) < 10 * lib.tolerance()
    assert found.method == method


@pytest.mark.float64
@pytest.mark.filterwarnings("ignore::anysolve.AccuracyWarning")
@pytest.mark.parametrize("method", ["qr", "pinv", "svd"])
@pytest.mark.parametrize(("shape", "targets"), [((30, 4), 1), ((30, 4), 3000), ((4, 30), 1)])
def test_orthogonal_methods_do_not_square_the_condition(
    lib, rng, unrefined, method, shape, targets
):
    """At κ = 1e6 they keep about ten digits, where normal equations would keep four."""
    A, b = conditioned(rng, *shape, 1e6)
    found = anysolve.lstsq(lib(A), lib(np.tile(b[:, None], targets)), method=method)
    assert relative_error(lib.host(found.x)[:, -1], exact_solution(A, b)) < 1e-8


@pytest.mark.filterwarnings("ignore::anysolve.AccuracyWarning")
@pytest.mark.parametrize("method", ["qr", "pinv"])
@pytest.mark.parametrize("shape", [(400, 20), (20, 400)])
@pytest.mark.parametrize("cond", [1, 300])
@pytest.mark.parametrize("plain", [True, False])
def test_the_first_solution_by_cholesky_qr(lib, rng, unrefined, method, shape, cond, plain):
    X, y = exactly(rng, *shape, cond), draw(rng, shape[0])
    w, ridge = (None, 0.0) if plain else (rng.uniform(0.5, 2, shape[0]), 1e-4)
    options = {"ridge": ridge, "method": method, "intercept": not plain}
    X, y, w = lib(X), lib(y), None if plain else lib(w)
    found, refined = anysolve.fit(X, y, weights=w, **options), lapacks_solution(lib, X, y, w, ridge)
    assert relative_error(lib.host(found.params), refined) < cond**2 * 10 * lib.tolerance()
    assert found.method == method


def lapacks_solution(lib, X, y, w, ridge):
    """With an intercept if there are weights."""
    X, y = (lib.host(each).astype(float) for each in (X, y))
    if w is None:
        return np.linalg.lstsq(X, y)[0]
    roots, n = lib.host(w).astype(float) ** 0.5, X.shape[1]
    rows = np.r_[np.c_[roots, roots[:, None] * X], np.c_[np.zeros(n), ridge**0.5 * np.eye(n)]]
    return np.linalg.lstsq(rows, np.r_[roots * y, np.zeros(n)])[0]


@pytest.mark.parametrize("method", ["qr", "pinv"])
@pytest.mark.parametrize("cond", [1, 1e3, 1e6, 1e11])
def test_a_large_named_factor_is_as_good_as_householders(rng, method, cond):
    """Refinement cannot repair a covariance, which from the normal equations errs by κ²u."""
    X, y = exactly(rng, 400, 20, cond), draw(rng, 400)
    found = anysolve.fit(X, y, method=method, intercept=False)
    expected = np.linalg.norm(np.linalg.inv(np.linalg.qr(X, mode="r")), axis=1)
    assert np.allclose(found.stderr / found.sigma, expected, rtol=cond * 1e-14, atol=0)
    assert found.method == method


@pytest.mark.slow("jax")
@pytest.mark.parametrize("method", ["qr", "pinv"])
def test_large_named_methods_see_bad_and_extreme_values(lib, rng, method):
    A, b = np.stack([exactly(rng, 400, 20, 10)] * 3), np.stack([draw(rng, 400)] * 3)
    A[1, 7, 3], A[2] = np.nan, A[2] * 2.0**-100
    with pytest.raises(ValueError, match="NaN"):
        anysolve.lstsq(lib(A), lib(b), method=method)
    x = lib.host(anysolve.lstsq(lib(A), lib(b), method=method, missing="propagate").x)
    assert np.isnan(x[1]).all()
    assert relative_error(x[2] * 2.0**-100, x[0]) < lib.tolerance()
    with pytest.raises(anysolve.SingularMatrixError):
        anysolve.lstsq(lib(duplicated(A[0])), lib(b[0]), method=method)


@pytest.mark.slow("jax")
@pytest.mark.parametrize("method", ["auto", *METHODS])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_later_targets_may_hold_anything_in_an_absent_row(lib, rng, method, bad):
    A, b, w = draw(rng, (400, 20)), draw(rng, (400, 300)), np.r_[0, np.ones(399)]
    b[0], expected = bad, np.linalg.lstsq(A[1:], b[1:])[0]
    options = {"weights": lib(w), "method": method}
    later = anysolve.factorize(lib(A), **options).solve(lib(b[:, 0]))
    assert relative_error(lib.host(later.x), expected[:, 0]) < 10 * lib.tolerance()
    if method == "auto":  # which solves many targets a chunk at a time
        many = anysolve.lstsq(lib(A), lib(np.tile(b, 8)), **options)
        assert relative_error(lib.host(many.x)[:, -1], expected[:, -1]) < 10 * lib.tolerance()


@pytest.mark.parametrize("method", ["auto", *METHODS])
@pytest.mark.parametrize("rows", [100, 500])
def test_a_solution_whose_square_underflows(rng, method, rows):
    A, b = draw(rng, (rows, 24)), draw(rng, rows)
    x = anysolve.lstsq(A * 2.0**-570, b, ridge=1.0, method=method).x
    assert relative_error(x * 2.0**570, A.T @ b) < 1e-14


@pytest.mark.parametrize("kind", ["κ 100", "κ 1e5", "dependent", "complex", "huge"])
def test_a_float32_factor_costs_float64_rows_no_digit(rng, kind):
    A = draw(rng, (7200, 300)) @ exactly(rng, 300, 300, 1e5 if kind == "κ 1e5" else 100)
    if kind == "dependent":
        A[:, 0] = A[:, 1]
    A = A * {"complex": 1 + 2j, "huge": 1e30}.get(kind, 1)
    b = A @ draw(rng, 300) + 0.01 * abs(A).mean() * draw(rng, 7200)
    found, exact = anysolve.lstsq(A, b), anysolve.lstsq(A, b, precise=True)
    assert found.rank == exact.rank
    assert relative_error(found.x, exact.x) < min(3 * found.error, 1e-13)
    assert relative_error(exact.x, np.linalg.lstsq(A, b)[0]) < 1e-8


def duplicated(A):
    return np.c_[A, A[:, 0]]


def exactly(rng, m, n, cond):
    return conditioned(rng, m, n, cond, 1)[0]


#: For each rung, a matrix that it should be the last to see, and the options that lead there.
RUNGS = {
    "elimination": lambda rng: (exactly(rng, 200, 200, 100), {}),
    "single_gram": lambda rng: (exactly(rng, 400, 100, 3).astype(np.float32), {}),
    "single_preconditioner": lambda rng: (rng.standard_normal((7200, 300)), {}),
    "gram": lambda rng: (exactly(rng, 40, 4, 100), {}),
    "second_gram": lambda rng: (exactly(rng, 40, 4, 1e6), {}),
    "null_space": lambda rng: (duplicated(exactly(rng, 40, 4, 10)), {}),
    "householder": lambda rng: (exactly(rng, 40, 4, 1e10), {}),
    "full_spectrum": lambda rng: (exactly(rng, 40, 4, 1e13), {}),
    "cut_spectrum": lambda rng: (duplicated(exactly(rng, 40, 4, 1e7)), {}),
    "qr_from_gram": lambda rng: (exactly(rng, 400, 20, 100).astype(np.float32), {"method": "qr"}),
    "pinv_from_gram": lambda rng: (exactly(rng, 400, 20, 100), {"method": "pinv"}),
    "pseudo_inverse": lambda rng: (exactly(rng, 40, 4, 1e8), {"method": "pinv"}),
    "scaled_rows": lambda rng: (exactly(rng, 24, 30, 10) * 1.2 ** np.arange(30), {}),
    "svd_of_transpose": lambda rng: (exactly(rng, 4, 9, 1e3), {"method": "svd"}),
    "independent_rows": lambda rng: (exactly(rng, 4, 9, 1e11), {"method": "qr"}),
    "independent_columns": lambda rng: (exactly(rng, 4, 9, 1e10), {}),
}
#: Tested in `backends/test_slow_float64.py`.
ON_A_CARD = ["qr_from_single_gram", "rounded_gram"]


def test_every_rung_has_a_case():
    listed = {rung for ladders in rungs.LADDERS.values() for ladder in ladders for rung in ladder}
    assert {rung.__name__ for rung in listed} == {*RUNGS, *ON_A_CARD}


@pytest.mark.parametrize("name", RUNGS)
def test_each_rung_accepts_its_own_and_solves_it(rng, monkeypatch, name):
    """A rung that broke would pass its matrix on, or hand refinement a useless start."""
    A, options = RUNGS[name](rng)
    b, attempts = (A @ np.ones(A.shape[1])).astype(A.dtype), []

    def recorded(rung):
        def run(attempt, policy):
            tried = rung(attempt, policy)
            attempts.extend([(rung.__name__, tried)] if tried else [])
            return tried

        return run

    listed = rungs.LADDERS[options.get("method", "auto")]
    spies = [[recorded(rung) for rung in ladder] for ladder in listed]
    monkeypatch.setitem(rungs.LADDERS, options.get("method", "auto"), spies)
    found = anysolve.lstsq(A, b, **options)
    last, attempt = attempts[-1]
    assert last == name

    factor, rhs, x = attempt.start
    rows, first = factor.problem.matrix.data[0], x[0, :, 0]
    fitted = rows @ first if rhs.primal is None else rows.T @ (rows @ first)
    assert relative_error(fitted, b) < 1e-3
    expected = np.linalg.lstsq(A.astype(float), b)[0] if A.size > 1000 else exact_solution(A, b)
    assert relative_error(found.x, expected) < (1e-6 if A.dtype == np.float32 else 1e-10)
