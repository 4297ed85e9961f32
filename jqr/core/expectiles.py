"""Expectiles of samples and of distributions: the e with tau E(Y - e)+ = (1 - tau) E(e - Y)+."""

__lazy_modules__ = ["scipy.integrate", "scipy.optimize"]

import math
from collections.abc import Callable
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike
from scipy.integrate import tanhsinh
from scipy.optimize import brentq

from jqr.core import checks, text
from jqr.core.alignment import aligned, index_of
from jqr.core.arrays import constant
from jqr.core.dispatch import FloatArray, Precision, is_traced, namespace, portable

_TOLERANCE = 1e-15  # Roots and series are taken to about the rounding error of float64.
_MOST_TERMS = 10**7  # Terms of a discrete tail. SciPy's default of 1,000 is too few for a wide one.


class FrozenDistribution(Protocol):
    """The methods that are used of a frozen `scipy.stats` distribution."""

    def mean(self) -> float: ...

    def cdf(self, x: float, /) -> float: ...

    def sf(self, x: float, /) -> float: ...

    def ppf(self, p: np.ndarray, /) -> np.ndarray: ...

    def isf(self, p: np.ndarray, /) -> np.ndarray: ...


@runtime_checkable
class _DiscreteDistribution(Protocol):
    def pmf(self, k: float, /) -> float: ...

    def support(self) -> tuple[float, float]: ...

    def expect(
        self, function: Callable[[np.ndarray], np.ndarray], /, **options: float
    ) -> float: ...


def expectile(
    y: ArrayLike,
    tau: ArrayLike,
    axis: int | tuple[int, ...] | None = None,
    weights: ArrayLike | None = None,
) -> FloatArray:
    """Sample expectiles, exact and differentiable in y, tau and the weights.

    The expectile is the e that minimises sum_i weights_i w_i (y_i - e)^2, where w_i is tau for a
    value above e and 1 - tau for one below it. At level 0.5 it is the mean.

    Args:
        y: The values, in any shape. NaN values are dropped.
        tau: Levels in (0, 1), in any shape.
        axis: The axes of y to reduce; by default all of them.
        weights: In the shape of y, or of its reduced axes.

    Returns:
        As from `numpy.quantile`, an array of the shape of `tau` followed by the other axes of y.

    References:
        Newey and Powell (1987), Asymmetric least squares estimation and testing.

    Example:
        >>> expectile([1.0, 2.0, 6.0], [0.5, 0.75])
        array([3. , 4.2])
    """
    xp, _ = precision = Precision.of([y], [tau, weights])
    weights = aligned("weights", weights, index_of(y))
    y, tau = checks.not_infinite("y", y), checks.levels(tau)
    axes = np.lib.array_utils.normalize_axis_tuple(range(y.ndim) if axis is None else axis, y.ndim)
    reduced, last = tuple(y.shape[axis] for axis in axes), range(-len(axes), 0)
    weights = None if weights is None else checks.weights(weights)
    if not y.size or (weights is not None and weights.shape not in (y.shape, reduced)):
        given = () if weights is None else weights.shape
        raise ValueError(
            f"y {y.shape} must not be empty, and weights {given} must have its shape "
            f"or that of the reduced axes, {reduced}."
        )
    if not is_traced(y, weights):
        missing = max(np.isnan(np.asarray(v)).sum() for v in (y, weights) if v is not None)
        if missing:
            checks.warn(f"Dropped {text.count(int(missing), 'missing value')}.")
    # NumPy values are centred before any cast.
    centre = 0.0 if isinstance(y, xp.ndarray) else float(np.nan_to_num(np.nanmedian(y)))
    if weights is not None:
        weights = xp.moveaxis(weights, axes, last) if weights.shape == y.shape else weights
    y = xp.moveaxis(precision.cast(y - centre), axes, last)
    rows = -1, math.prod(reduced)
    if weights is not None:
        weights = xp.broadcast_to(precision.cast(weights), y.shape).reshape(rows)
    found = _expectiles(y.reshape(rows), weights, precision.cast(tau).ravel())
    return (centre + found).reshape(tau.shape + y.shape[: -len(axes)])[()]


