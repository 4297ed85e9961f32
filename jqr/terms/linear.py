"""Linear effects and factors, which have no penalty."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from jqr.precision import AnyArray, matmul, namespace, static
from jqr.terms.base import Basis, Rows, Term
from jqr.terms.variables import Labels, Numbers


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Linear(Term):
    mean: AnyArray

    def settled(self, weight: AnyArray) -> Self:
        (x,) = self.variables
        # Measured from a row that has weight, a constant column is exactly zero.
        origin = namespace(x.values, weight).asarray(x.filled())[weight.argmax()]
        mean = origin + Rows(None, x.filled() - origin[None]).mean(weight, len(origin))
        return replace(self, mean=mean)

    def rows(self) -> Rows:
        return Rows(None, self.variables[0].filled() - self.mean[None])

    def basis(self, rows: Rows, weight: AnyArray) -> Basis:
        size = rows.value.shape[1]
        return Basis(np.zeros((0, size)), np.eye(size))

    def published(self, coefficients: AnyArray) -> tuple[AnyArray, AnyArray]:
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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Factor(Term):
    contrasts: bool = static()  # Whether the first level is the reference.

    def rows(self) -> Rows:
        level, *by = self.variables
        value = by[0].filled() if by else np.ones(len(level.codes))
        return Rows(level.filled()[:, None], value[:, None])

    def basis(self, rows: Rows, weight: AnyArray) -> Basis:
        transform = np.eye(len(self.variables[0].labels))[:, int(self.contrasts) :]
        return Basis(np.zeros((0, transform.shape[1])), transform)

    @property
    def multipliers(self) -> int:
        return len(self.variables) - 1


def factor(
    level: Any, *, by: Any = None, levels: Any = None, contrasts: bool = True, name: str = "factor"
) -> Term:
    """An effect for each level, or a slope on `by` for each.

    There is a coefficient for every level. With `contrasts` the first is 0, and the others are
    differences from it. Levels are sorted unless `levels` lists them; an unseen one is an error.
    """
    slopes = () if by is None else (Numbers.read(f"by of {name}", by, scaled=False),)
    return Factor((Labels.read(name, level, levels), *slopes), name, contrasts)
