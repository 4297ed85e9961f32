"""The engine for componentwise boosting."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self, override

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jqr.additive.assembly import JoinCoordinates
from jqr.additive.boosting import descent
from jqr.additive.boosting.descent import Booster, BoostingState
from jqr.additive.boosting.driver import MAX_STEPS, BoostingDriver, BoostingRecord, check_steps
from jqr.additive.boosting.path import Path
from jqr.additive.engine import Engine, Solution, Uncertainty, sample_covariance
from jqr.additive.ranks import row_ranks
from jqr.additive.task import Task, Terms, read_single_task
from jqr.core import checks
from jqr.core.arrays import without_derivatives
from jqr.core.dispatch import FloatArray, IntArray, namespace
from jqr.core.losses import loss_named
from jqr.io import documents
from jqr.io.documents import Document

_SAVED_OPTIONS = "steps", "rate", "df", "split", "folds", "offset", "scaled"  # Keys of a file.
_RESAMPLES = 50  # They give a standard error to about 10%.
_EXTRA_STEPS = 20  # Added to each resample's, so that a fit of no steps still has an error.
_MOST_LINEAR_COORDINATES = 2  # An unpenalised term up to this size is less flexible than a spline.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Boosting(Engine):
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
        groups: Labels of shape (rows,), or in `jqr.fit` a column, whose rows are to share a fold.
            By default, the fit's `cluster`.
        offset: The constant to start from; by default the level's own.
        scaled: Divide the gradient by the loss's curvature, so that `rate` has no units.

    References:
        Buehlmann and Hothorn (2007), Boosting algorithms: regularization, prediction and model
        fitting.
        Fenske, Kneib and Hothorn (2011), Identifying risk factors for severe childhood malnutrition
        by boosting additive quantile regression.

    Example:
        >>> import jqr
        >>> line = [jqr.terms.linear(range(5))]
        >>> fit = jqr.additive_expectile(line, [1, 3, 5, 7, 9], 0.5, method=jqr.Boosting(200))
        >>> fit.coefficients.round(6)
        array([1., 2.])
    """

    name: ClassVar[str] = "boosting"
    details_name: ClassVar[str] = "path"

    steps: int | None = jax.tree.static(default=None)
    rate: float = jax.tree.static(default=0.1)
    df: float | None = jax.tree.static(default=None)
    split: bool | None = jax.tree.static(default=None)
    folds: int = jax.tree.static(default=5)
    groups: ArrayLike | None = None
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

    def stepper(
        self,
        terms: Terms,
        y: ArrayLike,
        tau: ArrayLike,
        *,
        loss: str = "quantile",
        weights: ArrayLike | None = None,
    ) -> "Stepper":
        """Boosting as the pure functions `init` and `step`, for a JAX pipeline.

        Args:
            terms, y, weights: As for `additive_quantile`.
            tau: One level.
            loss: "quantile" or "expectile".

        Returns:
            A `Stepper`, which is a pytree of JAX arrays.
        """
        task = read_single_task(loss_named(loss), terms, y, tau, weights)
        driver = self._driver(jax.tree.map(jnp.asarray, task))
        return Stepper(driver.task, driver.booster().with_df(driver.initial_df()[0]))

    def _driver(self, task: Task) -> BoostingDriver:
        has_linear_terms = any(
            not place.penalties and 0 < len(place.coordinates) <= _MOST_LINEAR_COORDINATES
            for place in task.structure.places
        )
        split = has_linear_terms if self.split is None else self.split
        return BoostingDriver(task, self.rate, self.df, split, self.offset, self.scaled)

    @override
    def with_columns(self, labels: Callable[[ArrayLike], ArrayLike]) -> Self:
        return self if self.groups is None else replace(self, groups=labels(self.groups))

    @override
    def prepare(self, task: Task) -> Task:
        """Given steps or lambdas, or an unscaled gradient, ask for boosting as it is published."""
        has_lambdas = task.lambdas is not None and task.lambdas.size
        automatic = self.steps is None and self.scaled and not has_lambdas
        return task.with_pooled(adapts=True) if automatic else task

    @override
    def solve(self, task: Task) -> Solution:
        task = without_derivatives(task, "Boosting")
        driver = self._driver(task)
        if self.steps is not None:
            return driver.fit(driver.initial_df(), self.steps)
        units = task.cluster if self.groups is None else task.cluster_codes(self.groups, "groups")
        units = row_ranks(task.structure, task.problem) if units is None else units
        return driver.cross_validated(units % self.folds, self.folds)

    @override
    def covariance(self, task: Task, solution: Solution, cluster: IntArray | None) -> Uncertainty:
        """A Bayesian bootstrap. Resamples take twice the steps, to show the bias of stopping."""
        units, record = (
            row_ranks(task.structure, task.problem) if cluster is None else cluster,
            solution.details,
        )
        weights = np.random.default_rng(0).exponential(size=(len(units), _RESAMPLES))
        weights = namespace(units).asarray(weights)[units].T
        fits = self._driver(task).resampled(record.df, 2 * record.steps + _EXTRA_STEPS, weights)
        errors = fits.theta - solution.theta[:, None]
        if task.pooled is not None and cluster is None:  # Resampled rows hide serial dependence.
            errors *= (
                task.pooled.design_effect[task.structure.term_of_coordinate][None, None] ** 0.5
            )
        return sample_covariance(task, errors)

    @override
    def details[R](
        self, task: Task, solution: Solution, finish: Callable[[Solution], R]
    ) -> Path[R]:
        return Path(self._driver(task), solution.details, finish)

    @override
    def summary_columns(self, task: Task, solution: Solution) -> dict[str, list[FloatArray]]:
        path = self.details(task, solution, lambda solution: solution)
        return {"importance": list(path.importance().values())}

    @override
    def report(self, task: Task, solution: Solution) -> None:
        if not np.all(solution.converged):
            checks.warn(
                f"The held-out risk still fell after {MAX_STEPS:,} steps. Raise df or rate."
            )

    def _learners(self, task: Task) -> list[Document]:
        layout, names = self._driver(task).layout()
        return [
            {"term": int(at), "name": name} for at, name in zip(layout.term, names, strict=True)
        ]

    @override
    def to_document(self, task: Task, solution: Solution) -> Document:
        """The groups are not kept: only the choice of the steps needed them."""
        record = solution.details
        return {
            "options": {key: getattr(self, key) for key in _SAVED_OPTIONS},
            "learners": self._learners(task),
            "selected": record.learner,
            "df": record.df,
            "steps": record.steps,
            "risk": record.risk,
            "lambdas": record.lambdas,
            "held_out": record.held_out,
        }

    @classmethod
    @override
    def from_document(
        cls, document: Document, task: Task, join: JoinCoordinates
    ) -> tuple[Self, BoostingRecord]:
        engine, fits = (
            cls(**{key: document["options"][key] for key in _SAVED_OPTIONS}),
            len(task.tau),
        )
        # The present number of each saved learner. The last entry keeps -1 as it is.
        present, count = engine._learners(task), len(document["learners"])
        number = np.array([*map(present.index, document["learners"]), -1], np.int32)
        selected = documents.indices(document, "selected", fits, None, within=range(-1, count))
        lambdas = np.full((fits, len(present)), np.nan)
        lambdas[:, number[:-1]] = documents.array(document, "lambdas", fits, count)
        return engine, BoostingRecord(
            df=documents.array(document, "df", fits),
            steps=documents.indices(document, "steps", fits, within=range(MAX_STEPS + 1)),
            risk=documents.array(document, "risk", fits, selected.shape[1] + 1),
            learner=number[selected],
            lambdas=lambdas,
            held_out=documents.optional_array(document, "held_out"),
        )


class Stepper(NamedTuple):
    """Boosting at one level as pure functions, from `Boosting.stepper`.

    Example:
        >>> import jqr
        >>> stepper = jqr.Boosting().stepper([jqr.terms.linear(range(5))], [1, 3, 5, 7, 9], 0.5)
        >>> print(stepper.coefficients(stepper.init()))
        [5. 0.]
    """

    task: Task
    booster: Booster

    def init(self) -> BoostingState:
        """The constant fit that boosting starts from. States are in standard units."""
        return _init(self.booster, self.task.tau[0], self.task.problem.weight)

    def step(self, state: BoostingState) -> BoostingState:
        """The state after one more step."""
        return _step(self.booster, self.task.tau[0], self.task.problem.weight, state)

    def coefficients(self, state: BoostingState) -> FloatArray:
        """A state's coefficients in the caller's units, laid out as `AdditiveFit.coefficients`."""
        return self.task.coefficients(state.theta)


_init, _step = jax.jit(descent.init), jax.jit(descent.step)
