"""Predictions for clusters that the fit never saw, or over all clusters.

A random effect of zero gives the quantile of a typical cluster. The marginal one lies further out,
by k (sqrt(scale^2 + v) - scale), where v is the variance that the unknown effects add to a row.
The constant k makes that right for the rows of the fit, taken without their own effects, so the
effects need not be normal.
"""

from collections.abc import Sequence

import numpy as np

from jqr.additive.assembly import as_slice
from jqr.additive.pooled.scores import robust_scale
from jqr.additive.task import Task
from jqr.core.arrays import constant
from jqr.core.dispatch import FloatArray, is_traced, namespace
from jqr.linalg.design import Design
from jqr.terms.base import Term


def has_unseen(terms: Sequence[Term]) -> bool:
    """Whether a row may have a random effect that the fit never saw."""
    multipliers = (term.unseen() for term in terms)
    return any(own is not None and (is_traced(own) or own.any()) for own in multipliers)


def _added_variance(task: Task, terms: Sequence[Term], theta: FloatArray) -> FloatArray:
    """That of the unseen effects in each row, for one fit."""
    pairs = zip((term.unseen() for term in terms), task.structure.places, strict=True)
    parts = [
        own**2 * (theta[as_slice(at.coordinates)] ** 2).mean()
        for own, at in pairs
        if own is not None
    ]
    return sum(parts[1:], parts[0])


def fewest_clusters(task: Task) -> int:
    pairs = zip(task.structure.terms, task.structure.places, strict=True)
    return min(len(place.coordinates) for term, place in pairs if term.unseen() is not None)


def marginal_shifts(
    task: Task, theta: FloatArray, terms: Sequence[Term], design: Design
) -> FloatArray:
    """What to add to each fit at the rows of `terms`, in standard units: (fits, rows)."""
    task, theta, terms, design = constant((task, theta, terms, design))
    xp, rows, model = namespace(task, theta, terms), task.rows, task.pooled
    problem = task.problem if model is None else model.latent(task.problem)
    own_terms = [term.marginal() for term in task.structure.terms]
    own_design = task.structure.design([term.rows() for term in own_terms], task.precision, rows)
    weight, clusters, shifts = problem.weight[:rows], fewest_clusters(task), []
    # The effects' variance is estimated too, which widens a new one's law to Student's t.
    widening = ((clusters + 1) / max(clusters - 3, 1)) ** 0.5
    for tau, own in zip(task.tau, theta, strict=True):
        variances = (_added_variance(task, some, own) for some in (own_terms, terms))
        if model is None:
            scales = [robust_scale(problem.y - problem.design.times(own), problem.weight)] * 2
        else:
            scales = [model.scale_at(own_design), model.scale_at(design)[: len(terms[0].missing())]]
        own_gain, gain = (
            v / (xp.hypot(s, v**0.5) + s + np.finfo(own.dtype).tiny)
            for s, v in zip(scales, variances, strict=True)
        )
        counted = xp.where(own_gain > 0, weight * own_gain**task.loss.power, 0)
        ratios = (problem.y[:rows] - own_design.times(own)) / xp.where(own_gain > 0, own_gain, 1)
        factor = task.loss.best_constant(ratios, tau, counted)
        shifts.append(xp.where(gain > 0, widening * xp.nan_to_num(factor) * gain, 0))
    return xp.stack(shifts)
