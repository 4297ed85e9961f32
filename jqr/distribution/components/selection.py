"""Choosing the transformation, by the likelihood of a quick location and scale fit under each.

The errors' density is left free, so their part of the likelihood is minus their entropy. A
transformation then wins by making effects add and the errors alike, and not by making them normal.
"""

from typing import NamedTuple

import numpy as np

from jqr.additive.pooled.errors import LOGITS, ErrorLaw, expit
from jqr.additive.pooled.regression import Regressor
from jqr.additive.pooled.roles import Roles
from jqr.additive.pooled.scores import robust_scale, scale_step
from jqr.additive.task import Task
from jqr.core.control import update_if, while_loop
from jqr.core.dispatch import FloatArray, IntArray, namespace
from jqr.core.losses import QUANTILE
from jqr.distribution.components.transformation import SortedResponse

# The logits of `SortedResponse.transformation`, in the order in which they are tried: none, four
# logarithms, an upper origin for the best of those, and two logits. One that follows another, by
# its number, is tried only if that is the best so far.
_CANDIDATES = np.array(
    [
        (np.inf, np.inf),
        *((logit, np.inf) for logit in (-1, -3.5, -6, 1.5)),
        (np.nan, -2),
        (-1.5, -1.5),
        (-4, -4),
    ]
)
_FOLLOWS = np.array([-1, -1, 1, 2, 1, -1, -1, 6], np.int32)
# The logarithms in order of their logits, between which a parabola interpolates.
_LOGARITHMS, _SPACING = np.array([3, 2, 1, 4]), 2.5
_MOST_CORRECTED = 0.5  # The most leverage for which a residual is corrected.
_WIDTH = 0.5  # Of the location's loss, in the spread of T(y). It bounds the pull of a wild value.
_MOST_START = 3.0  # In log lambda. A stiffer start could miss detail.
_CELL = 4  # Entries of the errors' table in a cell of the entropy, which is half a logit.


class _Search(NamedTuple):
    tried: IntArray
    candidates: FloatArray
    scores: FloatArray
    log_ratios: FloatArray  # Where the lambdas of the next location and scale start.


def _entropy(errors: FloatArray, weight: FloatArray) -> FloatArray:
    """From the spacings of quantiles (Vasicek 1976)."""
    xp, mass = namespace(errors), np.diff(expit(LOGITS[::_CELL])).astype(errors.dtype)
    spacings = xp.diff(ErrorLaw.of(errors, weight).quantiles[::_CELL])
    return (mass * xp.log(spacings / mass + np.finfo(errors.dtype).eps)).sum()


def _log_likelihood(
    regressors: list[Regressor], t: FloatArray, slope: FloatArray, log_ratios: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """With leave-one-out residuals, and less the scale's edf; and the new `log_ratios`."""
    (of_location, of_scale), problem = regressors, regressors[0].problem
    xp, weight, centre = (
        namespace(problem),
        problem.weight,
        QUANTILE.best_constant(t, 0.5, problem.weight),
    )
    width = _WIDTH * robust_scale(t - centre, weight) + np.finfo(t.dtype).eps ** 0.5
    start = centre * (np.arange(len(of_location.aliased)) == 0)
    request = of_location.request(
        t, 0.5, width, start=start, log_ratio=log_ratios[0], leverages=True
    )
    location = of_location.fit(request, QUANTILE)
    residual = (t - location.fitted) / (1 - xp.minimum(location.leverage, _MOST_CORRECTED))
    size = robust_scale(residual, weight) + np.finfo(t.dtype).eps * width
    step = scale_step(residual / size, weight, first=True)
    scale = of_scale.fit(of_scale.mean_request(step, log_ratios[1]), QUANTILE)
    log_scale = problem.within_used(scale.fitted) + xp.log(size)
    each = problem.mean(xp.log(slope) - log_scale) - _entropy(residual / xp.exp(log_scale), weight)
    rows = weight.sum() ** 2 / (weight**2).sum()
    return rows * each - scale.edf.sum(), xp.stack([location.log_ratio, scale.log_ratio])


def choose_logits(latent: Task, design_effect: FloatArray, roles: Roles) -> FloatArray:
    """The best transformation's pair of logits.

    Args:
        latent: Its response is the latent one.
        design_effect: That of the intercept and of each term.
        roles: The terms of each predictor.
    """
    (xp, dtype), structure, problem = latent.precision, latent.structure, latent.problem
    response, candidates = (
        SortedResponse.of(problem.y, problem.weight),
        xp.asarray(_CANDIDATES, dtype),
    )
    regressors = [
        Regressor.of(structure, problem, design_effect, Roles.held(terms, structure), ridge=ridge)
        for terms, ridge in ((roles.location, False), (roles.scale, True))
    ]

    # An origin is charged as by Schwarz's criterion. An upper one, which is rarer, counts twice.
    costs = xp.log((problem.weight > 0).sum(dtype=dtype)) * np.array([0.5, 1], dtype)

    def score(now: _Search) -> _Search:
        own, is_own = now.candidates[now.tried], xp.arange(len(candidates)) == now.tried
        logits = xp.where(xp.isnan(own), now.candidates[now.scores.argmax()], own)
        transformation = response.transformation(logits)
        t, slope = transformation.apply(problem.y), transformation.derivative(problem.y)
        found, log_ratios = _log_likelihood(regressors, t, slope, now.log_ratios)
        found = found / design_effect[0] - xp.where(xp.isfinite(logits), costs, 0).sum()
        return now._replace(
            candidates=xp.where(is_own[:, None], logits[None], now.candidates),
            scores=xp.where(is_own & xp.isfinite(found), found, now.scores),
            log_ratios=xp.clip(xp.nan_to_num(log_ratios), -_MOST_START, _MOST_START),
        )

    def advance(now: _Search) -> _Search:
        follows = xp.asarray(_FOLLOWS)[now.tried]
        now = update_if(xp, (follows < 0) | (follows == now.scores.argmax()), score, now)
        return now._replace(tried=now.tried + 1)

    start = _Search(
        xp.zeros((), np.int32),
        candidates,
        xp.full(len(candidates), -np.inf, dtype),
        xp.zeros((2, len(regressors[0].design_effect)), dtype),
    )
    _, tried, scores, _ = while_loop(xp, lambda now: now.tried < len(candidates), advance, start)
    before, middle, after = (scores[_LOGARITHMS[at : at + 2]] for at in range(3))
    shifts = _SPACING / 2 * (after - before) / (2 * middle - before - after)
    is_best = (_LOGARITHMS[1:3] == scores.argmax()) & xp.isfinite(shifts)
    return tried[scores.argmax()] + xp.where(is_best, shifts, 0).sum()
