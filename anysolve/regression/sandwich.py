"""The sums behind robust standard errors, taken in the fit's orthonormal basis.

There the bread of the sandwich is the identity, so the condition number is never squared.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..backends import Array, Backend, backend_of
from ..errors import LeverageWarning, warn
from ..solvers.design import Block, Sums
from ..solvers.evaluation import evaluate
from ..solvers.members import spread, stack
from .collinearity import listed
from .data import Data
from .rows import Rows, arrays
from .state import Model, State


class Scores(NamedTuple):
    """Sums over rows, so those of separate chunks add up. See `State` for the shapes."""

    meat: Array
    effects: Array
    blind: Array


def saturated(eps: float) -> float:
    """How near to 1 a computed leverage must be to count as 1."""
    return float(eps**0.65)


def warn_of_leverage(model: Model, rows: Sequence[int]) -> None:
    outcome = "are NaN" if model.cov_type in ("HC2", "HC3") else "are too small"
    warn(
        f"The leverage is 1 at row {listed([str(row) for row in rows])}, so the residual says "
        f"nothing about the variance there. The {model.cov_type} errors that depend on it "
        f"{outcome}. Drop the row, or the column that singles it out.",
        LeverageWarning,
    )


def _weighted_grams(backend: Backend, basis: Array, weights: Array) -> Array:
    """Σᵢ weights[i, j]·qᵢqᵢᵀ for each target j, stacked as (B, k·p, p)."""
    xp, (_, rows, p), k = backend.xp, basis.shape, weights.shape[2]
    if k <= p:
        roots = xp.sqrt(weights)
        return stack(backend, [backend.gram(basis * roots[:, :, j : j + 1]) for j in range(k)], 1)
    pairs = xp.reshape(basis[..., None] * basis[..., None, :], (basis.shape[0], rows, p * p))
    sums = backend.cross(weights, pairs)
    return xp.reshape(sums, (sums.shape[0], k * p, p))


def _effects(rows: Rows, block: Block, basis: Array) -> Array:
    backend = rows.design.backend
    ones = backend.full((1, basis.shape[1], 1), 1, basis.dtype)
    values = stack(backend, [block.read(rows.targets), ones], 2)
    return backend.cross(basis, values if block.weights is None else values * block.weights)


def _heteroscedastic(rows: Rows, model: Model, report: Callable[[Model, Array], None]) -> Scores:
    design = rows.design
    backend, xp = design.backend, design.backend.xp
    power = {"HC2": 1, "HC3": 2}.get(model.cov_type, 0)
    repeated = model.weight_kind == "frequency"

    def leverage(block: Block, basis: Array) -> tuple[Array, Array]:
        own = backend.squares(basis, axis=-1)
        if block.weights is not None:
            own = xp.where(block.weights > 0, own, 0.0) if repeated else own * block.weights
        return own, 1 - own < saturated(design.eps)

    def step(block: Block) -> Sums:
        basis, residuals = rows.measure(block)
        own, lone = leverage(block, basis)
        variances = residuals * residuals
        if block.weights is not None:
            variances = variances * (block.weights if repeated else block.weights**2)
        if power:
            variances = xp.where(lone, 0.0, variances / (1 - own) ** power)
        count = xp.sum(backend.cast(lone, basis.dtype), axis=1, keepdims=True)
        return _weighted_grams(backend, basis, variances), _effects(rows, block, basis), count

    p, k = rows.root.shape[2], rows.params.shape[2]
    meat, effects, count = design.sweep(step, scratch=2 * p + 3 * k + (p * p if k > p else 0))
    blind = backend.zeros((1, p, p), design.dtype)
    if backend.flags(count > 0)[0]:
        block = design.whole()
        basis = rows.measure(block)[0]
        lone = leverage(block, basis)[1]
        report(model, backend.to_numpy(xp.nonzero(xp.any(lone, axis=(0, 2)))[0]))
        if power:
            blind = backend.gram(xp.where(lone, block.weighted(basis), 0.0))
    return Scores(meat, effects, blind)


def row_scores(rows: Rows) -> tuple[Array, Array, Array]:
    """Every row in the orthonormal basis, its weighted residuals, and the effects."""
    design = rows.design
    basis, residuals = design.per_row(rows.measure, scratch=design.columns + rows.params.shape[2])
    block = design.whole()
    pulls = residuals if block.weights is None else residuals * block.weights
    return basis, pulls, _effects(rows, block, basis)


def _score_runs(backend: Backend, basis: Array, pulls: Array) -> list[slice]:
    """Runs of targets whose scores, rows × p each, fit in a modest array."""
    most = max((1 << 22) // max(math.prod(basis.shape[1:]) * pulls.shape[0], 1), 1)
    return [slice(low, min(low + most, pulls.shape[2])) for low in range(0, pulls.shape[2], most)]


def scores_of(backend: Backend, basis: Array, pulls: Array) -> Array:
    """(B, m, k·p)."""
    scores = pulls[..., None] * basis[..., None, :]
    return backend.xp.reshape(scores, (*scores.shape[:2], pulls.shape[2] * basis.shape[2]))


def outer_sums(backend: Backend, sums: Array, p: int) -> Array:
    """The Gram matrix of each target's p columns of (B, rows, k·p), as (B, k·p, p)."""
    xp, (count, rows, width) = backend.xp, sums.shape
    by_target = xp.permute_dims(xp.reshape(sums, (count, rows, width // p, p)), (0, 2, 1, 3))
    return xp.reshape(by_target.mT @ by_target, (count, width, p))


def cluster_sums(backend: Backend, values: Array, groups: Array, count: int) -> Array:
    """(B, m, c) summed by cluster, as (B, clusters, c)."""
    xp, (members, rows, width) = backend.xp, values.shape
    flat = xp.reshape(xp.permute_dims(values, (1, 0, 2)), (rows, members * width))
    sums = xp.reshape(backend.sum_by_group(flat, groups, count), (count, members, width))
    return xp.permute_dims(sums, (1, 0, 2))


def combine_clusterings(
    backend: Backend, meats: Sequence[Array], counts: Sequence[Array]
) -> tuple[Array, Array]:
    """The meat of one clustering, or of two less their crossing; and the fewest clusters."""
    xp = backend.xp
    parts = [m * xp.where(g > 1, g / (g - 1), xp.nan) for m, g in zip(meats, counts, strict=True)]
    if len(parts) == 1:
        return parts[0], counts[0]
    return parts[0] + parts[1] - parts[2], xp.minimum(counts[0], counts[1])


def _clustered(rows: Rows, groupings: Sequence[tuple[Array, int]]) -> tuple[Scores, Array]:
    design = rows.design
    backend, xp, weights = design.backend, design.backend.xp, design.whole().weights
    basis, pulls, effects = row_scores(rows)
    p = basis.shape[2]
    meats: list[list[Array]] = [[] for _ in groupings]
    for run in _score_runs(backend, basis, pulls):
        scores = scores_of(backend, basis, pulls[:, :, run])
        for meat, grouping in zip(meats, groupings, strict=True):
            meat.append(outer_sums(backend, cluster_sums(backend, scores, *grouping), p))
    counts = [backend.full((1, 1, 1), count, design.dtype) for _, count in groupings]
    if weights is not None:  # a cluster of absent rows is no cluster
        masses = (cluster_sums(backend, weights, *grouping) for grouping in groupings)
        counts = [
            xp.sum(backend.cast(mass > 0, design.dtype), axis=1, keepdims=True) for mass in masses
        ]
    total, fewest = combine_clusterings(
        backend, [stack(backend, meat, 1) for meat in meats], counts
    )
    return Scores(total, effects, None), fewest


def bartlett(backend: Backend, scores: Array, lags: int, p: int) -> Array:
    """Bartlett's weights are those of the squares of sums over a sliding window of lags + 1."""
    xp = backend.xp
    edge = backend.zeros((scores.shape[0], lags + 1, scores.shape[2]), scores.dtype)
    running = xp.cumulative_sum(xp.concat([edge, scores, edge[:, 1:, :]], axis=1), axis=1)
    windows = running[:, lags + 1 :, :] - running[:, : -lags - 1, :]
    return outer_sums(backend, windows, p) / (lags + 1)


def _autocorrelated(rows: Rows, lags: int) -> Scores:
    backend = rows.design.backend
    basis, pulls, effects = row_scores(rows)
    basis, pulls = rows.close_gaps(basis), rows.close_gaps(pulls)
    runs = (
        scores_of(backend, basis, pulls[:, :, run]) for run in _score_runs(backend, basis, pulls)
    )
    meats = [bartlett(backend, scores, lags, basis.shape[2]) for scores in runs]
    return Scores(stack(backend, meats, 1), effects, None)


def sums(
    data: Data,
    state: State,
    model: Model,
    groupings: Sequence[tuple[Array, int]] = (),
    report: Callable[[Model, Array], None] = warn_of_leverage,
) -> tuple[Scores, Array]:
    """The scores of these rows, and the fewest clusters."""

    def measure(backend: Backend, *given: Array) -> Sequence[Array]:
        rows, fewest = Rows.of(backend, *given), None
        if model.cov_type == "cluster":
            own = [
                (g if backend is data.backend else data.backend.to_numpy(g), n)
                for g, n in groupings
            ]
            scores, fewest = _clustered(rows, own)
        elif model.lags is not None:
            scores = _autocorrelated(rows, model.lags)
        else:
            scores = _heteroscedastic(rows, model, report)
        count = rows.layout.count
        found = (x if x is None else spread(backend, x, count) for x in (*scores, fewest))
        return [rows.layout.restore_members(x) for x in found]

    *scores, fewest = evaluate(measure, *arrays(data, state))
    return Scores(*scores), fewest


def with_scores(state: State, model: Model, scores: Scores, fewest: Array = None) -> State:
    """The state with its robust sums, corrected for the sample's size."""
    backend = backend_of(state.rss)
    meat, nobs = scores.meat, backend.cast(state.nobs, state.rss.dtype)
    with backend.computing():
        spare = nobs - backend.cast(state.rank, nobs.dtype)
        if model.cov_type in ("HC1", "cluster"):
            meat = meat * ((nobs if model.cov_type == "HC1" else nobs - 1) / spare)
    return replace(state, meat=meat, effects=scores.effects, blind=scores.blind, clusters=fewest)
