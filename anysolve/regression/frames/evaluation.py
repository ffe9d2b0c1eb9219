"""A factor's values on a whole frame, and what its stateful transforms learn from the used rows."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from . import series
from .expressions import Expression, Step
from .operations import (
    as_floats,
    is_row_value,
    missing_rows,
    operate,
    refuse_rounded_operands,
    spread,
    take,
    tidy,
)


@dataclass
class Learnt:
    """What one call of `center`, `scale`, `poly` or a spline remembers."""

    #: formulaic's own record: a mean, knots, a recurrence.
    state: dict[str, Any]
    #: Further arguments that were computed from the frame, such as `knots=x.quantile(...)`.
    settings: dict[str, Any]
    #: The names of its columns, if it has several and does not simply count them from 0.
    names: Any = None
    #: Its columns add up to one, as a spline's can.
    spans_intercept: bool = False


#: For each stateful step, by the way to it from the root.
type Memory = dict[tuple[str, ...], Learnt]


@dataclass
class Evaluation:
    """One pass of a factor over a frame. Without a `memory`, it learns one."""

    expression: Expression
    columns: dict[str, Any]
    #: The rows that teach the transforms, and that must be within their range.
    used: np.ndarray
    memory: Memory | None = None
    #: If given, receives the result of every step, by the way to it from the root.
    trace: dict[tuple[str, ...], Any] | None = None
    learnt: Memory = field(default_factory=dict)

    def run(self) -> Any:
        """A series, or a data frame if the factor has several columns."""
        label, rows = self.expression.label, len(self.used)
        try:
            with np.errstate(all="ignore"):
                value = self._value(self.expression.root, ())
        except MemoryError:
            raise
        except Exception as cause:
            raise ValueError(
                f"The formula's term {label} cannot be evaluated on this frame: {cause}"
            ) from cause
        if pd.api.types.is_scalar(value) and value is not None:
            value = tidy([value] * rows, rows)
        if not is_row_value(value, rows) or value.ndim > 2:
            remedy = "It must give one value for each."
            if isinstance(value, pd.Series) and len(value) == rows:
                remedy = "End it with .sort_index() to match by row, or .to_numpy() by position."
            raise ValueError(
                f"The term {label} does not line up with the frame's {rows} rows. {remedy}"
            )
        if isinstance(value, np.ndarray) and value.ndim == 2:
            root = self.learnt.get(())
            return pd.DataFrame(value, columns=root and root.names, copy=False)
        return pd.Series(value, copy=False) if isinstance(value, np.ndarray) else value

    def on_used_rows(self, step: Step | str, **scope: Any) -> Any:
        """An option of a transform or a coding, computed from the used rows alone."""
        columns = {name: take(self.columns[name], self.used) for name in self.expression.columns}
        if isinstance(step, Step) and scope:
            return step.run(scope | {key: columns[str(x)] for key, x in step.operands.items()})
        inner = Evaluation(self.expression, columns, np.ones(int(self.used.sum()), bool))
        return inner._value(step, ())

    def _value(self, step: Step | str, path: tuple[str, ...]) -> Any:
        if isinstance(step, str):
            return self.columns[step]
        if step.stateful and step.operands:
            value = self._transformed(step, path)
        else:
            operands = {key: self._value(x, (*path, key)) for key, x in step.operands.items()}
            if self.memory is None:
                refuse_rounded_operands(step, operands)
            value = operate(step, operands, len(self.used))
        if self.trace is not None and step.operands:
            self.trace[path] = value
        return value

    def _transformed(self, step: Step, path: tuple[str, ...]) -> Any:
        """The transform never sees a missing value: one NaN would make its mean NaN."""
        (key, first), *others = step.operands.items()
        data = as_floats(
            "its argument", self._value(first, (*path, key)), checked=self.memory is None
        )
        if isinstance(data, pd.Series) and data.dtype.kind == "b":
            data = series.floats(data)
        complete = ~missing_rows(data)

        def on(rows: np.ndarray) -> Any:
            chosen = data if rows.all() else take(data, rows)
            value = step.run(learnt.settings | {key: chosen, "_state": learnt.state})
            if metadata := getattr(value, "__formulaic_metadata__", None):
                learnt.names = metadata.column_names
                learnt.spans_intercept = metadata.spans_intercept
                value = value.__wrapped__
            value = pd.DataFrame(value) if isinstance(value, dict) else np.asarray(value, float)
            return spread(value, rows)

        teaching = complete & self.used
        if self.memory is None:
            if not teaching.any():
                raise ValueError("no row is complete. Fill or drop the missing values.")
            if np.isinf(np.asarray(data, float)[teaching]).any():
                raise ValueError(f"{step.name} is given an infinite value. Remove or replace it.")
            settings = {name: self.on_used_rows(operand) for name, operand in others}
            learnt = self.learnt[path] = Learnt({}, settings)
            value = on(teaching)
            if (teaching == complete).all():
                return value
        else:
            learnt = self.learnt[path] = self.memory[path]
        try:
            return on(complete)  # an unused row may still feed a lag
        except ValueError:  # or lie outside a spline's range
            return on(teaching)
