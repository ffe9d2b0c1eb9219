"""Running sums: rows join a triangle by matrix products alone, which is what a GPU is good at.

This is CholeskyQR2 with a first factor that comes from earlier rows. With Z the inverse of their
triangle and x their solution, each chunk adds to

    S = QᴴQ,    c = Qᴴr,    ‖r‖²,        where Q = √W·AZ and r = √W(b - Ax).

The earlier rows alone give S = I. So while S stays small it is well-conditioned, and its rounding
is not magnified by κ². Cholesky's S = LLᴴ then gives R = LᴴZ⁻¹ and Qᴴb = Rx + L⁻¹c.
"""

import math
from typing import NamedTuple

from ..backends import SINGLE, Array, Backend, DType
from . import cholesky
from .batching import stack
from .host import Bound, Test, failures, inspect
from .multipliers import Multipliers, sums_of
from .norms import or_one, tiniest, two_norm
from .passes import Block, Sums
from .precision import SINGLE_RESIDUAL_SHARE, Policy, single_dtype, tries_single
from .problem import Columns, Problem, RightHandSide
from .reduced import MERGE_ULPS, Reduced, mass_of
from .sums import gradient, normal_equations
from .tolerances import SINGLE_REACH

#: Z is renewed once S's diagonal has grown by the first factor. A chunk that takes it past the
#: second may have drowned a direction of the earlier rows in its rounding.
_RENEWAL_GROWTH, _MOST_GROWTH = 16.0, 64.0
#: ‖S - I‖ for the rows that Z was made from. Under this, S has no eigenvalue below a half.
_MOST_DEPARTURE = 0.5
#: In working precision Z may magnify by this power of eps, which is far from a null direction's.
_REACH_POWER = -0.6
#: A weight this many times the geometric mean may hide what the other rows say of the rank.
_STIFF_WEIGHT = 1e3
#: The backward error of a sum, in eps of its products.
_SUM_ULPS = 8


class Route(NamedTuple):
    #: Products are in float32; the rows are multiplied by Z.
    narrow: bool
    preconditioned: bool

    @property
    def exact(self) -> bool:
        return self.preconditioned and not self.narrow


_NARROW, _PLAIN, _EXACT = Route(True, True), Route(False, False), Route(False, True)


class Running(NamedTuple):
    route: Route
    #: The shifts, the weight sum and the rounding, in a `Reduced` that has no R.
    frame: Reduced
    #: Z and x, in the dtype of the products. Z is None on the plain route.
    basis: Array
    x: Array
    #: S, c and ‖r‖², in working precision.
    sums: Sums
    #: (B, n, 1): S's diagonal when Z was made.
    reference: Array
    #: On the host: 1/σₙ when Z was made, how far the diagonal has grown, and the rows so far.
    inverse_norm: float
    growth: float
    rows: int
    #: Some rows had weights, and are coarser than the working precision.
    weighted: bool
    #: Z and x as the next chunk takes them.
    multipliers: Multipliers

    def triangle(self, backend: Backend) -> Reduced:
        """Its `unweighted` lacks the rows that were added."""
        (gram, moments, squares), frame, xp = self.sums, self.frame, backend.xp
        L = backend.cholesky(gram)
        correction = backend.solve_triangular(L, moments, lower=True)
        R = L.mT
        if self.basis is not None:
            R = backend.solve_triangular(backend.cast(self.basis, L.dtype).mT, L, lower=True).mT
        projected = R @ backend.cast(self.x, R.dtype) + correction
        rss = xp.abs(squares - backend.squares(correction))

        eps = backend.eps(R.dtype)
        error = _SUM_ULPS * eps * (1 if self.route.preconditioned else self.inverse_norm)
        error = SINGLE / 2 if self.route.narrow else error
        error = max(error, frame.backward_error) + MERGE_ULPS * eps
        return frame._replace(R=R, projected=projected, rss=rss, backward_error=error)

    def reduced(self, backend: Backend) -> Reduced:
        reduced = self.triangle(backend)
        if not self.weighted:
            return reduced
        # The rows that were added had no stiff weights, so those changed little but their scale.
        rows = reduced.R * backend.xp.sqrt(self.rows / reduced.mass)
        if reduced.unweighted is not None:
            rows = backend.triangle(stack(backend, [reduced.unweighted, rows], 1))
        return reduced._replace(unweighted=rows)


class _Figures(NamedTuple):
    """What decides the route for a factor: its 1/σₙ and D, ‖Dx‖, and the residual sum."""

    inverse_norm: Array
    lengths: Array
    size: Array
    rss: Array

    @classmethod
    def of(cls, backend: Backend, inverse: Array, D: Array, x: Array, rss: Array) -> "_Figures":
        return cls(two_norm(backend, inverse, scales=D), D, backend.norms(D * x), rss)

    def tests(self, problem: Problem, route: Route, *, weighted: bool) -> list[Test]:
        reach = problem.eps**_REACH_POWER if route.exact and not weighted else SINGLE_REACH
        dtype = _products(problem, route)
        least = tiniest(problem.backend, dtype) / problem.backend.eps(dtype) ** 2
        tests: list[Test] = [
            Bound(self.inverse_norm, reach),
            Bound(self.lengths, least**-0.5, least**0.5),
            Bound(self.rss, 1 / least),
        ]
        if route.narrow:
            least_residual = SINGLE / SINGLE_RESIDUAL_SHARE * self.size
            tests.append(Bound(self.rss - least_residual**2, math.inf, 0.0))
        return tests


