"""Rank-deficient problems: solve on independent columns, then spread the answer over all.

With every column written in terms of the independent ones, A = A_I·M, each solution satisfies
M x = z for the z that fits A_I. The shortest is x = M⁺z, in the caller's units.
"""

from typing import NamedTuple

from ...backends import Array
from .. import coordinates, refine, sums, tall
from ..answer import Answer, Geometry, counts, to_caller
from ..batching import stack
from ..cholesky import inverse_cholesky
from ..factor import Factor
from ..norms import diagonal_matrix, lengths, or_one, probe
from ..precision import Policy
from ..problem import Columns, Problem, RightHandSide
from ..refine import Iterate
from .pivoting import Pivots

#: A fit is exact to within this many eps of its terms.
_EXACT_ULPS = 16
#: Each correction gains about half the digits, and equations may differ in scale by all of them.
_CORRECTIONS = 3
#: With this many columns for each null vector, a `Projection` is several times cheaper than M⁺.
_COLUMNS_A_NULL_VECTOR = 32
#: The null vectors' condition number is about their length, and each pass loses its square.
_LONGEST_NULL_VECTOR = 100


class Combinations(NamedTuple):
    """Some columns as combinations of the independent ones, in the caller's units."""

    #: With the entries that are rounding noise set to zero, where that leaves the fit alone.
    coefficients: Array
    #: With every entry set to zero that cannot be told from noise: for naming, not for solving.
    significant: Array
    #: (B, 1, 1): the largest relative error of any.
    error: Array


def combinations(factor: Factor, gram: Array, rhs: RightHandSide, now: Iterate) -> Combinations:
    """Clear the noise from a refined fit of some columns by the independent ones.

    Noise in the coefficient of a tiny column is huge in the caller's units. Left there, it would
    offer the minimum-norm step a shortcut that does not exist.
    """
    problem, estimate = factor.problem, now.estimate
    backend, xp = problem.backend, problem.backend.xp
    terms = estimate.size if rhs.targets is None else estimate.size + xp.sqrt(rhs.squares)
    tolerance = 2 * xp.sqrt(estimate.rss) + estimate.iteration + _EXACT_ULPS * problem.eps * terms
    is_slope = (backend.arange(problem.columns) >= int(problem.intercept))[:, None]
    uncertainty = tolerance * lengths(backend, factor.inverse, axis=-1)
    uncertain = is_slope & (xp.abs(now.x) <= uncertainty)
    dropped = xp.where(uncertain, now.x, 0.0)
    harmless = backend.inner(dropped, gram @ dropped) <= (4 * tolerance) ** 2
    noise = uncertain & (harmless | (xp.abs(now.x) * factor.lengths <= tolerance))

    def without(entries: Array) -> Array:
        low = None if now.low is None else xp.where(entries, 0.0, now.low)
        cleared = tall.unshifted(factor, rhs, Iterate(xp.where(entries, 0.0, now.x), low))
        return coordinates.rescaled(problem, cleared, rhs.scale)

    significant = without(uncertain)
    if problem.intercept:
        # Only the columns that take part carry their uncertainty back to the origin.
        arms = xp.where(is_slope, xp.abs(coordinates.offsets(problem)).mT, 1.0) * uncertainty
        reach = backend.sum(xp.where(uncertain, 0.0, arms))
        reach = reach if rhs.scale is None else reach / rhs.scale
        significant = xp.where(is_slope | (xp.abs(significant) > reach), significant, 0.0)
    error = (estimate.iteration + estimate.limiting) * factor.inverse_norm / estimate.size
    error = backend.batched(backend.where((estimate.size > 0) & (error > 0), error, 0.0))
    return Combinations(without(noise), significant, xp.max(error, axis=2, keepdims=True))


