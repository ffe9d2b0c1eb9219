"""Batch shapes, whose sizes may be symbols under a tracer."""

from typing import Any

type Shape = tuple[int, ...]


def broadcast(first: Shape, second: Shape) -> Shape:
    """As NumPy's function, which would fix a tracer's symbolic sizes at their present values."""
    if not (first and second):
        return first or second
    extra = len(first) - len(second)
    pairs = list(zip((1,) * -extra + first, (1,) * extra + second, strict=True))
    if any(a != 1 and b != 1 and a != b for a, b in pairs):
        raise ValueError(f"The batch shapes {first} and {second} do not broadcast.")
    return tuple(b if a == 1 else a for a, b in pairs)


def batch_shape(*arrays: Any) -> Shape:
    shape: Shape = ()
    for x in arrays:
        if x is not None and x.ndim > 2:
            shape = broadcast(shape, tuple(x.shape[:-2]))
    return shape
