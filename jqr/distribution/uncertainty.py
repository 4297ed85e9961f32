"""Confidence limits for the true quantiles, from the errors of each stage of the fit.

They are found for T(y), where those errors are nearest to normal, and then mapped back.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqr.additive import intervals
from jqr.additive.engine import sample_covariance
from jqr.additive.marginal import fewest_clusters
from jqr.additive.penalized.uncertainty import ErrorModel
from jqr.additive.pooled.roles import Roles
from jqr.additive.pooled.scores import scale_step
from jqr.additive.task import Task
from jqr.core.arrays import concatenated, pick
from jqr.core.dispatch import BoolArray, FloatArray, namespace
from jqr.core.losses import QUANTILE, normal_cdf, normal_density, normal_quantile
from jqr.core.parallel import each
from jqr.distribution.components import shape as shapes
from jqr.distribution.components.hurdle import Hurdle, probit_regression
from jqr.distribution.fitting import transformed_task
from jqr.distribution.gibbs.chains import MixtureDraws
from jqr.distribution.model import Conditional, DistributionModel, finite
from jqr.distribution.posterior import ThinnedDraws
from jqr.linalg.blocks import BlockMatrix
from jqr.linalg.design import Design

# The location and the scale already count much of a shape step's noise. This share is its own; see
# `experiments/additive_coverage.py distribution`.
_SHAPE_SHARE = 0.3
_MOST_SCORE = 4.0  # Beyond it a sample quantile's variance says nothing more of a smooth law's.
# Where no row is on an atom, the information at the estimate is nil, and limits from it would be
# boundless. As in Wilson's interval it is taken where a limit would lie: at a probability of 5%.
_MOST_PROBIT = 1.65
_REMOTE = 20  # In ranges of the other values, or more.
_NUDGE = 0.01  # The change of a step's effect over which its derivative is taken.


class Covariances(NamedTuple):
    """Those of the location, the log scale, each step of any shape, and any hurdle's two ends.

    Attributes:
        matrices: Of the error in each one's coordinates.
        centres: (predictors, coordinates). The mean row of a step, whose constant is the law's.
        noise: (2,). The variance of one row's estimate of the location and of the log scale.
        draws: Those of a sampled model, which stand for the noise.
    """

    matrices: BlockMatrix
    centres: FloatArray
    noise: FloatArray
    draws: ThinnedDraws | None


@jax.jit
def _mean_row(design: Design, weight: Array) -> Array:
    return design.transpose_times(weight / weight.sum())


def _of_hurdle(task: Task, hurdle: Hurdle, context: ErrorModel, roles: Roles) -> list[BlockMatrix]:
    xp, found = task.precision.xp, []
    regressor = roles.regressor(roles.hurdle, context.model, task.structure, task.problem)
    for end in range(2):
        own, _ = probit_regression(regressor, task.problem.y, hurdle.ends, xp.asarray(end > 0))
        fit = pick(hurdle.predictor, slice(end, end + 1))
        probit = own.problem.design.times(fit.theta[0])[None]
        near = xp.clip(probit, -_MOST_PROBIT, _MOST_PROBIT)
        deviation = (normal_cdf(near) * normal_cdf(-near)) ** 0.5
        rows = normal_density(near), deviation, normal_cdf(-probit)
        found.append(context.covariances(own, fit.lambdas, *rows))
    return found


def covariances(
    observed: Task, model: DistributionModel, roles: Roles, draws: MixtureDraws | None
) -> Covariances:
    """Of a model that was fitted to this task."""
    task = transformed_task(observed, model)
    pooled, structure, problem = model.pooled, task.structure, task.problem
    xp, context = namespace(problem), ErrorModel(task, pooled, task.cluster)
    scale_errors = scale_step(context.errors, problem.weight, first=xp.asarray(False))
    parts = [
        (context.regressor(context.problem, ridge=False), pooled.location, context.location_errors),
        (roles.regressor(roles.scale, pooled, structure, problem), pooled.log_scale, scale_errors),
    ]
    if model.shape is not None:
        regressor, errors = roles.regressor(roles.shape, pooled, structure, problem), context.errors
        for step, effect in enumerate(model.shape.effects(problem.design)):
            pivot, side = model.shape.pivot[step], task.precision.cast(shapes.SIDES[step])
            errors = shapes.moved(errors, pivot, side, -effect)
            own, (y, settings) = shapes.step_regression(regressor, errors, pivot, side)
            centre = QUANTILE.best_constant(y, settings.tau, own.problem.weight)
            point = y - centre, settings.tau, settings.width
            scores = QUANTILE.score(*point) / own.problem.mean(QUANTILE.curvature(*point))
            parts.append(
                (own, pick(model.shape.predictor, step), scores - own.problem.mean(scores))
            )
    thinned = None if draws is None else ThinnedDraws.of(draws)
    if thinned is None:
        matrices = [context.of_predictor(*part) for part in parts]
    else:
        errors = xp.stack(
            [
                thinned.location - pooled.location.theta[None],
                thinned.log_scale - pooled.log_scale.theta[None],
            ]
        )
        matrices = [sample_covariance(task, errors * pooled.design_effect[0] ** 0.5).covariance]
    predictors = len(parts) if model.hurdle is None else len(parts) + 2
    weights = xp.stack([regressor.problem.weight for regressor, _, _ in parts])
    centres = xp.where(
        np.arange(len(parts))[:, None] > 1, each(_mean_row, (problem.design,), weights), 0
    )
    if model.hurdle is not None:
        matrices += _of_hurdle(observed, model.hurdle, context, roles)
    return Covariances(
        matrices=concatenated(matrices),
        centres=xp.pad(centres, ((0, predictors - len(parts)), (0, 0))),
        noise=xp.stack([problem.mean(errors**2) for _, _, errors in parts[:2]]),
        draws=thinned,
    )


@partial(jax.jit, static_argnames=("simultaneous",))
def _variance_and_critical(
    design: Design, coverage: Array, predictor: tuple[BlockMatrix, Array], *, simultaneous: bool
) -> tuple[Array, Array]:
    matrix, centre = predictor
    critical = jnp.asarray(normal_quantile((1 + coverage) / 2))
    if simultaneous:
        critical = jnp.fmax(critical, intervals.critical_value(design, centre, matrix, coverage))
    return intervals.row_variance(design, centre, matrix), critical


def row_variances(
    found: Covariances, design: Design, coverage: FloatArray, simultaneous: bool
) -> tuple[FloatArray, FloatArray]:
    """Each predictor's variance, (predictors, rows), and its critical value."""
    shared, batch = (design.padded(), coverage), (found.matrices, found.centres)
    variances, critical = each(_variance_and_critical, shared, batch, simultaneous=simultaneous)
    return variances[:, : design.dense.shape[1]], critical


