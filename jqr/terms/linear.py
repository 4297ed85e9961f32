"""Linear effects and factors, which have no penalty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import jax
import numpy as np

from jqr.core import checks, text
from jqr.core.arrays import matmul
from jqr.core.dispatch import FloatArray, is_traced, namespace
from jqr.io.model_file import storable
from jqr.terms.base import Basis, Rows, Term, check_size
from jqr.terms.variables import Labels, Numbers


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Linear(Term):
    mean: FloatArray

    def settled(self, weight: FloatArray) -> Self:
        (x,) = self.variables
        # Measured from a row that has weight, a constant column is exactly zero.
        origin = namespace(x.values, weight).asarray(x.filled())[weight.argmax()]
        mean = origin + Rows(None, x.filled() - origin[None]).mean(weight, len(origin))
        return replace(self, mean=mean)

    def rows(self) -> Rows:
        return Rows(None, self.variables[0].filled() - self.mean[None])

    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        size = rows.value.shape[1]
        return Basis(np.zeros((0, size)), np.eye(size))

    def published(self, coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
        scale = self.variables[0].scale
        slopes = coefficients / scale.unit.reshape((1,) * (coefficients.ndim - 1) + (-1,))
        return slopes, -matmul(slopes, scale.undo(self.mean))

    def grid(self) -> tuple[Self, list[np.ndarray]]:
        """One unit of each column, so that the effects are the slopes."""
        (x,) = self.variables
        steps = replace(x, values=np.diag(1 / np.asarray(x.scale.unit)))
        return replace(self, variables=(steps,), mean=0 * self.mean), [np.arange(len(self.mean))]


def linear(x: Any, *, name: str = "linear") -> Term:
    """Linear effects of a vector, or of each column of a matrix."""
    return Linear((Numbers.read(name, x, matrix=True),), name, None)


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Factor(Term):
    """An effect for each combination of the levels of its factors, which come first."""

    # Whether each factor's first level is its reference.
    contrasts: tuple[bool, ...] = jax.tree.static()

    def rows(self) -> Rows:
        cell = 0
        for level in self.variables[: len(self.contrasts)]:
            cell = cell * len(level.labels) + level.filled()
        index: FloatArray = cell
        value = self.variables[-1].filled() if self.multipliers else np.ones(len(index))
        return Rows(index[:, None], value[:, None])

    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        sizes = [len(level.labels) for level in self.variables[: len(self.contrasts)]]
        check_size(self.name, math.prod(sizes))
        blocks: Any = (
            np.eye(size)[:, int(first) :] for size, first in zip(sizes, self.contrasts, strict=True)
        )
        transform: Any = reduce(np.kron, blocks)
        return Basis(np.zeros((0, transform.shape[1])), transform)

    def check_new(self, new: Term, weight: FloatArray) -> None:
        if len(self.contrasts) < 2 or is_traced(self, new, weight):
            return
        cells, asked = (np.ravel(term.rows().index) for term in (self, new))
        known = np.isin(asked, cells[np.asarray(weight)[: len(cells)] > 0]) | new.missing()
        if not known.all():
            rows = text.count((~known).sum(), "row")
            checks.warn(
                f"The fit had no row with the levels of {self.name} that are in {rows} here. "
                "Predictions for those are not determined by the data."
            )

    @property
    def multipliers(self) -> int:
        return len(self.variables) - len(self.contrasts)


def factor(level: Any, *, by: Any = None, levels: Any = None, name: str = "factor") -> Term:
    """An effect for each level, or a slope on `by` for each.

    There is a coefficient for every level. Without `by` the first is 0, and the others are
    differences from it. Levels are sorted unless `levels` lists them; an unseen one is an error.
    """
    return crossed([Labels.read(name, level, levels)], [by is None], by, name)


def crossed(factors: Sequence[Labels], contrasts: Sequence[bool], by: Any, name: str) -> Term:
    slopes = () if by is None else (Numbers.read(f"by of {name}", by, scaled=False),)
    return Factor((*factors, *slopes), name, tuple(contrasts))
