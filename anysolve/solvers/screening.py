"""Find out why a sum of squares is not an ordinary number, and mend what can be mended.

The Gram diagonal shows NaN, infinity, overflow and underflow for free. Only then is the data read
again, to tell bad values from extreme ones. What is bad becomes NaN in its own member or target.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..backends import SINGLE, Array, Backend, DType
from . import coordinates
from .host import Bound
from .norms import power_of_two, tiniest
from .passes import Block, Sums, sweep
from .precision import Policy
from .problem import Columns, Problem, RightHandSide

#: The error estimate takes sixth powers of lengths, so they must be within this root of the range.
_LENGTH_ROOT = 6
#: Entries within this root of the range give such lengths, for any number of rows.
_ENTRY_ROOT = 8


class InRange(NamedTuple):
    """The test that least ≤ value ≤ 1/least. See `blanks.py` for when a zero passes."""

    value: Array
    least: float
    zero_passes: bool = False

    def failed(self) -> Array:
        outside = Bound(self.value, 1 / self.least, self.least).failed()
        return outside & (self.value != 0) if self.zero_passes else outside


def ordinary(problem: Problem, value: Array, *, squared: bool = False) -> InRange:
    """That lengths, or their squares, are neither NaN, zero nor extreme."""
    return InRange(value, tiniest(problem.backend, problem.dtype) ** ((1 + squared) / _LENGTH_ROOT))


def ordinary_in_single(backend: Backend, value: Array, *, squared: bool = False) -> InRange:
    """The same for sums of float32 products: the terms that matter neither overflow nor vanish."""
    least = tiniest(backend, backend.floating(double=False)) / SINGLE**2
    return InRange(value, least if squared else least**0.5)


def can_leave_range(given: Problem, targets: Columns | None) -> bool:
    """Products of a few float32 values cannot underflow in float64."""
    parts = (part for part in (given.matrix, given.weights, targets) if part is not None)
    return any(given.backend.eps(part.data.dtype) <= given.eps for part in parts)


def _extreme(problem: Problem, size: Array, dtype: DType = None) -> Array:
    dtype = problem.dtype if dtype is None else dtype
    least: float = tiniest(problem.backend, dtype) ** (1 / _ENTRY_ROOT)
    return (size > 0) & ((size < least) | (size > 1 / least)) & problem.backend.xp.isfinite(size)


def _largest(problem: Problem, columns: Columns) -> Array:
    """About the largest weighted magnitude in each column, or NaN if it holds one."""
    backend, xp = problem.backend, problem.backend.xp

    def squares(block: Block) -> Sums:
        return (backend.squares(block.weighted(block.unshifted(columns))),)

    def step(block: Block) -> Sums:
        return (xp.max(block.weighted(xp.abs(block.unshifted(columns))), axis=1, keepdims=True),)

    def larger(left: Sums, right: Sums) -> Sums:
        return (xp.maximum(left[0], right[0]),)

    if columns.width == 0:
        return backend.zeros((1, 1, 0), problem.real_dtype)
    batch = problem.distinct(columns)
    lengths = xp.sqrt(sweep(problem, squares, scratch=columns.width, batch=batch)[0])
    if not backend.flags(~(lengths > 0) | (lengths == xp.inf) | _extreme(problem, lengths))[0]:
        return lengths  # which are far cheaper to find
    return sweep(problem, step, combine=larger, scratch=2 * columns.width, batch=batch)[0]


def _scaled(columns: Columns, factor: Array) -> Columns:
    return columns._replace(
        scale=factor if columns.scale is None else factor * columns.scale,
        shift=None if columns.shift is None else factor * columns.shift,
    )


class Screened(NamedTuple):
    problem: Problem
    targets: Columns | None
    #: (B, 1, 1): the members that hold a bad value, or have no rows and no ridge to rest on.
    spoilt: Array
    changed: bool


def screen(problem: Problem, targets: Columns | None, *, uniformly: bool = False) -> Screened:
    """Bring a problem that is not yet centred into range, by powers of two.

    A wide problem's norm allows only one factor for all columns, `uniformly`.
    """
    backend, xp, given = problem.backend, problem.backend.xp, problem
    spoilt = backend.zeros((1, 1, 1), xp.bool)
    if problem.weights is not None:
        problem, spoilt = _screen_weights(problem)

    size = data_size = _largest(problem, problem.matrix)
    if problem.penalty is not None:  # a negative one has a root of NaN
        size = xp.maximum(size, xp.sqrt(problem.penalty[:, problem.intercept :, :]).mT)
        spoilt = spoilt | ~((problem.ridge >= 0) & xp.isfinite(problem.ridge))
    spoilt = spoilt | ~xp.all(xp.isfinite(size), axis=2, keepdims=True)
    if uniformly:
        size = xp.broadcast_to(xp.max(size, axis=2, keepdims=True), size.shape)
    any_spoilt, rescale = backend.flags(spoilt, _extreme(problem, size))
    if rescale:
        if problem.penalty is not None and targets is not None:
            _refuse_lost_columns(problem, targets, data_size, size)
        factor = 1 / power_of_two(backend, size)
        if problem.penalty is not None:
            units = coordinates.units(problem._replace(matrix=Columns(None, scale=factor)))
            problem = problem._replace(penalty=problem.penalty * units * units)
        problem = problem._replace(matrix=_scaled(problem.matrix, factor))
    mended = None if targets is None else screen_targets(problem, targets)
    changed = any_spoilt or problem is not given or mended is not targets
    return Screened(problem, mended, spoilt, changed)


def _refuse_lost_columns(problem: Problem, targets: Columns, data: Array, ridged: Array) -> None:
    """Scaled by their ridge, columns can underflow while large targets keep x itself in range."""
    backend, xp = problem.backend, problem.backend.xp
    lost = (data > 0) & (data / ridged < tiniest(backend, problem.dtype))
    if not targets.width or not backend.flags(lost)[0]:
        return
    largest = xp.max(_largest(problem, targets), axis=2, keepdims=True)
    if backend.flags(lost & (largest > ridged) & xp.isfinite(largest))[0]:
        raise ValueError(
            "The ridge exceeds the squares of the matrix by more than floating point can span. "
            "Pass a smaller ridge, or rescale the columns."
        )


def _screen_weights(problem: Problem) -> tuple[Problem, Array]:
    backend, xp, weights = problem.backend, problem.backend.xp, Block(problem).weights
    heaviest = xp.max(weights, axis=1, keepdims=True)
    empty = heaviest == 0
    if problem.penalty is not None and not problem.intercept:  # the ridge alone gives x = 0
        empty = empty & (problem.ridge == 0)
    spoilt = empty | ~xp.isfinite(heaviest) | xp.any(weights < 0, axis=1, keepdims=True)
    absent, rescale = backend.flags(weights == 0, _extreme(problem, heaviest))
    if absent and not problem.masked:
        problem = problem._replace(masked=True)
    if rescale and problem.weights is not None:
        factor = 1 / power_of_two(backend, heaviest)
        penalty = None if problem.penalty is None else problem.penalty * factor
        problem = problem._replace(weights=_scaled(problem.weights, factor), penalty=penalty)
    return problem, spoilt


def screen_targets(problem: Problem, targets: Columns, dtype: DType = None) -> Columns:
    """Targets in range for products in `dtype`. One that is not finite gets a scale of NaN."""
    backend, xp = problem.backend, problem.backend.xp
    size = _largest(problem._replace(masked=problem.weights is not None), targets)
    finite = xp.isfinite(size)
    if not any(backend.flags(~finite, _extreme(problem, size, dtype))):
        return targets
    return _scaled(targets, xp.where(finite, 1 / power_of_two(backend, size), xp.nan))


def in_range(
    problem: Problem,
    targets: Columns | None,
    policy: Policy,
    dtype: DType,
    measure: Callable[[Columns | None], RightHandSide],
) -> RightHandSide:
    """`measure` targets that came after the factorisation, and again if they must be scaled for
    products in `dtype`."""
    rhs = measure(targets)
    if policy.steps is not None:
        return rhs
    if targets is None:
        own = coordinates.normalised(problem, rhs.original)
        return own if rhs.primal is None else rhs._replace(primal=own)
    backend, squares = problem.backend, rhs.original.squares
    test = ordinary(problem, squares, squared=True)
    test = test if dtype == problem.dtype else ordinary_in_single(backend, squares, squared=True)
    if not backend.flags(test.failed())[0]:
        return rhs
    mended = targets
    if problem.weights is not None and not problem.masked:  # absent rows may hold anything
        block = Block(problem)
        mended = targets._replace(data=block.present(block.raw(targets)), members=None)
    mended = screen_targets(problem, mended, dtype)
    return rhs if mended is targets else measure(mended)
