"""The numbers and labels of a frame or a series, as NumPy arrays."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...arguments.integers import refuse_rounding
from ...backends.column_stack import ColumnStack
from . import containers

#: float64 holds every integer of smaller magnitude.
EXACT_INTEGERS = 2**53
#: pandas hands over one column in about the time that it takes to copy this many numbers.
_SHORT_COLUMN = 10_000
_BY_POSITION = "Add or rename them, or pass .to_numpy() to go by position."


def is_numeric(dtype: Any) -> bool:
    return bool(dtype.is_numeric() or dtype.is_boolean())


def labels(series: Any) -> np.ndarray:
    """A series of any type, with None for its nulls."""
    if not series.null_count():
        return np.asarray(series.to_numpy())
    return np.where(series.is_null().to_numpy(), np.array(None), np.array(series.to_list(), object))


def _numbers(name: str, series: Any, *, fitting: bool) -> np.ndarray:
    import narwhals as nw

    dtype = series.dtype
    if not is_numeric(dtype):
        raise TypeError(
            f"Column {series.name!r} of {name} holds {dtype} values, not numbers. Convert or drop "
            "it, or use fit_formula, which encodes text and categories."
        )
    if fitting and dtype.is_integer() and series.null_count():  # the solver will see only floats
        refuse_rounding(f"Column {series.name!r} of {name}", series.drop_nulls().to_numpy())
    values = series.to_numpy()
    if values.dtype.kind not in "fiub":  # nullable booleans, decimals
        values = series.cast(nw.Float64).to_numpy()
    return np.asarray(values)


def _plain_pandas_columns(table: Any, places: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Columns that NumPy already holds. Short ones are taken a whole dtype at a time."""
    dtypes, by_dtype = table.dtypes.tolist(), defaultdict(list)
    for place in places:
        by_dtype[dtypes[place]].append(place)
    for dtype, group in by_dtype.items():
        if not (isinstance(dtype, np.dtype) and dtype.kind in "fiub"):
            continue
        if len(table) <= _SHORT_COLUMN:
            yield from zip(group, table.take(group, axis=1).to_numpy().T, strict=True)
        else:
            yield from ((place, table.iloc[:, place].to_numpy()) for place in group)


def _plain_columns(table: Any, places: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Those columns that need no conversion, without narwhals' cost for each."""
    if containers.is_pandas(table):
        yield from _plain_pandas_columns(table, places)
        return
    polars = hasattr(table, "get_columns")
    if polars and len(table) <= _SHORT_COLUMN and len(places) == table.width:
        dtypes = set(table.dtypes)
        if len(dtypes) == 1 and dtypes.pop().is_float():
            yield from enumerate(table.to_numpy().T)
            return
    columns = table.get_columns() if polars else table.columns
    plain: dict[Any, bool] = {}
    for place in places:
        column = columns[place]
        dtype = column.dtype if polars else column.type
        if dtype not in plain:
            common = containers.wrap(column).dtype
            plain[dtype] = common.is_float() or common.is_integer()
        if plain[dtype] and not (column.null_count() if polars else column.null_count):
            yield place, column.to_numpy()


def _from_series(name: str, value: Any, wanted: Sequence[str] | None) -> tuple[Any, Any]:
    index = containers.index_of(value)
    labelled = index is not None and index.dtype.kind == "O"
    if wanted and labelled and (len(wanted) > 1 or wanted[0] in index):  # one row of a frame
        places = containers.positions(name, list(map(str, index)), wanted, _BY_POSITION)
        return np.array(value.iloc[places], float), None
    series = containers.wrap(value)
    unnamed = series.name is None or series.name == ""
    return _numbers(name, series, fitting=wanted is None), None if unnamed else [str(series.name)]


def to_array(
    name: str, value: Any, wanted: Sequence[str] | None = None
) -> tuple[Any, list[str] | None]:
    """A frame's numbers, with nulls as NaN, and its column names. `wanted` picks columns by name.

    A frame becomes a `ColumnStack`, which copies no long column. Integers without nulls stay so.
    """
    if isinstance(value, containers.NamedColumns):
        numbers = value.columns[0] if value.vector else ColumnStack(value.columns, value.rows)
        return numbers, value.names
    value = containers.native(value)
    if not containers.is_table(value):
        return _from_series(name, value, wanted)
    present = containers.names_of(value)
    names = present if wanted is None else list(wanted)
    places = containers.positions(name, present, names, _BY_POSITION)
    plain = dict(_plain_columns(value, places))
    columns = [
        plain[place]
        if place in plain
        else _numbers(name, containers.column_at(value, place), fitting=wanted is None)
        for place in places
    ]
    return ColumnStack(columns, len(value)), names
