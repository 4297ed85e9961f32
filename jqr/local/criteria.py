"""Criteria for a bandwidth. Each gives a score for every curve of a setting; lower is better."""

import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from jqr import checks
from jqr.arrays import AnyArray, constant, namespace
from jqr.jobs import progress
from jqr.local.kernels import canonical
from jqr.local.pilot import Pilot, best_guess, fit_level, fit_pilot, free_curve
from jqr.local.sample import Sample, sorted_table
from jqr.local.setting import FIT_BYTES, Setting
from jqr.local.sweep import Fits, Method
from jqr.local.windows import Table
from jqr.losses import LOSSES, normal_density, plain_loss
from jqr.parallel import memory_budget
from jqr.precision import compiled, portable

PENALISED = ("gcv", "aicc", "rice", "aic", "sparsity")
RULES = ("plug-in", "yu-jones")
CRITERIA = ("auto", "cv", *PENALISED, *RULES)


def check_criterion(criterion: str, method: Method) -> None:
    checks.one_of("criterion", criterion, CRITERIA)
    if criterion == "yu-jones" and method.loss != "quantile":
        raise ValueError(
            'criterion="yu-jones" is for quantiles only; use "plug-in" for expectiles.'
        )
    if criterion in RULES and method.degree == 0:
        raise ValueError(
            f'criterion="{criterion}" is for degree=1; use "auto" or "cv" for constants.'
        )


class Scores(NamedTuple):
    scores: AnyArray
    traces: AnyArray
    optimum: AnyArray | None  # Of a rule, which has it in closed form.
    failed: AnyArray  # How many fits were made and did not converge.


class _Guide(NamedTuple):
    """What the pilot says of one level."""

    curve: Array
    curvature: Array
    optimism: Array  # The optimism of the mean loss for a unit of leverage, over the mean loss.
    optimum: Array
    least_risk: Array  # The mean squared error at that optimum.


def _rule(
    pilot: Pilot, scored: Array, bend: Array, variance: Array, method: Method
) -> tuple[Array, Array]:
    """The bandwidth of least asymptotic mean squared error over the scored rows, and that error."""
    between = scored[1:] & scored[:-1]
    integral = (between * jnp.diff(pilot.x) * (variance[1:] + variance[:-1]) / 2).sum()
    bias = pilot.mean(scored * bend**2)
    kernel, rows = method.shape, pilot.weight.sum() ** 2 / (pilot.weight**2).sum()
    best = canonical(kernel) * (integral / (rows * bias + jnp.finfo(bias.dtype).tiny)) ** 0.2
    risk = 1.25 * kernel.integral(0, 2) / kernel.integral(0) ** 2 * integral / (rows * best)
    return jnp.nan_to_num(best, nan=jnp.inf) * pilot.span, risk / pilot.mean(scored)


@compiled
def _guides(
    table: Table, tau: Array, within: Array, x: Array, *, method: Method, criterion: str
) -> _Guide:
    pilot = fit_pilot(table)
    scored = (pilot.weight > 0) & (within[0] <= table.x) & (table.x <= within[1])

    def one(tau: Array) -> _Guide:
        level = fit_level(pilot, tau, method.loss)
        spent = pilot.mean(scored * plain_loss(pilot.y - level.curve, tau, method.loss))
        optimism = pilot.mean(scored * level.noise**2 * level.curvature) / spent
        if criterion == "yu-jones":
            rough = pilot.location, pilot.y - pilot.location
            mean, z = pilot.smooth(*rough, jnp.ones_like(pilot.x)), ndtri(tau)
            variance = pilot.mean(scored * (pilot.y - mean(pilot.x)) ** 2) / pilot.mean(scored)
            variance *= tau * (1 - tau) / normal_density(z) ** 2
            rule = _rule(
                pilot, scored, mean.bend(pilot.x), jnp.full_like(pilot.x, variance), method
            )
        else:
            rule = _rule(
                pilot, scored, free_curve(pilot, level).bend(pilot.x), level.noise**2, method
            )
        row = jnp.minimum(jnp.searchsorted(table.x, x), table.size - 1)
        # A squared loss is optimistic by twice the leverage, as its penalty already says.
        optimism /= 1 if method.loss == "quantile" else 2
        return _Guide(best_guess(pilot, level)[row], level.curvature[row], optimism, *rule)

    return lax.map(one, tau)


