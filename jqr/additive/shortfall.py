"""Expected shortfall: the mean of the lowest share alpha of the response.

It is q - E (q - Y)+ / alpha for the alpha-quantile q, also where Y has atoms. An error in q changes
that only to second order (Barendse 2020, Efficiently weighted estimation of tail and interquantile
expectations).
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from jqr.additive.penalized.engine import Penalized
from jqr.additive.prediction import NewRows, Predictions
from jqr.additive.task import Task
from jqr.core import checks
from jqr.core.dispatch import is_traced
from jqr.core.losses import EXPECTILE, QUANTILE
from jqr.terms.base import Covariates

_LEAST_RATIO = 0.1  # Of a row's distance below its quantile to the mean distance, in scales.


def expected_shortfall(
    task: Task, alpha: ArrayLike, new: Sequence[Covariates] | None
) -> np.ndarray:
    """The terms' automatic quantile fit, less a positive multiple of each row's scale."""
    if task.loss.power != 2 or is_traced(task, alpha):
        raise ValueError('Expected shortfall needs loss="expectile", outside any JAX transform.')
    alpha = checks.shares("alpha", alpha)
    shares, engine = np.asarray(alpha).ravel(), Penalized()
    task = replace(task, loss=QUANTILE, pooled=None, valid=np.array(True)).with_batch(shares)
    task = engine.prepare(task)
    theta = engine.solve(task).theta
    model = task.pooled or task.with_pooled(adapts=False).pooled
    assert model is not None
    rows = NewRows.read(task, new)
    design, own = rows.design(task), Predictions.of(task, theta, NewRows.read(task, None))
    problem, unit, count = task.problem, np.asarray(task.y_unit), len(rows.missing)
    quantiles = np.asarray(Predictions.of(task, theta, rows).curves)
    y, _ = task.response()
    below = np.pad(
        np.nan_to_num(np.asarray(own.curves) - y[None]) / unit,
        ((0, 0), (0, len(problem.y) - len(y))),
    )
    # A row that has been spread over an atom has no error of its own to leave out.
    left_out = 0 if task.pooled is None else np.where(below == 0, 0, model.leave_one_out[None])
    distances = np.maximum(below / model.scale[None] - left_out, 0) / shares[:, None]
    regressor = model.regressor(task.structure, problem, ridge=True)
    gaps = []
    for distance in distances:
        fit = regressor.fit(regressor.mean_request(task.precision.cast(distance)), EXPECTILE)
        least = _LEAST_RATIO * problem.mean(distance)
        gaps.append(np.maximum(design.times(fit.theta), least) * model.scale_at(design))
    found = quantiles - unit * np.array(gaps)[:, :count]
    if model.atoms is not None and model.atoms.is_least:
        found = np.maximum(found, np.asarray(model.atoms.in_units(task.y_scale).value[0]))
    # A wider tail has no lower mean. Lowering the narrower one keeps it beyond its quantile.
    order = np.argsort(-shares)
    found[order] = np.minimum.accumulate(found[order])
    return found.reshape(*alpha.shape, count)
