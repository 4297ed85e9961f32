"""The banded Cholesky factor of a Markov random field's part of the normal equations.

In the reverse Cuthill-McKee order, a region's neighbours are all near it. Cut into blocks as long
as the bandwidth, the matrix is block tridiagonal and its factor block bidiagonal, so the cost is
linear in the number of blocks. See Rue and Held (2005), Gaussian Markov Random Fields, chapter 2.
"""

__lazy_modules__ = ["scipy.sparse", "scipy.sparse.csgraph"]

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.sparse import csr_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from jqr.core.arrays import matmul
from jqr.linalg.blocks import stack_rows
from jqr.linalg.penalty import BandedPenalty, Penalty
from jqr.linalg.triangular import cholesky, invert_lower
from jqr.terms.base import Links

# With fewer regions or blocks than these, one dense factor is about as quick.
_LEAST_REGIONS, _LEAST_BLOCKS = 256, 4
_LEAST_BLOCK_SIZE = 16  # With smaller blocks, the loop over them would cost more than their work.


def banded_penalty(links: Links, regions: int, owner: int) -> BandedPenalty | None:
    """The off-diagonal `links` of penalty number `owner` in banded form.

    Returns None if the map is small, or if no narrow band is found.
    """
    if regions < _LEAST_REGIONS:
        return None
    graph = csr_array((links.value, (links.row, links.column)), (regions, regions))
    order = reverse_cuthill_mckee(graph, symmetric_mode=True)
    position = np.argsort(order).astype(np.int32)
    size = max(abs(position[links.row] - position[links.column]).max(initial=0), _LEAST_BLOCK_SIZE)
    if _LEAST_BLOCKS * size > regions:
        return None
    order = np.pad(order, (0, -regions % size), constant_values=regions).reshape(-1, size)
    row_block, row = np.divmod(position[links.row], size)
    column_block, column = np.divmod(position[links.column], size)
    entries = np.zeros((3, len(order), size, size))
    entries[row_block - column_block, row_block, row, column] = links.value
    within, below, _ = entries
    return BandedPenalty(order, position, within, below, np.array(owner, np.int32))


class BandedCholesky(NamedTuple):
    """A factor L of L L' = B + U U', where B is banded and U U' penalises the map's means.

    With the Cholesky factor C of B, L = C (I + V V')^(1/2) for V = C^-1 U. The rows of L follow the
    regions, and its columns the positions in the band, padding included.

    Attributes:
        band: The permutation.
        inverse_blocks: (blocks, size, size). The inverses W of the diagonal blocks of C.
        subdiagonal: (blocks, size, size). The blocks of N in C^-1 = (I + N)^-1 W.
        low_rank: (positions, components). V, whose columns are orthogonal, since no two connected
            components share a region.
    """

    band: BandedPenalty
    inverse_blocks: Array
    subdiagonal: Array
    low_rank: Array

    @staticmethod
    def of(diagonal: Array, penalty: Penalty, lambdas: Array) -> "BandedCholesky":
        """Factorise diag(`diagonal`) plus lambda times the rest of the field's penalty."""
        band = penalty.band
        assert band is not None
        strength = lambdas[band.owner]

        def eliminate(previous: Array, row: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
            diagonal, within, below = row
            below = matmul(strength * below, previous.T)
            schur = jnp.diag(diagonal) + strength * within - matmul(below, below.T)
            inverse = invert_lower(cholesky(schur))
            return inverse, (inverse, matmul(inverse, below))

        diagonals = diagonal.at[band.order].get(mode="fill", fill_value=1)
        rows = diagonals, jnp.asarray(band.within), jnp.asarray(band.below)
        _, blocks = lax.scan(eliminate, jnp.zeros_like(band.within[0]), rows)
        inverses, subdiagonal = blocks
        no_means = jnp.zeros((band.order.size, 0), diagonal.dtype)
        factor = BandedCholesky(band, inverses, subdiagonal, no_means)
        means = jnp.asarray(penalty.means.weights[:, -len(diagonal) :].T)
        return factor._replace(low_rank=jnp.sqrt(strength) * factor._forward_banded(means))

    def _forward_banded(self, columns: Array) -> Array:
        """C^-1 columns."""

        def substitute(previous: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            target, subdiagonal = row
            solved = target - matmul(subdiagonal, previous)
            return solved, solved

        permuted = columns.at[self.band.order].get(mode="fill", fill_value=0)
        targets = matmul(self.inverse_blocks, permuted)
        _, solved = lax.scan(substitute, jnp.zeros_like(targets[0]), (targets, self.subdiagonal))
        return stack_rows(solved)

    def _backward_banded(self, columns: Array) -> Array:
        """C'^-1 columns."""

        def substitute(known: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            target, subdiagonal = row
            solved = target - known
            return matmul(subdiagonal.T, solved), solved

        targets = columns.reshape(*self.band.order.shape, columns.shape[1])
        rows = targets, self.subdiagonal
        _, solved = lax.scan(substitute, jnp.zeros_like(targets[0]), rows, reverse=True)
        return stack_rows(matmul(self.inverse_blocks.mT, solved))[self.band.position]

    def _solve_low_rank(self, columns: Array) -> Array:
        """(I + V V')^(-1/2) columns."""
        root = jnp.sqrt(1 + (self.low_rank**2).sum(0))[:, None]
        along = matmul(self.low_rank.T, columns) / (root * (1 + root))
        return columns - matmul(self.low_rank, along)

    def forward(self, columns: Array) -> Array:
        """L^-1 columns."""
        return self._solve_low_rank(self._forward_banded(columns))

    def backward(self, columns: Array) -> Array:
        """L'^-1 columns."""
        return self._backward_banded(self._solve_low_rank(columns))

    def inverse(self) -> Array:
        """The diagonal of (L L')^-1, of shape (regions, 1, 1).

        That of B^-1 comes from Takahashi's recurrence, and Woodbury's identity corrects it for U.
        """

        def recur(later: Array, subdiagonal: Array) -> tuple[Array, Array]:
            block = later + jnp.eye(len(subdiagonal), dtype=subdiagonal.dtype)
            return matmul(subdiagonal.T, matmul(block, subdiagonal)), block

        zero = jnp.zeros_like(self.subdiagonal[0])
        _, inner = lax.scan(recur, zero, self.subdiagonal, reverse=True)
        diagonal = (self.inverse_blocks * matmul(inner, self.inverse_blocks)).sum(1).ravel()
        norms = 1 + (self.low_rank**2).sum(0, keepdims=True)
        correction = self._backward_banded(self.low_rank) ** 2 / norms
        return (diagonal[self.band.position] - correction.sum(1))[:, None, None]
