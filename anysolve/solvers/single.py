"""The rungs whose Gram matrix is in float32. `precision.py` says where that pays."""

import math

from ..backends import SINGLE, Array, is_double
from . import cholesky, tolerances
from .attempt import Attempt
from .factor import Factor
from .host import Bound, Test
from .norms import two_norm
from .passes import Block
from .precision import (
    SAMPLED_ROWS_A_COLUMN,
    Policy,
    bulk_dtype,
    preconditions_in_single,
    saves_a_large_gram,
    single_dtype,
    tries_single,
)
from .problem import Problem, RightHandSide
from .screening import ordinary_in_single
from .sums import normal_equations
from .tall import Tall

#: A ridge keeps a column's length in range however small its values are, and a larger one shrinks
#: x. Over this length and this share of it for the data, what underflows in Aᴴb or x is negligible.
_LEAST_UNDER_A_RIDGE = 1e-6


def in_single_range(factor: Factor, rhs: RightHandSide) -> tuple[Test, ...]:
    """That no float32 product of columns, targets or weights can have left the range."""
    problem, backend = factor.problem, factor.problem.backend
    tests: list[Test] = [ordinary_in_single(backend, factor.lengths)]
    if factor.data_share is not None:
        ridged = factor.lengths, factor.data_share
        tests += [Bound(each, math.inf, _LEAST_UNDER_A_RIDGE) for each in ridged]
    targets = rhs.original
    if targets.targets is not None:
        tests.append(ordinary_in_single(backend, targets.squares, squared=True))
    if problem.weights is not None:
        tests.append(ordinary_in_single(backend, backend.sum(Block(problem).weights)))
    return tuple(tests)


def _unbiased(problem: Problem, inverse_norm: Array, limit: float) -> Test:
    """Even rounding that all leans one way must not pass for a small eigenvalue."""
    run = problem.backend.run_length(problem.columns, single_dtype(problem))
    return cholesky.Contracts(tolerances.gram_bias(SINGLE, run), inverse_norm, limit)


def _resolves(factor: Factor, limit: float) -> tuple[Test, ...]:
    """That float32's rounding hides no small eigenvalue, and that refinement will be quick."""
    unbiased = _unbiased(factor.problem, factor.inverse_norm, limit)
    return unbiased, cholesky.contracts(factor, tolerances.SINGLE_CONTRACTION)


def _sample_refuses(problem: Problem, limit: float) -> bool:
    """Whether evenly spaced rows predict a failure, where that would waste much of a pass.

    A sample of s rows overstates 1/σₙ by √(s/(s - n)).
    """
    backend, single = problem.backend, single_dtype(problem)
    if not backend.fast_float64:
        return False
    stride = problem.rows // (SAMPLED_ROWS_A_COLUMN * problem.columns)
    rows = problem.only(slice(None, None, stride))
    sample = normal_equations(rows, RightHandSide(), single, single)[0]
    gram = backend.cast(cholesky.with_ridge(problem, stride * sample), single)
    inverse = backend.diagonal(gram) ** 0.5 * backend.inverse_cholesky(gram)
    inverse_norm = two_norm(backend, inverse) * (1 - 1 / SAMPLED_ROWS_A_COLUMN) ** 0.5
    return backend.flags(_unbiased(problem, inverse_norm, limit).failed())[0]


def rounded_gram(attempt: Attempt, policy: Policy) -> Attempt | None:
    """The normal equations from TF32 products, for one target: its steps need no split either."""
    problem, targets = attempt.problem, attempt.rhs.targets
    if is_double(problem.rounding) or not problem.backend.splits(single_dtype(problem)):
        return None
    alone = targets is not None and targets.width == problem.batch == 1 and policy.steps is None
    if policy.accurate_factor or not (alone and tries_single(problem, 1, policy)):
        return None
    start = cholesky.rounded_cholesky(problem, attempt.rhs, single_dtype(problem))
    # Rows that are off by u change each direction's length by up to u/σₙ, and its square by twice.
    clear = Bound(start.factor.inverse_norm, tolerances.SINGLE_CONTRACTION / (2 * tolerances.TF32))
    contracts = cholesky.contracts(start.factor, tolerances.SINGLE_CONTRACTION)
    in_range = in_single_range(start.factor, start.rhs)
    return attempt.tried(start, policy, clear, contracts, *in_range)


def single_gram(attempt: Attempt, policy: Policy) -> Attempt | None:
    """The normal equations from float32 products, which refinement then makes good."""
    if is_double(attempt.problem.rounding):
        return None
    problem, k = attempt.problem, 0 if attempt.targets is None else attempt.targets.width
    policy = policy._replace(accurate_factor=attempt.needs_covariance(policy))
    if not tries_single(problem, k if isinstance(attempt.form, Tall) else 0, policy):
        return None
    single, bulk = single_dtype(problem), bulk_dtype(problem, policy)
    limit = tolerances.SINGLE_COVARIANCE_ERROR if policy.accurate_factor else tolerances.RANK_MARGIN
    if policy.accurate_factor and _sample_refuses(problem, limit):
        return None
    problem = problem._replace(exact_squares=policy.accurate_factor and bulk == single)
    start = cholesky.cholesky(problem, attempt.rhs, single, bulk)
    in_range = in_single_range(start.factor, start.rhs)
    tests = *_resolves(start.factor, limit), *in_range
    if start.factor.dtype != single:  # a float64 Gram matrix is the cheapest remedy
        return attempt.tried(start, policy, *tests)
    # Here it is so dear that CholeskyQR2, which is tested afterwards, is worth a poor chance.
    preconditions = cholesky.within_single_reach(start.factor), *in_range
    reusable = start.factor if saves_a_large_gram(problem) else None
    return attempt.tried(start, policy, *tests, preconditions=preconditions, gram_factor=reusable)


def single_preconditioner(attempt: Attempt, policy: Policy) -> Attempt | None:
    """A float32 factor of finer rows. Residuals stay in float64, so x keeps all its digits."""
    problem, targets = attempt.problem, attempt.rhs.targets
    if not preconditions_in_single(problem, 0 if targets is None else targets.width, policy):
        return None
    if _sample_refuses(problem, tolerances.RANK_MARGIN):
        return None
    start = cholesky.mixed_cholesky(problem, attempt.rhs, single_dtype(problem))
    in_range = in_single_range(start.factor, start.rhs)
    return attempt.tried(start, policy, *_resolves(start.factor, tolerances.RANK_MARGIN), *in_range)
