"""Local lines, and the weighted least-squares step that the iterative solvers share."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jqr.local.kernels import Kernel
from jqr.local.solvers.windows import Target, Window, WindowRows


class LineChange(NamedTuple):
    """A change of height + slope (x - centre) to a line."""

    height: Array
    slope: Array

    def size(self, x_range: Array) -> Array:
        """A bound on the change within `x_range` of the centre."""
        return abs(self.height) + abs(self.slope) * x_range


class LocalLine(NamedTuple):
    """The line through the point (x, y) with this slope."""

    x: Array
    y: Array
    slope: Array

    def at(self, x: Array) -> Array:
        return self.y + self.slope * (x - self.x)

    def residual(self, rows: WindowRows) -> Array:
        return (rows.y - self.y) - unfused_product(self.slope, rows.x - self.x)

    def moved(self, centre: Array, change: LineChange) -> "LocalLine":
        return LocalLine(centre, self.at(centre) + change.height, self.slope + change.slope)


def unfused_product(a: Array, b: Array) -> Array:
    """a b, in a form that the compiler cannot turn into a fused multiply-add.

    A residual must be rounded alike, and so have the same sign, wherever it is computed.
    """
    return jnp.where(jnp.isnan(a * b), 0, a * b)


class LineEstimate(NamedTuple):
    """The fits of an iterative solver.

    Attributes:
        value, slope: The local line at its evaluation point.
        unit_leverage: The leverage of a row at that point, divided by its weight and curvature.
        smoothing: The width at which the solver measures that curvature.
        converged: Whether the line is the minimiser.
    """

    value: Array
    slope: Array
    unit_leverage: Array
    smoothing: Array
    converged: Array

    def packed(self) -> Array:
        """One array of shape (lanes, fields, points), so that a loop stores it in one write."""
        return jnp.stack(jnp.broadcast_arrays(*self), axis=1).astype(self.value.dtype)


def missing_estimate(like: Array) -> Array:
    """The packed estimate of a fit that was not made."""
    nan = jnp.full_like(like, jnp.nan)
    return LineEstimate(nan, nan, nan, nan, jnp.zeros_like(like)).packed()


class NormalEquations(NamedTuple):
    """The matrix [[s0, s1], [s1, s2]] of a local line, where s_p sums curvature times dx^p.

    Here dx is x less a centre. Wherever a method's `flat` is true, the slope is held fixed.
    """

    s0: Array
    s1: Array
    s2: Array

    @staticmethod
    def terms(curvature: Array, dx: Array) -> list[Array]:
        """Each row's contributions to s0, s1 and s2."""
        return [curvature, curvature * dx, curvature * dx * dx]

    def _centred(self, flat: Array | bool) -> tuple[Array, Array]:
        """The weighted mean of dx, and the sum of squares about it."""
        mean, eps = self.s1 / self.s0, jnp.finfo(self.s0.dtype).eps
        squares = jnp.maximum(self.s2 - mean * self.s1, eps * self.s2)
        return mean, jnp.where(flat, jnp.inf, squares)

    def solve(self, score: Array, score_dx: Array, flat: Array | bool) -> LineChange:
        """The Newton step, from the sums of the score and of the score times dx."""
        mean, squares = self._centred(flat)
        slope = (score_dx - mean * score) / squares
        return LineChange(score / self.s0 - mean * slope, slope)

    def unit_leverage(self, dx: Array, flat: Array | bool) -> Array:
        """(1, dx) S^-1 (1, dx)': how far the line moves at dx for a unit of score there."""
        mean, squares = self._centred(flat)
        return 1 / self.s0 + (dx - mean) ** 2 / squares


class WindowDesign(NamedTuple):
    """How x is distributed in each lane's window.

    Attributes:
        weight: The total of row weight times kernel weight.
        centre: The weighted mean of x.
        x_range: The range of x over which the slope acts, or 0 if no slope is to be fitted.
    """

    weight: Array
    centre: Array
    x_range: Array

    @property
    def flat(self) -> Array:
        return self.x_range == 0


class _DesignSums(NamedTuple):
    weight: Array
    weight_dx: Array
    least_x: Array
    greatest_x: Array


def window_design(kernel: Kernel, degree: int, window: Window, target: Target) -> WindowDesign:
    """Describe the x in each lane's window at its one point."""

    def update(sums: _DesignSums, rows: WindowRows) -> _DesignSums:
        weight = target.weights(kernel, rows)
        least = jnp.where(weight > 0, rows.x, jnp.inf).min(1, keepdims=True)
        greatest = jnp.where(weight > 0, rows.x, -jnp.inf).max(1, keepdims=True)
        return _DesignSums(
            sums.weight + weight.sum(1, keepdims=True),
            sums.weight_dx + (weight * (rows.x - target.point)).sum(1, keepdims=True),
            jnp.minimum(sums.least_x, least),
            jnp.maximum(sums.greatest_x, greatest),
        )

    zero = jnp.zeros_like(target.point)
    sums = window.fold(update, _DesignSums(zero, zero, zero + jnp.inf, zero - jnp.inf))
    centre = target.point + jnp.where(sums.weight > 0, sums.weight_dx / sums.weight, 0)
    x_range = degree * jnp.clip(sums.greatest_x - sums.least_x, 0, 2 * target.bandwidth)
    if not kernel.kinks:
        # In a Gaussian window, all but one x may weigh less than the rounding error of that one.
        (squares,) = window.total(
            lambda rows: [target.weights(kernel, rows) * (rows.x - centre) ** 2]
        )
        rounding = jnp.finfo(centre.dtype).eps * sums.weight * x_range**2
        x_range = jnp.where(squares > rounding, x_range, 0)
    return WindowDesign(sums.weight, centre, x_range)
