"""The row-block operator: it owns the caller's arrays, and every pass over them goes through it.

The solvers work in *working coordinates*: columns scaled by powers of two where their range
requires it and, with an intercept, shifted to lie near zero behind a column of ones. Blocks are
cast, scaled, shifted and weighted one at a time, so the matrix is never copied.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import pairwise
from typing import Any

from ..backends import ALL, Array, Backend, DType
from .members import spread, stack, subset_fields
from .small import epsilon

Sums = tuple[Array, ...]

_SAMPLED_ROWS = 256


@dataclass(slots=True)
class Columns:
    """A (B, m, c) array of the caller's, read as `data * scale - shift`."""

    data: Array
    #: Which members of `data` these are; None for all.
    members: Array = None
    scale: Array = None
    shift: Array = None

    @property
    def width(self) -> int:
        return self.data.shape[2]

    @property
    def count(self) -> int:
        count = (self.data if self.members is None else self.members).shape[0]
        count = count if self.scale is None else max(count, self.scale.shape[0])
        return count if self.shift is None else max(count, self.shift.shape[0])

    def subset(self, backend: Backend, index: Array) -> "Columns":
        members = None
        if self.data.shape[0] != 1:
            members = index if self.members is None else backend.take(self.members, index)
        chosen: Columns = subset_fields(backend, self, index, data=self.data, members=members)
        return chosen


