"""What the solvers need beyond the array API standard, in its portable form.

A subclass for each library replaces a method only where that library does it better.
Matrices here have exactly one batch axis, which may be 1 to broadcast.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache, reduce
from operator import add
from typing import Any

import numpy as np

from . import kernels
from .operands import Operand
from .operation import Operation

type Array = Any
type DType = Any

ALL = slice(None)

#: The eps of float32. Anything coarser is half precision, and anything finer is double.
SINGLE = 2.0**-23


def is_double(eps: float) -> bool:
    return eps < SINGLE


#: Compute capabilities whose float64 runs at half of float32's speed or better.
FAST_FLOAT64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}
#: On an accelerator, the temporaries of one block: within 256 MB in all, or a tenth of the matrix.
_BLOCK_BYTES, _BLOCK_SHARE = 200 << 20, 1 / 12
#: On a CPU, the elements of a block that stay in a core's own cache.
_CACHED_ELEMENTS = 1 << 18
#: However wide the rows, a shorter block would spend its time in calls.
_FEWEST_BLOCK_ROWS = 64
#: The longest and the shortest run of rows in an accelerator's product.
_LONG_RUN, _SHORT_RUN = 4096, 256
#: The run of a float32 gradient Aᴴr, whose rounding sets the accuracy of x: this matches QR's.
_GRADIENT_RUN = 32
#: A batch takes a launch for each run or for each member, and this many cost little.
_FEW_LAUNCHES = 16
#: cuBLAS's fastest kernels need rows of a multiple of 16 bytes. Narrower products are bound by
#: memory, and gain nothing.
_ALIGNMENT, _ALIGNED_FROM = 4, 96
#: From this many columns, half a Gram matrix is still a product large enough to fill a GPU.
#: From this many multiplications, the quarter that is saved outweighs the further launches.
HALVED_GRAM, _HALVED_WORK = 512, 1 << 32


@lru_cache(64)
def _even_run(rows: int, longest: int) -> int:
    """A run nearly as long that divides the rows, if there is one: a remainder takes launches."""
    return next((run for run in range(longest, longest * 3 // 4, -1) if rows % run == 0), longest)


class Backend:
    """One array library on one device."""

    #: True where launches and host syncs cost more than passes over memory.
    accelerated = False
    #: False where float64 products run at a small fraction of float32's speed.
    fast_float64 = True
    #: True where float32 products may round their operands: see `unsplit`.
    rounds = False

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp = xp
        self.device = device
        self._eps: dict[DType, float] = {}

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

    def eps(self, dtype: DType) -> float:
        """The spacing of a dtype's floats at 1, but no finer than the working precision's, which
        is what integers count as."""
        if dtype not in self._eps:
            floats = self.floating(double=True) if self.describe(dtype)[0] == "exact" else dtype
            # NumPy can hold JAX's bfloat16, but has no `finfo` for it.
            own = 2.0**-7 if str(floats) == "bfloat16" else float(self.xp.finfo(floats).eps)
            self._eps[dtype] = max(own, 2.0**-52)
        return self._eps[dtype]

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
        """A copy of x whose first row is a scalar, which may have more members than x."""
        rest = self.xp.broadcast_to(x[:, 1:, :], (first.shape[0], x.shape[1] - 1, x.shape[2]))
        return self.xp.concat([first, rest], axis=1)

    def flags(self, *conditions: Array) -> list[bool]:
        """Whether each condition holds anywhere, at the price of one host sync."""
        xp = self.xp
        return list(self.to_numpy(xp.stack([xp.any(each) for each in conditions])).tolist())

    def flatten(self, arrays: Sequence[Array]) -> Array:
        """The entries of real arrays in one vector, to be copied to the host at once."""
        real = self.floating(double=True)
        return self.xp.concat([self.xp.reshape(self.cast(x, real), (-1,)) for x in arrays])

    # Row blocks

    def block_rows(self, total: int, columns: int, scratch: int, dtype: DType) -> int:
        """Rows in a block, of `total` rows that each need `scratch` temporary elements."""
        if not self.accelerated:  # a product's inner dimension must still be long enough
            return max(
                _CACHED_ELEMENTS // (max(columns, scratch) + 1),
                min(2 * columns, 1024),
                _FEWEST_BLOCK_ROWS,
            )
        kind, bits = self.describe(dtype)
        at_once = columns / 4 if columns >= HALVED_GRAM else columns  # `gram` goes by quarters
        partial_sums = columns * max(at_once, scratch / 3) / self.run_length(columns, dtype)
        row_bytes = (scratch + partial_sums + 2) * bits * (1 + (kind == "complex")) / 8
        # The sum so far, the block's own and their total are held at once, in working precision.
        sums = min(3 * 8 * columns * scratch, _BLOCK_BYTES / 4)
        budget = max(_BLOCK_BYTES - sums, _BLOCK_SHARE * 4 * total * columns)
        return max(int(budget / row_bytes), _FEWEST_BLOCK_ROWS)

    def block_edges(self, total: int, height: int) -> list[int]:
        """Where blocks of at most `height` rows begin and end."""
        if self.accelerated:  # whole runs, so that only the last block has a remainder
            step = height - height % _LONG_RUN if _LONG_RUN < height < total else height
            return [*range(0, total, step), total]
        pieces = -(-total // height)
        pieces += pieces % 2 if pieces > 1 else 0  # an even share for each thread
        return [total * i // pieces for i in range(pieces + 1)]

    #: A `subtract(a, b, out=)` that casts as it goes, where the library has one.
    subtract_into: Any = None

    def subtract_from(self, values: Array, x: Array, where: tuple[Any, ...]) -> Array:
        """x[where] = values - x[where], as `assign` does it."""
        if self.subtract_into is None:
            return self.assign(x, where, values - x[where])
        self.subtract_into(values, x[where], out=x[where])
        return x

    def load(self, rows: Array, dtype: DType, shift: Array = None, ones: bool = False) -> Array:
        """A block in `dtype`, less `shift`, behind a column of ones. May be a view of `rows`."""
        if shift is None:
            return self.cast(rows, dtype)
        return self._side_by_side([(rows, shift)], dtype, ones, 1)

    def join(self, parts: Sequence[tuple[Array, Array]], dtype: DType, ones: bool) -> Array:
        """`load` for several (rows, shift) side by side, with one copy where the library allows.

        Columns of zeros may follow, if products are then faster.
        """
        wide = self.accelerated and parts[0][0].shape[2] >= _ALIGNED_FROM
        return self._side_by_side(parts, dtype, ones, _ALIGNMENT if wide else 1)

    def _side_by_side(
        self, parts: Sequence[tuple[Array, Array]], dtype: DType, ones: bool, multiple: int
    ) -> Array:
        members = max(x.shape[0] for part in parts for x in part if x is not None)
        height, edge = parts[0][0].shape[1], int(ones)
        width = edge + sum(x.shape[2] for x, _ in parts)
        block = self.empty((members, height, width + -width % multiple), dtype)
        for rows, shift in parts:
            place = ALL, ALL, slice(edge, edge := edge + rows.shape[2])
            shift = 0.0 if shift is None else shift
            if self.subtract_into is None or self.describe(rows.dtype)[0] == "exact":
                block = self.assign(block, place, self.cast(rows, dtype) - shift)
            else:
                rows = self.xp.broadcast_to(rows, (members, *rows.shape[1:]))
                self.subtract_into(rows, shift, out=block[place])
        if width % multiple:
            block = self.assign(block, (ALL, ALL, slice(width, None)), 0)
        return self.assign(block, (ALL, ALL, 0), 1) if ones else block

    def share[Item, Result](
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

    def adjoint(self, x: Array) -> Array:
        return self.xp.conj(x).mT if self.is_complex(x.dtype) else x.mT

    def matmul(self, a: Array, b: Array) -> Array:
        """a @ b to the precision of their dtype, whatever the library's settings."""
        safe = a.dtype if is_double(self.eps(a.dtype)) else self.safe_dtype(a.dtype)
        return self.cast(self.product(self.cast(a, safe), self.cast(b, safe)), a.dtype)

    def affine(self, a: Array, x: Array, offset: Array) -> Array:
        """`matmul`, with a (B, 1, k) offset added to each row unless it is None."""
        product = self.matmul(a, x)
        if offset is not None:
            product += offset
        return product

    def times_upper(self, a: Array, U: Array) -> Array:
        """a @ U for an upper triangular U, whose zeros may be skipped."""
        return self.matmul(a, U)

    def splits(self, dtype: DType) -> bool:
        """Whether products in `dtype` now keep their precision by splitting each operand."""
        return False

    @property
    def unsplit(self) -> "Backend":
        """The same device, with its products as the settings round them."""
        return self

    def operand(self, rows: Array, *, from_half: bool = False) -> Operand:
        """`from_half` says that half precision holds these values exactly."""
        return Operand(self, rows)

    def product(self, a: Array, b: Array) -> Array:
        return a @ b

    def run_length(self, columns: int, dtype: DType) -> int:
        """The most terms that a Gram product adds one after another, which bounds its rounding."""
        if not self.accelerated:
            return 512  # the depth of a panel in OpenBLAS and MKL
        if is_double(self.eps(dtype)):
            return _LONG_RUN
        # In float32, as short as keeps the runs' own n × n sums to a sixteenth of the rows' size.
        return min(max(1 << (16 * columns - 1).bit_length(), _SHORT_RUN), _LONG_RUN)

    def cross(self, a: Array, b: Array, run: int | None = None) -> Array:
        """aᴴb."""
        sums = self.cross_sums(a, b, run)
        return self.cast(sums, a.dtype) if self.accelerated else sums

    def cross_sums(self, a: Array, b: Array, run: int | None = None) -> Array:
        """aᴴb, summed over the rows in runs. An accelerator adds short ones in double precision."""
        # A long, skinny product fills few of a GPU's cores. It also piles up rounding, as does a
        # CPU's matrix-vector product, which on sorted rows errs the same way at every step.
        rows, skinny, members = a.shape[1], b.shape[2] <= 4, max(a.shape[0], b.shape[0])
        if run is None and self.accelerated:
            run = self._cross_run(a.shape[2], b.shape[2], a.dtype)
        elif run is None:
            run = 128 if skinny else rows
        if rows < (2 if self.accelerated and not skinny else 4) * run:
            return self.matmul(self.adjoint(a), b)
        if self.accelerated and members > 1:
            return self._cross_members(a, b, run)
        run = _even_run(rows, run) if self.accelerated else run
        xp, count = self.xp, rows // run

        def in_runs(x: Array) -> Array:
            own = (count, run) if self.accelerated else (x.shape[0], count, run)
            return xp.reshape(x[:, : count * run, :], (*own, x.shape[2]))

        a_runs = in_runs(a)
        products = self.matmul(self.adjoint(a_runs), a_runs if b is a else in_runs(b))
        if self.accelerated and run <= 2 * _GRADIENT_RUN:  # on sorted rows, large sums cancel
            wide = self.floating(double=True, complex_=self.is_complex(a.dtype))
            product = xp.sum(products, axis=0, keepdims=True, dtype=wide)
        else:
            product = self.sum_runs(products)
        if count * run == rows:
            return product
        return product + self.matmul(self.adjoint(a[:, count * run :, :]), b[:, count * run :, :])

    def _cross_run(self, p: int, q: int, dtype: DType) -> int:
        """The run of `cross` on an accelerator, for a p × q result."""
        longest = self.run_length(max(p, q), dtype)
        if is_double(self.eps(dtype)):
            return _SHORT_RUN if q <= 4 else longest
        if q >= p > 4:
            return longest
        # As short as keeps the runs' own sums to the size of b and a quarter of a's.
        least = 4 * p * q // (4 * q + p + 1)
        return min(max(1 << least.bit_length(), _GRADIENT_RUN), longest)

    def _shared_run(self, run: int, members: int, rows: int, q: int, dtype: DType) -> int | None:
        """The run that all members take in one product; None if they go one at a time."""
        if q <= 4 or run < _SHORT_RUN:  # longer runs save launches
            wanted = rows if is_double(self.eps(dtype)) else rows // _FEW_LAUNCHES
            run = min(max(wanted, _SHORT_RUN), _LONG_RUN // 2)
        return None if members == 1 or members < rows // run else run

    def gradient_rounding(self, members: int, rows: int, p: int, q: int, dtype: DType) -> float:
        """The rounding of an accelerator's p × q `cross`, over that of its shortest runs. It
        grows as the root of their length."""
        run = self._cross_run(p, q, dtype)
        run = self._shared_run(run, members, rows, q, dtype) or run
        return float((min(run, rows) / _GRADIENT_RUN) ** 0.5)

    def _cross_members(self, a: Array, b: Array, run: int) -> Array:
        """GPU libraries copy an operand with two batch axes, so loop over the shorter of them."""
        rows, members = a.shape[1], max(a.shape[0], b.shape[0])
        shared = self._shared_run(run, members, rows, b.shape[2], a.dtype)
        if shared is None:
            parts = [
                (a[i % a.shape[0], None, ...], b[i % b.shape[0], None, ...]) for i in range(members)
            ]
            return self.xp.concat([self.cross(*pair, run) for pair in parts], axis=0)
        runs = [slice(low, min(low + shared, rows)) for low in range(0, rows, shared)]
        return reduce(add, (self.matmul(self.adjoint(a[:, r, :]), b[:, r, :]) for r in runs))

    def sum_runs(self, products: Array) -> Array:
        """(B, p, q) from (B, runs, p, q), or from (runs, p, q) for one member."""
        return self.xp.sum(products, axis=-3, keepdims=products.ndim == 3)

    def gram(self, a: Array) -> Array:
        n = a.shape[2]
        if not self._halves_gram(a):
            return self.cross(a, a, self.run_length(n, a.dtype) if self.accelerated else None)
        return self._gram_by_halves(a, self.empty((a.shape[0], n, n), a.dtype), 0, n)

    def _halves_gram(self, a: Array) -> bool:
        _, rows, n = a.shape
        return self.accelerated and n >= HALVED_GRAM and rows * n * n >= _HALVED_WORK

    def _gram_by_halves(self, a: Array, gram: Array, low: int, high: int) -> Array:
        """Fill in the block of these columns. Of its two corners only one needs a product."""
        own = slice(low, high)
        if not self._halves_gram(a[:, :, own]):
            return self.assign(gram, (ALL, own, own), self.gram(a[:, :, own]))
        middle = low + (high - low) // 128 * 64  # aligned for cuBLAS
        left, right = slice(low, middle), slice(middle, high)
        gram = self._gram_by_halves(a, self._gram_by_halves(a, gram, low, middle), middle, high)
        corner = self.cross(a[:, :, left], a[:, :, right], self.run_length(high - low, a.dtype))
        gram = self.assign(gram, (ALL, left, right), corner)
        return self.assign(gram, (ALL, right, left), self.adjoint(corner))

    def sum(self, x: Array) -> Array:
        """The sum over the rows, whose axis is kept."""
        return self.xp.sum(x, axis=-2, keepdims=True)

    def mean(self, x: Array) -> Array:
        """The mean row of (B, m, c)."""
        return self.xp.mean(x, axis=-2, keepdims=True)

    def squares(self, x: Array, axis: int = -2) -> Array:
        """The sum of squared magnitudes along an axis, which is kept."""
        squared = self.xp.real(x * self.xp.conj(x)) if self.is_complex(x.dtype) else x * x
        return self.sum(squared) if axis == -2 else self.xp.sum(squared, axis=axis, keepdims=True)

    # A *scalar* is a (B, 1, k) array or, where that has one entry, perhaps a number, which is far
    # cheaper. Use scalars only in arithmetic, comparisons and `where`.

    def scalar(self, x: Array) -> Array:
        return x

    def batched(self, scalar: Array) -> Array:
        """A scalar as an array again."""
        return scalar

    def where(self, condition: Array, x: Array, otherwise: float) -> Array:
        return self.xp.where(condition, x, otherwise)

    def overwrite(self, x: Array, condition: Array, value: float) -> Array:
        """A temporary x, with the value where the condition holds. Use the array returned."""
        return self.where(~condition, x, value)

    def or_one(self, x: Array) -> Array:
        """x, with 1 in place of what is zero or negative: a safe divisor for lengths."""
        return self.xp.where(x <= 0, 1.0, x)

    def inner(self, a: Array, b: Array) -> Array:
        """Re aᴴb, column by column, as a scalar."""
        return self.scalar(self.sum(self.real(self.adjoint(a).mT * b)))

    def norms(self, x: Array) -> Array:
        """The length of each column, as a scalar."""
        return self.inner(x, x) ** 0.5

    def row_norms(self, x: Array) -> Array:
        """(B, n, 1): the length of each row."""
        return self.xp.sqrt(self.squares(x, -1))

    def frobenius(self, x: Array) -> Array:
        """The Frobenius norm of each member, as a scalar."""
        return self.norms(self.xp.reshape(x, (x.shape[0], x.shape[1] * x.shape[2], 1)))

    def diagonal(self, x: Array) -> Array:
        """The real part of each member's diagonal, as (B, n, 1)."""
        return self.real(self.xp.linalg.diagonal(x))[..., None]

    def plus_diagonal(self, S: Array, entries: Array) -> Array:
        """A new (B, n, n) array, with the (B, n, 1) entries added to each diagonal."""
        return S + self.cast(entries, S.dtype) * self.eye(S.shape[-1], S.dtype)

    def cumulative_sum(self, x: Array) -> Array:
        """Running sums down the rows."""
        return self.xp.cumulative_sum(x, axis=-2)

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

    def inverse_cholesky(self, S: Array) -> Array:
        """R⁻¹, where RᴴR = S."""
        return self.invert_upper(self.adjoint(self.cholesky(S)))

    #: Where LU is quicker than a Gram product: a function that factors one (n, n) matrix, which it
    #: may overwrite, and gives `solve(b, adjoint)` for (n, k) arrays.
    lu: Any = None

    def loops_over(self, A: Array) -> bool:
        """Whether the library's QR would crawl through this batch one small matrix at a time."""
        return False

    def loops_for_q(self, A: Array) -> bool:
        """The same where Q is wanted too."""
        return self.loops_over(A)

    def qr(self, A: Array) -> tuple[Array, Array]:
        if not self.loops_for_q(A):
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

    # Differentiation and tracing

    def tracks_gradients(self, *arrays: Array) -> bool:
        return False

    def is_followed(self, *arrays: Array) -> bool:
        """Whether any kind of autograd or tracer may need to see the work on these."""
        return self.is_traced(*arrays)

    def is_traced(self, *arrays: Array) -> bool:
        """Whether a graph is being recorded, so that the values may be unknown or may change."""
        return False

    def shared_with(self, other: "Backend") -> "Backend | None":
        """The back end for a call that has arrays of both, if they can be mixed."""
        return self if other is self else None

    def apply(self, operation: Operation, *inputs: Array) -> Sequence[Array]:
        """Evaluate an operation, recording its derivative rule where the library has autograd."""
        return operation.evaluate(self, *inputs)
