"""A block of rows as the operand of several products."""

from typing import Any

type Array = Any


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
    """[1, A], without storing the ones."""

    def __init__(self, inner: Operand) -> None:
        self.backend, self.inner = inner.backend, inner

    def cross(self, b: Array) -> Array:
        backend, crossed = self.backend, self.inner.cross(b)
        return backend.xp.concat([backend.cast(backend.sum(b), crossed.dtype), crossed], axis=1)

    def times(self, x: Array, offset: Array = None) -> Array:
        first = x[:, :1, :]
        return self.inner.times(x[:, 1:, :], first if offset is None else first + offset)
