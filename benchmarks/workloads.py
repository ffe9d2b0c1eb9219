"""The work that a GPU user does in torch, each beside the code that they would write by hand."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import anysolve

from .harness import torch

CHUNK = 16_384


def problem(shape, dtype, cond=1, targets=1, device="cpu", offset=0.0):
    """Gaussian columns, mixed to this condition number, and targets with 10% noise."""
    generator, n = torch.Generator(device).manual_seed(shape[-1]), shape[-1]
    working = torch.promote_types(dtype, torch.float32)
    normal = partial(torch.randn, dtype=working, device=device, generator=generator)
    A = normal(shape)
    if cond > 1:
        left, right = (torch.linalg.qr(normal(n, n)).Q for _ in range(2))
        A = A @ ((left * cond ** -torch.linspace(0, 1, n, device=device)) @ right)
    b = A @ normal(*shape[:-2], n, targets)
    b += 0.1 * b.std() * normal(b.shape)
    return (A + offset if offset else A).to(dtype), b


def label(shape, dtype, cond=1, *notes):
    size = " × ".join(f"{each:,}" for each in shape)
    parts = f"{str(dtype).removeprefix('torch.')} {size}", cond > 1 and f"κ {cond}", *notes
    return ", ".join(filter(None, parts))


def by_hand(A, b, ridge=0.0):
    """Unchecked normal equations."""
    return _solved(A.mT @ A, A.mT @ b, ridge)


def _solved(gram, moments, ridge):
    if ridge:
        gram = gram + ridge * torch.eye(gram.shape[-1], device=gram.device)
    return torch.cholesky_solve(moments, torch.linalg.cholesky_ex(gram).L)


def exact(A, b, ridge=0.0):
    """In float64, with a refinement step, which is exact enough for these problems."""
    A, b = A.double(), b.double()
    gram = A.mT @ A
    x = _solved(gram, A.mT @ b, ridge)
    return x + _solved(gram, A.mT @ (b - A @ x) - ridge * x, ridge)


@dataclass(frozen=True)
class Work:
    """`kind` is "lstsq", "fit", "probe" (a ridge fit) or "stream" (that, in chunks)."""

    kind: str
    rows: int
    columns: int
    targets: int = 1
    dtype: str = "float32"
    cond: int = 1
    tf32: bool = False
    #: The mean of each column, where there is an intercept. Their spread is 0.3 to 1.
    offset: float = 0.1
    #: "LayerNorm", or "dead units": a tenth of the columns and one target are all zeros.
    features: str = ""

    def __str__(self):
        notes = self.targets > 1 and f"{self.targets:,} targets", self.tf32 and "TF32"
        notes = *notes, self.offset > 1 and f"mean {self.offset:g}", self.features
        return f"{self.kind}, {label((self.rows, self.columns), self.dtype, self.cond, *notes)}"

    @property
    def ridge(self):
        return 1.0 if self.kind in ("probe", "stream") else 0.0

    def data(self, device):
        shape, offset = (self.rows, self.columns), self.offset * (self.kind != "lstsq")
        dtype = getattr(torch, self.dtype)
        if not self.features:
            return problem(shape, dtype, self.cond, self.targets, device, offset)
        X, y = problem(shape, torch.float32, self.cond, self.targets, device, offset)
        if self.features == "LayerNorm":
            X = torch.nn.functional.layer_norm(X, (self.columns,))
        else:
            X[:, ::10], y[:, 0] = 0, 0
        return X.to(dtype), y

    @contextmanager
    def precision(self):
        matmul = torch.backends.cuda.matmul
        former, matmul.fp32_precision = matmul.fp32_precision, "tf32" if self.tf32 else "ieee"
        try:
            yield
        finally:
            matmul.fp32_precision = former

    def ours(self, X, y):
        if self.kind == "lstsq":
            return anysolve.lstsq(X, y).x
        if self.kind != "stream":
            return anysolve.fit(X, y, ridge=self.ridge).coef
        stream = anysolve.Accumulator()
        for chunk in zip(X.split(CHUNK), y.split(CHUNK), strict=True):
            stream.update(*chunk)
        return stream.fit(ridge=self.ridge).coef

    def by_hand(self, X, y):
        if self.kind == "lstsq":
            return by_hand(X.float(), y)
        if self.kind != "stream":
            X = X.float()
            return by_hand(X - X.mean(0), y - y.mean(0), self.ridge)
        gram = moments = of_X = of_y = 0
        for rows, values in zip(X.split(CHUNK), y.split(CHUNK), strict=True):
            rows = rows.float()
            gram, moments = gram + rows.mT @ rows, moments + rows.mT @ values
            of_X, of_y = of_X + rows.sum(0, keepdim=True), of_y + values.sum(0, keepdim=True)
        return _solved(
            gram - of_X.mT @ of_X / len(X), moments - of_X.mT @ of_y / len(X), self.ridge
        )

    def exact(self, X, y):
        X, y = X.double(), y.double()
        return (
            exact(X, y) if self.kind == "lstsq" else exact(X - X.mean(0), y - y.mean(0), self.ridge)
        )


LARGE = [
    Work("lstsq", 3_000_000, 24),
    Work("lstsq", 4_000_000, 16, cond=100, dtype="bfloat16"),
    Work("lstsq", 300_000, 200, cond=100),
    Work("lstsq", 1_000_000, 64, tf32=True),
    Work("lstsq", 20_000, 4096, cond=10),
    Work("fit", 70_000, 640),
    Work("fit", 70_000, 640, cond=100),
    Work("fit", 2_000_000, 30, cond=10),
    Work("probe", 70_000, 640, 60, cond=30),
    Work("probe", 70_000, 640, 60, cond=30, tf32=True),
    Work("probe", 50_000, 1024, 1000, "bfloat16", cond=10),
    Work("probe", 50_000, 768, 1000, cond=10, tf32=True),
    Work("stream", 70_000, 640, 60, cond=30),
    Work("stream", 200_000, 384, 10, "bfloat16", cond=100, tf32=True),
]
#: What those leave out: large means, few columns, and the dearest routes under TF32.
FURTHER = [
    Work("fit", 100_000, 384, cond=100, offset=5),
    Work("probe", 30_000, 2048, 100, "bfloat16", cond=10, offset=5),
    Work("fit", 2_000_000, 16, cond=100),
    Work("stream", 1_000_000, 32, cond=10),
    Work("lstsq", 200_000, 256, 20, cond=100, tf32=True),
    Work("fit", 70_000, 640, cond=100, tf32=True),
    Work("stream", 70_000, 640, 60, cond=30, tf32=True),
]
#: What networks really give.
FEATURES = [
    Work(kind, 200_000, 384, 10, dtype, cond=10, features=features)
    for kind in ("probe", "stream")
    for dtype, features in (
        ("float32", "dead units"),
        ("float32", "LayerNorm"),
        ("bfloat16", "LayerNorm"),
    )
]


def small_calls(device):
    """Calls whose cost is their launches and syncs, each with the most of both that it may take."""

    def on_device(*arguments, **options):
        return [x.to(device) for x in problem(*arguments, torch.float32, **options)]

    small, batch, tasks = (
        on_device((1000, 10)),
        on_device((500, 60, 6)),
        on_device((32, 25, 640), targets=5),
    )
    features, y = on_device((4096, 320))
    normed = torch.nn.functional.layer_norm(features, (320,))
    queries = tasks[0].flip(1)

    def few_shot(**options):
        X = tasks[0].detach().requires_grad_()
        anysolve.fit(X, tasks[1], ridge=1.0, **options).predict(queries).sum().backward()

    return {
        "lstsq, 1,000 × 10": (partial(anysolve.lstsq, *small), (60, 1)),
        "lstsq, 500 × 60 × 6": (partial(anysolve.lstsq, *batch), (60, 1)),
        "fit, 1,000 × 10": (partial(anysolve.fit, *small), (None, 1)),
        "lstsq, 1,000 × 10, sync=False": (partial(anysolve.lstsq, *small, sync=False), (80, 0)),
        "fit, 1,000 × 10, sync=False": (partial(anysolve.fit, *small, sync=False), (80, 0)),
        "ridge fit, 32 × 25 × 640, sync=False": (
            partial(anysolve.fit, *tasks, ridge=1.0, sync=False),
            (80, 0),
        ),
        "few-shot step, 32 × 25 × 640": (few_shot, (160, 1)),
        "few-shot step, sync=False": (partial(few_shot, sync=False), (None, 0)),
        "lstsq, 4,096 × 320 after LayerNorm": (partial(anysolve.lstsq, normed, y), (500, 8)),
    }
