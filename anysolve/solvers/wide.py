"""The ladder for wide matrices: the dual problem where it is safe, else independent columns."""

import math
from dataclasses import dataclass, replace

from ..backends import Array
from . import cholesky, pivoting
from .design import Block, Columns, Design, Sums
from .dual import DualFactor, transposed
from .groups import Blank, counts, split
from .householder import from_triangle, triangulate
from .ladder import factor_tall, out_of_reach, product_dtype, screened, sound
from .members import stack
from .minimum_norm import DeficientFactor, combinations
from .protocol import Factor, Options, Request
from .rank import steady
from .refinement import settle
from .screening import BadValuesError, screen, suspicious
from .small import inner, inverse_root, norm, or_one, power_of_two
from .spectrum import Spectrum, decompose, with_stiff_weights
from .tall import cutoff, rank_rule, sow


@dataclass(slots=True)
class _Survey:
    dual: Design
    mean: Array
    #: (B, n, 1): the squared lengths of the weighted, uncentred columns, and with the ridge.
    squares: Array
    penalised: Array
    #: σ₁ of the scaled columns.
    top: Array
    #: Some columns are a thousand times longer than others.
    graded: bool = False


def _survey(design: Design) -> _Survey:
    """One pass for the lengths of the columns, and a power iteration on the scaled ones."""
    backend, xp = design.backend, design.backend.xp
    dual, mean = transposed(design)
    weights = design.whole().weights
    ridge = None if design.penalty is None else design.penalty[:, -1:, :]
    probe = 1 + 2 * backend.probe(design.rows, design.dtype)

    def step(block: Block) -> Sums:
        columns = block.matrix()
        if weights is not None:
            columns = columns * xp.sqrt(block.pick(weights)).mT
        squares = backend.squares(columns, axis=-1)
        whole = squares if ridge is None else squares + block.pick(ridge)
        return squares, backend.cross(columns, (columns @ probe) / or_one(backend, whole))

    squares, images = dual.per_row(step, scratch=design.rows)
    image = xp.sum(xp.reshape(images, (images.shape[0], -1, design.rows, 4)), axis=1)
    top = backend.frobenius(image) / or_one(
        backend, xp.sum(inner(backend, probe, image), axis=2)[..., None]
    )
    if design.intercept:
        mass = design.rows if weights is None else xp.sum(weights, axis=1, keepdims=True)
        offsets = design.with_intercept(xp.zeros_like(mean[:, :, :1]), mean.mT)
        squares = squares + mass * backend.squares(offsets, axis=-1)
        top = top * 0 + design.columns
    return _Survey(dual, mean, squares, squares if ridge is None else squares + ridge, xp.sqrt(top))


def factor_wide(design: Design, targets: Columns | None, options: Options) -> Factor:
    backend, xp = design.backend, design.backend.xp
    design = replace(design, masked=design.weights is not None)
    survey = _survey(design)
    longest = xp.max(survey.squares[:, int(design.intercept) :, :], axis=1, keepdims=True)
    shortest = xp.min(xp.where(survey.squares > 0, survey.squares, xp.inf), axis=1, keepdims=True)
    odd = suspicious(design, longest)
    ridged = backend.zeros((1, 1, 1), xp.bool)
    if design.penalty is not None:
        ridge = design.penalty[:, -1:, :]
        odd = odd | ~((ridge >= 0) & xp.isfinite(ridge))
        # A ridge under the rounding of every column acts as its limit, the minimum norm.
        ridged = (ridge > 0) & ~(
            xp.isfinite(shortest) & (ridge < (64 * design.eps) ** 2 * shortest)
        )
    checks = [odd, ridged, ~ridged, longest > 16 * shortest, longest > 1e6 * shortest]
    if targets is not None and not options.propagate:
        checks.append(~xp.isfinite(design.whole().unshifted(targets)))
    any_odd, any_ridged, any_plain, uneven, survey.graded, *spoilt = backend.flags(*checks)
    if any(spoilt):
        raise BadValuesError

    def plain(design: Design, survey: _Survey) -> Factor:
        return _without_ridge(replace(design, penalty=None), survey, options, uneven=uneven)

    def with_ridge(design: Design, survey: _Survey) -> Factor:
        return _with_ridge(design, survey, options)

    if not any_odd or design.matrix.scale is not None:
        if any_ridged and any_plain:
            return split(ridged, with_ridge, plain, design, survey)
        return (with_ridge if any_ridged else plain)(design, survey)
    void = screen(design, propagate=options.propagate)[1]

    def in_range(design: Design) -> Factor:
        return factor_wide(_rescaled(design), None, options)

    return split(void, lambda design: Blank(design, xp.nan), in_range, design)


