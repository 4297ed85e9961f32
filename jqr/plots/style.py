"""What all figures share."""

__lazy_modules__ = ["matplotlib.pyplot"]

import math
from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.pyplot import figure as pyplot_figure

DIVERGING = "PuOr_r"  # Its two ends stay apart under every common kind of colour blindness.
_SINGLE_PANEL = 7, 4.5  # Inches, which fit the width of a page.
_MOST_DOTS = 20_000  # Beyond this a cloud shows nothing more, and only slows the drawing.


def new_figure() -> Figure:
    """An empty figure that pyplot will show."""
    return pyplot_figure(figsize=_SINGLE_PANEL, layout="constrained")


def axes(ax: Axes | None) -> Axes:
    """The axes without their top and right edges; those of a new figure if `ax` is None."""
    ax = new_figure().add_subplot() if ax is None else ax
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def colours(count: int) -> np.ndarray:
    """An ordered palette that survives colour blindness and greyscale."""
    return colormaps["viridis"](np.linspace(0, 0.85, count) if count > 1 else [0.25])


def by_level(tau: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each level's index and colour, from the lowest level up."""
    return zip(np.argsort(tau), colours(len(tau)), strict=True)


def band(ax: Axes, x: np.ndarray, lower: np.ndarray, upper: np.ndarray, colour: np.ndarray) -> None:
    """Shade a confidence band."""
    ax.fill_between(x, lower, upper, color=colour, alpha=0.18, linewidth=0)


def plain(text: object) -> str:
    """A user's text, safe from being read as mathematics."""
    return str(text).replace("$", r"\$")


def cloud(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """The data, faint enough for curves to stand out."""
    shown = np.random.default_rng(0).permutation(len(x))[:_MOST_DOTS]
    size, alpha = np.clip(4000 / len(shown), 2, 12), np.clip(20 / len(shown) ** 0.5, 0.2, 0.7)
    ax.scatter(x[shown], y[shown], size, "0.55", alpha=alpha, linewidths=0, rasterized=True)


def legend(ax: Axes) -> None:
    """List the curves from the top down, as levels lie, unless there are too many to tell apart."""
    count = len(ax.get_legend_handles_labels()[0])
    if 0 < count <= 20:
        ax.legend(frameon=False, reverse=True, fontsize="small", ncols=1 + (count > 10))


def panels(figure: Figure, count: int, *, share_y: bool = False) -> list[Axes]:
    """Size a figure for this many axes, and lay them out."""
    across = math.ceil(count**0.5)
    down = math.ceil(count / across)
    figure.set_size_inches(_SINGLE_PANEL if count == 1 else (4 * across, 3 * down))
    first = figure.add_subplot(down, across, 1)
    others = (
        figure.add_subplot(down, across, at + 1, sharey=first if share_y else None)
        for at in range(1, count)
    )
    return [first, *others]
