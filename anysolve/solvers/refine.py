"""Iterative refinement, x += (RᴴR)⁻¹(AᴴW(b - Ax) - λx + c), and the error estimate.

Errors are tracked as ‖A·δx‖, in two parts (see `docs/theory.md`). The *iteration error* comes
from the factor, and each step shrinks it. The *limiting accuracy* comes from rounding in the
residual and the gradient, and only more precision there lowers it.
"""

import math
from typing import Any, NamedTuple

from ..backends import SINGLE, Array, DType
from . import coordinates, exact, extended, sums, tolerances
from .batching import only_where
from .factor import Factor, Start
from .host import inspect
from .norms import or_one, tiniest
from .precision import Goals, Policy, bulk_dtype, goals
from .problem import RightHandSide

#: An iteration error this far under the limiting accuracy is lost in it.
_NEGLIGIBLE = 1 / 16
#: Applying an orthogonal factor and its adjoint errs by about this many u·κ.
_APPLICATION_ERROR = 8
#: A correction that shrinks less is only rounding. LAPACK's default for RTHRESH is the same.
_SLOWEST_PROGRESS = 1 / 2


class Estimate(NamedTuple):
    """Scalars, one for each member and target."""

    iteration: Array
    limiting: Array
    #: ‖Dx‖ and 1/σₙ, whose ratio turns those into relative errors of the scaled x.
    size: Array
    inverse_norm: Array
    #: What turns them into relative errors of x in the caller's units.
    sensitivity: Array
    #: The squared norms of the residual, the last correction and the one before it.
    rss: Array
    correction: Array = math.inf
    previous: Array = math.inf
    #: Where `rss` is a difference: ‖b‖², and the relative error of what was taken from it.
    squares: Array = 0.0
    gram_error: Array = 0.0

    @property
    def error(self) -> Array:
        return (self.iteration + self.limiting) * self.sensitivity

    def _exceeds(self, error: Array, scaled_goal: float, caller_goal: float) -> Array:
        scaled = error * self.inverse_norm > scaled_goal * self.size
        return (scaled | (error * self.sensitivity > caller_goal)) & (self.size > 0)

    def needs(self, goal: Goals) -> tuple[Array, Array]:
        """The targets that need another step, and those that need more precision."""
        needed = self._exceeds(self.iteration, goal.iteration, goal.caller_iteration)
        visible = self.iteration > _NEGLIGIBLE * self.limiting
        halved = self.correction <= _SLOWEST_PROGRESS**2 * self.previous
        cancelled = self.gram_error * (self.size**2 + self.squares) > 4 * goal.rss * self.rss
        limited = self._exceeds(self.limiting, goal.limiting, goal.caller_limiting)
        if goal.residual < math.inf:  # a fit so close that its residuals are lost in rounding
            limited = limited | (SINGLE * self.size > goal.residual * self.rss**0.5)
        return (needed & visible & halved) | cancelled, limited


class Iterate(NamedTuple):
    #: Working coefficients, and their low part once extended precision is in use.
    x: Array
    low: Array = None
    #: The eps of the precision in which its residual is taken.
    eps: float = 0.0
    #: x with its intercept at the origin.
    unshifted: Array = None
    #: An `Estimate`, or None if none has been made.
    estimate: Any = None
    #: Whether any target needs another step, and more digits, if the host has been asked already.
    verdict: tuple[bool, ...] = ()


def residual_dtype(factor: Factor, policy: Policy) -> DType:
    """The narrowest precision in which residuals are taken."""
    problem = factor.problem
    return problem.dtype if factor.dtype == problem.dtype else bulk_dtype(problem, policy)


def perturbation(factor: Factor, size: Array, residual_norm: Array) -> Array:
    """‖A·δx‖ when each column changes by its own length: that moves Ax by ‖Dx‖, and the gradient
    by ‖r‖, which R⁻ᴴ magnifies. Rounding in a pass is such a change, times eps."""
    magnified = factor.inverse_norm * residual_norm
    return size + (magnified if factor.data_share is None else magnified * factor.data_share)


