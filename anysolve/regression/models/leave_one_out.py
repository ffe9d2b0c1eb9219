"""The exact leave-one-out error of every ridge, from one decomposition for the whole path.

The residual of row i in the fit of the other rows is rᵢ / (1 - hᵢ). As the leverage hᵢ nears 1 both
terms vanish into their rounding. Such rows are called doubtful, and really are left out.
Where float64 is slow, tall rows first try the float32 products of `ridge_single.py`.
"""

import math
from collections.abc import Iterator
from functools import partial

from ...backends import Array, Backend
from ...backends.operands import Operand
from ...solvers import (
    SUM_ROUNDING,
    Block,
    Columns,
    Problem,
    Sums,
    or_one,
    per_row,
    reduce,
    stack,
    sweep,
    take_rows,
)
from ..data import Data
from .ridge_grid import Grid, Unpenalised, by_ridge, penalised_part, row_weights, runs, without
from .ridge_single import MOST_RIDGES, Whitened

#: r / (1 - h) is trusted while 1 - h keeps half its digits: while it is over this power of eps.
_TRUSTED_POWER = 0.5
#: From float32 products, while dividing by 1 - h costs about a digit at most.
_LEAST_SINGLE_COMPLEMENT = 1 / 16


def _divided(backend: Backend, residuals: Array, complement: Array, doubtful: Array) -> Array:
    """(B, m, k·L) residuals over (B, m, L) values of 1 - h, and zero in the doubtful rows."""
    xp, shape = backend.xp, residuals.shape
    if backend.accelerated or backend.flags(doubtful)[0]:
        complement = xp.where(doubtful, xp.inf, complement)
    divisors = complement[..., None, :]
    return xp.reshape(xp.reshape(residuals, (*shape[:2], -1, divisors.shape[3])) / divisors, shape)


def _longest_first(backend: Backend, rows: Array) -> Array:
    return backend.xp.argsort(-backend.squares(rows, axis=-1)[..., 0], axis=1)


def _spectral_path(problem: Problem, grid: Grid, R: Array, projected: Array, ridges: Array) -> Sums:
    """Directions D, loads c and factors s, for which the slopes are D·diag(s)·c and the inverse
    of their penalised Gram matrix is D·diag(s)·Dᵀ. s has a column for each ridge."""
    backend, xp, first = problem.backend, problem.backend.xp, int(problem.intercept)
    # Below the intercept's row, R is the factor of the centred columns.
    rows = centred = R[:, first:, first:]
    targets = projected[:, first:, :]
    if grid.free.size:
        free, penalised = (
            Unpenalised.of(problem, grid, rows, R[:, :1, :1] ** 2),
            grid.penalised(problem),
        )
        rows = without(free.basis, rows) * penalised.mT
    # With the longest columns first, the SVD keeps the small singular values of columns in very
    # different units.
    order = _longest_first(backend, rows.mT)
    U, values, Vh = backend.svd(take_rows(backend, rows.mT, order).mT)
    values, directions = values[..., None], take_rows(backend, Vh.mT, xp.argsort(order, axis=1))
    loads, shrink = values * (U.mT @ targets), 1 / (values * values + ridges)
    if not grid.free.size:
        return directions, loads, shrink
    directions = directions * penalised
    directions = directions - free.directions @ (free.basis.mT @ centred @ directions)
    unshrunk = backend.full((1, free.basis.shape[2], ridges.shape[2]), 1, problem.dtype)
    return (
        stack(backend, [directions, free.directions], 2),
        stack(backend, [loads, free.basis.mT @ targets], 1),
        stack(backend, [shrink, unshrunk], 1),
    )


