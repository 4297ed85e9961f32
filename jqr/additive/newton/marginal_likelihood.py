"""The mixed-model iteration: one step of the lambdas, and of the width of a smoothed loss.

The lambdas minimise the marginal criterion (loss + penalty) / scale + (log|H| - log|S|) / 2, where
H is the Hessian of loss + penalty. The loss is no log likelihood, so its scale has to be supplied.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jqr.additive.problem import Problem
from jqr.core.arrays import matmul
from jqr.core.dispatch import BoolArray, FloatArray
from jqr.core.losses import Loss
from jqr.linalg.blocks import BlockMatrix
from jqr.linalg.cholesky import CholeskyFactor
from jqr.linalg.penalty import Penalty

_LONGEST_STEP, _RANGE = 3.0, 25.0  # In log lambda: one step, and all of them.
_WIDTH_STEPS = (
    -1.5,
    1.0,
)  # The limits on a step in log width, within which Newton's method keeps up.
_LEAST_STEPS, _MAX_STEPS = 2, 60  # In the first steps, theta is too rough to judge by.
_STEP_GROWTH = 1.3  # A halved step size recovers by this factor: less than 2, so that cycles end.
# Tuning stops once a step promises less than this, in units of a log likelihood. Schall's iteration
# goes further, since it is compared with other programs.
_LEAST_GAIN, _LEAST_SCHALL_GAIN = 2e-3, 2e-6
_LEAST_POOLED_GAIN = (
    0.03  # The pooled model's lambdas are then within a quarter of a standard error.
)
# A given dispersion counts as this many rows beyond the curve, and two more for each edf, since a
# fit draws about one row to itself for each.
_PRIOR_ROWS = 10
# Where a spline fits only noise, the steps of its log lambda are a quarter of Newton's. So while
# they go on rising they are doubled, up to this factor and to this length.
_MOST_HASTE, _LONGEST_RISE = 3.0, 4.5
_LEAST_SHARE = 0.05  # The floor on a share that is divided by.
_NEVER_NEGLIGIBLE = 1e30  # The gradient for a given width, which has to be reached.
# A quantile's scale is estimated from a density, and erring high costs less than erring low.
_SCALE_INFLATION = 1.1
_WIDTH_FACTOR, _MOST_RELATIVE_WIDTH = (
    0.7,
    0.25,
)  # experiments/additive_accuracy.py judges all three.


class Control(NamedTuple):
    """Options that are arrays, so that fits which differ in them share a compiled program.

    Attributes:
        theta, first_width: Where Newton's method starts.
        aliased: Coordinates to hold at 0, besides those that are found to be aliased.
        chooses_lambdas: Whether the given lambdas are to be ignored.
        log_ratio: The first log lambdas, less those that halve the typical coordinate.
        design_effect: What multiplies the dispersion when each lambda is chosen.
        dispersion: What the estimate of the marginal likelihood's scale is shrunk toward, or NaN.
        rough: Whether a small fraction of a standard error is near enough to the minimiser.
        wants_leverages: Whether they are to be computed.
    """

    theta: FloatArray
    first_width: FloatArray
    aliased: BoolArray
    chooses_lambdas: BoolArray
    log_ratio: FloatArray
    design_effect: FloatArray
    dispersion: FloatArray
    rough: BoolArray
    wants_leverages: BoolArray


class FitSettings(NamedTuple):
    """The options of one fit, or of a batch. Lambdas or a width of None are to be chosen."""

    tau: FloatArray
    lambdas: FloatArray | None
    width: FloatArray | None
    control: Control | None = None


class LossPoint(NamedTuple):
    """The arguments of a `Loss`'s value, score and curvature."""

    residual: Array
    tau: Array
    width: Array


class CurrentFit(NamedTuple):
    """Where Newton's method stands after `steps` steps. `edf` is by coordinate."""

    theta: Array
    residual: Array
    factor: CholeskyFactor
    edf: Array
    steps: Array


