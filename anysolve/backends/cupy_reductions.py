"""Reductions over the rows that keep a whole card busy.

Unless it takes in the last axis, CuPy gives a reduction one thread block for about 32 outputs.
Reducing short runs of rows first makes enough outputs.
"""

from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import cupy
import numpy as np

from .base import ALL, Array

#: From this many rows, one thread block takes longer than the launches of a second stage.
_LONG = 1 << 13
#: The rows of a run. The first stage's results then take under 1% of the input's memory.
_RUN = 128

type Reduction = Callable[..., Array]


def _is_slow(x: Array, axis: Any) -> bool:
    return isinstance(axis, int) and axis % x.ndim < x.ndim - 1 and x.shape[axis] >= _LONG


def _in_stages(
    first: Reduction, then: Reduction, x: Array, /, *, axis: Any = None, **options: Any
) -> Array:
    """`first` over runs of rows, and `then` over its results."""
    if not _is_slow(x, axis):
        return first(x, axis=axis, **options)
    axis, keepdims = axis % x.ndim, options.pop("keepdims", False)
    before, count = (ALL,) * axis, x.shape[axis] // _RUN
    head, tail = x[(*before, slice(count * _RUN))], x[(*before, slice(count * _RUN, None))]
    runs = head.reshape(*x.shape[:axis], count, _RUN, *x.shape[axis + 1 :])
    results = first(runs, axis=axis + 1, **options)
    if tail.shape[axis]:
        last = first(tail, axis=axis, keepdims=True, **options)
        results = cupy.concatenate([results, last], axis=axis)
    return _in_stages(then, then, results, axis=axis, keepdims=keepdims, **options)


def _mean(x: Array, /, *, axis: Any = None, keepdims: bool = False) -> Array:
    if not _is_slow(x, axis):
        return cupy.mean(x, axis=axis, keepdims=keepdims)
    result = x.dtype if x.dtype.kind in "fc" else np.dtype(float)
    wide = np.promote_types(result, np.float32)  # a half-precision sum would overflow
    total = _in_stages(cupy.sum, cupy.sum, x, axis=axis, keepdims=keepdims, dtype=wide)
    return (total / x.shape[axis]).astype(result, copy=False)


def _along_last_axis(
    function: Reduction, x: Array, /, *, axis: Any = None, keepdims: bool = False
) -> Array:
    """For positions, which do not combine in stages. Each output then has a block of its own."""
    if not _is_slow(x, axis):
        return function(x, axis=axis, keepdims=keepdims)
    found = function(cupy.ascontiguousarray(cupy.moveaxis(x, axis, -1)), axis=-1)
    return cupy.expand_dims(found, axis) if keepdims else found


@cache
def with_fast_reductions(xp: ModuleType) -> ModuleType:
    """A copy of CuPy's array API namespace."""
    staged = {"count_nonzero": partial(_in_stages, xp.count_nonzero, xp.sum), "mean": _mean}
    for name in ("sum", "max", "min", "any", "all"):
        staged[name] = partial(_in_stages, getattr(xp, name), getattr(xp, name))
    for name in ("argmax", "argmin"):
        staged[name] = partial(_along_last_axis, getattr(xp, name))
    namespace = ModuleType(xp.__name__)
    vars(namespace).update(vars(xp) | staged)
    return namespace
