"""Split conformal calibration of an additive quantile fit."""

from collections.abc import Sequence

import numpy as np

from jqr.additive.prediction import NewRows
from jqr.additive.result import AdditiveFit
from jqr.core import checks
from jqr.core.conformal import conformal_score
from jqr.terms.base import Covariates


def _row_scales(fit: AdditiveFit, new: Sequence[Covariates] | None, marginal: bool) -> np.ndarray:
    """Those of the pooled model, or 1 if the fit has none."""
    task, rows = fit.task, NewRows.read(fit.task, new, marginal=marginal)
    if task.pooled is None:
        return np.ones(1)
    return np.asarray(task.pooled.scale_at(rows.design(task))[: len(rows.missing)] * task.y_unit)


def offsets(fit: AdditiveFit, y: np.ndarray, new: Sequence[Covariates] | None) -> np.ndarray:
    """What each level needs added, in scales, by the held-out rows' responses and covariates."""
    if not fit.task.loss.kinked:
        raise ValueError(
            'calibrated is for loss="quantile": an expectile promises no share of rows.'
        )
    scores = ((y - fit.predict(new)) / _row_scales(fit, new, False)).reshape(fit.tau.size, -1)
    checks.complete_rows(np.isnan(scores).all(0), np.ones(len(y)))
    pairs = zip(np.sort(scores), np.ravel(fit.tau), strict=True)
    return np.reshape([conformal_score(own, tau) for own, tau in pairs], fit.tau.shape)


def predict(
    fit: AdditiveFit,
    offsets: np.ndarray,
    rearrange: bool,
    marginal: bool,
    new: Sequence[Covariates] | None,
) -> np.ndarray:
    """The calibrated curves. Where two would cross, the outer one moves, and both still hold."""
    curves = fit.predict(new, marginal=marginal) + offsets[..., None] * _row_scales(
        fit, new, marginal
    )
    if not rearrange:
        return curves
    tau, flat = np.ravel(fit.tau), curves.reshape(fit.tau.size, -1)
    order = np.argsort(tau)
    middle = min(int((tau < 0.5).sum()), len(tau) - 1)
    flat[order[middle:]] = np.maximum.accumulate(flat[order[middle:]])
    flat[order[middle::-1]] = np.minimum.accumulate(flat[order[middle::-1]])
    return flat.reshape(curves.shape)
