"""A sampler's draws in the caller's units, and how well their chains mixed."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jqr.additive.engine import Task
from jqr.additive.gibbs.sampler import Draw
from jqr.core import checks, text
from jqr.core.dispatch import FloatArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jqr.additive.result import AdditiveFit

_MOST_RHAT, _LEAST_ESS = 1.05, 100
_WATCHED = 50  # The most coefficients of one term that the automatic check looks at.


def _named(task: Task, state: Draw) -> dict[str, FloatArray]:
    unit = task.precision.cast(task.y_scale.unit)
    names = text.unique_names(["(intercept)", *(term.name for term in task.structure.terms)])
    named = dict(zip(names, task.published(state.theta), strict=True))
    return named | {
        "(scale)": state.scale[..., None] * unit,
        "(variances)": state.variances * unit**2,
    }


def mixing(draws: FloatArray) -> tuple[np.ndarray, np.ndarray]:
    """Split R-hat and the bulk effective sample size, from axes (..., chain, draw, coefficient).

    They are NaN for a coefficient that is held fixed.
    """
    from arviz_stats.base import array_stats

    draws = np.moveaxis(np.asarray(draws, np.float64), -1, -3)
    moves = np.ptp(draws, axis=(-2, -1)) > 0
    rhat, ess = np.full((2, *moves.shape), np.nan)
    if moves.any():
        chains = draws[moves]
        ess[moves] = array_stats.ess(chains)
        if chains.shape[1] == 1:  # Its halves stand in for two.
            chains = chains[..., : chains.shape[-1] // 2 * 2].reshape(len(chains), 2, -1)
        rhat[moves] = array_stats.rhat(chains)
    return rhat, ess


def diagnose(task: Task, state: Draw) -> None:
    poor = []
    for name, draws in _named(task, state).items():
        rhat, ess = mixing(draws[..., :: 1 + draws.shape[-1] // _WATCHED])
        if (rhat > _MOST_RHAT).any() or (ess < _LEAST_ESS).any():
            worst = f"R-hat {np.nanmax(rhat):.2f}, effective size {np.nanmin(ess):.0f}"
            poor.append(f"{name} ({worst})")
    if poor:
        checks.warn(f"The chains mixed poorly in {', '.join(poor)}. Ask for more draws and warmup.")


class Draws(Mapping[str, FloatArray]):
    """Draws by term name, with the batch shape followed by (chain, draw, coefficient).

    "(intercept)", "(scale)" and "(variances)", one for each penalty, are among the names.
    """

    def __init__(self, fit: "AdditiveFit") -> None:
        self._fit = fit

    @cached_property
    def _draws(self) -> dict[str, FloatArray]:
        named = _named(self._fit.task, self._fit.solution.details)
        return {name: self._fit.batched(values) for name, values in named.items()}

    def __getitem__(self, name: str) -> FloatArray:
        return self._draws[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._draws)

    def __len__(self) -> int:
        return len(self._draws)

    def mixing(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """R-hat and the effective sample size of every coefficient, by name."""
        return {name: mixing(draws) for name, draws in self.items()}

    def notes(self) -> dict[str, list[FloatArray]]:
        """Each term's worst R-hat and effective size, for a summary."""
        found = list(self.mixing().values())[1:-2]
        return {
            "R-hat": [np.fmax.reduce(rhat, -1) for rhat, _ in found],
            "ESS": [np.fmin.reduce(ess, -1) for _, ess in found],
        }

    def to_arviz(self) -> Any:
        """An ArviZ DataTree, whose variables run over chain, draw, tau and coefficient."""
        from arviz_base import from_dict

        tau, posterior = np.ravel(self._fit.tau), {}
        for name, draws in self.items():
            if draws.size:  # In a tree a slash would start a branch, so its likeness stands in.
                by_level = np.reshape(draws, (len(tau), *draws.shape[-3:]))
                posterior[name.replace("/", "\N{DIVISION SLASH}")] = np.moveaxis(by_level, 0, 2)
        dims = {name: ["tau", f"{name} coefficient"] for name in posterior}
        return from_dict({"posterior": posterior}, coords={"tau": tau}, dims=dims)

    def plot(
        self, ax: "Axes | None" = None, *, name: str = "(intercept)", coefficient: int = 0
    ) -> "Axes":
        """Draw each chain's trace of one coefficient."""
        from jqr.plots.engines import plot_trace

        return plot_trace(self[name][..., coefficient], self._fit.tau, name, ax)

    def __repr__(self) -> str:
        chains, draws = self["(scale)"].shape[-3:-1]
        return f"{text.count(chains, 'chain')} of {draws:,} draws of {', '.join(self)}"
