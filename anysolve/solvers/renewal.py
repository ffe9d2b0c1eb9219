"""From the triangle of the rows so far, the Z and x that `running.py` multiplies later ones by."""

from typing import NamedTuple

from ..backends import Array
from .multipliers import Faint, Multipliers
from .norms import two_norm
from .precision import single_dtype
from .problem import Problem
from .qr import Triangle, pinned
from .reduced import Reduced
from .routes import NARROW, Figures, Route
from .weak import Weak, faint_columns, independence


def rounded_to_single(problem: Problem, x: Array) -> Array:
    """A shift that a float32 block subtracts as it is."""
    backend = problem.backend
    return backend.cast(backend.cast(x, single_dtype(problem)), problem.dtype)


def with_weak_columns(problem: Problem, reduced: Reduced) -> tuple[Reduced, Weak, tuple[int, ...]]:
    """A triangle whose blank columns have rows of zeros, those columns, and the faint ones."""
    backend, xp, R = problem.backend, problem.backend.xp, reduced.R
    live = xp.any(R != 0, axis=1, keepdims=True).mT
    weak = Weak(backend.cast(~live, R.dtype))
    some_blank, misplaced = backend.flags(~live, ~live & (R != 0))
    if misplaced:  # a reflection passes over a blank column, and leaves any row in its place
        R, projected, rss = pinned(problem, Triangle(R, reduced.projected, None), live)
        R, projected = weak.cleared(weak.cleared(R).mT).mT, weak.cleared(projected)
        reduced = reduced._replace(R=R, projected=projected, rss=reduced.rss + rss)
    shares = independence(backend, backend.diagonal(R), backend.squares(R).mT ** 0.5)
    return reduced, weak if some_blank else Weak(), faint_columns(backend.to_numpy(shares))


class Renewal(NamedTuple):
    """A triangle about its mean, with its inverse and its solution."""

    reduced: Reduced
    inverse: Array
    x: Array
    faint: Faint | None
    figures: Figures
    weak: Weak
    weighted: bool

    @classmethod
    def of(
        cls, problem: Problem, reduced: Reduced, routes: list[Route], weak: Weak, *, weighted: bool
    ) -> "Renewal":
        backend = problem.backend
        if problem.intercept:
            ones = reduced.R[:, :1, :1]
            shift = reduced.shift + reduced.R[:, :1, 1:] / ones
            level = reduced.level + reduced.projected[:, :1, :] / ones
            if NARROW in routes:
                shift, level = (rounded_to_single(problem, each) for each in (shift, level))
            reduced = reduced.shifted(backend, shift, level)
        inverse = weak.inverse(backend, reduced.R)
        lengths = weak.filled(backend.squares(reduced.R).mT ** 0.5)
        # A faint column's coefficient is so long that float32 would lose r, so x leaves it out.
        strong = backend.where(weak.strong.mT, inverse, 0.0) if weak.faint else inverse
        x = strong @ reduced.projected
        figures = Figures.of(backend, inverse, lengths, x, reduced.rss)
        if not weak.faint:
            return cls(reduced, inverse, x, None, figures, weak, weighted)
        rows, projected = (backend.xp.take(each, weak.places, axis=1) for each in reduced[:2])
        y, identity = projected - rows @ x, backend.eye(problem.columns, rows.dtype)
        figures = figures._replace(
            size=figures.size + backend.norms(y),
            strong_norm=two_norm(backend, strong, scales=lengths),
            departure=backend.frobenius(rows @ inverse - backend.take(identity, weak.places)),
        )
        basis = backend.xp.take(inverse, weak.places, axis=2)
        faint = Faint(weak.faint, basis, backend.cast(y, single_dtype(problem)))
        return cls(reduced, inverse, x, faint, figures, weak, weighted)

    def rounded(self, problem: Problem, route: Route) -> tuple[Array, Array, Multipliers]:
        """Z and x as this route's products round them, and as they take them."""
        backend, dtype, faint = problem.backend, route.dtype(problem), self.faint
        basis, x = None, backend.cast(self.x, dtype)
        if route.preconditioned:
            basis = backend.cast(self.weak.alert(backend, self.inverse, dtype), dtype)
        multipliers = Multipliers.of(problem, basis, x)._replace(faint=faint)
        if faint is None:
            return basis, x, multipliers
        basis, x, y = (backend.cast(each, problem.dtype) for each in (basis, x, faint.y))
        basis = backend.xp.where(self.weak.strong.mT, basis, self.inverse)
        return basis, x + faint.basis @ y, multipliers
