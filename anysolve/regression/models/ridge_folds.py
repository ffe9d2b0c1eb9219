"""The held-out error of every ridge over some folds, with no fit for any one ridge.

Wide rows share one eigendecomposition of their m × m kernel among all the folds. Tall ones are
read once, for each fold's Gram matrix. Both square the condition number, so both estimate their
own rounding, and the ridges and targets for which that is too large really are refitted.
Where float64 is slow, tall rows first try the float32 products of `ridge_single.py`.
"""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from ...backends import Array, Backend, backend_of
from ...solvers import SUM_ROUNDING, Block, Columns, Pencil, Problem, Sums, stack, sweep
from .. import clusters, frames
from ..data import Data
from .ridge_grid import TOLERANCE, Grid, by_ridge, penalised_part, row_weights, runs, without
from .ridge_single import MOST_RIDGES, Whitened

#: A fold's rows: a slice where they are consecutive, which spares a copy.
type Fold = slice | np.ndarray

#: The backward error of a Gram matrix and its factorisation, in eps. Measured.
_GRAM_ERROR = 8
#: The folds' Gram matrices are kept up to this many elements (128 MB), and otherwise found twice.
_MOST_KEPT = 1 << 24
#: In the float32 route, each target adds as much to the cost of a ridge as this many columns do.
_COLUMNS_A_TARGET = 5


def read_folds(folds: Any, rows: int, **framed: Any) -> list[Fold]:
    """From a number of consecutive folds, or a label for each row."""
    if isinstance(folds, numbers.Integral):
        if not 2 <= (count := int(folds)) <= rows:
            raise ValueError(
                f"folds={folds!r} must be from 2 to the number of rows, {rows}. "
                "Leave it out for leave-one-out."
            )
        parts = np.array_split(np.arange(rows), count)
    else:
        frames.check_indexes({**framed, "folds": folds})
        labels = clusters.numbered_rows("folds", folds, rows)
        parts = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
        if len(parts) < 2:
            raise ValueError("folds gives every row the same label. Pass at least two folds.")
    return [slice(int(p[0]), int(p[-1]) + 1) if p[-1] - p[0] < len(p) else p for p in parts]


def _rows(x: Array, fold: Fold) -> Array:
    if isinstance(fold, slice):
        return x[..., fold, :]
    backend = backend_of(x)
    return backend.xp.take(x, backend.asarray(fold, backend.index_dtype), axis=x.ndim - 2)


def _summed(backend: Backend, step: Callable[[Any], Sums], items: Sequence[Any]) -> Sums:
    def add(left: Sums, right: Sums) -> Sums:
        return tuple(a + b for a, b in zip(left, right, strict=True))

    return reduce(add, backend.share(lambda some: reduce(add, map(step, some)), items, 4))


def _uncertainty(errors: Array, noise: Array) -> Array:
    """How far a sum of squares can move when its residuals move by `noise` in length."""
    return noise * (2 * abs(errors) ** 0.5 + noise)


