"""The default engine: the minimiser of the loss plus penalties."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jqr.additive.assembly import JoinCoordinates
from jqr.additive.engine import (
    Duals,
    Engine,
    Solution,
    Uncertainty,
    warn_unconverged,
)
from jqr.additive.lambdas import Lambdas
from jqr.additive.newton import solver
from jqr.additive.newton.marginal_likelihood import FitSettings
from jqr.additive.penalized import criteria, departure, derivatives, exact, uncertainty
from jqr.additive.pooled.saving import coordinates, predictor_from_document, predictor_to_document
from jqr.additive.problem import Problem
from jqr.additive.task import Task
from jqr.core import checks
from jqr.core.arrays import constant
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, is_traced
from jqr.core.losses import Loss
from jqr.core.parallel import each
from jqr.io import documents
from jqr.io.documents import Document

CRITERIA = ("calibrated", "schall", *criteria.SCORES)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Penalized(Engine):
    """Minimise the loss plus penalties.

    A smooth loss is minimised by Newton's method, and the exact check loss by an interior-point
    method. Intervals come from a sandwich covariance.

    Args:
        criterion: How to choose lambdas that are not given. "calibrated" is a marginal likelihood
            whose scale is set so that outer levels are not overfitted, and the most accurate.
            "reml", "gcv" and "loo" are minimised by L-BFGS, through the fit's implicit
            derivatives. "schall" is the plain mixed-model iteration.
        lambdas: (..., penalties). As for `additive_quantile`.
        smoothing: As for `additive_quantile`.

    References:
        Wood and Fasiolo (2017), A generalized Fellner-Schall method for smoothing parameter
        optimization.
        Fasiolo, Wood, Zaffran, Nedellec and Goude (2021), Fast calibrated additive quantile
        regression.

    Example:
        >>> import jqr
        >>> line, exact = [jqr.terms.linear(range(5))], jqr.Penalized(smoothing=0)
        >>> jqr.additive_quantile(line, [1, 3, 99, 7, 9], 0.5, method=exact).coefficients.round(9)
        array([1., 2.])
    """

    name: ClassVar[str] = "penalized"

    criterion: str = jax.tree.static(default="calibrated")
    lambdas: ArrayLike | None = None
    smoothing: ArrayLike | None = None

    def __post_init__(self) -> None:
        checks.one_of("criterion", self.criterion, CRITERIA)

    @override
    def given_arguments(self) -> dict[str, ArrayLike | None]:
        return {"lambdas": self.lambdas, "smoothing": self.smoothing}

    @override
    def prepare(self, task: Task) -> Task:
        pools = task.is_automatic and self.criterion == "calibrated"
        return task.with_pooled(adapts=True) if pools else task

    @override
    def solve(self, task: Task) -> Solution:
        if task.pooled is not None:
            return departure.solve(task, task.pooled)
        xp, problem, loss = task.precision.xp, task.problem, task.loss
        settings, is_exact = FitSettings(task.tau, task.lambdas, task.width), _is_exact(task)
        if not is_traced(is_exact) and not np.any(is_exact):
            return self._solve_smooth(problem, settings, loss)
        if task.lambdas is None:  # The lambdas are chosen on the best smoothed loss.
            pilot = self._solve_smooth(*constant((problem, settings._replace(width=None))), loss)
            settings = settings._replace(lambdas=pilot.lambdas)
        unsmoothed = settings._replace(width=None)
        exact_fits = each(_solve_exact, (problem,), unsmoothed, differentiable=xp is jnp)
        if not is_traced(is_exact) and np.all(is_exact):
            return exact_fits
        settings = settings._replace(width=xp.where(is_exact, 1, task.width))
        smooth_fits = self._solve_smooth(problem, settings, loss)

        def select(if_exact: FloatArray, if_smooth: FloatArray) -> FloatArray:
            flags = xp.reshape(is_exact, (-1,) + (1,) * (if_exact.ndim - 1))
            return xp.where(flags, if_exact, if_smooth)

        return jax.tree.map(select, exact_fits._replace(details=None), smooth_fits)

    def _solve_smooth(self, problem: Problem, settings: FitSettings, loss: Loss) -> Solution:
        return each(
            _solve_smooth,
            (problem,),
            settings,
            loss=loss,
            criterion=self.criterion if settings.lambdas is None else "calibrated",
            differentiable=isinstance(problem.y, jax.Array),
        )

    @override
    def covariance(self, task: Task, solution: Solution, cluster: IntArray | None) -> Uncertainty:
        if task.pooled is None:
            return uncertainty.of_level(task, solution, cluster)
        return uncertainty.of_automatic(task, task.pooled, solution, cluster)

    @override
    def reported_lambdas(
        self, task: Task, solution: Solution, values: FloatArray
    ) -> FloatArray | Lambdas:
        if task.pooled is None:
            return values
        choices = solution.details.choices
        batched = jax.tree.map(lambda own: own.reshape(*values.shape[:-1], own.shape[-1]), choices)
        return Lambdas(values, batched, task)

    @override
    def certificate(self, task: Task, solution: Solution) -> Duals | None:
        duals = solution.details
        if duals is None or task.pooled is not None:
            return None
        return Duals(task.batched(duals.multipliers[:, : task.rows]), task.batched(duals.gap))

    @override
    def details[R](
        self, task: Task, solution: Solution, finish: Callable[[Solution], R]
    ) -> Duals | None:
        return self.certificate(task, solution)

    @override
    def report(self, task: Task, solution: Solution) -> None:
        warn_unconverged(solution, "Try float64 data, larger lambdas or more smoothing.")

    @override
    def to_document(self, task: Task, solution: Solution) -> Document:
        given = self.given_arguments()
        options = {key: None if own is None else np.asarray(own) for key, own in given.items()}
        duals, certificate, departures = solution.details, None, None
        if task.pooled is not None:
            fitted, start = solution.details
            departures = predictor_to_document(task.structure, fitted) | {
                "start": task.structure.split(start)
            }
        elif duals is not None:
            certificate = {"multipliers": duals.multipliers[:, : task.rows], "gap": duals.gap}
        return {
            "options": {"criterion": self.criterion, **options},
            "certificate": certificate,
            "departures": departures,
        }

    @classmethod
    @override
    def from_document(
        cls, document: Document, task: Task, join: JoinCoordinates
    ) -> tuple[Self, Duals | departure.Departures | None]:
        options, certificate, fits = document["options"], document["certificate"], len(task.tau)
        given = (documents.optional_array(options, key) for key in ("lambdas", "smoothing"))
        engine = cls(options["criterion"], *given)
        if task.pooled is not None:
            saved = document["departures"]
            fitted = predictor_from_document(saved, task.structure, join, fits)
            return engine, departure.Departures(fitted, join(coordinates(saved, "start", fits)))
        if certificate is None:
            return engine, None
        multipliers = documents.array(certificate, "multipliers", fits, task.rows)
        return engine, Duals(multipliers, documents.array(certificate, "gap", fits))


def _is_exact(task: Task) -> BoolArray:
    """Whether each fit is of the check loss without smoothing."""
    if task.width is None:
        return np.full(task.tau.shape, task.loss.kinked and task.lambdas is not None)
    return task.width == 0


@partial(jax.jit, static_argnames=("loss", "criterion", "differentiable"))
def _solve_smooth(
    problem: Problem, settings: FitSettings, *, loss: Loss, criterion: str, differentiable: bool
) -> Solution:
    fixed, asked = lax.stop_gradient((problem, settings))
    found = solver.solve(fixed, asked, loss=loss, calibrated=criterion not in ("schall", "reml"))
    if criterion in criteria.SCORES:
        asked = FitSettings(asked.tau, found.lambdas, found.width)
        lambdas = criteria.minimise(fixed, asked, loss=loss, criterion=criterion)
        found = solver.solve(fixed, asked._replace(lambdas=lambdas), loss=loss)
    theta = found.theta
    if differentiable:
        lambdas = found.lambdas if settings.lambdas is None else settings.lambdas
        width = found.width if settings.width is None else settings.width
        complete = FitSettings(settings.tau, lambdas, width)
        theta = criteria.differentiable(problem, complete, theta, found.aliased, loss)
    return Solution(theta, found.lambdas, found.width, found.edf, found.aliased, found.converged)


@partial(jax.jit, static_argnames=("differentiable",))
def _solve_exact(problem: Problem, settings: FitSettings, *, differentiable: bool) -> Solution:
    tau, lambdas = jnp.asarray(settings.tau), jnp.asarray(settings.lambdas)
    found, curvature = exact.solve(*lax.stop_gradient((problem, tau, lambdas)))
    if not differentiable:
        return found
    solved_residual = lax.stop_gradient(problem.residual(found.theta))
    multipliers = tau - lax.stop_gradient(tau) + found.details.multipliers
    inputs = problem, lambdas, (multipliers, curvature, solved_residual)
    theta = derivatives.attach(_linearised_score, inputs, (found.theta, found.aliased, curvature))
    return found._replace(theta=theta)


def _linearised_score(
    residual: Array, multipliers: Array, curvature: Array, solved_residual: Array
) -> Array:
    """The check loss's subgradient near a solution.

    Interpolated rows are equality constraints, imposed by a quadratic penalty of large `curvature`.
    """
    return multipliers + curvature * (residual - solved_residual)
