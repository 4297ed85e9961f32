"""Boosting each fit of a task: to a given number of steps, by cross-validation, or resampled."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jqr.additive.boosting import iteration, learners
from jqr.additive.boosting.descent import Booster
from jqr.additive.boosting.iteration import BoostingSettings, ResampledFit, Stage
from jqr.additive.boosting.learners import LearnerLayout
from jqr.additive.engine import Solution
from jqr.additive.pooled.model import PooledModel
from jqr.additive.problem import Problem
from jqr.additive.task import Task
from jqr.core import checks
from jqr.core.arrays import concatenated, matmul, pick, stacked
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, is_traced, namespace
from jqr.core.losses import QUANTILE, Loss
from jqr.core.parallel import each

# A quantile depends only on the side on which a y lies. So one that is further from its location
# than this many scales counts as that far, unless a level is further out than half of that.
_FAR_ERROR = 30
_FAR_RESIDUAL = 5  # In ranges between the outer deciles of y: 13 standard deviations, if normal.
MAX_STEPS = 100_000  # Traced loops keep a history of this length.
# A step takes about a nanosecond for each number in the booster, and a fixed time that is worth
# the second figure. A stage then lasts a few tenths of a second, after which Ctrl-C has stopped it.
_STAGE_NUMBERS, _STEP_OVERHEAD = 400_000_000, 10_000
_STAGE_STEPS = 8192  # The most in one stage, so that stages share one compilation.
_NO_LIMIT = 2**30  # Steps in the one stage of a traced loop.
# The default df is mboost's. With separate linear parts it is that of a line, to match them.
_DEFAULT_DF, _DEFAULT_SPLIT_DF = 4, 2


class BoostingRecord(NamedTuple):
    """The `details` of a boosted solution. Every array has a first axis over the fits.

    Attributes:
        df: The learners' degrees of freedom.
        steps: The number of steps.
        risk: (fits, most steps + 1). The training risk, ending in NaN.
        learner: (fits, most steps). Each step's choice, ending in -1.
        lambdas: (fits, learners).
        held_out: (fits, steps tried + 1). The held-out risk, if it was cross-validated.
    """

    df: FloatArray
    steps: IntArray
    risk: FloatArray
    learner: IntArray
    lambdas: FloatArray
    held_out: FloatArray | None


def check_steps(steps: int) -> None:
    checks.whole("steps", steps, 0)
    if steps > MAX_STEPS:
        raise ValueError(f"steps is {steps:,}, and the limit is {MAX_STEPS:,}. Raise df or rate.")


@dataclass(frozen=True)
class BoostingDriver:
    """A task, with the options of `Boosting` that define a step."""

    task: Task
    rate: float
    df: float | None
    split: bool
    offset: float | None
    scaled: bool

    def layout(self) -> tuple[LearnerLayout, list[str]]:
        """The learners and their names."""
        return learners.lay_out(self.task.structure, self.split)

    def initial_df(self) -> FloatArray:
        """The learners' degrees of freedom in each fit, before cross-validation raises them."""
        default = _DEFAULT_SPLIT_DF if self.split else _DEFAULT_DF
        return self.task.precision.xp.full_like(self.task.tau, self.df or default)

    def booster(self) -> Booster:
        task, cast = self.task, self.task.precision.cast
        if task.width is not None:
            raise ValueError("Boosting smooths by its number of steps, so it takes no smoothing.")
        layout, _ = self.layout()
        # Unless it is scaled, the gradient has the units of y to the power of the loss, less one.
        rate = self.rate if self.scaled else self.rate / task.y_scale.unit ** (2 - task.loss.power)
        offset = None if self.offset is None else task.y_scale.apply(np.array(self.offset))
        problem, scale, precision = task.problem, None, task.problem.weight
        if task.pooled is not None:
            problem = task.pooled.latent(problem)
            problem = _winsorised(problem, task.pooled, task.tau) if task.loss.kinked else problem
            scale = task.pooled.scale / task.pooled.typical_scale(problem)
            precision = problem.weight / scale**2
        return Booster(
            problem=problem,
            scale=scale,
            largest_residual=_largest_residual(problem, task.loss),
            layout=layout,
            learners=learners.build(problem._replace(weight=precision), layout),
            rate=cast(rate),
            offset=None if offset is None else cast(offset),
            lambdas=_given_lambdas(task, layout),
            loss=task.loss,
            scaled=self.scaled,
        )

    def fit(self, df: FloatArray, steps: IntArray | int) -> Solution:
        """Each fit after its number of steps."""
        return self._fit(self.booster(), df, steps)

    def _fit(self, booster: Booster, df: FloatArray, steps: IntArray | int) -> Solution:
        xp, longest = self.task.precision.xp, MAX_STEPS if is_traced(steps) else int(np.max(steps))
        settings = BoostingSettings(
            self.task.tau, df, xp.broadcast_to(steps, df.shape).astype("i4")
        )
        first = each(iteration.start_fit, (booster,), settings.tau)
        capacity = max(longest, 1) if is_traced(booster, settings, first) else _STAGE_STEPS
        fits, (risk, learner) = _in_stages(
            iteration.continue_fit, (booster,), settings, first, capacity=capacity
        )
        # A learner's degrees of freedom are all put on its first coordinate.
        batches = booster.layout.dense_batches + booster.layout.diagonal_batches
        firsts = np.concatenate([coordinates[:, 0] for coordinates in batches])
        is_first = firsts[:, None] == np.arange(fits.state.theta.shape[1])[None]
        risk = xp.concatenate([first.state.risk[:, None], risk[:, :longest]], 1)
        learner = learner[:, :longest]
        return Solution.of(self.task, fits.state.theta)._replace(
            edf=matmul(fits.edf, is_first.astype(df.dtype)),
            details=BoostingRecord(df, settings.steps, risk, learner, fits.lambdas, None),
        )

    def cross_validated(self, fold: IntArray, folds: int) -> Solution:
        """Each fit at the step of least held-out risk. `fold` is below `folds` in every row."""
        booster, df = self.booster(), self.initial_df()
        shared, tau = (booster, fold), self.task.tau
        first = each(iteration.start_cross_validation, shared, (tau, df), folds=folds)
        xp, traced = self.task.precision.xp, is_traced(shared, tau, first)
        search, (risks,) = _in_stages(
            iteration.continue_cross_validation,
            shared,
            tau,
            first,
            copies=folds,
            capacity=2 * MAX_STEPS if traced else _STAGE_STEPS,  # Earlier tries are far shorter.
            max_steps=MAX_STEPS,
            double_df=self.df is None,
        )
        chosen = search.best
        solution = self._fit(booster, chosen.df, chosen.steps)
        step = xp.arange(MAX_STEPS if traced else int(chosen.done.max()), dtype=xp.int32)[None]
        place = xp.minimum(chosen.start[:, None] + step, risks.shape[1] - 1)
        risks = xp.where(step < chosen.done[:, None], xp.take_along_axis(risks, place, 1), np.nan)
        held_out = xp.concatenate([first.best.risk[:, None], risks], 1)
        record = solution.details._replace(held_out=held_out)
        return solution._replace(converged=solution.converged & chosen.turned, details=record)

    def resampled(
        self,
        df: FloatArray,
        steps: IntArray,
        weights: FloatArray | BoolArray,
        most_terms: int = MAX_STEPS,
    ) -> ResampledFit:
        """Each fit with each row of `weights` times its own, on axes (fit, resample)."""
        task, booster = self.task, self.booster()
        weights = task.precision.cast(weights) * task.problem.weight[None]
        found = []
        for tau, own_df, own_steps in zip(task.tau, df, steps, strict=True):
            shared = booster, np.int32(most_terms), BoostingSettings(tau, own_df, own_steps)
            first = each(iteration.start_resample, shared, weights)
            end, _ = _in_stages(iteration.continue_resample, shared, weights, first)
            found.append(ResampledFit(end.state.theta, end.selected))
        return stacked(found)


