"""Null vectors of a tall matrix, refined against its rows."""

from typing import NamedTuple

from ...backends import Array
from .. import coordinates, rank_rule
from ..batching import take_rows
from ..cholesky import inverse_cholesky
from ..factor import Factor
from ..host import Bound, Test
from ..norms import or_one, two_norm
from ..passes import Block, Sums, sweep
from ..problem import Problem, RightHandSide
from ..refine import Iterate
from ..tolerances import constant_spread
from .minimum_norm import MinimumNorm, Projection, Shortest, combinations, fit_columns
from .pivoting import Pivots

#: Values that differ at all do so by eps/2 or more. A spread well under that is our own rounding.
_CONSTANT_ULPS = 1 / 8


class NullVectors(NamedTuple):
    """A factorisation of independent columns, and a null vector for each of the others."""

    factor: Factor
    pivots: Pivots
    gram: Array
    #: (B, n, d): the unit vector of each dependent column, padded with zeros.
    dependents: Array
    #: Refinement moves only the independent coefficients, so each vector keeps its own column.
    vectors: Iterate
    #: (B, n, 1): blank columns, which get no vector: the shortest solution is zero there already.
    blank: Array = None

    @classmethod
    def of(
        cls, factor: Factor, pivots: Pivots, gram: Array, nullity: int, blank: Array = None
    ) -> "NullVectors":
        """`nullity` is the largest in the batch, without the blank columns."""
        problem, backend, xp = factor.problem, factor.problem.backend, factor.problem.backend.xp
        settled = pivots.keep if blank is None else pivots.keep | blank
        order = xp.argsort(backend.cast(settled[..., 0], backend.index_dtype), axis=1, stable=True)
        order = order[:, None, : max(nullity, 1)]
        dependents = (backend.arange(problem.columns)[:, None] == order) & ~settled
        dependents = backend.cast(dependents, problem.dtype)
        x = dependents - factor.solve(gram @ dependents)
        return cls(factor, pivots, gram, dependents, fit_columns(factor, RightHandSide(), x), blank)

    def solver(
        self, problem: Problem, basic: Factor, cond: Array, *, truncated: bool
    ) -> MinimumNorm:
        """`basic` finds one least-squares solution of `problem`."""
        backend, xp, pivots = problem.backend, problem.backend.xp, self.pivots
        selector, units = pivots.selector(problem), coordinates.units(problem)
        dependents = self.dependents if units is None else self.dependents / units
        if self.blank is not None and problem.intercept:  # each is its shift times the ones
            constants = backend.where(self.blank.mT, coordinates.caller_offsets(problem), 0.0)
            selector = selector + selector[:, :, :1] * constants

        def aliases(vectors: Array) -> Array:
            rows = xp.where(pivots.active, take_rows(backend, vectors, pivots.order), 0.0)
            return selector - rows @ dependents.mT

        found = combinations(self.factor, self.gram, RightHandSide(), self.vectors)
        vectors = found.coefficients
        vectors = vectors if units is None else vectors * backend.sum(dependents)
        shortest = Projection.of(problem, vectors) or (
            Shortest.of(problem, aliases(found.coefficients), pivots.active)
        )
        misfit = backend.real(self.dependents) @ backend.batched(self.vectors.estimate.rss).mT
        shares = unexplained(problem, misfit, backend.diagonal(self.gram), self.gram[:, :, :1])
        naming = aliases(found.significant), found.error, shares
        return MinimumNorm(basic, shortest, pivots, *naming, cond, truncated)

    def are_null(self) -> Test:
        """That ‖Av‖ is under the cut-off for every vector, both with and without the weights."""
        problem, x = self.factor.problem, self.vectors.x
        backend, xp = problem.backend, problem.backend.xp
        terms = rank_rule.cutoffs(problem, self.factor.sigma_max) * coordinates.unshifted(
            problem, x
        )

        def excess(squares: Array, lengths: Array) -> Array:
            return squares - backend.squares(
                coordinates.uncentred_lengths(problem, lengths) * terms
            )

        def step(block: Block) -> Sums:
            matrix = block.weighted_matrix()
            return backend.squares(backend.matmul(matrix, block.pick(x))), backend.squares(
                matrix
            ).mT

        worst = excess(self.vectors.estimate.rss, self.factor.lengths)
        if problem.is_weighted:
            rss, squares = sweep(coordinates.without_weights(problem), step, scratch=x.shape[2])
            worst = xp.maximum(worst, excess(rss, xp.sqrt(squares)))
        return Bound(worst, 0.0)

    def cond(self) -> Array:
        """An estimate of σ₁/σᵣ: the inverse factor, cleared of its part along the null vectors."""
        factor, problem, backend = self.factor, self.factor.problem, self.factor.problem.backend
        lengths = or_one(backend, coordinates.uncentred_lengths(problem, factor.lengths))
        vectors = lengths * coordinates.unshifted(problem, self.vectors.x)
        present = backend.squares(vectors).mT > 0
        vectors = vectors @ inverse_cholesky(backend, backend.gram(vectors), present)
        inverse = lengths * coordinates.unshifted(problem, factor.inverse)
        inverse = inverse - vectors @ (backend.adjoint(vectors) @ inverse)
        cond = factor.cond / factor.uncentred_inverse_norm * two_norm(backend, inverse)
        return backend.xp.where(self.pivots.active[:, :1, :], cond, 1.0)


def unexplained(problem: Problem, rss: Array, about_shift: Array, along_ones: Array) -> Array:
    """(B, n, 1): each column's residual sum over its sum of squares about the mean, or 0 where it
    is constant. The last two arguments are the diagonal and the first column of the Gram matrix."""
    spread = about_shift
    if problem.intercept:
        spread = about_shift - abs(along_ones) ** 2 / about_shift[:, :1, :]
    uncentred = coordinates.uncentred_lengths(problem, problem.backend.xp.sqrt(about_shift))
    noise = (
        constant_spread(problem.eps) * about_shift + (_CONSTANT_ULPS * problem.eps * uncentred) ** 2
    )
    return problem.backend.xp.where(spread > noise, rss / spread, 0.0)
