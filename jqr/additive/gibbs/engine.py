"""The engine for Bayesian additive quantile regression."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, Self, override

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jqr.additive.assembly import JoinCoordinates
from jqr.additive.engine import Engine, Solution, Uncertainty, sample_covariance
from jqr.additive.gibbs import chains
from jqr.additive.gibbs.chains import InverseGammaPriors, Sampler
from jqr.additive.gibbs.draws import Draws, warn_of_poor_mixing, worst_mixing
from jqr.additive.gibbs.sampler import GibbsState, Posterior
from jqr.additive.gibbs.stages import check_size, key_data, run_chains
from jqr.additive.penalized import uncertainty
from jqr.additive.task import Task, Terms, read_single_task
from jqr.core import checks
from jqr.core.arrays import pick, without_derivatives
from jqr.core.dispatch import FloatArray, IntArray, is_traced
from jqr.core.losses import QUANTILE
from jqr.core.parallel import check_mesh, each
from jqr.io import documents
from jqr.io.documents import Document

_LEAST_DRAWS = 4  # Split R-hat needs two in each half of a chain.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Gibbs(Engine):
    """Sample the posterior of a quantile model with asymmetric Laplace errors. The fit is its mean.

    Args:
        draws, warmup: How many sweeps each chain keeps, and how many it discards first.
        chains: The number of chains for each level.
        seed: An integer or a JAX key.
        posterior: That likelihood is only a working one. "calibrated" fixes its scale where the
            posterior is as wide as the estimate's real error, and gives sandwich intervals.
            "plain" samples the scale too; it overfits outer levels, and its intervals are short.
        prior: (a, b) of the inverse gamma prior of the scale and of each smoothing variance, in
            the units of the data. By default it is vague, and follows those units.
        mesh: A `jax.sharding.Mesh`, over whose devices the chains are spread.

    References:
        Kozumi and Kobayashi (2011), Gibbs sampling methods for Bayesian quantile regression.
        Kneib (2010), Semiparametric quantile and expectile regression.

    Example:
        >>> import jqr
        >>> line = [jqr.terms.linear(range(5))]
        >>> fit = jqr.additive_quantile(line, [1, 3, 6, 7, 9], 0.5, method=jqr.Gibbs())
        >>> fit.coefficients.round()
        array([1., 2.])
    """

    name: ClassVar[str] = "gibbs"
    details_name: ClassVar[str] = "draws"

    draws: int = jax.tree.static(default=1000)
    warmup: int = jax.tree.static(default=250)
    chains: int = jax.tree.static(default=4)
    seed: int | IntArray = 0
    posterior: Literal["calibrated", "plain"] = jax.tree.static(default="calibrated")
    prior: tuple[float, float] | None = jax.tree.static(default=None)
    mesh: Mesh | None = jax.tree.static(default=None)

    def __post_init__(self) -> None:
        for name, least in ("draws", _LEAST_DRAWS), ("warmup", 0), ("chains", 1):
            checks.whole(name, getattr(self, name), least)
        check_mesh(self.mesh)
        checks.one_of("posterior", self.posterior, ("calibrated", "plain"))
        if self.prior is not None and checks.positive("prior", self.prior).shape != (2,):
            raise ValueError("prior must be a pair (a, b).")

    def sampler(
        self, terms: Terms, y: ArrayLike, tau: ArrayLike, *, weights: ArrayLike | None = None
    ) -> Sampler:
        """One chain as the pure functions `init` and `step`, for a JAX pipeline.

        Args:
            terms, y, weights: As for `additive_quantile`.
            tau: One level.

        Returns:
            A `Sampler`, which is a pytree of JAX arrays.
        """
        task = self.prepare(read_single_task(QUANTILE, terms, y, tau, weights))
        posteriors, _ = self._posteriors(task)
        return jax.tree.map(jnp.asarray, Sampler(task, task.scaled_problem(), pick(posteriors, 0)))

    @override
    def solve(self, task: Task) -> Solution:
        task = without_derivatives(task, "Gibbs sampling")
        self._check_size(task)  # Its bases may have grown since `prepare`.
        if is_traced(self.seed):
            task = jax.tree.map(jnp.asarray, task)
        xp = task.precision.xp
        posteriors, edf = self._posteriors(task)
        draws = run_chains(self, chains.KERNEL, task.scaled_problem(), posteriors, posteriors.mode)
        theta = draws.theta.mean((1, 2))
        return Solution(
            theta=theta,
            lambdas=xp.exp(xp.log(draws.scale[..., None] / (2 * draws.variances)).mean((1, 2))),
            width=0 * task.tau,
            edf=edf,
            aliased=posteriors.aliased,
            converged=xp.isfinite(theta).all(1),
            details=draws,
        )

    @override
    def prepare(self, task: Task) -> Task:
        _check(task)
        self._check_size(task)
        return task.with_pooled(adapts=True) if self.posterior == "calibrated" else task

    def _check_size(self, task: Task) -> None:
        check_size(self, len(task.tau) * task.structure.shape.size)

    def _posteriors(self, task: Task) -> tuple[Posterior, FloatArray]:
        _check(task)
        priors = None
        if self.prior is not None:
            (a, b), unit = self.prior, task.y_scale.unit
            priors = InverseGammaPriors(*map(task.precision.cast, (a, b / unit, b / unit**2)))
        sample_scale = self.posterior == "plain"
        return each(
            chains.prepare, (task.scaled_problem(), priors), task.tau, sample_scale=sample_scale
        )

    @override
    def covariance(self, task: Task, solution: Solution, cluster: IntArray | None) -> Uncertainty:
        if self.posterior == "calibrated":
            return uncertainty.of_level(task, solution, cluster, posterior_mean=True)
        if cluster is not None:
            raise ValueError('The plain posterior ignores clusters; use posterior="calibrated".')
        draws = solution.details.theta.reshape(len(solution.theta), -1, solution.theta.shape[1])
        return sample_covariance(task, draws - solution.theta[:, None])

    @override
    def details[R](self, task: Task, solution: Solution, finish: Callable[[Solution], R]) -> Draws:
        return Draws(task, solution.details)

    @override
    def summary_columns(self, task: Task, solution: Solution) -> dict[str, list[FloatArray]]:
        return worst_mixing(task, solution.details)

    @override
    def report(self, task: Task, solution: Solution) -> None:
        warn_of_poor_mixing(Draws(task, solution.details))

    @override
    def to_document(self, task: Task, solution: Solution) -> Document:
        return {
            "options": {
                "draws": self.draws,
                "warmup": self.warmup,
                "chains": self.chains,
                "seed": key_data(self.seed),
                "posterior": self.posterior,
                "prior": None if self.prior is None else list(self.prior),
            },
            "coordinates": task.structure.split(solution.details.theta),
            "scale": solution.details.scale,
            "variances": solution.details.variances,
        }

    @classmethod
    @override
    def from_document(
        cls, document: Document, task: Task, join: JoinCoordinates
    ) -> tuple[Self, GibbsState]:
        options = document["options"]
        engine = cls(
            draws=options["draws"],
            warmup=options["warmup"],
            chains=options["chains"],
            seed=documents.array(options, "seed", 2, dtype=np.uint32),
            posterior=options["posterior"],
            prior=None if options["prior"] is None else tuple(options["prior"]),
        )
        shape, parts = (len(task.tau), engine.chains, engine.draws), document["coordinates"]
        draws = {
            "theta": join([documents.checked("coordinates", own, *shape, None) for own in parts]),
            "scale": documents.array(document, "scale", *shape),
            "variances": documents.array(
                document, "variances", *shape, len(task.problem.penalty.diagonals)
            ),
        }
        return engine, GibbsState._make(draws[field] for field in GibbsState._fields)


def _check(task: Task) -> None:
    if not task.loss.kinked:
        raise ValueError("Gibbs sampling is for quantiles; fit expectiles with Penalized().")
    if task.width is not None or (task.lambdas is not None and task.lambdas.size):
        raise ValueError("Gibbs samples its smoothing, so it takes no lambdas or smoothing.")
