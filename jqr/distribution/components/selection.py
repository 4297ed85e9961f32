"""Choosing the transformation, by the likelihood of a quick location and scale fit under each.

The errors' density is left free, so their part of the likelihood is minus their entropy. A
transformation then wins by making effects add and the errors alike. Making them normal counts as a
few rows do, which decides where the rows are few or the covariates have no effect.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from jqr.additive.pooled.errors import LOGITS, ErrorLaw, expit
from jqr.additive.pooled.regression import Regressor
from jqr.additive.pooled.roles import FEW_FOR_LOCATION, FEW_FOR_SPREAD, Roles
from jqr.additive.pooled.scores import residual_share, robust_scale, scale_step
from jqr.additive.task import Task
from jqr.core.arrays import effective_rows
from jqr.core.control import update_if, while_loop
from jqr.core.dispatch import FloatArray, IntArray, namespace
from jqr.core.losses import QUANTILE
from jqr.distribution.components.transformation import SortedResponse

_REFINEMENTS = 8
# The logits of `SortedResponse.transformation`, in the order in which they are tried: none, the
# plain logarithm and logit, four shifted logarithms, some refinements of the best of those, an
# upper origin for the best so far, and two shifted logits.
_CANDIDATES = np.array(
    [
        (np.inf, np.inf),
        (-np.inf, np.inf),
        (-np.inf, -np.inf),
        *((logit, np.inf) for logit in (-1, -3.5, -6, 1.5, *[np.nan] * _REFINEMENTS)),
        (np.nan, -2),
        (-1.5, -1.5),
        (-4, -4),
    ]
)
# One that follows another, by its number, is tried only if that is the best so far.
_FOLLOWS = np.array(
    [-1, -1, -1, -1, 3, 4, 3, *[-1] * _REFINEMENTS, -1, -1, 8 + _REFINEMENTS], np.int32
)
_IS_SHIFTED = (_CANDIDATES[:, 1] == np.inf) & ~np.isinf(_CANDIDATES[:, 0])
_LEAST_GAIN = 2.0  # In log likelihood: what a refinement must promise to be tried.
# A score that falls by this much for each row is no parabola, so its top is sought by sections.
_STEEP, _GOLDEN = 0.1, 0.382
_NATURAL_COST = 1.0  # Of an origin that is not estimated.
_WIDTH = 0.5  # Of the location's loss, in the spread of T(y). It bounds the pull of a wild value.
_MOST_START = 3.0  # In log lambda. A stiffer start could miss detail.
_NORMAL_ROWS = 20  # The rows that the normal law counts for.
_WILD = 10  # In scales. In that law's variance, a larger error counts as this large.
_CELL = 4  # Entries of the errors' table in a cell of the entropy, which is half a logit.


class _Search(NamedTuple):
    tried: IntArray
    candidates: FloatArray
    scores: FloatArray
    log_ratios: FloatArray  # Where the lambdas of the next location and scale start.


def _entropy(errors: FloatArray, weight: FloatArray, rows: FloatArray) -> FloatArray:
    """From the spacings of quantiles (Vasicek 1976), shrunk toward that of a normal law."""
    xp, mass = namespace(errors), np.diff(expit(LOGITS[::_CELL])).astype(errors.dtype)
    eps, quantiles = np.finfo(errors.dtype).eps, ErrorLaw.of(errors, weight).quantiles[::_CELL]
    free = (mass * xp.log(xp.diff(quantiles) / mass + eps)).sum()
    middles = xp.clip((quantiles[1:] + quantiles[:-1]) / 2, -_WILD, _WILD)
    variance = (mass * (middles - (mass * middles).sum()) ** 2).sum()
    normal = xp.log(2 * np.pi * np.e * variance + eps) / 2
    return free + xp.maximum(normal - free, 0) * _NORMAL_ROWS / (_NORMAL_ROWS + rows)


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
    residual = (t - location.fitted) / residual_share(location.leverage)
    size = robust_scale(residual, weight) + np.finfo(t.dtype).eps * width
    step = scale_step(residual / size, weight, first=True)
    scale = of_scale.fit(of_scale.mean_request(step, log_ratios[1]), QUANTILE)
    log_scale = problem.within_used(scale.fitted) + xp.log(size)
    rows = effective_rows(weight)
    each = problem.mean(xp.log(slope) - log_scale) - _entropy(
        residual / xp.exp(log_scale), weight, rows
    )
    return rows * each - scale.edf.sum(), xp.stack([location.log_ratio, scale.log_ratio])


class _Peak(NamedTuple):
    """The top of a parabola through the best shifted logarithm and its nearest on each side.

    If a side has none, the top is that logarithm itself.

    Attributes:
        logit, score: Those of the top.
        section, drop: The golden section of the wider side, and how far the score falls across it.
    """

    logit: FloatArray
    score: FloatArray
    section: FloatArray
    drop: FloatArray

    @staticmethod
    def of(now: _Search) -> "_Peak":
        xp, logits = namespace(now), now.candidates[:, 0]
        scores = xp.where(_IS_SHIFTED, now.scores, -np.inf)
        best = scores.argmax()
        offsets = xp.where(scores > -np.inf, logits - logits[best], 0)
        gaps = xp.stack([xp.where(side * offsets > 0, abs(offsets), np.inf) for side in (-1, 1)])
        sides = gaps.argmin(1)
        offsets, drops = offsets[sides], scores[best] - scores[sides]
        slopes, wider = -drops / offsets, abs(offsets).argmax()
        curvature = (slopes[1] - slopes[0]) / (offsets[1] - offsets[0])
        shift = (offsets[0] - slopes[0] / curvature) / 2
        changes = xp.stack([shift, -curvature * shift**2, _GOLDEN * offsets[wider], drops[wider]])
        changes = xp.where((gaps.min(1) < np.inf).all() & (curvature < 0), changes, 0)
        shift, gain, section, drop = changes
        return _Peak(logits[best] + shift, scores[best] + gain, logits[best] + section, drop)


def choose_logits(
    latent: Task, response: SortedResponse, design_effect: FloatArray, roles: Roles
) -> FloatArray:
    """The best transformation's pair of logits.

    Args:
        latent, response: Of the latent response.
        design_effect: That of the intercept and of each term.
        roles: The terms of each predictor.
    """
    (xp, dtype), structure, problem = latent.precision, latent.structure, latent.problem
    candidates, is_shifted = xp.asarray(_CANDIDATES, dtype), xp.asarray(_IS_SHIFTED)
    regressor = partial(Regressor.of, structure, problem, design_effect)
    regressors = [
        regressor(Roles.held(roles.location, structure), ridge=False).wary(FEW_FOR_LOCATION),
        regressor(Roles.held(roles.scale, structure), ridge=True).wary(FEW_FOR_SPREAD),
    ]
    # An origin is charged as by Schwarz's criterion. An upper one, which is rarer, counts twice.
    rows = (problem.weight > 0).sum(dtype=dtype)
    costs = xp.log(rows) * np.array([0.5, 1], dtype)

    def score(logits: FloatArray, now: _Search) -> _Search:
        is_own = xp.arange(len(candidates)) == now.tried
        transformation = response.transformation(logits)
        t, slope = transformation.apply(problem.y), transformation.derivative(problem.y)
        found, log_ratios = _log_likelihood(regressors, t, slope, now.log_ratios)
        cost = xp.where(logits == -np.inf, _NATURAL_COST, costs * (logits < np.inf)).sum()
        found = found / design_effect[0] - cost
        return now._replace(
            candidates=xp.where(is_own[:, None], logits[None], now.candidates),
            scores=xp.where(is_own & xp.isfinite(found), found, now.scores),
            log_ratios=xp.clip(xp.nan_to_num(log_ratios), -_MOST_START, _MOST_START),
        )

    def advance(now: _Search) -> _Search:
        own, follows = now.candidates[now.tried], xp.asarray(_FOLLOWS)[now.tried]
        peak, best = _Peak.of(now), now.scores.argmax()
        is_steep = peak.drop > _STEEP * rows + 2 * _LEAST_GAIN
        vertex = xp.where(is_steep, peak.section, peak.logit)
        refines = xp.isnan(own[0]) & is_shifted[now.tried]
        logits = xp.where(xp.isnan(own), xp.where(refines, vertex, now.candidates[best, 0]), own)
        # A shifted logarithm need not yet have beaten the plain one.
        leader = xp.where(
            is_shifted[now.tried] & (now.candidates[:, 0] == -np.inf), -np.inf, now.scores
        )
        wanted = (follows < 0) | (follows == leader.argmax())
        wanted &= ~refines | is_steep | (peak.score > now.scores[best] + _LEAST_GAIN)
        wanted &= ((own > -np.inf) | xp.isnan(own) | xp.isfinite(response.natural)).all()
        now = update_if(xp, wanted, partial(score, logits), now)
        return now._replace(tried=now.tried + 1)

    start = _Search(
        xp.zeros((), np.int32),
        candidates,
        xp.full(len(candidates), -np.inf, dtype),
        xp.zeros((2, len(regressors[0].design_effect)), dtype),
    )
    end = while_loop(xp, lambda now: now.tried < len(candidates), advance, start)
    best = end.scores.argmax()
    return xp.where(
        is_shifted[best] & np.array([True, False]), _Peak.of(end).logit, end.candidates[best]
    )
