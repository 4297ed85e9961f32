"""Each term's effect on a grid, as the columns of a tidy table or as the panels of a figure."""

__lazy_modules__ = ["jqr.plots.additive"]

from typing import Any

import numpy as np

from jqr.additive.result import AdditiveFit
from jqr.formula.parsing import Formula
from jqr.plots.additive import EffectPanel, Polygons
from jqr.terms import Term
from jqr.terms.variables import days


def grid_labels(grid: list[np.ndarray]) -> list[str]:
    """The labels at each point of a grid, such as "female:north"; "" if it has no factor."""
    named = [axis for axis in grid if axis.dtype == object]
    return [":".join(map(str, point)) for point in zip(*named, strict=True)] or [""] * len(grid[0])


def _numeric_axes(term: Term, grid: list[np.ndarray]) -> list[np.ndarray]:
    return [] if term.reports_slopes else [axis for axis in grid if axis.dtype != object]


def effects_table(
    fit: AdditiveFit, coverage: float | None, simultaneous: bool
) -> dict[str, list[Any]]:
    """The columns of `Model.effects`, with a row for each term, level and point of the grid."""
    names = ["term", "tau", "x", "x2", "level", "effect", *(["lower", "upper"] if coverage else [])]
    columns: dict[str, list[Any]] = {name: [] for name in names}
    for index, (name, term) in enumerate(zip(fit.task.structure.names, fit.terms, strict=True)):
        grid, values, half = fit.effect(index, coverage=coverage, simultaneous=simultaneous)
        axes = (days(x) if x.dtype.kind == "M" else x for x in _numeric_axes(term, grid))
        x, x2, *_ = *axes, np.nan, np.nan
        limits = [] if half is None else [values - half, values + half]
        parts: list[Any] = [name, fit.tau[..., None], x, x2, grid_labels(grid), values, *limits]
        for column, part in zip(columns.values(), parts, strict=True):
            column += np.broadcast_to(part, values.shape).ravel().tolist()
    return columns


def effect_panel(
    fit: AdditiveFit,
    formula: Formula,
    index: int,
    coverage: float | None,
    polygons: Polygons | None,
) -> EffectPanel:
    """What a plot needs of the term at this index."""
    term, parts, tau = fit.terms[index], formula.terms[index], np.ravel(fit.tau)
    polygons = polygons if term.on_map else None
    axes = _numeric_axes(term, term.grid()[1])
    if len(axes) == 2 or polygons is not None:
        coverage = None  # A surface or a map has nowhere to show limits, which are costly.
    grid, values, half = fit.effect(index, coverage=coverage)
    return EffectPanel(
        title=term.name,
        covariates=list(map(str, parts[0].arguments()[0] if parts[0].function else parts)),
        quantity="slope" if term.reports_slopes else "effect",
        tau=tau,
        axes=axes,
        labels=grid_labels(grid),
        values=np.reshape(values, (len(tau), -1)),
        half_width=None if half is None else np.reshape(half, (len(tau), -1)),
        polygons=polygons,
    )
