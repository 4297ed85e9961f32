"""Confidence limits for the true curve, centred on a local fit.

A spline through the level's own scores gives a normal posterior for the true curve, whose spread
allows for the spline's own bias. The limits are the narrowest about the fit that hold the stated
share of that posterior, so they widen wherever the fit has smoothed a feature away.
"""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr, ndtri

from jqr.local.pilot import fit_level, fit_pilot, free_curve
from jqr.local.spline import Spline
from jqr.local.windows import Table
from jqr.precision import compiled

_BISECTIONS = 40


def _simultaneous_miss(curve: Spline, miss: Array) -> Array:
    """The chance of a miss at one point that gives `miss` anywhere, by Rice's crossing rate."""
    rate = jnp.sqrt(curve.slope_variance / curve.variance)
    length = (jnp.minimum(jnp.diff(curve.knots) * (rate[1:] + rate[:-1]) / 2, math.pi)).sum()

    def tighten(_: Array, z: Array) -> Array:
        ratio = 2 * ndtr(-z) * jnp.exp(z * z / 2) + length / math.pi
        return jnp.sqrt(2 * jnp.log(jnp.maximum(ratio / miss, 1)))

    return 2 * ndtr(-lax.fori_loop(0, 8, tighten, -ndtri(miss / 2)))


def _folded_quantile(offset: Array, miss: Array) -> Array:
    """The c with P(|Z + offset| > c) = miss, for a standard normal Z."""

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        short = ndtr(-middle) + ndtr(-middle - 2 * offset) > miss
        return jnp.where(short, middle, ends[0]), jnp.where(short, ends[1], middle)

    ends = tuple(jnp.zeros_like(offset) - ndtri(share) for share in (miss, miss / 2))
    return offset + lax.fori_loop(0, _BISECTIONS, halve, ends)[1]


@compiled
def posterior(
    table: Table, tau: Array, points: Array, miss: Array, *, loss: str, simultaneous: bool
) -> tuple[Array, Array, Array]:
    """For each level, the true curve's mean and deviation at the points, and the miss to allow."""
    pilot = fit_pilot(table)

    def one(tau: Array) -> tuple[Array, Array, Array]:
        curve, at = free_curve(pilot, fit_level(pilot, tau, loss)), pilot.place(points)
        allowed = _simultaneous_miss(curve, miss) if simultaneous else miss
        return curve(at), curve.deviation(at), allowed[None]

    return lax.map(one, tau)


@compiled
def half_widths(fit: Array, mean: Array, deviation: Array, miss: Array) -> Array:
    return deviation * _folded_quantile(abs(fit - mean) / deviation, miss)
