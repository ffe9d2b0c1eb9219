"""Extra-precise sums and products, from `+`, `-`, `*` and `@` alone.

A value is a pair (high, low) whose sum is meant exactly. For matrix products each operand is cut
into slices on a common grid, short enough that their products carry no rounding in any order of
summation (Ozaki, Ogita, Oishi and Rump, 2012).
"""

import math

from ..backends import Array, Backend
from .norms import power_of_two

type Pair = tuple[Array, Array]
type Slices = tuple[Array, Array, Array]


def two_sum(a: Array, b: Array) -> Pair:
    """a + b and its rounding error."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def add(left: Pair, right: Pair) -> Pair:
    high, low = two_sum(left[0], right[0])
    return two_sum(high, low + (left[1] + right[1]))


def _half_bits(backend: Backend, x: Array) -> int:
    return round(-math.log2(backend.eps(x.dtype))) // 2


def _halves(backend: Backend, x: Array) -> Pair:
    raised = x * (2.0 ** (_half_bits(backend, x) + 1) + 1)
    high = raised - (raised - x)
    return high, x - high


def scale(backend: Backend, factor: Array, value: Pair) -> Pair:
    """A real factor times a pair."""
    (a, b), (c, d) = _halves(backend, factor), _halves(backend, value[0])
    product = factor * value[0]
    return product, (((a * c - product) + a * d + b * c) + b * d) + factor * value[1]


def cut(backend: Backend, x: Array, reach: float) -> Slices:
    """Cut entries no larger than 1 into two short slices and a remainder.

    `reach` bounds the 1-norm of the other operand's slice along the summed axis: the second
    slice is coarser by that much, so that its products stay exact.
    """
    grid = 2.0 ** -_half_bits(backend, x)
    slices = []
    for step in (grid, grid * grid * 2.0 ** math.ceil(math.log2(reach))):
        # Adding this pushes the bits below `step` off the end of the significand.
        offset: complex = 1.5 * step / backend.eps(x.dtype)
        offset = offset * (1 + 1j) if backend.is_complex(x.dtype) else offset
        short = x + offset
        short -= offset
        slices.append(short)
        x = x - short
    return slices[0], slices[1], x


def product(backend: Backend, left: Slices, right: Pair, reach: float, row_length: float) -> Pair:
    """left @ right, where the rows of `left` are no longer than `row_length`."""
    xp, k = backend.xp, right[0].shape[-1]
    size = power_of_two(backend, row_length * xp.sqrt(backend.squares(right[0])))
    whole = right[0] / size
    first, second, rest = cut(backend, whole, reach)
    rest = rest + right[1] / size
    by_first = backend.matmul(left[0], xp.concat([first, second, rest], axis=-1))
    by_second = backend.matmul(left[1], xp.concat([first, second + rest], axis=-1))
    high, low = two_sum(by_first[..., :k], by_first[..., k : 2 * k] + by_second[..., :k])
    low = low + (by_first[..., 2 * k :] + by_second[..., k:] + backend.matmul(left[2], whole))
    return high * size, low * size


def small_product(backend: Backend, left: Array, right: Pair) -> Pair:
    """A (B, 1, n) row times a pair, accurate however the entries are scaled."""
    xp = backend.xp
    size = power_of_two(backend, xp.abs(left))
    reach = max(left.shape[-1], 1)
    present = xp.where(left != 0, size, 0.0).mT
    scaled = right[0] * present, right[1] * present
    return product(backend, cut(backend, left / size, reach), scaled, reach, math.sqrt(reach))
