"""Derivatives of a penalised fit, from its optimality conditions Z'W rho'(r) = 2 S theta."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jax import Array

from jqr.additive.problem import Problem
from jqr.core.dispatch import FloatArray
from jqr.core.implicit import LinearMap, implicit_solution
from jqr.linalg.cholesky import factorise
from jqr.linalg.gram import gram


class _FitInputs(NamedTuple):
    problem: Problem
    lambdas: Array
    score_arguments: tuple[FloatArray, ...]
    aliased: Array
    curvature: Array


def _gradient(score: Callable[..., Array], theta: Array, inputs: _FitInputs) -> Array:
    """The gradient of the penalised loss."""
    problem = inputs.problem
    scores = problem.weight * score(problem.residual(theta), *inputs.score_arguments)
    return 2 * problem.penalty.times(inputs.lambdas, theta) - problem.design.transpose_times(scores)


def _inverse_hessian(theta: Array, inputs: _FitInputs) -> LinearMap:
    """The inverse of the Hessian. It is approximate, since the factor includes a small ridge."""
    problem = inputs.problem
    matrix = gram(problem.with_banded_field().design, problem.weight * inputs.curvature)
    return factorise(matrix, problem.penalty, inputs.lambdas, inputs.aliased).solve


def attach(
    score: Callable[..., Array],
    inputs: tuple[Problem, Array, tuple[FloatArray, ...]],
    solved: tuple[Array, Array, Array],
) -> Array:
    """A solved theta, with its derivatives in the `inputs`.

    Args:
        score: The derivative of the loss in the residual, which is its first argument.
        inputs: The problem, the lambdas, and the other arguments of `score`.
        solved: theta, which of its coordinates are aliased, and the loss's curvature in each row.
    """
    theta, aliased, curvature = solved
    named = _FitInputs(*inputs, aliased, curvature)
    return implicit_solution(partial(_gradient, score), _inverse_hessian, theta, named, refine=True)
