"""The exact quantile fit at given lambdas, with its certificate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive.engine import Solution
from jqr.additive.penalized import interior_point
from jqr.additive.penalized.interior_point import Program, Vertex
from jqr.additive.penalized.newton import spread
from jqr.core.arrays import anywhere
from jqr.core.dispatch import FloatArray
from jqr.io.model_file import storable
from jqr.linalg import blocks
from jqr.linalg.blocks import Blocks
from jqr.linalg.cholesky import aliased, factorise
from jqr.linalg.design import Problem
from jqr.linalg.gram import gram, quadratic

_MAX_STEPS, _BAND_STEPS, _BANDS = 200, 60, 5
_LONG = 16_384  # Rows from which a band of them repays its compilation.


@storable
class Duals(NamedTuple):
    """The proof that an exact additive quantile fit is optimal.

    The `multipliers` a, one for each row, lie in [tau - 1, tau] and solve Z'(weights a) = 2 S g.
    No coefficients can then lower the objective by more than sum weights (rho(r) - a r), and `gap`
    is that sum as a share of the objective.
    """

    multipliers: FloatArray
    gap: FloatArray


def _nearest(distance: Array, count: int) -> Array:
    """Which rows are among the nearest, up to `count` of them, by bisection: a sort is slower."""

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(ends[0] * ends[1])
        many = (distance <= middle).sum() > count
        return jnp.where(many, ends[0], middle), jnp.where(many, middle, ends[1])

    one = jnp.ones((), distance.dtype)
    return distance <= lax.fori_loop(0, 12, halve, (1e-15 * one, 1e15 * one))[0]


class _Round(NamedTuple):
    vertex: Vertex
    residual: Array
    hopeful: Array  # Whether its band was solved, if perhaps with rows outside on the wrong side.
    number: Array


def _on_bands(
    program: Program, inverse: Blocks, theta: Array, size: int, tolerance: Array
) -> Vertex:
    """Portnoy and Koenker's way: fit a sample, then only the rows whose sign is still in doubt."""
    design, penalty, y, weight = program.problem
    doubt = program.distance * jnp.sqrt(jnp.maximum(quadratic(design, inverse), 0))
    # Steps of the golden ratio spread the sample evenly, and fall in with no period.
    row = jnp.arange(len(y), dtype=jnp.int32)
    turns = row.astype(jnp.uint32) * jnp.uint32(2654435769)
    sample = turns < jnp.uint32(2**32 * 0.98 * size / len(y))

    def advance(last: _Round) -> _Round:
        first = last.number == 0
        near = _nearest(jnp.where(weight > 0, abs(last.residual) / doubt, jnp.inf), size)
        inside = jnp.where(first, sample, near)
        place = jnp.where(inside, jnp.cumsum(inside, dtype=jnp.int32) - 1, size)
        which = jnp.zeros(size, jnp.int32).at[place].set(row, mode="drop")
        own = jnp.where(jnp.arange(size) < inside.sum(), weight[which], 0)
        own *= jnp.where(first, len(y) / size, 1)
        signs = jnp.where(last.residual < 0, program.tau - 1, program.tau)
        band = program._replace(
            problem=Problem(design.rows(which), penalty, y[which], own),
            outside=design.collect(jnp.where(inside | first, 0, weight * signs)),
        )
        enough = jnp.where(first, 1e-2, tolerance)
        found = interior_point.solve(band, last.vertex.theta, _BAND_STEPS, enough)
        residual = y - design.times(found.theta)
        kept = (inside | (weight == 0) | (residual * signs >= 0)).all()
        multipliers = jnp.where(inside, found.multipliers.at[place].get(mode="clip"), signs)
        stiffness = jnp.where(inside, found.stiffness.at[place].get(mode="clip"), 0)
        vertex = Vertex(found.theta, multipliers, stiffness, found.solved & kept & ~first)
        return _Round(vertex, residual, found.solved, last.number + 1)

    def busy(last: _Round) -> Array:
        return ~last.vertex.solved & last.hopeful & (last.number < _BANDS)

    start = _Round(Vertex(theta, 0 * y, 0 * y, jnp.array(False)), y, jnp.array(True), jnp.int32(0))
    return lax.while_loop(busy, advance, start).vertex


def _lowest(problem: Problem, residual: Array, tau: Array, near: Array) -> Array:
    """The shift of an optimal fit onto a row: down, where the intercept has a choice."""
    used, eps = problem.weight > 0, jnp.finfo(residual.dtype).eps
    below = used & (residual < -near)
    tied = problem.mean(below) >= tau * (1 - 4 * eps)
    nearest = residual[jnp.where(used, abs(residual), jnp.inf).argmin()]
    next_below = jnp.where(below, residual, -jnp.inf).max()
    return jnp.where(tied, next_below, jnp.where(abs(nearest) <= near, nearest, 0))


@jax.jit
def solve(problem: Problem, member: tuple[Array, Array]) -> tuple[Solution, Array]:
    """The solution, and the stiffness of each row's multiplier."""
    design, penalty, y, weight = problem = problem.chained()
    tau, lambdas = member
    centre, distance = spread(problem)
    eps, matrix = jnp.finfo(y.dtype).eps, gram(design, weight)
    dropped, reach = aliased(matrix, design, penalty), jnp.sqrt(matrix.diagonal() * weight.sum())
    program = Program(problem, tau, lambdas, dropped, distance, reach, jnp.zeros_like(reach))
    # The start is a least-squares fit, from which outliers are held off.
    factor = factorise(matrix, penalty, lambdas * distance, dropped)
    start = factor.solve(design.collect(weight * jnp.clip(y - centre, -6 * distance, 6 * distance)))
    start, tolerance = start.at[0].add(centre), jnp.asarray(eps**0.9, y.dtype)
    size = int(0.8 * (len(y) * design.shape.size) ** (2 / 3))

    def whole() -> Vertex:
        return interior_point.solve(program, start, _MAX_STEPS, tolerance)

    if len(y) >= _LONG and 3 * size < len(y):
        banded = _on_bands(program, factor.inverse(), start, size, tolerance)
        vertex = lax.cond(anywhere(~banded.solved), whole, lambda: banded)
    else:
        vertex = whole()
    theta = jnp.where(dropped, 0, vertex.theta)
    residual = y - design.times(theta)
    shift = _lowest(problem, residual, tau, eps**0.6 * distance)
    theta = theta.at[0].add(shift)
    gap, error = program.errors(theta, residual - shift, vertex.multipliers)
    matrix = gram(design, weight * vertex.stiffness)
    freedom = blocks.freedom(factorise(matrix, penalty, lambdas, dropped).inverse(), matrix)
    duals = Duals(jnp.where(weight > 0, vertex.multipliers, 0), gap)
    converged = (gap <= eps**0.6) & (error <= eps**0.5)
    return Solution(theta, lambdas, 0 * tau, freedom, dropped, converged, duals), vertex.stiffness
