"""One sweep of the Gibbs sampler for asymmetric Laplace errors, written as a normal mixture.

Errors have density proportional to exp(-weight rho(r) / scale), and the coefficients have the
normal prior whose precision is sum_j K_j / variance_j. See Kozumi and Kobayashi (2011), Gibbs
sampling methods for Bayesian quantile regression.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln

from jqr.additive.problem import Problem
from jqr.core.arrays import choose, matmul, weighted_mean
from jqr.core.losses import QUANTILE
from jqr.linalg.cholesky import factorise
from jqr.linalg.design import IN_RANGE
from jqr.linalg.gram import gram
from jqr.linalg.penalty import Penalty

# Overrelaxation offsets the slowness that the mixture brings, above all at outer levels. Too much
# of it slows the variances, which are the slowest at central ones. So it is this factor times
# |1 - 2 tau|, with a floor. No constant here changes the posterior, only how fast chains mix.
_OVERRELAXATION, _LEAST_OVERRELAXATION = 0.8, 0.25
_LONGEST_PROPOSAL = 3.0  # For a log variance, whose posterior can span several units.
_FULL_PROPOSAL_SIZE = 25  # A term with more coordinates gets shorter proposals, as 1 / sqrt(size).
_PROPOSALS = 2  # For each variance in a sweep. Each costs a pass over the rows.
_SERIES_TERMS = 14  # Of a matrix exponential: enough for proposals of that length.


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


def _conditional_rates(penalty: Penalty, posterior: Posterior, theta: Array) -> Array:
    return posterior.variance_rates + matmul(penalty.each_times(theta), theta) / 2


def _log_prior(penalty: Penalty, posterior: Posterior, theta: Array, variances: Array) -> Array:
    """The log prior density of theta and the log variances, up to a constant."""
    rates = _conditional_rates(penalty, posterior, theta)
    each = posterior.prior_shape * jnp.log(variances) + rates / variances
    return penalty.log_determinant(1 / variances) / 2 - each.sum()


def _draw_variances(key: Array, penalty: Penalty, posterior: Posterior, state: GibbsState) -> Array:
    """Conjugate inverse gamma draws.

    The variances of a surface share a determinant, so theirs are Metropolis-Hastings proposals.
    """
    draw_key, accept_key = jax.random.split(key)
    rates = _conditional_rates(penalty, posterior, state.theta)

    def shapes(variances: Array) -> Array:
        return posterior.prior_shape + penalty.shares(1 / variances).sum(1) / 2

    def log_target_over_proposal(new: Array, old: Array) -> Array:
        shape = shapes(old)
        proposal = shape * jnp.log(rates / new) - gammaln(shape) - rates / new
        return _log_prior(penalty, posterior, state.theta, new) - proposal.sum()

    drawn = rates / jax.random.gamma(draw_key, shapes(state.variances), dtype=rates.dtype)
    acts = penalty.diagonals > 0
    overlaps = (acts & (acts.sum(0, keepdims=True) > 1)).any(1)
    kept = jnp.where(overlaps, state.variances, drawn)
    log_ratio = log_target_over_proposal(drawn, kept) - log_target_over_proposal(kept, drawn)
    log_uniform = -jax.random.exponential(accept_key, dtype=rates.dtype)
    return jnp.where(log_ratio > log_uniform, drawn, kept)


def _rescaled(penalty: Penalty, theta: Array, logs: Array) -> Array:
    """theta times exp(logs), except for a field's smooth part, which the data determine.

    The map is D exp(A) D, for D = diag(exp(logs / 2)) and a matrix A of the field's off-diagonal
    entries. A has trace 0, so the Jacobian is exp(sum logs), and the opposite `logs` undo the map.
    """
    row, column, value, owner = penalty.off_diagonal
    if not len(value):
        return theta * jnp.exp(logs)
    half = jnp.exp(logs / 2)
    entries = logs[row] * value / penalty.diagonals[owner, row]

    def horner_step(done: Array, total: Array) -> Array:
        products = entries * total[column] / (_SERIES_TERMS - done).astype(theta.dtype)
        return (half * theta).at[row].add(products, **IN_RANGE)

    terms = jnp.where(entries.any(), _SERIES_TERMS, 0)  # A is 0 unless the field's variance moves.
    return half * lax.fori_loop(0, terms, horner_step, half * theta)


class _MetropolisState(NamedTuple):
    draw: GibbsState
    mode: Array  # Roughly that of theta, at the draw's variances.
    log_density: Array


def _move_jointly(
    key: Array, problem: Problem, posterior: Posterior, state: GibbsState
) -> GibbsState:
    """Metropolis moves of each variance together with theta, in a partially non-centred form.

    Given the coordinates that it keeps small, a variance can hardly move, so the conjugate draw
    alone is slow. Here they follow their conditional mode, and their distance from it follows their
    conditional standard deviation. Compare the interweaving of Yu and Meng (2011).
    """
    penalty, weight, dtype = problem.penalty, jnp.asarray(problem.weight), problem.y.dtype
    total_weight, information = weight.sum() / state.scale, posterior.information / state.scale

    def log_precision(variances: Array) -> Array:
        total = information + matmul(1 / variances, penalty.diagonals)
        return jnp.log(jnp.where(penalty.unpenalised, 1, total))

    def conditional_mode(variances: Array) -> Array:
        logs = log_precision(posterior.mode.variances) - log_precision(variances)
        logs = jnp.clip(logs, -2 * _LONGEST_PROPOSAL, _LONGEST_PROPOSAL)
        return _rescaled(penalty, posterior.mode.theta, logs)

    def log_density(draw: GibbsState) -> Array:
        risk = weighted_mean(weight, QUANTILE.value(problem.residual(draw.theta), posterior.tau))
        return _log_prior(penalty, posterior, draw.theta, draw.variances) - total_weight * risk

    def move(old: _MetropolisState, drawn: tuple[Array, Array]) -> tuple[_MetropolisState, None]:
        step, log_uniform = drawn
        variances = old.draw.variances * jnp.exp(step)
        logs = (log_precision(old.draw.variances) - log_precision(variances)) / 2
        mode = conditional_mode(variances)
        theta = mode + _rescaled(penalty, old.draw.theta - old.mode, logs)
        draw = GibbsState(theta, state.scale, variances)
        new = _MetropolisState(draw, mode, log_density(draw))
        return choose(new.log_density - old.log_density + logs.sum() > log_uniform, new, old), None

    step_key, accept_key = jax.random.split(key)
    moves, sizes = _PROPOSALS * len(state.variances), (penalty.diagonals > 0).sum(1, dtype=dtype)
    longest = _LONGEST_PROPOSAL * jnp.minimum(1, _FULL_PROPOSAL_SIZE**0.5 / jnp.sqrt(sizes))
    steps = jnp.tile(jnp.diag(longest), (_PROPOSALS, 1))
    steps *= jax.random.uniform(step_key, (moves, 1), dtype, -1)
    log_uniforms = -jax.random.exponential(accept_key, (moves,), dtype)
    start = _MetropolisState(state, conditional_mode(state.variances), log_density(state))
    return lax.scan(move, start, (steps, log_uniforms))[0].draw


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
    variances = _draw_variances(variance_key, problem.penalty, posterior, state)
    return _move_jointly(joint_key, problem, posterior, state._replace(variances=variances))
