"""The policy of a solve: which precision each product gets, and how many digits are wanted."""

import math
from typing import NamedTuple

from ..backends import DType, is_double
from .problem import Problem

#: From this many columns, a CPU takes longer over a float64 Gram matrix than over a float32 one
#: and its float64 refinement, unless there is more than a target for every eight columns.
_CPU_SINGLE_COLUMNS, _CPU_COLUMNS_A_TARGET = 96, 8
#: Even slow float64 multiplies this many vectors in the time that it takes to cast the matrix.
FEW_VECTORS = 8
#: Under this many columns or multiplications, even slow float64 costs less than a refinement pass.
_GPU_SINGLE_COLUMNS, _GPU_SINGLE_WORK = 16, 1 << 26
#: Float64 rows take about three refinement steps from a float32 factor. Those cost less than it
#: saves from this many columns, and columns for each target: with slow float64, and on a CPU.
_PRECONDITIONED_COLUMNS = (64, 10), (300, 128)
#: And on a card from this many multiplications, which take as long as those steps' launches.
_GPU_PRECONDITIONED_WORK = 1 << 30
#: This many take 7 ms in an RTX 4090's float64, as long as about a thousand launches.
_GPU_NULL_SPACE_WORK = 1 << 32
#: A float32 Gram matrix seldom serves a covariance, so a CPU first tries it on this many rows for
#: each column, if they are at most a sixth of all.
SAMPLED_ROWS_A_COLUMN, _SAMPLE_FROM = 4, 6


class Policy(NamedTuple):
    #: The eps of the floats that x will be rounded to.
    rounding: float = 0.0
    method: str = "auto"
    rcond: float | None = None
    #: Refine until x is correctly rounded.
    precise: bool = False
    #: The factor itself must be accurate, as a covariance needs. Refinement repairs only x.
    accurate_factor: bool = False
    #: The narrowest products allowed: False keeps all of them in working precision.
    single_products: bool = True
    #: Take this many refinement steps and never ask the host; None refines until converged.
    steps: int | None = None
    #: Whether to estimate the error. Without it only x and the residual are found.
    estimate: bool = True
    #: Also find b - Ax.
    residual: bool = False


class Goals(NamedTuple):
    """The relative errors at which refinement stops, of x scaled by its columns' lengths and of x
    in the caller's units: what the iteration leaves, and what rounding in the residual sets."""

    iteration: float
    limiting: float
    caller_iteration: float
    caller_limiting: float
    rss: float
    #: The share of ‖r‖ that the rounding of ‖Dx‖ may reach.
    residual: float = math.inf


#: A float32 residual is as good as LAPACK's float32 QR. Past this error, float64 is worth its cost.
_SINGLE_RESIDUAL_LIMIT = 1e-3
#: Residuals whose terms are rounded by up to this share of them have a sum of squares within 1e-4.
SINGLE_RESIDUAL_SHARE = 1 / 300


def goals(problem: Problem, policy: Policy, residual_eps: float) -> Goals:
    """`residual_eps` is that of the precision in which residuals are now taken."""
    rounding = policy.rounding
    if policy.precise:
        goal = rounding * 1e-4  # so that small coefficients are correctly rounded too
        return Goals(goal, goal, goal, goal, rss=16 * rounding)
    if not is_double(rounding):  # a few units in the last place
        goal = rounding * (2 if rounding > problem.eps or residual_eps < problem.eps else 8)
        limit = _SINGLE_RESIDUAL_LIMIT if residual_eps > problem.eps else goal
        statistics = policy.accurate_factor and residual_eps > problem.eps
        share = SINGLE_RESIDUAL_SHARE if statistics else math.inf
        return Goals(goal, limit, goal, limit, rss=64 * rounding, residual=share)
    if residual_eps < problem.eps:  # extended precision is paid for, so take the last digit
        return Goals(1e-15, math.inf, 1e-15, math.inf, rss=1e-11)
    # Fourteen digits. The limiting accuracy is a worst case, which many rows average out.
    limit = min(2e-14 * math.sqrt(problem.rows), 3e-11)
    if not problem.intercept:
        return Goals(1e-14, limit, 1e-14, limit, rss=1e-11)
    # Far from the data an intercept is a small difference of large terms, and more so the more
    # rows pin it down. Its digits past the tenth are not worth an extended-precision pass.
    loose = min(max(limit, 2.5e-15 * problem.rows), 1e-10)
    return Goals(1e-14, limit, loose, loose, rss=1e-11)


