"""Choosing a bandwidth by a criterion."""

__lazy_modules__ = ["jqr.plots.local"]

from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jqr.core import checks, text
from jqr.core.arrays import constant
from jqr.core.dispatch import BoolArray, FloatArray, is_traced
from jqr.core.losses import loss_named
from jqr.local.bandwidth.criteria import (
    BandwidthCriterion,
    CurveScores,
    check_criterion,
    score_curves,
)
from jqr.local.bandwidth.grid import default_grid
from jqr.local.kernels import KernelName
from jqr.local.method import LocalMethod, SolverName
from jqr.local.sample import Sample, read_sample, rows_for_pilot
from jqr.local.setting import Setting, check_fit_count, read_widths
from jqr.plots.local import draw_scores

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Selection:
    """A bandwidth for each level and the scores behind it, from `select_bandwidth`.

    Attributes:
        bandwidth: The choice, in the shape of `tau`. NaN if no bandwidth had a finite score.
        bandwidths: The grid, a vector.
        scores, traces: The criterion, and the smoother's trace over the scored rows, in the shape
            of `tau` followed by the grid.
        at_edge: Whether the choice is the least or the greatest bandwidth of the grid.
        tau: The levels.
        criterion: The name of the criterion.

    Example:
        >>> x = np.linspace(0, 10, 300)
        >>> y = np.sin(x) + np.random.default_rng(0).normal(0, 0.3, 300)
        >>> select_bandwidth(x, y, 0.5, criterion="aicc", bandwidths=[0.1, 1.0, 10.0])
        Bandwidths chosen by aicc, from 0.1 to 10
        tau  bandwidth
        0.5          1
    """

    bandwidth: FloatArray
    bandwidths: FloatArray
    scores: FloatArray
    traces: FloatArray
    at_edge: BoolArray
    tau: FloatArray
    criterion: str = jax.tree.static()

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each level's scores against the bandwidth, and mark the choice.

        Args:
            ax: The matplotlib axes to draw on; by default those of a new figure.

        Returns:
            The axes.
        """
        grid = np.asarray(self.bandwidths)
        if grid.ndim > 1:
            raise ValueError(
                "These selections are stacked. Plot one, such as jax.tree.map(lambda a: a[0], all)."
            )
        scores, chosen = np.reshape(self.scores, (-1, len(grid))), np.ravel(self.bandwidth)
        return draw_scores(ax, grid, scores, chosen, np.ravel(self.tau), self.criterion)

    def __repr__(self) -> str:
        title = f"Bandwidths chosen by {self.criterion}"
        if not isinstance(self.scores, np.ndarray | jax.Array) or is_traced(self):
            return f"<{title}>"
        title += f", from {self.bandwidths.min():.4g} to {self.bandwidths.max():.4g}"
        notes = ["at the edge" if edge else "" for edge in np.ravel(self.at_edge)]
        lines = text.table(
            {"tau": np.ravel(self.tau), "bandwidth": np.ravel(self.bandwidth), "": notes}
        )
        return "\n".join([title, *lines])


def select_bandwidth(
    x: ArrayLike,
    y: ArrayLike,
    tau: ArrayLike,
    *,
    criterion: BandwidthCriterion = "auto",
    bandwidths: ArrayLike | None = None,
    within: ArrayLike | None = None,
    loss: str = "quantile",
    kernel: KernelName = "epanechnikov",
    degree: int = 1,
    weights: ArrayLike | None = None,
    smoothing: ArrayLike | None = None,
    solver: SolverName = "exact",
    mesh: Mesh | None = None,
) -> Selection:
    """Choose a bandwidth for each level, as the one of least score on a grid.

    Of equal scores, the widest bandwidth wins. The choice is a constant under `jax.grad`.

    Args:
        x, y: Vectors of shape (rows,), as for `local_quantile`.
        tau: Levels in (0, 1), in any shape.
        criterion: auto, cv, gcv, aicc, rice, aic, sparsity, plug-in or yu-jones.
        bandwidths: The vector to search. By default 32 values, from a window of a few rows to twice
            the range of x. The last two criteria are formulas, kept within the grid's range.
        within: (low, high), to score only the rows with x in that range. Every row is fitted.
        loss: "quantile" or "expectile".
        smoothing: Broadcasts to the shape of `tau`. Without it, the choice is for the exact fit.
        kernel, degree, weights, solver, mesh: As for `local_quantile`.

    Returns:
        A `Selection`, whose `bandwidth` has the shape of `tau`.

    References:
        Abberger, Penalizing function based bandwidth choice in nonparametric quantile regression.
        Yu and Jones (1998), Local linear quantile regression.

    Example:
        >>> x = np.linspace(0, 10, 300)
        >>> y = np.sin(x) + np.random.default_rng(0).normal(0, 0.3, 300)
        >>> select_bandwidth(x, y, 0.5, criterion="aicc", bandwidths=[0.1, 1.0, 10.0]).bandwidth
        np.float64(1.0)
    """
    method = LocalMethod(loss_named(loss), kernel, degree, solver, mesh)
    return select_for_method(method, criterion, x, y, tau, bandwidths, within, weights, smoothing)


def select_for_method(
    method: LocalMethod,
    criterion: str,
    x: ArrayLike,
    y: ArrayLike,
    tau: ArrayLike,
    bandwidths: ArrayLike | None = None,
    within: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    smoothing: ArrayLike | None = None,
) -> Selection:
    """`select_bandwidth`, with its static options in `method`."""
    tau = checks.levels(tau)
    check_criterion(criterion, method)
    sample = constant(read_sample(x, y, weights, (tau, bandwidths, smoothing, within)))
    check_fit_count(min(tau.size, 1), sample.x.size)  # The curves are scored a few at a time.
    xp, levels = sample.precision.xp, constant(sample.precision.cast(tau))
    widths, limits = constant(read_widths(sample, method, smoothing)), _read_within(sample, within)
    if widths is not None:
        levels = xp.broadcast_to(levels, checks.common_shape(tau=levels, smoothing=widths))
        widths = widths[..., None]
    grid = _read_grid(sample, method, bandwidths)
    found = _score(Setting(sample, levels[..., None], grid, widths, method), criterion, limits)

    if found.optimum is not None:
        best = xp.clip(found.optimum[..., 0], grid.min(), grid.max())
    else:
        least = found.scores.min(-1, keepdims=True)
        tied = xp.where(found.scores == least, xp.broadcast_to(grid, found.scores.shape), 0)
        best = xp.where(least[..., 0] < np.inf, tied.max(-1), np.nan)
    unit = sample.precision.cast(sample.x_scale.unit)
    selection = Selection(
        bandwidth=best * unit,
        bandwidths=grid * unit,
        scores=found.scores,
        traces=found.traces,
        at_edge=(best == grid.min()) | (best == grid.max()),
        tau=levels,
        criterion=criterion,
    )
    if not is_traced(selection):
        _warn_of_poor_choices(selection)
    return selection


def bandwidth_score(
    x: ArrayLike,
    y: ArrayLike,
    tau: ArrayLike,
    bandwidth: ArrayLike,
    *,
    criterion: BandwidthCriterion = "cv",
    within: ArrayLike | None = None,
    loss: str = "quantile",
    kernel: KernelName = "epanechnikov",
    degree: int = 1,
    weights: ArrayLike | None = None,
    smoothing: ArrayLike | None = None,
    solver: SolverName = "exact",
    mesh: Mesh | None = None,
) -> FloatArray:
    """A criterion of `select_bandwidth`, as a differentiable function. Lower is better.

    The exact quantile fit is piecewise constant in the bandwidth, so tuning by gradients needs
    `smoothing` or the expectile loss.

    Args:
        x, y: Vectors of shape (rows,), as for `local_quantile`.
        tau, bandwidth, smoothing: They broadcast against each other, to the batch shape.
        criterion, within, loss: As for `select_bandwidth`. By default the score is the mean loss of
            leave-one-out cross-validation.
        kernel, degree, weights, solver, mesh: As for `local_quantile`.

    Returns:
        The scores, in the batch shape. A score is infinite where it is undefined, as when a row
        that is left out has no neighbour.

    References:
        Abberger, Penalizing function based bandwidth choice in nonparametric quantile regression.

    Example:
        >>> x = np.linspace(0, 10, 300)
        >>> y = np.sin(x) + np.random.default_rng(0).normal(0, 0.3, 300)
        >>> bandwidth_score(x, y, 0.5, [0.1, 1.0, 10.0], criterion="aicc").argmin()
        np.int64(1)
    """
    method, tau = LocalMethod(loss_named(loss), kernel, degree, solver, mesh), checks.levels(tau)
    check_criterion(criterion, method)
    sample = read_sample(x, y, weights, (tau, bandwidth, smoothing, within))
    bandwidth = sample.read_bandwidths("bandwidth", bandwidth)
    check_fit_count(min(tau.size, bandwidth.size, 1), sample.x.size)
    widths = read_widths(sample, method, smoothing)
    setting = Setting(sample, sample.precision.cast(tau), bandwidth, widths, method)
    return _score(setting, criterion, _read_within(sample, within), traces=False).scores[()]


def _read_grid(sample: Sample, method: LocalMethod, bandwidths: ArrayLike | None) -> FloatArray:
    if bandwidths is None:
        return default_grid(rows_for_pilot(sample), kernel=method.kernel_function)
    grid = constant(sample.read_bandwidths("bandwidths", bandwidths))
    if grid.ndim != 1 or not grid.size:
        raise ValueError(f"bandwidths must be a vector, not of shape {grid.shape}.")
    return grid


def _read_within(sample: Sample, within: ArrayLike | None) -> FloatArray:
    if within is None:
        return sample.precision.cast([-np.inf, np.inf])
    limits = sample.read_points("within", within, infinite=True)
    if limits.shape != (2,):
        raise ValueError("within must be a pair (low, high) of values of x.")
    if not is_traced(limits, sample):
        x, (low, high) = sample.used_x(), np.asarray(limits)
        if not ((low <= x) & (x <= high)).any():
            raise ValueError("within holds no row. Pass (low, high) in the units of x, low first.")
    return constant(limits)


def _score(
    setting: Setting, criterion: str, within: FloatArray, *, traces: bool = True
) -> CurveScores:
    """`score_curves`, with a warning if any fit did not converge."""
    found = score_curves(setting, criterion, within, traces=traces)
    if not is_traced(found) and found.failed.any():
        fits = text.count(int(found.failed.sum()), "fit")
        checks.warn(f"{fits} behind these scores did not converge.")
    return found


def _warn_of_poor_choices(selection: Selection) -> None:
    tau, best, grid = map(np.asarray, (selection.tau, selection.bandwidth, selection.bandwidths))
    unscored = np.isnan(best)
    if unscored.any():
        checks.warn(
            f"No bandwidth has a finite {selection.criterion} score at tau = "
            f"{tau[unscored].tolist()}: the fits leave no residual, or a row has no neighbour. "
            'Try criterion="auto", or wider `bandwidths`.'
        )
    edge = np.asarray(selection.at_edge) & (grid.size > 1)
    if edge.any():
        checks.warn(
            f"The best bandwidth is at the edge of the grid, {grid.min():.4g} to {grid.max():.4g}, "
            f"at tau = {tau[edge].tolist()}. Extend `bandwidths`, unless the data follow one line."
        )
