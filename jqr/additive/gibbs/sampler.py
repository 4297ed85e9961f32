"""One sweep of the Gibbs sampler for asymmetric Laplace errors, written as a normal mixture.

Errors have density proportional to exp(-weight rho(r) / scale), and the coefficients have the
normal prior whose precision is sum_j K_j / variance_j.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln

from jqr.core.arrays import choose, matmul, weighted_mean
from jqr.core.losses import QUANTILE
from jqr.io.model_file import storable
from jqr.linalg.cholesky import factorise
from jqr.linalg.design import IN_RANGE, Penalty, Problem
from jqr.linalg.gram import gram

_STRIDE, _PASSES = 3.0, 2  # The longest proposal for a log variance, and how many each gets.
_SERIES = 14  # Terms of an exponential, which are enough for such strides.


@storable
class Draw(NamedTuple):
    theta: Array
    scale: Array
    variances: Array


class Posterior(NamedTuple):
    """A level's model. Its scale and variances have inverse gamma priors of one `shape`."""

    tau: Array
    shape: Array
    scale_rate: Array | None  # None holds the scale fixed.
    rates: Array
    dropped: Array
    information: Array  # Roughly what the data tell of each coordinate, were the scale 1.
    centre: Draw  # Roughly where the posterior lies. Neither of these two changes it.


def _mixing(key: Array, residual: Array, k: Array, scale: Array) -> Array:
    """Each row's mixing variable. Its reciprocal is inverse Gaussian; a zero residual is safe."""
    first, second = jax.random.uniform(key, (2, len(residual)), jnp.float32, 2.0**-24, 1)
    near, noise = k * abs(residual), 2 * lax.erf_inv(first).astype(scale.dtype) ** 2 * k * scale
    root = near + noise + jnp.sqrt(noise * (noise + 2 * near))
    return jnp.where(second * (root + near) <= root, root, near * near / root)


def _coefficients(
    key: Array, problem: Problem, model: Posterior, state: Draw, residual: Array
) -> Array:
    """All coefficients at once, since terms that compete would mix badly one at a time."""
    design, penalty, _, weight = problem.chained(0)
    k = model.tau * (1 - model.tau)
    rows_key, noise_key = jax.random.split(key)
    own = state.scale / jnp.where(weight > 0, weight, 1)
    precision = weight * k / (2 * state.scale * _mixing(rows_key, residual, k, own))
    score = design.collect(precision * residual + weight * (model.tau - 0.5) / state.scale)
    score -= penalty.times(1 / state.variances, state.theta)
    factor = factorise(gram(design, precision), penalty, 0.5 / state.variances, model.dropped)
    toward = factor.forward(score[:, None])
    noise = jax.random.normal(noise_key, toward.shape, score.dtype)
    # Adler's overrelaxation offsets the slowness that the mixture brings, above all at outer
    # levels. Too much of it slows the variances, which are the slowest at central ones.
    overshoot = jnp.maximum(0.8 * abs(1 - 2 * model.tau), 0.25)
    step = (1 + overshoot) * toward + jnp.sqrt(1 - overshoot**2) * noise
    return jnp.where(model.dropped, 0, state.theta + factor.backward(step)[:, 0])


def _log_prior(penalty: Penalty, model: Posterior, theta: Array, variances: Array) -> Array:
    """Of theta and the log variances."""
    rates = model.rates + matmul(penalty.each(theta), theta) / 2
    own = model.shape * jnp.log(variances) + rates / variances
    return penalty.log_determinant(1 / variances) / 2 - own.sum()


def _variances(key: Array, penalty: Penalty, model: Posterior, state: Draw) -> Array:
    """Conjugate draws. Those of a surface share a determinant, and so are only proposals."""
    draw_key, accept_key = jax.random.split(key)
    rates = model.rates + matmul(penalty.each(state.theta), state.theta) / 2

    def shapes(variances: Array) -> Array:
        return model.shape + penalty.shares(1 / variances).sum(1) / 2

    def odds(new: Array, old: Array) -> Array:
        shape = shapes(old)
        proposal = shape * jnp.log(rates / new) - gammaln(shape) - rates / new
        return _log_prior(penalty, model, state.theta, new) - proposal.sum()

    drawn = rates / jax.random.gamma(draw_key, shapes(state.variances), dtype=rates.dtype)
    acts = penalty.diagonals > 0
    shared = (acts & (acts.sum(0, keepdims=True) > 1)).any(1)
    kept = jnp.where(shared, state.variances, drawn)
    threshold = -jax.random.exponential(accept_key, dtype=rates.dtype)
    return jnp.where(odds(drawn, kept) - odds(kept, drawn) > threshold, drawn, kept)


