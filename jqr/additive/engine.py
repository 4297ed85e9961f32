"""What an engine must do, and what it hands back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jqr.additive.assembly import JoinCoordinates
from jqr.additive.lambdas import Lambdas
from jqr.additive.pooled.model import PooledModel
from jqr.additive.task import Task
from jqr.core import checks, text
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, namespace
from jqr.core.parallel import each
from jqr.io.documents import Document
from jqr.linalg.blocks import BlockMatrix
from jqr.linalg.design import DesignShape


class Solution(NamedTuple):
    """The fits of a task, in standard units. Inside a solver it holds one, without the first axis.

    Attributes:
        theta: (fits, coordinates). The fitted values are the design times theta.
        lambdas: (fits, penalties). Those used, or NaN if the engine has none.
        width: (fits,). The smoothing of the loss, or 0 if it was not smoothed.
        edf: (fits, coordinates). The effective degrees of freedom of each coordinate.
        aliased: (fits, coordinates). Whether each is held at 0, since earlier columns span it.
        converged: (fits,). Whether each fit is what the engine set out to find.
        details: Whatever else the engine's own methods need later, as a pytree of arrays.
    """

    theta: FloatArray
    lambdas: FloatArray
    width: FloatArray
    edf: FloatArray
    aliased: BoolArray
    converged: BoolArray
    details: Any = None

    @staticmethod
    def of(task: Task, theta: FloatArray) -> "Solution":
        """A solution from theta alone. It has converged if finite; its lambdas and edf are NaN."""
        xp, penalties = namespace(theta), len(task.problem.penalty.diagonals)
        return Solution(
            theta=theta,
            lambdas=xp.full((len(theta), penalties), np.nan, theta.dtype),
            width=xp.zeros(len(theta), theta.dtype) if task.width is None else task.width,
            edf=xp.full_like(theta, np.nan),
            aliased=xp.zeros(theta.shape, bool),
            converged=xp.isfinite(theta).all(1),
        )


class Uncertainty(NamedTuple):
    """What intervals are made from. Each block and array has a first axis over the fits.

    Attributes:
        covariance: That of each fit's error in theta.
        pooled: A model of the rows' scales and of the response's atoms.
        relative: A further covariance, of an error that is multiplied by each row's scale.
        centre: The theta about which the limits lie, if it is not the solution's.
    """

    covariance: BlockMatrix
    pooled: PooledModel | None = None
    relative: BlockMatrix | None = None
    centre: FloatArray | None = None


class Duals(NamedTuple):
    """The proof that an exact additive quantile fit is optimal, by convex duality.

    Attributes:
        multipliers: The batch shape, then the rows. These a lie in [tau - 1, tau] and solve
            Z'(weights a) = 2 S g, so no coefficients can lower the objective by more than
            sum weights (rho(r) - a r).
        gap: That sum, as a share of the objective.

    References:
        Koenker (2005), Quantile Regression, chapter 6.

    Example:
        >>> import jqr
        >>> fit = jqr.additive_quantile([jqr.terms.linear(range(5))], [1, 3, 99, 7, 9], 0.5)
        >>> print(fit.certificate.multipliers[2].round(6), fit.certificate.gap < 1e-9)
        0.5 True
    """

    multipliers: FloatArray
    gap: FloatArray


class Engine(ABC):
    """A way to fit an additive model: the base class of every value of `method=`.

    A subclass must define `solve`. Its other methods add intervals, diagnostics and so on. It need
    be registered as a pytree only if its options are to be traced. See docs/extending.md.

    Attributes:
        name: What the command line and a model file call the engine.
        details_name: The attribute of `jqr.Model` that gives the engine's `details`, if any does.

    Example:
        >>> import jqr
        >>> class Halved(jqr.Engine):
        ...     def solve(self, task):
        ...         solution = jqr.Penalized().solve(task)
        ...         return solution._replace(theta=solution.theta / 2)
        >>> line = [jqr.terms.linear(range(5))]
        >>> fit = jqr.additive_quantile(line, [1, 3, 99, 7, 9], 0.5, method=Halved())
        >>> fit.coefficients.round(6)
        array([0.5, 1. ])
    """

    name: ClassVar[str] = "custom"
    details_name: ClassVar[str | None] = None

    def prepare(self, task: Task) -> Task:
        """The task to solve. `task.with_pooled` gives it chosen bases and a scale for each row."""
        return task

    @abstractmethod
    def solve(self, task: Task) -> Solution:
        """Make each of the task's fits, in its standard units and its array library."""

    def covariance(self, task: Task, solution: Solution, cluster: IntArray | None) -> Uncertainty:
        """The covariance of each fit's error in theta, from which intervals are made.

        `cluster` numbers the rows' clusters from 0.
        """
        raise ValueError(
            f"{type(self).__name__} gives no intervals, since it has no covariance method. "
            "Define one, or fit with jqr.Penalized()."
        )

    def details[R](self, task: Task, solution: Solution, finish: Callable[[Solution], R]) -> object:
        """What `AdditiveFit.details` gives. `finish` turns a solution of this task into a fit."""
        return None

    def reported_lambdas(
        self, task: Task, solution: Solution, values: FloatArray
    ) -> FloatArray | Lambdas:
        """What `AdditiveFit.lambdas` gives, from their `values` in the caller's units."""
        return values

    def certificate(self, task: Task, solution: Solution) -> Duals | None:
        """What `AdditiveFit.certificate` gives."""
        return None

    def summary_columns(self, task: Task, solution: Solution) -> dict[str, list[FloatArray]]:
        """Further columns of a summary, by heading: an array of the batch shape for each term."""
        return {}

    def report(self, task: Task, solution: Solution) -> None:
        """Warn of anything that the caller should know. It is not called under tracing."""
        warn_unconverged(solution)

    def given_arguments(self) -> dict[str, ArrayLike | None]:
        """The `lambdas` and `smoothing` of the fit, by those names, if the engine carries them."""
        return {}

    def with_columns(self, labels: Callable[[ArrayLike], ArrayLike]) -> Self:
        """The engine with `labels(option)` for each option that names or holds a column of them."""
        return self

    def to_document(self, task: Task, solution: Solution) -> Document:
        """The engine's options and `solution.details` for a model file, if it is in `ENGINES`.

        An array over the coordinates must be cut by `task.structure.split`.
        """
        raise ValueError(f"A fit by {type(self).__name__} cannot be saved.")

    @classmethod
    def from_document(
        cls, document: Document, task: Task, join: JoinCoordinates
    ) -> tuple[Self, object]:
        """The engine and `solution.details`, from what `to_document` gave. `join` undoes a cut."""
        raise NotImplementedError


def warn_unconverged(solution: Solution, advice: str = "") -> None:
    """Give one warning that counts the fits that did not converge, if there are any."""
    failed, fits = (~np.asarray(solution.converged)).sum(), len(solution.converged)
    if failed:
        message = f"{failed} of {text.count(fits, 'fit')} did not converge; see `converged`."
        checks.warn(f"{message} {advice}".rstrip())


def sample_covariance(task: Task, errors: FloatArray) -> Uncertainty:
    """Each fit's mean outer product of errors in theta, from (fits, draws, coordinates)."""
    return Uncertainty(each(_mean_outer, (), errors, shape=task.structure.shape), task.pooled)


@partial(jax.jit, static_argnames=("shape",))
def _mean_outer(errors: Array, *, shape: DesignShape) -> BlockMatrix:
    return BlockMatrix.outer(shape, errors.T / len(errors) ** 0.5)
