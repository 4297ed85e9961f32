"""Updates of an additive predictor's smoothing variances, for any likelihood.

The coordinates theta have the normal prior whose precision is sum_j K_j / variance_j, and each
variance has an inverse gamma prior.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln

from jqr.core.arrays import choose, matmul
from jqr.linalg.design import IN_RANGE
from jqr.linalg.penalty import Penalty

VAGUE = 1e-3  # The usual vague inverse gamma shape.
# The default prior of a variance fades out at this share of the variance below which the term's
# penalised part is all but gone. Letting it go lower would only slow the chain.
_NEGLIGIBLE_SHARE = 0.05
_LONGEST_PROPOSAL = 3.0  # For a log variance, whose posterior can span several units.
_FULL_PROPOSAL_SIZE = 25  # A term with more coordinates gets shorter proposals, as 1 / sqrt(size).
_SERIES_TERMS = 14  # Of a matrix exponential: enough for proposals of that length.


class VariancePrior(NamedTuple):
    """The inverse gamma priors. The shape is one for all, or one for each as the rates are."""

    shape: Array
    rates: Array


class Coefficients(NamedTuple):
    """A predictor's coordinates, and a variance for each of its penalties."""

    theta: Array
    variances: Array


class Approximation(NamedTuple):
    """What guides the joint moves. It changes how fast a chain mixes, and not its target.

    Attributes:
        information: (coordinates,). Roughly the diagonal of the data's information.
        mode: Roughly the posterior mode.
    """

    information: Array
    mode: Coefficients


def default_rates(penalty: Penalty, information: Array, scale: Array | float = 1.0) -> Array:
    """The rates of the vague priors, if the data's information is `information` / `scale`."""
    ratios = jnp.where(penalty.diagonals > 0, penalty.diagonals / information[None], jnp.inf)
    return _NEGLIGIBLE_SHARE * jnp.nan_to_num(scale * ratios.min(1), posinf=1.0)


def dispersed(key: Array, variances: Array) -> Array:
    """A start for one chain. Chains start apart, or their agreement would show nothing."""
    return variances * jnp.exp(jax.random.normal(key, variances.shape, variances.dtype))


def _conditional_rates(penalty: Penalty, prior: VariancePrior, theta: Array) -> Array:
    return prior.rates + matmul(penalty.each_times(theta), theta) / 2


def _log_prior(penalty: Penalty, prior: VariancePrior, state: Coefficients) -> Array:
    """The log prior density of theta and the log variances, up to a constant."""
    rates = _conditional_rates(penalty, prior, state.theta)
    each = prior.shape * jnp.log(state.variances) + rates / state.variances
    return penalty.log_determinant(1 / state.variances) / 2 - each.sum()


def _gamma_variates(key: Array, shapes: Array) -> Array:
    return jax.random.gamma(key, shapes, dtype=shapes.dtype)


def draw_variances(
    key: Array,
    penalty: Penalty,
    prior: VariancePrior,
    state: Coefficients,
    gamma: Callable[[Array, Array], Array] = _gamma_variates,
) -> Array:
    """Conjugate inverse gamma draws. `gamma` draws from Gamma(shape, 1), given a key and shapes.

    The variances of a surface share a determinant, so theirs are Metropolis-Hastings proposals.
    """
    draw_key, accept_key = jax.random.split(key)
    rates = _conditional_rates(penalty, prior, state.theta)

    def shapes(variances: Array) -> Array:
        return prior.shape + penalty.shares(1 / variances).sum(1) / 2

    def log_target_over_proposal(new: Array, old: Array) -> Array:
        shape = shapes(old)
        proposal = shape * jnp.log(rates / new) - gammaln(shape) - rates / new
        return _log_prior(penalty, prior, Coefficients(state.theta, new)) - proposal.sum()

    drawn = rates / gamma(draw_key, shapes(state.variances))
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
    entries = jnp.where(value == 0, 0, logs[row] * value / penalty.diagonals[owner, row])

    def horner_step(done: Array, total: Array) -> Array:
        products = entries * total[column] / (_SERIES_TERMS - done).astype(theta.dtype)
        return (half * theta).at[row].add(products, **IN_RANGE)

    terms = jnp.where(entries.any(), _SERIES_TERMS, 0)  # A is 0 unless the field's variance moves.
    return half * lax.fori_loop(0, terms, horner_step, half * theta)


class _MetropolisState(NamedTuple):
    draw: Coefficients
    mode: Array  # Roughly that of theta, at the draw's variances.
    log_density: Array


def move_jointly(
    key: Array,
    penalty: Penalty,
    prior: VariancePrior,
    state: Coefficients,
    log_likelihood: Callable[[Array], Array],
    guide: Approximation,
    proposals: int,
) -> Coefficients:
    """Metropolis moves of each variance together with theta, in a partially non-centred form.

    Given the coordinates that it keeps small, a variance can hardly move, so the conjugate draw
    alone is slow. Here they follow their conditional mode, and their distance from it follows their
    conditional standard deviation. Compare the interweaving of Yu and Meng (2011).

    Each variance gets so many `proposals`, and each of those evaluates `log_likelihood` at a theta.
    """
    dtype = state.theta.dtype

    def log_precision(variances: Array) -> Array:
        total = guide.information + matmul(1 / variances, penalty.diagonals)
        return jnp.log(jnp.where(penalty.unpenalised, 1, total))

    def conditional_mode(variances: Array) -> Array:
        logs = log_precision(guide.mode.variances) - log_precision(variances)
        logs = jnp.clip(logs, -2 * _LONGEST_PROPOSAL, _LONGEST_PROPOSAL)
        return _rescaled(penalty, guide.mode.theta, logs)

    def log_density(draw: Coefficients) -> Array:
        return _log_prior(penalty, prior, draw) + log_likelihood(draw.theta)

    def move(old: _MetropolisState, drawn: tuple[Array, Array]) -> tuple[_MetropolisState, None]:
        step, log_uniform = drawn
        variances = old.draw.variances * jnp.exp(step)
        logs = (log_precision(old.draw.variances) - log_precision(variances)) / 2
        mode = conditional_mode(variances)
        theta = mode + _rescaled(penalty, old.draw.theta - old.mode, logs)
        draw = Coefficients(theta, variances)
        new = _MetropolisState(draw, mode, log_density(draw))
        return choose(new.log_density - old.log_density + logs.sum() > log_uniform, new, old), None

    step_key, accept_key = jax.random.split(key)
    moves, sizes = proposals * len(state.variances), (penalty.diagonals > 0).sum(1, dtype=dtype)
    longest = _LONGEST_PROPOSAL * jnp.minimum(1, _FULL_PROPOSAL_SIZE**0.5 / jnp.sqrt(sizes))
    steps = jnp.tile(jnp.diag(longest), (proposals, 1))
    steps *= jax.random.uniform(step_key, (moves, 1), dtype, -1)
    log_uniforms = -jax.random.exponential(accept_key, (moves,), dtype)
    start = _MetropolisState(state, conditional_mode(state.variances), log_density(state))
    return lax.scan(move, start, (steps, log_uniforms))[0].draw