def _sorted(y: FloatArray, weights: FloatArray | None) -> tuple[FloatArray, FloatArray]:
    """Each row in order, and its weights. Values that do not count come last, as infinities."""
    xp = namespace(y)
    if weights is None:
        y = xp.sort(xp.where(xp.isfinite(y), y, np.inf))
        return y, (y < np.inf).astype(y.dtype)
    y = xp.where(xp.isfinite(y + weights) & (weights > 0), y, np.inf)
    order = xp.argsort(y)
    y, weights = (xp.take_along_axis(values, order, 1) for values in (y, weights))
    return y, xp.where(y < np.inf, weights, 0)


@portable
def _expectiles(y: FloatArray, weights: FloatArray | None, tau: FloatArray) -> FloatArray:
    """The expectiles of each row of y, as (levels, rows).

    The estimating equation is linear between sorted values, so this finds the piece that holds
    the root and solves it there.
    """
    xp = namespace(y)
    y, weights = _sorted(y, weights)
    used = y < np.inf
    count = used.sum(1, keepdims=True)
    middle = constant(xp.where(count > 0, xp.take_along_axis(y, count // 2, 1), 0))
    y = xp.where(used, y - middle, 0)
    mass, moment = weights.cumsum(1), (weights * y).cumsum(1)
    below = y * mass - moment
    # The level at which each value is the expectile.
    level = constant(below / (2 * below + moment[:, -1:] - y * mass[:, -1:]))
    tau = tau[:, None, None]
    piece = ((level[None] < tau) & used[None]).sum(2, keepdims=True, dtype=np.int32) - 1

    def asymmetric_sum(total: FloatArray) -> FloatArray:
        """From cumulative sums, the sum with weight 1 - tau up to the piece and tau after it."""
        lower = xp.take_along_axis(total[None], xp.maximum(piece, 0), 2)
        return tau * total[None, :, -1:] + (1 - 2 * tau) * lower

    valid = (count[None] > 0) & (tau > 0) & (tau < 1)
    found = middle[None] + asymmetric_sum(moment) / xp.where(valid, asymmetric_sum(mass), 1)
    return xp.where(valid, found, np.nan)[..., 0]


def distribution_expectile(distribution: FrozenDistribution, tau: ArrayLike) -> np.ndarray:
    """Expectiles of a distribution: the e with tau E(Y - e)+ = (1 - tau) E(e - Y)+.

    Args:
        distribution: One frozen `scipy.stats` distribution with a finite mean, continuous or
            discrete.
        tau: Levels in (0, 1), in any shape.

    Returns:
        The expectiles, in the shape of `tau`.

    References:
        Newey and Powell (1987), Asymmetric least squares estimation and testing.

    Example:
        >>> from scipy import stats
        >>> distribution_expectile(stats.uniform(), [0.1, 0.5]).round(6)
        array([0.25, 0.5 ])
    """
    tau, mean = np.asarray(checks.levels(tau)), distribution.mean()
    if np.ndim(mean) or not np.isfinite(mean):
        raise ValueError("distribution must be a single one with a finite mean to have expectiles.")

    def solve(level: float) -> float:
        def mean_score(e: float) -> float:
            weight = level if e <= mean else 1 - level
            return (2 * level - 1) * _partial_moment(distribution, e, mean) - weight * (e - mean)

        # The partial moment is largest at the mean. Held there, it makes the equation linear, and
        # twice the root of that equation brackets the true one.
        largest = _partial_moment(distribution, mean, mean)
        reach = 2 * (2 * level - 1) * largest / min(level, 1 - level)
        if not reach:
            return mean
        return brentq(mean_score, mean, mean + reach, xtol=_TOLERANCE * abs(reach))

    return np.vectorize(solve, otypes=[float])(tau)[()]


def _partial_moment(distribution: FrozenDistribution, e: float, mean: float) -> float:
    """E(e - Y)+ below the mean and E(Y - e)+ above it: the smaller, which keeps its digits."""
    if isinstance(distribution, _DiscreteDistribution):
        low, high = distribution.support()
        if not low < e < high:
            return 0.0
        ends = {"ub": np.floor(e)} if e < mean else {"lb": np.floor(e) + 1}
        limits = {"maxcount": _MOST_TERMS, "tolerance": _TOLERANCE}
        return distribution.expect(lambda k: abs(k - e), **ends, **limits)
    # Over probabilities the integral is the same in any units, and its range is finite.
    share = distribution.cdf(e) if e < mean else distribution.sf(e)
    inverse = distribution.ppf if e < mean else distribution.isf
    return tanhsinh(lambda p: abs(inverse(p) - e), 0, share).integral if share else 0.0
