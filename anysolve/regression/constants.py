"""Without an intercept, a constant column counts as one. Find it, and the targets' own spread."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..backends import Array, Backend
from ..solvers.design import Block, Columns, Design, Sums
from ..solvers.evaluation import evaluate
from ..solvers.layout import Layout, batch_shape
from ..solvers.solver import make_design
from .data import Data
from .state import State


def constant_values(design: Design) -> Array:
    """(B, 1, n): each column's value where it has only one, else zero."""
    backend, xp = design.backend, design.backend.xp

    def extremes(block: Block) -> Sums:
        values = backend.real(block.unshifted(design.matrix))
        low = high = values
        if block.weights is not None:
            low, high = (xp.where(block.weights > 0, values, edge) for edge in (xp.inf, -xp.inf))
        return xp.min(low, axis=1, keepdims=True), xp.max(high, axis=1, keepdims=True)

    def wider(a: Sums, b: Sums) -> Sums:
        return xp.minimum(a[0], b[0]), xp.maximum(a[1], b[1])

    low, high = extremes(Block(design, None, slice(0, min(design.rows, 16))))
    if backend.flags(low >= high)[0]:  # the first rows usually settle it
        low, high = design.sweep(extremes, combine=wider, scratch=design.columns)
    return xp.where(low == high, low, 0.0)


def weighted_moments(block: Block, values: Array) -> Sums:
    """Σw·v² and Σw·v for each column of a block's values, and Σw."""
    backend, values = block.design.backend, block.weighted(values)
    ones = block.weighted(backend.full((1, values.shape[1], 1), 1, values.dtype))
    return backend.squares(values), backend.cross(ones, values), backend.squares(ones)


def spread_about_mean(design: Design, targets: Columns) -> Sums:
    """The sum of the weights, the targets' weighted mean, and their squares about it."""
    backend = design.backend
    targets = replace(design, intercept=True).centre(targets)

    squares, sums, mass = design.sweep(
        lambda block: weighted_moments(block, block.read(targets)), scratch=targets.width
    )
    total = squares - backend.squares(sums) / mass
    total = backend.xp.where(total <= 1024 * design.eps * squares, 0.0, total)
    return mass, targets.shift + sums / mass, total


def _find(backend: Backend, *given: Array) -> Sequence[Array] | None:
    layout = Layout(backend, batch_shape(*given), ())
    X, y, weights = (layout.members(each) for each in given)
    design = make_design(backend, layout.count, X, weights)
    design.masked = weights is not None
    found = backend.xp.any(constant_values(design) != 0, axis=2, keepdims=True)
    if not backend.flags(found)[0]:
        return None
    total = spread_about_mean(design, Columns(y))[2]
    return layout.restore_members(found), layout.restore_members(total)


def with_constant(state: State, data: Data) -> State:
    if data.precision.complex_ or not math.prod(state.params.shape):
        return state
    found = evaluate(_find, data.X, data.y, data.weights)
    if found[0] is None:
        return state
    total = data.backend.xp.where(found[0], found[1], state.total)
    return replace(state, has_constant=found[0], total=total)