@dataclass(slots=True)
class Design:
    """The matrix [√W·A; √λ·I] of a batch of problems."""

    backend: Backend
    count: int
    matrix: Columns
    #: The working dtype: double precision wherever the device has it.
    dtype: DType
    #: The spacing of the floats that the matrix was given in.
    rounding: float
    weights: Columns | None = None
    #: The ridge on each working coefficient, (B, n, 1).
    penalty: Array = None
    intercept: bool = False
    #: For rows that were shifted and then mixed (whitened, or reduced to a triangle): what became
    #: of the column of ones, (B, m, 1). They are not shifted again.
    constant: Columns | None = None
    #: For such rows, the same rows mixed without their weights.
    plain: "Design | None" = None
    #: Some weights are zero, so their rows must be hidden: they may hold anything.
    masked: bool = False
    #: The values are known to be finite and in range.
    screened: bool = False
    #: The members share their columns, their targets and the shifts of both. Only weights differ.
    pooled: bool = False
    #: (1, n, 1): true for single-precision columns among double ones, as a frame can have.
    single: Array = None

    rows: int = field(init=False)
    #: Counting the intercept.
    columns: int = field(init=False)
    eps: float = field(init=False)
    real_dtype: DType = field(init=False)

    def __post_init__(self) -> None:
        _, self.rows, width = self.matrix.data.shape
        self.columns = width + self.intercept
        self.eps = epsilon(self.backend, self.dtype)
        self.real_dtype = self.backend.floating(double=True)

    def subset(self, backend: Backend, index: Array) -> "Design":
        chosen: Design = subset_fields(backend, self, index, count=int(index.shape[0]))
        return chosen

    @property
    def weighted(self) -> bool:
        return self.weights is not None or self.plain is not None

    def centred(self) -> "Design":
        """With its columns shifted; see `centre`."""
        return replace(self, matrix=self.centre(self.matrix))

    def unweighted(self) -> "Design":
        """The same rows, each with weight 1, or 0 if it is absent."""
        if self.plain is not None:
            scale, shift = self.matrix.scale, self.matrix.shift
            return replace(self.plain, matrix=replace(self.plain.matrix, scale=scale, shift=shift))
        present = self.backend.cast(self.whole().weights > 0, self.real_dtype)
        return replace(self, weights=Columns(present))

    # Passes

    def whole(self) -> "Block":
        return Block(self, None, None)

    def sweep(
        self,
        step: Callable[["Block"], Sums],
        *,
        combine: Callable[[Sums, Sums], Sums] | None = None,
        close: Callable[[Sums], Sums] = tuple,
        scratch: int = 0,
        count: int | None = None,
        least_rows: int = 0,
    ) -> Sums:
        """Apply `step` to each block, and add up (or `combine`) the results of each member.

        `scratch` is the number of temporary elements that `step` makes for a row. `count` is the
        number of members that differ in what it reads.
        """
        backend, total = self.backend, self.rows
        count = self.count if count is None else count
        if backend.accelerated:
            copies = self.intercept + 2 * (self.weights is not None)
            scratch += self.columns * (copies + (self.matrix.data.dtype != self.dtype))
        height = max(backend.block_rows(count * total, self.columns, scratch), least_rows)
        if count * total <= height:
            return step(Block(self, None, None))

        pieces = -(-total // height)
        pieces += -pieces % 2 if pieces > 1 else 0  # an even share for each thread
        edges = [total * i // pieces for i in range(pieces + 1)]
        row_runs = [slice(low, high) for low, high in pairwise(edges)]
        breadth = max(height // total, 1)
        member_runs = [slice(low, min(low + breadth, count)) for low in range(0, count, breadth)]
        join = combine or _add

        def over_rows(members: slice | None) -> Sums:
            def run(some: Sequence[slice]) -> Sums:
                return reduce(join, (step(Block(self, members, rows)) for rows in some))

            runs_each = 8 if self.columns + scratch < 300 else 1
            return close(reduce(join, backend.share(run, row_runs, runs_each)))

        if len(member_runs) == 1:
            return over_rows(None)

        def over_members(some: Sequence[slice]) -> list[list[Array]]:
            return [[spread(backend, x, s.stop - s.start) for x in over_rows(s)] for s in some]

        parts = [part for run in backend.share(over_members, member_runs) for part in run]
        return tuple(backend.xp.concat(list(each), axis=0) for each in zip(*parts, strict=True))

    def per_row(self, step: Callable[["Block"], Sums], *, scratch: int = 0) -> Sums:
        """Apply `step` to each block, and stack the results, which have a row for each row."""

        def stack(left: Sums, right: Sums) -> Sums:
            return tuple(_listed(a) + _listed(b) for a, b in zip(left, right, strict=True))

        def close(parts: Sums) -> Sums:
            return tuple(self.backend.xp.concat(p, axis=1) if type(p) is list else p for p in parts)

        return self.sweep(step, combine=stack, close=close, scratch=scratch)

    def differing(self, *others: Columns | None) -> int:
        """How many members differ in their rows, as opposed to their ridge."""
        if self.count == 1:
            return 1
        return max(
            [c.count for c in (self.matrix, self.weights, self.constant, *others) if c is not None]
        )

    def centre(self, columns: Columns, dtype: DType = None) -> Columns:
        """Shift columns to lie near zero, if there is an intercept to absorb the shift.

        The shift need not be the mean, since the column of ones takes up the rest. It is rounded
        to `dtype`, so that blocks of that precision subtract the very same value.
        """
        backend, xp = self.backend, self.backend.xp
        if not self.intercept or (columns.shift is not None and (self.pooled or self.constant)):
            return columns
        if self.pooled or self.constant:
            return replace(columns, shift=backend.zeros((1, 1, columns.width), self.dtype))

        def sums(block: Block) -> Sums:
            weights = backend.cast(block.weights, self.dtype)
            mass = backend.sum(block.weights)
            return backend.cross(weights, block.unshifted(columns)), mass

        stride = -(-self.rows // _SAMPLED_ROWS)
        sample = Block(self, None, slice(0, self.rows, stride) if stride > 1 else None)
        if self.weights is None:
            values = sample.unshifted(columns)
            mean = backend.averager(values.shape[1], self.dtype) @ values
        else:
            total, mass = sums(sample)
            if stride > 1 and (  # the sample may miss the few rows that carry the weight
                backend.accelerated
                or backend.flags(
                    8 * stride * mass < xp.sum(self.whole().weights, axis=1)[..., None]
                )[0]
            ):
                total, mass = self.sweep(sums, scratch=columns.width, count=self.differing(columns))
            mean = total / mass
        if dtype is not None and dtype != self.dtype:
            mean = backend.cast(backend.cast(mean, dtype), self.dtype)
        return Columns(columns.data, columns.members, columns.scale, mean)

    # Coordinates

    def unshifted(self, x: Array, level: Array = None) -> Array:
        """Working coefficients, with the intercept taken back to the origin."""
        if not self.intercept:
            return x
        slopes, figure = x[:, 1:, :], self.backend.figure
        first = figure(x[:, :1, :]) - figure(self.matrix.shift @ slopes)
        return self.backend.with_first_row(x, first if level is None else first + figure(level))

    @property
    def rank_shift(self) -> Array:
        """What the rank rule adds back to the columns, since the input's rounding is relative to
        the uncentred values. Under a ridge that rounding does not count."""
        if self.penalty is None:
            return self.matrix.shift
        return self.backend.xp.where(self.penalty[:, -1:, :] > 0, 0.0, self.matrix.shift)

    def shifted(self, x: Array) -> Array:
        """From the coordinates of the rank rule to working ones."""
        if not self.intercept:
            return x
        return self.with_intercept(x[:, :1, :] + self.rank_shift @ x[:, 1:, :], x[:, 1:, :])

    def with_intercept(self, first: Array, slopes: Array) -> Array:
        return stack(self.backend, [first, slopes], 1)

    @property
    def offsets(self) -> Array:
        """(B, 1, n): the shift of each working column, which is zero for the ones."""
        backend, shift = self.backend, self.matrix.shift
        if not self.intercept:
            return backend.zeros((1, 1, self.columns), self.dtype)
        return backend.xp.concat([backend.zeros((shift.shape[0], 1, 1), self.dtype), shift], axis=2)

    @property
    def caller_offsets(self) -> Array:
        units = self.units
        return self.offsets if units is None else self.offsets / units.mT

    @property
    def units(self) -> Array:
        """What takes working coefficients to the caller's, (B, n, 1); None for nothing."""
        scale = self.matrix.scale
        if scale is None or not self.intercept:
            return None if scale is None else scale.mT
        return self.with_intercept(self.backend.full((1, 1, 1), 1, scale.dtype), scale.mT)

    def relative(self, x: Array) -> Array:
        """Unshifted x in the caller's units, up to one factor that keeps its squares in range."""
        units = self.units
        if units is None:
            return x
        return x * (units / self.backend.xp.max(units, axis=1, keepdims=True))

    @property
    def weight_scale(self) -> Any:
        return 1.0 if self.weights is None or self.weights.scale is None else self.weights.scale


def _listed(part: Any) -> list[Array]:
    return part if type(part) is list else [part]


def _add(left: Sums, right: Sums) -> Sums:
    return tuple(a + b for a, b in zip(left, right, strict=True))


class Block:
    """Some rows of some members; None stands for all."""

    __slots__ = ("_roots", "design", "members", "rows", "weights")

    def __init__(self, design: Design, members: slice | None, rows: slice | None) -> None:
        self.design, self.members, self.rows = design, members, rows
        self.weights: Array = None
        self._roots: Array = None
        if design.weights is not None:
            self.weights = self._scaled(design.weights, design.real_dtype)

    def pick(self, x: Array) -> Array:
        """This block's members of an array that has a row for each member."""
        return x if self.members is None or x.shape[0] == 1 else x[self.members, ...]

    def raw(self, columns: Columns) -> Array:
        data = columns.data[:, self.rows or ALL, :]
        if self.members is None and columns.members is None:
            return data
        if columns.members is None:
            return self.pick(data)
        return self.design.backend.take(data, self.pick(columns.members))

    def _scaled(self, columns: Columns, dtype: DType) -> Array:
        values = self.design.backend.cast(self.raw(columns), dtype)
        return values if columns.scale is None else values * self.pick(columns.scale)

    def _visible(self, columns: Columns, dtype: DType) -> Array:
        design = self.design
        if columns.scale is not None:
            values = self._scaled(columns, design.dtype)
        elif design.masked:
            values = design.backend.cast(self.raw(columns), dtype)
        else:
            return self.raw(columns)
        return design.backend.xp.where(self.weights > 0, values, 0.0) if design.masked else values

    def unshifted(self, columns: Columns) -> Array:
        return self.design.backend.load(
            self._visible(columns, self.design.dtype), self.design.dtype
        )

    def read(self, columns: Columns, dtype: DType = None, *, ones: bool = False) -> Array:
        """These rows in working coordinates."""
        design = self.design
        backend, dtype = design.backend, design.dtype if dtype is None else dtype
        values = self._visible(columns, dtype)
        if design.constant is None and columns.shift is not None:
            return backend.load(values, dtype, backend.cast(self.pick(columns.shift), dtype), ones)
        values = backend.load(values, dtype)
        if design.constant is None or not ones:
            return values
        return stack(backend, [backend.cast(self.raw(design.constant), dtype), values], 2)

    def matrix(self, dtype: DType = None) -> Array:
        return self.read(self.design.matrix, dtype, ones=self.design.intercept)

    def weighted(self, values: Array, *, in_place: bool = False) -> Array:
        """Rows times √w. They are rounded, so they may build a factor but never a residual."""
        if self.weights is None:
            return values
        backend = self.design.backend
        if self._roots is None:
            self._roots = backend.xp.sqrt(self.weights)
        roots = backend.cast(self._roots, values.dtype)
        if in_place and values.shape[0] >= roots.shape[0]:
            values *= roots
            return values
        return values * roots

    def weighted_matrix(self, dtype: DType = None) -> Array:
        # Behind a column of ones the rows are a copy already.
        return self.weighted(self.matrix(dtype), in_place=self.design.intercept)
