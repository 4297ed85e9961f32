"""Derivatives of the local fits of smooth losses, from their optimality conditions.

The unknowns of a fit are its value, its slope and its unit leverage. The first two make the sums
of the score and of the score times dx zero, and the third is a function of the sums of curvature.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import anywhere, constant
from jqr.core.implicit import LinearMap, implicit_solution
from jqr.core.losses import Loss
from jqr.local.kernels import Kernel
from jqr.local.solvers.least_squares import LineEstimate, NormalEquations
from jqr.local.solvers.newton import LocalNewton
from jqr.local.solvers.windows import SortedRows, Target, WindowRows

_TILE = 128  # Rows and points are paired in square tiles, so that memory stays linear.
_REACH = 1.01  # A tile is skipped only beyond this multiple of the support, to allow for rounding.
_SINGULAR = 64  # In machine epsilons, the relative determinant below which a window has one x.


class _SweepInputs(NamedTuple):
    data: SortedRows
    targets: Target  # Its fields are vectors, over the points or over the curves.
    made: Array  # Whether each fit exists, of shape (curves, points).


def _tiles(values: Array, mode: str = "edge") -> Array:
    """Cut the last axis into tiles, which run along a new first axis."""
    spare = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % _TILE)]
    tiled = jnp.pad(values, spare, mode).reshape(*values.shape[:-1], -1, _TILE)
    return jnp.moveaxis(tiled, -2, 0)


def _window_sums(
    kernel: Kernel,
    terms: Callable[[Array, Array, Array], list[Array]],
    count: int,
    inputs: _SweepInputs,
    unknowns: Array,
) -> Array:
    """The sum over each fit's window of `count` terms, as (terms, curves, points).

    `terms` takes the weights, the residuals and dx, which broadcast to (curves, points, rows). The
    loops have fixed lengths, unlike the solvers', because reverse mode has to run them backwards.
    """
    data, targets = inputs.data, inputs.targets
    bandwidth = targets.bandwidth[:, None, None]
    reach = _REACH * kernel.support * bandwidth.max()
    index = _tiles(jnp.arange(len(data.x), dtype=jnp.int32))
    blocks = WindowRows(_tiles(data.x), _tiles(data.y), _tiles(data.weight, "constant"), index)

    @jax.checkpoint
    def at_points(tile: tuple[Array, Array | None, Array]) -> Array:
        point, left_out, (value, slope, _) = tile

        def block_sums(rows: WindowRows) -> Array:
            dx = (rows.x[None] - point[:, None])[None]
            weight = rows.weight[None, None] * kernel(dx / bandwidth)
            if left_out is not None:
                weight = jnp.where((rows.row[None] == left_out[:, None])[None], 0, weight)
            r = rows.y[None, None] - value[..., None] - slope[..., None] * dx
            return jnp.stack([term.sum(-1) for term in terms(weight, r, dx)])

        @jax.checkpoint
        def add(total: Array, rows: WindowRows) -> tuple[Array, None]:
            near = (rows.x[0] <= point[-1] + reach) & (rows.x[-1] >= point[0] - reach)
            added = lax.cond(anywhere(near), block_sums, lambda _: jnp.zeros_like(total), rows)
            return total + added, None

        total, _ = lax.scan(add, jnp.zeros((count, *value.shape), value.dtype), blocks)
        return total

    tiled = targets.map_points(_tiles)
    sums = lax.map(at_points, (tiled.point, tiled.left_out, _tiles(unknowns)))
    return jnp.moveaxis(sums, 0, -2).reshape(count, len(bandwidth), -1)[:, :, : len(targets.point)]


@dataclass(frozen=True)
class _LocalConditions:
    """The optimality conditions of a sweep. The unknowns have shape (3, curves, points)."""

    kernel: Kernel
    degree: int
    loss: Loss

    def _flat(self, sums: NormalEquations, made: Array) -> Array:
        """Whether the slope is held fixed, as it is for a constant or a window with one x."""
        s0, s1, s2 = constant(sums)
        singular = s2 * s0 - s1**2 <= _SINGULAR * jnp.finfo(s0.dtype).eps * s2 * s0
        return singular | ~made | (self.degree == 0)

    def _unit_leverage(self, sums: NormalEquations, made: Array) -> Array:
        normal = sums._replace(s0=jnp.where(made, sums.s0, 1))
        return normal.unit_leverage(jnp.zeros_like(sums.s0), self._flat(sums, made))

    def __call__(self, unknowns: Array, inputs: _SweepInputs) -> Array:
        targets, made = inputs.targets, inputs.made
        tau, width = targets.tau[:, None, None], targets.smoothing[:, None, None]

        def terms(weight: Array, r: Array, dx: Array) -> list[Array]:
            score = weight * self.loss.score(r, tau, width)
            curvature = weight * self.loss.curvature(r, tau, width)
            return [score, score * dx, *NormalEquations.terms(curvature, dx)]

        score, score_dx, s0, s1, s2 = _window_sums(self.kernel, terms, 5, inputs, unknowns)
        sums, (_, _, leverage) = NormalEquations(s0, s1, s2), unknowns
        errors = jnp.stack([-score, -score_dx, leverage - self._unit_leverage(sums, made)])
        # An unknown that is held fixed gets the equation `unknown = constant`.
        return jnp.where(jnp.stack([~made, self._flat(sums, made), ~made]), unknowns, errors)

    def inverse_jacobian(self, unknowns: Array, inputs: _SweepInputs) -> LinearMap:
        """Fits do not interact, so the Jacobian has a block of order 3 for each of them."""
        targets, made = inputs.targets, inputs.made
        tau, width = targets.tau[:, None, None], targets.smoothing[:, None, None]

        def terms(weight: Array, r: Array, dx: Array) -> list[Array]:
            # As the line rises the residuals fall, and the curvature changes at this rate.
            curvature, rate = jax.jvp(
                lambda r: weight * self.loss.curvature(r, tau, width), (r,), (-jnp.ones_like(r),)
            )
            return [*NormalEquations.terms(curvature, dx), *(rate * dx**p for p in range(4))]

        s0, s1, s2, t0, t1, t2, t3 = _window_sums(self.kernel, terms, 7, inputs, unknowns)
        sums = NormalEquations(s0, s1, s2)
        flat = self._flat(sums, made)
        _, leverage_change = jax.linearize(lambda sums: self._unit_leverage(sums, made), sums)
        by_value = jnp.where(made, leverage_change(NormalEquations(t0, t1, t2)), 0)
        by_slope = jnp.where(made, leverage_change(NormalEquations(t1, t2, t3)), 0)
        a, b = jnp.where(made, s0, 1), jnp.where(made, s1, 0)
        c, d = jnp.where(flat, 0, s1), jnp.where(flat, 1, s2)
        determinant = a * d - b * c
        inverse = jnp.where(determinant == 0, 0, 1 / determinant)

        def solve(target: Array) -> Array:
            first, second, third = target
            value, slope = (d * first - b * second) * inverse, (a * second - c * first) * inverse
            return jnp.stack([value, slope, third + by_value * value + by_slope * slope])

        return solve


def attach(
    solver: LocalNewton, data: SortedRows, targets: Target, fit: LineEstimate
) -> LineEstimate:
    """Give solved fits, of shape (curves, points), their derivatives. No value changes."""
    made = jnp.isfinite(fit.value) & jnp.isfinite(fit.unit_leverage)
    solved = jnp.stack([fit.value, fit.slope, fit.unit_leverage])
    conditions = _LocalConditions(solver.kernel, solver.degree, solver.loss)
    inputs = _SweepInputs(data, targets, made)
    root = implicit_solution(
        conditions, conditions.inverse_jacobian, jnp.where(made[None], solved, 0), inputs
    )
    value, slope, unit_leverage = jnp.where(made[None], root, solved)
    return fit._replace(value=value, slope=slope, unit_leverage=unit_leverage)
