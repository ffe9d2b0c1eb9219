"""float32 input on a card whose float64 is slow: no large float64 product, and QR's accuracy."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import scipy.linalg
from helpers import dummy_trap, quiet_fit

import anysolve
from anysolve.backends import base
from anysolve.solvers import passes, precision, transposing
from benchmarks.truth import conditioned

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.family("torch")


@pytest.fixture(autouse=True)
def small_problems_count_as_large(monkeypatch):
    monkeypatch.setattr(precision, "_GPU_SINGLE_WORK", 0)
    monkeypatch.setattr(precision, "_GPU_NULL_SPACE_WORK", 0)


@contextmanager
def products(tf32):
    matmul = torch.backends.cuda.matmul
    former, matmul.fp32_precision = matmul.fp32_precision, "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = former


def on_card(x, dtype="float32"):
    return None if x is None else torch.tensor(x).to(getattr(torch, dtype)).cuda()


def host(x):
    return None if x is None else x.detach().cpu().double().numpy()


def distance(x, exact):
    return np.linalg.norm(x - exact, axis=-2) / np.linalg.norm(exact, axis=-2)


@dataclass(frozen=True)
class Case:
    rows: int = 6000
    columns: int = 24
    cond: float = 10
    targets: int = 1
    members: int = 1
    dtype: str = "float32"
    weighted: bool = False
    ridge: float = 0.0
    intercept: bool = False
    order: str = "random"
    scale: float = 1.0
    noise: float = 0.1
    offset: float = 3.0

    def __str__(self):
        changed = (f"{k}={v}" for k, v in vars(self).items() if v != getattr(Case, k))
        return ",".join(changed) or "plain"

    def draw(self, rng):
        m, n, rank = self.rows, self.columns, min(self.rows, self.columns)
        left, right = (np.linalg.qr(rng.standard_normal((size, rank))).Q for size in (rank, n))
        mixing = (left * self.cond ** -np.linspace(0, 1, rank)) @ right.T
        A = rng.standard_normal((self.members, m, rank)) @ mixing
        if m < n:
            A = np.linalg.qr(rng.standard_normal((self.members, m, m))).Q @ mixing
        A += self.offset * self.intercept * A.std()
        b = A @ rng.standard_normal((self.members, n, self.targets))
        b += self.noise * b.std() * rng.standard_normal(b.shape)
        if self.order != "random":
            rows = np.argsort(b[0, :, 0])
            rows = np.repeat(rows[::50], 50)[:m] if self.order == "repeated" else rows
            A, b = A[:, rows], b[:, rows]
        weights = rng.uniform(0.1, 3, (self.members, m)) if self.weighted else None
        return on_card(A * self.scale, self.dtype), on_card(b * self.scale), on_card(weights)

    def solve(self, A, b, weights, **options):
        options |= {"weights": weights, "ridge": self.ridge}
        if self.intercept:
            found = anysolve.fit(A, b, **options)
            return found.params, found
        found = anysolve.lstsq(A, b, **options)
        return found.x, found

    def by_qr(self, A, b, weights, dtype, order=slice(None)):
        """LAPACK's solution in `dtype`, of the weighted rows above those of the ridge."""
        A, b, first = host(A), host(b), int(self.intercept)
        roots = np.ones_like(A[..., :1]) if weights is None else host(weights)[..., None] ** 0.5
        A, b = roots * np.concatenate([np.ones_like(roots)[..., :first], A], -1), roots * b
        ridge = self.ridge**0.5 * np.eye(A.shape[-1])[first:] if self.ridge else A[0, :0]
        solutions = []
        for rows, values in zip(A[:, order], b[:, order], strict=True):
            rows = np.vstack([rows, ridge]).astype(dtype)
            padded = np.zeros((max(rows.shape), self.targets), dtype)
            padded[: self.rows] = values
            gels = scipy.linalg.get_lapack_funcs("gels", (rows,))
            solutions.append(gels(rows, padded)[1][: rows.shape[1]])
        return np.array(solutions, float)

    def check(self, x, found, *data):
        exact = self.by_qr(*data, np.float64)
        error, rng = distance(host(x), exact), np.random.default_rng(0)
        # One direction dominates QR's error, so a single order of the rows can be lucky.
        orders = [np.arange(self.rows), *(rng.permutation(self.rows) for _ in range(2))]
        of_qr = [distance(self.by_qr(*data, np.float32, rows), exact).max() for rows in orders]
        assert error.max() <= max(1e-6, 3 * max(of_qr))
        assert (error <= 3 * host(found.error)).all()
        full = self.columns + self.intercept
        assert (host(found.rank) == (full if self.ridge else min(self.rows, full))).all()

    def float64_products(self, cost):
        """In units of the Gram product."""
        gram = 2 * self.members * self.rows * self.columns * min(self.rows, self.columns)
        return cost.flops["float64"] / gram


