"""Weighted least squares with weights modelled from the residuals."""

from dataclasses import replace
from typing import Any

from ...backends import Array, Backend, eager
from ...linalg.products import multiply
from ...solvers import or_one
from ..kind import LIKELIHOOD, Kind, refusing
from ..result import Fit
from ..state import State
from .reweighting import Reweighted

#: As a part of the median. A residual of zero would have an infinite log, a tiny one undue pull.
_LEAST_RESIDUAL = 1 / 20


def _modelled_variance(backend: Backend, state: State, X: Array) -> Array:
    """The error variance at these rows, over σ²."""
    at_shift, slopes = state.variance_model[..., :1, :], state.variance_model[..., 1:, :]
    shift = state.shift[..., state.shift.shape[-1] - X.shape[-1] :]
    return backend.xp.exp(at_shift + multiply(X, slopes, slopes.dtype, shift))


class Feasible(Kind):
    name, title = "fgls", "Feasible generalised least squares"
    refused = refusing(
        *LIKELIHOOD, because="its weights are estimated, and not by maximum likelihood"
    )

    def weights(self, X: Array, residuals: Array) -> Array:
        return 1 / self.relative_variance(X)

    def relative_variance(self, X: Array) -> Array:
        return _modelled_variance(self.backend, self.state, X)


@eager
def fit_fgls(
    X: Any, y: Any, *, intercept: bool = True, weights: Any = None, missing: str = "raise"
) -> Fit:
    """Fit, regress the log of the squared residuals on the features, and refit with those weights.

    The standard errors are HC3, so they hold even where the variance is not log-linear. `weights`
    is the part of the inverse variance that is known already. `missing` is as in `fit`.

    Examples
    --------
    >>> fit_fgls([0, 1, 2, 3, 4, 5], [1.0, 3.0, 5.0, 7.0, 9.0, 11.0]).params.round(6)
    array([1., 2.])
    """
    problem = Reweighted(Feasible.name, X, y, weights, intercept, missing)
    backend, xp, model = problem.backend, problem.xp, problem.model
    model.cov_type = "HC3"
    with problem.computing():
        residuals = problem.residuals(problem.solve())
        floor = _LEAST_RESIDUAL * problem.median_size(residuals)
        floor = or_one(backend, xp.maximum(floor, problem.rounding))
        logs = xp.log(1 + (residuals / floor) ** 2)
        present = None if problem.prior is None else backend.cast(problem.prior > 0, problem.dtype)
        spread = replace(problem.weighted(None), y=logs, weights=present)
        trend = problem.fit(spread, intercept=True)

        # Weights are 1 at the centre of the features.
        slopes, centre = trend.params[..., 1:, :], trend.shift[..., 1:]
        trend.variance_model = xp.concat([xp.zeros_like(trend.level), slopes], axis=-2)
        found = 1 / _modelled_variance(backend, trend, problem.data.X)
        state = problem.solve_with_sandwich(found)
        at_shift = (state.shift[..., int(model.intercept) :] - centre) @ slopes
        state.variance_model = xp.concat([at_shift, slopes], axis=-2)
        return problem.finish(state)
