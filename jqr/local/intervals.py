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
from jqr.local.bandwidth.smoothing_spline import Spline
from jqr.local.setting import Setting

_NEWTON_STEPS = 6


def _simultaneous_miss(curve: Spline, miss: Array) -> Array:
    """The chance of a miss at one point that gives `miss` anywhere, by Rice's crossing rate."""
    rate = jnp.sqrt(curve.slope_variance / curve.variance)
    length = (jnp.minimum(jnp.diff(curve.knots) * (rate[1:] + rate[:-1]) / 2, math.pi)).sum()

    def tighten(_: Array, z: Array) -> Array:
        ratio = 2 * ndtr(-z) * jnp.exp(z * z / 2) + length / math.pi
        return jnp.sqrt(2 * jnp.log(jnp.maximum(ratio / miss, 1)))

    return 2 * ndtr(-lax.fori_loop(0, 8, tighten, -ndtri(miss / 2)))


def _folded_quantile(offset: Array, miss: Array) -> Array:
    """The c with P(|Z + offset| > c) = miss, for a standard normal Z.

    Newton's method climbs to it from the greater of two lower bounds.
    """

    def improve(_: Array, beyond: Array) -> Array:
        excess = ndtr(-beyond) + ndtr(-beyond - 2 * offset) - miss
        return beyond + excess / (normal_density(beyond) + normal_density(beyond + 2 * offset))

    start = jnp.maximum(-ndtri(miss), -ndtri(miss / 2) - offset)
    return offset + lax.fori_loop(0, _NEWTON_STEPS, improve, start)


@partial(jax.jit, static_argnames=("simultaneous",))
def _half_widths(
    pilot: Pilot, points: Array, miss: Array, member: tuple[Spline, Array], *, simultaneous: bool
) -> Array:
    curve, fit = member
    at = pilot.place(points)
    allowed = _simultaneous_miss(curve, miss) if simultaneous else miss
    deviation = curve.deviation(at)
    return deviation * _folded_quantile(abs(fit - curve(at)) / deviation, allowed)


def half_widths(
    setting: Setting, points: FloatArray, fits: FloatArray, miss: FloatArray, simultaneous: bool
) -> FloatArray:
    """For fits of shape (members, points), all in standard units."""
    pilot, levels = fit_levels(setting.sample, setting.tau.ravel(), setting.method.loss)
    points, miss, fits = constant((points, miss, fits))
    members = pick(levels.free, setting.level_of_member()), fits
    return each(_half_widths, (pilot, points, miss), members, at_once=1, simultaneous=simultaneous)