def _products(problem: Problem, route: Route) -> DType:
    return single_dtype(problem) if route.narrow else problem.dtype


def _wants_every_digit(problem: Problem, policy: Policy) -> bool:
    finest = min(policy.rounding, problem.backend.eps(problem.matrix.data.dtype))
    return policy.precise or finest <= problem.eps


def _routes(problem: Problem, targets: Columns, policy: Policy) -> list[Route]:
    """Those that the data's precision allows, cheapest first."""
    if _wants_every_digit(problem, policy):
        return [_EXACT]
    narrow = tries_single(problem._replace(column_rounding=None), targets.width, policy)
    return [_NARROW] * narrow + [_PLAIN, _EXACT]


def is_weighted_and_coarse(problem: Problem) -> bool:
    return problem.weights is not None and problem.rounding > problem.eps


def _hold(near: Backend, *tests: Test) -> bool:
    return not near.flags(failures(near, tests))[0]


def _rounded_to_single(problem: Problem, x: Array) -> Array:
    """A shift that a float32 block subtracts as it is."""
    backend = problem.backend
    return backend.cast(backend.cast(x, single_dtype(problem)), problem.dtype)


def _stiffness(problem: Problem) -> Array:
    """The largest weight over the geometric mean of the positive ones."""
    backend, xp, weights = problem.backend, problem.backend.xp, Block(problem).weights
    count = backend.sum(backend.cast(weights > 0, weights.dtype))
    mean_log = backend.sum(xp.log(or_one(backend, weights))) / count
    return xp.max(weights, axis=1, keepdims=True) / xp.exp(mean_log)


def _settled(near: Backend, frame: Reduced, column_rounding: Array) -> Reduced:
    """Once every column is known to be as coarse as its dtype, no chunk need be searched again."""
    first = int(frame.shift is not None)
    if column_rounding is None or near.flags(column_rounding[:, first:, :] < frame.rounding)[0]:
        return frame
    return frame._replace(column_rounding=None)


def begin(problem: Problem, targets: Columns, policy: Policy) -> Running | None:
    """From a centred chunk, with Z from its own Gram matrix. None if it is doubtful. One sync."""
    backend, route = problem.backend, _routes(problem, targets, policy)[0]
    dtype, weighted = _products(problem, route), is_weighted_and_coarse(problem)
    if route.narrow and problem.intercept:
        targets = targets._replace(shift=_rounded_to_single(problem, targets.shift))
    gram, rhs = normal_equations(problem, RightHandSide(targets), dtype, dtype)
    inverse = cholesky.inverse_cholesky(backend, backend.cast(gram, dtype))
    wide_inverse, lengths = backend.cast(inverse, problem.dtype), backend.diagonal(gram) ** 0.5
    x = wide_inverse @ (wide_inverse.mT @ rhs.moments)
    own: list[Test] = [Bound(_stiffness(problem), _STIFF_WEIGHT)] if weighted else []
    basis = inverse if route.preconditioned else None
    multipliers = Multipliers.of(problem, basis, backend.cast(x, dtype))
    if route.preconditioned:
        sums = multipliers.sums(problem, targets)
        departure = backend.frobenius(sums[0] - backend.eye(problem.columns, problem.dtype))
        own.append(Bound(departure, _MOST_DEPARTURE))
    else:
        sums = gram, *gradient(problem, RightHandSide(targets), x)
    figures = _Figures.of(backend, wide_inverse, lengths, x, sums[2])

    near, (figures, tests, column_rounding) = inspect(
        backend, (figures, tuple(own), problem.column_rounding)
    )
    if not _hold(near, *tests, *figures.tests(problem, route, weighted=weighted)):
        return None
    shifts = problem.matrix.shift, targets.shift
    frame = Reduced(None, None, None, mass_of(problem), *shifts, 0.0, problem.rounding)
    frame = _settled(near, frame._replace(column_rounding=problem.column_rounding), column_rounding)
    on_host = float(near.xp.max(figures.inverse_norm)), 1.0, problem.rows, weighted
    parts = basis, backend.cast(x, dtype), sums, backend.diagonal(sums[0])
    return Running(route, frame, *parts, *on_host, multipliers)


