"""The custom operators that stand for any `Operation` in a traced torch graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from . import tracing
from .operation import Array, Form, Operation, UntraceableError
from .torch_autograd import Differentiable, is_watched
from .tracing import Derivative, placed, present

_MODES = torch._C._TorchDispatchModeKey
#: The width of the widest vector load, to which inductor expects an operator's results aligned.
_ALIGNMENT = 16


def is_traced(arrays: Sequence[Array]) -> bool:
    if (assumed := tracing.assumed.get()) is not None:
        return assumed
    if torch._C._is_tracing():
        raise UntraceableError(
            "TorchScript's tracer would record this solve's answer as a constant. "
            "Use torch.export or torch.compile."
        )
    return bool(
        torch._C._get_dispatch_mode(_MODES.PROXY)
        or torch._C._get_dispatch_mode(_MODES.FAKE)
        or torch._ops._get_dispatch_mode_pre_dispatch(_MODES.PROXY)
        or any(x is not None and (x.is_meta or hasattr(x, "fake_mode")) for x in arrays)
    )


def _below_autograd(name: str, text: str, arrays: Sequence[Array]) -> list[Array]:
    with torch._C._AutoDispatchBelowAutograd():
        return list(getattr(torch.ops.anysolve, name).default(text, arrays))


@dataclass
class Node(Operation):
    """An operation that is evaluated, and differentiated, by calls of the operators."""

    backend: Any
    recorded: Operation

    @property
    def differentiable(self) -> int:  # type: ignore[override]
        return self.recorded.differentiable

    def evaluate(self, backend: Any, *inputs: Array) -> Sequence[Array]:
        forms = self.recorded.forms(backend, *inputs)
        name = "evaluate" if self.recorded.waits else "evaluate_async"
        return placed(_below_autograd(name, *tracing.describe(self.recorded, inputs)), forms)

    def _apply(self, derivative: Derivative, *arrays: Array) -> Sequence[Array]:
        return self.backend.apply(Node(self.backend, derivative), *arrays)

    def pull_back(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        cotangents: Sequence[Array],
        wanted: Sequence[bool],
    ) -> Sequence[Array]:
        if not isinstance(self.recorded, Derivative):
            return self._apply(Derivative(self.recorded, tuple(wanted)), *inputs, *cotangents)
        varied = [x for x, chosen in zip(inputs, wanted, strict=True) if chosen]
        pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0] is not None]
        with tracing.assuming(traced=True):
            function = partial(self.recorded.expanded, self.backend, inputs, wanted)
            back = torch.func.vjp(function, *varied)[1]
            return placed(back([torch.zeros_like(x) if g is None else g for x, g in pairs]), wanted)

    def push_forward(
        self, inputs: Sequence[Array], outputs: Sequence[Array], tangents: Sequence[Array]
    ) -> Sequence[Array]:
        if not isinstance(self.recorded, Derivative):
            return self._apply(Derivative(self.recorded, None), *inputs, *tangents)
        moving = [t is not None for t in tangents]
        varied = tuple(x.contiguous() for x, chosen in zip(inputs, moving, strict=True) if chosen)
        with tracing.assuming(traced=True):
            function = partial(self.recorded.expanded, self.backend, inputs, moving)
            return placed(torch.func.jvp(function, varied, tuple(present(tangents)))[1], outputs)


def _fresh(x: Array, form: Form, taken: set[int]) -> Array:
    """An operator's result: of the promised form, packed, and sharing memory with nothing."""
    address = x.untyped_storage().data_ptr() if x.is_cpu else 0
    packed = x.is_contiguous() and not x.storage_offset() and not x.is_conj()
    if address and address % _ALIGNMENT == 0 and address not in taken:
        taken.add(address)
        if packed and (x.shape, x.dtype) == form:
            return x
    return x.new_empty(form.shape, dtype=form.dtype).copy_(x)


def register(backend_of: Any) -> torch.library.Library:
    """Define the operators. They last as long as the library returned."""

    def run(text: str, arrays: Sequence[Array]) -> list[Array]:
        (operation, inputs), backend = tracing.rebuild(text, arrays), backend_of(arrays[0])
        forms = operation.forms(backend, *inputs)
        taken = {x.untyped_storage().data_ptr() for x in arrays if x.is_cpu}
        with tracing.assuming(traced=False), torch.no_grad():
            outputs = backend.evaluate(operation, inputs, replay=True)
        return [_fresh(x, form, taken) for x, form in zip(outputs, forms, strict=True) if form]

    def fake(text: str, arrays: Sequence[Array]) -> list[Array]:
        operation, inputs = tracing.rebuild(text, arrays)
        forms = present(operation.forms(backend_of(arrays[0]), *inputs))
        return [arrays[0].new_empty(form.shape, dtype=form.dtype) for form in forms]

    def differentiate(name: str, text: str, arrays: Sequence[Array]) -> list[Array]:
        """`register_autograd` has no forward mode, and would leave a tangent of zero."""
        if torch._C._are_functorch_transforms_active():
            raise UntraceableError(
                "torch.func cannot transform a graph that already holds a solve. "
                "Apply the transform first, and trace the result."
            )
        if not is_watched(arrays, traced=True):
            return _below_autograd(name, text, arrays)
        (operation, inputs), backend = tracing.rebuild(text, arrays), backend_of(arrays[0])
        return present(Differentiable.apply(backend, Node(backend, operation), *inputs))

    library = torch.library.Library("anysolve", "FRAGMENT")
    # A CUDA graph cannot hold a wait, so inductor must leave the first operator out of one.
    for name, tags in (("evaluate", (torch.Tag.cudagraph_unsafe,)), ("evaluate_async", ())):
        schema = f"{name}(str operation, Tensor[] inputs) -> Tensor[]"
        library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        library.impl(name, run, "CompositeExplicitAutograd")
        library.impl(name, partial(differentiate, name), "Autograd")
        torch.library.register_fake(f"anysolve::{name}", fake, lib=library)
    return library
