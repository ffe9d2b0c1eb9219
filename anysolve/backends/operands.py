"""A block of rows as the operand of several products."""

from functools import cached_property
from typing import Any

Array = Any

#: Clears the 13 bits of a float32 that TF32 drops.
_TF32_BITS = -(1 << 13)
#: Up to this many vectors, one matrix-vector product each reads less than a split does.
_UNSPLIT_VECTORS = 4
#: With this many columns for each vector, a product takes the time of reading A.
_COLUMNS_A_VECTOR = 8


class Operand:
    """A (B, m, n) block A. Its products have the precision of its dtype."""

    def __init__(self, backend: Any, rows: Array) -> None:
        self.backend, self.rows = backend, rows

    def gram(self) -> Array:
        """AᴴA."""
        return self.backend.gram(self.rows)

    def cross(self, b: Array) -> Array:
        """Aᴴb."""
        return self.backend.cross(self.rows, b)

    def times(self, x: Array) -> Array:
        """Ax."""
        return self.backend.matmul(self.rows, x)


class BorderedOperand(Operand):
    """[1, A], without storing the ones."""

    def __init__(self, inner: Operand) -> None:
        self.backend, self.inner = inner.backend, inner

    def cross(self, b: Array) -> Array:
        return self.backend.xp.concat([self.backend.sum(b), self.inner.cross(b)], axis=1)

    def times(self, x: Array) -> Array:
        product = self.inner.times(x[:, 1:, :])
        product += x[:, :1, :]
        return product


class SplitOperand(Operand):
    """A real float32 block, for a back end whose products round their operands to TF32.

    That setting is the whole process's, so it stays. With A = high + low, where TF32 holds `high`
    exactly, three rounded products lose only low·low. Matrix-vector products are not rounded.
    Its `backend` is the `unsplit` one, which has an `add_product`.
    """

    def _split(self, x: Array, *, nearest: bool = False) -> tuple[Array, Array]:
        """Rounding takes one more pass. Done to one operand, it leaves low·low without a bias."""
        bits = x.view(self.backend.xp.int32)
        high = ((bits - _TF32_BITS // 2 if nearest else bits) & _TF32_BITS).view(x.dtype)
        return high, x - high

    @cached_property
    def _parts(self) -> tuple[Array, Array]:
        return self._split(self.rows)

    def _in_two(self, multiply: Any, other: Array) -> Array:
        """For a narrow operand, whose two parts side by side save one read of A's."""
        (high, low), parts, k = self._parts, self._split(other, nearest=True), other.shape[-1]
        both = multiply(high, self.backend.xp.concat(parts, axis=-1))
        return multiply(low, parts[0]) + both[..., k:] + both[..., :k]

    def _is_narrow(self, other: Array) -> bool:
        return bool(_COLUMNS_A_VECTOR * other.shape[-1] <= self.rows.shape[-1])

    def gram(self) -> Array:
        high, low = self._parts
        mixed = self.backend.cross(high, low)
        return self.backend.gram(high) + (mixed + mixed.mT)

    def cross(self, b: Array) -> Array:
        if b.shape[2] == 1 and "_parts" not in vars(self):  # a third copy would not fit the block
            # A matrix-vector product may add all m terms one after another. A reduction does not.
            return self.backend.sum(self.rows * b).mT
        cross = self.backend.cross
        if self._is_narrow(b):
            return self._in_two(cross, b)
        (high, low), (b_high, b_low) = self._parts, self._split(b, nearest=True)
        return cross(low, b_high) + cross(high, b_low) + cross(high, b_high)

    def times(self, x: Array) -> Array:
        if 0 < x.shape[2] <= _UNSPLIT_VECTORS and max(self.rows.shape[0], x.shape[0]) == 1:
            products = [self.rows[0] @ x[0, :, j] for j in range(x.shape[2])]
            return self.backend.xp.stack(products, axis=1)[None]
        if self._is_narrow(x):
            return self._in_two(self.backend.matmul, x)
        (high, low), (x_high, x_low) = self._parts, self._split(x, nearest=True)
        product = self.backend.add_product(low @ x_high, high, x_low)
        return self.backend.add_product(product, high, x_high)
