"""The rungs of the ladder, and which of them each problem may climb.

A rung takes the attempt before it and returns its own, or None if it has no chance. The members
that pass an attempt's tests are accepted there.
"""

import math
from collections.abc import Callable, Sequence

from . import cholesky, cholesky_qr, lu, pinv, rank_rule, spectrum, tolerances
from .answer import counts
from .attempt import Attempt
from .factor import Start
from .host import Bound, Test, failures
from .precision import Policy
from .problem import Problem
from .qr import qr, triangulate
from .rank import deficient, guessed
from .single import in_single_range, rounded_gram, single_gram, single_preconditioner
from .svd import svd
from .tall import Tall, start_from
from .wide import Dual

type Rung = Callable[[Attempt, Policy], Attempt | None]


def elimination(attempt: Attempt, policy: Policy) -> Attempt | None:
    problem, targets = attempt.problem, attempt.rhs.targets
    if not lu.suits(problem) or targets is None or policy.steps is not None:
        return None
    start, stable = lu.lu(problem, attempt.rhs, targets)
    return attempt.tried(start, policy, stable, noise=_householder_noise(attempt))


def gram(attempt: Attempt, policy: Policy) -> Attempt:
    """The normal equations in working precision."""
    start, eps = cholesky.cholesky(attempt.problem, attempt.rhs), attempt.problem.eps
    limit = (
        tolerances.gram_contraction(eps) if policy.method == "auto" else tolerances.PRECONDITIONS
    )
    tests = [cholesky.contracts(start.factor, limit)]
    if attempt.needs_covariance(policy):
        tests.append(cholesky.serves_covariance(start.factor))
    preconditions = (cholesky.contracts(start.factor, tolerances.PRECONDITIONS),)
    return attempt.tried(
        start, policy, *tests, preconditions=preconditions, gram_factor=start.factor
    )


def second_gram(attempt: Attempt, policy: Policy) -> Attempt | None:
    """CholeskyQR2, where the last rung's Gram factor can precondition it."""
    if not attempt.preconditions:
        return None
    factor, worked = cholesky.cholesky_qr2(attempt.start.factor)
    factor = factor._replace(method="cholesky") if policy.method == "cholesky" else factor
    tests = [worked, *attempt.preconditions]
    if factor.dtype != attempt.problem.dtype:
        tests.append(cholesky.within_single_reach(factor))
    return attempt.tried(start_from(factor, attempt.rhs), policy, *tests)


def _factor_eps(attempt: Attempt, policy: Policy) -> float:
    """A named QR is as good as Householder's would be in the precision of the result."""
    problem = attempt.problem
    return problem.eps if policy.precise or problem.is_dual else max(policy.rounding, problem.eps)


def _takes_cholesky_qr(problem: Problem, policy: Policy) -> bool:
    return policy.steps is None and cholesky_qr.pays(problem)


def starts_from_gram(given: Problem, policy: Policy) -> bool:
    """Whether the first rung takes a Gram matrix, which shows any bad value for free."""
    if policy.method in ("qr", "pinv"):
        return _takes_cholesky_qr(given, policy)
    return policy.method in ("auto", "cholesky")


def qr_from_gram(attempt: Attempt, policy: Policy) -> Attempt | None:
    """CholeskyQR: the Gram matrix's factor is the R of A = QR, if AR⁻¹ is orthonormal."""
    if not _takes_cholesky_qr(attempt.problem, policy):
        return None
    start = cholesky.cholesky(attempt.problem, attempt.rhs)
    start = start._replace(factor=start.factor._replace(method="qr"))
    orthonormal = cholesky_qr.is_orthonormal(start.factor, _factor_eps(attempt, policy))
    preconditions = (cholesky_qr.within_reach(start.factor),)
    return attempt.tried(start, policy, orthonormal, preconditions=preconditions)


