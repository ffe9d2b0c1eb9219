"""What the solvers need beyond the array API standard, in its portable form.

A subclass for each library replaces a method only where that library does it better.
Matrices here have exactly one batch axis, which may be 1 to broadcast.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np

from . import kernels

Array = Any
DType = Any
Item = TypeVar("Item")
Result = TypeVar("Result")

ALL = slice(None)


class Operation(Protocol):
    """A function of stacks of matrices, with its derivatives.

    Arguments and results have two trailing matrix axes and broadcast over the rest; None stands
    for an absent one. Only the first `differentiable` results carry gradients.
    """

    differentiable: int

    def evaluate(self, backend: "Backend", *inputs: Array) -> Sequence[Array]: ...

    def pull_back(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        cotangents: Sequence[Array],
        wanted: Sequence[bool],
    ) -> Sequence[Array]: ...

    def push_forward(
        self, inputs: Sequence[Array], outputs: Sequence[Array], tangents: Sequence[Array]
    ) -> Sequence[Array]: ...


class Backend:
    """One array library on one device."""

    #: True where launches and host syncs cost more than passes over memory.
    accelerated = False
    #: The most terms that one product adds one after another, which bounds its rounding.
    run_length = 512

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp = xp
        self.device = device

    def __reduce__(self) -> tuple[Any, ...]:
        from . import backend_of

        return backend_of, (self.zeros((0,), self.xp.float32),)

    # Types

    @cached_property
    def has_float64(self) -> bool:
        return "float64" in self.xp.__array_namespace_info__().dtypes(device=self.device)

    def is_complex(self, dtype: DType) -> bool:
        return bool(self.xp.isdtype(dtype, "complex floating"))

    def floating(self, *, double: bool, complex_: bool = False) -> DType:
        """float32, float64 or their complex forms; single where the device has no double."""
        xp, double = self.xp, double and self.has_float64
        if complex_:
            return xp.complex128 if double else xp.complex64
        return xp.float64 if double else xp.float32

    def describe(self, dtype: DType) -> tuple[str, int]:
        """("real" or "complex", bits of one part), ("exact", 0) for integers, or ("other", 0)."""
        xp = self.xp
        if xp.isdtype(dtype, ("integral", "bool")):
            return "exact", 0
        if xp.isdtype(dtype, ("real floating", "complex floating")):
            return "complex" if self.is_complex(dtype) else "real", xp.finfo(dtype).bits
        return "other", 0

    def cast(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else self.xp.astype(x, dtype)

    def real(self, x: Array) -> Array:
        return self.xp.real(x) if self.is_complex(x.dtype) else x

    # Making and moving arrays

    def asarray(self, values: Any, dtype: DType = None) -> Array:
        return self.xp.asarray(values, dtype=dtype, device=self.device)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.xp.zeros(shape, dtype=dtype, device=self.device)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.xp.empty(shape, dtype=dtype, device=self.device)

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> Array:
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def eye(self, n: int, dtype: DType, columns: int | None = None) -> Array:
        return self.xp.eye(n, n if columns is None else columns, dtype=dtype, device=self.device)

    @cached_property
    def index_dtype(self) -> DType:
        return self.arange(0).dtype

    def arange(self, n: int) -> Array:
        return self.xp.arange(n, device=self.device)

    def probe(self, n: int, dtype: DType) -> Array:
        """Four fixed, unstructured vectors, made on the device, that start a power iteration."""
        steps = self.cast(self.arange(4 * n), self.xp.float32) + 1.0
        return self.cast(self.xp.reshape(self.xp.sin(steps * steps), (1, n, 4)), dtype)

    def to_numpy(self, x: Array) -> np.ndarray:
        """A host copy or view, for small results only."""
        return np.from_dlpack(x, device="cpu")

    def detach(self, x: Array) -> Array:
        return x

    def take(self, x: Array, index: Array) -> Array:
        return self.xp.take(x, index, axis=0)

    def assign(self, x: Array, where: tuple[Any, ...], values: Array) -> Array:
        """x[where] = values, in place where the library allows. Use the array returned."""
        x[where] = values
        return x

    def with_first_row(self, x: Array, first: Array) -> Array:
        """A copy of x whose first row is a figure, which may have more members than x."""
        rest = self.xp.broadcast_to(x[:, 1:, :], (first.shape[0], x.shape[1] - 1, x.shape[2]))
        return self.xp.concat([first, rest], axis=1)

    def flags(self, *conditions: Array) -> list[bool]:
        """Whether each condition holds anywhere, at the price of one host sync."""
        xp = self.xp
        return list(self.to_numpy(xp.stack([xp.any(each) for each in conditions])).tolist())

    # Row blocks

    def block_rows(self, total: int, columns: int, scratch: int) -> int:
        """Rows in a block, of `total` rows that each need `scratch` temporary elements."""
        if self.accelerated:  # few launches, within a tenth of the matrix
            partial_grams = columns * columns // self.run_length
            budget = max(1 << 21, total * columns // 32)
            return max(budget // (scratch + partial_grams + 1), columns)
        # Stay in cache, but keep a product's inner dimension long enough to run at full speed.
        return max((1 << 18) // (max(columns, scratch) + 1), min(2 * columns, 1024), 64)

    def load(self, rows: Array, dtype: DType, shift: Array = None, ones: bool = False) -> Array:
        """A block in `dtype`, less `shift`, behind a column of ones. May be a view of `rows`."""
        block = self.cast(rows, dtype)
        if shift is not None:
            block = block - shift
        if ones:
            block = self.xp.concat([self.full((*block.shape[:2], 1), 1, dtype), block], axis=2)
        return block

    def share(
        self, work: Callable[[Sequence[Item]], Result], items: Sequence[Item], runs_each: int = 8
    ) -> list[Result]:
        """Run `work` on consecutive runs of the items, at once where that is faster.

        More `runs_each` thread even out the load, but keep more results in memory.
        """
        return [work(items)]

    def computing(self, elements: int = 0, columns: int = 0) -> AbstractContextManager[Any]:
        """The context for work on a matrix of this size: right device, full-precision products."""
        return np.errstate(all="ignore")  # overflow and NaN are found from the results

    # Products

    def single_products_are_exact(self) -> bool:
        """False when float32 products would be rounded to TF32 or bfloat16."""
        return True

    def safe_dtype(self, dtype: DType) -> DType:
        """`dtype`, or double precision if products in it would now be rounded further."""
        if self.single_products_are_exact():
            return dtype
        return self.floating(double=True, complex_=self.is_complex(dtype))

    def tracks_gradients(self, *arrays: Array) -> bool:
        return False

    def adjoint(self, x: Array) -> Array:
        return self.xp.conj(x).mT if self.is_complex(x.dtype) else x.mT

    def matmul(self, a: Array, b: Array) -> Array:
        return a @ b

    def cross(self, a: Array, b: Array) -> Array:
        """aᴴb, summed over the rows."""
        # A long, skinny product fills few of a GPU's cores. It also piles up rounding, as does a
        # CPU's matrix-vector product, which on sorted rows errs the same way at every step.
        rows, skinny = a.shape[1], b.shape[2] <= 4
        run = (256 if self.accelerated else 128) if skinny else self.run_length
        if rows < 4 * run or not (self.accelerated or skinny):
            return self.matmul(self.adjoint(a), b)
        xp, whole = self.xp, rows - rows % run
        a_runs = xp.reshape(a[:, :whole, :], (a.shape[0], whole // run, run, a.shape[2]))
        b_runs = xp.reshape(b[:, :whole, :], (b.shape[0], whole // run, run, b.shape[2]))
        product = self.sum_runs(self.adjoint(a_runs) @ b_runs)
        return product if whole == rows else product + self.cross(a[:, whole:, :], b[:, whole:, :])

    def sum_runs(self, products: Array) -> Array:
        return self.xp.sum(products, axis=1)

    def gram(self, a: Array) -> Array:
        return self.cross(a, a)

    def sum(self, x: Array) -> Array:
        """The sum over the rows, whose axis is kept."""
        return self.xp.sum(x, axis=-2, keepdims=True)

    def averager(self, count: int, dtype: DType) -> Array:
        """The (1, 1, count) row whose product with a matrix is its mean row."""
        return self.full((1, 1, count), 1 / count, dtype)

    def squares(self, x: Array, axis: int = -2) -> Array:
        """The sum of squared magnitudes along an axis, which is kept."""
        squared = self.xp.real(x * self.xp.conj(x)) if self.is_complex(x.dtype) else x * x
        return self.xp.sum(squared, axis=axis, keepdims=True)

    def figure(self, x: Array) -> Array:
        """A (B, 1, k) array, or where it has one entry perhaps a scalar, which is far cheaper.

        Use figures only in arithmetic and comparisons, and `stacked` to get the array back.
        """
        return x

    def stacked(self, figure: Array) -> Array:
        return figure

    def zero_where(self, condition: Array, figure: Array) -> Array:
        return self.xp.where(condition, 0.0, figure)

    def column_squares(self, x: Array) -> Array:
        """`squares` of each column, as a figure."""
        return self.squares(x)

    def frobenius(self, x: Array) -> Array:
        """The squared Frobenius norm of each member, as a figure."""
        return self.squares(self.xp.reshape(x, (x.shape[0], x.shape[1] * x.shape[2], 1)))

    def diagonal(self, x: Array) -> Array:
        """The real part of each member's diagonal, as (B, n, 1)."""
        return self.real(self.xp.linalg.diagonal(x))[..., None]

    def kth_smallest(self, x: Array, k: int) -> Array:
        """(q, 1): entry k of each sorted row of (q, m)."""
        return self.xp.sort(x, axis=1, stable=False)[:, k : k + 1]

    def sum_by_group(self, values: Array, groups: Array, count: int) -> Array:
        """Sum the rows of (m, c) `values` into `count` groups, numbered by (m,) `groups`."""
        xp = self.xp
        order = xp.argsort(groups)
        groups, values = xp.take(groups, order), xp.take(values, order, axis=0)
        reach = 1
        while reach < groups.shape[0]:  # a segmented scan: no group's rounding reaches another
            same = (groups[reach:] == groups[:-reach])[:, None]
            earlier = xp.where(same, values[:-reach, :], 0.0)
            values = xp.concat([values[:reach, :], values[reach:, :] + earlier], axis=0)
            reach *= 2
        labels = self.cast(self.arange(count), groups.dtype)
        last = xp.clip(xp.searchsorted(groups, labels, side="right") - 1, min=0)
        return xp.where((xp.take(groups, last) == labels)[:, None], self.take(values, last), 0.0)

    # Factorisations. None raises or syncs: a failure shows as NaN or infinity in its member.

    def cholesky(self, S: Array) -> Array:
        return kernels.cholesky(self.xp, S)

    def solve_triangular(self, T: Array, b: Array, *, lower: bool) -> Array:
        return kernels.solve_triangular(self.xp, T, b, lower=lower)

    def invert_upper(self, R: Array) -> Array:
        return self.solve_triangular(R, self.eye(R.shape[-1], R.dtype)[None, ...], lower=False)

    def inverse_root(self, S: Array) -> Array:
        """The upper triangular Z with Z Zᴴ = S⁻¹."""
        return self.invert_upper(self.adjoint(self.cholesky(S)))

    def loops_over(self, A: Array) -> bool:
        """Whether the library's QR would crawl through this batch one small matrix at a time."""
        return False

    def qr(self, A: Array) -> tuple[Array, Array]:
        if not self.loops_over(A):
            Q, R = self.xp.linalg.qr(A)
            return Q, R
        reflectors, R = kernels.householder(self.xp, A)
        identity = self.eye(A.shape[1], A.dtype, R.shape[1])
        return kernels.orthonormal_factor(self.xp, reflectors, identity), R

    def triangle(self, A: Array) -> Array:
        """R alone."""
        return kernels.householder(self.xp, A)[1] if self.loops_over(A) else self._triangle(A)

    def _triangle(self, A: Array) -> Array:
        return self.xp.linalg.qr(A)[1]

    def svd(self, A: Array) -> tuple[Array, Array, Array]:
        U, values, Vh = self.xp.linalg.svd(A, full_matrices=False)
        return U, values, Vh

    def eigh(self, S: Array) -> tuple[Array, Array]:
        values, vectors = self.xp.linalg.eigh(S)
        return values, vectors

    # Differentiation

    def apply(self, operation: Operation, *inputs: Array) -> Sequence[Array]:
        """Evaluate an operation, recording its derivative rule where the library has autograd."""
        return operation.evaluate(self, *inputs)
