"""A regression on CuPy arrays, which stays on the GPU. Without one it runs on NumPy."""

from importlib import import_module
from importlib.util import find_spec

import anysolve

on_gpu = find_spec("cupy") and import_module("cupy").cuda.is_available()
xp = import_module("cupy" if on_gpu else "numpy")

rng = xp.random.default_rng(0)
X = rng.standard_normal((500_000, 4), dtype=xp.float32)
y = 3 + X @ xp.asarray([1, -2, 0.5, 0], xp.float32) + rng.standard_normal(500_000, dtype=xp.float32)

model = anysolve.fit(X, y)
print(f"The coefficients are {xp.__name__} {model.coef.dtype} values on {model.coef.device}\n")
print(model.summary())
