"""What the commands share: option types, checks on destinations, and output."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from cyclopts import Parameter

from jqr.io.model_file import replacing
from jqr.io.reading import STREAM

Numbers = Annotated[tuple[float, ...], Parameter(consume_multiple=True, negative=())]
Names = Annotated[tuple[str, ...], Parameter(consume_multiple=True, negative=())]
Stream = Annotated[Path, Parameter(allow_leading_hyphen=True)]
Output = Annotated[Path | None, Parameter(allow_leading_hyphen=True)]
Loss = Literal["quantile", "expectile"]
Decimal = Literal[".", ","] | None


def check_paths(inputs: list[Path], plot: Path | None, *others: Path | None) -> None:
    """Find out before the work, and not after it, that a result could not be kept."""
    paths = [path for path in (plot, *others) if path not in (None, STREAM) and path]
    resolved = {path.resolve() for path in paths}
    if len(resolved) < len(paths) or resolved & {path.resolve() for path in inputs}:
        raise ValueError("The inputs and the files to write must all be different files.")
    for path in paths:
        if not path.parent.is_dir() or (path.exists() and not path.is_file()):
            raise ValueError(f"{path} cannot be written. Name a file in a folder that exists.")
    if plot is not None and plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"--plot must end in .png, .pdf or .svg, unlike {plot}.")


def check_interval(interval: float | None) -> None:
    if interval is not None and not 0 < interval < 1:
        raise ValueError("--interval must be between 0 and 1 (write 95% as 0.95).")


def say(text: str, output: Path | None) -> None:
    """Print, but keep out of a table that is going to standard output."""
    print(text, file=sys.stderr if output == STREAM else sys.stdout)


def curves(fit: Any, loss: str, new: Any, coverage: float | None) -> list[tuple[str, np.ndarray]]:
    """A column for each level, named as q0.9 is, and with `coverage` two more for its limits."""
    kinds = {"": fit.predict(new)}
    if coverage is not None:
        kinds["_lower"], kinds["_upper"] = fit.interval(new, coverage=coverage)
    names = [f"{loss[0]}{level:g}{kind}" for kind in kinds for level in np.ravel(fit.tau)]
    return list(zip(names, np.reshape(list(kinds.values()), (len(names), -1)), strict=True))


def draw(path: Path, fill: Callable[[Any], Any]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    fill(figure)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=150)


def draw_effects(path: Path, model: Any, coverage: float | None) -> None:
    from jqr.plots.additive import draw_all

    draw(path, lambda figure: draw_all(figure, model, coverage or 0.95, None))
