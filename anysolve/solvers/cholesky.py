"""Least squares by the normal equations, and CholeskyQR2, which makes their factor exact."""

from typing import NamedTuple

from ..backends import Array, Backend, DType
from . import tolerances
from .factor import Factor, Start
from .host import Bound, Test
from .norms import root_norm, start_for, two_norms
from .problem import Problem, RightHandSide
from .sums import normal_equations, preconditioned_gram


def cholesky(
    problem: Problem, rhs: RightHandSide, gram_dtype: DType = None, dtype: DType = None
) -> Start:
    """Solve (AᴴWA + λ) x = AᴴWb + c.

    One pass gives the Gram matrix G = AᴴWA and the moments AᴴWb. Cholesky's factorisation
    G + λ = RᴴR then leaves two triangular systems, so x = R⁻¹R⁻ᴴ(AᴴWb + c).

    The cost is mn² operations, and the error about κ²u. G's products are in `gram_dtype` and the
    others in `dtype`, by default the working precision. A member whose G is not positive definite
    comes back as NaN.
    """
    gram_dtype = problem.dtype if gram_dtype is None else gram_dtype
    dtype = problem.dtype if dtype is None else dtype
    gram, rhs = normal_equations(problem, rhs, gram_dtype, dtype)
    factor = factor_gram(problem, gram, gram_dtype, dtype)
    return Start(factor, rhs, factor.solve(rhs.normal))


def rounded_cholesky(problem: Problem, rhs: RightHandSide, dtype: DType) -> Start:
    """`cholesky` from products that round their operands to TF32, which are not split. G is then
    the Gram matrix of slightly different rows, which is still a preconditioner."""
    rounding = problem._replace(backend=problem.backend.unsplit)
    gram, rhs = normal_equations(rounding, rhs, dtype, dtype)
    factor = factor_gram(problem, gram, dtype, dtype)._replace(rounded_rows=tolerances.TF32)
    return Start(factor, rhs, factor.solve(rhs.normal))


def mixed_cholesky(problem: Problem, rhs: RightHandSide, single: DType) -> Start:
    """`cholesky` for rows finer than `single`, which only G and its factor are rounded to."""
    gram, rhs = normal_equations(problem, rhs, single, problem.dtype)
    factor = factor_gram(problem, gram, single, single)
    factor = factor._replace(dtype=problem.dtype, rounded_rows=problem.backend.eps(single) / 2)
    return Start(factor, rhs, factor.solve(rhs.normal))


def factor_gram(problem: Problem, gram: Array, gram_dtype: DType, dtype: DType) -> Factor:
    """R⁻¹. Scaling the columns first would change no rounding error of Cholesky's."""
    backend, penalised = problem.backend, with_ridge(problem, gram)
    lengths, start = backend.xp.sqrt(backend.diagonal(penalised)), start_for(backend, penalised)
    sigma_max = root_norm(backend, penalised, lengths, start)

    penalised = backend.cast(penalised, dtype)  # each of these may be as large as A
    inverse = backend.inverse_cholesky(penalised)
    del penalised
    run = backend.run_length(problem.columns, gram_dtype)
    error = sigma_max * tolerances.gram_rounding(backend.eps(gram_dtype), run)
    parts = inverse, backend.diagonal(gram), sigma_max
    return Factor.of(problem, "cholesky", *parts, lengths=lengths, gram=(gram, error), start=start)


def factor_columns(whole: Factor, keep: Array) -> Factor:
    """Factor the same Gram matrix again, for some of its columns."""
    problem, gram = whole.problem, (whole.gram, whole.gram_error)
    penalised = problem.backend.cast(with_ridge(problem, whole.gram), whole.dtype)
    inverse = inverse_cholesky(problem.backend, penalised, keep)
    parts = inverse, whole.squares, whole.sigma_max
    return Factor.of(problem, "cholesky", *parts, lengths=whole.lengths, keep=keep, gram=gram)


def with_ridge(problem: Problem, gram: Array) -> Array:
    return gram if problem.penalty is None else problem.backend.plus_diagonal(gram, problem.penalty)


def inverse_cholesky(backend: Backend, S: Array, keep: Array = None) -> Array:
    """R⁻¹, where RᴴR = S. Rows and columns that are not kept count as the identity's."""
    if keep is not None:
        S = backend.xp.where(keep & keep.mT, S, backend.eye(S.shape[-1], S.dtype))
    return backend.inverse_cholesky(S)


def cholesky_qr2(first: Factor) -> tuple[Factor, Test]:
    """A factor as good as Householder's, and the test that this held.

    With a rough R₁, the columns of AR₁⁻¹ are nearly orthonormal, so their own Gram matrix R₂ᴴR₂
    loses nothing. Then R = R₂R₁.
    """
    problem, backend = first.problem, first.problem.backend
    gram = preconditioned_gram(problem, first.inverse, first.dtype, triangular=first.is_triangular)
    second = inverse_cholesky(backend, backend.cast(gram, first.dtype), first.keep)
    start, second = start_for(backend, gram), backend.cast(second, problem.dtype)
    inverse = backend.cast(first.colour(second), first.dtype)
    largest, inverse_norm = two_norms(backend, start, (gram, None), (second, None))
    parts = inverse, first.squares, first.sigma_max
    factor = Factor.of(problem, "qr", *parts, keep=first.keep, start=start)
    return factor, Bound(largest * inverse_norm**2, tolerances.NEARLY_ORTHONORMAL)


class Contracts(NamedTuple):
    """The test that a Gram factor's rounding, magnified by 1/σₙ², stays under a limit."""

    rounding: Array
    inverse_norm: Array
    limit: float

    def failed(self) -> Array:
        return ~(self.rounding * self.inverse_norm * self.inverse_norm < self.limit)


def contracts(factor: Factor, limit: float) -> Test:
    """Whether a refinement step leaves under `limit` of the error."""
    return Contracts(factor.gram_error, factor.inverse_norm, limit)


def within_single_reach(factor: Factor) -> Test:
    return Bound(factor.inverse_norm, tolerances.SINGLE_REACH)


def serves_covariance(factor: Factor) -> Test:
    """Whether a Gram factor in working precision gives (AᴴWA)⁻¹ to the digits promised."""
    problem = factor.problem
    limit = tolerances.covariance_error(max(problem.rounding, problem.eps))
    return Contracts(problem.eps, factor.inverse_norm, limit)
