"""The rank-revealing rung for tall matrices."""

from dataclasses import dataclass, replace

from ..backends import Array
from . import cholesky, pivoting
from .design import Block, Columns, Design, Sums
from .groups import counts, split
from .householder import Triangle, from_triangle, scaled_norm
from .members import take_rows
from .minimum_norm import Combinations, DeficientFactor, combinations
from .pivoting import Pivots
from .protocol import Factor, Options
from .refinement import Seed
from .small import inverse_root, norm, or_one
from .spectrum import Spectrum, decompose, qr_noise, tall_spectrum
from .tall import TallFactor, column_lengths, cutoff, tall_factor, uncentred_lengths


@dataclass(slots=True)
class Basis:
    """A factorisation of independent columns, and a null vector for each of the others."""

    factor: TallFactor
    pivots: Pivots
    #: (B, n, d): the unit vector of each dependent column, padded with zeros.
    dependents: Array
    nulls: Combinations


def _basis(factor: TallFactor, pivots: Pivots, gram: Array) -> Basis:
    design, root = factor.root.design, factor.root.matrix
    backend, xp = design.backend, design.backend.xp
    most = max(design.columns - int(xp.min(factor.rank)), 1)
    order = xp.argsort(counts(design, factor.keep)[..., 0], axis=1, stable=True)[:, None, :most]
    dependents = (backend.arange(design.columns)[:, None] == order) & ~factor.keep
    dependents = backend.cast(dependents, design.dtype)
    # Refinement moves only the independent coefficients, so it turns these into null vectors.
    guess = dependents - root @ (backend.adjoint(root) @ (gram @ dependents))
    nothing = backend.zeros((1, 1, most), design.real_dtype)
    return Basis(
        factor, pivots, dependents, combinations(factor, gram, Seed(None, None, nothing, guess))
    )


def deficient_factor(design: Design, basis: Basis, basic: TallFactor, cond: Array) -> Factor:
    backend, xp, pivots = design.backend, design.backend.xp, basis.pivots
    selector = backend.cast(pivots.selector(design), design.dtype)
    dependents = basis.dependents if design.units is None else basis.dependents / design.units

    def aliases(nulls: Array) -> Array:
        rows = xp.where(pivots.active, take_rows(backend, nulls, pivots.order), 0.0)
        return selector - rows @ dependents.mT

    error = xp.max(basis.nulls.error, axis=2, keepdims=True)
    solving, naming = aliases(basis.nulls.coefficients), aliases(basis.nulls.significant)
    return DeficientFactor(design, basic, pivots, solving, naming, error, cond)


def basis_from_gram(design: Design, gram: Array, seed: Seed | None) -> tuple[Basis, Array]:
    """Guess the dependent columns from the Gram matrix, and tell where the rows confirm it.

    Exact dependence among otherwise well-conditioned columns is the usual kind. It needs no QR.
    """
    backend, xp = design.backend, design.backend.xp
    full = cholesky.penalised(design, gram)
    pivots = pivoting.from_gram(design, full, design.eps**0.6)
    factor = cholesky.from_gram(design, gram, seed, design.dtype, pivots.keep(design))
    basis = _basis(factor, pivots, full)
    limit = cutoff(design, None) * xp.where(factor.top > 1, factor.top, 1.0)
    null = basis.nulls.miss <= limit * basis.nulls.size
    if design.penalty is not None:
        null = null & (design.penalty[:, -1:, :] == 0)
    if design.weighted:
        null = null & _null_without_weights(design, basis.nulls.working, limit)
    clear = (cholesky.contraction(factor) < design.eps**0.4) & (factor.cond * limit < 0.5)
    confirmed = (clear | (factor.rank == 0)) & xp.all(null, axis=2, keepdims=True)
    return basis, confirmed & (factor.rank < design.columns)


def _null_without_weights(design: Design, vectors: Array, limit: Array) -> Array:
    backend, plain = design.backend, design.unweighted()

    def step(block: Block) -> Sums:
        matrix = block.weighted(block.matrix())
        return backend.squares(matrix @ block.pick(vectors)), backend.squares(matrix).mT

    misses, squares = plain.sweep(step, scratch=vectors.shape[2])
    terms = uncentred_lengths(design, backend.xp.sqrt(squares)) * design.unshifted(vectors)
    return misses <= limit * limit * backend.squares(terms)


def cond_of_row_space(design: Design, basis: Basis) -> Array:
    """An estimate of σ₁/σ_r: the inverse root, cleared of its part along the null vectors."""
    backend, factor = design.backend, basis.factor
    lengths = or_one(backend, factor.root.lengths)
    nulls = lengths * basis.nulls.working
    used = backend.squares(nulls).mT > 0
    nulls = nulls @ inverse_root(backend, backend.gram(nulls), used)
    root = lengths * factor.root.matrix
    cond = factor.top * norm(backend, root - nulls @ (backend.adjoint(nulls) @ root))
    return backend.xp.where(factor.rank > 0, cond, 1.0)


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
        basis = _basis(factor, pivots, backend.gram(triangle.R))
        return deficient_factor(design, basis, basic or factor, found.cond(design))

    found = tall_spectrum(design, triangle, options.rcond)
    return split(~found.real, cut, whole, design, triangle, seed, found)
