"""The diagnostic figure. Past a few thousand rows it shows density, and the outliers as points."""

from typing import Any, NamedTuple

import numpy as np
import scipy.special

from ...extras import require

_MOST_POINTS = 4000
_INK, _TREND = "#2a6099", "#c8553d"
_MOST_NAMED = 3
#: The customary marks of a row that is worth a look, and of one that moves the fit.
_COOKS_DISTANCES = 0.5, 1.0
#: The median of |N(0, 1)|.
_NORMAL_MAD = 0.6745
_GUIDE: dict[str, Any] = {"color": "0.5", "linewidth": 1, "linestyle": "--"}


class Plotted(NamedTuple):
    fitted: np.ndarray
    residuals: np.ndarray
    #: The rows' pandas index, or None.
    labels: Any

    def name(self, row: int) -> str:
        label = row if self.labels is None else self.labels[row]
        parts = label if isinstance(label, tuple) else (label,)
        return ", ".join(str(part).removesuffix(" 00:00:00") for part in parts)


def _scatter(axes: Any, x: np.ndarray, y: np.ndarray) -> None:
    if x.size <= _MOST_POINTS:
        axes.scatter(x, y, s=14, color=_INK, alpha=0.7 if x.size < 300 else 0.3, linewidths=0)
        return
    counts, across, up = np.histogram2d(x, y, bins=(120, 90))
    shades = np.ma.masked_equal(counts, 0).T
    # The scale starts under 1, so that a cell with a single row is still plain to see.
    axes.pcolormesh(
        across, up, np.ma.log(shades), cmap="Blues", vmin=-np.log(counts.max() + 1) / 1.2
    )
    axes.use_sticky_edges = False


def _trend(axes: Any, x: np.ndarray, y: np.ndarray) -> None:
    """The means of equally full bins."""
    bins = int(np.clip(x.size // 25, 0, 30))
    if bins > 2:
        which = np.searchsorted(
            np.quantile(x[:: x.size // 20_000 + 1], np.arange(1, bins) / bins), x
        )
        counts = np.bincount(which)
        means = [np.bincount(which, each)[counts > 0] / counts[counts > 0] for each in (x, y)]
        axes.plot(*means, color=_TREND, linewidth=1.5)


def _extremes(size: np.ndarray) -> list[int]:
    if size.size <= _MOST_NAMED:
        return []
    return np.argpartition(-size, _MOST_NAMED)[:_MOST_NAMED].tolist()


def _annotate(axes: Any, name: str, x: float, y: float) -> None:
    """On the side that has more room."""
    on_left = x > np.mean(axes.get_xlim())
    side = {"xytext": (-4, 3), "ha": "right"} if on_left else {"xytext": (4, 3)}
    axes.annotate(name, (x, y), textcoords="offset points", size=8, parse_math=False, **side)


def _normal_quantiles(ranks: Any, count: int) -> Any:
    return scipy.special.ndtri((ranks + 0.5) / count)


def _quantiles(axes: Any, scaled: np.ndarray, names: dict[int, str]) -> None:
    order, count = np.argsort(scaled), scaled.size
    ranks = np.arange(count)
    if count > _MOST_POINTS:  # both tails in full, and the middle thinned
        tail = np.geomspace(1, count / 2, 1500).astype(int) - 1
        ranks = np.unique(np.r_[tail, count - 1 - tail])
    normal = _normal_quantiles(ranks, count)
    axes.scatter(normal, scaled[order[ranks]], s=10, color=_INK, linewidths=0)
    axes.axline((0, 0), slope=1, **_GUIDE)
    axes.margins(0.1)
    for i, name in names.items():
        _annotate(axes, name, _normal_quantiles(np.argmax(order == i), count), scaled[i])


def _cooks_contours(axes: Any, rank: float) -> None:
    """Cook's distance is r²·h / (rank·(1 - h)). The contours do not widen the axes."""
    (_, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    axes.set_autoscale_on(False)
    right = min(right, 1.0)
    leverage = np.linspace(0, right, 200)[1:]
    for distance, style in zip(_COOKS_DISTANCES, (":", "-."), strict=True):
        residual = np.sqrt(distance * rank * (1 - leverage) / leverage)
        if residual[-1] < max(top, -bottom):
            branches = np.r_[leverage, np.nan, leverage], np.r_[residual, np.nan, -residual]
            label = f"Cook's distance {distance:g}"
            axes.plot(*branches, style, color=_TREND, linewidth=1, label=label)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="best", fontsize=8)


def four_panels(
    title: str, given: Plotted, scaled: np.ndarray | None, last: np.ndarray, rank: float = 0
) -> Any:
    """`last` holds the leverages. Without standardised residuals in `scaled`, the weights."""
    pyplot = require("matplotlib.pyplot", "Diagnostics.plot")
    fitted, residuals, by_leverage = given.fitted, given.residuals, scaled is not None
    label, last_label = "Standardised residual", "Leverage"
    if scaled is None:
        spread = np.nanmedian(np.abs(residuals)) / _NORMAL_MAD
        scaled, label, last_label = residuals / (spread or 1), "Residual / MAD", "Weight"
    rows = np.flatnonzero(np.isfinite(fitted + residuals + scaled + last))
    fitted, residuals, scaled, last = fitted[rows], residuals[rows], scaled[rows], last[rows]
    size = np.abs(scaled)
    influence = size**2 * last / (1 - last) if by_leverage else size
    outlying, influential = (
        {i: given.name(int(rows[i])) for i in _extremes(each)} for each in (size, influence)
    )

    figure, ((first, second), (third, fourth)) = pyplot.subplots(
        2, 2, figsize=(9, 7), layout="constrained"
    )
    first.set(title="Residuals against fitted values", xlabel="Fitted value", ylabel="Residual")
    second.set(title="Normal Q-Q", xlabel="Normal quantile", ylabel=label)
    third.set(title="Scale-location", xlabel="Fitted value", ylabel=f"√|{label}|")
    fourth.set(title=f"Residuals against {last_label.lower()}", xlabel=last_label, ylabel=label)
    for axes, x, y, names in (
        (first, fitted, residuals, outlying),
        (third, fitted, np.sqrt(size), outlying),
        (fourth, last, scaled, influential),
    ):
        _scatter(axes, x, y)
        axes.margins(0.1)
        axes.locator_params(axis="x", nbins=5)
        for i, name in names.items():
            _annotate(axes, name, x[i], y[i])
    for axes in (first, fourth):
        axes.axhline(0, **_GUIDE)
    _trend(first, fitted, residuals)
    _trend(third, fitted, np.sqrt(size))
    _quantiles(second, scaled, outlying)
    if by_leverage and rank and rows.size:
        _cooks_contours(fourth, rank)
    if title:
        figure.suptitle(title, parse_math=False)
    return figure
