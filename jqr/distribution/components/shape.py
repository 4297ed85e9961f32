"""How the errors' shape varies with the covariates, as five monotone steps.

The first shifts the median. The next two stretch the half above it and the half below, and the
last two stretch each outer tail further. Each is an additive predictor whose terms can shrink to
nothing, fitted to what the steps before it left. So a tail follows its half unless its own rows
show otherwise, and quantiles cannot cross.
"""

from typing import NamedTuple

import numpy as np

from jqr.additive.pooled.model import Predictor
from jqr.additive.pooled.regression import Regressor, Request
from jqr.additive.pooled.roles import FEW_FOR_SPREAD
from jqr.additive.pooled.scores import robust_scale
from jqr.additive.prediction import linear_predictors
from jqr.core.arrays import constant
from jqr.core.control import scan
from jqr.core.dispatch import FloatArray, namespace
from jqr.core.losses import QUANTILE
from jqr.distribution.components.derivatives import with_derivatives
from jqr.linalg.design import Design

# Of each step: the level of its pivot, and the side of that which it stretches, or 0 for a shift.
_LEVELS = np.array([0.5, 0.5, 0.5, 0.85, 0.15])
SIDES = np.array([0, 1, -1, 1, -1])
# A stretch is a smoothed quantile of the log distance from the pivot, at this level and width. That
# is 85% efficient for half-normal and for exponential distances, and is not moved by a wild one.
_STRETCH_LEVEL, _STRETCH_WIDTH = 0.8, 0.6
_SHIFT_WIDTH = 0.4  # In scales.
_NEAREST = 1e-3  # A smaller distance, in scales, counts as this.
_LEAST_ROWS = 8  # With fewer beyond its pivot, a step is fitted to zeros and changes nothing.
# The factor on the dispersion when lambdas are chosen. A term then enters at z^2 > 2, as under AIC.
_EVIDENCE = 2.0


def moved(
    errors: FloatArray, pivot: FloatArray, side: FloatArray | int, effect: FloatArray
) -> FloatArray:
    """The errors after one step. The opposite effect undoes it."""
    xp = namespace(errors, effect)
    beyond = side * (errors - pivot) > 0
    stretched = pivot + (errors - pivot) * xp.exp(side**2 * effect)
    return xp.where(beyond, stretched, errors + (1 - side**2) * effect)


class Shape(NamedTuple):
    """Each array has a first axis over the steps.

    Attributes:
        pivot: The error that the step leaves in place.
        predictor: Its shift, or the logarithm of its stretch.
        low, high: The range of that over the rows of the fit, within which it is kept.
    """

    pivot: FloatArray
    predictor: Predictor
    low: FloatArray
    high: FloatArray

    def effects(self, design: Design) -> FloatArray:
        """Each step's predictor at the rows, (steps, rows)."""
        values = linear_predictors(design, self.predictor.theta)
        return namespace(values).clip(values, self.low[:, None], self.high[:, None])

    def apply(self, effects: FloatArray, errors: FloatArray) -> FloatArray:
        """The rows' own errors, from those of the common law. Both have a column for each row."""
        for step in reversed(range(len(SIDES))):
            effect = effects[step][None]
            errors = moved(errors, self.pivot[step], int(SIDES[step]), effect)
        return errors

    def undo(self, effects: FloatArray, errors: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The inverse of `apply`, and the logarithm of its derivative."""
        log_slope = namespace(errors, effects).zeros_like(errors)
        for step, side in enumerate(SIDES.tolist()):
            effect = effects[step][None]
            log_slope = log_slope - (side * (errors - self.pivot[step]) > 0) * effect
            errors = moved(errors, self.pivot[step], side, -effect)
        return errors, log_slope


def step_regression(
    regressor: Regressor, errors: FloatArray, pivot: FloatArray, side: FloatArray
) -> tuple[Regressor, Request]:
    """The rows and the response from which one step is fitted."""
    xp, problem = namespace(errors), regressor.problem
    distance, is_shift = side * (errors - pivot), side == 0
    weight = xp.where(is_shift | (distance > 0), problem.weight, 0)
    response = xp.where(is_shift, errors - pivot, xp.log(xp.maximum(distance, _NEAREST)))
    is_fitted = (weight > 0).sum() >= _LEAST_ROWS
    weight, response = xp.where(is_fitted, weight, problem.weight), is_fitted * response
    level = xp.where(is_shift, 0.5, _STRETCH_LEVEL).astype(errors.dtype)
    width = _SHIFT_WIDTH * robust_scale(errors - pivot, weight) + _NEAREST
    start = QUANTILE.best_constant(response, level, weight) * (
        np.arange(len(regressor.aliased)) == 0
    )
    regressor = regressor._replace(
        problem=problem._replace(weight=weight), design_effect=_EVIDENCE * regressor.design_effect
    ).wary(FEW_FOR_SPREAD)
    width, start = constant((xp.where(is_shift, width, _STRETCH_WIDTH), start))
    return regressor, regressor.request(response, level, width, start=start, log_ratio=2)


def fit_shape(regressor: Regressor, errors: FloatArray) -> tuple[Shape, FloatArray]:
    """The steps, and the errors once those are undone."""
    xp, problem = namespace(errors), regressor.problem

    def fit_step(
        errors: FloatArray, step: tuple[FloatArray, FloatArray]
    ) -> tuple[FloatArray, Shape]:
        level, side = step
        pivot = QUANTILE.best_constant(errors, level, problem.weight)
        own, request = step_regression(regressor, errors, pivot, side)
        fit = Predictor.of(constant(own).fit(constant(request), QUANTILE))
        theta = with_derivatives(own, request, fit)
        theta = theta - own.problem.mean(problem.design.times(theta)) * (np.arange(len(theta)) == 0)
        theta = xp.where(xp.isfinite(theta).all(), theta, 0)
        effect = own.problem.within_used(problem.design.times(theta))
        found = Shape(pivot, fit._replace(theta=theta), effect.min(), effect.max())
        return moved(errors, pivot, side, -effect), found

    steps = _LEVELS.astype(errors.dtype), SIDES.astype(errors.dtype)
    errors, shape = scan(xp, fit_step, errors, steps)
    return shape, errors
