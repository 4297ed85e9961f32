"""What every engine asks of a term."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jqr.core.arrays import matmul, scatter_sum
from jqr.core.dispatch import FloatArray, namespace
from jqr.terms.variables import Labels, Numbers, Variable

# The normal equations are dense in these coordinates: 8,000 take 512 MB for each of a few copies.
MAX_CORE = 8_000
_CURVE_POINTS, _SURFACE_POINTS = 100, 30


def check_size(name: str, size: int) -> None:
    if size > MAX_CORE:
        raise ValueError(
            f"{name} has {size:,} coefficients, and the limit is {MAX_CORE:,} outside the largest "
            "random effect. Lower k, or make a factor with many levels a random effect."
        )


class Rows(NamedTuple):
    """Row i holds `value[i]` in the columns `index[i]`, or in every column if that is None."""

    index: FloatArray
    value: FloatArray

    def mean(self, weight: FloatArray, size: int) -> FloatArray:
        if self.index is None:
            return matmul(weight, self.value) / weight.sum()
        return scatter_sum(weight[None] * self.value.T, self.index.T, size) / weight.sum()


class Links(NamedTuple):
    """The entries of a penalty that are off its diagonal, in both triangles."""

    row: FloatArray
    column: FloatArray
    value: FloatArray


class Basis(NamedTuple):
    """The coordinates in which a term is fitted, and its penalties in them.

    Most terms give a `transform`, from these coordinates to their coefficients, that applies their
    constraints and makes their penalties diagonal. That keeps digits however large lambda is. A
    term with one column for each label is too wide for that, and is fitted as it stands.
    """

    diagonals: FloatArray  # (penalties, coordinates)
    transform: FloatArray | None = None
    links: Links | None = None  # Of the only penalty of a wide term,
    means: FloatArray | None = None  # which also has the square of each of these rows times g.
    centre: FloatArray | None = None  # A mean row, whose effect is reported with the intercept.


@dataclass(frozen=True)
class Term:
    """A kind of term gives its `rows` and its `basis`. Its variables hold the covariates."""

    variables: tuple[Variable, ...]
    name: str = jax.tree.static()

    def rows(self) -> Rows:
        raise NotImplementedError

    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        raise NotImplementedError

    def settled(self, weight: FloatArray) -> Self:
        """The term with its ranges and levels fixed by the rows that have weight."""
        return replace(self, variables=tuple(v.settled(weight) for v in self.variables))

    def at(self, new: Any) -> Self:
        """The same term on new covariates: an array, or a tuple of one for each variable."""
        new = (new,) if len(self.variables) == 1 else new
        if not isinstance(new, tuple | list) or len(new) != len(self.variables):
            raise ValueError(f"{self.name} needs a tuple of {len(self.variables)} covariates.")
        pairs = zip(self.variables, new, strict=True)
        return replace(self, variables=tuple(variable.at(values) for variable, values in pairs))

    def check_new(self, new: "Term", weight: FloatArray) -> None:
        """Warn of rows of `new` about which those of the fit, with this weight, say nothing."""

    def cut(self, rows: slice) -> Self:
        return replace(self, variables=tuple(variable.cut(rows) for variable in self.variables))

    def published(self, coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The coefficients in the caller's units, and what that adds to the intercept."""
        return coefficients, 0 * coefficients[..., 0]

    @property
    def multipliers(self) -> int:
        """How many of the last variables only multiply the effect, and are shown at 1."""
        return 0

    def grid(self) -> tuple[Self, list[np.ndarray]]:
        """The term at the points where its effect is shown, and the values that vary there."""
        shown = self.variables[: len(self.variables) - self.multipliers]
        curve = sum(isinstance(variable, Numbers) for variable in shown) == 1
        axes = [
            np.array(v.labels, object)
            if isinstance(v, Labels)
            else v.spread(_CURVE_POINTS if curve else _SURFACE_POINTS)
            for v in shown
        ]
        values = [axis.ravel() for axis in np.meshgrid(*axes, indexing="ij")]
        every = (*values, *[np.ones(len(values[0]))] * self.multipliers)
        return self.at(every if len(every) > 1 else every[0]), values

    def missing(self) -> FloatArray:
        flags = [variable.missing() for variable in self.variables]
        if len({len(flag) for flag in flags}) > 1:
            raise ValueError(f"The covariates of {self.name} must be of one length.")
        return namespace(flags).stack(flags).any(0)
