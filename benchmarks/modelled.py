"""Without a card: what the same work would cost in the model of `simulated_cuda.py`.

Nothing here is a measurement. The answers are real, and are checked.
"""

from functools import partial

from . import workloads
from .harness import MB, Report, distance
from .simulated_cuda import CARDS, SimulatedCuda


def modelled():
    yield from against_hand_written("Modelled {}", workloads.LARGE)
    yield from against_hand_written("Modelled {}, further cases", workloads.FURTHER)
    yield from against_hand_written("Modelled {}, network features", workloads.FEATURES)
    yield counts()


def against_hand_written(title, works):
    reports = {card: Report(title.format(card), 1 / 2, 1 / 4) for card in CARDS}
    for work in works:
        host = work.data("cpu")
        expected = work.exact(*host)
        for card, report in reports.items():
            with SimulatedCuda(card) as gpu:
                X, y = (x.cuda() for x in host)
                by_hand, answers = gpu.record(partial(work.by_hand, X, y)), []
                with work.precision():
                    ours = gpu.record(lambda: answers.append(work.ours(X, y)))  # noqa: B023
                error = distance(answers[0].cpu(), expected)
            row = {"case": f"{card}: {work}", "modelled ms": 1e3 * ours.seconds}
            row |= {"ratio": by_hand.seconds / ours.seconds, "launches": ours.launches}
            report.add(row | {"syncs": ours.syncs, "peak MB": ours.peak_bytes / MB, "error": error})
    return [report.close() for report in reports.values()]


def counts():
    report = Report("Launches and host syncs, counted on a simulated card")
    with SimulatedCuda("RTX4090") as gpu:
        for name, (call, (launches, syncs)) in workloads.small_calls("cuda").items():
            cost = gpu.record(call)
            row = {"case": name, "launches": cost.launches, "syncs": cost.syncs}
            report.add(row | {"target": f"{launches or 'any'}, {syncs}"})
    return report.close()
