"""Fit a linear model by QR, the pseudo-inverse and Cholesky, on the best device at hand."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

import anysolve


def best_device():
    """A name for it, and a function that moves a NumPy array there."""
    if find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return f"torch on {torch.cuda.get_device_name()}", lambda x: torch.from_numpy(x).cuda()
    if find_spec("cupy"):
        import cupy

        if cupy.cuda.is_available():
            return "CuPy on the GPU", cupy.asarray
    return "NumPy on the CPU", np.asarray


rows = np.loadtxt(Path(__file__).parents[1] / "data" / "synthetic_train_200.txt", delimiter=",")
print(f"The first of {len(rows)} rows (five predictors, then the target):\n{rows[:3]}\n")

name, move = best_device()
X, y = move(rows[:, :5]), move(rows[:, 5])
print(f"Fitting with {name}")
for method in ("qr", "pinv", "cholesky"):
    model = anysolve.fit(X, y, method=method)
    weights = " ".join(f"{weight:.4f}" for weight in model.coef.tolist())
    error = float(((model.predict(X) - y) ** 2).mean())
    bias = float(model.intercept)
    print(f"{method:>8}: weights {weights}, bias {bias:.4f}, mean squared error {error:.6f}")
