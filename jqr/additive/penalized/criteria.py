"""Differentiable criteria for the lambdas, and their minimisation by L-BFGS."""

__lazy_modules__ = ["optax"]

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jqr.additive.newton import solver
from jqr.additive.newton.marginal_likelihood import FitSettings, LossPoint, leave_one_out
from jqr.additive.penalized import derivatives
from jqr.additive.problem import Problem
from jqr.core.dispatch import BoolArray, FloatArray
from jqr.core.losses import Loss
from jqr.linalg import blocks
from jqr.linalg.cholesky import CholeskyFactor, log_determinant
from jqr.linalg.gram import gram, quadratic_forms

SCORES = ("reml", "gcv", "loo")
_MAX_STEPS, _MAX_LINE_STEPS = 40, 8  # Ample, since the search starts near the minimum.
_LEAST_FALL = 1e-4  # The search stops at a smaller fall than this, in units of a log likelihood.
_LEAST_ONE_MINUS_LEVERAGE = 1e-3  # Keeps a score finite where a leverage is 1.
_RANGE = 12.0  # How far log lambda may go from its start, since a score can be flat to infinity.


def differentiable(
    problem: Problem, settings: FitSettings, theta: FloatArray, aliased: BoolArray, loss: Loss
) -> Array:
    """The solved theta of a smooth fit, with derivatives in the problem and its settings."""
    assert settings.width is not None
    theta, aliased = jnp.asarray(theta), jnp.asarray(aliased)
    curvature = loss.curvature(problem.residual(theta), settings.tau, settings.width)
    inputs = problem, jnp.asarray(settings.lambdas), (settings.tau, settings.width)
    return derivatives.attach(loss.score, inputs, (theta, aliased, curvature))


@partial(jax.jit, static_argnames=("loss", "criterion"))
def score(problem: Problem, settings: FitSettings, *, loss: Loss, criterion: str) -> Array:
    """The logarithm of one of the `SCORES`, in the units of the loss, at complete settings."""
    design, penalty, y, weight = problem
    assert settings.lambdas is not None and settings.width is not None
    lambdas = jnp.asarray(settings.lambdas)
    solution = solver.solve(*lax.stop_gradient((problem, settings)), loss=loss)
    theta = differentiable(problem, settings, solution.theta, solution.aliased, loss)
    point = LossPoint(
        problem.residual(theta), jnp.asarray(settings.tau), jnp.asarray(settings.width)
    )
    matrix = gram(design, weight * loss.curvature(*point))
    hessian = blocks.hessian(matrix, penalty, lambdas, solution.aliased)
    mean_loss, rows = problem.mean(loss.value(*point)), problem.effective_rows
    if criterion == "reml":
        mean_loss += (theta * penalty.times(lambdas, theta)).sum() / weight.sum()
        fixed_effects = (penalty.unpenalised & ~solution.aliased).sum(dtype=y.dtype)
        log_ratio = log_determinant(hessian) - penalty.log_determinant(lambdas)
        log_ratio -= solution.aliased.sum(dtype=y.dtype) * jnp.log(blocks.ALIASED_CURVATURE)
        # Weights are relative, so their mean is taken out of the determinant.
        log_ratio -= fixed_effects * jnp.log(weight.sum() / (weight > 0).sum(dtype=y.dtype))
        return jnp.log(mean_loss) + log_ratio / jnp.maximum(
            2 * rows / loss.power - fixed_effects, 1
        )
    inverse = CholeskyFactor.of(hessian).inverse()
    if criterion == "gcv":
        one_minus_leverage = jnp.maximum(
            1 - inverse.inner(matrix) / rows, _LEAST_ONE_MINUS_LEVERAGE
        )
        return jnp.log(mean_loss) - loss.power * jnp.log(one_minus_leverage)
    influence = quadratic_forms(design, inverse)
    left_out = leave_one_out(problem, loss, point, influence, _LEAST_ONE_MINUS_LEVERAGE)
    return jnp.log(problem.mean(loss.value(*left_out)))


class _LbfgsState(NamedTuple):
    position: Array  # Near the start, this is the change in log lambda.
    optimiser: "optax.OptState"
    falling: Array
    steps: Array


@partial(jax.jit, static_argnames=("loss", "criterion"))
def minimise(problem: Problem, settings: FitSettings, *, loss: Loss, criterion: str) -> Array:
    """The lambdas of least score, starting from those of `settings`.

    The score jumps a little where an expectile's residual changes sign, so the search ends when it
    stops falling, not when its gradient vanishes.
    """
    assert settings.lambdas is not None
    first = settings.lambdas

    def lambdas(position: Array) -> Array:
        return jnp.exp(_RANGE * jnp.tanh(position / _RANGE)) * first

    def objective(position: Array) -> Array:
        """The score on the scale of a log likelihood, where a step of unit length suits."""
        tried = settings._replace(lambdas=lambdas(position))
        return problem.effective_rows * score(problem, tried, loss=loss, criterion=criterion)

    line_search = optax.scale_by_zoom_linesearch(_MAX_LINE_STEPS, initial_guess_strategy="one")
    lbfgs = optax.lbfgs(linesearch=line_search)

    def advance(state: _LbfgsState) -> _LbfgsState:
        position, optimiser = state.position, state.optimiser
        value, gradient = optax.value_and_grad_from_state(objective)(position, state=optimiser)
        step, optimiser = lbfgs.update(
            gradient, optimiser, position, value=value, grad=gradient, value_fn=objective
        )
        fall = value - optax.tree.get(optimiser, "value")
        position = jnp.where(fall > 0, position + step, position)
        return _LbfgsState(position, optimiser, fall > _LEAST_FALL, state.steps + 1)

    zero = jnp.zeros_like(first)
    start = _LbfgsState(zero, lbfgs.init(zero), jnp.array(True), jnp.int32(0))
    end = lax.while_loop(lambda state: state.falling & (state.steps < _MAX_STEPS), advance, start)
    return lambdas(end.position)
