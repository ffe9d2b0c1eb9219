"""Sums and triangles of ranges of rows that may overlap, in time linear in the rows.

A range is a few single rows at each end, and whole tiles of four between them. Neighbouring ranges
share those, and a range of tiles is found in the same way, from tiles of tiles.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..backends import Array, Backend
from .norms import or_one
from .problem import Columns, Problem
from .qr import reduce_rows
from .reduced import MERGE_ULPS, Reduced
from .running import is_weighted_and_coarse

#: Arrays with one entry a node. Zeros stand for no rows.
type Nodes = tuple[Array, ...]
#: Joins all the nodes of each member, which come in parts whose arrays are (members, nodes, ...).
type Merge = Callable[[Sequence[Nodes]], Nodes]

#: Smaller tiles make more levels, and larger ones more single rows. Four does the least work.
_TILE = 4
#: Sizes within this ratio share a batch, so padding adds at most a half.
_SIZE_RATIO = 1.5
#: The elements of a batch of members, on a CPU and on an accelerator: 8 and 64 MB.
BATCH_ELEMENTS = 1 << 20, 1 << 23


def similar_sizes(sizes: np.ndarray, most_rows: int) -> Iterator[np.ndarray]:
    """Sets of members that have at most `most_rows` once padded to their largest, or are alone."""
    classes = (np.log(sizes) / np.log(_SIZE_RATIO)).astype(np.uint8)
    order = np.argsort(classes, kind="stable")
    for members in np.split(order, np.cumsum(np.bincount(classes))):
        step = max(most_rows // int(sizes[members].max(initial=1)), 1)
        yield from (members[low : low + step] for low in range(0, len(members), step))


def _joined(backend: Backend, parts: Iterator[Nodes]) -> Nodes:
    return tuple(backend.xp.concat(each, axis=0) for each in zip(*parts, strict=True))


def _merged(
    backend: Backend, nodes: Nodes, start: np.ndarray, stop: np.ndarray, merge: Merge, most: int
) -> Iterator[Nodes]:
    """Nodes start to stop, for `most` ranges at a time. Neither `start` nor `stop` may decrease."""
    xp, count = backend.xp, nodes[0].shape[0]

    def pick(source: Nodes, index: np.ndarray) -> Nodes:
        flat = backend.asarray(index.ravel(), backend.index_dtype)
        return tuple(
            xp.reshape(xp.take(x, flat, axis=0), (*index.shape, *x.shape[1:])) for x in source
        )

    def ending_in_nothing(source: Nodes) -> Nodes:
        return tuple(xp.concat([x, xp.zeros_like(x[:1, ...])], axis=0) for x in source)

    nodes, low, high = ending_in_nothing(nodes), -(-start // _TILE), stop // _TILE
    if (whole := low < high).any():
        rows = np.arange(count - count % _TILE).reshape(-1, _TILE)
        tiles = (merge([pick(nodes, rows[i : i + most])]) for i in range(0, len(rows), most))
        new = whole & ((np.diff(low, prepend=-1) != 0) | (np.diff(high, prepend=-1) != 0))
        found = _merged(backend, _joined(backend, tiles), low[new], high[new], merge, most)
        middles = ending_in_nothing(_joined(backend, found))
        middle = np.where(whole, np.cumsum(new) - 1, np.count_nonzero(new))
    for i in range(0, len(start), most):
        own, steps = (slice(i, i + most), None), np.arange(_TILE - 1)
        head_stop = np.minimum(low[own] * _TILE, stop[own])
        head, tail = start[own] + steps, np.maximum(high[own] * _TILE, head_stop) + steps
        ends = np.where(head < head_stop, head, count), np.where(tail < stop[own], tail, count)
        parts = [pick(nodes, np.hstack(ends))]
        yield merge([pick(middles, middle[own]), *parts] if whole.any() else parts)


def range_sums(backend: Backend, values: Array, start: np.ndarray, stop: np.ndarray) -> Array:
    """(B, c) from (m, c). A difference of running sums would carry the rounding of earlier rows."""

    def add(parts: Sequence[Nodes]) -> Nodes:
        return (sum(backend.xp.sum(x, axis=1) for (x,) in parts),)

    most = BATCH_ELEMENTS[backend.accelerated] // (2 * _TILE * values.shape[1])
    return _joined(backend, _merged(backend, (values,), start, stop, add, most))[0]


def _triangles(
    problem: Problem, targets: Columns, weights: Array, start: np.ndarray, stop: np.ndarray
) -> Iterator[Reduced]:
    """A node is [R, Qᴴb], the residual sum, the sum of the weights, and the shift of [A, b]."""
    backend, xp, n, k = problem.backend, problem.backend.xp, problem.columns, targets.width

    def merge(parts: Sequence[Nodes]) -> Nodes:
        blocks, *others = zip(*parts, strict=True)
        rss, mass, shifts = (xp.concat(each, axis=1) for each in others)
        total, shift = xp.sum(mass, axis=1), shifts[:, 0, ...]
        if problem.intercept:  # the second pass gives a constant column its very value
            share = mass / or_one(backend, total)[:, None, ...]
            shift = xp.sum(share * shifts, axis=1)
            shift = shift + xp.sum(share * (shifts - shift[:, None, ...]), axis=1)
            blocks = tuple(x + x[..., :1] * (own - shift[:, None, ...]) for x, _, _, own in parts)
        flat = [xp.reshape(x, (x.shape[0], x.shape[1] * x.shape[2], n + k)) for x in blocks]
        spare = max(n + 1 - sum(x.shape[1] for x in flat), 0)  # so that R is square
        rows = xp.concat(
            [*flat, backend.zeros((total.shape[0], spare, n + k), problem.dtype)], axis=1
        )
        R, projected, outside = reduce_rows(backend, rows[..., :n], rows[..., n:], graded=True)
        return xp.concat([R, projected], axis=2), outside + xp.sum(rss, axis=1), total, shift

    mass = backend.cast(weights[0, ..., None], problem.dtype)
    values = [backend.cast(x.data[0, :, None, :], problem.dtype) for x in (problem.matrix, targets)]
    rows = xp.where(mass > 0, xp.concat([mass[..., : problem.intercept] * 0, *values], axis=2), 0.0)
    shift = rows if problem.intercept else rows[..., :0]
    rows = backend.eye(1, problem.dtype, n + k) if problem.intercept else rows
    nodes = rows * xp.sqrt(mass), backend.zeros((problem.rows, 1, k), problem.dtype), mass, shift

    most = max(BATCH_ELEMENTS[backend.accelerated] // (2 * _TILE * n * (n + k)), 1)
    levels = 1 + np.log((stop - start).max()) / np.log(_TILE)
    error = float(2 * levels * MERGE_ULPS * problem.eps)  # up the tiles, and down the ranges
    for both, rss, mass, shift in _merged(backend, nodes, start, stop, merge, most):
        shift, level = (shift[..., 1:n], shift[..., n:]) if problem.intercept else (None, None)
        precision = error, problem.rounding, problem.column_rounding
        yield Reduced(both[..., :n], both[..., n:], rss, mass, shift, level, *precision)


def range_triangles(
    problem: Problem, targets: Columns, start: np.ndarray, stop: np.ndarray
) -> Iterator[Reduced]:
    """Ranges of the finite rows of a problem that has one member, some at a time and in order."""
    backend = problem.backend
    weights = backend.full((1, problem.rows, 1), 1, problem.dtype)
    weights = weights if problem.weights is None else problem.weights.data
    weighted = _triangles(problem, targets, weights, start, stop)
    if not is_weighted_and_coarse(problem):
        yield from weighted
        return
    # The input's rounding applies to the rows without their weights.
    unweighted = _triangles(problem, targets, weights > 0, start, stop)
    for own, plain in zip(weighted, unweighted, strict=True):
        plain = plain.shifted(backend, own.shift, own.level) if problem.intercept else plain
        yield own._replace(unweighted=plain.R)
