"""Norms and scalings of the small matrices that summarise a problem."""

from functools import cache

from ..backends import Array, Backend, DType
from .batching import spread

#: Up to this many columns, forming MᴴM costs less than the calls of a power iteration.
_FEW_COLUMNS = 64
#: From this many, a scaled copy of the matrix costs more than the calls that scale the vectors.
_MANY_COLUMNS = 1024


@cache
def tiniest(backend: Backend, dtype: DType) -> float:
    return float(backend.xp.finfo(dtype).smallest_normal)


def or_one(backend: Backend, x: Array) -> Array:
    """x, with 1 in place of what is zero or negative: a safe divisor for lengths."""
    return backend.or_one(x)


def power_of_two(backend: Backend, size: Array) -> Array:
    """The least power of two not under `size`, and 1 for zero or NaN.

    Found by rounding alone, because a library's `pow` need not be exact.
    """
    xp = backend.xp
    eps, tiny = backend.eps(size.dtype), tiniest(backend, size.dtype)
    size, huge = backend.where(size > 0, size, 1.0), eps / tiny / 4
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


def diagonal_matrix(backend: Backend, entries: Array, dtype: DType) -> Array:
    """(B, n, n) from (B, n, 1)."""
    return backend.cast(entries, dtype) * backend.eye(entries.shape[1], dtype)


def probe(backend: Backend, n: int, dtype: DType, count: int = 4) -> Array:
    """A few fixed, unstructured vectors, made on the device, that start a power iteration."""
    xp = backend.xp
    steps = xp.arange(1, count * n + 1, dtype=backend.floating(double=True), device=backend.device)
    return backend.cast(xp.reshape(xp.sin(steps * steps), (1, n, count)), dtype)


def start_for(backend: Backend, M: Array) -> Array:
    """What `two_norm` starts from, for several matrices like this one to share; or None."""
    return None if M.shape[2] <= _FEW_COLUMNS else probe(backend, M.shape[2], M.dtype)


def two_norm(backend: Backend, M: Array, start: Array = None, scales: Array = None) -> Array:
    """A lower estimate of ‖M‖₂, as a scalar. It is within a factor of about 2.

    The rows of M count as multiplied by the (B, n, 1) `scales`.
    """
    if scales is not None and M.shape[2] < _MANY_COLUMNS:
        M, scales = scales * M, None
    if M.shape[2] <= _FEW_COLUMNS:  # Σσ⁴ / Σσ², a mean of σ² that leans to the largest
        return backend.frobenius(backend.adjoint(M) @ M) / backend.frobenius(M)

    def scaled(x: Array) -> Array:
        return x if scales is None else scales * x

    image = scaled(M @ (start_for(backend, M) if start is None else start))
    if not backend.has_float64:  # the next two products would overflow
        image = image / backend.frobenius(image)
    back = backend.adjoint(M) @ scaled(image)
    return backend.frobenius(scaled(M @ back)) / backend.frobenius(back)


def two_norms(
    backend: Backend, start: Array, first: tuple[Array, Array], second: tuple[Array, Array]
) -> tuple[Array, Array]:
    """`two_norm` of two (M, scales). A card takes both in one batch, unless they are large."""
    count = max(x.shape[0] for x in (*first, *second) if x is not None)
    if not backend.accelerated or count * first[0].shape[2] ** 2 >= _MANY_COLUMNS**2:
        one, other = (two_norm(backend, M, start, D) for M, D in (first, second))
        return one, other
    pair = [spread(backend, M if D is None else D * M, count) for M, D in (first, second)]
    both = two_norm(backend, backend.xp.concat(pair, axis=0), start)
    return both[:count, ...], both[count:, ...]


def root_norm(backend: Backend, S: Array, lengths: Array, start: Array = None) -> Array:
    """The same estimate for the columns of M divided by their lengths, from S = MᴴM."""
    divisors = backend.or_one(lengths)
    scaled = S / divisors
    scaled /= divisors.mT
    if S.shape[2] <= _FEW_COLUMNS:
        return backend.frobenius(scaled) / S.shape[2] ** 0.5
    return two_norm(backend, scaled, start) ** 0.5
