"""torch.compile, export, meta tensors and the other tracers. The truth is the eager call."""

import io

import numpy as np
import pytest
from helpers import quiet_fit

import anysolve

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.family("torch"),
    pytest.mark.filterwarnings("ignore::anysolve.CollinearityWarning"),
]

from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from anysolve.torch import to_linear  # noqa: E402


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def problem(*shape, dtype=torch.float64, singular=False):
    A = normal(*shape, dtype=dtype)
    if singular:
        A[..., -1] = 2 * A[..., 0]
    return A, normal(*shape[:-1], dtype=dtype), 0.5 + torch.rand(shape[:-1], dtype=dtype.to_real())


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, **{"fullgraph": True} | options)


def with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    loss = sum(x.abs().square().sum() for x in outputs if x.requires_grad)
    return outputs, torch.autograd.grad(loss, inputs, materialize_grads=True)


def assert_same(traced, function, *inputs, **tolerances):
    assert_close(with_gradients(traced, *inputs), with_gradients(function, *inputs), **tolerances)


def solves(A, b, w):
    solution, head = anysolve.lstsq(2 * A, b, weights=w), anysolve.fit(A, b, weights=w)
    of_fit = head.params, head.coef, head.intercept, head.predict(A + 1)
    return solution.x, solution.rss, solution.rank, anysolve.pinv(A), *of_fit


def blocks(A, b, w):
    L = anysolve.cholesky(A.mT @ A + torch.eye(A.shape[-1], device=A.device))
    c = (A * w[..., None]).sum(-2)
    solved = anysolve.cholesky_solve(L, c), anysolve.solve_triangular(L, c, lower=True)
    return *anysolve.qr(A + b[..., None]), L, anysolve.cholesky_inverse(L), *solved


def test_inductor_compiles_one_graph_for_any_size_and_rank():
    counter = CompileCounterWithBackend("inductor")
    traced = compiled(solves, counter, dynamic=True)
    for shape, singular in (((3, 9, 4), False), ((5, 12, 6), True), ((2, 30, 7), False)):
        assert_same(traced, solves, *problem(*shape, singular=singular))
    assert counter.frame_count == 1


def test_the_building_blocks_compile_and_still_refuse():
    counter = CompileCounterWithBackend("aot_eager")
    traced = compiled(blocks, counter, dynamic=True)
    for shape in ((3, 9, 4), (5, 12, 6)):
        assert_same(traced, blocks, *problem(*shape))
    assert counter.frame_count == 1
    with pytest.raises(anysolve.NotPositiveDefiniteError):
        compiled(anysolve.cholesky)(-torch.eye(3))


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((2, 4, 9), torch.float32, {"ridge": 0.5}),
        ((2, 4, 9), torch.float32, {"ridge": 0.5, "sync": False}),
        ((4, 9), torch.float64, {"ridge": 0.5, "ridge_weights": [0.0] + [1.0] * 8}),
        ((4, 9), torch.complex128, {}),
        ((20, 5), torch.float64, {"rcond": 0.7, "intercept": False, "missing": "drop"}),
        ((20, 3), torch.bfloat16, {"method": "qr", "precise": True}),
    ],
)
def test_options_under_compilation(shape, dtype, options):
    def head(A, b, w):
        return (anysolve.fit(A, b, weights=w, **options).predict(A.flip(-2)),)

    assert_same(compiled(head), head, *problem(*shape, dtype=dtype))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("singular", [False, True])
def test_a_fit_enters_and_leaves_a_graph(backend, singular):
    X, y, _ = problem(20, 3, singular=singular)
    found, expected = compiled(anysolve.fit, backend)(X, y), quiet_fit(X, y)
    for name in ("params", "stderr", "r2", "rank", "cond", "nobs"):
        assert_close(getattr(found, name), getattr(expected, name), equal_nan=True)
    assert (found.method, compiled(anysolve.lstsq, backend)(X, y).method) == ("auto", "auto")
    assert anysolve.lstsq(X, y, sync=False).method == "auto"
    assert_close(compiled(lambda X: expected.predict(X), backend)(X), expected.predict(X))


