"""torch tensors, on the CPU or an accelerator."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from . import backend_of, threads
from .base import FAST_FLOAT64, Array, Backend, DType
from .numpy_backend import NUMPY
from .operands import Operand
from .operation import Operation, UntraceableError
from .torch_autograd import Differentiable, is_watched
from .torch_operators import Node, is_traced, register
from .torch_split import SplitOperand

#: The first compute capability that has TF32.
_FIRST_TF32 = 8, 0
#: From this many elements, saving the temporary of x·x outweighs taking a root and squaring it.
_LARGE = 1 << 16
#: Up to this many terms, a dot product takes no longer than its launch even on one processor.
_SHORT_DOT = 1 << 13
#: From this order, a factor's temporaries take enough memory to be worth overwriting.
_LARGE_ORDER = 1024
#: CUDA factors a batch of matrices at once only if they have no more rows than this.
_BATCHED_QR_ROWS = 256
#: From this many members a column, the portable QR's launches are fewer than cuSOLVER's calls.
_MEMBERS_A_COLUMN = 8
#: Up to this size, LAPACK's SVD of a member takes less time than one call of cuSOLVER's.
_HOST_SVD = 64
#: A group's sum is kept in at most this many parts, each of at least this many rows on average.
_MOST_LANES, _LANE_ROWS = 1024, 4


def _require_values(*arrays: Array) -> None:
    """`make_fx` has values, but would record whatever is decided from them as a constant."""
    if is_traced(arrays):
        raise UntraceableError


class TorchBackend(Backend):
    has_float64 = True
    subtract_into = staticmethod(torch.sub)

    def __init__(self, xp: Any, device: Any) -> None:
        super().__init__(xp, device)
        self.accelerated = device.type != "cpu"
        self._has_autocast = torch.amp.is_autocast_available(device.type)

    @property
    def _capability(self) -> tuple[int, int]:
        card = torch.cuda.get_device_properties(self.device)
        return card.major, card.minor

    @property
    def fast_float64(self) -> bool:  # type: ignore[override]
        return self.device.type != "cuda" or self._capability in FAST_FLOAT64

    def is_complex(self, dtype: DType) -> bool:
        return bool(dtype.is_complex)

    def describe(self, dtype: DType) -> tuple[str, int]:
        if dtype.is_complex:
            return "complex", 4 * dtype.itemsize
        return ("real", 8 * dtype.itemsize) if dtype.is_floating_point else ("exact", 0)

    def asarray(self, values: Any, dtype: DType = None) -> Array:
        if isinstance(values, torch.Tensor):
            return values.to(device=self.device, dtype=dtype)
        # The copy is writable and has positive strides, as torch requires.
        return torch.from_numpy(np.array(values, order="C")).to(dtype=dtype).to(self.device)

    def cast(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else x.to(dtype)

    def to_numpy(self, x: Array) -> np.ndarray:
        _require_values(x)
        return np.asarray(x.numpy(force=True))

    def detach(self, x: Array) -> Array:
        return x.detach()

    def flags(self, *conditions: Array) -> list[bool]:
        _require_values(*conditions)
        return list(torch.stack([each.any() for each in conditions]).tolist())

    @contextmanager
    def computing(self, elements: int = 0, columns: int = 0) -> Iterator[None]:
        kind = self.device.type
        plain = torch.autocast(kind, enabled=False) if self._autocasts() else nullcontext()
        with super().computing(), plain:
            yield

    def _autocasts(self) -> bool:
        return bool(self._has_autocast and torch.is_autocast_enabled(self.device.type))

    def _single_precision(self) -> str:
        if self.device.type != "cuda":
            return str(torch.backends.mkldnn.matmul.fp32_precision)
        setting = str(torch.backends.cuda.matmul.fp32_precision)
        return "ieee" if setting == "tf32" and self._capability < _FIRST_TF32 else setting

    def single_products_are_exact(self) -> bool:
        return not self._autocasts() and self._single_precision() in ("none", "ieee")

    def splits(self, dtype: DType) -> bool:
        return (
            dtype == torch.float32 and self._single_precision() == "tf32" and not self.fast_float64
        )

    @property
    def unsplit(self) -> Backend:
        return _Rounding(self.xp, self.device)

    def operand(self, rows: Array, *, from_half: bool = False) -> Operand:
        if not self.splits(rows.dtype):
            return Operand(self, rows)
        return SplitOperand(self.unsplit, rows, from_half=from_half)

    def matmul(self, a: Array, b: Array) -> Array:
        return self.operand(a).times(b) if self.splits(a.dtype) else super().matmul(a, b)

    def affine(self, a: Array, x: Array, offset: Array) -> Array:
        alone = offset is not None and a.ndim == 3 and len(a) == len(x) == len(offset) == 1
        if not (alone and (self.rounds or self.single_products_are_exact())):
            return super().affine(a, x, offset)
        return torch.addmm(offset[0, 0], a[0], x[0])[None]  # cuBLAS adds a vector as it writes

    def sum(self, x: Array) -> Array:
        return x.sum(-2, keepdim=True)

    def squares(self, x: Array, axis: int = -2) -> Array:
        if not self.accelerated or x.numel() < _LARGE:
            return super().squares(x, axis)
        return torch.linalg.vector_norm(x, dim=axis, keepdim=True).square()

    def norms(self, x: Array) -> Array:
        return torch.linalg.vector_norm(x, dim=-2, keepdim=True)

    def row_norms(self, x: Array) -> Array:
        return torch.linalg.vector_norm(x, dim=-1, keepdim=True)

    def frobenius(self, x: Array) -> Array:
        return torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True)

    def where(self, condition: Array, x: Array, otherwise: float) -> Array:
        return torch.where(condition, x, otherwise)

    def overwrite(self, x: Array, condition: Array, value: float) -> Array:
        fits = torch.broadcast_shapes(x.shape, condition.shape) == x.shape and x.is_contiguous()
        return x.masked_fill_(condition, value) if fits else x.masked_fill(condition, value)

    def inner(self, a: Array, b: Array) -> Array:
        vectors = a.ndim == b.ndim == 3 and a.shape[2] == b.shape[2] == 1
        if vectors and a.dtype == b.dtype == torch.float64 and a.numel() <= _SHORT_DOT:
            return a.mT @ b  # one launch, where a product and a sum take two
        return super().inner(a, b)

    def or_one(self, x: Array) -> Array:
        return torch.threshold(x, 0, 1)  # one launch, where a comparison and a choice take three

    def plus_diagonal(self, S: Array, entries: Array) -> Array:
        total = S.expand(max(len(S), len(entries)), -1, -1).clone()
        total.diagonal(0, -2, -1).add_(entries[..., 0])
        return total

    def tracks_gradients(self, *arrays: Array) -> bool:
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in arrays)

    def cumulative_sum(self, x: Array) -> Array:
        return x.mT.cumsum(-1).mT  # along any other axis, CUDA gives a column one thread

    def sum_by_group(self, values: Array, groups: Array, count: int) -> Array:
        # Unlike index_add_, index_put_ is deterministic on CUDA. It adds the rows of one index one
        # after another, so a large group is dealt out over several.
        rows, width = values.shape
        lanes = min(max(rows // (_LANE_ROWS * max(count, 1)), 1), _MOST_LANES)
        if lanes > 1:
            row = self.arange(rows)
            groups = groups.long() * lanes + (row + row // lanes) % lanes  # periodic groups too
        total = self.zeros((count * lanes, width), values.dtype)
        total.index_put_((groups,), values, accumulate=True)
        return total.reshape(count, lanes, width).sum(1) if lanes > 1 else total

    def cholesky(self, S: Array) -> Array:
        L, failed = torch.linalg.cholesky_ex(S)
        return L.masked_fill((failed != 0)[:, None, None], torch.nan)  # a bad L can be finite

    def inverse_cholesky(self, S: Array) -> Array:
        if len(S) > 1 or S.shape[2] < _LARGE_ORDER or is_watched((S,), traced=False):
            return super().inverse_cholesky(S)
        L, failed = torch.linalg.cholesky_ex(S)
        L.masked_fill_((failed != 0)[:, None, None], torch.nan)
        Z = self.eye(S.shape[2], S.dtype)[None]
        return torch.linalg.solve_triangular(L.mH, Z, upper=True, out=Z)

    def solve_triangular(self, T: Array, b: Array, *, lower: bool) -> Array:
        return torch.linalg.solve_triangular(T, b, upper=not lower)

    def loops_over(self, A: Array) -> bool:
        return A.shape[1] > _BATCHED_QR_ROWS and self.loops_for_q(A)

    def loops_for_q(self, A: Array) -> bool:
        many = A.shape[0] >= _MEMBERS_A_COLUMN * min(A.shape[1:]) > 0
        return bool(self.accelerated and many and not A.requires_grad)

    def _triangle(self, A: Array) -> Array:
        return torch.linalg.qr(A, mode="r").R

    def svd(self, A: Array) -> tuple[Array, Array, Array]:
        # CUDA's default, Jacobi, stops too early to resolve the smallest singular values, and the
        # other driver takes a call for each member. Either waits for the card, as a copy does.
        if self.accelerated and len(A) > 1 and max(A.shape[1:]) <= _HOST_SVD:
            return self._svd_on_host(A)
        driver = "gesvd" if self.device.type == "cuda" else None
        U, values, Vh = torch.linalg.svd(A, full_matrices=False, driver=driver)
        return U, values, Vh

    def _svd_on_host(self, A: Array) -> tuple[Array, Array, Array]:
        U, values, Vh = self._on_host(torch.linalg.svd, A, full_matrices=False)
        return U, values, Vh

    def _on_host(self, function: Callable[..., Any], A: Array, **options: Any) -> list[Array]:
        return [x.to(self.device) for x in function(A.cpu(), **options)]

    def is_followed(self, *arrays: Array) -> bool:
        return is_traced(arrays) or is_watched(arrays, traced=False)

    def is_traced(self, *arrays: Array) -> bool:
        return is_traced(arrays)

    def apply(self, operation: Operation, *inputs: Array) -> Sequence[Array]:
        traced = isinstance(operation, Node) or is_traced(inputs)
        if traced and not isinstance(operation, Node):
            operation = Node(self, operation)
        if is_watched(inputs, traced=traced):
            return tuple(Differentiable.apply(self, operation, *inputs))
        return self.evaluate(operation, inputs)

    def evaluate(
        self, operation: Operation, inputs: Sequence[Array], *, replay: bool = False
    ) -> Sequence[Array]:
        """Run an operation on plain tensors, below autograd and vmap."""
        if isinstance(operation, Node):
            return operation.evaluate(self, *inputs)
        run = operation.replay if replay else operation.evaluate
        if self.accelerated or inputs[0].dtype == torch.bfloat16:  # which NumPy lacks
            outputs = run(self, *(None if x is None else x.detach() for x in inputs))
            # `data` hides that a result is a view, which forward-mode autograd cannot handle.
            return [None if x is None else x.data for x in outputs]
        views = [  # zero-copy, since NumPy has a symmetric product and torch has none
            None if x is None else (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
            for x in inputs
        ]
        former = threads.ceiling.get()
        try:
            threads.ceiling.set(torch.get_num_threads())
            outputs = run(NUMPY, *views)
        finally:
            threads.ceiling.set(former)
        return [
            None if x is None else torch.from_numpy(x if x.flags.writeable else x.copy())
            for x in outputs
        ]


class _Rounding(TorchBackend):
    rounds = True

    def splits(self, dtype: DType) -> bool:
        return False

    def matmul(self, a: Array, b: Array) -> Array:
        return a @ b


_OPERATORS = register(backend_of)
