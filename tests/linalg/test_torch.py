"""Gradients, function transforms and mixed precision."""

import numpy as np
import pytest

import anysolve

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.family("torch")

from torch.autograd import gradcheck, gradgradcheck  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from anysolve.backends import backend_of  # noqa: E402
from anysolve.torch import to_linear  # noqa: E402

DEVICE = "cpu"


@pytest.fixture(autouse=True, params=["cpu", "cuda"])
def device(request, monkeypatch):
    """Each test runs on the CPU, and on a card: a real one if there is one."""
    torch.manual_seed(0)
    monkeypatch.setitem(globals(), "DEVICE", request.param)
    if request.param == "cuda" and not torch.cuda.is_available():
        if request.node.get_closest_marker("not_simulated"):
            pytest.skip("the simulated card has no autocast, torch.func or torch.compile")
        request.getfixturevalue("card")


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True)


def positive(*shape):
    return (torch.rand(shape, dtype=torch.float64, device=DEVICE) + 0.5).requires_grad_()


def check_derivatives(function, *inputs):
    forward = type(inputs[0]) is torch.Tensor  # the simulated card has no forward mode
    assert gradcheck(function, inputs, check_forward_ad=forward, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=forward, fast_mode=True)


def solvers(intercept):
    if intercept:
        return lambda A, b, **options: anysolve.fit(A, b, **options).params
    return lambda A, b, **options: anysolve.lstsq(A, b, **options).x


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("core", [(7, 3), (3, 6)])
@pytest.mark.parametrize(
    ("of_A", "of_b", "of_w"), [((), (), ()), ((2,), (2,), (2,)), ((), (2,), (3, 1))]
)
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.slow("torch-cuda", cases=1)
def test_gradients(dtype, core, of_A, of_b, of_w, intercept):
    A, b, w = (
        normal(*of_A, *core, dtype=dtype),
        normal(*of_b, core[0], 2, dtype=dtype),
        positive(*of_w, core[0]),
    )
    solve = solvers(intercept)
    check_derivatives(lambda A, b, w: solve(A, b, weights=w), A, b, w)
    check_derivatives(
        lambda A, b, w, ridge: solve(A, b, weights=w, ridge=ridge), A, b, w, positive(*of_A)
    )


@pytest.mark.parametrize("method", ["qr", "pinv", "cholesky", "svd"])
@pytest.mark.parametrize("core", [(7, 3), (3, 6)])
@pytest.mark.slow("torch-cuda", cases=1)
def test_gradients_of_every_method(method, core):
    A, b = normal(*core), normal(core[0])
    check_derivatives(lambda A, b: anysolve.factorize(A, method=method).solve(b).x, A, b)
    check_derivatives(
        lambda A: anysolve.pinv(A, method=method), normal(*core, dtype=torch.complex128)
    )


@pytest.mark.filterwarnings("ignore::anysolve.CollinearityWarning")
@pytest.mark.parametrize("core", [(7, 4), (4, 7)])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.slow("torch-cuda", cases=1)
def test_gradients_along_matrices_of_one_rank(core, intercept):
    left, right, b, w = normal(core[0], 2), normal(2, core[1]), normal(core[0]), positive(core[0])
    offset = normal(core[1]).detach() * intercept
    solve = solvers(intercept)
    check_derivatives(
        lambda left, right, b, w: solve(left @ right + offset, b, weights=w), left, right, b, w
    )
    check_derivatives(lambda left, right: anysolve.pinv(left @ right), left, right)


def test_gradients_of_a_fit_and_of_the_building_blocks():
    X, y, new, mask = normal(7, 3), normal(7), normal(2, 3), torch.eye(3, device=DEVICE)

    def predictions(X, y, new):
        found = anysolve.fit(X + 3, y)
        return found.predict(new), found.coef, found.intercept

    def blocks(X, b):
        L = anysolve.cholesky(X.mT @ X + mask)
        solved = anysolve.cholesky_solve(L, b), anysolve.solve_triangular(L, b, lower=True)
        return *anysolve.qr(X), L, anysolve.cholesky_inverse(L), *solved

    check_derivatives(predictions, X, y, new)
    check_derivatives(blocks, X, normal(3))


