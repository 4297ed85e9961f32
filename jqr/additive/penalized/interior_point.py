"""Mehrotra's (1992) predictor-corrector interior-point method for the check loss plus penalties.

Each residual is split into its parts above and below the fit. Its multiplier, which plays the part
of the loss's slope, lies in [tau - 1, tau], at the end that matches the residual's sign. The method
drives to zero the product of each part with the multiplier's slack to the matching end.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqr.additive.problem import Problem
from jqr.core.arrays import choose, matmul
from jqr.core.losses import QUANTILE
from jqr.linalg.cholesky import CholeskyFactor, factorise
from jqr.linalg.gram import gram

_FRACTION_TO_BOUNDARY = 0.99  # A step stops this share of the way to a bound, to stay interior.
_LEAST_START_SLACK = 0.12  # Multipliers start this far inside their bounds, or steps are short.
_DUAL_TOLERANCE_POWER = 0.75  # The dual equations lose more to rounding than the gap does.

# The rest are powers of eps, and are relative to the spread of y.
_LEAST_THETA_POWER = 0.25  # The size that a theta of zero counts as, in scaling the dual error.
_LEAST_START_POWER = 0.5  # The parts of a residual start at least this far from zero.
_DUAL_REGULARISATION_POWER = 0.4  # It keeps the equations' digits, and moves no solution.
_PRIMAL_REGULARISATION_POWER = 0.6  # Along a tie, rounding would otherwise move theta.
_LEAST_TARGET_POWER = 1.25  # Complementarity below this is past what the gap can show.


class QuadraticProgram(NamedTuple):
    """One exact fit.

    Attributes:
        problem, tau, lambdas: What is minimised.
        aliased: (coordinates,). Those held at 0.
        spread: The spread of y, which scales the tolerances.
        score_bound: (coordinates,). A bound on |Z'(weight multiplier)|, which scales its error.
        outside: (coordinates,). That sum over rows left out because their signs are known.
    """

    problem: Problem
    tau: Array
    lambdas: Array
    aliased: Array
    spread: Array
    score_bound: Array
    outside: Array

    def errors(self, theta: Array, residual: Array, multipliers: Array) -> tuple[Array, Array]:
        """The relative duality gap beyond the rounding of y, and the dual equations' error."""
        design, penalty, y, weight = self.problem
        eps = jnp.finfo(theta.dtype).eps
        losses = weight * QUANTILE.value(residual, self.tau)
        penalty_gradient = 2 * penalty.times(self.lambdas, theta)
        rounding = 4 * eps * (jnp.abs(y) + self.spread)
        gap = (losses - weight * (multipliers * residual + rounding)).sum()
        objective = losses.sum() + (penalty_gradient * theta).sum() / 2
        theta_size = abs(theta) + eps**_LEAST_THETA_POWER * self.spread
        size = self.score_bound + 2 * matmul(self.lambdas, penalty.diagonals) * theta_size
        score = design.transpose_times(multipliers * weight) + self.outside
        dual_error = jnp.where(self.aliased | (size == 0), 0, abs(score - penalty_gradient) / size)
        return jnp.where(gap <= 0, 0, gap / objective), dual_error.max()


class PrimalDual(NamedTuple):
    """What the method found.

    Attributes:
        theta: (coordinates,).
        multipliers: (rows,).
        curvature: (rows,). The derivative of each multiplier in its residual along the central
            path. It is large in rows that the fit interpolates, and near 0 in the others.
        solved: Whether the tolerance was met.
    """

    theta: Array
    multipliers: Array
    curvature: Array
    solved: Array


class _Iterate(NamedTuple):
    """A point, or a direction. At a feasible point, residual = above - below."""

    theta: Array
    residual: Array
    above: Array
    below: Array
    upper_slack: Array  # tau - multiplier.
    lower_slack: Array  # multiplier - (tau - 1).

    def complementarity(self) -> Array:
        return (self.above * self.upper_slack + self.below * self.lower_slack) / 2

    def curvature(self, spread: Array) -> Array:
        floor = jnp.finfo(self.theta.dtype).eps ** _DUAL_REGULARISATION_POWER * spread
        return 1 / (self.above / self.upper_slack + self.below / self.lower_slack + floor)


class _NewtonStep(NamedTuple):
    direction: _Iterate
    primal_length: Array
    dual_length: Array

    def taken_from(self, point: _Iterate) -> _Iterate:
        primal, dual = self.primal_length, self.dual_length
        lengths = _Iterate(primal, primal, primal, primal, upper_slack=dual, lower_slack=dual)
        parts = zip(point, self.direction, lengths, strict=True)
        return _Iterate(*(start + length * change for start, change, length in parts))


class _InteriorPointState(NamedTuple):
    point: _Iterate
    solved: Array
    finite: Array
    steps: Array


