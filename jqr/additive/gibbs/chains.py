"""Setting up a level's posterior, and running chains on it."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive.gibbs import sampler
from jqr.additive.gibbs.sampler import GibbsState, Posterior
from jqr.additive.newton import solver
from jqr.additive.newton.marginal_likelihood import FitSettings, LossPoint, estimate_noise
from jqr.additive.problem import Problem
from jqr.additive.task import Task
from jqr.core.arrays import choose
from jqr.core.dispatch import FloatArray, IntArray
from jqr.core.losses import QUANTILE
from jqr.linalg.gram import gram

_VAGUE = 1e-3  # The usual vague inverse gamma shape, and its rate relative to the scale.
# The default prior of a variance fades out at this share of the variance below which the term's
# penalised part is all but gone. Letting it go lower would only slow the chain.
_NEGLIGIBLE_SHARE = 0.05


class InverseGammaPriors(NamedTuple):
    """The priors of the scale and the variances, in standard units."""

    shape: FloatArray
    scale_rate: FloatArray
    variance_rate: FloatArray


@partial(jax.jit, static_argnames=("sample_scale",))
def prepare(
    problem: Problem, priors: InverseGammaPriors | None, tau: Array, *, sample_scale: bool
) -> tuple[Posterior, Array]:
    """A level's posterior, and the edf of each coordinate. Both come from the penalised fit."""
    penalty = problem.penalty
    pilot = solver.solve(problem, FitSettings(tau, None, None), loss=QUANTILE)
    point = LossPoint(problem.residual(pilot.theta), tau, pilot.width)
    density = estimate_noise(problem, QUANTILE, point, pilot.edf.sum()).curvature
    scale = tau * (1 - tau) / density
    information = density * gram(problem.with_banded_field(0).design, problem.weight).diagonal()
    ratios = jnp.where(penalty.diagonals > 0, penalty.diagonals / information[None], jnp.inf)
    negligible = jnp.nan_to_num(scale * ratios.min(1), posinf=1.0)
    if priors is None:
        shape = jnp.full_like(tau, _VAGUE)
        priors = InverseGammaPriors(shape, _VAGUE * scale, _NEGLIGIBLE_SHARE * negligible)
    rates = jnp.broadcast_to(priors.variance_rate, negligible.shape)
    posterior = Posterior(
        tau=tau,
        prior_shape=jnp.asarray(priors.shape),
        scale_rate=jnp.asarray(priors.scale_rate) if sample_scale else None,
        variance_rates=rates,
        aliased=pilot.aliased,
        information=information,
        mode=GibbsState(pilot.theta, scale, jnp.maximum(scale / (2 * pilot.lambdas), rates)),
    )
    return posterior, pilot.edf


def _dispersed(key: Array, mode: GibbsState) -> GibbsState:
    """A start for one chain. Chains start apart, or their agreement would show nothing."""
    noise = jax.random.normal(key, mode.variances.shape, mode.variances.dtype)
    return mode._replace(variances=mode.variances * jnp.exp(noise))


class MarkovChain(NamedTuple):
    """A chain's target, its last state, and its number among the chains of its level."""

    posterior: Posterior
    state: GibbsState
    number: IntArray


@partial(jax.jit, static_argnames=("sweeps",))
def advance(
    problem: Problem, seed: Array, done: Array, chain: MarkovChain, *, sweeps: int
) -> GibbsState:
    """The next `sweeps` states of a chain that has had `done`, on a new first axis.

    Each sweep's key comes from its number, so the draws do not depend on how they are divided up.
    """
    chain_key = jax.random.fold_in(jax.random.wrap_key_data(seed), chain.number)
    start_key, key = jax.random.split(chain_key)
    state = choose(done == 0, _dispersed(start_key, chain.state), chain.state)

    def sweep(state: GibbsState, number: Array) -> tuple[GibbsState, GibbsState]:
        state = sampler.step(jax.random.fold_in(key, number), problem, chain.posterior, state)
        return state, state

    return lax.scan(sweep, state, done + jnp.arange(sweeps, dtype=jnp.int32))[1]


class Sampler(NamedTuple):
    """One chain at one level as pure functions, from `Gibbs.sampler`.

    Example:
        >>> import jqr
        >>> chain = jqr.Gibbs().sampler([jqr.terms.linear(range(5))], [1, 3, 6, 7, 9], 0.5)
        >>> chain.coefficients(chain.init(jax.random.key(0))).shape
        (2,)
    """

    task: Task
    problem: Problem
    posterior: Posterior

    def init(self, key: Array) -> GibbsState:
        """A random state near the posterior mode. States are in standard units."""
        return _dispersed(key, self.posterior.mode)

    def step(self, key: Array, state: GibbsState) -> GibbsState:
        """The state after one more sweep."""
        return _step(key, self.problem, self.posterior, state)

    def coefficients(self, state: GibbsState) -> FloatArray:
        """A state's coefficients in the caller's units, laid out as `AdditiveFit.coefficients`."""
        return self.task.coefficients(state.theta)


_step = jax.jit(sampler.step)
