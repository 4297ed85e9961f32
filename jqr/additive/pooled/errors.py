"""The distribution of the standardised errors, as a table of quantiles."""

from typing import NamedTuple

import numpy as np

from jqr.core.dispatch import FloatArray, namespace
from jqr.core.losses import Loss

# The table is on the logit scale, where exponential tails are straight lines.
LOGITS = np.linspace(-12, 12, 193)
# Past the most extreme row, a tail goes on with its slope between these distances inside that row.
# They leave out the row itself, which may be wild, and take in about twenty others.
_TAIL_SPAN = 0.7, 3.0
# A density is a difference quotient over this many logits, times (rows beyond the level)^(-1/5),
# which is the rate that minimises its mean squared error (Bofinger 1975).
_DIFFERENCE, _DIFFERENCE_RANGE = 1.5, (0.2, 1.2)
# If the quotient on one side is over this many times the other's, that side crosses a gap in the
# data, which says nothing of the density at the level itself.
_GAP = 6
_LEAST_SLOPE = 1e-3  # In scales for each logit. It keeps a density finite among tied errors.
_NORMAL_NODES = np.linspace(-4, 4, 33)


def logit(p: FloatArray) -> FloatArray:
    xp = namespace(p)
    return xp.log(p) - xp.log1p(-p)


def expit(value: FloatArray) -> FloatArray:
    return 1 / (1 + namespace(value).exp(-value))


class ErrorLaw(NamedTuple):
    """Quantiles at the levels expit(LOGITS), and the effective number of rows behind them."""

    quantiles: FloatArray
    rows: FloatArray

    @staticmethod
    def of(errors: FloatArray, weight: FloatArray) -> "ErrorLaw":
        """The k-th of n errors is the quantile at k / (n + 1), the chance of a lower one."""
        xp, used = namespace(errors, weight), weight > 0
        order = xp.argsort(xp.where(used, errors, np.inf))
        ordered, own = xp.where(used, errors, -np.inf)[order], weight[order]
        total, typical = weight.sum(), (weight**2).sum() / weight.sum()
        below = own.cumsum() - own / 2 + typical / 2
        logits = xp.log(below) - xp.log(xp.maximum(total + typical - below, typical / 2))
        last = used.sum() - 1
        ordered, logits = (xp.where(own > 0, values, values[last]) for values in (ordered, logits))
        span, grid = np.array(_TAIL_SPAN, errors.dtype), LOGITS.astype(errors.dtype)
        lower = xp.diff(xp.interp(logits[0] + span, logits, ordered)) / np.ptp(span)
        upper = -xp.diff(xp.interp(logits[last] - span, logits, ordered)) / np.ptp(span)
        tails = lower * xp.minimum(grid - logits[0], 0) + upper * xp.maximum(grid - logits[last], 0)
        return ErrorLaw(xp.interp(grid, logits, ordered) + tails, total / typical)

    @property
    def probabilities(self) -> FloatArray:
        """The probability that each entry of the table stands for."""
        mass = expit(LOGITS) * expit(-LOGITS)
        return (mass / mass.sum()).astype(self.quantiles.dtype)

    def mean(self, values: FloatArray) -> FloatArray:
        """The expectation of a function, from its values at the quantiles on the last axis."""
        return (values * self.probabilities.reshape((1,) * (values.ndim - 1) + (-1,))).sum(-1)

    def _at(self, logits: FloatArray) -> FloatArray:
        return namespace(self, logits).interp(logits, LOGITS.astype(logits.dtype), self.quantiles)

    def cdf(self, values: FloatArray) -> FloatArray:
        grid = LOGITS.astype(self.quantiles.dtype)
        return expit(namespace(self, values).interp(values, self.quantiles, grid))

    def smoothed_cdf(self, values: FloatArray, width: FloatArray) -> FloatArray:
        """That of an error plus normal noise of standard deviation `width`. Both are vectors."""
        nodes = _NORMAL_NODES.astype(values.dtype)[None]
        mass = np.exp(-(nodes**2) / 2)
        return (self.cdf(values[:, None] + width[:, None] * nodes) * mass).sum(1) / mass.sum()

    def slope(self, tau: FloatArray) -> FloatArray:
        """The derivative of the quantile in the logit of its level: tau (1 - tau) / density."""
        xp, centre = namespace(self, tau), logit(tau)
        step = xp.clip(_DIFFERENCE * (self.rows * tau * (1 - tau)) ** -0.2, *_DIFFERENCE_RANGE)
        below = (self._at(centre) - self._at(centre - step)) / step
        above = (self._at(centre + step) - self._at(centre)) / step
        bounded = xp.minimum((below + above) / 2, _GAP / 2 * xp.minimum(below, above))
        return xp.maximum(bounded, _LEAST_SLOPE)

    def decay(self, tau: FloatArray) -> FloatArray:
        """The rate at which the log density falls as the error rises, at each level's quantile."""
        xp, levels = namespace(self, tau), [expit(logit(tau) + step) for step in (-1, 1)]
        below, above = (xp.log(self.slope(level) / (level * (1 - level))) for level in levels)
        return (above - below) / (2 * self.slope(tau))

    def correlations(
        self, loss: Loss, levels: "LevelLoss", tau: FloatArray, width: FloatArray
    ) -> FloatArray:
        """Those between each level's score and the score of the loss at `tau` and `width`."""
        own = loss.score(
            self.quantiles[None] - levels.centre[:, None],
            levels.tau[:, None],
            levels.width[:, None],
        )
        other = loss.score(self.quantiles - self.statistic(loss, tau[None]), tau, width)[None]
        own, other = (score - self.mean(score)[:, None] for score in (own, other))
        spread = (self.mean(own**2) * self.mean(other**2)) ** 0.5
        return self.mean(own * other) / (spread + np.finfo(spread.dtype).tiny)

    def statistic(self, loss: Loss, tau: FloatArray) -> FloatArray:
        """The errors' quantile or expectile at each level of a vector."""
        if loss.kinked:
            return self._at(logit(tau))
        return loss.best_constant(self.quantiles[None], tau[:, None], self.probabilities[None])


