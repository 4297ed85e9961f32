"""Cubic smoothing splines on binned rows, averaged over their smoothness by marginal likelihood.

The spline is the posterior mean under an integrated Wiener process, so a Kalman filter from each
end gives its mean, its variance and the likelihood in time linear in the bins, however they are
spaced.

References:
    Wecker and Ansley (1983), The signal extraction approach to nonlinear regression and spline
    smoothing.
    Fraser and Potter (1969), The optimum linear smoother as a combination of two optimum linear
    filters.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_CANDIDATES = 20  # Degrees of smoothness, from a straight line to about one value for each bin.
_DIFFUSE = 1e9  # The prior variance of height and slope, against 1 for the mean of all the data.
_TIED_KNOTS = 1e-6  # Knots that are closer than this do not count toward the typical gap.
# The equivalent bandwidth of the roughest candidate is this share of the typical gap between knots,
# at which it nearly interpolates them, and at most this share of the range of x.
_FINEST_GAP_SHARE, _FINEST_RANGE_SHARE = 0.7, 0.1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowBins:
    """Bins of consecutive rows.

    Attributes:
        of_row: The bin of each row, in ascending order.
        used: The number of leading bins that hold any row.
        size: The static number of bins.
    """

    of_row: Array
    used: Array
    size: int = jax.tree.static()

    def sum(self, values: Array) -> Array:
        """The sums within the bins, over a first axis that runs over the rows."""
        return jax.ops.segment_sum(values, self.of_row, self.size, indices_are_sorted=True)

    def means(self, weight: Array, columns: list[Array]) -> tuple[Array, list[Array]]:
        """The weight of each bin, and its weighted mean of each column."""
        mass, *sums = self.sum(jnp.stack([weight, *(weight * column for column in columns)], 1)).T
        return mass, [total / jnp.where(mass > 0, mass, 1) for total in sums]


class _HermiteBasis(NamedTuple):
    """Where points lie among the knots, and their weights in cubic Hermite interpolation."""

    right: Array  # The index of the knot on the right.
    gap: Array  # The distance between the two knots.
    share: Array  # The share of that gap that lies to the left of the point.
    beyond: Array  # The signed distance by which the point lies outside all the knots.

    @property
    def right_value(self) -> Array:
        return self.share * self.share * (3 - 2 * self.share)

    @property
    def left_slope(self) -> Array:
        return self.gap * self.share * (1 - self.share) ** 2 + jnp.minimum(self.beyond, 0)

    @property
    def right_slope(self) -> Array:
        return self.gap * self.share * self.share * (self.share - 1) + jnp.maximum(self.beyond, 0)

    def blend(self, values: Array) -> Array:
        """Interpolate values at the knots, as if their slopes were zero."""
        weight = self.right_value
        return (1 - weight) * values[self.right - 1] + weight * values[self.right]


class SplinePosterior(NamedTuple):
    """The posterior of a smoothing spline. Calling it gives the posterior mean at any x.

    Attributes:
        knots: The mean x of each bin. Unused knots repeat the last.
        value, slope: The posterior means at the knots.
        variance: The posterior variance of the value.
        slope_variance: That of the slope, given the value.
        roughness: The variance that the slope gains over a unit of x, under the prior.
        null_mean_square: The expected weighted mean square of the fit, were the true curve zero.
    """

    knots: Array
    value: Array
    slope: Array
    variance: Array
    slope_variance: Array
    roughness: Array
    null_mean_square: Array

    def _basis(self, x: Array) -> _HermiteBasis:
        right = jnp.clip(jnp.searchsorted(self.knots, x), 1, len(self.knots) - 1)
        inside = jnp.clip(x, self.knots[0], self.knots[-1])
        gap = self.knots[right] - self.knots[right - 1]
        share = jnp.where(gap > 0, (inside - self.knots[right - 1]) / gap, 1)
        return _HermiteBasis(right, gap, share, x - inside)

    def __call__(self, x: Array) -> Array:
        at = self._basis(x)
        value = at.blend(self.value) + at.left_slope * self.slope[at.right - 1]
        return value + at.right_slope * self.slope[at.right]

    def standard_deviation(self, x: Array) -> Array:
        """The posterior standard deviation, which grows in gaps and beyond the ends."""
        at = self._basis(x)
        variance = at.blend(self.variance)
        variance += at.left_slope**2 * self.slope_variance[at.right - 1]
        variance += at.right_slope**2 * self.slope_variance[at.right]
        bridge = at.gap * at.share * (1 - at.share)
        return jnp.sqrt(variance + self.roughness * (bridge**3 + abs(at.beyond) ** 3) / 3)

    def second_derivative(self, x: Array) -> Array:
        """The mean second derivative between the two knots around each x."""
        at = self._basis(x)
        return jnp.where(at.gap > 0, (self.slope[at.right] - self.slope[at.right - 1]) / at.gap, 0)


class _KalmanState(NamedTuple):
    """A normal distribution of value and slope, factored so that no update subtracts variances."""

    value: Array
    slope: Array
    variance: Array  # The variance of the value.
    regression: Array  # The coefficient in the regression of the slope on the value.
    slope_variance: Array  # The variance of the slope, given the value.

    def update(self, z: Array, precision: Array) -> "_KalmanState":
        """Condition on an observation z of the value."""
        variance = self.variance / (1 + self.variance * precision)
        change = variance * precision * (z - self.value)
        slope = self.slope + self.regression * change
        return self._replace(value=self.value + change, slope=slope, variance=variance)

    def predict(self, gap: Array, roughness: Array) -> "_KalmanState":
        """The distribution a distance `gap` further on."""
        p, b, d, noise = self.variance, self.regression, self.slope_variance, roughness * gap
        variance = p * (1 + b * gap) ** 2 + (d + noise / 3) * gap**2
        covariance = p * (1 + b * gap) * b + (d + noise / 2) * gap
        added = p * (1 + b * gap + (b * gap) ** 2 / 3) + (d / 3 + noise / 12) * gap**2
        slope_variance = p / variance * d + added / variance * noise
        value = self.value + gap * self.slope
        return _KalmanState(value, self.slope, variance, covariance / variance, slope_variance)


def _filter_from_both_ends(
    knots: Array, z: Array, precision: Array, used: Array, roughness: Array
) -> tuple[_KalmanState, _KalmanState]:
    """The predictions for each bin from those on its left, and from those on its right.

    Their arrays have shape (bins, candidates). Both filters share one loop, whose state is packed
    into one array for speed.
    """
    index = jnp.arange(len(knots))
    mirror = jnp.where(index < used, used - 1 - index, index)
    gaps = abs(jnp.diff(jnp.stack([knots, knots[mirror]], 1), axis=0, append=0))
    data = jnp.stack([jnp.stack([v, v[mirror]], 1) for v in (z, precision)] + [gaps], 1)[..., None]

    def step(at: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        state, history = so_far
        z, precision, gap = data[at]
        following = _KalmanState(*state).update(z, precision).predict(gap, roughness[None])
        return jnp.stack(following), history.at[at].set(state)

    zero = jnp.zeros((2, len(roughness)), z.dtype)
    start = jnp.stack(_KalmanState(zero + data[0, 0], zero, zero + _DIFFUSE, zero, zero + _DIFFUSE))
    _, history = lax.fori_loop(0, used, step, (start, jnp.repeat(start[None], len(knots), 0)))
    left = _KalmanState(*history[:, :, 0].swapaxes(0, 1))
    right = _KalmanState(*history[mirror, :, 1].swapaxes(0, 1))
    return left, right._replace(slope=-right.slope, regression=-right.regression)


def _combine(left: _KalmanState, right: _KalmanState) -> _KalmanState:
    """The product of two independent normal distributions of the same value and slope."""
    total, contrast = left.slope_variance + right.slope_variance, left.regression - right.regression
    apart = right.slope + right.regression * (left.value - right.value) - left.slope
    variance = 1 / (1 / left.variance + 1 / right.variance + contrast**2 / total)
    change = variance * ((right.value - left.value) / right.variance + contrast * apart / total)
    share = left.slope_variance / total
    return _KalmanState(
        value=left.value + change,
        slope=left.slope + left.regression * change + share * (apart - contrast * change),
        variance=variance,
        regression=left.regression - share * contrast,
        slope_variance=share * right.slope_variance,
    )


def geometric_mean(values: Array, used: Array) -> Array:
    """The geometric mean of the values that are `used`, or 1 if there are none."""
    return jnp.exp(jnp.where(used, jnp.log(values), 0).sum() / jnp.maximum(used.sum(), 1))


@jax.jit
def fit_spline(
    bins: RowBins, x: Array, base: Array, residual: Array, weight: Array, scale: Array
) -> SplinePosterior:
    """Smooth `base + residual` over x. All arguments but `bins` are vectors over the rows.

    Args:
        x: Sorted values in [0, 1].
        base: An earlier estimate, which keeps the trend within a bin from counting as noise.
        residual: The response less `base`.
        weight: Relative weights, with mean 1 over the rows that have any.
        scale: The standard deviation of the noise, up to a factor that is estimated.
    """
    rows = (weight > 0).sum(dtype=x.dtype)
    precision = weight / scale**2
    precision /= precision.sum()
    mass, (knots, mean_base, mean_residual) = bins.means(precision, [x, base, residual])
    knots, z = lax.cummax(knots), mean_base + mean_residual
    within_bins = (precision * (residual - mean_residual[bins.of_row]) ** 2).sum()

    # A spline of roughness 1 / b^4 is about as smooth as a kernel of bandwidth b.
    gaps = jnp.diff(knots)
    finest = _FINEST_GAP_SHARE * geometric_mean(gaps, gaps > _TIED_KNOTS)
    finest = jnp.clip(finest, jnp.finfo(x.dtype).eps ** 0.5, _FINEST_RANGE_SHARE)
    roughness = finest ** (-4 * jnp.linspace(0, 1, _CANDIDATES, dtype=x.dtype))
    left, right = _filter_from_both_ends(knots, z, mass, bins.used, roughness)

    # The marginal likelihood follows from the innovations, with the noise variance profiled out.
    inflation = 1 + left.variance * mass[:, None]
    squares = within_bins + (mass[:, None] * (z[:, None] - left.value) ** 2 / inflation).sum(0)
    squares += jnp.finfo(x.dtype).tiny ** 0.5
    residual_df, design_effect = jnp.maximum(rows - 2, 1), (weight**2).sum() / rows
    deviance = residual_df * jnp.log(squares) + jnp.log(inflation).sum(0)
    probability = jax.nn.softmax(-deviance / (2 * design_effect))
    noise = (squares * design_effect / residual_df)[None]

    fit = _combine(left.update(z[:, None], mass[:, None]), right)
    last = jnp.minimum(jnp.arange(bins.size), bins.used - 1)

    def average(values: Array) -> Array:
        return (probability[None] * values).sum(1)[last]

    value = average(fit.value)
    return SplinePosterior(
        knots=knots,
        value=value,
        slope=average(fit.slope),
        variance=average(noise * fit.variance + (fit.value - value[:, None]) ** 2),
        slope_variance=average(noise * fit.slope_variance),
        roughness=(probability * noise[0] * roughness).sum(),
        null_mean_square=(mass * average(noise * fit.variance)).sum(),
    )
