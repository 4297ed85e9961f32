"""Differentiable criteria for the lambdas, and their minimisation by L-BFGS."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive import implicit, newton, normal
from jqr.additive.design import Problem
from jqr.additive.engine import Solution
from jqr.additive.normal import Factor
from jqr.additive.tuning import Member
from jqr.losses import Loss

SCORES = ("reml", "gcv", "loo")
_MAX_STEPS = 40
_RANGE = 12.0  # How far log lambda may go from the mixed-model iteration's.


def differentiable(problem: Problem, member: Member, solution: Solution, loss: Loss) -> Array:
    """The theta of a smooth fit, with derivatives in the problem and in all that was given."""
    lambdas = solution.lambdas if member.lambdas is None else member.lambdas
    width = solution.width if member.width is None else member.width
    curvature = loss.curvature(problem.y - problem.design.times(solution.theta), member.tau, width)
    inputs = problem, lambdas, (member.tau, width)
    return implicit.attach(loss.slope, inputs, (solution.theta, solution.dropped, curvature))


@partial(jax.jit, static_argnames=("loss", "criterion"))
def score(problem: Problem, member: Member, *, loss: Loss, criterion: str) -> Array:
    """The logarithm of a criterion in the units of the loss. The member is given in full."""
    (design, penalty, y, weight), (tau, lambdas, width) = problem, member
    assert lambdas is not None and width is not None
    solution = newton.solve(*lax.stop_gradient((problem, member)), loss=loss)
    theta = differentiable(problem, member, solution, loss)
    residual = y - design.times(theta)
    curvature = weight * loss.curvature(residual, tau, width)
    matrix = normal.gram(design, curvature)
    hessian = normal.hessian(matrix, penalty, lambdas, solution.dropped)
    spent = problem.mean(loss.value(residual, tau, width))
    if criterion == "reml":
        spent += (theta * penalty.times(lambdas, theta)).sum() / weight.sum()
        volume = normal.log_determinant(hessian) - penalty.log_determinant(lambdas)
        volume -= solution.dropped.sum().astype(y.dtype) * jnp.log(normal.HELD)
        free = (penalty.free & ~solution.dropped).sum().astype(y.dtype)
        volume -= free * jnp.log(
            weight.sum() / (weight > 0).sum().astype(y.dtype)
        )  # Weights are relative.
        return jnp.log(spent) + volume / jnp.maximum(2 * problem.rows / loss.power - free, 1)
    inverse = Factor.of(hessian).inverse()
    if criterion == "gcv":
        room = jnp.maximum(1 - inverse.inner(matrix) / problem.rows, 1e-3)
        return jnp.log(spent) - loss.power * jnp.log(room)
    gain = normal.quadratic(design, inverse)
    shift = (
        weight * loss.slope(residual, tau, width) * gain / jnp.maximum(1 - curvature * gain, 1e-3)
    )
    return jnp.log(problem.mean(loss.value(residual + shift, tau, width)))


@partial(jax.jit, static_argnames=("loss", "criterion"))
def minimise(problem: Problem, member: Member, *, loss: Loss, criterion: str) -> Array:
    """The lambdas of least score, starting from the member's.

    The score jumps a little where an expectile's residual changes sign, so the search ends when it
    stops falling, not when its gradient vanishes.
    """
    import optax

    assert member.lambdas is not None
    first = member.lambdas

    def lambdas(logs: Array) -> Array:
        return first * jnp.exp(_RANGE * jnp.tanh(logs / _RANGE))

    def objective(logs: Array) -> Array:
        found = score(
            problem, member._replace(lambdas=lambdas(logs)), loss=loss, criterion=criterion
        )
        return problem.rows * found  # On the scale of a log likelihood, so that a unit step suits.

    optimiser = optax.lbfgs(
        linesearch=optax.scale_by_zoom_linesearch(8, initial_guess_strategy="one")
    )

    def advance(state: tuple[Array, Any, Array, Array]) -> tuple[Array, Any, Array, Array]:
        logs, memory, _, steps = state
        value, gradient = optax.value_and_grad_from_state(objective)(logs, state=memory)
        step, memory = optimiser.update(
            gradient, memory, logs, value=value, grad=gradient, value_fn=objective
        )
        fall = value - optax.tree.get(memory, "value")
        return jnp.where(fall > 0, logs + step, logs), memory, fall > 1e-4, steps + 1

    zero = jnp.zeros_like(first)
    start = zero, optimiser.init(zero), jnp.array(True), jnp.int32(0)
    return lambdas(lax.while_loop(lambda s: s[2] & (s[3] < _MAX_STEPS), advance, start)[0])
