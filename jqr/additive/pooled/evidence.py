"""The marginal likelihood of one spline basis, for a term's binned partial residuals.

The penalty is sum_i v_i d_i^2 over the differences d of the coefficients. With a constant v it is
the usual P-spline. In an adaptive one, log v is piecewise linear along the curve with a random-walk
prior (Ruppert and Carroll 2000, Spatially-adaptive penalties for spline fitting). The errors are
independent, or else a first-order autoregression from bin to bin (Opsomer, Wang and Yang 2001,
Nonparametric regression with correlated errors).
"""

from typing import NamedTuple

import numpy as np

from jqr.additive.pooled.bins import LackOfFit, ResidualBins
from jqr.core.arrays import matmul, scatter_sum
from jqr.core.control import while_loop
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, namespace
from jqr.terms.margin import Curve, Margin

# The prior variance of a step of log v between two of its nodes. One standard deviation changes
# the equivalent bandwidth by a factor of exp(2.5 / 4), or about 2.
_STEP_VARIANCE = 2.5**2
_LONGEST_STEP, _MAX_STEPS = 3.0, 25  # In log v.
_LEAST_GAIN = 0.02  # In log likelihood. The choices made from it need differences of 1 or more.
# The Fisher information for log v, as a share of the edf: 3/8 for a cubic smoothing spline.
_INFORMATION = 0.375
_MOST_CORRELATION = 0.98  # Nearer 1, the errors are a random walk, which no trend can be told from.


class Evidence(NamedTuple):
    """How well a basis explains the bins.

    Attributes:
        log_likelihood: The restricted likelihood, integrated over the shape of v by Laplace's
            method. It can be compared between bases.
        log_weights: log v at its nodes.
        saturation: The most degrees of freedom spent on one difference. At 1 there is no smoothing.
        lacks_fit: Whether the residuals fail the test of fit.
        design_effect: The variance of a mean of many neighbouring rows, over that of independent
            ones.
    """

    log_likelihood: FloatArray
    log_weights: FloatArray
    saturation: FloatArray
    lacks_fit: LackOfFit
    design_effect: FloatArray

    @classmethod
    def unknown(cls, log_weights: FloatArray) -> "Evidence":
        zero = namespace(log_weights).zeros((), log_weights.dtype)
        return cls(zero, log_weights, zero, LackOfFit(zero > 0, zero > 0), zero + 1)


class _Iterate(NamedTuple):
    evidence: Evidence
    log_weights: FloatArray  # These and the correlation are the next to be tried.
    correlation: FloatArray
    residual: FloatArray
    edf: FloatArray
    gain: FloatArray
    steps: IntArray


def dense_basis(margin: Margin, curve: Curve, bins: ResidualBins) -> FloatArray:
    """The B-splines at the bins, (bins, functions)."""
    function, value = margin.evaluate(curve.x.with_values(bins.x))
    count = len(bins.x)
    cell = function + margin.size * np.arange(count, dtype=np.int32)[:, None]
    return scatter_sum(value.astype(bins.x.dtype), cell, count * margin.size).reshape(count, -1)


def _random_walk_precision(nodes: int) -> np.ndarray:
    steps = np.diff(np.eye(nodes), axis=0)
    return steps.T @ steps / _STEP_VARIANCE


def _prior(margin: Margin, v: FloatArray) -> tuple[FloatArray, FloatArray]:
    """v times the prior variance of each difference, and the log determinant of the penalty.

    The differences are independent, except that those of a cyclic spline sum to zero.
    """
    xp, is_real = namespace(v), v > 0
    log_determinant = xp.log(xp.where(is_real, v, 1)).sum()
    if margin.period is None:
        return is_real.astype(v.dtype), log_determinant
    variances = 1 / xp.where(is_real, v, np.inf)
    mean = variances.sum() / is_real.sum(dtype=v.dtype)
    return is_real - variances / variances.sum(), log_determinant + xp.log(mean)


