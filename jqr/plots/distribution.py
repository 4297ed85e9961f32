"""Figures of a conditional distribution: a centile chart, and checks of its residuals."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from jqr.core.arrays import effective_rows
from jqr.core.losses import normal_cdf, normal_density, normal_quantile
from jqr.plots import style

_MOST_WORM_POINTS = 1000
_PIT_BINS = 20
_MOST_DEPARTURE = 3  # A wild value is drawn here, where it does not flatten the worm.
_MOST_TICKS = 25  # More labels than this would overlap on an axis.


class CentileChart(NamedTuple):
    """Quantile curves along one covariate.

    Attributes:
        x_name, y_name, title: The labels.
        tau: The levels, in order.
        x: (points,).
        curves: (1 or 3, levels, points). The quantiles, and then any lower and upper limits.
        data: The rows' x and y, if they are to be shown.
    """

    x_name: str
    y_name: str
    title: str
    tau: np.ndarray
    x: np.ndarray
    curves: np.ndarray
    data: tuple[np.ndarray, np.ndarray] | None


def plot_centiles(chart: CentileChart, ax: Axes | None) -> Axes:
    """Draw the chart."""
    ax = style.axes(ax)
    if chart.data is not None:
        style.cloud(ax, *chart.data)
    for level, colour in style.by_level(chart.tau):
        (curve, *limits), tau = chart.curves[:, level], chart.tau[level]
        marker = "_" if len(chart.x) == 1 else None
        ax.plot(
            chart.x,
            curve,
            color=colour,
            marker=marker,
            linewidth=2 if tau == 0.5 else 1,
            label=f"{100 * tau:g}%",
        )
        if limits:
            style.band(ax, chart.x, limits[0], limits[1], colour)
    ax.set(xlabel=style.plain(chart.x_name), ylabel=style.plain(chart.y_name))
    ax.set_title(style.plain(chart.title), fontsize="small", wrap=True)
    style.legend(ax)
    return ax


def _worm(ax: Axes, z: np.ndarray, weight: np.ndarray) -> None:
    """A normal quantile plot less its diagonal, with pointwise 95% limits."""
    order, rows = np.argsort(z), effective_rows(weight)
    level = (weight[order].cumsum() - weight[order] / 2) / weight.sum()
    expected = normal_quantile(level)
    # Evenly in the score, so that thinning keeps every row of the tails.
    shown = np.unique(
        np.searchsorted(expected, np.linspace(expected[0], expected[-1], _MOST_WORM_POINTS))
    )
    level, expected, found = level[shown], expected[shown], z[order][shown]
    half = 1.96 * np.sqrt(level * (1 - level) / rows) / normal_density(expected)
    style.band(ax, expected, -half, half, style.colours(1)[0])
    ax.axhline(0, color="0.6", linewidth=0.8)
    departure = np.clip(found - expected, -_MOST_DEPARTURE, _MOST_DEPARTURE)
    ax.plot(expected, departure, ".", color=style.colours(1)[0], markersize=3)
    ax.set(title="Worm plot", xlabel="normal score", ylabel="z-score less normal score")


def _regions(ax: Axes, table: Mapping[str, ArrayLike], by: str) -> None:
    tau = np.unique(table["tau"])
    below = np.reshape(table["below"], (len(tau), -1))
    names = list(map(style.plain, np.asarray(table["bin"])[: below.shape[1]]))
    for level, colour in style.by_level(tau):
        ax.axhline(tau[level], color=colour, linewidth=0.8)
        ax.plot(below[level], "o", color=colour, markersize=4)
    if len(names) <= _MOST_TICKS:
        ax.set_xticks(range(len(names)), names, rotation=90, fontsize="x-small")
    ax.set(title="Calibration", xlabel=style.plain(by), ylabel="share below each quantile")


def plot_checks(
    z: np.ndarray, weight: np.ndarray, table: Mapping[str, ArrayLike], by: str
) -> Figure:
    """A worm plot, a histogram of the probability integral transform, and shares by region."""
    figure = style.new_figure()
    figure.set_size_inches(12, 4)
    worm, histogram, regions = map(style.axes, figure.subplots(1, 3))
    _worm(worm, z, weight)
    histogram.hist(
        normal_cdf(z), _PIT_BINS, range=(0, 1), weights=weight, density=True, color="0.75"
    )
    histogram.axhline(1, color=style.colours(1)[0])
    histogram.set(title="Probability integral transform", xlabel="cdf", ylabel="density")
    _regions(regions, table, by)
    return figure
