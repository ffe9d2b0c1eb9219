"""What no stand-in can show: CUDA graphs, streams, the driver's own waits, inductor and NCCL."""

import pytest

import anysolve

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.family("torch"),
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

from torch.testing import assert_close  # noqa: E402

from benchmarks.workloads import problem  # noqa: E402

SHAPES = [(1000, 10), (500, 60, 6), (32, 25, 640), (25, 640), (20_000, 300), (4, 2000, 100)]
HEADS = {
    "lstsq": lambda X, y, **options: anysolve.lstsq(X, y, **options).x,
    "ridge fit": lambda X, y, **options: anysolve.fit(X, y, ridge=1.0, **options).predict(X),
}


def data(shape, dtype=torch.float32):
    X, y = problem(shape, dtype, targets=3, device="cuda")
    return X.requires_grad_(), y


def step(head, X, y, **options):
    found = head(X, y, **options)
    return found.detach(), torch.autograd.grad(found.sin().sum(), X)[0]


def assert_alike(found, expected):
    for x, truth in zip(found, expected, strict=True):
        assert (x - truth).norm() < 1e-4 * truth.norm()


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_cuda_graph_replays_a_step_on_new_values(head, shape):
    """A capture fails at any wait or copy from the host, also inside cuSOLVER or MAGMA."""
    (X, y), graph, side = data(shape), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # the libraries make their handles at the first call
        step(head, X, y, sync=False)
    with torch.cuda.graph(graph, stream=side):
        found = step(head, X, y, sync=False)
    X.detach().normal_()
    graph.replay()
    assert_alike(found, step(head, X, y))
    X.detach().fill_(torch.nan)
    graph.replay()
    assert found[0].isnan().all()


def test_work_is_queued_on_the_callers_stream():
    stream, A = torch.cuda.Stream(), data((100_000, 32), torch.float64)[0].detach()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # another stream would read b before it is written
        x = anysolve.lstsq(A, A.sum(1)).x
    stream.synchronize()
    assert_close(x, torch.ones_like(x))


@pytest.mark.parametrize("sync", [True, False])
def test_inductor_with_cuda_graphs(sync):
    (X, y), head = data((32, 25, 64)), HEADS["ridge fit"]
    compiled = torch.compile(head, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # a warm-up, a capture and replays
        X.detach().normal_()
        assert_alike(step(compiled, X, y, sync=sync), step(head, X, y))


def test_all_reduce_under_nccl(tmp_path):
    X, y = (x.detach() for x in data((5000, 20)))
    torch.distributed.init_process_group(
        "nccl", (tmp_path / "store").as_uri(), world_size=1, rank=0
    )
    try:
        stream = anysolve.Accumulator()
        stream.update(X, y)
        stream.all_reduce()
    finally:
        torch.distributed.destroy_process_group()
    assert_close(stream.fit().coef, anysolve.fit(X, y).coef)
