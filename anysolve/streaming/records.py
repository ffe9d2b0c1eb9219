"""Work on every array of a record: a tuple, which may hold other tuples and plain values."""

from collections.abc import Callable, Sequence
from typing import Any

from ..arguments.evaluation import evaluate
from ..backends import Array, Backend, backend_of
from ..solvers import is_array, rebuild


def mapped[Record](function: Callable[[Array], Array], record: Record) -> Record:
    value: Any = record
    if isinstance(value, tuple):
        value = rebuild(value, [mapped(function, field) for field in value])
    elif is_array(value):
        value = function(value)
    result: Record = value
    return result


def arrays_of(record: Any) -> list[Array]:
    found: list[Array] = []
    mapped(found.append, record)
    return found


def with_arrays[Record](record: Record, arrays: Sequence[Array]) -> Record:
    remaining = iter(arrays)
    return mapped(lambda _: next(remaining), record)


def evaluated[Record](function: Callable[..., Record], *records: Any) -> Record:
    """`evaluate` for records, so that those of CPU tensors are worked on as NumPy views."""
    results: list[Record] = []

    def run(backend: Backend, *arrays: Array) -> list[Array]:
        results.append(function(backend, *with_arrays(records, arrays)))
        return arrays_of(results[0])

    arrays = evaluate(run, *arrays_of(records))
    return with_arrays(results[0], arrays)


def moved[Record](record: Record, backend: Backend) -> Record:
    """On this back end, in its working precision."""

    def move(x: Array) -> Array:
        source = backend_of(x)
        if source is backend:
            return x
        return backend.asarray(source.to_numpy(x), backend.floating(double=True))

    return mapped(move, record)
