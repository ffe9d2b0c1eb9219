"""Least squares by the pseudo-inverse."""

from ..backends import SINGLE, Array
from . import coordinates
from .batching import stack
from .cholesky_qr import Orthogonalised
from .factor import Factor, Start
from .norms import diagonal_matrix
from .passes import Block
from .problem import Problem, RightHandSide
from .qr import Triangle, factor_triangle
from .sums import project

#: The normal equations cost κ²u. Up to κ = 6, or a 64th of the input's rounding, it does not show.
_HARMLESS_COND, _HARMLESS_SHARE = 6.0, 1 / 64


def pinv(problem: Problem, rhs: RightHandSide) -> tuple[Start, Triangle]:
    """Form A⁺ = R⁻¹Qᴴ, where [√W·A; √λ] = QR, and solve by one product: x = A⁺b + A⁺A⁺ᴴc.

    For independent columns this is the Moore-Penrose pseudo-inverse (AᴴA)⁻¹Aᴴ, without the squared
    condition number. Its columns for the ridge's rows meet targets of zero, and so matter only to
    the linear term c. The cost is about 8mn² operations and a copy of A.
    """
    backend, rows = problem.backend, Block(problem).weighted_matrix()
    squares = backend.squares(rows).mT
    if problem.penalty is not None:
        ridge_rows = diagonal_matrix(backend, backend.xp.sqrt(problem.penalty), problem.dtype)
        rows = stack(backend, [rows, ridge_rows], 1)
    Q, R = backend.qr(rows)
    inverse = backend.invert_upper(R)
    pseudo_inverse = backend.adjoint(Q @ backend.adjoint(inverse))

    triangle = Triangle(R, None, squares)
    factor = factor_triangle(problem, "pinv", inverse, triangle)
    factor = factor._replace(pseudo_inverse=pseudo_inverse)
    rhs = project(problem, rhs, problem.dtype)
    return Start(factor, rhs, apply(factor, rhs)), triangle


def by_cholesky_qr(first: Start, found: Orthogonalised) -> Start:
    """The same where Q and R come from Gram matrices, at a cost of 3mn² or 5mn² operations."""
    factor, problem = first.factor, first.factor.problem
    if found.twice or problem.is_dual:  # the Gram matrix no longer stands for the factor
        parts = found.inverse, factor.squares, factor.sigma_max
        factor = Factor.of(problem, "pinv", *parts, lengths=factor.lengths)
    factor = factor._replace(method="pinv", pseudo_inverse=found.pseudo_inverse())
    return Start(factor, first.rhs, apply(factor, first.rhs))


def apply(factor: Factor, rhs: RightHandSide) -> Array:
    """A⁺b + A⁺A⁺ᴴc."""
    problem, inverse, x = factor.problem, factor.pseudo_inverse, 0.0
    product = problem.backend.product
    if rhs.targets is not None:
        block = Block(problem)
        x = product(inverse[:, :, : problem.rows], block.weighted(block.read(rhs.targets)))
    if rhs.linear is not None:
        x = x + product(inverse, product(problem.backend.adjoint(inverse), rhs.linear))
    return x


def from_factor(factor: Factor) -> Array:
    """A⁺ in the caller's units from any method's factor, for A without weights, ridge or ones."""
    problem, found = factor.problem, factor.pseudo_inverse
    if found is None:
        spare_digits = min(problem.rounding, SINGLE) / problem.eps
        harmless = max(_HARMLESS_COND, (_HARMLESS_SHARE * spare_digits) ** 0.5)
        twice = factor.gram is None or problem.backend.flags(factor.inverse_norm > harmless)[0]
        found = Orthogonalised.of(factor, twice=twice).pseudo_inverse()
    return coordinates.rescaled(problem, found)
