"""Confidence limits for the true curve, centred on a local fit.

A spline through the level's own scores gives a normal posterior for the true curve, whose spread
allows for the spline's own bias. The limits are the narrowest about the fit that hold the stated
share of that posterior, so they widen wherever the fit has smoothed a feature away.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr, ndtri

from jqr.core.arrays import constant, pick
from jqr.core.dispatch import FloatArray
from jqr.core.losses import normal_density
from jqr.core.parallel import each
from jqr.local.bandwidth.pilot import Pilot
from jqr.local.bandwidth.pilot_levels import fit_levels
from jqr.local.bandwidth.smoothing_spline import SplinePosterior
from jqr.local.setting import Setting

# Both iterations start near their roots, and need few steps for more digits than a limit can use.
_NEWTON_STEPS, _FIXED_POINT_STEPS = 6, 8


def _pointwise_alpha(posterior: SplinePosterior, alpha: Array) -> Array:
    """The error rate at one point that gives the error rate `alpha` over the whole range.

    By Rice's formula for crossings, the critical value z solves
    alpha = 2 Phi(-z) + (length / pi) exp(-z^2 / 2), where `length` is the integral over x of the
    standard deviation of the standardised process's slope.
    """
    rate = jnp.sqrt(posterior.slope_variance / posterior.variance)
    # No gap between knots counts for more than an independent point would.
    length = jnp.minimum(jnp.diff(posterior.knots) * (rate[1:] + rate[:-1]) / 2, math.pi).sum()

    def improve(_: Array, z: Array) -> Array:
        ratio = 2 * ndtr(-z) * jnp.exp(z * z / 2) + length / math.pi
        return jnp.sqrt(2 * jnp.log(jnp.maximum(ratio / alpha, 1)))

    return 2 * ndtr(-lax.fori_loop(0, _FIXED_POINT_STEPS, improve, -ndtri(alpha / 2)))


def _folded_normal_quantile(offset: Array, alpha: Array) -> Array:
    """The c with P(|Z + offset| > c) = alpha, for a standard normal Z.

    Newton's method rises to it from the greater of two lower bounds.
    """

    def improve(_: Array, beyond: Array) -> Array:
        excess = ndtr(-beyond) + ndtr(-beyond - 2 * offset) - alpha
        return beyond + excess / (normal_density(beyond) + normal_density(beyond + 2 * offset))

    start = jnp.maximum(-ndtri(alpha), -ndtri(alpha / 2) - offset)
    return offset + lax.fori_loop(0, _NEWTON_STEPS, improve, start)


@partial(jax.jit, static_argnames=("simultaneous",))
def _half_widths(
    pilot: Pilot,
    points: Array,
    alpha: Array,
    curve: tuple[SplinePosterior, Array],
    *,
    simultaneous: bool,
) -> Array:
    posterior, fit = curve
    at = pilot.to_unit_interval(points)
    alpha = _pointwise_alpha(posterior, alpha) if simultaneous else alpha
    deviation = posterior.standard_deviation(at)
    return deviation * _folded_normal_quantile(abs(fit - posterior(at)) / deviation, alpha)


def half_widths(
    setting: Setting, points: FloatArray, fits: FloatArray, alpha: FloatArray, simultaneous: bool
) -> FloatArray:
    """The half-widths of limits with coverage 1 - alpha about `fits`, all in standard units.

    The fits and the result have shape (curves, points).
    """
    pilot, levels = fit_levels(setting.sample, setting.tau.ravel(), setting.method.loss)
    points, alpha, fits = constant((points, alpha, fits))
    curves = pick(levels.own_spline, setting.level_index()), fits
    return each(_half_widths, (pilot, points, alpha), curves, at_once=1, simultaneous=simultaneous)
