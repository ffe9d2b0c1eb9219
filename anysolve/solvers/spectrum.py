"""Singular values and vectors, in the coordinates of the rank rule."""

from typing import NamedTuple

from ..backends import Array
from . import coordinates, rank_rule
from .answer import counts
from .batching import stack
from .norms import or_one
from .problem import Problem
from .qr import Triangle, triangulate
from .sums import preconditioned_gram
from .tolerances import householder_rounding

#: Dividing a singular vector by less than this many eps would only magnify its own rounding.
_SMALLEST_DIVISOR = 16


class Spectrum(NamedTuple):
    #: (B, rows, p), (B, p, 1) descending, and (B, p, n): U, Σ and Vᴴ.
    U: Array
    values: Array
    directions: Array
    #: (B, p, 1): the directions that count, and (B, 1, 1): the value that they exceed.
    kept: Array
    cutoff: Array
    #: (B, 1, n - 1): what was added to the working columns. (B, n, 1): what then divided them.
    origin: Array
    lengths: Array
    #: (B, p, 1): the singular values of unit columns, where `lengths` stretches the coarser ones.
    unit_values: Array

    def cond(self, problem: Problem) -> Array:
        """Over the directions kept; 1 if there are none."""
        xp, top = problem.backend.xp, or_one(problem.backend, self.unit_values[:, :1, :])
        return top / xp.min(xp.where(self.kept, self.unit_values, top), axis=1, keepdims=True)

    def cut_error(self, problem: Problem) -> Array:
        """The angle by which rounding turns the span of the directions kept: eps·σ₁ over the gap
        to the others (Wedin's bound)."""
        xp, top = problem.backend.xp, self.values[:, :1, :]
        last_kept = xp.min(xp.where(self.kept, self.values, xp.inf), axis=1, keepdims=True)
        first_cut = xp.max(xp.where(self.kept, 0.0, self.values), axis=1, keepdims=True)
        return problem.eps * top / (last_kept - first_cut)


def to_working(problem: Problem, spectrum: Spectrum, rows: Array) -> Array:
    """Directions, given as the rows of (B, p, n), as columns of working coefficients."""
    x = problem.backend.adjoint(rows) / spectrum.lengths
    if not problem.intercept:
        return x
    return stack(problem.backend, [x[:, :1, :] + spectrum.origin @ x[:, 1:, :], x[:, 1:, :]], 1)


def _moved(problem: Problem, matrix: Array, origin: Array) -> Array:
    if not problem.intercept:
        return matrix
    ones = matrix[:, :, :1]
    return stack(problem.backend, [ones, matrix[:, :, 1:] + ones * origin], 2)


def _centre(problem: Problem, matrix: Array) -> Array:
    """The origin at which the other columns are orthogonal to the ones."""
    ones = matrix[:, :, :1]
    return -problem.backend.adjoint(ones) @ matrix[:, :, 1:] / problem.backend.squares(ones)


def _svd(problem: Problem, matrix: Array, lengths: Array) -> tuple[Array, Array, Array]:
    U, values, directions = problem.backend.svd(matrix / lengths.mT)
    return U, values[..., None], directions


def decompose(problem: Problem, matrix: Array, rcond: float | None) -> Spectrum:
    """The spectrum of a triangle, or of weighted rows, in working coordinates."""
    backend, xp, origin = problem.backend, problem.backend.xp, problem.matrix.shift
    if problem.intercept and problem.penalty is not None:
        # The input's rounding is relative to uncentred values, but under a ridge it does not count.
        origin = xp.where(problem.feature_ridges.mT > 0, _centre(problem, matrix), origin)
    matrix = _moved(problem, matrix, origin)
    lengths = or_one(backend, xp.sqrt(backend.squares(matrix))).mT
    U, values, directions = _svd(problem, matrix, lengths)
    unit_values, top = values, values[:, :1, :]
    cutoff = rank_rule.cutoffs(problem, top) if rcond is None else rcond * top
    if cutoff.shape[1] > 1:  # stretch the coarser columns, until one cut-off suits all
        finest = xp.min(cutoff, axis=1, keepdims=True)
        lengths, cutoff = lengths * or_one(backend, cutoff / or_one(backend, finest)), finest
        U, values, directions = _svd(problem, matrix, lengths)
    return Spectrum(U, values, directions, values > cutoff, cutoff, origin, lengths, unit_values)


