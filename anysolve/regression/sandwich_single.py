"""The sums of `sandwich.py` for a float32 fit, whose coefficients are first refined.

On a card with slow float64 its factor is in float32 too. The sums are then first taken with float32
products, and residuals in float64. Where that cannot be vouched for, float64 products are not
enough: the fit's basis is orthonormal only to float32's precision, which hides a leverage of 1 and
lets large variances leak into small ones. So it is mended first.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..backends import Array, Backend
from ..solvers import (
    SINGLE_COVARIANCE_ERROR,
    SUM_ROUNDING,
    Block,
    SingleProducts,
    Sums,
    gram_error,
    or_one,
    ordinary_in_single,
    per_row,
    row_error,
    single_rows,
    two_norm,
)
from .data import Data
from .rows import Rows, in_single, may_be_single
from .solving import observations
from .state import Model, State

#: Up to this, a row's or a cluster's leverage is clear of 1, and 1 - h loses about a digit at most.
_MOST_LEVERAGE = 15 / 16


class Sample(NamedTuple):
    """What `sums` must know of a fit, or None where nothing of it is in float32."""

    #: (..., 1, 1): the observations among the rows at hand.
    counted: Array = None
    #: (..., 1, k): the mean squared residual, if the factor may be in float32.
    variance: Array = None

    @classmethod
    def of(cls, data: Data, state: State, model: Model) -> "Sample":
        if data.precision.double or not data.backend.has_float64:
            return cls()
        counted = observations(data, model.weight_kind or "precision")["nobs"]
        variance = state.rss / state.nobs if may_be_single(data) else None
        return cls(counted, variance)


def _refined(rows: Rows) -> Rows:
    """Where columns were cut, the solution need not be the best on the others, and moves no further
    than its rounding."""
    backend = rows.problem.backend
    whole = in_single(backend, rows.root) & ~backend.xp.any(rows.unused, axis=2, keepdims=True)
    return replace(rows, params=rows.params + rows.correction(whole=whole))


def _leverages(rows: Rows, model: Model) -> tuple[Array, Array]:
    """(B, m, 1), of a row or of one of its repeats, whichever is more; and the basis's rounding."""
    problem, backend = rows.problem, rows.problem.backend

    def step(block: Block) -> Sums:
        basis, squares = single_rows(block, rows.root)
        leverage = backend.cast(backend.squares(basis, axis=-1), problem.dtype)
        if model.weight_kind == "frequency" and block.weights is not None:
            leverage = backend.xp.maximum(leverage, leverage / or_one(backend, block.weights))
        return leverage, squares

    leverages, squares = per_row(problem, step, scratch=2 * problem.columns)
    return leverages, row_error(backend, rows.root, backend.sum(squares).mT)


def _meat_error(rows: Rows, meat: Array, rounding: Array, variance: Array) -> Array:
    """(B, k, 1): the relative error of the variance of the worst combination."""
    backend, xp, p = rows.problem.backend, rows.problem.backend.xp, rows.root.shape[2]
    members, k = meat.shape[0], meat.shape[1] // p

    def by_target(x: Array) -> Array:
        """(B·k, c, 1), from (B, k, c) or what broadcasts to that."""
        return xp.reshape(xp.broadcast_to(x, (members, k, x.shape[2])), (-1, x.shape[2], 1))

    meat = xp.reshape(meat, (-1, p, p))
    # Scores that cancel within a cluster or a window still leave their rounding there.
    largest = xp.maximum(two_norm(backend, meat), by_target(variance.mT))
    unused = by_target(rows.unused)
    meat = backend.plus_diagonal(
        meat, backend.where(unused, backend.mean(backend.diagonal(meat)), 0)
    )
    inverse = backend.inverse_cholesky(backend.cast(meat, backend.floating(double=False)))
    noise = by_target(rounding) * xp.sqrt(largest)
    error = gram_error(backend, meat, backend.cast(inverse, meat.dtype), noise)
    extreme = ordinary_in_single(backend, largest, squared=True).failed()
    error = backend.where(~extreme, error, xp.inf)
    return xp.reshape(error, (members, k, 1))


def _in_single_products(
    rows: Rows,
    model: Model,
    variance: Array,
    find: Callable[[Rows], Sums],
    by_cluster: Sequence[Callable[[Array], Array]],
) -> Sums | None:
    """None if they do not serve."""
    backend, xp = rows.problem.backend, rows.problem.backend.xp
    if rows.params.shape[2] > rows.root.shape[2]:  # one product for all targets costs less
        return None
    leverages, rounding = _leverages(rows, model)
    totals = leverages, *(summed(leverages) for summed in by_cluster)
    if any(backend.flags(*(~(each <= _MOST_LEVERAGE) for each in totals))):
        return None
    found = find(replace(rows, products=SingleProducts(backend)))
    highest = xp.max(leverages, axis=1, keepdims=True)
    in_leverages = 2 * (SUM_ROUNDING + rounding) * highest / (1 - highest)  # of 1 / (1 - h)²
    error = _meat_error(rows, found[0], rounding, variance) + in_leverages
    return None if backend.flags(~(error <= SINGLE_COVARIANCE_ERROR))[0] else found


def _both_sides(backend: Backend, U: Array, stacked: Array) -> Array:
    """U·S·Uᵀ for each symmetric S of (B, k·p, p)."""
    xp, p = backend.xp, U.shape[2]
    half = stacked @ U.mT
    turned = xp.reshape(half, (half.shape[0], -1, p, p)).mT
    return xp.reshape(turned, half.shape) @ U.mT


def _in_mended_basis(rows: Rows, find: Callable[[Rows], Sums]) -> Sums:
    """In a basis that a float64 Gram matrix has made orthonormal, and back in the fit's own."""
    backend, root, U = rows.problem.backend, rows.root, rows.mending()
    U = backend.xp.where(in_single(backend, root), U, backend.eye(U.shape[2], U.dtype))
    meat, effects, projector, *others = find(replace(rows, root=root @ U))
    return _both_sides(backend, U, meat), U @ effects, _both_sides(backend, U, projector), *others


def sums(
    rows: Rows,
    model: Model,
    nobs: Array,
    sample: Sample,
    find: Callable[[Rows], Sums],
    by_cluster: Sequence[Callable[[Array], Array]],
) -> Sums:
    """`find(rows)`, whose first results are the meat, the effects and the projector. Each of
    `by_cluster` sums the rows of one clustering."""
    if sample.counted is None:
        return find(rows)
    backend = rows.problem.backend
    single, partial = backend.flags(in_single(backend, rows.root), sample.counted != nobs)
    if partial:  # only all the rows of a fit are orthonormal in its basis
        return find(rows)
    rows = _refined(rows)
    if sample.variance is None or not single:
        return find(rows)
    found = _in_single_products(rows, model, sample.variance, find, by_cluster)
    return found or _in_mended_basis(rows, find)
