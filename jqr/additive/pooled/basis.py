"""Choosing a spline's basis from the data: its knots, its size and how its smoothness varies.

The candidates are compared by their marginal likelihood for the term's partial residuals. Serial
errors along the covariate are one more candidate, since they are the other explanation of a rough
curve.
"""

from typing import NamedTuple

import numpy as np

from jqr.additive.pooled.bins import ResidualBins, bin_residuals
from jqr.additive.pooled.evidence import Evidence, dense_basis, evidence
from jqr.core.arrays import choose, matmul, pick
from jqr.core.control import update_if, while_loop
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, namespace
from jqr.terms.margin import WEIGHT_NODES, Adaptation, Curve, Margin
from jqr.terms.warp import warp_choices

# A curve that fits, with fewer degrees of freedom than this, gains nothing from another basis.
_SIMPLE_EDF = 4.5
# If one difference takes this many degrees of freedom, the knots there limit the curve.
_SATURATED = 0.4
# The log prior odds against each departure from the default: a warp, a doubling, serial errors.
# The last is strong evidence on Kass and Raftery's scale, since it also widens every interval.
_AGAINST_WARP, _AGAINST_DOUBLING, _AGAINST_SERIAL = 1.5, 1.0, 5.0
_BINS_FOR_FUNCTION = 2  # A basis grows only while it has this many bins for each function.
MOST_FUNCTIONS = 384  # In one term. Choosing among so many takes about a second.
# With fewer bins, such as doses or hours of the day, their departures from a smooth curve cannot be
# told from effects of their own.
_LEAST_SERIAL_BINS = 48
# The candidates of one size are tried in this order: each warp, then with the best of those an
# adaptive penalty, and serial errors. The best warp of the size before comes first. Unless that
# gains from the doubling, only the adaptive penalty follows.
_ADAPTIVE, _SERIAL = 4, 5


class FittedCurve(NamedTuple):
    """A term's curve as it stands.

    Attributes:
        curve: Its covariates, and the margin that the caller asked for.
        margin, coefficients: Its present basis, and its coefficients as (levels, functions).
        edf: Its degrees of freedom.
        residual, precision: (rows,). The whole predictor's residuals, and 1 / their variances.
        design_effect: That of known clusters, which discounts the evidence for another basis.
    """

    curve: Curve
    margin: Margin
    coefficients: FloatArray
    edf: FloatArray
    residual: FloatArray
    precision: FloatArray
    design_effect: FloatArray


class BasisChoice(NamedTuple):
    """A term's margin, whether it is a new one, and the dependence along its covariate."""

    margin: Margin
    changed: BoolArray
    lacked_fit: BoolArray  # Whether it is new, and the old one failed the test of fit.
    sharpening: FloatArray  # By row: how far the scale was overstated.
    design_effect: FloatArray  # 1 if the errors are independent.
    bin_of_row: IntArray


class _Candidate(NamedTuple):
    score: FloatArray
    doublings: IntArray
    warp: IntArray
    evidence: Evidence


class _Comparison(NamedTuple):
    best: _Candidate
    best_of_size: _Candidate  # With a constant penalty and independent errors.
    doublings: IntArray
    turn: IntArray
    too_small: BoolArray
    first_warp: IntArray
    gains: BoolArray


