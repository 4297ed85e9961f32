"""Expectiles of samples and of distributions: the e with tau E(Y - e)+ = (1 - tau) E(e - Y)+."""

import math
from typing import Any

import numpy as np

from jqr.core import checks, text
from jqr.core.arrays import constant
from jqr.core.dispatch import FloatArray, Precision, is_traced, namespace, portable
from jqr.core.losses import asymmetry


def expectile(
    y: Any, tau: Any, axis: int | tuple[int, ...] | None = None, weights: Any = None
) -> FloatArray:
    """Sample expectiles, exact and differentiable in y, tau and the weights.

    As in `numpy.quantile`, the levels lead the result, and `weights` has the shape of y or of its
    reduced axes. NaN values are dropped.

    Example:
        >>> expectile([1.0, 2.0, 6.0], [0.5, 0.75])
        array([3. , 4.2])
    """
    xp, _ = precision = Precision.of([y], [tau, weights])
    y, tau = checks.not_infinite("y", y), checks.levels(tau)
    axes = np.lib.array_utils.normalize_axis_tuple(range(y.ndim) if axis is None else axis, y.ndim)
    reduced, last = tuple(y.shape[axis] for axis in axes), range(-len(axes), 0)
    weights = None if weights is None else checks.weights(weights)
    if not y.size or (weights is not None and weights.shape not in (y.shape, reduced)):
        raise ValueError(
            f"y {y.shape} must not be empty, and weights {np.shape(weights)} must have its shape "
            f"or that of the reduced axes, {reduced}."
        )
    if not is_traced(y, weights):
        missing = max(np.count_nonzero(np.isnan(v)) for v in (y, weights) if v is not None)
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
    """The balance is linear between sorted values: find the piece, then solve on it."""
    xp = namespace(y)
    y, weights = _sorted(y, weights)
    used = y < np.inf
    count = used.sum(1, keepdims=True)
    middle = constant(xp.where(count > 0, xp.take_along_axis(y, count // 2, 1), 0))
    y = xp.where(used, y - middle, 0)
    mass, moment = weights.cumsum(1), (weights * y).cumsum(1)
    below = y * mass - moment
    level = constant(below / (2 * below + moment[:, -1:] - y * mass[:, -1:]))  # Of each value.
    tau = tau[:, None, None]
    piece = ((level[None] < tau) & used[None]).sum(2, keepdims=True, dtype=np.int32) - 1

    def tilted(total: FloatArray) -> FloatArray:
        lower = xp.take_along_axis(total[None], xp.maximum(piece, 0), 2)
        return tau * total[None, :, -1:] + (1 - 2 * tau) * lower

    sound = (count[None] > 0) & (tau > 0) & (tau < 1)
    found = middle[None] + tilted(moment) / xp.where(sound, tilted(mass), 1)
    return xp.where(sound, found, np.nan)[..., 0]


def distribution_expectile(distribution: Any, tau: Any) -> np.ndarray:
    """Expectiles of a frozen `scipy.stats` distribution, continuous or discrete.

    Example:
        >>> from scipy import stats
        >>> distribution_expectile(stats.uniform(), [0.1, 0.5]).round(6)
        array([0.25, 0.5 ])
    """
    from scipy.optimize import brentq

    tau, mean = np.asarray(checks.levels(tau)), distribution.mean()
    if np.ndim(mean) or not np.isfinite(mean):
        raise ValueError("distribution must be a single one with a finite mean to have expectiles.")

    def solve(level: float) -> float:
        def balance(e: float) -> float:
            tail = _tail(distribution, e, mean)
            return (2 * level - 1) * tail - asymmetry(mean - e, level) * (e - mean)

        # With the tail held at its largest, the balance is linear and brackets the root.
        reach = 2 * (2 * level - 1) * _tail(distribution, mean, mean) / min(level, 1 - level)
        return brentq(balance, mean, mean + reach, xtol=1e-15 * abs(reach)) if reach else mean

    return np.vectorize(solve, otypes=[float])(tau)[()]


def _tail(distribution: Any, e: float, mean: float) -> float:
    """E(e - Y)+ below the mean and E(Y - e)+ above it: the smaller, which keeps its digits."""
    from scipy.integrate import tanhsinh

    if hasattr(distribution, "pmf"):
        low, high = distribution.support()
        if not low < e < high:
            return 0.0
        ends = {"ub": np.floor(e)} if e < mean else {"lb": np.floor(e) + 1}
        return distribution.expect(lambda k: abs(k - e), **ends, maxcount=10**7, tolerance=1e-15)
    # Over probabilities the integral is the same in any units, and its range is finite.
    share = distribution.cdf(e) if e < mean else distribution.sf(e)
    inverse = distribution.ppf if e < mean else distribution.isf
    return tanhsinh(lambda p: abs(inverse(p) - e), 0, share).integral if share else 0.0
