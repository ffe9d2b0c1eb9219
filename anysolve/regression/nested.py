"""F tests of a fit against smaller ones: without some of its terms, or fitted separately.

They need only the fits' states, which `Fit` first brings to the host. So all arrays are NumPy's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..arguments.arrays import check_batches
from ..arguments.values import first_where, in_member
from ..backends import NUMPY
from ..errors import InferenceError
from .fitted import Fitted

#: A power of eps. Two fits of one target agree on its sum of squares to half their digits.
_SAME_SUM_POWER = 0.5
#: One ulp of a residual sum may move an F statistic by this much, or by this share if F is over 1.
_MOST_ROUNDING_IN_F = 5e-3


class Dropped(NamedTuple):
    """What a fit loses without some columns. Each figure broadcasts to (..., 1, k)."""

    df: np.ndarray
    sum_sq: np.ndarray
    fvalue: np.ndarray
    pvalue: np.ndarray


def _echelon(rows: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """A row echelon form by Gaussian elimination, and the column that leads each of its rows.

    An entry is zero if its subtraction cancels to within `tolerance`, which no unit affects.
    """
    rows, leads = rows.copy(), np.full(len(rows), -1)
    for column in range(rows.shape[1]):
        if not (live := np.flatnonzero((leads < 0) & (rows[:, column] != 0))).size:
            continue
        pivot = live[np.argmax(np.abs(rows[live, column]) / np.abs(rows[live]).max(axis=1))]
        leads[pivot], others = column, live[live != pivot]
        multiples = np.outer(rows[others, column] / rows[pivot, column], rows[pivot])
        rest = rows[others] - multiples
        rows[others] = np.where(np.abs(rest) > tolerance * np.abs(multiples), rest, 0)
    return rows, leads


def _restrictions(
    fit: Fitted, columns: Sequence[int], ignoring: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Rows R, where R·params = 0 removes `ignoring` and then `columns`; and how many rows each
    of the two takes, as (..., 1, 2).

    Among dependent columns these are the estimable combinations of no other parameters. The rows
    of `aliases` span all that are estimable, so eliminating the other parameters leaves them.
    """
    inference, n = fit.inference, fit.state.params.shape[-2]
    removed = np.array([*ignoring, *columns], int)
    rows = (removed[:, None] == np.arange(n)).astype(inference.dtype)
    counts = np.array([[len(ignoring), len(columns)]])
    if inference.estimable is None or (plain := inference.estimable[..., removed, 0]).all():
        return rows, counts
    rows, counts = (np.tile(x, (*plain.shape[:-1], 1, 1)) for x in (rows, counts))
    order = np.r_[np.setdiff1d(np.arange(n), removed), removed[::-1]]
    for member in map(tuple, np.argwhere(~plain.all(axis=-1))):
        found, leads = _echelon(fit.state.aliases[member][:, order], inference.estimable_tolerance)
        last_first = np.argsort(-leads)[: np.count_nonzero(leads >= n - len(removed))]
        rows[member][: len(last_first)] = found[last_first][:, np.argsort(order)]
        ignored = np.count_nonzero(leads >= n - len(ignoring))
        counts[member] = ignored, len(last_first) - ignored
    return rows, counts


def drop(fit: Fitted, columns: Sequence[int], ignoring: Sequence[int] = ()) -> Dropped:
    """Test these columns under the fit's covariance, in the model that lacks `ignoring`."""
    inference = fit.inference
    rows, counts = _restrictions(fit, columns, ignoring)
    nothing = np.full_like(inference.rss, np.nan)
    # A wide fit does not say how its columns depend on each other.
    figures = [np.where(inference.df_resid > 0, 0 * inference.rss, np.nan), nothing, nothing]
    for first, count in np.unique(counts.reshape(-1, 2), axis=0).tolist():
        if count and nothing.size:
            found = inference.wald(rows[..., : first + count, :], 0.0, ignored=first)
            these = np.all(counts == (first, count), axis=-1, keepdims=True)
            figures = [np.where(these, *pair) for pair in zip(found, figures, strict=True)]
    return Dropped(counts[..., 1:].astype(inference.dtype), *figures)


def type_two(fit: Fitted) -> tuple[list[str], list[Dropped]]:
    """Each term's name, and its test after all the terms that do not contain it."""
    first = int(fit.model.intercept)
    if fit.encoder is None:
        return fit.names[first:], [drop(fit, [j]) for j in range(first, len(fit.names))]
    terms: dict[tuple[str, ...], list[int]] = {}
    for column, factors in enumerate(fit.encoder.terms(), first):
        terms.setdefault(factors, []).append(column)

    def containing(term: tuple[str, ...]) -> list[int]:
        return [j for other, columns in terms.items() if set(other) > set(term) for j in columns]

    tests = [drop(fit, columns, containing(term)) for term, columns in terms.items()]
    return [":".join(term) for term in terms], tests


