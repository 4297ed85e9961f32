"""Choosing the transformation, by the likelihood of a quick location and scale fit under each.

The errors' density is left free, so their part of the likelihood is minus their entropy. A
transformation then wins by making effects add and the errors alike, and not by making them normal.
"""

from functools import partial

import numpy as np

from jqr.additive.pooled.atoms import find_atoms
from jqr.additive.pooled.errors import LOGITS, ErrorLaw, expit
from jqr.additive.pooled.roles import Roles
from jqr.additive.pooled.scores import LOCATION_WIDTHS, robust_scale, scale_step
from jqr.additive.task import Task
from jqr.core.control import map_alike
from jqr.core.dispatch import FloatArray, namespace
from jqr.core.losses import QUANTILE
from jqr.distribution.transformation import SortedResponse

NONE = np.inf, np.inf
# The logits of `SortedResponse.transformation`. Logarithms are by far the commonest, so they have
# the finest grid, between whose points a parabola interpolates.
_LOGARITHMS, _SPACING = (-5.0, -2.5, 0.0, 2.5), 2.5
_CANDIDATES = np.array(
    [NONE, *((logit, np.inf) for logit in _LOGARITHMS), (np.inf, -2), (-4, -4), (-1.5, -1.5)]
)
_AGAINST_ORIGIN = 2.0  # The log prior odds against each origin.
_MOST_CORRECTED = 0.5  # The most leverage for which a residual is corrected.
_CELL = 4  # Entries of the errors' table in a cell of the entropy, which is half a logit.


def _entropy(errors: FloatArray, weight: FloatArray) -> FloatArray:
    """From the spacings of quantiles (Vasicek 1976)."""
    xp, mass = namespace(errors), np.diff(expit(LOGITS[::_CELL])).astype(errors.dtype)
    spacings = xp.diff(ErrorLaw.of(errors, weight).quantiles[::_CELL])
    return (mass * xp.log(spacings / mass + np.finfo(errors.dtype).eps)).sum()


def _log_likelihood(
    pilot: Task, response: SortedResponse, roles: Roles, logits: FloatArray
) -> FloatArray:
    """Per row, with leave-one-out residuals and less the scale's degrees of freedom."""
    model, problem, structure = pilot.pooled, pilot.problem, pilot.structure
    assert model is not None
    xp, weight, transformation = namespace(problem), problem.weight, response.transformation(logits)
    t, slope = transformation.apply(problem.y), transformation.derivative(problem.y)
    if model.rank is not None:  # An atom's probability is the density times its interval's length.
        atoms = find_atoms(t, weight)
        lower, upper = atoms.reach(t)
        t, slope = atoms.spread(t, model.rank), xp.where(upper > lower, upper - lower, slope)

    spread = robust_scale(t, weight)
    guess = transformation.apply(
        problem.design.times(model.location.theta)
        + response.transformation(xp.asarray(NONE, t.dtype)).centre
    )
    noise = (
        xp.minimum(robust_scale(t - guess, weight), spread) + np.finfo(t.dtype).eps ** 0.4 * spread
    )
    regressor = model.regressor(structure, problem, ridge=False)
    request = regressor.request(
        t, 0.5, LOCATION_WIDTHS[0] * noise, first_width=spread, leverages=True
    )
    location = regressor.fit(request, QUANTILE)
    residual = (t - location.fitted) / (1 - xp.minimum(location.leverage, _MOST_CORRECTED))

    regressor = roles.regressor(roles.scale, model, structure, problem)
    step = scale_step(residual / robust_scale(residual, weight), weight, first=True)
    fit = regressor.fit(regressor.mean_request(step), QUANTILE)
    log_scale = problem.within_used(fit.fitted)
    entropy = _entropy(residual * xp.exp(-log_scale) / noise, weight) + xp.log(noise)
    rows = weight.sum() ** 2 / (weight**2).sum()
    return rows * (problem.mean(xp.log(slope) - log_scale) - entropy) - fit.edf.sum()


def choose_logits(pilot: Task, response: SortedResponse, roles: Roles) -> FloatArray:
    """The best transformation's pair of logits.

    Args:
        pilot: Its response is the latent one. Its bases and pooled model are from no transformation.
        response: That response, sorted.
        roles: The terms of each predictor.
    """
    xp, dtype = pilot.precision
    candidates = xp.asarray(_CANDIDATES, dtype)
    found = xp.stack(
        map_alike(xp, partial(_log_likelihood, pilot, response, roles), list(candidates))
    )
    scores = xp.where(xp.isfinite(found), found, -np.inf)
    scores -= _AGAINST_ORIGIN * np.isfinite(_CANDIDATES).sum(1).astype(dtype)
    best = scores.argmax()
    before, after = scores[xp.maximum(best - 1, 0)], scores[xp.minimum(best + 1, len(scores) - 1)]
    shift = xp.nan_to_num((after - before) / (2 * scores[best] - before - after)) / 2
    is_inner = (best > 1) & (best < len(_LOGARITHMS))
    return candidates[best] + xp.where(is_inner, _SPACING * shift, 0)
