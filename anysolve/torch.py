"""Use a fit as a torch layer."""

from typing import Any

from .extras import require
from .regression.result import Fit

torch = require("torch", "anysolve.torch")

__all__ = ["to_linear"]


def to_linear(fit: Fit) -> Any:
    """An `nn.Linear` holding a copy of the coefficients, on their device and in their dtype.

    Its output is (..., k), also for a single target. A fit without an intercept gives no bias.
    """
    vector, coef, intercept = fit._model.vector, fit.coef, fit.intercept
    if coef.ndim > 2 - vector:
        raise ValueError(
            f"fit is a batch of fits (coef has shape {tuple(coef.shape)}), but a layer holds one."
        )

    def parameter(values: Any, shape: tuple[int, ...]) -> Any:
        if not isinstance(values, torch.Tensor):
            values = torch.from_dlpack(fit._backend.xp.asarray(values, copy=True))
        # A tensor made under inference_mode could not be trained.
        with torch.inference_mode(False):
            return torch.nn.Parameter(
                values.detach().reshape(shape).clone(memory_format=torch.contiguous_format)
            )

    features, targets = coef.shape[0], 1 if vector else coef.shape[1]
    # On the meta device, the layer draws no random numbers.
    layer = torch.nn.Linear(features, targets, bias=fit._model.intercept, device="meta")
    layer.weight = parameter(coef if vector else coef.mT, (targets, features))
    if fit._model.intercept:
        layer.bias = parameter(intercept, (targets,))
    return layer
