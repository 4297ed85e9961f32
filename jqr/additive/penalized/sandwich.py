"""The covariance of a penalised fit's error, which holds whatever the scale of the noise does."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive.engine import Solution
from jqr.additive.penalized import marginal_likelihood, newton
from jqr.additive.penalized.marginal_likelihood import Member
from jqr.core.losses import Loss
from jqr.linalg import blocks
from jqr.linalg.blocks import Blocks
from jqr.linalg.cholesky import Factor
from jqr.linalg.design import Problem
from jqr.linalg.gram import gram, quadratic

# Averaging over a posterior smooths the loss too: by this share of the best width, in simulations.
_AVERAGING = 0.65
_SUMS = 2**18  # Of clusters times columns, at a time.
_LEAST_ROOM = 0.01  # A row whose leverage is nearer than this to 1 is fitted exactly.


def _clustered(problem: Problem, factor: Factor, score: Array, cluster: Array) -> Blocks:
    design, count = problem.design, cluster.max() + 1
    size = min(max(_SUMS // design.columns, 64), len(cluster))

    def add(step: Array, total: Blocks) -> Blocks:
        sums = design.collect_by(score, cluster - step * size, size)
        return total.plus(Blocks.outer(design.shape, factor.backward(factor.forward(sums.T))))

    return lax.fori_loop(0, -(-count // size), add, Blocks.zeros(design.shape, score))


@partial(jax.jit, static_argnames=("loss", "averaged"))
def covariance(
    problem: Problem,
    cluster: Array | None,
    member: tuple[Array, Solution],
    *,
    loss: Loss,
    averaged: bool = False,
) -> Blocks:
    """H^-1 (J + 2 scale S) H^-1: J for the noise in the scores, and S for the bias of the penalty.

    `member` holds a level and its fit, which with `averaged` is a posterior mean. An exact
    quantile fit has no curvature, so quantiles borrow that of the best smoothed fit.
    """
    design, penalty, y, weight = problem
    tau, fit = member
    smooth = fit
    if loss.kinked:
        smooth = newton.solve(problem, Member(tau, fit.lambdas, None), loss=loss)
    residual = y - design.times(smooth.theta)
    at = residual, tau, smooth.width
    curvature = weight * loss.curvature(*at)
    hessian = blocks.hessian(gram(design, curvature), penalty, fit.lambdas, smooth.dropped)
    factor = Factor.of(hessian)
    gain = quadratic(design, factor.inverse())

    width = _AVERAGING * smooth.width if averaged else fit.width
    outside = marginal_likelihood.left_out(problem, loss, at, gain, _LEAST_ROOM)
    slope = loss.score(outside, tau, jnp.maximum(width, jnp.finfo(y.dtype).tiny))
    if loss.kinked and cluster is None:  # Its variance is the same in every row.
        score = weight * jnp.sqrt(problem.mean(slope**2))
    else:  # A row that is fitted exactly shows nothing of its noise, and takes the mean.
        typical = jnp.sqrt(problem.mean((weight * slope) ** 2))
        score = jnp.where(curvature * gain > 1 - _LEAST_ROOM, typical, weight * slope)

    # Each cluster pulls the fit toward itself, which hides about its own share of the noise.
    clusters = 1 if cluster is None else (cluster.max() + 1).astype(y.dtype)
    _, scale = marginal_likelihood.noise(problem, loss, at, smooth.freedom.sum())
    filling = gram(design, score**2 / clusters).penalised(penalty, 2 * scale * fit.lambdas)
    total = jax.jvp(lambda matrix: Factor.of(matrix).inverse(), (hessian,), (filling,))[1]
    total = jax.tree.map(jnp.negative, total)
    return total if cluster is None else total.plus(_clustered(problem, factor, score, cluster))
