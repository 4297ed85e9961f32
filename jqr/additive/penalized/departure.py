"""The automatic fit of each level: the pooled model's curve, plus a departure from it.

The departure has the model's terms, and is fitted to the pooled model's leave-one-out errors. All
of each term is penalised, with lambdas of greatest marginal likelihood, so a level departs from
the pooled curve only on evidence. It minimises the caller's own loss, unweighted by the scales, so
that it also mends a pooled model that is not additive. An outer level has few rows to show a
departure, and starts from that of an anchor level further in.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jqr.additive.engine import Solution
from jqr.additive.newton.solver import NewtonFit
from jqr.additive.penalized import criteria
from jqr.additive.pooled.errors import LevelLoss, best_width
from jqr.additive.pooled.model import DepartureChoices, PooledModel, Predictor
from jqr.additive.pooled.regression import Regressor, Request
from jqr.additive.problem import Problem
from jqr.additive.task import Task
from jqr.core.arrays import constant, matmul, pick, stacked
from jqr.core.dispatch import BoolArray, FloatArray, is_traced, namespace
from jqr.core.losses import Loss
from jqr.core.parallel import each

# The loss is smoothed as for a fit of this many degrees of freedom. Where the pooled model is wrong
# its errors are too wide, so more smoothing costs accuracy; see experiments/additive_curves.py.
_WIDTH_EDF = 0.5
# The anchors of quantiles and of expectiles, which both have about a tenth of the rows beyond them.
_ANCHOR, _SMOOTH_ANCHOR = 0.1, 0.04
_OUTER = 0.7  # A level starts from its anchor if it has under this share of the anchor's tail.


class Departures(NamedTuple):
    """The `details` of an automatic fit. Each array has a first axis over the fits."""

    fitted: Predictor
    start: FloatArray  # What each level took from its anchor, in the coordinates.

    @property
    def choices(self) -> DepartureChoices:
        return DepartureChoices(self.fitted.lambdas, self.start)


class _Solved(NamedTuple):
    request: Request  # With the lambdas that were used.
    theta: FloatArray
    aliased: BoolArray

    @staticmethod
    def of(requests: Request, fits: NewtonFit) -> "_Solved":
        settings = requests.settings._replace(lambdas=fits.lambdas)
        return _Solved(requests._replace(settings=settings), fits.theta, fits.aliased)


@partial(jax.jit, static_argnames=("loss",))
def _differentiable(problem: Problem, fit: _Solved, *, loss: Loss) -> Array:
    (y, settings), theta, aliased = fit
    return criteria.differentiable(problem._replace(y=y), settings, theta, aliased, loss)


def _with_derivatives(regressor: Regressor, fits: _Solved, loss: Loss) -> FloatArray:
    if namespace(fits) is np:
        return fits.theta
    return each(_differentiable, (regressor.problem,), fits, loss=loss)


@dataclass(frozen=True)
class _Levels:
    """What the levels of one task share."""

    task: Task
    model: PooledModel

    @cached_property
    def problem(self) -> Problem:
        return self.model.latent(self.task.problem).standardised(self.model.scale)

    @cached_property
    def location(self) -> FloatArray:
        """Its coordinates, as a function of the data at the pooled model's choices."""
        model, loss, own = self.model, self.task.loss, self.model.location
        regressor = model.regressor(self.task.structure, self.problem, ridge=False)
        options = self.problem.y, model.location_tau, model.location_width
        request = regressor.request(*options, start=own.theta, lambdas=own.lambdas, rough=False)
        fits = pick(_Solved(request, own.theta, model.aliased), None)
        if self.task.departures is not None:  # The data may have moved since the choices were made.
            fits = _Solved.of(
                fits.request, constant(regressor).fit_all(constant(fits.request), loss)
            )
        return _with_derivatives(regressor, fits, loss)[0]

    @cached_property
    def regressor(self) -> Regressor:
        return self.model.departure_regressor(self.task.structure, self.problem, self.task.loss)

    def losses(self, tau: FloatArray, width: FloatArray | None = None) -> LevelLoss:
        errors = self.model.errors
        width = constant(best_width(errors, tau, _WIDTH_EDF)) if width is None else width
        return LevelLoss.of(errors, self.task.loss, tau, width)

    def requests(
        self, levels: LevelLoss, start: FloatArray, lambdas: FloatArray | None, *, rough: bool
    ) -> Request:
        """For what each level's coordinates lack, once they are at `start`."""
        model, design, loss = self.model, self.problem.design, self.task.loss
        errors, weight = self.problem.y + model.leave_one_out, self.regressor.problem.weight
        # Dependence reaches a level's score only as far as that goes with the location's.
        correlations = model.errors.correlations(
            loss, levels, model.location_tau, model.location_width
        )
        # A density is hard to estimate from few rows, so a quantile takes the pooled model's.
        dispersions = (weight**2).sum() / weight.sum() * levels.variance / levels.curvature
        dispersions = dispersions if loss.kinked else np.nan * dispersions
        requests = []
        for at in range(len(levels.tau)):
            level, effect = (
                pick(levels, at),
                1 + (self.regressor.design_effect - 1) * correlations[at],
            )
            request = self.regressor._replace(design_effect=effect).request(
                errors - design.times(start[at]),
                level.tau,
                level.width,
                lambdas=None if lambdas is None else lambdas[at],
                dispersion=dispersions[at],
                rough=rough,
            )
            requests.append(request)
        return stacked(requests)

    def pooled(self, levels: LevelLoss) -> FloatArray:
        """The coordinates of each level's curve in the pooled model."""
        return self.location[None] + levels.centre[:, None] * self.model.additive_scale[None]

    def from_anchors(self) -> FloatArray:
        """The departure of each outer level's anchor, and zero for the others."""
        xp, tau = self.task.precision.xp, constant(self.task.tau)
        anchor = _ANCHOR if self.task.loss.kinked else _SMOOTH_ANCHOR
        is_outer = xp.stack([tau < _OUTER * anchor, 1 - tau < _OUTER * anchor], 1)
        needed = np.arange(2) if is_traced(is_outer) else np.flatnonzero(is_outer.any(0))
        if not len(needed):
            return xp.zeros((len(tau), len(self.model.aliased)), tau.dtype)
        levels = xp.asarray([anchor, 1 - anchor], tau.dtype)[needed]
        anchors = self.losses(levels)
        requests = constant(self.requests(anchors, self.pooled(anchors), None, rough=True))
        departures = constant(self.regressor).fit_all(requests, self.task.loss).theta
        return matmul(is_outer[:, needed].astype(tau.dtype), departures)

    def plain_lambdas(
        self, levels: LevelLoss, departure: FloatArray, typical: FloatArray
    ) -> FloatArray:
        """Those that give a plain fit about the same smoothness. The two priors' variances add."""
        model, loss = self.model, self.task.loss
        errors = model.errors.quantiles - model.errors.statistic(loss, model.location_tau[None])
        curvature = model.errors.mean(
            loss.curvature(errors, model.location_tau, model.location_width)
        )
        pooled = model.location.lambdas[None] * levels.curvature[:, None] / curvature
        lambdas = typical**loss.power / (1 / pooled + 1 / departure)
        return constant(lambdas[:, : len(self.task.problem.penalty.diagonals)])


def solve(task: Task, model: PooledModel) -> Solution:
    """Each level's fit. If the task has the departures' choices, nothing is chosen."""
    shared, given = _Levels(task, model), task.departures
    typical = constant(model.typical_scale(task.problem))
    levels = shared.losses(task.tau, None if task.width is None else task.width / typical)
    borrowed = shared.from_anchors() if given is None else given.start
    start = shared.pooled(levels) + borrowed
    requests = shared.requests(levels, start, None if given is None else given.lambdas, rough=False)
    fits = constant(shared.regressor).fit_all(constant(requests), task.loss)
    theta = start + _with_derivatives(shared.regressor, _Solved.of(requests, fits), task.loss)
    return Solution(
        theta=theta,
        lambdas=shared.plain_lambdas(levels, fits.lambdas, typical),
        width=task.loss.kinked * levels.width * typical,
        edf=1 - (1 - model.location.edf[None]) * (1 - fits.edf),
        aliased=fits.aliased,
        converged=fits.converged & namespace(theta).isfinite(theta).all(1),
        details=Departures(Predictor.of(fits), borrowed),
    )
