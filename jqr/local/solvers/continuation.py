"""The walk: each lane visits its evaluation points in order and starts each fit from the last.

A lap screens every lane's window, then steps on the candidates until most lanes have used their
screen up. A lane that starts cold, or makes no headway, is solved on its whole window instead.
"""

from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import choose
from jqr.local.kernels import Kernel
from jqr.local.solvers.layout import Layout
from jqr.local.solvers.screening import Screen, Terms, screen
from jqr.local.solvers.windows import NO_ROW, Rows, Table, Target, Window, columns, join, locate

# What a step finds at a point. From MOVE on, the line has to move and the lane carries on.
OPTIMAL, DOUBTFUL, UNCOVERED, MOVE = 0, 1, 2, 4

_PATIENCE = 4  # Laps at one point before the lane is solved on its whole window.
_FAR_APART = 16  # Rows between two points, past which a guess beats the last vertex as a start.
_QUORUM = 0.4  # A lap ends when no more than this share of its lanes can still step.


class Solver(Protocol):
    """A way to make local fits. Its line and its fits are pytrees of its own choosing.

    The arrays of the fits are (lanes, kinds, points).
    """

    @property
    def kernel(self) -> Kernel: ...

    def start(self, window: Window) -> Any:
        """Any line."""

    def solve(self, window: Window, line: Any, target: Target) -> tuple[Any, Any]:
        """The line and the fit at one point, from the whole window."""

    def blank(self, line: Any) -> Any:
        """A fit that was not made."""


@runtime_checkable
class Stepper(Solver, Protocol):
    """A solver that can also work from a screen."""

    def residual(self, line: Any, rows: Rows) -> Array: ...

    def through(self, line: Any, x: Array, y: Array) -> Any:
        """A line through the two points (x, y), to take the place of `line`."""

    def terms(self, target: Target, rows: Rows, residual: Array) -> Terms: ...

    def step(
        self, table: Table, view: Screen, origin: Any, line: Any, residual: Array
    ) -> tuple[Any, Any, Array, Array]:
        """The next line, fits at the view's points, how many are final, and the next verdict."""


class State(NamedTuple):
    line: Any
    position: Array
    laps: Array  # Since the position last changed.
    earlier: Any  # The line with which the lane arrived at position `stamp`.
    stamp: Array
    fits: Any


class Progress(NamedTuple):
    """Within a lap."""

    line: Any
    residual: Array  # Of the candidates.
    done: Array
    verdict: Array
    fits: Any
    steps: Array


def first_halt(verdict: Array) -> tuple[Array, Array]:
    """The number of leading points that are OPTIMAL, and the verdict on the one after them."""
    order = jnp.arange(verdict.shape[1], dtype=jnp.int32)[None]
    codes = jnp.where(verdict == OPTIMAL, 8 * verdict.shape[1], 8 * order + verdict)
    halt = codes.min(1, keepdims=True)
    return halt >> 3, halt & 7


def _record(fits: Any, position: Array, new: Any) -> Any:
    """Write fits from `position` on. Those that are not final are overwritten on arrival."""
    write = partial(lax.dynamic_update_slice_in_dim, axis=1, allow_negative_indices=False)
    return jax.tree.map(lambda old, new: jax.vmap(write)(old, new, position[:, 0]), fits, new)


def _window(solver: Solver, layout: Layout, table: Table, target: Target) -> Window:
    return Window(table, *locate(solver.kernel, table, target)[:2], layout.block)


def _rescue(
    solver: Solver, layout: Layout, table: Table, targets: Target, needy: Array, state: State
) -> State:
    """Solve the `needy` lanes on their whole windows, and move them on by a point."""
    target = targets.ahead(state.position, 1)
    line, fit = solver.solve(_window(solver, layout, table, target).only(needy), state.line, target)
    return state._replace(
        line=choose(needy, line, state.line),
        position=jnp.where(needy, state.position + 1, state.position),
        laps=jnp.where(needy, 0, state.laps),
        fits=_record(state.fits, state.position, fit),
    )


