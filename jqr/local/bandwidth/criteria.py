"""Criteria for a bandwidth. Each gives a score for every curve of a setting; lower is better."""

import math
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax import lax

from jqr.core import checks
from jqr.core.arrays import concatenated, in_chunks, pick
from jqr.core.dispatch import FloatArray, IntArray, namespace, portable
from jqr.core.parallel import memory_budget
from jqr.core.threads import progress
from jqr.local.bandwidth.plug_in import PlugIn, plug_in_estimates
from jqr.local.method import LocalMethod
from jqr.local.setting import FIT_BYTES, Setting
from jqr.local.sweep import CurveParameters, PointFits

type BandwidthCriterion = Literal[
    "auto", "cv", "gcv", "aicc", "rice", "aic", "sparsity", "plug-in", "yu-jones"
]

PENALISED = ("gcv", "aicc", "rice", "aic", "sparsity")
RULES = ("plug-in", "yu-jones")
CRITERIA = ("auto", "cv", *PENALISED, *RULES)


def check_criterion(criterion: str, method: LocalMethod) -> None:
    """Refuse a criterion that is unknown, or that does not apply to the method."""
    checks.one_of("criterion", criterion, CRITERIA)
    if criterion == "yu-jones" and not method.loss.kinked:
        raise ValueError('criterion="yu-jones" is for quantiles only; use "plug-in".')
    if criterion in RULES and method.degree == 0:
        raise ValueError(f'criterion="{criterion}" is for degree=1; use "auto" or "cv".')


class CurveScores(NamedTuple):
    """The value of a criterion for each curve.

    Attributes:
        scores: The criterion, in the caller's units. It is infinite where it is undefined.
        traces: The sum of the leverages of the scored rows.
        optimum: For a rule, the best bandwidth in standard units, and otherwise None.
        failed: The number of fits that were made but did not converge.
    """

    scores: FloatArray
    traces: FloatArray
    optimum: FloatArray | None
    failed: IntArray


def penalty(criterion: str, mean_leverage: FloatArray, rows: FloatArray) -> FloatArray:
    """The penalising function Psi of a criterion. It is infinite where its formula breaks down.

    References:
        Hurvich, Simonoff and Tsai (1998), Smoothing parameter selection in nonparametric regression
        using an improved Akaike information criterion.
    """
    xp = namespace(mean_leverage)
    if criterion == "aic":
        return 2 * mean_leverage
    charged = {"gcv": mean_leverage, "rice": 2 * mean_leverage}
    remainder = 1 - charged.get(criterion, mean_leverage + 2 / rows)
    safe = xp.where(remainder > 0, remainder, 1)
    logarithmic = {"gcv": -2 * xp.log(safe), "rice": -xp.log(safe)}
    return xp.where(remainder > 0, logarithmic.get(criterion, (1 + mean_leverage) / safe), xp.inf)


@portable
def _scores_of_fits(
    setting: Setting,
    within: FloatArray,
    fits: PointFits,
    left_out: PointFits | None,
    plug_in: PlugIn | None,
    *,
    criterion: str,
) -> CurveScores:
    """Score fits of shape (curves, rows), and for cross-validation their leave-one-out versions."""
    sample, loss, (low, high) = setting.sample, setting.method.loss, within
    xp, unit = namespace(sample.x), sample.precision.cast(sample.y_scale.unit)
    scored = (sample.weight > 0) & (low <= sample.x) & (sample.x <= high)
    rows = scored.sum(dtype=unit.dtype)

    def by_curve(values: FloatArray) -> FloatArray:
        return xp.broadcast_to(values, fits.value.shape)

    def mean(values: FloatArray) -> FloatArray:
        weight = by_curve(xp.where(scored, sample.weight, 0))
        return (weight * xp.where(by_curve(scored), values, 0)).sum(-1) / weight.sum(-1)

    judged = fits if left_out is None else left_out
    made = by_curve(scored) & ~xp.isnan(judged.value)
    value = xp.where(made, judged.value, 0)
    traces = xp.where(by_curve(scored), fits.leverage, 0).sum(-1)
    mean_loss = mean(loss.value(by_curve(sample.y) - value, setting.tau[..., None]))
    if criterion == "cv":
        scores = mean_loss * unit**loss.power
    elif criterion in PENALISED:
        mean_leverage = traces / rows * (1 if plug_in is None else plug_in.optimism)
        log_loss = xp.where(mean_loss > 0, xp.log(xp.where(mean_loss > 0, mean_loss, 1)), xp.inf)
        log_variance = 2 / loss.power * log_loss + 2 * xp.log(unit)
        scores = log_variance + penalty(criterion, mean_leverage, rows)
    else:
        assert plug_in is not None
        if criterion == "auto":  # The excess loss, to second order.
            scores = mean(plug_in.curvature * (value - plug_in.curve) ** 2) / 2 * unit**loss.power
        else:  # The asymptotic squared bias grows as h^4, and the variance falls as 1 / h.
            ratio = setting.bandwidth / plug_in.bandwidth
            scores = plug_in.least_risk * (ratio**4 + 4 / ratio) / 5 * unit**2
    defined = (made == by_curve(scored)).all(-1) & ~xp.isnan(scores)
    optimum = plug_in.bandwidth if plug_in is not None and criterion in RULES else None
    failed = (made & ~judged.converged).sum(-1)
    return CurveScores(xp.where(defined, scores, xp.inf), traces, optimum, failed)


def score_curves(
    setting: Setting, criterion: str, within: FloatArray, *, traces: bool = True
) -> CurveScores:
    """Score each curve, a few at a time so that memory stays bounded.

    Args:
        within: The least and the greatest standard x of the rows to score.
        traces: If false, cross-validation skips the fits that keep every row, and the traces that
            it returns mean nothing.

    Returns:
        Arrays in the batch shape.
    """
    sample, method, cv = setting.sample, setting.method, criterion == "cv"
    by_level = None
    if criterion in ("auto", "sparsity", *RULES):
        by_level = plug_in_estimates(setting, within, normal=criterion == "yu-jones")

    def score_chunk(chunk: tuple[IntArray, CurveParameters]) -> CurveScores:
        level, curves = chunk
        some = Setting(sample, curves.tau, curves.bandwidth, curves.smoothing, method)
        left_out = some.sweep(leave_out=True) if cv else None
        fits = left_out if left_out is not None and not traces else some.sweep()
        plug_in = pick(by_level, level)
        return _scores_of_fits(some, within, fits, left_out, plug_in, criterion=criterion)

    every, count = (setting.level_index(), setting.curves()), math.prod(setting.batch)
    chunks = -(-count // max(1, memory_budget() // ((1 + cv) * FIT_BYTES * len(sample.x))))
    if chunks <= 1:
        found = score_chunk(every)
    elif sample.precision.xp is np:
        parts = progress(np.array_split(np.arange(count), chunks), "Scoring")
        found = concatenated([score_chunk(pick(every, own)) for own in parts])
    else:
        found = lax.map(score_chunk, pick(every, in_chunks(count, -(-count // chunks))))
    return jax.tree.map(lambda values: values.ravel()[:count].reshape(setting.batch), found)
