"""`jqr smooth`: local quantile or expectile curves from a file."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from cyclopts import Parameter
from tqdm.auto import tqdm

import jqr
from jqr import checks
from jqr.tables.files import read_sheet, replacing, write_table

_MOST_PANELS = 36


class Group(NamedTuple):
    label: str | None
    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    fit: jqr.LocalFit


def smooth(
    file: Path,
    /,
    *,
    x: str,
    y: str,
    tau: Annotated[tuple[float, ...], Parameter(consume_multiple=True, negative=())] = (
        0.1,
        0.5,
        0.9,
    ),
    by: str | None = None,
    output: Path | None = None,
    plot: Path | None = None,
    loss: Literal["quantile", "expectile"] = "quantile",
    bandwidth: float | None = None,
    criterion: str | None = None,
    kernel: str = "epanechnikov",
    weights: str | None = None,
    interval: float | None = None,
    points: int | None = None,
    decimal: Literal[".", ","] | None = None,
    date_format: str | None = None,
) -> None:
    """Fit local linear curves of y on x, and print a summary.

    Example: jqr smooth growth.csv --x age --y height --tau 0.1 0.5 0.9 --plot curves.png

    Args:
        file: A CSV or TSV file with a header.
        x: The column of the covariate: numbers or dates.
        y: The column of the response.
        tau: The levels, each between 0 and 1.
        by: A column of labels; each label gets its own curves.
        output: Write the curves to this CSV file, with a row for each distinct x.
        plot: Draw the curves in this file (.png, .pdf or .svg).
        loss: The kind of curve.
        bandwidth: Use this bandwidth, in the units of x or in days, and the exact loss.
        criterion: Choose the bandwidth of the exact fit by auto, cv, gcv, aicc, rice, aic,
            sparsity, plug-in or yu-jones. The default fit is more accurate than any of these.
        kernel: epanechnikov, gaussian, biweight, triweight, tricube, triangular or uniform.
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
    if interval is not None and not 0 < interval < 1:
        raise ValueError("--interval must be between 0 and 1 (write 95% as 0.95).")
    _check_destinations(file, output, plot)
    sheet = read_sheet(file, [name for name in (x, y, by, weights) if name is not None])
    xs, ys = sheet.numbers_or_dates(x, decimal, date_format), sheet.numbers(y, decimal)
    ws = np.ones(len(ys)) if weights is None else checks.weights(sheet.numbers(weights, decimal))
    labels = np.array([""] * len(ys) if by is None else sheet.columns[by])
    complete = ~(np.isnan(xs) | np.isnan(ys) | np.isnan(ws)) & ((labels != "") | (by is None))
    if not (complete & (ws > 0)).any():
        raise ValueError(f"{file} has no complete row with a positive weight.")
    if not complete.all():
        checks.warn(f"Dropped {checks.count((~complete).sum(), 'row')} with a missing value.")
    complete &= ws > 0
    names = np.unique(labels[complete]).tolist()
    if plot is not None and len(names) > _MOST_PANELS:
        raise ValueError(
            f"--plot draws up to {_MOST_PANELS} groups, and {by!r} has {len(names):,}."
        )
    unit = 86_400 if xs.dtype.kind == "M" else 1  # Dates count in seconds inside, and days here.

    groups = []
    for name in tqdm(names, "Groups", leave=False, delay=2, disable=None if by else True):
        own_x, own_y, own_weights = (values[complete & (labels == name)] for values in (xs, ys, ws))
        options: dict[str, Any] = {"kernel": kernel, "weights": own_weights}
        chosen: Any = None if bandwidth is None else bandwidth * unit
        if criterion is not None:
            asked = {"criterion": criterion, "loss": loss, **options}
            chosen = jqr.select_bandwidth(own_x, own_y, levels, **asked).bandwidth
            if np.isnan(chosen).any():
                raise ValueError(f"--criterion {criterion} cannot score these data; leave it out.")
        local = jqr.local_quantile if loss == "quantile" else jqr.local_expectile
        fit = local(own_x, own_y, levels, chosen, **options)
        groups.append(Group(name if by else None, own_x, own_y, own_weights, fit))

    print(f"Local linear {loss}s of {y} on {x}, {kernel} kernel")
    for group in groups:
        print(_summary(group, by, unit))
    if output is not None:
        kinds = [""] if interval is None else ["", "_lower", "_upper"]
        header = [f"{loss[0]}{level:g}{kind}" for kind in kinds for level in levels]
        rows = (row for group in groups for row in _curves(group, points, interval))
        write_table(output, [*([by] if by else []), x, *header], rows)
        print(f"Wrote {output}")
    if plot is not None:
        _draw(plot, groups, x, y, by, interval)
        print(f"Wrote {plot}")


def _check_destinations(file: Path, output: Path | None, plot: Path | None) -> None:
    paths = [path for path in (output, plot) if path is not None]
    if len({path.resolve() for path in [file, *paths]}) <= len(paths):
        raise ValueError("The input, --output and --plot must be different files.")
    for path in paths:
        if not path.parent.is_dir() or (path.exists() and not path.is_file()):
            raise ValueError(f"{path} cannot be written. Name a file in a folder that exists.")
    if plot is not None and plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"--plot must end in .png, .pdf or .svg, unlike {plot}.")


def _summary(group: Group, by: str | None, unit: int) -> str:
    fit, rows = group.fit, checks.count(len(group.y), "row")
    below = np.average(group.y < fit.predict(), axis=1, weights=group.weights)
    lines = [f"\n{by} = {group.label}: {rows}" if by else f"\n{rows}"]
    width_name = "bandwidth" if unit == 1 else "h, in days"
    lines.append(f"{'tau':>8} {width_name:>11} {'smoothing':>11} {'below':>8}")
    for tau, bandwidth, width, share in zip(
        fit.tau, fit.bandwidth, fit.smoothing, below, strict=True
    ):
        lines.append(f"{tau:8g} {bandwidth / unit:11.4g} {width:11.4g} {share:8.1%}")
    return "\n".join(lines)


def _curves(group: Group, points: int | None, coverage: float | None) -> Iterator[list[object]]:
    fit = group.fit
    at, first = np.unique(group.x, return_index=True)
    new = None
    if points is not None:
        at = new = at[0] + (at[-1] - at[0]) * np.linspace(0, 1, points)
    curves = np.vstack(
        [fit.predict(new), *(fit.interval(new, coverage=coverage) if coverage else ())]
    )
    curves = curves[:, first] if new is None else curves
    if at.dtype.kind == "M":
        whole = next(unit for unit in ("D", "s", "us") if (at == at.astype(f"M8[{unit}]")).all())
        at = np.datetime_as_string(at.astype(f"M8[{whole}]"))
    for point, values in zip(at.tolist(), curves.T.tolist(), strict=True):
        yield [*([] if group.label is None else [group.label]), point, *values]


def _draw(
    path: Path, groups: list[Group], x: str, y: str, by: str | None, coverage: float | None
) -> None:
    from matplotlib.figure import Figure

    from jqr.plots.style import plain

    across = math.ceil(len(groups) ** 0.5)
    down = math.ceil(len(groups) / across)
    figure = Figure((3 + 4 * across, 1.5 + 3 * down), layout="constrained")
    for place, group in enumerate(groups):
        ax = figure.add_subplot(down, across, place + 1, sharey=next(iter(figure.axes), None))
        group.fit.plot(ax, coverage=coverage)
        ax.set(xlabel=plain(x), ylabel=plain(y), title=plain(f"{by} = {group.label}") if by else "")
    with replacing(path) as draft:
        figure.savefig(draft, dpi=150)
