"""Criteria for a bandwidth. Each gives a score for every curve of a setting; lower is better."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jqr.core import checks
from jqr.core.arrays import concatenated, in_chunks, pick
from jqr.core.dispatch import FloatArray, namespace, portable
from jqr.core.parallel import memory_budget
from jqr.core.threads import progress
from jqr.local.bandwidth.plug_in import Guide, guides
from jqr.local.setting import FIT_BYTES, Setting
from jqr.local.sweep import Fits, Method

PENALISED = ("gcv", "aicc", "rice", "aic", "sparsity")
RULES = ("plug-in", "yu-jones")
CRITERIA = ("auto", "cv", *PENALISED, *RULES)


def check_criterion(criterion: str, method: Method) -> None:
    checks.one_of("criterion", criterion, CRITERIA)
    if criterion == "yu-jones" and not method.loss.kinked:
        raise ValueError('criterion="yu-jones" is for quantiles only; use "plug-in".')
    if criterion in RULES and method.degree == 0:
        raise ValueError(f'criterion="{criterion}" is for degree=1; use "auto" or "cv".')


class Scores(NamedTuple):
    scores: FloatArray
    traces: FloatArray
    optimum: FloatArray | None  # Of a rule, which has it in closed form.
    failed: FloatArray  # How many fits were made and did not converge.


def penalty(criterion: str, share: FloatArray, rows: FloatArray) -> FloatArray:
    """Psi at the mean leverage `share`; infinite where its formula breaks down."""
    xp = namespace(share)
    if criterion == "aic":
        return 2 * share
    room = 1 - {"gcv": share, "rice": 2 * share}.get(criterion, share + 2 / rows)
    safe = xp.where(room > 0, room, 1)
    logarithmic = {"gcv": -2 * xp.log(safe), "rice": -xp.log(safe)}
    return xp.where(room > 0, logarithmic.get(criterion, (1 + share) / safe), xp.inf)


@portable
def _reduce(
    setting: Setting,
    within: FloatArray,
    fits: Fits,
    left_out: Fits | None,
    guide: Guide | None,
    *,
    criterion: str,
) -> Scores:
    """Scores in the caller's units, from fits whose last axis runs over the rows."""
    sample, loss = setting.sample, setting.method.loss
    xp, unit = namespace(sample.x), sample.precision.cast(sample.y_scale.unit)
    scored = (sample.weight > 0) & (within[0] <= sample.x) & (sample.x <= within[1])
    rows = scored.sum(dtype=unit.dtype)

    def spread(values: FloatArray) -> FloatArray:
        return xp.broadcast_to(values, fits.value.shape)

    def mean(values: FloatArray) -> FloatArray:
        weight = spread(xp.where(scored, sample.weight, 0))
        return (weight * xp.where(spread(scored), values, 0)).sum(-1) / weight.sum(-1)

    judged = fits if left_out is None else left_out
    made = spread(scored) & ~xp.isnan(judged.value)
    value = xp.where(made, judged.value, 0)
    traces = xp.where(spread(scored), fits.leverage, 0).sum(-1)
    spent = mean(loss.value(spread(sample.y) - value, setting.tau[..., None]))
    power = loss.power
    if criterion == "cv":
        scores = spent * unit**power
    elif criterion in PENALISED:
        share = traces / rows * (1 if guide is None else guide.optimism)
        logarithm = xp.where(spent > 0, xp.log(xp.where(spent > 0, spent, 1)), xp.inf)
        scores = 2 / power * logarithm + 2 * xp.log(unit) + penalty(criterion, share, rows)
    else:
        assert guide is not None
        if criterion == "auto":
            scores = mean(guide.curvature * (value - guide.curve) ** 2) / 2 * unit**power
        else:
            ratio = setting.bandwidth / guide.optimum
            scores = guide.least_risk * (ratio**4 + 4 / ratio) / 5 * unit**2
    sound = (made == spread(scored)).all(-1) & ~xp.isnan(scores)
    optimum = guide.optimum if guide is not None and criterion in RULES else None
    failed = (made & ~judged.converged).sum(-1)
    return Scores(xp.where(sound, scores, xp.inf), traces, optimum, failed)


def score(setting: Setting, criterion: str, within: FloatArray, *, traces: bool = True) -> Scores:
    """Score each curve on the rows whose standard x is `within`, a few curves at a time.

    Without `traces`, cross-validation is spared the fits that keep every row.
    """
    sample, method, cv = setting.sample, setting.method, criterion == "cv"
    guided = criterion in ("auto", "sparsity", *RULES)
    by_level = guides(setting, within, criterion == "yu-jones") if guided else None

    def chunk(members: tuple[FloatArray, ...]) -> Scores:
        level, tau, bandwidth, width = members
        some = Setting(sample, tau, bandwidth, width, method)
        left_out = some.sweep(leave_out=True) if cv else None
        fits = left_out if left_out is not None and not traces else some.sweep()
        return _reduce(some, within, fits, left_out, pick(by_level, level), criterion=criterion)

    members, count = (setting.level_of_member(), *setting.members()), math.prod(setting.batch)
    chunks = -(-count // max(1, memory_budget() // ((1 + cv) * FIT_BYTES * len(sample.x))))
    if chunks <= 1:
        found = chunk(members)
    elif sample.precision.xp is np:
        parts = progress(np.array_split(np.arange(count), chunks), "Scoring")
        found = concatenated([chunk(pick(members, own)) for own in parts])
    else:
        found = lax.map(chunk, pick(members, in_chunks(count, -(-count // chunks))))
    return jax.tree.map(lambda values: values.ravel()[:count].reshape(setting.batch), found)
