"""From the values of a formula's factors to the columns of its terms.

formulaic decides which factors lose a column to keep the design's full rank, and supplies the
contrasts. The columns are built here, where a dummy takes one byte a row.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ...extras import require
from . import series
from .operations import as_floats
from .syntax import Term

#: A design is refused only past both limits: many rows alone are what the caller asked for, but a
#: thousand columns are rarely meant. At 4 GiB the solve takes many minutes, if it fits in memory.
_MANY_COLUMNS = 1000
_MANY_BYTES = 4 * 2**30
#: A solve holds about this many square matrices: the Gram matrix, its factor and their inverses.
_SQUARE_MATRICES = 4


def _contrasts() -> Any:
    return require("formulaic.transforms.contrasts", "fit_formula")


def _listed(labels: list[Any]) -> str:
    return f"categor{'ies' if len(labels) > 1 else 'y'} {', '.join(map(repr, labels[:10]))}"


@dataclass(frozen=True)
class Numbers:
    """A factor that is used as it is. `fields` names its columns, if it is a table."""

    label: str
    fields: list[Any] | None
    spans_intercept: bool = False

    def width(self, reduced: bool) -> int:
        return 1 if self.fields is None else len(self.fields) - reduced

    def names(self, reduced: bool) -> list[str]:
        if self.fields is None:
            return [self.label]
        return [f"{self.label}[{field}]" for field in self.fields[reduced:]]

    def prepare(self, values: Any, needed: np.ndarray) -> Any:
        parts = [values] if values.ndim == 1 else [part for _, part in values.items()]
        if len(parts) != self.width(False):
            raise ValueError(f"The term {self.label} has other columns than it had in training.")
        for part in parts:
            if series.holds_times(part):
                raise TypeError(
                    f"{self.label!r} holds dates or times. Convert it to a number, such as days "
                    f"since a start, or use a part of it, such as I({self.label}.dt.year). "
                    f"C({self.label}) gives each its own dummy."
                )
            if not series.holds_numbers(part) and part.notna().any():
                raise TypeError(
                    f"{self.label!r} holds {part.dtype} values where the formula needs real "
                    "numbers. Convert it."
                )
        return parts

    def columns(self, parts: Any, reduced: bool, *, exact: bool, fitting: bool) -> list[np.ndarray]:
        """With `exact`, integers stay so where they can, for the solver to judge."""

        def column(part: Any) -> np.ndarray:
            if exact and part.dtype.kind in "iu" and not part.hasnans:
                return np.asarray(part.to_numpy(getattr(part.dtype, "numpy_dtype", None)))
            return series.floats(as_floats(repr(self.label), part, checked=fitting))

        return [column(part) for part in parts[reduced:]]


@dataclass(frozen=True)
class Categories:
    """A factor of labels, with one of formulaic's contrasts."""

    label: str
    levels: list[Any]
    contrasts: Any
    spans_intercept: bool = True
    #: The levels were listed in the formula, not learnt.
    declared: bool = False

    @classmethod
    def learn(
        cls,
        label: str,
        values: Any,
        /,
        contrasts: Any = None,
        *,
        levels: Any = None,
        spans_intercept: bool = True,
    ) -> "Categories":
        """From the labels in the used rows. The other arguments are those of `C`."""
        known = _contrasts()
        contrasts = known.TreatmentContrasts if contrasts is None else contrasts
        contrasts = contrasts() if isinstance(contrasts, type) else contrasts
        if not isinstance(contrasts, known.Contrasts):
            contrasts = known.CustomContrasts(contrasts)
        if levels is not None:
            return cls(label, list(levels), contrasts, spans_intercept, declared=True)
        found = pd.Series(values.unique()).astype("category").cat.remove_unused_categories()
        return cls(label, found.cat.categories.tolist(), contrasts, spans_intercept)

    @classmethod
    def hashed(
        cls,
        label: str,
        values: Any,
        /,
        levels: int,
        contrasts: Any = None,
        *,
        spans_intercept: bool = False,
    ) -> "Categories":
        """The other arguments are those of `hashed`."""
        buckets = range(levels)
        return cls.learn(label, values, contrasts, levels=buckets, spans_intercept=spans_intercept)

    def width(self, reduced: bool) -> int:
        """At most: a matrix of the caller's own may have fewer columns."""
        return len(self.levels) - reduced

    def _fields(self, reduced: bool) -> list[Any]:
        if not self.width(reduced):
            return []
        return list(self.contrasts.get_coding_column_names(self.levels, reduced_rank=reduced))

    def names(self, reduced: bool) -> list[str]:
        pattern = self.contrasts.get_factor_format(self.levels, reduced_rank=reduced)
        return [pattern.format(name=self.label, field=field) for field in self._fields(reduced)]

    def _places(self) -> dict[Any, int]:
        return {level: place for place, level in enumerate(self.levels)}

    def prepare(self, values: Any, needed: np.ndarray) -> np.ndarray:
        """Each row's level, or -1. An unknown label in a needed row is refused."""
        codes, labels = pd.factorize(values)
        labels, places = labels.tolist(), self._places()
        # The last entry serves the code -1, which marks a missing label.
        found = np.array([*(places.get(label, -1) for label in labels), -1])
        levels = found.astype(np.min_scalar_type(-len(self.levels) - 1))[codes]
        if (found[:-1] < 0).any():
            unknown = np.unique(codes[needed & (levels < 0) & (codes >= 0)])
            if unseen := [labels[code] for code in unknown]:
                reason = "is not among its levels" if self.declared else "the fit never saw"
                raise ValueError(
                    f"{self.label} has the {_listed(unseen)}, which {reason}. Drop those rows, or "
                    "recode them as a known category."
                )
        return levels

    def columns(self, levels: np.ndarray, reduced: bool, **_: bool) -> list[np.ndarray]:
        if not self.width(reduced):
            return []
        if isinstance(self.contrasts, _contrasts().TreatmentContrasts):
            places, gaps = self._places(), levels < 0
            dummies = (levels == places[field] for field in self._fields(reduced))
            if gaps.any():
                blank = np.where(gaps, np.nan, 0.0)
                return [dummy + blank for dummy in dummies]
            return list(dummies)
        coding = np.asarray(self.contrasts.get_coding_matrix(self.levels, reduced), float)
        return [np.append(column, np.nan)[levels] for column in coding.T]


