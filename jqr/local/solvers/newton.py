"""Local fits of the smooth losses by Newton's method, on whole windows."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import choose
from jqr.core.dispatch import FloatArray
from jqr.core.losses import QUANTILE, Loss
from jqr.local.kernels import Kernel
from jqr.local.solvers.lines import Estimate, Line, Normal, blank_estimate, survey
from jqr.local.solvers.windows import Rows, Target, Window

_MAX_STEPS = 400
_UNDAMPED = 1e-4  # With less damping than this, a step converges like Newton's own.


class _Sums(NamedTuple):
    """Means over a window, at some line."""

    loss: Array
    level: Array  # The score,
    tilt: Array  # and the score times dx.
    curvature: Normal
    bound: Normal

    @staticmethod
    def of(means: list[Array]) -> "_Sums":
        return _Sums(means[0], means[1], means[2], Normal(*means[3:6]), Normal(*means[6:]))

    def step(self, damping: Array, flat: Array) -> tuple[Array, Array]:
        damped = (a + damping * b for a, b in zip(self.curvature, self.bound, strict=True))
        return Normal(*damped).solve(self.level, self.tilt, flat)


class _Search(NamedTuple):
    line: Line  # The best so far.
    sums: _Sums
    damping: Array
    moving: Array
    steps: Array


@dataclass(frozen=True)
class Newton:
    """Levenberg and Marquardt's method, damped toward reweighted least squares."""

    kernel: Kernel
    degree: int
    loss: ClassVar[Loss] = QUANTILE

    def curvature(self, r: FloatArray, tau: FloatArray, width: FloatArray) -> FloatArray:
        return self.loss.curvature(r, tau, width)

    def start(self, window: Window) -> Line:
        row = window.table.at(jnp.maximum((window.start + window.stop - 1) // 2, 0))
        return Line(row.x, row.y, jnp.zeros_like(row.x))

    def blank(self, line: Line) -> Array:
        return blank_estimate(line.y)

    def _measure(
        self, window: Window, target: Target, mass: Array, centre: Array, line: Line
    ) -> _Sums:
        def terms(rows: Rows) -> list[Array]:
            weight, dx = target.weigh(self.kernel, rows) / mass, rows.x - centre
            at = line.residual(rows), target.tau, target.smoothing
            score = weight * self.loss.score(*at)
            curvature = Normal.terms(weight * self.loss.curvature(*at), dx)
            bound = Normal.terms(weight * self.loss.curvature_bound(*at), dx)
            return [weight * self.loss.value(*at), score, score * dx, *curvature, *bound]

        return _Sums.of(window.total(terms))

    def _settled(self, now: _Search, extent: Array, width: Array) -> Array:
        """The last step squares a smoothed fit's error; an expectile's it may leave as it is."""
        line, sums, damping, _, _ = now
        flat, eps = extent == 0, jnp.finfo(extent.dtype).eps
        height, slope = sums.step(damping, flat)
        size = abs(height) + abs(slope) * extent
        settled = size <= 16 * eps * (abs(line.y) + abs(line.slope) * extent)
        if self.loss.piecewise_quadratic:
            return settled | (size <= eps**0.75 * jnp.sqrt(sums.loss / sums.curvature.mass))
        lever = jnp.sqrt(sums.bound.second / sums.bound.mass + flat)
        settled |= abs(sums.level) + abs(sums.tilt) / lever <= 16 * eps
        return settled | ((damping <= _UNDAMPED) & (size <= eps**0.5 * width))

    def solve(self, window: Window, line: Line, target: Target) -> tuple[Line, Array]:
        mass, centre, extent = survey(self.kernel, self.degree, window, target)
        flat, eps = extent == 0, jnp.finfo(centre.dtype).eps

        def improve(now: _Search) -> _Search:
            first, old = now.steps == 0, now.sums  # The first pass only measures the start.
            height, slope = (jnp.where(first, 0, part) for part in old.step(now.damping, flat))
            trial = now.line.moved(centre, height, slope)
            new = self._measure(window.only(now.moving), target, mass, centre, trial)
            fall, after = (sums.level * height + sums.tilt * slope for sums in (old, new))
            noise = 16 * eps * (old.loss + abs(trial.y) * jnp.sqrt(old.loss * old.bound.mass))
            better = first | ((new.loss <= old.loss + noise) & (after >= -0.9 * fall))
            line, sums = choose(better & now.moving, (trial, new), (now.line, old))
            damping = jnp.where(better, 0.1 * now.damping, jnp.maximum(4 * now.damping, 1e-6))
            damping = jnp.where(now.moving, jnp.maximum(damping, 64 * eps), now.damping)
            now = _Search(line, sums, damping, now.moving, now.steps + 1)
            return now._replace(moving=now.moving & ~self._settled(now, extent, target.smoothing))

        def busy(now: _Search) -> Array:
            return now.moving.any() & (now.steps < _MAX_STEPS)

        # A line from a narrow window can be wild here, and would cost the residuals their digits.
        fresh, one = self.start(window), jnp.ones_like(mass)
        tame = abs(line.at(centre)) + abs(line.slope * extent) < 1e3 * (1 + abs(fresh.y))
        line = choose(tame, line, fresh)
        line = Line(centre, line.at(centre), jnp.where(flat, 0, line.slope))
        start = _Search(line, _Sums.of([one] * 9), 64 * eps * one, mass > 0, jnp.int32(0))
        end = lax.while_loop(busy, improve, start)
        last = end.line.moved(centre, *end.sums.step(end.damping, flat))
        line = choose((mass > 0) & ~end.moving, last, end.line)
        gain = end.sums.curvature.gain(target.point - centre, flat) / mass
        fit = Estimate(line.at(target.point), line.slope, gain, target.smoothing, ~end.moving)
        return line, jnp.where(mass[:, None] > 0, fit.packed(), self.blank(line))
