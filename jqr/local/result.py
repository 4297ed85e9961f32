"""The result of a local fit."""

__lazy_modules__ = ["jqr.plots.local"]

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import numpy as np
from numpy.typing import ArrayLike

from jqr.core import checks, rearrangement, text
from jqr.core.arrays import pick, stacked
from jqr.core.dispatch import BoolArray, FloatArray, is_traced, namespace
from jqr.io import documents, model_file
from jqr.io.documents import Document
from jqr.local import intervals, saving
from jqr.local.setting import Setting
from jqr.local.solvers.windows import OUTER_RADIUS
from jqr.local.sweep import Certificate
from jqr.plots.local import draw_curves, drawing_points

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LISTED_CURVES = 12  # The most curves in a fit's description, which then fits on a screen.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class LocalFit:
    """Local quantile or expectile curves, from `local_quantile` or `local_expectile`.

    The first four arrays have the batch shape followed by the shape of the points. Fits that
    `jax.vmap` or `for_each` has stacked have further axes in front, and `predict` and `interval`
    treat each of them on its own.

    Attributes:
        fitted: Each level's own solution at the points. Unlike `predict`, these curves may cross.
        slope: The slope of each local line; 0 for a constant, or where the window has one x.
        leverage: The weight that a fit gives to its own row, or with `at` to the rows at that x.
        converged: Whether each fit is the minimiser. It is false where the fit is NaN.
        certificate: The proof of that for exact quantile fits, and otherwise None.
        tau, bandwidth, smoothing: What each curve was made with, in the batch shape.
        setting: The data and the options in standard units, from which predictions are made.
        points: `at` in standard units, or None if the points are the rows.

    References:
        Fan and Gijbels (1996), Local Polynomial Modelling and Its Applications.

    Example:
        >>> import jqr
        >>> fit = jqr.local_quantile([0, 1, 2, 3, 4], [0, 1, 9, 3, 4], 0.5, bandwidth=10.0)
        >>> fit
        Local linear quantile fit, epanechnikov kernel: 5 fits, 5 converged
        tau  bandwidth  smoothing
        0.5         10          0
        >>> fit.predict([0.5, 2.5])
        array([0.5, 2.5])
    """

    fitted: FloatArray
    slope: FloatArray
    leverage: FloatArray
    converged: BoolArray
    certificate: Certificate | None
    tau: FloatArray
    bandwidth: FloatArray
    smoothing: FloatArray
    setting: Setting
    points: FloatArray | None

    @property
    def stacked_axes(self) -> int:
        """The number of leading axes that `jax.vmap` or `for_each` added; 0 for a single call."""
        return rearrangement.stacked_axes(self, self.setting.sample.y_scale.unit)

    def predict(self, x_new: ArrayLike | None = None, *, rearrange: bool = True) -> FloatArray:
        """The curves at new points, each of which gets its own local fit.

        Args:
            x_new: Values of x, in any shape; by default the fit's own points.
            rearrange: Whether to sort the curves of different levels, so that they do not cross.

        Returns:
            An array of the batch shape followed by the shape of the points.

        References:
            Chernozhukov, Fernandez-Val and Galichon (2010), Quantile and probability curves
            without crossing.
        """
        curves, stack = self.fitted, self.stacked_axes
        if x_new is not None:
            if stack:
                return self._for_each_fit(lambda fit: fit.predict(x_new, rearrange=rearrange))
            setting = self.setting.promoted(x_new)
            curves = evaluate(setting, setting.sample.read_points("x_new", x_new)).fitted
        if not rearrange:
            return curves
        return rearrangement.rearrange(curves, self.setting.tau, self.tau.shape, stack)

    def interval(
        self, new: ArrayLike | None = None, *, coverage: float = 0.95, simultaneous: bool = False
    ) -> tuple[FloatArray, FloatArray]:
        """Confidence limits for the true curves.

        They allow for the bias of smoothing and for a scale that changes with x, and contain
        `predict(new)`.

        Args:
            new: Values of x, in any shape; by default the fit's own points.
            coverage: The probability that the limits hold the true curve.
            simultaneous: Whether they are to hold it over the whole range of x at once.

        Returns:
            The lower and the upper limits, each in the shape of `predict(new)`.

        References:
            Wahba (1983), Bayesian "confidence intervals" for the cross-validated smoothing spline.
        """
        if self.stacked_axes:
            return self._for_each_fit(
                lambda fit: fit.interval(new, coverage=coverage, simultaneous=simultaneous)
            )
        alpha = 1 - checks.coverage(coverage)
        curves, setting = self.predict(new), self.setting.promoted(new, alpha)
        sample, cast = setting.sample, setting.sample.precision.cast
        own = sample.x if self.points is None else self.points
        points = (cast(own) if new is None else sample.read_points("new", new)).ravel()
        y_scale = jax.tree.map(cast, sample.y_scale)
        fits = y_scale.apply(cast(curves)).reshape(self.tau.size, len(points))
        half = intervals.half_widths(setting, points, fits, cast(alpha), bool(simultaneous))
        half = y_scale.unit * half.reshape(curves.shape)
        return curves - half, curves + half

    def plot(self, ax: "Axes | None" = None, *, coverage: float | None = None) -> "Axes":
        """Draw the data and the curves.

        Args:
            ax: The matplotlib axes to draw on; by default those of a new figure.
            coverage: If given, pointwise intervals of this coverage are drawn too.

        Returns:
            The axes.
        """
        if self.stacked_axes:
            raise ValueError(
                "These fits are stacked. Plot one, such as jax.tree.map(lambda a: a[0], fits)."
            )
        sample = self.setting.sample
        x = sample.used_x()
        y = np.asarray(sample.y_scale.undo(sample.y))[np.asarray(sample.weight) > 0]
        at = sample.original_x(drawing_points(x if self.points is None else np.ravel(self.points)))
        shape = self.tau.size, len(at)
        with warnings.catch_warnings():  # An empty window shows as a gap.
            warnings.filterwarnings("ignore", ".*no row in the window", checks.FitWarning)
            curves, limits = np.reshape(self.predict(at), shape), None
            if coverage is not None:
                limits = np.reshape(self.interval(at, coverage=coverage), (2, *shape))
        tau, bandwidth = np.ravel(self.tau), np.ravel(self.bandwidth)
        return draw_curves(ax, sample.original_x(x), y, at, curves, limits, tau, bandwidth)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `jqr.load`. It holds the data, from which every prediction is made."""
        model_file.write(path, self.to_document())

    def to_document(self) -> Document:
        """The content of its model file."""
        certificate = self.certificate
        return {
            "kind": "local",
            **saving.setting_to_document(self.setting),
            "curves": {"tau": self.tau, "bandwidth": self.bandwidth, "smoothing": self.smoothing},
            "points": self.points,
            "fitted": self.fitted,
            "slope": self.slope,
            "leverage": self.leverage,
            "converged": self.converged,
            "certificate": certificate
            and {"rows": certificate.rows, "multipliers": certificate.multipliers},
        }

    @staticmethod
    def from_document(document: Document) -> "LocalFit":
        """The inverse of `to_document`."""
        setting, curves = saving.setting_from_document(document), document["curves"]
        points, x = documents.optional_array(document, "points"), setting.sample.x
        batch = np.shape(curves["tau"])
        shape = batch + (x if points is None else points).shape[x.ndim - 1 :]
        certificate = document["certificate"] and Certificate(
            documents.array(document["certificate"], "rows", *shape, 2, dtype=np.int32),
            documents.array(document["certificate"], "multipliers", *shape, 2),
        )
        return LocalFit(
            fitted=documents.array(document, "fitted", *shape),
            slope=documents.array(document, "slope", *shape),
            leverage=documents.array(document, "leverage", *shape),
            converged=documents.array(document, "converged", *shape, dtype=bool),
            certificate=certificate,
            tau=documents.array(curves, "tau", *batch),
            bandwidth=documents.array(curves, "bandwidth", *batch),
            smoothing=documents.array(curves, "smoothing", *batch),
            setting=setting,
            points=points,
        )

    def _for_each_fit[R](self, function: Callable[["LocalFit"], R]) -> R:
        """Apply a function to each fit along the first stacked axis, and stack its results."""
        if namespace(self) is np:
            return stacked([function(pick(self, index)) for index in range(len(self.tau))])
        return jax.vmap(function)(self)

    def __repr__(self) -> str:
        method = self.setting.method
        shape = "linear" if method.degree else "constant"
        kind = f"Local {shape} {method.loss.name} fit, {method.kernel} kernel"
        if not isinstance(self.fitted, np.ndarray | jax.Array) or is_traced(self):
            return f"<{kind}>"
        made = text.count(self.fitted.size, "fit")
        lines = [f"{kind}: {made}, {int(self.converged.sum()):,} converged"]
        columns = {"tau": self.tau, "bandwidth": self.bandwidth, "smoothing": self.smoothing}
        lines += text.table({name: np.ravel(v)[:_LISTED_CURVES] for name, v in columns.items()})
        if self.tau.size > _LISTED_CURVES:
            lines.append(f"and {text.count(self.tau.size - _LISTED_CURVES, 'more curve')}")
        return "\n".join(lines)


def evaluate(setting: Setting, at: FloatArray | None) -> LocalFit:
    """Fit the curves at the standard points `at`, or at the rows, and warn of fits that failed."""
    sample, fits = setting.sample, setting.sweep(at)
    x_scale, y_scale = jax.tree.map(sample.precision.cast, (sample.x_scale, sample.y_scale))
    curves = jax.tree.map(lambda values: values.reshape(setting.batch), setting.curves())
    fit = LocalFit(
        fitted=y_scale.undo(fits.value),
        slope=fits.slope * (y_scale.unit / x_scale.unit),
        leverage=fits.leverage,
        converged=fits.converged,
        certificate=fits.certificate,
        tau=curves.tau,
        bandwidth=curves.bandwidth * x_scale.unit,
        smoothing=0 * curves.tau if curves.smoothing is None else curves.smoothing * y_scale.unit,
        setting=setting,
        points=at,
    )
    if not is_traced(fit) and not np.asarray(fit.converged).all():
        _warn_of_failures(fit)
    return fit


def _warn_of_failures(fit: LocalFit) -> None:
    """Count the fits whose windows were empty, and those that did not converge."""
    sample, method = fit.setting.sample, fit.setting.method
    rows = np.where(np.asarray(sample.weight) > 0, np.asarray(sample.x), np.nan)
    points = rows if fit.points is None else np.asarray(fit.points)
    missing = np.isnan(np.asarray(fit.fitted))
    empty = missing & ~np.isnan(points)
    if empty.any():
        isolated, x = np.broadcast_to(points, empty.shape)[empty], np.sort(sample.used_x())
        after = np.searchsorted(x, isolated)
        gaps = np.minimum(*(abs(x.take(after - side, mode="clip") - isolated) for side in (0, 1)))
        radius = min(method.kernel_function.support, OUTER_RADIUS)
        needed = gaps.max() * float(sample.x_scale.unit) / radius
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
