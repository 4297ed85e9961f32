"""The pilot: a working model y = location(x) + scale(x) error, behind choices and intervals.

It pools every row into each level, so it is far steadier than a local fit.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import matmul
from jqr.core.dispatch import compiled, is_traced
from jqr.local.bandwidth.smoothing_spline import Bins, Spline, geometric_mean, smooth
from jqr.local.sample import Sample, sorted_table
from jqr.local.solvers.layout import layout_for
from jqr.local.solvers.windows import Table, scramble

_ROUNDS = 4
_TYPICAL = 0.53  # The mean of log(1 + |error|), which fixes the scale; it is this for a normal.
_RAMPS = (0.02, 0.12, 0.35, 0.65, 0.88, 0.98)  # The levels between which the score is linear.


class Pilot(NamedTuple):
    """The rows in order of x, on which all further pilot work is done."""

    x: Array  # Mapped to [0, 1].
    y: Array
    weight: Array  # With mean 1 over the rows that have any.
    location: Array
    scale: Array
    bins: Bins
    table: Table  # As it came, for its x.
    tied: Array  # Whether a row has the same y as one of its neighbours.

    def mean(self, values: Array) -> Array:
        return (self.weight * values).sum() / self.weight.sum()

    def quantiles(self, values: Array, levels: Array) -> Array:
        used = self.weight > 0
        largest = jnp.where(used, values, -jnp.inf).max()
        values, weight = lax.sort((jnp.where(used, values, largest), self.weight), num_keys=1)
        return jnp.interp(levels, (weight.cumsum() - weight / 2) / weight.sum(), values)

    def smooth(self, base: Array, residual: Array, scale: Array | None = None) -> Spline:
        scale = self.scale if scale is None else scale
        return smooth(self.bins, self.x, base, residual, self.weight, scale)

    @property
    def span(self) -> Array:
        return _span(self.table)

    def place(self, x: Array) -> Array:
        return (x - self.table.x[0]) / self.span


def _span(table: Table) -> Array:
    return jnp.where(table.x[-1] > table.x[0], table.x[-1] - table.x[0], 1)


def _neighbours(y: Array, size: Array) -> Array:
    """The y of the six rows around each."""
    row = jnp.arange(len(y))
    first = jnp.clip(row - 3, 0, jnp.maximum(size - 7, 0))[:, None] + jnp.arange(6)[None]
    return y[jnp.minimum(first + (first >= row[:, None]), size - 1)]


def _efficient_step(pilot: Pilot, error: Array) -> Array:
    """Each row's vote on the location, by the monotone score that suits these errors best.

    The score is a sum of ramps between quantiles, weighted for least variance. The location
    moves to where it is steepest, such as the sharp edge of skewed errors.
    """
    levels = jnp.asarray(_RAMPS, error.dtype)
    knots = pilot.quantiles(error, levels)
    lengths = jnp.maximum(jnp.diff(knots), 1e-2)
    ramps = jnp.clip((error[None] - knots[:-1, None]) / lengths[:, None], 0, 1)
    ramps -= jax.vmap(pilot.mean)(ramps)[:, None]
    rows, density = pilot.weight.sum(), jnp.diff(levels) / lengths
    covariance = matmul(ramps * pilot.weight[None], ramps.T) / rows
    best = jnp.linalg.solve(covariance + 1e-3 * jnp.eye(len(ramps), dtype=error.dtype), density)
    # A small sample cannot tell the shape of its errors, and leans on a score like Huber's.
    slopes = jnp.maximum(best, 0) + 100 / rows * best.max() * jnp.diff(levels)
    slopes /= (slopes * density).sum()
    return (slopes[:, None] * (ramps + (density * (knots[:-1] + lengths / 2))[:, None])).sum(0)


@compiled
def _fit_pilot(table: Table, *, most_bins: int) -> Pilot:
    row = jnp.arange(len(table.x), dtype=jnp.int32)
    used = row < table.size
    # The table has tied rows in order of y, which would pass for a trend.
    keys = jnp.where(used, table.x, jnp.inf), scramble(row)
    _, _, y, weight = lax.sort((*keys, table.y, table.weight), num_keys=2)
    count = jnp.clip(table.size // 6, jnp.minimum(table.size, 128), most_bins)
    of_row = jnp.minimum(row * (count / table.size).astype(y.dtype) + 1e-3, count - 1)
    weight = weight * table.size / weight.sum()
    near = _neighbours(y, table.size)
    start = jnp.sort(near, axis=1)[:, 2:4].mean(1)  # A median follows peaks and ignores outliers.
    tied = (near == y[:, None]).any(1)
    bins = Bins(of_row.astype(jnp.int32), count, most_bins)
    pilot = Pilot((table.x - table.x[0]) / _span(table), y, weight, start, y, bins, table, tied)

    sizes = jnp.where(used, abs(y - start), 0)
    typical = geometric_mean(sizes, sizes > 0)
    floor = 1e-3 * typical

    def rescale(location: Array, scale: Array) -> Array:
        size = abs(y - location) / scale
        step = (jnp.log1p(size) - _TYPICAL) / jnp.maximum(pilot.mean(size / (1 + size)), 0.3)
        fitted = pilot.smooth(jnp.log(scale), step, jnp.ones_like(scale))
        return jnp.maximum(jnp.exp(jnp.interp(pilot.x, fitted.knots, fitted.value)), floor)

    def refit(done: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        location, scale = state[0], rescale(*state)
        error = (y - location) / scale
        # About the rough start the residuals are only trimmed: stretching them would add its noise.
        step = jnp.where(done == 0, jnp.clip(error, -2.5, 2.5), _efficient_step(pilot, error))
        return pilot.smooth(location, scale * step, scale)(pilot.x), scale

    location, scale = lax.fori_loop(0, _ROUNDS, refit, (start, jnp.full_like(y, 1.5 * typical)))
    return pilot._replace(location=location, scale=scale)


def pilot_of(sample: Sample) -> Pilot:
    """It is kept with the sample, since a fit's intervals need it again."""
    pilot = vars(sample).get("_pilot")
    if pilot is None:
        pilot = _fit_pilot(sorted_table(sample), most_bins=layout_for(len(sample.x)).bins)
    if not is_traced(pilot):
        vars(sample)["_pilot"] = pilot
    return pilot
