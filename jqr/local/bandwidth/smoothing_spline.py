"""Cubic smoothing splines on binned rows, averaged over their smoothness by marginal likelihood.

The spline is the posterior of an integrated random walk, so a Kalman filter from each end gives
its mean, its variance and the likelihood in time linear in the bins, however they are spaced.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_CANDIDATES = 20  # Degrees of smoothness, from a straight line to about one value for each bin.
_DIFFUSE = 1e9  # The prior variance of height and slope, against 1 for the mean of all the data.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bins:
    """Runs of consecutive rows. Only the first `used` of `size` bins hold any."""

    of_row: Array
    used: Array
    size: int = jax.tree.static()

    def sum(self, values: Array) -> Array:
        """Sum the first axis, which runs over the rows."""
        return jax.ops.segment_sum(values, self.of_row, self.size, indices_are_sorted=True)

    def means(self, weight: Array, columns: list[Array]) -> tuple[Array, list[Array]]:
        """The weight of each bin, and its weighted mean of each column."""
        mass, *sums = self.sum(jnp.stack([weight, *(weight * column for column in columns)], 1)).T
        return mass, [total / jnp.where(mass > 0, mass, 1) for total in sums]


class Spline(NamedTuple):
    """Posterior moments at the knots. Unused knots repeat the last."""

    knots: Array
    value: Array
    slope: Array
    variance: Array
    slope_variance: Array  # Given the value.
    roughness: Array  # The variance that the slope gains over a unit of x.
    chance: Array  # The expected sum of precision times squared fit, were the truth zero.

    def _locate(self, x: Array) -> tuple[Array, Array, Array, Array]:
        right = jnp.clip(jnp.searchsorted(self.knots, x), 1, len(self.knots) - 1)
        inside = jnp.clip(x, self.knots[0], self.knots[-1])
        gap = self.knots[right] - self.knots[right - 1]
        return right, gap, jnp.where(gap > 0, (inside - self.knots[right - 1]) / gap, 1), x - inside

    def _blend(self, x: Array) -> tuple[Array, Array, Array, Array]:
        """The knot on the right, the weight of its value, and the weights of the two slopes."""
        right, gap, t, beyond = self._locate(x)
        leaving = gap * t * (1 - t) ** 2 + jnp.minimum(beyond, 0)
        return right, t * t * (3 - 2 * t), leaving, gap * t * t * (t - 1) + jnp.maximum(beyond, 0)

    def __call__(self, x: Array) -> Array:
        right, share, leaving, arriving = self._blend(x)
        value = (1 - share) * self.value[right - 1] + share * self.value[right]
        return value + leaving * self.slope[right - 1] + arriving * self.slope[right]

    def deviation(self, x: Array) -> Array:
        """The posterior standard deviation, which grows in gaps and past the ends."""
        right, share, leaving, arriving = self._blend(x)
        _, gap, t, beyond = self._locate(x)
        variance = (1 - share) * self.variance[right - 1] + share * self.variance[right]
        variance += leaving**2 * self.slope_variance[right - 1]
        variance += arriving**2 * self.slope_variance[right]
        variance += self.roughness * ((gap * t * (1 - t)) ** 3 + abs(beyond) ** 3) / 3
        return jnp.sqrt(variance)

    def bend(self, x: Array) -> Array:
        """The second derivative."""
        right, gap, _, _ = self._locate(x)
        return jnp.where(gap > 0, (self.slope[right] - self.slope[right - 1]) / gap, 0)


class _Belief(NamedTuple):
    """A normal law of height and slope, factored so that no update subtracts variances."""

    value: Array
    slope: Array
    variance: Array
    tilt: Array  # The regression of slope on height,
    rest: Array  # and the variance that it leaves.

    def observe(self, z: Array, precision: Array) -> "_Belief":
        variance = self.variance / (1 + self.variance * precision)
        change = variance * precision * (z - self.value)
        return _Belief(self.value + change, self.slope + self.tilt * change, variance, *self[3:])

    def advance(self, gap: Array, roughness: Array) -> "_Belief":
        p, b, d, noise = self.variance, self.tilt, self.rest, roughness * gap
        variance = p * (1 + b * gap) ** 2 + (d + noise / 3) * gap**2
        covariance = p * (1 + b * gap) * b + (d + noise / 2) * gap
        added = p * (1 + b * gap + (b * gap) ** 2 / 3) + (d / 3 + noise / 12) * gap**2
        rest = p / variance * d + added / variance * noise
        value = self.value + gap * self.slope
        return _Belief(value, self.slope, variance, covariance / variance, rest)


def _filters(
    knots: Array, z: Array, precision: Array, used: Array, roughness: Array
) -> list[_Belief]:
    """What the bins on the left, and those on the right, predict for each: (bins, candidates)."""
    index = jnp.arange(len(knots))
    mirror = jnp.where(index < used, used - 1 - index, index)
    gaps = abs(jnp.diff(jnp.stack([knots, knots[mirror]], 1), axis=0, append=0))
    data = jnp.stack([jnp.stack([v, v[mirror]], 1) for v in (z, precision)] + [gaps], 1)[..., None]

    def step(at: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        belief, history = state
        z, precision, gap = data[at]
        following = _Belief(*belief).observe(z, precision).advance(gap, roughness[None])
        return jnp.stack(following), history.at[at].set(belief)

    zero = jnp.zeros((2, len(roughness)), z.dtype)
    start = jnp.stack(_Belief(zero + data[0, 0], zero, zero + _DIFFUSE, zero, zero + _DIFFUSE))
    history = lax.fori_loop(0, used, step, (start, jnp.repeat(start[None], len(knots), 0)))[1]
    left = _Belief(*history[:, :, 0].swapaxes(0, 1))
    right = _Belief(*history[mirror, :, 1].swapaxes(0, 1))
    return [left, right._replace(slope=-right.slope, tilt=-right.tilt)]


def _combine(left: _Belief, right: _Belief) -> _Belief:
    rest, tilt = left.rest + right.rest, left.tilt - right.tilt
    apart = right.slope + right.tilt * (left.value - right.value) - left.slope
    variance = 1 / (1 / left.variance + 1 / right.variance + tilt**2 / rest)
    change = variance * ((right.value - left.value) / right.variance + tilt * apart / rest)
    share = left.rest / rest
    slope = left.slope + left.tilt * change + share * (apart - tilt * change)
    value = left.value + change
    return _Belief(value, slope, variance, left.tilt - share * tilt, share * right.rest)


def geometric_mean(values: Array, used: Array) -> Array:
    return jnp.exp(jnp.where(used, jnp.log(values), 0).sum() / jnp.maximum(used.sum(), 1))


@jax.jit
def smooth(
    bins: Bins, x: Array, base: Array, residual: Array, weight: Array, scale: Array
) -> Spline:
    """Smooth `base + residual` over x in [0, 1], where the noise is in proportion to `scale`.

    `base` is an earlier estimate, which keeps the trend within a bin from counting as noise. The
    weights are relative, with mean 1 over the rows that have any.
    """
    rows = (weight > 0).sum(dtype=x.dtype)
    precision = weight / scale**2
    precision /= precision.sum()
    mass, (knots, level, shift) = bins.means(precision, [x, base, residual])
    knots, z = lax.cummax(knots), level + shift
    within = (precision * (residual - shift[bins.of_row]) ** 2).sum()

    # A spline of roughness 1 / b^4 is about as smooth as a kernel of bandwidth b.
    gaps = jnp.diff(knots)
    typical = geometric_mean(gaps, gaps > 1e-6)
    finest = jnp.clip(0.7 * typical, jnp.finfo(x.dtype).eps ** 0.5, 0.1)
    roughness = finest ** (-4 * jnp.linspace(0, 1, _CANDIDATES, dtype=x.dtype))
    left, right = _filters(knots, z, mass, bins.used, roughness)
    inflation = 1 + left.variance * mass[:, None]
    squares = within + (mass[:, None] * (z[:, None] - left.value) ** 2 / inflation).sum(0)
    squares += jnp.finfo(x.dtype).tiny ** 0.5
    free, clumping = jnp.maximum(rows - 2, 1), (weight**2).sum() / rows
    deviance = free * jnp.log(squares) + jnp.log(inflation).sum(0)
    chances = jax.nn.softmax(-deviance / (2 * clumping))
    noise = (squares * clumping / free)[None]

    fit = _combine(left.observe(z[:, None], mass[:, None]), right)
    last = jnp.minimum(jnp.arange(bins.size), bins.used - 1)

    def average(values: Array) -> Array:
        return (chances[None] * values).sum(1)[last]

    value = average(fit.value)
    variance = average(noise * fit.variance + (fit.value - value[:, None]) ** 2)
    chance = (mass * average(noise * fit.variance)).sum()
    rough = (chances * noise[0] * roughness).sum()
    slope, slope_variance = average(fit.slope), average(noise * fit.rest)
    return Spline(knots, value, slope, variance, slope_variance, rough, chance)
