"""`fit` for Dask arrays and frames: a tree of triangles, and more passes for robust errors."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import dask
import numpy as np

from ..backends import NUMPY, Array, backend_of
from ..regression import clusters, sandwich, unit_leverage
from ..regression.data import Data, read
from ..regression.result import Fit
from ..regression.rows import Rows, arrays
from ..regression.sandwich import Scores
from ..regression.settings import Settings
from ..regression.state import Model, State
from ..solvers import Block
from .partitions import aligned, tree
from .progress import Progress, is_weightless
from .solving import fit_total, unrounded


@dataclass(frozen=True)
class _Reader:
    """The options that a worker needs to read a chunk."""

    intercept: bool
    missing: str
    weight_kind: str

    def __call__(self, chunk: dict[str, Any]) -> tuple[Data, list[Array]]:
        X, y = chunk["X"], chunk["y"]
        labels: list[Array] = []
        data = read(X, y, chunk.get("weights"), allow_empty=True).require_real("A Dask fit")
        data.remedy = 'Remove or fill it, or pass missing="drop" to leave out rows with a NaN.'
        data = data.complete_rows() if self.missing == "drop" else data
        if given := [value for name, value in chunk.items() if name.startswith("clusters")]:
            data, labels = clusters.read_labels(
                data, given[0] if len(given) == 1 else given, self.missing, X=X, y=y
            )
        return data, labels


def _first_pass(reader: _Reader, first_row: int, chunk: dict[str, Any]) -> tuple[Progress, int]:
    """A chunk's reduced rows, and the number of its rows that were dropped."""
    # Robust errors need an exact factor, so no product is in float32.
    stream = Progress(reader.intercept, precise=True, weight_kind=reader.weight_kind)
    try:
        data, _ = reader(chunk)
        with data.backend.computing():
            stream = stream.plus(data.detached(), buffered=False)
    except ValueError as cause:
        raise ValueError(f"In the chunk that starts at row {first_row}: {cause}") from None
    dropped = 0 if data.incomplete is None else int(data.backend.xp.count_nonzero(data.incomplete))
    return stream, dropped


def _merged(*parts: tuple[Progress, int]) -> tuple[Progress, int]:
    streams, dropped = zip(*parts, strict=True)
    return reduce(Progress.merged, streams), sum(dropped)


@dataclass(frozen=True)
class _Sums:
    """A run of rows' part in a robust covariance, on the host."""

    scores: Scores
    #: The rows of leverage 1.
    unit_rows: tuple[int, ...] = ()
    #: For HAC, the scores of the first and last few rows, which reach into the neighbouring runs.
    head: Array = None
    tail: Array = None
    #: For clusters, the labels of each cell of their crossing, and its sums: the scores, and in a
    #: last column the leverage.
    labels: tuple[Array, ...] = ()
    cells: Array = None


def _by_cell(labels: list[Array], scores: Array) -> dict[str, Any]:
    numbers, count = clusters.numbered(NUMPY, labels)[-1]
    first = np.unique(numbers, return_index=True)[1]
    return {
        "labels": tuple(each[first] for each in labels),
        "cells": NUMPY.sum_by_group(scores, numbers, count),
    }


def _present(data: Data, *arrays: Array) -> list[np.ndarray]:
    """On the host, without the rows of zero weight."""
    rows = slice(None) if data.weights is None else data.backend.to_numpy(data.weights)[:, 0] > 0
    return [backend_of(x).to_numpy(x)[rows] for x in arrays]


