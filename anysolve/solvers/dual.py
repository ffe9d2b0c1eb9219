"""A wide problem as a tall one: x = Aᴴy, where (AAᴴ + λW⁻¹) y = b.

That is the tall problem for Aᴴ with b as its forcing term, and x is minus its residual. So the
same factorisations and the same refinement serve, and no n × n matrix is ever built.
"""

from dataclasses import dataclass, replace

from ..backends import Array
from .design import Columns, Design
from .groups import blank_geometry
from .members import stack
from .protocol import Factor, Geometry, Request, Solved
from .screening import BadValuesError
from .small import lengths, or_one


def centred(design: Design, values: Array) -> tuple[Array, Array]:
    """Rows less their weighted mean, with absent rows at zero, and that mean."""
    backend, xp, weights = design.backend, design.backend.xp, design.whole().weights
    if weights is None:
        weights = backend.full((1, design.rows, 1), 1, design.real_dtype)
    shares = backend.cast(weights / xp.sum(weights, axis=1, keepdims=True), design.dtype).mT
    rough = shares @ values
    values = values - rough
    rest = shares @ values  # a second pass removes what a large offset's rounding left
    values = values - rest
    return values if design.weights is None else xp.where(weights > 0, values, 0.0), rough + rest


def transposed(design: Design) -> tuple[Design, Array]:
    """The design of Aᴴ, and the column means that were removed for an intercept."""
    backend, block, mean = design.backend, design.whole(), None
    plain = design.weights is None and not design.intercept and design.units is None
    rows = block.raw(design.matrix) if plain else block.unshifted(design.matrix)
    if design.intercept:
        # Centred rows sum to zero. A constant column restores their rank, and its own
        # coefficient is zero because it is orthogonal to the rest.
        rows, mean = centred(design, rows)
        size = or_one(backend, backend.xp.sqrt(backend.frobenius(rows))) / design.rows
        constant = size * backend.full((1, design.rows, 1), 1, design.dtype)
        if block.weights is not None:
            constant = backend.xp.where(block.weights > 0, constant, 0.0)
        rows = stack(backend, [constant, rows], 2)
    matrix = Columns(backend.adjoint(rows))
    return Design(backend, design.count, matrix, design.dtype, design.rounding), mean


@dataclass
class DualFactor:
    design: Design
    inner: Factor
    #: (B, 1, 1), or None for none.
    ridge: Array
    mean: Array
    rank: Array
    cond: Array
    #: A long column's coefficient is tiny, yet the intercept and the fit need all its digits.
    graded: bool

    @property
    def method(self) -> str:
        return self.inner.method

    @property
    def deficient(self) -> bool:
        return self.ridge is None

    def _centred_forcing(self, forcing: Array) -> tuple[Array, Array]:
        """The forcing on the centred columns, and what the intercept's adds to the fit."""
        design, weights = self.design, self.design.whole().weights
        backend, xp = design.backend, design.backend.xp
        c = backend.cast(forcing, design.dtype)
        c = c if design.units is None else c * design.units
        if not design.intercept:
            return c, 0.0
        mass = design.rows if weights is None else xp.sum(weights, axis=1, keepdims=True)
        first = c[:, :1, :]
        slopes = c[:, 1:, :] - backend.adjoint(self.mean) * first
        return design.with_intercept(xp.zeros_like(first), slopes), first / mass

    def solve(self, request: Request) -> Solved:
        design, block = self.design, self.design.whole()
        backend, xp = design.backend, design.backend.xp
        weights = 1.0 if block.weights is None else or_one(backend, block.weights)
        b = backend.zeros((1, design.rows, request.width), design.dtype)
        if request.targets is not None:
            b = block.unshifted(request.targets)
            checked = request.propagate or request.seeded
            if not checked and backend.flags(~xp.isfinite(b))[0]:
                raise BadValuesError
        level = xp.zeros_like(b[:, :1, :])
        if design.intercept:
            b, level = centred(design, b)
        total = backend.squares(block.weighted(b))

        dual = replace(
            request, targets=None, forcing=b, seeded=False, propagate=True, residual=True, dual=True
        )
        dual.rounding = design.eps if self.graded else request.rounding
        residual, lift = xp.zeros_like(b), 0.0
        if request.forcing is not None:
            c, lift = self._centred_forcing(request.forcing)
            if self.ridge is not None:
                dual.targets = Columns(-c / self.ridge)
            else:  # (AᴴWA)⁺c is the solution for the targets W⁻¹A⁺ᴴc
                across = replace(dual, targets=Columns(c), forcing=None, residual=False, dual=False)
                residual = -self.inner.solve(across).x / weights
                dual.forcing = b - residual
        solved = self.inner.solve(dual)

        x = -solved.residual
        if self.ridge is not None:
            residual = solved.x * (self.ridge / weights)
        rss = backend.squares(block.weighted(residual))
        if design.intercept:
            level, slopes = level + lift, x[:, 1:, :]
            x, residual = design.with_intercept(level - self.mean @ slopes, slopes), residual - lift
        error, doubtful = solved.error + (request.rounding - dual.rounding) / 4, solved.doubtful
        if self.graded and design.intercept:
            slip = (error - request.rounding / 4) * lengths(backend, x[:, 1:, :])
            doubtful = (
                backend.flags(slip * lengths(backend, self.mean.mT) > lengths(backend, x) / 100)[0]
                or doubtful
            )
        x = x if design.units is None else x * design.units
        if request.propagate:
            x = xp.where(xp.all(xp.isfinite(b), axis=1, keepdims=True), x, xp.nan)
        kept = residual if request.residual else None
        return Solved(x, error, rss, total, level, kept, doubtful)

    def geometry(self) -> Geometry:
        """Every row is fitted exactly, so no coefficient can be estimated."""
        design, backend = self.design, self.design.backend
        blank = blank_geometry(design, 0)
        if design.intercept:
            mean = self.mean if design.units is None else self.mean / design.matrix.scale
            blank.shift = stack(backend, [blank.shift[:, :, :1], mean], 2)
        if self.ridge is not None:
            return blank
        return replace(blank, aliases=blank.root.mT, pivots=backend.arange(design.rows)[None, :])

    def pseudo_inverse(self) -> Array:
        inverse = self.design.backend.adjoint(self.inner.pseudo_inverse())
        return inverse if self.design.units is None else inverse * self.design.units
