"""The law of the errors: a smooth quantile function Q of the normal score z of the level.

The spacings of the sorted errors are nearly independent exponentials, whose means follow Q'. So
log Q'(z) is a penalised spline in a gamma regression. It shrinks toward a line, which is a shifted
lognormal law, and then toward a constant, which is the normal. Past the data it goes on as a line,
which never falls. A spacing far from the spline, such as the gap between two humps, is kept.

References:
    Pyke (1965), Spacings.
    Parzen (1979), Nonparametric statistical data modeling.
"""

from typing import NamedTuple

import numpy as np

from jqr.core.arrays import constant, matmul
from jqr.core.control import repeat
from jqr.core.dispatch import FloatArray, namespace
from jqr.core.losses import normal_cdf, normal_density, normal_quantile

# Model files hold Q at these scores. Between and beyond them it is linear.
SCORES = np.linspace(-6, 6, 193)
_STEP, _MIDDLES = SCORES[1] - SCORES[0], (SCORES[1:] + SCORES[:-1]) / 2
_KNOTS = np.arange(0.125, 3.7, 0.25)
_BASIS = np.column_stack(
    [_MIDDLES**0, _MIDDLES, *(np.maximum(s * _MIDDLES[:, None] - _KNOTS, 0) for s in (-1, 1))]
)
_PENALISED = np.array([np.arange(_BASIS.shape[1]) == 1, np.arange(_BASIS.shape[1]) > 1])
_STEPS = 12  # Of Fisher scoring, each with a step of the two lambdas.
_LAMBDAS = 1.0, 1e6  # Their range. At the least, the slope of log Q' changes by about 1 at a knot.
_OUTLYING = 12.0  # The deviance from which a cell is kept as seen. One in 2,000 has more by chance.
_MOST_RATIO = 5.0  # Of a spacing to its mean, in one step. An exponential exceeds it once in 150.
# Past the data log Q' rises at least as a t law's of 10 degrees of freedom does: at the rate z / 6,
# up to z = 3. A sample that happens to end sharply must not make a value just beyond it impossible.
_TAIL_RISE = np.where(abs(_MIDDLES) < 3, _MIDDLES**2 / 12, abs(_MIDDLES) / 2 - 0.75)
_MOST_LOG_SLOPE = 25.0  # It keeps an extrapolated tail finite in float32.


def extended(x: FloatArray, nodes: FloatArray, values: FloatArray) -> FloatArray:
    """Linear interpolation, which goes on beyond the nodes with its last slopes."""
    xp = namespace(x, nodes, values)
    first = (values[1] - values[0]) / (nodes[1] - nodes[0])
    last = (values[-1] - values[-2]) / (nodes[-1] - nodes[-2])
    beyond = first * xp.minimum(x - nodes[0], 0) + last * xp.maximum(x - nodes[-1], 0)
    return xp.interp(x, nodes, values) + beyond


class Law(NamedTuple):
    """A continuous distribution, by its quantiles at the normal `SCORES`, which increase."""

    quantiles: FloatArray

    @property
    def _nodes(self) -> np.ndarray:
        return SCORES.astype(self.quantiles.dtype)

    def quantile(self, z: FloatArray) -> FloatArray:
        return extended(z, self._nodes, self.quantiles)

    def score(self, errors: FloatArray) -> FloatArray:
        """The inverse of `quantile`."""
        return extended(errors, self.quantiles, self._nodes)

    def slope(self, z: FloatArray) -> FloatArray:
        """The derivative of `quantile`."""
        xp = namespace(self, z)
        cell = xp.clip(xp.searchsorted(self._nodes, constant(z)) - 1, 0, len(SCORES) - 2)
        return xp.diff(self.quantiles)[cell] / _STEP

    @staticmethod
    def of_table(quantiles: FloatArray) -> "Law":
        """From quantiles that rounding may have tied."""
        xp, eps = namespace(quantiles), np.finfo(quantiles.dtype).eps
        middle = len(SCORES) // 2
        least = 4 * eps * (xp.abs(quantiles[1:]) + xp.abs(quantiles[:-1])) + eps**2
        added = xp.pad(xp.maximum(least - xp.diff(quantiles), 0).cumsum(), (1, 0))
        return Law(quantiles + constant(added - added[middle]))


class _Cells(NamedTuple):
    """The sorted errors between each two `SCORES`: their slope in z, and how many they are."""

    slope: FloatArray
    rows: FloatArray

    def trust(self, log_slope: FloatArray) -> FloatArray:
        """1 for a cell that agrees with the spline, falling to 0 as its deviance grows."""
        xp = namespace(self)
        logs = xp.clip(xp.log(self.slope) - log_slope, -_MOST_LOG_SLOPE, _MOST_LOG_SLOPE)
        deviance = 2 * self.rows * (xp.expm1(logs) - logs)
        return 1 / (1 + xp.minimum(deviance / _OUTLYING, 100) ** 4)


