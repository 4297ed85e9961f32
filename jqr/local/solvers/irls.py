"""Abberger's algorithm: iteratively reweighted least squares from the kernel quantile."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import choose
from jqr.core.dispatch import namespace
from jqr.core.losses import QUANTILE, asymmetry
from jqr.local.kernels import Kernel
from jqr.local.solvers.least_squares import (
    LineEstimate,
    LocalLine,
    NormalEquations,
    missing_estimate,
    window_design,
)
from jqr.local.solvers.optimality import BasicLine
from jqr.local.solvers.simplex import Simplex
from jqr.local.solvers.windows import Target, Window, WindowRows

_MAX_STEPS = 300  # The convergence is only linear, so some fits need very many.
# The floor on |r| is eps to this power times the mean loss. It costs about half the digits.
_FLOOR_EXPONENT = 0.4
_LEAST_STEP = 1e-3  # A step below this share of the floor changes no weight that matters.
_LOSS_ROUNDING = 8  # A bound, in machine epsilons of y, on the rounding error of a mean loss.


class ExactLines(NamedTuple):
    """The exact fits that a lane carries along. The iteration itself always starts afresh."""

    constant: BasicLine  # The kernel quantile, from which the iteration starts.
    line: BasicLine  # The minimiser, against which its result is checked.


class _ReweightingState(NamedTuple):
    line: LocalLine
    unit_leverage: Array
    active: Array
    steps: Array


@dataclass(frozen=True)
class ReweightedLeastSquares:
    """A `LocalSolver` of the check loss, with the weights w(r) / max(|r|, floor).

    It can stop at a wrong vertex, so a fit counts as converged only if its loss matches the exact
    fit's. Its fits are packed `LineEstimate`s, with the floor as their `smoothing`.
    """

    kernel: Kernel
    degree: int

    def curvature(self, r: Array, tau: Array, floor: Array) -> Array:
        return asymmetry(r, tau) / namespace(r).maximum(abs(r), floor)

    def start(self, window: Window) -> ExactLines:
        constant, line = (Simplex(self.kernel, degree).start(window) for degree in (0, self.degree))
        return ExactLines(constant, line)

    def missing(self, line: ExactLines) -> Array:
        return missing_estimate(line.line.slope)

    def solve(self, window: Window, line: ExactLines, target: Target) -> tuple[ExactLines, Array]:
        constant, _ = Simplex(self.kernel, 0).solve(window, line.constant, target)
        exact, _ = Simplex(self.kernel, self.degree).solve(window, line.line, target)
        design = window_design(self.kernel, self.degree, window, target)
        centre, flat, filled = design.centre, design.flat, design.weight > 0

        def mean_loss(line: LocalLine) -> Array:
            def terms(rows: WindowRows) -> list[Array]:
                loss = QUANTILE.value(line.residual(rows), target.tau)
                return [target.weights(self.kernel, rows) * loss]

            (total,) = window.total(terms)
            return total / design.weight

        start = LocalLine(centre, constant.basic_row(0).y, jnp.zeros_like(centre))
        eps = jnp.finfo(centre.dtype).eps
        share, scale = eps**_FLOOR_EXPONENT, mean_loss(start)
        floor = jnp.where(scale > 0, share * scale, 1)

        def reweight(now: _ReweightingState) -> _ReweightingState:
            def terms(rows: WindowRows) -> list[Array]:
                r, dx = now.line.residual(rows), rows.x - centre
                weight = target.weights(self.kernel, rows) * self.curvature(r, target.tau, floor)
                return [weight * r, weight * r * dx, *NormalEquations.terms(weight, dx)]

            score, score_dx, *sums = window.only(now.active).total(terms)
            normal = NormalEquations(*sums)
            step = normal.solve(score, score_dx, flat)
            leverage = normal.unit_leverage(target.point - centre, flat)
            # A negligible step is not taken, so the line stays where its leverage was measured.
            active = now.active & (step.size(design.x_range) > _LEAST_STEP * floor)
            active &= now.steps < _MAX_STEPS
            line = choose(active, now.line.moved(centre, step), now.line)
            leverage = jnp.where(now.active, leverage, now.unit_leverage)
            return _ReweightingState(line, leverage, active, now.steps + 1)

        state = _ReweightingState(start, jnp.zeros_like(centre), filled, jnp.int32(0))
        end = lax.while_loop(lambda now: now.active.any(), reweight, state)
        basic = exact.basic_row(0)
        least = mean_loss(LocalLine(basic.x, basic.y, exact.slope))
        allowed = least + 2 * share * scale + _LOSS_ROUNDING * eps * abs(end.line.y)
        converged, value = mean_loss(end.line) <= allowed, end.line.at(target.point)
        fit = LineEstimate(value, end.line.slope, end.unit_leverage, floor, converged).packed()
        return ExactLines(constant, exact), jnp.where(filled[:, None], fit, self.missing(line))
