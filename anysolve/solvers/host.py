"""Decide on the host, from one small copy.

On a GPU, each operation on a few scalars is a kernel launch. So a test is a tuple of its inputs,
with a method that uses only Python's operators and runs as well on a NumPy copy of them.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, Protocol

from ..backends import NUMPY, Array, Backend
from .batching import anywhere, is_array, rebuild

#: Up to this many numbers, a copy costs less than the launches that it saves.
_MOST_COPIED = 1 << 18


class Test(Protocol):
    def failed(self) -> Array: ...


class Bound(NamedTuple):
    """The test that low ≤ value ≤ high, which NaN fails."""

    value: Array
    high: float
    low: float = -math.inf

    def failed(self) -> Array:
        within = self.value <= self.high
        return ~(within if self.low == -math.inf else within & (self.value >= self.low))


def failures(backend: Backend, tests: Sequence[Test]) -> Array:
    """(B, 1, 1): the members that fail any of the tests, of which there is at least one."""
    return reduce(or_, [anywhere(backend, test.failed()) for test in tests])


def inspect[Value](backend: Backend, value: Value) -> tuple[Backend, Value]:
    """Nested tuples of real arrays, where it is cheapest to examine them, and that back end."""
    if not backend.accelerated:
        return backend, value
    arrays: dict[int, Array] = {}

    def collect(part: Any) -> None:
        if isinstance(part, tuple):
            for field in part:
                collect(field)
        elif is_array(part):
            arrays[id(part)] = part

    def copied(part: Any) -> Any:
        if isinstance(part, tuple):
            return rebuild(part, [copied(field) for field in part])
        return copies.get(id(part), part)

    collect(value)
    sizes = [math.prod(x.shape) for x in arrays.values()]
    if not arrays or sum(sizes) > _MOST_COPIED:
        return backend if arrays else NUMPY, value
    flat, copies, start = backend.to_numpy(backend.flatten(list(arrays.values()))), {}, 0
    for (key, x), size in zip(arrays.items(), sizes, strict=True):
        copies[key] = NUMPY.scalar(flat[start : start + size].reshape(tuple(x.shape)))
        start += size
    found: Value = copied(value)
    return NUMPY, found