class TuningState(NamedTuple):
    """The smoothing parameters. Each vector has the log lambdas, and then the log width."""

    logs: Array
    origin: Array
    step_size: Array  # Halved whenever a step turns back, which ends any cycle.
    last_step: Array
    active: Array
    dispersion: Array

    @property
    def lambdas(self) -> Array:
        return jnp.exp(self.logs[:-1])

    @property
    def width(self) -> Array:
        return jnp.exp(self.logs[-1])

    @staticmethod
    def first(penalty: Penalty, loss: Loss, settings: FitSettings, spread: Array) -> "TuningState":
        """Even a given width is approached from a wide one, which Newton's method needs."""
        zero = jnp.zeros(len(penalty.diagonals) + 1, spread.dtype)
        width = spread if settings.width is None else jnp.maximum(spread, settings.width)
        width = width if settings.control is None else jnp.asarray(settings.control.first_width)
        active = jnp.array(loss.kinked or settings.lambdas is None or settings.control is not None)
        return TuningState(zero.at[-1].set(jnp.log(width)), zero, zero + 1, zero, active, zero[0])

    def with_starting_lambdas(
        self, gram: BlockMatrix, penalty: Penalty, settings: FitSettings
    ) -> "TuningState":
        """With lambdas that halve the typical coordinate. Larger ones could miss detail."""
        data = gram.diagonal()[None]
        both = (penalty.diagonals > 0) & (data > 0)
        logs = jnp.where(both, jnp.log(data / (2 * penalty.diagonals)), 0).sum(1)
        logs = self.logs.at[:-1].set(logs / jnp.maximum(both.sum(1), 1).astype(logs.dtype))
        control = settings.control
        if control is None:
            return self._replace(logs=logs, origin=logs)
        given = jnp.log(jnp.asarray(settings.lambdas))
        first = logs.at[:-1].set(
            jnp.where(control.chooses_lambdas, logs[:-1] + control.log_ratio, given)
        )
        return self._replace(logs=first, origin=jnp.where(control.chooses_lambdas, logs, first))


def leave_one_out(
    problem: Problem, loss: Loss, point: LossPoint, influence: Array, least: float
) -> LossPoint:
    """The point with each residual as one Newton step finds it, were its row left out.

    `influence` is z_i' H^-1 z_i. One minus the leverage is kept from falling below `least`.
    """
    one_minus_leverage = jnp.maximum(1 - problem.weight * loss.curvature(*point) * influence, least)
    shift = problem.weight * loss.score(*point) * influence / one_minus_leverage
    return point._replace(residual=point.residual + shift)


class NoiseEstimate(NamedTuple):
    curvature: Array  # The mean of rho''. For a quantile it is the density of the residuals at 0.
    scale: Array  # The mean of rho'^2, over that.


def estimate_noise(problem: Problem, loss: Loss, point: LossPoint, edf: Array) -> NoiseEstimate:
    """The loss's mean curvature and its calibrated scale.

    With that scale the inverse Hessian is as wide as the sandwich; at level 0.5 of the squared loss
    it is REML's. Residuals are moved to where they would be were their row, of the mean leverage,
    left out.
    """
    score, total_curvature = loss.score(*point), (problem.weight * loss.curvature(*point)).sum()
    shift = problem.weight * score * edf / (total_curvature * _one_minus_leverage(problem, edf))
    left_out = point._replace(residual=point.residual + shift)
    curvature = problem.mean(loss.curvature(*left_out))
    variance = problem.mean(problem.weight * score * loss.score(*left_out))
    return NoiseEstimate(curvature, variance / curvature)


def _one_minus_leverage(problem: Problem, edf: Array) -> Array:
    return jnp.maximum(1 - edf / problem.effective_rows, _LEAST_SHARE)


def _best_width(problem: Problem, density: Array, tau: Array, edf: Array) -> Array:
    """The width at which more smoothing would add as much squared bias as it takes off variance.

    The bias depends on the density's slope, which is taken to be that of an exponential tail.
    """
    cubed = _WIDTH_FACTOR * edf / problem.effective_rows * jnp.minimum(tau, 1 - tau) ** 2
    return jnp.minimum(cubed ** (1 / 3), _MOST_RELATIVE_WIDTH) / density


