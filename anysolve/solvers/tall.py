"""A factor of a tall matrix as a `Solver`: first solution, refinement, the caller's units."""

import math
from typing import NamedTuple

from ..backends import Array, Backend
from . import coordinates, extended, pinv, rank_rule, refine, sums
from .answer import Answer, Geometry, counts, null_rss, to_caller
from .factor import Factor, Start
from .host import Test
from .precision import Policy
from .problem import Columns, RightHandSide
from .refine import Iterate
from .screening import in_range
from .tolerances import (
    DOUBLE_BACKWARD_ERROR,
    MOMENT_ULPS,
    MOST_MOMENT_ULPS,
    SUM_ULPS,
    tensor_core_bias,
)


class Tall(NamedTuple):
    factor: Factor

    @property
    def rank(self) -> Array:
        problem, keep = self.factor.problem, self.factor.keep
        return counts(problem.backend, problem.columns if keep is None else keep, problem.batch)

    @property
    def cond(self) -> Array:
        return self.factor.cond

    @property
    def method(self) -> str:
        return self.factor.method

    @property
    def deficient(self) -> bool:
        return False

    def with_factor(self, factor: Factor) -> "Tall":
        return Tall(factor)

    def rank_tests(self, policy: Policy, noise: float = 0.0) -> tuple[Test, ...]:
        """That the rank is full beyond doubt, given the factorisation's own relative `noise`."""
        problem, cond = self.factor.problem, self.factor.cond
        return (
            rank_rule.clear(problem, policy.rcond, cond, self.factor.uncentred_inverse_norm, noise),
        )

    def solve(self, targets: Columns | None, linear: Array, policy: Policy) -> Answer:
        factor, problem = self.factor, self.factor.problem
        dtype = refine.residual_dtype(factor, policy)

        def projected(targets: Columns | None) -> RightHandSide:
            rhs = coordinates.right_hand_side(problem, targets, linear)
            return sums.project(problem, rhs, dtype)

        start = start_from(factor, in_range(problem, targets, policy, dtype, projected))
        return self.finish(start.rhs, refine.first(start, policy), policy)

    def finish(self, rhs: RightHandSide, now: Iterate, policy: Policy) -> Answer:
        factor, problem = self.factor, self.factor.problem
        backend, now = problem.backend, refine.refine(factor, rhs, policy, now)
        x = unshifted(factor, rhs, now)
        residual = residuals(factor, rhs, now)[0] if policy.residual else None
        if not policy.estimate:
            return to_caller(problem, rhs, Answer(x, residual))
        error = relative_error(factor, now, problem.backward_error)
        error = backend.batched(backend.overwrite(error, now.estimate.size == 0, 0.0))  # 0 is exact
        rss = now.estimate.rss
        sums_of_squares = backend.batched(rss), null_rss(problem, rhs, mass(factor), now.x, rss)
        level = None if rhs.level is None else now.x[:, :1, :] + rhs.level
        return to_caller(problem, rhs, Answer(x, residual, error, *sums_of_squares, level))

    def geometry(self) -> Geometry:
        problem = self.factor.problem
        inverse = coordinates.rescaled(problem, self.factor.dense_inverse())
        scale = coordinates.weight_scale(problem)
        inverse = inverse if scale is None else inverse * scale**0.5
        return Geometry(inverse, coordinates.caller_offsets(problem))

    def pseudo_inverse(self) -> Array:
        return pinv.from_factor(self.factor)


def start_from(factor: Factor, rhs: RightHandSide) -> Start:
    """The first solution for a right-hand side that came after the factorisation. Without Q, it
    is that of the semi-normal equations RᴴRx = AᴴWb + c."""
    if factor.pseudo_inverse is not None:
        return Start(factor, rhs, pinv.apply(factor, rhs))
    return Start(factor, rhs, factor.solve(rhs.normal))


def mass(factor: Factor) -> Array:
    """The squared length of the first column: with an intercept, the sum of the weights."""
    return factor.squares[:, :1, :]


def unshifted(factor: Factor, rhs: RightHandSide, now: Iterate) -> Array:
    if now.low is not None:
        return coordinates.exactly_unshifted(factor.problem, (now.x, now.low), rhs.level)
    if now.unshifted is not None:
        return now.unshifted
    return coordinates.unshifted(factor.problem, now.x, rhs.level)


def residuals(factor: Factor, rhs: RightHandSide, now: Iterate) -> tuple[Array, Array]:
    """b - Ax in the iterate's own precision, and its low part if that is extended."""
    problem, backend = factor.problem, factor.problem.backend
    if now.low is not None:
        return extended.residuals(problem, factor.lengths, rhs.targets, (now.x, now.low))
    x = backend.cast(now.x, factor.dtype if now.eps > problem.eps else problem.dtype)
    return backend.cast(sums.residuals(problem, rhs.targets, x), problem.dtype), None


def relative_error(factor: Factor, now: Iterate, backward_error: float) -> Array:
    """A scalar. Rows that came with a backward error keep it, however well they are solved."""
    estimate = now.estimate
    error = estimate.error
    if now.eps > factor.problem.eps and factor.problem.backend.splits(factor.dtype):
        error = error + tensor_core_bias(factor.problem.columns)
    if backward_error:
        residual_norm = estimate.rss**0.5
        in_moments = MOMENT_ULPS * residual_norm * estimate.sensitivity  # from the sums Qᴴr
        in_moments = _at_most(factor.problem.backend, in_moments, MOST_MOMENT_ULPS)
        if factor.problem.single_gain < math.inf:
            residual_norm = residual_norm * _magnified_share(factor)
        moved = refine.perturbation(factor, estimate.size, residual_norm)
        error = error + backward_error * (moved * estimate.sensitivity + in_moments)
    return error


def _at_most(backend: Backend, scalar: Array, limit: float) -> Array:
    return backend.where(scalar < limit, scalar, limit)


def _magnified_share(factor: Factor) -> Array:
    """A scalar: how much of the κ² term is left where faint columns were multiplied in float64.

    The rounding of the others is magnified twice by their own 1/σₙ, but the second time in the
    caller's units. That of the sums and of float64 is magnified in full.
    """
    problem, backend, xp = factor.problem, factor.problem.backend, factor.problem.backend.xp
    lengths = factor.lengths[:, problem.intercept :, :]
    uncentred = coordinates.uncentred_lengths(problem, factor.lengths)[:, problem.intercept :, :]
    shortest = xp.min(backend.where(lengths > 0, lengths, math.inf), axis=1, keepdims=True)
    uneven = backend.scalar(xp.max(uncentred, axis=1, keepdims=True) / shortest)

    strong = problem.single_gain / factor.inverse_norm
    in_full = SUM_ULPS / factor.inverse_norm + DOUBLE_BACKWARD_ERROR / problem.backward_error
    return _at_most(backend, strong * _at_most(backend, uneven * strong, 1.0) + in_full, 1.0)
