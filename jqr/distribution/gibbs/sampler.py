"""One sweep of the sampler for y = z' beta + exp(z' gamma) error, with errors from a mixture.

A row's weight is the power of its likelihood. The intercepts of beta and gamma are held, since the
mixture's own location and spread do their work. Only the mixture's update uses latent labels: the
others use its density, so narrow components do not tie the predictors down.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqr.additive.gibbs.variances import (
    Approximation,
    Coefficients,
    VariancePrior,
    draw_variances,
    move_jointly,
)
from jqr.additive.problem import Problem
from jqr.core.arrays import choose, matmul
from jqr.distribution.gibbs import hamiltonian, mixture
from jqr.distribution.gibbs.gamma import gamma_variates
from jqr.distribution.gibbs.mixture import COMPONENTS, Mixture
from jqr.linalg.blocks import BlockMatrix
from jqr.linalg.cholesky import factorise
from jqr.linalg.penalty import Penalty

# No constant here changes the posterior, only how fast chains mix.
_ROUNDS = 3  # Of the mixture's update in a sweep. It is what limits the outer quantiles.
_FIRST_ROUNDS = 50  # The first sweep fits the mixture, before its start can mislead the rest.
_PROPOSALS = 1  # For each variance in a sweep. Each costs an evaluation of the likelihood.
_ACCEPTANCE = 0.8  # What the warm-up aims for. It is above the optimum, since it then stops tuning.
_FORGETTING = 0.6  # Sweep t of the warm-up moves the tuning by t to minus this power.
_ANGLES = 1e-3, np.pi / 2  # The least of use, and that which makes one step a whole trajectory.


class Predictor(NamedTuple):
    """A predictor's prior, and what guides its proposals.

    Attributes:
        penalty: It has no entries for held coordinates.
        prior: That of its variances.
        held: (coordinates,). Those held at 0.
        gram: Roughly the data's information, if each row's error has information 1. Its first
            coordinate is the mixture's shift or stretch, in the intercept's place.
        mode: Roughly the posterior mode.
    """

    penalty: Penalty
    prior: VariancePrior
    held: Array
    gram: BlockMatrix
    mode: Coefficients


class Posterior(NamedTuple):
    """The two predictors, and the number of sweeps for which the proposals are tuned."""

    predictors: tuple[Predictor, Predictor]
    warmup: Array


class Tuning(NamedTuple):
    """The leapfrog's angle, and one error's Fisher information on its location and log scale."""

    log_angle: Array
    information: Array


class MixtureState(NamedTuple):
    """One draw, in standard units.

    Attributes:
        predictors: The location and the log scale.
        mixture: The errors' law.
        tuning: It is constant after the warm-up.
        sweeps: How many have been made.
        acceptance: (2,). That of the last sweep's trajectory, and of its updates of the mixture.
    """

    predictors: tuple[Coefficients, Coefficients]
    mixture: Mixture
    tuning: Tuning
    sweeps: Array
    acceptance: Array


def residuals(problem: Problem, location: Array) -> Array:
    """y - Z beta. It is 0 in rows without weight, whose covariates could be anything."""
    return jnp.where(problem.weight > 0, problem.residual(location), 0)


def log_scales(problem: Problem, log_scale: Array) -> Array:
    """Z gamma, likewise."""
    return jnp.where(problem.weight > 0, problem.design.times(log_scale), 0)


def error_information(problem: Problem, law: Mixture, errors: Array) -> Array:
    """(2,). The mean squared scores of the errors' location and log scale."""
    _, score = law.log_density_and_score(errors)
    return problem.mean(jnp.stack([score, 1 + score * errors]) ** 2)


def _log_likelihood(problem: Problem, law: Mixture, errors: Array, log_scale: Array) -> Array:
    """Up to a constant. It has derivatives in the errors and their log scales only."""
    fixed = lax.stop_gradient(errors)
    log_density, score = law.log_density_and_score(fixed)
    return matmul(log_density + score * (errors - fixed) - log_scale, problem.weight)


