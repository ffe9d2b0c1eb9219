"""Reduce rows to a triangle that stands for them, as accurately as Householder QR does."""

import math

from . import cholesky
from .design import Columns, Design, Sums
from .householder import reduce_blocks
from .protocol import Request
from .refinement import refine
from .screening import screen, screen_targets, suspicious


def condense(design: Design, targets: Columns) -> tuple[Sums, bool]:
    """R, Qᴴb and the residual sum of squares of shifted columns; and whether QR was needed."""
    if design.rows >= 2 * design.columns and (reduced := _by_cholesky(design, targets)):
        return reduced, False
    screen(design, propagate=False)
    screen_targets(design, targets, propagate=False)
    return reduce_blocks(design, targets), True


def _by_cholesky(design: Design, targets: Columns) -> Sums | None:
    """For well-conditioned rows: R from the Gram matrix, and Qᴴb as R times the refined solution.

    An error of κ²u in RᴴR then only re-weighs this solution against those of other rows, which
    differ from it by their sampling noise. Where that would cost more than Householder's κu, or
    would show in the standard errors, a second Gram pass makes R exact.
    """
    backend, xp = design.backend, design.backend.xp
    gram, seed = cholesky.normal_equations(design, targets, design.dtype)
    assert seed is not None
    factor = cholesky.from_gram(design, gram, seed, design.dtype)
    odd_targets = suspicious(design, seed.squares) & (seed.squares != 0)
    ill = ~(cholesky.contraction(factor) < design.eps**0.4)
    if any(backend.flags(ill, suspicious(design, factor.squares), odd_targets)):
        return None
    solution, _ = refine(factor.root, seed, Request(targets, design.eps))
    R = backend.adjoint(backend.cholesky(gram))
    magnified = factor.root.amplification**2
    noisy = magnified * xp.sqrt(solution.rss) > math.sqrt(design.rows) * solution.size
    coarse = cholesky.too_coarse(factor, design.dtype)
    if backend.flags(coarse | (noisy & (magnified > 16)))[0]:
        second = cholesky.preconditioned_gram(design, factor.root.matrix)
        R = backend.adjoint(backend.cholesky(second)) @ R
    return R, R @ solution.x, backend.stacked(solution.rss)