def test_errors_and_other_calls_under_compilation():
    A, b, _ = problem(9, 3)
    with pytest.raises(ValueError, match="one entry for each of the 9 rows"):
        compiled(lambda A, b: anysolve.lstsq(A, b).x, fullgraph=False)(A, b[1:])
    with pytest.raises(ValueError, match="b holds NaN at row 0"):
        compiled(lambda A, b: anysolve.lstsq(A, b).x)(A, b * torch.nan)
    with pytest.raises(ValueError, match="Subtract an offset"):
        compiled(lambda A, b: anysolve.lstsq(A, b).x)(A, 2**60 + torch.arange(9))

    def robust(A, b):
        b = b + anysolve.fit(A, b, cov_type="HAC").sigma
        return anysolve.fit(2 * A, b, cov_type="HC3").stderr, anysolve.factorize(A).solve(b).x

    assert_close(compiled(robust, fullgraph=False)(A, b), robust(A, b))


def test_a_ridge_that_changes_between_calls():
    def solve(A, b, ridge):
        return anysolve.lstsq(A, b, ridge=ridge).x

    (A, b, _), traced = problem(9, 3), compiled(solve)
    for ridge in (0.1, 0.2, 0.0, 0.4):
        assert_close(traced(A, b, ridge), solve(A, b, ridge))


@pytest.mark.parametrize("transform", ["jvp", "grad", "vmap of grad", "hessian", "dual"])
def test_function_transforms_inside_compilation(transform):
    (A, b, w), func, forward = problem(2, 7, 3), torch.func, torch.autograd.forward_ad

    def loss(A):
        return anysolve.fit(A, b[0], weights=w[0]).predict(A).sin().sum()

    def dual(A):
        with forward.dual_level():
            return forward.unpack_dual(loss(forward.make_dual(A[0], A[1]))).tangent

    function = {
        "jvp": lambda A: func.jvp(loss, (A[0],), (A[1],)),
        "grad": lambda A: func.grad(loss)(A[0]),
        "vmap of grad": func.vmap(func.grad(loss)),
        "hessian": lambda A: func.hessian(loss)(A[0]),
        "dual": dual,
    }[transform]
    assert_close(compiled(function, fullgraph=transform != "hessian")(A), function(A))


def test_derivative_rules_outside_a_graph_are_not_compiled():
    """A compiler may reorder the arithmetic that refinement relies on."""
    (A, b, _), sources = problem(7, 3), []

    def compiler(graph, inputs):
        sources.extend(node.meta.get("stack_trace", "") for node in graph.graph.nodes)
        return graph.forward

    hessian = torch.func.hessian(lambda A: anysolve.fit(A, b).predict(A).sin().sum())
    torch.compile(lambda A: hessian(A).cos(), backend=compiler)(A)
    assert sources and not [each for each in sources if "anysolve/linalg" in each]


