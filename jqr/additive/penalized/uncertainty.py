"""The uncertainty of penalised fits and of posterior means, given the pooled model of the errors.

The pooled model gives each row's scale, the errors' density and their dependence. How the density
of one level, or the variance of its score, varies beyond that is found by one more regression.
"""

from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from jqr.additive.engine import Solution, Uncertainty
from jqr.additive.penalized.sandwich import Ingredients, sandwich
from jqr.additive.pooled.dependence import Grouping, cluster_effects
from jqr.additive.pooled.errors import LevelLoss, best_width
from jqr.additive.pooled.model import PooledModel, Predictor
from jqr.additive.pooled.regression import Regressor
from jqr.additive.pooled.scores import scale_step
from jqr.additive.prediction import linear_predictors
from jqr.additive.problem import Problem
from jqr.additive.task import Task
from jqr.core.arrays import matmul, pick, stacked
from jqr.core.dispatch import FloatArray, IntArray, namespace
from jqr.core.parallel import each
from jqr.linalg.blocks import BlockMatrix

# The data cannot tell a lambda from one that gives its term this many more degrees of freedom, so
# intervals use that one. Even a term that has shrunk to nothing then keeps some uncertainty.
_EDF_IN_DOUBT = 1.0
# Averaging over a posterior smooths the loss too, by this share of the best width. The coverage
# that it gives is measured by `experiments/additive_coverage.py gibbs`.
_POSTERIOR_WIDTH = 0.55
# A level's density is estimated with a kernel as wide as a fit of this many degrees of freedom's
# best smoothing, or the fit's own if it has more.
_DENSITY_EDF = 20
_PRIOR_ROWS = 10  # The pooled model's density counts as this many rows near the curve.
_LEAST_RATIO, _MOST_RATIO = 0.2, 30  # Of a row's density or variance to the mean.


