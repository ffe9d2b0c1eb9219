"""`fit_formula`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..backends import backend_of
from ..extras import require
from ..solvers import inputs
from . import frames
from .data import unframe
from .encoding import Side, as_frame
from .ordinary import fit_in_memory
from .result import Fit
from .settings import Settings


def _named(frame: Any, value: Any) -> Any:
    """The frame's column, if `value` names one."""
    if not isinstance(value, str):
        return value
    return frames.select("The frame", frame, [value], remedy="Add or rename it.")[0].to_native()


def _targets(frame: Any) -> Any:
    return frame.iloc[:, 0] if frame.shape[1] == 1 else frame


@dataclass
class FormulaEncoder:
    formula: str
    left: Side
    right: Side
    weights_column: str | None
    cluster_columns: list[str]

    def features(self, frame: Any) -> Any:
        return self.right.encode(as_frame(frame))

    def targets(self, frame: Any) -> Any:
        return _targets(self.left.encode(as_frame(frame)))

    def weights(self, frame: Any, given: Any) -> Any:
        return _named(as_frame(frame), self.weights_column if given is None else given)

    def clusters(self, frame: Any) -> list[Any]:
        return [_named(as_frame(frame), name) for name in self.cluster_columns]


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
    frame, settings = as_frame(data), Settings(**options)
    parsed = _parse(formula, frame)
    has_intercept = any(str(term) == "1" for term in parsed.rhs)
    if has_intercept and not settings.intercept:  # the first factor then keeps all its levels
        parsed, has_intercept = _parse(formula + " - 1", frame), False
    elif options.get("intercept") and not has_intercept:
        raise ValueError(
            f"intercept=True contradicts the formula {formula!r}. Leave one of them out."
        )

    given = settings.clusters
    several = isinstance(given, list | tuple) and len(given) <= 2
    labels = list(given) if several else [given]
    weights, clusters = _named(frame, settings.weights), [_named(frame, each) for each in labels]
    left, right = (Side.of(terms, frame) for terms in (parsed.lhs, parsed.rhs))
    tables = left.table(frame), right.table(frame)
    absent = _absent_rows(frame, weights, settings.missing)
    for table in tables:
        gaps = table.isna().to_numpy(bool) & ~absent[:, None]
        if settings.missing == "raise" and gaps.any():
            row, column = np.argwhere(gaps)[0]
            raise ValueError(
                f"Column {table.columns[column]!r} has a missing value (NaN) at row {row}. "
                'Fill it, or pass missing="drop" to leave such rows out.'
            )
        absent = absent | gaps.any(axis=1)
    if absent.all():
        raise ValueError(
            "No row of the frame is complete in the formula's columns. Fill or drop them."
        )
    y, X = left.learn(frame, tables[0][~absent]), right.learn(frame, tables[1][~absent])
    if left.levels:
        raise TypeError(
            f"The target of {formula!r} is categorical. Regression needs numbers there."
        )

    settings = replace(
        settings,
        intercept=has_intercept,
        weights=weights,
        clusters=clusters if several else clusters[0],
    )
    fitted = fit_in_memory(X, _targets(y), settings, single=right.single_columns)
    weights_column = options["weights"] if isinstance(options.get("weights"), str) else None
    cluster_columns = [each for each in labels if isinstance(each, str)]
    return Fit(
        fitted._state,
        fitted._model,
        FormulaEncoder(formula, left, right, weights_column, cluster_columns),
    )
