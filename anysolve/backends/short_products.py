"""Long products and QR as stacks of short ones, which OpenBLAS runs on the calling thread.

The limits are where OpenBLAS 0.3.30 starts its own threads. Passing one costs speed alone.
"""

import numpy as np

from . import blas
from .base import Array

#: Multiply-adds in one product.
_MOST_TERMS = {"f": 400_000, "c": 32_000}
_LONGEST_DOT = 10_000
#: Entries of a matrix whose Householder updates, of rank one, stay on one thread.
_MOST_PANEL_ENTRIES = {"f": 8192, "c": 4096}
#: Shorter pieces spend their time in calls.
_LEAST_LENGTH = 8
#: Longer ones gain nothing, and leave so few outputs that matmul keeps the interpreter lock.
_MOST_LENGTH = 512
#: Measured: pieces this long give a Gram matrix 1.2 to 2 times as fast, from this many rows; with
#: small-matrix kernels up to this many columns (column-major, row-major), and otherwise this many.
_GRAM_LENGTH, _LEAST_GRAM_ROWS, _WIDEST_GRAM, _NARROW = 128, 4096, (24, 52), 6


def is_long(a: Array, b: Array) -> bool:
    return bool(a.shape[-2] * a.shape[-1] * b.shape[-1] > _MOST_TERMS.get(a.dtype.kind, np.inf))


def stay_on_one_thread(elements: int, columns: int) -> bool:
    """Whether the real products with a matrix of this size are all short, its dot products too."""
    return elements * columns <= _MOST_TERMS["f"] and elements < _LONGEST_DOT * columns


def _pieces(x: Array, length: int) -> tuple[Array, Array]:
    """Views of the rows: a stack of pieces of this length, and the rows left over."""
    *batch, rows, columns = x.shape
    count = rows // length
    stack = x[..., : count * length, :].reshape(*batch, count, length, columns)
    return stack, x[..., count * length :, :]


def matmul(a: Array, b: Array) -> Array:
    """a @ b for a long product, cut along the longest of its three dimensions."""
    (rows, inner), columns = a.shape[-2:], b.shape[-1]
    least, middle, _ = sorted([rows, inner, columns])
    length = min(_MOST_TERMS[a.dtype.kind] // (least * middle), _MOST_LENGTH)
    if length < _LEAST_LENGTH:
        return a @ b
    if inner >= max(rows, columns):
        (a_stack, a_rest), (b_stack, b_rest) = _pieces(a.mT, length), _pieces(b, length)
        return np.add.reduce(a_stack.mT @ b_stack, -3) + a_rest.mT @ b_rest
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = product = np.empty((*batch, rows, columns), np.result_type(a, b))
    if columns > rows:
        a, b, out = b.mT, a.mT, product.mT
    (a_stack, a_rest), (out_stack, out_rest) = _pieces(a, length), _pieces(out, length)
    np.matmul(a_stack, b[..., None, :, :], out=out_stack)
    np.matmul(a_rest, b, out=out_rest)
    return product


def suits_gram(a: Array) -> bool:
    """Whether `gram` is faster than BLAS's symmetric product, which packs its operand twice."""
    members, rows, columns = a.shape
    if members > 1 or rows < _LEAST_GRAM_ROWS or a.dtype.kind != "f":
        return False
    row_major = a.strides[2] == a.itemsize
    return bool(2 < columns <= (_WIDEST_GRAM[row_major] if blas.has_small_kernels() else _NARROW))


def gram(a: Array) -> Array:
    """aᵀa for a (1, m, n) array, from general products of a few rows each.

    They leave out the last row of the result, or NumPy would choose the symmetric product again.
    """
    stack, rest = _pieces(a[0], _GRAM_LENGTH)
    product, last = np.empty((1, a.shape[2], a.shape[2]), a.dtype), stack[:, :, -1]
    product[0, :-1] = np.add.reduce(stack[:, :, :-1].mT @ stack, 0)
    product[0, -1, :-1], product[0, -1, -1] = product[0, :-1, -1], np.vecdot(last, last).sum()
    return product + rest.T @ rest


def fewer_rows(A: Array) -> Array:
    """A matrix with the R of A, in which panels of rows have given way to their triangles."""
    columns = max(A.shape[-1], 1)
    height = _MOST_PANEL_ENTRIES[A.dtype.kind] // columns
    while A.shape[-2] > height >= 3 * columns:  # flatter panels would remove too few rows
        panels, rest = _pieces(A, height)
        triangles: Array = np.linalg.qr(panels, mode="r")
        A = np.concatenate([triangles.reshape(*A.shape[:-2], -1, columns), rest], axis=-2)
    return A
