"""The rank rule: singular values of the uncentred columns, scaled to unit length."""

import math
from dataclasses import dataclass

from ..backends import Array
from .cholesky import preconditioned_gram
from .design import Design
from .groups import counts
from .householder import Triangle, triangulate
from .members import stack
from .small import or_one
from .tall import rank_rule


@dataclass(slots=True)
class Spectrum:
    #: (B, p, 1), descending.
    values: Array
    #: (B, p, n): the right singular vectors, as rows.
    directions: Array
    #: (B, p, 1): which of them count.
    real: Array
    #: (B, n, 1): what the columns were divided by.
    lengths: Array

    def rank(self, design: Design) -> Array:
        return design.backend.xp.sum(counts(design, self.real), axis=1, keepdims=True)

    def cond(self, design: Design) -> Array:
        """Over the directions kept; 1 if there are none."""
        xp, top = design.backend.xp, or_one(design.backend, self.values[:, :1, :])
        return top / xp.min(xp.where(self.real, self.values, top), axis=1, keepdims=True)


def qr_noise(design: Design) -> float:
    """How far Householder's own rounding can lift a null singular value, relative to σ₁."""
    return 64 * math.sqrt(design.rows) * design.eps


def decompose(design: Design, matrix: Array, rcond: float | None) -> tuple[Array, Spectrum]:
    """The left singular vectors and the spectrum of a matrix in working coordinates."""
    backend, xp = design.backend, design.backend.xp
    if design.intercept:
        ones = matrix[:, :, :1]
        matrix = stack(backend, [ones, matrix[:, :, 1:] + ones * design.rank_shift], 2)
    limit, stretch = rank_rule(design, rcond)
    lengths = (or_one(backend, xp.sqrt(backend.squares(matrix))).mT * stretch).mT
    U, values, directions = backend.svd(matrix / lengths)
    values = values[..., None]
    real = values > limit * values[:, :1, :]
    return U, Spectrum(values, directions, real, lengths.mT)


def reveal(design: Design, triangle: Triangle, rcond: float | None) -> Spectrum:
    """The spectrum from R, with its doubtful values measured again on the rows themselves."""
    backend, xp = design.backend, design.backend.xp
    _, found = decompose(design, triangle.R, rcond)
    top = or_one(backend, found.values[:, :1, :])
    if not backend.flags(found.real & (found.values < qr_noise(design) * top))[0]:
        return found
    # A·V/σ has entries of modest size, so its Gram matrix resolves even the smallest ‖Av‖.
    sizes = xp.maximum(found.values, 16 * design.eps * top)
    basis = design.shifted(backend.adjoint(found.directions / sizes) / found.lengths)
    stretch, axes = backend.eigh(preconditioned_gram(design, basis))
    stretch = xp.sqrt(xp.where(stretch > 0, stretch, 0.0))[..., None]
    _, values, directions = backend.svd(
        (stretch * backend.adjoint(axes)) @ (sizes * found.directions)
    )
    values = values[..., None]
    return Spectrum(values, directions, values > rank_rule(design, rcond)[0] * top, found.lengths)


def with_stiff_weights(design: Design, weighted: Spectrum, plain: Spectrum) -> Spectrum:
    """A weight is not input rounding: a direction is null only if it is so without weights too.

    The weighted values stay, so that `cond` describes the problem that is solved.
    """
    xp = design.backend.xp
    hidden = plain.rank(design) > weighted.rank(design)
    directions = xp.where(hidden, plain.directions, weighted.directions)
    lengths = xp.where(hidden, plain.lengths, weighted.lengths)
    return Spectrum(weighted.values, directions, weighted.real | plain.real, lengths)


def tall_spectrum(design: Design, triangle: Triangle, rcond: float | None) -> Spectrum:
    found = reveal(design, triangle, rcond)
    if not design.weighted or rcond is not None or not design.backend.flags(~found.real)[0]:
        return found
    plain = design.unweighted()
    return with_stiff_weights(design, found, reveal(plain, triangulate(plain, None), None))