def _by_kernel(
    grid: Grid, folds: list[Fold], double: bool, problem: Problem, targets: Columns, ridges: Array
) -> Sums:
    """(B, k, L) errors and their uncertainty, from the residual maker M = λ(XXᵀ + λ)⁻¹.

    In the fit that leaves fold f out, its residuals are (M_ff)⁻¹(My)_f.
    """
    backend, xp, m = problem.backend, problem.backend.xp, problem.rows
    if (parts := penalised_part(problem, targets, grid)) is None:
        return ()
    matrix, values, fitted = parts
    kernel = backend.gram(matrix.mT)
    # Absent rows and unpenalised directions take no part, so give them a harmless eigenvalue.
    idle, weights = fitted @ fitted.mT, Block(problem).weights
    if weights is not None:
        idle = idle + backend.cast(weights == 0, kernel.dtype) * backend.eye(m, kernel.dtype)
    kernel = kernel + backend.mean(backend.diagonal(kernel)) * idle
    spectrum, U = backend.eigh(xp.where(xp.isfinite(kernel), kernel, 0.0))
    U, penalised = without(fitted, U), xp.abs(spectrum[:, None, :]) + ridges.mT
    # M's eigenvalues for each ridge, (B, L, m), over their largest. The scale cancels.
    shares = xp.min(penalised, axis=2, keepdims=True) / penalised
    bulk = backend.floating(double=double)
    projected = backend.matmul(*(backend.cast(x, bulk) for x in (U.mT, values)))
    k = values.shape[2]

    def for_ridges(U_f: Array, shares: Array) -> Sums:
        (members, count, _), f = shares.shape, U_f.shape[1]
        rows = xp.reshape(U_f[:, None, ...] * shares[:, :, None, :], (members, count * f, m))
        Z = backend.inverse_cholesky(xp.reshape(rows @ U_f.mT, (members * count, f, f)))
        inverse = Z @ Z.mT
        operator = inverse @ xp.reshape(rows, (members * count, f, m))
        narrow = backend.cast(xp.reshape(operator, rows.shape), bulk)
        residuals = backend.matmul(narrow, projected)
        errors = backend.squares(xp.reshape(residuals, (residuals.shape[0] * count, f, k)))
        errors = xp.reshape(backend.cast(errors, problem.dtype), (residuals.shape[0], count, k))
        gain = xp.sum(backend.squares(operator), axis=2)
        conditioning = xp.max(backend.diagonal(inverse), axis=1)
        return errors, *(xp.reshape(x, (members, count, 1)) for x in (gain, conditioning))

    def for_fold(fold: Fold) -> Sums:
        U_f = _rows(U, fold)
        each = problem.batch * U_f.shape[1] * (2 * m + k)
        found = [for_ridges(U_f, shares[:, run, :]) for run in runs(shares.shape[1], each)]
        errors, gain, conditioning = (xp.concat(list(x), axis=1) for x in zip(*found, strict=True))
        # The kernel's rounding is magnified by its condition number, and by that of M_ff.
        magnified = xp.maximum(conditioning, 1 / xp.min(shares, axis=2, keepdims=True))
        in_kernel = _GRAM_ERROR * problem.eps * magnified * (U_f.shape[1] / m) ** 0.5
        in_product = backend.eps(bulk) * (gain / m) ** 0.5
        return errors, _uncertainty(errors, (in_kernel + in_product) * size)

    size = xp.sqrt(backend.squares(values))
    errors, uncertainty = _summed(backend, for_fold, folds)
    overflowed = 0 * xp.sum(backend.diagonal(kernel), axis=1, keepdims=True)
    return errors.mT, (uncertainty + overflowed).mT


def _gram_sums(problem: Problem, targets: Columns) -> Sums:
    """XᵀWX, XᵀWy and yᵀWy."""
    backend = problem.backend

    def step(block: Block) -> Sums:
        matrix, values = block.weighted_matrix(), block.weighted(block.read(targets))
        return backend.gram(matrix), backend.cross(matrix, values), backend.squares(values)

    return sweep(problem, step, scratch=targets.width)


def _over_folds(
    sums: Callable[[Problem, Columns], Sums], folds: list[Fold], problem: Problem, targets: Columns
) -> Callable[[int], Sums]:
    """What gives the Gram matrix and the other `sums` of each fold, by its number."""

    def of_fold(i: int) -> Sums:
        def own(columns: Any) -> Any:
            return columns and columns._replace(data=_rows(columns.data, folds[i]))

        rows = problem._replace(matrix=own(problem.matrix), weights=own(problem.weights))
        return sums(rows, own(targets))

    n = problem.columns
    if len(folds) * problem.batch * n * (n + targets.width) > _MOST_KEPT:
        return of_fold
    return [of_fold(i) for i in range(len(folds))].__getitem__


