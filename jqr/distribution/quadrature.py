"""Means, expectiles, shortfalls and scores, as integrals of the quantile function over the level.

All share one trapezoid rule in the level's normal score, so they agree with one another.
"""

import numpy as np

from jqr.core.dispatch import FloatArray, namespace
from jqr.core.losses import EXPECTILE, QUANTILE, normal_quantile
from jqr.distribution.model import Conditional

# Beyond the last node lies a probability of 2e-8. A quantile function's jump is placed to within
# 0.005 in the level.
_SCORES = np.linspace(-5.5, 5.5, 441)
_MASS = np.exp(-(_SCORES**2) / 2) / np.exp(-(_SCORES**2) / 2).sum()
_LEVELS = _MASS.cumsum() - _MASS / 2
NODES = len(_SCORES)


def _column(values: np.ndarray, rows: Conditional) -> FloatArray:
    return namespace(rows).asarray(values[:, None], rows.location.dtype)


def _integral(values: FloatArray, rows: Conditional) -> FloatArray:
    return (values * _column(_MASS, rows)).sum(0)


def mean(rows: Conditional) -> FloatArray:
    """(rows,)."""
    return _integral(rows.quantile(_column(_SCORES, rows)), rows)


def expectiles(tau: FloatArray, rows: Conditional) -> FloatArray:
    """At a vector of levels, as (levels, rows)."""
    quantiles, mass = rows.quantile(_column(_SCORES, rows)).T, _column(_MASS, rows).T
    return namespace(quantiles).stack(
        [EXPECTILE.best_constant(quantiles, own, mass) for own in tau]
    )


def shortfalls(alpha: FloatArray, sign: int, rows: Conditional) -> FloatArray:
    """The mean of each lowest share, or for `sign` -1 of each highest, as (shares, rows)."""
    scores = (sign * normal_quantile(own * _column(_LEVELS, rows)) for own in alpha)
    return namespace(rows).stack([_integral(rows.quantile(z), rows) for z in scores])


def crps(rows: Conditional, y: FloatArray) -> FloatArray:
    """Twice the check loss, integrated over the levels (Laio and Tamea 2007). y is (rows,)."""
    residual = y[None] - rows.quantile(_column(_SCORES, rows))
    return 2 * _integral(QUANTILE.value(residual, _column(_LEVELS, rows)), rows)
