"""The array libraries and devices that the one suite runs on."""

import importlib
import importlib.util
from dataclasses import dataclass
from typing import Any

import array_api_compat as compat
import numpy as np
from threadpoolctl import threadpool_info

#: For each `--backend`, its configurations.
FAMILIES = {
    "numpy": ["numpy"],
    "torch": ["torch", "torch-kernels"],
    "cupy": ["cupy"],
    "jax": ["jax"],
    "strict": ["strict", "strict-float32"],
}
MODULES = {"numpy": "numpy", "torch": "torch", "jax": "jax", "strict": "array_api_strict"}


@dataclass
class Library:
    name: str
    xp: Any
    device: Any
    description: str
    has_float64: bool = True
    on_gpu: bool = False

    def __call__(self, x, dtype=None):
        """A copy of x on this library and device."""
        if x is None:
            return None
        x = np.array(x, dtype, order="C")
        if not self.has_float64 and x.dtype in (np.float64, np.complex128):
            x = x.astype(np.float32 if x.dtype.kind == "f" else np.complex64)
        return self.xp.asarray(x, device=self.device)

    def host(self, x):
        """A result as a NumPy array, after checking that it came back where the input was."""
        assert compat.array_namespace(x) is compat.array_namespace(self([0.0]))
        assert compat.device(x) == compat.device(self([0.0]))
        if compat.is_torch_array(x):
            return x.numpy(force=True)
        if compat.is_cupy_array(x):
            return x.get()
        return np.asarray(x) if self.name in ("numpy", "jax") else np.from_dlpack(x, device="cpu")

    def tolerance(self, dtype=float):
        """For a well-conditioned answer."""
        if not self.has_float64:
            return 2e-5
        return 1e-6 if np.finfo(dtype).bits == 32 else 1e-12


def installed(family):
    return importlib.util.find_spec(MODULES.get(family, family)) is not None


def _strict(name, device, note=""):
    xp = importlib.import_module("array_api_strict")
    description = f"array-api-strict {xp.__version__}, device {device}, on the CPU{note}"
    return Library(name, xp, xp.Device(device), description, has_float64=device != "no_float64")


def _torch(name):
    import torch

    gpu = torch.cuda.is_available() and name == "torch"
    device = torch.device("cuda", torch.cuda.device_count() - 1) if gpu else torch.device("cpu")
    place = torch.cuda.get_device_name(device) if gpu else "the CPU"
    note = ", through the accelerator code path" if name == "torch-kernels" else ""
    xp = compat.array_namespace(torch.zeros(1))
    return Library(name, xp, device, f"torch {torch.__version__} on {place}{note}", on_gpu=gpu)


def _cupy(name):
    if not installed("cupy") or not importlib.import_module("cupy").cuda.is_available():
        return _strict(name, "device1", " (no CuPy or no GPU: this stands in)")
    import cupy

    card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    xp = compat.array_namespace(cupy.zeros(1))
    return Library(name, xp, cupy.cuda.Device(0), f"CuPy {cupy.__version__} on {card}", on_gpu=True)


def load(name):
    if name.startswith("torch"):
        return _torch(name)
    if name == "cupy":
        return _cupy(name)
    if name.startswith("strict"):
        return _strict(name, "CPU_DEVICE" if name == "strict" else "no_float64")
    if name == "jax":
        import jax

        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_disable_most_optimizations", True)  # compiling is most of the time
        device = jax.devices()[0]
        description = f"JAX {jax.__version__} on {device.device_kind}"
        return Library(name, jax.numpy, device, description, on_gpu=device.platform != "cpu")
    blas = next((each["internal_api"] for each in threadpool_info()), "its own BLAS")
    return Library(name, np, "cpu", f"NumPy {np.__version__} with {blas}, on the CPU")