def _move_coefficients(
    key: Array, problem: Problem, posterior: Posterior, state: MixtureState
) -> tuple[MixtureState, Array]:
    """A Hamiltonian move of beta and gamma, and its chance of acceptance.

    The first coordinates of the two blocks shift and stretch the mixture. Without that, whatever
    competes with an intercept, such as the mean of a random effect, would mix badly.
    """
    law, centre = state.mixture, state.mixture.centre
    pairs = list(zip(posterior.predictors, state.predictors, strict=True))

    def thetas(position: hamiltonian.Blocks) -> list[Array]:
        blocks = zip(position, state.predictors, strict=True)
        return [block.at[0].set(own.theta[0]) for block, own in blocks]

    def log_density(position: hamiltonian.Blocks) -> Array:
        (shift, log_stretch), (beta, gamma) = (block[0] for block in position), thetas(position)
        log_scale = log_scales(problem, gamma)
        errors = residuals(problem, beta) * jnp.exp(-log_scale)
        errors = centre + (errors - centre - shift) * jnp.exp(-log_stretch)
        total = _log_likelihood(problem, law, errors, log_scale + log_stretch)
        # The Jacobian is that of the means' distances from their centre.
        total += law.moved(shift, log_stretch).log_prior() + (COMPONENTS - 1) * log_stretch
        for (predictor, own), theta in zip(pairs, (beta, gamma), strict=True):
            total -= (theta * predictor.penalty.times(1 / own.variances, theta)).sum() / 2
        return total

    def mass(predictor: Predictor, own: Coefficients, information: Array) -> hamiltonian.Mass:
        gram = jax.tree.map(lambda part: information * part, predictor.gram)
        factor = factorise(gram, predictor.penalty, 0.5 / own.variances, predictor.held)
        return hamiltonian.Mass(factor, predictor.held)

    masses = [mass(*pair, own) for pair, own in zip(pairs, state.tuning.information, strict=True)]
    start = tuple(own.theta.at[0].set(0) for own in state.predictors)
    end, chance = hamiltonian.move(key, log_density, masses, start, jnp.exp(state.tuning.log_angle))
    location, log_scale = (
        own._replace(theta=theta) for own, theta in zip(state.predictors, thetas(end), strict=True)
    )
    law = law.moved(end[0][0], end[1][0])
    return state._replace(predictors=(location, log_scale), mixture=law), chance


def _update_variances(
    key: Array, problem: Problem, posterior: Posterior, state: MixtureState
) -> MixtureState:
    """Draw each predictor's variances, and then move them together with its coordinates."""
    keys = jax.random.split(key, (2, 2))

    def log_likelihood(residual: Array, log_scale: Array) -> Array:
        log_density = state.mixture.log_density(residual * jnp.exp(-log_scale))
        return matmul(log_density - log_scale, problem.weight)

    def updated(which: int, of_theta: Callable[[Array], Array]) -> Coefficients:
        (penalty, prior, _, gram, mode), own = posterior.predictors[which], state.predictors[which]
        if not len(own.variances):
            return own
        drawn = draw_variances(keys[which, 0], penalty, prior, own, gamma_variates)
        own = own._replace(variances=drawn)
        guide = Approximation(state.tuning.information[which] * gram.diagonal(), mode)
        return move_jointly(keys[which, 1], penalty, prior, own, of_theta, guide, _PROPOSALS)

    by_row = log_scales(problem, state.predictors[1].theta)
    location = updated(0, lambda beta: log_likelihood(residuals(problem, beta), by_row))
    residual = residuals(problem, location.theta)
    log_scale = updated(1, lambda gamma: log_likelihood(residual, log_scales(problem, gamma)))
    return state._replace(predictors=(location, log_scale))


def step(key: Array, problem: Problem, posterior: Posterior, state: MixtureState) -> MixtureState:
    """One sweep: the mixture, then beta and gamma, then their variances."""
    mixture_key, coefficient_key, variance_key = jax.random.split(key, 3)
    (location, log_scale), tuning = state.predictors, state.tuning
    errors = residuals(problem, location.theta) * jnp.exp(-log_scales(problem, log_scale.theta))
    rounds = jnp.where(state.sweeps == 0, _FIRST_ROUNDS, _ROUNDS)
    weight = jnp.asarray(problem.weight)
    law, accepted = mixture.update(mixture_key, state.mixture, errors, weight, rounds)

    # Robbins-Monro steps. The first sweep, whose gain is 1, is tuned even without a warm-up.
    gain = (state.sweeps + 1).astype(errors.dtype) ** -_FORGETTING
    tunes = state.sweeps < jnp.maximum(posterior.warmup, 1)
    observed = lax.cond(
        tunes, lambda: error_information(problem, law, errors), lambda: tuning.information
    )
    tuning = tuning._replace(
        information=tuning.information + gain * (observed - tuning.information)
    )
    state = state._replace(mixture=law, tuning=tuning)
    state, chance = _move_coefficients(coefficient_key, problem, posterior, state)
    log_angle = jnp.clip(
        tuning.log_angle + gain * (chance - _ACCEPTANCE), *np.log(_ANGLES).tolist()
    )
    return _update_variances(variance_key, problem, posterior, state)._replace(
        tuning=choose(tunes, tuning._replace(log_angle=log_angle), tuning),
        sweeps=state.sweeps + 1,
        acceptance=jnp.stack([chance, accepted]),
    )
