"""Cholesky, triangular substitution and Householder QR in plain array operations.

Each loops over columns and is vectorised over the batch. None branches on a value or writes in
place, so they run on any library without a host sync.
"""

from typing import Any

type Array = Any


def conjugate(xp: Any, x: Array) -> Array:
    return xp.conj(x) if xp.isdtype(x.dtype, "complex floating") else x


def _batch_last(xp: Any, x: Array) -> Array:
    """(B, p, q) to (p, q, B), packed, so that every operation runs along the long axis."""
    moved = xp.permute_dims(x, (1, 2, 0))
    return xp.reshape(xp.reshape(moved, (-1,)), moved.shape)


def cholesky(xp: Any, S: Array) -> Array:
    """Lower factors of (B, n, n). A member that is not positive definite holds NaN."""
    trailing = _batch_last(xp, S)
    blank = xp.zeros_like(trailing[:, 0, :])
    columns = []
    for j in range(S.shape[-1]):
        pivot = xp.real(trailing[0, 0, :])
        root = xp.sqrt(xp.where(pivot > 0, pivot, xp.full_like(pivot, xp.nan)))
        column = trailing[:, 0, :] / root
        columns.append(xp.concat([blank[:j, :], column], axis=0))
        below = column[1:, :]
        trailing = trailing[1:, 1:, :] - below[:, None, :] * conjugate(xp, below)[None, :, :]
    return xp.permute_dims(xp.stack(columns, axis=1), (2, 0, 1))


def solve_triangular(xp: Any, T: Array, b: Array, *, lower: bool) -> Array:
    """Solve (B, n, n) against (B, n, k) by substitution, reading one triangle."""
    if not lower:
        reversed_T = xp.flip(T, axis=(1, 2))
        return xp.flip(solve_triangular(xp, reversed_T, xp.flip(b, axis=1), lower=True), axis=1)
    T, pending = _batch_last(xp, T), _batch_last(xp, b)
    rows = []
    for j in range(T.shape[0]):
        rows.append(pending[0, :, :] / T[j, j, :])
        pending = pending[1:, :, :] - T[j + 1 :, j : j + 1, :] * rows[-1][None, :, :]
    return xp.permute_dims(xp.stack(rows, axis=0), (2, 0, 1))


def invert_lower(xp: Any, L: Array) -> Array:
    """The inverse of each (n, n) member, by substitution that skips the zeros."""
    L = xp.permute_dims(L, (1, 2, 0))
    n, blank = L.shape[0], xp.zeros_like(L[:, 0, :])
    pending, rows = L[:, :0, :], []
    for j in range(n):
        row = xp.concat([pending[0, :, :], blank[:1, :] + 1], axis=0) / L[j, j, :]
        rows.append(xp.concat([row, blank[j + 1 :, :]], axis=0))
        pending = xp.concat([pending[1:, :, :], blank[j + 1 :, None, :]], axis=1)
        pending -= L[j + 1 :, j : j + 1, :] * row[None, :, :]
    return xp.permute_dims(xp.stack(rows, axis=0), (2, 0, 1))


def _reflector(xp: Any, column: Array) -> Array:
    """The v, of squared length 2 or 0, for which I - v vᴴ clears a (B, m, 1) column."""
    largest = xp.max(xp.abs(column), axis=1, keepdims=True)
    one = xp.ones_like(largest)
    column = column / xp.where(largest > 0, largest, one)  # so that squares cannot overflow
    length = xp.sqrt(xp.sum(xp.abs(column) ** 2, axis=1, keepdims=True))
    head = column[:, :1, :]
    size = xp.abs(head)
    phase = xp.where(size > 0, head / xp.where(size > 0, size, one), xp.ones_like(head))
    # Adding, not subtracting, the length avoids cancellation in the first entry.
    v = xp.concat([head + phase * length, column[:, 1:, :]], axis=1)
    return v / xp.sqrt(xp.where(largest > 0, length * (length + size), one))


def _reflect(xp: Any, v: Array, x: Array) -> Array:
    # Not a matrix product, for which GPU libraries would first pack the slice x.
    return x - v * xp.sum(conjugate(xp, v) * x, axis=1, keepdims=True)


def householder(xp: Any, A: Array) -> tuple[list[Array], Array]:
    """The reflectors and the (B, min(m, n), n) triangle of a (B, m, n) matrix."""
    blank = xp.zeros_like(A[:, :1, :])
    reflectors, rows = [], []
    for j in range(min(A.shape[1:])):
        reflectors.append(_reflector(xp, A[:, :, :1]))
        A = _reflect(xp, reflectors[-1], A)
        rows.append(xp.concat([blank[:, :, :j], A[:, :1, :]], axis=2))
        A = A[:, 1:, 1:]
    return reflectors, xp.concat(rows, axis=1)


def orthonormal_factor(xp: Any, reflectors: list[Array], identity: Array) -> Array:
    """Apply the reflectors to the leading columns of the (m, p) identity, giving the thin Q."""
    Q = xp.broadcast_to(identity, (reflectors[0].shape[0], *identity.shape))
    for j, v in reversed(list(enumerate(reflectors))):
        Q = xp.concat([Q[:, :j, :], _reflect(xp, v, Q[:, j:, :])], axis=1)
    return Q
