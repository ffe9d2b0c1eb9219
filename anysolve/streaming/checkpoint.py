"""An accumulator's state as plain settings and host arrays, in the layout of `docs/saving.md`."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ..backends import NUMPY, Backend
from ..solvers import Reduced
from .progress import Progress, Total
from .schema import Schema
from .tally import Constants, Tally

type Contents = tuple[dict[str, Any], dict[str, np.ndarray]]

#: The entry that holds each field of `Reduced`, of `Tally` and of `Constants`.
_REDUCED = {
    "R": "R", "projected": "projected", "rss": "outside", "mass": "mass", "shift": "shift",
    "level": "level", "column_rounding": "column_rounding", "unweighted": "plain",
}  # fmt: skip
_TALLY = {name: name for name in ("nobs", "log_weights", "dropped", "integers")}
_CONSTANTS = {"values": "constants", "mass": "mass", "mean": "level", "spread": "spread"}


def contents(progress: Progress) -> Contents:
    settings = {"intercept": progress.intercept, "precise": progress.precise}
    if (total := progress.total()) is None:
        return settings | {"rows": 0, "schema": None}, {}
    schema, reduced, tally, rows = total.on(NUMPY)
    zero = np.zeros((1, 1, 1))
    arrays = {"log_weights": zero, "dropped": zero, "noise": zero + reduced.backward_error}
    if reduced.single_gain < math.inf:
        arrays["noise_gain"] = zero + reduced.single_gain
    for record, entries in ((tally.constants, _CONSTANTS), (tally, _TALLY), (reduced, _REDUCED)):
        fields = {entry: getattr(record, name, None) for name, entry in entries.items()}
        arrays |= {entry: x for entry, x in fields.items() if x is not None}
    described = asdict(schema) | {"batch": list(schema.batch), "rounding": reduced.rounding}
    restore = schema.layout(NUMPY).restore_members
    return settings | {"rows": rows, "schema": described}, {
        k: restore(x) for k, x in arrays.items()
    }


def restored(backend: Backend, settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> Progress:
    empty = Progress(settings["intercept"], settings.get("precise", False))
    if settings["schema"] is None:
        return empty
    described = dict(settings["schema"])
    rounding, schema = described.pop("rounding"), Schema(**described)
    schema = replace(schema, batch=tuple(schema.batch))
    members = {k: schema.layout(NUMPY).members(x.astype(float)) for k, x in arrays.items()}

    def fields(entries: dict[str, str]) -> dict[str, Any]:
        return {name: members.get(entry) for name, entry in entries.items()}

    error = float(arrays["noise"].max())
    gain = float(np.max(arrays.get("noise_gain", math.inf)))
    reduced = Reduced(**fields(_REDUCED), backward_error=error, rounding=rounding, single_gain=gain)
    tally = Tally(**fields(_TALLY))
    if not empty.intercept:
        reduced = reduced._replace(level=None)
        tally = tally._replace(constants=Constants(**fields(_CONSTANTS)))
    return empty.including(Total(schema, reduced, tally, settings["rows"]), backend)