def for_truncation(problem: Problem, matrix: Array, found: Spectrum) -> Spectrum:
    """The singular vectors of `matrix` itself, as many of them kept as in `found`.

    A cut must spare the intercept. So the other columns are centred exactly, and the ones, which
    are then a singular vector, are scaled to be the first.
    """
    backend, xp, origin = problem.backend, problem.backend.xp, None
    lengths = found.lengths
    if problem.intercept:
        origin, mass = _centre(problem, matrix), backend.squares(matrix[:, :, :1])
        lengths = stack(backend, [xp.sqrt(mass / (4 * problem.columns)), lengths[:, 1:, :]], 1)
    U, values, directions = _svd(problem, _moved(problem, matrix, origin), lengths)
    return found._replace(U=U, values=values, directions=directions, origin=origin, lengths=lengths)


def _reveal(problem: Problem, triangle: Triangle, rcond: float | None) -> Spectrum:
    """The spectrum from R, with values near Householder's rounding measured again on the rows."""
    backend, xp = problem.backend, problem.backend.xp
    found = decompose(problem, triangle.R, rcond)
    top = or_one(backend, found.values[:, :1, :])
    noise = householder_rounding(problem.eps, problem.rows) * top
    if not backend.flags(found.kept & (found.values < noise))[0]:
        return found
    # A·V/σ has entries of modest size, so its Gram matrix resolves even the smallest ‖Av‖.
    sizes = xp.maximum(found.values, _SMALLEST_DIVISOR * problem.eps * top)
    basis = to_working(problem, found, found.directions / sizes)
    squares, axes = backend.eigh(preconditioned_gram(problem, basis, problem.dtype))
    stretch = xp.sqrt(xp.where(squares > 0, squares, 0.0))[..., None]
    _, values, directions = backend.svd(
        (stretch * backend.adjoint(axes)) @ (sizes * found.directions)
    )
    values = values[..., None]
    unit_values = values if found.unit_values is found.values else found.unit_values
    measured = {"values": values, "directions": directions, "unit_values": unit_values}
    return found._replace(kept=values > found.cutoff, **measured)


def _with_stiff_weights(problem: Problem, weighted: Spectrum, plain: Spectrum) -> Spectrum:
    """A weight is not input rounding: a direction is null only if it is so without weights too.

    The weighted values stay, so that `cond` describes the problem that is solved.
    """
    backend, xp = problem.backend, problem.backend.xp
    hidden = counts(backend, plain.kept) > counts(backend, weighted.kept)
    directions = xp.where(hidden, plain.directions, weighted.directions)
    return weighted._replace(directions=directions, kept=weighted.kept | plain.kept)


def of_triangle(problem: Problem, triangle: Triangle, rcond: float | None) -> Spectrum:
    backend, found = problem.backend, _reveal(problem, triangle, rcond)
    graded = problem.is_weighted or problem.uneven_ridge
    if not graded or rcond is not None or not backend.flags(~found.kept)[0]:
        return found
    plain = coordinates.without_weights(problem) if problem.is_weighted else problem
    if problem.uneven_ridge:  # a faint penalty is exact too, so it must not pass for rounding
        full = backend.xp.maximum(problem.penalty, triangulate(plain, None).squares)
        plain = plain._replace(penalty=backend.where(problem.penalty > 0, full, 0.0))
    return _with_stiff_weights(problem, found, _reveal(plain, triangulate(plain, None), None))


def of_rows(
    problem: Problem, weighted_rows: Array, plain_rows: Array, rcond: float | None
) -> Spectrum:
    """For a wide matrix. `plain_rows` is None if there are no weights."""
    found = decompose(problem, weighted_rows, rcond)
    if plain_rows is None or rcond is not None:
        return found
    return _with_stiff_weights(problem, found, decompose(problem, plain_rows, None))
