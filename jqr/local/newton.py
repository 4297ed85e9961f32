"""Local fits of the smooth losses by Newton's method: expectiles and smoothed quantiles."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqr.arrays import AnyArray, choose
from jqr.local.kernels import Kernel
from jqr.local.lines import Estimate, Line, Normal, blank_estimate, survey
from jqr.local.screening import Screen, Terms
from jqr.local.walk import DOUBTFUL, MOVE, OPTIMAL, UNCOVERED, first_halt
from jqr.local.windows import Rows, Table, Target, Window, ahead
from jqr.losses import Loss, SmoothedCheck, Squared

_MAX_STEPS = 400
_UNDAMPED = 1e-4  # With less damping than this, a step converges like Newton's own.


class _Search(NamedTuple):
    line: Line  # The best so far,
    sums: list[Array]  # and its loss, two scores, three curvatures and their three bounds.
    damping: Array
    moving: Array
    steps: Array


@dataclass(frozen=True)
class Newton:
    """Levenberg and Marquardt's method on whole windows, damped toward reweighted least squares."""

    kernel: Kernel
    degree: int
    loss: ClassVar[Loss] = SmoothedCheck()

    def curvature(self, r: AnyArray, tau: AnyArray, width: AnyArray) -> AnyArray:
        return self.loss.curvature(r, tau, width)

    def start(self, window: Window) -> Line:
        row = window.table.at(jnp.maximum((window.start + window.stop - 1) // 2, 0))
        return Line(row.x, row.y, jnp.zeros_like(row.x))

    def blank(self, line: Line) -> Array:
        return blank_estimate(line.y)

    def solve(self, window: Window, line: Line, target: Target) -> tuple[Line, Array]:
        mass, centre, extent = survey(self.kernel, self.degree, window, target)
        flat, eps = extent == 0, jnp.finfo(centre.dtype).eps

        def measure(line: Line, moving: Array) -> list[Array]:
            def terms(rows: Rows) -> list[Array]:
                weight, dx = target.weigh(self.kernel, rows) / mass, rows.x - centre
                at = line.residual(rows), target.tau, target.smoothing
                score = weight * self.loss.slope(*at)
                curvature, bound = weight * self.loss.curvature(*at), weight * self.loss.bound(*at)
                loss = weight * self.loss.value(*at)
                return [
                    loss,
                    score,
                    score * dx,
                    *Normal.terms(curvature, dx),
                    *Normal.terms(bound, dx),
                ]

            return window.only(moving).total(terms)

        def propose(sums: list[Array], damping: Array) -> tuple[Array, Array]:
            damped = (a + damping * b for a, b in zip(sums[3:6], sums[6:], strict=True))
            return Normal(*damped).solve(sums[1], sums[2], flat)

        def improve(now: _Search) -> _Search:
            first = now.steps == 0  # The first pass only measures the start.
            height, slope = choose(
                first, (jnp.zeros_like(mass),) * 2, propose(now.sums, now.damping)
            )
            trial = now.line.moved(centre, height, slope)
            sums = measure(trial, now.moving)
            fall, after = (s[1] * height + s[2] * slope for s in (now.sums, sums))
            noise = 16 * eps * (now.sums[0] + abs(trial.y) * jnp.sqrt(now.sums[0] * now.sums[6]))
            better = first | ((sums[0] <= now.sums[0] + noise) & (after >= -0.9 * fall))
            line, sums = choose(better & now.moving, (trial, sums), (now.line, now.sums))
            damping = jnp.where(better, 0.1 * now.damping, jnp.maximum(4 * now.damping, 1e-6))
            damping = jnp.where(now.moving, jnp.maximum(damping, 64 * eps), now.damping)

            height, slope = propose(sums, damping)
            size = abs(height) + abs(slope) * extent
            # The last step squares a smoothed fit's error; an expectile's it may leave as it is.
            rounding = eps * (abs(line.y) + abs(line.slope) * extent)
            settled = size <= 16 * rounding
            if self.loss == Squared():
                settled |= size <= eps**0.75 * jnp.sqrt(sums[0] / sums[3])
            else:
                settled |= (damping <= _UNDAMPED) & (size <= eps**0.5 * target.smoothing)
                settled |= (
                    abs(sums[1]) + abs(sums[2]) / jnp.sqrt(sums[8] / sums[6] + flat) <= 16 * eps
                )
            return _Search(line, sums, damping, now.moving & ~settled, now.steps + 1)

        # A line from a narrow window can be wild here, and would cost the residuals their digits.
        fresh = self.start(window)
        tame = abs(line.at(centre)) + abs(line.slope * extent) < 1e3 * (1 + abs(fresh.y))
        line = choose(tame, line, fresh)
        line = Line(centre, line.at(centre), jnp.where(flat, 0, line.slope))
        start = _Search(
            line, [jnp.ones_like(mass)] * 9, jnp.full_like(mass, 64 * eps), mass > 0, jnp.int32(0)
        )
        end = lax.while_loop(
            lambda now: now.moving.any() & (now.steps < _MAX_STEPS), improve, start
        )
        last = end.line.moved(centre, *propose(end.sums, end.damping))
        line = choose((mass > 0) & ~end.moving, last, end.line)
        gain = Normal(*end.sums[3:6]).gain(target.point - centre, flat) / mass
        fit = Estimate(line.at(target.point), line.slope, gain, target.smoothing, ~end.moving)
        return line, jnp.where(mass[:, None] > 0, fit.packed(), self.blank(line))


@dataclass(frozen=True)
class _Screened(Newton):
    """Newton's method on the sums of a screen. Changes of the line are measured from its origin."""

    def residual(self, line: Line, rows: Rows) -> Array:
        return line.residual(rows)

    def through(self, line: Line, x: Array, y: Array) -> Line:
        return Line(x[:, :1], y[:, :1], self.degree * jnp.diff(y) / jnp.diff(x))

    def _ill_posed(self, view: Screen, normal: Normal, typical: Array) -> Array:
        """Whether the equations are too small, beside the sums behind them, to keep digits."""
        least = jnp.finfo(typical.dtype).eps ** 0.3 * typical * view.sums[:, 0]
        spread = normal.second - normal.first**2 / normal.mass
        return ~(
            (normal.mass > least)
            & ((spread > least * jnp.diff(view.ends) ** 2) | (not self.degree))
        )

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
        fits = Estimate(
            lines.at(view.run.point), lines.slope, gain, view.run.smoothing, verdict == OPTIMAL
        )
        done, halt = first_halt(verdict)
        # Carry on from the first unfinished point's line, or failing that the last finished one's.
        last = jnp.where((halt != DOUBTFUL) & (done < view.served), done, done - 1)
        new = Line(lines.x, *(ahead(part, jnp.maximum(last, 0), 1) for part in lines[1:]))
        return choose(last >= 0, new, line), fits.packed(), done, halt


@dataclass(frozen=True)
class Expectile(_Screened):
    """A fit is exact as soon as it leaves every row on the side that its weight assumed."""

    loss: ClassVar[Loss] = Squared()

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
        now, then = (
            self.terms(run, rows, view.residual, side) for side in (residual, view.residual)
        )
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
        inside = (
            abs(rows.x[:, None] - run.point[:, :, None])
            <= self.kernel.reach * run.bandwidth[:, None]
        )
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
        taylor = SmoothedCheck().taylor(residual, target.tau, target.smoothing, self.order)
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
            slopes = [
                sum(k * power(k - 1, m, p) for k, m in enumerate(moments) if k) for p in range(3)
            ]
            return [jnp.asarray(score) for score in scores], Normal(*(-s / width for s in slopes))

        def improve(_: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
            scores, normal = equations(*state[:2])
            height, slope = normal.solve(scores[0], scores[1], not self.degree)
            size = abs(height) + abs(slope) * jnp.diff(view.ends)
            return state[0] + height, state[1] + slope, size, normal

        zero = jnp.zeros_like(view.run.point)
        height, slope, size, normal = lax.fori_loop(
            0, 4, improve, (zero, zero, zero, Normal(*[zero] * 3))
        )

        def within(widths: float) -> Array:
            return view._replace(radius=widths * width).covers(self.kernel, height, slope)

        exact = within(self.trusted) & (size <= jnp.finfo(size.dtype).eps ** 0.5 * width)
        verdict = jnp.where(exact, OPTIMAL, UNCOVERED)
        lost = ~within(1.0) | self._ill_posed(view, normal, 1e-2 / width)
        verdict = jnp.where(lost & view.serves(), DOUBTFUL, verdict).astype(jnp.int32)
        return self._conclude(view, origin, line, (height, slope), normal, verdict)
