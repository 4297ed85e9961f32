"""Choosing a bandwidth by a criterion."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jqr.core import checks, text
from jqr.core.arrays import constant
from jqr.core.dispatch import FloatArray, is_traced
from jqr.core.losses import loss_named
from jqr.local.bandwidth.criteria import Scores, check_criterion, score
from jqr.local.bandwidth.grid import default_grid
from jqr.local.sample import Sample, read_sample, sorted_table
from jqr.local.setting import Setting, read_widths
from jqr.local.sweep import Method

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Selection:
    """A bandwidth for each level, and the scores behind it.

    Attributes:
        bandwidth: The choice, in the shape of `tau`. NaN if no bandwidth had a finite score.
        bandwidths: The grid.
        scores, traces: The criterion, and the smoother's trace over the scored rows, in the shape
            of `tau` followed by the grid.
        at_edge: Whether the choice is the least or the greatest bandwidth of the grid.
    """

    bandwidth: FloatArray
    bandwidths: FloatArray
    scores: FloatArray
    traces: FloatArray
    at_edge: FloatArray
    tau: FloatArray
    criterion: str = jax.tree.static()

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each level's scores against the bandwidth, and mark the choice."""
        from jqr.plots.local import plot_selection

        return plot_selection(self, ax)

    def __repr__(self) -> str:
        title = f"Bandwidths chosen by {self.criterion}"
        if not isinstance(self.scores, np.ndarray | jax.Array) or is_traced(self):
            return f"<{title}>"
        rows = zip(*map(np.ravel, (self.tau, self.bandwidth, self.at_edge)), strict=True)
        return "\n".join(
            [f"{title}, from {self.bandwidths.min():.4g} to {self.bandwidths.max():.4g}"]
            + [f"{'tau':>8} {'bandwidth':>11}"]
            + [f"{tau:8.4g} {h:11.4g}{'  at the edge' * bool(edge)}" for tau, h, edge in rows]
        )


def select_bandwidth(
    x: Any,
    y: Any,
    tau: Any,
    *,
    criterion: str = "auto",
    bandwidths: Any = None,
    within: Any = None,
    loss: str = "quantile",
    kernel: str = "epanechnikov",
    degree: int = 1,
    weights: Any = None,
    smoothing: Any = None,
    solver: str = "exact",
    mesh: Any = None,
) -> Selection:
    """Choose a bandwidth for each level. The other arguments are those of `local_quantile`.

    Args:
        criterion: auto, cv, gcv, aicc, rice, aic, sparsity, plug-in or yu-jones.
        bandwidths: The grid to search. By default 32 values, from a window of a few rows to twice
            the range of x. The last two criteria are formulas, kept within the grid's range.
        within: (low, high), to score only the rows with x in that range. Every row is fitted.
        loss: "quantile" or "expectile".
        smoothing: Broadcasts to the shape of `tau`. Without it, the choice is for the exact fit.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(0, 10, 300)
        >>> y = np.sin(x) + rng.normal(0, 0.3, 300)
        >>> select_bandwidth(x, y, 0.5, bandwidths=[0.1, 1.0, 10.0]).bandwidth
        np.float64(1.0)
    """
    method, tau = Method(loss_named(loss), kernel, degree, solver, mesh), checks.levels(tau)
    check_criterion(criterion, method)
    sample = constant(read_sample(x, y, weights, (tau, bandwidths, smoothing, within)))
    xp, tau = sample.precision.xp, constant(sample.precision.cast(tau))
    widths, limits = constant(read_widths(sample, method, smoothing)), _read_within(sample, within)
    if widths is not None:
        tau = xp.broadcast_to(tau, checks.common_shape(tau=tau, smoothing=widths))
        widths = widths[..., None]
    if bandwidths is None:
        grid = default_grid(sorted_table(sample), kernel=method.shape)
    else:
        grid = constant(sample.bandwidths("bandwidths", bandwidths))
        if grid.ndim != 1 or not grid.size:
            raise ValueError(f"bandwidths must be a vector, not of shape {grid.shape}.")
    found = _scored(Setting(sample, tau[..., None], grid, widths, method), criterion, limits)

    # Of equal scores the widest bandwidth wins, in whatever order the grid was given.
    least = found.scores.min(-1, keepdims=True)
    best = xp.where(found.scores == least, xp.broadcast_to(grid, found.scores.shape), 0).max(-1)
    if found.optimum is not None:
        best = xp.clip(found.optimum[..., 0], grid.min(), grid.max())
    else:
        best = xp.where(least[..., 0] < np.inf, best, np.nan)
    unit = sample.precision.cast(sample.x_scale.unit)
    at_edge = (best == grid.min()) | (best == grid.max())
    best, grid = best * unit, grid * unit
    selection = Selection(best, grid, found.scores, found.traces, at_edge, tau, criterion)
    if not is_traced(selection):
        _report(selection)
    return selection


def bandwidth_score(
    x: Any,
    y: Any,
    tau: Any,
    bandwidth: Any,
    *,
    criterion: str = "cv",
    within: Any = None,
    loss: str = "quantile",
    kernel: str = "epanechnikov",
    degree: int = 1,
    weights: Any = None,
    smoothing: Any = None,
    solver: str = "exact",
    mesh: Any = None,
) -> FloatArray:
    """A criterion of `select_bandwidth`, in the broadcast shape of `tau` and `bandwidth`.

    It is differentiable. The exact quantile fit is piecewise constant in the bandwidth, so tuning
    by gradients needs `smoothing` or the expectile loss.
    """
    method, tau = Method(loss_named(loss), kernel, degree, solver, mesh), checks.levels(tau)
    check_criterion(criterion, method)
    sample = read_sample(x, y, weights, (tau, bandwidth, smoothing, within))
    bandwidth = sample.bandwidths("bandwidth", bandwidth)
    widths = read_widths(sample, method, smoothing)
    setting = Setting(sample, sample.precision.cast(tau), bandwidth, widths, method)
    return _scored(setting, criterion, _read_within(sample, within), traces=False).scores[()]


def _read_within(sample: Sample, within: Any) -> FloatArray:
    if within is None:
        return sample.precision.cast([-np.inf, np.inf])
    limits = sample.points("within", within, infinite=True)
    if limits.shape != (2,):
        raise ValueError("within must be a pair (low, high) of values of x.")
    if not is_traced(limits, sample):
        x = np.asarray(sample.x)[np.asarray(sample.weight) > 0]
        low, high = np.asarray(limits)
        if not ((low <= x) & (x <= high)).any():
            raise ValueError("within holds no row. Pass (low, high) in the units of x, low first.")
    return constant(limits)


def _scored(setting: Setting, criterion: str, within: FloatArray, *, traces: bool = True) -> Scores:
    found = score(setting, criterion, within, traces=traces)
    if not is_traced(found) and found.failed.any():
        fits = text.count(int(found.failed.sum()), "fit")
        checks.warn(f"{fits} behind these scores did not converge.")
    return found


def _report(selection: Selection) -> None:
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
