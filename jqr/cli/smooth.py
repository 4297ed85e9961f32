"""`jqr smooth`: local quantile or expectile curves from a file."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jqr
from jqr.cli import common
from jqr.cli.common import Decimal, LossName, Numbers, Output, Stream
from jqr.core import checks, text
from jqr.core.threads import progress
from jqr.io.reading import read_sheet
from jqr.io.writing import write_table
from jqr.terms.variables import Labels

_MOST_PANELS = 36


class Group(NamedTuple):
    label: str | None
    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    fit: jqr.LocalFit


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
    decimal: Decimal = None,
    date_format: str | None = None,
) -> None:
    """Fit local linear curves of y on x, and print a summary.

    Example: jqr smooth growth.csv --x age --y height --tau 0.1 0.5 0.9 --plot curves.png

    Args:
        file: A CSV, TSV or Parquet file, or - for standard input.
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
        decimal: The decimal mark, where the file leaves it in doubt.
        date_format: How the dates are written, such as %d/%m/%Y, where that is in doubt.
    """
    levels = np.unique(checks.levels(tau))
    if bandwidth is not None and criterion is not None:
        raise ValueError("Give --bandwidth or --criterion, not both.")
    if points is not None and points < 2:
        raise ValueError("--points must be at least 2.")
    if save is not None and by is not None:
        raise ValueError("--save keeps one fit, so it cannot go with --by.")
    common.check_interval(interval)
    common.check_paths([file], plot, output, save)
    names = [name for name in (x, y, by, weights) if name is not None]
    sheet = read_sheet(file, names, decimal, date_format)
    xs, ys = sheet.numbers(x, dates=True), sheet.numbers(y)
    ws = np.ones(len(ys)) if weights is None else checks.weights(sheet.numbers(weights))
    labels = Labels.read("--by", np.zeros(len(ys)) if by is None else sheet.labels(by))
    complete = checks.complete_rows(np.isnan(xs) | np.isnan(ys) | labels.missing(), ws)
    labels = labels.settled(complete)
    count = len(labels.labels)
    if plot is not None and count > _MOST_PANELS:
        raise ValueError(f"--plot draws up to {_MOST_PANELS} groups, and {by!r} has {count:,}.")
    unit = 86_400 if xs.dtype.kind == "M" else 1  # Dates count in seconds inside, and days here.
    given = None if bandwidth is None else bandwidth * unit
    options = {"kernel": kernel} | ({"solver": solver} if loss == "quantile" else {})

    groups = []
    for code, label in enumerate(progress(labels.labels, "Groups") if by else labels.labels):
        rows = complete & (labels.codes == code)
        fit = _fit(xs[rows], ys[rows], levels, given, criterion, loss, weights=ws[rows], **options)
        groups.append(Group(str(label) if by else None, xs[rows], ys[rows], ws[rows], fit))

    title = f"Local linear {loss}s of {y} on {x}, {kernel} kernel"
    common.say("\n".join([title, *(_summary(group, by, unit) for group in groups)]), output)
    if plot is not None:
        common.draw(plot, lambda figure: _draw(figure, groups, x, y, by, interval))
    if output is not None:
        columns = zip(*(_curves(group, by, x, points, interval) for group in groups), strict=True)
        write_table(output, [(own[0][0], np.hstack([part for _, part in own])) for own in columns])
    if save is not None:  # Last, so that a run that fails leaves an earlier fit in place.
        groups[0].fit.save(save)


def _fit(
    x: Any, y: Any, levels: Any, bandwidth: Any, criterion: str | None, loss: str, **options: Any
) -> jqr.LocalFit:
    if criterion is not None:
        chosen = jqr.select_bandwidth(x, y, levels, criterion=criterion, loss=loss, **options)
        bandwidth = chosen.bandwidth
        if np.isnan(bandwidth).any():
            raise ValueError(f"--criterion {criterion} cannot score these data; leave it out.")
    local = jqr.local_quantile if loss == "quantile" else jqr.local_expectile
    return local(x, y, levels, bandwidth, **options)


def _summary(group: Group, by: str | None, unit: int) -> str:
    fit, rows = group.fit, text.count(len(group.y), "row")
    below = np.average(group.y < fit.predict(), axis=1, weights=group.weights)
    lines = [f"\n{by} = {group.label}: {rows}" if by else f"\n{rows}"]
    width_name = "bandwidth" if unit == 1 else "h, in days"
    lines.append(f"{'tau':>8} {width_name:>11} {'smoothing':>11} {'below':>8}")
    columns = fit.tau, fit.bandwidth, fit.smoothing, below
    for tau, bandwidth, width, share in zip(*columns, strict=True):
        lines.append(f"{tau:8g} {bandwidth / unit:11.4g} {width:11.4g} {share:8.1%}")
    return "\n".join(lines)


def _curves(
    group: Group, by: str | None, x: str, points: int | None, coverage: float | None
) -> list[tuple[str, np.ndarray]]:
    at, first = np.unique(group.x, return_index=True)
    new = None
    if points is not None:
        at = new = at[0] + (at[-1] - at[0]) * np.linspace(0, 1, points)
    curves = common.curves(group.fit, group.fit.setting.method.loss, new, coverage)
    curves = [(name, values[first] if new is None else values) for name, values in curves]
    return [*([(by, np.full(len(at), group.label, object))] if by else []), (x, at), *curves]


def _draw(
    figure: Any, groups: list[Group], x: str, y: str, by: str | None, coverage: float | None
) -> None:
    from jqr.plots.style import panels, plain

    for ax, group in zip(panels(figure, len(groups), share_y=True), groups, strict=True):
        group.fit.plot(ax, coverage=coverage)
        ax.set(xlabel=plain(x), ylabel=plain(y), title=plain(f"{by} = {group.label}") if by else "")
