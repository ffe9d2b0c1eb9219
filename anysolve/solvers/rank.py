"""The rank-revealing rung for tall matrices."""

from dataclasses import replace

from ..backends import Array
from . import cholesky, pivoting
from .design import Columns, Design
from .groups import split
from .householder import Triangle, from_triangle, scaled_norm
from .null_space import deficient_factor, null_vectors
from .protocol import Factor, Options
from .refinement import Seed
from .small import or_one
from .spectrum import Spectrum, decompose, qr_noise, tall_spectrum
from .tall import TallFactor, column_lengths, tall_factor


def _singular_factor(
    design: Design, triangle: Triangle, seed: Seed | None, real: Array
) -> tuple[TallFactor, Array]:
    """The factorisation V/σ over the directions kept, and their left singular vectors."""
    backend, xp = design.backend, design.backend.xp
    U, found = decompose(design, triangle.R, None)
    U = xp.where(real.mT, U, 0.0)
    inverted = xp.where(real, found.directions / or_one(backend, found.values), 0.0)
    root = design.shifted(backend.adjoint(inverted) / found.lengths)
    factor = tall_factor(design, root, triangle.squares, scaled_norm(design, triangle), "svd")
    if seed is not None:
        factor.seed = replace(seed, guess=root @ (backend.adjoint(U) @ triangle.projected))
    return factor, U


def steady(factor: TallFactor) -> TallFactor:
    """Polish a factor so ill-conditioned that Householder's noise would stall refinement."""
    design = factor.root.design
    amplification = factor.root.amplification
    shaky = (amplification * qr_noise(design) > 1) & (amplification * design.eps < 0.25)
    return cholesky.polish(factor)[0] if design.backend.flags(shaky)[0] else factor


def from_spectrum(
    design: Design, triangle: Triangle, seed: Seed | None, options: Options
) -> Factor:
    """Decide each member's rank, and factor what is left."""
    backend = design.backend
    by_svd = options.method == "svd"

    def whole(design: Design, triangle: Triangle, seed: Seed | None, found: Spectrum) -> Factor:
        if by_svd:
            factor = _singular_factor(design, triangle, seed, found.real)[0]
        else:
            factor = from_triangle(design, triangle, seed)
        method = factor.method
        return replace(steady(factor), cond=found.cond(design), method=method)

    def cut(design: Design, triangle: Triangle, seed: Seed | None, found: Spectrum) -> Factor:
        pivots = pivoting.from_spectrum(design, found, column_lengths(design, triangle.squares))
        source, basic = design, None
        if by_svd or options.rcond is not None:
            basic, U = _singular_factor(design, triangle, seed, found.real)
        if options.rcond is not None:  # the columns are dependent only in the truncated matrix
            kept = U @ (backend.adjoint(U) @ triangle.R)
            scale = design.matrix.scale
            matrix = Columns(kept if scale is None else kept / scale, scale=scale)
            source = replace(design, matrix=matrix, weights=None, penalty=None, masked=False)
            triangle = Triangle(kept, triangle.projected, backend.squares(kept).mT)
        factor = steady(from_triangle(source, triangle, seed, pivots.keep(design)))
        nulls = null_vectors(factor, pivots, backend.gram(triangle.R))
        return deficient_factor(design, nulls, basic or factor, found.cond(design))

    found = tall_spectrum(design, triangle, options.rcond)
    return split(~found.real, cut, whole, design, triangle, seed, found)
