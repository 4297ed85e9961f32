"""The pilot: a location-scale model y = location(x) + scale(x) error, fitted by smoothing splines.

Automatic choices and intervals rest on it. It pools every row into each level, so it is far
steadier than a local fit.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import matmul
from jqr.core.dispatch import compiled, is_traced
from jqr.local.bandwidth.smoothing_spline import (
    RowBins,
    SplinePosterior,
    fit_spline,
    geometric_mean,
)
from jqr.local.sample import Sample, rows_for_pilot
from jqr.local.solvers.layout import layout_for
from jqr.local.solvers.windows import SortedRows, row_hash

# experiments/local_accuracy.py measures the risk and the coverage that depend on these constants.
_ROUNDS = 4  # Alternate scoring steps for the scale and the location.
_NEIGHBOURS = 6  # The rows in the running median from which the location starts.
_ROWS_PER_BIN, _LEAST_BINS = 6, 128  # Bins save time, but a small sample keeps one for each row.
_BIN_ROUNDING = 1e-3  # It keeps rounding from putting the first row of a bin in the one before.

_MEAN_LOG_ERROR = 0.53  # E log(1 + |error|), which defines the scale. It is a standard normal's.
_START_SCALE = 1.5  # The first scale, as a multiple of the geometric mean absolute residual.
_LEAST_SCALE = 1e-3  # A floor on the same multiple, for ranges of x in which y is constant.
_LEAST_SCALE_SLOPE = 0.3  # A floor on the slope of the scale's score, which bounds its step.

_HUBER_LIMIT = 2.5  # The first step clips the errors here, so that outliers have little influence.
_SCORE_LEVELS = (0.02, 0.12, 0.35, 0.65, 0.88, 0.98)  # The efficient score is linear between them.
_LEAST_SPACING = 1e-2  # A floor on the distance between those quantiles, which ties make 0.
_RIDGE = 1e-3  # It keeps the covariance of the ramps invertible when there are ties.
_HUBER_ROWS = 100  # Below about this many rows, a score like Huber's outweighs the estimated one.


class Pilot(NamedTuple):
    """The fitted location-scale model, as vectors over the padded rows in order of x.

    Attributes:
        x: The covariate, mapped to [0, 1].
        y: The response. Rows that share an x are in pseudo-random order.
        weight: The row weights, with mean 1 over the rows that have any.
        location, scale: The fitted curves.
        bins: The bins on which splines are fitted.
        data: The sorted rows as they were given, whose x is in standard units.
        tied: Whether a row has the same y as one of its neighbours.
    """

    x: Array
    y: Array
    weight: Array
    location: Array
    scale: Array
    bins: RowBins
    data: SortedRows
    tied: Array

    def mean(self, values: Array) -> Array:
        """The weighted mean of a vector over the rows."""
        return (self.weight * values).sum() / self.weight.sum()

    def quantiles(self, values: Array, levels: Array) -> Array:
        """The weighted quantiles of a vector over the rows, by linear interpolation."""
        used = self.weight > 0
        largest = jnp.where(used, values, -jnp.inf).max()
        values, weight = lax.sort((jnp.where(used, values, largest), self.weight), num_keys=1)
        return jnp.interp(levels, (weight.cumsum() - weight / 2) / weight.sum(), values)

    def smooth(self, base: Array, residual: Array, scale: Array | None = None) -> SplinePosterior:
        """A spline through `base + residual`, for noise of this scale; by default the pilot's."""
        scale = self.scale if scale is None else scale
        return fit_spline(self.bins, self.x, base, residual, self.weight, scale)

    @property
    def x_range(self) -> Array:
        """The range of x in standard units, or 1 if there is only one x."""
        return _x_range(self.data)

    def to_unit_interval(self, x: Array) -> Array:
        """Map points from standard units to those of the pilot's `x`."""
        return (x - self.data.x[0]) / self.x_range


def _x_range(data: SortedRows) -> Array:
    return jnp.where(data.x[-1] > data.x[0], data.x[-1] - data.x[0], 1)


