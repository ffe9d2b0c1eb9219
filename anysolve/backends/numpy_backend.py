"""NumPy arrays, with SciPy's LAPACK."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np
import scipy.sparse

from . import kernels, lapack, numpy_blocks, one_pool, short_products, threads
from .base import Array, Backend, DType
from .scopes import Scope, solving

_FLOATS = [[np.dtype(code) for code in codes] for codes in ("fd", "FD")]
_first = itemgetter(0)
_vecdot: Any = np.vecdot  # its type stubs lack the keywords
_HOLDS_THE_LOCK = 500  # matmul releases the interpreter lock only for larger outputs
#: OpenBLAS's kernels take a multiple of this many columns, and the rest far more slowly: 23
#: columns cost 1.4 times what 24 do. From this many rows that is worth columns of zeros.
_KERNEL_WIDTH, _PADDED_ROWS = 4, 1024
_SMALL_QR = 2048  # under this many elements, NumPy's loop over a batch beats a call for each
_PANEL = 56  # a product this many columns wide still runs at nearly full speed
_THREADED_LU = 500  # from this order, elimination gains from BLAS's own threads
_WORTH_SHARING = 1 << 13  # fewer elements are solved in about the time that BLAS's threads wake


def _is_swarm(x: Array) -> bool:
    """Many tiny matrices, where a LAPACK call for each costs more than its arithmetic."""
    return bool(x.shape[0] >= 8 * x.shape[-1] and x.shape[-1] <= 12)


def _triangular_routines(x: Array) -> Any:
    threaded = x.shape[-1] > one_pool.UNTHREADED_ORDER and threads.is_left_to_blas()
    return one_pool if threaded else lapack


def _each(function: Callable[..., Array], *stacks: Array) -> Array:
    if len(stacks[0]) == len(stacks[-1]) == 1:
        return function(*map(_first, stacks))[None]
    count = max(map(len, stacks))
    return np.stack([function(*(s[i % len(s)] for s in stacks)) for i in range(count)])


class NumpyBackend(Backend):
    has_float64 = True

    def lu(self, A: Array) -> Callable[[Array, bool], Array]:
        with threads.lent_to_blas() if len(A) >= _THREADED_LU else nullcontext():
            return lapack.lu(A)

    def is_complex(self, dtype: DType) -> bool:
        return bool(dtype.kind == "c")

    def floating(self, *, double: bool, complex_: bool = False) -> DType:
        return _FLOATS[complex_][double]

    def describe(self, dtype: DType) -> tuple[str, int]:
        if dtype.kind == "f":
            return "real", 8 * dtype.itemsize
        if dtype.kind == "c":
            return "complex", 4 * dtype.itemsize
        if dtype.kind in "iub":
            return "exact", 0
        return ("real", 16) if dtype.name == "bfloat16" else ("other", 0)  # a view of JAX's

    def cast(self, x: Array, dtype: DType) -> Array:
        return x.astype(dtype, copy=False)

    def real(self, x: Array) -> Array:
        return x.real

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> Array:
        filled = np.empty(shape, dtype)
        filled.fill(value)
        return filled

    def to_numpy(self, x: Array) -> np.ndarray:
        return np.asarray(x)

    def take(self, x: Array, index: Array) -> Array:
        return x[index]  # np.take would first pack the whole of a strided x

    def with_first_row(self, x: Array, first: Array) -> Array:
        x = x.repeat(len(first), axis=0) if first.ndim and len(first) > len(x) else x.copy("K")
        x[:, :1] = first
        return x

    def flags(self, *conditions: Array) -> list[bool]:
        return [bool(np.count_nonzero(each) if each.ndim else each) for each in conditions]

    def load(self, rows: Array, dtype: DType, shift: Array = None, ones: bool = False) -> Array:
        if ones:
            return numpy_blocks.join([(rows, shift)], dtype, True, 1)
        if shift is not None:
            return numpy_blocks.shifted(rows, shift, dtype)
        flags = rows.flags
        return rows.astype(dtype, copy=not (flags.aligned and (flags.forc or rows[0].flags.forc)))

    def join(self, parts: Sequence[tuple[Array, Array]], dtype: DType, ones: bool) -> Array:
        padded = parts[0][0].shape[1] >= _PADDED_ROWS
        return numpy_blocks.join(parts, dtype, ones, _KERNEL_WIDTH if padded else 1)

    def share[Item, Result](
        self, work: Callable[[Sequence[Item]], Result], items: Sequence[Item], runs_each: int = 8
    ) -> list[Result]:
        return threads.share(work, items, runs_each)

    def computing(self, elements: int = 0, columns: int = 0) -> AbstractContextManager[Any]:
        brief = elements < _WORTH_SHARING or short_products.stay_on_one_thread(elements, columns)
        return solving() if brief else Scope(threads.sharing(columns))

    def adjoint(self, x: Array) -> Array:
        return x.conj().mT if x.dtype.kind == "c" else x.mT

    def matmul(self, a: Array, b: Array) -> Array:
        if a.size * b.shape[-1] <= 20_000:  # too brief for threads to matter
            return a @ b
        if threads.needs_short_products() and short_products.is_long(a, b):
            return short_products.matmul(a, b)
        if a.size > 20_000 and len(a) == len(b) == 1 and a.shape[1] * b.shape[2] <= _HOLDS_THE_LOCK:
            return np.dot(a[0], b[0])[None]
        return a @ b

    def times_upper(self, a: Array, U: Array) -> Array:
        n, panels = U.shape[2], U.shape[2] // _PANEL
        if panels < 2 or threads.needs_short_products():
            return self.matmul(a, U)
        out = np.empty((max(len(a), len(U)), *a.shape[1:]), np.result_type(a, U))
        edges = [n * i // panels // _KERNEL_WIDTH * _KERNEL_WIDTH for i in range(panels)]
        for low, high in pairwise([*edges, n]):
            np.matmul(a[:, :, :high], U[:, :high, low:high], out=out[:, :, low:high])
        return out

    def sum_runs(self, products: Array) -> Array:
        return np.ascontiguousarray(products.transpose(0, 2, 3, 1)).sum(axis=-1)  # pairwise

    def gram(self, a: Array) -> Array:
        if short_products.suits_gram(a):
            return short_products.gram(a)
        return self.matmul(self.adjoint(a), a)

    def sum(self, x: Array) -> Array:
        return np.add.reduce(x, -2, keepdims=True)

    def squares(self, x: Array, axis: int = -2) -> Array:
        large = x.size > 4096 and axis == -2 and x.dtype.kind != "c"
        # BLAS is faster for one column, but would start its threads.
        if large and (x.shape[-1] > 1 or threads.needs_short_products()):
            return np.einsum("...ij,...ij->...j", x, x)[..., None, :]
        if axis == -1 and x.size > 4096 and x.shape[-1] <= 12 and x.dtype.kind != "c":
            return np.einsum("...j,...j->...", x, x)[..., None]  # vecdot makes a call for each row
        return _vecdot(x, x, axis=axis, keepdims=True).real

    def mean(self, x: Array) -> Array:
        return self.full((1, 1, x.shape[1]), 1 / x.shape[1], x.dtype) @ x  # faster than a reduction

    def scalar(self, x: Array) -> Array:
        return x[0, 0, 0] if x.ndim and x.size == 1 else x

    def batched(self, scalar: Array) -> Array:
        return scalar if scalar.ndim else np.array(scalar, ndmin=3)

    def where(self, condition: Array, x: Array, otherwise: float) -> Array:
        if condition.ndim:
            return np.where(condition, x, otherwise)
        return x if condition else np.full_like(x, otherwise)[()]

    def or_one(self, x: Array) -> Array:
        return np.where(x <= 0, 1, x)[()]

    def inner(self, a: Array, b: Array) -> Array:
        if a.size == b.size == a.shape[1]:
            return np.vdot(a, b).real if a.dtype.kind == "c" else a.ravel().dot(b.ravel()).real
        return self.squares(a) if a is b else _vecdot(a, b, axis=-2, keepdims=True).real

    def frobenius(self, x: Array) -> Array:
        if x.size > numpy_blocks.INNER_LOOP and not x[0].flags.forc:  # flattening would copy it
            return self.scalar(np.sqrt(self.sum(self.squares(x, -1))))
        if len(x) == 1:
            flat = x.ravel("K")
            return (np.vdot(flat, flat).real if x.dtype.kind == "c" else flat.dot(flat)) ** 0.5
        flat = (x.mT if x.strides[1] < x.strides[2] else x).reshape(len(x), 1, -1)
        return np.sqrt(_vecdot(flat, flat, keepdims=True).real)

    def diagonal(self, x: Array) -> Array:
        return x.diagonal(0, -2, -1).real[..., None]

    def plus_diagonal(self, S: Array, entries: Array) -> Array:
        total = S.repeat(len(entries) if len(S) == 1 else 1, axis=0)
        np.einsum("bii->bi", total)[...] += entries[..., 0]
        return total

    def kth_smallest(self, x: Array, k: int) -> Array:
        return np.partition(x, k, axis=1)[:, k : k + 1].copy()

    def sum_by_group(self, values: Array, groups: Array, count: int) -> Array:
        rows = len(groups)
        members = (np.ones(rows, values.dtype), groups, np.arange(rows + 1))
        return scipy.sparse.csc_array(members, shape=(count, rows)) @ values

    def cholesky(self, S: Array) -> Array:
        return (
            np.ascontiguousarray(super().cholesky(S)) if _is_swarm(S) else _each(lapack.cholesky, S)
        )

    def solve_triangular(self, T: Array, b: Array, *, lower: bool) -> Array:
        if _is_swarm(T):
            return np.ascontiguousarray(super().solve_triangular(T, b, lower=lower))
        return _each(partial(lapack.solve_triangular, lower=lower), T, b)

    def invert_upper(self, R: Array) -> Array:
        if _is_swarm(R):
            return super().invert_upper(R)
        return _each(_triangular_routines(R).invert_upper, R)

    def inverse_cholesky(self, S: Array) -> Array:
        if not _is_swarm(S):
            return _each(_triangular_routines(S).inverse_cholesky, S)
        return np.ascontiguousarray(self.adjoint(kernels.invert_lower(np, super().cholesky(S))))

    def qr(self, A: Array) -> tuple[Array, Array]:
        if len(A) > 1 or A.size < _SMALL_QR:
            return super().qr(A)
        Q, R = lapack.qr(A[0])
        return Q[None], R[None]

    def _triangle(self, A: Array) -> Array:
        if threads.needs_short_products():
            A = short_products.fewer_rows(A)
        return np.linalg.qr(A, mode="r") if A[0].size < _SMALL_QR else _each(lapack.triangle, A)


NUMPY = NumpyBackend(np, "cpu")
