"""A solve leaves no trace in its process. Each case has its own, so that a hang is a failure."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

import pytest

from anysolve.backends import blas

ROOT = Path(__file__).parents[2]

PRELUDE = """
import faulthandler
faulthandler.dump_traceback_later(100, exit=True)
import _thread, atexit, ctypes, os, signal, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits
import anysolve
from anysolve.backends import NUMPY, blas

rng = np.random.default_rng(0)
A, b = rng.standard_normal((40_000, 30)), rng.standard_normal(40_000)

def counts():
    return [library.get_count() for library in blas.libraries()]

def solve():
    return anysolve.lstsq(A, b).x

def idle_thread():
    threading.Thread(target=threading.Event().wait, daemon=True).start()

def on_two_threads(function):
    "Call it on this thread and on a helper, at once."
    both = threading.Barrier(2, timeout=30)
    def work(some):
        both.wait()
        return function()
    with NUMPY.computing(A.size, 30):
        return NUMPY.share(work, range(2))

def in_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        os._exit(0 if check() else 1)
    return os.waitpid(child, 0)[1] == 0

before = counts()
assert set(before) == {2}, before
"""

pytestmark = pytest.mark.skipif(blas.allowed_threads() < 2, reason="needs a BLAS with two threads")
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX signals")
either_way = pytest.mark.parametrize("company", ["", "idle_thread()"], ids=["alone", "notebook"])


def run(*parts):
    limits = {f"{name}_NUM_THREADS": "2" for name in ("OMP", "OPENBLAS", "MKL")}
    done = subprocess.run(
        [sys.executable, "-c", "\n".join([PRELUDE, *map(dedent, parts)])],
        cwd=ROOT,
        env=os.environ | limits,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_solves_in_a_pool_repeat_and_restore_the_settings():
    run("""
        problems = [(A[:m], b[:m]) for m in (100, 20_000, 30_000, 40_000)]
        errors, alone = np.geterr(), solve()
        idle_thread()
        expected = [anysolve.lstsq(*each).x for each in problems]
        np.testing.assert_allclose(expected[-1], alone, atol=1e-15)
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda each: anysolve.lstsq(*each).x, 5 * problems))
        np.testing.assert_array_equal(found, 5 * expected)
        np.testing.assert_raises(ValueError, anysolve.lstsq, A * np.nan, b)
        assert (counts(), np.geterr()) == (before, errors)
    """)


@pytest.mark.skipif(not find_spec("dask"), reason="needs Dask")
def test_a_dask_fit_leaves_the_count():
    run("""
        import dask.array as da
        anysolve.fit(da.from_array(A, (5000, 30)), da.from_array(b, 5000))
        assert counts() == before
    """)


def test_another_thread_can_set_a_limit_afterwards():
    run("""
        solve()
        def limited():
            with threadpool_limits(1):
                return counts()
        assert ThreadPoolExecutor().submit(limited).result() == [1] * len(before)
    """)


@pytest.mark.parametrize(
    "start", ["threading.Thread(target=f).start()", "_thread.start_new_thread(f, ())"]
)
def test_another_thread_sees_no_change_in_mid_solve(start):
    run(f"""
        seen, step = [], threading.Barrier(2, timeout=30)
        def f():
            step.wait(), step.wait(), seen.append(counts()), step.wait()
        {start}
        step.wait()
        with NUMPY.computing(A.size, 30):
            step.wait(), step.wait()
        assert seen == [before], seen
    """)


def test_alone_both_threads_have_a_sequential_blas():
    run("""
        for _ in range(50):
            assert on_two_threads(counts) == [[1] * len(before)] * 2
            assert counts() == before
    """)


def test_beside_another_thread_the_work_is_still_shared():
    run("""
        idle_thread()
        assert len(set(on_two_threads(threading.get_ident))) == 2
    """)


def test_a_count_like_mkls_is_lowered_for_our_threads_and_follows_the_process_again():
    run("""
        class Counts(threading.local):
            own = 0  # follow the process
        local, process = Counts(), 2
        def set_count(count):
            former, local.own = local.own, count
            return former
        mock = blas.Library(lambda: local.own or process, set_count, True, True)
        blas.libraries = lambda: [mock, mock]
        idle_thread()
        assert on_two_threads(counts) == [[1, 1]] * 2
        process = 5
        assert counts() == [5, 5]
    """)


@pytest.mark.skipif(not any(each.returns_former for each in blas.libraries()), reason="needs MKL")
def test_mkl_follows_its_global_count_afterwards():
    run("""
        solve()
        path = next(each["filepath"] for each in threadpool_info() if each["internal_api"] == "mkl")
        ctypes.CDLL(path).MKL_Set_Num_Threads(1)
        assert set(counts()) == {1}
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="loads a second copy of a shared object")
@pytest.mark.skipif(any(each.per_thread for each in blas.libraries()), reason="needs OpenBLAS")
def test_another_packages_sequential_blas_is_ignored(tmp_path):
    run(f"""
        import shutil
        from threadpoolctl import ThreadpoolController
        own = next(each["filepath"] for each in threadpool_info() if each["user_api"] == "blas")
        other = shutil.copy(own, os.path.realpath({str(tmp_path / "libopenblas_other.so")!r}))
        ctypes.CDLL(other)
        ThreadpoolController().select(filepath=other).limit(limits=1)
        assert min(each["num_threads"] for each in threadpool_info()) == 1
        blas.libraries.cache_clear()
        assert len(set(on_two_threads(threading.get_ident))) == 2
    """)


