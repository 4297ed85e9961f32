"""Differentiable criteria for the lambdas, and their minimisation by L-BFGS."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive.engine import Solution
from jqr.additive.penalized import derivatives, newton
from jqr.additive.penalized.marginal_likelihood import Member, left_out
from jqr.core.losses import Loss
from jqr.linalg import blocks
from jqr.linalg.cholesky import Factor, log_determinant
from jqr.linalg.design import Problem
from jqr.linalg.gram import gram, quadratic

SCORES = ("reml", "gcv", "loo")
_MAX_STEPS = 40
_LEAST_ROOM = 1e-3  # Keeps a score finite where a leverage is 1.
_RANGE = 12.0  # How far log lambda may go from the mixed-model iteration's.


def differentiable(problem: Problem, member: Member, solution: Solution, loss: Loss) -> Array:
    """The theta of a smooth fit, with derivatives in the problem and in all that was given."""
    lambdas = solution.lambdas if member.lambdas is None else member.lambdas
    width = solution.width if member.width is None else member.width
    curvature = loss.curvature(problem.y - problem.design.times(solution.theta), member.tau, width)
    inputs = problem, lambdas, (member.tau, width)
    return derivatives.attach(loss.score, inputs, (solution.theta, solution.dropped, curvature))


@partial(jax.jit, static_argnames=("loss", "criterion"))
def score(problem: Problem, member: Member, *, loss: Loss, criterion: str) -> Array:
    """The logarithm of a criterion in the units of the loss. The member is given in full."""
    design, penalty, y, weight = problem
    tau, lambdas, width = member
    assert lambdas is not None and width is not None
    solution = newton.solve(*lax.stop_gradient((problem, member)), loss=loss)
    theta = differentiable(problem, member, solution, loss)
    at = y - design.times(theta), tau, width
    matrix = gram(design, weight * loss.curvature(*at))
    hessian = blocks.hessian(matrix, penalty, lambdas, solution.dropped)
    spent = problem.mean(loss.value(*at))
    if criterion == "reml":
        spent += (theta * penalty.times(lambdas, theta)).sum() / weight.sum()
        free = (penalty.free & ~solution.dropped).sum(dtype=y.dtype)
        volume = log_determinant(hessian) - penalty.log_determinant(lambdas)
        volume -= solution.dropped.sum(dtype=y.dtype) * jnp.log(blocks.HELD)
        # Weights are relative.
        volume -= free * jnp.log(weight.sum() / (weight > 0).sum(dtype=y.dtype))
        return jnp.log(spent) + volume / jnp.maximum(2 * problem.rows / loss.power - free, 1)
    inverse = Factor.of(hessian).inverse()
    if criterion == "gcv":
        room = jnp.maximum(1 - inverse.inner(matrix) / problem.rows, _LEAST_ROOM)
        return jnp.log(spent) - loss.power * jnp.log(room)
    outside = left_out(problem, loss, at, quadratic(design, inverse), _LEAST_ROOM)
    return jnp.log(problem.mean(loss.value(outside, tau, width)))


class _Search(NamedTuple):
    logs: Array
    memory: Any
    falling: Array
    steps: Array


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
        tried = member._replace(lambdas=lambdas(logs))
        # On the scale of a log likelihood, so that a unit step suits.
        return problem.rows * score(problem, tried, loss=loss, criterion=criterion)

    line_search = optax.scale_by_zoom_linesearch(8, initial_guess_strategy="one")
    optimiser = optax.lbfgs(linesearch=line_search)

    def advance(now: _Search) -> _Search:
        logs, memory, _, steps = now
        value, gradient = optax.value_and_grad_from_state(objective)(logs, state=memory)
        step, memory = optimiser.update(
            gradient, memory, logs, value=value, grad=gradient, value_fn=objective
        )
        fall = value - optax.tree.get(memory, "value")
        return _Search(jnp.where(fall > 0, logs + step, logs), memory, fall > 1e-4, steps + 1)

    zero = jnp.zeros_like(first)
    start = _Search(zero, optimiser.init(zero), jnp.array(True), jnp.int32(0))
    end = lax.while_loop(lambda now: now.falling & (now.steps < _MAX_STEPS), advance, start)
    return lambdas(end.logs)
