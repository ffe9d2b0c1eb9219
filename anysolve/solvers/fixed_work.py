"""A solve that never asks the host, for `sync=False`, CUDA graphs and JAX's `jit`."""

import math

from . import refine
from .attempt import Attempt
from .host import Bound, Test, failures
from .ladder import Solved
from .passes import Block
from .precision import Policy
from .problem import Columns, Problem
from .rungs import rungs, scaled_rows
from .screening import ordinary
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
    tests = *attempt.tests, *_unscreened_tests(attempt)
    doubted = failures(backend, tests) | ~(answer.error <= policy.rounding**0.5)
    if targets is not None and _can_leave_range(given, targets):
        # Squares of zero are those of zeros, unless they have underflowed.
        nonzero = backend.xp.any(Block(given).unshifted(targets) != 0, axis=1, keepdims=True)
        extreme = ordinary(given, attempt.rhs.original.squares, squared=True).failed()
        doubted = doubted | (extreme & nonzero)
    x, error, rss = (
        backend.overwrite(each, doubted, math.nan) for each in (answer.x, answer.error, answer.rss)
    )
    return Solved(attempt.solver, answer._replace(x=x, error=error, rss=rss), settled=True)


def _can_leave_range(given: Problem, targets: Columns | None) -> bool:
    """Products of a few float32 values cannot underflow in float64."""
    parts = (part for part in (given.matrix, given.weights, targets) if part is not None)
    return any(given.backend.eps(part.data.dtype) <= given.eps for part in parts)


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
    if _can_leave_range(given, attempt.targets):
        tests.append(ordinary(given, attempt.start.factor.lengths))
    return tests
