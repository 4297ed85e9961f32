"""Expected shortfall from expectiles (Taylor 2008)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from jqr.additive.penalized.engine import Penalized
from jqr.additive.prediction import predict
from jqr.additive.task import Task
from jqr.core import checks
from jqr.core.dispatch import is_traced
from jqr.terms.base import Covariates

_ROUNDS = 3  # Refits in the search for each level, after which it hardly moves.
_NEAR_HALF = 0.15  # Within this distance of level 0.5, mu - e is too small to give its own shape.
_MOST_EXTREME = 1e-6  # The levels stay this far inside (0, 1).
_TINY = 1e-300  # Keeps 0/0 out of a fit without residuals.


def _level_of(residual: np.ndarray, alpha: float, weight: np.ndarray) -> float:
    """The level whose expectile of the residuals is their alpha-quantile."""
    beyond = residual - np.quantile(residual, alpha, weights=weight, method="inverted_cdf")
    level = weight @ np.maximum(-beyond, 0) / (weight @ abs(beyond) + _TINY)
    return np.clip(level, _MOST_EXTREME, 1 - _MOST_EXTREME)


def expected_shortfall(
    task: Task, alpha: ArrayLike, new: Sequence[Covariates] | None
) -> np.ndarray:
    """E[Y | Y < e] = e - E(e - Y)+ / alpha, for the expectile e that has a share alpha below it.

    With the mean mu, E(e - Y)+ = tau (mu - e) / (1 - 2 tau). That is 0/0 at level 0.5, so near it
    the shape of mu - e comes from a level further out, and its size from the residuals.
    """
    if task.loss.power != 2 or is_traced(task, alpha):
        raise ValueError('Expected shortfall needs loss="expectile", outside any JAX transform.')
    alpha = checks.require("alpha", alpha, lambda a: (a > 0) & (a < 1), "strictly between 0 and 1")
    shares = np.asarray(alpha).ravel()
    y, weight = task.response()
    used, weight = weight > 0, weight[weight > 0]
    task = replace(task, valid=np.array(True))

    def refit(tau: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals, and the expectiles at the rows asked for, with their own lambdas."""
        other = task.with_batch(tau)
        theta = Penalized().solve(other).theta
        fitted = np.asarray(predict(other, theta))
        asked = fitted if new is None else np.asarray(predict(other, theta, new))
        return (y - fitted)[:, used], asked

    centred, mu = refit(np.array([0.5]))
    residual = np.repeat(centred, len(shares), 0)
    for _ in range(_ROUNDS):
        pairs = zip(residual, shares, strict=True)
        tau = np.array([_level_of(own, share, weight) for own, share in pairs])
        residual, e = refit(tau)
    further, outer = refit(np.where(abs(tau - 0.5) < _NEAR_HALF, 0.5 - _NEAR_HALF, tau))
    size = np.maximum(-residual, 0) @ weight / ((further - centred) @ weight + _TINY)
    return (e - (size / shares)[:, None] * (mu - outer)).reshape(*alpha.shape, e.shape[-1])
