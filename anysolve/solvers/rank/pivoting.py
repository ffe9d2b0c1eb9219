"""Choose independent columns, given an orthonormal basis of the row space or the null space."""

from typing import NamedTuple

from ...backends import ALL, Array, Backend
from .. import coordinates
from ..answer import counts
from ..batching import take_rows
from ..norms import or_one
from ..problem import Problem

#: The factor is read in panels this wide, so that JAX compiles few distinct shapes.
_PANEL = 32
#: A column may be chosen if its squared remainder is at least this share of the largest, which
#: costs the chosen columns a factor of at most 100 in their condition number.
_ELIGIBLE = 1e-4


class Pivots(NamedTuple):
    #: (B, n, 1): the independent columns.
    keep: Array
    #: (B, p): their numbers in order, and (B, p, 1): which entries of that count.
    order: Array
    active: Array

    @classmethod
    def of(cls, backend: Backend, keep: Array, most: int) -> "Pivots":
        """`most` is the largest rank in the batch."""
        p, last = max(most, 1), backend.cast(~keep[..., 0], backend.index_dtype)
        order = backend.xp.argsort(last, axis=1, stable=True)
        return cls(keep, order[:, :p], backend.arange(p)[:, None] < counts(backend, keep))

    def selector(self, problem: Problem) -> Array:
        """(B, p, n): a 1 at each active pivot's column."""
        chosen = (self.order[..., None] == problem.backend.arange(problem.columns)) & self.active
        return problem.backend.cast(chosen, problem.dtype)


def _choose(problem: Problem, basis: Array, count: Array, steps: int, preference: Array) -> Array:
    """(B, n, 1): `count` columns of the (B, q, n) basis, by a pivoted Cholesky factorisation of its
    Gram matrix. Among well-separated candidates, the log of the remainder plus `preference` wins.
    """
    backend, xp = problem.backend, problem.backend.xp
    columns, positions = backend.adjoint(basis), backend.arange(problem.columns)[:, None]
    remainders = backend.squares(columns, axis=-1)
    factor = backend.zeros((*remainders.shape[:2], steps), problem.dtype)
    taken, allowed = remainders < 0, preference > -xp.inf
    for step in range(steps):
        candidates = xp.where(allowed & ~taken, remainders, 0.0)
        eligible = candidates > _ELIGIBLE * xp.max(candidates, axis=1, keepdims=True)
        eligible = eligible | ((preference == xp.inf) & ~taken) if step == 0 else eligible
        merit = xp.log(or_one(backend, candidates)) + preference
        chosen = xp.argmax(xp.where(eligible, merit, -xp.inf), axis=1)
        taken = taken | ((positions == chosen[..., None]) & (step < count))
        if step + 1 == steps:
            break
        used = min(steps, step + _PANEL - step % _PANEL)
        earlier = backend.product(
            factor[..., :used], backend.adjoint(take_rows(backend, factor, chosen)[..., :used])
        )
        pivot = backend.adjoint(take_rows(backend, columns, chosen))
        column = backend.product(columns, pivot) - earlier
        column = column / xp.sqrt(or_one(backend, take_rows(backend, remainders, chosen)))
        factor = backend.assign(factor, (ALL, ALL, slice(step, step + 1)), column)
        remainders = remainders - backend.squares(column, axis=-1)
    return taken


def independent_columns(
    problem: Problem, directions: Array, kept: Array, lengths: Array, ranks: tuple[int, int]
) -> Pivots:
    """`choose_columns`, from all the directions."""
    keep = choose_columns(problem, directions, kept, lengths, ranks)
    return Pivots.of(problem.backend, keep, ranks[1])


def choose_columns(
    problem: Problem,
    directions: Array,
    kept: Array,
    lengths: Array,
    ranks: tuple[int, int],
    omitted: int = 0,
) -> Array:
    """(B, n, 1): as many columns as the rank, the intercept among them.

    The rows of `directions` are orthonormal, those `kept` first, for columns divided by `lengths`.
    Where few are null, the first of the others may have been `omitted`.
    `ranks` are the least and the largest in the batch. Columns that are long in the caller's units
    are preferred. The others are then small multiples of them, and the minimum-norm step does not
    cancel.
    """
    backend, xp, n = problem.backend, problem.backend.xp, problem.columns
    size, units = xp.log(or_one(backend, lengths)), coordinates.units(problem)
    size = 2 * (size if units is None else size - xp.log(units))
    if problem.intercept:
        size = xp.where((backend.arange(n) == 0)[:, None], xp.inf, size)
    (least, most), rank = ranks, counts(backend, kept) + omitted
    if omitted + directions.shape[1] == n and n - least < most:  # this takes fewer steps
        null_space = xp.where(kept, 0.0, directions)[:, least - omitted :, :]
        return ~_choose(problem, null_space, n - rank, n - least, -size)
    return _choose(problem, xp.where(kept, directions, 0.0)[:, :most, :], rank, most, size)