def _lambda_step(
    penalty: Penalty, fit: CurrentFit, lambdas: Array, scale: Array
) -> tuple[Array, Array]:
    """A step in log lambda, and the criterion's gradient.

    The step of Fellner and Schall is too short by the share of a term's signal that its penalty
    leaves. Dividing by that share makes it Newton's, with the average information as curvature.
    """
    products = lambdas[:, None] * penalty.each_times(fit.theta)
    roughness = (products * fit.theta[None]).sum(1)
    half_edf = jnp.maximum(matmul(penalty.shares(lambdas), fit.edf), 0) / 2
    share = 1 - 2 * (fit.factor.forward(products.T) ** 2).sum(0) / roughness
    step = jnp.nan_to_num(jnp.log(half_edf * scale / roughness) / jnp.clip(share, _LEAST_SHARE, 1))
    gradient = jnp.nan_to_num(roughness / scale - half_edf, posinf=1.0)
    return jnp.clip(step, -_LONGEST_STEP, _LONGEST_STEP), gradient


def update(
    problem: Problem,
    loss: Loss,
    settings: FitSettings,
    tuning: TuningState,
    fit: CurrentFit,
    calibrated: bool,
) -> TuningState:
    """One step of the smoothing parameters that were not given."""
    logs, origin, step_size, last_step, _, _ = tuning
    control, least_steps = settings.control, jnp.asarray(_LEAST_STEPS)
    least_gain = _LEAST_GAIN if calibrated else _LEAST_SCHALL_GAIN
    point = LossPoint(fit.residual, jnp.asarray(settings.tau), tuning.width)
    eps, edf = jnp.finfo(logs.dtype).eps, fit.edf.sum()
    step = gradient = jnp.zeros_like(logs)
    limit = jnp.full_like(logs, _RANGE).at[-1].set(jnp.inf)
    curvature, scale = estimate_noise(problem, loss, point, edf)
    if not calibrated:  # Schall's scale takes the loss for a log likelihood.
        scale = loss.power * problem.mean(loss.value(*point)) / _one_minus_leverage(problem, edf)
    elif control is not None:
        beyond = problem.effective_rows * jnp.minimum(point.tau, 1 - point.tau)
        trust = beyond / (beyond + _PRIOR_ROWS + 2 * edf)
        blended = control.dispersion * (scale / control.dispersion) ** trust
        scale = jnp.where(
            jnp.isnan(control.dispersion),
            scale,
            jnp.where(blended > 0, blended, control.dispersion),
        )
    elif loss.kinked:
        scale *= _SCALE_INFLATION
    if control is not None:
        found = _lambda_step(problem.penalty, fit, tuning.lambdas, scale * control.design_effect)
        step, gradient = (jnp.pad(values * control.chooses_lambdas, (0, 1)) for values in found)
        least_gain, least_steps = (
            _LEAST_POOLED_GAIN,
            jnp.asarray(control.chooses_lambdas, jnp.int32),
        )
    elif settings.lambdas is None:
        found = _lambda_step(problem.penalty, fit, tuning.lambdas, scale)
        step, gradient = (jnp.pad(values, (0, 1)) for values in found)
    if loss.kinked:
        best, chosen = _best_width(problem, curvature, point.tau, edf), settings.width is None
        goal = best if settings.width is None else settings.width
        move = jnp.clip(jnp.nan_to_num(jnp.log(goal / tuning.width)), *_WIDTH_STEPS)
        step = step.at[-1].set(move)
        gradient = gradient.at[-1].set(move if chosen else _NEVER_NEGLIGIBLE)
        limit = limit.at[-1].set(-jnp.log(eps) / 2 if chosen else jnp.inf)
    turned = step * last_step < 0
    grown = jnp.minimum(_STEP_GROWTH * step_size, 1)
    if control is not None:
        hastened = jnp.minimum(2 * step_size, _LONGEST_RISE / abs(step))
        grown = (
            jnp.where(
                (step > 0) & (step_size >= 1) & (fit.steps > 0),
                jnp.clip(hastened, 1, _MOST_HASTE),
                grown,
            )
            .at[-1]
            .set(grown[-1])
        )
    step_size = jnp.where(turned, jnp.where(step_size > 1, 0.99, step_size / 2), grown)
    step = jnp.clip(logs + step_size * step - origin, -limit, limit) + origin - logs
    gain = jnp.where(abs(step) > 64 * eps, abs(step * gradient), 0).max()
    active = (gain > least_gain) & (fit.steps < _MAX_STEPS)
    active |= fit.steps < least_steps
    return TuningState(jnp.where(active, logs + step, logs), origin, step_size, step, active, scale)
