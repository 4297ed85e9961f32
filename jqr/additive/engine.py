"""What an engine is given, and what it hands back. All of it is in standard units."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jqr.additive.assembly import Structure
from jqr.core.dispatch import FloatArray, Precision, namespace
from jqr.core.losses import Loss
from jqr.core.parallel import each
from jqr.core.scaling import Scale
from jqr.io.model_file import storable
from jqr.linalg.blocks import Blocks
from jqr.linalg.design import Problem, Shape


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Task:
    """The data, and a vector of members to fit to them."""

    structure: Structure
    problem: Problem
    y_scale: Scale
    weight_unit: FloatArray
    tau: FloatArray
    lambdas: FloatArray | None  # (members, penalties), or None if they are to be chosen.
    width: FloatArray | None  # The smoothing of a quantile loss, or None if it was not given.
    loss: Loss = jax.tree.static()
    rows: int = jax.tree.static()  # The caller's, before padding.

    @property
    def precision(self) -> Precision:
        return Precision(namespace(self.problem), self.problem.y.dtype)

    @property
    def lambda_unit(self) -> FloatArray:
        """A lambda in the caller's units, over the same in standard ones."""
        unit = self.y_scale.unit ** (2 - self.loss.power)
        return self.precision.cast(self.weight_unit / unit)

    def response(self) -> tuple[np.ndarray, np.ndarray]:
        """y in the caller's units, and the relative weights, which are 0 for dropped rows."""
        y, weight = (np.asarray(values[: self.rows]) for values in self.problem[2:])
        return np.asarray(self.y_scale.undo(y)), weight

    def published(self, theta: FloatArray) -> list[FloatArray]:
        """The intercept, then each term's coefficients, in the caller's units."""
        shift, unit = map(self.precision.cast, self.y_scale)
        intercept, *others = self.structure.published(theta * unit)
        return [intercept + shift, *others]

    def coefficients(self, theta: FloatArray) -> FloatArray:
        return namespace(self, theta).concatenate(self.published(theta), -1)


@storable
class Solution(NamedTuple):
    """One member's fit, or with a leading axis those of all."""

    theta: FloatArray
    lambdas: FloatArray
    width: FloatArray
    freedom: FloatArray  # Of each coordinate.
    dropped: FloatArray  # The coordinates that are aliased, and held at 0.
    converged: FloatArray
    details: Any = None  # Whatever else the engine reports.


def sample_covariance(task: Task, errors: FloatArray) -> Blocks:
    """Each member's mean outer product of errors in theta, from (members, draws, coordinates)."""
    return each(_mean_outer, (), errors, shape=task.structure.shape)


@partial(jax.jit, static_argnames=("shape",))
def _mean_outer(errors: FloatArray, *, shape: Shape) -> Blocks:
    return Blocks.outer(shape, errors.T / len(errors) ** 0.5)


class Engine(Protocol):
    """A value of `method=`."""

    def solve(self, task: Task) -> Solution: ...

    def covariance(self, task: Task, solution: Solution, cluster: FloatArray | None) -> Blocks:
        """Of each member's error in theta. `cluster` numbers the rows' clusters from 0."""

    def details(self, fit: Any) -> Any:
        """What `fit.details` gives. If it has `notes()`, they are columns of a summary."""

    def report(self, task: Task, solution: Solution) -> None:
        """Warn of anything in a concrete solution that the caller should know."""