def _variances(
    task: Task, found: Covariances, rows: Conditional, variances: FloatArray, z: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """At inner scores: that of the law, as a score, and that of the predictors, in T(y)."""
    xp, model, errors = namespace(rows, z), rows.model, rows.errors(z)
    relative = errors**2 * variances[1][None]
    if rows.effects is not None:
        for step, nudge in enumerate(_NUDGE * np.eye(len(rows.effects), dtype=errors.dtype)):
            slope = (
                rows._replace(effects=rows.effects + nudge[:, None]).errors(z) - errors
            ) / _NUDGE
            relative = relative + _SHAPE_SHARE * slope**2 * variances[2 + step][None]
    # The law's is that of a sample quantile, less what the location and the scale account for.
    z = xp.clip(z, -_MOST_SCORE, _MOST_SCORE)
    of_one_row = normal_cdf(z) * normal_cdf(-z) / normal_density(z) ** 2
    counted = (found.noise[0] + model.law.quantile(z) ** 2 * found.noise[1]) / model.law.slope(
        z
    ) ** 2
    count = model.pooled.errors.rows / model.pooled.design_effect[0]
    of_law = xp.maximum(of_one_row - counted, 0) / count
    if rows.is_marginal is not None:
        of_law = xp.where(rows.is_marginal[None], of_one_row / fewest_clusters(task), of_law)
    return of_law, variances[0][None] + rows.scale[None] ** 2 * relative


def _is_code(model: DistributionModel, sign: int) -> BoolArray:
    """Whether the atom at one end is so remote that it is a code, such as 99999, and no measure.

    A limit reaches it only where the quantile does.
    """
    assert model.hurdle is not None
    centre, _, _, low, high = model.transformation
    return sign * (model.hurdle.ends.values[int(sign > 0)] - centre) > _REMOTE * (high - low)


def limits(
    task: Task,
    found: Covariances,
    rows: Conditional,
    design: Design,
    tau: FloatArray,
    coverage: FloatArray,
    simultaneous: bool,
) -> tuple[FloatArray, FloatArray]:
    """At a vector of levels, as (levels, rows) in standard units."""
    xp, model, tau = namespace(rows, tau), rows.model, tau[:, None]
    variances, critical = row_variances(found, design, coverage, simultaneous)
    critical, outer = critical[:2].max(), normal_quantile(tau)
    inner = rows.inner_score(outer)
    z, (of_law, of_predictors) = (
        finite(inner),
        _variances(task, found, rows, variances, finite(inner)),
    )
    centre, ends, deviations = rows.transformed(z), [], [of_predictors**0.5] * 2
    if found.draws is not None:  # Its likelihood takes the rows for independent.
        deviations = list(
            found.draws.deviations(rows, design, z) * model.pooled.design_effect[0] ** 0.5
        )
        of_law = 0 * of_law if rows.is_marginal is None else of_law * rows.is_marginal[None]
    sides = zip((-1, 1), deviations, intervals.unbounded(task, tau, coverage), strict=True)
    for sign, deviation, unbounded in sides:
        shifted = inner
        if rows.probits is not None:  # More mass on the least value lowers every quantile.
            change = sign * critical * variances[-2:] ** 0.5 * np.array([[-1], [1]], z.dtype)
            shifted = rows._replace(probits=rows.probits + change).inner_score(outer)
            is_kept = _is_code(model, sign) & (shifted == sign * np.inf) & xp.isfinite(inner)
            shifted = xp.where(is_kept, sign * xp.maximum(sign * z, _MOST_SCORE), shifted)
        further = z + sign * xp.hypot(finite(shifted) - z, critical * of_law**0.5)
        end = centre + sign * xp.hypot(critical * deviation, rows.transformed(further) - centre)
        end = xp.where(xp.isinf(inner), rows.transformed(finite(shifted)), end)
        ends.append(rows.observed(end, xp.where(unbounded, sign * np.inf, shifted)))
    return ends[0], ends[1]
