"""Dealing a sweep out to lanes, and collecting what they find."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jqr.core.arrays import constant, pick
from jqr.core.dispatch import FloatArray, namespace
from jqr.core.parallel import each
from jqr.core.threads import workers
from jqr.local.solvers.continuation import Solver, walk
from jqr.local.solvers.layout import Layout
from jqr.local.solvers.windows import Table, Target

_SHORT_WALK = 48  # Below this many points a walk is mostly its cold start.


class Job(NamedTuple):
    """Fit each `wanted` member at the first `count` of the points, which are sorted."""

    table: Table
    targets: Target  # Its fields are vectors, over the points or over the members.
    wanted: FloatArray
    count: FloatArray
    layout: Layout
    mesh: Any

    def only(self, members: FloatArray) -> "Job":
        return self._replace(wanted=self.wanted & members)


def _parts(layout: Layout, members: int, points: int, jobs: int) -> int:
    """Into how many walks to cut each member's points, so that whole groups of lanes are busy."""
    fewest = -(-points // layout.stretch)
    team = layout.lanes * max(1, min(jobs, members * points // (_SHORT_WALK * layout.lanes)))
    rounds = -(-members * fewest // team)
    if layout.rows > 2**10 and members * points >= 2 * team * _SHORT_WALK:
        rounds = max(rounds, 2)  # With more groups, the windows within each are more alike.
    return max(1, min(points, rounds * team // members))


def solve_all(solver: Solver, job: Job) -> Any:
    """The solver's fits, whose arrays are (members, kinds, points)."""
    layout, mesh, wanted = job.layout, job.mesh, job.wanted
    table, targets = constant((job.table, job.targets))
    xp = namespace(table)
    members, points = len(wanted), len(targets.point)
    parts = _parts(layout, members, points, mesh.size if mesh else workers() if xp is np else 1)
    width = -(-points // parts)
    parts = -(-points // width)
    groups = -(-members * parts // layout.lanes)

    # Lanes of a group wait for each other, so they should have windows of about the same size.
    member, part = np.divmod(np.arange(members * parts), parts)
    middle = targets.point[np.minimum(part * width + width // 2, points - 1)]
    span = targets.bandwidth[member] * min(solver.kernel.reach, 10)
    cost = xp.searchsorted(table.x, middle + span) - xp.searchsorted(table.x, middle - span)
    cost = xp.minimum(cost, table.size - xp.searchsorted(table.x, middle - span))
    order = xp.argsort(xp.where(wanted[member], -cost, 1), stable=True)
    task = xp.pad(order, (0, groups * layout.lanes - len(order)), "edge").reshape(groups, -1, 1)
    member, first = task // parts, task % parts * width
    real = np.arange(task.size).reshape(task.shape) < len(order)
    length = xp.where(wanted[member] & real, xp.clip(job.count - first, 0, width), 0)

    # On NumPy data every walk has the full length, so that one compilation serves them all.
    steps = np.arange(layout.stretch if xp is np else width)[None, None]
    index = xp.minimum(first + steps, points - 1)
    lanes = Target(*pick(targets[:2], index), *pick(targets[2:], member))

    def run(table: Table, plan: tuple[Target, FloatArray]) -> Any:
        return each(walk, (table,), plan, mesh=mesh, at_once=1, solver=solver, layout=layout)

    # A batched loop would copy its whole output at every step; one after another is faster.
    walks = run if xp is np else jax.custom_batching.sequential_vmap(run)
    fits = walks(table, (lanes, length.astype(xp.int32)))

    def collect(values: FloatArray) -> FloatArray:
        kinds = values.shape[2]
        values = values[..., :width].reshape(-1, kinds, width)[xp.argsort(order)]
        values = values.reshape(members, parts, kinds, width).swapaxes(1, 2)
        return values.reshape(members, kinds, -1)[:, :, :points]

    return jax.tree.map(collect, fits)