def _neighbours(y: Array, size: Array) -> Array:
    """The y of the rows around each row, without its own, as (rows, neighbours)."""
    row = jnp.arange(len(y))
    first = jnp.clip(row - _NEIGHBOURS // 2, 0, jnp.maximum(size - (_NEIGHBOURS + 1), 0))
    near = first[:, None] + jnp.arange(_NEIGHBOURS)[None]
    return y[jnp.minimum(near + (near >= row[:, None]), size - 1)]


def _efficient_score(pilot: Pilot, error: Array) -> Array:
    """One scoring step for the location, with the efficient monotone score, for each row.

    The score is a sum of ramps between quantiles of the errors, weighted for least asymptotic
    variance and scaled to a mean slope of 1. It moves the location to where the score is steepest,
    such as the sharp edge of skewed errors.
    """
    levels = jnp.asarray(_SCORE_LEVELS, error.dtype)
    knots = pilot.quantiles(error, levels)
    lengths = jnp.maximum(jnp.diff(knots), _LEAST_SPACING)
    ramps = jnp.clip((error[None] - knots[:-1, None]) / lengths[:, None], 0, 1)
    ramps -= jax.vmap(pilot.mean)(ramps)[:, None]
    rows, density = pilot.weight.sum(), jnp.diff(levels) / lengths
    covariance = matmul(ramps * pilot.weight[None], ramps.T) / rows
    best = jnp.linalg.solve(covariance + _RIDGE * jnp.eye(len(ramps), dtype=error.dtype), density)
    # A small sample cannot tell the shape of its errors, and leans on a score like Huber's.
    heights = jnp.maximum(best, 0) + _HUBER_ROWS / rows * best.max() * jnp.diff(levels)
    heights /= (heights * density).sum()
    return (heights[:, None] * (ramps + (density * (knots[:-1] + lengths / 2))[:, None])).sum(0)


@compiled
def _fit_pilot(data: SortedRows, *, most_bins: int) -> Pilot:
    """Start from a running median, then smooth scoring steps for the scale and the location."""
    row = jnp.arange(len(data.x), dtype=jnp.int32)
    used = row < data.size
    # Rows that share an x are sorted by y, which would pass for a trend, so they are shuffled.
    keys = jnp.where(used, data.x, jnp.inf), row_hash(row)
    _, _, y, weight = lax.sort((*keys, data.y, data.weight), num_keys=2)
    count = jnp.clip(data.size // _ROWS_PER_BIN, jnp.minimum(data.size, _LEAST_BINS), most_bins)
    of_row = jnp.minimum(row * (count / data.size).astype(y.dtype) + _BIN_ROUNDING, count - 1)
    near, middle = _neighbours(y, data.size), _NEIGHBOURS // 2
    # A median follows peaks and ignores outliers.
    median = jnp.sort(near, axis=1)[:, middle - 1 : middle + 1].mean(1)
    sizes = jnp.where(used, abs(y - median), 0)
    typical = geometric_mean(sizes, sizes > 0)
    pilot = Pilot(
        x=(data.x - data.x[0]) / _x_range(data),
        y=y,
        weight=weight * data.size / weight.sum(),
        location=median,
        scale=jnp.full_like(y, _START_SCALE * typical),
        bins=RowBins(of_row.astype(jnp.int32), count, most_bins),
        data=data,
        tied=(near == y[:, None]).any(1),
    )

    def refit_scale(location: Array, scale: Array) -> Array:
        size = abs(y - location) / scale
        slope = jnp.maximum(pilot.mean(size / (1 + size)), _LEAST_SCALE_SLOPE)
        step = (jnp.log1p(size) - _MEAN_LOG_ERROR) / slope
        fitted = pilot.smooth(jnp.log(scale), step, jnp.ones_like(scale))
        scale = jnp.exp(jnp.interp(pilot.x, fitted.knots, fitted.value))
        return jnp.maximum(scale, _LEAST_SCALE * typical)

    def refit(done: Array, curves: tuple[Array, Array]) -> tuple[Array, Array]:
        location, scale = curves
        scale = refit_scale(location, scale)
        error = (y - location) / scale
        # The running median is noisy, and the efficient score would amplify that noise.
        clipped = jnp.clip(error, -_HUBER_LIMIT, _HUBER_LIMIT)
        step = jnp.where(done == 0, clipped, _efficient_score(pilot, error))
        return pilot.smooth(location, scale * step, scale)(pilot.x), scale

    location, scale = lax.fori_loop(0, _ROUNDS, refit, (pilot.location, pilot.scale))
    return pilot._replace(location=location, scale=scale)


def pilot_of(sample: Sample) -> Pilot:
    """The pilot of a sample. It is cached on the sample, since a fit's intervals need it again."""
    pilot = vars(sample).get("_pilot")
    if pilot is None:
        pilot = _fit_pilot(rows_for_pilot(sample), most_bins=layout_for(len(sample.x)).pilot_bins)
    if not is_traced(pilot):
        vars(sample)["_pilot"] = pilot
    return pilot
