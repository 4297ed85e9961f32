"""One sweep of the Gibbs sampler for asymmetric Laplace errors, written as a normal mixture.

Errors have density proportional to exp(-weight rho(r) / scale), and the coefficients have the
normal prior whose precision is sum_j K_j / variance_j. See Kozumi and Kobayashi (2011), Gibbs
sampling methods for Bayesian quantile regression.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive.gibbs.variances import (
    Approximation,
    Coefficients,
    VariancePrior,
    draw_variances,
    move_jointly,
)
from jqr.additive.problem import Problem
from jqr.core.arrays import weighted_mean
from jqr.core.losses import QUANTILE
from jqr.linalg.cholesky import factorise
from jqr.linalg.gram import gram

# Overrelaxation offsets the slowness that the mixture brings, above all at outer levels. Too much
# of it slows the variances, which are the slowest at central ones. So it is this factor times
# |1 - 2 tau|, with a floor. No constant here changes the posterior, only how fast chains mix.
_OVERRELAXATION, _LEAST_OVERRELAXATION = 0.8, 0.25
_PROPOSALS = 2  # For each variance in a sweep. Each costs a pass over the rows.


class GibbsState(NamedTuple):
    """One draw, in standard units. A solution's draws have axes (fit, chain, draw) in front."""

    theta: Array
    scale: Array
    variances: Array  # One for each penalty.


class Posterior(NamedTuple):
    """The model at one level, and two approximations that guide the proposals.

    Attributes:
        tau: The level.
        prior_shape: The shape of the inverse gamma priors of the scale and of each variance.
        scale_rate: The rate of the scale's prior, or None to hold the scale fixed.
        variance_rates: (penalties,). The rates of the variances' priors.
        aliased: (coordinates,). Those held at 0.
        information: (coordinates,). Roughly the diagonal of the data's information, at scale 1.
        mode: Roughly the posterior mode.
    """

    tau: Array
    prior_shape: Array
    scale_rate: Array | None
    variance_rates: Array
    aliased: Array
    information: Array
    mode: GibbsState


def _draw_mixing_variables(key: Array, residual: Array, k: Array, scale: Array) -> Array:
    """Each row's mixing variable, for k = tau (1 - tau).

    Its reciprocal is inverse Gaussian. This is the method of Michael, Schucany and Haas (1976),
    arranged so that a residual of zero is safe.
    """
    first, second = jax.random.uniform(key, (2, len(residual)), jnp.float32, 2.0**-24, 1)
    centre, noise = k * abs(residual), 2 * lax.erf_inv(first).astype(scale.dtype) ** 2 * k * scale
    root = centre + noise + jnp.sqrt(noise * (noise + 2 * centre))
    return jnp.where(second * (root + centre) <= root, root, centre * centre / root)


def _draw_coefficients(
    key: Array, problem: Problem, posterior: Posterior, state: GibbsState, residual: Array
) -> Array:
    """Draw the mixing variables, and then theta with the overrelaxation of Adler (1981).

    All of theta is drawn at once, since terms that compete would mix badly one at a time.
    """
    design, penalty, _, weight = problem.with_banded_field(0)
    tau, k = posterior.tau, posterior.tau * (1 - posterior.tau)
    mixing_key, noise_key = jax.random.split(key)
    row_scale = state.scale / jnp.where(weight > 0, weight, 1)
    mixing = _draw_mixing_variables(mixing_key, residual, k, row_scale)
    precision = k * weight / (2 * state.scale * mixing)
    score = design.transpose_times(precision * residual + weight * (tau - 0.5) / state.scale)
    score -= penalty.times(1 / state.variances, state.theta)
    factor = factorise(gram(design, precision), penalty, 0.5 / state.variances, posterior.aliased)
    to_mean = factor.forward(score[:, None])
    noise = jax.random.normal(noise_key, to_mean.shape, score.dtype)
    overrelaxation = jnp.maximum(_OVERRELAXATION * abs(1 - 2 * tau), _LEAST_OVERRELAXATION)
    step = (1 + overrelaxation) * to_mean + jnp.sqrt(1 - overrelaxation**2) * noise
    return jnp.where(posterior.aliased, 0, state.theta + factor.backward(step)[:, 0])


def _update_variances(
    keys: tuple[Array, Array], problem: Problem, posterior: Posterior, state: GibbsState
) -> GibbsState:
    """Draw the variances, and then move them together with theta."""
    penalty, weight, mode = problem.penalty, jnp.asarray(problem.weight), posterior.mode
    prior = VariancePrior(posterior.prior_shape, posterior.variance_rates)
    guide = Approximation(
        posterior.information / state.scale, Coefficients(mode.theta, mode.variances)
    )
    total_weight = weight.sum() / state.scale

    def log_likelihood(theta: Array) -> Array:
        risk = weighted_mean(weight, QUANTILE.value(problem.residual(theta), posterior.tau))
        return -(total_weight * risk)

    own = Coefficients(state.theta, state.variances)
    own = own._replace(variances=draw_variances(keys[0], penalty, prior, own))
    own = move_jointly(keys[1], penalty, prior, own, log_likelihood, guide, _PROPOSALS)
    return GibbsState(own.theta, state.scale, own.variances)


def step(key: Array, problem: Problem, posterior: Posterior, state: GibbsState) -> GibbsState:
    """One sweep: the scale, theta, the variances, and then both of those together."""
    scale_key, theta_key, variance_key, joint_key = jax.random.split(key, 4)
    residual = problem.residual(state.theta)
    if posterior.scale_rate is not None:  # With the mixing variables integrated out.
        total_loss = (problem.weight * QUANTILE.value(residual, posterior.tau)).sum()
        rate, shape = (
            posterior.scale_rate + total_loss,
            posterior.prior_shape + problem.weight.sum(),
        )
        state = state._replace(scale=rate / jax.random.gamma(scale_key, shape, dtype=rate.dtype))
    state = state._replace(theta=_draw_coefficients(theta_key, problem, posterior, state, residual))
    if not len(state.variances):
        return state
    return _update_variances((variance_key, joint_key), problem, posterior, state)
