"""Setting up a level's posterior, and running chains on it."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jqr.additive.gibbs import sampler
from jqr.additive.gibbs.sampler import GibbsState, Posterior
from jqr.additive.gibbs.stages import Kernel
from jqr.additive.gibbs.variances import VAGUE, default_rates, dispersed
from jqr.additive.newton import solver
from jqr.additive.newton.marginal_likelihood import FitSettings, LossPoint, estimate_noise
from jqr.additive.problem import Problem
from jqr.additive.task import Task
from jqr.core.dispatch import FloatArray
from jqr.core.losses import QUANTILE
from jqr.linalg.gram import gram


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
    rates = default_rates(penalty, information, scale)
    if priors is None:
        priors = InverseGammaPriors(jnp.full_like(tau, VAGUE), VAGUE * scale, rates)
    rates = jnp.broadcast_to(priors.variance_rate, rates.shape)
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


def _start(key: Array, problem: Problem, posterior: Posterior, mode: GibbsState) -> GibbsState:
    return mode._replace(variances=dispersed(key, mode.variances))


KERNEL = Kernel(_start, sampler.step)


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
        return _start(key, self.problem, self.posterior, self.posterior.mode)

    def step(self, key: Array, state: GibbsState) -> GibbsState:
        """The state after one more sweep."""
        return _step(key, self.problem, self.posterior, state)

    def coefficients(self, state: GibbsState) -> FloatArray:
        """A state's coefficients in the caller's units, laid out as `AdditiveFit.coefficients`."""
        return self.task.coefficients(state.theta)


_step = jax.jit(sampler.step)
