"""Copy rows into a working block. NumPy's inner loop runs along a row, which is slow if it is
short, so these arrange for long ones."""

from collections.abc import Sequence

import numpy as np

from .base import Array, DType

#: Elements in an inner loop, enough to hide the cost of starting it.
INNER_LOOP = 512
#: Up to this many columns, a transposing copy costs less than the short rows would.
_COLUMN_MAJOR = 20


def _group(rows: Array, shift: Array) -> int:
    """How many packed rows to subtract from at once; 1 where grouping them gains nothing."""
    group = INNER_LOOP // max(rows.shape[2], 1)
    alone = len(rows) == len(shift) == 1
    return group if alone and rows.shape[1] >= 8 * group > 0 and rows.flags.c_contiguous else 1


def shifted(rows: Array, shift: Array, dtype: DType, out: Array = None) -> Array:
    """rows - shift, for (B, m, c) rows."""
    if (group := _group(rows, shift)) == 1:
        return np.subtract(rows, shift, dtype=dtype, out=out)
    if rows.dtype != dtype:  # a cast of its own is faster than a buffered one
        rows = out = rows.astype(dtype)
    out = np.empty(rows.shape, dtype) if out is None else out
    count, columns = rows.shape[1:]
    whole = count - count % group
    source, grouped = (x[0, :whole].reshape(-1, group * columns) for x in (rows, out))
    np.subtract(source, shift.repeat(group, axis=1).ravel(), out=grouped)
    np.subtract(rows[:, whole:], shift, out=out[:, whole:])
    return out


def join(parts: Sequence[tuple[Array, Array]], dtype: DType, ones: bool, multiple: int) -> Array:
    """`Backend.join`, with columns of zeros up to a `multiple` of columns."""
    first, members, used = parts[0][0], 1, int(ones)
    for rows, shift in parts:
        members = max(members, len(rows), 1 if shift is None else len(shift))
        used += rows.shape[2]
    height, width, edge = first.shape[1], used + -used % multiple, int(ones)
    if width <= _COLUMN_MAJOR or first.strides[1] < first.strides[2]:
        block = np.empty((members, width, height), dtype).mT
        for rows, shift in parts:
            place = block[:, :, edge : (edge := edge + rows.shape[2])].mT
            shift = 0.0 if shift is None else shift.mT
            np.subtract(rows.mT, shift, out=place, order="C", dtype=dtype)
        shifts = None
    else:
        block, shifts = (np.empty((members, each, width), dtype) for each in (height, 1))
        shifts.fill(0)
        for rows, shift in parts:
            own = slice(edge, edge := edge + rows.shape[2])
            block[:, :, own], shifts[:, :, own] = rows, 0.0 if shift is None else shift
    if ones:
        block[:, :, 0] = 1
    for column in range(used, width):
        block[:, :, column] = 0
    pending = shifts is not None and shifts.any()
    return shifted(block, shifts, dtype, out=block) if pending else block
