"""Cross-validation, reweighting and robust errors from float32 products, and their fall-backs."""

from functools import partial

import numpy as np
import pytest
from helpers import quiet_fit

import anysolve
from anysolve.regression.models import reweighting, ridge_folds, ridge_grid
from anysolve.solvers import precision

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.family("torch"),
    pytest.mark.filterwarnings("ignore:The best ridge"),
]

ROWS, COLUMNS = 3000, 24
RIDGES = [0.1, 10, 1000]


@pytest.fixture(autouse=True)
def small_problems_count_as_large(monkeypatch):
    monkeypatch.setattr(precision, "_GPU_SINGLE_WORK", 0)
    monkeypatch.setattr(precision, "_GPU_NULL_SPACE_WORK", 0)


@pytest.fixture
def compare(card):
    """Runs `call(X, y, weights)` on the card, and in float64 on the CPU for the same values. Also
    gives the card's float64 products, in units of the Gram product."""

    def both(call, X, y, weights=None, *, tf32=False, dtype=torch.float32):
        given = [x if x is None else torch.tensor(x).float() for x in (X, y, weights)]
        given[0] = given[0].to(dtype)
        expected = call(*(x if x is None else x.double().numpy() for x in given))
        matmul.fp32_precision = "tf32" if tf32 else "ieee"
        given, found = [x if x is None else x.cuda() for x in given], []
        cost = card.record(lambda: found.append(call(*given)))
        return found[0], expected, cost.flops["float64"] / (2 * X.size * X.shape[-1])

    matmul = torch.backends.cuda.matmul
    former = matmul.fp32_precision
    yield both
    matmul.fp32_precision = former


def host(x):
    return x.cpu().double().numpy()


def draw(rng, cond=30, noise=0.3, batch=(), offset=3.0, scale=1.0, weighted=False):
    left, right = (np.linalg.qr(rng.standard_normal((COLUMNS, COLUMNS))).Q for _ in range(2))
    X = rng.standard_normal((*batch, ROWS, COLUMNS))
    X = X @ (left * cond ** -np.linspace(0, 1, COLUMNS)) @ right
    y = X @ rng.standard_normal(COLUMNS)
    y += noise * y.std() * rng.standard_t(5, y.shape)
    weights = rng.uniform(0.1, 3, y.shape) * (rng.random(y.shape) > 0.1) if weighted else None
    return scale * (X + offset), scale * (y + offset), weights


both_ways = pytest.mark.parametrize("folds", [None, 3], ids=["leave-one-out", "folds"])


@both_ways
@pytest.mark.parametrize(
    ("data", "products", "options"),
    [
        ({"cond": 300, "weighted": True}, {"tf32": True}, {}),
        ({"batch": (2,), "offset": 0}, {"dtype": torch.bfloat16}, {"intercept": False}),
        ({"offset": 1000}, {}, {"ridge_weights": np.arange(COLUMNS) // 3}),
    ],
)
def test_held_out_errors(compare, rng, folds, data, products, options):
    def call(X, y, weights):
        return anysolve.fit_ridge_cv(X, y, RIDGES, weights=weights, folds=folds, **options)

    found, expected, float64 = compare(call, *draw(rng, **data), **products)
    np.testing.assert_allclose(host(found.cv_error), expected.cv_error, rtol=2e-6)
    np.testing.assert_allclose(host(found.ridge), expected.ridge, rtol=1e-6)
    assert float64 < 0.4


@both_ways
def test_layer_normalised_features_and_nearly_equal_errors(compare, rng, monkeypatch, folds):
    """One ridge at a time, and no fold's sums kept, as for a very large problem."""
    monkeypatch.setattr(ridge_grid, "_ELEMENTS", 1)
    monkeypatch.setattr(ridge_folds, "_MOST_KEPT", 0)
    X, y, _ = draw(rng, cond=3)
    X = (X - X.mean(1, keepdims=True)) / X.std(1, keepdims=True)

    def call(X, y, _):
        return anysolve.fit_ridge_cv(X, y, [0.02, 0.03, 0.04], folds=folds, per_target=True)

    found, expected, float64 = compare(call, X, np.column_stack([y, X[:, 0] + y]))
    np.testing.assert_allclose(host(found.cv_error), expected.cv_error, rtol=2e-6)
    np.testing.assert_allclose(host(found.ridge), expected.ridge, rtol=1e-6)
    assert float64 < 0.6


@pytest.mark.parametrize(
    ("folds", "trouble"),
    [
        (None, "cond"),
        (None, "exact"),
        (None, "leverage"),
        (None, "stiff"),
        (2, "range"),
        (2, "exact"),
        (2, "leverage"),
    ],
)
def test_cross_validation_falls_back(compare, rng, folds, trouble):
    changes = {"cond": {"cond": 1e5}, "exact": {"noise": 1e-4}, "range": {"scale": 1e-20}}
    X, y, _ = draw(rng, **changes.get(trouble, {}))
    weights = np.where(np.arange(ROWS) == 7, 1e9, 1) if trouble == "stiff" else None
    ridges = np.array([1e-8, 1e-5]) * X.var()

    def call(X, y, weights):
        return anysolve.fit_ridge_cv(X, y, ridges, weights=weights, folds=folds)._state.cv_error

    if trouble == "leverage":
        X[:, 3] = np.arange(ROWS) == 7
    found, expected, float64 = compare(call, X, y, weights)
    np.testing.assert_allclose(host(found), expected, rtol=1e-5)
    assert float64 > 1


def test_each_rows_held_out_error(compare, rng):
    RidgeCV = pytest.importorskip("anysolve.sklearn").RidgeCV

    def call(X, y, weights):
        return RidgeCV(RIDGES, store_cv_results=True).fit(X, y, weights).cv_results_

    X, y, weights = draw(rng, weighted=True)
    found, expected, float64 = compare(call, X, np.column_stack([y, -2 * y]), weights, tf32=True)
    np.testing.assert_allclose(host(found) ** 0.5, expected**0.5, atol=1e-5 * y.std())
    assert float64 < 0.6


MODELS = {
    "huber": anysolve.fit_robust,
    "bisquare": partial(anysolve.fit_robust, loss="bisquare"),
    "expectile": partial(anysolve.fit_expectile, share=0.9),
    "fgls": anysolve.fit_fgls,
}


def check_reweighted(compare, model, *data, **products):
    found, expected, float64 = compare(
        lambda X, y, weights: MODELS[model](X, y, weights=weights), *data, **products
    )
    distance = np.linalg.norm(host(found.params) - expected.params, axis=-1)
    assert (distance < 1e-6 * np.linalg.norm(expected.params, axis=-1)).all()
    np.testing.assert_allclose(host(found.stderr), expected.stderr, rtol=1e-4)
    return float64


@pytest.mark.parametrize(
    ("model", "data", "products"),
    [
        ("huber", {"cond": 100, "weighted": True}, {"tf32": True}),
        ("bisquare", {"offset": 100}, {}),
        ("expectile", {"batch": (2,), "cond": 3}, {"dtype": torch.bfloat16}),
        ("fgls", {"noise": 0.01, "weighted": True}, {"tf32": True}),
    ],
)
def test_reweighting(compare, card, rng, monkeypatch, model, data, products):
    """Each iteration takes one sync, and float64 for three products with a vector."""
    iterate, syncs = reweighting.Reweighted.iterate, []

    def counting(self, state, weigh):
        syncs.clear()
        return iterate(self, state, lambda r: syncs.append(card.cost.syncs) or weigh(r))

    monkeypatch.setattr(reweighting.Reweighted, "iterate", counting)
    float64 = check_reweighted(compare, model, *draw(rng, **data), **products)
    assert set(np.diff(syncs)) <= {1}
    assert float64 < 1.2 + 0.2 * len(syncs)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ("expectile", {"cond": 1e4, "offset": 0}),
        ("fgls", {"noise": 1e-5}),
    ],
)
def test_reweighting_falls_back(compare, rng, model, data):
    assert check_reweighted(compare, model, *draw(rng, **data)) > 3


