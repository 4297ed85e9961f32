"""Expected shortfall from expectiles."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jqr import checks
from jqr.additive.penalised import Penalized
from jqr.arrays import AnyArray, is_traced

if TYPE_CHECKING:
    from jqr.additive.result import AdditiveFit

_ROUNDS = 3
_NEAR_HALF = 0.15


def shortfall(fit: "AdditiveFit", alpha: Any, new: Sequence[Any] | None) -> AnyArray:
    """E[Y | Y < e] = e - E(e - Y)+ / alpha, for the expectile e that has a share alpha below it.

    With the mean mu, E(e - Y)+ = tau (mu - e) / (1 - 2 tau). That is 0/0 at level 0.5, so near it
    the shape of mu - e comes from a level further out, and its size from the residuals.
    """
    if fit.task.loss != "expectile" or is_traced(fit, alpha):
        raise ValueError(
            'Expected shortfall needs a fit with loss="expectile", outside any JAX transform.'
        )
    alpha = np.asarray(
        checks.require("alpha", alpha, lambda a: (a > 0) & (a < 1), "strictly between 0 and 1")
    )
    task, shares = fit.task, alpha.ravel()
    y, weight = task.response()
    used = weight > 0

    def at(tau: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals, and the expectiles at the rows asked for."""
        levels = task.precision.cast(tau)
        other = replace(
            task,
            tau=levels,
            lambdas=None if task.problem.penalty.diagonals.size else np.zeros((len(tau), 0)),
        )
        request = replace(fit.request, task=other, tau=levels, sound=levels > 0, batch=tau.shape)
        found = replace(fit, request=request).with_solution(Penalized().solve(other))
        return (y - np.asarray(found.fitted))[:, used], np.asarray(
            found.predict(new, rearrange=False)
        )

    def mean(values: np.ndarray) -> np.ndarray:
        return np.average(values, axis=1, weights=weight[used])[:, None]

    centred, mu = at(np.array([0.5]))
    residual = np.repeat(centred, len(shares), 0)
    for _ in range(_ROUNDS):  # The level whose expectile of the residuals is their quantile.
        pairs = zip(residual, shares, strict=True)
        beyond = residual - [
            [np.quantile(r, a, weights=weight[used], method="inverted_cdf")] for r, a in pairs
        ]
        tau = np.clip(mean(np.maximum(-beyond, 0)) / (mean(abs(beyond)) + 1e-300), 1e-6, 1 - 1e-6)[
            :, 0
        ]
        residual, e = at(tau)
    further, outer = at(np.where(abs(tau - 0.5) < _NEAR_HALF, 0.5 - _NEAR_HALF, tau))
    size = mean(np.maximum(-residual, 0)) / (mean(further - centred) + 1e-300)
    return (e - size * (mu - outer) / shares[:, None]).reshape(*alpha.shape, -1)
