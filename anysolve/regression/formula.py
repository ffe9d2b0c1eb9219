"""Formulas, through formulaic."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..backends import backend_of
from ..extras import require
from ..solvers import inputs
from . import frames
from .data import unframe
from .ordinary import fit_in_memory
from .result import Fit
from .settings import Settings

# A name in backticks or in Q(), else a string to skip, else a name that is no call or keyword.
_NAME = re.compile(
    r"""`([^`]*)`|Q\(["'](.*?)["']\)|"[^"]*"|'[^']*'|(?<![\w.])([^\W\d]\w*)(?![\w(]|=[^=])"""
)


def _table(frame: Any, wanted: set[str]) -> Any:
    """Some columns as a plain pandas frame: floats with NaN, categories, or objects with None."""
    import narwhals as nw

    pandas = require("pandas", "fit_formula")
    if not frames.is_table(frame):
        raise TypeError(f"A formula needs a data frame, but got {type(frame).__name__}.")
    columns = {}
    for series in frames.series_of(frame):
        name, dtype = str(series.name), series.dtype
        if name not in wanted:
            continue
        if frames.is_numeric(dtype):
            columns[name] = frames.to_array(name, series.to_native())[0]
        elif dtype.is_temporal():
            columns[name] = series.to_numpy()
        else:
            values = pandas.Series(frames.labels(series), dtype=object)
            native = series.to_native()
            if dtype == nw.Enum:  # keep the order of the levels
                values = pandas.Categorical(values, categories=list(dtype.categories))
            elif isinstance(native.dtype, pandas.CategoricalDtype):
                values = pandas.Categorical(values, categories=list(native.dtype.categories))
            columns[name] = values
    return pandas.DataFrame(columns, index=range(len(frame)))


def _complete(table: Any) -> Any:
    """The rows without a gap, and only the categories that occur in them."""
    rows = table.dropna()
    categorical = rows.select_dtypes("category")
    return rows.assign(
        **{name: categorical[name].cat.remove_unused_categories() for name in categorical}
    )


def _mentioned(parsed: Any) -> set[str]:
    """The names in a formula. Before it is evaluated, formulaic misses those inside `center(x)`."""
    factors = [
        factor for side in (parsed.lhs, parsed.rhs) for term in side for factor in term.factors
    ]
    names = {factor.expr for factor in factors if factor.eval_method.value == "lookup"}
    code = " ".join(factor.expr for factor in factors if factor.eval_method.value == "python")
    return names | {name for match in _NAME.findall(code) for name in match if name}


def _build(spec: Any, table: Any, **options: Any) -> Any:
    formulaic = require("formulaic", "fit_formula")
    try:
        with np.errstate(all="ignore"):
            return formulaic.model_matrix(spec, table, context={}, na_action="ignore", **options)
    except formulaic.errors.FormulaicError as cause:
        raise ValueError(f"The formula cannot be evaluated on this frame: {cause}") from None


def _levels(spec: Any) -> dict[str, list[Any]]:
    return {
        name: list(state["categories"])
        for name, (_, state) in spec.encoder_state.items()
        if "categories" in state
    }


def _spread_out(matrix: Any, frame: Any, rows: Any) -> Any:
    """The encoded rows back in their places, with NaN for the others, and no intercept column."""
    import narwhals as nw

    pandas = require("pandas", "fit_formula")
    spec = matrix.model_spec
    kept = [j for term, columns in spec.term_indices.items() if str(term) != "1" for j in columns]
    if dates := [name for name, dtype in matrix.dtypes.items() if dtype.kind in "mM"]:
        raise TypeError(
            f"Column {dates[0]!r} holds dates. Convert it to a number, such as days since a start."
        )
    values = np.full((len(frame), len(kept)), np.nan)
    values[rows] = matrix.to_numpy(dtype=float)[:, kept]
    index = nw.maybe_get_index(frames.wrap(frame))
    return pandas.DataFrame(
        values, index=index, columns=[spec.column_names[j] for j in kept], copy=False
    )


def _as_frame(frame: Any) -> Any:
    return require("pandas", "fit_formula").DataFrame(frame) if isinstance(frame, dict) else frame


def _column(frame: Any, value: Any) -> Any:
    """The frame's column, if `value` names one."""
    return (
        frames.select("The frame", frame, [value])[0].to_native()
        if isinstance(value, str)
        else value
    )


@dataclass
class FormulaEncoder:
    """The training encoding: the levels of each factor, and the state of each transform."""

    formula: str
    left: Any
    right: Any
    weights_column: str | None

    @property
    def has_weights(self) -> bool:
        return self.weights_column is not None

    def _encode(self, spec: Any, frame: Any) -> Any:
        frame, wanted = _as_frame(frame), set(map(str, spec.required_variables))
        table = _table(frame, wanted)
        frames.select("The frame", table, sorted(wanted))
        rows = _complete(table)
        if levels := _levels(spec):
            self._refuse_unseen(spec, levels, rows)
        return _spread_out(_build(spec, rows), frame, rows.index)

    @staticmethod
    def _refuse_unseen(spec: Any, levels: dict[str, list[Any]], rows: Any) -> None:
        """formulaic would only warn, and encode an unseen category as the first one."""
        formulaic = require("formulaic", "fit_formula")
        factors = [factor for factor in spec.factors if factor.expr in levels]
        terms = [formulaic.parser.types.Term([factor]) for factor in factors]
        fresh = formulaic.ModelSpec(
            formula=formulaic.Formula(terms), transform_state=dict(spec.transform_state)
        )
        for name, found in _levels(_build(fresh, rows).model_spec).items():
            if unseen := [level for level in found if level not in levels[name]]:
                raise ValueError(
                    f"{name} has the categor{'ies' if len(unseen) > 1 else 'y'} "
                    f"{', '.join(map(repr, unseen[:10]))}, which the fit never saw. Drop those "
                    "rows, or recode them as a known category."
                )

    def features(self, frame: Any) -> Any:
        return self._encode(self.right, frame)

    def targets(self, frame: Any) -> Any:
        return _targets(self._encode(self.left, frame))

    def weights(self, frame: Any, given: Any) -> Any:
        return _column(_as_frame(frame), self.weights_column if given is None else given)


def _targets(frame: Any) -> Any:
    return frame.iloc[:, 0] if frame.shape[1] == 1 else frame


def _absent_rows(frame: Any, weights: Any, missing: str) -> np.ndarray:
    """Rows that take no part, and so must not shape the encoding."""
    absent = np.zeros(len(frame), bool)
    if weights is None:
        return absent
    values = inputs.gather({"weights": unframe("weights", weights)[0]})[2][0]
    if tuple(values.shape) != absent.shape:
        return absent
    values = backend_of(values).to_numpy(values)
    return np.asarray((values == 0) | (np.isnan(values) & (missing == "drop")))


def _parse(formula: str, frame: Any) -> Any:
    formulaic = require("formulaic", "fit_formula")
    names = [str(series.name) for series in frames.series_of(frame)]
    try:
        parsed = formulaic.Formula(formula, _context={"__formulaic_variables_available__": names})
    except formulaic.errors.FormulaicError as cause:
        raise ValueError(f"The formula {formula!r} cannot be read: {cause}") from None
    if not (
        hasattr(parsed, "lhs")
        and all(isinstance(side, formulaic.SimpleFormula) for side in (parsed.lhs, parsed.rhs))
    ):
        raise ValueError(f'The formula {formula!r} must have the form "target ~ features".')
    return parsed


def fit_formula(formula: str, data: Any, **options: Any) -> Fit:
    """`fit`, with the columns of a pandas or Polars frame chosen and encoded by a formula.

    A formula is Python code: never take one from someone you do not trust. Column names and cell
    values are never evaluated. `options` are those of `fit`; `weights` and `clusters` may be
    column names. `predict`, `score` and `diagnose` then take a frame.

    Examples
    --------
    >>> frame = {"y": [1, 3, 15, 17], "x": [0, 1, 2, 3], "g": ["a", "a", "b", "b"]}
    >>> model = fit_formula("y ~ x + g", frame)
    >>> model.names, model.params.round(6)
    (['Intercept', 'x', 'g[T.b]'], array([ 1.,  2., 10.]))
    """
    frame, settings = _as_frame(data), Settings(**options)
    if not frames.is_table(frame):
        raise TypeError(f"data must be a pandas or Polars frame, but is {type(data).__name__}.")
    parsed = _parse(formula, frame)
    has_intercept = any(str(term) == "1" for term in parsed.rhs)
    if has_intercept and not settings.intercept:  # the first factor then keeps all its levels
        parsed, has_intercept = _parse(formula + " - 1", frame), False
    elif options.get("intercept") and not has_intercept:
        raise ValueError(
            f"intercept=True contradicts the formula {formula!r}. Leave one of them out."
        )

    weights, clusters = _column(frame, settings.weights), settings.clusters
    several = isinstance(clusters, list | tuple) and len(clusters) <= 2
    clusters = [_column(frame, each) for each in clusters] if several else _column(frame, clusters)
    table = _table(frame, _mentioned(parsed))
    absent = _absent_rows(frame, weights, settings.missing)
    gaps = table.isna().to_numpy() & ~absent[:, None]
    if settings.missing == "raise" and gaps.any():
        row, column = np.argwhere(gaps)[0]
        raise ValueError(
            f"Column {table.columns[column]!r} has a missing value (NaN) at row {row}. Fill it, "
            'or pass missing="drop" to leave such rows out.'
        )
    rows = _complete(table[~absent])
    if len(rows) == 0:
        raise ValueError(
            "No row of the frame is complete in the formula's columns. Fill or drop them."
        )
    matrices = _build(parsed, rows)
    if _levels(matrices.lhs.model_spec):
        raise TypeError(
            f"The target of {formula!r} is categorical. Regression needs numbers there."
        )
    named = settings.weights if isinstance(settings.weights, str) else None
    encoder = FormulaEncoder(formula, matrices.lhs.model_spec, matrices.rhs.model_spec, named)
    X, y = (_spread_out(side, frame, rows.index) for side in (matrices.rhs, matrices.lhs))
    settings = replace(settings, intercept=has_intercept, weights=weights, clusters=clusters)
    fitted = fit_in_memory(X, _targets(y), settings)
    return Fit(fitted._state, fitted._model, encoder)
