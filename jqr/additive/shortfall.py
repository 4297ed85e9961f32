"""Expected shortfall from expectiles."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jqr.additive.penalized.engine import Penalized
from jqr.core import checks
from jqr.core.dispatch import FloatArray, is_traced
from jqr.core.losses import EXPECTILE

if TYPE_CHECKING:
    from jqr.additive.result import AdditiveFit

_ROUNDS = 3
_NEAR_HALF = 0.15
_TINY = 1e-300  # Keeps 0/0 out of a fit without residuals.


def _refit(fit: "AdditiveFit", tau: np.ndarray) -> "AdditiveFit":
    """The same terms at other levels, with their own lambdas."""
    levels = fit.task.precision.cast(tau)
    lambdas = None if fit.task.problem.penalty.diagonals.size else np.zeros((len(tau), 0))
    task = replace(fit.task, tau=levels, lambdas=lambdas)
    request = replace(fit.request, task=task, tau=levels, sound=levels > 0, batch=tau.shape)
    return replace(fit, request=request).with_solution(Penalized().solve(task))


def _level_of(residual: np.ndarray, alpha: float, weight: np.ndarray) -> float:
    """The level whose expectile of the residuals is their alpha-quantile."""
    beyond = residual - np.quantile(residual, alpha, weights=weight, method="inverted_cdf")
    level = weight @ np.maximum(-beyond, 0) / (weight @ abs(beyond) + _TINY)
    return np.clip(level, 1e-6, 1 - 1e-6)


def shortfall(fit: "AdditiveFit", alpha: Any, new: Sequence[Any] | None) -> FloatArray:
    """E[Y | Y < e] = e - E(e - Y)+ / alpha, for the expectile e that has a share alpha below it.

    With the mean mu, E(e - Y)+ = tau (mu - e) / (1 - 2 tau). That is 0/0 at level 0.5, so near it
    the shape of mu - e comes from a level further out, and its size from the residuals.
    """
    if fit.task.loss != EXPECTILE or is_traced(fit, alpha):
        raise ValueError('Expected shortfall needs loss="expectile", outside any JAX transform.')
    alpha = checks.require("alpha", alpha, lambda a: (a > 0) & (a < 1), "strictly between 0 and 1")
    shares = np.asarray(alpha).ravel()
    y, weight = fit.task.response()
    used, weight = weight > 0, weight[weight > 0]

    def at(tau: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals, and the expectiles at the rows asked for."""
        found = _refit(fit, tau)
        residual = y - np.asarray(found.fitted)
        return residual[:, used], np.asarray(found.predict(new, rearrange=False))

    centred, mu = at(np.array([0.5]))
    residual = np.repeat(centred, len(shares), 0)
    for _ in range(_ROUNDS):
        tau = np.array([_level_of(*pair, weight) for pair in zip(residual, shares, strict=True)])
        residual, e = at(tau)
    further, outer = at(np.where(abs(tau - 0.5) < _NEAR_HALF, 0.5 - _NEAR_HALF, tau))
    size = np.maximum(-residual, 0) @ weight / ((further - centred) @ weight + _TINY)
    return (e - (size / shares)[:, None] * (mu - outer)).reshape(*alpha.shape, e.shape[-1])
