"""Take members out of a batch and put them back, for arrays and for tuples of them."""

from collections.abc import Callable, Sequence
from typing import Any

from ..backends import Array, Backend


def is_array(value: Any) -> bool:
    """A dtype is none, though it may be a scalar class that has an array's attributes."""
    return hasattr(value, "shape") and hasattr(value, "device") and not isinstance(value, type)


def rebuild(record: Any, fields: Sequence[Any]) -> Any:
    """A tuple of the same type, with these fields."""
    return type(record)(*fields) if hasattr(record, "_fields") else tuple(fields)


def subset[Value](backend: Backend, value: Value, index: Array) -> Value:
    """The chosen members of an array, or of every array in a tuple."""
    part: Any = value
    if hasattr(part, "subset"):
        part = part.subset(backend, index)
    elif isinstance(part, tuple):
        part = rebuild(part, [subset(backend, field, index) for field in part])
    elif is_array(part) and part.ndim > 0 and part.shape[0] != 1:
        part = backend.take(part, index)
    chosen: Value = part
    return chosen


def spread(backend: Backend, x: Array, batch: int) -> Array:
    """Give a shared array a batch axis of the full length."""
    x = backend.batched(x)
    return x if x.shape[0] == batch else backend.xp.broadcast_to(x, (batch, *x.shape[1:]))


def stack(backend: Backend, parts: Sequence[Array], axis: int) -> Array:
    """Concatenate along the rows or columns, where some parts may be shared by the batch."""
    batches = {part.shape[0] for part in parts}
    if len(batches) > 1:
        parts = [spread(backend, part, max(batches)) for part in parts]
    return backend.xp.concat(parts, axis=axis)


def anywhere(backend: Backend, mask: Array) -> Array:
    """(B, 1, 1): the members for which a mask holds anywhere."""
    if mask.ndim == 0 or mask.shape[1] * mask.shape[2] == 1:
        return mask
    return backend.xp.any(mask, axis=(1, 2), keepdims=True)


def partition(backend: Backend, mask: Array, batch: int) -> tuple[Array, Array]:
    """The members for which a mask holds anywhere, and the others."""
    chosen = spread(backend, anywhere(backend, mask), batch)[:, 0, 0]
    return backend.xp.nonzero(chosen)[0], backend.xp.nonzero(~chosen)[0]


def merge[Value](backend: Backend, indices: Sequence[Array], parts: Sequence[Value]) -> Value:
    """Undo a partition. What is an array in no part follows the first."""
    xp = backend.xp
    order = xp.argsort(xp.concat(list(indices)))

    def join(pieces: Sequence[Any]) -> Any:
        first = pieces[0]
        if any(piece is None for piece in pieces):
            return None
        if hasattr(first, "_fields"):
            return rebuild(first, [join(fields) for fields in zip(*pieces, strict=True)])
        like = next(filter(is_array, pieces), None)
        if like is None:
            return first
        pieces = [p if is_array(p) else backend.full((1, 1, 1), p, like.dtype) for p in pieces]
        pieces = [backend.batched(p) for p in pieces]
        core = max(tuple(p.shape[1:]) for p in pieces)
        full = [
            xp.broadcast_to(p, (i.shape[0], *core)) for p, i in zip(pieces, indices, strict=True)
        ]
        return backend.take(xp.concat(full, axis=0), order)

    merged: Value = join(parts)
    return merged


def only_where[Value](
    backend: Backend, mask: Array, batch: int, work: Callable[..., Value], *arguments: Any
) -> Value:
    """`work(*arguments)` for the members where a mask holds. The rest keep the last argument."""
    if batch == 1:
        return work(*arguments)
    chosen, others = partition(backend, mask, batch)
    if others.shape[0] == 0:
        return work(*arguments)
    parts = work(*subset(backend, arguments, chosen)), subset(backend, arguments[-1], others)
    return merge(backend, (chosen, others), parts)


def take_rows(backend: Backend, x: Array, rows: Array) -> Array:
    """From each member of (B, m, c), the rows named by (B, p)."""
    xp = backend.xp
    if x.shape[0] > 1:
        rows = rows + x.shape[1] * backend.cast(backend.arange(x.shape[0]), rows.dtype)[:, None]
    flat = x[0, ...] if x.shape[0] == 1 else xp.reshape(x, (x.shape[0] * x.shape[1], x.shape[2]))
    return xp.reshape(backend.take(flat, xp.reshape(rows, (-1,))), (*rows.shape, x.shape[2]))
