"""Guess the null space from the eigenvectors of a Gram matrix, and test it on the rows.

Exact dependence among otherwise well-conditioned columns is the usual kind, and needs no QR.
"""

import math
from typing import NamedTuple

from ...backends import Array, Backend
from .. import cholesky, coordinates, rank_rule, tolerances
from ..answer import counts
from ..factor import Factor, Start
from ..host import Bound, Test
from ..norms import or_one, probe
from ..precision import Policy
from ..problem import RightHandSide
from ..tall import Tall, start_from
from .minimum_norm import MinimumNorm
from .null_space import NullVectors
from .pivoting import Pivots, choose_columns

#: A null eigenvalue of a Gram matrix is within this many times the matrix's own rounding.
_GRAM_NOISE_MARGIN = 100
#: A float32 one leaves no room for a gap. Over this many times its rounding it can be factored.
_SINGLE_NOISE_MARGIN = 4
#: From this many columns, inverse iteration for a few eigenvectors is cheaper than finding all.
_MANY_COLUMNS, _FEW_DIRECTIONS = 128, 16


#: The solver, its first solution on the independent columns, and the tests that they must pass.
type Found = tuple[MinimumNorm, Start, tuple[Test, ...]]


def from_gram(failed: Factor, rhs: RightHandSide, policy: Policy) -> Found | None:
    """From a Gram matrix in working precision. None if no member's spectrum has a gap."""
    failed, problem, n = _prepared(failed), failed.problem, failed.problem.columns
    resolved = math.sqrt(problem.eps / tolerances.gram_contraction(problem.eps))
    for count in (_FEW_DIRECTIONS, n) if n >= _MANY_COLUMNS else (n,):
        if not (gap := _Gap.of(failed, resolved, count)).may_hide_more:
            break
    if not gap.ranks:
        return None
    pivots, factor = gap.independent(failed)
    doubts = cholesky.contracts(factor, tolerances.gram_contraction(problem.eps)).failed()
    nulls, tests = gap.null_vectors(pivots, factor, doubts, policy)
    backend = problem.backend
    if policy.accurate_factor and backend.flags(cholesky.serves_covariance(factor).failed())[0]:
        better, worked = cholesky.cholesky_qr2(factor)
        inverse = backend.xp.where(worked.failed(), factor.inverse, better.inverse)
        factor = better._replace(inverse=inverse)
    return _solver(nulls, factor), start_from(factor, rhs), tests


def from_single_gram(failed: Factor, rhs: RightHandSide, policy: Policy) -> Found | None:
    """From a float32 one, in which only a few null directions are sought."""
    failed, n = _prepared(failed), failed.problem.columns
    resolved = (_SINGLE_NOISE_MARGIN * _noise(failed)) ** 0.5
    gap = _Gap.of(failed, resolved, _FEW_DIRECTIONS if n >= _MANY_COLUMNS else n)
    if not gap.ranks or gap.may_hide_more:
        return None
    pivots, rough = gap.independent(failed)
    factor, worked = cholesky.cholesky_qr2(rough)  # nothing less can vouch for these columns
    doubts = worked.failed() | cholesky.within_single_reach(factor).failed()
    nulls, tests = gap.null_vectors(pivots, factor, doubts, policy)
    return _solver(nulls, factor), start_from(factor, rhs), tests


def _prepared(failed: Factor) -> Factor:
    """With each column's own precision, and a σ₁ even where the matrix is zero."""
    sigma_max = failed.problem.backend.where(failed.sigma_max > 1, failed.sigma_max, 1.0)
    problem = rank_rule.with_exact_columns(failed.problem)
    return failed._replace(problem=problem, sigma_max=sigma_max)


def _noise(failed: Factor) -> Array:
    """The rounding in the scaled Gram matrix."""
    backend = failed.problem.backend
    run = backend.run_length(failed.problem.columns, failed.dtype)
    return tolerances.gram_rounding(backend.eps(failed.dtype), run) * failed.sigma_max


def _solver(nulls: NullVectors, factor: Factor) -> MinimumNorm:
    truncated = rank_rule.truncates(factor.problem, None)
    return nulls.solver(factor.problem, factor, nulls.cond(), truncated=truncated)


