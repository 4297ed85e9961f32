"""The exact quantile fit at given lambdas, with its certificate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive import interior, normal
from jqr.additive.design import Problem
from jqr.additive.engine import Solution
from jqr.additive.interior import Program, Vertex
from jqr.additive.newton import spread
from jqr.additive.normal import Blocks, Factor
from jqr.archive import storable
from jqr.precision import AnyArray, anywhere

_MAX_STEPS, _BAND_STEPS, _BANDS = 200, 60, 5
_LONG = 16_384  # Rows from which a band of them repays its compilation.


@storable
class Duals(NamedTuple):
    """The proof that an exact additive quantile fit is optimal.

    The `multipliers` a, one for each row, lie in [tau - 1, tau] and solve Z'(weights a) = 2 S g.
    No coefficients can then lower the objective by more than sum weights (rho(r) - a r), and `gap`
    is that sum as a share of the objective.
    """

    multipliers: AnyArray
    gap: AnyArray


def _nearest(distance: Array, count: int) -> Array:
    """Which rows are among the nearest, up to `count` of them, by bisection: a sort is slower."""

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(ends[0] * ends[1])
        many = (distance <= middle).sum() > count
        return jnp.where(many, ends[0], middle), jnp.where(many, middle, ends[1])

    one = jnp.ones((), distance.dtype)
    return distance <= lax.fori_loop(0, 12, halve, (1e-15 * one, 1e15 * one))[0]


def _on_bands(
    program: Program, inverse: Blocks, theta: Array, size: int, tolerance: Array
) -> Vertex:
    """Portnoy and Koenker's way: fit a sample, then only the rows whose sign is still in doubt."""
    (design, penalty, y, weight), tau = program.problem, program.tau
    doubt = program.distance * jnp.sqrt(jnp.maximum(normal.quadratic(design, inverse), 0))
    row = jnp.arange(len(y), dtype=jnp.int32)

    def advance(state: tuple[Vertex, Array, Array, Array]) -> tuple[Vertex, Array, Array, Array]:
        last, residual, _, rounds = state
        first = rounds == 0
        # Steps of the golden ratio spread the sample evenly, and fall in with no period.
        sample = (row.astype(jnp.uint32) * jnp.uint32(2654435769)) < int(
            2**32 * 0.98 * size / len(y)
        )
        near = _nearest(jnp.where(weight > 0, abs(residual) / doubt, jnp.inf), size)
        inside = jnp.where(first, sample, near)
        place = jnp.where(inside, jnp.cumsum(inside, dtype=jnp.int32) - 1, size)
        which = jnp.zeros(size, jnp.int32).at[place].set(row, mode="drop")
        own = jnp.where(jnp.arange(size) < inside.sum(), weight[which], 0) * jnp.where(
            first, len(y) / size, 1
        )
        signs = jnp.where(residual < 0, tau - 1, tau)
        outside = design.collect(jnp.where(inside | first, 0, weight * signs))
        band = program._replace(
            problem=Problem(design.rows(which), penalty, y[which], own), outside=outside
        )
        found = interior.solve(band, last.theta, _BAND_STEPS, jnp.where(first, 1e-2, tolerance))
        after = y - design.times(found.theta)
        kept = (inside | (weight == 0) | (after * signs >= 0)).all()
        multipliers = jnp.where(inside, found.multipliers.at[place].get(mode="clip"), signs)
        stiffness = jnp.where(inside, found.stiffness.at[place].get(mode="clip"), 0)
        return (
            Vertex(found.theta, multipliers, stiffness, found.solved & kept & ~first),
            after,
            found.solved,
            rounds + 1,
        )

    start = Vertex(theta, 0 * y, 0 * y, jnp.array(False)), y, jnp.array(True), jnp.int32(0)
    return lax.while_loop(lambda s: ~s[0].solved & s[2] & (s[3] < _BANDS), advance, start)[0]


def _lowest(problem: Problem, residual: Array, tau: Array, near: Array) -> Array:
    """The shift of an optimal fit onto a row: down, where the intercept has a choice."""
    used, eps = problem.weight > 0, jnp.finfo(residual.dtype).eps
    below = used & (residual < -near)
    tied = problem.mean(below) >= tau * (1 - 4 * eps)
    nearest = residual[jnp.where(used, abs(residual), jnp.inf).argmin()]
    return jnp.where(
        tied,
        jnp.where(below, residual, -jnp.inf).max(),
        jnp.where(abs(nearest) <= near, nearest, 0),
    )


@jax.jit
def solve(problem: Problem, member: tuple[Array, Array]) -> tuple[Solution, Array]:
    """The solution, and the stiffness of each row's multiplier."""
    (design, penalty, y, weight), (tau, lambdas) = problem, member
    eps, (centre, distance) = jnp.finfo(y.dtype).eps, spread(problem)
    gram = normal.gram(design, weight)
    dropped, reach = normal.aliased(gram, design, penalty), jnp.sqrt(gram.diagonal() * weight.sum())
    program = Program(problem, tau, lambdas, dropped, distance, reach, jnp.zeros_like(reach))
    # The start is a least-squares fit, from which outliers are held off.
    factor = Factor.of(normal.hessian(gram, penalty, lambdas * distance, dropped))
    start = factor.solve(design.collect(weight * jnp.clip(y - centre, -6 * distance, 6 * distance)))
    start, tolerance = start.at[0].add(centre), jnp.asarray(eps**0.9, y.dtype)
    size = int(0.8 * (len(y) * design.shape.size) ** (2 / 3))

    def whole() -> Vertex:
        return interior.solve(program, start, _MAX_STEPS, tolerance)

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
    gram = normal.gram(design, weight * vertex.stiffness)
    freedom = normal.freedom(
        Factor.of(normal.hessian(gram, penalty, lambdas, dropped)).inverse(), gram
    )
    duals, converged = (
        Duals(jnp.where(weight > 0, vertex.multipliers, 0), gap),
        (gap <= eps**0.6) & (error <= eps**0.5),
    )
    return Solution(theta, lambdas, 0 * tau, freedom, dropped, converged, duals), vertex.stiffness
