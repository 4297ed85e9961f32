"""Continuation: each lane visits its evaluation points in order, and starts each fit from the last.

One pass screens the window of every lane, and then takes steps on the candidate rows until most
lanes need a new screen. A lane that has no starting line, or that makes no progress, is solved on
its whole window instead.
"""

from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import choose
from jqr.local.kernels import Kernel
from jqr.local.solvers.layout import SweepLayout
from jqr.local.solvers.screening import Screen, Summand, screen_windows
from jqr.local.solvers.windows import (
    NO_ROW,
    SortedRows,
    Target,
    Window,
    WindowRows,
    columns,
    join,
    locate_window,
)

# The status of a line at a point, which fits in three bits.
OPTIMAL = 0
NEEDS_WINDOW = 1  # The screen's sums cannot settle this fit, which needs the whole window.
NEEDS_SCREEN = 2  # The point or the line is outside the range of the screen.
MOVE = 4  # The line has to move. A solver may use the two lower bits to say how.

# These affect only the speed, which experiments/local_speed.py measures.
_MAX_STALLS = 4  # Passes at one point, after which a lane is solved on its whole window.
_LEAST_ACTIVE = 0.4  # A pass ends when no more than this share of its lanes can still step.
_STEPS_PER_POINT = 4  # A pass also ends after this many steps for each point of its screen.
_FAR_APART = 16  # Rows between two points, beyond which extrapolation gives the better start.
_MAX_EXTRAPOLATION = 2  # The most that a line is extrapolated, in multiples of its last change.
_LEAST_CHANGE = 1e-6  # A smaller relative change of the line is not worth extrapolating.


class LocalSolver[Line, Fit](Protocol):
    """A way to make local fits. It is a static argument of compiled code.

    `Line` is the pytree that it carries from point to point. `Fit` is the pytree that it reports,
    whose arrays have shape (lanes, fields, points).
    """

    @property
    def kernel(self) -> Kernel: ...

    def __hash__(self) -> int: ...

    def start(self, window: Window) -> Line:
        """A line from which to start, which need not be near the solution."""

    def solve(self, window: Window, line: Line, target: Target) -> tuple[Line, Fit]:
        """The optimal line and the fit at one point, from the whole window."""

    def missing(self, line: Line) -> Fit:
        """The report of a fit that was not made."""


class ScreenStep[Line, Fit](NamedTuple):
    """The result of one step on a screen.

    Attributes:
        line: The line from which to go on.
        fits: The fits at all the points of the screen.
        finished: The number of leading points at which those fits are optimal.
        status: The status at the first of the other points.
    """

    line: Line
    fits: Fit
    finished: Array
    status: Array


@runtime_checkable
class ScreenedSolver[Line, Fit](LocalSolver[Line, Fit], Protocol):
    """A solver that can also work from a screen."""

    def residual(self, line: Line, rows: WindowRows) -> Array: ...

    def through(self, line: Line, x: Array, y: Array) -> Line:
        """A line through two points, to replace `line`. x and y have shape (lanes, 2)."""

    def summands(self, target: Target, rows: WindowRows, residual: Array) -> list[Summand]:
        """What a screen must sum for `step`."""

    def step(
        self, data: SortedRows, screen: Screen, reference: Line, line: Line, residual: Array
    ) -> ScreenStep[Line, Fit]:
        """Step from `line`, whose candidates have these residuals, on a screen of `reference`."""


@runtime_checkable
class ApproximatingSolver[Line](Protocol):
    """A `ScreenedSolver` that can get near a solution for much less than it costs to reach it."""

    def approximate(self, window: Window, line: Line, target: Target) -> Line:
        """A line to replace `line`, from which a screen can usually find the optimum."""


class LanePlan(NamedTuple):
    """The work of a group of lanes: the first `length` points of each, in ascending order."""

    target: Target
    length: Array