@either_way
def test_a_thread_limit_is_respected(company):
    run(
        company,
        """
        started = []
        _thread.start_new_thread = lambda *arguments: started.append(arguments)
        with threadpool_limits(1):
            solve()
        assert not started
        solve()
        assert started
    """,
    )


def test_without_helpers_the_bits_are_the_same():
    run("""
        expected = solve()
        def refuse(*_):
            raise RuntimeError("can't start new thread")
        _thread.start_new_thread = refuse
        np.testing.assert_array_equal(solve(), expected)
    """)


def test_a_late_helper_keeps_no_array_alive():
    """Freeing a tensor on a bare thread, as the interpreter shuts down, aborts the process."""
    run("""
        import weakref
        never_started = []
        _thread.start_new_thread = lambda *call: never_started.append(call)
        rows = A.copy()
        watched = weakref.ref(rows)
        anysolve.lstsq(rows, b)
        del rows
        assert never_started and watched() is None
    """)


def test_a_helpers_error_reaches_the_caller():
    run("""
        caller = threading.get_ident()
        with np.testing.assert_raises(ZeroDivisionError):
            on_two_threads(lambda: 1 / (threading.get_ident() == caller))
        assert counts() == before
    """)


def test_solving_and_saving_at_exit(tmp_path):
    path = str(tmp_path / "stream.npz")
    done = run(f"""
        stream = anysolve.Accumulator()
        stream.update(A[:15_000], b[:15_000])
        atexit.register(lambda: print(anysolve.load({path!r}), solve().shape))
        atexit.register(stream.save, {path!r})
    """)
    assert (done.stdout, done.stderr) == ("<Accumulator: 15000 rows> (30,)\n", "")


@posix
@pytest.mark.parametrize("size", [0, 10**6])
def test_a_fork_waits_for_a_running_solve(size):
    run(f"""
        begun, ended = threading.Event(), []
        def slow():
            with NUMPY.computing({size}, 30):
                begun.set(), time.sleep(0.3), solve(), ended.append(True)
        threading.Thread(target=slow).start()
        begun.wait()
        assert in_child(lambda: ended and counts() == before and solve().size)
    """)


@posix
def test_forks_among_busy_threads():
    run("""
        forking = True
        def busy(columns):
            X = rng.standard_normal((3000, columns))
            while forking:
                anysolve.lstsq(X, b[:3000])
        with ThreadPoolExecutor() as pool:
            jobs = [pool.submit(busy, columns) for columns in (2, 50, 150)]
            sound = [in_child(lambda: counts() == before) for _ in range(15)]
            forking = False
        assert all(sound) and [job.result() for job in jobs] == [None] * 3
    """)


@posix
@either_way
@pytest.mark.parametrize("forker", ["caller", "helper", "both"])
def test_a_solve_can_itself_fork(company, forker):
    run(
        company,
        f"""
        caller = threading.get_ident()
        def fork():
            role = "caller" if threading.get_ident() == caller else "helper"
            return {forker!r} not in (role, "both") or in_child(lambda: min(counts()) == 2)
        assert on_two_threads(fork) == [True, True]
        assert counts() == before
    """,
    )


@pytest.mark.parametrize("caller_waits", [False, True])
def test_an_interrupt_stops_a_helper_between_blocks(caller_waits):
    run(f"""
        caller, done, both = threading.get_ident(), [], threading.Barrier(2)
        def inner(some):
            for block in some:
                done.append(time.sleep(0.01))
        def work(some):
            both.wait()
            if threading.get_ident() != caller:
                time.sleep(0.1), _thread.interrupt_main()
            elif {caller_waits}:
                return
            NUMPY.share(inner, range(1000))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with np.testing.assert_raises(KeyboardInterrupt), NUMPY.computing(A.size, 30):
            NUMPY.share(work, range(2))
        assert len(done) < 500, len(done)
    """)


@posix
@either_way
def test_a_storm_of_interrupts_leaves_nothing_behind(company):
    run(
        company,
        """
        expected, errors, kept = solve(), np.geterr(), []
        def interrupt(_, frame):
            while frame is not None:
                if frame.f_code is solve_briefly.__code__:
                    # A periodic timer would outrun this handler on a slow machine.
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(2e-5, 1e-4))
                    raise KeyboardInterrupt
                frame = frame.f_back
        def solve_briefly(rows):
            if rows:
                return anysolve.lstsq(A[:rows], b[:rows])
            with NUMPY.computing(A.size, 30):  # all entry and exit
                NUMPY.share(len, range(2))
        signal.signal(signal.SIGALRM, interrupt)
        for trial in range(1500):
            rows = (0, 0, 0, 40, 20_000)[trial % 5]
            first = rng.uniform(1e-6, 2e-3 if rows > 40 else 2e-4)
            signal.setitimer(signal.ITIMER_REAL, first)
            try:
                solve_briefly(rows)
            except KeyboardInterrupt as error:
                kept.append(error)  # as a prompt keeps it, so that no finaliser tidies up
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert (counts(), np.geterr()) == (before, errors), trial
        assert len(kept) > 100
        np.testing.assert_array_equal(solve(), expected)
        assert ThreadPoolExecutor().submit(in_child, lambda: True).result()
    """,
    )