def _anticipate(solver: Stepper, table: Table, targets: Target, state: State) -> State:
    """Where points are many rows apart, carry on the line's last change before screening."""
    before, last, point = columns(targets.ahead(jnp.maximum(state.position - 2, 0), 3).point)
    x = join([point - targets.bandwidth, point + targets.bandwidth])
    probes = Rows(x, jnp.zeros_like(x), jnp.zeros_like(x), jnp.full_like(x, NO_ROW - 1, jnp.int32))
    now, then = (-solver.residual(line, probes) for line in (state.line, state.earlier))
    guess = now + (now - then) * jnp.minimum((point - last) / (last - before), 2)
    skipped = jnp.diff(table.rank(join([last, point])))
    useful = (state.stamp == state.position - 1) & (skipped > _FAR_APART) & (last > before)
    moving = (abs(now - then) > 1e-6 * abs(now)).any(1, keepdims=True)
    useful &= (point - last < targets.bandwidth) & moving
    arrived = state.stamp != state.position
    return state._replace(
        line=choose(useful, solver.through(state.line, x, guess), state.line),
        earlier=choose(arrived, state.line, state.earlier),
        stamp=state.position,
    )


def _lap(
    solver: Stepper, layout: Layout, table: Table, targets: Target, length: Array, state: State
) -> State:
    if layout.anticipate:
        state = _anticipate(solver, table, targets, state)
    run = targets.ahead(state.position, layout.run + layout.look)
    residual = partial(solver.residual, state.line)
    terms, left = partial(solver.terms, run), jnp.minimum(length - state.position, layout.run)
    held = screen(solver.kernel, residual, terms, table, run, left, layout)
    quorum = _QUORUM * (left > 0).sum(dtype=jnp.float32)

    def step(now: Progress) -> Progress:
        view = held.ahead(now.done, layout.look)
        line, fits, done, verdict = solver.step(table, view, state.line, now.line, now.residual)
        fits = _record(now.fits, state.position + now.done, fits)
        residual = solver.residual(line, held.candidates)
        return Progress(line, residual, now.done + done, verdict, fits, now.steps + 1)

    def busy(now: Progress) -> Array:
        able = (now.done < held.served) & (now.verdict != DOUBTFUL) & (now.verdict != UNCOVERED)
        return (able.sum(dtype=jnp.float32) > quorum) & (now.steps < 4 * layout.run)

    zero = jnp.zeros_like(length)
    start = Progress(state.line, held.residual, zero, zero, state.fits, jnp.int32(0))
    end = lax.while_loop(busy, step, start)
    laps = jnp.where(end.verdict == DOUBTFUL, _PATIENCE, jnp.where(end.done > 0, 0, state.laps + 1))
    position = state.position + end.done
    return state._replace(line=end.line, position=position, laps=laps, fits=end.fits)


@partial(jax.jit, static_argnames=("solver", "layout"))
def walk(table: Table, plan: tuple[Target, Array], *, solver: Solver, layout: Layout) -> Any:
    """The fits at the first `length` points of each lane, which must be in ascending order."""
    targets, length = plan
    spare = ((0, 0), (0, layout.run + layout.look))
    point, omit = jax.tree.map(lambda values: jnp.pad(values, spare, mode="edge"), targets[:2])
    targets = targets._replace(point=point, omit=omit)

    def advance(state: State) -> State:
        rescue = partial(_rescue, solver, layout, table, targets)
        if not isinstance(solver, Stepper):
            return rescue(state.position < length, state)
        needy = (state.position < length) & (state.laps >= _PATIENCE)
        state = lax.cond(needy.any(), rescue, lambda _, state: state, needy, state)
        return _lap(solver, layout, table, targets, length, state)

    position = jnp.zeros_like(length)
    line = solver.start(_window(solver, layout, table, targets.ahead(position, 1)))
    blank = solver.blank(line)
    fits = jax.tree.map(lambda values: jnp.repeat(values, point.shape[1], axis=2), blank)
    state = State(line, position, position + _PATIENCE, line, position - 2, fits)
    state = lax.while_loop(lambda state: (state.position < length).any(), advance, state)
    return choose((jnp.arange(point.shape[1])[None] < length)[:, None], state.fits, blank)
