"""Locally weighted linear regression."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..backends import Array, Backend, eager
from ..solvers import inputs
from ..solvers.building_blocks import require_finite
from ..solvers.evaluation import evaluate
from ..solvers.layout import Layout, batch_shape
from ..solvers.members import stack
from ..solvers.protocol import Options
from ..solvers.small import or_one
from .data import Data, read, unframe
from .settings import check_intercept
from .solving import solve


@eager
def fit_local(
    X: Any,
    y: Any,
    *,
    at: Any = None,
    span: float = 2 / 3,
    intercept: bool = True,
    weights: Any = None,
) -> Array:
    """A smooth curve or surface: at each point, a line fitted to the nearest `span` of the rows.

    Neighbours get tricube weights, times `weights`. With several features, distance is measured
    in their standard deviations. With one, this is `lowess` without robustness iterations.

    Parameters
    ----------
    at : array, (..., q, n), optional
        Where to evaluate; the rows of `X` by default.

    Returns
    -------
    array, (..., q) or (..., q, k), without gradients.

    Examples
    --------
    >>> fit_local([0, 1, 2, 3, 4, 5], [1, 3, 5, 7, 9, 11], at=[2.5]).round(6)
    array([6.])
    """
    if not (isinstance(span, numbers.Real) and 0 < span <= 1):
        raise ValueError(f"span={span!r} must be a share of the rows, over 0 and at most 1.")
    intercept, data = (
        check_intercept(intercept),
        read(X, y, weights).require_real("fit_local").detached(),
    )
    data.require_finite()
    points, width = data.X, data.X.shape[-1]
    if at is not None:
        points = inputs.gather({"X": data.X, "at": unframe("at", at, data.columns)[0]})[2][1]
        if points.ndim < 2:
            points = data.backend.xp.reshape(points, (-1, 1) if width == 1 else (1, -1))
        if points.shape[-1] != width:
            raise ValueError(
                f"at has {points.shape[-1]} columns but X has {width}. Pass the same features."
            )
        inputs.check_batches({"X": data.X, "y": data.y, "at": points})
        require_finite("at", points)

    def smooth(backend: Backend, *given: Array) -> Sequence[Array]:
        layout, real = Layout(backend, batch_shape(*given), ()), backend.floating(double=True)
        members = [x if x is None else backend.cast(layout.members(x), real) for x in given]
        fits = []
        for i in range(layout.count):
            X, y, prior, points = (x if x is None else x[i % x.shape[0], ...] for x in members)
            one = replace(data, backend=backend, X=X, y=y, weights=prior)
            fits.append(_smooth(one, points, float(span), intercept=intercept)[None, ...])
        return (
            backend.cast(
                layout.restore_members(stack(backend, fits, 0)), data.precision.dtype(backend)
            ),
        )

    fitted = evaluate(smooth, data.X, data.y, data.weights, points)[0]
    return fitted[..., 0] if data.vector else fitted


def _tricube(backend: Backend, distances: Array, radius: Array) -> Array:
    """Weights for (q, m) distances. Where no row is inside the radius, the nearest count alike."""
    xp = backend.xp
    ratio = distances / or_one(backend, radius)
    inside = 1 - ratio * ratio * ratio
    inside = xp.maximum(inside, xp.zeros_like(radius))
    weights = inside * inside * inside
    tied = xp.min(distances, axis=1, keepdims=True) >= radius
    if backend.flags(tied)[0]:
        weights = xp.where(tied, backend.cast(distances <= radius, weights.dtype), weights)
    return weights


def _smooth(data: Data, points: Array, span: float, *, intercept: bool) -> Array:
    """The fitted values of one problem, from a batch of weighted fits for each run of points."""
    backend, xp = data.backend, data.backend.xp
    X, y, prior = data.X, data.y, data.weights
    if prior is not None:
        present = xp.nonzero(prior[:, 0] > 0)[0]
        X, y, prior = (backend.take(x, present) for x in (X, y, prior))
    rows, width = X.shape
    neighbours = min(max(math.floor(span * rows + 1e-10), 2), rows)
    units = or_one(backend, xp.std(X, axis=0, keepdims=True))
    # Runs of neighbouring points need only the rows near them.
    order = xp.argsort(points[:, 0]) if width else backend.arange(points.shape[0])
    points = backend.take(points, order)
    double = data.precision._replace(double=True)

    def fitted(run: slice) -> Array:
        here = points[run, :]
        if width == 1:
            distances = xp.abs(here - X.mT)
        else:
            gaps = (((here[:, j : j + 1] - X[:, j]) / units[0, j]) ** 2 for j in range(width))
            distances = xp.sqrt(sum(gaps, backend.zeros((here.shape[0], rows), X.dtype)))
        radius = backend.kth_smallest(distances, neighbours - 1)
        weights = _tricube(backend, distances, radius)
        weights = weights if prior is None else weights * prior.mT
        local = replace(data, X=X, y=y, weights=weights[..., None], precision=double)
        state = solve(
            local, {"nobs": None}, intercept=intercept, options=Options(warn=False), rows=0
        )
        offsets = here[:, None, :] - state.shift[..., int(intercept) :]
        return (state.level + offsets @ state.params[:, int(intercept) :, :])[:, 0, :]

    length = max(backend.block_rows(points.shape[0], 0, rows), 1)
    runs = [
        slice(low, min(low + length, points.shape[0])) for low in range(0, points.shape[0], length)
    ]
    parts = [
        part
        for run in backend.share(lambda some: [fitted(run) for run in some], runs)
        for part in run
    ]
    return backend.take(xp.concat(parts, axis=0), xp.argsort(order)) if parts else y[:0, :]
