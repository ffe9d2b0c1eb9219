"""Reduce rows to a triangle that stands for them, as accurately as Householder QR does.

With √W(A - shift) = QR, the squared residual of any x is ‖Qᴴb - Rx‖² + rss. So R, Qᴴb and rss can
take the rows' place in every least-squares problem, and the triangles of two sets of rows can be
stacked and reduced again.
"""

import math
from typing import NamedTuple

from ..backends import Array, Backend
from . import blanks, cholesky, refine, tolerances
from .batching import stack
from .factor import Factor, Start
from .host import inspect
from .norms import or_one
from .passes import Block
from .precision import Policy
from .problem import Columns, Problem, RightHandSide
from .qr import merge_rows, reduce_blocks
from .screening import ordinary, screen
from .tall import start_from

#: Under this 1/σₙ², a Gram factor's error κ²u is within a few times Householder's κu.
_NEARLY_ORTHOGONAL = 16
#: A CPU reflects at most this many rows at once.
_TALLEST_BLOCK = 1 << 16
#: The eps that one merge adds to the backward error.
MERGE_ULPS = 2


class Reduced(NamedTuple):
    """Arrays are (B or 1, ·, ·), in working precision. n counts the intercept; p = min(m, n)."""

    #: (p, n), (p, k) and (1, k): R, Qᴴb and the residual sum of the shifted, weighted rows.
    R: Array
    projected: Array
    rss: Array
    #: (1, 1): the sum of the weights.
    mass: Array
    #: With an intercept, (1, n - 1) and (1, k): the shifts of A and b, close to their means.
    shift: Array
    level: Array
    #: R is exact for rows that differ from the given ones by this share of each column's length.
    backward_error: float
    #: The precision of the given columns, as in `Problem`.
    rounding: float
    column_rounding: Array = None
    #: (p, n): R without the weights, where those could be mistaken for the input's rounding.
    unweighted: Array = None
    #: As in `Problem`.
    single_gain: float = math.inf

    def with_error(self, backend: Backend, error: float, single_gain: float) -> "Reduced":
        """After a merge with rows that have this backward error."""
        both = (self.backward_error, self.single_gain), (error, single_gain)
        gains = [gain for own, gain in both if own > tolerances.DOUBLE_BACKWARD_ERROR]
        error = max(self.backward_error, error) + MERGE_ULPS * backend.eps(self.mass.dtype)
        return self._replace(backward_error=error, single_gain=max(gains, default=math.inf))

    def shifted(self, backend: Backend, shift: Array, level: Array) -> "Reduced":
        """The same rows about another centre. R's first column is what became of the ones."""
        change = stack(backend, [backend.xp.zeros_like(self.mass), self.shift - shift], 2)
        R, unweighted = (
            None if each is None else each + each[:, :, :1] * change
            for each in (self.R, self.unweighted)
        )
        projected = self.projected + self.R[:, :, :1] * (self.level - level)
        return self._replace(
            R=R, projected=projected, shift=shift, level=level, unweighted=unweighted
        )

    def with_rounding_of(self, backend: Backend, other: "Reduced | Problem") -> "Reduced":
        """Each column counts as the coarser of its two precisions."""
        coarsest = max(self.rounding, other.rounding)
        both = self, other
        if any(each.column_rounding is None and each.rounding == coarsest for each in both):
            return self._replace(rounding=coarsest, column_rounding=None)
        own, others = (
            backend.full((1, 1, 1), each.rounding, self.mass.dtype)
            if each.column_rounding is None
            else each.column_rounding
            for each in both
        )
        return self._replace(rounding=coarsest, column_rounding=backend.xp.maximum(own, others))

    def merged(self, backend: Backend, other: "Reduced") -> "Reduced":
        """The rows of both."""
        a, b, mass = self, other, self.mass + other.mass
        if a.shift is not None:
            share = b.mass / or_one(backend, mass)
            shift = a.shift + (b.shift - a.shift) * share
            level = a.level + (b.level - a.level) * share
            a, b = a.shifted(backend, shift, level), b.shifted(backend, shift, level)
        R, projected, rss = merge_rows(backend, a[:3], b[:3])
        unweighted = None
        if a.unweighted is not None or b.unweighted is not None:
            rows = [each.R if each.unweighted is None else each.unweighted for each in (a, b)]
            unweighted = backend.triangle(stack(backend, rows, 1))
        a = a.with_rounding_of(backend, b).with_error(backend, b.backward_error, b.single_gain)
        return a._replace(R=R, projected=projected, rss=rss, mass=mass, unweighted=unweighted)

    def problem(
        self, backend: Backend, batch: int, members: Array = None
    ) -> tuple[Problem, Columns]:
        """At most n + 1 rows and their targets, which have the solution, the rank and the residual
        sum of all the rows. Where members share their R, `members` names the one of each."""
        first, (_, p, n) = int(self.shift is not None), self.R.shape
        targets = self.projected
        if p == n:  # a row of zeros carries the part of b that no column reaches
            targets = stack(backend, [targets, backend.xp.sqrt(self.rss)], 1)

        def of(R: Array) -> Problem:
            R = stack(backend, [R, backend.zeros((1, 1, n), R.dtype)], 1) if p == n else R
            matrix = Columns(R[:, :, first:], members, shift=self.shift)
            problem = Problem.of(backend, batch, matrix, intercept=bool(first))
            return problem._replace(
                rounding=max(self.rounding, problem.eps),
                column_rounding=self.column_rounding,
                constant=Columns(R[:, :, :1], members) if first else None,
                backward_error=max(self.backward_error, problem.eps),
                single_gain=self.single_gain,
            )

        unweighted = None if self.unweighted is None else of(self.unweighted)
        return of(self.R)._replace(unweighted=unweighted), Columns(targets, shift=self.level)