class Shortest(NamedTuple):
    """x = M⁺z for a (B, p, n) matrix M, with the intercept left out of the norm."""

    problem: Problem
    M: Array
    #: The rows of M that bind the slopes, scaled to unit length; their lengths; which they are.
    rows: Array
    sizes: Array
    active: Array
    #: R⁻¹, where rowsᴴ = QR.
    inverse: Array

    @classmethod
    def of(cls, problem: Problem, M: Array, active: Array) -> "Shortest":
        backend, xp = problem.backend, problem.backend.xp
        if problem.intercept:
            active = active & (backend.arange(M.shape[1]) > 0)[:, None]
        sizes = or_one(backend, lengths(backend, M, axis=-1))
        rows = xp.where(active & xp.isfinite(sizes), M / sizes, 0.0)
        pins = diagonal_matrix(backend, ~active, problem.dtype)
        R = backend.triangle(stack(backend, [pins, backend.adjoint(rows)], 1))
        return cls(problem, M, rows, sizes, active, backend.invert_upper(R))

    def _solve_rows(self, z: Array) -> Array:
        backend = self.problem.backend
        return self.inverse @ (backend.adjoint(self.inverse) @ backend.where(self.active, z, 0.0))

    def apply(self, basic: Array) -> Array:
        """From any solution: over all columns if the matrix is tall, over the pivots if wide."""
        backend, times = self.problem.backend, self.problem.backend.product
        z = basic if self.problem.is_wide else self.M @ basic
        columns, scaled = backend.adjoint(self.rows), z / self.sizes
        x = times(columns, self._solve_rows(scaled))
        for _ in range(_CORRECTIONS):  # each equation must hold to its own scale
            x = x + times(columns, self._solve_rows(scaled - times(self.rows, x)))
        if not self.problem.intercept:
            return x
        return stack(backend, [z[:, :1, :] - self.M[:, :1, :] @ x, x[:, 1:, :]], 1)

    def sensitivity(self, x: Array) -> Array:
        """A sample of the change in x = Mᴴy when each entry of M changes by its own size."""
        problem, backend, xp = self.problem, self.problem.backend, self.problem.backend.xp
        columns, signs = backend.adjoint(self.rows), probe(backend, x.shape[1], x.dtype)[..., :1]
        times = backend.product
        moved = signs * times(xp.abs(columns), xp.abs(self._solve_rows(times(self.rows, x))))
        missed = signs[:, : self.rows.shape[1], :] * times(xp.abs(self.rows), xp.abs(x))
        change = moved + times(columns, self._solve_rows(missed - times(self.rows, moved)))
        if not problem.intercept:
            return change
        return stack(backend, [self.M[:, :1, :] @ change, change[:, 1:, :]], 1)

    def apply_adjoint(self, c: Array) -> Array:
        backend, first = self.problem.backend, c[:, :1, :]
        if self.problem.intercept:
            c = c - backend.adjoint(self.M[:, :1, :]) * first
        z = self._solve_rows(self.rows @ c)
        z = z + self._solve_rows(self.rows @ (c - backend.adjoint(self.rows) @ z))
        z = z / self.sizes
        z = stack(backend, [first, z[:, 1:, :]], 1) if self.problem.intercept else z
        return z if self.problem.is_wide else backend.adjoint(self.M) @ z


class Projection(NamedTuple):
    """`Shortest` for a tall matrix with a few well-conditioned null vectors N: x - N·N⁺x.

    A target then costs n·d operations for d such vectors, where M⁺ costs n².
    """

    problem: Problem
    #: (B, n, d): N, and N with a zero for the intercept, which the norm leaves out.
    vectors: Array
    slopes: Array
    #: (B, d, d): the inverse Gram matrix of `slopes`.
    inverse: Array

    @classmethod
    def of(cls, problem: Problem, vectors: Array) -> "Projection | None":
        """Each vector has a 1 for its dependent column, or is zero. None unless they suit."""
        backend, (_, n, nullity) = problem.backend, vectors.shape
        if n < _COLUMNS_A_NULL_VECTOR * nullity:
            return None
        slopes = vectors
        if problem.intercept:
            slopes = backend.where(backend.arange(n)[:, None] > 0, vectors, 0.0)
        gram = backend.adjoint(slopes) @ slopes
        squares = backend.diagonal(gram)
        if backend.flags(~(squares <= _LONGEST_NULL_VECTOR**2))[0]:
            return None
        root = inverse_cholesky(backend, gram, squares > 0)
        return cls(problem, vectors, slopes, root @ backend.adjoint(root))

    def _project(self, x: Array, along: Array, against: Array) -> Array:
        for _ in range(2):  # the second pass repairs the first one's κ²u
            x = x - along @ (self.inverse @ (self.problem.backend.adjoint(against) @ x))
        return x

    def apply(self, basic: Array) -> Array:
        return self._project(basic, self.vectors, self.slopes)

    def apply_adjoint(self, c: Array) -> Array:
        return self._project(c, self.slopes, self.vectors)