def _estimated(
    factor: Factor,
    rhs: RightHandSide,
    now: Iterate,
    iteration: Array,
    size: Array,
    rss: Array,
    *further: Array,
) -> Iterate:
    """Add the limiting accuracy and the sensitivity to an iterate's other fields of `Estimate`."""
    problem, backend = factor.problem, factor.problem.backend
    residual_norm = rss**0.5
    summed = residual_norm
    if now.eps > problem.eps:  # a float32 gradient of many targets or members has longer runs
        shape = problem.batch, problem.rows, problem.columns, now.x.shape[2]
        growth = backend.gradient_rounding(*shape, factor.dtype)
        summed = growth * summed if growth > 1 else summed
    limiting = perturbation(factor, size, summed) * now.eps
    unshifted = coordinates.unshifted(problem, now.x, rhs.level)
    if rhs.primal is not None:  # a wide problem's solution is its dual's residual
        sensitivity = factor.sensitivity / or_one(backend, residual_norm)
    else:
        sensitivity = factor.sensitivity / backend.norms(coordinates.relative(problem, unshifted))
    estimate = Estimate(iteration, limiting, size, factor.inverse_norm, sensitivity, rss, *further)
    return Iterate(now.x, now.low, now.eps, unshifted, estimate)


def first(start: Start, policy: Policy) -> Iterate:
    """A method's own solution, judged without another pass."""
    factor, rhs, x = start
    problem, backend = factor.problem, factor.problem.backend
    now = Iterate(x, eps=backend.eps(residual_dtype(factor, policy)))
    # Under a dominant ridge the size of x can underflow, and hide that a QR needs its step.
    unmeasured = factor.gram_error is None and problem.penalty is not None and rhs.targets
    if policy.steps is not None or now.eps > problem.eps or unmeasured:  # a step will follow
        return now
    # At the solution, ‖b - Ax‖² = ‖b‖² - xᴴAᴴb + xᴴ(c - λx).
    explained, size = backend.inner(x, rhs.normal), backend.norms(factor.lengths * x)
    squares = None if rhs.targets is None else backend.scalar(rhs.squares)
    rss = explained if squares is None else squares - explained
    if squares is not None and rhs.linear is not None:
        rss, squares = rss + 2 * backend.inner(x, rhs.linear), None
    if problem.penalty is not None:
        rss = rss - backend.inner(x, problem.penalty * x)
    if factor.gram_error is None:  # the rounding of a QR is known only once a step has measured it
        return _estimated(factor, rhs, now, size, size, abs(rss))
    iteration = factor.gram_error * factor.inverse_norm * size
    difference = () if squares is None else (squares, factor.gram_error)
    return _estimated(factor, rhs, now, iteration, size, abs(rss), explained, math.inf, *difference)


