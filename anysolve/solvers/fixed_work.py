"""A solve that never asks the host, for `sync=False`, CUDA graphs and JAX's `jit`."""

import math

from . import blanks, refine
from .attempt import Attempt
from .host import Bound, Test, failures
from .ladder import Solved
from .passes import Block
from .precision import Policy
from .problem import Columns, Problem
from .rungs import rungs, scaled_rows
from .screening import can_leave_range, ordinary
from .wide import Dual


def without_asking(given: Problem, targets: Columns | None, policy: Policy) -> Solved:
    """The first rung and a fixed number of steps, with NaN for what the tests would reject."""
    backend = given.backend
    begun = Attempt.begin(given._replace(masked=given.weights is not None), targets)
    attempt = next(filter(None, (rung(begun, policy) for rung in rungs(given, policy.method))))
    if given.is_wide and given.penalty is None:  # or uneven columns would leave its rank in doubt
        attempt = scaled_rows(attempt, policy) or attempt
    answer = attempt.solver.finish(attempt.rhs, refine.first(attempt.start, policy), policy)
    # Half the digits of the result, where a step that converges leaves nearly all.
    tests = *blanks.excused(attempt.tests), *_unscreened_tests(attempt)
    doubted = failures(backend, tests) | ~(answer.error <= policy.rounding**0.5)
    rhs = attempt.rhs.original
    if rhs.targets is not None and (attempt.is_single or can_leave_range(given, targets)):
        extreme = ordinary(given, rhs.squares, squared=True).failed()
        doubted = doubted | (extreme & blanks.varies(begun.given, rhs.targets))
    x, error, rss = (
        backend.overwrite(each, doubted, math.nan) for each in (answer.x, answer.error, answer.rss)
    )
    return Solved(attempt.solver, answer._replace(x=x, error=error, rss=rss), settled=True)


def _unscreened_tests(attempt: Attempt) -> list[Test]:
    """Against the bad and extreme values that need not show as NaN in the answer."""
    given, tests = attempt.given, list[Test]()
    backend, wide = given.backend, isinstance(attempt.form, Dual)
    if given.penalty is not None:
        tests.append(Bound(-given.feature_ridges, 0.0))
    if given.weights is not None and wide:  # the dual takes them for absent rows
        weights = Block(given).weights
        tests += [
            Bound(weights, math.inf, 0.0),
            ordinary(given, backend.sum(weights), squared=True),
        ]
    if can_leave_range(given, attempt.targets):
        tests.append(ordinary(given, attempt.start.factor.lengths))
    return tests
