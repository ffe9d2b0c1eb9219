"""`fit` for Dask arrays and frames: a tree of tallies, and a second pass for robust errors."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import dask
import numpy as np

from ..backends import NUMPY, Array, backend_of
from ..regression import clusters, sandwich
from ..regression.data import Data, read
from ..regression.result import Fit
from ..regression.rows import Rows, arrays
from ..regression.sandwich import Scores
from ..regression.settings import Settings
from ..regression.state import Model, State
from .accumulator import Accumulator
from .partitions import aligned, tree
from .progress import Schema
from .tally import tally


@dataclass(frozen=True)
class _Reader:
    """The options that a worker needs to read a chunk."""

    intercept: bool
    missing: str
    weight_kind: str

    def __call__(self, chunk: dict[str, Any]) -> tuple[Data, list[Array]]:
        X, y = chunk["X"], chunk["y"]
        labels: list[Array] = []
        data = read(X, y, chunk.get("weights")).require_real("A Dask fit")
        data.remedy = 'Remove or fill it, or pass missing="drop" to leave out rows with a NaN.'
        data = data.complete_rows() if self.missing == "drop" else data
        if given := [value for name, value in chunk.items() if name.startswith("clusters")]:
            data, labels = clusters.read_labels(
                data, given[0] if len(given) == 1 else given, self.missing, X=X, y=y
            )
        return data, labels


def _is_empty(data: Data) -> bool:
    return data.weights is not None and not data.backend.flags(data.weights != 0)[0]


def _first_pass(reader: _Reader, first_row: int, chunk: dict[str, Any]) -> tuple[Accumulator, int]:
    """A chunk's tally, and the number of its rows that were dropped."""
    stream = Accumulator(intercept=reader.intercept)
    try:
        data, _ = reader(chunk)
        if not _is_empty(data):
            found = tally(data, intercept=reader.intercept, weight_kind=reader.weight_kind)
            stream._absorb(Schema.of(data), found, data.X.shape[0])
    except ValueError as cause:
        raise ValueError(f"In the chunk that starts at row {first_row}: {cause}") from None
    return stream, 0 if data.incomplete is None else int(
        data.backend.xp.count_nonzero(data.incomplete)
    )


def _merged(*parts: tuple[Accumulator, int]) -> tuple[Accumulator, int]:
    total = Accumulator(intercept=parts[0][0]._intercept)
    for stream, _ in parts:
        total.merge(stream)
    return total, sum(dropped for _, dropped in parts)


@dataclass(frozen=True)
class _Sums:
    """A run of rows' part in a robust covariance, on the host."""

    scores: Scores
    #: The rows of leverage 1.
    lone: tuple[int, ...] = ()
    #: For HAC, the scores of the first and last few rows, which reach into the neighbouring runs.
    head: Array = None
    tail: Array = None
    #: For clusters, the labels and the summed scores of each cell of their crossing.
    labels: tuple[Array, ...] = ()
    cells: Array = None


def _by_cell(labels: list[Array], scores: Array) -> dict[str, Any]:
    numbers, count = clusters.numbered(NUMPY, labels)[-1]
    first = np.unique(numbers, return_index=True)[1]
    return {
        "labels": tuple(each[first] for each in labels),
        "cells": NUMPY.sum_by_group(scores, numbers, count),
    }


def _second_pass(
    reader: _Reader, state: State, model: Model, first_row: int, chunk: dict[str, Any]
) -> _Sums | None:
    data, labels = reader(chunk)
    if _is_empty(data):
        return None
    backend, host = data.backend, data.backend.to_numpy
    if model.cov_type not in ("cluster", "HAC"):
        lone: list[int] = []
        scores, _ = sandwich.sums(
            data, state, model, report=lambda _, rows: lone.extend(rows + first_row)
        )
        return _Sums(Scores(*map(host, scores)), tuple(lone))
    with backend.computing():
        basis, pulls, effects = sandwich.row_scores(Rows.of(backend, *arrays(data, state)))
        present = slice(None) if data.weights is None else host(data.weights)[:, 0] > 0
        each, p = host(sandwich.scores_of(backend, basis, pulls))[0, present], basis.shape[2]
    if model.lags is None:
        cells = _by_cell([backend_of(column).to_numpy(column)[present] for column in labels], each)
        return _Sums(Scores(0.0, host(effects)[0], 0.0), **cells)
    meat = sandwich.bartlett(NUMPY, each[None], model.lags, p)[0]
    return _Sums(
        Scores(meat, host(effects)[0], 0.0), (), each[: model.lags].copy(), _last(each, model.lags)
    )


