"""The transpose of a centred wide matrix, made a block at a time as it is read."""

from collections.abc import Callable
from dataclasses import dataclass

from ..backends import ALL, Array, Backend, DType


@dataclass(frozen=True)
class CentredView:
    """Stands for the (B, n, m) array [constant, data - mean]ᵀ, with zeros for the absent rows.

    The mean is in working precision, so each difference is rounded only once. Any part but the
    data may be None; the constant and the mean go together.
    """

    backend: Backend
    data: Array
    mean: Array
    constant: Array
    absent: Array

    @property
    def shape(self) -> tuple[int, int, int]:
        parts = self.data, self.mean, self.constant, self.absent
        batch = max(part.shape[0] for part in parts if part is not None)
        return batch, self.data.shape[2] + (self.mean is not None), self.data.shape[1]

    @property
    def dtype(self) -> DType:
        return self.backend.floating(double=True)

    def block(self, rows: slice, pick: Callable[[Array], Array], dtype: DType) -> Array:
        """Some consecutive rows of the members that `pick` chooses."""
        backend, (low, high, _) = self.backend, rows.indices(self.shape[1])
        if self.mean is None:
            block = backend.cast(pick(self.data[:, :, low:high]), dtype)
            return backend.xp.where(pick(self.absent), 0.0, block).mT
        own = slice(max(low - 1, 0), high - 1)
        data, mean = pick(self.data[:, :, own]), pick(self.mean[:, :, own])
        block = backend.load(data, dtype, mean, ones=low == 0)
        if low == 0:
            constant = backend.cast(pick(self.constant), dtype)
            block = backend.assign(block, (ALL, ALL, slice(0, 1)), constant)
        return (block if self.absent is None else backend.overwrite(block, pick(self.absent), 0)).mT
