"""Mehrotra's primal-dual interior-point method for the check loss plus penalties.

Each residual is split into its parts above and below the fit. Its multiplier, which plays the part
of the loss's slope, lies in [tau - 1, tau], at the end that matches the residual's sign.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import choose, matmul
from jqr.core.losses import QUANTILE
from jqr.linalg.cholesky import Factor, factorise
from jqr.linalg.design import Problem
from jqr.linalg.gram import gram

_CAUTION = 0.99  # The share of the way to a bound that a step may go.


class Program(NamedTuple):
    problem: Problem
    tau: Array
    lambdas: Array
    dropped: Array
    distance: Array  # The spread of y,
    reach: Array  # and a bound on each coordinate's score. They scale the tolerances.
    outside: Array  # Z'(weight multiplier) over rows that are left out, their signs being known.

    def errors(self, theta: Array, residual: Array, multipliers: Array) -> tuple[Array, Array]:
        """The duality gap beyond the rounding of y, as a share; and the dual equations' error."""
        design, penalty, y, weight = self.problem
        eps = jnp.finfo(theta.dtype).eps
        spent = weight * QUANTILE.value(residual, self.tau)
        pull = 2 * penalty.times(self.lambdas, theta)
        gap = (spent - weight * (multipliers * residual + 4 * eps * (abs(y) + self.distance))).sum()
        stiffness = 2 * matmul(self.lambdas, penalty.diagonals)
        size = self.reach + stiffness * (abs(theta) + eps**0.25 * self.distance)
        error = abs(design.collect(weight * multipliers) + self.outside - pull) / size
        share = jnp.where(gap <= 0, 0, gap / (spent.sum() + (pull * theta).sum() / 2))
        return share, jnp.where(self.dropped | (size == 0), 0, error).max()


class Vertex(NamedTuple):
    theta: Array
    multipliers: Array
    stiffness: Array  # How a multiplier answers its residual: large on the fit, and else near 0.
    solved: Array


class _Point(NamedTuple):
    theta: Array
    residual: Array
    above: Array
    below: Array
    head: Array  # tau minus the multiplier,
    foot: Array  # and the multiplier minus tau - 1.

    def moved(self, step: "_Point", primal: Array, dual: Array) -> "_Point":
        lengths = [primal] * 4 + [dual] * 2
        return _Point(*(a + length * b for a, b, length in zip(self, step, lengths, strict=True)))

    def slack(self) -> Array:
        return (self.above * self.head + self.below * self.foot) / 2

    def stiffness(self, distance: Array) -> Array:
        # The floor keeps the equations' digits. It slows each multiplier, and moves no solution.
        floor = jnp.finfo(self.theta.dtype).eps ** 0.4 * distance
        return 1 / (self.above / self.head + self.below / self.foot + floor)


class _State(NamedTuple):
    point: _Point
    solved: Array
    sound: Array
    steps: Array


def _start(program: Program, theta: Array) -> _Point:
    problem, eps = program.problem, jnp.finfo(theta.dtype).eps
    residual = problem.y - problem.design.times(theta)
    room = problem.mean(jnp.sqrt(abs(residual))) ** 2 + eps**0.5 * program.distance
    # Equal multipliers that balance the rows outside, as far as they can while well inside bounds.
    head = jnp.clip(program.tau + program.outside[0] / problem.weight.sum(), 0.12, 0.88)
    above = jnp.maximum(residual, 0) + room * (1 - head)
    below = jnp.maximum(-residual, 0) + room * head
    heads = jnp.full_like(residual, head)
    return _Point(theta, residual, above, below, heads, 1 - heads)


def _direction(
    program: Program, point: _Point, factor: Factor, up: Array, down: Array
) -> tuple[_Point, Array, Array]:
    """Toward above head = `up` and below foot = `down`, with the longest steps allowed."""
    design, penalty, _, weight = program.problem
    theta, residual, above, below, head, foot = point
    stiffness = point.stiffness(program.distance)
    target = residual - up / head + down / foot
    score = design.collect(weight * (stiffness * target + program.tau - head)) + program.outside
    change = factor.solve(score - 2 * penalty.times(program.lambdas, theta))
    move = design.times(change)
    rise = stiffness * (target - move)
    parts = (up + above * rise) / head - above, (down - below * rise) / foot - below, -rise, rise
    step = _Point(change, -move, *(jnp.where(weight > 0, values, 0) for values in parts))

    def longest(first: Array, second: Array) -> Array:
        return 1 / jnp.maximum(jnp.maximum(-first, -second).max() / _CAUTION, 1)

    primal = longest(step.above / above, step.below / below)
    dual = longest(step.head / head, step.foot / foot)
    if len(program.lambdas):  # A penalty ties theta to the multipliers.
        primal = dual = jnp.minimum(primal, dual)
    return step, primal, dual


def _step(program: Program, point: _Point) -> _Point:
    """A trial step toward no slack at all says how much to aim for, and what to correct."""
    problem, distance = program.problem, program.distance
    design, penalty, y, weight = problem
    eps, zero = jnp.finfo(y.dtype).eps, jnp.zeros_like(y)
    # Along a tie nothing else holds theta, and rounding would move it.
    matrix = gram(design, weight * (point.stiffness(distance) + eps**0.6 / distance))
    factor = factorise(matrix, penalty, program.lambdas, program.dropped)
    trial, primal, dual = _direction(program, point, factor, zero, zero)
    slack = problem.mean(point.slack())
    aim = slack * (problem.mean(point.moved(trial, primal, dual).slack()) / slack) ** 3
    aim = jnp.maximum(aim, eps**1.25 * distance)
    up, down = aim - trial.above * trial.head, aim - trial.below * trial.foot
    new = point.moved(*_direction(program, point, factor, up, down))
    return new._replace(residual=y - design.times(new.theta))  # Or rounding would add up.


def solve(program: Program, theta: Array, steps: int, tolerance: Array | float) -> Vertex:
    """From any theta, until the duality gap is within `tolerance` of the objective."""

    def advance(now: _State) -> _State:
        new = _step(program, now.point)
        gap, error = program.errors(new.theta, new.residual, program.tau - new.head)
        sound, solved = jnp.isfinite(gap + error), (gap <= tolerance) & (error <= tolerance**0.75)
        return _State(choose(sound, new, now.point), solved, sound, now.steps + 1)

    start = _State(_start(program, theta), jnp.array(False), jnp.array(True), jnp.int32(0))
    end = lax.while_loop(lambda now: ~now.solved & now.sound & (now.steps < steps), advance, start)
    multipliers, stiffness = program.tau - end.point.head, end.point.stiffness(program.distance)
    return Vertex(end.point.theta, multipliers, stiffness, end.solved)
