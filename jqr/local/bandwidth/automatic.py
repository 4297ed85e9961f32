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
from jqr.core.losses import Loss, normal_density
from jqr.core.parallel import each
from jqr.local.bandwidth.grid import default_grid
from jqr.local.bandwidth.pilot import Pilot
from jqr.local.bandwidth.pilot_levels import PilotLevel, fit_levels
from jqr.local.method import LocalMethod
from jqr.local.sample import Sample
from jqr.local.setting import Setting
from jqr.local.solvers.least_squares import NormalEquations

# experiments/local_accuracy.py measures the excess risk that depends on these constants.
_WIDTHS = (0.0, 0.07, 0.14, 0.25, 0.4, 0.6, 0.9)  # The candidates, in units of the typical scale.
_ATOM_SHARE = 0.5  # With this share of ties near it, a quantile is on an atom, and is not smoothed.
_SMALL, _LARGE = 50, 400  # Between these numbers of rows, the small-sample values below fade out.
# The pilot can miss a peak, so the raw data get this weight, divided by n, in the reference curve.
_RAW_DATA_ROWS = 10
# A fit shares noise with the pilot, so it is charged this share of its variance. The raw data in a
# small sample's reference curve count that variance already, so there the charge is reduced.
_VARIANCE_CHARGE, _SMALL_VARIANCE_REBATE = 0.1, 0.4
# One Newton step understates the variance where few rows lie on the level's thin side. The charge
# grows by this over their number, and by more in a small sample.
_THIN_SIDE_CHARGE, _SMALL_THIN_SIDE_CHARGE = 0.15, 0.25

# The geometric grid on which the smoothed loss's curvature is computed, to be interpolated. Its
# ends are in bandwidths of the level's density estimate.
_CURVATURE_GRID = (0.5, 200, 10)
_MOST_POINTS = 256  # The most points at which candidates are compared, which bounds the time.
_ONE_X = 1e-12  # A window whose mean (dx / bandwidth)^2 is below this determines no slope.


def _smoothed_scores(
    loss: Loss, pilot: Pilot, level: PilotLevel, widths: Array
) -> tuple[Array, Array]:
    """Each row's score at the pilot curve, and its expected curvature, as (rows, widths)."""
    residual = pilot.y - level.curve
    error = residual / pilot.scale
    grid = jnp.geomspace(*_CURVATURE_GRID, dtype=error.dtype) * level.density_bandwidth
    density = jax.vmap(lambda width: pilot.mean(normal_density(error / width)) / width)(grid)
    log_density = jnp.log(density.at[0].set(level.curvature[0] * pilot.scale[0]))
    log_width = jnp.log(widths[None] / pilot.scale[:, None] + grid[0] / 2)
    curvature = jnp.exp(jnp.interp(log_width, jnp.log(grid), log_density)) / pilot.scale[:, None]
    exact = (level.influence * level.curvature)[:, None]
    smoothed = loss.score(residual[:, None], level.tau, widths[None])
    return jnp.where(widths[None] > 0, smoothed, exact), curvature


def _candidate_widths(pilot: Pilot, level: PilotLevel) -> Array:
    """The widths to try, in the standard units of y. All are 0 if the quantile is on an atom."""
    near = normal_density((pilot.y - level.curve) / (pilot.scale * level.density_bandwidth))
    on_atom = pilot.mean(near * pilot.tied) > _ATOM_SHARE * pilot.mean(near)
    return jnp.asarray(_WIDTHS, near.dtype) * jnp.where(on_atom, 0, 1 / pilot.mean(1 / pilot.scale))


