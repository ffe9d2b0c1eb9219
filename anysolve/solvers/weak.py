"""The columns of a triangle that cannot precondition later rows as the others do.

A *blank* column has no inverse. A *faint* one nearly depends on those before it, as the last output
of a LayerNorm does, so its column of Z is long and magnifies the rounding of float32 products.
"""

import math
from typing import NamedTuple

import numpy as np

from ..backends import Array, Backend, DType
from .norms import or_one, tiniest
from .precision import FEW_VECTORS

#: Past this 1/σₙ, float32's worst case κ²u is over 0.01, which would draw the accuracy warning.
FAINT_FROM = 400.0
#: Faint columns are set apart only if the others are this many times more independent.
_GAP = 4
#: Times this power of the smallest normal number, even a subnormal one has a square.
_MAGNIFYING_POWER = -0.8


class Weak(NamedTuple):
    #: (B, n, 1): 1 for a blank column, else 0. None if there is none.
    blank: Array = None
    #: The faint columns of any member, on the host and on the device; (1, n, 1), the others.
    faint: tuple[int, ...] = ()
    places: Array = None
    strong: Array = None

    def with_faint(self, backend: Backend, faint: tuple[int, ...], n: int) -> "Weak":
        places = backend.asarray(faint, backend.index_dtype)
        strong = backend.xp.all(backend.arange(n)[None, :, None] != places, axis=2, keepdims=True)
        return self._replace(faint=faint, places=places, strong=strong)

    def pinned(self, backend: Backend, S: Array) -> Array:
        """A square matrix, with ones on the diagonal for the blank columns."""
        return S if self.blank is None else backend.plus_diagonal(S, self.blank)

    def filled(self, lengths: Array) -> Array:
        """Likewise for (B, n, 1)."""
        return lengths if self.blank is None else lengths + self.blank

    def cleared(self, rows: Array) -> Array:
        """With zeros in the rows of the blank columns."""
        return rows if self.blank is None else rows * (1 - self.blank)

    def inverse(self, backend: Backend, R: Array) -> Array:
        """Z, in which no later column leans on a faint one. RZ is nearly orthonormal as long as
        what sets a faint column apart is noise."""
        if self.faint:
            R = backend.where(self.strong | (backend.eye(R.shape[1], R.dtype) > 0), R, 0.0)
        return backend.invert_upper(self.pinned(backend, R))

    def alert(self, backend: Backend, inverse: Array, dtype: DType) -> Array:
        """Z for products in `dtype`, in which any value of a blank column shows in the squares."""
        if self.blank is None:
            return inverse
        return inverse * (1 + self.blank.mT * tiniest(backend, dtype) ** _MAGNIFYING_POWER)


def independence(backend: Backend, diagonal: Array, lengths: Array) -> Array:
    """(B, n, 1): from R's diagonal, the share of each column that earlier ones do not explain."""
    return backend.where(lengths > 0, abs(diagonal) / or_one(backend, lengths), 1.0)


def faint_columns(shares: np.ndarray) -> tuple[int, ...]:
    """A few whose `independence` is far under that of the others, if there are such.

    A null vector that is spread over all n columns gives the last of them a share of √n·σₙ.
    """
    least = shares.min(axis=0)[:, 0]
    order = np.argsort(least)[: FEW_VECTORS + 1]
    low, high = least[order[:-1]], least[order[1:]]
    apart = (high > _GAP * low) & (low < math.sqrt(len(least)) / FAINT_FROM)
    return tuple(order[: np.flatnonzero(apart).max(initial=-1) + 1].tolist())