WIDE = Case(rows=24, columns=1200)
WITHIN_REACH = [
    Case(),
    Case(cond=100),
    Case(cond=100, noise=0),
    Case(cond=100, noise=3),
    Case(cond=1000),
    Case(cond=30, dtype="bfloat16"),
    Case(cond=30, dtype="float16", intercept=True),
    Case(cond=100, weighted=True),
    Case(cond=100, ridge=1.0, intercept=True),
    Case(cond=100, weighted=True, intercept=True),
    Case(cond=30, targets=40),
    Case(cond=30, targets=40, ridge=1.0, intercept=True, dtype="bfloat16"),
    Case(columns=130, cond=30, targets=5, ridge=1.0, intercept=True),
    Case(rows=3000, members=3, cond=100, weighted=True),
    Case(rows=9000, columns=130, cond=100),
    Case(cond=100, order="sorted", intercept=True),
    Case(cond=30, order="repeated"),
    Case(columns=70, cond=500, targets=9, order="sorted", noise=3),
    Case(columns=33, cond=500, targets=9, order="repeated", noise=3, ridge=1.0),
    Case(rows=60_000, cond=100, order="sorted"),
    Case(rows=3000, members=14, cond=100),
    Case(scale=1e-6),
    Case(scale=1e6, intercept=True),
    replace(WIDE, cond=1),
    replace(WIDE, ridge=0.1, targets=6, intercept=True, members=2),
    replace(WIDE, ridge=0.1, weighted=True, cond=100),
]
BEYOND_REACH = [
    Case(cond=1e5),
    Case(cond=1e5, intercept=True, weighted=True),
    Case(scale=1e-25),
    Case(scale=1e25, intercept=True),
    Case(scale=1e-18, order="repeated"),
    replace(WIDE, cond=1e4),
    replace(WIDE, scale=1e-22),
]
both_settings = pytest.mark.parametrize("tf32", [False, True], ids=["ieee", "tf32"])


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("cond", [1, 100])
def test_the_error_estimate_holds_on_long_runs_of_one_row(card, rng, cond, streamed):
    """Their roundings all lean one way, and a large residual carries that into x."""
    X = conditioned(rng, 64, 24, cond)[0].astype(np.float32)
    y = (X @ rng.standard_normal((24, 30)) + 10 * rng.standard_normal((64, 30))).astype(np.float32)
    exact = np.linalg.lstsq(X.astype(float), y.astype(float))[0]
    X, y = (on_card(np.repeat(each, 2048, axis=0)) for each in (X, y))
    stream = anysolve.Accumulator(intercept=False)
    if streamed:
        stream.update(X, y)
    found = stream.fit() if streamed else anysolve.fit(X, y, intercept=False)
    assert (distance(host(found.params), exact) <= 3 * host(found.error)).all()


def recorded(card, tf32, call):
    results = []
    with products(tf32):
        cost = card.record(lambda: results.append(call()))
    return results[0], cost


@both_settings
@pytest.mark.parametrize("case", WITHIN_REACH, ids=str)
def test_float32_products_give_the_accuracy_of_qr(card, rng, case, tf32):
    data = case.draw(rng)
    solved, cost = recorded(card, tf32, lambda: case.solve(*data))
    case.check(*solved, *data)
    assert case.float64_products(cost) < 0.25
    assert bool(cost.flops["tf32"]) == tf32


