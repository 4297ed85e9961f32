"""A model whose location, scale and errors come from a Gibbs sampler, and its posterior limits.

The support, the hurdle, the transformation and the bases stay those of the penalised fit.
"""

from typing import NamedTuple

import numpy as np

from jqr.additive.gibbs.draws import warn_of_poor_mixing
from jqr.additive.gibbs.engine import Gibbs
from jqr.additive.pooled.model import Predictor
from jqr.additive.pooled.regression import Regressor
from jqr.additive.pooled.roles import Roles
from jqr.additive.task import Task
from jqr.core.arrays import pick
from jqr.core.control import scan
from jqr.core.dispatch import FloatArray, is_traced, namespace
from jqr.distribution.components.law import SCORES, Law
from jqr.distribution.fitting import marginal_law, transformed_task
from jqr.distribution.gibbs.chains import MixtureDraws, PredictorStart, sample
from jqr.distribution.gibbs.quantiles import mixture_quantiles
from jqr.distribution.model import Conditional, DistributionModel
from jqr.linalg.design import Design

_THINNED = 500  # The draws behind a law or a limit. Their Monte Carlo error is 5% of a half-width.


class ThinnedDraws(NamedTuple):
    """Some draws from all the chains, on a first axis."""

    location: FloatArray
    log_scale: FloatArray
    law: Law

    @staticmethod
    def of(draws: MixtureDraws) -> "ThinnedDraws":
        chains, length = draws.weights.shape[:2]
        kept = np.linspace(0, chains * length - 1, min(_THINNED, chains * length)).astype(int)
        own = pick(draws, np.divmod(kept, length))
        scores = SCORES.astype(own.means.dtype)
        tables = mixture_quantiles(own.weights, own.means, own.deviations, scores)
        return ThinnedDraws(own.location, own.log_scale, Law(tables))

    def deviations(self, rows: Conditional, design: Design, z: FloatArray) -> FloatArray:
        """The posterior spread of the quantiles of T(y) at inner scores, below and above the fit.

        Each is the standard deviation of a normal law with the same second moment on that side.
        """
        xp, centre, pooled = namespace(self, rows, z), rows.transformed(z), rows.model.pooled

        def add(total: FloatArray, draw: ThinnedDraws) -> tuple[FloatArray, None]:
            change = design.times(draw.log_scale - pooled.log_scale.theta)
            own = rows._replace(
                model=rows.model._replace(law=draw.law),
                location=design.times(draw.location),
                scale=rows.scale * xp.exp(change),
            )
            error = own.transformed(z) - centre
            return total + xp.stack([xp.minimum(error, 0), xp.maximum(error, 0)]) ** 2, None

        total, _ = scan(xp, add, xp.zeros((2, *centre.shape), centre.dtype), self)
        return xp.sqrt(2 * total / len(self.location))


def _start(regressor: Regressor, fit: Predictor) -> PredictorStart:
    variances = fit.dispersion / (2 * fit.lambdas)
    return PredictorStart(regressor.problem.penalty, fit.theta, variances, regressor.aliased)


def named_draws(task: Task, roles: Roles, draws: MixtureDraws) -> dict[str, FloatArray]:
    """Each term's coefficients in the location and in the log scale, and the errors' mixture."""
    structure, found = task.structure, dict[str, FloatArray]()
    predictors = (
        ("location", roles.location, draws.location * task.y_unit),
        ("scale", roles.scale, draws.log_scale),
    )
    for label, terms, theta in predictors:
        by_term = structure.coefficients_by_term(theta)
        found |= {f"{label}: {structure.names[term - 1]}": by_term[term] for term in terms}
    return found | {"weights": draws.weights, "means": draws.means, "deviations": draws.deviations}


def sampled(
    method: Gibbs, observed: Task, model: DistributionModel, roles: Roles
) -> tuple[DistributionModel, MixtureDraws]:
    """From the penalised model: that of the posterior means, with the median law; and the draws."""
    task, pooled = transformed_task(observed, model), model.pooled
    xp, structure, problem = task.precision.xp, task.structure, task.problem
    starts = (
        _start(pooled.regressor(structure, problem, ridge=False), pooled.location),
        _start(roles.regressor(roles.scale, pooled, structure, problem), pooled.log_scale),
    )
    # The likelihood then counts as many rows as the weights are worth.
    weight = problem.weight * problem.weight.sum() / (problem.weight**2).sum()
    draws = sample(method, problem._replace(weight=weight), *starts, unit=task.y_unit)
    if not is_traced(draws):
        # The components may change places, so the mixture is judged by a bounded mean.
        named = named_draws(task, roles, draws)
        watched = {name: own for name, own in named.items() if ":" in name}
        warn_of_poor_mixing(
            watched | {"the errors": (draws.weights * xp.tanh(draws.means)).sum(-1, keepdims=True)}
        )
    location, log_scale = draws.location.mean((0, 1)), draws.log_scale.mean((0, 1))
    pooled = pooled._replace(
        location=pooled.location._replace(theta=location),
        log_scale=pooled.log_scale._replace(theta=log_scale),
        scale=xp.exp(problem.within_used(problem.design.times(log_scale))),
    )
    model = model._replace(
        pooled=pooled, law=Law.of_table(xp.median(ThinnedDraws.of(draws).law.quantiles, 0))
    )
    return model._replace(marginal_law=marginal_law(task, model)), draws
