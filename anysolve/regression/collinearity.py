"""Tell which coefficients and contrasts the data can determine, and warn of the others."""

from collections.abc import Sequence

import numpy as np

from ..backends import Array, Backend
from ..errors import CollinearityWarning, warn
from ..solvers.protocol import Geometry
from .state import State

_MOST_NAMED = 12


def listed(names: Sequence[str], most: int = _MOST_NAMED) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def parameter_names(columns: Sequence[str] | None, count: int, *, intercept: bool) -> list[str]:
    features = [f"x{j}" for j in range(count - intercept)] if columns is None else list(columns)
    return ["Intercept", *features] if intercept else features


def _selector(backend: Backend, state: State) -> Array:
    return state.pivots == backend.cast(backend.arange(state.aliases.shape[-1]), state.pivots.dtype)


def estimable_parameters(backend: Backend, state: State) -> Array:
    """(..., n, 1): a parameter is, if its column is a pivot on which no other column leans."""
    xp = backend.xp
    used = state.aliases != 0
    alone = xp.sum(backend.cast(used, xp.int32), axis=-1, keepdims=True) == 1
    return xp.any(used & alone, axis=-2, keepdims=True).mT


def estimable_rows(backend: Backend, state: State, rows: Array, tolerance: float) -> Array:
    """(..., q, 1): a combination of parameters is, if it obeys the columns' own dependencies."""
    xp = backend.xp
    at_pivots = rows @ backend.cast(_selector(backend, state), rows.dtype).mT
    size = xp.abs(rows) + xp.abs(at_pivots) @ xp.abs(state.aliases)
    return xp.all(
        xp.abs(rows - at_pivots @ state.aliases) <= tolerance * size, axis=-1, keepdims=True
    )


def warn_if_collinear(
    backend: Backend,
    geometry: Geometry,
    rank: Array,
    *,
    columns: Sequence[str] | None,
    intercept: bool,
    rows: float,
) -> None:
    """Warn once, for the first member whose tall design has dependent columns."""
    n = geometry.aliases.shape[2]
    if rows < n:
        return
    ranks = backend.to_numpy(rank)[:, 0, 0]
    usable = backend.to_numpy(backend.xp.isfinite(geometry.root[:, 0, 0]))
    members = np.flatnonzero((ranks < n) & usable)
    if not members.size:
        return
    first = int(members[0])
    used = backend.to_numpy(geometry.aliases[first % geometry.aliases.shape[0], ...] != 0)
    alone = used[used.sum(axis=1) == 1].any(axis=0)
    names = parameter_names(columns, n, intercept=intercept)
    place = (
        f" in {members.size} of {ranks.size} batch members; in the first" if ranks.size > 1 else ""
    )
    message = (
        f"The columns of X are collinear{place} (rank {ranks[first]} of {n}): "
        f"{listed([names[j] for j in np.flatnonzero(~alone)])}. Their coefficients are the "
        "minimum-norm choice and have no standard errors. Drop a column, or add a ridge."
    )
    if intercept and (constant := np.flatnonzero(used[0, 1:] & ~used[1:, 1:].any(axis=0))).size:
        message += (
            f" {names[constant[0] + 1]} is constant: if it is your own intercept, "
            "pass intercept=False."
        )
    warn(message, CollinearityWarning)
