"""The covariance of a penalised fit's error, which holds whatever the scale of the noise does."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive import newton, normal, tuning
from jqr.additive.design import Problem
from jqr.additive.normal import Blocks, Factor
from jqr.additive.tuning import Member
from jqr.losses import Loss

# Averaging over a posterior smooths the loss too: by this share of the best width, in simulations.
_AVERAGING = 0.65
_CLUSTERS = 64  # At a time.


def _clustered(problem: Problem, factor: Factor, score: Array, cluster: Array) -> Blocks:
    count = cluster.max() + 1

    def add(step: Array, total: Blocks) -> Blocks:
        own = step * _CLUSTERS + jnp.arange(_CLUSTERS, dtype=cluster.dtype)
        sums = lax.map(lambda one: problem.design.collect(jnp.where(cluster == one, score, 0)), own)
        return total.plus(
            normal.outer(problem.design.shape, factor.backward(factor.forward(sums.T)))
        )

    return lax.fori_loop(0, -(-count // _CLUSTERS), add, normal.zeros(problem.design))


@partial(jax.jit, static_argnames=("loss",))
def covariance(problem: Problem, cluster: Array | None, member: Member, *, loss: Loss) -> Blocks:
    """H^-1 (J + 2 scale S) H^-1: J for the noise in the scores, and S for the bias of the penalty.

    An exact quantile fit has no curvature, so it borrows that of the best smoothed fit. A
    member without a width is a posterior mean.
    """
    design, penalty, y, weight = problem
    smooth = newton.solve(problem, member._replace(width=None), loss=loss)
    tau, lambdas, width = member.tau, smooth.lambdas, smooth.width
    own = _AVERAGING * width if member.width is None else member.width
    own = jnp.maximum(own, jnp.finfo(y.dtype).tiny)
    residual, edf = y - design.times(smooth.theta), smooth.freedom.sum()
    curvature = weight * loss.curvature(residual, tau, width)
    hessian = normal.hessian(normal.gram(design, curvature), penalty, lambdas, smooth.dropped)
    factor = Factor.of(hessian)
    gain = normal.quadratic(design, factor.inverse())
    shift = (
        weight * loss.slope(residual, tau, width) * gain / jnp.maximum(1 - curvature * gain, 0.01)
    )
    score = weight * loss.slope(residual + shift, tau, own)
    if loss.power == 1 and cluster is None:  # Its variance is the same in every row.
        score = weight * jnp.sqrt(problem.mean(loss.slope(residual + shift, tau, own) ** 2))
    else:  # A row that is fitted exactly shows nothing of its noise, and takes the mean.
        score = jnp.where(curvature * gain > 0.99, jnp.sqrt(problem.mean(score**2)), score)

    scale = tuning.noise(problem, loss, (residual, tau, width), edf)[1]
    # Each cluster pulls the fit toward itself, which hides about its own share of the noise.
    filling = normal.gram(
        design, score**2 / (1 if cluster is None else (cluster.max() + 1).astype(y.dtype))
    )
    filling = filling.penalised(penalty, 2 * scale * lambdas)
    total = jax.jvp(lambda matrix: Factor.of(matrix).inverse(), (hessian,), (filling,))[1]
    total = jax.tree.map(jnp.negative, total)
    return total if cluster is None else total.plus(_clustered(problem, factor, score, cluster))
