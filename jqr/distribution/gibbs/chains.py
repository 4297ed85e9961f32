"""Setting up the posterior of the location and scale model, and running chains on it."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqr.additive.gibbs.engine import Gibbs
from jqr.additive.gibbs.stages import Kernel, check_size, run_chains
from jqr.additive.gibbs.variances import (
    VAGUE,
    Coefficients,
    VariancePrior,
    default_rates,
    dispersed,
)
from jqr.additive.problem import Problem
from jqr.core.arrays import matmul, pick, without_derivatives
from jqr.core.dispatch import BoolArray, FloatArray, compiled, is_traced, namespace
from jqr.distribution.gibbs import sampler
from jqr.distribution.gibbs.mixture import Mixture
from jqr.distribution.gibbs.sampler import MixtureState, Posterior, Predictor, Tuning
from jqr.linalg.blocks import BlockMatrix
from jqr.linalg.gram import gram
from jqr.linalg.penalty import Penalty

_NORMAL_INFORMATION = 1.0, 2.0  # That of a standard normal error on its location and log scale.
_FIRST_ANGLE = 0.3  # Small enough for chains to leave their starts, which are not typical draws.


class PredictorStart(NamedTuple):
    """A predictor's penalties, and the penalised fit near which chains start.

    Attributes:
        penalty: The matrices K_j.
        theta: (coordinates,). The first is the intercept, which keeps this value in every draw.
        variances: (penalties,). The prior precision of theta is sum_j K_j / variance_j.
        aliased: (coordinates,). Those held at 0.
    """

    penalty: Penalty
    theta: FloatArray
    variances: FloatArray
    aliased: BoolArray


class MixtureDraws(NamedTuple):
    """Draws in standard units. Each array has axes (chain, draw) and one more.

    Attributes:
        location, log_scale: The coordinates beta and gamma.
        location_variances, log_scale_variances: One for each penalty. A penalty that acts only on
            held coordinates keeps the variance of the start.
        weights, means, deviations: The mixture's components, in no fixed order.
    """

    location: FloatArray
    log_scale: FloatArray
    location_variances: FloatArray
    log_scale_variances: FloatArray
    weights: FloatArray
    means: FloatArray
    deviations: FloatArray


def _restricted(penalty: Penalty, held: Array) -> Penalty:
    """The penalty of the other coordinates, given that the `held` ones are 0."""
    row, column, value, _ = penalty.off_diagonal
    return penalty._replace(
        diagonals=jnp.where(held[None], 0, penalty.diagonals),
        off_diagonal=penalty.off_diagonal._replace(
            value=jnp.where(held[row] | held[column], 0, value)
        ),
        means=penalty.means._replace(weights=jnp.where(held[None], 0, penalty.means.weights)),
    )


def _is_idle(start: PredictorStart) -> BoolArray:
    """Whether each penalty acts on no coordinate that is free."""
    return ~((start.penalty.diagonals > 0) & ~start.aliased[None]).any(1)


def _predictor(
    start: PredictorStart, gram: BlockMatrix, information: float, given: VariancePrior | None
) -> Predictor:
    held = jnp.asarray(start.aliased).at[0].set(False)
    penalty, idle = _restricted(start.penalty, held), _is_idle(start)
    rates = default_rates(penalty, information * gram.diagonal())
    shape, rates = (VAGUE, rates) if given is None else given
    # An idle variance affects nothing. Drawn from a vague prior it would overflow.
    ones = jnp.ones_like(start.variances)
    prior = VariancePrior(jnp.where(idle, ones, shape), jnp.where(idle, ones, rates))
    variances = jnp.where(idle, ones, jnp.fmax(start.variances, prior.rates))
    mode = Coefficients(jnp.where(held, 0, start.theta), variances)
    return Predictor(penalty, prior, held, gram, mode)


@compiled
def prepare(
    problem: Problem,
    starts: tuple[PredictorStart, PredictorStart],
    priors: tuple[VariancePrior | None, VariancePrior | None],
    warmup: Array,
) -> tuple[Posterior, MixtureState]:
    """The posterior, and the state at the penalised fit."""
    problem, dtype = problem.with_banded_field(0), problem.y.dtype
    gamma = jnp.where(starts[1].aliased, 0, starts[1].theta)
    scale = jnp.exp(sampler.log_scales(problem, gamma))
    # A shift of the mixture moves each row by its scale.
    design = replace(problem.design, dense=jnp.asarray(problem.design.dense).at[0].set(scale))
    grams = gram(design, problem.weight / scale**2), gram(problem.design, problem.weight)
    location, log_scale = map(_predictor, starts, grams, _NORMAL_INFORMATION, priors)
    state = MixtureState(
        predictors=(location.mode, log_scale.mode),
        mixture=Mixture.covering(sampler.residuals(problem, location.mode.theta) / scale),
        tuning=Tuning(
            jnp.asarray(np.log(_FIRST_ANGLE), dtype), jnp.asarray(_NORMAL_INFORMATION, dtype)
        ),
        sweeps=jnp.zeros((), jnp.int32),
        acceptance=jnp.zeros(2, dtype),
    )
    return Posterior((location, log_scale), warmup), state


def _start(key: Array, problem: Problem, posterior: Posterior, mode: MixtureState) -> MixtureState:
    """Variances apart, and penalised coordinates spread about as the posterior spreads them.

    At their mode those are too small, and would draw their variance toward 0.
    """

    def start(keys: Array, predictor: Predictor, information: Array) -> Coefficients:
        variance_key, theta_key = keys
        (theta, variances), penalty = predictor.mode, predictor.penalty
        variances = dispersed(variance_key, variances)
        precision = information * predictor.gram.diagonal()
        precision += matmul(1 / variances, penalty.diagonals)
        noise = jax.random.normal(theta_key, theta.shape, theta.dtype) / jnp.sqrt(precision)
        return Coefficients(theta + jnp.where(penalty.unpenalised, 0, noise), variances)

    keys = jax.random.split(key, (2, 2))
    location, log_scale = map(start, keys, posterior.predictors, mode.tuning.information)
    return mode._replace(predictors=(location, log_scale))


def sample_states(
    method: Gibbs,
    problem: Problem,
    starts: tuple[PredictorStart, PredictorStart],
    unit: FloatArray | float = 1.0,
) -> MixtureState:
    """As `sample`, but the whole states, with their tuning and rates of acceptance."""
    check_size(method, 2 * problem.design.shape.size)
    problem, starts = without_derivatives((problem, starts), "Gibbs sampling")
    if is_traced(method.seed) or namespace(problem, starts, unit) is jnp:
        problem, starts = jax.tree.map(jnp.asarray, (problem, starts))
    xp, dtype = namespace(problem), problem.y.dtype

    def prior(unit: FloatArray | float) -> VariancePrior | None:
        if method.prior is None:
            return None
        shape, rate = method.prior
        return VariancePrior(xp.asarray(shape, dtype), xp.asarray(rate / unit**2, dtype))

    prepared = prepare(problem, starts, (prior(unit), prior(1.0)), xp.int32(method.warmup))
    return pick(run_chains(method, Kernel(_start, sampler.step), problem, *pick(prepared, None)), 0)


def sample(
    method: Gibbs,
    problem: Problem,
    location: PredictorStart,
    log_scale: PredictorStart,
    *,
    unit: FloatArray | float = 1.0,
) -> MixtureDraws:
    """Sample the posterior of y = z' beta + exp(z' gamma) error, with errors from a mixture.

    Args:
        method: Its `posterior` is not used. Its `prior` is that of every smoothing variance.
        problem: The data, in standard units. A weight is the power of its row's likelihood.
        location, log_scale: The penalised fit. Its errors should have about unit size.
        unit: One standard unit of y, in the units that `method.prior` has for the location.

    Returns:
        The draws: NumPy float64 for NumPy input, and otherwise JAX arrays of the problem's dtype.
    """
    states = sample_states(method, problem, (location, log_scale), unit)
    xp, (beta, gamma), law = namespace(states), states.predictors, states.mixture

    def variances(start: PredictorStart, drawn: Coefficients) -> FloatArray:
        return xp.where(_is_idle(start)[None, None], start.variances[None, None], drawn.variances)

    return MixtureDraws(
        location=beta.theta,
        log_scale=gamma.theta,
        location_variances=variances(location, beta),
        log_scale_variances=variances(log_scale, gamma),
        weights=xp.exp(law.log_weights),
        means=law.means,
        deviations=law.deviations,
    )
