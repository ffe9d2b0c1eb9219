"""Householder QR over row blocks (TSQR). Q is formed only for the pseudo-inverse."""

from dataclasses import dataclass

from ..backends import Array, Backend
from .design import Block, Columns, Design, Sums
from .members import spread, stack, take_rows
from .refinement import Seed
from .small import diagonal_matrix, norm, or_one
from .tall import TallFactor, column_lengths, tall_factor


@dataclass(slots=True)
class Triangle:
    """R and Qᴴb of the weighted, penalised problem."""

    R: Array
    projected: Array
    #: The squared lengths of the weighted columns, without the ridge.
    squares: Array


def reduce_rows(backend: Backend, matrix: Array, targets: Array, *, graded: bool = False) -> Sums:
    """R, Qᴴb, and the squared length of the part of b outside Q's span.

    `graded` rows differ widely in size. Taking the largest first keeps the small ones' digits.
    """
    xp, n, k = backend.xp, matrix.shape[2], targets.shape[2]
    if graded:
        order = xp.argsort(-backend.squares(matrix, axis=-1)[..., 0], axis=1)
        count = max(matrix.shape[0], targets.shape[0])
        order = spread(backend, order, count)
        matrix, targets = take_rows(backend, matrix, order), take_rows(backend, targets, order)
    if k > n:  # reflecting the targets against each other would cost k² a row
        Q, R = backend.qr(matrix)
        projected = backend.adjoint(Q) @ targets
        return R, projected, backend.squares(targets - Q @ projected)
    both = backend.triangle(stack(backend, [matrix, targets], 2) if k else matrix)
    edge = min(n, both.shape[1])
    return both[:, :edge, :n], both[:, :edge, n:], backend.squares(both[:, edge:, n:])


def merge_rows(backend: Backend, upper: Sums, lower: Sums, *, graded: bool = False) -> Sums:
    """Reduce two results of `reduce_rows` to one."""
    matrix, targets = (stack(backend, [upper[i], lower[i]], 1) for i in (0, 1))
    R, projected, outside = reduce_rows(backend, matrix, targets, graded=graded)
    return R, projected, outside + upper[2] + lower[2]


def _diagonal_rows(design: Design, entries: Array, k: int) -> Sums:
    backend = design.backend
    rows = diagonal_matrix(backend, entries, design.dtype)
    return rows, backend.zeros((1, rows.shape[1], k), design.dtype), 0.0


def reduce_blocks(design: Design, targets: Columns | None) -> Sums:
    """`reduce_rows` over all the weighted rows."""
    backend, xp = design.backend, design.backend.xp
    k = 0 if targets is None else targets.width
    graded = design.weighted

    def step(block: Block) -> Sums:
        matrix = block.weighted_matrix()
        values = matrix[:, :, :0] if targets is None else block.weighted(block.read(targets))
        # LAPACK must not see a NaN. The residual pass brings it back to its own target.
        return reduce_rows(
            backend, matrix, xp.where(xp.isfinite(values), values, 0.0), graded=graded
        )

    def combine(upper: Sums, lower: Sums) -> Sums:
        return merge_rows(backend, upper, lower, graded=graded)

    n, count = design.columns, design.differing(targets)
    return design.sweep(step, combine=combine, scratch=2 * (n + k), count=count, least_rows=6 * n)


def triangulate(design: Design, seed: Seed | None) -> Triangle:
    backend, xp = design.backend, design.backend.xp
    reduced = reduce_blocks(design, None if seed is None else seed.targets)
    squares = backend.squares(reduced[0]).mT
    if design.penalty is not None:
        ridge = _diagonal_rows(design, xp.sqrt(design.penalty), reduced[1].shape[2])
        reduced = merge_rows(backend, reduced, ridge, graded=True)
    return Triangle(reduced[0], reduced[1], squares)


def scaled_norm(design: Design, triangle: Triangle) -> Array:
    lengths = or_one(design.backend, column_lengths(design, triangle.squares))
    return norm(design.backend, triangle.R / lengths.mT)


def from_triangle(
    design: Design, triangle: Triangle, seed: Seed | None, keep: Array = None
) -> TallFactor:
    """The factorisation of the kept columns, with a first solution by back-substitution."""
    backend, xp = design.backend, design.backend.xp
    R, projected = triangle.R, triangle.projected
    if keep is not None:  # a unit row in place of each dropped column holds it at zero
        pins = _diagonal_rows(design, ~keep, projected.shape[2])
        kept = xp.where(keep.mT, R, 0.0), projected, 0.0
        R, projected, _ = merge_rows(backend, kept, pins, graded=True)
    root = backend.invert_upper(R)
    root = root if keep is None else xp.where(keep & keep.mT, root, 0.0)
    factor = tall_factor(design, root, triangle.squares, scaled_norm(design, triangle), "qr")
    factor.keep = keep
    if seed is not None:
        guess = backend.solve_triangular(R, projected, lower=False)
        guess = guess if keep is None else xp.where(keep, guess, 0.0)
        factor.seed = Seed(seed.targets, seed.moments, seed.squares, guess)
    return factor


def with_left_inverse(design: Design) -> tuple[TallFactor, Triangle]:
    """The factorisation that forms the pseudo-inverse R⁻¹Qᴴ, and solves by applying it."""
    backend, block = design.backend, design.whole()
    matrix = block.weighted_matrix()
    squares = backend.squares(matrix).mT
    if design.penalty is not None:
        ridge = _diagonal_rows(design, backend.xp.sqrt(design.penalty), 0)[0]
        matrix = stack(backend, [matrix, ridge], 1)
    Q, R = backend.qr(matrix)
    triangle = Triangle(R, R[:, :, :0], squares)
    factor = from_triangle(design, triangle, None)
    factor.method = "pinv"
    factor.left_inverse = backend.solve_triangular(
        R, backend.adjoint(Q[:, : design.rows, :]), lower=False
    )
    return factor, triangle
