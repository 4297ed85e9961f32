"""The exact quantile fit at given lambdas, by Mehrotra's primal-dual interior-point method.

Each residual is split into its parts above and below the fit. Its multiplier, which plays the part
of the loss's slope, lies in [tau - 1, tau], at the end that matches the residual's sign.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive import normal
from jqr.additive.design import Problem
from jqr.additive.engine import Solution
from jqr.additive.newton import spread
from jqr.additive.normal import Factor
from jqr.archive import storable
from jqr.losses import check_loss
from jqr.precision import AnyArray, matmul

_MAX_STEPS = 200


@storable
class Duals(NamedTuple):
    """The proof that an exact additive quantile fit is optimal.

    The `multipliers` a, one for each row, lie in [tau - 1, tau] and solve Z'(weights a) = 2 S g.
    No coefficients can then lower the objective by more than sum weights (rho(r) - a r), and `gap`
    is that sum as a share of the objective.
    """

    multipliers: AnyArray
    gap: AnyArray


class Vertex(NamedTuple):
    certificate: Duals
    stiffness: Array  # How a multiplier answers its residual: large on the fit, and else near 0.


class _Point(NamedTuple):
    theta: Array
    above: Array
    below: Array
    head: Array  # tau minus the multiplier,
    foot: Array  # and the multiplier minus tau - 1.

    def moved(self, step: "_Point", primal: Array, dual: Array) -> "_Point":
        lengths = primal, primal, primal, dual, dual
        return _Point(*(a + length * b for a, b, length in zip(self, step, lengths, strict=True)))

    def slack(self) -> Array:
        return (self.above * self.head + self.below * self.foot) / 2


def _lowest(problem: Problem, residual: Array, tau: Array, near: Array) -> Array:
    """The shift of an optimal fit onto a row: down, where the intercept has a choice."""
    used, eps = problem.weight > 0, jnp.finfo(residual.dtype).eps
    below = used & (residual < -near)
    tied = problem.mean(below) >= tau * (1 - 4 * eps)
    nearest = residual[jnp.where(used, abs(residual), jnp.inf).argmin()]
    return jnp.where(
        tied,
        jnp.where(below, residual, -jnp.inf).max(),
        jnp.where(abs(nearest) <= near, nearest, 0),
    )


@jax.jit
def solve(problem: Problem, member: tuple[Array, Array]) -> Solution:
    (design, penalty, y, weight), (tau, lambdas) = problem, member
    # Rows without weight would hold the steps back, so they copy one that has it.
    twin = jnp.where(weight > 0, jnp.arange(len(y), dtype=jnp.int32), weight.argmax())
    design, y = design.rows(twin), y[twin]
    eps, (centre, distance) = jnp.finfo(y.dtype).eps, spread(problem)
    plain = normal.gram(design, weight)
    dropped = normal.aliased(plain, design, penalty)
    reach = jnp.sqrt(plain.diagonal() * weight.sum())  # It bounds each coordinate's score.

    def stiffness(point: _Point) -> Array:
        # The floor keeps the equations' digits. It slows each multiplier, and moves no solution.
        return 1 / (point.above / point.head + point.below / point.foot + eps**0.4 * distance)

    def gaps(point: _Point, residual: Array) -> tuple[Array, Array]:
        """The duality gap beyond the rounding of y, as a share; and the dual equations' error."""
        spent, pull = weight * check_loss(residual, tau), 2 * penalty.times(lambdas, point.theta)
        multipliers = weight * (tau - point.head)
        gap = (spent - multipliers * residual - 4 * eps * weight * (abs(y) + distance)).sum()
        objective = spent.sum() + (pull * point.theta).sum() / 2
        size = reach + 2 * matmul(lambdas, penalty.diagonals) * (
            abs(point.theta) + eps**0.25 * distance
        )
        error = abs(design.collect(multipliers) - pull) / size
        return jnp.where(gap <= 0, 0, gap / objective), jnp.where(
            dropped | (size == 0), 0, error
        ).max()

    def advance(state: tuple[_Point, Array, Array]) -> tuple[_Point, Array, Array]:
        point, _, steps = state
        theta, above, below, head, foot = point
        residual, stiff = y - design.times(theta), stiffness(point)
        matrix = normal.gram(design, weight * stiff)
        factor = Factor.of(normal.hessian(matrix, penalty, lambdas, dropped))

        def direction(up: Array, down: Array) -> tuple[_Point, Array, Array]:
            """Toward above head = `up` and below foot = `down`, with the longest steps allowed."""
            target = residual - up / head + down / foot
            score = design.collect(weight * (stiff * target + tau - head))
            change = factor.solve(score - 2 * penalty.times(lambdas, theta))
            rise = stiff * (target - design.times(change))
            step = _Point(
                change,
                (up + above * rise) / head - above,
                (down - below * rise) / foot - below,
                -rise,
                rise,
            )
            primal = jnp.maximum(-step.above / above, -step.below / below)
            dual = jnp.maximum(rise / head, -rise / foot)
            primal, dual = (1 / jnp.maximum(values.max() / 0.9995, 1) for values in (primal, dual))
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
        gap, error = gaps(new, y - design.times(new.theta))
        sound = jnp.isfinite(gap + error)
        done = ~sound | ((gap <= eps**0.9) & (error <= eps**0.7))
        return jax.tree.map(lambda a, b: jnp.where(sound, a, b), new, point), done, steps + 1

    above, below = (jnp.maximum(side * (y - centre), 0) for side in (1, -1))
    one = jnp.ones_like(y)
    theta = jnp.zeros_like(reach).at[0].set(centre)
    start = _Point(
        theta, above + distance * (1 - tau), below + distance * tau, tau * one, (1 - tau) * one
    )
    point, _, _ = lax.while_loop(
        lambda state: ~state[1] & (state[2] < _MAX_STEPS),
        advance,
        (start, jnp.array(False), jnp.int32(0)),
    )
    theta = jnp.where(dropped, 0, point.theta)
    theta = theta.at[0].add(_lowest(problem, y - design.times(theta), tau, eps**0.6 * distance))
    gap, error = gaps(point._replace(theta=theta), y - design.times(theta))

    stiff = stiffness(point)
    matrix = normal.gram(design, weight * stiff)
    inverse = Factor.of(normal.hessian(matrix, penalty, lambdas, dropped)).inverse()
    vertex = Vertex(Duals(jnp.where(weight > 0, tau - point.head, 0), gap), stiff)
    converged = (gap <= eps**0.6) & (error <= eps**0.5)
    return Solution(
        theta,
        lambdas,
        0 * tau,
        normal.freedom(inverse, matrix),
        dropped,
        converged,
        vertex,
    )
