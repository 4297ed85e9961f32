"""`jqr predict`: a saved model at the rows of a file."""

from pathlib import Path
from typing import Annotated

import numpy as np
from cyclopts import Parameter

from jqr.cli import common
from jqr.cli.common import Numbers, Output, Reading, Stream
from jqr.core import checks
from jqr.formula.distribution import Distribution
from jqr.formula.model import Model
from jqr.formula.saving import load
from jqr.io.reading import STREAM, read_sheet
from jqr.io.writing import write_table
from jqr.local.result import LocalFit


def predict(
    model: Path,
    file: Stream,
    /,
    *,
    output: Output = None,
    interval: float | None = None,
    plot: Path | None = None,
    x: str | None = None,
    tau: Numbers = (),
    z_score: Annotated[bool, Parameter(negative=())] = False,
    reading: Reading = None,
) -> None:
    """Write a file's rows with a saved model's predictions.

    Example: jqr predict growth.jqr children.csv --interval 0.95 --output predicted.csv

    Args:
        model: A file from the --save of jqr fit or jqr smooth, or from save() in Python.
        file: Delimited text, a workbook or Parquet, or - for standard input.
        output: The table to write; by default CSV on standard output.
        interval: Add confidence limits of this coverage, such as 0.95.
        plot: Draw the model in this file (.png, .pdf or .svg).
        x: For a local fit, the column of its covariate.
        tau: For a distribution, the levels of its quantiles; by default 0.1, 0.5 and 0.9.
        z_score: For a distribution, add the z-score of each row's response.
    """
    common.check_interval(interval)
    common.check_paths([model, file], plot, None, output)
    levels, fit = np.unique(checks.levels(tau or common.DEFAULT_LEVELS)), load(model)
    if (tau or z_score) and not isinstance(fit, Distribution):
        raise ValueError("--tau and --z-score are for a model from jqr fit --distribution.")
    if isinstance(fit, Model | Distribution):
        sheet = read_sheet(file, fit.parsed.columns(response=z_score), reading)
        columns = common.model_curves(fit, levels, sheet, interval)
        if z_score and isinstance(fit, Distribution):
            columns.append(("z_score", fit.z_score(sheet)))
        if plot is not None:
            common.draw_model(plot, fit, levels, interval)
    elif not isinstance(fit, LocalFit):
        raise ValueError(f"{model} was fitted to arrays, and knows no columns. Use it in Python.")
    elif x is None:
        raise ValueError(f"{model} is a local fit. Name the column of its covariate with --x.")
    else:
        sheet = read_sheet(file, [x], reading)
        dated = fit.setting.sample.epoch is not None
        points = sheet.despite_totals(lambda own: own.numbers(x, dates=dated), [x])
        columns = common.curves(fit, fit.setting.method.loss, points, interval)
        if plot is not None:
            common.draw(plot, lambda figure: fit.plot(figure.add_subplot(), coverage=interval))
    write_table(output or STREAM, sheet.items(), columns)