def test_other_fields_carry_no_gradient():
    X, y, w = normal(9, 2), normal(9), positive(9)
    solution, found = anysolve.lstsq(X, y, weights=w), anysolve.fit(X, y, weights=w, cov_type="HC3")
    rows = found.diagnose(X, y, weights=w)
    fields = [
        solution.cond,
        solution.error,
        found.stderr,
        found.tvalues,
        found.r2,
        found.loglik,
        found.conf_int(),
        found.score(X, y),
        found.predict_interval(X),
        found.contrast(w[:3]).estimate,
        rows.fitted,
        rows.weights,
        rows.leverage,
        anysolve.fit_robust(X, y).params,
        anysolve.fit_gls(X, y, w).params,
        anysolve.fit_local(X, y),
    ]
    assert not any(field.requires_grad for field in fields)


@pytest.mark.parametrize("case", ["equal singular values", "zero column", "zero", "absent NaN row"])
@pytest.mark.parametrize("wide", [False, True])
def test_finite_gradients(case, wide):
    A = torch.eye(6, 3, device=DEVICE) if case == "equal singular values" else normal(6, 3).detach()
    A = (A.mT if wide else A).clone()
    w = torch.ones_like(A[:, 0])
    A[:, 1] *= case != "zero column"
    A *= case != "zero"
    if case == "absent NaN row":
        A[2], w[2] = torch.nan, 0
    inputs = A.requires_grad_(), torch.ones_like(w).requires_grad_(), w.requires_grad_()
    gradients = torch.autograd.grad(anysolve.lstsq(*inputs[:2], weights=w).x.square().sum(), inputs)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_a_small_ridge_keeps_a_wide_float32_gradient_accurate():
    A, b = normal(5, 40), normal(5, 2)

    def gradient(dtype):
        ridge = torch.tensor(1e-5, dtype=dtype, device=DEVICE, requires_grad=True)
        return torch.autograd.grad(
            anysolve.lstsq(A.to(dtype), b.to(dtype), ridge=ridge).x.sin().sum(), (A, ridge)
        )

    assert_close(
        gradient(torch.float32), gradient(torch.float64), rtol=1e-4, atol=1e-6, check_dtype=False
    )


@pytest.mark.parametrize("core", [(7, 3), (3, 6)])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.not_simulated
def test_function_transforms(core, intercept):
    A, b, ridge = normal(4, *core).detach(), normal(4, core[0]).detach(), positive(4).detach()

    def ours(A, b, ridge):
        return solvers(intercept)(A, b, ridge=ridge)[int(intercept) :]

    def plain(A, b, ridge):
        A, b = (A - A.mean(0), b - b.mean()) if intercept else (A, b)
        return torch.linalg.inv(A.mT @ A + ridge * torch.eye(core[1], device=DEVICE)) @ (A.mT @ b)

    func = torch.func
    for transform in (
        lambda f: func.vmap(f)(A, b, ridge),
        lambda f: func.vmap(f, (None, 0, None))(A[0], b, ridge[0]),
        lambda f: func.vmap(func.vmap(f, (None, None, 0)), (0, 0, None))(A, b, ridge),
        lambda f: func.vmap(func.grad(lambda *x: f(*x).square().sum(), (0, 1, 2)))(A, b, ridge),
        lambda f: func.grad(lambda A: func.vmap(f, (None, 0, 0))(A, b, ridge).square().sum())(A[0]),
        lambda f: func.jvp(f, (A[0], b[0], ridge[0]), (A[1], b[1], ridge[1])),
        lambda f: func.jacrev(f)(A[0], b[0], ridge[0]),
        lambda f: func.jacfwd(func.jacfwd(lambda b: f(A[0] + b[:, None], b, ridge[0])))(b[0]),
        lambda f: func.hessian(lambda A: f(A, b[0], ridge[0]).square().sum())(A[0]),
    ):
        assert_close(transform(ours), transform(plain))
    assert_close(func.vmap(anysolve.pinv)(A), torch.linalg.pinv(A))
    assert_close(func.vmap(lambda A: anysolve.qr(A)[1])(A), anysolve.qr(A)[1])
    assert_close(
        func.vmap(lambda A, b: anysolve.factorize(A).solve(b).x)(A, b), anysolve.lstsq(A, b).x
    )
    assert_close(
        func.vmap(lambda A, b: anysolve.fit(A, b, ridge=1).predict(A))(A, b),
        anysolve.fit(A, b, ridge=1).predict(A),
    )


