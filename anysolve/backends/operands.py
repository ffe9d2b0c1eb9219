"""A block of rows as the operand of several products."""

from typing import Any

Array = Any


class Operand:
    """A (B, m, n) block A. Its products have the precision of its dtype."""

    def __init__(self, backend: Any, rows: Array) -> None:
        self.backend, self.rows = backend, rows

    def gram(self) -> Array:
        """AᴴA."""
        return self.backend.gram(self.rows)

    def cross(self, b: Array) -> Array:
        """Aᴴb, perhaps in double precision."""
        return self.backend.cross_sums(self.rows, b)

    def times(self, x: Array, offset: Array = None) -> Array:
        """Ax, with a (B, 1, k) offset added to each row."""
        return self.backend.affine(self.rows, x, offset)


class BorderedOperand(Operand):
    """[1, A - shift], without storing the ones. A shift, in double precision, is taken from the
    products, which is as accurate only if it is no larger than the spread of the columns."""

    def __init__(self, backend: Any, inner: Operand, shift: Array = None) -> None:
        self.backend, self.inner, self.shift = backend, inner, shift

    def cross(self, b: Array) -> Array:
        backend, total, crossed = self.backend, self.backend.sum(b), self.inner.cross(b)
        if self.shift is not None:
            crossed = crossed - backend.adjoint(self.shift) * total
        return backend.xp.concat([backend.cast(total, crossed.dtype), crossed], axis=1)

    def times(self, x: Array, offset: Array = None) -> Array:
        backend, first, slopes = self.backend, x[:, :1, :], x[:, 1:, :]
        if self.shift is not None:
            at_origin = first - self.shift @ backend.cast(slopes, self.shift.dtype)
            first = backend.cast(at_origin, x.dtype)
        return self.inner.times(slopes, first if offset is None else first + offset)
