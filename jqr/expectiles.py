"""Expectiles of samples and of distributions: the e with tau E(Y - e)+ = (1 - tau) E(e - Y)+."""

from typing import Any

import numpy as np

from jqr import checks
from jqr.arrays import AnyArray, constant, is_traced, namespace
from jqr.losses import asymmetry
from jqr.precision import Precision, portable


def expectile(
    y: Any, tau: Any, axis: int | tuple[int, ...] | None = None, weights: Any = None
) -> AnyArray:
    """Sample expectiles, exact and differentiable in y, tau and the weights.

    As in `numpy.quantile`, the levels lead the result, and `weights` has the shape of y or of its
    reduced axes. NaN values are dropped.

    Example:
        >>> expectile([1.0, 2.0, 6.0], [0.5, 0.75])
        array([3. , 4.2])
    """
    precision = Precision.of([y], [tau, weights])
    y, tau = checks.not_infinite("y", y), checks.levels(tau)
    weights = np.ones(y.shape) if weights is None else checks.weights(weights)
    axes = np.lib.array_utils.normalize_axis_tuple(range(y.ndim) if axis is None else axis, y.ndim)
    reduced = tuple(y.shape[axis] for axis in axes)
    if weights.shape not in (y.shape, reduced) or not y.size:
        raise ValueError(
            f"y {y.shape} must not be empty, and weights {weights.shape} must have its shape or "
            f"that of the reduced axes, {reduced}."
        )
    if not is_traced(y, weights) and np.isnan(y).any() | np.isnan(weights).any():
        missing = max(np.isnan(y).sum(), np.isnan(weights).sum())
        checks.warn(f"Dropped {checks.count(missing, 'missing value')}.")
    centre = 0.0 if isinstance(y, precision.xp.ndarray) else np.nan_to_num(np.nanmedian(y))
    whole = weights.shape == y.shape
    y, weights, tau = (precision.cast(values) for values in (y - centre, weights, tau))
    last = range(-len(axes), 0)
    y = precision.xp.moveaxis(y, axes, last)
    weights = precision.xp.moveaxis(weights, axes, last) if whole else weights
    weights = precision.xp.broadcast_to(weights, y.shape)
    shape = tau.shape + y.shape[: -len(axes)]
    y, weights = (values.reshape(-1, int(np.prod(reduced))) for values in (y, weights))
    return (float(centre) + _expectiles(y, weights, tau.ravel())).reshape(shape)[()]


@portable
def _expectiles(y: AnyArray, weights: AnyArray, tau: AnyArray) -> AnyArray:
    """The balance is linear between sorted values: find the piece, then solve on it."""
    xp = namespace(y)
    used = xp.isfinite(y) & xp.isfinite(weights) & (weights > 0)
    weights, some = xp.where(used, weights, 0), used.any(1, keepdims=True)
    origin = constant(xp.take_along_axis(xp.where(used, y, 0), used.argmax(1)[:, None], 1))
    y = xp.where(used, y, origin) - origin
    order = xp.argsort(y, axis=1)
    y, weights = (xp.take_along_axis(values, order, 1) for values in (y, weights))
    mass, moment = (xp.pad(values.cumsum(1), ((0, 0), (1, 0))) for values in (weights, weights * y))
    below = y * mass[:, 1:] - moment[:, 1:]
    above = below + moment[:, -1:] - y * mass[:, -1:]
    tau = tau[:, None, None]
    piece = (constant(below / (below + above))[None] < tau).sum(2, keepdims=True, dtype=np.int32)

    def tilted(total: AnyArray) -> AnyArray:
        return tau * total[None, :, -1:] + (1 - 2 * tau) * xp.take_along_axis(total[None], piece, 2)

    sound = some[None] & (tau > 0) & (tau < 1)
    found = origin[None] + tilted(moment) / xp.where(sound, tilted(mass), 1)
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
