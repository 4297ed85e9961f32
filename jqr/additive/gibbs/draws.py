"""A sampler's draws in the caller's units, and how well their chains mixed."""

__lazy_modules__ = ["jqr.plots.engines"]

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jqr.additive.gibbs.sampler import GibbsState
from jqr.additive.task import Task
from jqr.core import checks, text
from jqr.core.dispatch import FloatArray
from jqr.plots.engines import plot_trace

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEAST_ESS = 100  # Chains worth fewer independent draws are plainly unfit for use.
# With this many batch means, an effective size of 250 is taken for under 100 once in 3,000 times.
_BATCHES = 20
_MOST_CHECKED = 50  # Coefficients of one term in the automatic check.


class Mixing(NamedTuple):
    """Split R-hat and the bulk effective sample size. They are NaN for a fixed coefficient."""

    rhat: np.ndarray
    ess: np.ndarray


def mixing(draws: FloatArray) -> Mixing:
    """The diagnostics, of shape (..., coefficients), from (..., chains, draws, coefficients)."""
    from arviz_stats.base import array_stats  # GPU images lack it, and import this file eagerly.

    draws = np.moveaxis(np.asarray(draws, np.float64), -1, -3)
    varies = np.ptp(draws, axis=(-2, -1)) > 0
    rhat, ess = np.full((2, *varies.shape), np.nan)
    if varies.any():
        chains = draws[varies]
        ess[varies] = array_stats.ess(chains)
        if chains.shape[1] == 1:  # The halves of a single chain stand in for two.
            chains = chains[..., : chains.shape[-1] // 2 * 2].reshape(len(chains), 2, -1)
        rhat[varies] = array_stats.rhat(chains)
    return Mixing(rhat, ess)


def _batch_means_ess(draws: FloatArray) -> np.ndarray:
    """A quick effective size for each coefficient, which is low too if the chains disagree.

    The shapes are those of `mixing`. It is infinite for a fixed coefficient.
    """
    draws = np.asarray(draws, np.float64)
    chains, length = draws.shape[-3:-1]
    batches = np.array_split(draws, min(-(-_BATCHES // chains), length), axis=-2)
    means = np.concatenate([batch.mean(-2) for batch in batches], axis=-2)
    with np.errstate(all="ignore"):
        ess = means.shape[-2] * draws.var((-3, -2)) / means.var(-2, ddof=1)
    return np.where(np.ptp(draws, axis=(-3, -2)) > 0, ess, np.inf)


def warn_of_poor_mixing(named: Mapping[str, FloatArray]) -> None:
    """Give one warning that names the draws whose chains mixed poorly, if there are any."""
    poor = []
    for name, draws in named.items():
        ess = _batch_means_ess(draws[..., :: 1 + draws.shape[-1] // _MOST_CHECKED])
        if (ess < _LEAST_ESS).any():
            poor.append(f"{name} (effective size {ess.min():.0f})")
    if poor:
        checks.warn(f"The chains mixed poorly in {', '.join(poor)}. Ask for more draws and warmup.")


def worst_mixing(task: Task, states: GibbsState) -> dict[str, list[FloatArray]]:
    """Each term's largest R-hat and smallest effective size, as columns of a summary."""
    _, *terms = task.coefficients_by_term(states.theta)
    found = [mixing(task.batched(draws)) for draws in terms]
    return {
        "R-hat": [np.fmax.reduce(term.rhat, -1) for term in found],
        "ESS": [np.fmin.reduce(term.ess, -1) for term in found],
    }


class Draws(Mapping[str, FloatArray]):
    """Posterior draws by term name, with the batch shape followed by (chain, draw, coefficient).

    "(intercept)", "(scale)" and "(variances)", one for each penalty, are among the names.

    Example:
        >>> import jqr
        >>> line = [jqr.terms.linear(range(5))]
        >>> fit = jqr.additive_quantile(line, [1, 3, 6, 7, 9], 0.5, method=jqr.Gibbs())
        >>> fit.details["linear"].shape
        (4, 1000, 1)
    """

    def __init__(self, task: Task, states: GibbsState) -> None:
        self._task, self._states = task, states

    @cached_property
    def _draws(self) -> dict[str, FloatArray]:
        task, states = self._task, self._states
        names = text.unique_names(["(intercept)", *(term.name for term in task.structure.terms)])
        named = dict(zip(names, task.coefficients_by_term(states.theta), strict=True))
        named["(scale)"] = states.scale[..., None] * task.y_unit
        named["(variances)"] = states.variances * task.y_unit**2
        return {name: task.batched(values) for name, values in named.items()}

    def __getitem__(self, name: str) -> FloatArray:
        return self._draws[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._draws)

    def __len__(self) -> int:
        return len(self._draws)

    def mixing(self) -> dict[str, Mixing]:
        """Convergence diagnostics of every coefficient.

        Returns:
            By name, the pair (rhat, ess), each with the batch shape followed by the coefficients.

        References:
            Vehtari, Gelman, Simpson, Carpenter and Buerkner (2021), Rank-normalization, folding,
            and localization: an improved R-hat for assessing convergence of MCMC.
        """
        return {name: mixing(draws) for name, draws in self.items()}

    def to_arviz(self) -> Any:
        """An ArviZ DataTree, whose variables run over chain, draw, tau and coefficient."""
        from arviz_base import from_dict  # It is an optional dependency.

        tau, posterior = np.asarray(self._task.tau), {}
        for name, draws in self.items():
            if draws.size:  # In a tree a slash would start a branch, so a look-alike replaces it.
                by_level = np.reshape(draws, (len(tau), *draws.shape[-3:]))
                posterior[name.replace("/", "\N{DIVISION SLASH}")] = np.moveaxis(by_level, 0, 2)
        dims = {name: ["tau", f"{name} coefficient"] for name in posterior}
        return from_dict({"posterior": posterior}, coords={"tau": tau}, dims=dims)

    def plot(
        self, ax: "Axes | None" = None, *, name: str = "(intercept)", coefficient: int = 0
    ) -> "Axes":
        """Draw each chain's trace of one coefficient.

        Args:
            ax: The axes to draw on; by default, those of a new figure.
            name: One of this mapping's names.
            coefficient: Its number among that name's coefficients.

        Returns:
            The axes.
        """
        trace = np.asarray(self[name][..., coefficient])
        return plot_trace(
            trace.reshape(-1, *trace.shape[-2:]), np.asarray(self._task.tau), name, ax
        )

    def __repr__(self) -> str:
        _, chains, draws = self._states.scale.shape
        return f"{text.count(chains, 'chain')} of {draws:,} draws of {', '.join(self)}"
