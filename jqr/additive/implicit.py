"""Derivatives of a fit, from its optimality conditions."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jqr.additive import normal
from jqr.additive.design import Problem
from jqr.additive.engine import Solution
from jqr.additive.normal import Factor


def attach(
    problem: Problem,
    solution: Solution,
    lambdas: Array,
    slope: Callable[[Array], Array],
    curvature: Array,
) -> Array:
    """The solution's theta, with derivatives in the problem, the lambdas and all that `slope` uses.

    `slope` takes residuals to the loss's slope, and `curvature` is its derivative at the solution.
    """
    design, penalty, y, weight = problem

    def conditions(theta: Array) -> Array:
        theta = jnp.where(solution.dropped, 0, theta)
        score = design.collect(weight * slope(y - design.times(theta)))
        return jnp.where(solution.dropped, 0, 2 * penalty.times(lambdas, theta) - score)

    def solve_linearised(apply: Callable[[Array], Array], target: Array) -> Array:
        fixed, rows, own = lax.stop_gradient((problem, weight * curvature, lambdas))
        matrix = normal.gram(fixed.design, rows)
        factor = Factor.of(normal.hessian(matrix, fixed.penalty, own, solution.dropped))

        def refined(apply: Callable[[Array], Array], target: Array) -> Array:
            first = factor.solve(target)
            return first + factor.solve(target - apply(first))

        return lax.custom_linear_solve(apply, target, refined, symmetric=True)

    return lax.custom_root(conditions, solution.theta, lambda _, found: found, solve_linearised)
