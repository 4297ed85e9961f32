"""Each level's pilot curve: the pooled model's, corrected wherever the data reject that model."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jqr.core.arrays import constant
from jqr.core.dispatch import FloatArray
from jqr.core.losses import Loss, normal_density
from jqr.core.parallel import each
from jqr.local.bandwidth.pilot import Pilot, pilot_of
from jqr.local.bandwidth.smoothing_spline import Spline
from jqr.local.sample import Sample

_DOUBT = 0.3  # The weight that a level's own spline keeps beside the pooled curve.


class Level(NamedTuple):
    """One level's pilot curve at the rows, and the behaviour of its loss near that curve."""

    tau: Array
    curve: Array
    curvature: Array  # Of the expected loss at each row: the density, for a quantile.
    noise: Array  # The standard deviation of a row's score over that curvature.
    influence: Array  # The row's own score over it.
    blur: Array  # In units of the scale, the width over which the density was measured.
    free: Spline  # From the level's own scores alone, so that its spread owes nothing to the model.

    def best_guess(self, pilot: Pilot) -> Array:
        """The curve that fits are measured against, at the rows."""
        return self.curve + _DOUBT * (self.free(pilot.x) - self.curve)


def _standard_quantile(pilot: Pilot, error: Array, tau: Array) -> tuple[Array, Array, Array]:
    """The errors' quantile and density, the latter from a difference of two nearby levels."""
    rows = pilot.weight.sum()
    z = ndtri(tau)
    step = (4.5 * normal_density(z) ** 4 / (2 * z * z + 1) ** 2 / rows) ** 0.2  # Bofinger's.
    step = jnp.maximum(jnp.minimum(step, 0.9 * jnp.minimum(tau, 1 - tau)), 2 / rows)
    asked = tau + step * jnp.array([-1, -0.25, 0, 0.25, 1], tau.dtype)
    asked = jnp.clip(asked, 0.5 / rows, 1 - 0.5 / rows)
    found = pilot.quantiles(error, asked)
    blur = jnp.maximum(found[-1] - found[0], 1e-2)
    return found[1:4].mean(), jnp.maximum(asked[-1] - asked[0], 1 / rows) / blur, blur / 12**0.5


@partial(jax.jit, static_argnames=("loss",))
def _fit_level(pilot: Pilot, tau: Array, *, loss: Loss) -> Level:
    error = (pilot.y - pilot.location) / pilot.scale
    if loss.kinked:
        centre, curvature, blur = _standard_quantile(pilot, error, tau)

        def influence(r: Array) -> Array:
            return (tau - jnp.clip(0.5 - r / (0.2 * blur), 0, 1)) / curvature

        noise, in_units = jnp.sqrt(tau * (1 - tau)) / curvature, curvature / pilot.scale
    else:
        blur = jnp.zeros_like(tau)

        def influence(r: Array) -> Array:
            return loss.score(r, tau, blur) / pilot.mean(loss.curvature(r, tau, blur))

        centre = lax.fori_loop(0, 12, lambda _, e: e + pilot.mean(influence(error - e)), blur)
        noise = jnp.sqrt(pilot.mean(influence(error - centre) ** 2))
        in_units = jnp.full_like(error, pilot.mean(loss.curvature(error - centre, tau, blur)))

    # Smooth what the model leaves, and keep only the part that chance would not explain.
    fitted = pilot.smooth(jnp.zeros_like(error), influence(error - centre), jnp.ones_like(error))
    shift = fitted(pilot.x)
    unexplained = jnp.maximum(1 - 1.5 * fitted.chance / (pilot.mean(shift**2) + 1e-30), 0)
    offset = centre + unexplained * shift
    curve, own = pilot.location + pilot.scale * offset, pilot.scale * influence(error - offset)
    return Level(tau, curve, in_units, noise * pilot.scale, own, blur, pilot.smooth(curve, own))


def fit_levels(sample: Sample, tau: FloatArray, loss: Loss) -> tuple[Pilot, Level]:
    """The pilot, and the levels of the vector `tau` along a first axis."""
    pilot = pilot_of(sample)
    return pilot, each(_fit_level, (pilot,), constant(tau), at_once=1, loss=loss)
