"""A line within a few rows of the local quantile, from a few passes over a long window.

From a horizontal line the simplex method reads a window about a hundred times. Here a fit to a
subsample is refined by Newton steps, with the exact gradient of the check loss and a kernel
estimate of its expected Hessian. The result is only a start: it changes no fit.

References:
    Chen, Liu and Zhang (2019), Quantile regression under memory constraint.
    Hunter and Lange (2000), Quantile regression via an MM algorithm.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import choose
from jqr.local.kernels import Kernel
from jqr.local.solvers.least_squares import LineChange, LocalLine, NormalEquations
from jqr.local.solvers.optimality import quantile_score
from jqr.local.solvers.windows import Target, Window, WindowRows, columns, row_sums

# These affect only the speed, which experiments/device.py and local_speed.py measure.
_SUBSAMPLE, _SUBSAMPLE_STEPS = 1024, 32
_NEWTON_STEPS = 6  # Each divides the distance by about ten, until only a few rows are left.
_BAND = 0.5  # The share of the nearer tail's weight from which the Hessian is estimated.
_MOST_CHANGE = 4  # In one step: the factor on the band's width, and the line's move in widths.
_FLOOR = 0.1  # The least |r| in the subsample's weights, in widths.


class _Estimate(NamedTuple):
    line: LocalLine
    width: Array  # Rows with a smaller absolute residual are in the band.


def _band_share(tau: Array) -> Array:
    return _BAND * jnp.minimum(tau, 1 - tau)


def _moved(line: LocalLine, change: LineChange) -> LocalLine:
    """The line after the change, or as it was if the rows do not determine one."""
    return choose(jnp.isfinite(change.height + change.slope), line.moved(line.x, change), line)


def _subsample_fit(kernel: Kernel, degree: int, window: Window, target: Target) -> _Estimate:
    """Fit equally spaced rows of the window, by majorising the check loss with a quadratic."""
    stride = -((window.start - window.stop) // _SUBSAMPLE)
    row = window.start + stride * jnp.arange(_SUBSAMPLE, dtype=jnp.int32)[None]
    rows = window.data.at(row).only(row < window.stop)
    weight, dx = target.weights(kernel, rows), rows.x - target.point

    def width(line: LocalLine) -> Array:
        """From the squared mean root of |r|, which neither a zero nor an outlier can set."""
        total, roots = columns(row_sums([weight, weight * jnp.sqrt(abs(line.residual(rows)))]))
        return _band_share(target.tau) * (roots / total) ** 2

    def step(_: Array, line: LocalLine) -> LocalLine:
        residual = line.residual(rows)
        curvature = weight / (abs(residual) + _FLOOR * width(line))
        score = curvature * residual + weight * (2 * target.tau - 1)
        terms = [score, score * dx, *NormalEquations.terms(curvature, dx)]
        total, total_dx, *hessian = columns(row_sums(terms))
        return _moved(line, NormalEquations(*hessian).solve(total, total_dx, not degree))

    flat = LocalLine(target.point, window.middle_row().y, jnp.zeros_like(target.point))
    line = lax.fori_loop(0, _SUBSAMPLE_STEPS, step, flat)
    return _Estimate(line, width(line))


def preliminary_line(kernel: Kernel, degree: int, window: Window, target: Target) -> LocalLine:
    """A finite line that is near each lane's local quantile at its one point, as a rule."""

    def newton_step(_: Array, now: _Estimate) -> _Estimate:
        def terms(rows: WindowRows) -> list[Array]:
            residual, dx = now.line.residual(rows), rows.x - target.point
            weight = target.weights(kernel, rows)
            score = weight * quantile_score(residual, target.tau)
            in_band = jnp.where(abs(residual) < now.width, weight, 0)
            return [weight, score, score * dx, *NormalEquations.terms(in_band, dx)]

        total, score, score_dx, *band = window.total(terms)
        hessian = NormalEquations(*(part / (2 * now.width) for part in band))
        change = hessian.solve(score, score_dx, not degree)
        damping = jnp.minimum(_MOST_CHANGE * now.width / change.size(target.bandwidth), 1)
        line = _moved(now.line, LineChange(damping * change.height, damping * change.slope))
        factor = _band_share(target.tau) * total / band[0]
        return _Estimate(line, now.width * jnp.clip(factor, 1 / _MOST_CHANGE, _MOST_CHANGE))

    start = _subsample_fit(kernel, degree, window, target)
    return lax.fori_loop(0, _NEWTON_STEPS, newton_step, start).line
