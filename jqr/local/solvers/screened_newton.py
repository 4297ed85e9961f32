"""Newton's method on the sums of a screen, for expectiles and for smoothed quantiles."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import choose
from jqr.core.losses import EXPECTILE, QUANTILE, Loss
from jqr.local.solvers.continuation import DOUBTFUL, MOVE, OPTIMAL, UNCOVERED, first_halt
from jqr.local.solvers.lines import Estimate, Line, Normal
from jqr.local.solvers.newton import Newton
from jqr.local.solvers.screening import Screen, Terms
from jqr.local.solvers.windows import Rows, Table, Target, ahead


@dataclass(frozen=True)
class _Screened(Newton):
    """Changes of the line are measured from the screen's origin."""

    def residual(self, line: Line, rows: Rows) -> Array:
        return line.residual(rows)

    def through(self, line: Line, x: Array, y: Array) -> Line:
        return Line(x[:, :1], y[:, :1], self.degree * jnp.diff(y) / jnp.diff(x))

    def _ill_posed(self, view: Screen, normal: Normal, typical: Array) -> Array:
        """Whether the equations are too small, beside the sums behind them, to keep digits."""
        least = jnp.finfo(typical.dtype).eps ** 0.3 * typical * view.sums[:, 0]
        spread = normal.second - normal.first**2 / normal.mass
        has_slope = (spread > least * jnp.diff(view.ends) ** 2) | (not self.degree)
        return ~((normal.mass > least) & has_slope)

    def _conclude(
        self,
        view: Screen,
        origin: Line,
        line: Line,
        change: tuple[Array, Array],
        normal: Normal,
        verdict: Array,
    ) -> tuple[Line, Array, Array, Array]:
        lines = origin.moved(view.centre, *change)
        gain = normal.gain(view.run.point - view.centre, not self.degree)
        value = lines.at(view.run.point)
        fits = Estimate(value, lines.slope, gain, view.run.smoothing, verdict == OPTIMAL)
        done, halt = first_halt(verdict)
        # Carry on from the first unfinished point's line, or failing that the last finished one's.
        last = jnp.where((halt != DOUBTFUL) & (done < view.served), done, done - 1)
        new = Line(lines.x, *(ahead(part, jnp.maximum(last, 0), 1) for part in lines[1:]))
        return choose(last >= 0, new, line), fits.packed(), done, halt


@dataclass(frozen=True)
class Expectile(_Screened):
    """A fit is exact as soon as it leaves every row on the side that its weight assumed."""

    loss: ClassVar[Loss] = EXPECTILE

    def terms(
        self, target: Target, rows: Rows, residual: Array, side: Array | None = None
    ) -> Terms:
        side = residual if side is None else side
        weight = rows.weight * self.curvature(side, target.tau, target.smoothing)
        return [(weight * residual, 2), (weight, 3)]

    def step(
        self, table: Table, view: Screen, origin: Line, line: Line, residual: Array
    ) -> tuple[Line, Array, Array, Array]:
        rows, run = view.candidates, view.run
        now = self.terms(run, rows, view.residual, side=residual)
        then = self.terms(run, rows, view.residual)
        changes = [(a - b, count) for (a, count), (b, _) in zip(now, then, strict=True)]
        level, tilt, *sums = view.corrected(self.kernel, changes)
        normal = Normal(*sums)
        height, slope = normal.solve(level, tilt, not self.degree)

        # A row within rounding of the line adds nothing to the score, on whichever side it is.
        eps = jnp.finfo(height.dtype).eps
        rounding = 16 * eps * (abs(origin.at(view.ends)).max(1, keepdims=True))
        dx = (rows.x - view.centre)[:, None]
        after = view.residual[:, None] - height[:, :, None] - slope[:, :, None] * dx
        crossed = jnp.where(residual[:, None] < 0, after, -after) > rounding[:, None]
        distance = abs(rows.x[:, None] - run.point[:, :, None])
        inside = distance <= self.kernel.reach * run.bandwidth[:, None]
        crossed = (crossed & inside & (rows.weight[:, None] > 0)).any(2)
        covered = view._replace(radius=view.radius + rounding).covers(self.kernel, height, slope)
        verdict = jnp.where(covered, jnp.where(crossed, MOVE, OPTIMAL), UNCOVERED)
        doubtful = self._ill_posed(view, normal, jnp.minimum(run.tau, 1 - run.tau)) & view.serves()
        verdict = jnp.where(doubtful, DOUBTFUL, verdict).astype(jnp.int32)
        return self._conclude(view, origin, line, (height, slope), normal, verdict)


@dataclass(frozen=True)
class Smoothed(_Screened):
    """Near the screened line the score is a polynomial in the change, so no row is revisited."""

    order: ClassVar[int] = 6
    # In widths. The first term left out of the score is below 1e-10 at this distance.
    trusted: ClassVar[float] = 0.1

    def terms(self, target: Target, rows: Rows, residual: Array) -> Terms:
        taylor = QUANTILE.taylor(residual, target.tau, target.smoothing, self.order)
        return [(rows.weight * value, k + 2) for k, value in enumerate(taylor)]

    def step(
        self, table: Table, view: Screen, origin: Line, line: Line, residual: Array
    ) -> tuple[Line, Array, Array, Array]:
        sums, width = iter(jnp.unstack(view.sums[:, 1:], axis=1)), view.run.smoothing
        moments = [[next(sums) for _ in range(k + 2)] for k in range(self.order + 1)]

        def equations(height: Array, slope: Array) -> tuple[list[Array], Normal]:
            a, b = height / width, slope / width

            def power(k: int, of: list[Array], p: int) -> Array:
                """The sum of K v (a + b dx)^k dx^p, from the sums `of` K v dx^j."""
                parts = [math.comb(k, j) * a ** (k - j) * b**j * of[j + p] for j in range(k + 1)]
                return sum(parts[1:], parts[0])

            scores = [sum(power(k, m, p) for k, m in enumerate(moments)) for p in range(2)]
            later = list(enumerate(moments[1:]))
            slopes = [sum((k + 1) * power(k, m, p) for k, m in later) for p in range(3)]
            return [jnp.asarray(score) for score in scores], Normal(*(-s / width for s in slopes))

        def improve(_: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
            scores, normal = equations(*state[:2])
            height, slope = normal.solve(scores[0], scores[1], not self.degree)
            size = abs(height) + abs(slope) * jnp.diff(view.ends)
            return state[0] + height, state[1] + slope, size, normal

        zero = jnp.zeros_like(view.run.point)
        start = zero, zero, zero, Normal(zero, zero, zero)
        height, slope, size, normal = lax.fori_loop(0, 4, improve, start)

        def within(widths: float) -> Array:
            return view._replace(radius=widths * width).covers(self.kernel, height, slope)

        exact = within(self.trusted) & (size <= jnp.finfo(size.dtype).eps ** 0.5 * width)
        verdict = jnp.where(exact, OPTIMAL, UNCOVERED)
        lost = ~within(1.0) | self._ill_posed(view, normal, 1e-2 / width)
        verdict = jnp.where(lost & view.serves(), DOUBTFUL, verdict).astype(jnp.int32)
        return self._conclude(view, origin, line, (height, slope), normal, verdict)
