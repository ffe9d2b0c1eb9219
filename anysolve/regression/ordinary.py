"""Ordinary, weighted and ridge regression on data in memory."""

import math
from functools import partial
from typing import Any

from ..arguments import arrays as inputs
from ..backends import eager
from . import clusters, gaps, sandwich
from .collinearity import warn_if_collinear
from .constants import with_constant
from .constrained import region_for, solve_in
from .data import Data, read
from .kind import Kind
from .labels import by_feature
from .result import Fit
from .settings import Settings
from .solving import before_sandwich, observations, solve
from .state import State

_REMEDY = (
    'Remove or fill it, or pass missing="drop" to leave out rows with a NaN, '
    'missing="per_target" to do so for each target on its own, or '
    'missing="propagate" to get NaN for just the results that it affects.'
)


class LeastSquares(Kind):
    name, title = "least squares", "Linear regression"


@eager
def fit_in_memory(
    X: Any,
    y: Any,
    settings: Settings,
    *,
    adapter: bool = False,
    ridge_by_target: bool = False,
    double: bool | None = None,
) -> Fit:
    """`anysolve.fit`, for arrays and data frames.

    For an `adapter`, exact collinearity draws no warning, and a ridge fit keeps an accurate factor.
    `double` sets the precision of the result, which otherwise follows the data.
    """
    intercept, missing = settings.intercept, settings.missing
    lazy = intercept and missing == "raise" and settings.method == "auto" and not ridge_by_target
    constrained = settings.bounds is not None or settings.equality is not None
    lazy = lazy and not constrained
    data = read(X, y, settings.weights, lazy=lazy, sync=settings.sync)
    if double is not None:
        data.precision = data.precision._replace(double=double)
    if missing == "raise" and not adapter:
        data.remedy = _REMEDY
    backend, robust = data.backend, settings.cov_type != "classical"
    if robust and data.precision.complex_:
        raise TypeError(f"cov_type={settings.cov_type!r} needs real data, but X or y is complex.")
    with backend.computing():
        groupings = []
        per_target = missing == "per_target" and not data.vector
        if missing in clusters.DROPPING:
            data = gaps.complete_features(data) if per_target else data.complete_rows()
        if settings.clusters is not None:
            data, labels = clusters.read_labels(data, settings.clusters, missing, X=X, y=y)
            groupings = clusters.numbered(backend, labels)
        model = data.model(intercept=intercept, stacked=ridge_by_target or per_target)
        data = data.stacked() if ridge_by_target else data
        ridge = inputs.ridge_matrix(backend, settings.ridge)
        ridge_weights = by_feature("ridge_weights", settings.ridge_weights, data)
        penalty = inputs.penalty_matrix(backend, data.X, ridge, ridge_weights, sync=settings.sync)
        if ridge is not None:
            inputs.check_batches(
                {"X": data.X, "y": data.y, "weights": data.weights, "ridge": penalty}
            )

        region = region_for(settings, data, penalty) if constrained else None
        policy = settings.policy()._replace(accurate_factor=ridge is None or adapter)

        def solved(data: Data) -> State:
            return (solve if region is None else partial(solve_in, region, model))(
                data,
                observations(data, settings.weight_kind),
                intercept=intercept,
                ridge=penalty,
                policy=before_sandwich(policy, backend) if robust else policy,
                propagate=missing == "propagate",
            )

        if per_target:
            ridge, penalty = gaps.with_target_axis(ridge), gaps.with_target_axis(penalty)
            state = gaps.solve_by_pattern(data, solved, shared=settings.sync and region is None)
            data = gaps.stacked(data) if robust or not intercept else data
        else:
            state = solved(data)
        if penalty is not ridge:  # a fit reports the ridge that was given
            state.ridge = backend.xp.astype(backend.detach(ridge), state.rss.dtype, copy=True)
        warn_if_collinear(state, model, data.X.shape[-2], only_if_rounded=adapter)
        state = state if intercept or region else with_constant(state, data, sync=settings.sync)
        nobs = backend.to_numpy(state.nobs) if settings.cov_type == "HAC" else None
        model = settings.describe(model, nobs)
        if robust and math.prod(state.params.shape):
            state = sandwich.with_scores(
                state, model, *sandwich.sums(data, state, model, groupings)
            )
    return Fit(state, model)
