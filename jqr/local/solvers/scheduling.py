"""Cutting a sweep into lanes, and collecting their fits."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jqr.core.arrays import constant
from jqr.core.dispatch import namespace
from jqr.core.parallel import each
from jqr.core.threads import workers
from jqr.local.solvers.continuation import LanePlan, LocalSolver, solve_lanes
from jqr.local.solvers.layout import SweepLayout
from jqr.local.solvers.windows import OUTER_RADIUS, SortedRows, Target

_SHORT_LANE = 48  # With fewer points, a lane spends most of its time on the first.


class SweepJob(NamedTuple):
    """A sweep for one solver. On NumPy data, its arrays are NumPy arrays.

    Attributes:
        data: The sorted rows.
        targets: Its fields are vectors, over the sorted points or over the curves.
        wanted: Whether to fit each curve.
        point_count: The number of leading points at which to fit.
        layout: The static sizes.
        mesh: The devices over which to spread the groups of lanes, if any.
    """

    data: SortedRows
    targets: Target
    wanted: Array
    point_count: Array
    layout: SweepLayout
    mesh: Mesh | None

    def only(self, curves: Array) -> "SweepJob":
        """The same job, for only the curves that are flagged."""
        return self._replace(wanted=self.wanted & curves)


def _lanes_per_curve(layout: SweepLayout, curves: int, points: int, threads: int) -> int:
    """Into how many lanes to cut each curve, so that every thread has whole groups of lanes."""
    fewest = -(-points // layout.lane_points)
    at_once = layout.lanes * max(1, min(threads, curves * points // (_SHORT_LANE * layout.lanes)))
    rounds = -(-curves * fewest // at_once)
    if not layout.small and curves * points >= 2 * at_once * _SHORT_LANE:
        rounds = max(rounds, 2)  # With more groups, the windows within each are more alike.
    return max(1, min(points, rounds * at_once // curves))


def solve_sweep[Line, Fit](solver: LocalSolver[Line, Fit], job: SweepJob) -> Fit:
    """The solver's fits, without derivatives. Their arrays have shape (curves, fields, points)."""
    layout, mesh, wanted = job.layout, job.mesh, job.wanted
    data, targets = constant((job.data, job.targets))
    xp = namespace(data)
    curves, points = len(wanted), len(targets.point)
    threads = mesh.size if mesh else workers() if xp is np else 1
    lane_points = -(-points // _lanes_per_curve(layout, curves, points, threads))
    parts = -(-points // lane_points)
    groups = -(-curves * parts // layout.lanes)

    # The lanes of a group wait for each other, so they are sorted by the size of their windows.
    curve, part = np.divmod(np.arange(curves * parts), parts)
    middle = targets.point[np.minimum(part * lane_points + lane_points // 2, points - 1)]
    reach = targets.bandwidth[curve] * min(solver.kernel.support, OUTER_RADIUS)
    start = xp.searchsorted(data.x, middle - reach)
    cost = xp.minimum(xp.searchsorted(data.x, middle + reach), data.size) - start
    order = xp.argsort(xp.where(wanted[curve], -cost, 1), stable=True)
    lane = xp.pad(order, (0, groups * layout.lanes - len(order)), "edge").reshape(groups, -1, 1)
    curve, first = lane // parts, lane % parts * lane_points
    real = np.arange(lane.size).reshape(lane.shape) < len(order)
    length = xp.where(wanted[curve] & real, xp.clip(job.point_count - first, 0, lane_points), 0)

    # On NumPy data every lane is padded to the full length, so that one compilation serves all.
    steps = np.arange(layout.lane_points if xp is np else lane_points)[None, None]
    index = xp.minimum(first + steps, points - 1)
    lanes = targets.map_points(lambda values: values[index])._replace(
        bandwidth=targets.bandwidth[curve],
        tau=targets.tau[curve],
        smoothing=targets.smoothing[curve],
    )

    def solve_groups(data: SortedRows, plans: LanePlan) -> Fit:
        return each(solve_lanes, (data,), plans, mesh=mesh, at_once=1, solver=solver, layout=layout)

    # Under `vmap` a loop would copy its whole output at every step, so data sets go one by one.
    solve = solve_groups if xp is np else jax.custom_batching.sequential_vmap(solve_groups)
    fits = solve(data, LanePlan(lanes, length.astype(xp.int32)))

    def collect(values: Array) -> Array:
        fields = values.shape[2]
        values = values[..., :lane_points].reshape(-1, fields, lane_points)[xp.argsort(order)]
        values = values.reshape(curves, parts, fields, lane_points).swapaxes(1, 2)
        return values.reshape(curves, fields, -1)[:, :, :points]

    return jax.tree.map(collect, fits)
