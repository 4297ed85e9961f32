"""Predictions for clusters that the fit never saw, or over all clusters.

A random effect of zero gives the quantile of a typical cluster. The marginal one lies further out,
by k (sqrt(scale^2 + v) - scale), where v is the variance that the unknown effects add to a row.
The constant k makes that right for the rows of the fit, taken without their own effects, so the
effects need not be normal. If they multiply the response, v grows with the row's scale, so its
power of that scale is chosen on the same rows.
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

_POWERS = 0, 1, 2  # Of the scale in v: from effects that add to effects that multiply.


def has_unseen(terms: Sequence[Term]) -> bool:
    """Whether a row may have a random effect that the fit never saw."""
    multipliers = (term.unseen() for term in terms)
    return any(own is not None and (is_traced(own) or own.any()) for own in multipliers)


def added_variance(task: Task, terms: Sequence[Term], theta: FloatArray) -> FloatArray:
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


def _gains(scale: FloatArray, variance: FloatArray) -> FloatArray:
    """sqrt(scale^2 + variance) - scale, without cancellation."""
    hypot = namespace(scale, variance).hypot(scale, variance**0.5)
    return variance / (hypot + scale + np.finfo(variance.dtype).tiny)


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
    if model is not None:
        typical = model.typical_scale(problem)
        scales = [model.scale_at(own_design), model.scale_at(design)[: len(terms[0].missing())]]
    for tau, own in zip(task.tau, theta, strict=True):
        variances = [added_variance(task, some, own) for some in (own_terms, terms)]
        if model is None:  # Each fit then has one scale of its own.
            typical = robust_scale(problem.y - problem.design.times(own), problem.weight)
            scales = [typical] * 2
        residual, risks, options = problem.y[:rows] - own_design.times(own), [], []
        for power in _POWERS[: 1 if model is None else None]:
            own_gain, gain = (
                _gains(s, v * (s / typical) ** power)
                for s, v in zip(scales, variances, strict=True)
            )
            counted = xp.where(own_gain > 0, weight * own_gain**task.loss.power, 0)
            ratios = residual / xp.where(own_gain > 0, own_gain, 1)
            factor = xp.nan_to_num(task.loss.best_constant(ratios, tau, counted))
            risks.append((weight * task.loss.value(residual - factor * own_gain, tau)).sum())
            options.append(xp.where(gain > 0, widening * factor * gain, 0))
        shifts.append(xp.stack(options)[xp.stack(risks).argmin()])
    return xp.stack(shifts)
