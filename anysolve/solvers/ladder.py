"""The ladder: each member of a batch climbs only as far as its conditioning requires."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..backends import Array, Backend
from ..errors import SingularMatrixError
from . import blanks, refine
from .answer import Answer, Solver
from .attempt import Attempt
from .batching import merge, partition, subset
from .groups import Groups
from .host import Bound, Test, failures, inspect
from .precision import Policy, goals
from .problem import Columns, Problem
from .refine import Iterate
from .rungs import rungs
from .screening import InRange, Screened, ordinary, screen
from .tall import Tall
from .wide import Dual


class Solved(NamedTuple):
    solver: Solver
    answer: Answer
    #: Every member passed every test at once, so nothing is spoilt or doubtful.
    settled: bool = False
    #: The factor is so good that further solves need no refinement either.
    direct: bool = False

    @property
    def masked(self) -> bool:
        """Whether rows of zero weight may have held NaN."""
        return (
            not self.settled
            or not isinstance(self.solver, Tall)
            or self.solver.factor.problem.masked
        )


def climb(
    given: Problem, targets: Columns | None, policy: Policy, *, screened: bool
) -> Solved | Screened:
    """Try each rung on the members that are left, and refine those that pass its tests.

    Unless the problem was `screened`, its first pass may show a bad or extreme value. The ladder
    then stops, and returns the problem as `screen` has mended it.
    """
    backend, attempt = given.backend, Attempt.begin(given, targets)
    members: Array = None  # those still to be solved; None for all
    indices: list[Array] = []
    parts: list[Solved] = []
    for rung in rungs(given, policy.method):
        if (tried := rung(attempt, policy)) is None:
            continue
        unscreened = not screened and attempt.start is None  # this rung was the first to read A
        attempt, now = tried, refine.first(tried.start, policy)
        ranges = _range_tests(attempt) if unscreened else ()
        verdict = _judge(attempt, now, policy, ranges)
        factor, rhs, _ = attempt.start
        if verdict.zeros and blanks.zeros_are_blank(
            attempt.given, factor, rhs, single=attempt.is_single
        ):
            attempt = attempt._replace(blank_zeros=True)
            verdict = _judge(attempt, now, policy, ranges)
        if verdict.out_of_range and (mended := _mended(given, targets)) is not None:
            return mended

        if not verdict.some_fail:
            now = now._replace(verdict=verdict.refinement)
            answer = attempt.solver.finish(attempt.start.rhs, now, policy)
            doubts = verdict.out_of_range or any(verdict.refinement) or given.backward_error > 0
            settled = unscreened and not doubts
            last = Solved(attempt.solver, answer, settled, settled and not verdict.inexact)
            return joined(backend, [*indices, members], [*parts, last]) if parts else last
        if not verdict.some_can_precondition:
            attempt = attempt._replace(preconditions=())
        if verdict.some_pass:
            failing = failures(backend, attempt.excusing(attempt.tests))
            failed, passed = partition(backend, failing, attempt.given.batch)
            solver, start, now = subset(backend, (attempt.solver, attempt.start, now), passed)
            parts.append(Solved(solver, solver.finish(start.rhs, now, policy)))
            indices.append(passed if members is None else backend.take(members, passed))
            members = failed if members is None else backend.take(members, failed)
            attempt = subset(backend, attempt, failed)
    raise _out_of_reach(given, policy)


def _mended(given: Problem, targets: Columns | None) -> Screened | None:
    """None if nothing was wrong, as with a row of zeros. A wide ridge may be negligible."""
    mended = screen(given, targets, uniformly=given.is_wide)
    return mended if mended.changed or (given.is_wide and given.penalty is not None) else None


class _Verdict(NamedTuple):
    out_of_range: bool
    #: Whether a length of zero failed a test, which it would pass if it is a blank's.
    zeros: bool
    some_fail: bool
    some_pass: bool
    some_can_precondition: bool
    #: Whether some target needs a refinement step, and more digits.
    refinement: tuple[bool, ...]
    #: Whether a first solution for other targets might need a step.
    inexact: bool


def _judge(attempt: Attempt, now: Iterate, policy: Policy, ranges: tuple[Test, ...]) -> _Verdict:
    """Everything that the host must know of an attempt, for the price of one sync."""
    problem = attempt.start.factor.problem
    asked = tuple(map(attempt.excusing, (ranges, attempt.tests, attempt.preconditions)))
    host, (asked, estimate) = inspect(problem.backend, (asked, now.estimate))
    ranges, tests, preconditions = asked

    if estimate is None:  # the first solution is sure to need a step
        inexact = host.full((1, 1, 1), True, host.xp.bool)
        needs = inexact, ~inexact
    else:
        goal = goals(problem, policy, now.eps)
        inexact = ~(estimate.iteration * estimate.inverse_norm < goal.iteration * estimate.size)
        needs = estimate.needs(goal)
    failed = failures(host, tests) if tests else host.xp.zeros_like(inexact)
    some_fail, some_pass, step, digits, some_inexact, *out_of_range = host.flags(
        failed, ~failed, *needs, inexact, *[test.failed() for test in ranges]
    )
    promising = some_fail and bool(preconditions) and host.flags(~failures(host, preconditions))[0]
    zeros = False
    if (some_fail or any(out_of_range)) and not attempt.blank_zeros:
        at_zero = [t.value == 0 for some in asked for t in some if isinstance(t, InRange)]
        zeros = bool(at_zero) and any(host.flags(*at_zero))
    return _Verdict(
        any(out_of_range), zeros, some_fail, some_pass, promising, (step, digits), some_inexact
    )


def _range_tests(attempt: Attempt) -> tuple[Test, ...]:
    """That the first pass met no bad or extreme value."""
    problem, rhs = attempt.given, attempt.rhs.original
    tests: list[Test] = [ordinary(problem, attempt.start.factor.lengths)]
    if rhs.targets is not None:
        tests.append(ordinary(problem, problem.backend.scalar(rhs.squares), squared=True))
    if isinstance(attempt.solver, Dual):
        tests += attempt.solver.range_tests()
    elif problem.penalty is not None:
        tests.append(Bound(problem.feature_ridges, math.inf, 0.0))
    return tuple(tests)


def joined(backend: Backend, indices: Sequence[Array], parts: Sequence[Solved]) -> Solved:
    solver = Groups(backend, indices, [part.solver for part in parts])
    return Solved(solver, merge(backend, indices, [part.answer for part in parts]))


def _out_of_reach(problem: Problem, policy: Policy) -> Exception:
    if policy.rcond and problem.penalty is not None and problem.is_wide:
        return ValueError(
            f"rcond={policy.rcond:g} would cut directions of a wide matrix that only the ridge "
            "determines. Pass either a ridge or rcond."
        )
    return SingularMatrixError(
        f'The matrix is rank-deficient, or too ill-conditioned for method="{policy.method}". '
        'Use method="auto", which handles any rank.'
    )