class LevelLoss(NamedTuple):
    """The loss of each level, in scales, and how it behaves if the pooled model is true.

    Attributes:
        centre: The errors' quantile or expectile.
        tau, width: The loss whose minimiser is that centre.
        curvature, variance: The mean of its second derivative there, and of its squared score.
    """

    centre: FloatArray
    tau: FloatArray
    width: FloatArray
    curvature: FloatArray
    variance: FloatArray

    @staticmethod
    def of(errors: ErrorLaw, loss: Loss, tau: FloatArray, width: FloatArray) -> "LevelLoss":
        xp, centre = namespace(errors, tau, width), errors.statistic(loss, tau)
        if not loss.kinked:
            point = errors.quantiles[None] - centre[:, None], tau[:, None]
            curvature, variance = (
                errors.mean(loss.curvature(*point)),
                errors.mean(loss.score(*point) ** 2),
            )
            return LevelLoss(centre, tau, width, curvature, variance + np.finfo(tau.dtype).eps)
        # Smoothing would move the quantile, so the level is moved to make up for it.
        shifted = tau + errors.smoothed_cdf(centre, width) - errors.smoothed_cdf(centre, 0 * width)
        shifted = xp.clip(shifted, tau / 4, 1 - (1 - tau) / 4)
        density, exact = tau * (1 - tau) / errors.slope(tau), tau * (1 - tau)
        variance = xp.maximum(exact - density * width / np.pi**0.5, exact / 2)
        return LevelLoss(centre, shifted, width, density, variance)


def best_width(errors: ErrorLaw, tau: FloatArray, edf: FloatArray | float) -> FloatArray:
    """The width, in scales, beyond which smoothing costs more squared bias than it saves variance.

    It is for a fit of `edf` degrees of freedom, and a density that falls off exponentially.
    """
    relative = (edf / (errors.rows * tau * (1 - tau))) ** (1 / 3)
    return errors.slope(tau) * namespace(errors, tau).minimum(relative, 1)
