"""The weights that each iterative model gives a residual or a row."""

from ..backends import Array, Backend
from ..solvers.products import multiply
from ..solvers.small import or_one
from .state import Model, State

#: The constants that give 95% efficiency for normal errors.
TUNING = {"huber": 1.345, "bisquare": 4.685}


def robust_weights(backend: Backend, loss: str, residuals: Array, scale: Array) -> Array:
    """ψ(u)/u, for u = residual / scale."""
    xp = backend.xp
    reach = TUNING[loss] * or_one(backend, scale)
    if loss == "huber":
        return reach / xp.maximum(xp.abs(residuals), reach)
    inside = 1 - (residuals / reach) ** 2
    return xp.where(inside > 0, inside * inside, 0.0)


def expectile_weights(backend: Backend, share: float, residuals: Array) -> Array:
    return (1 - share) + (2 * share - 1) * backend.cast(residuals > 0, residuals.dtype)


def modelled_variance(backend: Backend, state: State, X: Array) -> Array:
    """A feasible fit's error variance at these rows, relative to σ²."""
    model = state.variance_model
    shift = state.shift[..., state.shift.shape[-1] - X.shape[-1] :]
    logs = model[..., :1, :] + multiply(X, model[..., 1:, :], model.dtype, shift)
    return backend.xp.exp(logs)


def estimated_weights(
    backend: Backend, state: State, model: Model, X: Array, residuals: Array
) -> Array:
    """The weights that a model found for these rows, or None if it finds none."""
    if model.kind in TUNING:
        return robust_weights(backend, model.kind, residuals, state.scale)
    if model.share is not None:
        return expectile_weights(backend, model.share, residuals)
    return None if state.variance_model is None else 1 / modelled_variance(backend, state, X)