def penalty(criterion: str, share: AnyArray, rows: AnyArray) -> AnyArray:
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
    sample: Sample,
    fits: Fits,
    tau: AnyArray,
    bandwidth: AnyArray,
    within: AnyArray,
    left_out: Fits | None,
    guide: _Guide | None,
    *,
    loss: str,
    criterion: str,
) -> Scores:
    """Scores in the caller's units, from fits whose last axis runs over the rows."""
    xp, unit = namespace(sample.x), sample.precision.cast(sample.y_scale.unit)
    scored = (sample.weight > 0) & (within[0] <= sample.x) & (sample.x <= within[1])
    rows = scored.sum(dtype=unit.dtype)

    def spread(values: AnyArray) -> AnyArray:
        return xp.broadcast_to(values, fits.value.shape)

    def mean(values: AnyArray) -> AnyArray:
        weight = spread(xp.where(scored, sample.weight, 0))
        return (weight * xp.where(spread(scored), values, 0)).sum(-1) / weight.sum(-1)

    judged = fits if left_out is None else left_out
    made = spread(scored) & ~xp.isnan(judged.value)
    value = xp.where(made, judged.value, 0)
    traces = xp.where(spread(scored), fits.leverage, 0).sum(-1)
    spent, power = (
        mean(plain_loss(spread(sample.y) - value, tau[..., None], loss)),
        LOSSES[loss].power,
    )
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
            ratio = bandwidth / guide.optimum
            scores = guide.least_risk * (ratio**4 + 4 / ratio) / 5 * unit**2
    sound = (made == spread(scored)).all(-1) & ~xp.isnan(scores)
    optimum = guide.optimum if guide is not None and criterion in RULES else None
    return Scores(
        xp.where(sound, scores, xp.inf), traces, optimum, (made & ~judged.converged).sum(-1)
    )


def score(setting: Setting, criterion: str, within: AnyArray, *, traces: bool = True) -> Scores:
    """Score each curve on the rows whose standard x is `within`, a few curves at a time.

    Without `traces`, cross-validation is spared the fits that keep every row.
    """
    sample, method, cv, batch = setting.sample, setting.method, criterion == "cv", setting.batch
    xp, count = sample.precision.xp, math.prod(batch)
    guides = None
    if criterion in ("auto", "sparsity", *RULES):
        levels, x = constant((setting.tau.ravel(), sample.x))
        guides = _guides(
            sorted_table(sample), levels, within, x, method=method, criterion=criterion
        )

    def chunk(members: tuple[AnyArray, ...]) -> Scores:
        level, tau, bandwidth, width = members
        some = Setting(sample, tau, bandwidth, width, method)
        left_out = some.sweep(leave_out=True) if cv else None
        fits = left_out if left_out is not None and not traces else some.sweep()
        guide = jax.tree.map(lambda values: values[level], guides)
        return _reduce(
            sample,
            fits,
            tau,
            bandwidth,
            within,
            left_out,
            guide,
            loss=method.loss,
            criterion=criterion,
        )

    level = np.broadcast_to(np.arange(setting.tau.size).reshape(setting.tau.shape), batch).ravel()
    members = level, *setting.members()
    chunks = -(-count // max(1, memory_budget() // ((1 + cv) * FIT_BYTES * len(sample.x))))
    if chunks <= 1:
        found = chunk(members)
    elif xp is np:
        picks = progress(np.array_split(np.arange(count), chunks), "Scoring")
        parts = [chunk(jax.tree.map(operator.itemgetter(own), members)) for own in picks]
        found = jax.tree.map(lambda *values: np.concatenate(values), *parts)
    else:
        order = np.minimum(np.arange(count + -count % chunks), count - 1).reshape(chunks, -1)
        found = lax.map(chunk, jax.tree.map(operator.itemgetter(order), members))
    return jax.tree.map(lambda values: values.ravel()[:count].reshape(batch), found)
