"""On a CUDA card: against the libraries' own `lstsq`, and against hand-written normal equations."""

from functools import partial
from itertools import product

import anysolve

from . import workloads
from .harness import CUPY, MB, TORCH_CUDA, Report, best_time, cupy, distance, peak_memory, torch

SHAPES = [(10_000_000, 32), (1_000_000, 256), (200_000, 2000)]
#: No constant was tuned on these.
HELD_OUT = [(4_000_000, 75), (300_000, 900)]
BATCHES = [(100_000, 50, 4), (2000, 300, 12), (200, 2000, 40)]


def seconds(call, device=TORCH_CUDA):
    """After a first call, in which CuPy compiles its kernels."""
    call()
    device.wait()
    return best_time(call, device, budget=0.04, pause=0)


def library_lstsq(A, b):
    """The faster of torch's and CuPy's, which has no batches: its name and its seconds."""
    times = {"torch": seconds(lambda: torch.linalg.lstsq(A, b))[0]}
    if CUPY and A.ndim == 2:
        call = partial(cupy.linalg.lstsq, *map(cupy.from_dlpack, (A, b)), rcond=None)
        try:
            times["cupy"] = best_time(call, CUPY, budget=0, pause=0)[0]  # an SVD, for seconds
        except RuntimeError as cause:  # such as a size that cuSOLVER refuses
            print(f"CuPy's lstsq failed on {tuple(A.shape)}: {cause}")
    return min(times.items(), key=lambda item: item[1])


def against_libraries(title, shapes):
    devices = {TORCH_CUDA.name: (TORCH_CUDA, lambda x: x)}
    devices |= {CUPY.name: (CUPY, cupy.from_dlpack)} if CUPY else {}
    reports = {name: Report(f"{title}, {name}", 10, 3) for name in devices}
    for shape, dtype in product(shapes, (torch.float64, torch.float32)):
        peer = None
        for cond in (1, 100):
            A, b = workloads.problem(shape, dtype, cond, device="cuda")
            peer = peer or library_lstsq(A, b)  # its time does not depend on the values
            expected, by_hand = workloads.exact(A, b), seconds(partial(workloads.by_hand, A, b))[0]
            for name, (device, view) in devices.items():
                call = partial(anysolve.lstsq, view(A), view(b))
                ours, solution = seconds(call, device)
                error = distance(solution.x, expected)
                assert error < (1e-10 if dtype == torch.float64 else 1e-6), (shape, error)
                row = {"case": workloads.label(shape, dtype, cond), "ms": 1e3 * ours}
                row |= {"peer": peer[0], "peer ms": 1e3 * peer[1], "ratio": peer[1] / ours}
                row |= {"by hand ms": 1e3 * by_hand, "peak MB": peak_memory(call, device) / MB}
                reports[name].add(row | {"error": error})
    return [report.close() for report in reports.values()]


def against_hand_written():
    report = Report("Against hand-written float32 normal equations, torch CUDA", 1 / 2, 1 / 4)
    for work in workloads.LARGE + workloads.FURTHER + workloads.FEATURES:
        X, y = work.data("cuda")
        by_hand = seconds(partial(work.by_hand, X, y))[0]
        with work.precision():
            ours, answer = seconds(partial(work.ours, X, y))
            peak = peak_memory(partial(work.ours, X, y), TORCH_CUDA)
        error = distance(answer, work.exact(X, y))
        assert error < 1e-5, (work, error)
        row = {"case": str(work), "ms": 1e3 * ours, "peer": "by hand", "peer ms": 1e3 * by_hand}
        report.add(row | {"ratio": by_hand / ours, "peak MB": peak / MB, "error": error})
    return report.close()


def latencies():
    report = Report("Small and hard calls, torch CUDA")
    for name, (call, _) in workloads.small_calls("cuda").items():
        report.add({"case": name, "ms": 1e3 * seconds(call)[0]})
    return report.close()


def gpu():
    if not TORCH_CUDA:
        from .modelled import modelled

        yield from modelled() if torch else ()
        return
    yield from against_libraries("lstsq", SHAPES)
    yield from against_libraries("lstsq, held-out shapes", HELD_OUT)
    yield from against_libraries("lstsq, batches", BATCHES)
    yield against_hand_written()
    yield latencies()
