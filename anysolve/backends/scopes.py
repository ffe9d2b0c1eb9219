"""The scope of a solve on the host: Ctrl-C cannot skip its clean-up, and a fork waits for its end.

Python raises KeyboardInterrupt on entering a Python function, at the end of a loop's body and
after a call. So a `finally` clause is sure to run only as far as its first call, and only if that
is a call into C. Keep the ones here and in `threads` and `blas` that short.
"""

import io
import math
import os
import time
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context
from functools import partial
from threading import get_ident
from typing import Any

import numpy as np

type Steps = Generator[None]

_POLL_SECONDS = 0.001  # less than a fork itself takes
#: A thread that ends takes a lock in MKL, which a child would inherit as held. This outlasts it.
_THREAD_EXIT_SECONDS = 0.05
_NESTED = nullcontext()

#: For each thread in a solve, the thread that began that solve.
_running: dict[int, int] = {}
_forks: list[None] = []  # an entry for each fork under way
_waiting_to_fork: set[int] = set()
_last_busy = -math.inf  # when a thread that may be about to end was last seen in a solve

# The context variable behind np.errstate, whose own `__exit__` is written in Python.
_ignoring = Context()
_ignoring.run(np.seterr, all="ignore")
[(_float_errors, _IGNORED)] = _ignoring.items()


class Scope(io.IOBase):
    """A context that runs a generator up to its `yield`, and closes it on leaving.

    Unlike `contextmanager` it cannot be interrupted on the way to the generator's `finally`,
    because the `__exit__` of `IOBase`, which calls `close`, is written in C.
    """

    __slots__ = ("_steps", "close")

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self.close = steps.close  # type: ignore[method-assign]

    def __enter__(self) -> Any:
        try:
            next(self._steps)
        except BaseException:
            self.close()
            raise


def solving(owner: int | None = None) -> AbstractContextManager[Any]:
    """Count this thread as in a solve: its own, or that of the thread `owner`.

    Floating-point errors are ignored: they are found from the results, and reported with a cause.
    """
    thread = get_ident()
    return _NESTED if thread in _running else Scope(_solving(thread, owner or thread))


def _solving(thread: int, owner: int) -> Steps:
    global _last_busy
    errors = _float_errors.get()
    try:
        _running[thread] = owner  # before looking, so that we see the fork or it sees us
        while _forks and thread not in _waiting_to_fork:
            del _running[thread]
            time.sleep(_POLL_SECONDS)
            _running[thread] = owner
        _float_errors.set(_IGNORED)
        yield
    finally:
        if thread in _running:  # not `pop`, which would be a first call
            del _running[thread]  # noqa: RUF051
        _float_errors.set(errors)
        if owner != thread:  # a helper, which no signal interrupts
            _last_busy = time.monotonic()


def _wait_for_solves() -> None:
    """OpenBLAS stops its threads before a fork, and can hang if a product is using them.

    A solve can itself fork, from a signal or warning handler, and must not wait for itself.
    """
    global _last_busy
    thread = get_ident()
    own = {thread, _running.get(thread, thread)}
    try:
        _waiting_to_fork.update(own)
        while set(_running) - _waiting_to_fork - own:
            time.sleep(_POLL_SECONDS)
            _last_busy = time.monotonic()
        if (left := _last_busy + _THREAD_EXIT_SECONDS - time.monotonic()) > 0:
            time.sleep(left)
    finally:
        _waiting_to_fork.difference_update(own)


def _forget_other_threads() -> None:
    _forks.clear()
    _waiting_to_fork.clear()
    for thread in set(_running) - {get_ident()}:
        del _running[thread]


if hasattr(os, "register_at_fork"):  # the `before` hooks run last to first
    os.register_at_fork(before=_wait_for_solves, after_in_child=_forget_other_threads)
    os.register_at_fork(before=partial(_forks.append, None), after_in_parent=_forks.pop)
