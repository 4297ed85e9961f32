"""The mixed-model iteration: one step of the lambdas, and of the width of a smoothed loss.

The lambdas minimise the marginal criterion (loss + penalty) / scale + (log|H| - log|S|) / 2, where
H is the Hessian of loss + penalty. The loss is no log likelihood, so its scale has to be supplied.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jqr.core.arrays import matmul
from jqr.core.losses import Loss
from jqr.linalg.blocks import Blocks
from jqr.linalg.cholesky import Factor
from jqr.linalg.design import Penalty, Problem

_LONGEST_STEP, _RANGE = 3.0, 25.0  # In log lambda: one step, and all of them.
_MAX_STEPS = 60
_GAIN = 2e-3  # Tuning stops once a step promises less than this, in units of a log likelihood.
# A quantile's scale is estimated from a density, and erring high costs less than erring low.
_CAUTION = 1.1


class Member(NamedTuple):
    """What to fit. Lambdas or a width of None are to be chosen."""

    tau: Array
    lambdas: Array | None
    width: Array | None


class Progress(NamedTuple):
    theta: Array
    residual: Array
    factor: Factor
    freedom: Array
    steps: Array


class Tuner(NamedTuple):
    """Log lambdas with the log width last, and what steers their steps."""

    logs: Array
    origin: Array
    pace: Array  # Halved whenever a step turns back, which ends any cycle.
    last: Array
    active: Array

    @property
    def lambdas(self) -> Array:
        return jnp.exp(self.logs[:-1])

    @property
    def width(self) -> Array:
        return jnp.exp(self.logs[-1])

    @staticmethod
    def first(penalty: Penalty, loss: Loss, member: Member, distance: Array) -> "Tuner":
        """Even a given width is approached from a wide one, which Newton's method needs."""
        zero = jnp.zeros(len(penalty.diagonals) + 1, distance.dtype)
        width = distance if member.width is None else jnp.maximum(distance, member.width)
        active = jnp.array(loss.kinked or member.lambdas is None)
        return Tuner(zero.at[-1].set(jnp.log(width)), zero, zero + 1, zero, active)

    def started(self, gram: Blocks, penalty: Penalty) -> "Tuner":
        """With lambdas that halve the typical coordinate. A stiff start could miss detail."""
        data = gram.diagonal()[None]
        both = (penalty.diagonals > 0) & (data > 0)
        logs = jnp.where(both, jnp.log(data / (2 * penalty.diagonals)), 0).sum(1)
        logs = self.logs.at[:-1].set(logs / jnp.maximum(both.sum(1), 1).astype(logs.dtype))
        return self._replace(logs=logs, origin=logs)


def left_out(
    problem: Problem, loss: Loss, at: tuple[Array, Array, Array], gain: Array, least: float
) -> Array:
    """The residuals of `at` as one Newton step finds them, were each row left out.

    `gain` is how far a row's fit moves for a unit of its score. One minus its leverage is kept
    from falling below `least`.
    """
    room = jnp.maximum(1 - problem.weight * loss.curvature(*at) * gain, least)
    return at[0] + problem.weight * loss.score(*at) * gain / room


def noise(
    problem: Problem, loss: Loss, at: tuple[Array, Array, Array], edf: Array
) -> tuple[Array, Array]:
    """The loss's mean curvature and its calibrated scale, at the residuals, level and width `at`.

    With that scale the inverse Hessian is as wide as the sandwich; at level 0.5 of the squared loss
    it is REML's. Residuals are moved to where they would be were their row, of the mean leverage,
    left out.
    """
    slope, held = loss.score(*at), (problem.weight * loss.curvature(*at)).sum()
    outside = at[0] + problem.weight * slope * edf / (held * _room(problem, edf)), *at[1:]
    curvature = problem.mean(loss.curvature(*outside))
    return curvature, problem.mean(problem.weight * slope * loss.score(*outside)) / curvature


def _room(problem: Problem, edf: Array) -> Array:
    return jnp.maximum(1 - edf / problem.rows, 0.05)


def _best_width(problem: Problem, density: Array, tau: Array, edf: Array) -> Array:
    """The width at which more smoothing would add as much squared bias as it takes off variance.

    The bias depends on the density's slope, which is taken to be that of an exponential tail.
    """
    relative = (0.7 * edf / problem.rows * jnp.minimum(tau, 1 - tau) ** 2) ** (1 / 3)
    return jnp.minimum(relative, 0.25) / density


def _lambda_step(
    penalty: Penalty, fit: Progress, lambdas: Array, scale: Array
) -> tuple[Array, Array]:
    """A step in log lambda, and the criterion's gradient.

    The step of Fellner and Schall is too short by the share of a term's signal that its penalty
    leaves. Dividing by that share makes it Newton's, with the average information as curvature.
    """
    pulls = lambdas[:, None] * penalty.each(fit.theta)
    roughness = (pulls * fit.theta[None]).sum(1)
    allowed = jnp.maximum(matmul(penalty.shares(lambdas), fit.freedom), 0) / 2
    share = jnp.clip(1 - 2 * (fit.factor.forward(pulls.T) ** 2).sum(0) / roughness, 0.05, 1)
    step = jnp.nan_to_num(jnp.log(allowed * scale / roughness) / share)
    gradient = jnp.nan_to_num(roughness / scale - allowed, posinf=1.0)
    return jnp.clip(step, -_LONGEST_STEP, _LONGEST_STEP), gradient


def retune(
    problem: Problem, loss: Loss, member: Member, tuner: Tuner, fit: Progress, calibrated: bool
) -> Tuner:
    logs, origin, pace, last, _ = tuner
    at, eps = (fit.residual, member.tau, tuner.width), jnp.finfo(logs.dtype).eps
    step = gradient = jnp.zeros_like(logs)
    reach = jnp.full_like(logs, _RANGE).at[-1].set(jnp.inf)
    edf = fit.freedom.sum()
    curvature, scale = noise(problem, loss, at, edf)
    if not calibrated:  # Schall's scale takes the loss for a log likelihood.
        scale = loss.power * problem.mean(loss.value(*at)) / _room(problem, edf)
    elif loss.kinked:
        scale *= _CAUTION
    if member.lambdas is None:
        found = _lambda_step(problem.penalty, fit, tuner.lambdas, scale)
        step, gradient = (jnp.pad(values, (0, 1)) for values in found)
    if loss.kinked:
        best = _best_width(problem, curvature, member.tau, edf)
        goal = best if member.width is None else member.width
        move = jnp.clip(jnp.nan_to_num(jnp.log(goal / tuner.width)), -1.5, 1)
        step = step.at[-1].set(move)
        gradient = gradient.at[-1].set(move if member.width is None else 1e30)  # It must arrive.
        reach = reach.at[-1].set(-jnp.log(eps) / 2 if member.width is None else jnp.inf)
    pace = jnp.where(step * last < 0, pace / 2, jnp.minimum(1.3 * pace, 1))
    step = jnp.clip(logs + pace * step - origin, -reach, reach) + origin - logs
    promise = jnp.where(abs(step) > 64 * eps, abs(step * gradient), 0).max()
    active = (promise > _GAIN * (1 if calibrated else 1e-3)) & (fit.steps < _MAX_STEPS)
    active |= fit.steps < 2  # Until then theta is too rough to judge by.
    return Tuner(jnp.where(active, logs + step, logs), origin, pace, step, active)
