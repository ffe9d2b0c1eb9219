"""A tally stands for any number of rows in O(n² + nk) numbers, and two of them merge exactly."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from ..backends import Array, Backend, backend_of
from ..regression.constants import constant_values, spread_about_mean
from ..regression.data import Data
from ..regression.solving import observations, solve_mixed
from ..regression.state import State
from ..solvers.condense import condense
from ..solvers.design import Columns
from ..solvers.diagnosis import explain
from ..solvers.evaluation import evaluate
from ..solvers.householder import merge_rows
from ..solvers.screening import BadValuesError
from ..solvers.small import epsilon
from ..solvers.solver import make_design


@dataclass(frozen=True)
class Tally:
    """Two-dimensional arrays in working precision. With an intercept, n counts it."""

    #: (r, n), (r, k) and (1, k): R, Qᴴy and the residual sum of squares of the shifted rows.
    R: Array
    projected: Array
    outside: Array
    #: (1, 1): the observations, the log determinant of their weights, and the rows dropped.
    nobs: Array
    log_weights: Array
    dropped: Array
    #: (1, 1): how far rounding may have lifted a null singular value, relative to the largest.
    noise: Array
    #: (1, k) and (1, 1): the targets' shift, close to their mean, and the sum of the weights.
    level: Array
    mass: Array
    #: With an intercept, (1, n - 1): the features' shift.
    shift: Array = None
    #: Without one, (1, n) and (1, k): each constant column's value, and y's squares about `level`.
    constants: Array = None
    spread: Array = None
    #: (r, n): R without the weights, where those could be mistaken for float32 rounding.
    plain: Array = None

    def arrays(self) -> dict[str, Array]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def tally(data: Data, *, intercept: bool, weight_kind: str = "precision") -> Tally:
    """The tally of rows of which at least one is present."""

    def measure(backend: Backend, X: Array, y: Array, weights: Array) -> list[Array]:
        design = make_design(
            backend,
            1,
            X[None, ...],
            None if weights is None else weights[None, ...],
            intercept=intercept,
        )
        design.masked = weights is not None and backend.flags(weights == 0)[0]
        design.matrix, targets = design.centre(design.matrix), design.centre(Columns(y[None, ...]))
        plain = None
        try:
            (R, projected, outside), by_qr = condense(design, targets)
            if weights is not None and design.rounding > design.eps:
                plain = condense(design.unweighted(), targets)[0][0]
        except BadValuesError:
            raise explain(backend, data.labels(), X, y, weights, None) from None
        if backend.flags(~backend.xp.isfinite(outside))[0]:
            raise ValueError("The squares of y overflow. Rescale it.")
        # Householder's sums run over a block of rows, and err like the root of its height.
        noise = 4 * math.sqrt(min(design.rows, 1 << 16)) if by_qr else 0.0
        noise = backend.full(
            (1, 1, 1), design.eps * (noise if backend.has_float64 else noise / 8), design.dtype
        )
        if intercept:
            rest = [targets.shift, R[:, :1, :1] ** 2, design.matrix.shift, None, None]
        else:
            mass, mean, spread = spread_about_mean(design, targets)
            rest = [mean, mass, None, constant_values(design), spread]
        return [x if x is None else x[0, ...] for x in (R, projected, outside, noise, *rest, plain)]

    R, projected, outside, noise, *rest = evaluate(measure, data.X, data.y, data.weights)
    counts = observations(data, weight_kind)
    nothing = data.backend.xp.zeros_like(counts["nobs"])
    counted = counts["nobs"], counts.get("log_weights", nothing), counts.get("dropped", nothing)
    return Tally(R, projected, outside, *counted, noise, *rest)


def _moved(R: Array, values: Array, change: Array) -> Array:
    """Columns of a triangle's rows, as they would be had their shift been smaller by `change`."""
    return values + R[:, :1] * change


def _reshifted(tally: Tally, shift: Array, level: Array) -> Tally:
    xp = backend_of(tally.R).xp
    change = xp.concat([xp.zeros_like(tally.mass), tally.shift - shift], axis=1)
    plain = None if tally.plain is None else _moved(tally.plain, tally.plain, change)
    projected = _moved(tally.R, tally.projected, tally.level - level)
    return replace(tally, R=_moved(tally.R, tally.R, change), projected=projected, plain=plain)


def merge(a: Tally, b: Tally) -> Tally:
    xp = backend_of(a.R).xp
    mass = a.mass + b.mass
    level = a.level + (b.level - a.level) * (b.mass / mass)
    own: dict[str, Any] = {"level": level, "mass": mass}
    if a.shift is not None:
        own["shift"] = a.shift + (b.shift - a.shift) * (b.mass / mass)
        a, b = (_reshifted(each, own["shift"], level) for each in (a, b))
    else:
        own["constants"] = xp.where(a.constants == b.constants, a.constants, 0.0)
        own["spread"] = a.spread + b.spread + (b.level - a.level) ** 2 * (a.mass * (b.mass / mass))

    def stacked(backend: Backend, *parts: Array) -> list[Array]:
        batched = [part[None, ...] for part in parts]
        return [
            x[0, ...]
            for x in merge_rows(backend, tuple(batched[:3]), tuple(batched[3:]), graded=True)
        ]

    reduced = evaluate(stacked, a.R, a.projected, a.outside, b.R, b.projected, b.outside)
    if a.plain is not None or b.plain is not None:
        rows = (each.R if each.plain is None else each.plain for each in (a, b))
        own["plain"] = evaluate(stacked, *(x for R in rows for x in (R, R[:, :0], R[:1, :0])))[0]
    noise = xp.maximum(a.noise, b.noise) + 2 * epsilon(backend_of(a.R), a.R.dtype)
    counted = a.nobs + b.nobs, a.log_weights + b.log_weights, a.dropped + b.dropped
    return Tally(reduced[0], reduced[1], reduced[2], *counted, noise, **own)


def state_of(
    tally: Tally,
    like: Data,
    rounding: float,
    ridge: Array,
    *,
    stacked: bool = False,
    quiet: bool = False,
) -> State:
    """Solve a tally. `like` gives the names and the result's dtype; `rounding` is the input's."""
    backend, xp = like.backend, like.backend.xp
    eps = epsilon(backend, tally.R.dtype)
    # One more row, of zeros in X, carries the part of y that no column reaches.
    X = xp.concat([tally.R, xp.zeros_like(tally.R[:1, :])], axis=0)
    y = xp.concat([tally.projected, xp.sqrt(tally.outside)], axis=0)
    data, level, spread = replace(like, X=X, y=y, weights=None), tally.level, tally.spread
    if stacked:
        data, level = data.stacked(), level.mT[..., None]
        spread = spread if spread is None else spread.mT[..., None]
    state = solve_mixed(
        data,
        {"nobs": tally.nobs, "log_weights": tally.log_weights, "dropped": tally.dropped},
        shift=tally.shift,
        level=level,
        rounding=max(rounding, float(tally.noise[0, 0]) / 2),
        rows=0 if quiet else float(tally.nobs[0, 0]),
        ridge=ridge,
        plain=None if tally.plain is None else xp.concat([tally.plain, X[-1:, :]], axis=0),
    )
    if tally.constants is not None:
        state.has_constant = xp.any(tally.constants != 0, axis=1, keepdims=True)
        state.total = xp.where(state.has_constant, spread, state.total)
    # A constant target's chunks may have shifts that differ in their last bit.
    state.total = xp.where(state.total <= tally.mass * (eps * level / 8) ** 2, 0.0, state.total)
    return state
