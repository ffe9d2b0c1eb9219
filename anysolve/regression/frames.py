"""pandas and Polars frames and series, read through narwhals."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends.column_stack import ColumnStack

_BY_POSITION = "Add or rename them, or pass .to_numpy() to go by position."
_LIBRARIES = ("pandas", "polars", "pyarrow", "narwhals")


def is_frame(value: Any) -> bool:
    """Whether this is a frame or a series."""
    if type(value) is np.ndarray or value is None:
        return False
    libraries = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return not libraries.isdisjoint(_LIBRARIES) and wrap(value, strict=False) is not value


def wrap(value: Any, *, strict: bool = True) -> Any:
    import narwhals as nw

    wrapped = nw.from_native(value, allow_series=True, pass_through=not strict)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError("The data frame is lazy. Call .collect() first.")
    return wrapped


def is_table(value: Any) -> bool:
    return is_frame(value) and hasattr(wrap(value), "columns")


def series_of(value: Any) -> list[Any]:
    wrapped = wrap(value)
    return list(wrapped.iter_columns()) if hasattr(wrapped, "columns") else [wrapped]


def check_indexes(named: dict[str, Any]) -> None:
    """pandas rows pair up by label, and arrays by position. Refuse where the two would differ."""
    import narwhals as nw

    indexes: dict[str, Any] = {
        k: nw.maybe_get_index(wrap(v)) for k, v in named.items() if is_frame(v)
    }
    indexes = {name: index for name, index in indexes.items() if index is not None}
    for name, index in indexes.items():
        first, expected = next(iter(indexes.items()))
        if len(index) == len(expected) and not index.equals(expected):
            raise ValueError(
                f"The index of {name} differs from the index of {first}, so their rows may not "
                f"match. Align them with {name}.loc[{first}.index], or pass {name}.to_numpy() to "
                "pair the rows by position."
            )


def is_numeric(dtype: Any) -> bool:
    return bool(dtype.is_numeric() or dtype.is_boolean())


def _numbers(name: str, series: Any) -> np.ndarray:
    import narwhals as nw

    dtype = series.dtype
    if not is_numeric(dtype):
        raise TypeError(
            f"Column {series.name!r} of {name} holds {dtype} values, not numbers. Convert or drop "
            "it, or use fit_formula, which encodes text and categories."
        )
    values = series.to_numpy()
    if values.dtype.kind not in "fiub":  # nullable booleans, decimals
        values = series.cast(nw.Float64).to_numpy()
    return np.asarray(values)


def labels(series: Any) -> np.ndarray:
    """A series of any type, with None for its nulls."""
    if not series.null_count():
        return np.asarray(series.to_numpy())
    return np.where(series.is_null().to_numpy(), np.array(None), np.array(series.to_list(), object))


def _positions(name: str, present: Sequence[Any], wanted: Sequence[str], remedy: str) -> list[int]:
    places = {str(label): i for i, label in enumerate(present)}
    if absent := [column for column in wanted if column not in places]:
        raise ValueError(
            f"{name} lacks the column{'s' * (len(absent) > 1)} {', '.join(map(repr, absent))} "
            f"that the model needs. {remedy}"
        )
    return [places[column] for column in wanted]


def select(name: str, value: Any, wanted: Sequence[str], remedy: str = _BY_POSITION) -> list[Any]:
    columns = series_of(value)
    return [columns[i] for i in _positions(name, [each.name for each in columns], wanted, remedy)]


def to_array(
    name: str, value: Any, wanted: Sequence[str] | None = None
) -> tuple[Any, list[str] | None]:
    """A frame's numbers, with nulls as NaN, and its column names. `wanted` picks columns by name.

    A frame becomes a `ColumnStack`, which copies nothing.
    """
    if not is_table(value):
        import narwhals as nw

        series = wrap(value)
        index: Any = nw.maybe_get_index(series)
        labelled = index is not None and index.dtype.kind == "O"
        if wanted and labelled and (len(wanted) > 1 or wanted[0] in index):  # one row of a frame
            return np.array(value.iloc[_positions(name, index, wanted, _BY_POSITION)], float), None
        unnamed = series.name is None or series.name == ""
        return _numbers(name, series), None if unnamed else [str(series.name)]
    columns = series_of(value) if wanted is None else select(name, value, wanted)
    arrays = [_numbers(name, series) for series in columns]
    return ColumnStack(arrays, len(value)), [str(series.name) for series in columns]
