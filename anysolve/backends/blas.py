"""The BLAS libraries that NumPy and SciPy call: their kernels, and their thread counts.

Counts are set through each library's own C functions. threadpoolctl lets one thread own OpenBLAS's
count and then ignores the others, and its Python code can be interrupted half way.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import NamedTuple

from threadpoolctl import threadpool_info

from .scopes import Scope, Steps

_LINKED_TO_BLAS = ("numpy.linalg._umath_linalg", "scipy.linalg.cython_blas")
#: Wheels rename OpenBLAS's functions, so that several copies can be loaded.
_OPENBLAS = [f"{start}openblas_{{}}{end}" for start in ("", "scipy_") for end in ("", "64_", "_64")]
_OTHERS = ["flexiblas_{}", "bli_thread_{}"]
_WITH_SMALL_KERNELS = b"SkylakeX", b"Cooperlake", b"SapphireRapids"  # OpenBLAS's cores for AVX-512
_USES_OPENMP = 2  # from openblas_get_parallel


class Library(NamedTuple):
    get_count: Callable[[], int]
    set_count: Callable[[int], int]
    #: Setting the count affects the calling thread alone.
    per_thread: bool = False
    #: `set_count` returns the former setting, which for MKL may be 0: follow the process's count.
    returns_former: bool = False


def _library(path: str) -> Library | None:
    """The BLAS that a shared object is or, except on Windows, is linked to."""
    shared = ctypes.CDLL(path)
    if hasattr(shared, "MKL_Set_Num_Threads_Local"):
        return Library(shared.MKL_Get_Max_Threads, shared.MKL_Set_Num_Threads_Local, True, True)
    for pattern in _OPENBLAS + _OTHERS:
        get_count, set_count, threading = (
            getattr(shared, pattern.format(name), None)
            for name in ("get_num_threads", "set_num_threads", "get_parallel")
        )
        if threading and threading() == _USES_OPENMP and hasattr(shared, "omp_set_num_threads"):
            return Library(shared.omp_get_max_threads, shared.omp_set_num_threads, True)
        if get_count and set_count:
            return Library(get_count, set_count)
    return None


@cache
def libraries() -> list[Library]:
    """Not every loaded BLAS: other packages bring their own, which may be sequential."""
    if sys.platform == "win32":  # a DLL does not show what it is linked to
        paths = [
            each["filepath"]
            for each in threadpool_info()
            if each["user_api"] == "blas"
            and each.get("threading_layer") not in ("disabled", "sequential")
        ]
    else:
        paths = [str(import_module(name).__file__) for name in _LINKED_TO_BLAS]
    return [library for library in map(_library, paths) if library is not None]


@cache
def has_small_kernels() -> bool:
    """Whether NumPy's BLAS multiplies small matrices without packing them first."""
    shared = ctypes.CDLL(str(import_module(_LINKED_TO_BLAS[0]).__file__))
    for pattern in _OPENBLAS:
        if core_name := getattr(shared, pattern.format("get_corename"), None):
            core_name.restype = ctypes.c_char_p
            return core_name() in _WITH_SMALL_KERNELS
    return False


def allowed_threads() -> int:
    """How many threads the user allows BLAS, as the calling thread sees it."""
    return max(min([library.get_count() for library in libraries()], default=1), 1)


def limited(chosen: Sequence[Library], count: int = 1) -> Steps:
    """The steps of a `Scope` in which these libraries run on `count` threads."""
    if not chosen:
        yield
        return
    library, former = chosen[0], list[int]()
    try:
        if library.returns_former:
            former.extend(map(library.set_count, [count]))  # one call: no interrupt loses it
        else:
            former.append(library.get_count())
            library.set_count(count)
        with Scope(limited(chosen[1:], count)):
            yield
    finally:
        if former:
            library.set_count(former[0])
