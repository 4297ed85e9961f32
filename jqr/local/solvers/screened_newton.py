"""Newton's method on the sums of a screen, for expectiles and for smoothed quantiles."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import choose
from jqr.core.losses import QUANTILE, CheckLoss
from jqr.local.solvers.continuation import (
    MOVE,
    NEEDS_SCREEN,
    NEEDS_WINDOW,
    OPTIMAL,
    ScreenStep,
    first_unfinished,
)
from jqr.local.solvers.least_squares import LineChange, LineEstimate, LocalLine, NormalEquations
from jqr.local.solvers.newton import ROUNDING, LocalNewton
from jqr.local.solvers.screening import Screen, Summand
from jqr.local.solvers.windows import SortedRows, Target, WindowRows, lane_slice

_DIGITS_LOST = 0.3  # The share of its digits that a fit may lose to cancellation in a screen.

_TAYLOR_ORDER = 6
# Distances from the reference line, in widths of the smoothed loss. Within the first, the term left
# out of the score's Taylor series is below 1e-10. Beyond the second, the series gives a poor start.
_TAYLOR_EXACT, _TAYLOR_USEFUL = 0.1, 1.0
_TAYLOR_STEPS = 4  # Each Newton step doubles the digits, and the start already has one.
_LOW_DENSITY = 1e-2  # A small mean curvature of the smoothed loss, times its width.


@dataclass(frozen=True)
class _ScreenedNewton(LocalNewton):
    """What the two `ScreenedSolver`s here share. Changes are measured from the reference line."""

    def residual(self, line: LocalLine, rows: WindowRows) -> Array:
        return line.residual(rows)

    def through(self, line: LocalLine, x: Array, y: Array) -> LocalLine:
        return LocalLine(x[:, :1], y[:, :1], self.degree * jnp.diff(y) / jnp.diff(x))

    def _ill_conditioned(self, screen: Screen, normal: NormalEquations, curvature: Array) -> Array:
        """Whether the equations are too small, beside sums of this curvature, to be accurate."""
        least = jnp.finfo(curvature.dtype).eps ** _DIGITS_LOST * curvature * screen.weight_bound
        squares = normal.s2 - normal.s1**2 / normal.s0
        has_slope = (squares > least * screen.x_range**2) | (not self.degree)
        return ~((normal.s0 > least) & has_slope)

    def _report(
        self,
        screen: Screen,
        reference: LocalLine,
        line: LocalLine,
        change: LineChange,
        normal: NormalEquations,
        status: Array,
    ) -> ScreenStep[LocalLine, Array]:
        """The result of a step, from its change, equations and status at each point."""
        target, lines = screen.target, reference.moved(screen.centre, change)
        leverage = normal.unit_leverage(target.point - screen.centre, not self.degree)
        value = lines.at(target.point)
        fits = LineEstimate(value, lines.slope, leverage, target.smoothing, status == OPTIMAL)
        finished, status = first_unfinished(status)
        # Go on from the line at the first unfinished point or, if it is unusable, the one before.
        usable = (status != NEEDS_WINDOW) & (finished < screen.served)
        last = jnp.where(usable, finished, finished - 1)
        y, slope = (lane_slice(v, jnp.maximum(last, 0), 1) for v in (lines.y, lines.slope))
        line = choose(last >= 0, LocalLine(lines.x, y, slope), line)
        return ScreenStep(line, fits.packed(), finished, status)


@dataclass(frozen=True)
class AsymmetricLeastSquares(_ScreenedNewton):
    """Newton's method for a piecewise quadratic loss, which is iterated weighted least squares.

    A fit is exact as soon as it leaves every row on the side that its weight assumed.

    References:
        Newey and Powell (1987), Asymmetric least squares estimation and testing.
    """

    def summands(
        self, target: Target, rows: WindowRows, residual: Array, side: Array | None = None
    ) -> list[Summand]:
        """The score and the curvature, with each row on the side given by the sign of `side`."""
        side = residual if side is None else side
        weight = rows.weight * self.curvature(side, target.tau, target.smoothing)
        return [Summand(weight * residual, 2), Summand(weight, 3)]

    def step(
        self,
        data: SortedRows,
        screen: Screen,
        reference: LocalLine,
        line: LocalLine,
        residual: Array,
    ) -> ScreenStep[LocalLine, Array]:
        rows, target = screen.candidates, screen.target
        now = self.summands(target, rows, screen.residual, side=residual)
        then = self.summands(target, rows, screen.residual)
        changes = [Summand(a.value - b.value, a.powers) for a, b in zip(now, then, strict=True)]
        score, score_dx, *sums = screen.corrected(self.kernel, changes)
        normal = NormalEquations(*sums)
        change = normal.solve(score, score_dx, not self.degree)

        # A row within rounding of the line adds nothing to the score, on whichever side it is.
        eps = jnp.finfo(score.dtype).eps
        rounding = ROUNDING * eps * abs(reference.at(screen.ends)).max(1, keepdims=True)
        dx = (rows.x - screen.centre)[:, None]
        after = screen.residual[:, None] - change.height[:, :, None] - change.slope[:, :, None] * dx
        crossed = jnp.where(residual[:, None] < 0, after, -after) > rounding[:, None]
        distance = abs(rows.x[:, None] - target.point[:, :, None])
        inside = distance <= self.kernel.support * target.bandwidth[:, None]
        crossed = (crossed & inside & (rows.weight[:, None] > 0)).any(2)
        covered = screen.covers(self.kernel, change, screen.radius + rounding)
        status = jnp.where(covered, jnp.where(crossed, MOVE, OPTIMAL), NEEDS_SCREEN)
        inaccurate = self._ill_conditioned(screen, normal, jnp.minimum(target.tau, 1 - target.tau))
        status = jnp.where(inaccurate & screen.serves(), NEEDS_WINDOW, status).astype(jnp.int32)
        return self._report(screen, reference, line, change, normal, status)


class _TaylorState(NamedTuple):
    change: LineChange
    step_size: Array
    normal: NormalEquations


@dataclass(frozen=True)
class TaylorNewton(_ScreenedNewton):
    """Newton's method for the smoothed check loss, on a Taylor series of its score.

    Near the reference line the score is a polynomial in the change of the line, whose coefficients
    are sums over the window. So a step reads no row.
    """

    loss: CheckLoss = QUANTILE

    def summands(self, target: Target, rows: WindowRows, residual: Array) -> list[Summand]:
        taylor = self.loss.taylor(residual, target.tau, target.smoothing, _TAYLOR_ORDER)
        return [Summand(rows.weight * value, k + 2) for k, value in enumerate(taylor)]

    def step(
        self,
        data: SortedRows,
        screen: Screen,
        reference: LocalLine,
        line: LocalLine,
        residual: Array,
    ) -> ScreenStep[LocalLine, Array]:
        sums, width = iter(jnp.unstack(screen.sums, axis=1)), screen.target.smoothing
        moments = [[next(sums) for _ in range(k + 2)] for k in range(_TAYLOR_ORDER + 1)]

        def newton_step(_: Array, now: _TaylorState) -> _TaylorState:
            a, b = now.change.height / width, now.change.slope / width

            def power(k: int, of: list[Array], p: int) -> Array:
                """The sum of K v (a + b dx)^k dx^p, from the sums `of` K v dx^j."""
                parts = [math.comb(k, j) * a ** (k - j) * b**j * of[j + p] for j in range(k + 1)]
                return sum(parts[1:], parts[0])

            score, score_dx = (
                jnp.asarray(sum(power(k, m, p) for k, m in enumerate(moments))) for p in range(2)
            )
            later = list(enumerate(moments[1:]))
            slopes = [sum((k + 1) * power(k, m, p) for k, m in later) for p in range(3)]
            normal = NormalEquations(*(-slope / width for slope in slopes))
            step = normal.solve(score, score_dx, not self.degree)
            change = LineChange(now.change.height + step.height, now.change.slope + step.slope)
            return _TaylorState(change, step.size(screen.x_range), normal)

        zero = jnp.zeros_like(screen.target.point)
        start = _TaylorState(LineChange(zero, zero), zero, NormalEquations(zero, zero, zero))
        end = lax.fori_loop(0, _TAYLOR_STEPS, newton_step, start)

        exact = screen.covers(self.kernel, end.change, _TAYLOR_EXACT * width)
        exact &= end.step_size <= jnp.finfo(width.dtype).eps ** 0.5 * width
        status = jnp.where(exact, OPTIMAL, NEEDS_SCREEN)
        useless = ~screen.covers(self.kernel, end.change, _TAYLOR_USEFUL * width)
        useless |= self._ill_conditioned(screen, end.normal, _LOW_DENSITY / width)
        status = jnp.where(useless & screen.serves(), NEEDS_WINDOW, status).astype(jnp.int32)
        return self._report(screen, reference, line, end.change, end.normal, status)
