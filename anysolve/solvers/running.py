"""Running sums: rows join a triangle by matrix products alone, which is what a GPU is good at.

This is CholeskyQR2 with a first factor that comes from earlier rows. With Z the inverse of their
triangle and x their solution, each chunk adds to

    S = QᴴQ,    c = Qᴴr,    ‖r‖²,        where Q = √W·AZ and r = √W(b - Ax).

The earlier rows alone give S = I. So while S stays small it is well-conditioned, and its rounding
is not magnified by κ². Cholesky's S = LLᴴ then gives R = LᴴZ⁻¹ and Qᴴb = Rx + L⁻¹c.
"""

import math
from typing import NamedTuple

from ..backends import SINGLE, Array, Backend
from . import cholesky
from .batching import stack
from .host import Bound, Test, failures, inspect
from .multipliers import Multipliers, sums_of
from .norms import or_one, tiniest, two_norm
from .passes import Block, Sums
from .precision import Policy
from .problem import Columns, Problem, RightHandSide
from .reduced import Reduced, mass_of
from .renewal import Renewal, rounded_to_single, with_weak_columns
from .routes import MOST_DEPARTURE, NARROW, Figures, Route, routes_for, wants_every_digit
from .sums import gradient, normal_equations
from .tolerances import SINGLE_REACH, SUM_ULPS
from .weak import FAINT_FROM, Weak, faint_columns, independence

#: Z is renewed once S's diagonal has grown by the first factor. A chunk that takes it past the
#: second may have drowned a direction of the earlier rows in its rounding.
_RENEWAL_GROWTH, _MOST_GROWTH = 16.0, 64.0
#: A weight this many times the geometric mean may hide what the other rows say of the rank.
_STIFF_WEIGHT = 1e3


class Running(NamedTuple):
    route: Route
    #: The shifts, the weight sum and the rounding, in a `Reduced` that has no R.
    frame: Reduced
    #: Z and x, as the products round them. Z is None on the plain route.
    basis: Array
    x: Array
    #: S, c and ‖r‖², in working precision.
    sums: Sums
    #: (B, n, 1): S's diagonal when Z was made.
    reference: Array
    #: On the host: 1/σₙ when Z was made, with and without the faint columns; and the rows so far.
    inverse_norm: float
    strong_norm: float
    rows: int
    #: Some rows had weights, and are coarser than the working precision.
    weighted: bool
    #: Z and x as the next chunk takes them.
    multipliers: Multipliers
    weak: Weak
    #: On the host: how far S's diagonal has grown.
    growth: float = 1.0

    def triangle(self, backend: Backend) -> Reduced:
        """Its `unweighted` lacks the rows that were added."""
        (gram, moments, squares), frame, xp = self.sums, self.frame, backend.xp
        L = backend.cholesky(self.weak.pinned(backend, gram))
        correction = backend.solve_triangular(L, moments, lower=True)
        R = L.mT
        if self.basis is not None:
            R = backend.solve_triangular(backend.cast(self.basis, L.dtype).mT, L, lower=True).mT
        R = self.weak.cleared(R)
        projected = R @ backend.cast(self.x, R.dtype) + correction
        rss = xp.abs(squares - backend.squares(correction))

        eps = backend.eps(R.dtype)
        error = SUM_ULPS * eps * (1 if self.route.preconditioned else self.inverse_norm)
        error = SINGLE / 2 if self.route.narrow else error
        gain = self.strong_norm if self.weak.faint else math.inf
        frame = frame.with_error(backend, error, gain)
        return frame._replace(R=R, projected=projected, rss=rss)

    def reduced(self, backend: Backend) -> Reduced:
        reduced = self.triangle(backend)
        if not self.weighted:
            return reduced
        # The rows that were added had no stiff weights, so those changed little but their scale.
        rows = reduced.R * backend.xp.sqrt(self.rows / reduced.mass)
        if reduced.unweighted is not None:
            rows = backend.triangle(stack(backend, [reduced.unweighted, rows], 1))
        return reduced._replace(unweighted=rows)


def is_weighted_and_coarse(problem: Problem) -> bool:
    return problem.weights is not None and problem.rounding > problem.eps


def _hold(near: Backend, *tests: Test) -> bool:
    return not near.flags(failures(near, tests))[0]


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
    backend, route = problem.backend, routes_for(problem, targets, policy)[0]
    dtype, weighted = route.dtype(problem), is_weighted_and_coarse(problem)
    if route.narrow and problem.intercept:
        targets = targets._replace(shift=rounded_to_single(problem, targets.shift))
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
        own.append(Bound(departure, MOST_DEPARTURE))
    else:
        sums = gram, *gradient(problem, RightHandSide(targets), x)
    figures = Figures.of(backend, wide_inverse, lengths, x, sums[2])

    asked = figures, tuple(own), problem.column_rounding, backend.diagonal(wide_inverse)
    near, (figures, tests, column_rounding, diagonal) = inspect(backend, asked)
    if not _hold(near, *tests, *figures.tests(problem, route, weighted=weighted)):
        return None
    norms = figures.largest_norms(near)
    if route.narrow and norms[0] > FAINT_FROM:
        shares = independence(near, 1 / diagonal, figures.lengths)
        if faint_columns(near.to_numpy(shares)):
            return None  # `resume` can set those apart
    shifts = problem.matrix.shift, targets.shift
    frame = Reduced(None, None, None, mass_of(problem), *shifts, 0.0, problem.rounding)
    frame = _settled(near, frame._replace(column_rounding=problem.column_rounding), column_rounding)
    parts = basis, backend.cast(x, dtype), sums, backend.diagonal(sums[0])
    return Running(route, frame, *parts, *norms, problem.rows, weighted, multipliers, Weak())


