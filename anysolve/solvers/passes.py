"""Passes over the rows, a block at a time. Every read of the caller's data goes through `Block`."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

from ..backends import ALL, SINGLE, Array, DType
from ..backends.operands import BorderedOperand, Operand
from .batching import spread, stack
from .centred_view import CentredView
from .problem import Columns, Problem

type Sums = tuple[Array, ...]


#: From this many rows, the further calls for a border cost less than it saves.
_BORDERED_ROWS = 4096
#: Any back end takes this many elements as one block.
_ONE_BLOCK = 1 << 16


def has_border(problem: Problem) -> bool:
    """Whether to leave the ones out of a block. The rest is then shifted in one sweep of memory,
    and keeps the width that the caller's library aligned."""
    large = problem.intercept and problem.rows >= _BORDERED_ROWS
    return large and problem.constant is None and problem.matrix.batch == 1


def _stays_half(problem: Problem) -> bool:
    """Whether the working rows still have the values that came in half precision."""
    unchanged = problem.matrix.scale is None and not problem.intercept
    return unchanged and problem.backend.eps(problem.matrix.data.dtype) > SINGLE


class Block:
    """Some rows of some members of a problem; None stands for all."""

    __slots__ = ("_roots", "members", "problem", "rows", "weights")

    def __init__(
        self, problem: Problem, members: slice | None = None, rows: slice | None = None
    ) -> None:
        self.problem, self.members, self.rows = problem, members, rows
        self.weights: Array = None
        self._roots: Array = None
        if problem.weights is not None:
            self.weights = self._scaled(problem.weights, problem.real_dtype)

    def pick(self, x: Array) -> Array:
        """This block's members of an array that has a row for each member."""
        return x if self.members is None or x.shape[0] == 1 else x[self.members, ...]

    def _members_of(self, columns: Columns, x: Array) -> Array:
        if columns.members is None or x.shape[0] == 1:
            return self.pick(x)
        return self.problem.backend.take(x, self.pick(columns.members))

    def raw(self, columns: Columns, dtype: DType = None) -> Array:
        """`dtype` is only a wish, which rows that are made as they are read can grant."""
        data, rows = columns.data, self.rows or ALL
        if type(data) is CentredView:
            return data.block(
                rows, partial(self._members_of, columns), data.dtype if dtype is None else dtype
            )
        return self._members_of(columns, data[:, rows, :])

    def _scaled(self, columns: Columns, dtype: DType) -> Array:
        values = self.problem.backend.cast(self.raw(columns), dtype)
        return values if columns.scale is None else values * self.pick(columns.scale)

    def present(self, values: Array) -> Array:
        """With zeros in the rows of zero weight, where a product may have overflowed."""
        if self.weights is None:
            return values
        return self.problem.backend.where(self.weights > 0, values, 0.0)

    def _visible(self, columns: Columns, dtype: DType) -> Array:
        if columns.scale is None and not self.problem.masked:
            return self.raw(columns, dtype)
        values = self._scaled(columns, dtype if columns.scale is None else self.problem.dtype)
        return self.present(values) if self.problem.masked else values

    def unshifted(self, columns: Columns) -> Array:
        dtype = self.problem.dtype
        return self.problem.backend.load(self._visible(columns, dtype), dtype)

    def read(self, columns: Columns, dtype: DType = None, *, ones: bool = False) -> Array:
        """These rows in working coordinates, behind the intercept's column if `ones`."""
        problem = self.problem
        backend, dtype = problem.backend, problem.dtype if dtype is None else dtype
        values = self._visible(columns, dtype)
        if problem.constant is None and columns.shift is not None:
            return backend.load(values, dtype, backend.cast(self.pick(columns.shift), dtype), ones)
        values = backend.load(values, dtype)
        if problem.constant is None or not ones:
            return values
        return stack(backend, [backend.cast(self.raw(problem.constant), dtype), values], 2)

    def matrix(self, dtype: DType = None) -> Array:
        return self.read(self.problem.matrix, dtype, ones=self.problem.intercept)

    def operand(self, dtype: DType) -> Operand:
        """`matrix`, for products from the right and with its adjoint."""
        problem, backend = self.problem, self.problem.backend
        if has_border(problem):
            return BorderedOperand(backend.operand(self.read(problem.matrix, dtype)))
        return backend.operand(self.matrix(dtype), from_half=_stays_half(problem))

    def augmented(self, targets: Columns, dtype: DType) -> Array:
        """[A, b] as one new block, for rows that are shifted as they are read."""
        problem, parts = self.problem, []
        for columns in (problem.matrix, targets):
            shift = columns.shift
            shift = None if shift is None else problem.backend.cast(self.pick(shift), dtype)
            parts.append((self._visible(columns, dtype), shift))
        return problem.backend.join(parts, dtype, problem.intercept)

    def weighted(self, values: Array, *, in_place: bool = False) -> Array:
        """Rows times √w. They are rounded, so they may build a factor but never a residual."""
        if self.weights is None:
            return values
        backend = self.problem.backend
        if self._roots is None:
            self._roots = backend.xp.sqrt(self.weights)
        roots = backend.cast(self._roots, values.dtype)
        if in_place and values.shape[0] >= roots.shape[0]:
            values *= roots
            return values
        return values * roots

    def weighted_matrix(self, dtype: DType = None) -> Array:
        # Behind a column of ones the rows are a copy already.
        return self.weighted(self.matrix(dtype), in_place=self.problem.intercept)

    def squares(self, values: Array) -> Array:
        """Their sum over the rows, in working precision."""
        problem, backend = self.problem, self.problem.backend
        values = backend.cast(values, problem.dtype) if problem.exact_squares else values
        return backend.cast(backend.squares(values), problem.real_dtype)

    def times_weights(self, values: Array) -> Array:
        if self.weights is None:
            return values
        return values * self.problem.backend.cast(self.weights, values.dtype)


