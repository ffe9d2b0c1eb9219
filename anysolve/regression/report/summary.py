"""What goes into a fit's tables. Only small results come to the host."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...backends import NUMPY, Array
from .. import distributions, grouping, nested
from ..collinearity import listed
from ..fitted import Fitted
from ..settings import hac_lags
from .rendering import Grid, Summary, Table, number, probability

_MOST_SHOWN = 3
#: Frequency weights that sum this near to a whole number print as one.
_WHOLE = 1e-6
_STARS = ((0.001, "***"), (0.01, "**"), (0.05, "*"), (0.1, "."))


def _on_host(fit: Fitted, x: Array) -> np.ndarray:
    """A (..., rows, 1 or k) figure as (members, targets, rows)."""
    values = fit.backend.to_numpy(fit.unstacked(x))
    members = math.prod(values.shape[:-2])
    return values.reshape(members, *values.shape[-2:]).transpose(0, 2, 1)


def _target_names(fit: Fitted, count: int) -> list[str]:
    return fit.model.targets or (["y"] if fit.model.vector else [f"y{j}" for j in range(count)])


def _long_table(fit: Fitted, label: str, names: Sequence[str], figures: dict[str, Array]) -> Table:
    columns = {name: _on_host(fit, x) for name, x in figures.items()}
    member, target, row = np.indices(next(iter(columns.values())).shape).reshape(3, -1)
    table = Table()
    if fit.unstacked(fit.state.params).ndim > 2:
        table["member"] = member
    if (groups := grouping.labels_of(fit.model)) is not None:
        table["group"] = groups[member]
    if not fit.model.vector:
        table["target"] = np.array(_target_names(fit, int(target.max(initial=0)) + 1))[target]
    table[label] = np.array(names)[row]
    table.update({name: column.flatten() for name, column in columns.items()})
    return table


def coefficients(fit: Fitted, level: float) -> Table:
    inference = fit.inference
    figures = {"estimate": inference.params}
    if fit.refusal("stderr") is None:
        with fit.backend.computing():
            estimate = fit.backend.cast(inference.params, inference.dtype)
            t, half = (
                inference.t_statistic(estimate, inference.stderr),
                inference.stderr * inference.t_quantile(level),
            )
            figures |= {"stderr": inference.stderr, "tvalue": t, "pvalue": inference.t_pvalue(t)}
            figures |= {"low": estimate - half, "high": estimate + half}
    return _long_table(fit, "name", fit.names, figures)


def anova(fit: Fitted) -> Table:
    inference, xp = fit.inference, fit.backend.xp
    f, nothing = inference.classical_f, inference.rss * xp.nan
    p = distributions.upper_f(fit.backend, f, inference.df_model, inference.df_variance)

    def column(*entries: Array) -> Array:
        return xp.concat(xp.broadcast_arrays(*entries, nothing)[:-1], axis=-2)

    df = column(inference.df_model, inference.df_resid, inference.df_model + inference.df_resid)
    squares = column(inference.explained, inference.rss, fit.state.total)
    figures = {"df": df, "sum_sq": squares, "mean_sq": xp.where(df > 0, squares / df, xp.nan)}
    figures |= {"fvalue": column(f, nothing, nothing), "pvalue": column(p, nothing, nothing)}
    return _long_table(fit, "source", ["regression", "residual", "total"], figures)


def anova_by_term(fit: Fitted) -> Table:
    """For a fit on the host."""
    inference, nothing = fit.inference, fit.inference.rss * np.nan
    with NUMPY.computing():
        names, rows = nested.type_two(fit)
        rows.append(nested.Dropped(inference.df_resid, inference.rss, nothing, nothing))
        df, squares, f, p = (
            np.concatenate(np.broadcast_arrays(*column, nothing)[:-1], axis=-2)
            for column in zip(*rows, strict=True)
        )
        figures = {"df": df, "sum_sq": squares, "mean_sq": np.where(df > 0, squares / df, np.nan)}
    return _long_table(fit, "source", [*names, "residual"], figures | {"fvalue": f, "pvalue": p})


class _Figures:
    """One member's and target's figures, read on demand."""

    def __init__(self, fit: Fitted, member: int, target: int) -> None:
        self.fit, self.member, self.target = fit, member, target

    def column(self, x: Array) -> Array:
        x = self.fit.unstacked(x)
        place = (*map(int, np.unravel_index(self.member, x.shape[:-2])), slice(None), self.target)
        return self.fit.backend.to_numpy(x[place])

    def __call__(self, x: Array) -> float:
        return float(self.column(x)[0])

    def count(self, x: Array) -> str:
        backend = self.fit.backend
        whole = self(backend.cast(backend.xp.round(x), self.fit.state.rank.dtype))
        return f"{whole:.0f}" if abs(self(x) - whole) < _WHOLE * max(whole, 1) else f"{self(x):g}"


def _coefficient_grid(fit: Fitted, at: _Figures) -> Grid:
    inference = fit.inference
    estimates = at.column(inference.params)
    if fit.refusal("stderr") is not None:
        return Grid(
            [
                ["", "Estimate"],
                *([n, number(e)] for n, e in zip(fit.names, estimates, strict=True)),
            ]
        )
    errors = at.column(inference.stderr)
    t = at.column(inference.t_statistic(inference.params, inference.stderr))
    p = distributions.two_sided_t(NUMPY, t, at.column(inference.df_test))
    letter = "z" if inference.known_variance else "t"
    rows = [["", "Estimate", "Std. Error", f"{letter} value", f"Pr(>|{letter}|)", ""]]
    for name, *figures, chance in zip(fit.names, estimates, errors, t, p, strict=True):
        stars = next((mark for bound, mark in _STARS if chance < bound), "")
        rows.append([name, *map(number, figures, (6, 6, 4)), probability(chance), stars])
    return Grid(rows)


def _goodness(fit: Fitted, at: _Figures) -> list[str]:
    inference, lines = fit.inference, []
    if fit.refusal("sigma") is None and inference.known_variance:
        (chi2, p), df = map(at, inference.chi2), at.count(inference.df_resid)
        lines.append(
            f"Chi-squared: {number(chi2, 4)} on {df} degrees of freedom, p-value: {probability(p)}"
        )
    elif fit.refusal("sigma") is None:
        label = fit.kind.sigma_label
        df = at.count(inference.df_resid)
        lines.append(f"{label}: {number(at(inference.sigma), 4)} on {df} degrees of freedom")
    if fit.refusal("r2") is None:
        r2, adjusted = number(at(inference.r2), 4), number(at(inference.r2_adj), 4)
        uncentred = "" if at(inference.centred) else " (uncentred: the model has no intercept)"
        lines.append(f"R-squared: {r2}, adjusted R-squared: {adjusted}{uncentred}")
    if fit.refusal("fvalue") is None and at(inference.df_model) > 0:
        f, p = map(at, inference.overall_f)
        df = f"{at.count(inference.df_model)} and {number(at(inference.df_test), 12)}"
        lines.append(f"F-statistic: {number(f, 4)} on {df} DF, p-value: {probability(p)}")
    return lines


def _causes(fit: Fitted, at: _Figures) -> list[tuple[str, Any]]:
    """What may cost an estimable parameter its standard error, and which it does, gravest first."""
    state, lags, always = fit.state, fit.model.lags, np.True_
    on_unit_leverage = at.column(fit.inference.on_unit_leverage)
    if state.clusters is not None:
        return [
            ("there is only one cluster", np.bool_(at(state.clusters) < 2)),
            ("the fit matches a whole cluster, whatever its errors are", on_unit_leverage),
            ("the two-way variance is negative", always),
        ]
    return [
        ("there are no more rows than lags", np.bool_(lags is not None and at(state.nobs) <= lags)),
        (fit.kind.no_variance, on_unit_leverage),
        ("the residuals give no variance", always),
    ]


def _caveats(fit: Fitted, at: _Figures) -> list[str]:
    """Why something in the table is NaN."""
    inference, state = fit.inference, fit.state
    if np.isnan(at.column(inference.params)).any():
        if (least := fit.model.min_rows) and (
            fit.model.missing != "propagate" or at(state.nobs) < least
        ):
            return [f"There are fewer than min_rows={least} usable rows, so nothing was fitted."]
        return ["The data holds NaN or infinity, which was propagated."]
    if (reason := fit.refusal("stderr")) is not None:
        return [f"No inference: {reason}."]
    notes, names = [], np.array(fit.names)
    unexplained = np.isnan(at.column(inference.stderr))
    if inference.estimable is not None and not (estimable := at.column(inference.estimable)).all():
        notes.append(
            f"Collinear columns (rank {at(inference.column_rank):.0f} of {names.size}), whose "
            "coefficients are the minimum-norm choice and cannot be estimated: "
            f"{listed(names[~estimable].tolist())}."
        )
        unexplained &= estimable
    if at(inference.df_variance) <= 0:
        notes.append("No residual degrees of freedom are left to estimate the errors.")
    else:
        for cause, concerned in _causes(fit, at):
            if lost := names[unexplained & concerned].tolist():
                notes.append(f"No standard error because {cause}: {listed(lost)}.")
            unexplained &= ~concerned
    if state.clusters is not None and at(state.clusters) - 1 < at(inference.df_model):
        notes.append("There are too few clusters to test all slopes at once.")
    if at(state.total) == 0:
        subject = "is" if inference.known_variance else "and the tests are"
        notes.append(f"The target is constant, so R-squared {subject} undefined.")
    return notes


def _heading(fit: Fitted) -> list[str]:
    model = fit.model
    title = fit.kind.heading()
    title += "" if fit.encoder is None else f": {fit.encoder.formula}"
    facts = [] if model.weight_kind is None else [f"Weights: {model.weight_kind}"]
    if model.cov_type != "classical":
        lags = "" if model.lags is None else f" (Newey-West, {model.lags} lags)"
        facts.append(f"Standard errors: {model.cov_type}{lags}")
    return [title, *facts]


def _sample(fit: Fitted, at: _Figures) -> str:
    state = fit.state
    line = f"Observations: {at.count(state.nobs)}"
    if state.dropped is not None and at(state.dropped):
        line += f" ({at.count(state.dropped)} rows dropped for missing values)"
    line += "" if state.clusters is None else f", clusters: {at.count(state.clusters)}"
    if fit.model.cov_type == "HAC" and fit.model.lags is None:
        line += f", Newey-West lags: {hac_lags(None, at(state.nobs))}"
    return line + (
        f", ridge: {at(state.ridge):g}" if state.ridge is not None and at(state.ridge) else ""
    )


def summarise(fit: Fitted) -> Summary:
    *batch, _, targets = fit.unstacked(fit.state.params).shape
    count = math.prod(batch) * targets
    summary = Summary([*_heading(fit)])
    with fit.backend.computing(), np.errstate(all="ignore"):
        for member, target in (divmod(i, targets) for i in range(min(count, _MOST_SHOWN))):
            at = _Figures(fit, member, target)
            labels = [f"Batch member: {member}"] if batch else []
            if (groups := grouping.labels_of(fit.model)) is not None:
                labels = [f"Group: {groups[member]}"]
            if fit.model.targets or not fit.model.vector:
                labels.append(f"Target: {_target_names(fit, target + 1)[target]}")
            summary.parts += [
                "",
                ", ".join([*labels, _sample(fit, at)]),
                _coefficient_grid(fit, at),
            ]
            summary.parts += ["", *_goodness(fit, at), *fit.kind.remarks(at), *_caveats(fit, at)]
    if count > _MOST_SHOWN:
        summary.parts += [
            "",
            f"{count - _MOST_SHOWN} more fits are not shown. table() holds them all.",
        ]
    if fit.refusal("stderr") is None:
        summary.parts += ["", "Signif. codes: 0 '***' 0.001 '**' 0.01 '*' 0.05 '.' 0.1"]
    return summary