class _Spline(NamedTuple):
    coefficients: FloatArray
    lambdas: FloatArray


def _weighted_fit(weight: FloatArray, response: FloatArray, lambdas: FloatArray) -> _Spline:
    """Penalised least squares, and a step of the lambdas by Fellner and Schall's rule."""
    xp, dtype = namespace(weight, response), response.dtype
    basis, penalised = _BASIS.astype(dtype), _PENALISED.astype(dtype)
    penalty, weighted = matmul(lambdas, penalised), basis.T * weight[None]
    inverse = xp.linalg.inv(matmul(weighted, basis) + xp.diag(penalty + np.finfo(dtype).eps ** 0.5))
    coefficients = matmul(inverse, matmul(weighted, response))
    edf = matmul(penalised, 1 - penalty * inverse.diagonal())
    squares = matmul(penalised, coefficients**2) + np.finfo(dtype).eps ** 2
    return _Spline(coefficients, xp.clip(edf / squares, *_LAMBDAS))


def _scoring_step(cells: _Cells, now: _Spline) -> _Spline:
    xp, fitted = namespace(cells), matmul(_BASIS.astype(cells.slope.dtype), now.coefficients)
    logs = xp.minimum(xp.log(cells.slope) - fitted, np.log(_MOST_RATIO).item())
    weight = constant(cells.rows * cells.trust(fitted))
    return _weighted_fit(weight, fitted + xp.expm1(logs), now.lambdas)


def fit_law(errors: FloatArray, weight: FloatArray, rows: FloatArray) -> Law:
    """The law of a new error, from weighted ones that tell as much as `rows` independent ones."""
    xp, dtype, used = namespace(errors, weight), errors.dtype, weight > 0
    eps, nodes = np.finfo(dtype).eps, SCORES.astype(dtype)
    order = xp.argsort(xp.where(used, constant(errors), np.inf))
    own, last = weight[order], used.sum() - 1
    # Blom's plotting positions, (k - 3/8) / (n + 1/4).
    extra = (weight**2).sum() / weight.sum() / 8
    z = normal_quantile(
        xp.clip((own.cumsum() - own / 2 + extra) / (own.sum() + 2 * extra), eps, 1 - eps)
    )
    z, ordered = (xp.where(own > 0, values, values[last]) for values in (z, errors[order]))
    # The most extreme row at each end may be wild, and is left out if there are others.
    spare = (last > 5).astype(last.dtype)
    edges = xp.clip(nodes, *constant((z[spare], z[last - spare])))
    seen, widths = xp.interp(edges, z, ordered), xp.diff(edges)
    count = rows * xp.diff(normal_cdf(edges))
    unit = xp.diff(xp.interp(np.array([-1, 1], dtype), z, ordered))[0] / 2 + eps
    slope = xp.diff(seen) / (unit * xp.maximum(widths, eps))
    cells = _Cells(xp.where(widths > 0, xp.maximum(slope, eps**0.5), 1), count)

    fixed = constant(cells)
    start = _weighted_fit(fixed.rows, xp.clip(xp.log(fixed.slope), -3, 3), xp.full(2, 30, dtype))
    spline = repeat(xp, _STEPS - 1, lambda now: _scoring_step(fixed, now), start)
    # One more step from the solution has the derivatives of the estimating equations.
    fitted = matmul(_BASIS.astype(dtype), _scoring_step(cells, spline).coefficients)
    middles = _MIDDLES.astype(dtype)
    inside = xp.clip(middles, edges[0], edges[-1])
    rise = _TAIL_RISE.astype(dtype)
    fitted = xp.maximum(fitted, xp.interp(inside, middles, fitted - rise) + rise)
    fitted = xp.clip(fitted, np.log(eps).item() / 2, _MOST_LOG_SLOPE)
    kept = (1 - constant(cells.trust(fitted))) * widths
    rises = unit * (xp.exp(fitted) * (_STEP.item() - kept) + cells.slope * kept)

    # The sum runs outward from the median, so that a far tail costs the middle no digits.
    middle = len(rises) // 2
    below, above = -rises[:middle][::-1].cumsum()[::-1], rises[middle:].cumsum()
    table = xp.concatenate([below, xp.pad(above, (1, 0))])
    # Its level is that of the seen quantiles, each weighted by its precision.
    precision = constant(
        (edges == nodes) * normal_density(nodes) / xp.gradient(table / unit + eps**0.5 * nodes) ** 2
    ) + eps**2 * (nodes == 0)
    table += (precision * (seen - table)).sum() / precision.sum()
    # As in Student's t, a law that is itself uncertain reaches further.
    return Law.of_table(
        extended(nodes * (1 + (1 + nodes**2) / (4 * xp.maximum(rows, 8))), nodes, table)
    )
