"""The covariance of a penalised fit's error, which holds whatever the scale of the noise does."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive.engine import Solution
from jqr.additive.penalized import newton
from jqr.additive.penalized.marginal_likelihood import (
    FitSettings,
    LossPoint,
    estimate_noise,
    leave_one_out,
)
from jqr.additive.problem import Problem
from jqr.additive.task import Task
from jqr.core.dispatch import IntArray
from jqr.core.losses import Loss
from jqr.core.parallel import each
from jqr.linalg import blocks
from jqr.linalg.blocks import BlockMatrix
from jqr.linalg.cholesky import CholeskyFactor, find_aliased
from jqr.linalg.gram import gram, quadratic_forms

# Averaging over a posterior smooths the loss too, by this share of the best width. The coverage
# that it gives is measured by `experiments/additive_coverage.py gibbs`.
_POSTERIOR_WIDTH = 0.65
# Clusters are summed in chunks of this many numbers, or of this many clusters, to bound the memory.
_CHUNK_NUMBERS, _LEAST_CHUNK = 2**18, 64
_LEAST_ONE_MINUS_LEVERAGE = 0.01  # A row whose leverage is nearer than this to 1 is interpolated.


def covariances(
    task: Task, solution: Solution, cluster: IntArray | None, *, posterior_mean: bool = False
) -> BlockMatrix:
    """The sandwich of each fit. Of the solution it needs only theta, the lambdas and the width."""
    settings = FitSettings(task.tau, solution.lambdas, solution.width)
    shared, fits = (task.problem, cluster), (settings, solution.theta)
    return each(_covariance, shared, fits, loss=task.loss, posterior_mean=posterior_mean)


def _clustered(
    problem: Problem, factor: CholeskyFactor, score: Array, cluster: Array
) -> BlockMatrix:
    """H^-1 J H^-1, where J sums the outer products of each cluster's total score."""
    design, count = problem.design, cluster.max() + 1
    size = min(max(_CHUNK_NUMBERS // design.columns, _LEAST_CHUNK), len(cluster))

    def add(chunk: Array, total: BlockMatrix) -> BlockMatrix:
        sums = design.transpose_times_by(score, cluster - chunk * size, size)
        return total.plus(BlockMatrix.outer(design.shape, factor.backward(factor.forward(sums.T))))

    return lax.fori_loop(0, -(-count // size), add, BlockMatrix.zeros(design.shape, score))


@partial(jax.jit, static_argnames=("loss", "posterior_mean"))
def _covariance(
    problem: Problem,
    cluster: Array | None,
    fit: tuple[FitSettings, Array],
    *,
    loss: Loss,
    posterior_mean: bool,
) -> BlockMatrix:
    """H^-1 (J + 2 scale S) H^-1: J for the noise in the scores, and S for the bias of the penalty.

    An exact quantile fit has no curvature, so quantiles borrow that of the best smoothed fit.
    """
    design, penalty, y, weight = problem
    settings, theta = fit
    tau, lambdas, width = map(jnp.asarray, settings)
    smooth = (
        newton.solve(problem, settings._replace(width=None), loss=loss) if loss.kinked else None
    )
    if smooth is None:
        point = LossPoint(problem.residual(theta), tau, width)
    else:
        point = LossPoint(problem.residual(smooth.theta), tau, smooth.width)
    curvature = loss.curvature(*point) * weight
    matrix = gram(design, curvature)
    aliased = find_aliased(matrix, design, penalty) if smooth is None else smooth.aliased
    hessian = blocks.hessian(matrix, penalty, lambdas, aliased)
    factor = CholeskyFactor.of(hessian)
    inverse = factor.inverse()
    edf = inverse.inner(matrix) if smooth is None else smooth.edf.sum()
    influence = quadratic_forms(design, inverse)

    width = _POSTERIOR_WIDTH * point.width if posterior_mean else width
    left_out = leave_one_out(problem, loss, point, influence, _LEAST_ONE_MINUS_LEVERAGE)
    slope = loss.score(left_out.residual, tau, jnp.maximum(width, jnp.finfo(y.dtype).tiny))
    if loss.kinked and cluster is None:  # Its variance is the same in every row.
        score = jnp.sqrt(problem.mean(slope**2)) * weight
    else:  # An interpolated row shows nothing of its noise, and takes the mean.
        typical = jnp.sqrt(problem.mean((weight * slope) ** 2))
        interpolated = curvature * influence > 1 - _LEAST_ONE_MINUS_LEVERAGE
        score = jnp.where(interpolated, typical, weight * slope)

    # Each cluster draws the fit toward itself, which hides about its own share of the noise.
    clusters = 1 if cluster is None else (cluster.max() + 1).astype(y.dtype)
    scale = estimate_noise(problem, loss, point, edf).scale
    meat = gram(design, score**2 / clusters).plus_penalty(penalty, 2 * scale * lambdas)
    # The derivative of H^-1 in the direction M is -H^-1 M H^-1.
    _, total = jax.jvp(lambda matrix: CholeskyFactor.of(matrix).inverse(), (hessian,), (meat,))
    total = jax.tree.map(jnp.negative, total)
    return total if cluster is None else total.plus(_clustered(problem, factor, score, cluster))
