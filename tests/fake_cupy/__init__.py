"""A stand-in for CuPy 14.3 that computes on the host and fails where a card would, or would crawl.

It offers only names and keywords that CuPy has, though not all of them. There are two devices:
number 0 is current, and the data is on number 1. The arithmetic is NumPy's and LAPACK's, so this
shows nothing of cuBLAS's or cuSOLVER's own rounding.
"""

import sys
from contextlib import contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType

from . import cublas, functions, linalg
from .arrays import ndarray
from .devices import DATA, Device, Misuse

__all__ = ["DATA", "Device", "Misuse", "installed"]

_CONTENTS = {
    "cupy": functions.NAMES | {"__version__": "14.3.0", "ndarray": ndarray},
    "cupy.cuda": {"Device": Device},
    "cupy.cuda.device": {"Device": Device, "get_cublas_handle": cublas.handle},
    "cupy.cuda.runtime": {"getDeviceCount": lambda: 2},
    "cupy.fft": {},
    "cupy.linalg": linalg.NAMES,
    "cupyx": {"errstate": lambda *, linalg=None: nullcontext()},
    "cupyx.scipy": {},
    "cupyx.scipy.linalg": {"solve_triangular": linalg.solve_triangular},
    "cupy_backends": {},
    "cupy_backends.cuda": {},
    "cupy_backends.cuda.libs": {},
    "cupy_backends.cuda.libs.cublas": cublas.NAMES,
}


def _modules():
    modules = {}
    for name, contents in _CONTENTS.items():
        module = modules[name] = ModuleType(name)
        vars(module).update(contents, __spec__=ModuleSpec(name, None), __path__=[])
        parent, _, own = name.rpartition(".")
        if parent:
            setattr(modules[parent], own, module)
    return modules


_MODULES = _modules()


@contextmanager
def installed():
    """`import cupy` finds the stand-in only in here, so no other test or library detects it."""
    former = {name: sys.modules[name] for name in _MODULES if name in sys.modules}
    sys.modules.update(_MODULES)
    try:
        yield _MODULES["cupy"]
    finally:
        for name in _MODULES:
            del sys.modules[name]
        sys.modules.update(former)
