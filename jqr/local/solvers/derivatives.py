"""Derivatives of the smooth fits, from their optimality conditions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import anywhere, constant
from jqr.core.losses import Loss
from jqr.local.kernels import Kernel
from jqr.local.solvers.least_squares import LineEstimate, NormalEquations
from jqr.local.solvers.windows import SortedRows, Target

_TILE = 128  # Rows and points are paired in square tiles, so that memory stays linear.


def _tiles(values: Array, mode: str = "edge") -> Array:
    spare = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % _TILE)]
    tiled = jnp.pad(values, spare, mode).reshape(*values.shape[:-1], -1, _TILE)
    return jnp.moveaxis(tiled, -2, 0)


def _sums(kernel: Kernel, loss: Loss, table: SortedRows, targets: Target, line: Array) -> Array:
    """The two scores and three curvatures of each line, as (5, members, points).

    The loops have fixed lengths, unlike the walk's, because reverse mode has to run them backwards.
    """
    bandwidth, tau, width = (values[:, None, None] for values in targets[2:])
    reach = 1.01 * kernel.support * bandwidth.max()
    rows = _tiles(table.x), _tiles(table.y), _tiles(table.weight, "constant")
    index = _tiles(jnp.arange(len(table.x), dtype=jnp.int32))

    @jax.checkpoint
    def at_points(tile: tuple[Array, Array | None, Array]) -> Array:
        point, omit, (value, slope) = tile

        def terms(x: Array, y: Array, weight: Array, row: Array) -> Array:
            dx = (x[None] - point[:, None])[None]
            weight = weight[None, None] * kernel(dx / bandwidth)
            if omit is not None:
                weight = jnp.where((row[None] == omit[:, None])[None], 0, weight)
            r = y[None, None] - value[..., None] - slope[..., None] * dx
            score = weight * loss.score(r, tau, width)
            curvatures = NormalEquations.terms(weight * loss.curvature(r, tau, width), dx)
            return jnp.stack([part.sum(-1) for part in (score, score * dx, *curvatures)])

        @jax.checkpoint
        def add(total: Array, block: tuple[Array, ...]) -> tuple[Array, None]:
            near = (block[0][0] <= point[-1] + reach) & (block[0][-1] >= point[0] - reach)
            added = lax.cond(anywhere(near), terms, lambda *_: jnp.zeros_like(total), *block)
            return total + added, None

        return lax.scan(add, jnp.zeros((5, *value.shape), value.dtype), (*rows, index))[0]

    omit = None if targets.left_out is None else _tiles(targets.left_out)
    sums = lax.map(at_points, (_tiles(targets.point), omit, _tiles(line)))
    return jnp.moveaxis(sums, 0, -2).reshape(5, len(tau), -1)[:, :, : len(targets.point)]


def attach(
    kernel: Kernel, degree: int, loss: Loss, table: SortedRows, targets: Target, fit: LineEstimate
) -> LineEstimate:
    """Give the value, slope and gain of solved fits their derivatives. The values do not change."""
    sound = jnp.isfinite(fit.value) & jnp.isfinite(fit.unit_leverage)
    solved = jnp.where(sound[None], jnp.stack(fit[:3]), 0)

    def conditions(unknown: Array) -> Array:
        level, tilt, *sums = _sums(kernel, loss, table, targets, unknown[:2])
        mass, first, second = constant(sums)
        alone = second * mass - first**2 <= 64 * jnp.finfo(mass.dtype).eps * second * mass
        flat = alone | ~sound | (degree == 0)
        normal = NormalEquations(jnp.where(sound, sums[0], 1), sums[1], sums[2])
        gain = normal.unit_leverage(jnp.zeros_like(mass), flat)
        held = jnp.stack([~sound, flat, ~sound])
        return jnp.where(held, unknown, jnp.stack([level, tilt, unknown[2] - gain]))

    def solve_linearised(apply: Callable[[Array], Array], target: Array) -> Array:
        # Fits do not interact, so one product gives a column of every fit's Jacobian.
        (a, c, e), (b, d, f) = (apply(jnp.zeros_like(solved).at[k].set(1)) for k in range(2))
        determinant = a * d - b * c
        inverse = jnp.where(determinant == 0, 0, 1 / jnp.where(determinant == 0, 1, determinant))
        value = (d * target[0] - b * target[1]) * inverse
        slope = (a * target[1] - c * target[0]) * inverse
        return jnp.stack([value, slope, target[2] - e * value - f * slope])

    root = lax.custom_root(conditions, solved, lambda _, guess: guess, solve_linearised)
    value, slope, gain = jnp.where(sound[None], root, jnp.stack(fit[:3]))
    return fit._replace(value=value, slope=slope, unit_leverage=gain)
