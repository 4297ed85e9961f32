"""What the pilot tells a criterion: the true curve, the fit's optimism, and the best bandwidth."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from jqr.core.arrays import constant
from jqr.core.dispatch import FloatArray
from jqr.core.losses import normal_density
from jqr.core.parallel import each
from jqr.local.bandwidth.pilot import Pilot
from jqr.local.bandwidth.pilot_levels import Level, fit_levels
from jqr.local.kernels import canonical
from jqr.local.setting import Setting
from jqr.local.sweep import Method


class Guide(NamedTuple):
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


def _as_if_normal(pilot: Pilot, scored: Array, tau: Array) -> tuple[Array, Array]:
    """Yu and Jones take the mean's curvature, and the variance that normal errors would give."""
    mean = pilot.smooth(pilot.location, pilot.y - pilot.location, jnp.ones_like(pilot.x))
    variance = pilot.mean(scored * (pilot.y - mean(pilot.x)) ** 2) / pilot.mean(scored)
    variance *= tau * (1 - tau) / normal_density(ndtri(tau)) ** 2
    return mean.bend(pilot.x), jnp.full_like(pilot.x, variance)


@partial(jax.jit, static_argnames=("method", "normal"))
def _guide(
    pilot: Pilot, within: Array, x: Array, level: Level, *, method: Method, normal: bool
) -> Guide:
    table = pilot.table
    scored = (pilot.weight > 0) & (within[0] <= table.x) & (table.x <= within[1])
    spent = pilot.mean(scored * method.loss.value(pilot.y - level.curve, level.tau))
    optimism = pilot.mean(scored * level.noise**2 * level.curvature) / spent
    # A squared loss is optimistic by twice the leverage, as its penalty already says.
    optimism /= method.loss.power
    if normal:
        bend, variance = _as_if_normal(pilot, scored, level.tau)
    else:
        bend, variance = level.free.bend(pilot.x), level.noise**2
    row = jnp.minimum(jnp.searchsorted(table.x, x), table.size - 1)
    rule = _rule(pilot, scored, bend, variance, method)
    return Guide(level.best_guess(pilot)[row], level.curvature[row], optimism, *rule)


def guides(setting: Setting, within: FloatArray, normal: bool) -> Guide:
    """One for each level, at the caller's rows. With `normal`, the rule is Yu and Jones's."""
    pilot, levels = fit_levels(setting.sample, setting.tau.ravel(), setting.method.loss)
    shared = pilot, within, constant(setting.sample.x)
    return each(_guide, shared, levels, at_once=1, method=setting.method, normal=normal)