def qr_from_single_gram(attempt: Attempt, policy: Policy) -> Attempt | None:
    """The same from float32 products, where Q is orthonormal only after a second round."""
    first = single_gram(attempt, policy) if _takes_cholesky_qr(attempt.problem, policy) else None
    return first and first._replace(tests=(_passed_by_none(first.start),))


def _passed_by_none(start: Start) -> Test:
    return Bound(start.factor.cond, -math.inf)


def pinv_from_gram(attempt: Attempt, policy: Policy) -> Attempt | None:
    """The pseudo-inverse by CholeskyQR, if that suits every member."""
    if not _takes_cholesky_qr(attempt.problem, policy):
        return None
    first = cholesky.cholesky(attempt.problem, attempt.rhs)
    found = cholesky_qr.orthogonalise(first.factor, _factor_eps(attempt, policy))
    if found is None:  # the ladder still looks at this factor for bad values
        return attempt.tried(first, policy, _passed_by_none(first))
    start = pinv.by_cholesky_qr(first, found)
    tests = _within_reach(attempt, start, tolerances.REACH)
    return attempt.tried(start, policy, *tests, noise=_householder_noise(attempt))


def null_space(attempt: Attempt, policy: Policy) -> Attempt | None:
    """Exact dependence, guessed from the Gram matrix and checked on the rows."""
    failed = attempt.gram_factor
    if failed is None or policy.rcond is not None:
        return None
    backend, guess = attempt.problem.backend, guessed.from_gram
    if failed.dtype != attempt.problem.dtype:  # the ladder has screened only for float64's range
        in_range = attempt.excusing(in_single_range(failed, attempt.rhs))
        if backend.flags(failures(backend, in_range))[0]:
            return None
        guess = guessed.from_single_gram
    found = guess(failed, attempt.rhs, policy)
    return found and attempt._replace(solver=found[0], start=found[1], tests=found[2])


def _householder_noise(attempt: Attempt) -> float:
    return tolerances.householder_rounding(attempt.problem.eps, attempt.problem.rows)


def _within_reach(attempt: Attempt, start: Start, limit: float) -> tuple[Test, ...]:
    """The rows of a wide matrix are factored unscaled, so their own condition counts too."""
    unridged_wide = isinstance(attempt.form, Dual) and attempt.given.penalty is None
    return (Bound(start.factor.cond, limit / attempt.problem.eps),) if unridged_wide else ()


def householder(attempt: Attempt, policy: Policy) -> Attempt:
    triangle = triangulate(attempt.problem, attempt.rhs.targets)
    start = qr(attempt.problem, attempt.rhs, triangle)
    tests = _within_reach(attempt, start, tolerances.REACH)
    return attempt.tried(
        start, policy, *tests, noise=_householder_noise(attempt), triangle=triangle
    )


def pseudo_inverse(attempt: Attempt, policy: Policy) -> Attempt:
    start, triangle = pinv.pinv(attempt.problem, attempt.rhs)
    tests = _within_reach(attempt, start, tolerances.REACH)
    return attempt.tried(
        start, policy, *tests, noise=_householder_noise(attempt), triangle=triangle
    )


def full_spectrum(attempt: Attempt, policy: Policy) -> Attempt:
    """Settle a doubtful rank by the singular values of R, and keep the factor if it is full."""
    problem, backend = rank_rule.with_exact_columns(attempt.problem), attempt.problem.backend
    triangle = attempt.triangle or triangulate(problem, attempt.rhs.targets)
    found = spectrum.of_triangle(problem, triangle, policy.rcond)
    start = attempt.start
    if policy.method == "svd":
        start = svd(
            problem, attempt.rhs, triangle, spectrum.for_truncation(problem, triangle.R, found)
        )
    factor = start.factor
    if factor.pseudo_inverse is None and backend.flags(found.kept[:, -1:, :])[0]:
        factor = deficient.steadied(factor)
    start = start._replace(factor=factor._replace(cond=found.cond(problem)))
    tests = (Bound(backend.cast(~found.kept[:, -1:, :], problem.real_dtype), 0.0),)
    attempt = attempt._replace(problem=problem, rhs=start.rhs, triangle=triangle, spectrum=found)
    return attempt._replace(solver=Tall(start.factor), start=start, tests=tests)


