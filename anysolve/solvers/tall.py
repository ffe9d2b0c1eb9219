"""The factorisation of a tall matrix, whichever rung made it: a root of the inverse Gram matrix.

Keeping the inverse factor turns every later solve into matrix products. It is as good a
preconditioner as the factor itself, and the statistics need it anyway.
"""

from dataclasses import dataclass, replace

from ..backends import Array
from . import exact, residuals
from .design import Block, Columns, Design, Sums
from .groups import counts
from .protocol import Geometry, Request, Solved
from .refinement import Iterate, Root, Seed, refine
from .screening import screen_targets, suspicious
from .small import inverse_root, norm, or_one, power_of_two


def sow(design: Design, targets: Columns, *, propagate: bool) -> Seed:
    """One pass for the moments of targets that the factorisation has not seen."""
    backend = design.backend

    def measure(targets: Columns) -> Seed:
        targets = design.centre(targets)

        def step(block: Block) -> Sums:
            values = block.read(targets)
            pull = values if block.weights is None else values * block.weights
            return backend.cross(block.matrix(), pull), backend.squares(block.weighted(values))

        count = design.differing(targets)
        return Seed(targets, *design.sweep(step, scratch=targets.width, count=count))

    seed = measure(targets)
    if backend.flags(suspicious(design, seed.squares))[0]:
        rescaled = screen_targets(design, targets, propagate=propagate)
        return seed if rescaled is None else measure(rescaled)
    return seed


def uncentred_lengths(design: Design, lengths: Array) -> Array:
    """The lengths of the columns before their shift, which is close to their mean."""
    if not design.intercept:
        return lengths
    ones = design.backend.figure(lengths[:, :1, :])
    return design.backend.xp.hypot(lengths, abs(design.offsets).mT * ones)


def cutoff(design: Design, rcond: float | None, *, rounding: float | None = None) -> Array:
    """The singular value, relative to the largest, under which a direction is noise.

    It does not grow with the rows. A ridge is exact, so the input's rounding does not limit it.
    `rounding` defaults to that of the coarsest column.
    """
    if rcond is not None:
        return rcond
    if rounding is None:
        rounding = design.rounding if design.single is None else 2.0**-23
    arithmetic = (64 if design.backend.has_float64 else 16) * design.eps
    limit = max(2 * rounding, arithmetic)
    if design.penalty is None or limit == arithmetic:
        return limit
    plain = design.backend.cast(design.penalty[:, -1:, :] == 0, design.real_dtype)
    return arithmetic + (limit - arithmetic) * plain


def rank_rule(design: Design, rcond: float | None) -> tuple[Array, Array]:
    """The cut-off, and what to stretch each column's length by so that one cut-off suits all."""
    limit = cutoff(design, rcond, rounding=design.rounding)
    if design.single is None:
        return limit, 1.0
    single = design.backend.cast(design.single, design.real_dtype)
    return limit, 1 + single * (
        cutoff(design, None) / cutoff(design, None, rounding=design.rounding) - 1
    )


