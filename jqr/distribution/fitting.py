"""Fitting the model by stages: support, transformation, location and scale, shape, and law."""

from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
from jax import lax

from jqr.additive.marginal import fewest_clusters
from jqr.additive.pooled.model import PooledModel
from jqr.additive.pooled.roles import Roles
from jqr.additive.pooled.scores import scale_step
from jqr.additive.ranks import row_ranks
from jqr.additive.task import Task
from jqr.core.arrays import constant, pick
from jqr.core.control import update_if
from jqr.core.dispatch import BoolArray, FloatArray, namespace, portable
from jqr.distribution.components.derivatives import with_derivatives
from jqr.distribution.components.hurdle import Ends, fit_hurdle
from jqr.distribution.components.law import Law, fit_law
from jqr.distribution.components.selection import choose_logits
from jqr.distribution.components.shape import fit_shape
from jqr.distribution.components.support import Support, natural_origins
from jqr.distribution.components.transformation import SortedResponse
from jqr.distribution.model import Conditional, DistributionModel
from jqr.terms.margin import Margin

type Margins = list[tuple[Margin, ...]]

_SAME_LOGITS = 1.0  # Transformations this near each other are not worth a second fit.


def with_response(task: Task, y: FloatArray) -> Task:
    return replace(task, problem=task.problem._replace(y=y))


def _latent(task: Task, ends: Ends, support: Support) -> Task:
    """The task of the rows between the ends, with the latent response."""
    xp, fixed, problem = task.precision.xp, constant(task), task.problem
    unranked = xp.zeros(len(problem.y), np.int32)
    rank = update_if(
        xp, support.is_discrete, lambda _: row_ranks(fixed.structure, fixed.problem), unranked
    )
    weight = ends.between(fixed.problem.y, problem.weight)
    # A row without weight still needs a value that harms no arithmetic.
    latent = xp.where(weight > 0, support.spread(problem.y, rank), support.origin)
    return replace(task, problem=problem._replace(y=latent, weight=weight))


def transformed_task(task: Task, model: DistributionModel) -> Task:
    """The task of the location and the scale, whose response is T(y)."""
    none = Ends(task.precision.cast(np.array([-np.inf, np.inf])))
    latent = _latent(task, none if model.hurdle is None else model.hurdle.ends, model.support)
    return with_response(latent, model.transformation.apply(latent.problem.y))


class _Choices(NamedTuple):
    logits: FloatArray
    margins: Margins
    pooled: PooledModel


class _Setting(NamedTuple):
    """What the transformations are compared under, and whether they have yet to be."""

    logits: FloatArray
    margins: Margins
    design_effect: FloatArray
    is_new: BoolArray


def _choose(latent: Task, natural: FloatArray, roles: Roles) -> _Choices:
    """The transformation, and the bases and the pooled model under it.

    Each depends on the other. So if the pooled model wants other knots than those on which the
    transformations were compared, or finds dependence, they are compared once more.
    """
    (xp, dtype), y = latent.precision, latent.problem.y
    response, latent = SortedResponse.of(y, latent.problem.weight, natural), latent.adaptable()

    plain = [term.margins for term in latent.structure.terms]

    def fitted(logits: FloatArray) -> _Choices:
        task = with_response(latent, response.transformation(logits).apply(y))
        task = task.with_pooled(adapts=True, roles=roles)
        assert task.pooled is not None
        return _Choices(logits, [term.margins for term in task.structure.terms], task.pooled)

    def compared(last: _Setting) -> FloatArray:
        task = latent.with_margins(last.margins)
        logits = choose_logits(task, response, last.design_effect, roles)
        return xp.where(xp.isclose(logits, last.logits, 0, _SAME_LOGITS).all(), last.logits, logits)

    def following(found: _Choices) -> _Setting:
        pairs = zip(chain(*found.margins), chain(*plain), strict=True)
        moved = [
            new.adapted(own._replace(log_weights=0 * own.log_weights)).differs_from(old)
            for new, old in pairs
            if (own := new.adaptation) is not None
        ]
        effect = found.pooled.design_effect
        return _Setting(
            found.logits, found.margins, effect, xp.stack([effect[0] > 1, *moved]).any()
        )

    def revised(last: _Setting) -> FloatArray:
        return update_if(xp, last.is_new, lambda _: compared(last), last.logits)

    start = _Setting(
        xp.full(2, np.nan, dtype), plain, xp.ones(len(plain) + 1, dtype), xp.asarray(True)
    )
    if xp is np:
        first = fitted(revised(start))
        logits = revised(following(first))
        return first if np.array_equal(logits, first.logits) else fitted(logits)

    def one_pass(last: _Setting, _: None) -> tuple[_Setting, _Choices]:
        found = fitted(revised(last))
        return following(found), found

    return pick(lax.scan(one_pass, start, length=2)[1], 1)  # Both passes share their compiled code.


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
    xp, (y, weight) = task.precision.xp, constant((task.problem.y, task.problem.weight))
    ends = Ends.of(y, weight)
    support = Support.of(y, weight, ends, marks[0])
    latent = _latent(task, ends, support)
    if xp is not np or support.atoms.exist:
        support = support.with_heaps(*constant((latent.problem.y, latent.problem.weight)))
        latent = _latent(task, ends, support)
    natural = natural_origins(*constant((latent.problem.y, latent.problem.weight)), marks)
    logits, margins, pooled = _choose(constant(latent), constant(natural), roles)
    support = support.as_shares(xp.where(weight > 0, y, -np.inf).max(), marks, logits[1] < np.inf)

    response, inner = latent.problem.y, latent.problem.weight
    transformation = SortedResponse.of(response, constant(inner), natural).transformation(logits)
    transformed = with_response(latent.with_margins(margins), transformation.apply(response))
    structure, problem, hurdle, shape = transformed.structure, transformed.problem, None, None
    pooled, errors = pooled_errors(transformed, pooled, roles)
    if roles.shape:
        shape, errors = fit_shape(roles.regressor(roles.shape, pooled, structure, problem), errors)
    if xp is not np or ends.exist.any():
        every = problem._replace(weight=task.problem.weight)
        hurdle = fit_hurdle(roles.regressor(roles.hurdle, pooled, structure, every), y, ends)
    law = fit_law(errors, inner, pooled.errors.rows / pooled.design_effect[0] ** 0.5)
    model = DistributionModel(hurdle, support, transformation, pooled, shape, law, None)
    return margins, model._replace(marginal_law=marginal_law(transformed, model))