class LaneState[Line, Fit](NamedTuple):
    """The state of the lanes between passes."""

    line: Line
    position: Array  # The first point that is not finished.
    stalls: Array  # The passes since the position last changed.
    earlier_line: Line  # The line with which the lane arrived at `earlier_position`.
    earlier_position: Array
    fits: Fit


class _PassState[Line, Fit](NamedTuple):
    """The state of the lanes within a pass."""

    line: Line
    residual: Array  # The residuals of the candidates from the line.
    finished: Array
    status: Array
    fits: Fit
    steps: Array


def first_unfinished(status: Array) -> tuple[Array, Array]:
    """The number of leading points that are OPTIMAL, and the status of the one after them."""
    order = jnp.arange(status.shape[1], dtype=jnp.int32)[None]
    codes = jnp.where(status == OPTIMAL, 8 * status.shape[1], 8 * order + status)
    first = codes.min(1, keepdims=True)
    return first >> 3, first & 7


def _record[Fit](fits: Fit, position: Array, new: Fit) -> Fit:
    """Write fits from `position` on. Those that are not optimal are overwritten later."""
    write = partial(lax.dynamic_update_slice_in_dim, axis=1, allow_negative_indices=False)
    return jax.tree.map(lambda old, new: jax.vmap(write)(old, new, position[:, 0]), fits, new)


def _solve_whole_windows[Line, Fit](
    solver: LocalSolver[Line, Fit],
    layout: SweepLayout,
    data: SortedRows,
    targets: Target,
    chosen: Array,
    state: LaneState[Line, Fit],
) -> LaneState[Line, Fit]:
    """Solve the `chosen` lanes on their whole windows, and move them on by one point."""
    target = targets.cut(state.position, 1)
    window, _ = locate_window(solver.kernel, data, target, layout.block)
    line, fit = solver.solve(window.only(chosen), state.line, target)
    return state._replace(
        line=choose(chosen, line, state.line),
        position=jnp.where(chosen, state.position + 1, state.position),
        stalls=jnp.where(chosen, 0, state.stalls),
        fits=_record(state.fits, state.position, fit),
    )


def _extrapolate[Line, Fit](
    solver: ScreenedSolver[Line, Fit],
    data: SortedRows,
    targets: Target,
    state: LaneState[Line, Fit],
) -> LaneState[Line, Fit]:
    """Where points are many rows apart, predict the next line from the last two (a secant step)."""
    before, last, point = columns(targets.cut(jnp.maximum(state.position - 2, 0), 3).point)
    x = join([point - targets.bandwidth, point + targets.bandwidth])
    # The residual of a row with y = 0 is minus the line's value. These match no row of the data.
    zero, no_row = jnp.zeros_like(x), jnp.full_like(x, NO_ROW - 1, jnp.int32)
    ends = WindowRows(x, zero, zero, no_row)
    now, then = (-solver.residual(line, ends) for line in (state.line, state.earlier_line))
    guess = now + (now - then) * jnp.minimum((point - last) / (last - before), _MAX_EXTRAPOLATION)
    far_apart = jnp.diff(data.rank(join([last, point]))) > _FAR_APART
    useful = (state.earlier_position == state.position - 1) & far_apart & (last > before)
    changed = (abs(now - then) > _LEAST_CHANGE * abs(now)).any(1, keepdims=True)
    useful &= (point - last < targets.bandwidth) & changed
    arrived = state.earlier_position != state.position
    return state._replace(
        line=choose(useful, solver.through(state.line, x, guess), state.line),
        earlier_line=choose(arrived, state.line, state.earlier_line),
        earlier_position=state.position,
    )


