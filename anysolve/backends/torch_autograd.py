"""The one autograd function: it runs any `Operation` under grad, jvp and vmap."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from .compiling import eager
from .operation import Array
from .tracing import as_gradient, mapped

#: The only level of forward mode. A graph enters it without telling `forward_ad`.
_DUAL_LEVEL = 0


def is_watched(arrays: Sequence[Array], *, traced: bool) -> bool:
    """Whether reverse mode, forward mode or a function transform may be following these."""
    if torch._C._are_functorch_transforms_active():
        return True
    reverse, level = torch.is_grad_enabled(), _DUAL_LEVEL if traced else None
    return any(
        (reverse and x.requires_grad)
        or torch._C._functorch.is_functorch_wrapped_tensor(x)  # it outlived its transform
        or forward_ad.unpack_dual(x, level=level).tangent is not None
        for x in arrays
        if x is not None
    )


class Differentiable(torch.autograd.Function):
    """torch calls the rules from the caller's frame, which `torch.compile` may be watching."""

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
    @eager
    def backward(ctx: Any, *cotangents: Any) -> Any:
        saved, backend = ctx.saved_tensors, ctx.backend
        inputs, outputs = saved[: ctx.input_count], saved[ctx.input_count :]
        cotangents = cotangents[: len(outputs)]
        if all(each is None for each in cotangents):
            return (None,) * (2 + len(inputs))
        with backend.computing():
            wanted = ctx.needs_input_grad[2:]
            gradients = ctx.operation.pull_back(inputs, outputs, cotangents, wanted)
        pairs = zip(gradients, inputs, strict=True)
        return None, None, *(as_gradient(backend, *pair) for pair in pairs)

    @staticmethod
    @eager
    def jvp(ctx: Any, *tangents: Any) -> Any:
        saved = [
            x if x is None else forward_ad.unpack_dual(x, level=_DUAL_LEVEL).primal
            for x in ctx.saved_tensors
        ]
        inputs, outputs = saved[: ctx.input_count], saved[ctx.input_count :]
        # torch turns forward mode off in here, which would silently drop the terms of an outer jvp.
        # No public call turns it on again.
        with ctx.backend.computing(), forward_ad._set_fwd_grad_enabled(True):
            changes = ctx.operation.push_forward(inputs, outputs, tangents[2:])
        return (*changes, *(None,) * (ctx.output_count - len(changes)))

    @staticmethod
    @eager
    def vmap(info: Any, in_dims: Any, backend: Any, operation: Any, *inputs: Any) -> Any:
        run = partial(Differentiable.apply, backend, operation)
        inner = getattr(operation, "recorded", operation)
        return mapped(backend.xp, run, inputs, in_dims[2:], info.batch_size, inner)
