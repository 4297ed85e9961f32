"""Figures of an additive model's effects: curves, surfaces, maps and labelled points."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from jqr.core.labels import canonical
from jqr.plots import style

# For each region its outline, (points, 2), or a list of them.
type Polygons = Mapping[Hashable, np.ndarray | Sequence[np.ndarray]]

_MOST_PANELS = 48  # More would make a figure too large to read.
_MOST_TICKS = 25  # More labels than this would overlap on an axis.
_DASHES = ("-", "--", ":", "-.")


class EffectPanel(NamedTuple):
    """One term's effect at some points, for each level.

    Attributes:
        title: The term's name.
        covariates: The names for the axes.
        quantity: "effect" or "slope".
        tau: The levels, (levels,).
        axes: Each numeric covariate, (points,). There is one for a curve, two for a surface on a
            square grid, and none for labelled points or a map.
        labels: That of each point, or "".
        values: (levels, points).
        half_width: Of the confidence limits, like `values`; or None.
        polygons: The outlines, if the labels are regions that are to be drawn as a map.
    """

    title: str
    covariates: list[str]
    quantity: str
    tau: np.ndarray
    axes: list[np.ndarray]
    labels: list[str]
    values: np.ndarray
    half_width: np.ndarray | None
    polygons: Polygons | None

    @property
    def is_shaded(self) -> bool:
        """Whether it is a surface or a map, so that each level needs axes of its own."""
        return len(self.axes) == 2 or self.polygons is not None


def check_panel_count(terms: int) -> None:
    """Refuse a figure before its panels are computed."""
    if not 0 < terms <= _MOST_PANELS:
        raise ValueError(f"A figure shows 1 to {_MOST_PANELS} terms, and the model has {terms}.")


def plot_effects(panels: Sequence[EffectPanel], figure: Figure | None = None) -> Figure:
    """Fill a figure, by default a new one, with all the panels."""
    figure = style.new_figure() if figure is None else figure
    views = [(own, at) for own in panels for at in range(len(own.tau) if own.is_shaded else 1)]
    for ax, (panel, level) in zip(style.panels(figure, len(views)), views, strict=True):
        _draw(style.axes(ax), panel, level)
    return figure


def plot_effect(panel: EffectPanel, ax: Axes | None) -> Axes:
    """Draw one panel. The levels of a surface or a map go side by side within the axes."""
    ax, levels = style.axes(ax), len(panel.tau)
    if not panel.is_shaded or levels == 1:
        _draw(ax, panel, 0)
        return ax
    ax.set_axis_off()
    ax.set_title(style.plain(panel.title))
    for level, tau in enumerate(panel.tau):
        inset = ax.inset_axes((level / levels, 0, 0.9 / levels, 0.85))
        shading = _shade(inset, panel, level)
        inset.set_title(f"τ = {tau:g}", fontsize="small")
    ax.figure.colorbar(shading, ax=ax, label=panel.quantity, shrink=0.8)
    return ax


def _draw(ax: Axes, panel: EffectPanel, shaded_level: int) -> None:
    """Every level of a curve or of points, or one level of a surface or a map."""
    title = style.plain(panel.title)
    if panel.is_shaded:
        ax.figure.colorbar(_shade(ax, panel, shaded_level), ax=ax, label=panel.quantity, shrink=0.8)
        ax.set_title(f"{title}, τ = {panel.tau[shaded_level]:g}")
        return
    ax.axhline(0, color="0.8", linewidth=0.8)
    for rank, (level, colour) in enumerate(style.by_level(panel.tau)):
        if panel.axes:
            _curves(ax, panel, level, colour)
        else:
            _points(ax, panel, level, colour, offset=((rank + 0.5) / len(panel.tau) - 0.5) / 2)
    ax.set(title=title, ylabel=panel.quantity)
    style.legend(ax)


def _curves(ax: Axes, panel: EffectPanel, level: int, colour: np.ndarray) -> None:
    """A curve for each label, told apart by its dashes."""
    labels = list(dict.fromkeys(panel.labels))
    for at, label in enumerate(labels):
        own = np.array(panel.labels) == label
        name = f"τ = {panel.tau[level]:g}" + f", {style.plain(label)}" * bool(label)
        shade = style.colours(len(labels))[at] if len(panel.tau) == 1 else colour
        x, y = panel.axes[0][own], panel.values[level, own]
        ax.plot(x, y, _DASHES[at % len(_DASHES)], color=shade, label=name)
        if panel.half_width is not None:
            half = panel.half_width[level, own]
            style.band(ax, x, y - half, y + half, shade)
    ax.set_xlabel(style.plain(panel.covariates[0]))


def _points(ax: Axes, panel: EffectPanel, level: int, colour: np.ndarray, offset: float) -> None:
    """A point for each label. Many of them are sorted, and shown without names or limits."""
    count, values, name = len(panel.labels), panel.values[level], f"τ = {panel.tau[level]:g}"
    x = np.arange(count) + offset
    if count > _MOST_TICKS:
        order = np.argsort(panel.values.mean(0))
        ax.errorbar(x, values[order], fmt="o", color=colour, label=name, markersize=2)
        ax.set_xlabel(f"{style.plain(panel.covariates[0])}, in order of effect")
        return
    half = None if panel.half_width is None else panel.half_width[level]
    ax.errorbar(x, values, half, fmt="o", color=colour, label=name, markersize=5)
    ax.set_xticks(range(count), list(map(style.plain, panel.labels)), rotation=90 * (count > 6))
    ax.set_xlim(-0.7, count - 0.3)


def _shade(ax: Axes, panel: EffectPanel, level: int) -> ScalarMappable:
    """One level of a surface or a map, on a colour scale that all the levels share."""
    values, norm = panel.values[level], CenteredNorm(0, abs(panel.values).max() or 1)
    if panel.polygons is not None:
        return _map(ax, panel.polygons, dict(zip(panel.labels, values, strict=True)), norm)
    x1, x2, z = (part.reshape(math.isqrt(len(values)), -1) for part in (*panel.axes, values))
    ax.set(xlabel=style.plain(panel.covariates[0]), ylabel=style.plain(panel.covariates[1]))
    return ax.contourf(x1, x2, z, 14, cmap=style.DIVERGING, norm=norm)


def _map(
    ax: Axes, polygons: Polygons, effects: Mapping[str, float], norm: CenteredNorm
) -> ScalarMappable:
    if not isinstance(polygons, Mapping):
        raise ValueError("polygons must map each region to its outline.")
    outlines: list[np.ndarray] = []
    shades = []
    for region, shape in polygons.items():
        rings = [np.asarray(shape)] if np.ndim(shape[0]) == 1 else list(shape)
        outlines += rings
        shades += [effects.get(str(canonical(region)), np.nan)] * len(rings)
    regions = PolyCollection(outlines, edgecolors="0.4", linewidths=0.2)
    regions.set(array=shades, cmap=style.DIVERGING, norm=norm)
    ax.add_collection(regions)
    ax.set(aspect="equal")
    ax.autoscale()
    ax.set_axis_off()
    return regions
