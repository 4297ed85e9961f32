"""The sandwich covariance of a penalised fit's error."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive.problem import Problem
from jqr.core.dispatch import BoolArray, FloatArray
from jqr.linalg import blocks
from jqr.linalg.blocks import BlockMatrix
from jqr.linalg.cholesky import CholeskyFactor
from jqr.linalg.gram import gram

# Clusters are summed in chunks of this many numbers, or of this many clusters, to bound the memory.
_CHUNK_NUMBERS, _LEAST_CHUNK = 2**18, 64


class Ingredients(NamedTuple):
    """What the sandwich needs of one fit.

    Attributes:
        curvature: (rows,). The expected second derivative of each row's weighted loss.
        deviation: (rows,). The standard deviation of its score.
        score: (rows,). That score itself, which is used only with clusters.
        lambdas: (penalties,).
        bias: (penalties,). What multiplies each lambda in the allowance for its bias.
        aliased: (coordinates,). The coordinates that are held at 0.
        inflation: (coordinates,). What multiplies the standard deviation of each.
    """

    curvature: FloatArray
    deviation: FloatArray
    score: FloatArray
    lambdas: FloatArray
    bias: FloatArray
    aliased: BoolArray
    inflation: FloatArray


def _clustered(
    problem: Problem, factor: CholeskyFactor, score: FloatArray, cluster: Array
) -> BlockMatrix:
    """H^-1 J H^-1, where J sums the outer products of each cluster's total score."""
    design, count = problem.design, cluster.max() + 1
    size = min(max(_CHUNK_NUMBERS // design.columns, _LEAST_CHUNK), len(cluster))

    def add(chunk: Array, total: BlockMatrix) -> BlockMatrix:
        sums = design.transpose_times_by(jnp.asarray(score), cluster - chunk * size, size)
        return total.plus(BlockMatrix.outer(design.shape, factor.backward(factor.forward(sums.T))))

    return lax.fori_loop(0, -(-count // size), add, BlockMatrix.zeros(design.shape, score))


@jax.jit
def sandwich(problem: Problem, cluster: Array | None, fit: Ingredients) -> BlockMatrix:
    """H^-1 (J + 2 bias S) H^-1: J for the noise in the scores, and S for the penalty's bias.

    With the dispersion as `bias`, and scores of the variance that the model says, it is the
    posterior covariance, whose intervals cover on average along a curve (Nychka 1988).
    """
    design, penalty, lambdas = problem.design, problem.penalty, jnp.asarray(fit.lambdas)
    hessian = blocks.hessian(
        gram(design, fit.curvature), penalty, lambdas, jnp.asarray(fit.aliased)
    )
    # Each cluster draws the fit toward itself, which hides about its own share of the noise.
    clusters = 1 if cluster is None else (cluster.max() + 1).astype(lambdas.dtype)
    meat = gram(design, fit.deviation**2 / clusters).plus_penalty(penalty, 2 * lambdas * fit.bias)
    # The derivative of H^-1 in the direction M is -H^-1 M H^-1.
    _, total = jax.jvp(lambda matrix: CholeskyFactor.of(matrix).inverse(), (hessian,), (meat,))
    total = jax.tree.map(jnp.negative, total)
    if cluster is not None:
        total = total.plus(_clustered(problem, CholeskyFactor.of(hessian), fit.score, cluster))
    return jax.tree.map(
        jnp.multiply, total, BlockMatrix.outer(design.shape, jnp.asarray(fit.inflation)[:, None])
    )
