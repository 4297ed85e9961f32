"""Figures of local fits and of bandwidth selection."""

import numpy as np
from matplotlib.axes import Axes

from jqr.plots import style

_POINTS = 400  # Enough for a curve to look smooth at the width of a page.
_LOG_SCALE_RATIO = 20  # Where scores differ by more, a linear axis would hide their minimum.


def drawing_points(x: np.ndarray) -> np.ndarray:
    """Sorted points at which to draw a curve over the range of x.

    Half are evenly spaced, to draw the gaps in x, and half are its quantiles, to draw the clusters.
    """
    even = np.linspace(np.nanmin(x), np.nanmax(x), _POINTS // 2)
    return np.union1d(even, np.nanquantile(x, np.linspace(0, 1, _POINTS // 2)))


def draw_curves(
    ax: Axes | None,
    x: np.ndarray,
    y: np.ndarray,
    at: np.ndarray,
    curves: np.ndarray,
    limits: np.ndarray | None,
    tau: np.ndarray,
    bandwidth: np.ndarray,
) -> Axes:
    """Draw curves over a scatter plot of the data, and return the axes.

    Args:
        ax: Where to draw; by default on a new figure.
        x, y: The data, of shape (rows,).
        at: The x of the curves, of shape (points,).
        curves: Of shape (curves, points).
        limits: Their lower and upper limits, of shape (2, curves, points), if there are any.
        tau, bandwidth: Of shape (curves,), for the legend.
    """
    ax = style.axes(ax)
    style.cloud(ax, x, y)
    for index, colour in zip(np.lexsort((bandwidth, tau)), style.colours(len(tau)), strict=True):
        label = f"τ = {tau[index]:g}"
        if len(set(tau)) < len(tau):
            label += f", h = {bandwidth[index]:.3g}"
        ax.plot(at, curves[index], color=colour, linewidth=1.6, label=label)
        if limits is not None:
            lower, upper = limits[:, index]
            style.band(ax, at, lower, upper, colour)
    ax.set(xlabel="x", ylabel="y")
    style.legend(ax)
    return ax


def draw_scores(
    ax: Axes | None,
    grid: np.ndarray,
    scores: np.ndarray,
    chosen: np.ndarray,
    tau: np.ndarray,
    criterion: str,
) -> Axes:
    """Draw each level's scores against the bandwidth, mark its choice, and return the axes.

    Args:
        ax: Where to draw; by default on a new figure.
        grid: The bandwidths in any order, of shape (bandwidths,).
        scores: Of shape (levels, bandwidths).
        chosen, tau: The chosen bandwidths and their levels, of shape (levels,).
        criterion: The name of the score.
    """
    ax, order = style.axes(ax), np.argsort(grid)
    grid, scores = grid[order], scores[:, order]
    for index, colour in style.by_level(tau):
        finite = np.where(np.isfinite(scores[index]), scores[index], np.nan)
        ax.plot(grid, finite, color=colour, label=f"τ = {tau[index]:g}")
        ax.plot(chosen[index], np.interp(chosen[index], grid, finite), "o", color=colour)
    ax.set(xscale="log", xlabel="bandwidth", ylabel=f"{criterion} score")
    largest = scores[np.isfinite(scores)].max(initial=0)
    if (scores > 0).all() and largest > _LOG_SCALE_RATIO * scores.min():
        ax.set_yscale("log")
    style.legend(ax)
    return ax