def _stretched(penalty: Penalty, theta: Array, logs: Array) -> Array:
    """theta times exp(logs), where a field's smooth part, which the data hold, stays behind.

    The links' share is the exponential of a matrix of trace 0, between two halves of the rest. So
    the Jacobian is exp(sum logs), and the opposite `logs` undo the move.
    """
    row, column, value, owner = penalty.links
    if not len(value):
        return theta * jnp.exp(logs)
    half = jnp.exp(logs / 2)
    pulls = logs[row] * value / penalty.diagonals[owner, row]

    def nest(power: Array, total: Array) -> Array:
        linked = pulls * total[column] / (_SERIES - power).astype(theta.dtype)
        return (half * theta).at[row].add(linked, **IN_RANGE)

    terms = jnp.where(pulls.any(), _SERIES, 0)  # Only a field's own moves need any.
    return half * lax.fori_loop(0, terms, nest, half * theta)


class _Weave(NamedTuple):
    draw: Draw
    mode: Array  # Roughly that of theta, at the draw's variances.
    log_density: Array


def _interweave(key: Array, problem: Problem, model: Posterior, state: Draw) -> Draw:
    """Move each variance together with the coordinates that it, and not the data, keeps small.

    Given those coordinates a variance can hardly move, so the conjugate draw alone is slow. Here
    they follow their mode, and their distance from it follows their spread.
    """
    design, penalty, y, weight = problem
    mass, data = weight.sum() / state.scale, model.information / state.scale

    def log_precision(variances: Array) -> Array:
        total = data + matmul(1 / variances, penalty.diagonals)
        return jnp.log(jnp.where(penalty.free, 1, total))

    def mode(variances: Array) -> Array:
        logs = log_precision(model.centre.variances) - log_precision(variances)
        return _stretched(penalty, model.centre.theta, jnp.clip(logs, -2 * _STRIDE, _STRIDE))

    def log_density(draw: Draw) -> Array:
        spent = weighted_mean(weight, QUANTILE.value(y - design.times(draw.theta), model.tau))
        return _log_prior(penalty, model, draw.theta, draw.variances) - mass * spent

    def move(old: _Weave, drawn: tuple[Array, Array]) -> tuple[_Weave, None]:
        step, threshold = drawn
        variances = old.draw.variances * jnp.exp(step)
        logs = (log_precision(old.draw.variances) - log_precision(variances)) / 2
        middle = mode(variances)
        theta = middle + _stretched(penalty, old.draw.theta - old.mode, logs)
        draw = Draw(theta, state.scale, variances)
        new = _Weave(draw, middle, log_density(draw))
        return choose(new.log_density - old.log_density + logs.sum() > threshold, new, old), None

    step_key, accept_key = jax.random.split(key)
    moves, sizes = _PASSES * len(state.variances), (penalty.diagonals > 0).sum(1, dtype=y.dtype)
    strides = jnp.tile(jnp.diag(_STRIDE * jnp.minimum(1, 5 / jnp.sqrt(sizes))), (_PASSES, 1))
    steps = strides * jax.random.uniform(step_key, (moves, 1), y.dtype, -1)
    thresholds = -jax.random.exponential(accept_key, (moves,), y.dtype)
    start = _Weave(state, mode(state.variances), log_density(state))
    return lax.scan(move, start, (steps, thresholds))[0].draw


def step(key: Array, problem: Problem, model: Posterior, state: Draw) -> Draw:
    scale_key, theta_key, variance_key, weave_key = jax.random.split(key, 4)
    residual = problem.y - problem.design.times(state.theta)
    if model.scale_rate is not None:  # With the mixing variables integrated out.
        rate = model.scale_rate + (problem.weight * QUANTILE.value(residual, model.tau)).sum()
        shape = model.shape + problem.weight.sum()
        state = state._replace(scale=rate / jax.random.gamma(scale_key, shape, dtype=rate.dtype))
    state = state._replace(theta=_coefficients(theta_key, problem, model, state, residual))
    if not len(state.variances):
        return state
    state = state._replace(variances=_variances(variance_key, problem.penalty, model, state))
    return _interweave(weave_key, problem, model, state)
