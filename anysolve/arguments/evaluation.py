"""Run a function on plain values, which autograd, vmap and tracers would otherwise hide."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..backends import Array, Backend, Form, Operation, backend_of

type Function = Callable[..., Sequence[Array] | None]


def without_gradients(operation: Operation, *arrays: Array) -> Sequence[Array]:
    backend = backend_of(arrays[0])
    return backend.apply(operation, *(None if x is None else backend.detach(x) for x in arrays))


@dataclass
class _Evaluation(Operation):
    function: Function

    def evaluate(self, backend: Backend, *inputs: Array) -> Sequence[Array]:
        first = inputs[0]
        with backend.computing(math.prod(first.shape), min(first.shape[-2:])):
            return self.function(backend, *inputs) or (None,)


def evaluate(function: Function, *arrays: Array) -> Sequence[Array]:
    """`function(backend, *arrays)`, without gradients. Arrays in and out are (..., p, q).

    A tracer cannot record a function, and refuses it.
    """
    return without_gradients(_Evaluation(function), *arrays)


class Check(Operation):
    """A test of values that a tracer can record. Where a graph cannot raise, it gives NaN."""

    _raises = True

    def refuse(self, backend: Backend, *arrays: Array) -> None:
        """Raise the error that explains a fault, if there is one."""
        raise NotImplementedError

    def faults(self, backend: Backend, *arrays: Array) -> Array:
        """A mask of the entries at fault, found without asking the host."""
        raise NotImplementedError

    def passed(self, *arrays: Array) -> Array:
        """The first array. Use the one returned, or a compiler will drop the test as unused."""
        x, backend = arrays[0], backend_of(arrays[0])
        if not backend.is_traced(*arrays):
            evaluate(self.refuse, *arrays)
            return x
        return x * without_gradients(self, *arrays)[0]

    def forms(self, backend: Backend, *inputs: Array) -> Sequence[Form]:
        dtype = inputs[0].dtype
        dtype = backend.floating(double=True) if backend.describe(dtype)[0] == "exact" else dtype
        return (Form((*inputs[0].shape[:-2], 1, 1), dtype),)

    def evaluate(self, backend: Backend, *inputs: Array) -> Sequence[Array]:
        """One for each member that passes."""
        xp, one = backend.xp, backend.full((1, 1), 1, backend.floating(double=False))
        with backend.computing():
            if self._raises:
                self.refuse(backend, *inputs)
                return (one,)
            faulty = xp.any(self.faults(backend, *inputs), axis=(-2, -1), keepdims=True)
            return (xp.where(faulty, xp.nan, one),)

    def never_wait(self) -> bool:
        self._raises = False
        return True
