"""Arithmetic on the small matrices that summarise a problem."""

from functools import cache

from ..backends import Array, Backend, DType


@cache
def epsilon(backend: Backend, dtype: DType) -> float:
    return float(backend.xp.finfo(dtype).eps)


@cache
def tiniest(backend: Backend, dtype: DType) -> float:
    return float(backend.xp.finfo(dtype).smallest_normal)


def input_rounding(backend: Backend, dtype: DType) -> float:
    """The spacing of an input's floats. Integers count as double, and half precision as single."""
    kind, bits = backend.describe(dtype)
    return epsilon(backend, backend.floating(double=kind == "exact" or bits > 32))


def or_one(backend: Backend, x: Array) -> Array:
    """x where it is positive, else 1: a safe divisor for lengths."""
    return backend.xp.where(x > 0, x, 1.0)


def power_of_two(backend: Backend, size: Array) -> Array:
    """The least power of two not under `size`, and 1 for zero or NaN.

    Found by rounding alone, because a library's `pow` need not be exact.
    """
    xp = backend.xp
    eps, tiny = epsilon(backend, size.dtype), tiniest(backend, size.dtype)
    size, huge = or_one(backend, size), eps / tiny / 4
    size = xp.where(size < tiny, tiny, xp.where(size > huge, huge, size))  # CuPy's clip would sync
    raised = size * (2 / eps)
    step = (raised + size) - raised
    return xp.where(step > 0, step, size)


def lengths(backend: Backend, x: Array, axis: int = -2) -> Array:
    """Euclidean lengths along an axis, safe from overflow and underflow."""
    xp = backend.xp
    if x.shape[axis] == 0 or not backend.accelerated:  # where asking is cheap, try the plain way
        squares, least = backend.squares(x, axis), tiniest(backend, x.dtype) ** 0.5
        if x.shape[axis] == 0 or not backend.flags((squares < least) | (squares == xp.inf))[0]:
            return xp.sqrt(squares)
    largest = or_one(backend, xp.max(xp.abs(x), axis=axis, keepdims=True))
    return largest * xp.sqrt(backend.squares(x / largest, axis))


def inner(backend: Backend, a: Array, b: Array) -> Array:
    """Re aᴴb, column by column."""
    xp = backend.xp
    return xp.sum(backend.real(backend.adjoint(a).mT * b), axis=-2, keepdims=True)


def diagonal_matrix(backend: Backend, entries: Array, dtype: DType) -> Array:
    """(B, n, n) from (B, n, 1)."""
    return backend.cast(entries, dtype) * backend.eye(entries.shape[1], dtype)


def largest_eigenvalue(backend: Backend, S: Array) -> Array:
    """A close lower estimate for a Hermitian positive semidefinite matrix."""
    if S.shape[-1] > 16:
        return norm(backend, S)
    return backend.frobenius(S) / backend.figure(backend.sum(backend.diagonal(S)))


def norm(backend: Backend, M: Array) -> Array:
    """A close lower estimate of the 2-norm, by a few steps of power iteration."""
    if M.shape[-1] <= 16:
        return (backend.frobenius(backend.adjoint(M) @ M) / backend.frobenius(M)) ** 0.5
    probe = backend.probe(M.shape[-1], M.dtype)
    for side in (M, backend.adjoint(M), M):
        probe = side @ (probe / backend.frobenius(probe) ** 0.5)
    return backend.frobenius(probe) ** 0.5


def inverse_root(backend: Backend, gram: Array, keep: Array = None) -> Array:
    """Z with Z Zᴴ the inverse of the kept rows and columns of `gram`, and zero elsewhere.

    Scaling by powers of two would change no rounding error of Cholesky's, so none is needed.
    """
    if keep is None:
        return backend.inverse_root(gram)
    xp = backend.xp
    kept = keep & keep.mT
    identity = backend.eye(gram.shape[-1], gram.dtype)
    return xp.where(kept, backend.inverse_root(xp.where(kept, gram, identity)), 0.0)
