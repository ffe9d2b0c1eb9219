"""Take a nested value apart into its arrays and a description in plain values, and rebuild it.

Tracers pass only arrays and constants. `torch.compile` reads this code, so keep it plain Python.
"""

import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

type Structure = tuple[Any, ...]

#: For each record's class: its name in a description, the attributes that its constructor takes
#: in order, and those of them that never hold an array.
RECORDS: dict[type, tuple[str, tuple[str, ...], tuple[str, ...]]] = {}
_CLASSES: dict[str, type] = {}
#: Graphs hold few distinct operations, and parsing one takes as long as a small solve.
_PARSED = 256


def record[Class: type](
    cls: Class, fields: Sequence[str] = (), *, static: Sequence[str] = ()
) -> Class:
    """Let a class be taken apart. A dataclass or a named tuple need not list its `fields`."""
    if not fields and dataclasses.is_dataclass(cls):
        fields = [field.name for field in dataclasses.fields(cls) if field.init]
    name = cls.__name__.lstrip("_")
    RECORDS[cls] = name, tuple(fields or getattr(cls, "_fields", ())), tuple(static)
    _CLASSES[name] = cls
    return cls


def flatten(value: Any, array_type: Any, arrays: list[Any]) -> Structure | None:
    """Describe a value, and append its arrays. None if some part is of no known kind."""
    if isinstance(value, array_type):
        arrays.append(value)
        return ("array",)
    if value is None or isinstance(value, (bool, int, float, str)):
        return "constant", value
    if type(value) in RECORDS:
        kind, fields, _ = RECORDS[type(value)]
        parts = [getattr(value, field) for field in fields]
    elif type(value) is dict:
        kind, parts = "dict", [(key, value[key]) for key in value]
    elif type(value) is list or type(value) is tuple:
        kind, parts = "list" if type(value) is list else "tuple", list(value)
    else:
        return None
    described = [kind]
    for part in parts:
        structure: Any = flatten(part, array_type, arrays)
        if structure is None:
            return None
        described.append(structure)
    return tuple(described)


def unflatten(
    structure: Structure, arrays: Iterator[Any], constant: Callable[[Any], Any] | None = None
) -> Any:
    """Undo `flatten`, passing each plain value through `constant`."""
    kind = structure[0]
    if kind == "array":
        return next(arrays)
    if kind == "constant":
        return structure[1] if constant is None else constant(structure[1])
    parts = [unflatten(part, arrays, constant) for part in structure[1:]]
    if kind == "dict":
        return dict(parts)
    if kind == "list":
        return parts
    return tuple(parts) if kind == "tuple" else _CLASSES[kind](*parts)


def to_text(structure: Structure | None) -> str:
    return json.dumps(structure, separators=(",", ":"))


@lru_cache(_PARSED)
def from_text(text: str) -> Structure:
    def frozen(part: Any) -> Any:
        return tuple(map(frozen, part)) if isinstance(part, list) else part

    return tuple(frozen(json.loads(text)))