def cut_spectrum(attempt: Attempt, policy: Policy) -> Attempt:
    assert attempt.triangle is not None and attempt.spectrum is not None
    solver, start = deficient.from_triangle(
        attempt.problem, attempt.rhs, attempt.triangle, attempt.spectrum, policy
    )
    return attempt._replace(solver=solver, start=start, tests=())


# For wide matrices


def svd_of_transpose(attempt: Attempt, policy: Policy) -> Attempt:
    problem = attempt.problem
    triangle = triangulate(problem, None)
    start = svd(problem, attempt.rhs, triangle, spectrum.decompose(problem, triangle.R, 0.0))
    # Scaled columns do better from the point where half the digits are at stake.
    return attempt.tried(start, policy, *_within_reach(attempt, start, problem.eps**0.5))


def _with_cond(attempt: Attempt, dual: Dual, *rank_tests: Test) -> Attempt:
    return attempt._replace(form=dual, solver=dual, tests=(*attempt.factor_tests, *rank_tests))


def scaled_rows(attempt: Attempt, policy: Policy) -> Attempt | None:
    """Keep the last factor, but take the condition number from the scaled columns."""
    if attempt.start is None or attempt.solver.measured:
        return None
    dual = attempt.solver.measure_cond()
    return _with_cond(attempt, dual, *dual.rank_tests(policy))


def independent_rows(attempt: Attempt, policy: Policy) -> Attempt:
    """Keep the last factor, but settle the rank by the singular values."""
    dual, backend = attempt.solver, attempt.problem.backend
    found = deficient.wide_spectrum(dual.problem, policy.rcond)
    lacking = backend.cast(dual.rank - counts(backend, found.kept), dual.problem.real_dtype)
    dual = dual._replace(cond=found.cond(dual.problem), measured=True)
    return _with_cond(attempt, dual, Bound(lacking, 0.0))


def independent_columns(attempt: Attempt, policy: Policy) -> Attempt:
    solver, start = deficient.from_rows(attempt.given, attempt.targets, policy)
    return attempt._replace(solver=solver, start=start, tests=())


#: A Gram matrix in float32 and then in working precision, each followed by its remedies.
_SINGLE = single_preconditioner, rounded_gram, single_gram, second_gram, null_space
_WORKING = gram, second_gram, null_space
#: For each method: the rungs for a tall matrix, for a wide one with a ridge, and without.
LADDERS: dict[str, tuple[Sequence[Rung], ...]] = {
    "auto": (
        (elimination, *_SINGLE, *_WORKING, householder, full_spectrum, cut_spectrum),
        (single_gram, second_gram, gram, second_gram, householder),
        (single_gram, scaled_rows, gram, scaled_rows, independent_columns),
    ),
    "cholesky": (
        (single_gram, second_gram, gram, second_gram),
        (gram,),
        (gram, scaled_rows, independent_rows),
    ),
    "qr": (
        (qr_from_single_gram, second_gram, qr_from_gram, second_gram, householder, full_spectrum),
        (householder,),
        (householder, independent_rows),
    ),
    "pinv": (
        (pinv_from_gram, pseudo_inverse, full_spectrum),
        (pinv_from_gram, pseudo_inverse),
        (pinv_from_gram, pseudo_inverse, independent_rows),
    ),
    "svd": (
        (full_spectrum, cut_spectrum),
        (svd_of_transpose,),
        (svd_of_transpose, independent_columns),
    ),
}


def rungs(problem: Problem, method: str) -> Sequence[Rung]:
    tall, ridged, plain = LADDERS[method]
    return (plain if problem.penalty is None else ridged) if problem.is_wide else tall