def _rescaled(design: Design) -> Design:
    """Bring the matrix into range by one factor: a factor for each column would change the norm."""
    backend, xp = design.backend, design.backend.xp
    size = xp.max(xp.abs(design.whole().unshifted(design.matrix)), axis=(1, 2), keepdims=True)
    if design.penalty is not None:
        weights = design.whole().weights
        heaviest = 1.0 if weights is None else xp.max(weights, axis=1, keepdims=True)
        size = xp.maximum(size, xp.sqrt(design.penalty[:, -1:, :]) / heaviest**0.5)
    scale = 1 / power_of_two(backend, size)
    columns = scale * backend.full((1, 1, design.matrix.width), 1, scale.dtype)
    penalty = None if design.penalty is None else design.penalty * scale * scale
    return replace(design, matrix=replace(design.matrix, scale=columns), penalty=penalty)


def _dual_design(design: Design, survey: _Survey, ridge: Array) -> Design:
    """An absent row is a column of zeros there, so it gets a penalty that holds its y at zero."""
    backend, xp, weights = design.backend, design.backend.xp, design.whole().weights
    if weights is None:
        ones = backend.full((1, design.rows, 1), 1, design.real_dtype)
        return replace(survey.dual, penalty=None if ridge is None else ridge * ones)
    pin = or_one(backend, backend.frobenius(survey.dual.whole().matrix()))
    penalty = xp.zeros_like(weights) if ridge is None else ridge / or_one(backend, weights)
    return replace(survey.dual, penalty=xp.where(weights > 0, penalty, pin))


def _with_ridge(design: Design, survey: _Survey, options: Options) -> Factor:
    xp = design.backend.xp
    ridge = design.penalty[:, -1:, :]
    inner_options = replace(options, cut=False, statistics=False, rcond=0.0)
    factor = factor_tall(_dual_design(design, survey, ridge), None, inner_options)
    # The m longest columns can be fixed by the data. The next one rests on the ridge alone.
    position = design.columns - design.rows - 1
    loosest = xp.sort(survey.penalised, axis=1)[:, position : position + 1, :]
    cond = xp.where(survey.top > 1, survey.top, 1.0) * xp.sqrt(loosest / ridge)
    return DualFactor(
        design, factor, ridge, survey.mean, counts(design, design.columns), cond, survey.graded
    )


def _scaled_cond(design: Design, survey: _Survey, gram: Array) -> Array:
    """From AAᴴ if it is given, which will do for columns of like length, else from a pass."""
    backend, xp, weights = design.backend, design.backend.xp, design.whole().weights
    if gram is None:
        scales = Columns(1 / or_one(backend, survey.squares))
        gram = cholesky.normal_equations(replace(survey.dual, weights=scales), None, design.dtype)[
            0
        ]
    else:
        gram = gram / xp.mean(survey.squares, axis=1, keepdims=True)
    if weights is None:
        return survey.top * norm(backend, inverse_root(backend, gram))
    root = inverse_root(backend, gram, weights > 0) / xp.sqrt(or_one(backend, weights))
    return survey.top * norm(backend, root)