@dataclass(slots=True)
class TallFactor:
    root: Root
    #: (B, n, 1): the squared lengths of the weighted working columns, without the ridge.
    squares: Array
    #: σ₁ of the scaled working columns.
    top: Array
    #: With an intercept this is an upper bound, for the uncentred columns.
    cond: Array
    method: str
    #: (B, n, 1): the columns that take part; None for all.
    keep: Array = None
    seed: Seed | None = None
    #: R⁻¹Qᴴ, where the method forms it.
    left_inverse: Array = None

    deficient = False

    @property
    def rank(self) -> Array:
        design = self.root.design
        if self.keep is None:
            return counts(design, design.columns)
        return design.backend.xp.sum(counts(design, self.keep), axis=1, keepdims=True)

    def _seed(self, request: Request) -> Seed:
        design = self.root.design
        backend = design.backend
        if request.seeded and self.seed is not None:
            return self.seed
        if request.targets is None:
            nothing = backend.zeros((1, 1, request.width), design.real_dtype)
            seed = Seed(None, backend.cast(nothing, design.dtype), nothing)
        else:
            seed = sow(design, request.targets, propagate=request.propagate)
        seed.dual = request.dual
        if request.forcing is not None:
            seed.forcing = self._working_forcing(request.forcing, seed.targets)
            if seed.targets is None:
                size = backend.xp.max(backend.xp.abs(seed.forcing), axis=1, keepdims=True)
                seed.forcing_scale = 1 / power_of_two(backend, size)
                seed.forcing = seed.forcing * seed.forcing_scale
        elif self.left_inverse is not None and seed.targets is not None:
            block = design.whole()
            seed.guess = self.left_inverse @ block.weighted(block.read(seed.targets))
        return seed

    def _working_forcing(self, forcing: Array, targets: Columns | None) -> Array:
        design = self.root.design
        forcing = design.backend.cast(forcing, design.dtype) * design.weight_scale
        if design.units is not None:
            forcing = forcing * design.units
        if targets is not None and targets.scale is not None:
            forcing = forcing * targets.scale
        if not design.intercept:
            return forcing
        first = forcing[:, :1, :]
        slopes = forcing[:, 1:, :] - design.backend.adjoint(design.matrix.shift) * first
        return design.with_intercept(first, slopes)

    def solve(self, request: Request) -> Solved:
        root, design = self.root, self.root.design
        backend, xp = design.backend, design.backend.xp
        seed = self._seed(request)
        now, doubtful = refine(root, seed, request)
        targets = seed.targets
        x = in_caller_units(design, now, seed)

        total = seed.squares
        if design.intercept and targets is not None:
            level, about_shift = now.x[:, :1, :] + targets.shift, backend.figure(total)
            mean_part = backend.column_squares(seed.moments[:, :1, :])
            total = about_shift - mean_part / backend.figure(self.squares[:, :1, :])
            total = backend.zero_where(
                total <= 1024 * design.eps * about_shift, total
            )  # a constant
        else:
            level = backend.zeros((1, 1, x.shape[2]), x.dtype)
        residual = None
        if request.residual:
            residual = residuals.residual(design, root.lengths, targets, (now.x, now.low))
        # A solution of exactly zero, with no gradient left, has no relative error.
        error = backend.zero_where(now.stride + now.size == 0, now.error) + request.rounding / 4
        figures = backend.stacked(error), backend.stacked(now.rss), backend.stacked(total)
        solved = Solved(x, *figures, level, residual, doubtful)

        if design.weights is not None and design.weights.scale is not None:
            _unscale_sums(solved, xp.sqrt(design.weights.scale))
        if seed.scale is not None:
            _unscale_sums(solved, seed.scale)
            solved.level = level / seed.scale
            solved.residual = None if residual is None else residual / seed.scale
        if request.propagate:
            solved.x = xp.where(xp.isfinite(seed.squares), solved.x, xp.nan)
        return solved

    def caller_root(self) -> Array:
        """The root for the shifted columns, in the caller's units."""
        design = self.root.design
        root = self.root.matrix if design.units is None else self.root.matrix * design.units
        return root if isinstance(design.weight_scale, float) else root * design.weight_scale**0.5

    def geometry(self) -> Geometry:
        return Geometry(self.caller_root(), self.root.design.caller_offsets)

    def pseudo_inverse(self) -> Array:
        design, root = self.root.design, self.root.matrix
        backend = design.backend
        harmless = max(36, design.rounding / design.eps / 64) ** 0.5  # the error is κ²u
        if self.left_inverse is not None:
            inverse = self.left_inverse
        elif self.method == "cholesky" and not backend.flags(self.root.amplification > harmless)[0]:
            inverse = (root @ backend.adjoint(root)) @ backend.adjoint(design.whole().matrix())
        else:  # A·root is nearly orthonormal, so its own pseudo-inverse is safe to form
            basis = design.whole().matrix() @ root
            keep = backend.squares(root).mT > 0
            second = inverse_root(backend, backend.gram(basis), keep)
            inverse = (root @ second @ backend.adjoint(second)) @ backend.adjoint(basis)
        return inverse if design.units is None else inverse * design.units


def _unscale_sums(solved: Solved, scale: Array) -> None:
    solved.rss, solved.total = solved.rss / scale / scale, solved.total / scale / scale


def in_caller_units(design: Design, now: Iterate, seed: Seed) -> Array:
    level = None if seed.targets is None else seed.targets.shift
    if design.intercept and now.low is not None:  # the intercept cancels, so keep the digits
        slopes = now.x[:, 1:, :], now.low[:, 1:, :]
        first = exact.small_product(design.backend, -design.matrix.shift, slopes)
        first = exact.add(first, (now.x[:, :1, :], now.low[:, :1, :]))
        first = first if level is None else exact.add(first, (level, 0.0))
        x = design.with_intercept(first[0], slopes[0])
    else:
        x = now.unshifted
    if design.units is not None:
        x = x * design.units
    return x if seed.scale is None else x / seed.scale


def column_lengths(design: Design, squares: Array) -> Array:
    return design.backend.xp.sqrt(squares if design.penalty is None else squares + design.penalty)


def tall_factor(
    design: Design, matrix: Array, squares: Array, top: Array, method: str, gram_noise: Array = None
) -> TallFactor:
    """Size up the root `matrix` of the inverse Gram matrix."""
    backend, xp = design.backend, design.backend.xp
    lengths = column_lengths(design, squares)
    amplification = norm(backend, lengths * matrix)
    if design.intercept:
        unshifted = design.unshifted(matrix)
        scaled = backend.frobenius(uncentred_lengths(design, lengths) * unshifted)
        cond = (design.columns * scaled) ** 0.5
    else:
        unshifted, cond = matrix, top * amplification
    gain = backend.frobenius(design.relative(unshifted)) ** 0.5
    if design.columns > 16 and not design.intercept and design.units is None:
        gain = xp.minimum(gain, amplification / xp.min(lengths, axis=1, keepdims=True))
    share = None
    if design.penalty is not None and design.matrix.width:
        shares = (xp.sqrt(squares) / or_one(backend, lengths))[:, int(design.intercept) :, :]
        share = xp.max(shares, axis=1, keepdims=True) if shares.shape[1] else None
    root = Root(design, matrix, lengths, amplification, gain, gram_noise, share)
    return TallFactor(root, squares, top, cond, method)


def with_root(factor: TallFactor, matrix: Array, method: str) -> TallFactor:
    """The same factorisation with a better root, of orthogonal quality."""
    better = tall_factor(factor.root.design, matrix, factor.squares, factor.top, method)
    return replace(better, keep=factor.keep, seed=factor.seed)