def _renewed(
    problem: Problem, renewal: Renewal, routes: list[Route], rows: int, near: Backend, seen: Figures
) -> Running | None:
    """By the first route that the figures allow, as `seen` on the back end `near`."""
    backend, (reduced, *_, weak, weighted) = problem.backend, renewal
    allowed = (r for r in routes if _hold(near, *seen.tests(problem, r, weighted=weighted)))
    if (route := next(allowed, None)) is None:
        return None
    basis, x, multipliers = renewal.rounded(problem, route)
    # The triangle's rows are the first chunk. Z and x are rounded, so S is not quite I.
    residual = reduced.projected - reduced.R @ backend.cast(x, problem.dtype)
    Q = reduced.R if basis is None else reduced.R @ backend.cast(basis, problem.dtype)
    gram, moments, squares = sums_of(backend, Q, residual)
    frame = reduced._replace(R=None, projected=None, rss=None)
    parts = basis, x, (gram, moments, squares + reduced.rss), weak.filled(backend.diagonal(gram))
    norms = seen.largest_norms(near)
    return Running(route, frame, *parts, *norms, rows, weighted, multipliers, weak)


def resume(
    reduced: Reduced, rows: int, problem: Problem, targets: Columns, policy: Policy
) -> Running | None:
    """From a triangle, for more chunks like this one. None if it is too close to singular."""
    if not 0 < reduced.R.shape[1] == problem.columns:
        return None
    backend, routes = problem.backend, routes_for(problem, targets, policy)
    reduced, weak, faint = with_weak_columns(problem, reduced)

    def by(routes: list[Route], weak: Weak) -> Running | None:
        weighted = reduced.unweighted is not None
        renewal = Renewal.of(problem, reduced, routes, weak, weighted=weighted)
        return _renewed(problem, renewal, routes, rows, *inspect(backend, renewal.figures))

    if faint and NARROW in routes:
        return by([NARROW], weak.with_faint(backend, faint, problem.columns)) or by(routes, weak)
    return by(routes, weak)


def extend(running: Running, problem: Problem, targets: Columns, policy: Policy) -> Running | None:
    """With one more chunk, which has no shift yet. None if that is doubtful. One sync."""
    backend, frame = problem.backend, running.frame
    weighted = running.weighted or is_weighted_and_coarse(problem)
    if (not running.route.exact and wants_every_digit(problem, policy)) or (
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

    renewal, routes = None, [NARROW] if running.weak.faint else routes_for(problem, targets, policy)
    if expected > _RENEWAL_GROWTH:
        so_far = running.triangle(backend)
        renewal = Renewal.of(problem, so_far, routes, running.weak, weighted=weighted)
    diagonals = backend.diagonal(sums[0]), running.reference, running.weak.blank
    renewed = renewal and (_magnification(running, renewal, problem), renewal.figures)
    asked = diagonals, sums[2], frame.column_rounding, renewed
    near, ((diagonal, reference, blank), rss, column_rounding, renewed) = inspect(backend, asked)
    growth, largest = diagonal / reference, 1 / tiniest(backend, problem.dtype)
    limit = largest if renewed and _is_harmless(near, rss, *renewed) else _MOST_GROWTH
    asleep = () if blank is None else (Bound(diagonal * blank, 0.0),)
    if not _hold(near, Bound(growth, limit), Bound(rss, largest), *asleep):
        return None
    if renewal and renewed:
        return _renewed(problem, renewal, routes, rows, near, renewed[1])
    frame = _settled(near, frame, column_rounding)
    return running._replace(frame=frame, growth=float(near.xp.max(growth)))


def _magnification(running: Running, renewal: Renewal, problem: Problem) -> Array:
    """How much more S's rounding is magnified than when Z was made. The diagonal's growth only
    bounds this, and is far more for a long chunk that is like the earlier rows."""
    backend, gram = problem.backend, running.weak.pinned(problem.backend, running.sums[0])
    if not running.route.preconditioned:
        return (renewal.figures.inverse_norm / running.inverse_norm) ** 2
    lengths = or_one(backend, backend.diagonal(gram)) ** 0.5
    return two_norm(backend, lengths * cholesky.inverse_cholesky(backend, gram)) ** 2


def _is_harmless(near: Backend, squares: Array, magnification: Array, seen: Figures) -> bool:
    """Whether any growth of the diagonal is. The earlier x may miss the new rows so far that ‖r‖²,
    these `squares`, would cancel against its correction."""
    cancels = Bound(squares - _MOST_GROWTH * seen.rss, 0.0)
    return _hold(near, Bound(magnification, _MOST_GROWTH), cancels)
