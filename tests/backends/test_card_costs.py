"""What a call asks of a card: launches, host syncs, memory, and no route that would crawl."""

from functools import partial

import pytest
from helpers import quiet_fit

import anysolve
from anysolve.regression.models import reweighting

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.family("torch")

from benchmarks import workloads  # noqa: E402

MB = 1 << 20
#: For the calls that miss their targets in `workloads.small_calls`: launches and syncs allowed.
CEILINGS = {
    "fit, 1,000 × 10, sync=False": (115, 0),
    "ridge fit, 32 × 25 × 640, sync=False": (146, 0),
}


def data(*shape, dtype=torch.float32, **options):
    return [x.cuda() for x in workloads.problem(shape, dtype, **options)]


def test_small_calls_keep_to_their_launches_and_syncs(card):
    over = {}
    for name, (call, target) in workloads.small_calls("cuda").items():
        cost, (launches, syncs) = card.record(call), CEILINGS.get(name, target)
        if cost.launches > (launches or cost.launches) or cost.syncs > syncs:
            over[name] = cost.launches, cost.syncs
    assert over == {}


@pytest.mark.parametrize("shape", [(20_000, 32), (2000, 128), (2000, 50, 4), (30, 10, 64)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["plain", "exact", "weights and ridge", "fit"])
def test_a_well_conditioned_solve_takes_at_most_three_syncs(card, shape, dtype, kind):
    (A, b), options = data(*shape, dtype=dtype), {}
    b = A.sum(-1) if kind == "exact" else b[..., 0]
    if kind == "weights and ridge":
        options = {"weights": b.abs() + 0.1, "ridge": A[..., 0, 0].abs() + 0.5}
        options["weights"][..., 0] *= shape[-2] < shape[-1]
    solve = anysolve.fit if kind == "fit" else anysolve.lstsq
    assert 1 <= card.record(lambda: solve(A, b, **options)).syncs <= 3


@pytest.mark.parametrize("shape", [(300, 6), (20_000, 64), (7, 40, 3), (5, 8, 50)])
@pytest.mark.parametrize("solve", [anysolve.lstsq, anysolve.fit])
@pytest.mark.parametrize("options", ["", "weights", "ridge", "weights ridge ridge_weights"])
def test_sync_false_neither_waits_nor_copies_from_the_host(card, shape, solve, options):
    A, b = data(*shape, targets=2)
    given = {"weights": b[..., 0].abs() + 1, "ridge": 0.5, "ridge_weights": A[..., 0, :].abs() + 1}
    given = {name: given[name] for name in options.split()}

    def step():
        found = solve(A.requires_grad_(), b, sync=False, **given)
        (found.x if solve is anysolve.lstsq else found.predict(A)).sum().backward()

    assert card.record(step).syncs == 0
    assert A.grad.isfinite().all()


@pytest.mark.parametrize(
    "model", [anysolve.fit_robust, partial(anysolve.fit_expectile, share=0.99)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_iteration_of_reweighting_takes_one_sync(card, monkeypatch, model, dtype):
    X, y = data(2000, 8, dtype=dtype, cond=100, offset=3.0)
    iterate, syncs_so_far = reweighting.Reweighted.iterate, []

    def counting(self, state, weigh):
        return iterate(self, state, lambda r: syncs_so_far.append(card.cost.syncs) or weigh(r))

    monkeypatch.setattr(reweighting.Reweighted, "iterate", counting)
    model(X, y[:, 0])
    assert len(syncs_so_far) > 3
    assert syncs_so_far[-1] - syncs_so_far[0] == len(syncs_so_far) - 1


def weighted_fit(X, y):
    return anysolve.fit(X, y, weights=y[..., 0].abs())


def ridge_path(X, y):
    return anysolve.lstsq(X, y[..., 0], ridge=torch.logspace(-2, 2, 200, device="cuda"))


@pytest.mark.parametrize(
    ("call", "shape", "dtype"),
    [
        (anysolve.lstsq, (2_500_000, 32), torch.bfloat16),
        (weighted_fit, (1_200_000, 32), torch.float32),
        (weighted_fit, (3_000_000, 8), torch.float32),
        (anysolve.fit, (8, 300_000, 32), torch.float32),
        (weighted_fit, (10_000, 300, 12), torch.float32),
        (ridge_path, (100_000, 32), torch.float32),
    ],
)
def test_extra_memory(card, call, shape, dtype):
    """Each matrix is large enough that one copy in working precision would break the limit."""
    X, y = data(*shape, dtype=dtype)
    cost = card.record(lambda: call(X, y))
    assert 0 < cost.peak_bytes <= 256 * MB
    assert not cost.crawling


def test_many_columns_hold_few_square_matrices(card):
    X, y = data(4300, 1024, cond=3, targets=2)
    fits = []
    cost = card.record(lambda: fits.append(anysolve.fit(X, y, ridge=1.0)))
    assert cost.peak_bytes < X.nbytes + 4 * 8 * 1024**2
    expected = workloads.Work("probe", *X.shape).exact(X.cpu(), y.cpu())
    assert (fits[0].coef.cpu() - expected).norm() < 1e-6 * expected.norm()


def clustered(X, y):
    return anysolve.fit(X, y, cov_type="cluster", clusters=torch.arange(len(X), device="cuda") % 4)


def dependent(X, y):
    return quiet_fit(torch.cat([X, X[..., :1]], -1), y)


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (clustered, (40_000, 3)),
        (partial(anysolve.fit, cov_type="HAC", lags=200), (20_000, 3)),
        (partial(anysolve.lstsq, method="svd"), (200, 30, 4)),
        (partial(anysolve.lstsq, method="qr"), (200, 300, 4)),
        (partial(anysolve.lstsq, method="pinv"), (200, 30, 4)),
        (partial(anysolve.fit_ridge_cv, ridges=[0.1, 1, 10]), (200, 30, 4)),
        (dependent, (200, 30, 4)),
        (lambda X, y: anysolve.qr(X), (200, 30, 4)),
        (lambda X, y: anysolve.fit(X, y).predict(X[:, None]), (6, 20_000, 8)),
        (lambda X, y: anysolve.lstsq(X[:, None], torch.stack([y, y], 1)), (6, 20_000, 8)),
    ],
)
def test_no_route_crawls(card, call, shape):
    X, y = data(*shape)
    assert not card.record(lambda: call(X, y)).crawling


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.reshape(1, -1, 2).cumsum(1),
        lambda x: x[:1].clone().index_put_((x.long() * 0,), x, accumulate=True),
        lambda x: torch.linalg.svd(x[:400].reshape(-1, 2, 2), driver="gesvd"),
        lambda x: torch.linalg.qr(x[:400].reshape(-1, 2, 2)),
        lambda x: x.reshape(2, 1, -1, 8) @ x[:128].reshape(1, 16, 8, 1),
    ],
)
def test_the_simulated_card_sees_a_route_that_crawls(card, call):
    x = torch.ones(1 << 16, device="cuda")
    assert card.record(lambda: call(x)).crawling
