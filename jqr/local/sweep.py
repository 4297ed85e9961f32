"""A sweep in standard units: each member, a level, bandwidth and width, at every point."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jqr import checks
from jqr.archive import storable
from jqr.arrays import AnyArray, namespace
from jqr.local import derivatives
from jqr.local.irls import Reweighted
from jqr.local.kernels import KERNELS, Kernel
from jqr.local.lanes import solve_all
from jqr.local.layout import Layout, layout_for
from jqr.local.lines import Estimate
from jqr.local.newton import Expectile, Newton, Smoothed
from jqr.local.sample import Sample
from jqr.local.simplex import Simplex
from jqr.local.windows import NO_ROW, Table, Target
from jqr.parallel import check_mesh
from jqr.precision import portable


@storable
@dataclass(frozen=True)
class Method:
    """The static choices of a local fit."""

    loss: str = "quantile"
    kernel: str = "epanechnikov"
    degree: int = 1
    solver: str = "exact"
    mesh: Any = None

    def stored(self) -> "Method":
        return replace(self, mesh=None)

    def __post_init__(self) -> None:
        check_mesh(self.mesh)
        checks.one_of("loss", self.loss, ("quantile", "expectile"))
        checks.one_of("kernel", self.kernel, KERNELS)
        checks.one_of("degree", self.degree, (0, 1))
        checks.one_of(
            "solver", self.solver, ("exact", "irls") if self.loss == "quantile" else ("exact",)
        )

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

    rows: AnyArray
    multipliers: AnyArray


class Fits(NamedTuple):
    value: AnyArray
    slope: AnyArray
    converged: AnyArray
    leverage: AnyArray
    certificate: Certificate | None


def _exact(method: Method, layout: Layout, table: Table, targets: Target, *job: AnyArray) -> Fits:
    """Rebuild each line from its pins, which also gives it its derivatives."""
    xp = namespace(table)
    wanted, count, place, mesh = job
    rows, multipliers = solve_all(
        Simplex(method.shape, method.degree), layout, table, targets, wanted, count, mesh
    )
    rows = xp.where(xp.isnan(multipliers), NO_ROW, rows)
    swap = ((rows[:, 0] > rows[:, 1]) & (rows[:, 1] != NO_ROW) | (rows[:, 0] == NO_ROW))[:, None]
    rows, multipliers = (xp.where(swap, pair[:, ::-1], pair) for pair in (rows, multipliers))
    left, right = rows[:, 0], xp.maximum(rows[:, 0], rows[:, 1])
    x_left, x_right, y_left, y_right = table.x[left], table.x[right], table.y[left], table.y[right]
    slope = (y_right - y_left) / xp.where(left == right, 1, x_right - x_left)
    point = targets.point[None]
    nearer = abs(point - x_left) <= abs(point - x_right)
    value = xp.where(nearer, y_left + slope * (point - x_left), y_right + slope * (point - x_right))
    made = left != NO_ROW
    converged = made & ~xp.isinf(multipliers[:, 0]) & ~xp.isinf(multipliers[:, 1])
    own = xp.arange(len(place))[None]
    leverage = ((left[:, place] == own) | (right[:, place] == own)).astype(value.dtype)
    certificate = Certificate(rows.swapaxes(1, 2), multipliers.swapaxes(1, 2))
    return Fits(
        xp.where(made, value, np.nan),
        xp.where(made, slope, np.nan),
        converged,
        leverage,
        certificate,
    )


def _iterated(
    solver: Newton | Reweighted, layout: Layout, table: Table, targets: Target, *job: AnyArray
) -> Fits:
    xp = namespace(table)
    wanted, count, place, mesh = job
    fit = Estimate(*solve_all(solver, layout, table, targets, wanted, count, mesh).swapaxes(0, 1))
    x, y, weight = (column[: len(place)] for column in table[:3])
    rows = table._replace(x=x, y=y, weight=weight)
    if isinstance(solver, Newton):
        fit = fit._replace(width=xp.broadcast_to(targets.smoothing[:, None], fit.value.shape))
        if xp is not np:
            fit = derivatives.attach(solver.kernel, solver.degree, solver.loss, rows, targets, fit)
    known = xp.isfinite(fit.value + fit.gain)
    value, gain, width = (
        xp.where(known, part, 1)[:, place] for part in (fit.value, fit.gain, fit.width)
    )
    curvature = solver.curvature(rows.y[None] - value, targets.tau[:, None], width)
    leverage = xp.where(known[:, place], gain * rows.weight[None] * curvature, 1)
    return Fits(fit.value, fit.slope, fit.converged > 0, leverage, None)


def _solve(method: Method, layout: Layout, table: Table, targets: Target, *job: AnyArray) -> Fits:
    """Send each member to its solver. A smoothing of None stands for zeros that are known to be."""
    xp = namespace(table)
    wanted, *rest = job
    options = method.shape, method.degree
    plain = targets.smoothing is None
    width = xp.zeros_like(targets.tau) if plain else targets.smoothing
    rough, targets = width == 0, targets._replace(smoothing=xp.where(width == 0, 1, width))
    if method.loss == "expectile":
        return _iterated(Expectile(*options), layout, table, targets, *job)

    def unsmoothed() -> Fits:
        if method.solver == "irls":
            return _iterated(Reweighted(*options), layout, table, targets, wanted & rough, *rest)
        return _exact(method, layout, table, targets, wanted & rough, *rest)

    if plain or (xp is np and rough.all()):
        return unsmoothed()
    # In a small sample the line moves too far between points for an expansion to serve.
    solver = Newton(*options) if layout.rows <= 2**10 else Smoothed(*options)
    smooth = _iterated(solver, layout, table, targets, wanted & ~rough, *rest)
    if xp is np and not rough.any():
        return smooth
    exact = unsmoothed()._replace(certificate=None)
    return jax.tree.map(lambda a, b: xp.where(rough[:, None], a, b), exact, smooth)


@portable
def sweep(
    sample: Sample,
    tau: AnyArray,
    bandwidth: AnyArray,
    smoothing: AnyArray | None,
    at: AnyArray | None,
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
    asked: AnyArray = sample.x if at is None else at
    points: AnyArray
    if leave_out:
        points, back, count = x, rank, table.size
    else:
        if xp is np:
            points, back = np.unique(asked, return_inverse=True)
        else:
            points, back = xp.sort(asked), xp.argsort(xp.argsort(asked))
        known = xp.isfinite(points)
        count = known.sum()
        points = xp.where(
            known, points, xp.where(count > 0, xp.where(known, points, -xp.inf).max(), 0)
        )

    wanted = (tau > 0) & (tau < 1) & (bandwidth > 0) & (bandwidth < xp.inf)
    if smoothing is not None:
        wanted &= (smoothing >= 0) & (smoothing < xp.inf)
    members = jax.tree.map(
        lambda values: xp.where(wanted, values, 0.5), (bandwidth, tau, smoothing)
    )
    targets = Target(points, xp.arange(len(x), dtype=xp.int32) if leave_out else None, *members)
    place = xp.minimum(xp.searchsorted(points, x), len(points) - 1)
    fits = _solve(method, layout, table, targets, wanted, count, place, method.mesh)

    # So far the leverages belong to the rows of the table.
    leverage = xp.where(
        ((points[place] == x) & (table.weight[: len(x)] > 0))[None], fits.leverage, 0
    )
    if at is None:
        leverage = leverage[:, rank]
    else:
        total = xp.pad(leverage.cumsum(1), ((0, 0), (1, 0)))
        leverage = total[:, xp.searchsorted(x, at, "right")] - total[:, xp.searchsorted(x, at)]
    value, slope, converged, _, certificate = jax.tree.map(
        lambda v: v[:, back], fits._replace(leverage=None)
    )
    if certificate is not None:
        rows = xp.append(order, NO_ROW).astype(xp.int32)[certificate.rows]
        certificate = certificate._replace(rows=rows)
    return Fits(value, slope, converged, xp.where(xp.isnan(value), np.nan, leverage), certificate)