@pytest.mark.not_simulated
def test_modes_and_compilation():
    A, b = normal(20, 3), normal(20)

    def loss(A, b):
        return (
            anysolve.lstsq(2 * A, b).x.sum()
            + anysolve.fit(A, b).predict(A).square().sum()
            + anysolve.pinv(A).sum()
        )

    expected = loss(A, b)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(loss(A, b), expected)
    compiled = torch.compile(loss, backend="aot_eager")(A, b)
    assert_close(torch.autograd.grad(compiled, (A, b)), torch.autograd.grad(expected, (A, b)))


class RoundedProducts(TorchDispatchMode):
    """Rounds the operands of float32 products to 10 bits, as TF32 does."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if (
            function.overloadpacket.__name__ in ("mm", "bmm", "mv", "dot")
            and args[0].dtype == torch.float32
        ):
            args = [(x.contiguous().view(torch.int32) & -8192).view(torch.float32) for x in args]
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("columns", [8, 100])
@pytest.mark.parametrize("reduced", ["autocast", "tf32"])
@pytest.mark.not_simulated
def test_reduced_precision_changes_nothing(columns, reduced):
    A = (normal(256, 1) + 0.01 * normal(256, columns) * columns).detach().float().requires_grad_()
    b = A.detach().sum(1) + normal(256).detach().float()

    def results():
        found = anysolve.fit(A, b)
        values = anysolve.lstsq(A, b).x, found.predict(A), anysolve.pinv(A)
        return *values, found.stderr, *torch.autograd.grad(values[0].square().sum(), A)

    expected = results()
    if reduced == "autocast":
        with torch.autocast(DEVICE, torch.bfloat16):
            found = results()
    else:
        torch.set_float32_matmul_precision("high")
        try:
            with RoundedProducts():
                found = results()
            assert torch.get_float32_matmul_precision() == "high"
        finally:
            torch.set_float32_matmul_precision("highest")
    for ours, plain in zip(found, expected, strict=True):
        assert ours.dtype == torch.float32
        assert (ours - plain).norm() < 2e-5 * plain.norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3000, 100), (5, 40)])
def test_half_precision_features(dtype, shape):
    A, b = normal(*shape, dtype=dtype), normal(shape[0], dtype=dtype)
    found, expected = anysolve.fit(A, b), anysolve.fit(A.float(), b.float())
    assert_close(found.predict(A), expected.predict(A.float()))
    (gradient,) = torch.autograd.grad(found.coef.square().sum(), A)
    assert_close(gradient, torch.autograd.grad(expected.coef.square().sum(), A)[0])


@pytest.mark.parametrize("shape", [(4, 9, 3), (4, 3, 9)])
def test_an_overflow_lets_the_scaler_skip_the_step(shape):
    weight = normal(shape[-1], dtype=torch.float32)
    before, optimiser, scaler = (
        weight.detach().clone(),
        torch.optim.SGD([weight], lr=1),
        torch.amp.GradScaler(DEVICE),
    )
    A = normal(*shape, dtype=torch.float32).detach()
    A[1, 0, 0] = torch.inf
    x = anysolve.lstsq(A * weight, A[:, :, 1], ridge=0.1, missing="propagate").x
    assert x.isnan().all(1).tolist() == [False, True, False, False]
    scaler.scale(x.square().sum()).backward()
    scaler.step(optimiser)
    assert torch.equal(weight, before)


@pytest.mark.parametrize("targets", [(), (2,)])
@pytest.mark.parametrize("intercept", [True, False])
def test_to_linear(targets, intercept):
    X, y = normal(9, 3), normal(9, *targets)
    found = anysolve.fit(X, y, intercept=intercept)
    layer = to_linear(found)
    assert_close(layer(X), found.predict(X).reshape(9, -1))
    assert layer.weight.is_leaf
    assert (layer.bias is not None) == intercept
    on_host = anysolve.fit(X.numpy(force=True), y.numpy(force=True), intercept=intercept)
    assert_close(to_linear(on_host).weight, layer.weight.cpu())


def test_the_default_device_and_dtype_are_not_used():
    """A tensor made without `device=` would land on `meta`, and fail when it met the others."""
    A, b = normal(30, 4).detach(), normal(30).detach()
    A[:, 3] = A[:, 0]
    expected = np.linalg.lstsq(A.numpy(force=True), b.numpy(force=True))[0]
    with torch.device("meta"):
        found = anysolve.lstsq(A, b, weights=[1] * 30, precise=True).x
        errors = anysolve.fit(A[:, :3], b, cov_type="cluster", clusters=list("abc") * 10).conf_int()
    assert backend_of(found) is backend_of(errors) is backend_of(A)
    np.testing.assert_allclose(found.numpy(force=True), expected)


def test_float32_gradients_survive_cancellation():
    """A dummy trap held only by a small ridge, beside a feature with a large offset."""
    X = torch.cat(
        [torch.eye(3, device=DEVICE).repeat(20, 1), 1e4 + normal(60, 1).detach().float()], 1
    )
    y, mix = normal(60).detach().float(), normal(4).detach()

    def gradient(dtype):
        targets = y.to(dtype).requires_grad_()
        coef = anysolve.fit(X.to(dtype), targets, ridge=1e-6).coef
        return torch.autograd.grad(coef @ mix.to(dtype), targets)[0].double()

    assert_close(gradient(torch.float32), gradient(torch.float64), rtol=1e-5, atol=1e-7)


@pytest.mark.not_simulated
def test_a_backward_pass_under_autocast():
    X, y = normal(40, 3).detach().float(), normal(40).detach().float()

    def loss(X):
        R, L = anysolve.qr(X)[1], anysolve.cholesky((X[:, :, None] * X[:, None, :]).sum(0))
        parts = anysolve.fit(X, y).predict(X), R, anysolve.cholesky_inverse(L)
        return sum(part.sin().sum() for part in parts)

    expected = torch.func.grad(loss)(X)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_close(torch.func.grad(loss)(X), expected, rtol=1e-4, atol=1e-5)


def test_gradients_of_predictions_over_many_blocks():
    X, y, new = normal(30, 40).detach(), normal(30).detach(), normal(70_000, 40)
    found = anysolve.fit(X, y.requires_grad_(), ridge=1)
    ours, plain = found.predict(new), new @ found.coef + found.intercept
    assert_close(
        *(
            torch.autograd.grad(each.sin().sum(), (new, y), retain_graph=True)
            for each in (ours, plain)
        )
    )


@pytest.mark.not_simulated
def test_a_jacobian_of_a_shared_matrix():
    A, b = normal(7, 3).detach(), normal(7).detach()

    def path(A):
        return anysolve.lstsq(A, b, ridge=[0.1, 1.0]).x

    assert_close(torch.func.jacrev(path)(A), torch.func.jacfwd(path)(A))