@dataclass(frozen=True)
class ErrorModel:
    """The rows over their scales, and their dependence."""

    task: Task
    model: PooledModel
    cluster: IntArray | None

    @cached_property
    def problem(self) -> Problem:
        return self.model.latent(self.task.problem).standardised(self.model.scale)

    @cached_property
    def errors(self) -> FloatArray:
        location = self.problem.design.times(self.model.location.theta)
        return self.problem.y - location + self.model.leave_one_out

    @cached_property
    def location_errors(self) -> FloatArray:
        """Each row's score for the location, over the mean derivative of that."""
        loss, point = (
            self.task.loss,
            (self.errors, self.model.location_tau, self.model.location_width),
        )
        return loss.score(*point) / self.problem.mean(loss.curvature(*point))

    @cached_property
    def cluster_effect(self) -> FloatArray:
        """The part of each term's design effect that the sandwich over clusters accounts for."""
        if self.cluster is None:
            return namespace(self.problem).ones_like(self.model.design_effect)
        clusters, location = Grouping(self.cluster, self.problem.weight), self.model.location
        fit = self.task.structure, self.task.problem, location.theta, location.edf
        return cluster_effects(clusters, *fit, self.location_errors)

    def regressor(self, problem: Problem, *, ridge: bool) -> Regressor:
        return self.model.regressor(self.task.structure, problem, ridge=ridge)

    def covariances(
        self,
        regressor: Regressor,
        lambdas: FloatArray,
        curvature: FloatArray,
        deviation: FloatArray,
        score: FloatArray,
        noise_share: FloatArray | float = 1,
    ) -> BlockMatrix:
        """The sandwich of each fit, from arrays of (fits, rows) that are not yet weighted.

        Only a share of the scores' variance counts, if the rest is counted elsewhere.
        """
        xp, structure, weight = (
            namespace(self.problem),
            self.task.structure,
            regressor.problem.weight[None],
        )
        curvature, deviation, score = weight * curvature, weight * deviation, weight * score
        # The dispersion is a ratio of sums in the units of y, whatever the rows were divided by.
        unit = regressor.problem.design.dense[:1] ** 2
        dispersion = (unit * deviation**2).sum(1) / (unit * curvature).sum(1)
        serial = xp.maximum(self.model.design_effect / self.cluster_effect, 1)
        root = xp.sqrt(xp.asarray(noise_share, score.dtype)).reshape(-1, 1)
        ones = xp.ones((len(lambdas), 1), score.dtype)
        fits = Ingredients(
            curvature=curvature,
            deviation=root * deviation,
            score=root * score,
            lambdas=lambdas,
            bias=dispersion[:, None] * self.cluster_effect[regressor.term_of_penalty][None],
            aliased=(ones * regressor.aliased[None]) > 0,
            inflation=ones * xp.sqrt(serial)[structure.term_of_coordinate][None],
        )
        return each(sandwich, (regressor.problem, self.cluster), fits)

    def of_predictor(self, regressor: Regressor, fit: Predictor, errors: FloatArray) -> BlockMatrix:
        """The covariance of one of the pooled model's predictors, from its working errors."""
        xp, problem = namespace(errors), regressor.problem
        tiny = np.finfo(errors.dtype).eps ** 2  # For data without noise.
        variance = problem.mean(errors**2) + tiny
        lambdas = _loosened(regressor, pick(fit, None)) * problem.mean(problem.weight) * variance
        ones = xp.ones_like(errors)[None]
        return self.covariances(
            regressor, lambdas / (fit.dispersion + tiny), ones, ones * variance**0.5, errors[None]
        )

    def relative_means(self, values: FloatArray) -> FloatArray:
        """The conditional mean of each fit's positive values over their mean, as (fits, rows)."""
        xp, regressor = namespace(values), self.regressor(self.task.problem, ridge=True)
        means = self.problem.mean(values)[:, None]
        ratios = xp.minimum(
            xp.where(means > 0, values / xp.where(means > 0, means, 1), 1), _MOST_RATIO
        )
        fits = regressor.fit_all(
            stacked([regressor.mean_request(own) for own in ratios]), self.task.loss
        )
        fitted = linear_predictors(regressor.problem.design, fits.theta)
        return xp.maximum(fitted / self.problem.mean(fitted)[:, None], _LEAST_RATIO)

    def level_rows(
        self, levels: LevelLoss, theta: FloatArray, edf: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Each row's expected curvature, its score's standard deviation, and that score."""
        xp, loss, law = namespace(theta), self.task.loss, self.model.errors
        residual = (self.problem.y + self.model.leave_one_out)[None]
        residual = residual - linear_predictors(self.problem.design, theta)
        tau, ones = levels.tau[:, None], xp.ones_like(residual)
        score = loss.score(residual, tau, levels.width[:, None] + np.finfo(tau.dtype).eps)
        if not loss.kinked:
            variance = self.problem.mean(score**2)[:, None] * self.relative_means(score**2)
            curvature = self.problem.mean(loss.curvature(residual, tau))[:, None]
            return curvature * ones, xp.sqrt(variance), score
        width = best_width(law, levels.tau, xp.maximum(edf, _DENSITY_EDF))[:, None]
        kernel = loss.curvature(residual, tau, width)
        expected = law.mean(
            loss.curvature(law.quantiles[None] - levels.centre[:, None], tau, width)
        )
        # A fit draws about `edf` rows to itself, so only the others tell of the density.
        near = law.rows * expected * width[:, 0] * (2 * np.pi) ** 0.5
        trust = near / (near + _PRIOR_ROWS + 2 * edf)
        density = levels.curvature * (1 + trust * (self.problem.mean(kernel) / expected - 1))
        return (
            density[:, None] * self.relative_means(kernel),
            xp.sqrt(levels.variance)[:, None] * ones,
            score,
        )

    def few_rows(self, levels: LevelLoss) -> FloatArray:
        """The factor of Student's t for a variance that rests on the few rows beyond a curve."""
        below = self.model.errors.cdf(levels.centre)
        return (1 + 1 / (0.5 + self.model.errors.rows * below * (1 - below))) ** 2


def _loosened(regressor: Regressor, fits: Predictor) -> FloatArray:
    """Each fit's lambdas, lowered by as much as they are in doubt."""
    xp, diagonals = namespace(fits), regressor.problem.penalty.diagonals
    total = matmul(fits.lambdas, diagonals)
    edf = fits.lambdas * matmul(fits.edf / xp.where(total > 0, total, np.inf), diagonals.T)
    edf = xp.maximum(edf, np.finfo(edf.dtype).eps ** 2)
    return fits.lambdas * edf / (edf + _EDF_IN_DOUBT)


def _scaled(matrices: BlockMatrix, factors: FloatArray) -> BlockMatrix:
    return jax.tree.map(lambda part: part * factors.reshape(-1, *[1] * (part.ndim - 1)), matrices)


def of_automatic(
    task: Task, model: PooledModel, solution: Solution, cluster: IntArray | None
) -> Uncertainty:
    """The errors of the location, of the scale and of each level's departure.

    A level's score is the pooled model's plus independent noise, and only that noise is counted
    again for the departure (Hausman 1978).
    """
    xp, context = task.precision.xp, ErrorModel(task, model, cluster)
    problem, departure = context.problem, solution.details.fitted
    width = solution.width / model.typical_scale(problem)
    levels = LevelLoss.of(model.errors, task.loss, task.tau, width)
    scale_errors = scale_step(context.errors, problem.weight, first=xp.asarray(False))
    location = context.of_predictor(
        context.regressor(problem, ridge=False), model.location, context.location_errors
    )
    log_scale = context.of_predictor(
        context.regressor(task.problem, ridge=True), model.log_scale, scale_errors
    )

    pooled = problem.mean(context.location_errors**2) + levels.centre**2 * problem.mean(
        scale_errors**2
    )
    share = xp.maximum(1 - pooled * levels.curvature**2 / levels.variance, 0)
    # Most of a departure's error is in the errors' quantile, which the scale multiplies.
    regressor = model.departure_regressor(task.structure, problem, task.loss)
    regressor = regressor._replace(problem=task.problem._replace(penalty=regressor.problem.penalty))
    lambdas = _loosened(regressor, departure) * model.typical_scale(problem) ** 2
    rows = context.level_rows(levels, solution.theta, departure.edf.sum(1))
    own = _scaled(context.covariances(regressor, lambdas, *rows, share), context.few_rows(levels))
    relative = own.plus(_scaled(log_scale, levels.centre**2))
    return Uncertainty(_scaled(location, xp.ones_like(task.tau)), model, relative)


def of_level(
    task: Task, solution: Solution, cluster: IntArray | None, *, posterior_mean: bool = False
) -> Uncertainty:
    """The error of fits that were each made alone, at the solution's lambdas."""
    xp, model = task.precision.xp, task.pooled or task.with_pooled(adapts=False).pooled
    assert model is not None
    context = ErrorModel(task, model, cluster)
    problem, typical, edf = context.problem, model.typical_scale(task.problem), solution.edf.sum(1)
    width = (
        _POSTERIOR_WIDTH * best_width(model.errors, task.tau, edf)
        if posterior_mean
        else solution.width / typical
    )
    levels = LevelLoss.of(model.errors, task.loss, task.tau, width)
    # Unless the fit had these scales, its loss is the standardised one times a power of them.
    factor = (typical if task.pooled else model.scale) ** task.loss.power
    regressor = context.regressor(problem._replace(weight=problem.weight * factor), ridge=False)
    spare = len(regressor.design_effect) - solution.lambdas.shape[1]
    lambdas, theta, centre = (
        xp.pad(solution.lambdas, ((0, 0), (0, spare)), constant_values=1),
        solution.theta,
        None,
    )
    if model.atoms is not None and task.pooled is None:
        # A fit on an atom hides how near it is to the next, which that of the spread rows shows.
        wide = LevelLoss.of(
            model.errors, task.loss, task.tau, best_width(model.errors, task.tau, edf)
        )
        tiny = np.finfo(lambdas.dtype).tiny ** 0.5
        requests = [
            regressor.request(
                problem.y,
                wide.tau[at],
                wide.width[at],
                start=own,
                first_width=1,
                lambdas=lambdas[at] + tiny,
            )
            for at, own in enumerate(theta)
        ]
        refitted = regressor.fit_all(stacked(requests), task.loss).theta
        theta = centre = xp.where(model.atoms.exist, refitted, theta)
    covariances = context.covariances(regressor, lambdas, *context.level_rows(levels, theta, edf))
    return Uncertainty(_scaled(covariances, context.few_rows(levels)), model, centre=centre)
