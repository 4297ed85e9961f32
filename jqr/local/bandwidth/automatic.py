"""The default fit: of many bandwidths and widths, the pair whose fit is nearest the pilot curve.

The distance is the excess loss that the fit would incur were the pilot true. Each candidate is
one Newton step from the pilot on binned rows, which costs far less than fitting it.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.core import checks
from jqr.core.arrays import constant, matmul
from jqr.core.dispatch import FloatArray
from jqr.core.losses import QUANTILE, normal_density
from jqr.core.parallel import each
from jqr.local.bandwidth.grid import default_grid
from jqr.local.bandwidth.pilot import Pilot
from jqr.local.bandwidth.pilot_levels import Level, fit_levels
from jqr.local.sample import Sample
from jqr.local.setting import Setting
from jqr.local.solvers.lines import Normal
from jqr.local.sweep import Method

_WIDTHS = (0.0, 0.07, 0.14, 0.25, 0.4, 0.6, 0.9)  # In units of the typical scale.
_ATOMS = 0.5  # With this share of ties near it, a quantile sits on atoms that smoothing would blur.
_CAUTION = 0.1  # The share of its variance that a fit is charged for noise shared with the pilot.
_RAW = 10  # The rows themselves count for this share over n beside the pilot.
_SMALL, _LARGE = 50, 400  # Between these sizes the allowances for a small sample fade out.
_PROBES = 256  # The most points at which candidates are compared.


def _scores(pilot: Pilot, level: Level, widths: Array) -> tuple[Array, Array]:
    """Each row's score at the pilot curve and its expected curvature, as (rows, widths)."""
    residual = pilot.y - level.curve
    error = residual / pilot.scale
    blurs = jnp.geomspace(0.5, 200, 10, dtype=error.dtype) * level.blur
    density = jax.vmap(lambda blur: pilot.mean(normal_density(error / blur)) / blur)(blurs)
    density = jnp.log(density.at[0].set(level.curvature[0] * pilot.scale[0]))
    relative = jnp.log(widths[None] / pilot.scale[:, None] + blurs[0] / 2)
    curvature = jnp.exp(jnp.interp(relative, jnp.log(blurs), density)) / pilot.scale[:, None]
    exact = (level.influence * level.curvature)[:, None]
    smoothed = QUANTILE.score(residual[:, None], level.tau, widths[None])
    return jnp.where(widths[None] > 0, smoothed, exact), curvature


def _widths(pilot: Pilot, level: Level) -> Array:
    near = normal_density((pilot.y - level.curve) / (pilot.scale * level.blur))
    atoms = pilot.mean(near * pilot.tied) > _ATOMS * pilot.mean(near)
    return jnp.asarray(_WIDTHS, near.dtype) * jnp.where(atoms, 0, 1 / pilot.mean(1 / pilot.scale))


def _risks(method: Method, pilot: Pilot, level: Level, grid: Array, widths: Array) -> Array:
    """The estimated excess risk of each candidate, as (bandwidths, widths)."""
    bins, tau = pilot.bins, level.tau
    if method.loss.kinked:
        score, curvature = _scores(pilot, level, widths)
    else:
        score, curvature = (level.influence * level.curvature)[:, None], level.curvature[:, None]
    # A small sample's pilot can miss a peak, and its narrow windows can give wild outer levels.
    size = pilot.weight.sum()
    small = jnp.clip((_LARGE / size - 1) / (_LARGE / _SMALL - 1), 0, 1)
    raw = (1 - small) * _RAW / size + small * 2 * tau * (1 - tau)
    aim = level.best_guess(pilot) + raw * level.influence
    rows = [pilot.x, level.curve, aim, level.curvature, level.noise**2]
    mass, (x, curve, aim, cost, noise) = bins.means(pilot.weight, rows)
    curvature = bins.sum(pilot.weight[:, None] * curvature)
    response = curvature * curve[:, None] + bins.sum(pilot.weight[:, None] * score)
    count = min(bins.size // 2, _PROBES)
    probe = (2 * jnp.arange(count, dtype=jnp.int32) + 1) * bins.used // (2 * count)
    bandwidth = grid[:, None] / pilot.span

    def risk(at: Array) -> Array:
        dx = (x - x[at])[:, None]
        terms = jnp.hstack([*Normal.terms(curvature, dx), response, response * dx])
        *sums, height, tilt = jnp.split(matmul(method.shape(dx.T / bandwidth), terms), 5, axis=1)
        normal = Normal(*sums)
        flat = (normal.second <= 1e-12 * bandwidth**2 * normal.mass) | (method.degree == 0)
        value, _ = normal.solve(height, tilt, flat)
        # One step understates the variance where few rows lie on the level's thin side.
        share = cost[at] * normal.gain(jnp.zeros_like(value), flat)[:, :1]
        caution = _CAUTION - 0.4 * small + (0.15 + 0.25 * small) * share / (tau * (1 - tau))
        return mass[at] * cost[at] * ((value - aim[at]) ** 2 + caution * share * noise[at])

    return lax.map(risk, probe).sum(0)


@partial(jax.jit, static_argnames=("method",))
def _choose(
    pilot: Pilot, member: tuple[Level, Array | None], *, method: Method
) -> tuple[Array, Array]:
    level, width = member
    # In this order the widest wins where nothing can be told.
    grid = default_grid(pilot.table, kernel=method.shape)[::-1]
    widths = _widths(pilot, level) if width is None else width[None]
    risks = _risks(method, pilot, level, grid, widths)
    best = jnp.where(jnp.isnan(risks), jnp.inf, risks).argmin()
    row, column = jnp.unravel_index(best, risks.shape)
    return grid[row], widths[column]


def choose_setting(
    sample: Sample, tau: FloatArray, widths: FloatArray | None, free: bool, method: Method
) -> Setting:
    """Choose each level's bandwidth and, if the smoothing is `free`, its width."""
    xp = sample.precision.xp
    free = free and method.loss.kinked and method.solver == "exact"
    given = sample.precision.cast(0) if widths is None else widths
    shape = checks.common_shape(tau=tau, smoothing=given)
    pilot, levels = fit_levels(sample, xp.broadcast_to(tau, shape).ravel(), method.loss)
    given = None if free else constant(xp.broadcast_to(given, shape).ravel())
    chosen = each(_choose, (pilot,), (levels, given), at_once=1, method=method)
    bandwidth, width = (values.reshape(shape) for values in chosen)
    return Setting(sample, tau, bandwidth, width if free else widths, method)
