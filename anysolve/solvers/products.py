"""Matrix products on the caller's own arrays: differentiable, and never in reduced precision."""

import math

from ..backends import Array, Backend, DType


def _product_dtype(backend: Backend, dtype: DType) -> DType:
    if backend.single_products_are_exact():
        return dtype
    return backend.floating(double=True, complex_=backend.is_complex(dtype))


def row_runs(backend: Backend, a: Array, width: int) -> list[slice]:
    """Blocks of a's rows, where each row needs `width` temporary elements."""
    rows, members = a.shape[-2], max(math.prod(a.shape[:-2]), 1)
    height = max(backend.block_rows(rows * members, width, width) // members, 16)
    return [slice(low, min(low + height, rows)) for low in range(0, rows, height)] or [slice(0, 0)]


def multiply(backend: Backend, a: Array, b: Array, dtype: DType, shift: Array = None) -> Array:
    """(a - shift) @ b in `dtype`. Any cast or shift of a is done a block at a time."""
    wide = _product_dtype(backend, dtype)
    b = backend.cast(b, wide)
    if a.dtype == wide and shift is None:
        return backend.cast(a @ b, dtype)
    blocks = []
    for rows in row_runs(backend, a, max(a.shape[-1], b.shape[-1])):
        block = backend.cast(a[..., rows, :], wide)
        block = block if shift is None else block - backend.cast(shift, wide)
        blocks.append(backend.cast(block @ b, dtype))
    return blocks[0] if len(blocks) == 1 else backend.xp.concat(blocks, axis=-2)


def multiply_adjoint(backend: Backend, a: Array, b: Array, dtype: DType) -> Array:
    """aᴴ @ b in `dtype`."""
    wide = _product_dtype(backend, dtype)
    runs = [slice(None)] if a.dtype == wide else row_runs(backend, a, a.shape[-1])
    parts = (
        backend.adjoint(backend.cast(b[..., rows, :], wide)) @ backend.cast(a[..., rows, :], wide)
        for rows in runs
    )
    return backend.cast(backend.adjoint(sum(parts)), dtype)
