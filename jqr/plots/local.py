"""Figures of local fits and of bandwidth selection."""

import warnings

import numpy as np
from matplotlib.axes import Axes

from jqr.core.checks import FitWarning
from jqr.local.bandwidth.selection import Selection
from jqr.local.result import LocalFit
from jqr.plots import style

_POINTS = 400


def plot_fit(fit: LocalFit, ax: Axes | None, coverage: float | None) -> Axes:
    ax, sample = style.axes(ax), fit.setting.sample
    used = np.asarray(sample.weight) > 0
    x, y = np.asarray(sample.x)[used], np.asarray(sample.y_scale.undo(sample.y))[used]
    style.cloud(ax, sample.shown(x), y)
    shown = x if fit.points is None else np.ravel(fit.points)
    # Even points draw the gaps, and quantiles of x draw the clusters.
    even = np.linspace(np.nanmin(shown), np.nanmax(shown), _POINTS // 2)
    points = sample.shown(np.union1d(even, np.nanquantile(shown, np.linspace(0, 1, _POINTS // 2))))
    with warnings.catch_warnings():
        # An empty window shows as a gap.
        warnings.filterwarnings("ignore", ".*no row in the window", FitWarning)
        curves = np.reshape(fit.predict(points), (-1, len(points)))
        limits = None if coverage is None else fit.interval(points, coverage=coverage)
    tau, bandwidth = np.ravel(fit.tau), np.ravel(fit.bandwidth)
    order = np.lexsort((bandwidth, tau))
    for member, colour in zip(order, style.colours(len(tau)), strict=True):
        label = f"τ = {tau[member]:g}"
        if len(set(tau)) < len(tau):
            label += f", h = {bandwidth[member]:.3g}"
        ax.plot(points, curves[member], color=colour, linewidth=1.6, label=label)
        if limits is not None:
            lower, upper = np.reshape(limits, (2, *curves.shape))[:, member]
            style.band(ax, points, lower, upper, colour)
    ax.set(xlabel="x", ylabel="y")
    style.legend(ax)
    return ax


def plot_selection(selection: Selection, ax: Axes | None) -> Axes:
    ax, order = style.axes(ax), np.argsort(selection.bandwidths)
    grid = np.asarray(selection.bandwidths)[order]
    scores = np.reshape(selection.scores, (-1, len(grid)))[:, order]
    tau, best = np.ravel(selection.tau), np.ravel(selection.bandwidth)
    for member, colour in style.by_level(tau):
        finite = np.where(np.isfinite(scores[member]), scores[member], np.nan)
        ax.plot(grid, finite, color=colour, label=f"τ = {tau[member]:g}")
        ax.plot(best[member], np.interp(best[member], grid, finite), "o", color=colour)
    ax.set(xscale="log", xlabel="bandwidth", ylabel=f"{selection.criterion} score")
    if (scores > 0).all() and scores[np.isfinite(scores)].max(initial=0) > 20 * scores.min():
        ax.set_yscale("log")
    style.legend(ax)
    return ax
