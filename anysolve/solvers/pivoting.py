"""Choose independent columns, by a pivoted Cholesky factorisation of their Gram matrix."""

from collections.abc import Callable
from dataclasses import dataclass

from ..backends import ALL, Array
from .design import Design
from .members import spread, take_rows
from .small import or_one
from .spectrum import Spectrum

_PANEL = 32
#: A column may be chosen if its squared remainder is at least this share of the largest.
_ELIGIBLE = 1e-4


@dataclass(slots=True)
class Pivots:
    #: (B, p): columns in the order chosen.
    order: Array
    #: (B, p, 1): which entries of `order` count.
    active: Array

    def selector(self, design: Design) -> Array:
        """(B, p, n), true at each active pivot's column."""
        return (self.order[..., None] == design.backend.arange(design.columns)) & self.active

    def keep(self, design: Design) -> Array:
        return design.backend.xp.any(self.selector(design), axis=1, keepdims=True).mT


def _choose(
    design: Design,
    remainders: Array,
    gram_row: Callable[[Array], Array],
    lengths: Array,
    floors: Array,
) -> Pivots:
    """Pivot while some squared remainder exceeds that step's floor, (B, steps, 1).

    Among well-separated candidates the one longest in the caller's units wins. The others are
    then small multiples of it, and the minimum-norm step does not cancel. The intercept is first.
    """
    backend, xp = design.backend, design.backend.xp
    count, n, steps = remainders.shape[0], remainders.shape[1], floors.shape[1]
    weight = xp.log(or_one(backend, lengths))
    weight = 2 * (weight if design.units is None else weight - xp.log(design.units))
    factor = backend.zeros((count, n, steps), design.dtype)
    positions = backend.arange(n)[:, None]
    order, active = [], []
    for step in range(steps):
        largest = xp.max(remainders, axis=1, keepdims=True)
        live = largest > floors[:, step : step + 1, :]
        if step and step % _PANEL == 0 and not backend.flags(live)[0]:
            break
        eligible = (remainders >= _ELIGIBLE * largest) & (
            remainders > floors[:, step : step + 1, :]
        )
        merit = xp.where(eligible, xp.log(or_one(backend, remainders)) + weight, -xp.inf)
        chosen = xp.argmax(merit, axis=1)
        if design.intercept and step == 0:
            chosen = xp.zeros_like(chosen)
        used = min(steps, step + _PANEL - step % _PANEL)  # few distinct shapes, for JAX's sake
        earlier = factor[:, :, :used] @ backend.adjoint(
            take_rows(backend, factor, chosen)[..., :used]
        )
        pivot = xp.sqrt(or_one(backend, take_rows(backend, remainders, chosen)))
        column = xp.where(live, (backend.adjoint(gram_row(chosen)) - earlier) / pivot, 0.0)
        factor = backend.assign(factor, (ALL, ALL, slice(step, step + 1)), column)
        taken = live & (positions == chosen[..., None])
        remainders = xp.where(taken, 0.0, remainders - backend.squares(column, axis=-1))
        order.append(chosen)
        active.append(live)
    return Pivots(xp.concat(order, axis=1), xp.concat(active, axis=1))


def from_gram(design: Design, gram: Array, floor: float) -> Pivots:
    """Columns whose part outside the others' span has a relative squared length over `floor`."""
    backend = design.backend
    lengths = backend.xp.sqrt(backend.diagonal(gram))
    divisors = or_one(backend, lengths)
    scaled = spread(backend, gram / (divisors * divisors.mT), design.count)
    floors = backend.full((1, design.columns, 1), floor, design.real_dtype)
    return _choose(
        design, backend.diagonal(scaled), lambda j: take_rows(backend, scaled, j), lengths, floors
    )


def from_spectrum(design: Design, spectrum: Spectrum, lengths: Array) -> Pivots:
    """As many columns as the rank, spanning the directions kept."""
    backend, xp = design.backend, design.backend.xp
    rows = xp.where(spectrum.real, spectrum.directions, 0.0)
    columns = backend.adjoint(rows)
    floors = xp.where(spectrum.real, xp.zeros_like(spectrum.values), xp.inf)
    remainders = backend.squares(columns, axis=-1)
    return _choose(
        design, remainders, lambda j: take_rows(backend, columns, j) @ rows, lengths, floors
    )
