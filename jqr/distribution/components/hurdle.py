"""Atoms at the ends of the response's range, such as a zero or a cap, as a two-part model.

The probability of the least value is a probit regression. So is that of the greatest among the
other rows. The location, the scale and the shape then describe only the rows between the two.

References:
    Cragg (1971), Some statistical models for limited dependent variables.
"""

from typing import NamedTuple

import numpy as np

from jqr.additive.pooled.atoms import find_atoms
from jqr.additive.pooled.model import Predictor
from jqr.additive.pooled.regression import Regressor, Request
from jqr.additive.pooled.roles import FEW_FOR_SPREAD
from jqr.core.arrays import constant
from jqr.core.control import scan, update_if
from jqr.core.dispatch import BoolArray, FloatArray, namespace
from jqr.core.losses import QUANTILE, normal_cdf, normal_quantile
from jqr.distribution.components.derivatives import with_derivatives

# The variance of y - Phi(eta) over its derivative, p (1 - p) / phi(eta), is near this for any p.
# Unequal weights multiply it by their own weighted mean.
_DISPERSION = 0.55
_PRIOR_ROWS = 0.25  # As many rows of the other kind are added to a region that has none.


class Ends(NamedTuple):
    """The least and the greatest value, (2,), each infinite if it is no atom."""

    values: FloatArray

    @staticmethod
    def of(y: FloatArray, weight: FloatArray) -> "Ends":
        xp, atoms, used = namespace(y, weight), find_atoms(y, weight), weight > 0
        least = xp.where(atoms.is_least, xp.where(used, y, np.inf).min(), -np.inf)
        greatest = xp.where(atoms.is_greatest, xp.where(used, y, -np.inf).max(), np.inf)
        return Ends(xp.stack([least, greatest]))

    @property
    def exist(self) -> BoolArray:
        return namespace(self).isfinite(self.values)

    def between(self, y: FloatArray, weight: FloatArray) -> FloatArray:
        """The weights of the rows on neither atom; or of all, if no row is."""
        inner = namespace(self, y).where((self.values[0] < y) & (y < self.values[1]), weight, 0)
        return namespace(inner).where(inner.any(), inner, weight)


class Hurdle(NamedTuple):
    """The ends, and their probit predictors on a first axis."""

    ends: Ends
    predictor: Predictor


class EndMasses(NamedTuple):
    """The probabilities of the least value, of the greatest, and of those between, by row."""

    least: FloatArray
    greatest: FloatArray
    between: FloatArray

    @staticmethod
    def of(ends: Ends, probits: FloatArray) -> "EndMasses":
        """From the two predictors, (2, rows), with a first axis of length 1 added."""
        xp, exist = namespace(ends, probits), ends.exist[:, None]
        on, off = xp.where(exist, normal_cdf(probits), 0), xp.where(exist, normal_cdf(-probits), 1)
        between = xp.maximum(off[:1] * off[1:], np.finfo(probits.dtype).tiny ** 0.5)
        return EndMasses(on[:1], off[:1] * on[1:], between)

    def inner_score(self, z: FloatArray) -> FloatArray:
        """A level's normal score among the rows between the ends. On an atom it is infinite."""
        below = (normal_cdf(z) - self.least) / self.between
        above = (normal_cdf(-z) - self.greatest) / self.between
        return self._score(z, below, above)

    def outer_score(self, z: FloatArray) -> FloatArray:
        """The inverse of `inner_score`."""
        below = self.least + self.between * normal_cdf(z)
        return self._score(z, below, self.greatest + self.between * normal_cdf(-z))

    def _score(self, z: FloatArray, below: FloatArray, above: FloatArray) -> FloatArray:
        """From the smaller of the probabilities below and above, which has the more digits."""
        xp = namespace(below)
        smaller, sign = xp.minimum(below, above), xp.where(below < above, 1, -1)
        is_end = smaller <= 0  # A missing value is none, and stays NaN.
        found = xp.where(is_end, -np.inf, normal_quantile(xp.where(is_end, 0.5, smaller)))
        return xp.where((self.least == 0) & (self.greatest == 0), z, sign * found)


def probit_regression(
    regressor: Regressor, y: FloatArray, ends: Ends, is_greatest: BoolArray
) -> tuple[Regressor, Request]:
    """The regression of one end, which solves sum z (on the atom - Phi(z' theta)) = penalty.

    That is the smoothed check loss of a response of 0, if each row's sign says where it is.
    """
    xp, problem = namespace(y, ends), regressor.problem
    weight = xp.where(is_greatest & (y == ends.values[0]), 0, problem.weight)
    weight = xp.where(weight.any(), weight, problem.weight)
    is_on = y == xp.where(is_greatest, ends.values[1], ends.values[0])
    signed = problem._replace(weight=weight).standardised(xp.where(is_on, 1, -1).astype(y.dtype))
    doubt = _PRIOR_ROWS / (weight > 0).sum(dtype=y.dtype)
    share = xp.clip(constant(signed.mean(is_on)), doubt, 1 - doubt)
    start = normal_quantile(share) * (np.arange(len(regressor.aliased)) == 0)
    regressor = regressor._replace(problem=signed).wary(FEW_FOR_SPREAD)
    zeros, dispersion = xp.zeros_like(y), _DISPERSION * constant(signed.mean(weight))
    return regressor, regressor.request(zeros, 1 - doubt, 1, start=start, dispersion=dispersion)


def fit_hurdle(regressor: Regressor, y: FloatArray, ends: Ends) -> Hurdle:
    """An end that is no atom gets a predictor of 0, which is never used."""
    xp = namespace(y, ends)
    zeros = xp.zeros(len(regressor.aliased), y.dtype)
    unused = Predictor(zeros, zeros, xp.ones_like(regressor.design_effect), zeros[0] + 1)

    def fit_end(_: None, end: tuple[BoolArray, BoolArray]) -> tuple[None, Predictor]:
        is_greatest, exists = end
        own, request = probit_regression(regressor, y, ends, is_greatest)
        fit = update_if(
            xp,
            exists,
            lambda _: Predictor.of(constant(own).fit(constant(request), QUANTILE)),
            unused,
        )
        return None, fit._replace(theta=with_derivatives(own, request, fit))

    return Hurdle(ends, scan(xp, fit_end, None, (np.array([False, True]), ends.exist))[1])
