"""The `.npz` format of `docs/saving.md`: a JSON header and plain arrays, without pickle."""

import json
import os
import uuid
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np

from ..backends import Array, Backend, backend_of
from . import archive_layout, grouping
from .effects.factors import Absorbed, Levels
from .npz import DAMAGE, NpzReader
from .state import Model, State

FORMAT, VERSION = "anysolve", 2
type PathLike = str | os.PathLike[str]


def write(path: PathLike, kind: str, settings: dict[str, Any], arrays: dict[str, Array]) -> None:
    """Write beside the target and then rename, so that a crash leaves the old file whole."""
    contents: dict[str, Any] = {
        k: backend_of(x).to_numpy(x) for k, x in arrays.items() if x is not None
    }
    header = {"format": FORMAT, "version": VERSION, "kind": kind, "settings": settings}
    header["entries"] = _listing(contents)
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(scratch, "xb") as file:
            if target.exists():
                scratch.chmod(target.stat().st_mode)
            np.savez(file, header=np.array(json.dumps(header)), **contents)
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, target)
    except OSError as cause:
        raise type(cause)(cause.errno, cause.strerror, os.fspath(path)) from None
    finally:
        scratch.unlink(missing_ok=True)


def unreadable(path: PathLike, cause: object) -> ValueError:
    return ValueError(
        f"{os.fspath(path)} is not a whole anysolve file: it is truncated, damaged or of another "
        f"format ({cause}). Load a file written by Fit.save or Accumulator.save."
    )


def read(path: PathLike) -> tuple[str, dict[str, Any], dict[str, np.ndarray]]:
    """The kind, settings and arrays of a file. No array is read until all are known to agree."""
    with open(path, "rb") as file:
        try:
            entries = NpzReader(file)
            header = json.loads(str(entries.read("header")))
            if header["format"] != FORMAT:
                raise ValueError(f"its format is {header['format']!r}")
            if header["version"] <= VERSION:
                return header["kind"], header["settings"], _checked_arrays(entries, header)
        except DAMAGE as cause:
            raise unreadable(path, cause) from None
    raise ValueError(
        f"{os.fspath(path)} has format version {header['version']}, but this anysolve reads "
        f"versions up to {VERSION}. Upgrade anysolve to load it."
    )


def _checked_arrays(entries: NpzReader, header: dict[str, Any]) -> dict[str, np.ndarray]:
    found = {name: each for name, each in entries.declared.items() if name != "header"}
    if header["version"] != 1 and header["entries"] != _listing(found):
        raise ValueError("its entries are not those that its header lists")
    archive_layout.check(header["kind"], header["version"], header["settings"], found)
    return {name: entries.read(name) for name in found}


def _listing(arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: {"shape": list(x.shape), "dtype": x.dtype.name} for name, x in arrays.items()}


def restore(backend: Backend, x: np.ndarray) -> Array:
    """A saved array on a back end, in the nearest dtype that its device has."""
    if x.dtype.kind in "fc":
        double = np.finfo(x.dtype).bits > 32
        return backend.asarray(x, backend.floating(double=double, complex_=x.dtype.kind == "c"))
    return backend.asarray(x, backend.xp.bool if x.dtype.kind == "b" else backend.index_dtype)


def _storable(noun: str, labels: list[Any]) -> list[Any]:
    if odd := [each for each in labels if not isinstance(each, str | int | float)]:
        raise ValueError(
            f"{noun} is a {type(odd[0]).__name__}, but the format holds only numbers, "
            "text and dates. Fit with such labels, or export table()."
        )
    return labels


def _saved_effects(absorbed: Absorbed) -> tuple[dict[str, Any], dict[str, Array]]:
    factors = []
    for each in absorbed.factors:
        labels, dtype = grouping.plain(each.labels)
        labels = _storable(f"A label of {each.name}", labels)
        factors.append({"name": each.name, "labels": labels, "dtype": dtype})
    arrays = {
        "level_effects": np.concatenate([each.effects for each in absorbed.factors]),
        "witnesses": np.concatenate([each.witnesses for each in absorbed.factors]),
    }
    return {"factors": factors, "named": absorbed.named, "tolerance": absorbed.tolerance}, arrays


def _restored_effects(saved: dict[str, Any], *arrays: np.ndarray) -> Absorbed:
    ends = np.cumsum([len(each["labels"]) for each in saved["factors"]])[:-1]
    factors = [
        Levels(each["name"], grouping.from_plain(each["labels"], each["dtype"]), *own)
        for each, *own in zip(saved["factors"], *(np.split(x, ends) for x in arrays), strict=True)
    ]
    return Absorbed(factors, saved["named"], saved["tolerance"])


def save_fit(path: PathLike, state: State, model: Model) -> None:
    _storable("A group's label", model.groups or [])
    arrays = {f.name: getattr(state, f.name) for f in fields(state) if f.name != "unexplained"}
    settings = asdict(model) | {"method": arrays.pop("method")}
    if (absorbed := arrays.pop("absorbed")) is not None:
        settings["absorbed"], of_levels = _saved_effects(absorbed)
        arrays |= of_levels
    write(path, "Fit", settings, arrays)


def restore_fit(
    backend: Backend, settings: dict[str, Any], arrays: dict[str, np.ndarray]
) -> tuple[State, Model]:
    model, arrays = dict(settings), dict(arrays)
    others: dict[str, Any] = {
        "aliases": None,
        "pivots": None,
        "method": str(model.pop("method", "unknown")),
    }
    absorbed = model.pop("absorbed", None)
    if absorbed is not None:  # the levels stay on the host
        absorbed = _restored_effects(absorbed, arrays.pop("level_effects"), arrays.pop("witnesses"))
    # Sums saved by a device without float64 are widened to this device's working precision.
    wide = {
        k: x
        if k == "params" or x.dtype.kind not in "fc"
        else x.astype(np.promote_types(x.dtype, float))
        for k, x in arrays.items()
    }
    restored = {name: restore(backend, x) for name, x in wide.items()}
    return State(**others | restored, absorbed=absorbed), Model(**model)