def _total(fit: Fitted) -> np.ndarray:
    """The target's sum of squares, before any fixed effects."""
    state = fit.state
    return np.asarray(state.total if state.overall_total is None else state.overall_total)


def _uncentred_total(fit: Fitted) -> np.ndarray:
    everything = drop(fit, range(len(fit.names))).sum_sq
    return np.where(fit.inference.centred, fit.inference.rss + everything, fit.state.total)


def _refuse(wrong: np.ndarray, problem: str, remedy: str, *figures: np.ndarray) -> None:
    if place := first_where(NUMPY, wrong):
        shown = (f"{np.broadcast_to(x, wrong.shape)[place]:.12g}" for x in figures)
        raise ValueError(f"smaller{in_member(place[:-2])} {problem.format(*shown)}. {remedy}")


def _require_nested(fit: Fitted, smaller: Fitted) -> np.ndarray:
    """Refuse what plainly is not. Returns the rounding in a difference of their sums of squares."""
    mine, theirs = fit.inference, smaller.inference
    same_data = (
        'Fit both to the same rows, weights and targets. With missing="drop", first remove the '
        "rows that either fit would drop."
    )
    counts = [each.unstacked(each.state.params).shape[-1] for each in (smaller, fit)]
    if counts[0] != counts[1] or smaller.model.stacked != fit.model.stacked:
        raise ValueError(
            f"smaller has {counts[0]} targets and this fit {counts[1]}, or they were fitted in "
            f"different ways. {same_data}"
        )
    check_batches({"this fit": fit.state.params, "smaller": smaller.state.params})
    nobs = smaller.state.nobs, fit.state.nobs
    _refuse(np.round(nobs[0] - nobs[1]) != 0, "has {} observations, not {}", same_data, *nobs)

    totals = _total(smaller), _total(fit)
    if np.any((mine.centred > 0) != (theirs.centred > 0)):
        totals = _uncentred_total(smaller), _uncentred_total(fit)
    eps = max(NUMPY.eps(each.state.params.dtype) for each in (fit, smaller))
    rounding = eps**_SAME_SUM_POWER * totals[1]
    problem = "has a target whose sum of squares is {}, not {}"
    _refuse(np.abs(totals[0] - totals[1]) > rounding, problem, same_data, *totals)

    df = theirs.df_resid, mine.df_resid
    fewer = np.where(np.isfinite(theirs.rss + mine.rss), df[0] - df[1], np.nan)
    no_smaller = (fewer < 0) | ((fewer == 0) & ~np.any(fewer > 0))
    problem = "has {} residual degrees of freedom, which is no more than this fit's {}"
    _refuse(no_smaller, problem, "Call compare on the fit that has more parameters.", *df)
    problem = "is not nested in this fit, since its residual sum of squares is less: {} against {}"
    remedy = "Choose between such fits by aic, or by score on new rows."
    _refuse(theirs.rss < mine.rss - rounding, problem, remedy, theirs.rss, mine.rss)
    return np.asarray(rounding)


def compare(fit: Fitted, smaller: Fitted) -> tuple[np.ndarray, np.ndarray]:
    """The F statistic for what `smaller` leaves out, and its p-value."""
    rounding, inference = _require_nested(fit, smaller), fit.inference
    extra = smaller.inference.rss - inference.rss
    df = smaller.inference.df_resid - inference.df_resid

    # Testing the columns that smaller lacks subtracts no sums, and suits every covariance.
    if fit.model.columns is not None and smaller.model.columns is not None:
        kept = set(smaller.names)
        test = drop(fit, [j for j, name in enumerate(fit.names) if name not in kept])
        differs = (np.abs(test.sum_sq - extra) > rounding) | (test.df != np.round(df))
        if kept <= set(fit.names) and not np.any(differs & np.isfinite(extra)):
            return test.fvalue, test.pvalue
    if fit.state.meat is not None:
        raise InferenceError(
            f"Cannot give compare: under cov_type={fit.model.cov_type!r} the test needs to know "
            "which parameters smaller leaves out, and the fits' names do not show that. Pass "
            "those parameters to wald_test."
        )
    df = np.where(df > 0, df, np.nan)
    eps = max(NUMPY.eps(each.state.rss.dtype) for each in (fit, smaller))
    statistic = np.maximum(extra, 0) / df / inference.variance
    if np.any(eps * inference.df_resid / df > _MOST_ROUNDING_IN_F * np.maximum(statistic, 1)):
        raise InferenceError(
            "Cannot give compare: on a device without float64, the difference of two sums over so "
            "many rows is lost in their rounding. Pass the parameters that smaller leaves out to "
            "wald_test."
        )
    return inference.f_test(statistic, df)