def _tall(grid: Grid, keep: bool, problem: Problem, targets: Columns, ridges: Array) -> Sums:
    """r / (1 - h), a block of rows at a time; and the rows where it is doubtful, if any."""
    backend, xp, count = problem.backend, problem.backend.xp, ridges.shape[2]
    if (reduced := reduce(problem, targets)) is None:
        return ()
    R, projected = reduced.R, reduced.projected
    directions, loads, shrink = _spectral_path(problem, grid, R, projected, ridges)
    level, own = 0 * projected[:, :1, :], 0 * R[:, :1, :1]
    if problem.intercept:
        directions = stack(backend, [-(R[:, :1, 1:] / R[:, :1, :1]) @ directions, directions], 1)
        level, own = projected[:, :1, :] / R[:, :1, :1], 1 / R[:, :1, :1] ** 2

    def leverages(block: Block, squared_scores: Array) -> tuple[Array, Array]:
        """1 - h for each ridge, and the doubtful rows. The least ridge has the largest h."""
        leverage = squared_scores @ block.pick(shrink) + block.pick(own)
        complement = 1 - (leverage if block.weights is None else leverage * block.weights)
        return complement, complement[..., least : least + 1] < problem.eps**_TRUSTED_POWER

    def step(block: Block) -> Sums:
        scores = backend.product(block.matrix(), block.pick(directions))
        complement, doubtful = leverages(block, scores * scores)
        values = block.read(targets) - block.pick(level)

        def for_targets(run: slice) -> Array:
            fitted = scores @ by_ridge(backend, block.pick(loads)[..., run], block.pick(shrink))
            residuals = values[..., run, None] - xp.reshape(fitted, (*fitted.shape[:2], -1, count))
            left_out = _divided(backend, xp.reshape(residuals, fitted.shape), complement, doubtful)
            return left_out if keep else backend.squares(block.weighted(left_out))

        each = values.shape[0] * max(scores.shape[1:]) * count
        found = xp.concat([for_targets(run) for run in runs(targets.width, each)], axis=2)
        return found, backend.sum(backend.cast(doubtful, problem.dtype))

    def doubtful_rows(block: Block) -> Sums:
        return (leverages(block, backend.product(block.matrix(), block.pick(directions)) ** 2)[1],)

    least, scratch = int(xp.argmin(ridges)), 2 * problem.columns + 2 * targets.width * count
    found, counts = (per_row if keep else sweep)(problem, step, scratch=scratch)
    if not backend.flags(counts > 0)[0]:
        return found, None
    return found, *per_row(problem, doubtful_rows, scratch=scratch)


def _tall_in_single(
    grid: Grid, keep: bool, problem: Problem, targets: Columns, ridges: Array
) -> Sums:
    """The same from float32 products, one for each ridge; or else `_tall`."""
    backend, xp, k = problem.backend, problem.backend.xp, targets.width
    many = ridges.shape[2] > MOST_RIDGES
    if many or (whitened := Whitened.of(grid, problem, targets, ridges)) is None:
        return _tall(grid, keep, problem, targets, ridges)
    (gram, moments, _), single = whitened.sums(problem, targets), whitened.basis.dtype

    def left_out(block: Block, Q: Operand, r: Array, inverse: Array, d: Array) -> Sums:
        """The weighted squares of r / (1 - h) and of r / (1 - h)², and the former itself."""
        leverage = backend.cast(backend.squares(Q.times(inverse), axis=-1), r.dtype)
        complement = 1 - block.times_weights(leverage)
        complement = backend.where(complement >= _LEAST_SINGLE_COMPLEMENT, complement, math.nan)
        found = (r - Q.times(d)) / complement
        weighted = block.weighted(found)
        squares = backend.squares(weighted), backend.squares(weighted / complement)
        return (*squares, found) if keep else squares

    def for_ridges(ridges: Array) -> Sums:
        inverse, d = whitened.changes(gram, moments, ridges)
        fits, count = [backend.cast(x, single) for x in (inverse, d)], ridges.shape[2]

        def step(block: Block) -> Sums:
            Q, r = whitened.rows(block, targets)
            Q, own = backend.operand(Q), [block.pick(x) for x in fits]
            found = [left_out(block, Q, r, *(x[:, j, ...] for x in own)) for j in range(count)]
            return tuple(xp.stack(list(each), axis=3) for each in zip(*found, strict=True))

        scratch = 2 * problem.columns + 10 * k + keep * 4 * k * count
        found = (per_row if keep else sweep)(problem, step, scratch=scratch, dtype=single)
        errors, steeper, *rows = (xp.moveaxis(x, 3, 1) for x in found)
        in_sums = SUM_ROUNDING * whitened.norms(xp.sqrt(backend.diagonal(gram)), d)
        noise = whitened.noise + in_sums + whitened.norms(whitened.rounding, d)
        return xp.sum(errors, axis=2), xp.sum(steeper, axis=2), noise, *rows

    errors, steeper, noise, *rows = whitened.by_runs(for_ridges, ridges)
    # If each h errs by a share δ, the error moves by 2δ·Σ r²h / (1 - h)³.
    share = SUM_ROUNDING + xp.max(whitened.rounding, axis=1, keepdims=True)
    uncertainty = 2 * noise * xp.sqrt(steeper) + 2 * share * (xp.sqrt(errors * steeper) - errors)
    if not whitened.vouches(gram, errors, uncertainty):
        return _tall(grid, keep, problem, targets, ridges)
    found = xp.moveaxis(rows[0] if keep else errors[:, :, None, :], 1, 3)
    return xp.reshape(found, (*found.shape[:2], -1)), None


