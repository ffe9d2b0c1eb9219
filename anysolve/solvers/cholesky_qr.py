"""A = QR by CholeskyQR, from matrix products alone: when it serves, and Q written out."""

from operator import add
from typing import NamedTuple

from ..backends import ALL, Array, Backend, DType
from . import cholesky, tolerances
from .factor import Factor
from .host import Bound, Test, failures, inspect
from .passes import Block, Sums, sweep
from .problem import Columns, Problem, RightHandSide
from .screening import ordinary

#: Under this many rows a column, or this many multiplications, LAPACK's one call is faster.
_ROWS_A_COLUMN, _LEAST_WORK = 3, 1 << 17
#: Q = AR⁻¹ may miss A by this many eps of the result, as Householder's QR does; and one Gram
#: factor is enough if it leaves QᴴQ within this many eps of the identity.
_RESIDUAL_ULPS, _ORTHOGONALITY_ULPS = 16, 4


def pays(problem: Problem) -> bool:
    """Whether the matrix is tall and large enough for it to be quicker than Householder's QR."""
    rows, columns = problem.rows, problem.columns
    return rows >= _ROWS_A_COLUMN * columns and problem.batch * rows * columns**2 >= _LEAST_WORK


def is_orthonormal(first: Factor, eps: float) -> Test:
    """Whether AR⁻¹ is orthonormal to this eps, with R from one Gram matrix."""
    return cholesky.contracts(first, _ORTHOGONALITY_ULPS * eps)


def within_reach(first: Factor) -> Test:
    """Whether a second round would make it so, with a wide margin."""
    return cholesky.contracts(first, tolerances.gram_contraction(first.problem.eps))


class Orthogonalised(NamedTuple):
    """[√W·A; √λ]·inverse = Q, where Q = rows·last has yet to be multiplied out."""

    inverse: Array
    #: The problem itself, or after a first round a copy of its rows that is nearly orthonormal.
    rows: Problem
    last: Array
    twice: bool

    @classmethod
    def of(cls, first: Factor, *, twice: bool) -> "Orthogonalised":
        """Q = AR⁻¹, and with `twice` the same again for that Q."""
        problem, backend = first.problem, first.problem.backend
        if not twice:
            return cls(first.inverse, problem, first.inverse, twice)
        Q, triangular = _empty_like(problem, problem.dtype), first.is_triangular
        Q, gram = _multiply(problem, first.inverse, Q, triangular=triangular, with_gram=True)
        rows = Problem.of(backend, problem.batch, Columns(Q), complex_=backend.is_complex(Q.dtype))
        kept = None if triangular and first.keep is None else backend.squares(first.inverse).mT > 0
        second = cholesky.inverse_cholesky(backend, gram, kept)
        return cls(backend.times_upper(first.inverse, second), rows, second, twice)

    def q(self, dtype: DType, times: Array = None) -> Array:
        """Q in `dtype`, or Q·times. It may overwrite `rows`, so take it once."""
        reuse = self.twice and dtype == self.rows.dtype
        out = self.rows.matrix.data if reuse else _empty_like(self.rows, dtype)
        right = self.last if times is None else self.last @ times
        return _multiply(self.rows, right, out, triangular=times is None)[0]

    def pseudo_inverse(self) -> Array:
        """R⁻¹Qᴴ, likewise."""
        adjoint = self.rows.backend.adjoint
        return adjoint(self.q(self.rows.dtype, times=adjoint(self.inverse)))


def orthogonalise(first: Factor, eps: float, *tests: Test) -> Orthogonalised | None:
    """From a Gram factor, in as many rounds as make Q orthonormal to `eps`.

    None if a member is out of reach or fails one of the tests, which the host is asked.
    """
    tests = ordinary(first.problem, first.lengths), within_reach(first), *tests
    near, (tests, once) = inspect(first.problem.backend, (tests, is_orthonormal(first, eps)))
    refused, twice = near.flags(failures(near, tests), once.failed())
    return None if refused else Orthogonalised.of(first, twice=twice)


def cholesky_qr_of(backend: Backend, A: Array, dtype: DType) -> tuple[Array, Array] | None:
    """Q and R in `dtype`, for a (B, m, n) matrix. None where Householder's QR would be faster or
    more accurate."""
    problem = Problem.of(backend, A.shape[0], Columns(A), complex_=backend.is_complex(dtype))
    if not (pays(problem) and (backend.fast_float64 or dtype == problem.dtype)):
        return None
    first, eps = cholesky.cholesky(problem, RightHandSide()).factor, backend.eps(dtype)
    R = backend.invert_upper(first.inverse)
    stable = Bound(_growth(first, R), _RESIDUAL_ULPS * eps / problem.eps)
    if (found := orthogonalise(first, eps, stable)) is None:
        return None
    if found.twice:
        R = backend.times_upper(backend.invert_upper(found.last), R)
    return found.q(dtype), backend.cast(R, dtype)


def _growth(factor: Factor, R: Array) -> Array:
    """For each column of A, what R makes of the rounding in AR⁻¹, over the column's length."""
    backend = factor.problem.backend
    rounding = backend.squares(factor.lengths * factor.inverse)
    return (rounding @ abs(R / factor.lengths.mT) ** 2) ** 0.5


def _empty_like(problem: Problem, dtype: DType) -> Array:
    rows = problem.rows + (0 if problem.penalty is None else problem.columns)
    return problem.backend.empty((problem.batch, rows, problem.columns), dtype)


def _multiply(
    problem: Problem, right: Array, Q: Array, *, triangular: bool = True, with_gram: bool = False
) -> Sums:
    """Write [√W·A; √λ]·right into Q, a block at a time. Also its Gram matrix, if that is wanted."""
    backend, result = problem.backend, [Q]
    multiply = backend.times_upper if triangular else backend.matmul

    def store(members: slice, place: slice, rows: Array) -> Sums:
        result[0] = backend.assign(result[0], (members, place, ALL), backend.cast(rows, Q.dtype))
        return (backend.gram(rows),) if with_gram else ()

    def step(block: Block) -> Sums:
        rows = multiply(block.weighted_matrix(), block.pick(right))
        return store(block.members or ALL, block.rows or slice(0, problem.rows), rows)

    sums = sweep(problem, step, scratch=problem.columns)
    if problem.penalty is not None:
        of_ridge = store(ALL, slice(problem.rows, None), backend.xp.sqrt(problem.penalty) * right)
        sums = tuple(map(add, sums, of_ridge))
    return result[0], *sums
