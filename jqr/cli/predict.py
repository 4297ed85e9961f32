"""`jqr predict`: a saved model at the rows of a file."""

from pathlib import Path

import jqr
from jqr.cli import common
from jqr.cli.common import Decimal, Output, Stream
from jqr.tables.files import STREAM, read_sheet, write_table
from jqr.tables.model import Model


def predict(
    model: Path,
    file: Stream,
    /,
    *,
    output: Output = None,
    interval: float | None = None,
    plot: Path | None = None,
    x: str | None = None,
    decimal: Decimal = None,
    date_format: str | None = None,
) -> None:
    """Write a file's rows with a saved model's predictions.

    Example: jqr predict growth.jqr children.csv --interval 0.95 --output predicted.csv

    Args:
        model: A file from the --save of jqr fit or jqr smooth, or from save() in Python.
        file: A CSV, TSV or Parquet file, or - for standard input.
        output: The table to write; by default CSV on standard output.
        interval: Add confidence limits of this coverage, such as 0.95.
        plot: Draw the model in this file (.png, .pdf or .svg).
        x: For a local fit, the column of its covariate.
        decimal: The decimal mark, where the file leaves it in doubt.
        date_format: How the dates are written, such as %d/%m/%Y, where that is in doubt.
    """
    common.check_interval(interval)
    common.check_paths([model, file], plot, output)
    fit = jqr.load(model)
    if isinstance(fit, Model):
        sheet = read_sheet(file, fit.parsed.columns(response=False), decimal, date_format)
        columns = common.curves(fit, fit.loss, sheet, interval)
    elif not isinstance(fit, jqr.LocalFit):
        raise ValueError(
            f"{model} was fitted to arrays, and knows no columns. Predict from it in Python."
        )
    elif x is None:
        raise ValueError(f"{model} is a local fit. Name the column of its covariate with --x.")
    else:
        sheet = read_sheet(file, [x], decimal, date_format)
        columns = common.curves(
            fit, fit.setting.method.loss, sheet.numbers(x, dates=True), interval
        )
    write_table(output or STREAM, [*sheet.items(), *columns])
    if plot is not None and isinstance(fit, Model):
        from jqr.plots.additive import draw_all

        common.draw(plot, lambda figure: draw_all(figure, fit, interval or 0.95, None))
    elif plot is not None:
        common.draw(plot, lambda figure: fit.plot(figure.add_subplot(), coverage=interval))