def _risks(
    method: LocalMethod, pilot: Pilot, level: PilotLevel, grid: Array, widths: Array
) -> Array:
    """The estimated excess risk of each candidate, up to a factor, as (bandwidths, widths)."""
    bins, tau = pilot.bins, level.tau
    if method.loss.kinked:
        score, curvature = _smoothed_scores(method.loss, pilot, level, widths)
    else:
        score, curvature = (level.influence * level.curvature)[:, None], level.curvature[:, None]
    rows = pilot.weight.sum()
    small = jnp.clip((_LARGE / rows - 1) / (_LARGE / _SMALL - 1), 0, 1)
    # In a small sample the raw data count for less at outer levels, where they are wild.
    raw_share = (1 - small) * _RAW_DATA_ROWS / rows + small * 2 * tau * (1 - tau)
    reference = level.reference_curve(pilot) + raw_share * level.influence
    by_row = [pilot.x, level.curve, reference, level.curvature, level.influence_sd**2]
    mass, (x, curve, reference, loss_curvature, variance) = bins.means(pilot.weight, by_row)
    curvature = bins.sum(pilot.weight[:, None] * curvature)
    # The working response of the Newton step, times its weight.
    response = curvature * curve[:, None] + bins.sum(pilot.weight[:, None] * score)
    count = min(bins.size // 2, _MOST_POINTS)
    points = (2 * jnp.arange(count, dtype=jnp.int32) + 1) * bins.used // (2 * count)
    bandwidth = grid[:, None] / pilot.x_range

    def risk(at: Array) -> Array:
        dx = (x - x[at])[:, None]
        terms = jnp.hstack([*NormalEquations.terms(curvature, dx), response, response * dx])
        sums = matmul(method.kernel_function(dx.T / bandwidth), terms)
        s0, s1, s2, total, total_dx = jnp.split(sums, 5, axis=1)
        normal = NormalEquations(s0, s1, s2)
        flat = (s2 <= _ONE_X * bandwidth**2 * s0) | (method.degree == 0)
        value = normal.solve(total, total_dx, flat).height
        leverage = loss_curvature[at] * normal.unit_leverage(jnp.zeros_like(value), flat)[:, :1]
        thin_side = _THIN_SIDE_CHARGE + _SMALL_THIN_SIDE_CHARGE * small
        charge = _VARIANCE_CHARGE - _SMALL_VARIANCE_REBATE * small
        charge += thin_side * leverage / (tau * (1 - tau))
        squared_error = (value - reference[at]) ** 2 + charge * leverage * variance[at]
        return mass[at] * loss_curvature[at] * squared_error

    return lax.map(risk, points).sum(0)


@partial(jax.jit, static_argnames=("method",))
def _choose(
    pilot: Pilot, level_and_width: tuple[PilotLevel, Array | None], *, method: LocalMethod
) -> tuple[Array, Array]:
    """The bandwidth and the width of least risk for one level. A width that is given is kept."""
    level, width = level_and_width
    # The grid descends, so that of equal risks the widest bandwidth wins.
    grid = default_grid(pilot.data, kernel=method.kernel_function)[::-1]
    widths = _candidate_widths(pilot, level) if width is None else width[None]
    risks = _risks(method, pilot, level, grid, widths)
    best = jnp.where(jnp.isnan(risks), jnp.inf, risks).argmin()
    row, column = jnp.unravel_index(best, risks.shape)
    return grid[row], widths[column]


def choose_setting(
    sample: Sample,
    tau: FloatArray,
    widths: FloatArray | None,
    method: LocalMethod,
    *,
    choose_width: bool,
) -> Setting:
    """Choose each level's bandwidth and, with `choose_width`, the width of its smoothed loss.

    Otherwise the bandwidths are for the given `widths`, where None means the unsmoothed loss.
    """
    xp = sample.precision.xp
    choose_width = choose_width and method.loss.kinked and method.solver == "exact"
    given = sample.precision.cast(0) if widths is None else widths
    shape = checks.common_shape(tau=tau, smoothing=given)
    pilot, levels = fit_levels(sample, xp.broadcast_to(tau, shape).ravel(), method.loss)
    fixed = None if choose_width else constant(xp.broadcast_to(given, shape).ravel())
    chosen = each(_choose, (pilot,), (levels, fixed), at_once=1, method=method)
    bandwidth, width = (values.reshape(shape) for values in chosen)
    return Setting(sample, tau, bandwidth, width if choose_width else widths, method)
