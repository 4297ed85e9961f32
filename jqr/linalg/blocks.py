"""Symmetric matrices over a model's coordinates, such as the Hessian Z'WZ + 2S, held in blocks."""

import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import matmul
from jqr.core.dispatch import FloatArray
from jqr.linalg.design import DesignShape
from jqr.linalg.penalty import Penalty

ALIASED_CURVATURE = 1e30  # Added to the diagonal, it keeps a coordinate at 0. It fits in float32.
_RIDGE_POWER = 0.8  # The relative ridge is eps to this power: just above the rounding of the sums.


class BlockMatrix(NamedTuple):
    """A symmetric block-arrowhead matrix. Entries between different groups are not stored.

    Attributes:
        core: (core, core).
        cross: (groups, per_group, core). The entries between each group and the core.
        groups: (groups, per_group, per_group). The entries within each group.
    """

    core: Array
    cross: Array
    groups: Array

    @staticmethod
    def zeros(shape: DesignShape, like: FloatArray) -> "BlockMatrix":
        """The zero matrix, with the dtype of `like`."""
        core, groups, size = shape.core, shape.groups, shape.per_group
        shapes = (core, core), (groups, size, core), (groups, size, size)
        return BlockMatrix(*(jnp.zeros(shape, like.dtype) for shape in shapes))

    @staticmethod
    def outer(shape: DesignShape, columns: Array) -> "BlockMatrix":
        """C C', for `columns` C of shape (coordinates, any number)."""
        core, grouped = jnp.split(columns, [shape.core])
        grouped = grouped.reshape(shape.groups, shape.per_group, columns.shape[1])
        return BlockMatrix(
            matmul(core, core.T), matmul(grouped, core.T[None]), matmul(grouped, grouped.mT)
        )

    def _split(self, theta: Array) -> tuple[Array, Array]:
        return theta[: len(self.core)], theta[len(self.core) :].reshape(self.cross.shape[:2])

    def plus(self, other: "BlockMatrix") -> "BlockMatrix":
        return jax.tree.map(operator.add, self, other)

    def diagonal(self) -> Array:
        return jnp.concatenate([self.core.diagonal(), self.groups.diagonal(0, 1, 2).ravel()])

    def plus_diagonal(self, added: Array) -> "BlockMatrix":
        core, grouped = self._split(added)
        groups = jnp.eye(grouped.shape[1], dtype=added.dtype)[None] * grouped[..., None]
        return BlockMatrix(self.core + jnp.diag(core), self.cross, self.groups + groups)

    def plus_penalty(self, penalty: Penalty, lambdas: Array) -> "BlockMatrix":
        """The matrix plus sum_j lambda_j K_j. Outside the core, only the diagonal is added."""
        total = self.plus_diagonal(matmul(lambdas, penalty.diagonals))
        row, column, value, owner = penalty.off_diagonal
        core = total.core.at[row, column].add(lambdas[owner] * value, mode="drop")
        means = penalty.means.weights[:, : len(core)]
        scaled = lambdas[penalty.means.owner][:, None] * means
        return total._replace(core=core + matmul(means.T, scaled))

    def inner(self, other: "BlockMatrix") -> Array:
        """The trace of the product of the two matrices."""
        core, cross, groups = ((a * b).sum() for a, b in zip(self, other, strict=True))
        return core + 2 * cross + groups

    def times(self, theta: Array) -> Array:
        """The product with one vector."""
        core, grouped = self._split(theta)
        first = matmul(self.core, core) + matmul(grouped.ravel(), stack_rows(self.cross))
        second = matmul(self.cross, core) + (self.groups * grouped[:, None]).sum(2)
        return jnp.concatenate([first, second.ravel()])


def stack_rows(blocks: Array) -> Array:
    """Blocks of shape (count, rows, columns), one under another."""
    return lax.collapse(blocks, 0, 2)


def hessian(gram: BlockMatrix, penalty: Penalty, lambdas: Array, aliased: Array) -> BlockMatrix:
    """H = `gram` + 2S, with so much curvature in the `aliased` coordinates that they stay at 0.

    A ridge just above rounding keeps H positive definite. Every solver uses H only for steps toward
    the root of exact equations, so the ridge changes no solution.
    """
    total = gram.plus_penalty(penalty, 2 * lambdas)
    diagonal = lax.stop_gradient(total.diagonal())
    ridge = jnp.where(diagonal > 0, jnp.finfo(diagonal.dtype).eps ** _RIDGE_POWER * diagonal, 1)
    return total.plus_diagonal(jnp.where(aliased, ALIASED_CURVATURE, ridge))


def edf_by_coordinate(inverse: BlockMatrix, gram: BlockMatrix) -> Array:
    """The effective degrees of freedom diag(H^-1 Z'WZ), from the `inverse` of H and `gram`."""
    core, cross, groups = (a * b for a, b in zip(inverse, gram, strict=True))
    grouped = cross.sum(2) + groups.sum(2)
    return jnp.concatenate([core.sum(1) + cross.sum((0, 1)), grouped.ravel()])