def _without_ridge(design: Design, survey: _Survey, options: Options, *, uneven: bool) -> Factor:
    backend, xp, weights = design.backend, design.backend.xp, design.whole().weights
    dual = _dual_design(design, survey, None)
    inner_options = replace(options, cut=False, statistics=False, rcond=0.0)
    rank = counts(design, design.rows)
    if weights is not None:
        rank = xp.sum(counts(design, weights > 0), axis=1, keepdims=True)

    def by_pivots(design: Design, *_: object) -> Factor:
        return screened(design, None, options, _by_pivots)

    def by_dual(design: Design, factor: Factor, mean: Array, rank: Array, cond: Array) -> Factor:
        return DualFactor(design, factor, None, mean, rank, cond, survey.graded)

    if options.method == "svd":
        return by_pivots(design)
    if options.method != "auto":
        named = factor_tall(dual, None, inner_options)
        clean = screen(design, propagate=False)[0]
        found = _spectrum(clean.centred(), options.rcond)[1]
        if any(backend.flags(found.rank(design) < rank, ~(named.cond * design.eps < 0.25))):
            raise out_of_reach(options.method)
        return by_dual(design, named, survey.mean, rank, found.cond(design))

    def attempt(dtype: Array) -> tuple[Factor, Array, Array]:
        gram = cholesky.normal_equations(dual, None, dtype)[0]
        factor = cholesky.from_gram(dual, gram, None, dtype)
        cond = _scaled_cond(design, survey, None if uneven else gram)
        good = sound(factor, inner_options, dtype) & (cond * cutoff(design, options.rcond) < 1 / 16)
        in_range = ~suspicious(dual, factor.root.lengths**2)
        return factor, cond, good & xp.all(in_range, axis=1, keepdims=True)

    for dtype in dict.fromkeys([product_dtype(dual, None, inner_options), design.dtype]):
        factor, cond, good = attempt(dtype)
        if not backend.flags(~good)[0]:
            return by_dual(design, factor, survey.mean, rank, cond)
    return split(good, by_dual, by_pivots, design, factor, survey.mean, rank, cond)


def _spectrum(design: Design, rcond: float | None) -> tuple[Array, Spectrum]:
    backend, block = design.backend, design.whole()
    matrix = block.matrix()
    if rcond is None:  # the SVD's own noise grows with the length of the rows
        rcond = max(rank_rule(design, None)[0], 2 * math.sqrt(design.columns) * design.eps)
        U, found = decompose(design, block.weighted(matrix), rcond)
        if block.weights is None:
            return U, found
        plain = decompose(design, backend.xp.where(block.weights > 0, matrix, 0.0), rcond)[1]
        return U, with_stiff_weights(design, found, plain)
    return decompose(design, block.weighted(matrix), rcond)


def _by_pivots(design: Design, _: Columns | None, options: Options) -> Factor:
    backend, xp = design.backend, design.backend.xp
    design = design.centred()
    block, first = design.whole(), int(design.intercept)
    U, found = _spectrum(design, options.rcond)
    weighted = block.weighted_matrix()
    pivots = pivoting.from_spectrum(design, found, xp.sqrt(backend.squares(weighted)).mT)
    selector = backend.cast(pivots.selector(design), design.dtype)

    columns, scale = block.unshifted(design.matrix), design.matrix.scale
    if options.rcond is not None:  # the columns are dependent only in the truncated matrix
        U = xp.where(found.real.mT, U, 0.0)
        columns = U @ (backend.adjoint(U) @ weighted)
        if block.weights is not None:
            columns = columns / xp.sqrt(or_one(backend, block.weights))
    columns = Columns(columns if scale is None else columns / scale, scale=scale)
    picker = selector[:, first:, first:].mT
    chosen = Columns(columns.data @ picker)
    if scale is not None:
        chosen.scale = or_one(backend, scale @ backend.real(picker))
    basis = replace(design, matrix=design.centre(chosen), single=None)
    triangle = triangulate(basis, None)
    factor = steady(from_triangle(basis, triangle, None, pivots.active))
    seed = sow(basis, columns, propagate=False)
    rough = settle(factor.root, seed, Request(None, design.eps))[0]
    fitted = combinations(factor, backend.gram(triangle.R), seed, rough)

    def aliases(coefficients: Array) -> Array:
        M = stack(backend, [selector[:, :, :first], coefficients], 2)
        return xp.where(pivots.keep(design).mT, selector, M)

    error = xp.max(fitted.error, axis=2, keepdims=True)
    solving, naming = aliases(fitted.coefficients), aliases(fitted.significant)
    return DeficientFactor(design, factor, pivots, solving, naming, error, found.cond(design))
