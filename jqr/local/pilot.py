"""Pilot estimates: where the curve of each level lies, and how noisy the data are around it.

The working model is y = location(x) + scale(x) error. It pools every row into each level, so it is
far steadier than a local fit. Each level is then corrected wherever the data reject the model.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jqr.local.layout import layout_for
from jqr.local.spline import Bins, Spline, smooth
from jqr.local.windows import Table, scramble
from jqr.losses import Squared, normal_density

_ROUNDS = 4
_DOUBT = 0.3  # The weight that a level's own spline keeps beside the pooled curve.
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
    origin: Array
    span: Array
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

    def place(self, x: Array) -> Array:
        return (x - self.origin) / self.span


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
    covariance = jnp.matmul(ramps * pilot.weight[None], ramps.T, precision="highest") / rows
    best = jnp.linalg.solve(covariance + 1e-3 * jnp.eye(len(ramps), dtype=error.dtype), density)
    # A small sample cannot tell the shape of its errors, and leans on a score like Huber's.
    slopes = jnp.maximum(best, 0) + 100 / rows * best.max() * jnp.diff(levels)
    slopes /= (slopes * density).sum()
    return (slopes[:, None] * (ramps + (density * (knots[:-1] + lengths / 2))[:, None])).sum(0)


def fit_pilot(table: Table) -> Pilot:
    most_bins = layout_for(len(table.x) // 2).bins
    row = jnp.arange(len(table.x), dtype=jnp.int32)
    used = row < table.size
    # The table has tied rows in order of y, which would pass for a trend.
    keys = jnp.where(used, table.x, jnp.inf), scramble(row)
    _, _, y, weight = lax.sort((*keys, table.y, table.weight), num_keys=2)
    origin, span = table.x[0], table.x[-1] - table.x[0]
    span = jnp.where(span > 0, span, 1)
    count = jnp.clip(table.size // 6, jnp.minimum(table.size, 128), most_bins)
    of_row = jnp.minimum(row * (count / table.size).astype(y.dtype) + 1e-3, count - 1).astype(
        jnp.int32
    )
    weight = weight * table.size / weight.sum()
    near = _neighbours(y, table.size)
    start = jnp.sort(near, axis=1)[:, 2:4].mean(1)  # A median follows peaks and ignores outliers.
    tied = (near == y[:, None]).any(1)
    bins = Bins(of_row, count, most_bins)
    pilot = Pilot((table.x - origin) / span, y, weight, start, y, bins, origin, span, tied)

    sizes = jnp.where(used, abs(y - start), 0)
    typical = jnp.exp(
        jnp.where(sizes > 0, jnp.log(sizes), 0).sum() / jnp.maximum((sizes > 0).sum(), 1)
    )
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


class Level(NamedTuple):
    """One level's pilot curve at the rows, and the behaviour of its loss near that curve."""

    curve: Array
    curvature: Array  # Of the expected loss at each row: the density, for a quantile.
    noise: Array  # The standard deviation of a row's score over that curvature.
    influence: Array  # The row's own score over it.
    blur: Array  # In units of the scale, the width over which the density was measured.


def _standard_quantile(pilot: Pilot, error: Array, tau: Array) -> tuple[Array, Array, Array]:
    """The errors' quantile and density, the latter from a difference of two nearby levels."""
    rows = pilot.weight.sum()
    z = ndtri(tau)
    step = (4.5 * normal_density(z) ** 4 / (2 * z * z + 1) ** 2 / rows) ** 0.2  # Bofinger's.
    step = jnp.maximum(jnp.minimum(step, 0.9 * jnp.minimum(tau, 1 - tau)), 2 / rows)
    asked = jnp.clip(
        tau + step * jnp.array([-1, -0.25, 0, 0.25, 1], tau.dtype), 0.5 / rows, 1 - 0.5 / rows
    )
    found = pilot.quantiles(error, asked)
    blur = jnp.maximum(found[-1] - found[0], 1e-2)
    return found[1:4].mean(), jnp.maximum(asked[-1] - asked[0], 1 / rows) / blur, blur / 12**0.5


def fit_level(pilot: Pilot, tau: Array, loss: str) -> Level:
    error = (pilot.y - pilot.location) / pilot.scale
    if loss == "quantile":
        centre, curvature, blur = _standard_quantile(pilot, error, tau)

        def influence(r: Array) -> Array:
            return (tau - jnp.clip(0.5 - r / (0.2 * blur), 0, 1)) / curvature

        noise, in_units = jnp.sqrt(tau * (1 - tau)) / curvature, curvature / pilot.scale
    else:
        blur = jnp.zeros_like(tau)

        def influence(r: Array) -> Array:
            return Squared().slope(r, tau, blur) / pilot.mean(Squared().curvature(r, tau, blur))

        centre = lax.fori_loop(0, 12, lambda _, e: e + pilot.mean(influence(error - e)), blur)
        noise = jnp.sqrt(pilot.mean(influence(error - centre) ** 2))
        in_units = jnp.full_like(error, pilot.mean(Squared().curvature(error - centre, tau, blur)))

    # Smooth what the model leaves, and keep only the part that chance would not explain.
    fitted = pilot.smooth(jnp.zeros_like(error), influence(error - centre), jnp.ones_like(error))
    shift = fitted(pilot.x)
    offset = centre + shift * jnp.maximum(
        1 - 1.5 * fitted.chance / (pilot.mean(shift**2) + 1e-30), 0
    )
    curve = pilot.location + pilot.scale * offset
    return Level(
        curve, in_units, noise * pilot.scale, pilot.scale * influence(error - offset), blur
    )


def free_curve(pilot: Pilot, level: Level) -> Spline:
    """The level's curve from its own scores alone, so that its spread owes nothing to the model."""
    return pilot.smooth(level.curve, level.influence)


def best_guess(pilot: Pilot, level: Level) -> Array:
    """The curve that fits are measured against, at the rows."""
    return level.curve + _DOUBT * (free_curve(pilot, level)(pilot.x) - level.curve)
