"""A sweep in standard units: each member, a level, bandwidth and width, at every point."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jqr.core import checks
from jqr.core.arrays import choose, constant, opaque, pick
from jqr.core.dispatch import FloatArray, namespace, portable
from jqr.core.losses import QUANTILE, Loss
from jqr.core.parallel import check_mesh
from jqr.io.model_file import storable
from jqr.local.kernels import KERNELS, Kernel
from jqr.local.sample import Sample
from jqr.local.solvers import derivatives
from jqr.local.solvers.irls import Reweighted
from jqr.local.solvers.layout import layout_for
from jqr.local.solvers.lines import Estimate
from jqr.local.solvers.newton import Newton
from jqr.local.solvers.scheduling import Job, solve_all
from jqr.local.solvers.screened_newton import Expectile, Smoothed
from jqr.local.solvers.simplex import Simplex
from jqr.local.solvers.windows import NO_ROW, Target


@storable
@dataclass(frozen=True)
class Method:
    """The static choices of a local fit."""

    loss: Loss = QUANTILE
    kernel: str = "epanechnikov"
    degree: int = 1
    solver: str = "exact"
    mesh: Any = None

    def stored(self) -> "Method":
        return replace(self, mesh=None)

    def __post_init__(self) -> None:
        check_mesh(self.mesh)
        checks.one_of("kernel", self.kernel, KERNELS)
        checks.one_of("degree", self.degree, (0, 1))
        solvers = ("exact", "irls") if self.loss.kinked else ("exact",)
        checks.one_of("solver", self.solver, solvers)

    @property
    def shape(self) -> Kernel:
        return KERNELS[self.kernel]


@storable
class Certificate(NamedTuple):
    """The proof that an exact quantile fit is optimal. Both arrays end in an axis of length 2.

    The line passes through `rows`. Give those two the scores `multipliers`, the rows above the
    line tau and those below tau - 1: the kernel-weighted scores then sum to zero, also when
    multiplied by x. Both multipliers lie in [tau - 1, tau], so no line does better. Further rows
    on the line count as above or below it. A constant has one row; the other is -1, with NaN.
    """

    rows: FloatArray
    multipliers: FloatArray


class Fits(NamedTuple):
    value: FloatArray
    slope: FloatArray
    converged: FloatArray
    leverage: FloatArray
    certificate: Certificate | None


def _exact(solver: Simplex, job: Job, place: FloatArray) -> Fits:
    """Rebuild each line from its pins, which also gives it its derivatives."""
    xp, table = namespace(job.table), job.table
    rows, multipliers = solve_all(solver, job)
    rows = xp.where(xp.isnan(multipliers), NO_ROW, rows)
    swap = ((rows[:, 0] > rows[:, 1]) & (rows[:, 1] != NO_ROW) | (rows[:, 0] == NO_ROW))[:, None]
    rows, multipliers = (xp.where(swap, pair[:, ::-1], pair) for pair in (rows, multipliers))
    left, right = rows[:, 0], xp.maximum(rows[:, 0], rows[:, 1])
    x_left, x_right, y_left, y_right = table.x[left], table.x[right], table.y[left], table.y[right]
    slope = (y_right - y_left) / xp.where(left == right, 1, x_right - x_left)
    point = job.targets.point[None]
    nearer = abs(point - x_left) <= abs(point - x_right)
    value = xp.where(nearer, y_left + slope * (point - x_left), y_right + slope * (point - x_right))
    made = left != NO_ROW
    converged = made & ~xp.isinf(multipliers[:, 0]) & ~xp.isinf(multipliers[:, 1])
    own = xp.arange(len(place))[None]
    leverage = ((left[:, place] == own) | (right[:, place] == own)).astype(value.dtype)
    certificate = Certificate(rows.swapaxes(1, 2), multipliers.swapaxes(1, 2))
    value, slope = (xp.where(made, part, np.nan) for part in (value, slope))
    return Fits(value, slope, converged, leverage, certificate)


def _iterated(solver: Newton | Reweighted, job: Job, place: FloatArray) -> Fits:
    xp, targets = namespace(job.table), job.targets
    fit = Estimate(*solve_all(solver, job).swapaxes(0, 1))
    x, y, weight = pick(job.table[:3], slice(len(place)))
    if isinstance(solver, Newton):
        fit = fit._replace(width=xp.broadcast_to(targets.smoothing[:, None], fit.value.shape))
        if xp is not np:
            rows = job.table._replace(x=x, y=y, weight=weight)
            fit = derivatives.attach(solver.kernel, solver.degree, solver.loss, rows, targets, fit)
    known = xp.isfinite(fit.value + fit.gain)
    parts = fit.value, fit.gain, fit.width
    value, gain, width = (xp.where(known, part, 1)[:, place] for part in parts)
    curvature = solver.curvature(y[None] - value, targets.tau[:, None], width)
    leverage = xp.where(known[:, place], gain * weight[None] * curvature, 1)
    return Fits(fit.value, fit.slope, fit.converged > 0, leverage, None)


def _solve(method: Method, job: Job, place: FloatArray) -> Fits:
    """Send each member to its solver. A smoothing of None stands for zeros that are known to be.

    The leverages are those of the table's rows, each in the fit at its `place` among the points.
    """
    xp, targets, options = namespace(job.table), job.targets, (method.shape, method.degree)
    plain = targets.smoothing is None
    width = xp.zeros_like(targets.tau) if plain else targets.smoothing
    rough = width == 0
    job = job._replace(targets=targets._replace(smoothing=xp.where(rough, 1, width)))
    if method.loss.piecewise_quadratic:
        return _iterated(Expectile(*options), job, place)

    def unsmoothed() -> Fits:
        if method.solver == "irls":
            return _iterated(Reweighted(*options), job.only(rough), place)
        return _exact(Simplex(*options), job.only(rough), place)

    if plain or (xp is np and rough.all()):
        return unsmoothed()
    # In a small sample the line moves too far between points for an expansion to serve.
    solver = Newton(*options) if job.layout.rows <= 2**10 else Smoothed(*options)
    smooth = _iterated(solver, job.only(~rough), place)
    if xp is np and not rough.any():
        return smooth
    return choose(rough[:, None], unsmoothed()._replace(certificate=None), smooth)


def _in_order(asked: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The points sorted, the place of each one asked for, and how many are not missing."""
    xp = namespace(asked)
    if xp is np:
        points, back = np.unique(asked, return_inverse=True)
    else:
        order = xp.argsort(opaque(constant(asked)))
        points, back = asked[order], xp.argsort(order)
    known = xp.isfinite(points)
    last = xp.where(known.any(), xp.where(known, points, -xp.inf).max(), 0)
    return xp.where(known, points, last), back, known.sum()


