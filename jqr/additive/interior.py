"""Mehrotra's primal-dual interior-point method for the check loss plus penalties.

Each residual is split into its parts above and below the fit. Its multiplier, which plays the part
of the loss's slope, lies in [tau - 1, tau], at the end that matches the residual's sign.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive import normal
from jqr.additive.design import Problem
from jqr.additive.normal import Factor
from jqr.losses import check_loss
from jqr.precision import matmul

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
        (design, penalty, y, weight), eps = self.problem, jnp.finfo(theta.dtype).eps
        spent, pull = (
            weight * check_loss(residual, self.tau),
            2 * penalty.times(self.lambdas, theta),
        )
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


def solve(program: Program, theta: Array, steps: int, tolerance: Array | float) -> Vertex:
    """From any theta, until the duality gap is within `tolerance` of the objective."""
    problem, tau, lambdas, dropped, distance, _, outside = program
    (design, penalty, y, weight), eps = problem, jnp.finfo(theta.dtype).eps
    used = weight > 0

    def stiffness(point: _Point) -> Array:
        # The floor keeps the equations' digits. It slows each multiplier, and moves no solution.
        return 1 / (point.above / point.head + point.below / point.foot + eps**0.4 * distance)

    def advance(state: tuple[_Point, Array, Array, Array]) -> tuple[_Point, Array, Array, Array]:
        point, stiff = state[0], stiffness(state[0])
        theta, residual, above, below, head, foot = point
        # Along a tie nothing else holds theta, and rounding would move it.
        gram = normal.gram(design, weight * (stiff + eps**0.6 / distance))
        factor = Factor.of(normal.hessian(gram, penalty, lambdas, dropped))

        def direction(up: Array, down: Array) -> tuple[_Point, Array, Array]:
            """Toward above head = `up` and below foot = `down`, with the longest steps allowed."""
            target = residual - up / head + down / foot
            score = design.collect(weight * (stiff * target + tau - head)) + outside
            change = factor.solve(score - 2 * penalty.times(lambdas, theta))
            move = design.times(change)
            rise = stiff * (target - move)
            rows = (
                (up + above * rise) / head - above,
                (down - below * rise) / foot - below,
                -rise,
                rise,
            )
            step = _Point(change, -move, *(jnp.where(used, values, 0) for values in rows))
            rates = (
                jnp.maximum(-step.above / above, -step.below / below),
                jnp.maximum(-step.head / head, -step.foot / foot),
            )
            primal, dual = (1 / jnp.maximum(rate.max() / _CAUTION, 1) for rate in rates)
            if len(lambdas):  # A penalty ties theta to the multipliers.
                primal = dual = jnp.minimum(primal, dual)
            return step, primal, dual

        affine, primal, dual = direction(jnp.zeros_like(y), jnp.zeros_like(y))
        slack = problem.mean(point.slack())
        aim = slack * (problem.mean(point.moved(affine, primal, dual).slack()) / slack) ** 3
        aim = jnp.maximum(aim, eps**1.25 * distance)
        new = point.moved(
            *direction(aim - affine.above * affine.head, aim - affine.below * affine.foot)
        )
        new = new._replace(residual=y - design.times(new.theta))  # Or rounding would add up.
        gap, error = program.errors(new.theta, new.residual, tau - new.head)
        sound, solved = jnp.isfinite(gap + error), (gap <= tolerance) & (error <= tolerance**0.75)
        return (
            jax.tree.map(lambda a, b: jnp.where(sound, a, b), new, point),
            solved,
            sound,
            state[3] + 1,
        )

    residual, one = y - design.times(theta), jnp.ones_like(y)
    room = problem.mean(jnp.sqrt(abs(residual))) ** 2 + eps**0.5 * distance
    # Equal multipliers that balance the rows outside, as far as they can while well inside bounds.
    head = jnp.clip(tau + outside[0] / weight.sum(), 0.12, 0.88)
    above, below = (
        jnp.maximum(residual, 0) + room * (1 - head),
        jnp.maximum(-residual, 0) + room * head,
    )
    start = _Point(theta, residual, above, below, head * one, (1 - head) * one)
    end, solved, _, _ = lax.while_loop(
        lambda state: ~state[1] & state[2] & (state[3] < steps),
        advance,
        (start, jnp.array(False), jnp.array(True), jnp.int32(0)),
    )
    return Vertex(end.theta, tau - end.head, stiffness(end), solved)