@pytest.mark.parametrize(
    "case",
    [
        replace(WIDE, ridge=0.1, intercept=True, targets=3, members=3, offset=1000),
        replace(WIDE, ridge=0.1, intercept=True, weighted=True, dtype="bfloat16"),
        replace(WIDE, ridge=0.1, weighted=True, members=2),
        replace(WIDE, intercept=True),
    ],
    ids=str,
)
@pytest.mark.parametrize("precise", [False, True])
def test_a_large_wide_matrix_is_not_copied(card, rng, monkeypatch, case, precise):
    case = replace(case, rows=100, columns=3000)
    monkeypatch.setattr(transposing, "_MOST_COPIED", 0)
    monkeypatch.setattr(passes, "_ONE_BLOCK", 0)
    monkeypatch.setattr(base, "_BLOCK_BYTES", 1 << 20)
    A, b, weights = case.draw(rng)
    if case.weighted:
        A[:, 3], weights[:, 3] = np.nan, 0
    (x, found), cost = recorded(card, False, lambda: case.solve(A, b, weights, precise=precise))
    exact = case.solve(host(A), host(b), host(weights))[0]
    limit = np.minimum(3 * host(found.error), 1e-7 if precise else 1e-5)
    assert (distance(host(x), exact) < limit).all()
    assert precise or cost.peak_bytes < 8 * A.numel()


def test_a_large_wide_member_without_weight_spoils_no_other(card, rng, monkeypatch):
    monkeypatch.setattr(transposing, "_MOST_COPIED", 0)
    X, y, weights = replace(WIDE, members=3, weighted=True).draw(rng)
    weights[0] = 0
    found, expected = (
        anysolve.fit(to(X), to(y), weights=to(weights), ridge=1e-30).params
        for to in (torch.clone, host)
    )
    assert np.isnan(host(found)[0]).all()
    assert distance(host(found), expected)[1:].max() < 1e-5


@pytest.mark.parametrize("cond", [1, 10, 40])
@pytest.mark.parametrize("values", ["many", "few"])
@pytest.mark.parametrize("intercept", [False, True])
def test_one_target_needs_no_split_gram_matrix(card, rng, cond, values, intercept):
    """TF32 rounds every entry of a column of few values the same way, so nothing averages out."""
    case = Case(cond=cond, ridge=0.01, intercept=intercept, weighted=cond == 10, offset=0)
    A, b, weights = case.draw(rng)
    if values == "few":
        A = torch.where(A > 0, A.std(1, keepdim=True), -0.3 * A.std(1, keepdim=True))
    (x, found), cost = recorded(card, True, lambda: case.solve(A, b, weights))
    case.check(x, found, A, b, weights)
    assert 0 < cost.flops["tf32"] < 1.2 * 2 * case.rows * (case.columns + 1) ** 2


@both_settings
@pytest.mark.parametrize("case", BEYOND_REACH, ids=str)
def test_float64_takes_over_beyond_their_reach(card, rng, case, tf32):
    data = case.draw(rng)
    solved, cost = recorded(card, tf32, lambda: case.solve(*data))
    case.check(*solved, *data)
    assert case.float64_products(cost) >= 1


@both_settings
@pytest.mark.parametrize("case", [Case(cond=1000), Case(cond=100, intercept=True), WIDE], ids=str)
def test_precise_gives_every_digit(card, rng, case, tf32):
    data = case.draw(rng)
    with products(tf32):
        x, _ = case.solve(*data, precise=True)
    np.testing.assert_allclose(host(x), case.by_qr(*data, np.float64), rtol=2.0**-23)


@both_settings
@pytest.mark.parametrize("cond", [1, 30, 300, 3000])
@pytest.mark.parametrize("order", ["random", "repeated"])
def test_standard_errors(card, rng, cond, order, tf32):
    X, y, weights = Case(cond=cond, order=order, intercept=True, weighted=True).draw(rng)
    expected = anysolve.fit(host(X), host(y), weights=host(weights))
    with products(tf32):
        found = anysolve.fit(X, y, weights=weights)
        np.testing.assert_allclose(host(found.stderr), expected.stderr, rtol=1e-4)


@both_settings
@pytest.mark.parametrize("streamed", [False, True])
def test_f_tests_of_many_rows_that_explain_nothing(card, rng, streamed, tf32):
    """Each takes a difference of sums of squares that is a 5,000th of either."""
    X, y = rng.standard_normal((80_000, 18)).astype(np.float32), 1.0 * (rng.random(80_000) < 0.3)

    def statistics(fit, X, y):
        full = fit(X, y)
        return float(full.fvalue), float(full.compare(fit(X[:, :16], y)).statistic)

    def stream(X, y):
        total = anysolve.Accumulator()
        for chunk in zip(X.split(40_000), y.split(40_000), strict=True):
            total.update(*chunk)
        return total.fit()

    with products(tf32):
        found = statistics(stream if streamed else anysolve.fit, on_card(X), on_card(y))
    np.testing.assert_allclose(found, statistics(anysolve.fit, X.astype(float), y), atol=2e-3)


