"""The fits of a few ridges from float32 products, for cross-validation on a card with slow float64.

A first pass gives a rough solution x₀ for the least ridge, and a basis Z in which the rows
Q = √W·XZ are nearly orthonormal. A second gives QᵀQ and Qᵀr, for the residuals r of x₀. Every other
fit is x₀ + Zd, where d takes one Cholesky factorisation. All ridges share the same rounded sums,
so the differences between their errors are more accurate than the errors themselves.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...backends import SINGLE, Array
from ...solvers import (
    Block,
    Columns,
    Problem,
    SingleProducts,
    Sums,
    basis_rounding,
    rough_solution,
    sweep,
    whitens_in_single,
)
from .ridge_grid import TOLERANCE, Grid, runs

#: This many Cholesky factorisations and inversions cost about one eigendecomposition.
MOST_RIDGES = 32
#: If QᵀQ plus the least penalty is this near the identity, its eigenvalues are over a tenth.
_FROM_IDENTITY = 0.9


class Whitened(NamedTuple):
    problem: Problem
    #: (1, 1, 1): the least ridge.
    least: Array
    #: In float32: Z, (B, n, n), and x₀, (B, n, k).
    basis: Array
    start: Array
    #: For a ridge of 1, whose penalties are the diagonal P: ZᵀPZ and ZᵀPx₀.
    penalty: Array
    pull: Array
    #: (B, n, 1) and (B, 1, k): the length of the rounding in each column of Q, and of √W·r.
    rounding: Array
    noise: Array

    @classmethod
    def of(cls, grid: Grid, problem: Problem, targets: Columns, ridges: Array) -> "Whitened | None":
        """For a float32 result. None where float32 products would not pay, or cannot serve."""
        backend, xp = problem.backend, problem.backend.xp
        shares_rows = problem.distinct() < problem.batch  # each member would factor them again
        if shares_rows or not (targets.width and whitens_in_single(problem, targets.width)):
            return None
        least = xp.min(ridges, axis=2, keepdims=True)
        ridged = problem.with_ridge(least * grid.penalised(problem) if grid.free.size else least)
        if (rough := rough_solution(ridged, targets)) is None:
            return None
        factor, rhs, x = rough
        basis, start = (backend.cast(each, factor.dtype) for each in (factor.inverse, x))
        Z, x = (backend.cast(each, problem.dtype) for each in (basis, start))
        penalised = (ridged.penalty / least * Z).mT
        rounding = basis_rounding(Z, factor.squares)
        noise = SINGLE * xp.sqrt(factor.squares.mT @ (x * x) + rhs.squares)
        return cls(problem, least, basis, start, penalised @ Z, penalised @ x, rounding, noise)

    def rows(self, block: Block, targets: Columns) -> tuple[Array, Array]:
        """Before weighting: a block of Q in float32, and of r in working precision."""
        backend = self.problem.backend
        matrix = backend.operand(block.matrix(self.basis.dtype))
        basis = matrix.times(block.pick(self.basis))
        return basis, block.read(targets) - matrix.times(block.pick(self.start))

    def sums(self, problem: Problem, targets: Columns) -> Sums:
        """QᵀQ, Qᵀr and rᵀr over some of the rows."""
        backend, products = problem.backend, SingleProducts(problem.backend)

        def step(block: Block) -> Sums:
            Q, r = (block.weighted(x, in_place=True) for x in self.rows(block, targets))
            return products.gram(Q), products.cross(Q, r), backend.squares(r)

        scratch = 2 * problem.columns + 6 * targets.width
        return sweep(problem, step, scratch=scratch, dtype=self.basis.dtype)

    def changes(self, gram: Array, moments: Array, ridges: Array) -> tuple[Array, Array]:
        """For the rows that have these sums, and (1, 1, L) ridges: the inverse factors,
        (B, L, n, n), and d, (B, L, n, k)."""
        backend, xp = self.problem.backend, self.problem.backend.xp
        ridges = xp.reshape(ridges, (1, -1, 1, 1))
        penalised = gram[:, None, ...] + ridges * self.penalty[:, None, ...]
        inverse = backend.inverse_cholesky(xp.reshape(penalised, (-1, *gram.shape[1:])))
        inverse = xp.reshape(inverse, penalised.shape)
        gradient = moments[:, None, ...] - ridges * self.pull[:, None, ...]
        return inverse, inverse @ (inverse.mT @ gradient)

    def by_runs(self, work: Callable[[Array], Sums], ridges: Array) -> Sums:
        """`work` on a few ridges at a time. Its results have them along their second axis."""
        batch, n, k = self.start.shape
        found = [work(ridges[..., run]) for run in runs(ridges.shape[2], 2 * batch * n * (n + k))]
        xp = self.problem.backend.xp
        return tuple(xp.concat(list(each), axis=1) for each in zip(*found, strict=True))

    def norms(self, scales: Array, d: Array) -> Array:
        """(B, L, k): the lengths of (B, L, n, k) vectors, times (B, n, 1) scales."""
        return self.problem.backend.xp.linalg.vector_norm(scales[:, None, ...] * d, axis=2)

    def vouches(self, gram: Array, errors: Array, uncertainty: Array) -> bool:
        """For these held-out errors, given the QᵀQ of all rows. The first Gram matrix's rounding
        may have hidden a small singular value, which would show there."""
        backend, xp = self.problem.backend, self.problem.backend.xp
        excess = gram + self.least * self.penalty - backend.eye(gram.shape[2], gram.dtype)
        orthonormal = backend.frobenius(excess) <= _FROM_IDENTITY
        accurate = (uncertainty <= TOLERANCE[False] * errors) & xp.isfinite(errors)
        return not any(backend.flags(~orthonormal, ~accurate))
