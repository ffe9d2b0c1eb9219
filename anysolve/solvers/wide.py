"""A wide problem as a tall one: x = Aᴴy, where (AAᴴ + λW⁻¹) y = b.

That is the tall problem for Aᴴ with b as its linear term, and x is minus its residual. So the same
methods and the same refinement serve, and no n × n matrix is ever built.

Penalties λⱼ that differ become weights λ/λⱼ on the rows of Aᴴ, and on x.

With an intercept, the rows and the targets are centred first. Centred rows sum to zero, so a
constant column restores their rank; it is orthogonal to the others, and its coefficient is zero.
"""

import math
from typing import NamedTuple

from ..backends import Array
from . import coordinates, exact, rank_rule, refine, sums, tall
from .answer import Answer, Geometry, counts, to_caller
from .batching import stack
from .cholesky import inverse_cholesky
from .factor import Factor
from .host import Bound, Test
from .norms import or_one, two_norm
from .passes import Block, Sums
from .precision import Policy
from .problem import Columns, Problem, RightHandSide
from .refine import Iterate
from .screening import in_range
from .transposing import transpose

#: If the squared lengths of the columns are within this ratio, scaling them changes the condition
#: number by at most 4, so AAᴴ itself tells it.
_EVEN_COLUMNS = 16.0
#: With fewer rows, chance alone makes the columns more uneven than that.
_ROWS_FOR_EVEN_COLUMNS = 24


