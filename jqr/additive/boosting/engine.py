"""Componentwise boosting for quantiles and expectiles."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqr.additive.boosting import descent, iteration, learners
from jqr.additive.boosting.descent import Booster, State, Style
from jqr.additive.engine import Solution, Task, sample_covariance
from jqr.additive.task import cluster_codes, one_level
from jqr.core import checks
from jqr.core.arrays import matmul, stacked, without_derivatives
from jqr.core.dispatch import FloatArray, is_traced, namespace
from jqr.core.losses import loss_named
from jqr.core.parallel import each
from jqr.io.model_file import storable
from jqr.linalg.blocks import Blocks

if TYPE_CHECKING:
    from jqr.additive.boosting.path import Path
    from jqr.additive.result import AdditiveFit

MAX_STEPS = 100_000
_RESAMPLES = 50


@storable
class Record(NamedTuple):
    """What a boosted solution keeps of its run."""

    df: FloatArray
    steps: FloatArray
    risk: FloatArray
    learner: FloatArray
    lambdas: FloatArray
    held_out: FloatArray | None


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Boosting:
    """At each step, fit every term to the negative gradient, and add a little of the best.

    `lambdas`, if the fit is given any, are those of the learners, and take the place of `df`.

    Args:
        steps: The smoothing parameter. By default it is chosen by cross-validation.
        rate: The share of the best fit that is added.
        df: Each learner's degrees of freedom, counting its constant. By default 4, or 2 with
            `split`; cross-validation doubles that for as long as the risk is slow to turn.
        split: Let the linear and nonlinear parts of a smooth term compete separately. By default
            this is done if the model has linear terms, which could not otherwise compete fairly.
        folds: For cross-validation. They are stratified by y, so they need no seed.
        groups: Labels, or in `jqr.fit` a column, whose rows are to share a fold.
        offset: The constant to start from; by default the level's own.
        scaled: Divide the gradient by the loss's curvature, so that `rate` has no units.
    """

    steps: int | None = jax.tree.static(default=None)
    rate: float = jax.tree.static(default=0.1)
    df: float | None = jax.tree.static(default=None)
    split: bool | None = jax.tree.static(default=None)
    folds: int = jax.tree.static(default=5)
    groups: Any = None
    offset: float | None = jax.tree.static(default=None)
    scaled: bool = jax.tree.static(default=True)

    def __post_init__(self) -> None:
        checks.whole("folds", self.folds, 2)
        checks.require("rate", self.rate, lambda r: (r > 0) & (r <= 1), "above 0 and at most 1")
        if self.df is not None:
            rule = "above 1, since it counts the constant"
            checks.require("df", self.df, lambda df: (df > 1) & (df < np.inf), rule)
        if self.steps is not None:
            check_steps(self.steps)

    def stored(self) -> "Boosting":
        return replace(self, groups=None)  # Only the choice of the steps needed them.

    def splits(self, task: Task) -> bool:
        small = (not place.penalties and 0 < len(place.free) < 3 for place in task.structure.places)
        return any(small) if self.split is None else self.split

    def booster(self, task: Task) -> tuple[Booster, Style]:
        if task.width is not None:
            raise ValueError("Boosting smooths by its number of steps, so it takes no smoothing.")
        cast, plan = task.precision.cast, learners.plan(task.structure, self.splits(task))[0]
        in_units_of_y = not self.scaled and task.loss.kinked
        booster = Booster(
            problem=task.problem,
            plan=plan,
            learners=learners.build(task.problem, plan),
            rate=cast(self.rate / task.y_scale.unit if in_units_of_y else self.rate),
            offset=None if self.offset is None else cast(task.y_scale.apply(self.offset)),
            lambdas=_given(task, plan),
        )
        return booster, Style(task.loss, self.scaled)

    def first_df(self, task: Task) -> FloatArray:
        return task.precision.xp.full_like(task.tau, self.df or (2 if self.splits(task) else 4))

    def stepper(
        self, terms: Any, y: Any, tau: Any, *, loss: str = "quantile", weights: Any = None
    ) -> "Stepper":
        """The pure functions `init` and `step` at one level, for a JAX pipeline."""
        task = jax.tree.map(jnp.asarray, one_level(loss_named(loss), terms, y, tau, weights))
        booster, style = self.booster(task)
        return Stepper(task, booster.tuned(self.first_df(task)[0])[0], style)

    def solve(self, task: Task) -> Solution:
        task = without_derivatives(task, "Boosting")
        booster, style = self.booster(task)
        df = self.first_df(task)
        if self.steps is not None:
            return rerun(task, booster, style, df, self.steps)
        units = ranks(task) if self.groups is None else cluster_codes(task, self.groups, "groups")
        search = partial(
            each, iteration.cross_validate, (booster, units % self.folds), (task.tau, df)
        )
        found = search(style=style, room=MAX_STEPS, folds=self.folds, climb=self.df is None)
        solution = rerun(task, booster, style, found.df, found.steps)
        held_out = task.precision.xp.where(found.risk < np.inf, found.risk, np.nan)
        if not is_traced(held_out):
            held_out = held_out[:, : np.isfinite(held_out).sum(1).max()]
        record = solution.details._replace(held_out=held_out)
        return solution._replace(converged=solution.converged & found.turned, details=record)

    def resample(
        self, task: Task, df: FloatArray, steps: FloatArray, weights: FloatArray, most: int
    ) -> Any:
        """`iteration.resample` at each level for each row of `weights`: (levels, resamples, ...)."""
        booster, style = self.booster(task)
        xp = task.precision.xp
        weights = task.precision.cast(weights) * task.problem.weight[None]
        found = []
        for member in zip(task.tau, df, steps, strict=True):
            members = (*(xp.full(len(weights), value) for value in member), weights)
            found.append(each(iteration.resample, (booster, np.int32(most)), members, style=style))
        return stacked(found)

    def covariance(self, task: Task, solution: Solution, cluster: FloatArray | None) -> Blocks:
        """A Bayesian bootstrap. Resamples run twice as long, to show the bias of stopping early."""
        unit, record = ranks(task) if cluster is None else cluster, solution.details
        weights = np.random.default_rng(0).exponential(size=(len(unit), _RESAMPLES))
        weights = namespace(unit).asarray(weights)[unit].T
        thetas, _ = self.resample(task, record.df, 2 * record.steps + 20, weights, MAX_STEPS)
        return sample_covariance(task, thetas - solution.theta[:, None])

    def details(self, fit: "AdditiveFit") -> "Path":
        from jqr.additive.boosting.path import Path

        return Path(fit, self)

    def report(self, task: Task, solution: Solution) -> None:
        if not np.all(solution.converged):
            checks.warn(
                f"The held-out risk still fell after {MAX_STEPS:,} steps. Raise df or rate."
            )


def _given(task: Task, plan: learners.Plan) -> FloatArray:
    """The lambdas of the learners' least squares, where the caller fixed them."""
    xp, owned = task.precision.xp, [task.structure.places[at].penalties for at in plan.term]
    if task.lambdas is None or not task.lambdas.size:
        return xp.full(len(owned), np.nan, task.precision.dtype)
    varied = not is_traced(task.lambdas) and np.ptp(np.asarray(task.lambdas), axis=0).any()
    if varied or sum(map(len, owned)) != task.lambdas.shape[1] or max(map(len, owned)) > 1:
        raise ValueError(
            "Boosting takes lambdas that are the same at every level, and one to a learner. "
            "Set df instead."
        )
    lambdas = xp.append(task.lambdas[0] * task.lambda_unit / task.weight_unit, np.nan)
    return task.precision.cast(lambdas[np.array([own.start if own else -1 for own in owned])])


