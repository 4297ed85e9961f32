"""Each level's pilot curve: the location-scale model's, corrected where the data reject it."""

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
from jqr.local.bandwidth.smoothing_spline import SplinePosterior
from jqr.local.sample import Sample

# experiments/local_accuracy.py measures the risk and the coverage that depend on these constants.
_OWN_SPLINE_SHARE = 0.3  # The weight of a level's own spline, in case the model is wrong.
_SHRINKAGE = 1.5  # A correction must exceed this multiple of its mean square under the model.
_RAMP_WIDTH = 0.2  # The check loss's score is a ramp this wide, in bandwidths of the density.
_INNER_STEP = 0.25  # The quantile is averaged over this share of the density's range of levels.
_TAIL_SHARE = 0.9  # That range covers at most this share of the nearer tail.
_LEAST_SPACING = 1e-2  # A floor on the distance between its two quantiles, which ties make 0.

_NEWTON_STEPS = 12  # For the errors' own level under a smooth loss. An expectile needs under ten.
_TINY = 1e-30  # It keeps a correction that is exactly zero from giving 0 / 0.


class PilotLevel(NamedTuple):
    """One level's pilot curve, and the behaviour of its loss near that curve.

    Attributes:
        tau: The level.
        curve: The pilot curve at each row.
        curvature: The second derivative of the expected loss at each row. For a quantile it is the
            conditional density.
        influence_sd: The standard deviation of each row's influence.
        influence: Each row's score divided by its curvature.
        density_bandwidth: The standard deviation of the window in which the density was
            estimated, in units of the pilot's scale; 0 for a smooth loss.
        own_spline: A spline through the level's own influences, whose posterior spread does not
            assume the location-scale model.
    """

    tau: Array
    curve: Array
    curvature: Array
    influence_sd: Array
    influence: Array
    density_bandwidth: Array
    own_spline: SplinePosterior

    def reference_curve(self, pilot: Pilot) -> Array:
        """The estimate of the true curve against which fits are judged, at the rows."""
        return self.curve + _OWN_SPLINE_SHARE * (self.own_spline(pilot.x) - self.curve)


def _error_quantile(pilot: Pilot, error: Array, tau: Array) -> tuple[Array, Array, Array]:
    """The errors' quantile, their density there, and the bandwidth of that estimate.

    The density is the reciprocal of a difference quotient of quantiles, with the step of
    Bofinger (1975), Estimation of a density function using order statistics.
    """
    rows = pilot.weight.sum()
    z = ndtri(tau)
    step = (4.5 * normal_density(z) ** 4 / (2 * z * z + 1) ** 2 / rows) ** 0.2
    step = jnp.maximum(jnp.minimum(step, _TAIL_SHARE * jnp.minimum(tau, 1 - tau)), 2 / rows)
    levels = tau + step * jnp.array([-1, -_INNER_STEP, 0, _INNER_STEP, 1], tau.dtype)
    levels = jnp.clip(levels, 0.5 / rows, 1 - 0.5 / rows)
    quantiles = pilot.quantiles(error, levels)
    spacing = jnp.maximum(quantiles[-1] - quantiles[0], _LEAST_SPACING)
    density = jnp.maximum(levels[-1] - levels[0], 1 / rows) / spacing
    return quantiles[1:-1].mean(), density, spacing / 12**0.5


@partial(jax.jit, static_argnames=("loss",))
def _fit_level(pilot: Pilot, tau: Array, *, loss: Loss) -> PilotLevel:
    error = (pilot.y - pilot.location) / pilot.scale
    if loss.kinked:
        centre, density, bandwidth = _error_quantile(pilot, error, tau)

        def influence(r: Array) -> Array:
            return (tau - jnp.clip(0.5 - r / (_RAMP_WIDTH * bandwidth), 0, 1)) / density

        influence_sd, curvature = jnp.sqrt(tau * (1 - tau)) / density, density / pilot.scale
    else:

        def influence(r: Array) -> Array:
            return loss.score(r, tau) / pilot.mean(loss.curvature(r, tau))

        def newton_step(_: Array, centre: Array) -> Array:
            return centre + pilot.mean(influence(error - centre))

        bandwidth = jnp.zeros_like(tau)
        centre = lax.fori_loop(0, _NEWTON_STEPS, newton_step, jnp.zeros_like(tau))
        influence_sd = jnp.sqrt(pilot.mean(influence(error - centre) ** 2))
        curvature = pilot.mean(loss.curvature(error - centre, tau)) * pilot.scale ** (
            loss.power - 2
        )

    # Smooth what the model leaves, and shrink it as the positive-part James-Stein estimator does.
    fitted = pilot.smooth(jnp.zeros_like(error), influence(error - centre), jnp.ones_like(error))
    correction = fitted(pilot.x)
    kept = 1 - _SHRINKAGE * fitted.null_mean_square / (pilot.mean(correction**2) + _TINY)
    offset = centre + jnp.maximum(kept, 0) * correction
    curve, own = pilot.location + pilot.scale * offset, pilot.scale * influence(error - offset)
    return PilotLevel(
        tau=tau,
        curve=curve,
        curvature=curvature,
        influence_sd=influence_sd * pilot.scale,
        influence=own,
        density_bandwidth=bandwidth,
        own_spline=pilot.smooth(curve, own),
    )


def fit_levels(sample: Sample, tau: FloatArray, loss: Loss) -> tuple[Pilot, PilotLevel]:
    """The pilot, and its curves at the levels of the vector `tau`, stacked along a first axis."""
    pilot = pilot_of(sample)
    return pilot, each(_fit_level, (pilot,), constant(tau), at_once=1, loss=loss)