def test_reweighting_that_rejects_all_the_rows_of_a_column_falls_back(compare, rng):
    X, y, _ = draw(rng, cond=3, offset=0)
    X[:, 3], y[:2] = np.arange(ROWS) < 2, [100, -100]
    assert check_reweighted(compare, "bisquare", X, y) > 3


def robust(cov_type, **options):
    return lambda X, y, weights: quiet_fit(X, y, weights=weights, cov_type=cov_type, **options)


@pytest.mark.parametrize(
    ("call", "data", "products"),
    [
        (robust("HC0"), {"noise": 1e-5}, {}),
        (robust("HC2"), {"batch": (2,), "cond": 3}, {"dtype": torch.bfloat16}),
        (robust("HC3"), {"cond": 300, "weighted": True}, {"tf32": True}),
        (robust("HAC", lags=5), {"weighted": True, "offset": 1000}, {}),
        (robust("cluster", clusters=np.arange(ROWS) // 4), {}, {"tf32": True}),
    ],
)
def test_robust_errors(compare, rng, call, data, products):
    found, expected, float64 = compare(call, *draw(rng, **data), **products)
    np.testing.assert_allclose(host(found.stderr), expected.stderr, rtol=1e-5)
    np.testing.assert_allclose(host(found.fvalue), expected.fvalue, rtol=1e-4)
    assert float64 < 0.6


@pytest.mark.parametrize("trouble", ["variances", "outlier", "few clusters", "range", "precise"])
def test_robust_errors_fall_back(compare, rng, trouble):
    changes = {"range": {"scale": 1e-20}, "few clusters": {"noise": 1e-5}}
    X, y, _ = draw(rng, cond=3, offset=0, **changes.get(trouble, {}))
    call = robust("HC3", intercept=False, precise=trouble == "precise")
    if trouble == "variances":  # two regressions side by side
        X[::2, :12], X[1::2, 12:] = 0, 0
        X[:, 12:] += X[:, :12]
        y[::2] *= 1e-4
    y[7] += 1e4 * (trouble == "outlier")
    if trouble == "few clusters":
        call = robust("cluster", clusters=np.arange(ROWS) % 10)
    found, expected, float64 = compare(call, X, y)
    np.testing.assert_allclose(host(found.stderr), expected.stderr, rtol=1e-5)
    assert float64 > 2


@pytest.mark.parametrize("cov_type", ["HC3", "HAC"])
def test_a_float32_factor_does_not_hide_a_leverage_of_one(card, rng, cov_type):
    X, y, _ = draw(rng, cond=3, offset=0)
    X[:, :8] = np.eye(ROWS, 8)
    X, y = (torch.tensor(x).float().cuda() for x in (X, y))
    with pytest.warns(anysolve.LeverageWarning):
        found = anysolve.fit(X, y, cov_type=cov_type)
    assert np.flatnonzero(np.isnan(host(found.stderr))).tolist() == list(range(1, 9))
