"""`jqr smooth`: local quantile or expectile curves from a file."""

__lazy_modules__ = ["jqr.plots.style"]

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jqr.cli import common
from jqr.cli.common import LossName, Numbers, Output, Reading, Stream
from jqr.core import checks, text
from jqr.core.losses import loss_named
from jqr.core.threads import progress
from jqr.io.reading import read_sheet
from jqr.io.writing import write_table
from jqr.local.bandwidth.selection import select_for_method
from jqr.local.fit import fit_local
from jqr.local.method import LocalMethod
from jqr.local.result import LocalFit
from jqr.local.setting import check_fit_count
from jqr.plots.style import panels, plain
from jqr.terms.variables import Labels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PANELS = 36  # In a figure of more than six by six, no panel could be read.
_SECONDS_PER_DAY = 86_400


class GroupFit(NamedTuple):
    """The rows that have one label of `--by`, and their curves."""

    label: str | None
    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    fit: LocalFit


def smooth(
    file: Stream,
    /,
    *,
    x: str,
    y: str,
    tau: Numbers = (0.1, 0.5, 0.9),
    by: str | None = None,
    output: Output = None,
    plot: Path | None = None,
    save: Path | None = None,
    loss: LossName = "quantile",
    bandwidth: float | None = None,
    criterion: str | None = None,
    kernel: str = "epanechnikov",
    solver: str = "exact",
    weights: str | None = None,
    interval: float | None = None,
    points: int | None = None,
    reading: Reading = None,
) -> None:
    """Fit local linear curves of y on x, and print a summary.

    Example: jqr smooth growth.csv --x age --y height --tau 0.1 0.5 0.9 --plot curves.png

    Args:
        file: Delimited text, a workbook or Parquet, or - for standard input.
        x: The column of the covariate: numbers or dates.
        y: The column of the response.
        tau: The levels, each between 0 and 1.
        by: A column of labels; each label gets its own curves.
        output: Write the curves to this table, or - for standard output; a row for each x.
        plot: Draw the curves in this file (.png, .pdf or .svg).
        save: Keep the fit in this file, for jqr predict. It holds the data.
        loss: The kind of curve.
        bandwidth: Use this bandwidth, in the units of x or in days, and the exact loss.
        criterion: Choose the bandwidth of the exact fit by auto, cv, gcv, aicc, rice, aic,
            sparsity, plug-in or yu-jones. The default fit is more accurate than any of these.
        kernel: epanechnikov, gaussian, biweight, triweight, tricube, triangular or uniform.
        solver: For quantiles, exact or irls.
        weights: A column of row weights.
        interval: Add pointwise confidence limits of this coverage, such as 0.95.
        points: Write the curves at this many evenly spaced x instead.
    """
    levels = np.unique(checks.levels(tau))
    if bandwidth is not None and criterion is not None:
        raise ValueError("Give --bandwidth or --criterion, not both.")
    if points is not None and points < 2:
        raise ValueError("--points must be at least 2.")
    if save is not None and by is not None:
        raise ValueError("--save keeps one fit, so it cannot go with --by.")
    common.check_interval(interval)
    common.check_paths([file], plot, save, output)
    names = [name for name in (x, y, by, weights) if name is not None]
    sheet = read_sheet(file, names, reading).without_totals(names)
    xs, ys, ws = sheet.numbers(x, dates=True), sheet.numbers(y), sheet.weights(weights)
    labels = Labels.read("--by", np.zeros(len(ys)) if by is None else sheet.labels(by))
    complete = checks.complete_rows(np.isnan(xs) | np.isnan(ys) | labels.missing(), ws)
    labels = labels.settled(complete)
    count = len(labels.labels)
    if plot is not None and count > _MOST_PANELS:
        raise ValueError(f"--plot draws up to {_MOST_PANELS} groups, and {by!r} has {count:,}.")
    check_fit_count(len(levels), max(int(complete.sum()), count * (points or 0)))
    # A fit measures dates in seconds, and this command in days.
    unit = _SECONDS_PER_DAY if xs.dtype.kind == "M" else 1
    given = None if bandwidth is None else bandwidth * unit
    rho = loss_named(loss)
    method = LocalMethod(rho, kernel, solver=solver if rho.kinked else "exact")

    groups = []
    for code, label in enumerate(progress(labels.labels, "Groups") if by else labels.labels):
        rows = complete & (labels.codes == code)
        fit = _fit(method, xs[rows], ys[rows], ws[rows], levels, given, criterion)
        groups.append(GroupFit(str(label) if by else None, xs[rows], ys[rows], ws[rows], fit))

    title = f"Local linear {loss}s of {y} on {x}, {kernel} kernel"
    common.say("\n".join([title, *(_summary(group, by, unit) for group in groups)]), output)
    if plot is not None:
        common.draw(plot, lambda figure: _draw(figure, groups, x, y, by, interval))
    if output is not None:
        columns = zip(*(_curves(group, by, x, points, interval) for group in groups), strict=True)
        joined, keys = list(map(_joined, columns)), 2 if by else 1
        write_table(output, joined[:keys], joined[keys:])
    if save is not None:  # Last, so that a run that fails leaves an earlier fit in place.
        groups[0].fit.save(save)


