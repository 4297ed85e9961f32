"""Damped Newton's method for a smooth loss plus penalties, tuning lambdas and width as it goes."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive.newton import marginal_likelihood
from jqr.additive.newton.marginal_likelihood import (
    Control,
    CurrentFit,
    FitSettings,
    LossPoint,
    TuningState,
)
from jqr.additive.problem import Problem
from jqr.core.arrays import choose
from jqr.core.dispatch import BoolArray, FloatArray
from jqr.core.losses import Loss
from jqr.linalg.blocks import BlockMatrix, edf_by_coordinate
from jqr.linalg.cholesky import factorise, find_aliased
from jqr.linalg.gram import CrossProducts, quadratic_forms

_MAX_STEPS, _MAX_LINE_STEPS = 300, 20  # Far above the usual counts, of about ten and one.
_WOLFE = 0.25  # The share of the first slope that a line search may leave: the strong Wolfe rule.
# A line search trusts Newton's guess up to this many times the length. Otherwise it bisects
# geometrically, with a missing end of its bracket taken to lie within the other two factors.
_MOST_GROWTH, _OPEN_UPPER_END, _BACKTRACK = 4, 16, 8
# As in Levenberg and Marquardt's method, damping rises after a step that had to be cut to under
# half, and falls after any other. Its floor keeps H regular where few rows have curvature.
_FIRST_DAMPING, _LEAST_DAMPING, _DAMPING_RISE, _DAMPING_FALL = 0.1, 1e-6, 30, 0.03


# The cross products are kept while the curvatures have changed by less than this share in all. The
# error then still falls by that factor or more in each step.
_STALE, _ROUGHLY_STALE = 1e-3, 0.1
_ROUGH_DECREMENT = 0.1  # In units of the dispersion. The step taken then leaves far less than that.
_ALONE = 0.99  # A leverage that is 1 but for rounding and a slight penalty.


class NewtonFit(NamedTuple):
    """One fit. Its first fields are those of a `Solution`.

    Attributes:
        log_ratio: What would start another fit at these lambdas.
        dispersion: The scale with which they were chosen, before any design effect.
        leverage: Each row's, if a `Control` asked for them.
        fitted: The design times theta.
    """

    theta: FloatArray
    lambdas: FloatArray
    width: FloatArray
    edf: FloatArray
    aliased: BoolArray
    converged: BoolArray
    log_ratio: FloatArray
    dispersion: FloatArray
    leverage: FloatArray
    fitted: FloatArray


class _AdditiveNewtonState(NamedTuple):
    theta: Array
    curvature: Array  # Each row's, times its weight.
    products: CrossProducts  # Of the design, weighted by `curvature`.
    aliased: Array
    edf: Array
    inverse: BlockMatrix
    tuning: TuningState
    damping: Array  # The share of a safe bound on the curvature that is added to it.
    steps: Array
    converged: Array


class _StepBracket(NamedTuple):
    length: Array
    low: Array
    high: Array
    steps: Array
    done: Array


def location_and_spread(problem: Problem) -> tuple[Array, Array]:
    """A centre of y and a positive spread about it, on which an outlier has little influence."""
    y, limits = jnp.asarray(problem.y), jnp.finfo(problem.y.dtype)
    deviation = abs(y - problem.mean(y))
    closeness = 1 / (deviation + problem.mean(jnp.sqrt(deviation)) ** 2 + limits.tiny**0.5)
    location = problem.mean(y * closeness) / problem.mean(closeness)
    spread = problem.mean(jnp.sqrt(abs(y - location))) ** 2
    return location, jnp.where(spread > 8 * limits.eps * abs(location), spread, limits.eps**0.5)


def _line_search(
    problem: Problem,
    loss: Loss,
    point: LossPoint,
    fit_change: Array,
    descent: Array,
    penalty_curvature: Array,
) -> Array:
    """A step length that nearly minimises the objective along a direction.

    Args:
        fit_change: (rows,). Z times the direction.
        descent: Minus the objective's derivative along it, at length 0. If 0, the length is 1.
        penalty_curvature: The penalty's second derivative along it.
    """
    weighted_change, first_score = problem.weight * fit_change, loss.score(*point)

    def refine(bracket: _StepBracket) -> _StepBracket:
        length, low, high, steps, _ = bracket
        there = point._replace(residual=point.residual - length * fit_change)
        remaining = descent + (weighted_change * (loss.score(*there) - first_score)).sum()
        remaining -= length * penalty_curvature
        curvature = (weighted_change * fit_change * loss.curvature(*there)).sum()
        guess = length + remaining / (curvature + penalty_curvature)
        low, high = jnp.where(remaining > 0, length, low), jnp.where(remaining > 0, high, length)
        middle = jnp.sqrt(low * jnp.minimum(high, _OPEN_UPPER_END * low))
        trusted = (low < guess) & (guess < jnp.minimum(high, _MOST_GROWTH * length))
        guess = jnp.where(trusted, guess, jnp.where(low > 0, middle, high / _BACKTRACK))
        done = ~(abs(remaining) > _WOLFE * descent) | (steps >= _MAX_LINE_STEPS)
        return _StepBracket(jnp.where(done, length, guess), low, high, steps + 1, done)

    one = jnp.ones_like(descent)
    start = _StepBracket(one, 0 * one, jnp.inf * one, jnp.int32(0), ~(descent > 0))
    return lax.while_loop(lambda bracket: ~bracket.done, refine, start).length


def _reweighted(
    problem: Problem,
    loss: Loss,
    point: LossPoint,
    state: _AdditiveNewtonState,
    control: Control | None,
) -> _AdditiveNewtonState:
    """The state with the curvatures and cross products of this point."""
    design = problem.design
    if loss.piecewise_quadratic:  # Only a row that has changed sides has a new curvature.
        curvature = loss.curvature(*point) * problem.weight
        products = state.products.updated(design, curvature - state.curvature)
    else:
        damped = loss.curvature(*point) + state.damping * loss.curvature_bound(*point)
        curvature = damped * problem.weight

        def afresh() -> tuple[Array, CrossProducts]:
            return curvature, CrossProducts.zeros(design).plus_rows(design, curvature)

        if control is None:
            curvature, products = afresh()
        else:
            allowed = (
                jnp.where(control.rough | state.tuning.active, _ROUGHLY_STALE, _STALE)
                * curvature.sum()
            )
            stale = abs(curvature - state.curvature).sum() > allowed
            curvature, products = lax.cond(stale, afresh, lambda: (state.curvature, state.products))
    return state._replace(curvature=curvature, products=products)


@partial(jax.jit, static_argnames=("loss", "calibrated"))
def solve(
    problem: Problem, settings: FitSettings, *, loss: Loss, calibrated: bool = True
) -> NewtonFit:
    """Minimise the loss plus penalties for one fit, choosing the settings that are None.

    Each factorisation serves one step of theta and one of the smoothing parameters. The method
    stops when those have settled and the Newton decrement is at the level of rounding.
    """
    design, penalty, y, weight = problem = problem.with_banded_field()
    eps, tau = jnp.finfo(y.dtype).eps, jnp.asarray(settings.tau)
    (location, spread), control = location_and_spread(problem), settings.control

    def lambdas_of(tuning: TuningState) -> Array:
        if settings.lambdas is None or control is not None:
            return tuning.lambdas
        return jnp.asarray(settings.lambdas)

    def initialise(state: _AdditiveNewtonState, gram: BlockMatrix) -> tuple[Array, TuningState]:
        tuning = state.tuning.with_starting_lambdas(gram, penalty, settings)
        return find_aliased(gram, design, penalty, state.aliased), tuning

    def advance(state: _AdditiveNewtonState) -> _AdditiveNewtonState:
        residual = problem.residual(state.theta)
        point = LossPoint(residual, tau, state.tuning.width)
        state = _reweighted(problem, loss, point, state, control)
        gram = state.products.gram(design)
        aliased, tuning = lax.cond(
            state.steps == 0,
            initialise,
            lambda state, _: (state.aliased, state.tuning),
            state,
            gram,
        )

        lambdas = lambdas_of(tuning)
        factor = factorise(gram, penalty, lambdas, aliased)
        score = design.transpose_times(loss.score(*point) * weight)
        score -= 2 * penalty.times(lambdas, state.theta)
        direction = factor.solve(score)
        fit_change, decrement = design.times(direction), (score * direction).sum()
        rounding = eps * residual**2 + (16 * eps * (jnp.abs(y - residual) + spread)) ** 2
        stationary = decrement <= (state.curvature * rounding).sum()
        if control is not None:
            stationary |= control.rough & (decrement <= _ROUGH_DECREMENT * tuning.dispersion)
        penalty_curvature = 2 * (direction * penalty.times(lambdas, direction)).sum()
        descent = jnp.where(stationary, 0, decrement)
        length = _line_search(problem, loss, point, fit_change, descent, penalty_curvature)
        theta = state.theta + length * direction

        def tune() -> tuple[Array, BlockMatrix, TuningState]:
            inverse = factor.inverse()
            edf = edf_by_coordinate(inverse, gram)
            fit = CurrentFit(theta, residual - length * fit_change, factor, edf, state.steps)
            updated = marginal_likelihood.update(problem, loss, settings, tuning, fit, calibrated)
            return edf, inverse, choose(tuning.active, updated, tuning)

        edf, inverse, tuned = lax.cond(
            tuning.active | stationary, tune, lambda: (state.edf, state.inverse, tuning)
        )
        damping = state.damping * jnp.where(length < 0.5, _DAMPING_RISE, _DAMPING_FALL)
        return state._replace(
            theta=theta,
            aliased=aliased,
            edf=edf,
            inverse=inverse,
            tuning=tuned,
            damping=jnp.clip(damping, _LEAST_DAMPING, 1),
            steps=state.steps + 1,
            converged=stationary & ~tuned.active,
        )

    def unfinished(state: _AdditiveNewtonState) -> Array:
        return ~state.converged & (state.steps < _MAX_STEPS) & ~jnp.isnan(state.theta[0])

    zero = jnp.zeros(design.shape.size, y.dtype)
    start = _AdditiveNewtonState(
        theta=zero.at[0].set(location),
        curvature=jnp.zeros_like(y),
        products=CrossProducts.zeros(design),
        aliased=zero > 0,
        edf=zero,
        inverse=BlockMatrix.zeros(design.shape, y),
        tuning=TuningState.first(penalty, loss, settings, spread),
        damping=jnp.full_like(spread, _FIRST_DAMPING),
        steps=jnp.int32(0),
        converged=jnp.array(False),
    )
    if control is not None:
        damping = jnp.full_like(spread, _FIRST_DAMPING * _DAMPING_FALL)
        start = start._replace(
            theta=jnp.asarray(control.theta), aliased=jnp.asarray(control.aliased), damping=damping
        )
    end = lax.while_loop(unfinished, advance, start)
    theta = jnp.where(end.aliased, 0, end.theta)

    def leverages() -> Array:
        """From the rows' mean curvature, since a row's own says only how near the curve it fell.

        A row that alone decides its fit, as a factor's only one of its level does, has 1.
        """
        influence = quadratic_forms(design, end.inverse)
        typical = influence * weight * end.curvature.sum() / weight.sum()
        return jnp.where(influence * end.curvature > _ALONE, 1, typical)

    leverage = jnp.zeros_like(y)
    if control is not None:
        leverage = lax.cond(control.wants_leverages, leverages, lambda: jnp.zeros_like(y))
    return NewtonFit(
        theta=theta,
        lambdas=lambdas_of(end.tuning),
        width=loss.kinked * (end.tuning.width if settings.width is None else settings.width),
        edf=end.edf,
        aliased=end.aliased,
        converged=end.converged,
        log_ratio=(end.tuning.logs - end.tuning.origin)[:-1],
        dispersion=end.tuning.dispersion,
        leverage=leverage,
        fitted=design.times(theta),
    )
