"""Reduce rows that come a chunk at a time, and are seen only once."""

from typing import NamedTuple

from ..backends import Backend
from . import rank_rule, running
from .coordinates import centre, centred
from .passes import Block
from .precision import Policy
from .problem import Columns, Problem
from .reduced import Reduced, reduce
from .running import Running

#: A CPU merges triangles, which costs as much as reducing several rows for each column. An
#: accelerator needs only enough rows for a first factor that resembles those of later chunks.
_CPU_ROWS_A_COLUMN, _FIRST_ROWS_A_COLUMN = 24, 4
#: The same where that factor must come from float64. It may be in vain, so take at most half.
_HEAD_ROWS_A_COLUMN, _LEAST_HEADS = 8, 2
#: A chunk of fewer elements costs less in arithmetic than in calls.
_LEAST_ELEMENTS = 1 << 19
#: Adding n × n sums to one another costs as much as the products of this many rows.
_LEAST_ROWS = 512


class Reduction(NamedTuple):
    """The real rows so far. Each method returns a new one."""

    #: Triangles with their row counts, each at least twice the next. Merging like with like keeps
    #: the rounding from growing with the number of chunks.
    parts: tuple[tuple[Reduced, int], ...] = ()
    #: On an accelerator, the rows that have been added without a merge.
    open: Running | None = None

    def least_rows(self, backend: Backend, columns: int, targets: int) -> int:
        """The height of a chunk that is worth a call of `plus`."""
        worth_a_call = _LEAST_ELEMENTS // (columns + targets + 1)
        if self.open is not None:
            return max(_LEAST_ROWS, worth_a_call)
        first = backend.accelerated and not self.parts
        return max((_FIRST_ROWS_A_COLUMN if first else _CPU_ROWS_A_COLUMN) * columns, worth_a_call)

    def plus(self, problem: Problem, targets: Columns, policy: Policy) -> "Reduction | None":
        """With a chunk that is not centred and has no ridge.

        None if it holds a bad value or overflows, and perhaps if it has no weight at all.
        """
        backend, rows = problem.backend, problem.rows
        if not self._is_as_coarse(problem.rounding):
            problem = rank_rule.with_exact_columns(problem)
        if self.open and (extended := running.extend(self.open, problem, targets, policy)):
            return self._replace(open=extended)
        given, (problem, targets) = (problem, targets), _centred(problem, targets)
        can_begin = backend.accelerated and rows >= 2 * problem.columns > 0 and not self.open
        if can_begin and (begun := running.begin(problem, targets, policy)):
            return self._replace(open=begun)
        if can_begin and not self.parts and (begun := _begin_with_head(*given, policy)):
            return self._replace(open=begun)

        reduced = _with_unweighted(problem, targets)
        if reduced is None or any(
            backend.flags(~backend.xp.isfinite(reduced.rss), backend.xp.all(reduced.mass == 0))
        ):
            return None
        if self.open:
            reduced, rows = (
                self.open.reduced(backend).merged(backend, reduced),
                rows + self.open.rows,
            )
        merged = Reduction(self.parts).including(backend, reduced, rows)
        if backend.accelerated and (
            resumed := running.resume(*merged.parts[-1], problem, targets, policy)
        ):
            return Reduction(merged.parts[:-1], resumed)
        return merged

    def including(self, backend: Backend, reduced: Reduced, rows: int) -> "Reduction":
        parts = list(self.parts)
        while parts and parts[-1][1] < 2 * rows:
            earlier, count = parts.pop()
            reduced, rows = earlier.merged(backend, reduced), rows + count
        return self._replace(parts=(*parts, (reduced, rows)))

    def total(self, backend: Backend) -> Reduced:
        """There must be some rows."""
        total, *others = self._pieces(backend)
        for other in others:
            total = total.merged(backend, other)
        return total

    def _pieces(self, backend: Backend) -> list[Reduced]:
        """The smallest first."""
        closed = [reduced for reduced, _ in reversed(self.parts)]
        return closed if self.open is None else [*closed, self.open.reduced(backend)]

    def _is_as_coarse(self, rounding: float) -> bool:
        """Whether every column already counts as rounded to this eps."""
        known = [reduced for reduced, _ in self.parts] + ([self.open.frame] if self.open else [])
        return any(each.column_rounding is None and each.rounding >= rounding for each in known)


def _begin_with_head(problem: Problem, targets: Columns, policy: Policy) -> Running | None:
    """For a long chunk with weak columns, which its first rows are enough to find."""
    height = _HEAD_ROWS_A_COLUMN * problem.columns
    if problem.rows < _LEAST_HEADS * height:
        return None
    head, rest = ((problem.only(s), targets.only(s)) for s in (slice(height), slice(height, None)))
    first = Reduction().plus(*head, policy)
    return first and first.open and running.extend(first.open, *rest, policy)


def _centred(problem: Problem, targets: Columns) -> tuple[Problem, Columns]:
    """A member without weight has no mean, and keeps a shift of zero."""
    problem, targets = centred(problem), centre(problem, targets)
    if not problem.intercept or problem.weights is None:
        return problem, targets
    xp = problem.backend.xp
    present = xp.any(Block(problem).weights != 0, axis=1, keepdims=True)
    matrix, targets = (
        each._replace(shift=xp.where(present, each.shift, 0.0))
        for each in (problem.matrix, targets)
    )
    return problem._replace(matrix=matrix), targets


def _with_unweighted(problem: Problem, targets: Columns) -> Reduced | None:
    """The input's rounding applies to the rows without their weights, so keep those too."""
    reduced = reduce(problem, targets, allow_empty=True)
    if reduced is None or not running.is_weighted_and_coarse(problem):
        return reduced
    present = Columns(problem.backend.cast(Block(problem).weights > 0, problem.real_dtype))
    unweighted = reduce(problem._replace(weights=present), targets, allow_empty=True)
    return reduced._replace(unweighted=unweighted and unweighted.R)
