"""Figures of a model's effects: curves, surfaces, maps and labelled points."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from jqr.core import checks
from jqr.formula.model import Model
from jqr.formula.reports import labels_of
from jqr.plots import style
from jqr.terms.linear import Linear
from jqr.terms.mrf import Field
from jqr.terms.variables import canonical

_MOST_PANELS = 48
_MOST_TICKS = 25
_DASHES = ("-", "--", ":", "-.")


class _Panel:
    """One term's effect, with a row for each level."""

    def __init__(self, model: Model, place: int, coverage: float | None, polygons: Any) -> None:
        self.term, self.tau = model.fit.terms[place], np.ravel(model.tau)
        self.polygons = polygons if isinstance(self.term, Field) else None
        parts = model.parsed.terms[place]
        covariates = parts[0].arguments()[0] if parts[0].function else parts
        self.names = list(map(style.plain, covariates))
        axes = [] if isinstance(self.term, Linear) else self.term.grid()[1]
        self.numeric = sum(axis.dtype != object for axis in axes)
        # A shaded sheet shows one level, so each needs its own axes.
        self.sheets = self.numeric == 2 or self.polygons is not None
        coverage = None if self.sheets else coverage
        self.grid, values, half = model.fit.effect(place, coverage=coverage, cluster=model.cluster)
        self.values = values.reshape(len(self.tau), -1)
        self.half = None if half is None else half.reshape(self.values.shape)

    def shade(self, ax: Axes, level: int) -> Any:
        return (self._surface if self.polygons is None else self._map)(ax, self.values[level])

    def draw(self, ax: Axes, level: int) -> None:
        ax = style.axes(ax)
        if self.sheets:
            ax.figure.colorbar(self.shade(ax, level), ax=ax, label="effect", shrink=0.8)
            ax.set_title(f"{style.plain(self.term.name)}, τ = {self.tau[level]:g}")
            return
        ax.axhline(0, color="0.8", linewidth=0.8)
        for rank, (member, colour) in enumerate(style.by_level(self.tau)):
            if self.numeric:
                self._curves(ax, member, colour)
            else:
                self._points(ax, member, colour, (rank + 0.5) / len(self.tau) - 0.5)
        kind = "slope" if isinstance(self.term, Linear) else "effect"
        ax.set(title=style.plain(self.term.name), ylabel=kind)
        style.legend(ax)

    def _curves(self, ax: Axes, member: int, colour: Any) -> None:
        labels = np.array(labels_of(self.grid))
        kinds = list(dict.fromkeys(labels))
        for at, label in enumerate(kinds):
            own = labels == label
            name = f"τ = {self.tau[member]:g}" + f", {style.plain(label)}" * bool(label)
            shade = style.colours(len(kinds))[at] if len(self.tau) == 1 else colour
            x, y = self.grid[0][own], self.values[member, own]
            ax.plot(x, y, _DASHES[at % len(_DASHES)], color=shade, label=name)
            if self.half is not None:
                style.band(ax, x, y - self.half[member, own], y + self.half[member, own], shade)
        ax.set_xlabel(self.names[0])

    def _points(self, ax: Axes, member: int, colour: Any, aside: float) -> None:
        labels = list(map(style.plain, labels_of(self.grid)))
        places, values = np.arange(len(labels)), self.values[member]
        marks = {"fmt": "o", "color": colour, "label": f"τ = {self.tau[member]:g}"}
        if len(labels) > _MOST_TICKS:
            order = np.argsort(self.values.mean(0))
            ax.errorbar(places + aside / 2, values[order], markersize=2, **marks)
            ax.set_xlabel(f"{self.names[0]}, in order of effect")
            return
        half = None if self.half is None else self.half[member]
        ax.errorbar(places + aside / 2, values, half, markersize=5, **marks)
        ax.set_xticks(places, labels, rotation=90 * (len(labels) > 6))
        ax.set_xlim(-0.7, len(labels) - 0.3)

    def _norm(self) -> CenteredNorm:
        return CenteredNorm(0, abs(self.values).max() or 1)

    def _surface(self, ax: Axes, values: np.ndarray) -> Any:
        x1, x2, z = (part.reshape(math.isqrt(len(values)), -1) for part in (*self.grid, values))
        ax.set(xlabel=self.names[0], ylabel=self.names[1])
        return ax.contourf(x1, x2, z, 14, cmap=style.DIVERGING, norm=self._norm())

    def _map(self, ax: Axes, values: np.ndarray) -> Any:
        if not isinstance(self.polygons, Mapping):
            raise ValueError("polygons must map each region to its outline.")
        effects, outlines, shades = dict(zip(self.grid[0], values, strict=True)), [], []
        for region, shape in self.polygons.items():
            rings = [shape] if np.ndim(shape[0]) == 1 else list(shape)
            outlines += rings
            shades += [effects.get(canonical(region), np.nan)] * len(rings)
        regions = PolyCollection(outlines, edgecolors="0.4", linewidths=0.2)
        regions.set(array=shades, cmap=style.DIVERGING, norm=self._norm())
        ax.add_collection(regions)
        ax.set(aspect="equal")
        ax.autoscale()
        ax.set_axis_off()
        return regions


def draw_all(figure: Figure, model: Model, coverage: float | None, polygons: Any) -> Figure:
    count = len(model.terms)
    if not 0 < count <= _MOST_PANELS:
        raise ValueError(f"A figure shows 1 to {_MOST_PANELS} terms, and the model has {count}.")
    panels = [_Panel(model, place, coverage, polygons) for place in range(count)]
    views = [
        (panel, level) for panel in panels for level in range(len(panel.tau) if panel.sheets else 1)
    ]
    for ax, (panel, level) in zip(style.panels(figure, len(views)), views, strict=True):
        panel.draw(ax, level)
    return figure


def plot_model(
    model: Model, term: str | None, ax: Axes | None, coverage: float | None, polygons: Any
) -> Any:
    if term is None and ax is None:
        from matplotlib import pyplot

        return draw_all(pyplot.figure(layout="constrained"), model, coverage, polygons)
    term = model.terms[0] if term is None and len(model.terms) == 1 else term
    checks.one_of("term", term, model.terms)
    panel, ax = _Panel(model, model.terms.index(str(term)), coverage, polygons), style.axes(ax)
    if not panel.sheets or len(panel.tau) == 1:
        panel.draw(ax, 0)
        return ax
    ax.set_axis_off()
    ax.set_title(style.plain(term))
    for level, tau in enumerate(panel.tau):
        inset = ax.inset_axes((level / len(panel.tau), 0, 0.9 / len(panel.tau), 0.85))
        shading = panel.shade(inset, level)
        inset.set_title(f"τ = {tau:g}", fontsize="small")
    ax.figure.colorbar(shading, ax=ax, label="effect", shrink=0.8)
    return ax
