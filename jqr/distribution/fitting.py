"""Fitting the model by stages: support, transformation, location and scale, shape, and law."""

from dataclasses import replace

import jax
import numpy as np

from jqr.additive.marginal import fewest_clusters
from jqr.additive.pooled.model import PooledModel
from jqr.additive.pooled.roles import Roles
from jqr.additive.pooled.scores import scale_step
from jqr.additive.ranks import row_ranks
from jqr.additive.task import Task
from jqr.core.arrays import choose, constant, pick
from jqr.core.control import update_if
from jqr.core.dispatch import FloatArray, namespace, portable
from jqr.distribution.derivatives import with_derivatives
from jqr.distribution.law import Law, fit_law
from jqr.distribution.model import Conditional, DistributionModel
from jqr.distribution.selection import NONE, choose_logits
from jqr.distribution.shape import fit_shape
from jqr.distribution.support import Support
from jqr.distribution.transformation import SortedResponse
from jqr.terms.margin import Margin

type Margins = list[tuple[Margin, ...]]


def with_response(task: Task, y: FloatArray) -> Task:
    return replace(task, problem=task.problem._replace(y=y))


def _latent(task: Task, support: Support) -> FloatArray:
    fixed, xp, problem = constant(task), task.precision.xp, task.problem
    unranked = xp.zeros(len(problem.y), np.int32)
    rank = update_if(
        xp, support.is_discrete, lambda _: row_ranks(fixed.structure, fixed.problem), unranked
    )
    return support.spread(problem.y, fixed.problem.weight, rank)


def transformed_task(task: Task, model: DistributionModel) -> Task:
    """The task whose response is T(y)."""
    return with_response(task, model.transformation.apply(_latent(task, model.support)))


def _choose(latent: Task, roles: Roles) -> tuple[FloatArray, Margins, PooledModel]:
    """The transformation's logits, and the bases and the pooled model under it.

    A first fit without a transformation gives the bases in which they are compared.
    """
    (xp, dtype), y = latent.precision, latent.problem.y
    response = SortedResponse.of(y, latent.problem.weight)

    def fit(logits: FloatArray) -> Task:
        transformed = with_response(latent, response.transformation(logits).apply(y))
        return transformed.with_pooled(adapts=True, roles=roles)

    def found(logits: FloatArray, task: Task) -> tuple[FloatArray, Margins, PooledModel]:
        assert task.pooled is not None
        return logits, [term.margins for term in task.structure.terms], task.pooled

    def chosen(pilot: Task) -> FloatArray:
        return choose_logits(with_response(pilot, y), response, roles)

    none = xp.asarray(NONE, dtype)
    if xp is np:
        logits = chosen(pilot := fit(none))
        return found(logits, pilot if np.isinf(logits).all() else fit(logits))

    def one_pass(logits: FloatArray, is_first: jax.Array) -> tuple[FloatArray, object]:
        task = fit(logits)  # As a loop, both fits share their compiled code.
        return update_if(xp, is_first, lambda _: chosen(task), logits), found(logits, task)

    return pick(jax.lax.scan(one_pass, none, xp.array([True, False]))[1], 1)


def pooled_errors(task: Task, pooled: PooledModel, roles: Roles) -> tuple[PooledModel, FloatArray]:
    """The pooled model with derivatives, and its leave-one-out errors. The task's y is T(y)."""
    xp, structure, problem = namespace(pooled, task), task.structure, pooled.latent(task.problem)
    standard = problem.standardised(pooled.scale)
    regressor = pooled.regressor(structure, standard, ridge=False)
    request = regressor.request(standard.y, pooled.location_tau, pooled.location_width)
    theta = with_derivatives(regressor, request, pooled.location)
    errors = standard.y - standard.design.times(theta) + pooled.leave_one_out
    if xp is np:
        return pooled, errors
    regressor = roles.regressor(roles.scale, pooled, structure, problem)
    request = regressor.mean_request(
        xp.log(pooled.scale) + scale_step(errors, problem.weight, False)
    )
    request = request._replace(settings=constant(request.settings))
    log_scale = with_derivatives(regressor, request, pooled.log_scale)
    change = xp.exp(problem.design.times(log_scale - constant(log_scale)))
    return pooled._replace(
        location=pooled.location._replace(theta=theta),
        log_scale=pooled.log_scale._replace(theta=log_scale),
        scale=pooled.scale * change,
    ), errors / change


def marginal_law(task: Task, model: DistributionModel) -> Law | None:
    """That of the rows' errors without their own random effects. The task's y is T(y)."""
    if all(term.unseen() is None for term in task.structure.terms):
        return None
    terms, rows = [term.marginal() for term in task.structure.terms], task.rows
    design = task.structure.design([term.rows() for term in terms], task.precision, rows)
    own, problem = Conditional.of(task, model, terms, design), model.pooled.latent(task.problem)
    errors, clusters = (problem.y[:rows] - own.location) / own.scale, fewest_clusters(task)
    return fit_law(errors, problem.weight[:rows], task.precision.cast(min(clusters, rows)))


@portable
def fit_model(task: Task, marks: FloatArray, *, roles: Roles) -> tuple[Margins, DistributionModel]:
    """The bases, and the model in their coordinates. `marks` are 0, 1 and 100 in standard units."""
    fixed, weight = constant(task), task.problem.weight
    support = Support.of(fixed.problem.y, fixed.problem.weight, marks[0])
    latent = _latent(task, support)
    logits, margins, pooled = _choose(with_response(fixed, constant(latent)), roles)
    shares = support.as_shares(fixed.problem.y, fixed.problem.weight, marks)
    support = choose(logits[1] < np.inf, shares, support)

    transformation = SortedResponse.of(latent, constant(weight)).transformation(logits)
    task = with_response(task.with_margins(margins), transformation.apply(latent))
    pooled, errors = pooled_errors(task, pooled, roles)
    shape = None
    if roles.shape:
        regressor = roles.regressor(roles.shape, constant(pooled), task.structure, task.problem)
        shape, errors = fit_shape(regressor, errors)
    law = fit_law(errors, weight, pooled.errors.rows / pooled.design_effect[0] ** 0.5)
    model = DistributionModel(support, transformation, pooled, shape, law, None)
    return margins, model._replace(marginal_law=marginal_law(task, model))
