"""Send a batch to the ladder, setting aside the members that it must not see as they are."""

import math
from typing import cast

from ..backends import Array
from .answer import Answer
from .batching import partition, subset
from .fixed_work import without_asking
from .groups import Blank
from .ladder import Solved, climb, joined
from .precision import Policy
from .problem import Columns, Problem
from .rank_rule import arithmetic_noise
from .rungs import starts_from_gram
from .screening import Screened, screen
from .wide import Dual


def solve(problem: Problem, targets: Columns | None, policy: Policy) -> Solved:
    """Factor a problem and solve it. A member or target that holds a bad value gives NaN.

    Without targets the answer is a column of zeros, and `Solved.solver` can take them later.
    """
    if problem.batch == 0 or problem.columns == 0:
        return _blank(problem, targets, policy, 0.0)
    if policy.steps is not None:
        return without_asking(problem, targets, policy)
    if problem.is_wide and problem.uneven_ridge:  # the dual divides by each penalty
        unpenalised = (problem.feature_ridges == 0) & (problem.ridge > 0)
        problem = problem._replace(stacked_ridge=problem.backend.flags(unpenalised)[0])
    if not starts_from_gram(problem, policy):  # LAPACK's QR and SVD must not see a NaN
        return _in_groups(screen(problem, targets, uniformly=problem.is_wide), policy)
    found = climb(problem, targets, policy, screened=False)
    return found if isinstance(found, Solved) else _in_groups(found, policy)


def _in_groups(screened: Screened, policy: Policy) -> Solved:
    """Spoilt members give NaN. Of wide ones, a negligible ridge acts as its limit, none."""
    problem, targets, spoilt, _ = screened
    backend, groups = problem.backend, [(spoilt, problem), (~spoilt, problem)]
    if problem.is_wide and problem.penalty is not None:
        ridged, unridged = _ridge_matters(problem, policy), problem.ridge == 0
        groups[1:] = [
            (~spoilt & ridged, problem),
            (~spoilt & unridged, _without_ridge(problem)),
            (~spoilt & ~ridged & ~unridged, _vanishing_ridge(problem)),
        ]

    indices, parts = [], []
    for mask, posed in groups:
        index = partition(backend, mask, problem.batch)[0]
        if index.shape[0] == 0:
            continue
        whole = index.shape[0] == problem.batch
        part, own = (posed, targets) if whole else subset(backend, (posed, targets), index)
        if mask is spoilt:
            parts.append(_blank(part, own, policy, math.nan))
        else:
            parts.append(cast(Solved, climb(part, own, policy, screened=True)))
        indices.append(index)
    return joined(backend, indices, parts) if len(parts) > 1 else parts[0]


def _without_ridge(problem: Problem) -> Problem:
    return problem._replace(penalty=None, uneven_ridge=False)


def _vanishing_ridge(problem: Problem) -> Problem:
    """No penalty; but as under any ridge, the input's rounding cuts no direction."""
    return _without_ridge(problem)._replace(rounding=problem.eps, column_rounding=None)


def _ridge_matters(problem: Problem, policy: Policy) -> Array:
    """The wide members whose ridge is over the columns' rounding, or would move x by over eps."""
    backend, dual = problem.backend, Dual.of(problem)
    share = problem.ridge / dual.spread_of_columns()[0]
    # Without its ridge, the rank rule would measure such a column against its offset.
    faint = (share > 0) & (share < arithmetic_noise(problem) ** 2) & ~dual.has_buried_column()
    if not backend.flags(faint)[0]:
        return problem.ridge > 0
    limit = solve(_vanishing_ridge(problem), None, policy._replace(method="auto")).solver
    return (problem.ridge > 0) & ~(faint & (share * limit.cond**2 < problem.eps))


def no_answer(problem: Problem, policy: Policy) -> Answer:
    """For no targets."""
    nothing = Columns(problem.backend.zeros((1, problem.rows, 0), problem.dtype))
    return Blank(problem, 0.0).solve(nothing, None, policy)


def _blank(problem: Problem, targets: Columns | None, policy: Policy, value: float) -> Solved:
    solver = Blank(problem, value)
    return Solved(solver, solver.solve(targets, None, policy))
