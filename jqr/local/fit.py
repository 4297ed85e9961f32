"""Local quantile and expectile regression."""

from typing import Any

from jqr.core import checks
from jqr.core.losses import EXPECTILE, QUANTILE
from jqr.local.bandwidth.automatic import choose_setting
from jqr.local.result import LocalFit, evaluate
from jqr.local.sample import read_sample
from jqr.local.setting import Setting, read_widths
from jqr.local.sweep import Method


def local_quantile(
    x: Any,
    y: Any,
    tau: Any,
    bandwidth: Any = None,
    *,
    at: Any = None,
    kernel: str = "epanechnikov",
    degree: int = 1,
    weights: Any = None,
    smoothing: Any = None,
    solver: str = "exact",
    mesh: Any = None,
) -> LocalFit:
    """Local linear or constant quantile regression.

    The fit at x0 is the a of the line that minimises
    sum_i weights_i K((x_i - x0) / bandwidth) rho_tau(y_i - a - b (x_i - x0)).
    Where several lines do, it is the one of lowest a, then of lowest b.

    Args:
        x, y: Vectors in any order; x may hold dates. Rows with NaN are dropped.
        tau: Levels in (0, 1). They broadcast against `bandwidth` and `smoothing`.
        bandwidth: The half-width of a compact kernel, or the standard deviation of the Gaussian
            one. If it is not given, it is chosen together with `smoothing` for accuracy.
        at: Where to evaluate the curves; by default at x.
        kernel: epanechnikov, gaussian, biweight, triweight, tricube, triangular or uniform.
        degree: 1 for lines, 0 for constants.
        weights: A row of weight 2 counts as that row twice, and one of weight 0 not at all.
        smoothing: The standard deviation, in the units of y, of normal noise over which the loss
            is averaged. 0 gives the exact loss, as does a bandwidth without `smoothing`.
        solver: For the exact loss: "exact", or "irls" for Abberger's reweighted least squares.
        mesh: A `jax.sharding.Mesh`, over whose devices and hosts the fits are spread.

    Example:
        >>> local_quantile([0, 1, 2, 3, 4], [0, 1, 9, 3, 4], 0.5, bandwidth=10.0).fitted
        array([0., 1., 2., 3., 4.])
    """
    method = Method(QUANTILE, kernel, degree, solver, mesh)
    return _fit(method, x, y, weights, tau, bandwidth, smoothing, at)


def local_expectile(
    x: Any,
    y: Any,
    tau: Any,
    bandwidth: Any = None,
    *,
    at: Any = None,
    kernel: str = "epanechnikov",
    degree: int = 1,
    weights: Any = None,
    mesh: Any = None,
) -> LocalFit:
    """Local linear or constant expectile regression; at level 0.5, the local mean.

    The loss is tau r^2 above the line and (1 - tau) r^2 below it. The arguments are those of
    `local_quantile`.

    Example:
        >>> local_expectile([0, 1, 2], [0, 3, 0], 0.5, bandwidth=5, kernel="uniform").fitted
        array([1., 1., 1.])
    """
    method = Method(EXPECTILE, kernel, degree, mesh=mesh)
    return _fit(method, x, y, weights, tau, bandwidth, None, at)


def _fit(
    method: Method, x: Any, y: Any, weights: Any, tau: Any, bandwidth: Any, smoothing: Any, at: Any
) -> LocalFit:
    tau = checks.levels(tau)
    sample = read_sample(x, y, weights, (tau, bandwidth, smoothing, at))
    tau = sample.precision.cast(tau)
    points = None if at is None else sample.points("at", at)
    widths = read_widths(sample, method, smoothing)
    if bandwidth is None:
        setting = choose_setting(sample, tau, widths, smoothing is None, method)
    else:
        setting = Setting(sample, tau, sample.bandwidths("bandwidth", bandwidth), widths, method)
    return evaluate(setting, points)
