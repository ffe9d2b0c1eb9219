"""The columns of a data frame, seen as a NumPy matrix without copying them into one."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class ColumnStack:
    """Supports just what the row-block operator does: add a batch axis, and take some rows."""

    def __init__(
        self, columns: Sequence[np.ndarray], rows: int, batch: tuple[int, ...] = ()
    ) -> None:
        self.columns = columns
        self.shape = (*batch, rows, len(columns))
        self.ndim = len(self.shape)
        # Only floating columns decide the precision.
        floating = {column.dtype for column in columns if column.dtype.kind == "f"}
        self.dtype = np.result_type(*floating, np.float32) if floating else np.dtype(float)
        if any(column.dtype.kind in "iu" and column.itemsize > 2 for column in columns):
            self.dtype = np.dtype(float)  # float32 would round them

    def _rows(self, rows: slice) -> np.ndarray:
        height = len(range(*rows.indices(self.shape[-2])))
        block = np.empty((len(self.columns), height), self.dtype)
        if self.columns:
            np.concatenate([column[rows] for column in self.columns], out=block.reshape(-1))
        return block.T

    def __getitem__(self, index: tuple[Any, ...]) -> Any:
        if index[0] is None:
            return ColumnStack(self.columns, self.shape[-2], (1,))
        return self._rows(index[1])[None]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._rows(slice(None)), dtype).reshape(self.shape)
