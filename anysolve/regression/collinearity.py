"""Tell which coefficients and contrasts the data can determine, and warn of the others."""

from collections.abc import Sequence

import numpy as np

from ..arguments.evaluation import evaluate
from ..arguments.layout import Layout, batch_shape
from ..backends import Array, Backend
from ..errors import CollinearityWarning, warn
from ..solvers import stack
from .state import Model, State

_MOST_NAMED = 12
#: A dependent column is more than rounding of the others if they miss a tenth of its spread.
_LOST_SHARE = 0.01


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
    state: State, model: Model, rows: float, *, only_if_rounded: bool = False
) -> None:
    """Warn once, for the first member whose tall design has dependent columns.

    `only_if_rounded` keeps silent unless a column that varies was lost to its own rounding.
    """
    if state.unexplained is None or (rows < state.aliases.shape[-1] and not only_if_rounded):
        return
    names = parameter_names(model.columns, state.aliases.shape[-1], intercept=model.intercept)

    def examine(backend: Backend, aliases: Array, rank: Array, unexplained: Array) -> None:
        layout = Layout(backend, batch_shape(aliases, rank, unexplained), ())
        used, real = layout.members(aliases) != 0, unexplained.dtype
        summary = [layout.members(backend.cast(rank, real)), layout.members(unexplained)]
        ranks, shares = np.split(backend.to_numpy(stack(backend, summary, 1))[..., 0], [1], axis=1)
        lost = shares > _LOST_SHARE
        members = np.flatnonzero(lost.any(axis=1) if only_if_rounded else _deficient(ranks, shares))
        if members.size:
            first = int(members[0])
            place = f" in {members.size} of {len(ranks)} batch members; in the first" * (
                len(ranks) > 1
            )
            used = backend.to_numpy(used[first % used.shape[0], ...])
            facts = f"{place} (rank {ranks[first, 0]:.0f} of {len(names)})"
            warn(
                _message(facts, names, used, lost[first], intercept=model.intercept),
                CollinearityWarning,
            )

    evaluate(examine, state.aliases, state.rank, state.unexplained)


def _deficient(ranks: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """A spoilt member has NaN for its shares."""
    return np.asarray((ranks[:, 0] < shares.shape[1]) & ~np.isnan(shares[:, 0]))


def _message(
    facts: str, names: Sequence[str], used: np.ndarray, lost: np.ndarray, *, intercept: bool
) -> str:
    def those(mask: np.ndarray) -> str:
        return listed([names[j] for j in np.flatnonzero(mask).tolist()])

    alone = used[used.sum(axis=1) == 1].any(axis=0)
    message = (
        f"The columns of X are collinear{facts}: "
        f"{those(~alone)}. Their coefficients are the "
        "minimum-norm choice and have no standard errors. Drop a column, or add a ridge."
    )
    if lost.any():
        return message + (
            f" {those(lost)} varies, but by no more than the "
            "rounding of its dtype, or than rcond allows. Subtract its offset, or use float64."
        )
    if intercept and (constant := np.flatnonzero(used[0, 1:] & ~used[1:, 1:].any(axis=0))).size:
        message += (
            f" {names[int(constant[0]) + 1]} is constant: if it is your own intercept, "
            "pass intercept=False."
        )
    return message