def single_dtype(problem: Problem) -> DType:
    backend = problem.backend
    return backend.floating(double=False, complex_=backend.is_complex(problem.dtype))


def _may_narrow(problem: Problem, policy: Policy) -> bool:
    """A named method keeps to working precision, unless that is slow and can be fallen back on."""
    allowed = policy.method == "auto" or (policy.steps is None and not problem.backend.fast_float64)
    return policy.single_products and allowed and is_double(problem.eps)


def _is_finer(problem: Problem) -> bool:
    """Whether float32 may fail to hold some column exactly."""
    mixed = problem.column_rounding is not None or problem.backward_error > 0
    return mixed or is_double(problem.rounding)


def tries_single(problem: Problem, targets: int, policy: Policy) -> bool:
    """Whether a float32 Gram matrix is worth trying before a float64 one."""
    backend, rows, columns = problem.backend, problem.rows, problem.columns
    if _is_finer(problem) or not _may_narrow(problem, policy):
        return False
    if not backend.fast_float64:
        work = problem.batch * rows * columns * (columns + targets)
        large = columns >= _GPU_SINGLE_COLUMNS and work >= _GPU_SINGLE_WORK
        second_pass_allowed = policy.steps is None or not policy.accurate_factor
        return large and second_pass_allowed and bulk_dtype(problem, policy) != problem.dtype
    return (
        not backend.accelerated  # fast float64 on a GPU is at least half as fast as float32
        and columns >= max(_CPU_SINGLE_COLUMNS, _CPU_COLUMNS_A_TARGET * targets)
        and rows >= 2 * columns
        and (rows >= _SAMPLE_FROM * SAMPLED_ROWS_A_COLUMN * columns or not policy.accurate_factor)
        and policy.steps is None
        and backend.single_products_are_exact()
    )


def preconditions_in_single(problem: Problem, targets: int, policy: Policy) -> bool:
    """The same for rows that float32 does not hold, whose residuals stay in float64."""
    backend, rows, columns = problem.backend, problem.rows, problem.columns
    least, a_target = _PRECONDITIONED_COLUMNS[backend.fast_float64]
    if columns < max(least, a_target * targets) or not targets or problem.batch > 1:
        return False
    # Only x is refined. Derivatives need more of a factor under weights, and float32 would round
    # a column before its shift.
    plain = problem.weights is None and (problem.constant is not None or not problem.intercept)
    only_x = not (policy.accurate_factor or policy.precise) and policy.steps is None
    if not (plain and only_x and _is_finer(problem) and _may_narrow(problem, policy)):
        return False
    if backend.fast_float64:
        return not backend.accelerated and rows >= _SAMPLE_FROM * SAMPLED_ROWS_A_COLUMN * columns
    return rows * columns**2 >= _GPU_PRECONDITIONED_WORK


def saves_a_large_gram(problem: Problem) -> bool:
    """Whether to seek a null space from a float32 Gram matrix, at the price of many launches."""
    return problem.batch * problem.rows * problem.columns**2 >= _GPU_NULL_SPACE_WORK


def bulk_dtype(problem: Problem, policy: Policy) -> DType:
    """Beside a float32 Gram matrix, the dtype of all other products of more than n² terms."""
    if problem.backend.fast_float64 or policy.precise or is_double(policy.rounding):
        return problem.dtype
    return single_dtype(problem)