def _last(rows: Array, count: int) -> Array:
    return rows[max(len(rows) - count, 0) :].copy()


def _added(model: Model, *parts: _Sums | None) -> _Sums | None:
    def add(a: _Sums, b: _Sums) -> _Sums:
        scores = Scores(*(x + y for x, y in zip(a.scores, b.scores, strict=True)))
        if a.cells is not None:
            labels = [np.concatenate(pair) for pair in zip(a.labels, b.labels, strict=True)]
            return _Sums(scores, **_by_cell(labels, np.concatenate([a.cells, b.cells])))
        if model.lags is None:
            return _Sums(scores, a.lone + b.lone)
        lags, p = model.lags, scores.meat.shape[1]
        runs = np.concatenate([a.tail, b.head]), a.tail, b.head
        both, left, right = (sandwich.bartlett(NUMPY, run[None], lags, p)[0] for run in runs)
        head, tail = (
            np.concatenate([a.head, b.head])[:lags],
            _last(np.concatenate([a.tail, b.tail]), lags),
        )
        return _Sums(scores._replace(meat=scores.meat + (both - left - right)), (), head, tail)

    present = [part for part in parts if part is not None]
    return reduce(add, present) if present else None


def _finished(sums: _Sums, model: Model) -> tuple[Scores, Array, tuple[int, ...]]:
    """Runs on a worker, so that the cells, of which there may be very many, stay there."""
    if model.cov_type not in ("cluster", "HAC"):
        return sums.scores, None, sums.lone
    scores = sums.scores._replace(blind=None)
    if sums.cells is None:
        return scores, None, ()
    groupings, p = clusters.numbered(NUMPY, list(sums.labels)), scores.effects.shape[0]
    meats = [
        sandwich.outer_sums(NUMPY, NUMPY.sum_by_group(sums.cells, *g)[None], p)[0]
        for g in groupings
    ]
    with NUMPY.computing():
        counts = [np.full((1, 1), float(count)) for _, count in groupings]
        meat, fewest = sandwich.combine_clusterings(NUMPY, meats, counts)
    return scores._replace(meat=meat), fewest, ()


def fit_dask(X: Any, y: Any, settings: Settings) -> Fit:
    for name, given in (("method", "auto"), ("precise", False)):
        if getattr(settings, name) != given:
            raise ValueError(
                f"{name}={getattr(settings, name)!r} needs the rows in memory, and a Dask fit sees "
                f"each only once. Leave {name} out, or call .compute() first."
            )
    if settings.missing == "propagate":
        raise ValueError('A Dask fit cannot propagate NaN. Use missing="raise" or "drop".')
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
    fitted = stream.fit(ridge=settings.ridge)
    state, backend = fitted._state, fitted._backend
    state = replace(state, dropped=backend.full((1, 1), dropped, state.nobs.dtype))
    model = settings.describe(fitted._model, int(state.nobs[0, 0]))
    if settings.cov_type != "classical":
        sums = tree(lambda *parts: _added(model, *parts), each_chunk(_second_pass, state, model))
        scores, fewest, lone = dask.delayed(lambda sums: _finished(sums, model))(sums).compute()
        if lone:
            sandwich.warn_of_leverage(model, lone)
        meat, effects, blind, fewest = (
            x if x is None else backend.asarray(x) for x in (*scores, fewest)
        )
        state = sandwich.with_scores(state, model, Scores(meat, effects, blind), fewest)
    return Fit(state, model)
