"""Null vectors of a tall matrix, refined against its rows."""

from collections.abc import Callable
from dataclasses import dataclass

from ..backends import Array
from . import cholesky, pivoting
from .design import Block, Design, Sums
from .groups import counts, split
from .members import take_rows
from .minimum_norm import DeficientFactor, combinations
from .pivoting import Pivots
from .protocol import Factor, Options, Request
from .refinement import Iterate, Seed, settle
from .small import inner, inverse_root, norm, or_one
from .tall import TallFactor, cutoff, rank_rule, uncentred_lengths


@dataclass(slots=True)
class NullVectors:
    """A factorisation of independent columns, and a null vector for each of the others."""

    factor: TallFactor
    pivots: Pivots
    gram: Array
    #: (B, n, d): the unit vector of each dependent column, padded with zeros.
    dependents: Array
    #: Its guess is what the Gram matrix alone makes of the vectors.
    seed: Seed
    found: Iterate | None = None

    def refined(self) -> Iterate:
        """Refinement moves only the independent coefficients, so each keeps its own column."""
        if self.found is None:
            root = self.factor.root
            self.found = settle(root, self.seed, Request(None, root.design.eps))[0]
        return self.found


def null_vectors(factor: TallFactor, pivots: Pivots, gram: Array) -> NullVectors:
    design, root = factor.root.design, factor.root.matrix
    backend, xp = design.backend, design.backend.xp
    most = max(design.columns - int(xp.min(factor.rank)), 1)
    order = xp.argsort(counts(design, factor.keep)[..., 0], axis=1, stable=True)[:, None, :most]
    dependents = (backend.arange(design.columns)[:, None] == order) & ~factor.keep
    dependents = backend.cast(dependents, design.dtype)
    guess = dependents - root @ (backend.adjoint(root) @ (gram @ dependents))
    nothing = backend.zeros((1, 1, most), design.real_dtype)
    return NullVectors(factor, pivots, gram, dependents, Seed(None, None, nothing, guess))


def deficient_factor(design: Design, nulls: NullVectors, basic: TallFactor, cond: Array) -> Factor:
    backend, xp, pivots = design.backend, design.backend.xp, nulls.pivots
    selector = backend.cast(pivots.selector(design), design.dtype)
    dependents = nulls.dependents if design.units is None else nulls.dependents / design.units

    def aliases(vectors: Array) -> Array:
        rows = xp.where(pivots.active, take_rows(backend, vectors, pivots.order), 0.0)
        return selector - rows @ dependents.mT

    found = combinations(nulls.factor, nulls.gram, nulls.seed, nulls.refined())
    error = xp.max(found.error, axis=2, keepdims=True)
    solving, naming = aliases(found.coefficients), aliases(found.significant)
    return DeficientFactor(design, basic, pivots, solving, naming, error, cond)


def from_gram(
    design: Design,
    gram: Array,
    seed: Seed | None,
    options: Options,
    otherwise: Callable[[Design, Seed | None], Factor],
) -> Factor:
    """Guess the dependent columns from the Gram matrix, and accept them if the rows agree.

    Exact dependence among otherwise well-conditioned columns is the usual kind. It needs no QR.
    """
    backend, xp = design.backend, design.backend.xp
    full = cholesky.penalised(design, gram)
    pivots = pivoting.from_gram(design, full, design.eps**0.6)
    factor = cholesky.from_gram(design, gram, seed, design.dtype, pivots.keep(design))
    nulls, rank = null_vectors(factor, pivots, full), factor.rank
    clear = (cholesky.contraction(factor) < design.eps**0.4) & (
        factor.cond * cutoff(design, None) < 0.25
    )
    # Where the spectrum has no gap, what was left out still shows in the Gram matrix.
    guess = nulls.seed.guess
    noise = 100 * factor.root.gram_noise * backend.squares(factor.root.lengths * guess)
    gap = xp.all(inner(backend, guess, full @ guess) <= noise, axis=2, keepdims=True)
    plausible = ((clear & gap) | (rank == 0)) & (rank < design.columns)
    if design.penalty is not None:
        plausible = plausible & (design.penalty[:, -1:, :] == 0)

    def refuted(design: Design, nulls: NullVectors) -> Factor:
        return otherwise(design, nulls.factor.seed)

    def confirmed(design: Design, nulls: NullVectors) -> Factor:
        basic = nulls.factor
        if options.statistics and backend.flags(cholesky.too_coarse(basic, design.dtype))[0]:
            basic = cholesky.polish(basic)[0]
        return deficient_factor(design, nulls, basic, _cond_of_row_space(nulls))

    def tried(design: Design, nulls: NullVectors) -> Factor:
        return split(_are_null(nulls), confirmed, refuted, design, nulls)

    return split(plausible, tried, refuted, design, nulls)


def _are_null(nulls: NullVectors) -> Array:
    """Whether ‖Av‖ is under the cut-off for every vector, both with and without the weights."""
    design, found = nulls.factor.root.design, nulls.refined()
    backend, xp = design.backend, design.backend.xp

    limit, stretch = rank_rule(design, None)
    top = xp.where(nulls.factor.top > 1, nulls.factor.top, 1.0)

    def small(misses: Array, lengths: Array) -> Array:
        terms = uncentred_lengths(design, lengths) * stretch * design.unshifted(found.x)
        return misses <= (limit * top) ** 2 * backend.squares(terms)

    def step(block: Block) -> Sums:
        matrix = block.weighted_matrix()
        return backend.squares(matrix @ block.pick(found.x)), backend.squares(matrix).mT

    null = small(found.rss, nulls.factor.root.lengths)
    if design.weighted:
        misses, squares = design.unweighted().sweep(step, scratch=found.x.shape[2])
        null = null & small(misses, xp.sqrt(squares))
    return xp.all(null, axis=2, keepdims=True)


def _cond_of_row_space(nulls: NullVectors) -> Array:
    """An estimate of σ₁/σ_r: the inverse root, cleared of its part along the null vectors."""
    factor, backend = nulls.factor, nulls.factor.root.design.backend
    lengths = or_one(backend, factor.root.lengths)
    vectors = lengths * nulls.refined().x
    vectors = vectors @ inverse_root(
        backend, backend.gram(vectors), backend.squares(vectors).mT > 0
    )
    root = lengths * factor.root.matrix
    cond = factor.top * norm(backend, root - vectors @ (backend.adjoint(vectors) @ root))
    return backend.xp.where(factor.rank > 0, cond, 1.0)