type Coding = Numbers | Categories


@dataclass(frozen=True)
class Block:
    """A run of columns: every product of one column from each factor, the first varying fastest.

    A factor is *reduced* if it goes without the column that earlier terms already span.
    """

    term: Term
    factors: list[tuple[Coding, bool]]

    @property
    def width(self) -> int:
        return math.prod(coding.width(reduced) for coding, reduced in self.factors)

    @property
    def names(self) -> list[str]:
        names = [coding.names(reduced) for coding, reduced in reversed(self.factors)]
        return [":".join(reversed(product)) for product in itertools.product(*names)]

    def columns(self, prepared: dict[str, Any], *, fitting: bool) -> list[np.ndarray]:
        alone = len(self.factors) == 1 and self.term.scale == 1
        first, *others = (
            coding.columns(prepared[coding.label], reduced, exact=alone, fitting=fitting)
            for coding, reduced in self.factors
        )
        with np.errstate(all="ignore"):
            for factor in others:
                first = [earlier * column for column in factor for earlier in first]
            return first if self.term.scale == 1 else [float(self.term.scale) * x for x in first]


def blocks_of(terms: list[Term], codings: dict[str, Coding]) -> list[Block]:
    """All columns but the intercept. formulaic lays them out for a stand-in frame of two rows."""
    formulaic = require("formulaic", "fit_formula")
    types = require("formulaic.parser.types", "fit_formula")
    spanning = {label: coding for label, coding in codings.items() if coding.spans_intercept}
    if not spanning:
        return [
            Block(term, [(codings[label], False) for label in term.factors])
            for term in terms
            if term.factors
        ]
    aliases = {label: f"factor{i}" for i, label in enumerate(codings)}
    frame = pd.DataFrame(
        {
            alias: pd.Categorical(["a", "b"]) if label in spanning else [0.0, 1.0]
            for label, alias in aliases.items()
        }
    )
    one = [types.Factor("1", eval_method="literal")]
    stand_ins = [
        types.Term([types.Factor(aliases[x], eval_method="lookup") for x in term.factors] or one)
        for term in terms
    ]
    formula = formulaic.SimpleFormula(stand_ins, _ordering="none")
    layout = formulaic.model_matrix(formula, frame, context={}, output="numpy").model_spec.structure
    by_alias = {alias: codings[label] for label, alias in aliases.items()}
    return [
        Block(term, [(by_alias[each.factor.expr], each.reduced) for each in part.factors])
        for term, entry in zip(terms, layout, strict=True)
        for part in entry.scoped_terms
        if part.factors
    ]


def refuse_huge(blocks: list[Block], rows: int) -> None:
    """Before any column is made, refuse an identifier that was taken for a category."""
    width = sum(block.width for block in blocks)
    size = 8 * (rows * width + _SQUARE_MATRICES * min(rows, width) ** 2)
    labelled = [b for b in blocks if any(isinstance(c, Categories) for c, _ in b.factors)]
    if size <= _MANY_BYTES or sum(block.width for block in labelled) <= _MANY_COLUMNS:
        return
    widest = max(labelled, key=lambda block: block.width)
    counts = [f"{len(c.levels):,}" for c, _ in widest.factors if isinstance(c, Categories)]
    raise ValueError(
        f"The term {':'.join(widest.term.factors)!r} has {' × '.join(counts)} levels, so the "
        f"design would be {rows:,} × {width:,} and take {size / 1e9:,.1f} GB to solve. Drop the "
        "term, merge its levels, or convert it if it holds numbers. If you mean it as fixed "
        'effects, put it after a bar, as in "y ~ x | id".'
    )
