"""The exact local quantile, by the simplex method.

On a screen, a pivot follows an edge to the first row that the line meets. On a whole window it
takes a long step, past as many rows as lower the loss.

References:
    Barrodale and Roberts (1973), An improved algorithm for discrete l1 linear approximation.
    Koenker and d'Orey (1987), Computing regression quantiles.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import choose
from jqr.local.kernels import Kernel
from jqr.local.solvers.continuation import (
    MOVE,
    NEEDS_SCREEN,
    NEEDS_WINDOW,
    ScreenStep,
    first_unfinished,
)
from jqr.local.solvers.least_squares import LineChange
from jqr.local.solvers.optimality import (
    SUM_ROUNDING,
    BasicLine,
    BasicSolution,
    Pricing,
    lever_arm,
    price_edges,
    quantile_score,
)
from jqr.local.solvers.preliminary import preliminary_line
from jqr.local.solvers.screening import NO_KEY, Screen, Summand, distance_key
from jqr.local.solvers.windows import (
    NO_ROW,
    SortedRows,
    Target,
    Window,
    WindowRows,
    join,
    join_rows,
    kernel_sums,
    lane_slice,
)

_MAX_STEPS = 200  # A safeguard. After half as many long steps, ties are no longer broken.
_CYCLING = 20  # Long steps seldom number more, so beyond this the search is taken to be cycling.
# While it cycles, the tolerance grows by this factor at intervals long enough to leave a cycle.
_WIDEN_BY, _WIDEN_EVERY = 4, 4
_MAX_TOLERANCE = 4096  # In machine epsilons. A wider one would hide real residuals.
_RADIX_BITS, _RADIX_PASSES = 5, 3  # Together they find the length of a long step to within 1%.
_NEGLIGIBLE = 0.02  # Rounding below this share of the candidates' weight does not harm a fit.
_OUTSIDE_DATA = 8  # A distance in standard units that exceeds the range of x.


class _SimplexState(NamedTuple):
    line: BasicLine
    solution: BasicSolution
    active: Array  # Whether the lane has yet to reach its optimum.
    steps: Array


def _artificial_rows(x: Array, y: Array) -> WindowRows:
    """Rows that can define a line but have no weight, so that the first pivots replace them."""
    return WindowRows(x, y, jnp.zeros_like(x), jnp.full_like(x, NO_ROW, jnp.int32))


@dataclass(frozen=True)
class Simplex:
    """The `ScreenedSolver` of the exact check loss."""

    kernel: Kernel
    degree: int

    def start(self, window: Window) -> BasicLine:
        """A horizontal line through one row of the window and one artificial row."""
        row = window.middle_row()
        basis = join_rows([row, _artificial_rows(row.x + _OUTSIDE_DATA, row.y)])
        zero = jnp.zeros_like(row.x)
        line = BasicLine(basis, zero, zero, zero, zero + window.data.y_magnitude)
        return line.with_basis(self.degree, basis)

    def through(self, line: BasicLine, x: Array, y: Array) -> BasicLine:
        return line.with_basis(self.degree, _artificial_rows(x, y))

    def approximate(self, window: Window, line: BasicLine, target: Target) -> BasicLine:
        x = join([target.point - target.bandwidth, target.point + target.bandwidth])
        near = preliminary_line(self.kernel, self.degree, window, target)
        return self.through(line, x, near.at(x))

    def missing(self, line: BasicLine) -> BasicSolution:
        rows = jnp.full_like(line.basis.row, NO_ROW)[:, :, None]
        return BasicSolution(rows, jnp.full_like(rows, jnp.nan, line.slope.dtype))

    def residual(self, line: BasicLine, rows: WindowRows) -> Array:
        return line.residual(rows)

    def summands(self, target: Target, rows: WindowRows, residual: Array) -> list[Summand]:
        return [Summand(rows.weight * quantile_score(residual, target.tau), 1 + self.degree)]

    def _breakpoints(
        self, line: BasicLine, target: Target, edge: Array, rows: WindowRows, residual: Array
    ) -> tuple[Array, Array]:
        """The ratio test along an edge.

        Returns:
            For each row, how far the line turns before it meets the row, as a `distance_key`; and
            the amount by which the rate of descent then drops.
        """
        pivot = jnp.where(edge & 2, line.basic_row(0).x, line.basic_row(1).x)
        arm = lever_arm(self.degree, rows.x, pivot)
        rate = jnp.where(edge & 1, arm, -arm)
        drop = target.weights(self.kernel, rows) * abs(rate)
        meets = (drop > 0) & jnp.where(rate > 0, residual > 0, residual < 0) & (edge >= MOVE)
        return jnp.where(meets, distance_key(residual / rate), NO_KEY), drop

    def _pivot(self, data: SortedRows, line: BasicLine, edge: Array, entering: Array) -> BasicLine:
        """Replace the basic row that the edge releases by the `entering` row, if there is one."""
        released = (edge - MOVE) // 2 == jnp.arange(2, dtype=jnp.int32)[None]
        basis = choose(released & (entering != NO_ROW), data.at(entering), line.basis)
        return line.with_basis(self.degree, basis)

    def _rounding_is_negligible(
        self, screen: Screen, line: BasicLine, magnitudes: list[Array]
    ) -> Array:
        """Whether the candidates alone outweigh the rounding of float32 sums many times over.

        In a long window that rounding swamps one basic row however the sums are made, so solving
        on the whole window would gain nothing.
        """
        rows = screen.candidates
        if rows.x.dtype == jnp.float64:
            return jnp.array(False)
        terms = [rows.weight * abs(arm) for arm in line.lever_arms(self.degree, rows.x)]
        weight = kernel_sums(self.kernel, rows, jnp.stack(terms, 1), screen.target)
        rounding = SUM_ROUNDING[rows.x.dtype.name] * jnp.stack(magnitudes, 1)
        return (rounding < _NEGLIGIBLE * weight).all(1)

    def step(
        self,
        data: SortedRows,
        screen: Screen,
        reference: BasicLine,
        line: BasicLine,
        residual: Array,
    ) -> ScreenStep[BasicLine, BasicSolution]:
        """Certify the line at as many points as it is optimal for, and pivot at the next."""
        rows, target = screen.candidates, screen.target
        now, then = (quantile_score(r, target.tau) for r in (residual, screen.residual))
        change = Summand(rows.weight * (now - then), 1 + self.degree)
        score, *score_dx = screen.corrected(self.kernel, [change])
        arms = line.lever_arms(self.degree, screen.centre)
        gradients = [score * arm + sum(score_dx) for arm in arms]
        magnitudes = [screen.weight_bound * (abs(arm) + screen.x_range) for arm in arms]
        pricing = price_edges(self.kernel, self.degree, line, target, gradients, magnitudes, True)

        # The residuals of the basic rows tell how far the line has moved from the reference.
        moved = reference.residual(line.basis)
        slope = jnp.diff(moved) / jnp.diff(line.basis.x) if self.degree else line.slope
        drift = LineChange(moved[:, :1] + slope * arms[1], slope)
        covered = screen.covers(self.kernel, drift, screen.radius)
        inaccurate = pricing.inaccurate & ~self._rounding_is_negligible(screen, line, magnitudes)
        status = jnp.where(inaccurate, NEEDS_WINDOW, pricing.status)
        finished, edge = first_unfinished(jnp.where(covered, status, NEEDS_SCREEN))

        keys, drop = self._breakpoints(line, target.cut(finished, 1), edge, rows, residual)
        if not self.kernel.kinks:
            # Rows in the Gaussian tails cannot together end the descent, so the line passes them.
            light = drop * keys.shape[1] < lane_slice(pricing.descent, finished, 1)
            keys = jnp.where(light, NO_KEY, keys)
        index_bits = (1 << keys.shape[1].bit_length()) - 1
        place = jnp.arange(keys.shape[1], dtype=jnp.int32)[None]
        key = (keys & ~index_bits | place).min(1, keepdims=True)
        nearest = jnp.take_along_axis(rows.row, key & index_bits, 1, mode="clip")
        entering = jnp.where(key < NO_KEY, nearest, NO_ROW)
        status = jnp.where((edge >= MOVE) & (entering == NO_ROW), NEEDS_WINDOW, edge)
        line = self._pivot(data, line, edge, entering)
        return ScreenStep(line, pricing.solution, finished, status)

    def solve(
        self, window: Window, line: BasicLine, target: Target
    ) -> tuple[BasicLine, BasicSolution]:
        """Find the optimum on the whole window, by long steps from any line."""
        eps = jnp.finfo(line.tolerance.dtype).eps
        line = line._replace(tolerance=jnp.where(line.tolerance > eps, line.tolerance / 2, 0))

        def advance(now: _SimplexState) -> _SimplexState:
            def terms(rows: WindowRows) -> list[Array]:
                residual = now.line.residual(rows)
                weight = jnp.where(residual == 0, 0, target.weights(self.kernel, rows))
                arms = [weight * arm for arm in now.line.lever_arms(self.degree, rows.x)]
                score = quantile_score(residual, target.tau)
                return [*(score * arm for arm in arms), *map(abs, arms)]

            sums, break_ties = window.total(terms), now.steps < _MAX_STEPS // 2
            gradients, magnitudes = sums[:2], sums[2:]
            pricing = price_edges(
                self.kernel, self.degree, now.line, target, gradients, magnitudes, break_ties
            )
            active = pricing.status >= MOVE
            entering = self._long_step(window.only(active), now.line, target, pricing)
            line = self._pivot(window.data, now.line, pricing.status, entering)
            # The search cycles if rounding puts a row on the line at one vertex and off it at the
            # next. A wider tolerance puts it on the line at both.
            widen = active & (now.steps >= _CYCLING) & (now.steps % _WIDEN_EVERY == 0)
            widen &= line.tolerance < _MAX_TOLERANCE * eps
            tolerance = jnp.where(widen, _WIDEN_BY * line.tolerance + eps, line.tolerance)
            line = line._replace(tolerance=tolerance)
            return _SimplexState(line, pricing.solution, active, now.steps + 1)

        every_lane = jnp.ones_like(line.tolerance, bool)
        start = _SimplexState(line, self.missing(line), every_lane, jnp.int32(0))
        end = lax.while_loop(
            lambda now: now.active.any() & (now.steps < _MAX_STEPS), advance, start
        )
        weightless = jnp.isnan(end.solution.multipliers)
        failed = end.active[:, None] & (~weightless | weightless.all(1, keepdims=True))
        multipliers = jnp.where(failed, jnp.inf, end.solution.multipliers)
        return end.line, end.solution._replace(multipliers=multipliers)

    def _long_step(
        self, window: Window, line: BasicLine, target: Target, pricing: Pricing
    ) -> Array:
        """The row near which the loss stops falling along the edge.

        It is a weighted quantile of the breakpoints, found by radix selection on their keys.
        """
        lane = jnp.arange(len(line.slope), dtype=jnp.int32)[:, None]

        def breakpoints(rows: WindowRows) -> tuple[Array, Array]:
            return self._breakpoints(line, target, pricing.status, rows, line.residual(rows))

        def next_digit(done: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
            floor, descent = so_far
            shift = (31 - _RADIX_BITS * (done + 1)).astype(jnp.int32)

            def count(bins: Array, rows: WindowRows) -> Array:
                key, drop = breakpoints(rows)
                digit = jnp.where((floor <= key) & (key < NO_KEY), (key - floor) >> shift, NO_KEY)
                return bins.at[lane, digit].add(drop, mode="drop", wrap_negative_indices=False)

            bins = window.fold(count, jnp.zeros((len(lane), 2**_RADIX_BITS), descent.dtype))
            total = jnp.cumsum(bins, axis=1)
            passed = (total < descent) & (total < total[:, -1:])
            floor += passed.sum(1, keepdims=True, dtype=jnp.int32) << shift
            return floor, descent - jnp.where(passed, bins, 0).sum(1, keepdims=True)

        start = jnp.zeros_like(window.start), pricing.descent
        floor, _ = lax.fori_loop(0, _RADIX_PASSES, next_digit, start)

        def nearest(so_far: tuple[Array, Array], rows: WindowRows) -> tuple[Array, Array]:
            best_key, _ = so_far
            key, _ = breakpoints(rows)
            key = jnp.where(key >= floor, key, NO_KEY)
            least = key.min(1, keepdims=True)
            row = jnp.where(key == least, rows.row, NO_ROW).max(1, keepdims=True)
            return choose(least < best_key, (least, row), so_far)

        nothing = jnp.full_like(floor, NO_KEY), jnp.full_like(floor, NO_ROW)
        _, entering = window.fold(nearest, nothing)
        return entering
