"""Rank-deficient problems: solve on independent columns, then spread the answer over all.

With every column written in terms of the independent ones, A = A_I·M, each solution satisfies
M x = z for the z that fits A_I. The shortest is x = M⁺z, in the caller's units.
"""

from dataclasses import dataclass, replace

from ..backends import Array
from .design import Design
from .groups import counts
from .members import stack
from .pivoting import Pivots
from .protocol import Geometry, Request, Solved
from .refinement import Iterate, Seed, sharpen
from .small import diagonal_matrix, inner, lengths, or_one
from .tall import TallFactor, in_caller_units


@dataclass(slots=True)
class Combinations:
    """Some columns as combinations of the independent ones, in the caller's units."""

    #: With the entries that are rounding noise set to zero, where that leaves the fit alone.
    coefficients: Array
    #: With every entry set to zero that cannot be told from noise: for naming, not for solving.
    significant: Array
    error: Array


def combinations(factor: TallFactor, gram: Array, seed: Seed, now: Iterate) -> Combinations:
    """Finish fitting columns by the independent ones, and clear the noise from the result.

    Noise in the coefficient of a tiny column is huge in the caller's units. Left there, it would
    offer the minimum-norm step a shortcut that does not exist.
    """
    root, design = factor.root, factor.root.design
    backend, xp = design.backend, design.backend.xp
    now = sharpen(root, seed, Request(None, design.eps), now)
    tolerance = (
        2 * xp.sqrt(now.rss) + now.slack + 16 * design.eps * (now.size + xp.sqrt(seed.squares))
    )
    slope = (backend.arange(design.columns) >= int(design.intercept))[:, None]
    uncertainty = tolerance * lengths(backend, root.matrix, axis=-1)
    uncertain = slope & (xp.abs(now.x) <= uncertainty)
    dropped = xp.where(uncertain, now.x, 0.0)
    harmless = inner(backend, dropped, gram @ dropped) <= 16 * tolerance * tolerance
    noise = uncertain & (harmless | (xp.abs(now.x) * root.lengths <= tolerance))

    def without(entries: Array) -> Array:
        low = None if now.low is None else xp.where(entries, 0.0, now.low)
        x = xp.where(entries, 0.0, now.x)
        level = None if seed.targets is None else seed.targets.shift
        cleared = replace(now, x=x, low=low, unshifted=design.unshifted(x, level))
        return in_caller_units(design, cleared, seed)

    significant = without(uncertain)
    if design.intercept:
        # Only the columns that take part carry their uncertainty back to the origin.
        arms = xp.where(slope, xp.abs(design.offsets).mT, 1.0) * uncertainty
        reach = backend.sum(xp.where(uncertain, 0.0, arms))
        reach = reach if seed.scale is None else reach / seed.scale
        significant = xp.where(slope | (xp.abs(significant) > reach), significant, 0.0)
    error = xp.where(now.size > 0, (now.slack + now.floor) * now.scaled_gain, 0.0)
    return Combinations(without(noise), significant, backend.stacked(error))


class ShortestSolution:
    """x = M⁺z for a (B, p, n) matrix M, with the intercept left out of the norm."""

    def __init__(self, design: Design, M: Array, active: Array) -> None:
        backend, xp = design.backend, design.backend.xp
        self.design, self.offsets = design, M[:, :1, :]
        if design.intercept:
            active = active & (backend.arange(M.shape[1]) > 0)[:, None]
        self.sizes = or_one(backend, lengths(backend, M, axis=-1))
        self.rows, self.active = xp.where(active, M / self.sizes, 0.0), active
        pins = diagonal_matrix(backend, ~active, design.dtype)
        R = backend.triangle(stack(backend, [pins, backend.adjoint(self.rows)], 1))
        self.root = backend.invert_upper(R)

    def _solve_rows(self, z: Array) -> Array:
        backend = self.design.backend
        z = backend.xp.where(self.active, z, 0.0)
        return self.root @ (backend.adjoint(self.root) @ z)

    def __call__(self, z: Array) -> Array:
        design, backend = self.design, self.design.backend
        columns, scaled = backend.adjoint(self.rows), z / self.sizes
        x = columns @ self._solve_rows(scaled)
        for _ in range(3):  # each equation must hold to its own scale, or the fit suffers
            x = x + columns @ self._solve_rows(scaled - self.rows @ x)
        if not design.intercept:
            return x
        return design.with_intercept(z[:, :1, :] - self.offsets @ x, x[:, 1:, :])

    def adjoint(self, c: Array) -> Array:
        design, backend = self.design, self.design.backend
        first = c[:, :1, :]
        if design.intercept:
            c = c - backend.adjoint(self.offsets) * first
        z = self._solve_rows(self.rows @ c)
        z = z + self._solve_rows(self.rows @ (c - backend.adjoint(self.rows) @ z))
        z = z / self.sizes
        return design.with_intercept(first, z[:, 1:, :]) if design.intercept else z


@dataclass
class DeficientFactor:
    design: Design
    #: Finds one least-squares solution: over all columns if tall, over the pivots if wide.
    basic: TallFactor
    pivots: Pivots
    #: M, for solving and for naming.
    aliases: Array
    significant: Array
    alias_error: Array
    cond: Array

    method = "svd"
    deficient = True

    def __post_init__(self) -> None:
        self._shortest = ShortestSolution(self.design, self.aliases, self.pivots.active)
        self._wide = self.design.rows < self.design.columns

    @property
    def rank(self) -> Array:
        active = counts(self.design, self.pivots.active)
        return self.design.backend.xp.sum(active, axis=1, keepdims=True)

    def _lift(self, basic: Array) -> Array:
        return self._shortest(basic if self._wide else self.aliases @ basic)

    def solve(self, request: Request) -> Solved:
        backend, xp = self.design.backend, self.design.backend.xp
        if request.forcing is not None:
            forcing = self._shortest.adjoint(backend.cast(request.forcing, self.design.dtype))
            forcing = forcing if self._wide else backend.adjoint(self.aliases) @ forcing
            request = replace(request, forcing=forcing)
        solved = self.basic.solve(request)
        x = self._lift(solved.x)
        shrinkage = lengths(backend, solved.x) / or_one(backend, lengths(backend, x))
        inherited = solved.error - request.rounding / 4 + self.alias_error + 2 * self.design.eps
        error = inherited * shrinkage + request.rounding / 4
        doubtful = solved.doubtful or backend.flags(error > 1e-2)[0]
        if request.propagate:
            x = xp.where(xp.isnan(solved.x[:, :1, :]), xp.nan, x)
        return replace(solved, x=x, error=error, doubtful=doubtful)

    def geometry(self) -> Geometry:
        design, basic = self.design, self.basic.geometry()
        backend, size = design.backend, min(design.rows, design.columns)

        def padded(x: Array, axis: int) -> Array:
            shape = (*x.shape[:axis], size - x.shape[axis], *x.shape[axis + 1 :])
            return backend.xp.concat([x, backend.zeros(shape, x.dtype)], axis=axis)

        if self._wide:
            selector = backend.cast(self.pivots.selector(design), design.dtype)
            # The level is the fit at the centre of all columns, not just the independent ones.
            keep = self.pivots.keep(design).mT
            shift = backend.xp.where(keep, basic.shift @ selector, design.caller_offsets)
            basic = Geometry(padded(selector.mT @ basic.root, 2), shift)
        order = backend.cast(self.pivots.order, backend.index_dtype)
        return Geometry(basic.root, basic.shift, padded(self.significant, 1), padded(order, 1))

    def pseudo_inverse(self) -> Array:
        return self._lift(self.basic.pseudo_inverse())
