"""The one autograd function: it runs any `Operation` under grad, jvp and vmap."""

from typing import Any

import torch
from torch.autograd import forward_ad


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(backend: Any, operation: Any, *inputs: Any) -> Any:
        return tuple(backend.evaluate(operation, inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.backend, ctx.operation, *arrays = inputs
        ctx.input_count, ctx.output_count = len(arrays), len(output)
        carried = ctx.operation.differentiable
        ctx.mark_non_differentiable(*(x for x in output[carried:] if x is not None))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*arrays, *output[:carried])
        ctx.save_for_forward(*arrays, *output[:carried])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        saved = ctx.saved_tensors
        inputs, outputs = saved[: ctx.input_count], saved[ctx.input_count :]
        cotangents = cotangents[: len(outputs)]
        if all(each is None for each in cotangents):
            return (None,) * (2 + len(inputs))
        with ctx.backend.computing():
            wanted = ctx.needs_input_grad[2:]
            gradients = ctx.operation.pull_back(inputs, outputs, cotangents, wanted)
        return None, None, *map(_like, gradients, inputs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        saved = [x if x is None else forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors]
        inputs, outputs = saved[: ctx.input_count], saved[ctx.input_count :]
        # torch turns forward mode off in here, which would silently drop the terms of an outer jvp.
        with ctx.backend.computing(), forward_ad._set_fwd_grad_enabled(True):
            changes = ctx.operation.push_forward(inputs, outputs, tangents[2:])
        return (*changes, *(None,) * (ctx.output_count - len(changes)))

    @staticmethod
    def vmap(info: Any, in_dims: Any, backend: Any, operation: Any, *inputs: Any) -> Any:
        """Make the mapped axis the first batch axis."""
        pairs = list(zip(inputs, in_dims[2:], strict=True))
        depth = max(x.ndim - (axis is not None) for x, axis in pairs if x is not None)
        stacked = [None if x is None else _lead(x, axis, depth) for x, axis in pairs]
        outputs = Differentiable.apply(backend, operation, *stacked)
        axes = tuple(0 if x is not None and len(x) == info.batch_size else None for x in outputs)
        pairs = list(zip(outputs, axes, strict=True))
        return tuple(x[0] if x is not None and axis is None else x for x, axis in pairs), axes


def _lead(x: torch.Tensor, axis: int | None, depth: int) -> torch.Tensor:
    x = x[None] if axis is None else x.movedim(axis, 0)
    return x[(slice(None), *(None,) * (depth + 1 - x.ndim))]


def _like(gradient: torch.Tensor | None, original: torch.Tensor) -> torch.Tensor | None:
    """Undo broadcasting and promotion."""
    if gradient is None:
        return None
    if gradient.is_complex() and not original.is_complex():
        gradient = gradient.real
    return gradient.sum_to_size(original.shape).to(original.dtype)
