"""From a stream's total to a fit, and to the errors of another fit on its rows."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..arguments import arrays as inputs
from ..arguments.arrays import Precision
from ..arguments.layout import Layout, batch_shape
from ..arguments.values import Labels, refuse_unsolvable
from ..backends import Array, Backend, backend_of
from ..regression.collinearity import listed, warn_if_collinear
from ..regression.result import Fit
from ..regression.solving import FOR_COEFFICIENTS, FOR_INFERENCE, Builder, solve_built
from ..regression.state import Model, State
from ..solvers import Columns, Problem, Reduced, constant_spread
from .progress import Total
from .records import arrays_of, mapped, with_arrays
from .tally import Constants, Tally

#: A constant target's chunks may have shifts that differ by this many eps.
_SHIFT_ULPS = 1 / 8


def _by_target(x: Array) -> Array:
    """With the targets as a last batch axis."""
    return x.mT[..., None]


def _stacked(reduced: Reduced) -> Reduced:
    targets = {name: getattr(reduced, name) for name in ("projected", "rss", "level")}
    by_target = {name: mapped(_by_target, x) for name, x in targets.items()}
    return mapped(lambda x: x[..., None, :, :], reduced)._replace(**by_target)


def _stacked_tally(tally: Tally) -> Tally:
    shared, own = mapped(lambda x: x[..., None, :, :], tally), tally.constants
    if own is None or shared.constants is None:
        return shared
    moments = {"mean": _by_target(own.mean), "spread": _by_target(own.spread)}
    return shared._replace(constants=shared.constants._replace(**moments))


def _constant_as_zero(backend: Backend, total: Array, mass: Array, level: Array) -> Array:
    noise = mass * (_SHIFT_ULPS * backend.eps(total.dtype) * level) ** 2
    return backend.xp.where(total <= noise, 0.0, total)


def fit_total(
    total: Total,
    ridge: Any,
    *,
    ridge_weights: Any = None,
    rcond: float | None = None,
    stacked: bool = False,
    quiet: bool = False,
) -> Fit:
    """`stacked` gives each target its own ridge. `quiet` keeps silent on exact collinearity."""
    schema, backend = total.schema, backend_of(total.reduced.R)
    model = schema.model(intercept=total.reduced.shift is not None, stacked=stacked)
    with backend.computing():
        reduced, tally = total.with_batch_axes()
        if stacked:
            reduced, tally = _stacked(reduced), _stacked_tally(tally)
        if schema.batch and schema.weighted:  # a member without rows is NaN
            reduced = reduced._replace(R=backend.where(reduced.mass > 0, reduced.R, math.nan))
        given = _checked_ridge(backend, ridge, reduced)
        features = reduced.R[..., int(model.intercept) :]
        penalty = inputs.penalty_matrix(backend, features, given, ridge_weights)
        counts = {"nobs": tally.nobs, "log_weights": tally.log_weights, "dropped": tally.dropped}
        policy = (FOR_INFERENCE if given is None else FOR_COEFFICIENTS)._replace(rcond=rcond)
        build = _builder(reduced)
        state = solve_built(build, arrays_of(reduced), schema.precision, counts, penalty, policy)
        if penalty is not given:  # a fit reports the ridge that was given
            state.ridge = backend.xp.astype(backend.detach(given), state.rss.dtype, copy=True)
        warn_if_collinear(state, model, total.rows, only_if_rounded=quiet)
        return Fit(_with_total(backend, state, reduced, tally.constants), model)


def unrounded(total: Total, state: State, rcond: float | None) -> State:
    """The state of a fit without a ridge, with coefficients in double precision.

    Robust errors need them: the rounding of float32 ones would pass for part of the residuals.
    """
    if total.schema.double:
        return state
    with backend_of(total.reduced.R).computing():
        reduced, precision = total.with_batch_axes()[0], Precision(double=True, complex_=False)
        given = _builder(reduced), arrays_of(reduced), precision, None, None
        exact = solve_built(*given, FOR_INFERENCE._replace(rcond=rcond), warn=False)
    return replace(state, params=exact.params, level=exact.level)


def _builder(reduced: Reduced) -> Builder:
    def build(backend: Backend, ridge: Array, *arrays: Array) -> tuple[Layout, Problem, Columns]:
        layout = Layout(backend, batch_shape(ridge, *arrays), ())
        own = with_arrays(reduced, arrays)
        (R, members), plain = layout.indexed(own.R), own.unweighted
        own = mapped(layout.members, own._replace(R=None, unweighted=None))
        own = own._replace(R=R, unweighted=None if plain is None else layout.indexed(plain)[0])
        return layout, *own.problem(backend, layout.count, members)

    return build


def _checked_ridge(backend: Backend, ridge: Any, reduced: Reduced) -> Array:
    matrix = inputs.ridge_matrix(backend, ridge)
    if not isinstance(ridge, numbers.Real):
        inputs.check_batches({"the accumulator": reduced.R, "ridge": matrix})
        if backend.flags(~((matrix >= 0) & (matrix < math.inf)))[0]:
            refuse_unsolvable(backend, Labels(), None, None, None, matrix)
    return matrix


def _with_total(
    backend: Backend, state: State, reduced: Reduced, constants: Constants | None
) -> State:
    if constants is None:
        total = _constant_as_zero(backend, state.total, reduced.mass, reduced.level)
        return replace(state, total=total)
    found = backend.xp.any(constants.values != 0, axis=-1, keepdims=True)
    spread = _constant_as_zero(backend, constants.spread, constants.mass, constants.mean)
    return replace(state, has_constant=found, total=backend.xp.where(found, spread, state.total))


def _places(
    kind: str, count: int, own: Sequence[str] | None, wanted: Sequence[str] | None, width: int
) -> list[int]:
    """Where each of a fit's `width` columns or targets lies among the stream's `count`."""
    if own is not None and wanted is not None:
        if missing := [name for name in wanted if name not in own]:
            raise ValueError(
                f"The accumulator lacks the {kind} {listed(missing)}, which the model was fitted "
                "on. Stream the same ones."
            )
        places = {name: j for j, name in enumerate(own)}
        return list(range(count)) if own == wanted else [places[name] for name in wanted]
    if count != width:
        raise ValueError(
            f"The accumulator has {count} {kind} but the model was fitted on {width}. "
            "Stream the same ones."
        )
    return list(range(count))


def sums_of_squares(total: Total, state: State, model: Model) -> tuple[Array, Array]:
    """A fit's weighted residual sum on the streamed rows, and their targets' about their mean."""
    schema, backend, first = total.schema, backend_of(state.params), int(model.intercept)
    if backend.is_complex(state.params.dtype):
        raise TypeError("An Accumulator holds real rows, but the fit is complex. Pass X and y.")
    if model.intercept and total.reduced.shift is None:
        raise ValueError(
            "The fit has an intercept, but the accumulator has none and so lacks its columns' "
            "means. Stream the rows into Accumulator(intercept=True), which can score any fit."
        )
    xp, real = backend.xp, backend.floating(double=True)
    reduced, tally = total.on(backend).with_batch_axes()
    slopes = backend.cast(backend.detach(state.params[..., first:, :]), real)
    k = slopes.shape[-3] if model.stacked else slopes.shape[-1]
    columns = _places("columns", schema.features, schema.columns, model.columns, slopes.shape[-2])
    names = None if model.vector and schema.vector else model.targets
    targets = _places("targets", schema.width, schema.targets, names, k)

    def pick(x: Array, places: list[int]) -> Array:
        if x is None or places == list(range(x.shape[-1])):
            return x
        return xp.take(x, backend.asarray(places, backend.index_dtype), axis=-1)

    own_first = int(reduced.shift is not None)
    reduced = reduced._replace(
        R=pick(reduced.R, [0] * own_first + [own_first + j for j in columns]),
        shift=pick(reduced.shift, columns),
        **{name: pick(getattr(reduced, name), targets) for name in ("projected", "rss", "level")},
    )
    if tally.constants is None:  # Qᴴy's first row is along the ones
        about_mean = backend.squares(reduced.projected[..., 1:, :]) + reduced.rss
        about_shift = about_mean + reduced.projected[..., :1, :] ** 2
        is_rounding = about_mean <= constant_spread(backend.eps(real)) * about_shift
        about_mean, mean = xp.where(is_rounding, 0.0, about_mean), reduced.level
    else:
        about_mean, mean = (
            pick(tally.constants.spread, targets),
            pick(tally.constants.mean, targets),
        )
    about_mean = _constant_as_zero(backend, about_mean, reduced.mass, mean)
    about_mean = xp.where(reduced.mass > 0, about_mean, xp.nan)
    if model.stacked:
        reduced, about_mean = _stacked(reduced), _by_target(about_mean)
    inputs.check_batches({"the fit": slopes, "the accumulator": reduced.R})

    misses = reduced.projected - reduced.R[..., own_first:] @ slopes
    if own_first:  # the prediction at the stream's centre, measured from the fit's own
        centre, level = (state.shift[..., 1:], state.level) if first else (0.0, 0.0)
        offset = (level - reduced.level) + (reduced.shift - centre) @ slopes
        misses = misses - reduced.R[..., :1] * offset
    rss = backend.squares(misses) + reduced.rss
    rss = _constant_as_zero(backend, rss, reduced.mass, _by_target(mean) if model.stacked else mean)
    return rss, xp.broadcast_to(about_mean, rss.shape)
