"""A real card that reports another card's compute capability, and so takes that card's routes.

Its work is counted by the simulator's rules, but the arithmetic is cuBLAS's and cuSOLVER's own.
"""

from functools import partial
from unittest import mock

import torch

from anysolve.backends.torch_backend import TorchBackend
from benchmarks import simulated_cuda as simulated


class PosingCard(simulated.SimulatedCuda):
    def _disguise(self, stack):
        stack.enter_context(mock.patch.object(TorchBackend, "_capability", self.card.capability))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, (name, composite, is_view, mutates, _) = kwargs or {}, simulated.traits(func)
        if custom := torch._library.custom_ops.OPDEFS.get(func._name):
            return self._look_inside(custom._backend_fns[None], args, kwargs)
        if composite:
            return self._look_inside(partial(func._op_dk, simulated.COMPOSITE), args, kwargs)
        out = func(*args, **kwargs)
        read, made = (list(simulated.tensors_in(x)) for x in ((*args, *kwargs.values()), [out]))
        if is_view or not any(t.is_cuda for t in read + made):
            return out
        copied = any(not t.is_cuda for t in made) or any(not t.is_cuda and t.ndim for t in read)
        self._count(name, list(args), kwargs, out, self._unit(name, args), copied)
        for t in [] if mutates or name == "_unsafe_view" else made:
            self._hold(t)
        return out


def card_like(name):
    """The simulator's card of this name, on a real card if there is one."""
    return (PosingCard if torch.cuda.is_available() else simulated.SimulatedCuda)(name)
