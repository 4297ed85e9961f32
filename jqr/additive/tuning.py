"""The mixed-model iteration: one step of the lambdas, and of the width of a smoothed loss.

The lambdas minimise the marginal criterion (loss + penalty) / scale + (log|H| - log|S|) / 2, where
H is the Hessian of loss + penalty. The loss is no log likelihood, so its scale has to be supplied.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jqr.additive.design import Penalty, Problem
from jqr.additive.normal import Blocks
from jqr.losses import Loss, SmoothedCheck

K = {"prior": 1.0, "cap": 0.25, "mult": 1.0, "est": 1.0, "phi": 1.0, "pull": 0.0}
_LONGEST_STEP = 3.0  # In log lambda.


class Noise(NamedTuple):
    """How the loss behaves at the residuals that the rows would have, were each left out."""

    residual: Array
    curvature: Array
    scale: Array


def noise(
    problem: Problem, loss: Loss, residual: Array, tau: Array, width: Array, edf: Array
) -> Noise:
    """The scale is calibrated: with it, the inverse Hessian is as wide as the sandwich.

    At level 0.5 of the squared loss, it is REML's. Every row is given the mean leverage.
    """
    slope = loss.slope(residual, tau, width)
    held = (problem.weight * loss.curvature(residual, tau, width)).sum()
    gain = edf / (held * jnp.maximum(1 - edf / problem.rows, 0.05))
    outside = residual + problem.weight * slope * gain
    curvature = problem.mean(loss.curvature(outside, tau, width))
    variance = problem.mean(problem.weight * slope * loss.slope(outside, tau, width))
    return Noise(outside, curvature, K["phi"] * variance / curvature)


def plain_scale(
    problem: Problem, loss: Loss, residual: Array, tau: Array, width: Array, edf: Array
) -> Array:
    """Schall's scale, which takes the loss for a log likelihood."""
    spent = problem.mean(loss.value(residual, tau, width))
    return loss.power * spent / jnp.maximum(1 - edf / problem.rows, 0.05)


def best_width(problem: Problem, seen: Noise, tau: Array, width: Array, edf: Array) -> Array:
    """The width at which more smoothing would add as much squared bias as it takes off variance.

    The bias is `skew` times the squared width. It is measured against half the width, and taken to
    be no less than that of an exponential tail, since it may differ in sign from row to row.
    """
    loss, half = SmoothedCheck(), width / 2
    shifts = [
        problem.mean(loss.slope(seen.residual, tau, s))
        / problem.mean(loss.curvature(seen.residual, tau, s))
        for s in (width, half)
    ]
    measured = jnp.nan_to_num((shifts[0] - shifts[1]) / (0.75 * width**2))
    usual = seen.curvature / (2 * jnp.minimum(tau, 1 - tau))
    skew = K["est"] * jnp.minimum(measured**2, 16 * usual**2) + (K["prior"] * usual) ** 2
    best = K["mult"] * (edf / problem.rows / (7 * seen.curvature * skew)) ** (1 / 3)
    return jnp.minimum(best, K["cap"] / seen.curvature)


def first_lambdas(matrix: Blocks, penalty: Penalty) -> Array:
    """Lambdas that shrink the typical coordinate by half. A stiff start could miss a fine feature."""
    data = matrix.diagonal()[None]
    both = (penalty.diagonals > 0) & (data > 0)
    logs = jnp.where(both, jnp.log(data / (2 * penalty.diagonals)), 0)
    return jnp.exp(logs.sum(1) / jnp.maximum(both.sum(1), 1).astype(logs.dtype))


def lambda_step(
    penalty: Penalty, theta: Array, lambdas: Array, inverse: Blocks, scale: Array
) -> tuple[Array, Array]:
    """A step in log lambda, and the criterion's gradient.

    The step of Fellner and Schall is too short by the share of a term's signal that its penalty
    leaves. Dividing by that share makes it Newton's, with the average information as curvature.
    """
    pulls = lambdas[:, None] * penalty.each(theta)
    roughness = (pulls * theta[None]).sum(1)
    allowed = jnp.maximum(penalty.ranks(lambdas) - 2 * lambdas * inverse.traces(penalty), 0) / 2
    allowed = allowed + K["pull"] * jnp.minimum(allowed, 0.5)
    shrunk = (pulls * jnp.vectorize(inverse.times, signature="(p)->(p)")(pulls)).sum(1)
    share = jnp.clip(1 - 2 * shrunk / roughness, 0.05, 1)
    step = jnp.nan_to_num(jnp.log(allowed * scale / roughness) / share)
    gradient = jnp.nan_to_num(roughness / scale - allowed, posinf=1.0)
    return jnp.clip(step, -_LONGEST_STEP, _LONGEST_STEP), gradient