def _second_pass(
    reader: _Reader, state: State, model: Model, first_row: int, chunk: dict[str, Any]
) -> _Sums | None:
    data, labels = reader(chunk)
    if is_weightless(data):
        return None
    backend, host = data.backend, data.backend.to_numpy
    if model.cov_type not in ("cluster", "HAC"):
        found: list[int] = []
        scores, _ = sandwich.sums(data, state, model, report=lambda _, rows: found.extend(rows))
        return _Sums(Scores(*map(host, scores)), tuple(first_row + row for row in found))
    with backend.computing():
        rows = Rows.of(backend, *arrays(data, state))
        (basis, pulls, effects), weights = sandwich.row_scores(rows), Block(rows.problem).weights
        (each,) = _present(data, sandwich.scores_of(backend, basis, pulls)[0, ...])
        if model.lags is None:
            leverages = unit_leverage.leverages(backend, basis, weights)[0, ...]
            leverages, *labels = _present(data, leverages, *labels)
            cells = _by_cell(labels, np.hstack([each, leverages]))
            return _Sums(Scores(0.0, host(effects)[0], 0.0), **cells)
        unit, projector = map(host, sandwich.unit_rows_of(backend, basis, weights))
    meat = sandwich.bartlett(NUMPY, each[None], model.lags, basis.shape[2])[0]
    return _Sums(
        Scores(meat, host(effects)[0], projector[0]),
        tuple(first_row + np.flatnonzero(unit)),
        each[: model.lags].copy(),
        _last(each, model.lags),
    )


def _last(rows: Array, count: int) -> Array:
    return rows[max(len(rows) - count, 0) :].copy()


def _added(model: Model, *parts: _Sums | None) -> _Sums | None:
    def add(a: _Sums, b: _Sums) -> _Sums:
        scores = Scores(*(x + y for x, y in zip(a.scores, b.scores, strict=True)))
        if a.cells is not None:
            labels = [np.concatenate(pair) for pair in zip(a.labels, b.labels, strict=True)]
            return _Sums(scores, **_by_cell(labels, np.concatenate([a.cells, b.cells])))
        unit_rows = a.unit_rows + b.unit_rows
        if model.lags is None:
            return _Sums(scores, unit_rows)
        lags, p = model.lags, scores.meat.shape[1]
        runs = np.concatenate([a.tail, b.head]), a.tail, b.head
        both, left, right = (sandwich.bartlett(NUMPY, run[None], lags, p)[0] for run in runs)
        head, tail = (
            np.concatenate([a.head, b.head])[:lags],
            _last(np.concatenate([a.tail, b.tail]), lags),
        )
        return _Sums(
            scores._replace(meat=scores.meat + (both - left - right)), unit_rows, head, tail
        )

    present = [part for part in parts if part is not None]
    return reduce(add, present) if present else None


class _Tagged(NamedTuple):
    """The clusters of one column of labels that may have a direction of leverage 1."""

    column: int
    labels: np.ndarray
    tags: np.ndarray


def _finished(sums: _Sums) -> tuple[Scores, Array, tuple[int, ...], list[_Tagged]]:
    """Runs on a worker, so that the cells, of which there may be very many, stay there."""
    if sums.cells is None:
        return sums.scores, None, sums.unit_rows, []
    groupings, p = clusters.numbered(NUMPY, list(sums.labels)), sums.scores.effects.shape[0]
    totals = [NUMPY.sum_by_group(sums.cells, *grouping)[None] for grouping in groupings]
    with NUMPY.computing():
        meats = [sandwich.outer_sums(NUMPY, total[..., :-1], p)[0] for total in totals]
        counts = [np.full((1, 1), float(count)) for _, count in groupings]
        meat, fewest = sandwich.combine_clusterings(NUMPY, meats, counts)
    tagged = []
    for column, labels in enumerate(sums.labels):
        tags = unit_leverage.cluster_tags(NUMPY, totals[column][..., -1:])[0, :, 0]
        if tags.any():
            first_cells = np.unique(groupings[column][0], return_index=True)[1]
            tagged.append(_Tagged(column, labels[first_cells[tags > 0]], tags[tags > 0]))
    return Scores(meat, sums.scores.effects, np.zeros((p, p))), fewest, (), tagged


