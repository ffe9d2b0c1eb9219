"""CuPy arrays, with cuBLAS and cuSOLVER."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import cupyx
import cupyx.scipy.linalg
import numpy as np

from .base import Array, Backend, DType

if int(cupy.__version__.partition(".")[0]) < 14:
    raise ImportError(f"anysolve needs CuPy 14 or later, but found {cupy.__version__}. Upgrade it.")


class CupyBackend(Backend):
    accelerated = True
    run_length = 4096
    has_float64 = True

    @contextmanager
    def computing(self, elements: int = 0, columns: int = 0) -> Iterator[None]:
        # CuPy allocates on the current device, and queues on that device's current stream.
        # Its own status checks would sync, and raise for a whole batch.
        with self.device, cupyx.errstate(linalg="ignore"):
            yield

    def asarray(self, values: Any, dtype: DType = None) -> Array:
        with self.device:
            return cupy.asarray(values, dtype=dtype)

    def to_numpy(self, x: Array) -> np.ndarray:
        return np.asarray(x.get())

    def single_products_are_exact(self) -> bool:
        return os.environ.get("CUPY_TF32", "0") in ("", "0")

    def cholesky(self, S: Array) -> Array:
        xp = self.xp
        L = cupy.linalg.cholesky(S[0])[None] if len(S) == 1 else cupy.linalg.cholesky(S)
        # A failed factorisation is silent, and may be finite. It does not reproduce S's diagonal.
        diagonal = self.diagonal(S)
        tolerance = 8 * (S.shape[-1] + 1) * float(xp.finfo(S.dtype).eps) * diagonal
        sound = (self.diagonal(L) > 0) & (xp.abs(self.squares(L, axis=-1) - diagonal) <= tolerance)
        return xp.where(xp.all(sound, axis=1, keepdims=True), L, xp.nan)

    def solve_triangular(self, T: Array, b: Array, *, lower: bool) -> Array:
        if len(T) == len(b) == 1:
            return cupyx.scipy.linalg.solve_triangular(T[0], b[0], lower=lower)[None]
        # The batched routine does not broadcast.
        T, b = (self.xp.broadcast_to(x, (max(len(T), len(b)), *x.shape[1:])) for x in (T, b))
        return cupyx.scipy.linalg.solve_triangular(T, b, lower=lower)

    def loops_over(self, A: Array) -> bool:
        return bool(A.shape[0] >= 8 * A.shape[2])

    def _triangle(self, A: Array) -> Array:
        return cupy.linalg.qr(A, mode="r")  # array-api-compat would unpack R's rows
