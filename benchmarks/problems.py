"""Random problems for timing."""

import numpy as np

rng = np.random.default_rng(0)


def noisy(shape, dtype=float, cond=1, targets=(), offset=0.0):
    """Gaussian columns, mixed to this condition number, and targets with 10% noise."""
    n = shape[-1]
    A = rng.standard_normal(shape, dtype=dtype)
    if cond > 1:
        left, right = (np.linalg.qr(rng.standard_normal((n, n)))[0] for _ in range(2))
        A = A @ ((left * np.geomspace(1, 1 / cond, n)) @ right).astype(dtype)
    b = A @ rng.standard_normal((*shape[:-2], n, *(targets or (1,))), dtype=dtype)
    b += 0.1 * b.std() * rng.standard_normal(b.shape, dtype=dtype)
    if offset:
        A += (offset * rng.uniform(0.5, 1.5, n)).astype(dtype)
    return A, b if targets else np.ascontiguousarray(b[..., 0])


def reference(A, b):
    """The normal equations in float64 with a refinement step, which is exact enough for these."""
    A = A.astype(float, copy=False)
    b = b.astype(float).reshape(*A.shape[:-1], -1)
    gram = A.mT @ A
    x = np.linalg.solve(gram, A.mT @ b)
    return x + np.linalg.solve(gram, A.mT @ (b - A @ x))


def tolerance(dtype):
    return 1e-6 if dtype == np.float32 else 1e-10


def label(shape, dtype=float, *notes):
    size = " × ".join(f"{each:,}" for each in shape)
    return ", ".join([f"{np.dtype(dtype).name} {size}", *filter(None, notes)])
