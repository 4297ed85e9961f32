"""The exact local quantile: a simplex method on lines through two rows, the pins.

A step releases one pin and turns the line about the other until it meets a row. The line is
optimal when neither pin can move up or down at a gain, and that test is the fit's certificate.
A local constant has one pin, and slides instead of turning.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import choose
from jqr.local.kernels import Kernel
from jqr.local.solvers.continuation import DOUBTFUL, MOVE, OPTIMAL, UNCOVERED, first_halt
from jqr.local.solvers.lines import product
from jqr.local.solvers.screening import NO_KEY, Screen, Terms, distance_key
from jqr.local.solvers.windows import (
    NO_ROW,
    Rows,
    Table,
    Target,
    Window,
    ahead,
    join,
    kernel_sums,
    scramble,
)

# Rows on the line take their side from a symbolic jitter of y, this far below any real residual.
_JITTER = 2.0**-80
_MAX_STEPS = 200
_CYCLING = 20  # Long steps seldom number more; past this the search is taken to be cycling.
_RADIX_BITS, _RADIX_PASSES = 5, 3  # Together they locate a long step to within 1%.
_ROUNDING = {"float64": 1e-13, "float32": 1e-6}  # Of a sum, as a share of its terms' magnitudes.
_AMPLE = 0.02  # Rounding below this share of the candidates' weight is of no account.


class Line(NamedTuple):
    pins: Rows
    slope: Array
    jitter_slope: Array
    snap: Array  # A residual under this share of y counts as zero, as does one within rounding.
    grain: Array  # The size of y before it was centred, which sets its own rounding.

    def pin(self, which: int) -> Rows:
        return Rows(*(column[:, which, None] for column in self.pins))


class Vertex(NamedTuple):
    """A fit. A multiplier is NaN for a pin without weight, and infinite without a certificate."""

    rows: Array
    multipliers: Array


class Decision(NamedTuple):
    verdict: Array  # OPTIMAL, or MOVE + 2 * the pin to release + whether the slope is to rise.
    gain: Array  # The rate at which that move lowers the loss.
    doubtful: Array  # Rounding swamps the weight of a pin, so a tie may not be one.
    vertex: Vertex


def _jitter(rows: Rows) -> Array:
    """A fixed pseudo-random number for each row, so that no three rows are collinear."""
    return scramble(rows.row).astype(rows.x.dtype) * 2.0**-31


def _score(residual: Array, tau: Array) -> Array:
    return jnp.where(residual > 0, tau, jnp.where(residual < 0, tau - 1, 0))


@dataclass(frozen=True)
class Simplex:
    kernel: Kernel
    degree: int

    def _pinned(self, line: Line, pins: Rows) -> Line:
        run = jnp.diff(pins.x) if self.degree else jnp.inf
        slope, jitter_slope = jnp.diff(pins.y) / run, jnp.diff(_jitter(pins)) / run
        return line._replace(pins=pins, slope=slope, jitter_slope=jitter_slope)

    def _lever(self, x: Array, about: Array) -> Array:
        return x - about if self.degree else jnp.ones_like(x)

    def start(self, window: Window) -> Line:
        """A level line through a row of the window. Its second pin is a weightless stand-in."""
        row = window.table.at(jnp.maximum((window.start + window.stop - 1) // 2, 0))
        stand_in = Rows(row.x + 8, row.y, jnp.zeros_like(row.x), jnp.full_like(row.row, NO_ROW))
        pins, zero = Rows(*map(join, zip(row, stand_in, strict=True))), jnp.zeros_like(row.x)
        return self._pinned(Line(pins, zero, zero, zero, zero + window.table.grain), pins)

    def through(self, line: Line, x: Array, y: Array) -> Line:
        stand_ins = Rows(x, y, jnp.zeros_like(x), jnp.full_like(x, NO_ROW, jnp.int32))
        return self._pinned(line, stand_ins)

    def blank(self, line: Line) -> Vertex:
        rows = jnp.full_like(line.pins.row, NO_ROW)[:, :, None]
        return Vertex(rows, jnp.full_like(rows, jnp.nan, line.slope.dtype))

    def residual(self, line: Line, rows: Rows) -> Array:
        """Zero for the pins, and symbolic for any other row on the line."""
        first = line.pin(0)
        dx = rows.x - first.x
        real = (rows.y - first.y) - product(line.slope, dx)
        symbolic = (_jitter(rows) - _jitter(first)) - product(line.jitter_slope, dx)
        share = 4 * jnp.finfo(dx.dtype).eps + line.snap
        near = product(share, abs(rows.y) + abs(first.y)) + product(line.snap, line.grain)
        residual = jnp.where(abs(real) <= near, _JITTER * symbolic, real)
        return jnp.where(rows.row == line.pin(1).row, 0, residual)

    def terms(self, target: Target, rows: Rows, residual: Array) -> Terms:
        return [(rows.weight * _score(residual, target.tau), 1 + self.degree)]

    def _decide(
        self, line: Line, target: Target, pulls: list[Array], sizes: list[Array], ties: Array | bool
    ) -> Decision:
        """Pick the steepest way down. With `ties`, equal optima yield to a lower value, then slope.

        `pulls[p]` is the sum of weight times score times lever about the pin other than p, and
        `sizes[p]` bounds the sum of its terms' magnitudes.
        """
        double = line.slope.dtype == jnp.float64
        weights = [target.weigh(self.kernel, line.pin(p)) for p in (0, 1)]
        zero = jnp.zeros_like(pulls[0])
        best = jnp.full_like(zero, OPTIMAL, jnp.int32), zero, zero
        doubtful, multipliers = zero > 0, [zero + jnp.nan] * 2
        for p in range(1 + self.degree):
            other = line.pin(1 - p).x
            gap = self._lever(line.pin(p).x, other)
            lift, hold = pulls[p] * jnp.sign(gap), weights[p] * abs(gap)
            rounding = _ROUNDING[zero.dtype.name] * sizes[p]
            side = jnp.where(target.point == other, 1, target.point - other) * gap
            rises = (side > 0) | (weights[1 - p] == 0)  # The fit, when this pin does.
            # A move that wins a tie gets a head start and the others a larger handicap, so that
            # rounding cannot send the line back and forth. Where float32 cannot tell a tie from a
            # loss, a head start would send it round in circles.
            told = double | (hold == 0) | (rounding < 0.01 * hold)
            favour, handicap = jnp.where(ties & told, rounding, -3 * rounding), -3 * rounding
            up = lift - hold * (1 - target.tau) + jnp.where(rises, handicap, favour)
            down = -lift - hold * target.tau + jnp.where(rises, favour, handicap)
            gain = jnp.maximum(up, down)
            # A pin that has left the window goes first.
            steepness = jnp.where((sizes[p] > 0) & (gain > 0), gain / sizes[p] + 2 * (hold == 0), 0)
            move = MOVE + 2 * p + ((up > down) == (gap > 0)).astype(jnp.int32)
            best = choose(steepness > best[2], (move, gain, steepness), best)
            doubtful |= (abs(gain) <= 4 * rounding) & (rounding > (1e-8 if double else 0.25) * hold)
            multipliers[p] = jnp.where(hold > 0, -lift / hold, jnp.nan)
        found = jnp.stack(multipliers, axis=1)
        vertex = Vertex(jnp.broadcast_to(line.pins.row[:, :, None], found.shape), found)
        return Decision(best[0], best[1], doubtful, vertex)

    def _meetings(
        self, line: Line, target: Target, move: Array, rows: Rows, residual: Array
    ) -> tuple[Array, Array]:
        """How far the line turns before it meets each row, as a key, and the gain it then loses."""
        about = jnp.where(move & 2, line.pin(0).x, line.pin(1).x)
        lever = self._lever(rows.x, about)
        rate = jnp.where(move & 1, lever, -lever)
        cost = target.weigh(self.kernel, rows) * abs(rate)
        meets = (cost > 0) & jnp.where(rate > 0, residual > 0, residual < 0) & (move >= MOVE)
        return jnp.where(meets, distance_key(residual / rate), NO_KEY), cost

    def _pivot(self, table: Table, line: Line, move: Array, row: Array) -> Line:
        released = (move - MOVE) // 2 == jnp.arange(2, dtype=jnp.int32)[None]
        return self._pinned(line, choose(released & (row != NO_ROW), table.at(row), line.pins))

    def _ample(self, view: Screen, line: Line, sizes: list[Array]) -> Array:
        """Whether the candidates alone outweigh the rounding of float32 sums many times over.

        In a long window that rounding swamps one pin however the sums are made, and solving on
        the whole window would gain nothing.
        """
        rows = view.candidates
        if rows.x.dtype == jnp.float64:
            return jnp.array(False)
        levers = [rows.weight * abs(self._lever(rows.x, line.pin(p).x)) for p in (1, 0)]
        felt = kernel_sums(self.kernel, rows, jnp.stack(levers, 1), view.run)
        return (_ROUNDING[rows.x.dtype.name] * jnp.stack(sizes, 1) < _AMPLE * felt).all(1)

    def step(
        self, table: Table, view: Screen, origin: Line, line: Line, residual: Array
    ) -> tuple[Line, Vertex, Array, Array]:
        """Certify the line at as many points as it is optimal for, and pivot at the next."""
        rows, run = view.candidates, view.run
        change = rows.weight * (_score(residual, run.tau) - _score(view.residual, run.tau))
        level, *tilt = view.corrected(self.kernel, [(change, 1 + self.degree)])
        levers = [self._lever(view.centre, line.pin(p).x) for p in (1, 0)]
        pulls = [level * lever + sum(tilt) for lever in levers]
        sizes = [view.sums[:, 0] * (abs(lever) + jnp.diff(view.ends)) for lever in levers]
        decision = self._decide(line, run, pulls, sizes, True)

        moved = self.residual(origin, line.pins)
        slope = jnp.diff(moved) / jnp.diff(line.pins.x) if self.degree else line.slope
        covered = view.covers(self.kernel, moved[:, :1] + slope * levers[1], slope)
        doubtful = decision.doubtful & ~self._ample(view, line, sizes)
        verdict = jnp.where(doubtful, DOUBTFUL, decision.verdict)
        done, move = first_halt(jnp.where(covered, verdict, UNCOVERED))

        keys, cost = self._meetings(line, run.ahead(done, 1), move, rows, residual)
        if not self.kernel.kinks:  # The tails cannot use up the gain, so the line sweeps past them.
            keys = jnp.where(cost * keys.shape[1] < ahead(decision.gain, done, 1), NO_KEY, keys)
        low = (1 << keys.shape[1].bit_length()) - 1
        place = jnp.arange(keys.shape[1], dtype=jnp.int32)[None]
        key = (keys & ~low | place).min(1, keepdims=True)
        met = jnp.take_along_axis(rows.row, key & low, 1, mode="clip")
        row = jnp.where(key < NO_KEY, met, NO_ROW)
        verdict = jnp.where((move >= MOVE) & (row == NO_ROW), DOUBTFUL, move)
        return self._pivot(table, line, move, row), decision.vertex, done, verdict

    def solve(self, window: Window, line: Line, target: Target) -> tuple[Line, Vertex]:
        """Find the optimum on the whole window, by long steps from any line."""
        eps = jnp.finfo(line.snap.dtype).eps
        line = line._replace(snap=jnp.where(line.snap > eps, line.snap / 2, 0))

        def advance(state: tuple[Line, Vertex, Array, Array]) -> tuple[Line, Vertex, Array, Array]:
            line, _, _, steps = state

            def torques(rows: Rows) -> list[Array]:
                residual = self.residual(line, rows)
                weight = jnp.where(residual == 0, 0, target.weigh(self.kernel, rows))
                levers = [weight * self._lever(rows.x, line.pin(p).x) for p in (1, 0)]
                pulls = [_score(residual, target.tau) * lever for lever in levers]
                return [*pulls, *map(abs, levers)]

            sums = window.total(torques)
            decision = self._decide(line, target, sums[:2], sums[2:], steps < _MAX_STEPS // 2)
            moving = decision.verdict >= MOVE
            row = self._long_step(window.only(moving), line, target, decision)
            line = self._pivot(window.table, line, decision.verdict, row)
            # Rows that are on the line from one vertex and off it from the next make the search
            # cycle. A wider snap puts them on it for good.
            widen = moving & (steps >= _CYCLING) & (steps % 4 == 0) & (line.snap < 4096 * eps)
            line = line._replace(snap=jnp.where(widen, 4 * line.snap + eps, line.snap))
            return line, decision.vertex, moving, steps + 1

        line, vertex, moving, _ = lax.while_loop(
            lambda state: state[2].any() & (state[3] < _MAX_STEPS),
            advance,
            (line, self.blank(line), line.snap >= 0, jnp.int32(0)),
        )
        failed = moving[:, None] & ~jnp.isnan(vertex.multipliers)
        failed |= moving[:, None] & jnp.isnan(vertex.multipliers).all(1, keepdims=True)
        return line, vertex._replace(multipliers=jnp.where(failed, jnp.inf, vertex.multipliers))

    def _long_step(self, window: Window, line: Line, target: Target, decision: Decision) -> Array:
        """The row near which turning stops paying: a weighted quantile, by radix selection."""
        lane = jnp.arange(len(line.snap), dtype=jnp.int32)[:, None]

        def meetings(rows: Rows) -> tuple[Array, Array]:
            return self._meetings(line, target, decision.verdict, rows, self.residual(line, rows))

        def refine(done: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            floor, gain = state
            shift = (31 - _RADIX_BITS * (done + 1)).astype(jnp.int32)

            def count(bins: Array, rows: Rows) -> Array:
                key, cost = meetings(rows)
                digit = jnp.where((floor <= key) & (key < NO_KEY), (key - floor) >> shift, NO_KEY)
                return bins.at[lane, digit].add(cost, mode="drop", wrap_negative_indices=False)

            bins = window.fold(count, jnp.zeros((len(lane), 2**_RADIX_BITS), gain.dtype))
            spent = jnp.cumsum(bins, axis=1)
            passed = (spent < gain) & (spent < spent[:, -1:])
            floor += passed.sum(1, keepdims=True, dtype=jnp.int32) << shift
            return floor, gain - jnp.where(passed, bins, 0).sum(1, keepdims=True)

        start = jnp.zeros_like(window.start), decision.gain
        floor, _ = lax.fori_loop(0, _RADIX_PASSES, refine, start)

        def nearest(best: tuple[Array, Array], rows: Rows) -> tuple[Array, Array]:
            key, _ = meetings(rows)
            key = jnp.where(key >= floor, key, NO_KEY)
            least = key.min(1, keepdims=True)
            row = jnp.where(key == least, rows.row, NO_ROW).max(1, keepdims=True)
            return choose(least < best[0], (least, row), best)

        return window.fold(nearest, (jnp.full_like(floor, NO_KEY), jnp.full_like(floor, NO_ROW)))[1]
