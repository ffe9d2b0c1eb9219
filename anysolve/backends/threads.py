"""Share row blocks among threads, each running a single-threaded BLAS.

BLAS runs a skinny product on one core, and its idle threads spin against ours. Its thread count is
process-wide, so the first large solve to start lowers it and the last to finish restores it.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_WORKERS = 8  # each holds a block, and they share one interpreter lock

#: A ceiling set by the caller's own library, such as torch's thread count.
ceiling: ContextVar[int] = ContextVar("ceiling", default=MOST_WORKERS)
_workers: ContextVar[int] = ContextVar("workers", default=1)


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


class _BlasLease:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._allowed = 1
        self._limiter: Any = None

    def acquire(self, columns: int) -> int:
        """Take over the BLAS threads and return their number, or 0 where BLAS does better."""
        with self._lock:
            if not self._holders:
                counts = [library.num_threads for library in _blas().lib_controllers]
                self._allowed = min(counts, default=1)
            if columns * self._allowed > 4096 and ceiling.get() > 1:
                return 0
            if not self._holders:
                self._limiter = _blas().limit(limits=1)
            self._holders += 1
            return self._allowed

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._limiter.restore_original_limits()


_lease = _BlasLease()


@contextmanager
def sharing(columns: int) -> Iterator[None]:
    """Within this context `share` uses as many threads as the user allows BLAS."""
    allowed = _lease.acquire(columns)
    token = _workers.set(max(1, min(allowed, ceiling.get(), MOST_WORKERS)))
    try:
        yield
    finally:
        _workers.reset(token)
        if allowed:
            _lease.release()


def share(work: Callable[[Sequence[Item]], Result], items: Sequence[Item]) -> list[Result]:
    """Give each worker a fixed run of the items, so that sums are the same on every call."""
    count = min(_workers.get(), len(items))
    if count < 2:
        return [work(items)]
    runs = [items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count)]
    token = _workers.set(1)
    try:
        with ThreadPoolExecutor(count - 1) as pool:
            others = [pool.submit(copy_context().run, work, run) for run in runs[1:]]
            return [work(runs[0]), *(other.result() for other in others)]
    finally:
        _workers.reset(token)
