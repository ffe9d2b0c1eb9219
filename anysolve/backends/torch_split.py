"""Float32 products while torch rounds their operands to TF32.

That setting is the whole process's, so it stays. With A = high + low, where TF32 holds `high`
exactly, high·high + high·low + low·high loses only low·low. Matrix-vector products are not rounded.
"""

from functools import cached_property
from typing import Any

import torch

from .base import HALVED_GRAM, Array
from .operands import Operand

#: Clears the 13 bits of a float32 that TF32 drops.
_TF32_BITS = -(1 << 13)
#: Up to this many vectors, one matrix-vector product each reads less than a split does.
_UNSPLIT_VECTORS = 4
#: With this many columns for each vector, a product takes the time of reading A.
_COLUMNS_A_VECTOR = 8


def _halves(parts: Array) -> tuple[Array, Array]:
    width = parts.shape[-1] // 2
    return parts[..., :width], parts[..., width:]


def _split(x: Array, *, nearest: bool = False) -> Array:
    """[low, high], side by side, so that one product can take both.

    `nearest` takes one more pass. Done to one operand, it leaves low·low without a bias.
    """
    parts = x.new_empty((*x.shape[:-1], 2 * x.shape[-1]))
    (low, high), bits = _halves(parts), x.view(torch.int32)
    bits = bits - _TF32_BITS // 2 if nearest else bits
    torch.bitwise_and(bits, _TF32_BITS, out=high.view(torch.int32))
    torch.sub(x, high, out=low)
    return parts


def _add_product(total: Array, a: Array, b: Array) -> Array:
    """total += a @ b, without the temporary."""
    if total.ndim != 3:
        return total.add_(a @ b)
    return total.baddbmm_(a.expand(len(total), -1, -1), b.expand(len(total), -1, -1))


class SplitOperand(Operand):
    """A real float32 block, with the `unsplit` back end. Rows `from_half` have no low part."""

    def __init__(self, backend: Any, rows: Array, *, from_half: bool = False) -> None:
        super().__init__(backend, rows)
        self.from_half = from_half

    @cached_property
    def _parts(self) -> Array:
        return self.rows if self.from_half else _split(self.rows)

    @property
    def _high(self) -> Array:
        return self.rows if self.from_half else _halves(self._parts)[1]

    def _for_each_part(self, x: Array) -> Array:
        return x if self.from_half else torch.cat([x, x], dim=-2)

    def gram(self) -> Array:
        backend, n = self.backend, self.rows.shape[2]
        if self.from_half:
            return backend.gram(self.rows)
        (low, high), run = _halves(self._parts), backend.run_length(n, self.rows.dtype)
        if n < HALVED_GRAM:
            mixed, gram = _halves(backend.cross(high, self._parts, run))
        else:
            mixed, gram = backend.cross(high, low), backend.gram(high)
        return gram + (mixed + mixed.mT)

    def cross(self, b: Array) -> Array:
        backend = self.backend
        if b.shape[2] == 1 and not self.from_half and "_parts" not in vars(self):
            # A matrix-vector product may add all m terms one after another. A reduction does not.
            return backend.sum(self.rows * b).mT
        parts = _split(b, nearest=not self.from_half)
        total = torch.add(*_halves(backend.cross_sums(self._high, parts)))
        if self.from_half:
            return total
        return total + backend.cross_sums(_halves(self._parts)[0], _halves(parts)[1])

    def times(self, x: Array, offset: Array = None) -> Array:
        k = x.shape[-1]
        if 0 < k <= _UNSPLIT_VECTORS and max(self.rows.shape[0], x.shape[0]) == 1:
            products = [self.rows[0] @ x[0, :, j] for j in range(k)]
            product = (torch.stack(products, dim=1) if k > 1 else products[0][:, None])[None]
        elif _COLUMNS_A_VECTOR * k <= self.rows.shape[-1]:  # one product, with low·low too
            product = torch.add(*_halves(self._parts @ self._for_each_part(_split(x))))
        else:
            x_low, x_high = _halves(_split(x, nearest=not self.from_half))
            product = self.backend.affine(self._high, x_low, offset)
            return _add_product(product, self._parts, self._for_each_part(x_high))
        return product if offset is None else product.add_(offset)
