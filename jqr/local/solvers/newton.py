"""Local fits of any smooth loss by a damped Newton method, on whole windows."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import choose
from jqr.core.losses import Loss
from jqr.local.kernels import Kernel
from jqr.local.solvers.least_squares import (
    LineChange,
    LineEstimate,
    LocalLine,
    NormalEquations,
    WindowDesign,
    missing_estimate,
    window_design,
)
from jqr.local.solvers.windows import Target, Window, WindowRows

ROUNDING = 16  # A bound, in machine epsilons, on the relative error of a mean over a window.

_MAX_STEPS = 400  # A safeguard, beyond which a fit is reported as not converged.
# The damping falls faster after a good step than it rises after a bad one, as most steps are good.
_DAMPING_DOWN, _DAMPING_UP = 0.1, 4
_LEAST_DAMPING = 64  # In machine epsilons. It keeps a step finite where the curvature underflows.
_RETRY_DAMPING = 1e-6  # The least damping after a bad step, since less would repeat that step.
_UNDAMPED = 1e-4  # With less damping than this, the steps converge as Newton's own do.
_OVERSHOOT = 0.9  # Wolfe's condition: the loss may end up rising at this share of its first slope.
_WILD = 1e3  # A start this many times the size of y would cost the residuals their digits.


class _WindowMeans(NamedTuple):
    """Kernel-weighted means over each lane's window, at some line."""

    loss: Array
    score: Array
    score_dx: Array
    curvature: NormalEquations
    curvature_bound: NormalEquations

    def step(self, damping: Array, flat: Array) -> LineChange:
        pairs = zip(self.curvature, self.curvature_bound, strict=True)
        damped = NormalEquations(*(exact + damping * bound for exact, bound in pairs))
        return damped.solve(self.score, self.score_dx, flat)

    def descent(self, change: LineChange) -> Array:
        """The rate at which the loss falls along a change of the line."""
        return self.score * change.height + self.score_dx * change.slope


class _LocalNewtonState(NamedTuple):
    line: LocalLine  # The best line so far.
    means: _WindowMeans
    damping: Array
    active: Array  # Whether the lane has yet to converge.
    steps: Array


@dataclass(frozen=True)
class LocalNewton:
    """The Levenberg-Marquardt method, damped toward the loss's `curvature_bound`.

    For the smoothed check loss, a heavily damped step has the direction of reweighted least
    squares. It is a `LocalSolver`, whose fits are packed `LineEstimate`s.
    """

    kernel: Kernel
    degree: int
    loss: Loss

    def curvature(self, r: Array, tau: Array, smoothing: Array) -> Array:
        return self.loss.curvature(r, tau, smoothing)

    def start(self, window: Window) -> LocalLine:
        row = window.middle_row()
        return LocalLine(row.x, row.y, jnp.zeros_like(row.x))

    def missing(self, line: LocalLine) -> Array:
        return missing_estimate(line.y)

    def _means(
        self, window: Window, target: Target, design: WindowDesign, line: LocalLine
    ) -> _WindowMeans:
        loss, tau, width = self.loss, target.tau, target.smoothing

        def terms(rows: WindowRows) -> list[Array]:
            weight = target.weights(self.kernel, rows) / design.weight
            r, dx = line.residual(rows), rows.x - design.centre
            score = weight * loss.score(r, tau, width)
            curvature = NormalEquations.terms(weight * loss.curvature(r, tau, width), dx)
            bound = NormalEquations.terms(weight * loss.curvature_bound(r, tau, width), dx)
            return [weight * loss.value(r, tau, width), score, score * dx, *curvature, *bound]

        value, score, score_dx, s0, s1, s2, *bound = window.total(terms)
        curvature = NormalEquations(s0, s1, s2)
        return _WindowMeans(value, score, score_dx, curvature, NormalEquations(*bound))

    def _converged(self, now: _LocalNewtonState, design: WindowDesign, width: Array) -> Array:
        """Whether one more step will leave the line within rounding of the minimiser."""
        means, eps = now.means, jnp.finfo(width.dtype).eps
        size = means.step(now.damping, design.flat).size(design.x_range)
        line_size = abs(now.line.y) + abs(now.line.slope) * design.x_range
        converged = size <= ROUNDING * eps * line_size
        residual_scale = jnp.sqrt(means.loss / means.curvature.s0)
        if self.loss.piecewise_quadratic:
            # If a row changes sides the last step may not reduce the error, so it must be small.
            return converged | (size <= eps**0.75 * residual_scale)
        if self.loss.kinked:  # The score is of order one, and the curvature varies over a width.
            bound = means.curvature_bound
            typical_dx = jnp.sqrt(bound.s2 / bound.s0 + design.flat)
            converged |= abs(means.score) + abs(means.score_dx) / typical_dx <= ROUNDING * eps
        # The last step squares the error.
        scale = width if self.loss.kinked else residual_scale
        return converged | ((now.damping <= _UNDAMPED) & (size <= eps**0.5 * scale))

    def solve(self, window: Window, line: LocalLine, target: Target) -> tuple[LocalLine, Array]:
        design = window_design(self.kernel, self.degree, window, target)
        centre, flat, filled = design.centre, design.flat, design.weight > 0
        eps = jnp.finfo(centre.dtype).eps

        def improve(now: _LocalNewtonState) -> _LocalNewtonState:
            first, old = now.steps == 0, now.means  # The first pass only measures the start.
            step = LineChange(*(jnp.where(first, 0, part) for part in old.step(now.damping, flat)))
            trial = now.line.moved(centre, step)
            new = self._means(window.only(now.active), target, design, trial)
            magnitude = old.loss + abs(trial.y) * jnp.sqrt(old.loss * old.curvature_bound.s0)
            lower = new.loss <= old.loss + ROUNDING * eps * magnitude
            better = first | (lower & (new.descent(step) >= -_OVERSHOOT * old.descent(step)))
            line, means = choose(better & now.active, (trial, new), (now.line, old))
            raised = jnp.maximum(_DAMPING_UP * now.damping, _RETRY_DAMPING)
            damping = jnp.where(better, _DAMPING_DOWN * now.damping, raised)
            damping = jnp.where(now.active, jnp.maximum(damping, _LEAST_DAMPING * eps), now.damping)
            now = _LocalNewtonState(line, means, damping, now.active, now.steps + 1)
            return now._replace(active=now.active & ~self._converged(now, design, target.smoothing))

        def unfinished(now: _LocalNewtonState) -> Array:
            return now.active.any() & (now.steps < _MAX_STEPS)

        # The line of a narrow window can be far from the data at the next point.
        fresh, one = self.start(window), jnp.ones_like(centre)
        size = abs(line.at(centre)) + abs(line.slope * design.x_range)
        line = choose(size < _WILD * (1 + abs(fresh.y)), line, fresh)
        line = LocalLine(centre, line.at(centre), jnp.where(flat, 0, line.slope))
        ones = NormalEquations(one, one, one)
        unmeasured, damping = _WindowMeans(one, one, one, ones, ones), _LEAST_DAMPING * eps * one
        start = _LocalNewtonState(line, unmeasured, damping, filled, jnp.int32(0))
        end = lax.while_loop(unfinished, improve, start)
        last = end.line.moved(centre, end.means.step(end.damping, flat))
        line = choose(filled & ~end.active, last, end.line)
        leverage = end.means.curvature.unit_leverage(target.point - centre, flat) / design.weight
        value = line.at(target.point)
        fit = LineEstimate(value, line.slope, leverage, target.smoothing, ~end.active)
        return line, jnp.where(filled[:, None], fit.packed(), self.missing(line))
