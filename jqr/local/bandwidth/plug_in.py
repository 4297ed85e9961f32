"""The plug-in estimates that criteria take from the pilot, and the plug-in bandwidth rules."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from jqr.core.arrays import constant, effective_rows
from jqr.core.dispatch import FloatArray
from jqr.core.losses import normal_density
from jqr.core.parallel import each
from jqr.local.bandwidth.pilot import Pilot
from jqr.local.bandwidth.pilot_levels import PilotLevel, fit_levels
from jqr.local.kernels import Kernel, canonical_bandwidth
from jqr.local.method import LocalMethod
from jqr.local.setting import Setting


class PlugIn(NamedTuple):
    """The pilot's estimates for one level.

    Attributes:
        curve: The true curve, at the caller's rows.
        curvature: The second derivative of the expected loss, at those rows.
        optimism: The factor by which the fit's optimism exceeds what its trace would suggest.
        bandwidth: The bandwidth of least asymptotic mean squared error.
        least_risk: That mean squared error.
    """

    curve: Array
    curvature: Array
    optimism: Array
    bandwidth: Array
    least_risk: Array


def _asymptotic_optimum(
    pilot: Pilot, scored: Array, second_derivative: Array, variance: Array, kernel: Kernel
) -> tuple[Array, Array]:
    """The bandwidth of least asymptotic mean squared error over the scored rows, and that error.

    For a curve m and influences of variance v, it is the canonical bandwidth times
    (integral of v / (n mean m''^2))^(1/5), where n is the effective number of rows.

    References:
        Fan and Gijbels (1996), Local Polynomial Modelling and Its Applications, chapter 3.
    """
    between = scored[1:] & scored[:-1]
    integral = (between * jnp.diff(pilot.x) * (variance[1:] + variance[:-1]) / 2).sum()
    roughness = pilot.mean(scored * second_derivative**2)
    rows = effective_rows(pilot.weight)
    ratio = integral / (rows * roughness + jnp.finfo(roughness.dtype).tiny)
    best = canonical_bandwidth(kernel) * ratio**0.2
    # At the optimum, the squared bias is a quarter of the variance.
    risk = 1.25 * kernel.integral(0, 2) / kernel.integral(0) ** 2 * integral / (rows * best)
    return jnp.nan_to_num(best, nan=jnp.inf) * pilot.x_range, risk / pilot.mean(scored)


def _normal_reference(pilot: Pilot, scored: Array, tau: Array) -> tuple[Array, Array]:
    """The mean's second derivative, and the influences' variance were the errors normal.

    References:
        Yu and Jones (1998), Local linear quantile regression.
    """
    mean = pilot.smooth(pilot.location, pilot.y - pilot.location, jnp.ones_like(pilot.x))
    variance = pilot.mean(scored * (pilot.y - mean(pilot.x)) ** 2) / pilot.mean(scored)
    variance *= tau * (1 - tau) / normal_density(ndtri(tau)) ** 2
    return mean.second_derivative(pilot.x), jnp.full_like(pilot.x, variance)


@partial(jax.jit, static_argnames=("method", "normal"))
def _plug_in(
    pilot: Pilot, within: Array, x: Array, level: PilotLevel, *, method: LocalMethod, normal: bool
) -> PlugIn:
    data, (low, high) = pilot.data, within
    scored = (pilot.weight > 0) & (low <= data.x) & (data.x <= high)
    mean_loss = pilot.mean(scored * method.loss.value(pilot.y - level.curve, level.tau))
    optimism = pilot.mean(scored * level.influence_sd**2 * level.curvature) / mean_loss
    # A squared loss is optimistic by twice the leverage, which its penalty already allows for.
    optimism /= method.loss.power
    if normal:
        second_derivative, variance = _normal_reference(pilot, scored, level.tau)
    else:
        second_derivative = level.own_spline.second_derivative(pilot.x)
        variance = level.influence_sd**2
    kernel = method.kernel_function
    bandwidth, risk = _asymptotic_optimum(pilot, scored, second_derivative, variance, kernel)
    row = jnp.minimum(jnp.searchsorted(data.x, x), data.size - 1)
    curve = level.reference_curve(pilot)
    return PlugIn(curve[row], level.curvature[row], optimism, bandwidth, risk)


def plug_in_estimates(setting: Setting, within: FloatArray, *, normal: bool) -> PlugIn:
    """The estimates for each level, along a first axis. With `normal`, by Yu and Jones's rule."""
    pilot, levels = fit_levels(setting.sample, setting.tau.ravel(), setting.method.loss)
    shared = pilot, within, constant(setting.sample.x)
    return each(_plug_in, shared, levels, at_once=1, method=setting.method, normal=normal)
