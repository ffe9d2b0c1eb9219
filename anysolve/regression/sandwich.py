"""The sums behind robust standard errors, taken in the fit's orthonormal basis.

There the bread of the sandwich is the identity, so the condition number is never squared.
`sandwich_single.py` chooses the products for a fit whose factor is in float32.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..arguments.evaluation import evaluate
from ..arguments.layout import Layout, batch_shape
from ..backends import Array, Backend, backend_of
from ..errors import LeverageWarning, warn
from ..solvers import Block, SingleProducts, Sums, per_row, spread, stack, sweep, take_rows
from . import sandwich_single, unit_leverage
from .collinearity import listed
from .data import Data
from .rows import Rows, arrays
from .settings import hac_lags
from .state import Model, State

#: Clusters and lags need the scores of all rows at once. This many fill 32 MB.
_MOST_SCORES = 1 << 22


class Scores(NamedTuple):
    """Sums over rows, so those of separate chunks add up. See `State` for the shapes."""

    meat: Array
    effects: Array
    #: On the directions of leverage 1.
    projector: Array


class _Found(NamedTuple):
    """For some members: their `Scores`, the fewest clusters, and which rows have leverage 1."""

    meat: Array
    effects: Array
    projector: Array
    fewest: Array = None
    unit_rows: Array = None


def warn_of_leverage(model: Model, rows: Sequence[int]) -> None:
    warn(
        f"The leverage is 1 at row {listed([str(row) for row in rows])}, so the residual says "
        f"nothing about the variance there. The {model.cov_type} errors that depend on it "
        "are NaN. Drop the row, or the column that singles it out.",
        LeverageWarning,
    )


def _weighted_grams(rows: Rows, basis: Array, weights: Array) -> Array:
    """Σᵢ weights[i, j]·qᵢqᵢᵀ for each target j, stacked as (B, k·p, p)."""
    backend, gram = rows.problem.backend, rows.products.gram
    xp, (members, height, p), k = backend.xp, basis.shape, weights.shape[2]
    if k <= p:
        roots = xp.sqrt(weights)
        return stack(backend, [gram(basis * roots[:, :, j : j + 1]) for j in range(k)], 1)
    pairs = xp.reshape(basis[..., None] * basis[..., None, :], (members, height, p * p))
    sums = backend.cross(weights, pairs)
    return xp.reshape(sums, (sums.shape[0], k * p, p))


def _effects(rows: Rows, block: Block, basis: Array) -> Array:
    backend = rows.problem.backend
    ones = backend.full((1, basis.shape[1], 1), 1, basis.dtype)
    values = stack(backend, [block.read(rows.targets), ones], 2)
    return backend.cross(basis, values if block.weights is None else values * block.weights)


def _heteroscedastic(rows: Rows, model: Model) -> _Found:
    problem = rows.problem
    backend, xp = problem.backend, problem.backend.xp
    power = {"HC2": 1, "HC3": 2}.get(model.cov_type, 0)
    repeated = model.weight_kind == "frequency"

    def leverages(block: Block, basis: Array) -> tuple[Array, Array]:
        """Of one observation, however often it is repeated; and where that is 1."""
        weights = backend.cast(block.weights > 0, basis.dtype) if repeated else block.weights
        leverage = unit_leverage.leverages(backend, basis, weights)
        return leverage, unit_leverage.is_unit(backend, leverage)

    def step(block: Block) -> Sums:
        basis, residuals = rows.measure(block)
        leverage, unit = leverages(block, basis)
        variances = residuals * residuals
        if block.weights is not None:
            variances = variances * (block.weights if repeated else block.weights**2)
        if power:
            variances = xp.where(unit, 0.0, variances / (1 - leverage) ** power)
        count = backend.sum(backend.cast(unit, basis.dtype))
        return _weighted_grams(rows, basis, variances), _effects(rows, block, basis), count

    def unit_rows(block: Block) -> Sums:
        return (leverages(block, rows.basis(block))[1],)

    def projector(block: Block) -> Sums:
        basis = rows.basis(block)
        unit = leverages(block, basis)[1]
        return (unit_leverage.weighted_gram(backend, basis, block.weights, unit),)

    p, k = rows.root.shape[2], rows.params.shape[2]
    narrow_copies = 0 if rows.products is backend else 2 * p
    scratch = 2 * p + 3 * k + (p * p if k > p else 0) + narrow_copies
    meat, effects, count = sweep(problem, step, scratch=scratch)
    if not backend.flags(count > 0)[0]:
        return _Found(meat, effects, backend.zeros((1, p, p), problem.dtype))
    (unit,) = per_row(problem, unit_rows, scratch=p)
    return _Found(meat, effects, sweep(problem, projector, scratch=2 * p)[0], unit_rows=unit)


def row_scores(rows: Rows) -> tuple[Array, Array, Array]:
    """Every row in the orthonormal basis, its residuals times its weight, and the effects."""
    problem = rows.problem
    basis, residuals = per_row(
        problem, rows.measure, scratch=problem.columns + rows.params.shape[2]
    )
    block = Block(problem)
    pulls = residuals if block.weights is None else residuals * block.weights
    return basis, pulls, _effects(rows, block, basis)


def _runs(count: int, scores_each: int) -> list[slice]:
    """Runs of members, or of targets, that have at most `_MOST_SCORES` between them."""
    most = max(_MOST_SCORES // max(scores_each, 1), 1)
    return [slice(low, min(low + most, count)) for low in range(0, count, most)]


def _scores_by_run(backend: Backend, basis: Array, pulls: Array) -> Iterator[Array]:
    for run in _runs(pulls.shape[2], pulls.shape[0] * math.prod(basis.shape[1:])):
        yield scores_of(backend, basis, pulls[:, :, run])


def scores_of(backend: Backend, basis: Array, pulls: Array) -> Array:
    """(B, m, k·p)."""
    scores = pulls[..., None] * basis[..., None, :]
    return backend.xp.reshape(scores, (*scores.shape[:2], pulls.shape[2] * basis.shape[2]))


def outer_sums(
    backend: Backend, sums: Array, p: int, products: Backend | SingleProducts | None = None
) -> Array:
    """The Gram matrix of each target's p columns of (B, rows, k·p), as (B, k·p, p)."""
    xp, (count, rows, width) = backend.xp, sums.shape
    by_target = xp.permute_dims(xp.reshape(sums, (count, rows, width // p, p)), (0, 2, 1, 3))
    members = xp.reshape(by_target, (count * (width // p), rows, p))
    return xp.reshape((products or backend).gram(members), (count, width, p))


def cluster_sums(backend: Backend, values: Array, groups: Array, count: int) -> Array:
    """(B, m, c) summed by cluster, as (B, clusters, c). `groups` is (m,), or (B, m)."""
    xp, (members, rows, width) = backend.xp, values.shape
    if groups.ndim == 2:
        apart = xp.reshape(groups + count * backend.arange(members)[:, None], (-1,))
        sums = backend.sum_by_group(xp.reshape(values, (-1, width)), apart, members * count)
        return xp.reshape(sums, (members, count, width))
    flat = xp.reshape(xp.permute_dims(values, (1, 0, 2)), (rows, members * width))
    sums = xp.reshape(backend.sum_by_group(flat, groups, count), (count, members, width))
    return xp.permute_dims(sums, (1, 0, 2))


def combine_clusterings(
    backend: Backend, meats: Sequence[Array], counts: Sequence[Array], *, by_fewest: bool = False
) -> tuple[Array, Array]:
    """The meat of one clustering, or of two less their crossing; and the fewest clusters.

    Each is multiplied by G/(G - 1), for its own count G or else `by_fewest`.
    """
    xp = backend.xp
    fewest = counts[0] if len(counts) == 1 else xp.minimum(counts[0], counts[1])
    counts = [fewest] * len(counts) if by_fewest else counts
    parts = [m * xp.where(g > 1, g / (g - 1), xp.nan) for m, g in zip(meats, counts, strict=True)]
    return parts[0] if len(parts) == 1 else parts[0] + parts[1] - parts[2], fewest


def _cluster_projector(
    backend: Backend, basis: Array, weights: Array, groupings: Sequence[tuple[Array, int]]
) -> Array:
    xp, p = backend.xp, basis.shape[2]
    leverages = unit_leverage.leverages(backend, basis, weights)

    def moment(row_tags: Array, power: int) -> Array:
        return unit_leverage.weighted_gram(backend, basis, weights, row_tags**power)

    projector = backend.zeros((1, p, p), basis.dtype)
    for groups, count in groupings[:2]:  # a cell of their crossing lies within a cluster of each
        tags = unit_leverage.cluster_tags(backend, cluster_sums(backend, leverages, groups, count))
        if backend.flags(tags > 0)[0]:
            own = groups.ndim == 2
            row_tags = take_rows(backend, tags, groups) if own else xp.take(tags, groups, axis=1)
            moments = partial(moment, row_tags)
            projector = projector + unit_leverage.cluster_projector(backend, moments)
    return projector


def _clustered(rows: Rows, groupings: Sequence[tuple[Array, int]], *, by_fewest: bool) -> _Found:
    problem = rows.problem
    backend, xp, weights = problem.backend, problem.backend.xp, Block(problem).weights
    basis, pulls, effects = row_scores(rows)
    p = basis.shape[2]
    meats: list[list[Array]] = [[] for _ in groupings]
    for scores in _scores_by_run(backend, basis, pulls):
        for meat, grouping in zip(meats, groupings, strict=True):
            totals = cluster_sums(backend, scores, *grouping)
            meat.append(outer_sums(backend, totals, p, rows.products))
    counts = [backend.full((1, 1, 1), count, problem.dtype) for _, count in groupings]
    if weights is not None:  # a cluster of absent rows is no cluster
        masses = (cluster_sums(backend, weights, *grouping) for grouping in groupings)
        counts = [
            xp.sum(backend.cast(mass > 0, problem.dtype), axis=1, keepdims=True) for mass in masses
        ]
    total, fewest = combine_clusterings(
        backend, [stack(backend, meat, 1) for meat in meats], counts, by_fewest=by_fewest
    )
    return _Found(total, effects, _cluster_projector(backend, basis, weights, groupings), fewest)


def bartlett(
    backend: Backend,
    scores: Array,
    lags: int,
    p: int,
    products: Backend | SingleProducts | None = None,
) -> Array:
    """Bartlett's weights are those of the squares of sums over a sliding window of lags + 1."""
    xp = backend.xp
    edge = backend.zeros((scores.shape[0], lags + 1, scores.shape[2]), scores.dtype)
    running = backend.cumulative_sum(xp.concat([edge, scores, edge[:, 1:, :]], axis=1))
    windows = running[:, lags + 1 :, :] - running[:, : -lags - 1, :]
    return outer_sums(backend, windows, p, products) / (lags + 1)


def unit_rows_of(backend: Backend, basis: Array, weights: Array) -> tuple[Array, Array]:
    """Which of these rows have leverage 1, and their projector."""
    unit = unit_leverage.is_unit(backend, unit_leverage.leverages(backend, basis, weights))
    if not backend.flags(unit)[0]:
        return unit, backend.zeros((1, basis.shape[2], basis.shape[2]), basis.dtype)
    return unit, unit_leverage.weighted_gram(backend, basis, weights, unit)


def _autocorrelated(rows: Rows, lags: np.ndarray) -> _Found:
    """`lags` is (B, 1, 1): members that have different numbers of rows can differ in it."""
    backend, xp = rows.problem.backend, rows.problem.backend.xp
    basis, pulls, effects = row_scores(rows)
    unit, projector = unit_rows_of(backend, basis, Block(rows.problem).weights)
    basis, pulls, p = rows.close_gaps(basis), rows.close_gaps(pulls), basis.shape[2]
    meat = None
    for count in np.unique(lags).tolist():
        scores = _scores_by_run(backend, basis, pulls)
        parts = [bartlett(backend, each, count, p, rows.products) for each in scores]
        own = stack(backend, parts, 1)
        meat = own if meat is None else xp.where(backend.asarray(lags == count), own, meat)
    return _Found(meat, effects, projector, unit_rows=unit)


def sums(
    data: Data,
    state: State,
    model: Model,
    groupings: Sequence[tuple[Array, int]] = (),
    report: Callable[[Model, Sequence[int]], None] = warn_of_leverage,
    *,
    by_fewest: bool = False,
) -> tuple[Scores, Array]:
    """The scores of these rows, and the fewest clusters."""

    def find(nobs: Array, own: Sequence[tuple[Array, int]], rows: Rows) -> _Found:
        backend = rows.problem.backend
        if model.cov_type == "HAC":
            return _autocorrelated(rows, hac_lags(model.lags, backend.to_numpy(nobs)))
        if model.cov_type != "cluster":
            return _heteroscedastic(rows, model)
        return _clustered(rows, own, by_fewest=by_fewest)

    def of_members(backend: Backend, run: slice, nobs: Array, *given: Array) -> Sums:
        own = [(g if g.ndim == 1 else g[run, :], count) for g, count in groupings]
        if backend is not data.backend:
            own = [(data.backend.to_numpy(g), count) for g, count in own]
        *members, counted, variance = given
        rows = Rows.of(backend, *members)
        sample = sandwich_single.Sample(counted, variance)
        by_cluster = [partial(cluster_sums, backend, groups=g, count=count) for g, count in own[:2]]
        return sandwich_single.sums(rows, model, nobs, sample, partial(find, nobs, own), by_cluster)

    def measure(backend: Backend, *given: Array) -> Sequence[Array]:
        xp, layout = backend.xp, Layout(backend, batch_shape(*given), ())
        *members, nobs = (layout.members(x) for x in given)
        # The other covariances go through the rows in blocks already.
        whole = model.cov_type in ("cluster", "HAC")
        scores_each = whole * data.X.shape[-2] * state.root.shape[-1]
        parts, unit_rows = [], set()
        for run in _runs(layout.count, scores_each):
            own = (x if x is None or x.shape[0] == 1 else x[run, ...] for x in (nobs, *members))
            *found, unit = of_members(backend, run, *own)
            parts.append([spread(backend, x, run.stop - run.start) for x in found if x is not None])
            if unit is not None:
                unit_rows |= set(
                    backend.to_numpy(xp.nonzero(xp.any(unit, axis=(0, 2)))[0]).tolist()
                )
        if unit_rows:
            report(model, sorted(unit_rows))
        return [
            layout.restore_members(xp.concat(each, axis=0)) for each in zip(*parts, strict=True)
        ]

    given = *arrays(data, state), *sandwich_single.Sample.of(data, state, model), state.nobs
    meat, effects, projector, *fewest = evaluate(measure, *given)
    return Scores(meat, effects, projector), fewest[0] if fewest else None


def with_scores(
    state: State, model: Model, scores: Scores, fewest: Array = None, absorbed: Array = 0
) -> State:
    """The state with its robust sums, corrected for the sample's size.

    `absorbed` is the number of parameters that count beside the state's rank.
    """
    backend = backend_of(state.rss)
    meat, nobs = scores.meat, backend.cast(state.nobs, state.rss.dtype)
    with backend.computing():
        df_resid = nobs - backend.cast(state.rank, nobs.dtype) - absorbed
        if model.cov_type in ("HC1", "cluster"):
            meat = meat * ((nobs if model.cov_type == "HC1" else nobs - 1) / df_resid)
        if model.lags is not None:  # a member with so few rows would be refused on its own
            meat = backend.xp.where(nobs > model.lags, meat, backend.xp.nan)
    return replace(
        state, meat=meat, effects=scores.effects, blind=scores.projector, clusters=fewest
    )
