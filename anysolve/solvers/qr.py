"""Least squares by Householder QR, taken over row blocks (TSQR) so that Q is never stored."""

from typing import NamedTuple

from ..backends import Array, Backend
from .batching import spread, stack, take_rows
from .factor import Factor, Start, column_lengths
from .norms import diagonal_matrix, or_one, two_norm
from .passes import Block, Sums, sweep
from .problem import Columns, Problem, RightHandSide
from .sums import project

#: Merging triangles is then at most a sixth of the work on a block.
_ROWS_A_COLUMN = 6


class Triangle(NamedTuple):
    """R and Qᴴb of the weighted, penalised problem."""

    R: Array
    projected: Array
    #: The squared lengths of the weighted columns, without the ridge.
    squares: Array


def qr(problem: Problem, rhs: RightHandSide, triangle: Triangle, keep: Array = None) -> Start:
    """Solve R x = Qᴴb + R⁻ᴴc, where [√W·A; √λ] = QR comes from `triangulate`.

    Q has orthonormal columns, so ‖b - Ax‖² = ‖Qᴴb - Rx‖² + a constant, and back-substitution makes
    the first term zero. A linear term c, which is all that the dual of a wide problem has, first
    takes a forward substitution with Rᴴ.

    The cost is 2mn² operations, and the error about κu + κ²u·‖r‖/‖b‖. Columns outside `keep` are
    held at zero.
    """
    backend, rhs = problem.backend, project(problem, rhs, problem.dtype)
    R, y, _ = triangle if keep is None else pinned(problem, triangle, keep)
    if rhs.linear is not None:
        forward = backend.solve_triangular(backend.adjoint(R), rhs.linear, lower=True)
        y = forward if rhs.targets is None else y + forward
    x = backend.solve_triangular(R, y, lower=False)
    x = x if keep is None else backend.where(keep, x, 0.0)
    return Start(factor_triangle(problem, "qr", backend.invert_upper(R), triangle, keep), rhs, x)


def triangulate(problem: Problem, targets: Columns | None) -> Triangle:
    """Reflect the rows, and then the ridge's, onto a triangle. The targets ride along."""
    backend, reduced = problem.backend, reduce_blocks(problem, targets)
    squares = backend.squares(reduced[0]).mT
    if problem.penalty is not None:
        ridge = _diagonal_rows(problem, backend.xp.sqrt(problem.penalty), reduced[1].shape[2])
        reduced = merge_rows(backend, reduced, ridge)
    return Triangle(reduced[0], reduced[1], squares)


def factor_triangle(
    problem: Problem, method: str, inverse: Array, triangle: Triangle, keep: Array = None
) -> Factor:
    backend, lengths = problem.backend, column_lengths(problem, triangle.squares)
    sigma_max = two_norm(backend, triangle.R / or_one(backend, lengths).mT)
    squares = triangle.squares
    return Factor.of(problem, method, inverse, squares, sigma_max, lengths=lengths, keep=keep)


def reduce_rows(backend: Backend, matrix: Array, targets: Array, *, graded: bool = False) -> Sums:
    """R, Qᴴb, and the squared length of the part of b outside Q's span.

    `graded` rows differ widely in size. Taking the largest first keeps the small ones' digits.
    """
    xp, n, k = backend.xp, matrix.shape[2], targets.shape[2]
    if graded:
        order = xp.argsort(-backend.squares(matrix, axis=-1)[..., 0], axis=1)
        order = spread(backend, order, max(matrix.shape[0], targets.shape[0]))
        matrix, targets = take_rows(backend, matrix, order), take_rows(backend, targets, order)
    if k > n:  # reflecting the targets against each other would cost k² a row
        Q, R = backend.qr(matrix)
        projected = backend.adjoint(Q) @ targets
        return R, projected, backend.squares(targets - Q @ projected)
    both = backend.triangle(stack(backend, [matrix, targets], 2) if k else matrix)
    edge = min(n, both.shape[1])
    return both[:, :edge, :n], both[:, :edge, n:], backend.squares(both[:, edge:, n:])


def merge_rows(backend: Backend, upper: Sums, lower: Sums, *, graded: bool = True) -> Sums:
    """Reduce two results of `reduce_rows` to one."""
    matrix, targets = (stack(backend, [upper[i], lower[i]], 1) for i in (0, 1))
    R, projected, rss = reduce_rows(backend, matrix, targets, graded=graded)
    return R, projected, rss + upper[2] + lower[2]


def reduce_blocks(problem: Problem, targets: Columns | None) -> Sums:
    """`reduce_rows` over all the weighted rows."""
    backend, xp, graded = problem.backend, problem.backend.xp, problem.is_weighted

    def step(block: Block) -> Sums:
        matrix = block.weighted_matrix()
        values = matrix[:, :, :0] if targets is None else block.weighted(block.read(targets))
        # A NaN would spread to the other targets. The scale of its own brings it back.
        values = xp.where(xp.isfinite(values), values, 0.0)
        return reduce_rows(backend, matrix, values, graded=graded)

    def combine(upper: Sums, lower: Sums) -> Sums:
        return merge_rows(backend, upper, lower, graded=graded)

    n, k = problem.columns, 0 if targets is None else targets.width
    batch, least = problem.distinct(targets), _ROWS_A_COLUMN * n
    return sweep(problem, step, combine=combine, scratch=2 * (n + k), batch=batch, least_rows=least)


def _diagonal_rows(problem: Problem, entries: Array, k: int) -> Sums:
    rows = diagonal_matrix(problem.backend, entries, problem.dtype)
    return rows, problem.backend.zeros((1, rows.shape[1], k), problem.dtype), 0.0


def pinned(problem: Problem, triangle: Triangle, keep: Array) -> Sums:
    """A unit row in place of each column that is not kept."""
    kept = problem.backend.xp.where(keep.mT, triangle.R, 0.0), triangle.projected, 0.0
    pins = _diagonal_rows(problem, ~keep, triangle.projected.shape[2])
    return merge_rows(problem.backend, kept, pins)