def _start(program: QuadraticProgram, theta: Array) -> _Iterate:
    """An interior point with equal multipliers, which balance the rows outside if they can."""
    problem, eps = program.problem, jnp.finfo(theta.dtype).eps
    residual = problem.residual(theta)
    margin = problem.mean(jnp.sqrt(abs(residual))) ** 2 + eps**_LEAST_START_POWER * program.spread
    slack = program.tau + program.outside[0] / problem.weight.sum()
    slack = jnp.clip(slack, _LEAST_START_SLACK, 1 - _LEAST_START_SLACK)
    above = jnp.maximum(residual, 0) + margin * (1 - slack)
    below = jnp.maximum(-residual, 0) + margin * slack
    slacks = jnp.full_like(residual, slack)
    return _Iterate(theta, residual, above, below, slacks, 1 - slacks)


def _newton_step(
    program: QuadraticProgram,
    point: _Iterate,
    factor: CholeskyFactor,
    upper_target: Array,
    lower_target: Array,
) -> _NewtonStep:
    """The step toward above upper_slack = `upper_target` and below lower_slack = `lower_target`."""
    design, penalty, _, weight = program.problem
    theta, residual, above, below, upper, lower = point
    curvature = point.curvature(program.spread)
    working_residual = residual - upper_target / upper + lower_target / lower
    score = design.transpose_times((curvature * working_residual + program.tau - upper) * weight)
    theta_change = factor.solve(score + program.outside - 2 * penalty.times(program.lambdas, theta))
    fit_change = design.times(theta_change)
    multiplier_change = curvature * (working_residual - fit_change)

    def if_used(change: Array) -> Array:
        return jnp.where(weight > 0, change, 0)

    def longest(first: Array, second: Array) -> Array:
        """The length, up to 1, that keeps values with these relative changes positive."""
        return 1 / jnp.maximum(jnp.maximum(-first, -second).max() / _FRACTION_TO_BOUNDARY, 1)

    direction = _Iterate(
        theta=theta_change,
        residual=-fit_change,
        above=if_used((upper_target + above * multiplier_change) / upper - above),
        below=if_used((lower_target - below * multiplier_change) / lower - below),
        upper_slack=if_used(-multiplier_change),
        lower_slack=if_used(multiplier_change),
    )
    primal = longest(direction.above / above, direction.below / below)
    dual = longest(direction.upper_slack / upper, direction.lower_slack / lower)
    if len(program.lambdas):  # A penalty puts theta in the dual equations, so both need one length.
        primal = dual = jnp.minimum(primal, dual)
    return _NewtonStep(direction, primal, dual)


def _predict_and_correct(program: QuadraticProgram, point: _Iterate) -> _Iterate:
    """One iteration. The predictor sets the centring target and the second-order correction."""
    problem, spread = program.problem, program.spread
    design, penalty, y, weight = problem
    eps, zero = jnp.finfo(y.dtype).eps, jnp.zeros_like(y)
    curvature = point.curvature(spread) + eps**_PRIMAL_REGULARISATION_POWER / spread
    factor = factorise(gram(design, weight * curvature), penalty, program.lambdas, program.aliased)
    predictor = _newton_step(program, point, factor, zero, zero)
    current = problem.mean(point.complementarity())
    predicted = problem.mean(predictor.taken_from(point).complementarity())
    target = jnp.maximum(current * (predicted / current) ** 3, eps**_LEAST_TARGET_POWER * spread)
    change = predictor.direction
    upper_target = target - change.above * change.upper_slack
    lower_target = target - change.below * change.lower_slack
    new = _newton_step(program, point, factor, upper_target, lower_target).taken_from(point)
    return new._replace(residual=problem.residual(new.theta))  # Otherwise rounding would add up.


def solve(program: QuadraticProgram, theta: Array, max_steps: int, tolerance: Array) -> PrimalDual:
    """Iterate from any theta until the relative duality gap is within `tolerance`."""

    def advance(state: _InteriorPointState) -> _InteriorPointState:
        new = _predict_and_correct(program, state.point)
        gap, dual_error = program.errors(new.theta, new.residual, program.tau - new.upper_slack)
        finite = jnp.isfinite(gap + dual_error)
        solved = (gap <= tolerance) & (dual_error <= tolerance**_DUAL_TOLERANCE_POWER)
        return _InteriorPointState(
            choose(finite, new, state.point), solved, finite, state.steps + 1
        )

    def unfinished(state: _InteriorPointState) -> Array:
        return ~state.solved & state.finite & (state.steps < max_steps)

    first = _start(program, theta)
    start = _InteriorPointState(first, jnp.array(False), jnp.array(True), jnp.int32(0))
    end = lax.while_loop(unfinished, advance, start)
    multipliers = program.tau - end.point.upper_slack
    return PrimalDual(end.point.theta, multipliers, end.point.curvature(program.spread), end.solved)
