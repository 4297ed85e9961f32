"""Lines that need not pass through rows, and the weighted least squares that moves them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jqr.local.kernels import Kernel
from jqr.local.solvers.windows import Rows, Target, Window


class Line(NamedTuple):
    x: Array
    y: Array
    slope: Array

    def at(self, x: Array) -> Array:
        return self.y + self.slope * (x - self.x)

    def residual(self, rows: Rows) -> Array:
        return (rows.y - self.y) - product(self.slope, rows.x - self.x)

    def moved(self, centre: Array, height: Array, slope: Array) -> "Line":
        return Line(centre, self.at(centre) + height, self.slope + slope)


def product(a: Array, b: Array) -> Array:
    """a b, kept from fusing with a sum: a row must fall on the same side wherever it is tested."""
    return jnp.where(jnp.isnan(a * b), 0, a * b)


class Estimate(NamedTuple):
    """A fit. Its own row's leverage is `gain` times that row's weight and curvature at `width`."""

    value: Array
    slope: Array
    gain: Array
    width: Array
    converged: Array

    def packed(self) -> Array:
        return jnp.stack(jnp.broadcast_arrays(*self), axis=1).astype(self.value.dtype)


def blank_estimate(like: Array) -> Array:
    nothing = jnp.full_like(like, jnp.nan)
    return Estimate(nothing, nothing, nothing, nothing, jnp.zeros_like(like)).packed()


class Normal(NamedTuple):
    """The normal equations of a local line: sums of curvature times 1, dx and dx^2."""

    mass: Array
    first: Array
    second: Array

    @staticmethod
    def terms(curvature: Array, dx: Array) -> list[Array]:
        return [curvature, curvature * dx, curvature * dx * dx]

    def _spread(self, flat: Array | bool) -> tuple[Array, Array]:
        mean, eps = self.first / self.mass, jnp.finfo(self.mass.dtype).eps
        spread = jnp.maximum(self.second - mean * self.first, eps * self.second)
        return mean, jnp.where(flat, jnp.inf, spread)

    def solve(self, level: Array, tilt: Array, flat: Array | bool) -> tuple[Array, Array]:
        """The changes of height and slope that answer these sums of score times 1 and dx."""
        mean, spread = self._spread(flat)
        slope = (tilt - mean * level) / spread
        return level / self.mass - mean * slope, slope

    def gain(self, dx: Array, flat: Array | bool) -> Array:
        """How far the line moves at dx for a unit of score there."""
        mean, spread = self._spread(flat)
        return 1 / self.mass + (dx - mean) ** 2 / spread


def survey(
    kernel: Kernel, degree: int, window: Window, target: Target
) -> tuple[Array, Array, Array]:
    """Each window's weight, its mean x, and the range of x that its slope acts on, if any."""

    def update(total: tuple[Array, ...], rows: Rows) -> tuple[Array, ...]:
        weight = target.weigh(kernel, rows)
        return (
            total[0] + weight.sum(1, keepdims=True),
            total[1] + (weight * (rows.x - target.point)).sum(1, keepdims=True),
            jnp.minimum(total[2], jnp.where(weight > 0, rows.x, jnp.inf).min(1, keepdims=True)),
            jnp.maximum(total[3], jnp.where(weight > 0, rows.x, -jnp.inf).max(1, keepdims=True)),
        )

    zero = jnp.zeros_like(target.point)
    nothing: tuple[Array, ...] = zero, zero, zero + jnp.inf, zero - jnp.inf
    mass, moment, low, high = window.fold(update, nothing)
    centre = target.point + jnp.where(mass > 0, moment / mass, 0)
    extent = degree * jnp.clip(high - low, 0, 2 * target.bandwidth)
    if not kernel.kinks:  # Other x may be present and yet weigh less than the rounding of one.
        (spread,) = window.total(lambda rows: [target.weigh(kernel, rows) * (rows.x - centre) ** 2])
        extent = jnp.where(spread > jnp.finfo(mass.dtype).eps * mass * extent**2, extent, 0)
    return mass, centre, extent