class MinimumNorm(NamedTuple):
    #: Finds one least-squares solution: over all columns if tall, over the pivots if wide.
    factor: Factor
    shortest: Shortest | Projection
    pivots: Pivots
    #: M for naming the dependent columns, and the error of M for solving.
    significant: Array
    alias_error: Array
    #: See `Geometry`.
    unexplained: Array
    cond: Array
    #: What was cut is more than rounding, so the shortest solution fits differently.
    truncated: bool
    method: str = "svd"
    deficient: bool = True

    @property
    def _is_wide(self) -> bool:
        return self.shortest.problem.is_wide

    @property
    def rank(self) -> Array:
        return counts(self.factor.problem.backend, self.pivots.active)

    def solve(self, targets: Columns | None, linear: Array, policy: Policy) -> Answer:
        problem, backend = self.shortest.problem, self.shortest.problem.backend
        if linear is not None:
            linear = self.shortest.apply_adjoint(backend.cast(linear, problem.dtype))
        return self._spread(targets, tall.Tall(self.factor).solve(targets, linear, policy))

    def finish(self, rhs: RightHandSide, now: Iterate, policy: Policy) -> Answer:
        return self._spread(rhs.targets, tall.Tall(self.factor).finish(rhs, now, policy))

    def _spread(self, targets: Columns | None, basic: Answer) -> Answer:
        problem, backend = self.shortest.problem, self.shortest.problem.backend
        x = self.shortest.apply(basic.x)
        x = x + 0 * basic.x[:, :1, :]  # a spoilt target is NaN even at rank zero
        if basic.error is None:
            return basic._replace(x=x)
        # Relative errors of z and of M are relative to the terms, which may cancel in x.
        # One factor brings all their squares into range.
        scale = or_one(backend, backend.xp.max(abs(basic.x), axis=1, keepdims=True))
        terms = size = backend.norms(basic.x / scale)
        if problem.intercept:
            terms = size + abs(self.significant[:, :1, 1:]) @ abs(x[:, 1:, :]) / scale
        if isinstance(self.shortest, Shortest) and self._is_wide:
            # With no choice of well-separated columns, M itself can be ill-conditioned.
            terms = terms + backend.norms(self.shortest.sensitivity(x) / scale)
        inherited = basic.error * size + (self.alias_error + 2 * problem.eps) * terms
        answer = basic._replace(x=x, error=inherited / or_one(backend, backend.norms(x / scale)))
        if self.truncated and targets is not None:
            return self._refit(targets, answer)
        if answer.level is None or self._is_wide or problem.rounding <= problem.eps:
            return answer
        # At a rounded shift, a null vector of rounded columns is null only to their precision.
        moved = x - basic.x
        moved = moved[:, :1, :] + coordinates.caller_offsets(problem) @ moved
        return answer._replace(level=answer.level + moved)

    def _refit(self, targets: Columns, answer: Answer) -> Answer:
        """The residual sum and the level of x itself, on the rows as they were given."""
        problem, backend = self.shortest.problem, self.shortest.problem.backend
        rhs, units = coordinates.right_hand_side(problem, targets), coordinates.units(problem)
        z = answer.x if units is None else answer.x / units
        z, level = z if rhs.scale is None else z * rhs.scale, None
        if problem.intercept:
            level = z[:, :1, :] + problem.matrix.shift @ z[:, 1:, :]
            z = stack(backend, [level - rhs.level, z[:, 1:, :]], 1)
        fitted = to_caller(
            problem, rhs, Answer(z, rss=sums.gradient(problem, rhs, z)[1], level=level)
        )
        return answer._replace(rss=fitted.rss, level=fitted.level)

    def geometry(self) -> Geometry:
        problem, inverse = self.shortest.problem, tall.Tall(self.factor).geometry().inverse
        backend, size = problem.backend, problem.largest_rank

        def padded(x: Array, axis: int) -> Array:
            shape = (*x.shape[:axis], size - x.shape[axis], *x.shape[axis + 1 :])
            return backend.xp.concat([x, backend.zeros(shape, x.dtype)], axis=axis)

        if self._is_wide:
            inverse = padded(self.pivots.selector(problem).mT @ inverse, 2)
        order = backend.cast(self.pivots.order, backend.index_dtype)[..., None]
        aliases = padded(self.significant, 1), padded(order, 1), self.unexplained
        return Geometry(inverse, coordinates.caller_offsets(problem), *aliases)

    def pseudo_inverse(self) -> Array:
        return self.shortest.apply(tall.Tall(self.factor).pseudo_inverse())


def exact_fit_policy(problem: Problem) -> Policy:
    """Dependent columns are fitted to the last digit of the working precision."""
    return Policy(problem.eps)


def fit_columns(factor: Factor, rhs: RightHandSide, x: Array) -> Iterate:
    """Refine a first fit of some columns by the independent ones."""
    problem = factor.problem
    return refine.refine(factor, rhs, exact_fit_policy(problem), Iterate(x, eps=problem.eps))