class _Renewal(NamedTuple):
    """A triangle about its mean, with its inverse and its solution."""

    reduced: Reduced
    inverse: Array
    x: Array
    figures: _Figures
    weighted: bool

    @classmethod
    def of(
        cls, problem: Problem, reduced: Reduced, routes: list[Route], *, weighted: bool
    ) -> "_Renewal":
        backend = problem.backend
        if problem.intercept:
            ones = reduced.R[:, :1, :1]
            shift = reduced.shift + reduced.R[:, :1, 1:] / ones
            level = reduced.level + reduced.projected[:, :1, :] / ones
            if _NARROW in routes:
                shift, level = (_rounded_to_single(problem, each) for each in (shift, level))
            reduced = reduced.shifted(backend, shift, level)
        inverse, lengths = backend.invert_upper(reduced.R), backend.squares(reduced.R).mT ** 0.5
        x = inverse @ reduced.projected
        figures = _Figures.of(backend, inverse, lengths, x, reduced.rss)
        return cls(reduced, inverse, x, figures, weighted)

    def running(
        self, problem: Problem, routes: list[Route], rows: int, near: Backend, seen: _Figures
    ) -> Running | None:
        """By the first route that the figures allow, as `seen` on the back end `near`."""
        backend, reduced, weighted = problem.backend, self.reduced, self.weighted
        allowed = (r for r in routes if _hold(near, *seen.tests(problem, r, weighted=weighted)))
        if (route := next(allowed, None)) is None:
            return None
        dtype = _products(problem, route)
        basis = backend.cast(self.inverse, dtype) if route.preconditioned else None
        x = backend.cast(self.x, dtype)
        # The triangle's rows are the first chunk. Z and x are rounded, so S is not quite I.
        residual = reduced.projected - reduced.R @ backend.cast(x, problem.dtype)
        Q = reduced.R if basis is None else reduced.R @ backend.cast(basis, problem.dtype)
        gram, moments, squares = sums_of(backend, Q, residual)
        frame = reduced._replace(R=None, projected=None, rss=None)
        parts = basis, x, (gram, moments, squares + reduced.rss), backend.diagonal(gram)
        on_host = float(near.xp.max(seen.inverse_norm)), 1.0, rows, weighted
        return Running(route, frame, *parts, *on_host, Multipliers.of(problem, basis, x))


def resume(
    reduced: Reduced, rows: int, problem: Problem, targets: Columns, policy: Policy
) -> Running | None:
    """From a triangle, for more chunks like this one. None if it is too close to singular."""
    if not 0 < reduced.R.shape[1] == problem.columns:
        return None
    routes = _routes(problem, targets, policy)
    renewal = _Renewal.of(problem, reduced, routes, weighted=reduced.unweighted is not None)
    return renewal.running(problem, routes, rows, *inspect(problem.backend, renewal.figures))


def extend(running: Running, problem: Problem, targets: Columns, policy: Policy) -> Running | None:
    """With one more chunk, which has no shift yet. None if that is doubtful. One sync."""
    backend, frame = problem.backend, running.frame
    weighted = running.weighted or is_weighted_and_coarse(problem)
    if (not running.route.exact and _wants_every_digit(problem, policy)) or (
        weighted and running.inverse_norm > SINGLE_REACH
    ):
        return None
    problem = problem._replace(matrix=problem.matrix._replace(shift=frame.shift))
    added = running.multipliers.sums(problem, targets._replace(shift=frame.level))
    sums = tuple(old + new for old, new in zip(running.sums, added, strict=True))
    mass = frame.mass + (problem.rows if problem.weights is None else mass_of(problem))
    frame = frame.with_rounding_of(backend, problem)._replace(mass=mass)
    rows, expected = running.rows + problem.rows, running.growth * (1 + problem.rows / running.rows)
    running = running._replace(frame=frame, sums=sums, rows=rows, weighted=weighted)

    renewal, routes = None, _routes(problem, targets, policy)
    if expected > _RENEWAL_GROWTH:
        renewal = _Renewal.of(problem, running.triangle(backend), routes, weighted=weighted)
    diagonals = backend.diagonal(sums[0]), running.reference
    magnification = renewal and _magnification(running, renewal, problem)
    asked = diagonals, magnification, sums[2], frame.column_rounding, renewal and renewal.figures
    near, (diagonals, magnification, rss, column_rounding, seen) = inspect(backend, asked)
    growth = diagonals[0] / diagonals[1]
    largest = 1 / tiniest(backend, problem.dtype)
    drowned = growth if magnification is None else near.xp.minimum(magnification, growth)
    if not _hold(near, Bound(drowned, _MOST_GROWTH), Bound(rss, largest), Bound(growth, largest)):
        return None
    if renewal is not None and seen is not None:
        return renewal.running(problem, routes, rows, near, seen)
    frame = _settled(near, frame, column_rounding)
    return running._replace(frame=frame, growth=float(near.xp.max(growth)))


def _magnification(running: Running, renewal: _Renewal, problem: Problem) -> Array:
    """How much more S's rounding is magnified than when Z was made. The diagonal's growth only
    bounds this, and is far more for a long chunk that is like the earlier rows."""
    backend, gram = problem.backend, running.sums[0]
    if not running.route.preconditioned:
        return (renewal.figures.inverse_norm / running.inverse_norm) ** 2
    lengths = or_one(backend, backend.diagonal(gram)) ** 0.5
    return two_norm(backend, lengths * cholesky.inverse_cholesky(backend, gram)) ** 2
