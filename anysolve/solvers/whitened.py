"""Float32 products of rows in a nearly orthonormal basis, for models on a card with slow float64.

In such a basis Z, the Gram matrix of AZ loses nothing to the condition number of A. Two errors are
left: that of its own sums, `SUM_ROUNDING`, and that of the rows AZ, `basis_rounding`.
"""

import math
from functools import reduce
from operator import add
from typing import NamedTuple

from ..backends import SINGLE, Array, Backend
from . import blanks, cholesky, tolerances
from .factor import Start
from .host import failures, inspect
from .norms import two_norm
from .passes import Block, Sums
from .precision import Policy, single_dtype, tries_single
from .problem import Columns, Problem, RightHandSide
from .screening import ordinary_in_single
from .single import in_single_range
from .tall import Tall

#: No refinement repairs these sums, so their runs are short: the worst case is then under 1e-5.
_RUN = 512
SUM_ROUNDING = tolerances.gram_bias(SINGLE, _RUN)
#: The elements taken at a time, of the rows or of the runs' own sums: 16 MB, which TF32 copies.
_ELEMENTS = 1 << 22


def whitens_in_single(problem: Problem, targets: int) -> bool:
    """Whether float32 products are worth trying, for a result in float32."""
    if problem.backend.fast_float64 or problem.rows < 2 * problem.columns:
        return False
    return tries_single(problem, targets, Policy(SINGLE))


class SingleProducts(NamedTuple):
    """Stands in for a back end's real products: operands are rounded to float32, and results are
    in working precision."""

    backend: Backend

    def _narrow(self, x: Array) -> Array:
        return self.backend.cast(x, self.backend.floating(double=False))

    def _wide(self, x: Array) -> Array:
        return self.backend.cast(x, self.backend.floating(double=True))

    def matmul(self, a: Array, b: Array) -> Array:
        return self._wide(self.backend.matmul(self._narrow(a), self._narrow(b)))

    def cross(self, a: Array, b: Array) -> Array:
        each = max(a.shape[0], b.shape[0]) * a.shape[2] * max(b.shape[2], _RUN)
        rows, height = a.shape[1], _RUN * max(_ELEMENTS // each, 1)

        def part(low: int) -> Array:
            own = slice(low, min(low + height, rows))
            left = self._narrow(a[:, own, :])
            right = left if b is a else self._narrow(b[:, own, :])
            return self._wide(self.backend.cross(left, right, _RUN))

        return reduce(add, map(part, range(0, rows, height)))

    def gram(self, a: Array) -> Array:
        return self.cross(a, a)


def rough_solution(problem: Problem, targets: Columns) -> Start | None:
    """Unrefined float32 normal equations, if their factor can serve as a basis."""
    single = single_dtype(problem)
    start = cholesky.cholesky(problem, RightHandSide(targets), single, single)
    in_range = in_single_range(start.factor, start.rhs)
    full_rank = Tall(start.factor).rank_tests(Policy(SINGLE))
    tests = cholesky.within_single_reach(start.factor), *in_range, *full_rank
    host, seen = inspect(problem.backend, tests)
    refused, even_so = host.flags(failures(host, seen), failures(host, blanks.excused(seen)))
    if refused and (even_so or not blanks.zeros_are_blank(problem, *start[:2], single=True)):
        return None
    return start


def single_rows(block: Block, basis: Array) -> Sums:
    """A block of √W·A·basis in float32, and (B, 1, n), the squared lengths of that of √W·A."""
    problem, backend, single = block.problem, block.problem.backend, single_dtype(block.problem)
    matrix = block.weighted_matrix(single)
    rows = backend.matmul(matrix, backend.cast(block.pick(basis), single))
    return rows, backend.cast(backend.squares(matrix), problem.dtype)


def basis_rounding(basis: Array, squares: Array) -> Array:
    """(B, p, 1): how far float32 moves each column of A·basis, if A's have these `squares`."""
    return SINGLE / 2 * ((basis * basis).mT @ squares) ** 0.5


def row_error(backend: Backend, basis: Array, squares: Array) -> Array:
    """(B, 1, 1): the largest `basis_rounding`, or infinity if it reads a column out of range."""
    xp = backend.xp
    extreme = ordinary_in_single(backend, squares, squared=True).failed()
    extreme = extreme & xp.any(basis != 0, axis=2, keepdims=True)
    largest = xp.max(basis_rounding(basis, squares), axis=1, keepdims=True)
    return backend.where(~xp.any(extreme, axis=1, keepdims=True), largest, math.inf)


def gram_error(backend: Backend, gram: Array, inverse: Array, noise: Array) -> Array:
    """(B, 1, 1): the relative error of vᵀ·gram·v for the worst v, where `SingleProducts` took the
    Gram matrix of columns that were off by `noise`. `inverse` is its inverse factor."""
    longest = backend.xp.max(backend.diagonal(gram), axis=1, keepdims=True)
    inverse_norm = two_norm(backend, inverse)
    return SUM_ROUNDING * longest * inverse_norm**2 + 2 * noise * inverse_norm
