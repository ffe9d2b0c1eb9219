"""The ladder for tall matrices: each member climbs only as far as its conditioning requires."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..backends import Array, DType
from ..errors import SingularMatrixError
from . import cholesky, householder, null_space, rank
from .design import Columns, Design
from .groups import Blank, split
from .protocol import Factor, Options
from .refinement import Seed
from .screening import screen, screen_targets, suspicious
from .small import epsilon, tiniest
from .spectrum import qr_noise, tall_spectrum
from .tall import TallFactor, cutoff, sow

#: From this many columns, a float32 Gram and a float64 residual cost less than a float64 Gram.
_SINGLE_FROM = 96


def out_of_reach(method: str) -> SingularMatrixError:
    return SingularMatrixError(
        f'The matrix is rank-deficient, or too ill-conditioned for method="{method}". '
        'Use method="auto", which handles any rank.'
    )


def factor_tall(design: Design, targets: Columns | None, options: Options) -> Factor:
    """Factor a design. `targets` ride along in the same pass, for a seeded request."""
    if options.method in ("auto", "cholesky"):
        return _by_gram(design, targets, options, product_dtype(design, targets, options))
    if design.screened:
        return _by_named_method(design, targets, options)
    return screened(design, targets, options, _by_named_method)


def screened(
    design: Design,
    targets: Columns | None,
    options: Options,
    build: Callable[[Design, Columns | None, Options], Factor],
) -> Factor:
    """Set the spoilt members aside, and build on the others, brought into range."""
    design, void, _ = screen(design, propagate=options.propagate)
    return _without(void, design, targets, options, build)


def _without(
    void: Array,
    design: Design,
    targets: Columns | None,
    options: Options,
    build: Callable[[Design, Columns | None, Options], Factor],
) -> Factor:
    nan = design.backend.xp.nan
    return split(void, lambda design, *_: Blank(design, nan), build, design, targets, options)


def product_dtype(design: Design, targets: Columns | None, options: Options) -> DType:
    backend, columns = design.backend, design.columns
    kind, bits = backend.describe(design.matrix.data.dtype)
    if (
        columns >= _SINGLE_FROM
        and kind != "exact"
        and bits <= 32
        and design.rows >= 2 * columns
        and (targets is None or 8 * targets.width <= columns)
        and options.method == "auto"
        and options.single
        and backend.single_products_are_exact()
    ):
        return backend.floating(double=False, complex_=backend.is_complex(design.dtype))
    return design.dtype


def _in_single_range(factor: TallFactor, least: float) -> Array:
    """Where no float32 product of a column with a column or a target can have left the range."""
    xp = factor.root.design.backend.xp
    within = xp.all(factor.root.lengths**2 > least, axis=1, keepdims=True)
    if factor.seed is None:
        return within
    squares = factor.seed.squares
    outside = ((squares > 0) & (squares < least)) | (squares > 1 / least)
    return within & ~xp.any(outside, axis=2, keepdims=True)


def sound(factor: TallFactor, options: Options, dtype: DType) -> Array:
    """The members whose Gram factor is good enough, and whose rank is beyond doubt."""
    design, amplification = factor.root.design, factor.root.amplification
    backend = design.backend
    eps = epsilon(backend, dtype)
    if options.method == "cholesky":
        good = cholesky.contraction(factor) < 0.05
    elif dtype == design.dtype:
        good = cholesky.contraction(factor) < eps**0.4
    else:  # even rounding that all leans one way must not pass for a small eigenvalue
        good = amplification * amplification < 2 / (eps * backend.run_length)
        good = good & (cholesky.contraction(factor) < 0.02)
        good = good & _in_single_range(factor, tiniest(backend, dtype) / eps**2)
    if options.statistics:
        good = good & ~cholesky.too_coarse(factor, dtype)
    return good & (factor.cond * cutoff(design, options.rcond) < 0.25)


def _by_gram(design: Design, targets: Columns | None, options: Options, dtype: DType) -> Factor:
    backend = design.backend
    bare_targets, design.matrix = targets, design.centre(design.matrix, dtype)
    targets = None if targets is None else design.centre(targets)
    gram, seed = cholesky.normal_equations(design, targets, dtype)
    factor = cholesky.from_gram(design, gram, seed, dtype)
    good = sound(factor, options, dtype)

    odd = suspicious(design, factor.squares)
    if design.penalty is not None:
        odd = odd | suspicious(design, factor.squares + design.penalty) | (design.penalty < 0)
    checks = [~good, odd]
    if seed is not None:
        checks.append(suspicious(design, backend.figure(seed.squares)))
    unmasked = None if design.screened else design.weights
    if unmasked is not None:
        checks.append(unmasked.data == 0)
    climb, odd_matrix, *others = backend.flags(*checks)  # the one host sync of this rung
    absent = unmasked is not None and others.pop()

    if any((odd_matrix, *others)) and not design.screened:
        clean, void, changed = screen(design, propagate=options.propagate)
        if changed:
            return _without(void, clean, bare_targets, options, factor_tall)
    design.masked = design.masked or absent
    if bare_targets is not None and any(others) and bare_targets.scale is None:
        rescaled = screen_targets(design, bare_targets, propagate=options.propagate)
        if rescaled is not None:
            return _by_gram(replace(design, screened=True), rescaled, options, dtype)
    if not climb:
        return factor

    if dtype != design.dtype:
        return split(
            good,
            lambda _, factor, __: factor,
            lambda design, _, targets: _by_gram(design, targets, options, design.dtype),
            design,
            factor,
            bare_targets,
        )
    return split(good, lambda _, factor, *__: factor, _climb, design, factor, gram, options)


def _climb(design: Design, factor: TallFactor, gram: Array, options: Options) -> Factor:
    """Past the first rung: a second Gram pass where the factor can precondition one."""
    limit = cutoff(design, options.rcond)
    usable = (cholesky.contraction(factor) < 0.05) & (factor.cond * limit < 0.25)
    named = options.method == "cholesky"
    if named and design.backend.flags(~usable)[0]:
        raise out_of_reach("cholesky")

    def polished(design: Design, factor: TallFactor, gram: Array) -> Factor:
        better, worked = cholesky.polish(factor)
        better.method = "cholesky" if named else better.method
        return split(worked, lambda _, better, __: better, beyond, design, better, gram)

    def beyond(design: Design, factor: TallFactor, gram: Array) -> Factor:
        if named:
            raise out_of_reach("cholesky")
        by_householder = partial(_by_householder, options=options)
        if options.rcond is not None or not options.cut:
            return by_householder(design, factor.seed)
        return null_space.from_gram(design, gram, factor.seed, options, by_householder)

    return split(usable, polished, beyond, design, factor, gram)


def _doubtful_rank(factor: TallFactor, options: Options) -> Array:
    design = factor.root.design
    return ~(factor.cond * (cutoff(design, options.rcond) + qr_noise(design)) < 0.25)


def _by_householder(design: Design, seed: Seed | None, options: Options) -> Factor:
    triangle = householder.triangulate(design, seed)
    factor = householder.from_triangle(design, triangle, seed)
    if not options.cut:
        return factor
    return split(
        _doubtful_rank(factor, options),
        lambda design, _, triangle, seed: rank.from_spectrum(design, triangle, seed, options),
        lambda _, factor, *__: factor,
        design,
        factor,
        triangle,
        seed,
    )


def _by_named_method(design: Design, targets: Columns | None, options: Options) -> Factor:
    design = design.centred()
    seed = None
    if options.method == "pinv":
        factor, triangle = householder.with_left_inverse(design)
    else:
        if targets is not None:
            seed = sow(design, targets, propagate=options.propagate)
        triangle = householder.triangulate(design, seed)
        if options.method == "svd":
            return rank.from_spectrum(design, triangle, seed, options)
        factor = householder.from_triangle(design, triangle, seed)
    backend = design.backend
    doubtful = options.cut and backend.flags(_doubtful_rank(factor, options))[0]
    if doubtful and backend.flags(~tall_spectrum(design, triangle, options.rcond).real)[0]:
        raise out_of_reach(options.method)
    return factor