class Dual(NamedTuple):
    #: The wide problem, centred, and its transpose.
    problem: Problem
    transposed: Problem
    #: (B, 1, n - 1): the mean that the shift leaves in the columns.
    mean: Array
    #: (B, n, 1): the squared lengths of the weighted, centred columns.
    squares: Array
    factor: Factor = None  # type: ignore[assignment]  # until the first rung has run
    #: Scalars: σ₁/σₘ and 1/σₘ of the scaled columns, and whether they were really scaled for it.
    cond: Array = None
    inverse_norm: Array = None
    measured: bool = False

    @classmethod
    def of(cls, given: Problem) -> "Dual":
        return cls(*transpose(given))

    @property
    def rank(self) -> Array:
        problem = self.problem
        if problem.penalty is not None:
            return counts(problem.backend, problem.columns, problem.batch)
        weights = Block(problem).weights
        return counts(problem.backend, problem.rows if weights is None else weights > 0)

    @property
    def method(self) -> str:
        return self.factor.method

    @property
    def deficient(self) -> bool:
        return self.problem.penalty is None

    # Conditioning

    def with_factor(self, factor: Factor) -> "Dual":
        backend, relative = self.problem.backend, Block(self.transposed).weights
        # An error in Aᴴy is one in the slopes, and the intercept takes it times the columns' mean.
        lever = 1.0 if self.mean is None else 1 + backend.frobenius(self.problem.matrix.shift)
        if factor.data_share is not None:
            lever = lever * factor.data_share
        if relative is not None:
            lever = lever * backend.xp.max(relative, axis=1, keepdims=True) ** 0.5
        dual = self._replace(factor=factor._replace(sensitivity=lever))
        if self.problem.penalty is not None:
            return dual._replace(cond=dual._ridged_cond())
        if self.measured or factor.gram is None or self.problem.rows < _ROWS_FOR_EVEN_COLUMNS:
            return dual if self.measured else dual.measure_cond()
        typical = backend.mean(self._uncentred_squares())
        return dual._with_norms(factor.gram / typical, factor.inverse * typical**0.5)

    def _ridged_cond(self) -> Array:
        """σ₁ is about that of the rows. The m longest columns can be fixed by the data, and the
        next one rests on the ridge alone, which gives σₙ."""
        problem, backend, factor = self.problem, self.problem.backend, self.factor
        largest = factor.sigma_max * backend.frobenius(Block(problem).weighted(factor.lengths))
        penalised, place = self.squares + problem.ridge, problem.columns - problem.rows - 1
        loosest = backend.kth_smallest(penalised[..., 0], place)[..., None]
        return largest * (loosest / (backend.mean(penalised) * problem.rows * problem.ridge)) ** 0.5

    def _uncentred_squares(self) -> Array:
        problem = self.problem
        if not problem.intercept:
            return self.squares
        return self.squares + _mass(problem) * abs(coordinates.offsets(problem).mT) ** 2

    def _with_norms(self, gram: Array, inverse: Array) -> "Dual":
        """From the Gram matrix of the rows, taken without their weights, and its inverse factor."""
        backend, block = self.problem.backend, Block(self.problem)
        largest = two_norm(backend, block.weighted(block.weighted(gram).mT))
        if self.problem.intercept:  # the means that were taken out add a term of rank one
            shares = 1 - self.squares / or_one(backend, self._uncentred_squares())
            largest = largest + backend.sum(backend.where(self.squares > 0, shares, 0.0))
        if block.weights is not None:
            inverse = block.present(inverse / backend.xp.sqrt(block.weights))
        inverse_norm = two_norm(backend, inverse)
        return self._replace(cond=largest**0.5 * inverse_norm, inverse_norm=inverse_norm)

    def measure_cond(self) -> "Dual":
        """One more pass, for the Gram matrix of the rows with the columns scaled."""
        problem, backend, weights = self.problem, self.problem.backend, Block(self.problem).weights
        scales = Columns(1 / or_one(backend, self._uncentred_squares()))
        scaled = self.transposed._replace(weights=scales)
        gram = sums.normal_equations(scaled, RightHandSide(), problem.dtype, problem.dtype)[0]
        inverse = inverse_cholesky(backend, gram, None if weights is None else weights > 0)
        return self._with_norms(gram, inverse)._replace(measured=True)

    def spread_of_columns(self) -> tuple[Array, Array]:
        """The least and the largest squared length of an uncentred column that is not zero."""
        xp = self.problem.backend.xp
        squares = self._uncentred_squares()[:, self.problem.intercept :, :]
        shortest = xp.min(xp.where(squares > 0, squares, xp.inf), axis=1, keepdims=True)
        return shortest, xp.max(squares, axis=1, keepdims=True)

    def has_buried_column(self) -> Array:
        """Whether some column varies only in the lower half of its digits."""
        buried = (self.squares > 0) & (self.squares < self.problem.eps * self._uncentred_squares())
        return self.problem.backend.xp.any(buried, axis=1, keepdims=True)

    def rank_tests(self, policy: Policy, noise: float = 0.0) -> tuple[Test, ...]:
        """That the rows are independent beyond doubt, or that a ridge makes it not matter."""
        if self.problem.penalty is not None:
            tests = (Bound(self.cond, 1 / policy.rcond),) if policy.rcond else ()
            if policy.steps is None or not self.problem.uneven_ridge:
                return tests
            return *tests, Bound(self.problem.feature_ridges, math.inf, math.ulp(0.0))
        if self.measured:  # on a Gram matrix, which cannot show a σₘ under √eps·σ₁
            norms, noise = (self.cond, self.inverse_norm), noise + self.problem.eps**0.5
            return (rank_rule.clear(self.problem, policy.rcond, *norms, noise),)
        (shortest, longest), margin = self.spread_of_columns(), _EVEN_COLUMNS**0.5
        norms = margin * self.cond, margin * self.inverse_norm
        even = Bound(longest / shortest, _EVEN_COLUMNS)
        return rank_rule.clear(self.problem, policy.rcond, *norms, noise), even

    def range_tests(self) -> tuple[Test, ...]:
        """What the transpose's own lengths would not show: bad weights, or a ridge of nothing."""
        problem, weights = self.problem, Block(self.problem).weights
        tests = () if weights is None else (Bound(weights, math.inf, 0.0),)
        if problem.penalty is None:
            return tests
        negligible = Bound(self.cond, 1 / rank_rule.arithmetic_noise(problem))
        return *tests, Bound(problem.feature_ridges, math.inf, math.ulp(0.0)), negligible

    # Solving

    def right_hand_side(self, targets: Columns | None, linear: Array = None) -> RightHandSide:
        """The targets, centred, as the linear term of the transposed problem. The primal one has
        only their mean in place of `moments`."""
        problem, backend = self.problem, self.problem.backend
        primal = coordinates.right_hand_side(problem, targets, linear)
        if primal.targets is None:
            nothing = backend.zeros((1, problem.rows, 1), problem.dtype) if linear is None else None
            return RightHandSide(linear=nothing, primal=primal)
        b, mean = coordinates.about_mean(problem, primal.targets)
        squares = backend.squares(Block(problem).weighted(b))
        return RightHandSide(linear=b, primal=primal._replace(moments=mean, squares=squares))

    def solve(self, targets: Columns | None, linear: Array, policy: Policy) -> Answer:
        problem, backend = self.problem, self.problem.backend
        dtype = refine.residual_dtype(self.factor, policy)
        rhs = in_range(problem, targets, policy, dtype, lambda b: self.right_hand_side(b, linear))
        primal, residual = rhs.original, None
        if (c := primal.linear) is not None:
            if self.mean is None:
                minus_c = -c
            else:
                slopes = backend.adjoint(self.mean) * c[:, :1, :] - c[:, 1:, :]
                minus_c = stack(backend, [backend.xp.zeros_like(c[:, :1, :]), slopes], 1)
            if problem.penalty is not None:  # x = Aᴴy + c/λ
                rhs = rhs._replace(targets=Columns(minus_c / problem.ridge))
            else:  # (AᴴWA)⁺c is the solution for the targets W⁻¹A⁺ᴴc
                transposed, only_x = tall.Tall(self.factor), policy._replace(residual=False)
                residual = self._over_weights(transposed.solve(Columns(minus_c), None, only_x).x)
                b = -residual if rhs.linear is None else rhs.linear - residual
                rhs = rhs._replace(linear=b)
        rhs = sums.project(self.transposed, rhs, dtype, squares=policy.steps is None)
        now = refine.first(tall.start_from(self.factor, rhs), policy)
        return self.finish(rhs, now, policy, residual)

    def finish(
        self, rhs: RightHandSide, now: Iterate, policy: Policy, residual: Array = None
    ) -> Answer:
        problem, backend, factor, primal = (
            self.problem,
            self.problem.backend,
            self.factor,
            rhs.original,
        )
        if factor.gram is None:  # some columns may be long, and need all of their tiny coefficients
            policy = policy._replace(
                rounding=policy.rounding if now.eps > problem.eps else problem.eps
            )
        now, short = refine.in_working_precision(factor, rhs, policy, now)
        if short is not None and self.mean is not None:
            factor, rhs = self._with_low_parts(rhs, primal)
        now = refine.in_extended_precision(factor, rhs, policy, now, short)

        high, low = tall.residuals(factor, rhs, now)
        if (relative := Block(self.transposed).weights) is not None:
            high, low = (
                (high * relative, None)
                if low is None
                else exact.scale(backend, relative, (high, low))
            )
        x, level, lift = -high, None, 0.0
        if self.mean is not None:
            x, level, lift = self._with_intercept(primal, x, None if low is None else -low)
        if problem.penalty is not None:
            residual = self._over_weights(now.x * problem.ridge)
        elif residual is None:
            residual = backend.xp.zeros_like(now.x)
        kept = None
        if policy.residual:
            kept = residual if primal.linear is None else residual - lift
        if not policy.estimate:
            return to_caller(problem, primal, Answer(x, kept))

        error = tall.relative_error(factor, now, problem.backward_error)
        if problem.backward_error:
            error = error + problem.backward_error * self._column_sensitivity(now.x, high)
        if primal.moments is not None:  # add the rounding of b's mean, and count the intercept
            in_mean = (primal.squares * (problem.eps**2 / _mass(problem))) ** 0.5
            error = (error * now.estimate.rss**0.5 + in_mean) / or_one(backend, backend.norms(x))
        rss = backend.squares(Block(problem).weighted(residual))
        answer = Answer(x, kept, backend.batched(error), rss, primal.squares, level)
        return to_caller(problem, primal, answer)

    def _column_sensitivity(self, y: Array, slopes: Array) -> Array:
        """The relative change of x = Aᴴy when each column changes by its own length. Mixed rows
        err like that, so a short one is less exact than its own length would suggest."""
        backend, lengths = self.problem.backend, self.squares**0.5
        through_residual = backend.frobenius(self.factor.inverse) * backend.norms(lengths * slopes)
        moved = through_residual + backend.frobenius(lengths) * backend.norms(y)
        size = backend.norms(slopes)
        return backend.where(size > 0, self.factor.sensitivity * moved / size, 0.0)

    def _over_weights(self, values: Array) -> Array:
        weights = Block(self.problem).weights
        return values if weights is None else values / or_one(self.problem.backend, weights)

    def _with_intercept(self, primal: RightHandSide, x: Array, low: Array) -> Sums:
        """Unshifted coefficients, the level, and the part of it that the linear term adds."""
        problem, backend = self.problem, self.problem.backend
        lift = 0.0 if primal.linear is None else primal.linear[:, :1, :] / _mass(problem)
        first = lift if primal.targets is None else primal.moments
        first = first if primal.targets is None or primal.linear is None else first + lift
        first = first - self.mean @ x[:, 1:, :]
        level = first if primal.level is None else first + primal.level
        if low is None:
            intercept = level - problem.matrix.shift @ x[:, 1:, :]
            return stack(backend, [intercept, x[:, 1:, :]], 1), level, lift
        z = stack(backend, [first, x[:, 1:, :]], 1)
        low = stack(backend, [backend.xp.zeros_like(low[:, :1, :]), low[:, 1:, :]], 1)
        return coordinates.exactly_unshifted(problem, (z, low), primal.level), level, lift

    def _with_low_parts(
        self, rhs: RightHandSide, primal: RightHandSide
    ) -> tuple[Factor, RightHandSide]:
        """Add back what rounding took when the rows and the targets were centred."""
        problem, backend, block = self.problem, self.problem.backend, Block(self.problem)
        if problem.constant is not None:  # mixed rows are rounded already
            return self.factor, rhs

        def lost(columns: Columns, mean: Array) -> Array:
            shifted, first = exact.two_sum(block.unshifted(columns), -columns.shift)
            return block.present(first + exact.two_sum(shifted, -mean)[1])

        low = lost(problem.matrix, self.mean)
        low = backend.adjoint(stack(backend, [backend.xp.zeros_like(low[:, :, :1]), low], 2))
        matrix = self.transposed.matrix
        matrix = Columns(Block(self.transposed).raw(matrix), low=low)
        if primal.targets is not None:
            rhs = rhs._replace(linear_low=lost(primal.targets, primal.moments))
        return self.factor._replace(problem=self.transposed._replace(matrix=matrix)), rhs

    def geometry(self) -> Geometry:
        """Every row is fitted exactly, so no coefficient can be estimated."""
        problem = self.problem
        backend, shape = problem.backend, (1, problem.columns, problem.rows)
        if backend.accelerated:  # a host's zeros take no memory until they are written
            nothing = backend.xp.broadcast_to(backend.zeros((1, 1, 1), problem.dtype), shape)
        else:
            nothing = backend.zeros(shape, problem.dtype)
        geometry = Geometry(nothing, coordinates.caller_offsets(problem))
        if problem.penalty is not None:
            return geometry
        pivots = problem.backend.arange(problem.rows)[None, :, None]
        return geometry._replace(aliases=nothing.mT, pivots=pivots)

    def pseudo_inverse(self) -> Array:
        inverse = self.problem.backend.adjoint(tall.Tall(self.factor).pseudo_inverse())
        return coordinates.rescaled(self.problem, inverse)


def _mass(problem: Problem) -> Array:
    """The squared length of the weighted ones."""
    if problem.weights is None and problem.constant is None:
        return problem.rows
    block = Block(problem)
    return problem.backend.squares(block.weighted(coordinates.ones(block)))
