"""The array libraries and devices that the one suite runs on."""

import importlib
import importlib.util
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import array_api_compat as compat
import fake_cupy
import numpy as np
from threadpoolctl import threadpool_info

from anysolve.backends import backend_of

#: For each `--backend`, its configurations.
FAMILIES = {
    "numpy": ["numpy"],
    "torch": ["torch", "torch-cuda"],
    "cupy": ["cupy"],
    "jax": ["jax"],
    "strict": ["strict", "strict-float32"],
    "dpnp": ["dpnp"],
}
MODULES = {"strict": "array_api_strict"}


@dataclass
class Library:
    name: str
    xp: Any
    device: Any
    description: str
    has_float64: bool = True
    on_gpu: bool = False
    #: A stand-in exists only inside this context.
    context: Callable[[], Any] = nullcontext
    #: Of each test, where all would take too long.
    most_cases: int | None = None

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
        if self.name == "dpnp":
            return x.asnumpy()
        return np.asarray(x) if self.name in ("numpy", "jax") else np.from_dlpack(x, device="cpu")

    def computing(self):
        """The context that a public call enters, for tests of what lies below one."""
        return backend_of(self([0.0])).computing()

    def tolerance(self, dtype=float):
        """For a well-conditioned answer."""
        if not self.has_float64:
            return 2e-5
        return 1e-6 if np.finfo(dtype).bits == 32 else 1e-12


def installed(family):
    return importlib.util.find_spec(MODULES.get(family, family)) is not None


def _strict(name, device):
    xp = importlib.import_module("array_api_strict")
    description = f"array-api-strict {xp.__version__}, device {device}, on the CPU"
    if device == "no_float64":  # which takes routes of its own, and so runs every case
        return Library(name, xp, xp.Device(device), description, has_float64=False)
    return Library(name, xp, xp.Device(device), description, most_cases=4)


def _torch(name):
    import torch

    xp, version = compat.array_namespace(torch.zeros(1)), f"torch {torch.__version__}"
    if name == "torch":
        return Library(name, xp, torch.device("cpu"), f"{version} on the CPU")
    if torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.device_count() - 1)
        description = f"{version} on {torch.cuda.get_device_name(device)}"
        return Library(name, xp, device, description, on_gpu=True)
    from benchmarks.simulated_cuda import CUDA, SimulatedCuda

    description = f"{version} on a simulated RTX 4090, computed on the CPU"
    context = partial(SimulatedCuda, "RTX4090")
    return Library(name, xp, CUDA, description, context=context, most_cases=3)


def _cupy(name):
    if not installed("cupy") or not importlib.import_module("cupy").cuda.is_available():
        with fake_cupy.installed() as cupy:
            xp, device = compat.array_namespace(cupy.zeros(1)), fake_cupy.Device(fake_cupy.DATA)
        description = "a stand-in for CuPy 14.3, computed on the CPU (no CuPy or no GPU)"
        return Library(name, xp, device, description, context=fake_cupy.installed)
    import cupy

    card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    xp = compat.array_namespace(cupy.zeros(1))
    return Library(name, xp, cupy.cuda.Device(0), f"CuPy {cupy.__version__} on {card}", on_gpu=True)


def _dpnp(name):
    import dpnp

    device = dpnp.zeros(1).device
    description = f"dpnp {dpnp.__version__} on {device.sycl_device.name}"
    has_float64 = device.sycl_device.has_aspect_fp64
    return Library(name, dpnp, device, description, has_float64, most_cases=1)


def load(name):
    if name.startswith("torch"):
        return _torch(name)
    if name == "cupy":
        return _cupy(name)
    if name == "dpnp":
        return _dpnp(name)
    if name.startswith("strict"):
        return _strict(name, "CPU_DEVICE" if name == "strict" else "no_float64")
    if name == "jax":
        import jax

        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_disable_most_optimizations", True)  # compiling is most of the time
        device = jax.devices()[0]
        description = f"JAX {jax.__version__} on {device.device_kind}"
        on_gpu = device.platform != "cpu"
        return Library(name, jax.numpy, device, description, on_gpu=on_gpu, most_cases=1)
    blas = next((each["internal_api"] for each in threadpool_info()), "its own BLAS")
    return Library(name, np, "cpu", f"NumPy {np.__version__} with {blas}, on the CPU")
