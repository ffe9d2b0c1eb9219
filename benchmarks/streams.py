"""Accumulators against the in-memory fit, and the Dask fit against Dask's own."""

import subprocess
import sys
from functools import partial

import numpy as np

import anysolve

from .harness import MB, Report, optional
from .problems import label, noisy, tolerance

LONG_STREAM = """
import re, time, numpy as np, anysolve
rng, stream, spent = np.random.default_rng(0), anysolve.Accumulator(), 0
for _ in range(1000):
    X = rng.random((100_000, 20))
    y = X @ np.arange(20) + rng.random(100_000)
    start = time.perf_counter()
    stream.update(X, y)
    spent += time.perf_counter() - start
found = stream.fit()
assert found.nobs == 10**8 and np.all(np.abs(found.coef - np.arange(20)) < 6 * found.stderr[1:])
print(spent, re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


def streamed(X, y, rows):
    stream = anysolve.Accumulator()
    for start in range(0, len(X), rows):
        stream.update(X[start : start + rows], y[start : start + rows])
    return stream.fit().params


def streaming():
    for rows, limit, shapes in (
        (100_000, 2, ((5_000_000, 20), (1_000_000, 100))),
        (256, 5, ((100_000, 768),)),
    ):
        report = Report(f"Chunks of {rows:,} rows, against the in-memory fit", worst=1 / limit)
        for shape in shapes:
            for dtype, cond in ((np.float64, 1), (np.float64, 30), (np.float32, 1)):
                X, y = noisy(shape, dtype, cond)
                peers = {"in memory": lambda X=X, y=y: anysolve.fit(X, y).params}
                report.race(
                    label(shape, dtype, cond > 1 and f"κ {cond}"),
                    partial(streamed, X, y, rows),
                    peers,
                    tolerance=tolerance(dtype),
                )
        yield report.close()
    report = Report("A long stream, in a process of its own")
    seconds, kilobytes = map(
        float, subprocess.check_output([sys.executable, "-c", LONG_STREAM]).split()
    )
    report.add(
        {
            "case": label((10**8, 20)),
            "ms": 1e3 * seconds,
            "process MB (limit 500)": 1024 * kilobytes / MB,
        }
    )
    yield report.close()


def dask():
    if not optional("distributed"):
        return
    import dask.array as da
    from distributed import Client, wait

    report = Report("Dask on two worker processes, against dask.array.linalg.lstsq", worst=3)
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        for shape, rows in (((8_000_000, 20), 250_000), ((2_000_000, 100), 100_000)):
            generator = da.random.default_rng(0)
            X = generator.standard_normal(shape, chunks=(rows, -1)).persist()
            y = (X.sum(axis=1) + generator.standard_normal(shape[0], chunks=rows)).persist()
            wait([X, y])
            peers = {"dask": lambda X=X, y=y: da.linalg.lstsq(X, y)[0].compute()}
            report.race(
                label(shape), lambda X=X, y=y: anysolve.fit(X, y, intercept=False).params, peers
            )
    yield report.close()