def check_steps(steps: int) -> None:
    checks.whole("steps", steps, 0)
    if steps > MAX_STEPS:
        raise ValueError(f"steps is {steps:,}, and the limit is {MAX_STEPS:,}. Raise df or rate.")


def ranks(task: Task) -> FloatArray:
    """Each row's place in an order by y, which owes nothing to the order of the caller's rows."""
    design, _, y, weight = task.problem
    mixture = design.times(task.precision.cast(np.cos(np.arange(design.shape.size))))
    xp = task.precision.xp
    return xp.argsort(xp.lexsort((mixture, y, weight == 0))).astype(np.int32)


def rerun(task: Task, booster: Booster, style: Style, df: FloatArray, steps: Any) -> Solution:
    xp, longest = task.precision.xp, MAX_STEPS if is_traced(steps) else int(np.max(steps))
    steps = xp.broadcast_to(steps, df.shape).astype(np.int32)
    room = MAX_STEPS if xp is np else max(longest, 1)  # On NumPy data, one compilation serves all.
    trail = each(iteration.run, (booster,), (task.tau, df, steps), style=style, room=room)
    # A learner's degrees of freedom are booked to its first coordinate.
    heads = np.concatenate([own[:, 0] for own in booster.plan.batches + booster.plan.diagonal])
    booked = heads[:, None] == np.arange(trail.theta.shape[1])[None]
    freedom = matmul(trail.edf, booked.astype(df.dtype))
    risk, chosen = trail.risk[:, : longest + 1], trail.learner[:, :longest]
    return Solution(
        theta=trail.theta,
        lambdas=xp.full((len(df), len(task.problem.penalty.diagonals)), np.nan, df.dtype),
        width=0 * df,
        freedom=freedom,
        dropped=freedom < 0,
        converged=xp.isfinite(trail.theta).all(1),
        details=Record(df, steps, risk, chosen, trail.lambdas, None),
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stepper:
    """A run's state is in standard units; `coefficients` puts it in the caller's."""

    task: Task
    booster: Booster
    style: Style = jax.tree.static()

    def init(self) -> State:
        return descent.init(self.booster, self.task.tau[0], self.task.problem.weight, self.style)

    def step(self, state: State) -> State:
        return _step(self.booster, self.task.tau[0], self.task.problem.weight, state, self.style)

    def coefficients(self, state: State) -> Array:
        return self.task.coefficients(state.theta)


_step = partial(jax.jit, static_argnums=4)(descent.step)