def _fit(
    method: LocalMethod,
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    levels: np.ndarray,
    bandwidth: float | None,
    criterion: str | None,
) -> LocalFit:
    if criterion is None:
        return fit_local(method, x, y, levels, bandwidth, weights=weights)
    chosen = select_for_method(method, criterion, x, y, levels, weights=weights).bandwidth
    if np.isnan(np.asarray(chosen)).any():
        raise ValueError(f"--criterion {criterion} cannot score these data; leave it out.")
    return fit_local(method, x, y, levels, chosen, weights=weights)


def _summary(group: GroupFit, by: str | None, unit: int) -> str:
    """A table of each level's choices, and of the share of the rows below its curve."""
    fit, rows = group.fit, text.count(len(group.y), "row")
    below = np.average(group.y < fit.predict(), axis=1, weights=group.weights)
    columns: dict[str, Iterable[object]] = {
        "tau": [f"{level:g}" for level in fit.tau],
        "bandwidth" if unit == 1 else "h, in days": fit.bandwidth / unit,
        "smoothing": fit.smoothing,
        "below": [f"{share:.1%}" for share in below],
    }
    heading = f"{by} = {group.label}: {rows}" if by else rows
    return "\n".join(["", heading, *text.table(columns)])


def _curves(
    group: GroupFit, by: str | None, x: str, points: int | None, coverage: float | None
) -> list[tuple[str, np.ndarray]]:
    """The named columns of the output table, for one group."""
    at, first = np.unique(group.x, return_index=True)
    new = None
    if points is not None:
        at = new = at[0] + (at[-1] - at[0]) * np.linspace(0, 1, points)
    curves = common.curves(group.fit, group.fit.setting.method.loss, new, coverage)
    curves = [(name, values[first] if new is None else values) for name, values in curves]
    return [*([(by, np.full(len(at), group.label, object))] if by else []), (x, at), *curves]


def _joined(parts: Iterable[tuple[str, np.ndarray]]) -> tuple[str, np.ndarray]:
    """One named column, from its part in each group."""
    (name, *_), values = zip(*parts, strict=True)
    return name, np.hstack(values)


def _draw(
    figure: "Figure", groups: list[GroupFit], x: str, y: str, by: str | None, coverage: float | None
) -> None:
    for ax, group in zip(panels(figure, len(groups), share_y=True), groups, strict=True):
        group.fit.plot(ax, coverage=coverage)
        ax.set(xlabel=plain(x), ylabel=plain(y), title=plain(f"{by} = {group.label}") if by else "")
