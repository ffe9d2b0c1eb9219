"""What each kind of saved file holds, as in `docs/saving.md`, and the check against it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .npz import Declared

type Settings = dict[str, Any]

REAL = ("float32", "float64")
#: Complex only if the layout's first entry is.
NUMBER = (*REAL, "complex64", "complex128")
INTEGER, BOOLEAN = ("int32", "int64"), ("bool",)


class Entry(NamedTuple):
    """An array. `rows`, `columns` and `when` name facts of its layout."""

    rows: str
    columns: str
    dtypes: tuple[str, ...] = REAL
    #: The entry is there if this holds, and only then unless it is `optional`. None never holds.
    when: str | None = "always"
    #: The first format version that has it.
    since: int = 1
    optional: bool = False


@dataclass(frozen=True)
class Layout:
    entries: dict[str, Entry]
    #: The sizes and conditions that the entries refer to. It also checks the settings.
    facts: Callable[[Settings, dict[str, Declared]], dict[str, int]]


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _require_types(settings: Settings, **types: Any) -> None:
    for name, allowed in types.items():
        _require(
            name in settings and isinstance(settings[name], allowed),
            f"its setting {name} is missing or of the wrong type",
        )


def _require_names(settings: Settings, **counts: int) -> None:
    for name, count in counts.items():
        names = settings[name]
        _require(
            names is None or (isinstance(names, list) and len(names) == count),
            f"its setting {name} does not hold {count} names",
        )


def _matrix_shape(found: dict[str, Declared], name: str) -> tuple[int, ...]:
    _require(name in found and len(found[name].shape) >= 2, f"it lacks the matrix {name}")
    return found[name].shape[-2:]


def _count_levels(absorbed: Settings) -> int:
    _require_types(absorbed, factors=list, named=bool, tolerance=float)
    for factor in absorbed["factors"]:
        _require_types(factor, name=str, labels=list, dtype=str)
    return sum(len(factor["labels"]) for factor in absorbed["factors"])


def _fit_facts(settings: Settings, found: dict[str, Declared]) -> dict[str, int]:
    _require_types(settings, intercept=bool, vector=bool, stacked=bool)
    _require_types(settings, kind=str, cov_type=str, missing=str, weight_kind=str | None)
    _require_types(settings, lags=int | None, share=float | None)
    (n, k), (_, p) = _matrix_shape(found, "params"), _matrix_shape(found, "root")
    features, cov_type = n - settings["intercept"], settings["cov_type"]
    if 0 in found["params"].shape and "meat" not in found:  # no coefficients, no covariance
        cov_type = "classical"
    targets = k
    if settings["stacked"]:
        _require(k == 1 and len(found["params"].shape) > 2, "its targets are not stacked")
        targets = found["params"].shape[-3]
    _require(features >= 0 and p <= n, "its root or intercept does not suit its params")
    _require(targets == 1 or not settings["vector"], f"its y is a vector of {targets} targets")
    _require_names(settings, columns=features, targets=targets)
    if settings.get("groups") is not None:
        _require_types(settings, group_dtype=str)
        _require_names(settings, groups=found["params"].shape[0])
    return {
        "absorbed": "absorbed" in settings,
        "levels": _count_levels(settings["absorbed"]) if "absorbed" in settings else 0,
        "2": 2,
        "n": n,
        "k": k,
        "p": p,
        "ridges": _matrix_shape(found, "cv_error")[0] if "cv_error" in found else 0,
        "kp": k * p,
        "k+1": k + 1,
        "features+1": features + 1,
        "dependent": "aliases" in found,
        "sandwich": cov_type != "classical",
        "HC": cov_type.startswith("HC"),
        "clustered": cov_type == "cluster",
        # Version 1 has no list of its entries, so only its models' names show what must be there.
        "robust": settings["kind"] in ("huber", "bisquare"),
        "feasible": settings["kind"] == "fgls",
    }


def _accumulator_facts(settings: Settings, found: dict[str, Declared]) -> dict[str, int]:
    _require_types(settings, intercept=bool, rows=int, schema=dict | None)
    schema, intercept = settings["schema"], settings["intercept"]
    if schema is None:
        _require(not found and settings["rows"] == 0, "it has rows but no schema")
        return dict.fromkeys(["always", "intercept", "no intercept"], False)
    _require_types(schema, features=int, width=int, rounding=float)
    _require_types(schema, vector=bool, double=bool, weighted=bool)
    n, k, (p, _) = schema["features"] + intercept, schema["width"], _matrix_shape(found, "R")
    _require(p <= n and settings["rows"] > 0, "its R or row count does not suit its schema")
    _require(k == 1 or not schema["vector"], f"its y is a vector of {k} targets")
    _require_names(schema, columns=schema["features"], targets=k)
    _require(isinstance(settings.get("precise", False), bool), "its setting precise is no boolean")
    batch = list(found["R"].shape[:-2])
    _require(schema.get("batch", []) == batch, "its R does not have the batch axes of its schema")
    for name, (shape, _) in found.items():
        _require(
            list(shape[:-2]) == batch,
            f"its entry {name} has shape {shape}, but R has batch axes {batch}",
        )
    return {
        "n": n,
        "n-1": n - 1,
        "4": 4,
        "features+k": schema["features"] + k,
        "k": k,
        "p": p,
        "intercept": intercept,
        "no intercept": not intercept,
    }


_FIT = {
    "params": Entry("n", "k", NUMBER),
    "level": Entry("1", "k", NUMBER),
    "shift": Entry("1", "n", NUMBER),
    "root": Entry("n", "p", NUMBER),
    "aliases": Entry("p", "n", NUMBER, "dependent"),
    "pivots": Entry("p", "1", INTEGER, "dependent"),
    "rank": Entry("1", "1", INTEGER),
    "rss": Entry("1", "k"),
    "total": Entry("1", "k"),
    "nobs": Entry("1", "1"),
    "dropped": Entry("1", "1", when=None),
    "has_constant": Entry("1", "1", BOOLEAN, when=None),
    "log_weights": Entry("1", "1", when=None),
    "ridge": Entry("1", "1", when=None),
    "meat": Entry("kp", "p", when="sandwich"),
    "effects": Entry("p", "k+1", when="sandwich"),
    "blind": Entry("p", "p", when="HC", optional=True),
    "clusters": Entry("1", "1", when="clustered"),
    "scale": Entry("1", "k", when="robust", optional=True),
    "dispersion": Entry("1", "k", when="robust", optional=True),
    "cond": Entry("1", "1", when=None, since=2),
    "error": Entry("1", "k", when=None, since=2),
    "cv_error": Entry("ridges", "1", when=None, since=2),
    "variance_model": Entry("features+1", "1", when="feasible", optional=True),
    "level_effects": Entry("levels", "k", when="absorbed", since=2),
    "witnesses": Entry("levels", "2", when="absorbed", since=2),
    "absorbed_rank": Entry("1", "1", when="absorbed", since=2),
    "overall_total": Entry("1", "k", when="absorbed", since=2),
}

_ACCUMULATOR = {
    "R": Entry("p", "n"),
    "projected": Entry("p", "k"),
    "outside": Entry("1", "k"),
    "nobs": Entry("1", "1"),
    "log_weights": Entry("1", "1"),
    "dropped": Entry("1", "1"),
    "noise": Entry("1", "1"),
    "noise_gain": Entry("1", "1", when=None, since=2),
    "level": Entry("1", "k"),
    "mass": Entry("1", "1"),
    "shift": Entry("1", "n-1", when="intercept"),
    "constants": Entry("1", "n", when="no intercept"),
    "spread": Entry("1", "k", when="no intercept"),
    "plain": Entry("p", "n", when=None),
    "column_rounding": Entry("n", "1", when=None, since=2),
    "integers": Entry("4", "features+k", when=None, since=2),
}

LAYOUTS = {
    "Fit": Layout(_FIT, _fit_facts),
    "Accumulator": Layout(_ACCUMULATOR, _accumulator_facts),
}


def check(kind: str, version: int, settings: Settings, found: dict[str, Declared]) -> None:
    """Raise ValueError unless the entries are complete, and suit each other and the settings."""
    _require(kind in LAYOUTS, f"its kind is {kind!r}")
    layout = LAYOUTS[kind]
    entries = {name: entry for name, entry in layout.entries.items() if entry.since <= version}
    facts = {"1": 1, "always": True} | layout.facts(settings, found)
    for name, entry in entries.items():
        if entry.when is not None and facts[entry.when]:
            _require(name in found, f"it lacks the entry {name}")
    first = next(iter(entries))
    is_complex = first in found and found[first].dtype.kind == "c"
    for name, (shape, dtype) in found.items():
        known = entries.get(name)
        if known is None or not (known.when is None or known.optional or facts[known.when]):
            raise ValueError(f"its entry {name} does not belong")
        expected = facts[known.rows], facts[known.columns]
        _require(
            shape[-2:] == expected,
            f"its entry {name} has shape {shape}, where the others call for {expected}",
        )
        _require(
            dtype.name in known.dtypes and (is_complex or dtype.kind != "c"),
            f"its entry {name} has dtype {dtype}",
        )
    np.broadcast_shapes(*(shape[:-2] for shape, _ in found.values()))
