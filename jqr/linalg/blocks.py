"""The matrix of the normal equations, Z'WZ + 2S, held in blocks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import matmul
from jqr.linalg.design import Penalty, Shape

HELD = 1e30  # The curvature that holds a coordinate still.


class Blocks(NamedTuple):
    """A symmetric matrix over the coordinates, without the entries between different groups."""

    core: Array
    cross: Array  # (groups, grouped, core)
    groups: Array  # (groups, grouped, grouped)

    @staticmethod
    def zeros(shape: Shape, like: Array) -> "Blocks":
        _, grouped, core, groups = shape
        shapes = (core, core), (groups, grouped, core), (groups, grouped, grouped)
        return Blocks(*(jnp.zeros(shape, like.dtype) for shape in shapes))

    @staticmethod
    def outer(shape: Shape, columns: Array) -> "Blocks":
        """The sum of the outer products of the columns."""
        head, tail = jnp.split(columns, [shape.core])
        tail = tail.reshape(shape.groups, shape.grouped, columns.shape[1])
        return Blocks(matmul(head, head.T), matmul(tail, head.T[None]), matmul(tail, tail.mT))

    def _split(self, theta: Array) -> tuple[Array, Array]:
        return theta[: len(self.core)], theta[len(self.core) :].reshape(self.cross.shape[:2])

    def plus(self, other: "Blocks") -> "Blocks":
        return jax.tree.map(jnp.add, self, other)

    def diagonal(self) -> Array:
        return jnp.concatenate([self.core.diagonal(), self.groups.diagonal(0, 1, 2).ravel()])

    def with_diagonal(self, added: Array) -> "Blocks":
        head, tail = self._split(added)
        groups = jnp.eye(tail.shape[1], dtype=added.dtype)[None] * tail[..., None]
        return Blocks(self.core + jnp.diag(head), self.cross, self.groups + groups)

    def penalised(self, penalty: Penalty, lambdas: Array) -> "Blocks":
        """The matrix plus sum lambda_j K_j, as far as these blocks reach."""
        total = self.with_diagonal(matmul(lambdas, penalty.diagonals))
        row, column, value, owner = penalty.links
        core = total.core.at[row, column].add(lambdas[owner] * value, mode="drop")
        means = penalty.means.weights[:, : len(core)]
        pulled = lambdas[penalty.means.owner][:, None] * means
        return total._replace(core=core + matmul(means.T, pulled))

    def inner(self, other: "Blocks") -> Array:
        """The trace of the product."""
        core, cross, groups = ((a * b).sum() for a, b in zip(self, other, strict=True))
        return core + 2 * cross + groups

    def times(self, theta: Array) -> Array:
        head, tail = self._split(theta)
        first = matmul(self.core, head) + matmul(tail.ravel(), flat(self.cross))
        second = matmul(self.cross, head) + (self.groups * tail[:, None]).sum(2)
        return jnp.concatenate([first, second.ravel()])


def flat(blocks: Array) -> Array:
    """The blocks of rows, one under another."""
    return lax.collapse(blocks, 0, 2)


def hessian(gram: Blocks, penalty: Penalty, lambdas: Array, dropped: Array) -> Blocks:
    """`gram` + 2S, with the `dropped` coordinates held still.

    A ridge just above rounding keeps it positive definite. Every solver takes steps with it toward
    the root of exact equations, so the ridge changes no solution.
    """
    total = gram.penalised(penalty, 2 * lambdas)
    diagonal = lax.stop_gradient(total.diagonal())
    ridge = jnp.where(diagonal > 0, jnp.finfo(diagonal.dtype).eps ** 0.8 * diagonal, 1)
    return total.with_diagonal(jnp.where(dropped, HELD, ridge))


def freedom(inverse: Blocks, gram: Blocks) -> Array:
    """Each coordinate's degrees of freedom: the diagonal of `inverse` times `gram`."""
    core, cross, groups = (a * b for a, b in zip(inverse, gram, strict=True))
    grouped = cross.sum(2) + groups.sum(2)
    return jnp.concatenate([core.sum(1) + cross.sum((0, 1)), grouped.ravel()])
