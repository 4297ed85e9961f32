"""The result of a local fit."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jqr.core import checks, rearrangement, text
from jqr.core.dispatch import FloatArray, is_traced
from jqr.io import model_file
from jqr.local import intervals
from jqr.local.setting import Setting
from jqr.local.sweep import Certificate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN = 12  # Curves in a fit's description.


@model_file.storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class LocalFit:
    """Local quantile or expectile curves. Arrays over points have the batch shape, then theirs.

    Attributes:
        fitted: Each level's own solution at the points. Unlike `predict`, these curves may cross.
        slope: The slope of each local line; 0 for a constant, or where the window has one x.
        leverage: The weight that a fit gives to its own row, or with `at` to the rows at that x.
        converged: Whether each fit is the minimiser. It is false where the fit is NaN.
        certificate: The proof of that for exact quantile fits, and otherwise None.
        tau, bandwidth, smoothing: What each curve was made with, in the batch shape.
    """

    fitted: FloatArray
    slope: FloatArray
    leverage: FloatArray
    converged: FloatArray
    certificate: Certificate | None
    tau: FloatArray
    bandwidth: FloatArray
    smoothing: FloatArray
    setting: Setting
    points: FloatArray | None  # `at` in standard units.

    def predict(self, x_new: Any = None, *, rearrange: bool = True) -> FloatArray:
        """The curves at `x_new`, by default at the fit's own points.

        Each point gets its own local fit. Curves of different levels are sorted so that they do
        not cross, unless `rearrange` is false.
        """
        curves = self.fitted
        if x_new is not None:
            setting = self.setting.joined(x_new)
            curves = evaluate(setting, setting.sample.points("x_new", x_new)).fitted
        return (
            rearrangement.rearrange(curves, self.setting.tau, self.tau.shape)
            if rearrange
            else curves
        )

    def interval(
        self, new: Any = None, *, coverage: float = 0.95, simultaneous: bool = False
    ) -> tuple[FloatArray, FloatArray]:
        """Confidence limits for the true curves at `new`, by default at the fit's own points.

        They allow for the bias of smoothing and for a scale that changes with x, and contain
        `predict(new)`. `simultaneous` limits hold for the whole range of x at once.
        """
        coverage = checks.coverage(coverage)
        curves, setting = self.predict(new), self.setting.joined(new, coverage)
        sample, cast = setting.sample, setting.sample.precision.cast
        own = sample.x if self.points is None else self.points
        points = (cast(own) if new is None else sample.points("new", new)).ravel()
        y_scale = jax.tree.map(cast, sample.y_scale)
        fits = y_scale.apply(cast(curves)).reshape(self.tau.size, len(points))
        half = intervals.half_widths(setting, points, fits, cast(1 - coverage), bool(simultaneous))
        half = y_scale.unit * half.reshape(curves.shape)
        return curves - half, curves + half

    def plot(self, ax: "Axes | None" = None, *, coverage: float | None = None) -> "Axes":
        """Draw the data and the curves, and with `coverage` their pointwise intervals."""
        from jqr.plots.local import plot_fit

        return plot_fit(self, ax, coverage)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `jqr.load`. It holds the data, from which every prediction is made."""
        model_file.write(path, self)

    def __repr__(self) -> str:
        method = self.setting.method
        shape = "linear" if method.degree else "constant"
        kind = f"Local {shape} {method.loss.name} fit, {method.kernel} kernel"
        if not isinstance(self.fitted, np.ndarray | jax.Array) or is_traced(self):
            return f"<{kind}>"
        made = text.count(self.fitted.size, "fit")
        lines = [f"{kind}: {made}, {int(self.converged.sum()):,} converged"]
        lines.append(f"{'tau':>8} {'bandwidth':>11} {'smoothing':>11}")
        curves = list(zip(*map(np.ravel, (self.tau, self.bandwidth, self.smoothing)), strict=True))
        lines += [f"{tau:8.4g} {h:11.4g} {width:11.4g}" for tau, h, width in curves[:_SHOWN]]
        if len(curves) > _SHOWN:
            lines.append(f"  and {len(curves) - _SHOWN:,} more curves")
        return "\n".join(lines)


def evaluate(setting: Setting, at: FloatArray | None) -> LocalFit:
    """Fit the curves at the standard points `at`, or at the rows, and warn of what went wrong."""
    sample, fits = setting.sample, setting.sweep(at)
    x_scale, y_scale = jax.tree.map(sample.precision.cast, (sample.x_scale, sample.y_scale))
    tau, bandwidth, width = jax.tree.map(lambda v: v.reshape(setting.batch), setting.members())
    fit = LocalFit(
        fitted=y_scale.undo(fits.value),
        slope=fits.slope * (y_scale.unit / x_scale.unit),
        leverage=fits.leverage,
        converged=fits.converged,
        certificate=fits.certificate,
        tau=tau,
        bandwidth=bandwidth * x_scale.unit,
        smoothing=0 * tau if width is None else width * y_scale.unit,
        setting=setting,
        points=at,
    )
    if not is_traced(fit) and not np.asarray(fit.converged).all():
        _report(fit)
    return fit


def _report(fit: LocalFit) -> None:
    sample, method = fit.setting.sample, fit.setting.method
    x, used = np.asarray(sample.x), np.asarray(sample.weight) > 0
    points = np.where(used, x, np.nan) if fit.points is None else np.asarray(fit.points)
    missing = np.isnan(np.asarray(fit.fitted))
    empty = missing & ~np.isnan(points)
    if empty.any():
        lonely, x = np.broadcast_to(points, empty.shape)[empty], np.sort(x[used])
        after = np.searchsorted(x, lonely)
        gaps = np.minimum(*(abs(x.take(after - side, mode="clip") - lonely) for side in (0, 1)))
        needed = gaps.max() * float(sample.x_scale.unit) / (1 if method.shape.kinks else 10)
        unit = "" if sample.epoch is None else " seconds"
        checks.warn(
            f"{text.count(empty.sum(), 'fit')} had no row in the window and gave NaN. "
            f"A bandwidth above {needed:.6g}{unit} fills every window."
        )
    failed = (~np.asarray(fit.converged) & ~missing).sum()
    if failed:
        cure = 'solver="exact"' if method.solver == "irls" else "float64 data or more smoothing"
        checks.warn(
            f"{failed:,} of {missing.size:,} fits did not converge; see `converged`. Try {cure}."
        )
