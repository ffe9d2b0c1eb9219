"""Share row blocks among threads, each running a single-threaded BLAS.

BLAS runs a skinny product on one core, and its idle threads spin against ours. Its thread count is
process-wide, so the first large solve to start lowers it and the last to finish restores it.
"""

import sys
import threading
from collections import deque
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
ceiling: ContextVar[int] = ContextVar("ceiling", default=sys.maxsize)
_workers: ContextVar[int] = ContextVar("workers", default=0)  # 0 outside `sharing`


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
            if columns * self._allowed > 4096 and ceiling.get() >= self._allowed:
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
    allowed = 0 if _workers.get() else _lease.acquire(columns)
    if not allowed:
        yield
        return
    token = _workers.set(min(allowed, ceiling.get(), MOST_WORKERS))
    try:
        yield
    finally:
        _workers.reset(token)
        _lease.release()


def share(
    work: Callable[[Sequence[Item]], Result], items: Sequence[Item], runs_each: int
) -> list[Result]:
    """Cut the items into fixed runs, so that sums are the same whichever thread takes which."""
    workers = min(_workers.get(), len(items))
    if workers < 2:
        return [work(items)]
    count = min(workers * runs_each, len(items))
    waiting, results = deque(range(count)), {}

    def take_runs() -> None:
        try:
            while (i := _next(waiting)) is not None:
                results[i] = work(items[len(items) * i // count : len(items) * (i + 1) // count])
        finally:
            waiting.clear()  # an error or an interrupt stops the others too

    token = _workers.set(1)
    try:
        with ThreadPoolExecutor(workers - 1) as pool:
            others = [pool.submit(copy_context().run, take_runs) for _ in range(workers - 1)]
            take_runs()
            for other in others:
                other.result()
    finally:
        _workers.reset(token)
    return [results[i] for i in range(count)]


def _next(waiting: deque[int]) -> int | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None
