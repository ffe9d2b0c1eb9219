"""Take members out of a batch, and put them back.

Inside the solvers every array has one leading batch axis. An axis of length 1 is shared by all.
"""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from ..backends import Array, Backend

Value = TypeVar("Value")


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "device")


def subset(backend: Backend, value: Value, index: Array) -> Value:
    """The chosen members of an array, or of every array in a record."""
    record: Any = value
    if hasattr(record, "subset"):
        record = record.subset(backend, index)
    elif is_dataclass(record):
        record = subset_fields(backend, record, index)
    elif _is_array(record) and record.ndim > 0 and record.shape[0] != 1:
        record = backend.take(record, index)
    chosen: Value = record
    return chosen


def subset_fields(backend: Backend, record: Any, index: Array, **given: Any) -> Any:
    names = (each.name for each in fields(record) if each.init and each.name not in given)
    taken = {name: subset(backend, getattr(record, name), index) for name in names}
    return replace(record, **taken, **given)


def spread(backend: Backend, x: Array, count: int) -> Array:
    """Give a shared array a batch axis of the full length."""
    x = backend.stacked(x)
    return x if x.shape[0] == count else backend.xp.broadcast_to(x, (count, *x.shape[1:]))


def stack(backend: Backend, parts: Sequence[Array], axis: int) -> Array:
    """Concatenate along the rows or columns, where some parts may be shared by the batch."""
    counts = {part.shape[0] for part in parts}
    if len(counts) > 1:
        parts = [spread(backend, part, max(counts)) for part in parts]
    return backend.xp.concat(parts, axis=axis)


def partition(backend: Backend, mask: Array, count: int) -> tuple[Array, Array]:
    """The members where a mask holds anywhere, and the others."""
    xp = backend.xp
    chosen = spread(backend, xp.any(backend.stacked(mask), axis=(1, 2)), count)
    return xp.nonzero(chosen)[0], xp.nonzero(~chosen)[0]


def merge(backend: Backend, indices: Sequence[Array], parts: Sequence[Value]) -> Value:
    """Undo a partition, for arrays or records of them. Other fields follow the first part."""
    xp = backend.xp
    order = xp.argsort(xp.concat(list(indices)))

    def join(pieces: Sequence[Any]) -> Any:
        first = pieces[0]
        if is_dataclass(first) and not isinstance(first, type):
            names = [field.name for field in fields(first)]
            return replace(first, **{n: join([getattr(p, n) for p in pieces]) for n in names})
        if isinstance(first, bool):
            return any(pieces)
        if not _is_array(first):
            return first
        full = [spread(backend, p, i.shape[0]) for p, i in zip(pieces, indices, strict=True)]
        return backend.take(xp.concat(full, axis=0), order)

    merged: Value = join(parts)
    return merged


def take_rows(backend: Backend, x: Array, rows: Array) -> Array:
    """From each member of (B, m, c), the rows named by (B, p)."""
    xp = backend.xp
    if x.shape[0] > 1:
        rows = rows + x.shape[1] * backend.cast(backend.arange(x.shape[0]), rows.dtype)[:, None]
    flat = xp.reshape(x, (x.shape[0] * x.shape[1], x.shape[2]))
    return xp.reshape(backend.take(flat, xp.reshape(rows, (-1,))), (*rows.shape, x.shape[2]))