def _third_pass(
    reader: _Reader, state: State, tagged: list[_Tagged], _: int, chunk: dict[str, Any]
) -> Array:
    """(clusterings, 3, 1, p, p): the moments that `unit_leverage.cluster_projector` takes."""
    data, columns = reader(chunk)
    if is_weightless(data):
        return 0.0
    with data.backend.computing():
        rows = Rows.of(data.backend, *arrays(data, state))
        block = Block(rows.problem)
        basis, *columns = _present(data, block.weighted(rows.basis(block))[0, ...], *columns)

    def moments(column: int, labels: np.ndarray, tags: np.ndarray) -> list[Array]:
        ((numbers, count),) = clusters.numbered(NUMPY, [np.concatenate([labels, columns[column]])])
        by_number = np.zeros((count, 1))
        by_number[numbers[: len(tags)], 0] = tags
        row_tags = by_number[numbers[len(tags) :]]
        return [
            unit_leverage.weighted_gram(NUMPY, basis[None], None, row_tags**j) for j in range(3)
        ]

    return np.array([moments(*each) for each in tagged])


def fit_dask(X: Any, y: Any, settings: Settings) -> Fit:
    for name, given in (("method", "auto"), ("precise", False)):
        if getattr(settings, name) != given:
            raise ValueError(
                f"{name}={getattr(settings, name)!r} needs the rows in memory, and a Dask fit sees "
                f"each only once. Leave {name} out, or call .compute() first."
            )
    if not settings.sync:
        raise ValueError(
            "sync=False promises never to wait for a result, and a Dask fit must wait for its "
            "workers. Leave sync out, or call .compute() first."
        )
    if settings.bounds is not None or settings.equality is not None:
        raise ValueError("bounds and equality need the rows in memory. Call .compute() first.")
    if settings.missing == "propagate":
        raise ValueError('A Dask fit cannot propagate NaN. Use missing="raise" or "drop".')
    if settings.missing == "per_target":
        raise ValueError('missing="per_target" needs the rows in memory. Call .compute() first.')
    labels = settings.clusters
    labels = labels if isinstance(labels, list | tuple) and len(labels) <= 2 else [labels]
    named = {"X": X, "y": y, "weights": settings.weights}
    chunks = aligned(named | {f"clusters[{i}]": each for i, each in enumerate(labels)})
    reader = _Reader(settings.intercept, settings.missing, settings.weight_kind)

    def each_chunk(function: Any, *shared: Any) -> list[Any]:
        # Wrapped, so that Dask neither takes these records apart nor copies them into each task.
        shared = tuple(dask.delayed(each, traverse=False) for each in (reader, *shared))
        return [dask.delayed(function)(*shared, first_row, chunk) for first_row, chunk in chunks]

    stream, dropped = tree(_merged, each_chunk(_first_pass)).compute()
    total = stream.checked_total()
    fitted = fit_total(
        total, settings.ridge, ridge_weights=settings.ridge_weights, rcond=settings.rcond
    )
    state, backend = fitted._state, fitted._backend
    state = replace(state, dropped=backend.full((1, 1), dropped, state.nobs.dtype))
    model = settings.describe(fitted._model, int(state.nobs[0, 0]))
    if settings.cov_type != "classical":
        exact = unrounded(total, state, settings.rcond)
        sums = tree(lambda *parts: _added(model, *parts), each_chunk(_second_pass, exact, model))
        scores, fewest, unit_rows, tagged = dask.delayed(_finished)(sums).compute()
        if unit_rows:
            sandwich.warn_of_leverage(model, unit_rows)
        if tagged:
            moments = tree(lambda *parts: sum(parts), each_chunk(_third_pass, state, tagged))
            with NUMPY.computing():
                projectors = [
                    unit_leverage.cluster_projector(NUMPY, each.__getitem__)[0]
                    for each in moments.compute()
                ]
            scores = scores._replace(projector=sum(projectors))
        *parts, fewest = (x if x is None else backend.asarray(x) for x in (*scores, fewest))
        state = sandwich.with_scores(state, model, Scores(*parts), fewest)
    return Fit(state, model)