def test_autocast_and_checkpointing_under_compilation():
    def head(A, b, w):
        return (anysolve.fit(A, b, weights=w).predict(A),)

    def wrapped(*inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.utils.checkpoint.checkpoint(head, *inputs, use_reentrant=False)

    inputs = problem(30, 3, dtype=torch.float32)
    assert_same(wrapped, head, *inputs)
    assert_same(compiled(wrapped), head, *inputs)


class Solves(torch.nn.Module):
    def forward(self, A, b, w):
        return *solves(A, b, w), *blocks(A, b, w)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program(strict):
    rows = {1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(
        Solves(), problem(2, 9, 4), dynamic_shapes=(rows,) * 3, strict=strict
    )
    torch.export.save(program, file := io.BytesIO())
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_same(module, Solves(), *problem(2, 13, 4, singular=True))


def test_meta_tensors():
    inputs = problem(2, 9, 4, dtype=torch.float32)
    found = with_gradients(Solves(), *(x.to("meta") for x in inputs))
    for ours, real in zip(found, with_gradients(Solves(), *inputs), strict=True):
        assert [(x.shape, x.dtype, x.is_meta) for x in ours] == [
            (x.shape, x.dtype, True) for x in real
        ]


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx_is_not_stale(mode):
    def function(A, b, w):
        return solves(A, b, w)

    graph = make_fx(function, tracing_mode=mode)(*problem(9, 4))
    inputs, tangents = problem(9, 4, singular=True), problem(9, 4)
    assert_same(graph, solves, *inputs)
    with torch.autograd.forward_ad.dual_level():
        duals = list(map(torch.autograd.forward_ad.make_dual, inputs, tangents))
        found, expected = (
            torch.autograd.forward_ad.unpack_dual(f(*duals)[0]) for f in (graph, solves)
        )
    assert_close(found, expected)
    with pytest.raises(NotImplementedError, match="Apply the transform first"):
        torch.func.jvp(lambda *x: graph(*x)[0], inputs, tangents)


def test_second_derivatives_of_a_graph():
    def function(A, b, w):
        return anysolve.fit(A, b, weights=w).predict(A)

    graph, inputs = make_fx(function)(*problem(5, 2)), [x.requires_grad_() for x in problem(5, 2)]
    assert torch.autograd.gradgradcheck(graph, inputs, fast_mode=True)


def test_linearize_is_not_stale():
    A, b, _ = problem(9, 3)

    def function(A):
        return anysolve.lstsq(A, b).x + anysolve.fit(A, b).predict(A)[:3]

    linear, tangent = torch.func.linearize(function, A)[1], normal(9, 3)
    assert_close(linear(tangent), torch.func.jvp(function, (A,), (tangent,))[1])


def test_other_tracing_is_refused():
    A, b, _ = problem(9, 3)
    with pytest.raises(NotImplementedError, match=r"Use torch\.export"):
        torch.jit._get_trace_graph(lambda A, b: anysolve.lstsq(A, b).x, (A, b))
    for function in (anysolve.fit_robust, lambda A, b: anysolve.fit(A, b, cov_type="HC3")):
        with pytest.raises(NotImplementedError, match="outside the traced function"):
            make_fx(lambda A, b: function(A, b).params)(A, b)  # noqa: B023


def test_statistics_are_refused_and_not_stale():
    with pytest.raises(NotImplementedError, match="outside the traced function"):
        make_fx(lambda A, b: anysolve.fit(A, b).conf_int())(*problem(9, 3)[:2])


def test_the_operators_pass_opcheck():
    calls = {}

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "anysolve":
                calls[function, args[0]] = args[1]
            return function(*args, **(kwargs or {}))

    def head(A, b, w):
        return anysolve.fit(A, b, weights=w).predict(A), anysolve.pinv(A)

    inputs = problem(2, 7, 3)
    graph = make_fx(head)(*inputs)
    with Recorder():
        with_gradients(graph, *inputs)
    assert len({operator for operator, _ in calls}) == 2
    for (operator, text), tensors in calls.items():
        tracked = "Derivative" not in text
        torch.library.opcheck(
            operator, (text, [x.detach().requires_grad_(tracked) for x in tensors])
        )


def test_to_linear_takes_a_dtype():
    X, y, _ = problem(9, 3)
    found = anysolve.fit(X, y)
    layer = to_linear(found, dtype=torch.float32)
    assert_close(layer(X.float())[:, 0], found.predict(X).float())
    with pytest.raises(TypeError, match="cannot hold"):
        to_linear(found, dtype=np.float32)
    with pytest.raises(ValueError, match="too large"):
        to_linear(anysolve.fit(X, 1e9 * y), dtype=torch.float16)
