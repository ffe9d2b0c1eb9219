"""Which products the running sums of `running.py` take, by the data's precision and condition."""

import math
from typing import NamedTuple

from ..backends import SINGLE, Array, Backend, DType
from .host import Bound, Test
from .norms import tiniest, two_norm
from .precision import SINGLE_RESIDUAL_SHARE, Policy, single_dtype, tries_single
from .problem import Columns, Problem
from .tolerances import SINGLE_REACH

#: ‖S - I‖ for the rows that Z was made from. Under this, S has no eigenvalue below a half.
MOST_DEPARTURE = 0.5
#: In working precision Z may magnify by this power of eps, which is far from a null direction's.
_REACH_POWER = -0.6


class Route(NamedTuple):
    #: Products are in float32; the rows are multiplied by Z.
    narrow: bool
    preconditioned: bool

    @property
    def exact(self) -> bool:
        return self.preconditioned and not self.narrow

    def dtype(self, problem: Problem) -> DType:
        return single_dtype(problem) if self.narrow else problem.dtype


NARROW, _PLAIN, _EXACT = Route(True, True), Route(False, False), Route(False, True)


def wants_every_digit(problem: Problem, policy: Policy) -> bool:
    finest = min(policy.rounding, problem.backend.eps(problem.matrix.data.dtype))
    return policy.precise or finest <= problem.eps


def routes_for(problem: Problem, targets: Columns, policy: Policy) -> list[Route]:
    """Those that the data's precision allows, cheapest first."""
    if wants_every_digit(problem, policy):
        return [_EXACT]
    narrow = tries_single(problem._replace(column_rounding=None), targets.width, policy)
    return [NARROW] * narrow + [_PLAIN, _EXACT]


class Figures(NamedTuple):
    """What decides the route for a factor: its 1/σₙ and D, ‖Dx‖, and the residual sum."""

    inverse_norm: Array
    lengths: Array
    size: Array
    rss: Array
    #: With faint columns, which only the narrow route sets apart: 1/σₙ without them, and ‖RZ - I‖.
    strong_norm: Array = None
    departure: Array = None

    @classmethod
    def of(cls, backend: Backend, inverse: Array, D: Array, x: Array, rss: Array) -> "Figures":
        return cls(two_norm(backend, inverse, scales=D), D, backend.norms(D * x), rss)

    def tests(self, problem: Problem, route: Route, *, weighted: bool) -> list[Test]:
        has_faint, dtype = self.strong_norm is not None, route.dtype(problem)
        reaches_far = (route.exact or has_faint) and not weighted
        least = tiniest(problem.backend, dtype) / problem.backend.eps(dtype) ** 2
        tests: list[Test] = [
            Bound(self.inverse_norm, problem.eps**_REACH_POWER if reaches_far else SINGLE_REACH),
            Bound(self.lengths, least**-0.5, least**0.5),
            Bound(self.rss, 1 / least),
        ]
        if has_faint:
            tests.append(Bound(self.departure, MOST_DEPARTURE))
            tests.append(Bound(self.strong_norm, SINGLE_REACH))
        if route.narrow:
            least_residual = SINGLE / SINGLE_RESIDUAL_SHARE * self.size
            tests.append(Bound(self.rss - least_residual**2, math.inf, 0.0))
        return tests

    def largest_norms(self, near: Backend) -> tuple[float, float]:
        """The largest 1/σₙ of any member, with and without the faint columns."""
        strong_norm = self.inverse_norm if self.strong_norm is None else self.strong_norm
        return float(near.xp.max(self.inverse_norm)), float(near.xp.max(strong_norm))