def _plus(total: Array, more: Array) -> Array:
    """An n × n sum can be larger than a block, so it grows in place."""
    if math.prod(total.shape) <= _ONE_BLOCK:
        return total + more
    total += more
    return total


def _add(left: Sums, right: Sums) -> Sums:
    return tuple(_plus(a, b) for a, b in zip(left, right, strict=True))


def copies(problem: Problem, dtype: DType) -> int:
    """How many copies of a block it takes to get its weighted rows in `dtype`."""
    data = problem.matrix.data
    loaded = problem.intercept or data.dtype != dtype or type(data) is CentredView
    return loaded + problem.masked + (problem.weights is not None)


def _height(problem: Problem, batch: int, scratch: int, dtype: DType) -> int:
    """The rows of one block."""
    backend, columns = problem.backend, problem.columns
    if backend.accelerated:  # where the matrix is read in place, a block can be all of it
        if backend.splits(dtype):
            scratch = 2 * (scratch + columns)
        scratch += columns * copies(problem, dtype)
    return backend.block_rows(batch * problem.rows, columns, scratch, dtype)


def sweep(
    problem: Problem,
    step: Callable[[Block], Sums],
    *,
    combine: Callable[[Sums, Sums], Sums] = _add,
    close: Callable[[Sums], Sums] = tuple,
    scratch: int = 0,
    dtype: DType = None,
    batch: int | None = None,
    least_rows: int = 0,
) -> Sums:
    """Apply `step` to each block, and add up (or `combine`) the results of each member.

    `step` returns new arrays, and makes `scratch` temporary elements of `dtype` for a row. `batch`
    is the number of members that differ in what it reads.
    """
    backend, total = problem.backend, problem.rows
    batch = problem.batch if batch is None else batch
    if batch * total * (problem.columns + scratch) <= _ONE_BLOCK:
        return step(Block(problem))
    dtype = problem.dtype if dtype is None else dtype
    height = max(_height(problem, batch, scratch, dtype), least_rows)
    if batch * total <= height:
        return step(Block(problem))

    row_runs = [slice(*edges) for edges in pairwise(backend.block_edges(total, height))]
    breadth = max(height // total, 1)
    member_runs = [slice(low, min(low + breadth, batch)) for low in range(0, batch, breadth)]
    # Many short runs even out the threads' load, but each keeps its own n × n sum.
    runs_each = 8 if problem.columns + scratch < 300 else 1

    def over_rows(members: slice | None) -> Sums:
        def run(some: Sequence[slice]) -> Sums:
            return reduce(combine, (step(Block(problem, members, rows)) for rows in some))

        return close(reduce(combine, backend.share(run, row_runs, runs_each)))

    if len(member_runs) == 1:
        return over_rows(None)

    def over_members(some: Sequence[slice]) -> list[list[Array]]:
        return [[spread(backend, x, s.stop - s.start) for x in over_rows(s)] for s in some]

    parts = [part for run in backend.share(over_members, member_runs) for part in run]
    return tuple(backend.xp.concat(list(each), axis=0) for each in zip(*parts, strict=True))


def per_row(
    problem: Problem, step: Callable[[Block], Sums], *, scratch: int = 0, dtype: DType = None
) -> Sums:
    """Apply `step` to each block, and stack the results, which have a row for each row."""

    def listed(part: Any) -> list[Array]:
        return part if type(part) is list else [part]

    def gather(left: Sums, right: Sums) -> Sums:
        return tuple(listed(a) + listed(b) for a, b in zip(left, right, strict=True))

    def close(parts: Sums) -> Sums:
        return tuple(problem.backend.xp.concat(p, axis=1) if type(p) is list else p for p in parts)

    return sweep(problem, step, combine=gather, close=close, scratch=scratch, dtype=dtype)
