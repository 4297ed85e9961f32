"""Derivatives of a fit, from its optimality conditions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array, lax

from jqr.additive.problem import Problem
from jqr.linalg.cholesky import factorise
from jqr.linalg.gram import gram


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach(
    slope: Callable[..., Array],
    inputs: tuple[Problem, Array, tuple[Any, ...]],
    solved: tuple[Array, Array, Array],
) -> Array:
    """A solved theta, with first and second derivatives in the `inputs`.

    Those are the problem, the lambdas, and the arguments after the residual of `slope`, the loss's.
    `solved` holds theta, its dropped coordinates, and the loss's curvature in each row.
    """
    return solved[0]


@attach.defjvp
def _attach_jvp(slope: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    (problem, lambdas, _), (theta, dropped, curvature) = lax.stop_gradient(primals)
    matrix = gram(problem.with_banded_field().design, problem.weight * curvature)
    factor = factorise(matrix, problem.penalty, lambdas, dropped)

    # Each Newton step from the solution has length zero, and makes one more order of derivative
    # exact. A rule that called itself would be simpler, but JAX drops such rules inside a scan.
    def follow(inputs: tuple[Problem, Array, tuple[Any, ...]]) -> Array:
        (design, penalty, y, weight), lambdas, arguments = inputs

        def step(theta: Array, _: None) -> tuple[Array, None]:
            score = design.transpose_times(weight * slope(y - design.times(theta), *arguments))
            score -= 2 * penalty.times(lambdas, theta)
            return theta + factor.solve(score - lax.stop_gradient(score)), None

        return lax.scan(step, theta, length=2)[0]

    return jax.jvp(follow, primals[:1], tangents[:1])
