"""The penalty matrices K_j of a model, and their weighted sum S = sum_j lambda_j K_j.

In the model's coordinates most penalties are diagonal. That of a Markov random field also has an
entry for each pair of neighbours, and a term of rank one for each connected component of its map.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jqr.core.arrays import matmul
from jqr.core.dispatch import BoolArray, FloatArray, IntArray


class OffDiagonal(NamedTuple):
    """The entries K_j[row, column] = value off the diagonals, in both triangles."""

    row: IntArray
    column: IntArray
    value: FloatArray
    owner: IntArray  # The j of each entry.


class MeanPenalty(NamedTuple):
    """The terms w w' of the K_j, which penalise weighted means and would be dense written out."""

    weights: FloatArray  # (means, coordinates): one w in each row.
    owner: IntArray  # The j of each row.


class BandedPenalty(NamedTuple):
    """The off-diagonal part of a field's penalty, permuted into a block tridiagonal matrix.

    Attributes:
        order: (blocks, size). The region at each position, or the number of regions for padding.
        position: (regions,). The inverse of that permutation.
        within: (blocks, size, size). The blocks on the diagonal.
        below: (blocks, size, size). The block to the left of each of those; the first is zero.
        owner: The j of the field's penalty.
    """

    order: IntArray
    position: IntArray
    within: FloatArray
    below: FloatArray
    owner: IntArray


class Penalty(NamedTuple):
    """The matrices K_j.

    Attributes:
        diagonals: (penalties, coordinates).
        off_diagonal: Their sparse entries off the diagonal.
        means: Their terms of rank one.
        band: The off-diagonal entries again in banded form, if a large field has the last
            coordinates of the model.
    """

    diagonals: FloatArray
    off_diagonal: OffDiagonal
    means: MeanPenalty
    band: BandedPenalty | None

    @property
    def unpenalised(self) -> BoolArray:
        """Whether each coordinate is free of every penalty."""
        return ~(self.diagonals > 0).any(0)

    def each_times(self, theta: Array) -> Array:
        """K_j theta for each j, of shape (penalties, coordinates)."""
        row, column, value, owner = self.off_diagonal
        means = self.means.weights
        sparse = (theta[None] * self.diagonals).at[owner, row].add(value * theta[column])
        return sparse.at[self.means.owner].add(matmul(means, theta)[:, None] * means)

    def times(self, lambdas: Array, theta: Array) -> Array:
        """S theta."""
        row, column, value, owner = self.off_diagonal
        means = self.means.weights
        total = matmul(lambdas, self.diagonals) * theta
        total += matmul(lambdas[self.means.owner] * matmul(means, theta), means)
        return total.at[row].add(lambdas[owner] * value * theta[column])

    def shares(self, lambdas: Array) -> Array:
        """Each penalty's share of the diagonal of S. Row j sums to tr(S^+ lambda_j K_j)."""
        total = matmul(lambdas, self.diagonals)
        return lambdas[:, None] * self.diagonals * jnp.where(total > 0, 1 / total, 0)[None]

    def log_determinant(self, lambdas: Array) -> Array:
        """The log pseudo-determinant of S, up to a constant that is free of the lambdas.

        The diagonal suffices, since a penalty that is not diagonal overlaps with no other.
        """
        return jnp.log(jnp.where(self.unpenalised, 1, matmul(lambdas, self.diagonals))).sum()