@portable
def sweep(
    sample: Sample,
    tau: FloatArray,
    bandwidth: FloatArray,
    smoothing: FloatArray | None,
    at: FloatArray | None,
    *,
    method: Method,
    leave_out: bool = False,
) -> Fits:
    """Fits of shape (members, points), from vectors over the members and the points `at`.

    Without `at` the points are the rows, and `leave_out` makes each fit without its own row. A
    member that is out of range, as a traced one can be, gives NaN.
    """
    xp = namespace(sample.x)
    layout = layout_for(len(sample.x))
    table, order = sample.table(layout.rows)
    rank, x = xp.argsort(order), table.x[: len(order)]
    if leave_out:
        points, back, count = x, rank, table.size
    else:
        points, back, count = _in_order(sample.x if at is None else at)

    wanted = (tau > 0) & (tau < 1) & (bandwidth > 0) & (bandwidth < xp.inf)
    if smoothing is not None:
        wanted &= (smoothing >= 0) & (smoothing < xp.inf)
    members = jax.tree.map(lambda v: xp.where(wanted, v, 0.5), (bandwidth, tau, smoothing))
    targets = Target(points, xp.arange(len(x), dtype=xp.int32) if leave_out else None, *members)
    place = xp.minimum(xp.searchsorted(points, x), len(points) - 1)
    fits = _solve(method, Job(table, targets, wanted, count, layout, method.mesh), place)

    at_a_point = (points[place] == x) & (table.weight[: len(x)] > 0)
    leverage = xp.where(at_a_point[None], fits.leverage, 0)
    if at is None:
        leverage = leverage[:, rank]
    else:
        total = xp.pad(leverage.cumsum(1), ((0, 0), (1, 0)))
        leverage = total[:, xp.searchsorted(x, at, "right")] - total[:, xp.searchsorted(x, at)]
    value, slope, converged, _, certificate = pick(fits._replace(leverage=None), np.s_[:, back])
    if certificate is not None:
        rows = xp.append(order, NO_ROW).astype(xp.int32)[certificate.rows]
        certificate = certificate._replace(rows=rows)
    return Fits(value, slope, converged, xp.where(xp.isnan(value), np.nan, leverage), certificate)