def _by_grams(
    grid: Grid, folds: list[Fold], problem: Problem, targets: Columns, ridges: Array
) -> Sums:
    """The same, from ‖y - Xx‖² = yᵀy - 2xᵀXᵀy + xᵀXᵀXx over each held-out fold."""
    backend, xp, n, k = problem.backend, problem.backend.xp, problem.columns, targets.width
    held_out = _over_folds(_gram_sums, folds, problem, targets)
    gram, moments, squares = _summed(backend, held_out, range(len(folds)))
    count = ridges.shape[2]
    middle = xp.sort(ridges, axis=2)[:, :, count // 2 : count // 2 + 1]
    intercept = backend.zeros((1, int(problem.intercept), 1), problem.dtype)
    penalty = middle * stack(backend, [intercept, grid.penalised(problem)], 1)
    penalised = gram + penalty * backend.eye(n, problem.dtype)
    # Taking a fold from the total leaves the total's rounding, so measure by the total's lengths.
    lengths, target_lengths = xp.sqrt(backend.diagonal(penalised)), xp.sqrt(squares).mT

    def for_fold(i: int) -> Sums:
        own_gram, own_moments, own_squares = held_out(i)
        pencil = Pencil.of(backend, backend.inverse_cholesky(penalised - own_gram), penalty)
        basis, shrink = pencil.basis, 1 / pencil.diagonal(ridges / middle)
        trained, tested = basis.mT @ (moments - own_moments), basis.mT @ own_moments
        tested_gram = basis.mT @ (own_gram @ basis)

        def explained(run: slice) -> Array:
            z = by_ridge(backend, trained[..., run], shrink)
            quadratic = backend.sum(z * (tested_gram @ z))
            return xp.reshape(quadratic, (z.shape[0], run.stop - run.start, count))

        quadratic = xp.concat([explained(r) for r in runs(k, problem.batch * n * count)], axis=1)
        errors = own_squares.mT - 2 * (trained * tested).mT @ shrink + quadratic

        spans = backend.squares(lengths * basis).mT
        size = xp.sqrt((spans * trained * trained).mT @ (shrink * shrink)) + target_lengths
        inverse_squared = xp.max(spans * xp.abs(shrink), axis=1, keepdims=True)
        magnified = _GRAM_ERROR * inverse_squared + pencil.magnification(backend, ridges / middle)
        cancelled = _GRAM_ERROR * problem.eps * size * size
        return errors, _uncertainty(errors, problem.eps * magnified * size) + cancelled

    errors, uncertainty = _summed(backend, for_fold, range(len(folds)))
    return errors, uncertainty


def _by_single_grams(
    grid: Grid, folds: list[Fold], problem: Problem, targets: Columns, ridges: Array
) -> Sums:
    """The same from float32 products, as ‖r - Qd‖² = rᵀr - 2dᵀQᵀr + dᵀQᵀQd; or else `_by_grams`."""
    backend, xp, n, k = problem.backend, problem.backend.xp, problem.columns, targets.width
    # For each fold and in units of n², against an eigendecomposition and the float64 sums.
    cost = ridges.shape[2] * (n + _COLUMNS_A_TARGET * k)
    saving = MOST_RIDGES * n + problem.rows * (n + k) / (len(folds) * n)
    if cost > saving or (whitened := Whitened.of(grid, problem, targets, ridges)) is None:
        return _by_grams(grid, folds, problem, targets, ridges)
    held_out, norms = _over_folds(whitened.sums, folds, problem, targets), whitened.norms
    gram, moments, _ = _summed(backend, held_out, range(len(folds)))

    def for_fold(i: int) -> Sums:
        own_gram, own_moments, own_squares = held_out(i)
        rest = gram - own_gram
        own_lengths, lengths = (xp.sqrt(xp.abs(backend.diagonal(x))) for x in (own_gram, rest))

        def for_ridges(ridges: Array) -> Sums:
            inverse, d = whitened.changes(rest, moments - own_moments, ridges)
            # With the ridges side by side, so that the Gram matrix is not copied for each.
            columns = xp.moveaxis(d, 1, 2)
            image = xp.reshape(own_gram @ xp.reshape(columns, (d.shape[0], n, -1)), columns.shape)
            slope = xp.moveaxis(image, 2, 1) - own_moments[:, None, ...]
            errors = own_squares + xp.sum(d * (slope - own_moments[:, None, ...]), axis=2)
            # An error e in the training rows' normal equations moves `errors` by 2·adjointᵀe.
            adjoint = inverse @ (inverse.mT @ slope)
            reach = norms(lengths, adjoint)
            in_sums = SUM_ROUNDING * (norms(own_lengths, d) ** 2 + 2 * reach * norms(lengths, d))
            return errors, in_sums, reach, *(norms(whitened.rounding, x) for x in (d, adjoint))

        return whitened.by_runs(for_ridges, ridges)

    errors, in_sums, reach, along_d, along_adjoint = _summed(backend, for_fold, range(len(folds)))
    size, noise = xp.sqrt(errors), whitened.noise + along_d / len(folds)
    uncertainty = in_sums + 2 * noise * (size + reach) + 2 * along_adjoint * size
    if not whitened.vouches(gram, errors, uncertainty):
        return _by_grams(grid, folds, problem, targets, ridges)
    return errors.mT, uncertainty.mT


def _refitted(data: Data, grid: Grid, folds: list[Fold]) -> Array:
    """(..., k, L), by the definition."""
    backend, xp, weights = data.backend, data.backend.xp, row_weights(data)
    (m, n), count = data.X.shape[-2:], grid.ridges.shape[0]

    def errors(data: Data, fold: Fold) -> Array:
        training = np.ones((m, 1))
        training[fold] = 0
        rest, own = weights * backend.asarray(training, weights.dtype), _rows(weights, fold)
        if backend.flags(xp.all(rest == 0, axis=-2))[0]:
            raise ValueError(
                "folds leaves no row of positive weight to train on. Give weight to rows in at "
                "least two folds, in every batch member."
            )
        residuals = grid.refit(data, rest, _rows(data.X, fold), _rows(data.y, fold))
        own = own[..., None]
        return xp.sum(xp.where(own > 0, own * residuals * residuals, 0.0), axis=-3)

    some = [replace(data, y=data.y[..., run]) for run in runs(data.y.shape[-1], count * n)]
    return xp.concat([sum(errors(each, fold) for fold in folds) for each in some], axis=-2)


def fold_errors(data: Data, grid: Grid, folds: list[Fold]) -> Array:
    """(..., k, L): weighted sums of squared held-out residuals."""
    backend, xp, data = data.backend, data.backend.xp, data.detached()
    (m, n), double = data.X.shape[-2:], data.precision.double and backend.has_float64
    # One eigendecomposition of order m, against one of order n for each fold.
    kernel = m**3 <= len(folds) * n**3
    by_grams = partial(_by_grams if double else _by_single_grams, grid, folds)
    route = partial(_by_kernel, grid, folds, double) if kernel else by_grams
    errors, *uncertainty = grid.measure(data, route)
    if errors is None:
        data.require_finite()
        return _refitted(data, grid, folds)
    doubtful = ~((uncertainty[0] <= TOLERANCE[double] * errors) & xp.isfinite(errors))
    doubtful = backend.to_numpy(xp.any(doubtful, axis=tuple(range(errors.ndim - 2))))
    if not doubtful.any():
        return errors

    data.require_finite()
    targets, ridges = (np.asarray(doubtful.any(axis=axis)) for axis in (1, 0))

    def take(x: Array, index: np.ndarray, axis: int) -> Array:
        return xp.take(x, backend.asarray(index, backend.index_dtype), axis=x.ndim + axis)

    some = replace(data, y=take(data.y, np.flatnonzero(targets), -1))
    exact = _refitted(
        some, grid._replace(ridges=take(grid.ridges, np.flatnonzero(ridges), -1)), folds
    )
    for axis, chosen in ((-2, targets), (-1, ridges)):
        exact = take(exact, np.maximum(np.cumsum(chosen) - 1, 0), axis)
    return xp.where(backend.asarray(targets[:, None] & ridges), exact, errors)