def _screened_pass[Line, Fit](
    solver: ScreenedSolver[Line, Fit],
    layout: SweepLayout,
    data: SortedRows,
    plan: LanePlan,
    state: LaneState[Line, Fit],
) -> LaneState[Line, Fit]:
    """Screen every lane about its line, and step until most lanes can go no further."""
    if layout.approximates:
        state = _extrapolate(solver, data, plan.target, state)
    target = plan.target.cut(state.position, layout.screen_points + layout.lookahead)
    residual, summands = partial(solver.residual, state.line), partial(solver.summands, target)
    remaining = jnp.minimum(plan.length - state.position, layout.screen_points)
    screen = screen_windows(solver.kernel, residual, summands, data, target, remaining, layout)
    least_active = _LEAST_ACTIVE * (remaining > 0).sum(dtype=jnp.float32)
    max_steps = _STEPS_PER_POINT * layout.screen_points

    def step(now: _PassState[Line, Fit]) -> _PassState[Line, Fit]:
        ahead = screen.cut(now.finished, layout.lookahead)
        new = solver.step(data, ahead, state.line, now.line, now.residual)
        return _PassState(
            line=new.line,
            residual=solver.residual(new.line, screen.candidates),
            finished=now.finished + new.finished,
            status=new.status,
            fits=_record(now.fits, state.position + now.finished, new.fits),
            steps=now.steps + 1,
        )

    def worth_stepping(now: _PassState[Line, Fit]) -> Array:
        active = now.finished < screen.served
        active &= (now.status != NEEDS_WINDOW) & (now.status != NEEDS_SCREEN)
        return (active.sum(dtype=jnp.float32) > least_active) & (now.steps < max_steps)

    zero = jnp.zeros_like(plan.length)
    start = _PassState(state.line, screen.residual, zero, zero, state.fits, jnp.int32(0))
    end = lax.while_loop(worth_stepping, step, start)
    stalls = jnp.where(end.finished > 0, 0, state.stalls + 1)
    return state._replace(
        line=end.line,
        position=state.position + end.finished,
        stalls=jnp.where(end.status == NEEDS_WINDOW, _MAX_STALLS, stalls),
        fits=end.fits,
    )


@partial(jax.jit, static_argnames=("solver", "layout"))
def solve_lanes[Line, Fit](
    data: SortedRows, plan: LanePlan, *, solver: LocalSolver[Line, Fit], layout: SweepLayout
) -> Fit:
    """The fits of a group of lanes. Those beyond a lane's length are reported as missing."""
    spare = ((0, 0), (0, layout.screen_points + layout.lookahead))
    targets = plan.target.map_points(lambda values: jnp.pad(values, spare, mode="edge"))
    plan, points = plan._replace(target=targets), targets.point.shape[1]
    solve_whole = partial(_solve_whole_windows, solver, layout, data, targets)

    def advance(state: LaneState[Line, Fit]) -> LaneState[Line, Fit]:
        unfinished = state.position < plan.length
        if not isinstance(solver, ScreenedSolver):
            return solve_whole(unfinished, state)
        stalled = unfinished & (state.stalls >= _MAX_STALLS)
        state = lax.cond(stalled.any(), solve_whole, lambda _, state: state, stalled, state)
        return _screened_pass(solver, layout, data, plan, state)

    zero = jnp.zeros_like(plan.length)
    first = targets.cut(zero, 1)
    window, _ = locate_window(solver.kernel, data, first, layout.block)
    line, stalls = solver.start(window), _MAX_STALLS  # This line needs the whole window.
    if layout.approximates and isinstance(solver, ApproximatingSolver):
        line, stalls = solver.approximate(window.only(plan.length > 0), line, first), 0
    missing = solver.missing(line)
    state = LaneState(
        line=line,
        position=zero,
        stalls=zero + stalls,
        earlier_line=line,
        earlier_position=zero - 2,
        fits=jax.tree.map(lambda values: jnp.repeat(values, points, axis=2), missing),
    )
    state = lax.while_loop(lambda state: (state.position < plan.length).any(), advance, state)
    return choose((jnp.arange(points)[None] < plan.length)[:, None], state.fits, missing)