@pytest.mark.parametrize("noise", [1e-5, 0])
def test_standard_errors_of_a_nearly_exact_fit(card, rng, noise):
    X, y, _ = Case(noise=noise, intercept=True).draw(rng)
    expected = anysolve.fit(host(X), host(y)).stderr
    np.testing.assert_allclose(host(anysolve.fit(X, y).stderr), expected, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("value", [0.3, 0.7, 1.1])
def test_a_float32_factor_hides_no_leverage_of_one(card, rng, device, value):
    """A CPU takes such a factor too, if its sample of the rows has the one that matters."""
    X, y = rng.standard_normal((5000, 100)), rng.standard_normal(5000)
    X[:, 0] = value * (np.arange(5000) == 0)
    X, y = (on_card(each).to(device) for each in (X, y))
    undefined = anysolve.fit(X, y).diagnose(X, y).cooks_distance.isnan()
    assert undefined.nonzero().tolist() == [[0]]
    with pytest.warns(anysolve.LeverageWarning):
        assert anysolve.fit(X, y, cov_type="HC3").stderr.isnan().nonzero().tolist() == [[1]]


@pytest.mark.parametrize("method", ["cholesky", "qr"])
@pytest.mark.parametrize("cond", [3, 1000, 1e5])
def test_named_methods(card, rng, method, cond):
    case = Case(cond=cond)
    data = case.draw(rng)
    (x, found), cost = recorded(card, False, lambda: case.solve(*data, method=method))
    case.check(x, found, *data)
    assert found.method == method
    assert (case.float64_products(cost) < 0.25) == (cond < 2000)


@both_settings
@pytest.mark.parametrize("sort", [False, True])
def test_a_dummy_trap_keeps_its_rank(card, rng, sort, tf32):
    X = np.column_stack([dummy_trap(rng, 20_000), rng.standard_normal((20_000, 14))])
    X = X[np.lexsort(X[:, :6].T)] if sort else X
    X, y = on_card(X), on_card(X.sum(1) + rng.standard_normal(len(X)))
    with products(tf32):
        solution, found = anysolve.lstsq(X, y), quiet_fit(X[:, 1:], y)
    assert int(solution.rank) == int(found.rank) == 18
    exact = np.linalg.lstsq(host(X), host(y))[0]
    assert distance(host(solution.x)[:, None], exact[:, None]) < 1e-6


@both_settings
@pytest.mark.parametrize("ridge", [0, 0.1])
@pytest.mark.parametrize("columns", [48, 130])
def test_layer_normalised_features_need_no_float64_gram_matrix(card, rng, columns, ridge, tf32):
    X, y, _ = Case(columns=columns, cond=20, targets=2).draw(rng)
    X = torch.nn.functional.layer_norm(X, (columns,))
    expected = quiet_fit(X.cpu(), y.cpu(), ridge=ridge)
    found, cost = recorded(card, tf32, lambda: quiet_fit(X, y, ridge=ridge))
    assert int(found.rank) == int(expected.rank) == columns + bool(ridge)
    error = distance(host(found.params), host(expected.params))
    assert (error < np.minimum(host(found.error), 1e-4)).all()
    assert Case(columns=columns).float64_products(cost) < 0.6
    if not ridge:
        ours, exact = found.predict_interval(X)[0], expected.predict_interval(X.cpu())[0]
        np.testing.assert_allclose(host(ours), host(exact), rtol=1e-4, atol=1e-4)


@both_settings
@pytest.mark.parametrize(
    "case",
    [
        Case(cond=100),
        Case(cond=30, targets=3, ridge=1.0, order="repeated", noise=0),
        Case(cond=1e6),
        Case(scale=1e-30),
        Case(scale=1e30),
    ],
    ids=str,
)
def test_float64_input_keeps_its_digits_with_a_float32_factor(card, rng, monkeypatch, case, tf32):
    monkeypatch.setattr(precision, "_GPU_PRECONDITIONED_WORK", 0)
    case = replace(case, columns=80)
    A, b, _ = case.draw(rng)
    A, b = A.double() / 3, b.double() / 7
    (x, found), cost = recorded(card, tf32, lambda: case.solve(A, b, None))
    exact = anysolve.lstsq(host(A), host(b), ridge=case.ridge, precise=True).x
    assert (distance(host(x), exact) <= np.minimum(3 * host(found.error), 1e-12)).all()
    assert (case.float64_products(cost) < 0.5) == (case.cond <= 100 and case.scale == 1)


@both_settings
def test_a_direction_that_float32_products_cannot_see_is_kept(card, rng, tf32):
    A, b, _ = Case().draw(rng)
    A[..., 0] = A[..., 1] + 1e-5 * A[..., 0]
    with products(tf32):
        Case().check(*Case().solve(A, b, None), A, b, None)


@both_settings
@pytest.mark.parametrize(
    "case",
    [
        Case(cond=30, weighted=True, ridge=0.5, intercept=True, targets=6),
        Case(cond=100, targets=30, noise=0.01),
        Case(cond=30, targets=30, intercept=True, offset=10),
        Case(cond=3),
        replace(WIDE, ridge=0.1),
    ],
    ids=str,
)
def test_gradients(card, rng, case, tf32):
    def gradients(A, b, weights):
        inputs = [x.requires_grad_() for x in (A, b, weights) if x is not None]
        return torch.autograd.grad(case.solve(A, b, weights)[0].square().sum(), inputs)

    data = case.draw(rng)
    expected = gradients(*(None if x is None else torch.tensor(host(x)) for x in data))
    found, cost = recorded(card, tf32, lambda: gradients(*data))
    for ours, exact in zip(found, expected, strict=True):
        assert np.linalg.norm(host(ours) - host(exact)) < 3e-5 * np.linalg.norm(host(exact))
    assert case.float64_products(cost) < (1 if case.rows < case.columns else 0.25)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dependent", [False, True])
def test_robust_errors_of_a_nearly_exact_fit(card, rng, device, dependent):
    X, y, _ = Case(noise=1e-6, intercept=True).draw(rng)
    X = torch.cat([X, X[..., :1]], -1) if dependent else X
    expected = quiet_fit(host(X), host(y), cov_type="HC3").stderr
    found = quiet_fit(X.to(device), y.to(device), cov_type="HC3").stderr
    np.testing.assert_allclose(host(found), expected, rtol=1e-4)


@pytest.mark.parametrize(
    "call",
    [
        quiet_fit,
        partial(anysolve.fit, ridge=1.0, sync=False),
        partial(anysolve.fit_ridge_cv, ridges=[1e-9, 30, 1e9]),
    ],
    ids=["fit", "sync=False", "cross-validation"],
)
@pytest.mark.parametrize("absent", [0.0, -1.0])
def test_dead_units_and_absent_classes_keep_float32_products(card, rng, call, absent):
    case = Case(columns=130, cond=3, targets=3, noise=3)
    X, y, _ = case.draw(rng)
    X[..., ::4], y[..., 1] = 0, absent
    found, cost = recorded(card, False, lambda: call(X, y))
    np.testing.assert_allclose(host(found.params), call(host(X), host(y)).params, atol=1e-5)
    assert case.float64_products(cost) < 0.5


@pytest.mark.parametrize(
    ("case", "of_A", "of_b", "ridge"),
    [
        (Case(rows=600), 1e9, 1e30, 1e18),
        (Case(rows=600), 1e-9, 1e-36, 1e-18),
        (Case(rows=600), 1e-35, 1e-11, 1e-19),
        (Case(rows=600), 1e-3, 1e30, 1e2),
        (WIDE, 1e9, 1e-25, 1e18),
        (WIDE, 1e-34, 1e15, 1e11),
    ],
)
def test_no_product_leaves_the_range_of_float32(card, rng, case, of_A, of_b, ridge):
    """Also for targets that come after the factorisation, and for the ridges that share one."""
    A, b, _ = replace(case, targets=12).draw(rng)
    A, b = A[0] * of_A, b[0] * of_b
    ridges = ridge * np.logspace(0, 40 if of_A == 1e-3 else 1, 8)
    exact = anysolve.lstsq(host(A), host(b), ridge=ridges).x
    for x, expected in (
        (anysolve.lstsq(A, b, ridge=ridge).x, exact[0]),
        (anysolve.factorize(A, ridge=ridge).solve(b).x, exact[0]),
        (anysolve.lstsq(A, b, ridge=on_card(ridges, "float64")).x, exact),
    ):
        assert distance(host(x), expected).max() < 1e-5
