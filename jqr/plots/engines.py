"""Figures of how an engine ran: a sampler's traces and a boosting path."""

import numpy as np
from matplotlib.axes import Axes

from jqr.additive.boosting.path import Path
from jqr.core.dispatch import FloatArray
from jqr.plots import style


def plot_trace(draws: FloatArray, tau: FloatArray, name: str, ax: Axes | None) -> Axes:
    ax, levels = style.axes(ax), np.reshape(draws, (-1, *draws.shape[-2:]))
    for level, chains in zip(np.ravel(tau), levels, strict=True):
        for at, (chain, colour) in enumerate(zip(chains, style.colours(len(chains)), strict=True)):
            label = f"chain {at + 1}" if level == np.ravel(tau)[0] else None
            ax.plot(chain, color=colour, linewidth=0.5, alpha=0.8, label=label)
        end = chains.shape[1], chains.mean()
        ax.annotate(f" τ = {level:g}", end, va="center", fontsize="small")
    ax.set(xlabel="draw", ylabel=style.plain(name), xlim=(0, 1.15 * levels.shape[2]))
    style.legend(ax)
    return ax


def plot_path(path: Path, ax: Axes | None) -> Axes:
    ax, tau, steps = style.axes(ax), np.ravel(path.fit.tau), np.ravel(path.steps)
    risk = np.reshape(path.risk if path.held_out is None else path.held_out, (len(tau), -1))
    for member, colour in style.by_level(tau):
        relative = risk[member] / risk[member, 0]
        ax.plot(relative, color=colour, label=f"τ = {tau[member]:g}")
        ax.plot(steps[member], relative[steps[member]], "o", color=colour)
    kind = "training" if path.held_out is None else "held-out"
    ax.set(xlabel="step", ylabel=f"{kind} risk, relative to step 0")
    style.legend(ax)
    return ax
