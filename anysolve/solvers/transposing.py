"""The tall problem that stands for a wide one. `wide.py` derives it."""

import math
from typing import NamedTuple

from ..backends import ALL, Array, is_double
from . import coordinates
from .batching import stack
from .centred_view import CentredView
from .norms import or_one
from .passes import Block, Sums, per_row
from .problem import Columns, Problem

#: A card centres up to this many elements at once: three float64 copies of them fill a block.
_MOST_COPIED = 1 << 23


class _Rows(NamedTuple):
    """The centred problem, and its rows transposed, with the constant column first."""

    problem: Problem
    transposed: Array
    #: The mean that the shift leaves in the columns, or None.
    mean: Array
    #: If they are known: the columns' squares, and the Frobenius norm without the weights.
    squares: Array = None
    norm: Array = None


def transpose(given: Problem) -> tuple[Problem, Problem, Array, Array]:
    """The first four fields of a `Dual`."""
    given = given._replace(masked=given.weights is not None)
    problem, rows, mean, squares, norm = (_viewed if _is_too_large(given) else _copied)(given)
    backend, block = problem.backend, Block(problem)
    if norm is None and block.weights is not None:
        norm = backend.frobenius(rows)
    transposed = Problem(
        *(backend, problem.batch, Columns(rows), problem.dtype, problem.eps),
        problem.rounding,
        problem.column_rounding,
        weights=_relative_penalties(problem),
        penalty=_penalty(block, norm),
        backward_error=problem.backward_error,
        is_dual=True,
    )
    squares = _column_squares(transposed, block.weights) if squares is None else squares
    return problem, transposed, mean, squares


def _copied(given: Problem) -> _Rows:
    problem = coordinates.centred(given)
    backend, block = problem.backend, Block(problem)
    if problem.weights is None and not problem.intercept and problem.matrix.scale is None:
        return _Rows(problem, backend.adjoint(block.raw(problem.matrix)), None)
    rows, mean = coordinates.about_mean(problem, problem.matrix, room=problem.intercept)
    if mean is not None:
        constant, mean = _constant_column(block, backend.frobenius(rows[:, :, 1:])), mean[:, :, 1:]
        rows = backend.assign(rows, (ALL, ALL, slice(0, 1)), constant)
    return _Rows(problem, backend.adjoint(rows), mean)


def _is_too_large(problem: Problem) -> bool:
    """Whether a card should do without the copy. It can for rows as they were given, if they are
    so coarse that one subtraction in float64 centres them."""
    backend, matrix = problem.backend, problem.matrix
    if not backend.accelerated or backend.subtract_into is None:
        return False
    as_given = all(part is None for part in (*matrix[1:], problem.constant))
    coarse = is_double(problem.eps) and not is_double(backend.eps(matrix.data.dtype))
    large = problem.distinct() * math.prod(matrix.data.shape[1:]) > _MOST_COPIED
    copied = problem.intercept or problem.weights is not None
    return as_given and coarse and large and copied and not backend.is_complex(problem.dtype)


def _viewed(problem: Problem) -> _Rows:
    backend, whole, data = problem.backend, Block(problem), problem.matrix.data
    absent = None if whole.weights is None else ~(whole.weights > 0)
    squares, plain_squares, *means = _moments(problem, absent)
    norm = backend.sum(plain_squares) ** 0.5
    if not problem.intercept:
        return _Rows(problem, CentredView(backend, data, None, None, absent), None, squares, norm)
    mean, constant = means[0].mT, _constant_column(whole, norm)
    squares = stack(backend, [backend.squares(whole.weighted(constant)), squares], 1)
    if absent is not None:  # a member without weight has no mean, and its NaN must show
        absent = absent & ~backend.xp.all(absent, axis=1, keepdims=True)
    view = CentredView(backend, data, mean, constant, absent)
    centred = problem._replace(matrix=Columns(data, shift=mean))
    return _Rows(centred, view, backend.xp.zeros_like(mean), squares, norm)


def _moments(problem: Problem, absent: Array) -> Sums:
    """(B, n, 1) each: the centred columns' squares with and without weights, and any mean."""
    backend, weights = problem.backend, Block(problem).weights
    columns = Problem.of(backend, problem.distinct(), Columns(problem.matrix.data.mT))

    def unweighted(block: Block) -> Sums:
        rows = block.matrix().mT
        mean = backend.sum(rows) / problem.rows  # which is exact for a constant column
        rows -= mean
        squares = backend.squares(rows).mT
        return squares, squares, mean.mT

    def weighted(block: Block) -> Sums:
        own = block.pick(weights)
        rows, means = backend.xp.where(block.pick(absent), 0.0, block.matrix().mT), []
        for _ in range(2 * problem.intercept):  # the second time takes out the first's rounding
            means.append(backend.cross(own / backend.sum(own), rows))
            rows -= means[-1]
        rows = backend.overwrite(rows, block.pick(absent), 0.0)
        squares = [backend.squares(each).mT for each in (rows * own**0.5, rows)]
        return (*squares, (means[0] + means[1]).mT) if means else tuple(squares)

    if weights is None:
        return per_row(columns, unweighted)
    return per_row(columns, weighted, scratch=2 * columns.columns)


def _relative_penalties(problem: Problem) -> Columns | None:
    """λ/λⱼ, which is at least 1; and 1 for the constant column."""
    if problem.penalty is None or not problem.uneven_ridge:
        return None
    return Columns(
        problem.backend.where(problem.penalty != 0, problem.ridge / problem.penalty, 1.0)
    )


def _penalty(block: Block, norm: Array) -> Array:
    """λW⁻¹. An absent row is a column of zeros in Aᴴ, and any penalty holds its y at zero. The
    `norm` of the rows gives one of their own size."""
    problem, backend, weights = block.problem, block.problem.backend, block.weights
    xp, ridge = backend.xp, problem.ridge
    if weights is None:
        return None if ridge is None else xp.broadcast_to(ridge, (ridge.shape[0], problem.rows, 1))
    penalty = xp.zeros_like(weights) if ridge is None else ridge / or_one(backend, weights)
    return xp.where(weights > 0, penalty, or_one(backend, norm**2))


def _constant_column(block: Block, norm: Array) -> Array:
    """As long as a typical row of a matrix with this norm, so that its direction is neither the
    largest nor the least."""
    problem, backend = block.problem, block.problem.backend
    size = backend.batched(or_one(backend, norm / problem.rows))
    if problem.weights is None and problem.constant is None:
        column = backend.xp.broadcast_to(size, (size.shape[0], problem.rows, 1))
        return backend.cast(column, problem.dtype)
    ones = coordinates.ones(block)
    return ones * (size * problem.rows**0.5 / backend.frobenius(ones))


def _column_squares(transposed: Problem, weights: Array) -> Array:
    backend = transposed.backend

    def step(block: Block) -> Sums:
        columns = block.matrix()
        if weights is not None:
            columns = columns * backend.xp.sqrt(block.pick(weights)).mT
        return (backend.squares(columns, axis=-1),)

    return per_row(transposed, step, scratch=transposed.columns)[0]
