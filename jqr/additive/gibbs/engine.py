"""Bayesian additive quantile regression: the model, its chains, and their draws."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqr.additive.engine import Solution, Task, sample_covariance
from jqr.additive.gibbs import sampler
from jqr.additive.gibbs.draws import Draws, diagnose
from jqr.additive.gibbs.sampler import Draw, Posterior
from jqr.additive.penalized import marginal_likelihood, newton, sandwich
from jqr.additive.penalized.marginal_likelihood import Member
from jqr.additive.task import one_level
from jqr.core import checks
from jqr.core.arrays import choose, concatenated, pick, without_derivatives
from jqr.core.dispatch import FloatArray, is_traced
from jqr.core.losses import QUANTILE
from jqr.core.parallel import check_mesh, each
from jqr.core.threads import progress
from jqr.io.model_file import storable
from jqr.linalg.blocks import Blocks
from jqr.linalg.design import Problem
from jqr.linalg.gram import gram

if TYPE_CHECKING:
    from jqr.additive.result import AdditiveFit

# Between two updates of the progress bar: the most sweeps, and the most of them times the rows.
_CHUNK, _CHUNK_ROWS = 50, 2**22
MAX_DRAWN = 500_000_000  # Numbers kept.


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Gibbs:
    """Sample the posterior of a quantile model with asymmetric Laplace errors. The fit is its mean.

    Args:
        draws, warmup: How many sweeps each chain keeps, and how many it discards first.
        chains: For each level.
        seed: An integer or a JAX key.
        posterior: That likelihood is only a working one. "calibrated" fixes its scale where the
            posterior is as wide as the estimate's real error, and gives sandwich intervals.
            "plain" samples the scale too; it overfits outer levels, and its intervals are short.
        prior: (a, b) of the inverse gamma prior of the scale and of each smoothing variance, in
            the units of the data. By default it is vague, and follows those units.
        mesh: A `jax.sharding.Mesh`, over whose devices the chains are spread.
    """

    draws: int = jax.tree.static(default=1000)
    warmup: int = jax.tree.static(default=250)
    chains: int = jax.tree.static(default=4)
    seed: Any = 0
    posterior: str = jax.tree.static(default="calibrated")
    prior: tuple[float, float] | None = jax.tree.static(default=None)
    mesh: Any = jax.tree.static(default=None)

    def __post_init__(self) -> None:
        for name, least in ("draws", 4), ("warmup", 0), ("chains", 1):
            checks.whole(name, getattr(self, name), least)
        check_mesh(self.mesh)
        checks.one_of("posterior", self.posterior, ("calibrated", "plain"))
        if self.prior is not None and checks.positive("prior", self.prior).shape != (2,):
            raise ValueError("prior must be a pair (a, b).")

    def stored(self) -> "Gibbs":
        return replace(self, seed=_key_data(self.seed, np), mesh=None)

    def _prepare(self, task: Task) -> tuple[Posterior, Array]:
        if not task.loss.kinked:
            raise ValueError("Gibbs sampling is for quantiles; fit expectiles with Penalized().")
        if task.width is not None or (task.lambdas is not None and task.lambdas.size):
            raise ValueError("Gibbs samples its smoothing, so it takes no lambdas or smoothing.")
        prior = None
        if self.prior is not None:
            a, b = self.prior
            unit = task.y_scale.unit
            prior = tuple(map(task.precision.cast, (a, b / unit, b / unit**2)))
        return each(_prepare, (task.problem, prior), task.tau, plain=self.posterior == "plain")

    def sampler(self, terms: Any, y: Any, tau: Any, *, weights: Any = None) -> "Sampler":
        """The pure functions `init` and `step` of one chain at one level, for a JAX pipeline."""
        task = one_level(QUANTILE, terms, y, tau, weights)
        models, _ = self._prepare(task)
        return jax.tree.map(jnp.asarray, Sampler(task, pick(models, 0)))

    def solve(self, task: Task) -> Solution:
        task = without_derivatives(task, "Gibbs sampling")
        kept = len(task.tau) * self.chains * self.draws * task.structure.shape.size
        if kept > MAX_DRAWN:
            raise ValueError(
                f"The draws would hold {kept:,} numbers, and the limit is {MAX_DRAWN:,}. Ask for "
                "fewer draws, chains or levels."
            )
        if is_traced(self.seed):
            task = jax.tree.map(jnp.asarray, task)
        xp = task.precision.xp
        models, freedom = self._prepare(task)
        draws = self._draw(task, models)
        theta = draws.theta.mean((1, 2))
        lambdas = xp.exp(xp.log(draws.scale[..., None] / (2 * draws.variances)).mean((1, 2)))
        finite = xp.isfinite(theta).all(1)
        return Solution(theta, lambdas, 0 * task.tau, freedom, models.dropped, finite, draws)

    def _draw(self, task: Task, models: Posterior) -> Draw:
        """The draws that are kept, with axes (level, chain, draw) in front."""
        xp, levels, sweeps = task.precision.xp, len(task.tau), self.warmup + self.draws
        models = jax.tree.map(lambda values: xp.repeat(values, self.chains, 0), models)
        chains = np.tile(np.arange(self.chains, dtype=np.int32), levels)
        chunk = max(1, min(_CHUNK, _CHUNK_ROWS // len(task.problem.y)))
        seed, size = _key_data(self.seed, xp), chunk if xp is np else sweeps
        states, kept = models.centre, []
        for first in progress(range(0, sweeps, size), "Sampling"):
            shared = task.problem, seed, np.int32(first)
            found = each(_run, shared, (models, states, chains), mesh=self.mesh, size=size)
            states = pick(found, np.s_[:, -1])
            kept.append(pick(found, np.s_[:, max(self.warmup - first, 0) : sweeps - first]))
        return jax.tree.map(
            lambda values: values.reshape(levels, self.chains, *values.shape[1:]),
            concatenated(kept, axis=1),
        )

    def covariance(self, task: Task, solution: Solution, cluster: FloatArray | None) -> Blocks:
        if self.posterior == "calibrated":
            shared, members = (task.problem, cluster), (task.tau, solution._replace(details=None))
            return each(sandwich.covariance, shared, members, loss=QUANTILE, averaged=True)
        if cluster is not None:
            raise ValueError('The plain posterior ignores clusters; use posterior="calibrated".')
        draws = solution.details.theta.reshape(len(solution.theta), -1, solution.theta.shape[1])
        return sample_covariance(task, draws - solution.theta[:, None])

    def details(self, fit: "AdditiveFit") -> Draws:
        return Draws(fit)

    def report(self, task: Task, solution: Solution) -> None:
        diagnose(task, solution.details)


def _key_data(seed: Any, xp: Any) -> FloatArray:
    if not isinstance(seed, jax.Array | np.ndarray) or seed.shape != (2,):
        typed = isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
        with jax.ensure_compile_time_eval():
            seed = jax.random.key_data(seed if typed else jax.random.key(seed))
    return xp.asarray(seed)


@partial(jax.jit, static_argnames=("plain",))
def _prepare(
    problem: Problem, prior: tuple[Array, ...] | None, tau: Array, *, plain: bool
) -> tuple[Posterior, Array]:
    """The model and its degrees of freedom, both from the penalised fit."""
    loss, penalty = QUANTILE, problem.penalty
    found = newton.solve(problem, Member(tau, None, None), loss=loss)
    residual = problem.y - problem.design.times(found.theta)
    density = marginal_likelihood.noise(
        problem, loss, (residual, tau, found.width), found.freedom.sum()
    )[0]
    scale = tau * (1 - tau) / density
    information = density * gram(problem.chained(0).design, problem.weight).diagonal()
    # Below these variances a term's penalised part is all but gone, so the prior may end there.
    ratios = jnp.where(penalty.diagonals > 0, penalty.diagonals / information[None], jnp.inf)
    faint = jnp.nan_to_num(scale * ratios.min(1), posinf=1.0)
    shape, scale_rate, rates = prior or (jnp.full_like(tau, 1e-3), 1e-3 * scale, 0.05 * faint)
    rates = jnp.broadcast_to(rates, faint.shape)
    centre = Draw(found.theta, scale, jnp.maximum(scale / (2 * found.lambdas), rates))
    sampled = scale_rate if plain else None
    model = Posterior(tau, shape, sampled, rates, found.dropped, information, centre)
    return model, found.freedom


def _disperse(key: Array, centre: Draw) -> Draw:
    """Chains start apart, or their agreement would show nothing."""
    noise = jax.random.normal(key, centre.variances.shape, centre.variances.dtype)
    return centre._replace(variances=centre.variances * jnp.exp(noise))


@partial(jax.jit, static_argnames=("size",))
def _run(
    problem: Problem,
    seed: Array,
    first: Array,
    member: tuple[Posterior, Draw, Array],
    *,
    size: int,
) -> Draw:
    model, state, chain = member
    start_key, key = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(seed), chain))
    state = choose(first == 0, _disperse(start_key, state), state)

    def sweep(state: Draw, number: Array) -> tuple[Draw, Draw]:
        state = sampler.step(jax.random.fold_in(key, number), problem, model, state)
        return state, state

    return lax.scan(sweep, state, first + jnp.arange(size, dtype=jnp.int32))[1]


class Sampler(NamedTuple):
    """A chain's state is in standard units; `coefficients` puts it in the caller's."""

    task: Task
    model: Posterior

    def init(self, key: Array) -> Draw:
        return _disperse(key, self.model.centre)

    def step(self, key: Array, state: Draw) -> Draw:
        return _step(key, self.task.problem, self.model, state)

    def coefficients(self, state: Draw) -> Array:
        return self.task.coefficients(state.theta)


_step = jax.jit(sampler.step)
