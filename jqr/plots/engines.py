"""Figures of how an engine ran: a sampler's traces and a boosting path."""

import numpy as np
from matplotlib.axes import Axes

from jqr.plots import style

_LABEL_MARGIN = 1.15  # The axis runs this far past the last draw, to hold the labels of the levels.


def plot_trace(draws: np.ndarray, tau: np.ndarray, name: str, ax: Axes | None) -> Axes:
    """Draw each chain of `draws`, of shape (levels, chains, draws), at the levels `tau`."""
    ax = style.axes(ax)
    for level, chains in zip(tau, draws, strict=True):
        colours = style.colours(len(chains))
        for number, (chain, colour) in enumerate(zip(chains, colours, strict=True), 1):
            label = f"chain {number}" if level == tau[0] else None
            ax.plot(chain, color=colour, linewidth=0.5, alpha=0.8, label=label)
        end = chains.shape[1], chains.mean()
        ax.annotate(f" τ = {level:g}", end, va="center", fontsize="small")
    ax.set(xlabel="draw", ylabel=style.plain(name), xlim=(0, _LABEL_MARGIN * draws.shape[2]))
    style.legend(ax)
    return ax


def plot_path(
    risk: np.ndarray, steps: np.ndarray, tau: np.ndarray, kind: str, ax: Axes | None
) -> Axes:
    """Draw `risk`, of shape (levels, steps), and mark where each level stopped.

    `kind` says which risk it is, such as "held-out".
    """
    ax = style.axes(ax)
    for level, colour in style.by_level(tau):
        relative = risk[level] / risk[level, 0]
        ax.plot(relative, color=colour, label=f"τ = {tau[level]:g}")
        ax.plot(steps[level], relative[steps[level]], "o", color=colour)
    ax.set(xlabel="step", ylabel=f"{kind} risk, relative to step 0")
    style.legend(ax)
    return ax