def _in_stages(
    advance: Callable[..., Stage],
    shared: tuple[object, ...],
    batch: object,
    state: object,
    copies: int = 1,
    **fixed: Any,
) -> tuple[Any, tuple[FloatArray, ...]]:
    """The last states and whole histories of a batch of loops, each on `copies` of the data."""
    numbers = copies * (_STEP_OVERHEAD + sum(map(np.size, jax.tree.leaves(shared))))
    traced, histories = is_traced(shared, batch, state), []
    allowed = _NO_LIMIT if traced else min(1 + _STAGE_NUMBERS // numbers, _STAGE_STEPS)
    while True:
        stage = each(advance, (*shared, np.int32(allowed)), (batch, state), **fixed)
        state = stage.state
        histories.append(pick(stage.history, np.s_[:, :allowed]))
        if traced or not stage.unfinished.any():
            return state, concatenated(histories, 1)


def _winsorised(problem: Problem, model: PooledModel, tau: FloatArray) -> Problem:
    """With each y kept near enough to its location that it cannot swamp the held-out risk."""
    furthest = namespace(problem).abs(model.errors.statistic(QUANTILE, tau)).max()
    location = problem.design.times(model.location.theta)
    reach = namespace(problem).maximum(_FAR_ERROR, 2 * furthest) * model.scale
    return problem._replace(
        y=namespace(problem).clip(problem.y, location - reach, location + reach)
    )


def _largest_residual(problem: Problem, loss: Loss) -> FloatArray | None:
    """The most that a residual counts for in a quantile's step, so that no wild y sets it."""
    if not loss.kinked:
        return None
    low, high = (loss.best_constant(problem.y, level, problem.weight) for level in (0.1, 0.9))
    return namespace(problem).where(high > low, _FAR_RESIDUAL * (high - low), np.inf)


def _given_lambdas(task: Task, layout: LearnerLayout) -> FloatArray:
    """The lambda of each learner's least squares where the caller fixed it, and else NaN."""
    xp, owned = task.precision.xp, [task.structure.places[term].penalties for term in layout.term]
    if task.lambdas is None or not task.lambdas.size:
        return xp.full(len(owned), np.nan, task.precision.dtype)
    varies = not is_traced(task.lambdas) and np.ptp(np.asarray(task.lambdas), axis=0).any()
    if varies or sum(map(len, owned)) != task.lambdas.shape[1] or max(map(len, owned)) > 1:
        raise ValueError(
            "Boosting takes lambdas that are the same at every level, and one to a learner. "
            "Set df instead."
        )
    lambdas = xp.append(task.lambdas[0] * task.lambda_unit / task.weight_unit, np.nan)
    return task.precision.cast(lambdas[np.array([own.start if own else -1 for own in owned])])
