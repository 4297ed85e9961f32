"""Local quantile and expectile regression."""

import math

from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jqr.core import checks
from jqr.core.losses import EXPECTILE, QUANTILE
from jqr.local.bandwidth.automatic import choose_setting
from jqr.local.kernels import KernelName
from jqr.local.method import LocalMethod, SolverName
from jqr.local.result import LocalFit, evaluate
from jqr.local.sample import read_sample
from jqr.local.setting import Setting, check_fit_count, read_widths


def local_quantile(
    x: ArrayLike,
    y: ArrayLike,
    tau: ArrayLike,
    bandwidth: ArrayLike | None = None,
    *,
    at: ArrayLike | None = None,
    kernel: KernelName = "epanechnikov",
    degree: int = 1,
    weights: ArrayLike | None = None,
    smoothing: ArrayLike | None = None,
    solver: SolverName = "exact",
    mesh: Mesh | None = None,
) -> LocalFit:
    """Local linear or constant quantile regression.

    The fit at x0 is the a of the line that minimises
    sum_i weights_i K((x_i - x0) / bandwidth) rho_tau(y_i - a - b (x_i - x0)).
    Where several lines do, it is the one of lowest a, then of lowest b.

    Args:
        x, y: Vectors of shape (rows,), in any order; x may hold dates. Rows with NaN are dropped.
        tau: Levels in (0, 1). They broadcast against `bandwidth` and `smoothing`, to the batch
            shape.
        bandwidth: The half-width of a compact kernel, or the standard deviation of the Gaussian
            one. If it is not given, it is chosen together with `smoothing` for accuracy.
        at: Where to evaluate the curves, in any shape; by default at x.
        kernel: epanechnikov, gaussian, biweight, triweight, tricube, triangular or uniform.
        degree: 1 for lines, 0 for constants.
        weights: Of shape (rows,). A row of weight 2 counts as that row twice, and one of weight 0
            not at all.
        smoothing: The standard deviation, in the units of y, of normal noise over which the loss
            is averaged. 0 gives the exact loss, as does a bandwidth without `smoothing`.
        solver: For the exact loss: "exact", or "irls" for Abberger's reweighted least squares.
        mesh: A `jax.sharding.Mesh`, over whose devices and hosts the fits are spread.

    Returns:
        A `LocalFit`, whose `fitted` has the batch shape followed by the shape of `at`.

    References:
        Yu and Jones (1998), Local linear quantile regression.
        Fernandes, Guerre and Horta (2021), Smoothing quantile regressions.

    Example:
        >>> local_quantile([0, 1, 2, 3, 4], [0, 1, 9, 3, 4], 0.5, bandwidth=10.0).fitted
        array([0., 1., 2., 3., 4.])
    """
    method = LocalMethod(QUANTILE, kernel, degree, solver, mesh)
    return fit_local(method, x, y, tau, bandwidth, at=at, weights=weights, smoothing=smoothing)


def local_expectile(
    x: ArrayLike,
    y: ArrayLike,
    tau: ArrayLike,
    bandwidth: ArrayLike | None = None,
    *,
    at: ArrayLike | None = None,
    kernel: KernelName = "epanechnikov",
    degree: int = 1,
    weights: ArrayLike | None = None,
    mesh: Mesh | None = None,
) -> LocalFit:
    """Local linear or constant expectile regression; at level 0.5, the local mean.

    The fit at x0 is the a of the line that minimises
    sum_i weights_i K((x_i - x0) / bandwidth) w_i (y_i - a - b (x_i - x0))^2,
    where w_i is tau for a row above the line and 1 - tau for a row below it.

    Args:
        x, y: Vectors of shape (rows,), in any order; x may hold dates. Rows with NaN are dropped.
        tau: Levels in (0, 1). They broadcast against `bandwidth`, to the batch shape.
        bandwidth: The half-width of a compact kernel, or the standard deviation of the Gaussian
            one. If it is not given, it is chosen for accuracy.
        at: Where to evaluate the curves, in any shape; by default at x.
        kernel, degree, weights, mesh: As for `local_quantile`.

    Returns:
        A `LocalFit`, whose `fitted` has the batch shape followed by the shape of `at`.

    References:
        Yao and Tong (1996), Asymmetric least squares regression estimation: a nonparametric
        approach.

    Example:
        >>> local_expectile([0, 1, 2], [0, 3, 0], 0.5, bandwidth=2, at=[1]).fitted.round(6)
        array([1.2])
    """
    method = LocalMethod(EXPECTILE, kernel, degree, mesh=mesh)
    return fit_local(method, x, y, tau, bandwidth, at=at, weights=weights)


def fit_local(
    method: LocalMethod,
    x: ArrayLike,
    y: ArrayLike,
    tau: ArrayLike,
    bandwidth: ArrayLike | None = None,
    *,
    at: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    smoothing: ArrayLike | None = None,
) -> LocalFit:
    """A local fit of any loss. The arguments after `method` are those of `local_quantile`."""
    tau = checks.levels(tau)
    sample = read_sample(x, y, weights, (tau, bandwidth, smoothing, at))
    tau = sample.precision.cast(tau)
    points = None if at is None else sample.read_points("at", at)
    widths = read_widths(sample, method, smoothing)
    if bandwidth is None:
        batch = checks.common_shape(tau=tau, **({} if widths is None else {"smoothing": widths}))
        check_fit_count(math.prod(batch), sample.x.size if points is None else points.size)
        setting = choose_setting(sample, tau, widths, method, choose_width=smoothing is None)
    else:
        setting = Setting(
            sample, tau, sample.read_bandwidths("bandwidth", bandwidth), widths, method
        )
    return evaluate(setting, points)
