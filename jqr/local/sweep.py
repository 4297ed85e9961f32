"""A sweep: several curves, each fitted at the same evaluation points, in standard units."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jqr.core.arrays import choose, constant, opaque, pick
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, namespace, portable
from jqr.local.method import LocalMethod
from jqr.local.sample import Sample
from jqr.local.solvers import derivatives
from jqr.local.solvers.continuation import LocalSolver
from jqr.local.solvers.irls import ReweightedLeastSquares
from jqr.local.solvers.layout import layout_for
from jqr.local.solvers.least_squares import LineEstimate
from jqr.local.solvers.newton import LocalNewton
from jqr.local.solvers.scheduling import SweepJob, solve_sweep
from jqr.local.solvers.screened_newton import AsymmetricLeastSquares, TaylorNewton
from jqr.local.solvers.simplex import Simplex
from jqr.local.solvers.windows import NO_ROW, Target


class Certificate(NamedTuple):
    """The proof that an exact local quantile fit is optimal: its basic rows and dual variables.

    The line passes through `rows`. Give those two the scores `multipliers`, the rows above the
    line tau and those below tau - 1: the kernel-weighted scores then sum to zero, also when
    multiplied by x. Both multipliers lie in [tau - 1, tau], so no line does better. Further rows
    on the line count as above or below it. A constant has one row; the other is -1, with NaN.

    Attributes:
        rows: Row numbers in the caller's order, in the shape of `fitted` followed by 2.
        multipliers: Their scores, in the same shape.

    References:
        Koenker (2005), Quantile Regression, theorem 2.1.

    Example:
        >>> import jqr
        >>> fit = jqr.local_quantile([0, 1, 2, 3, 4], [0, 2, 9, 1, 4], 0.5, bandwidth=10.0, at=2)
        >>> fit.certificate.rows.tolist(), bool((abs(fit.certificate.multipliers) <= 0.5).all())
        ([1, 4], True)
    """

    rows: IntArray
    multipliers: FloatArray


class CurveParameters(NamedTuple):
    """Vectors over the curves of a sweep. `smoothing` is None if it is known to be all zero."""

    tau: FloatArray
    bandwidth: FloatArray
    smoothing: FloatArray | None


class PointFits(NamedTuple):
    """The fields of a `LocalFit` in standard units, each of shape (curves, points)."""

    value: FloatArray
    slope: FloatArray
    converged: BoolArray
    leverage: FloatArray
    certificate: Certificate | None


def _exact_fits(solver: Simplex, job: SweepJob, own_point: IntArray) -> PointFits:
    """Compute each line from its basic rows, which also gives it its derivatives."""
    xp, data = namespace(job.data), job.data
    solution = solve_sweep(solver, job)
    rows = xp.where(xp.isnan(solution.multipliers), NO_ROW, solution.rows)
    swap = ((rows[:, 0] > rows[:, 1]) & (rows[:, 1] != NO_ROW) | (rows[:, 0] == NO_ROW))[:, None]
    rows, multipliers = (xp.where(swap, v[:, ::-1], v) for v in (rows, solution.multipliers))
    left, right = rows[:, 0], xp.maximum(rows[:, 0], rows[:, 1])
    x_left, x_right, y_left, y_right = data.x[left], data.x[right], data.y[left], data.y[right]
    slope = (y_right - y_left) / xp.where(left == right, 1, x_right - x_left)
    point = job.targets.point[None]
    nearer = abs(point - x_left) <= abs(point - x_right)
    value = xp.where(nearer, y_left + slope * (point - x_left), y_right + slope * (point - x_right))
    made = left != NO_ROW
    converged = made & ~xp.isinf(multipliers[:, 0]) & ~xp.isinf(multipliers[:, 1])
    row = xp.arange(len(own_point))[None]
    leverage = ((left[:, own_point] == row) | (right[:, own_point] == row)).astype(value.dtype)
    certificate = Certificate(rows.swapaxes(1, 2), multipliers.swapaxes(1, 2))
    value, slope = (xp.where(made, part, np.nan) for part in (value, slope))
    return PointFits(value, slope, converged, leverage, certificate)


def _estimates[Line](solver: LocalSolver[Line, Array], job: SweepJob) -> LineEstimate:
    return LineEstimate(*solve_sweep(solver, job).swapaxes(0, 1))


def _iterated_fits(
    solver: LocalNewton | ReweightedLeastSquares, job: SweepJob, own_point: IntArray
) -> PointFits:
    """Unpack an iterative solver's fits, and give those of Newton's method their derivatives."""
    xp, targets = namespace(job.data), job.targets
    x, y, weight = pick((job.data.x, job.data.y, job.data.weight), slice(len(own_point)))
    if isinstance(solver, ReweightedLeastSquares):
        fit = _estimates(solver, job)
    else:
        fit = _estimates(solver, job)
        fit = fit._replace(smoothing=xp.broadcast_to(targets.smoothing[:, None], fit.value.shape))
        if xp is not np:
            data = job.data._replace(x=x, y=y, weight=weight)
            fit = derivatives.attach(solver, data, targets, fit)
    known = xp.isfinite(fit.value + fit.unit_leverage)
    parts = fit.value, fit.unit_leverage, fit.smoothing
    value, unit_leverage, width = (xp.where(known, part, 1)[:, own_point] for part in parts)
    curvature = solver.curvature(y[None] - value, targets.tau[:, None], width)
    leverage = xp.where(known[:, own_point], unit_leverage * weight[None] * curvature, 1)
    return PointFits(fit.value, fit.slope, fit.converged > 0, leverage, None)


def _solve(method: LocalMethod, job: SweepJob, own_point: IntArray, smoothed: bool) -> PointFits:
    """Send each curve to its solver. Unless `smoothed`, every width is known to be 0.

    The leverages run over the sorted rows. Each is that of the row in the fit at its `own_point`.
    """
    xp, loss = namespace(job.data), method.loss
    kernel, degree = method.kernel_function, method.degree
    # Solvers that have no use for a width get 1, so that nothing is divided by 0.
    exact = job.targets.smoothing == 0
    widths = xp.where(exact, 1, job.targets.smoothing)
    job = job._replace(targets=job.targets._replace(smoothing=widths))
    if not loss.kinked:
        newton = AsymmetricLeastSquares if loss.piecewise_quadratic else LocalNewton
        return _iterated_fits(newton(kernel, degree, loss), job, own_point)

    def unsmoothed_fits() -> PointFits:
        if method.solver == "irls":
            solver = ReweightedLeastSquares(kernel, degree)
            return _iterated_fits(solver, job.only(exact), own_point)
        return _exact_fits(Simplex(kernel, degree), job.only(exact), own_point)

    if not smoothed or (xp is np and exact.all()):
        return unsmoothed_fits()
    # In a small sample the line moves too far between points for a Taylor series to serve.
    solver = LocalNewton(kernel, degree, loss) if job.layout.small else TaylorNewton(kernel, degree)
    fits = _iterated_fits(solver, job.only(~exact), own_point)
    if xp is np and not exact.any():
        return fits
    return choose(exact[:, None], unsmoothed_fits()._replace(certificate=None), fits)


def _sorted_points(asked: FloatArray) -> tuple[Array, IntArray, Array]:
    """The points sorted, the place among them of each one asked for, and how many are not NaN."""
    xp = namespace(asked)
    if xp is np:
        points, place = xp.unique(asked, return_inverse=True)
    else:
        order = xp.argsort(opaque(constant(asked)))
        points, place = asked[order], xp.argsort(order)
    known = xp.isfinite(points)
    last = xp.where(known.any(), xp.where(known, points, -xp.inf).max(), 0)
    return xp.where(known, points, last), place, known.sum()


@portable
def sweep(
    sample: Sample,
    curves: CurveParameters,
    at: FloatArray | None,
    *,
    method: LocalMethod,
    leave_out: bool = False,
) -> PointFits:
    """Fit each of the curves at each point of the vector `at`.

    Without `at` the points are the rows, and `leave_out` makes each fit without its own row. A
    curve whose parameters are out of range, as traced ones can be, is NaN.
    """
    xp = namespace(sample.x)
    layout = layout_for(len(sample.x))
    data, order = sample.sorted(layout.rows)
    rank, x = xp.argsort(order), data.x[: len(order)]
    if leave_out:
        points, place, count = x, rank, data.size
    else:
        points, place, count = _sorted_points(sample.x if at is None else at)

    tau, bandwidth, smoothing = curves.tau, curves.bandwidth, curves.smoothing
    valid = xp.asarray((tau > 0) & (tau < 1) & (bandwidth > 0) & (bandwidth < xp.inf))
    if smoothing is not None:
        valid &= (smoothing >= 0) & (smoothing < xp.inf)
    targets = Target(
        point=points,
        left_out=xp.arange(len(x), dtype=xp.int32) if leave_out else None,
        bandwidth=xp.where(valid, bandwidth, 0.5),
        tau=xp.where(valid, tau, 0.5),
        smoothing=xp.zeros_like(tau) if smoothing is None else xp.where(valid, smoothing, 0.5),
    )
    own_point = xp.minimum(xp.searchsorted(points, x), len(points) - 1)
    job = SweepJob(data, targets, valid, count, layout, method.mesh)
    fits = _solve(method, job, own_point, smoothed=smoothing is not None)

    at_a_point = (points[own_point] == x) & (data.weight[: len(x)] > 0)
    leverage = xp.where(at_a_point[None], fits.leverage, 0)
    if at is None:
        leverage = leverage[:, rank]
    else:  # The leverage at a point is the total of the rows at that x.
        total = xp.pad(leverage.cumsum(1), ((0, 0), (1, 0)))
        leverage = total[:, xp.searchsorted(x, at, "right")] - total[:, xp.searchsorted(x, at)]
    value, slope, converged, certificate = pick(
        (fits.value, fits.slope, fits.converged, fits.certificate), np.s_[:, place]
    )
    if certificate is not None:
        rows = xp.append(order, NO_ROW).astype(xp.int32)[certificate.rows]
        certificate = certificate._replace(rows=rows)
    leverage = xp.where(xp.isnan(value), np.nan, leverage)
    return PointFits(value, slope, converged, leverage, certificate)
