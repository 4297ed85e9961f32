"""What the commands share: option types, checks on destinations, and output."""

__lazy_modules__ = [
    "jqr.formula.distribution",
    "jqr.formula.model",
    "jqr.plots.additive",
    "matplotlib.figure",
]

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Protocol

import numpy as np
from cyclopts import Parameter
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from jqr.core.losses import Loss
from jqr.formula.distribution import Distribution
from jqr.formula.model import Model
from jqr.io.atomic import replacing
from jqr.io.reading import STREAM
from jqr.io.sheet import ReadOptions, Sheet
from jqr.io.writing import check_table_name
from jqr.plots.additive import plot_effects

Numbers = Annotated[tuple[float, ...], Parameter(consume_multiple=True, negative=())]
Names = Annotated[tuple[str, ...], Parameter(consume_multiple=True, negative=())]
Stream = Annotated[Path, Parameter(allow_leading_hyphen=True)]
Output = Annotated[Path | None, Parameter(allow_leading_hyphen=True)]
DEFAULT_LEVELS = 0.1, 0.5, 0.9
LossName = Literal["quantile", "expectile"]


@Parameter(name="*", group="Reading")
@dataclass(frozen=True, kw_only=True)
class _Reading(ReadOptions):
    __doc__ = ReadOptions.__doc__

    missing: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True, negative=())] = ()
    names: Names = ()


Reading = _Reading | None


def check_paths(
    inputs: list[Path], plot: Path | None, save: Path | None, *tables: Path | None
) -> None:
    """Find out before the work, and not after it, that a result could not be kept."""
    paths = [path for path in (plot, save, *tables) if path not in (None, STREAM) and path]
    resolved = {path.resolve() for path in paths}
    if len(resolved) < len(paths) or resolved & {path.resolve() for path in inputs}:
        raise ValueError("The inputs and the files to write must all be different files.")
    for path in paths:
        if not path.parent.is_dir() or (path.exists() and not path.is_file()):
            raise ValueError(f"{path} cannot be written. Name a file in a folder that exists.")
    for table in filter(None, tables):
        check_table_name(table)
    if plot is not None and plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"--plot must end in .png, .pdf or .svg, unlike {plot}.")


def check_interval(interval: float | None) -> None:
    if interval is not None and not 0 < interval < 1:
        raise ValueError("--interval must be between 0 and 1 (write 95% as 0.95).")


def say(text: str, output: Path | None) -> None:
    """Print, but keep out of a table that is going to standard output."""
    print(text, file=sys.stderr if output == STREAM else sys.stdout)


class Predictor[New](Protocol):
    """A fit of any kind, whose new rows are of type `New`."""

    @property
    def tau(self) -> ArrayLike: ...

    def predict(self, new: New, /) -> ArrayLike: ...

    def interval(self, new: New, /, *, coverage: float) -> tuple[ArrayLike, ArrayLike]: ...


@dataclass(frozen=True)
class _AtLevels:
    """A distribution's quantiles at some levels, as a `Predictor`."""

    distribution: Distribution
    tau: np.ndarray

    def predict(self, new: Sheet | None, /) -> np.ndarray:
        return self.distribution.quantile(self.tau, new)

    def interval(self, new: Sheet | None, /, *, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        return self.distribution.interval(self.tau, new, coverage=coverage)


def curves[New](
    fit: Predictor[New], loss: Loss, new: New, coverage: float | None
) -> list[tuple[str, np.ndarray]]:
    """A column for each level, named as q0.9 is, and with `coverage` two more for its limits."""
    kinds = {"": fit.predict(new)}
    if coverage is not None:
        kinds["_lower"], kinds["_upper"] = fit.interval(new, coverage=coverage)
    names = [f"{loss.symbol}{level:g}{kind}" for kind in kinds for level in np.ravel(fit.tau)]
    return list(zip(names, np.array([*kinds.values()]).reshape(len(names), -1), strict=True))


def draw(path: Path, fill: Callable[[Figure], object]) -> None:
    """Write the figure that `fill` draws to a file."""
    figure = Figure(layout="constrained")
    fill(figure)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=150)


def model_curves(
    model: Model | Distribution, tau: np.ndarray, new: Sheet | None, coverage: float | None
) -> list[tuple[str, np.ndarray]]:
    """As `curves`: a distribution's quantiles at `tau`, or another model's at its own levels."""
    fit = _AtLevels(model, tau) if isinstance(model, Distribution) else model
    return curves(fit, model.fit.task.loss, new, coverage)


def draw_model(
    path: Path, model: Model | Distribution, tau: np.ndarray, coverage: float | None
) -> None:
    """Write a distribution's centile chart, or a figure of another model's terms, to a file."""
    if isinstance(model, Distribution):
        draw(
            path, lambda figure: model.plot(None, figure.add_subplot(), tau=tau, coverage=coverage)
        )
    else:
        draw(path, lambda figure: plot_effects(model.panels(coverage or 0.95), figure))