class _Gap(NamedTuple):
    """The least eigenpairs of a Gram matrix, parted into real directions and null ones."""

    #: With the ridge, and what its columns were divided by.
    gram: Array
    divisors: Array
    #: (B, n, 1): the blank columns. Their null vectors are known, so here they count as kept.
    blank: Array
    directions: Array
    kept: Array
    #: The members in which all that is not kept is rounding, and something is null or blank.
    plausible: Array
    #: On the host: the least and the largest of their ranks, if there are any such members; and
    #: whether one of them kept no direction, so that it may have more null ones than were sought.
    ranks: tuple[int, int] | None
    may_hide_more: bool

    @classmethod
    def of(cls, failed: Factor, resolved: Array, count: int) -> "_Gap":
        """Among the `count` least. A Gram factor resolves singular values over `resolved`."""
        problem, backend, lengths = failed.problem, failed.problem.backend, failed.lengths
        xp, gram = backend.xp, cholesky.with_ridge(problem, failed.gram)

        # Scale each column so that an eigenvalue under 1 is either rounding of the input, or too
        # small for a Gram factor of the remaining columns to be accepted.
        uncentred = coordinates.uncentred_lengths(problem, lengths)
        rounding = rank_rule.cutoffs(problem, failed.sigma_max) * uncentred
        divisors = or_one(backend, xp.maximum(resolved * lengths, rounding))
        noise = (_GRAM_NOISE_MARGIN * _noise(failed)) ** 0.5 * lengths
        explained = xp.maximum(noise, rounding) / divisors

        blank = lengths == 0
        stand_ins = backend.cast(blank, problem.real_dtype) / resolved**2  # as other diagonals are
        scaled = backend.plus_diagonal(gram / (divisors * divisors.mT), stand_ins)
        values, directions = _least_eigenpairs(backend, scaled, count)
        kept = values > 1
        is_noise = values <= backend.squares(directions * explained.mT, -1)
        deficient = ~kept[:, -1:, :] | xp.any(blank, axis=1, keepdims=True)
        plausible = xp.all(kept | is_noise, axis=1, keepdims=True) & deficient
        if problem.penalty is not None:
            plausible = plausible & (problem.ridge == 0)
        seen = backend.to_numpy(xp.where(plausible, counts(backend, kept), -1))
        ranks = seen[seen >= 0] + (problem.columns - count)
        extremes = (int(ranks.min()), int(ranks.max())) if ranks.size else None
        return cls(gram, divisors, blank, directions, kept, plausible, extremes, not seen.all())

    def independent(self, failed: Factor) -> tuple[Pivots, Factor]:
        """The independent columns, and their Gram factor."""
        assert self.ranks is not None
        problem, backend, plausible = failed.problem, failed.problem.backend, self.plausible
        unseen = problem.columns - self.directions.shape[1]
        keep = choose_columns(
            problem, self.directions, self.kept, self.divisors, self.ranks, unseen
        )
        keep = keep & plausible & ~self.blank
        return Pivots.of(backend, keep, self.ranks[1]), cholesky.factor_columns(failed, keep)

    def null_vectors(
        self, pivots: Pivots, factor: Factor, doubts: Array, policy: Policy
    ) -> tuple[NullVectors, tuple[Test, ...]]:
        """Refined on the rows, with the tests of the whole guess. `doubts` are of the factor."""
        assert self.ranks is not None
        problem = factor.problem
        doubts = doubts | Tall(factor).rank_tests(policy)[0].failed()
        nulls = NullVectors.of(
            factor, pivots, self.gram, problem.columns - self.ranks[0], self.blank
        )
        refuted = ~self.plausible | (doubts & pivots.active[:, :1, :])  # rank zero leaves no doubt
        guess_holds = Bound(problem.backend.cast(refuted, problem.real_dtype), 0.0)
        return nulls, (guess_holds, nulls.are_null())


def _least_eigenpairs(backend: Backend, S: Array, count: int) -> tuple[Array, Array]:
    """The `count` least eigenvalues, descending, and their vectors as rows.

    Fewer than all come from inverse iteration with S + I, and so are good only where they lie far
    under the others. Two steps then suffice for a guess.
    """
    xp, n, basis = backend.xp, S.shape[2], None
    if count < n:
        one = backend.full((1, 1, 1), 1, backend.floating(double=True))
        inverse = backend.inverse_cholesky(backend.plus_diagonal(S, one))
        image = probe(backend, n, S.dtype, count)
        for _ in range(2):
            image = inverse @ (backend.adjoint(inverse) @ image)
        basis = backend.qr(xp.where(xp.isnan(image), 0.0, image))[0]
        S = backend.adjoint(basis) @ (S @ basis)
    values, vectors = backend.eigh(S)
    vectors = vectors if basis is None else basis @ vectors
    return xp.flip(values, axis=1)[..., None], xp.flip(backend.adjoint(vectors), axis=1)
