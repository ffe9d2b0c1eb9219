"""Blank columns and targets: zero in every row or, with an intercept, constant.

A dead unit of a network and a class that a batch lacks are both blank. Their sums of squares are
zero, but so are those of values too small to square, and only the rows can tell the two apart.
"""

from collections.abc import Sequence

from ..backends import Array, is_double
from .factor import Factor
from .host import Test
from .passes import Block, Sums, sweep
from .precision import single_dtype
from .problem import Columns, Problem, RightHandSide
from .screening import InRange, can_leave_range, ordinary


def excused(tests: Sequence[Test]) -> tuple[Test, ...]:
    """The same tests, for zeros that are known to be those of blanks."""
    return tuple(t._replace(zero_passes=True) if isinstance(t, InRange) else t for t in tests)


def varies(problem: Problem, columns: Columns) -> Array:
    """(B, 1, c): the working columns that are not zero in every row of positive weight."""
    backend = problem.backend
    dtype = problem.dtype if is_double(backend.eps(columns.data.dtype)) else single_dtype(problem)

    def step(block: Block) -> Sums:
        nonzero = block.read(columns, dtype) != 0
        nonzero = nonzero if block.weights is None else nonzero & (block.weights > 0)
        return (backend.xp.any(nonzero, axis=1, keepdims=True),)

    def either(left: Sums, right: Sums) -> Sums:
        return (left[0] | right[0],)

    batch, scratch = problem.distinct(columns), 2 * columns.width
    return sweep(problem, step, combine=either, scratch=scratch, dtype=dtype, batch=batch)[0]


def zeros_are_blank(given: Problem, factor: Factor, rhs: RightHandSide, *, single: bool) -> bool:
    """Whether nothing else gave a length of zero, in a pass whose products were `single` or not."""
    backend, problem, rhs = given.backend, factor.problem, rhs.original
    faults = [] if given.weights is None else [~(backend.sum(Block(given).weights) > 0)]
    empty = factor.lengths.mT == 0
    if problem.is_dual:  # its lengths are those of the rows
        faults.append(empty)
    if single or can_leave_range(given, rhs.targets):
        silent = empty if rhs.targets is None else rhs.squares == 0
        some_empty, some_silent = backend.flags(empty, silent)
        if some_empty and not problem.is_dual:
            features = empty[:, :, problem.intercept :]
            faults.append(features & varies(problem, problem.matrix))
            if problem.intercept:  # the rank rule squares the constant too
                (moderate,) = excused([ordinary(problem, abs(problem.matrix.shift))])
                faults.append(moderate.failed())
        if some_silent and rhs.targets is not None:
            faults.append(silent & varies(given, rhs.targets))
    return not (faults and any(backend.flags(*faults)))
