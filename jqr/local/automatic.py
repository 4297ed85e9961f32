"""The default fit: of many bandwidths and widths, the pair whose fit is nearest the pilot curve.

The distance is the excess loss that the fit would incur were the pilot true. Each candidate is
one Newton step from the pilot on binned rows, which costs far less than fitting it.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr import checks
from jqr.arrays import AnyArray, constant
from jqr.local.grid import default_grid
from jqr.local.lines import Normal
from jqr.local.pilot import Level, Pilot, best_guess, fit_level, fit_pilot
from jqr.local.sample import Sample, sorted_table
from jqr.local.setting import Setting
from jqr.local.sweep import Method
from jqr.local.windows import Table
from jqr.losses import SmoothedCheck, normal_density
from jqr.precision import compiled

_WIDTHS = (0.0, 0.07, 0.14, 0.25, 0.4, 0.6, 0.9)  # In units of the typical scale.
_ATOMS = 0.5  # With this share of ties near it, a quantile sits on atoms that smoothing would blur.
_CAUTION = 0.1  # The share of its variance that a fit is charged for noise shared with the pilot.
_RAW = 10  # The rows themselves count for this share over n beside the pilot.
_SMALL, _LARGE = 50, 400  # Between these sizes the allowances for a small sample fade out.
_PROBES = 256  # The most points at which candidates are compared.


def _scores(pilot: Pilot, level: Level, tau: Array, widths: Array) -> tuple[Array, Array]:
    """Each row's score at the pilot curve and its expected curvature, as (rows, widths)."""
    residual = pilot.y - level.curve
    error, blurs = residual / pilot.scale, jnp.geomspace(0.5, 200, 10, dtype=tau.dtype) * level.blur
    density = jax.vmap(lambda blur: pilot.mean(normal_density(error / blur)) / blur)(blurs)
    density = jnp.log(density.at[0].set(level.curvature[0] * pilot.scale[0]))
    relative = jnp.log(widths[None] / pilot.scale[:, None] + blurs[0] / 2)
    curvature = jnp.exp(jnp.interp(relative, jnp.log(blurs), density)) / pilot.scale[:, None]
    exact = (level.influence * level.curvature)[:, None]
    smoothed = SmoothedCheck().slope(residual[:, None], tau, widths[None])
    return jnp.where(widths[None] > 0, smoothed, exact), curvature


def _widths(pilot: Pilot, level: Level) -> Array:
    near = normal_density((pilot.y - level.curve) / (pilot.scale * level.blur))
    atoms = pilot.mean(near * pilot.tied) > _ATOMS * pilot.mean(near)
    return jnp.asarray(_WIDTHS, near.dtype) * jnp.where(atoms, 0, 1 / pilot.mean(1 / pilot.scale))


def _risks(
    method: Method, pilot: Pilot, level: Level, tau: Array, grid: Array, widths: Array
) -> Array:
    """The estimated excess risk of each candidate, as (bandwidths, widths)."""
    bins = pilot.bins
    if method.loss == "quantile":
        score, curvature = _scores(pilot, level, tau, widths)
    else:
        score, curvature = (level.influence * level.curvature)[:, None], level.curvature[:, None]
    # A small sample's pilot can miss a peak, and its narrow windows can give wild outer levels.
    size = pilot.weight.sum()
    small = jnp.clip((_LARGE / size - 1) / (_LARGE / _SMALL - 1), 0, 1)
    raw = (1 - small) * _RAW / size + small * 2 * tau * (1 - tau)
    aim = best_guess(pilot, level) + raw * level.influence
    rows = [pilot.x, level.curve, aim, level.curvature, level.noise**2]
    mass, (x, curve, aim, cost, noise) = bins.means(pilot.weight, rows)
    curvature = bins.sum(pilot.weight[:, None] * curvature)
    response = curvature * curve[:, None] + bins.sum(pilot.weight[:, None] * score)
    count = min(bins.size // 2, _PROBES)
    probe = ((jnp.arange(count, dtype=x.dtype) + 0.5) * bins.used.astype(x.dtype) / count).astype(
        jnp.int32
    )
    mass, aim, cost, noise = (values[probe, None] for values in (mass, aim, cost, noise))
    dx = x[None] - x[probe, None]

    def risk(bandwidth: Array) -> Array:
        kernel = jnp.stack(Normal.terms(method.shape(dx / bandwidth), dx))
        sums = jnp.matmul(kernel, jnp.hstack([curvature, response])[None], precision="highest")
        normal, (height, tilt, _) = Normal(*sums[..., : len(widths)]), sums[..., len(widths) :]
        flat = (normal.second <= 1e-12 * bandwidth**2 * normal.mass) | (method.degree == 0)
        value, _ = normal.solve(height, tilt, flat)
        # One step understates the variance where few rows lie on the level's thin side.
        share = cost * normal.gain(jnp.zeros_like(value), flat)[:, :1]
        caution = _CAUTION - 0.4 * small + (0.15 + 0.25 * small) * share / (tau * (1 - tau))
        return (mass * cost * ((value - aim) ** 2 + caution * share * noise)).sum(0)

    return lax.map(risk, grid / pilot.span)


@compiled
def _choose(
    table: Table, tau: Array, given: Array | None, *, method: Method
) -> tuple[Array, Array]:
    pilot = fit_pilot(table)
    # In this order the widest wins where nothing can be told.
    grid = default_grid(table, kernel=method.shape)[::-1]

    def one(member: tuple[Array, Array | None]) -> tuple[Array, Array]:
        tau, width = member
        level = fit_level(pilot, tau, method.loss)
        tried = _widths(pilot, level) if width is None else width[None]
        risks = _risks(method, pilot, level, tau, grid, tried)
        row, column = jnp.unravel_index(
            jnp.where(jnp.isnan(risks), jnp.inf, risks).argmin(), risks.shape
        )
        return grid[row], tried[column]

    return lax.map(one, (tau, given))


def choose_setting(
    sample: Sample, tau: AnyArray, widths: AnyArray | None, free: bool, method: Method
) -> Setting:
    """Choose each level's bandwidth and, if the smoothing is `free`, its width."""
    xp = sample.precision.xp
    free = free and method.loss == "quantile" and method.solver == "exact"
    given = sample.precision.cast(0) if widths is None else widths
    shape = checks.common_shape(tau=tau, smoothing=given)
    levels, given = constant([xp.broadcast_to(values, shape).ravel() for values in (tau, given)])
    chosen = _choose(sorted_table(sample), levels, None if free else given, method=method)
    bandwidth, width = (values.reshape(shape) for values in chosen)
    return Setting(sample, tau, bandwidth, width if free else widths, method)
