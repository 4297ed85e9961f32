"""Each term's effect on a grid, as the columns of a tidy table or as the panels of a figure."""

__lazy_modules__ = ["jqr.plots.additive"]

from itertools import compress
from typing import Any

import numpy as np

from jqr.additive.result import AdditiveFit
from jqr.distribution.result import DistributionFit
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


def _table(
    fit: AdditiveFit | DistributionFit,
    key: tuple[str, np.ndarray],
    coverage: float | None,
    simultaneous: bool,
) -> dict[str, list[Any]]:
    """`key` is the heading and the values of what the leading axes of an effect run over."""
    names = [
        "term",
        key[0],
        "x",
        "x2",
        "level",
        "effect",
        *(["lower", "upper"] if coverage else []),
    ]
    columns: dict[str, list[Any]] = {name: [] for name in names}
    for index, (name, term) in enumerate(zip(fit.task.structure.names, fit.terms, strict=True)):
        grid, values, half = fit.effect(index, coverage=coverage, simultaneous=simultaneous)
        axes = (days(x) if x.dtype.kind == "M" else x for x in _numeric_axes(term, grid))
        x, x2, *_ = *axes, np.nan, np.nan
        limits = [] if half is None else [values - half, values + half]
        parts: list[Any] = [name, key[1][..., None], x, x2, grid_labels(grid), values, *limits]
        for column, part in zip(columns.values(), parts, strict=True):
            column += np.broadcast_to(part, values.shape).ravel().tolist()
    return columns


def effects_table(
    fit: AdditiveFit, coverage: float | None, simultaneous: bool
) -> dict[str, list[Any]]:
    """The columns of `Model.effects`, with a row for each term, level and point of the grid."""
    return _table(fit, ("tau", np.asarray(fit.tau)), coverage, simultaneous)


def distribution_table(
    fit: DistributionFit, coverage: float | None, simultaneous: bool
) -> dict[str, list[Any]]:
    """The columns of `Distribution.effects`. A term has rows for each predictor that it is in."""
    roles, names = (
        {"location": fit.roles.location, "scale": fit.roles.scale},
        fit.task.structure.names,
    )
    columns = _table(fit, ("predictor", np.array(list(roles))), coverage, simultaneous)
    present = {(names[term - 1], role) for role, terms in roles.items() for term in terms}
    kept = [pair in present for pair in zip(columns["term"], columns["predictor"], strict=True)]
    return {name: list(compress(values, kept)) for name, values in columns.items()}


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