def step(factor: Factor, rhs: RightHandSide, now: Iterate, *, estimate: bool = True) -> Iterate:
    """One correction, with the residual in the iterate's own precision."""
    problem, backend, x = factor.problem, factor.problem.backend, now.x
    if now.low is not None:
        gradient, rss = extended.gradient(problem, factor.lengths, rhs, (x, now.low))
    else:
        narrow = backend.cast(x, factor.dtype if now.eps > problem.eps else problem.dtype)
        x, (gradient, rss) = backend.cast(narrow, x.dtype), sums.gradient(problem, rhs, narrow)
    whitened, untaken = factor.whiten(gradient), None
    if factor.gram_error is None:  # past its reach, a step could only spoil Householder's solution
        beyond = factor.inverse_norm * problem.eps >= tolerances.REACH
        untaken = backend.where(beyond, backend.norms(whitened), 0.0)
        whitened = backend.overwrite(whitened, beyond, 0.0)
    change = factor.colour(whitened)
    high, low = (x + change, None) if now.low is None else exact.add((x, now.low), (change, 0.0))
    moved = Iterate(high, low, now.eps)
    if not estimate:
        return moved

    correction = backend.inner(whitened, whitened)
    rss = backend.scalar(rss) - correction
    if rhs.linear is not None:
        rss = rss + 2 * backend.inner(change, rhs.linear)
    if problem.penalty is not None:
        rss = rss - backend.inner(problem.penalty * change, x + moved.x)
    if untaken is None:
        drift = factor.gram_error * factor.inverse_norm
        iteration = drift * backend.norms(factor.lengths * change)
        if factor.rounded_rows:
            contraction = factor.inverse_norm * (2 * factor.rounded_rows)
            iteration = iteration + contraction * correction**0.5
    else:
        drift = factor.inverse_norm * (_APPLICATION_ERROR * backend.eps(factor.dtype) / 2)
        iteration = drift * correction**0.5 + untaken
    previous = math.inf if now.estimate is None else now.estimate.correction
    if previous is not math.inf:  # add the contraction that was seen to the one that was predicted
        steps = correction**0.5 + abs(previous) ** 0.5 + tiniest(backend, problem.dtype)
        iteration = iteration + 2 * correction / steps
    size = backend.norms(factor.lengths * moved.x)
    return _estimated(factor, rhs, moved, iteration, size, abs(rss), correction, previous)


def converge(
    factor: Factor, rhs: RightHandSide, policy: Policy, now: Iterate
) -> tuple[Iterate, Array]:
    """Step until the iterate's precision has no more to give. Also the mask of the targets that
    need more digits, or None if there are none."""
    problem, backend = factor.problem, factor.problem.backend
    goal = goals(problem, policy, now.eps)
    now = step(factor, rhs, now) if now.estimate is None else now
    for _ in range(tolerances.MOST_STEPS):
        if not now.verdict:
            near, seen = inspect(backend, now.estimate)
        again, more_digits = now.verdict or near.flags(*seen.needs(goal))
        if not again:
            break
        if backend.accelerated or problem.batch == 1:  # a spare step costs less than a choice
            now = step(factor, rhs, now)
        else:
            mask, now = now.estimate.needs(goal)[0], now._replace(verdict=())
            now = only_where(backend, mask, problem.batch, step, factor, rhs, now)
    return now, now.estimate.needs(goal)[1] if more_digits else None


def in_working_precision(
    factor: Factor, rhs: RightHandSide, policy: Policy, now: Iterate
) -> tuple[Iterate, Array]:
    """`converge`, with float32 residuals first if the factor has them, or the policy's steps."""
    if policy.steps is not None:
        for _ in range(policy.steps):
            now = step(factor, rhs, now, estimate=policy.estimate)
        return now, None
    now, short = converge(factor, rhs, policy, now)
    if short is None or now.eps == factor.problem.eps:
        return now, short
    return converge(factor, rhs, policy, Iterate(now.x, eps=factor.problem.eps))


def in_extended_precision(
    factor: Factor, rhs: RightHandSide, policy: Policy, now: Iterate, short: Array
) -> Iterate:
    """Go on with about twice the digits, for the members where `short` holds."""
    if short is None:
        return now
    problem, backend = factor.problem, factor.problem.backend

    def work(factor: Factor, rhs: RightHandSide, now: Iterate) -> Iterate:
        fresh = Iterate(now.x, now.low, extended.eps(problem))
        return converge(factor, rhs, policy, fresh)[0]

    now = now._replace(low=backend.xp.zeros_like(now.x), verdict=())
    return only_where(backend, short, problem.batch, work, factor, rhs, now)


def refine(factor: Factor, rhs: RightHandSide, policy: Policy, now: Iterate) -> Iterate:
    if now.verdict == (False, False):
        return now
    now, short = in_working_precision(factor, rhs, policy, now)
    return in_extended_precision(factor, rhs, policy, now, short)
