"""The rank rule: a direction is null if its singular value, with the uncentred columns scaled to
unit length, is no more than the rounding of the input can explain."""

import math
from typing import NamedTuple

from ..backends import SINGLE, Array
from .host import Test
from .passes import Block, Sums, sweep
from .problem import Problem
from .tolerances import RANK_MARGIN

#: Rounding each entry moves a singular value by up to u·σ₁. Four times that covers a short formula.
INPUT_ULPS = 2
#: Our own rounding in float64: see `arithmetic_noise`.
WORKING_ULPS = 64
#: Half-precision rounding shows as about eps/5, however large σ₁ is, and real directions can be
#: as small as 2·eps. So its cut-off lies between them, and is not relative to σ₁.
HALF_ULPS = 1 / 3
#: The estimate of a σₙ that small is close, so it needs less margin than σ₁/σₙ does.
_HALF_MARGIN = 1 / 2


def arithmetic_noise(problem: Problem) -> float:
    """Our own rounding, over σ₁. It does not grow with the rows, because singular values near it
    are measured again. In single precision fewer digits can be spared."""
    noise = (WORKING_ULPS if problem.backend.has_float64 else 16) * problem.eps
    if problem.is_wide:  # an SVD's rounding grows with the length of the rows
        return max(noise, 2 * math.sqrt(problem.columns) * problem.eps)
    return noise


def _floor(problem: Problem) -> float:
    return max(arithmetic_noise(problem), problem.backward_error)


def _relative_cutoff(problem: Problem) -> float:
    """Over σ₁, for the coarsest column."""
    return max(INPUT_ULPS * min(problem.rounding, SINGLE), _floor(problem))


def cutoffs(problem: Problem, sigma_max: Array) -> Array:
    """(B, n or 1, 1): the singular value under which each column's share of a direction is noise.

    A ridge is exact, so the input's rounding does not limit a penalised column.
    """
    backend, xp, rounding = problem.backend, problem.backend.xp, problem.column_rounding
    if rounding is None and problem.rounding <= SINGLE:
        cutoff = backend.batched(_relative_cutoff(problem) * sigma_max)
    else:
        if rounding is None:
            rounding = backend.full((1, 1, 1), problem.rounding, problem.real_dtype)
        relative = INPUT_ULPS * xp.where(rounding > SINGLE, SINGLE, rounding)
        cutoff = xp.where(relative > _floor(problem), relative, _floor(problem)) * sigma_max
        cutoff = xp.where(rounding > SINGLE, xp.maximum(cutoff, HALF_ULPS * rounding), cutoff)
    if problem.penalty is None:
        return cutoff
    penalised = (problem.penalty if problem.uneven_ridge else problem.ridge) > 0
    return xp.where(penalised, arithmetic_noise(problem) * sigma_max, cutoff)


def with_exact_columns(problem: Problem) -> Problem:
    """Half-precision columns of whole numbers, small enough to be exact, count as single."""
    if problem.rounding <= SINGLE or problem.backward_error:
        return problem
    backend, xp = problem.backend, problem.backend.xp
    rounding = problem.column_rounding
    if rounding is None:
        rounding = backend.full((1, problem.columns, 1), problem.rounding, problem.real_dtype)

    def step(block: Block) -> Sums:
        values, largest = block.raw(problem.matrix), 2 / block.pick(rounding).mT
        inexact = (values != xp.round(values)) | (abs(values) > largest[..., problem.intercept :])
        inexact = inexact if block.weights is None else inexact & (block.weights > 0)
        return (backend.cast(xp.any(inexact, axis=1, keepdims=True), problem.real_dtype),)

    inexact = sweep(problem, step, scratch=problem.columns)[0].mT > 0
    if problem.intercept:
        inexact = xp.concat([backend.zeros((inexact.shape[0], 1, 1), xp.bool), inexact], axis=1)
    rounding = xp.where(inexact | (rounding <= SINGLE), rounding, SINGLE)
    return problem._replace(column_rounding=rounding)


def truncates(problem: Problem, rcond: float | None) -> bool:
    """Whether a direction that is cut can be large enough to matter."""
    return rcond is not None or problem.rounding > SINGLE


class Clear(NamedTuple):
    """The test that estimates of σ₁/σₙ and 1/σₙ keep well away from the coarsest cut-off."""

    cond: Array
    inverse_norm: Array
    #: The least penalty of any feature.
    ridge: Array
    relative: float
    absolute: float
    under_ridge: float

    def failed(self) -> Array:
        passed = self.cond * self.relative < RANK_MARGIN
        if self.absolute:
            passed = passed & (self.inverse_norm * self.absolute < _HALF_MARGIN)
        if self.ridge is not None:
            passed = passed | ((self.ridge > 0) & (self.cond * self.under_ridge < RANK_MARGIN))
        return ~passed


def clear(
    problem: Problem, rcond: float | None, cond: Array, inverse_norm: Array, noise: float = 0.0
) -> Test:
    """`noise` is the rounding of the factor that gave the estimates, over σ₁."""
    if rcond is not None:
        return Clear(cond, None, None, rcond + noise, 0.0, 0.0)
    relative = _relative_cutoff(problem) + noise
    absolute = HALF_ULPS * problem.rounding if problem.rounding > SINGLE else 0.0
    if problem.penalty is None:
        return Clear(cond, inverse_norm, None, relative, absolute, 0.0)
    ridge = problem.feature_ridges
    if problem.uneven_ridge:
        ridge = problem.backend.xp.min(ridge, axis=1, keepdims=True)
    return Clear(cond, inverse_norm, ridge, relative, absolute, arithmetic_noise(problem) + noise)