def evidence(
    margin: Margin,
    curve: Curve,
    bins: ResidualBins,
    values: FloatArray,
    *,
    start: FloatArray,
    adaptive: BoolArray,
    serial: BoolArray,
) -> Evidence:
    """Maximise the likelihood of the bins' `values` by Fellner and Schall's iteration.

    Each level has its own curve, and all share v. `start` has the first log weights, or NaN.
    """
    xp, dtype = namespace(bins, values), values.dtype
    eps, factors = np.finfo(dtype).eps, margin.factors(xp, dtype)
    columns, differences, hats = factors.columns, factors.differences, factors.hats
    is_own = bins.level[None] == np.arange(curve.levels)[:, None]
    root = is_own * bins.root_precision[None]
    design = root[..., None] * matmul(dense_basis(margin, curve, bins), columns)[None]
    y = root * values[None]
    y -= root * ((root * y).sum(1) / xp.maximum((root**2).sum(1), eps**2))[:, None]
    gram, lagged = matmul(design.mT, design), matmul(design[:, 1:].mT, design[:, :-1])
    lagged = (lagged + lagged.mT) / 2
    neighbours = xp.pad(y[:, 1:], ((0, 0), (0, 1))) + xp.pad(y[:, :-1], ((0, 0), (1, 0)))
    score, lagged_score = matmul(y[:, None], design), matmul(neighbours[:, None], design)
    is_real, identity = hats.sum(1), np.eye(margin.size, dtype=dtype)
    padding, prior = identity * ~columns.any(0)[None], _random_walk_precision(hats.shape[1])
    prior = prior.astype(dtype)
    between_df = xp.maximum(bins.used - curve.levels * margin.null_size, 1)
    floor = eps**1.5 * (y**2).sum() + np.finfo(dtype).tiny ** 0.5  # For data without noise.

    def improve(now: _Iterate) -> _Iterate:
        rho, log_weights = now.correlation, now.log_weights
        v = is_real * xp.exp(matmul(hats, log_weights))
        whitened = (1 + rho**2) * gram - 2 * rho * lagged
        hessian = whitened + (matmul(differences.T * v[None], differences) + padding)[None]
        diagonal = hessian.diagonal(0, 1, 2)
        unit = xp.where(diagonal > 0, diagonal, 1) ** -0.5
        scaling = unit[:, None] * unit[..., None]
        balanced = hessian * scaling + eps**0.85 * identity[None]
        inverse = xp.linalg.inv(balanced) * scaling
        beta = matmul((1 + rho**2) * score - rho * lagged_score, inverse)
        r = (y - matmul(beta, design.mT)[:, 0]).sum(0)
        rough = v * (matmul(beta[:, 0], differences.T) ** 2).sum(0)
        squares, products = (r**2).sum(), (r[1:] * r[:-1]).sum()
        between = (1 + rho**2) * squares - 2 * rho * products + rough.sum() + floor

        # Dependent errors have their own variance between bins, if that is the larger.
        pooled = (between + bins.within) / (between_df + bins.within_df)
        apart = serial & (between * bins.within_df >= bins.within * between_df)
        variance = xp.where(apart, between / between_df, pooled)
        within = xp.where(apart, (bins.within + floor) / xp.maximum(bins.within_df, 1), pooled)
        share, log_determinant = _prior(margin, v)
        posterior = (matmul(differences, inverse.sum(0)) * differences).sum(1)
        spent = xp.maximum(curve.levels * share - v * posterior, 0)

        edf, roughness = matmul(spent, hats) + eps, matmul(rough, hats) / variance + eps
        edf, roughness = (xp.where(adaptive, own, own.mean()) for own in (edf, roughness))
        gradient = (edf - roughness) / 2 - matmul(prior, log_weights)
        # With the logarithmic mean as the curvature, the step is that of Fellner and Schall.
        ratio = xp.log(edf / roughness)
        mean = xp.where(abs(ratio) > 1e-3, (edf - roughness) / ratio, edf)
        information = prior + xp.diag(_INFORMATION * mean + eps**0.5)
        step = xp.clip(xp.linalg.solve(information, gradient), -_LONGEST_STEP, _LONGEST_STEP)
        proposed = log_weights + step
        reach = -np.log(eps) / 5  # A wider range of v would cost the Hessian its digits.
        proposed = xp.clip(proposed, proposed.mean() - reach, proposed.mean() + reach)

        occam = xp.linalg.slogdet(information)[1] - xp.log(information.sum())
        occam += (len(prior) - 1) * np.log(_STEP_VARIANCE).astype(dtype)
        deviance = between_df * xp.log(variance) + bins.within_df * xp.log(within)
        deviance += xp.linalg.slogdet(balanced)[1].sum() - 2 * xp.log(unit).sum()
        deviance += xp.where(adaptive, occam + matmul(log_weights, matmul(prior, log_weights)), 0)
        deviance -= curve.levels * log_determinant

        # The EM step for the correlation adds back what the fitted curve took from the errors.
        products += variance * (inverse * lagged).sum()
        squares += variance * (inverse * gram).sum()
        correlation = xp.where(serial, xp.clip(products / squares, 0, _MOST_CORRELATION), 0)
        row_variance = (squares + bins.within) / (bins.used + bins.within_df)
        found = Evidence(
            log_likelihood=xp.where(xp.isnan(deviance), -np.inf, -deviance / 2),
            log_weights=log_weights,
            saturation=spent.max() / curve.levels,
            lacks_fit=now.evidence.lacks_fit,
            design_effect=xp.where(serial, variance / (1 - rho) ** 2 / row_variance, 1),
        )
        gain = matmul(gradient, proposed - log_weights) + bins.used * (correlation - rho) ** 2
        return _Iterate(found, proposed, correlation, r, spent.sum(), gain, now.steps + 1)

    # The first weights halve the typical coordinate, since a stiff start could miss detail.
    data = gram.diagonal(0, 1, 2).mean(0)
    counted = (data > 0) & differences.any(0)
    typical = xp.where(counted, xp.log(data), 0).sum() / xp.maximum(counted.sum(dtype=dtype), 1)
    log_weights, zero = xp.where(xp.isnan(start), typical, start), xp.zeros((), dtype)
    nothing = Evidence.unknown(log_weights)
    correlation = zero + 0.5 * serial.astype(dtype)
    first = _Iterate(
        nothing, log_weights, correlation, 0 * values, zero, zero + 1, xp.zeros((), np.int32)
    )
    end = while_loop(
        xp, lambda now: (now.gain > _LEAST_GAIN) & (now.steps < _MAX_STEPS), improve, first
    )
    edf = end.edf + curve.levels * margin.null_size
    return end.evidence._replace(lacks_fit=bins.lacks_fit(end.residual, edf))