def _wide(grid: Grid, keep: bool, problem: Problem, targets: Columns, ridges: Array) -> Sums:
    """The same from the m × m residual maker, where 1 - h would cancel."""
    backend, xp, rows, count = problem.backend, problem.backend.xp, problem.rows, ridges.shape[2]
    if (parts := penalised_part(problem, targets, grid)) is None:
        return ()
    matrix, values, fitted = parts
    # Householder's QR keeps rows of very different lengths apart if the longest come first.
    columns = take_rows(backend, matrix.mT, _longest_first(backend, matrix.mT))
    padding = backend.zeros((1, max(rows - matrix.shape[2], 0), rows), problem.dtype)
    _, singular, Uh = backend.svd(backend.triangle(stack(backend, [columns, padding], 1)))
    U, unexplained = without(fitted, Uh.mT), ridges / (singular[..., None] ** 2 + ridges)
    roots = Block(problem).weighted(backend.full((1, rows, 1), 1, problem.dtype))
    loads, complement = U.mT @ values, (U * U) @ unexplained

    # Each residual errs by eps of the length of them all, which dividing by 1 - h magnifies.
    lengths = (loads * loads).mT @ (unexplained * unexplained)
    relative = xp.sqrt(lengths / or_one(backend, backend.squares(values).mT))
    noise = xp.max(relative, axis=1, keepdims=True) + problem.eps
    doubtful = xp.any(complement < problem.eps**_TRUSTED_POWER * noise, axis=2, keepdims=True)

    def for_targets(run: slice) -> Array:
        residuals = U @ by_ridge(backend, loads[..., run], unexplained)
        left_out = _divided(backend, residuals, complement, doubtful)
        return left_out / or_one(backend, roots) if keep else backend.squares(left_out)

    each = problem.batch * rows * count
    found = xp.concat([for_targets(run) for run in runs(targets.width, each)], axis=2)
    present = doubtful & (roots > 0)
    return found, present if backend.flags(present)[0] else None


def _refitted(data: Data, grid: Grid, doubtful: Array) -> Iterator[tuple[Array, Array]]:
    """Leave out each member's doubtful rows in turn, and fit the other rows with every ridge.

    Yields which row was left out, (..., m, 1), and its residuals, (..., 1, k, L).
    """
    backend, xp, weights = data.backend, data.backend.xp, row_weights(data)
    real = weights.dtype
    others_remain = backend.sum(backend.cast(weights > 0, real)) > 1
    turns = backend.cumulative_sum(backend.cast(doubtful & others_remain, real))
    for turn in range(int(xp.max(turns))):
        row = doubtful & (turns == turn + 1)
        place = xp.argmax(backend.cast(row, real), axis=-2, keepdims=True)
        X, y = (_row_at(backend, x, place) for x in (data.X, data.y))
        yield row, grid.refit(data, xp.where(row, 0.0, weights), X, y)


def _row_at(backend: Backend, x: Array, place: Array) -> Array:
    """(..., 1, c): from each member of (..., m, c), the row that (..., 1, 1) names."""
    xp, batch = backend.xp, place.shape[:-2]
    x, place = (xp.broadcast_to(a, (*batch, a.shape[-2], x.shape[-1])) for a in (x, place))
    return xp.take_along_axis(x, place, axis=-2)


def leave_one_out(data: Data, grid: Grid, *, keep: bool = False) -> Array:
    """Weighted sums of squared leave-one-out residuals, (..., 1, k, L); with `keep`, each one."""
    backend, xp, data = data.backend, data.backend.xp, data.detached()
    tall = _tall if data.precision.double else _tall_in_single
    route = tall if data.X.shape[-2] >= 2 * (data.X.shape[-1] + grid.intercept) else _wide
    found, *doubtful = grid.measure(data, partial(route, grid, keep))
    if found is None:
        data.require_finite()
        raise ValueError(
            "X or y overflows once weighted, or a batch member has no row of positive weight. "
            "Rescale the data, or drop that member."
        )
    found = xp.reshape(found, (*found.shape[:-1], data.y.shape[-1], grid.ridges.shape[0]))
    if doubtful[0] is None:
        return found
    weights = row_weights(data)
    for row, residuals in _refitted(data, grid, doubtful[0]):
        if keep:
            found = xp.where(row[..., None], residuals, found)
        else:
            weight = backend.sum(backend.cast(row, found.dtype) * weights)[..., None]
            found = found + xp.where(weight > 0, weight * residuals * residuals, 0.0)
    return found