def mass_of(problem: Problem) -> Array:
    backend = problem.backend
    if problem.weights is None:
        return backend.full((1, 1, 1), problem.rows, problem.real_dtype)
    return backend.sum(Block(problem).weights)


def reduce(problem: Problem, targets: Columns, *, allow_empty: bool = False) -> Reduced | None:
    """For a centred problem without a ridge. None if it holds a bad value, or a member without
    weight that is not allowed."""
    backend, xp, mass = problem.backend, problem.backend.xp, mass_of(problem)
    found = _by_cholesky(problem, targets) if problem.rows >= 2 * problem.columns > 0 else None
    if found is None:
        screened = screen(problem, targets)
        spoilt = screened.spoilt
        if allow_empty and problem.weights is not None:
            spoilt = spoilt & xp.any(Block(problem).weights != 0, axis=1, keepdims=True)
        scale = screened.targets.scale if screened.targets is not None else None
        if any(backend.flags(spoilt, *([] if scale is None else [xp.isnan(scale)]))):
            return None
        R, projected, rss = reduce_blocks(problem, targets)
        error = _householder_error(problem)
    else:
        R, projected, rss, error = found
    shifts = problem.matrix.shift, targets.shift
    return Reduced(
        R, projected, rss, mass, *shifts, error, problem.rounding, problem.column_rounding
    )


def _householder_error(problem: Problem) -> float:
    """A reflection sums over a block of rows, and errs like the root of its height. The factors
    are measured, and in single precision less margin can be spared."""
    backend = problem.backend
    height = problem.rows if backend.accelerated else min(problem.rows, _TALLEST_BLOCK)
    ulps = (16 if backend.accelerated else 4) * math.sqrt(height)
    return problem.eps * (ulps if backend.has_float64 else ulps / 8)


def _by_normal_equations(problem: Problem, targets: Columns) -> Start | None:
    """None unless the columns are well-conditioned, apart from blank ones, and in range."""
    backend, start = problem.backend, cholesky.cholesky(problem, RightHandSide(targets))
    factor, rhs, _ = start

    def faults(factor: Factor) -> list[Array]:
        tests = ordinary(problem, factor.lengths), ordinary(problem, rhs.squares, squared=True)
        contracts = cholesky.contracts(factor, tolerances.gram_contraction(problem.eps))
        return [test.failed() for test in (contracts, *blanks.excused(tests))]

    some_zero, *failed = backend.flags(factor.lengths == 0, *faults(factor))
    if some_zero and blanks.zeros_are_blank(problem, factor, rhs, single=False):
        start = start_from(cholesky.factor_columns(factor, factor.lengths > 0), rhs)
        failed = backend.flags(*faults(start.factor))
    return None if any(failed) else start


def _by_cholesky(problem: Problem, targets: Columns) -> tuple[Array, Array, Array, float] | None:
    """For well-conditioned rows: R from the Gram matrix, and Qᴴb as R times the refined solution.

    An error of κ²u in RᴴR then only re-weighs this solution against those of other rows, which
    differ from it by their sampling noise. Where that would cost more than Householder's κu, or
    would show in the standard errors, CholeskyQR2 makes R exact.
    """
    backend, policy = problem.backend, Policy(problem.eps)
    problem = problem._replace(rounding=backend.eps(problem.matrix.data.dtype))  # the finest column
    if (start := _by_normal_equations(problem, targets)) is None:
        return None
    factor, rhs, _ = start
    solution = refine.refine(factor, rhs, policy, refine.first(start, policy))
    rss, magnified = solution.estimate.rss, factor.inverse_norm**2
    noisy = magnified * rss**0.5 > math.sqrt(problem.rows) * solution.estimate.size
    coarse = cholesky.serves_covariance(factor).failed()
    if backend.flags(coarse | (noisy & (magnified > _NEARLY_ORTHOGONAL)))[0]:
        factor, error = cholesky.cholesky_qr2(factor)[0], MERGE_ULPS * problem.eps
    else:  # an error of κ²u in RᴴR moves a solution as one of κu in the rows would
        near, inverse_norm = inspect(backend, factor.inverse_norm)
        error = problem.eps * float(near.xp.max(inverse_norm))
    if factor.keep is None:
        R = backend.invert_upper(factor.inverse)
    else:
        pins = backend.cast(~factor.keep, problem.real_dtype)
        R = backend.invert_upper(backend.plus_diagonal(factor.inverse, pins)) * (1 - pins)
    return R, R @ solution.x, backend.batched(rss), error
