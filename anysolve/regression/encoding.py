"""Encode a frame by a formula, through formulaic, and later frames in just the same way."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..extras import require
from . import frames

# A name in backticks or in Q(), else a string to skip, else a name that is no call or keyword.
_NAME = re.compile(
    r"""`([^`]*)`|Q\(["'](.*?)["']\)|"[^"]*"|'[^']*'|(?<![\w.])([^\W\d]\w*)(?![\w(]|=[^=])"""
)
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")


def _pandas() -> Any:
    return require("pandas", "fit_formula")


def as_frame(frame: Any) -> Any:
    frame = _pandas().DataFrame(frame) if isinstance(frame, dict) else frame
    if not frames.is_table(frame):
        raise TypeError(
            f"A formula needs a pandas or Polars frame, but got {type(frame).__name__}."
        )
    return frame


def _names(factor: Any) -> set[str]:
    """Before it has evaluated a factor, formulaic misses the names inside `center(x)`."""
    if factor.eval_method.value == "lookup":
        return {factor.expr}
    return {name for match in _NAME.findall(factor.expr) for name in match if name}


def _column(series: Any) -> Any:
    """A plain pandas series: numbers with NaN, dates, categories, or objects with None."""
    import narwhals as nw

    pandas, dtype, native = _pandas(), series.dtype, series.to_native()
    if frames.is_numeric(dtype):
        return pandas.Series(frames.to_array(str(series.name), native)[0])
    if dtype.is_temporal():
        return pandas.Series(series.to_numpy())
    values = pandas.Series(frames.labels(series), dtype=object)
    if dtype == nw.Enum:  # keep the order of the levels
        return values.astype(pandas.CategoricalDtype(list(dtype.categories)))
    if isinstance(native.dtype, pandas.CategoricalDtype):
        return values.astype(pandas.CategoricalDtype(list(native.dtype.categories)))
    return values.astype(float) if pandas.api.types.infer_dtype(values) in _NUMBERS else values


def _build(spec: Any, table: Any) -> Any:
    formulaic = require("formulaic", "fit_formula")
    try:
        with np.errstate(all="ignore"):
            return formulaic.model_matrix(
                spec, table, context={}, na_action="ignore", output="numpy"
            )
    except formulaic.errors.FormulaicError as cause:
        raise ValueError(f"The formula cannot be evaluated on this frame: {cause}") from None


@dataclass
class Side:
    """One side of a formula, with the kind of each column that it reads."""

    terms: Any
    #: For each column, its dtype in the formula: float64, int64, bool, a date, or object.
    kinds: dict[str, Any]
    #: The columns that were given in single precision.
    single: set[str]
    #: formulaic's record of the levels and transforms, once they are learnt.
    spec: Any = None

    @classmethod
    def of(cls, terms: Any, frame: Any) -> "Side":
        factors = [factor for term in terms for factor in term.factors]
        mentioned = set().union(*map(_names, factors))
        coded = set().union(*(_names(factor) for factor in factors if factor.expr.startswith("C(")))
        side = cls(terms, {}, set())
        for series in frames.series_of(frame):
            if (name := str(series.name)) not in mentioned:
                continue
            dtype = _column(series).dtype
            if dtype.kind in "mM" and any(factor.expr == name for factor in factors):
                raise TypeError(
                    f"Column {name!r} holds dates. Convert it to a number, such as days since a "
                    f"start, or use a part of it, such as I({name}.dt.year)."
                )
            if dtype.kind == "f" and dtype.itemsize < 8:
                side.single.add(name)
            if dtype.kind in "iuf":  # integers would overflow in a product, but make neater labels
                dtype = np.dtype(np.int64 if name in coded and dtype.kind != "f" else float)
            side.kinds[name] = dtype
        return side

    def table(self, frame: Any) -> Any:
        """The columns that it reads, as they come."""
        found = frames.select("The frame", frame, list(self.kinds), remedy="Add or rename them.")
        columns = dict(zip(self.kinds, map(_column, found), strict=True))
        return _pandas().DataFrame(columns, index=range(len(frame)))

    def _conformed(self, rows: Any) -> Any:
        """Complete rows, each column of the kind it had in training, whatever it has now."""
        pandas, columns = _pandas(), {}
        for name, kind in self.kinds.items():
            values = rows[name]
            if kind.kind == "O" and self.spec is None:
                values = (
                    values if kind == np.dtype(object) else values.cat.remove_unused_categories()
                )
            elif kind.kind == "O":
                values = values.astype(object)
            elif kind.kind in "mM":
                values = (pandas.to_datetime if kind.kind == "M" else pandas.to_timedelta)(values)
            else:
                try:
                    numbers = values.astype(float)
                except (ValueError, TypeError):
                    raise TypeError(
                        f"Column {name!r} held numbers in training, but now holds text or dates. "
                        "Convert it."
                    ) from None
                values = values.astype(kind) if (numbers.astype(kind) == numbers).all() else numbers
            columns[name] = values
        return pandas.DataFrame(columns, index=rows.index)

    def learn(self, frame: Any, rows: Any) -> Any:
        matrix = _build(self.terms, self._conformed(rows))
        self.spec = matrix.model_spec
        return self._spread_out(matrix, frame, rows.index)

    @property
    def levels(self) -> dict[str, list[Any]]:
        states = self.spec.encoder_state.items()
        return {
            name: list(state["categories"]) for name, (_, state) in states if "categories" in state
        }

    def encode(self, frame: Any) -> Any:
        rows = self._conformed(self.table(frame).dropna())
        self._refuse_unseen(rows)
        return self._spread_out(_build(self.spec, rows), frame, rows.index)

    def _refuse_unseen(self, rows: Any) -> None:
        """formulaic would only warn, and encode an unseen category as the first one."""
        transforms = require("formulaic.transforms", "fit_formula").TRANSFORMS
        evaluate = require("formulaic.utils.stateful_transforms", "fit_formula").stateful_eval
        levels, state = self.levels, dict(self.spec.transform_state)
        for factor in (factor for factor in self.spec.factors if factor.expr in levels):
            name = factor.expr
            if factor.eval_method.value == "lookup":
                values = rows[name]
            else:
                layers = require("formulaic.utils.layered_mapping", "fit_formula").LayeredMapping
                scope = layers(layers(dict(rows.items()), name="data"), transforms)
                values = evaluate(name, scope, {name: factor.metadata}, state, self.spec)
            found = _pandas().unique(np.asarray(values, object))
            if unseen := [level for level in found if level not in levels[name]]:
                raise ValueError(
                    f"{name} has the categor{'ies' if len(unseen) > 1 else 'y'} "
                    f"{', '.join(map(repr, unseen[:10]))}, which the fit never saw. Drop those "
                    "rows, or recode them as a known category."
                )

    def _kept(self) -> list[tuple[Any, int]]:
        """Each encoded column but the intercept's, with its term."""
        terms = self.spec.term_indices.items()
        return [(term, j) for term, columns in terms if str(term) != "1" for j in columns]

    @property
    def single_columns(self) -> list[bool]:
        """Which encoded columns carry the rounding of single precision."""
        levels = self.levels
        return [
            any(
                _names(factor) & self.single for factor in term.factors if factor.expr not in levels
            )
            for term, _ in self._kept()
        ]

    def _spread_out(self, matrix: Any, frame: Any, rows: Any) -> Any:
        """The encoded rows back in their places, with NaN for the others."""
        import narwhals as nw

        kept = [j for _, j in self._kept()]
        values = np.full((len(frame), len(kept)), np.nan)
        values[rows] = np.asarray(matrix, float)[:, kept]
        index, names = nw.maybe_get_index(frames.wrap(frame)), self.spec.column_names
        return _pandas().DataFrame(
            values, index=index, columns=[names[j] for j in kept], copy=False
        )