def _compare(
    curve: Curve, bins: ResidualBins, values: FloatArray, design_effect: FloatArray
) -> tuple[Margin, FloatArray]:
    """The best margin, and the design effect of its errors."""
    xp, margin = namespace(bins, values), curve.margin
    choices = warp_choices(curve.x.with_values(bins.x).relative().astype(values.dtype), bins.filled)
    constant = xp.zeros(WEIGHT_NODES, values.dtype)

    def margin_of(doublings: IntArray, warp: IntArray, log_weights: FloatArray) -> Margin:
        own = None if xp is np and not warp else pick(choices.warps, warp)
        return margin.adapted(Adaptation(doublings, own, log_weights - log_weights.mean()))

    def try_candidate(now: _Comparison) -> _Comparison:
        adaptive, serial = now.turn == _ADAPTIVE, now.turn == _SERIAL
        warp = xp.where(
            adaptive | serial, now.best_of_size.warp, (now.first_warp + now.turn) % _ADAPTIVE
        )
        start = xp.where(adaptive, now.best_of_size.evidence.log_weights, np.nan)
        tried = margin_of(now.doublings, warp, constant)
        found = evidence(tried, curve, bins, values, start=start, adaptive=adaptive, serial=serial)
        odds = _AGAINST_WARP * (warp > 0) + _AGAINST_DOUBLING * now.doublings
        score = found.log_likelihood / design_effect - (odds + _AGAINST_SERIAL * serial)
        new = _Candidate(score.astype(values.dtype), now.doublings, warp, found)
        leads_size = (now.turn == 0) | ((now.turn < _ADAPTIVE) & (score > now.best_of_size.score))
        # A fast cycle leaves runs of residuals, and gains nothing until the basis can follow it.
        # Any other sign of too few knots counts only while more knots bring a gain.
        strained = found.lacks_fit.anywhere | (found.saturation > _SATURATED)
        leads = (score > now.best.score) | (now.best.doublings == now.doublings)
        too_small = found.lacks_fit.in_runs | (strained & leads)
        return now._replace(
            best=choose(score > now.best.score, new, now.best),
            best_of_size=choose(leads_size, new, now.best_of_size),
            gains=xp.where(now.turn == 0, score > now.best_of_size.score, now.gains),
            too_small=xp.where(leads_size, too_small, now.too_small | (adaptive & too_small)),
        )

    def next_turn(now: _Comparison) -> _Comparison:
        lacks_fit = now.best_of_size.evidence.lacks_fit.anywhere
        may_be_serial = lacks_fit & (bins.used >= _LEAST_SERIAL_BINS)
        may_warp = choices.uneven & margin.can_warp
        wanted = (now.turn == 0) | (now.turn == _ADAPTIVE)
        wanted |= now.gains & xp.where(now.turn == _SERIAL, may_be_serial, may_warp)
        now = update_if(xp, wanted, try_candidate, now)
        last = now.turn == _SERIAL
        return now._replace(
            doublings=now.doublings + last,
            turn=xp.where(last, 0, now.turn + 1),
            first_warp=xp.where(last, now.best_of_size.warp, now.first_warp),
        )

    def goes_on(now: _Comparison) -> BoolArray:
        size = margin.least_size << now.doublings
        most = MOST_FUNCTIONS // curve.levels if xp is np and margin.grows else margin.size
        allowed = size <= most
        allowed &= _BINS_FOR_FUNCTION * size * curve.levels <= bins.used
        return (now.turn > 0) | (now.doublings == 0) | (now.too_small & allowed)

    zero, none = xp.zeros((), values.dtype), xp.zeros((), np.int32)
    default = _Candidate(zero - np.inf, none, none, Evidence.unknown(constant))
    best = while_loop(
        xp, goes_on, next_turn, _Comparison(default, default, none, none, zero > 0, none, zero > 0)
    ).best
    chosen = margin_of(best.doublings, best.warp, best.evidence.log_weights)
    return chosen, xp.maximum(best.evidence.design_effect, 1)


def choose_basis(fit: FittedCurve) -> BasisChoice:
    """The best basis for a curve."""
    curve, margin, coefficients, edf, residual, precision, design_effect = fit
    xp, bins = namespace(residual), bin_residuals(curve, residual, precision)
    # In JAX only an `adaptable` margin can change. Another is searched for dependence alone.
    can_change, sharpening = xp is np or margin.adaptation is not None, bins.sharpening()
    bins = bins._replace(root_precision=bins.root_precision * sharpening)

    def compare(_: tuple[Margin, FloatArray]) -> tuple[Margin, FloatArray]:
        by_level = matmul(dense_basis(margin, curve, bins), coefficients.T)
        fitted = xp.take_along_axis(by_level, bins.level[:, None], 1)[:, 0]
        chosen, serial = _compare(curve, bins, fitted + bins.residual, design_effect)
        return chosen if can_change else margin, serial

    lacks_fit = bins.lacks_fit(bins.root_precision * bins.residual, edf).anywhere
    doubted = (lacks_fit | (edf > _SIMPLE_EDF * curve.levels)) & (bins.used > curve.levels)
    chosen, serial = update_if(xp, doubted, compare, (margin, xp.ones((), residual.dtype)))
    changed = doubted & can_change
    if can_change:
        changed = update_if(xp, doubted, lambda _: chosen.differs_from(margin), doubted)
    return BasisChoice(
        margin=update_if(xp, changed, lambda _: chosen, margin),
        changed=changed,
        lacked_fit=changed & lacks_fit,
        sharpening=sharpening[bins.of_row],
        design_effect=serial,
        bin_of_row=bins.of_row,
    )
