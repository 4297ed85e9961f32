"""The exact quantile fit at given lambdas, with its certificate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive.engine import Duals, Solution
from jqr.additive.newton.solver import location_and_spread
from jqr.additive.penalized import interior_point
from jqr.additive.penalized.interior_point import PrimalDual, QuadraticProgram
from jqr.additive.problem import Problem
from jqr.core.arrays import anywhere
from jqr.linalg.blocks import BlockMatrix, edf_by_coordinate
from jqr.linalg.cholesky import factorise, find_aliased
from jqr.linalg.gram import gram, quadratic_forms

_MAX_STEPS = 200  # The method usually needs a few dozen.
# Preprocessing gives way to the whole problem after this many subsets, or steps on one of them.
_MAX_SUBSETS, _MAX_SUBSET_STEPS = 5, 60
_LEAST_PREPROCESSED_ROWS = 16_384  # With fewer, preprocessing does not repay its compilation.
_SUBSET_FACTOR = 0.8  # A subset has this times (rows coordinates)^(2/3) rows, the optimal order.
_SAMPLE_FILL = 0.98  # The first sample aims a little under that size, so that it is sure to fit.
_SAMPLE_TOLERANCE = 1e-2  # Its fit only has to place the next subset.
_GOLDEN_STEP = 2654435769  # 2^32 over the golden ratio.
_DISTANCE_RANGE, _BISECTIONS = 1e15, 12  # These find a threshold to within 2%.
_START_CLIP = 6  # The starting fit clips y at this many spreads, so that outliers do not move it.
# Powers of eps. The solver aims for a gap near rounding. A fit has converged at a looser gap and
# dual error, which rounding cannot prevent. A smaller residual, over the spread, counts as zero.
_AIM_POWER, _GAP_POWER, _DUAL_POWER, _ZERO_POWER = 0.9, 0.6, 0.5, 0.6


def _nearest(distance: Array, count: int) -> Array:
    """Which rows are among the nearest, up to `count` of them, by bisection: a sort is slower."""

    def bisect(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = jnp.sqrt(low * high)
        too_many = (distance <= middle).sum() > count
        return jnp.where(too_many, low, middle), jnp.where(too_many, middle, high)

    widest = jnp.full((), _DISTANCE_RANGE, distance.dtype)
    threshold, _ = lax.fori_loop(0, _BISECTIONS, bisect, (1 / widest, widest))
    return distance <= threshold


class _Preprocessing(NamedTuple):
    solution: PrimalDual
    residual: Array
    subset_solved: Array  # It can be so while rows outside the subset are on the wrong side.
    subsets: Array


def _solve_by_subsets(
    program: QuadraticProgram, inverse: BlockMatrix, theta: Array, size: int, tolerance: Array
) -> PrimalDual:
    """The preprocessing of Portnoy and Koenker (1997).

    First a sample of `size` rows is fitted. Each later subset is the rows nearest the last fit, in
    standard errors, and the others keep the signs of their residuals. The fit is optimal once none
    of those others has changed sign.
    """
    design, penalty, y, weight = program.problem
    standard_error = program.spread * jnp.sqrt(jnp.maximum(quadratic_forms(design, inverse), 0))
    # Multiples of the golden ratio spread the sample evenly, and match no period in the data.
    row = jnp.arange(len(y), dtype=jnp.int32)
    phase = row.astype(jnp.uint32) * jnp.uint32(_GOLDEN_STEP)
    sample = phase < jnp.uint32(2**32 * _SAMPLE_FILL * size / len(y))

    def advance(last: _Preprocessing) -> _Preprocessing:
        first = last.subsets == 0
        near = _nearest(jnp.where(weight > 0, abs(last.residual) / standard_error, jnp.inf), size)
        inside = jnp.where(first, sample, near)
        position = jnp.where(inside, jnp.cumsum(inside, dtype=jnp.int32) - 1, size)
        rows = jnp.zeros(size, jnp.int32).at[position].set(row, mode="drop")
        subset_weight = jnp.where(jnp.arange(size) < inside.sum(), weight[rows], 0)
        subset_weight *= jnp.where(first, len(y) / size, 1)
        slopes = jnp.where(last.residual < 0, program.tau - 1, program.tau)
        subset = program._replace(
            problem=Problem(design.rows(rows), penalty, y[rows], subset_weight),
            outside=design.transpose_times(jnp.where(inside | first, 0, weight * slopes)),
        )
        enough = jnp.where(first, _SAMPLE_TOLERANCE, tolerance)
        found = interior_point.solve(subset, last.solution.theta, _MAX_SUBSET_STEPS, enough)
        residual = program.problem.residual(found.theta)
        signs_held = (inside | (weight == 0) | (residual * slopes >= 0)).all()
        solution = PrimalDual(
            theta=found.theta,
            multipliers=jnp.where(inside, found.multipliers.at[position].get(mode="clip"), slopes),
            curvature=jnp.where(inside, found.curvature.at[position].get(mode="clip"), 0),
            solved=found.solved & signs_held & ~first,
        )
        return _Preprocessing(solution, residual, found.solved, last.subsets + 1)

    def unfinished(last: _Preprocessing) -> Array:
        return ~last.solution.solved & last.subset_solved & (last.subsets < _MAX_SUBSETS)

    unsolved = PrimalDual(theta, jnp.zeros_like(y), jnp.zeros_like(y), jnp.array(False))
    start = _Preprocessing(unsolved, jnp.asarray(y), jnp.array(True), jnp.int32(0))
    return lax.while_loop(unfinished, advance, start).solution


def _intercept_shift(problem: Problem, residual: Array, tau: Array, zero: Array) -> Array:
    """The shift that puts an optimal fit on a row: the lowest, if the intercept is not unique."""
    used, eps = problem.weight > 0, jnp.finfo(residual.dtype).eps
    below = used & (residual < -zero)
    tied = problem.mean(below) >= tau * (1 - 4 * eps)
    nearest = residual[jnp.where(used, abs(residual), jnp.inf).argmin()]
    next_below = jnp.where(below, residual, -jnp.inf).max()
    return jnp.where(tied, next_below, jnp.where(abs(nearest) <= zero, nearest, 0))


@jax.jit
def solve(problem: Problem, tau: Array, lambdas: Array) -> tuple[Solution, Array]:
    """Minimise the check loss plus penalties at one level.

    Returns:
        The solution, with its `Duals` as details, and each row's `PrimalDual.curvature`.
    """
    design, penalty, y, weight = problem = problem.with_banded_field()
    location, spread = location_and_spread(problem)
    eps, matrix = jnp.finfo(y.dtype).eps, gram(design, weight)
    aliased = find_aliased(matrix, design, penalty, jnp.zeros(design.shape.size, bool))
    bound = jnp.sqrt(matrix.diagonal() * weight.sum())
    program = QuadraticProgram(problem, tau, lambdas, aliased, spread, bound, jnp.zeros_like(bound))

    factor = factorise(matrix, penalty, lambdas * spread, aliased)
    clipped = jnp.clip(y - location, -_START_CLIP * spread, _START_CLIP * spread)
    least_squares = factor.solve(design.transpose_times(clipped * weight)).at[0].add(location)
    tolerance = jnp.asarray(eps**_AIM_POWER, y.dtype)
    size = int(_SUBSET_FACTOR * (len(y) * design.shape.size) ** (2 / 3))

    def solve_whole() -> PrimalDual:
        return interior_point.solve(program, least_squares, _MAX_STEPS, tolerance)

    if len(y) >= _LEAST_PREPROCESSED_ROWS and 3 * size < len(y):  # It takes about three subsets.
        attempt = _solve_by_subsets(program, factor.inverse(), least_squares, size, tolerance)
        found = lax.cond(anywhere(~attempt.solved), solve_whole, lambda: attempt)
    else:
        found = solve_whole()

    theta = jnp.where(aliased, 0, found.theta)
    residual = problem.residual(theta)
    shift = _intercept_shift(problem, residual, tau, eps**_ZERO_POWER * spread)
    theta = theta.at[0].add(shift)
    gap, dual_error = program.errors(theta, residual - shift, found.multipliers)
    matrix = gram(design, weight * found.curvature)
    solution = Solution(
        theta=theta,
        lambdas=lambdas,
        width=0 * tau,
        edf=edf_by_coordinate(factorise(matrix, penalty, lambdas, aliased).inverse(), matrix),
        aliased=aliased,
        converged=(gap <= eps**_GAP_POWER) & (dual_error <= eps**_DUAL_POWER),
        details=Duals(jnp.where(weight > 0, found.multipliers, 0), gap),
    )
    return solution, found.curvature
