"""The estimating equations of the location and the scale, chosen to suit the errors."""

import numpy as np

from jqr.additive.pooled.errors import ErrorLaw
from jqr.core.dispatch import BoolArray, FloatArray, namespace
from jqr.core.losses import QUANTILE, Loss

# The size of the errors is measured at this quantile of their absolute values, which is this many
# standard deviations for normal ones. A quarter of the rows may be wild.
_SIZE_LEVEL, _NORMAL_SIZE = 0.75, 1.15
# The scale's score is log(e^2 + a). A small a is nearly log |e|, which finds a steep scale in one
# step. The larger one is 90% efficient for normal errors, and better for heavy tails.
_FIRST_OFFSET, _LATER_OFFSET = 0.1, 2.0
_MOST_CORRECTED = 0.5  # The most leverage for which a residual is corrected.
_WILD = 20  # In scales. A larger error counts as this large.
# The levels and widths, in scales, from which the location's loss is chosen. The first of each
# give a smoothed median that is 99% efficient for normal errors.
LOCATION_LEVELS, LOCATION_WIDTHS = (0.5, 0.25, 0.75, 0.1, 0.9), (1.5, 0.6, 0.25)
_NOISE = 3.0  # Another loss must beat that one by this much over the root of the rows, as a share.


def robust_scale(residual: FloatArray, weight: FloatArray) -> FloatArray:
    """The standard deviation, if the residuals are normal. Ties at zero do not count."""
    xp = namespace(residual, weight)
    size = xp.abs(residual)
    untied = xp.where(size > 0, weight, 0)
    return QUANTILE.best_constant(size, _SIZE_LEVEL, untied) / _NORMAL_SIZE


def residual_share(leverage: FloatArray) -> FloatArray:
    """1 - leverage, the share of its error that a residual shows. It is safe to divide by."""
    return 1 - namespace(leverage).minimum(leverage, _MOST_CORRECTED)


def scale_step(errors: FloatArray, weight: FloatArray, first: BoolArray | bool) -> FloatArray:
    """Each row's working residual for the log scale: its score over the mean derivative of that."""
    xp = namespace(errors, weight)
    squared = xp.minimum(abs(errors), _WILD) ** 2
    shifted = squared + xp.where(first, _FIRST_OFFSET, _LATER_OFFSET).astype(errors.dtype)
    score, total = xp.log(shifted), weight.sum()
    derivative = (weight * 2 * squared / shifted).sum() / total
    return (score - (weight * score).sum() / total) / xp.maximum(derivative, _FIRST_OFFSET)


def most_efficient(loss: Loss, errors: ErrorLaw, edf: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The level and width of the smoothed quantile that these errors determine best.

    That is nearly the mean of normal errors, the median of heavy-tailed ones, and the sharp edge of
    skewed ones. It has the least variance E psi^2 / (E psi')^2 (Huber 1964).
    """
    xp, dtype = namespace(errors), errors.quantiles.dtype
    grid = np.meshgrid(LOCATION_LEVELS, LOCATION_WIDTHS)
    tau, width = (xp.asarray(values.ravel(), dtype) for values in grid)
    if not loss.kinked:
        return tau[0], width[0]
    centre = errors.statistic(loss, tau)
    point = errors.quantiles[None] - centre[:, None], tau[:, None], width[:, None]
    score = loss.score(*point)
    level = tau - errors.mean(score)  # At which the smoothed quantile is that centre.
    variance = (errors.mean(score**2) - errors.mean(score) ** 2) / errors.mean(
        loss.curvature(*point)
    ) ** 2
    # A narrow loss at an outer level rests on few rows, of which the fit interpolates some.
    variance *= 1 + edf / (errors.rows * level * (1 - level) * width)
    variance *= 1 + _NOISE * (xp.arange(len(tau)) > 0).astype(dtype) / errors.rows**0.5
    best = xp.where(xp.isnan(variance), np.inf, variance).argmin()
    return level[best], width[best]
