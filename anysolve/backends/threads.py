"""Share row blocks among threads, in a way that the rest of the process cannot notice.

BLAS runs a skinny product on one core, and its idle threads spin against ours. So each of our
threads should call a BLAS that starts none. There are three cases:

- Nobody else can see BLAS's thread count, because it is per thread or there is no other thread.
  It is lowered to 1 during the solve.
- Otherwise it is left alone. With few columns, our threads take `short_products`.
- With many columns, BLAS's own threads do the work.
"""

import _thread
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from types import FrameType
from typing import Any

from . import blas
from .scopes import Scope, Steps, solving

MOST_WORKERS = 8  # each holds a block, and they share one interpreter lock
#: Short products lose 18% at 60 columns, and then fall fast; BLAS's own threads lose 32% at 100.
_MOST_SHORT_COLUMNS = 64
#: Beyond this many columns times threads, a single product keeps all of BLAS's threads busy.
_ENOUGH_FOR_BLAS = 4096
#: Ctrl-C does not end a wait on Windows, nor when another thread receives the signal.
_WAKE_SECONDS = 0.05

#: A ceiling set by the caller's own library, such as torch's thread count.
ceiling: ContextVar[int] = ContextVar("ceiling", default=sys.maxsize)


@dataclass(frozen=True, slots=True)
class _Plan:
    workers: int
    #: Holds BLAS to one thread; None where it is left alone.
    limit: Scope | None = None
    short_products: bool = False
    #: Within `share`: what any of its threads has raised.
    errors: list[BaseException] | None = None


_plan: ContextVar[_Plan | None] = ContextVar("plan", default=None)


def sharing(columns: int) -> Steps:
    """The steps of a `Scope` in which `share` uses as many threads as the user allows BLAS."""
    with solving():
        plan = None if _plan.get() else _choose_plan(columns)
        if plan is None:
            yield
            return
        with plan.limit or nullcontext(), Scope(_following(plan)):
            yield


def _choose_plan(columns: int) -> _Plan | None:
    """None leaves the work to BLAS's own threads."""
    allowed, libraries = blas.allowed_threads(), blas.libraries()
    workers = min(allowed, ceiling.get(), MOST_WORKERS)
    if columns * allowed > _ENOUGH_FOR_BLAS and ceiling.get() >= allowed:
        return None
    if all(library.per_thread for library in libraries) or _is_only_thread():
        return _Plan(workers, Scope(blas.limited(libraries)))
    if allowed > 1 and columns <= _MOST_SHORT_COLUMNS:
        return _Plan(workers, short_products=True)
    return None


def _following(plan: _Plan) -> Steps:
    former = _plan.get()
    try:
        _plan.set(plan)
        yield
    finally:
        _plan.set(former)


def _is_only_thread() -> bool:
    """Unlike `threading.active_count`, this sees threads that `threading` did not start."""
    frames = sys._current_frames()
    del frames[_thread.get_ident()]
    return all(map(_is_helper, frames.values()))  # an earlier solve's may not have ended yet


def _is_helper(frame: FrameType) -> bool:
    while frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code is _Job.help.__code__


def needs_short_products() -> bool:
    """Whether a long product would now wake BLAS's threads, to compete with ours."""
    plan = _plan.get()
    return plan is not None and plan.short_products


def lent_to_blas() -> AbstractContextManager[Any]:
    """For one long LAPACK call, which our threads cannot share: BLAS gets their cores back."""
    plan = _plan.get()
    if plan is None or plan.limit is None or plan.errors is not None or plan.workers < 2:
        return nullcontext()
    return Scope(blas.limited(blas.libraries(), plan.workers))


def is_left_to_blas() -> bool:
    """Whether BLAS's own threads do the work."""
    return _plan.get() is None


def share[Item, Result](
    work: Callable[[Sequence[Item]], Result], items: Sequence[Item], runs_each: int
) -> list[Result]:
    """Cut the items into fixed runs, so that sums are the same whichever thread takes which."""
    plan = _plan.get()
    if plan is not None and plan.errors is not None:  # within another `share`
        return [work(_Run(items, plan.errors))]
    if plan is None or (workers := min(plan.workers, len(items))) < 2:
        return [work(items)]
    count, errors = min(workers * runs_each, len(items)), list[BaseException]()
    edges = [len(items) * i // count for i in range(count + 1)]
    runs = [_Run(items[edges[i] : edges[i + 1]], errors) for i in range(count)]
    with Scope(_following(replace(plan, errors=errors))):
        return _Job(work, runs, errors).lead(workers - 1)


class _StoppedError(Exception):
    """Another thread of the job failed or was interrupted."""


@dataclass(slots=True)
class _Run[Item](Sequence[Item]):
    """Items that stop coming once the job has failed, so that no thread finishes a long run."""

    items: Sequence[Item]
    errors: list[BaseException]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        if self.errors:
            raise _StoppedError
        return self.items[index]


class _Job[Item, Result]:
    """Runs that the calling thread and its helpers take in turn.

    The helpers are bare threads: an interrupt can leave the locks of `threading` and of an
    executor held, and an executor refuses work while the interpreter shuts down.
    """

    def __init__(
        self,
        work: Callable[[Sequence[Item]], Result],
        runs: Sequence[Sequence[Item]],
        errors: list[BaseException],
    ) -> None:
        self.work, self.errors, self.owner = work, errors, _thread.get_ident()
        self.waiting = deque(enumerate(runs))
        self.results: list[Any] = [None] * len(runs)
        self.busy: set[int] = set()
        self.finished: SimpleQueue[None] = SimpleQueue()

    def lead(self, helpers: int) -> list[Result]:
        try:
            with suppress(RuntimeError):  # no thread can be had, as at shutdown: do without
                for _ in range(helpers):
                    _thread.start_new_thread(copy_context().run, (self.help,))
            self._take_runs()
            self._wait_for_helpers()
        except BaseException as error:
            self.errors.append(error)
            self._wait_for_helpers()  # if this is interrupted too, they end by themselves
            if not isinstance(error, _StoppedError):
                raise
        # A helper may outlive this call. Were it the one to free a tensor while the interpreter
        # shuts down, torch would abort the process.
        results, self.results = self.results, []
        self.waiting.clear()
        del self.work
        if self.errors:
            raise self.errors[0]
        return results

    def help(self) -> None:
        """A helper that starts late finds no run, so nobody need wait for it."""
        with solving(self.owner):
            self.busy.add(_thread.get_ident())
            try:
                own = [library for library in blas.libraries() if library.per_thread]
                with Scope(blas.limited(own)):
                    self._take_runs()
            except BaseException as error:
                self.errors.append(error)
            self.busy.remove(_thread.get_ident())
            self.finished.put(None)

    def _take_runs(self) -> None:
        while not self.errors:
            try:
                index, run = self.waiting.popleft()
            except IndexError:
                return
            self.results[index] = self.work(run)

    def _wait_for_helpers(self) -> None:
        while self.busy:
            with suppress(Empty):
                self.finished.get(timeout=_WAKE_SECONDS)


def _restore_blas() -> None:
    """In the child of a fork that a solve itself made, from a signal or warning handler."""
    plan = _plan.get()
    _plan.set(None)
    if plan is not None and plan.limit is not None:
        plan.limit.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_blas)
