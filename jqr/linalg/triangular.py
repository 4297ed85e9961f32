"""Cholesky factors of dense matrices and of block-diagonal ones."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jqr.core.arrays import matmul
from jqr.linalg.blocks import stack_rows

# Above this size, inverting by halves is quicker than a solve that also computes the zeros.
_MOST_SOLVED_WHOLE = 320


def cholesky(matrix: Array) -> Array:
    """The lower factor L of each matrix L L' on the last two axes."""
    if matrix.shape[-1] <= 1:
        return jnp.sqrt(matrix)
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def invert_lower(lower: Array) -> Array:
    """The inverse of each lower triangular matrix on the last two axes."""
    if lower.shape[-1] <= 1:
        return 1 / lower
    if lower.ndim == 2 and len(lower) > _MOST_SOLVED_WHOLE:
        half = len(lower) // 2
        first, second = invert_lower(lower[:half, :half]), invert_lower(lower[half:, half:])
        corner = -matmul(second, matmul(lower[half:, :half], first))
        return jnp.block([[first, jnp.zeros_like(corner.T)], [corner, second]])
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return solve_triangular(lower, identity, lower=True)


class BlockDiagonalCholesky(NamedTuple):
    """The factor L of a block-diagonal matrix L L'."""

    inverse_blocks: Array  # (blocks, size, size): the blocks of L^-1.

    @staticmethod
    def of(blocks: Array) -> "BlockDiagonalCholesky":
        return BlockDiagonalCholesky(invert_lower(cholesky(blocks)))

    def forward(self, columns: Array) -> Array:
        """L^-1 columns."""
        return _times(self.inverse_blocks, columns)

    def backward(self, columns: Array) -> Array:
        """L'^-1 columns."""
        return _times(self.inverse_blocks.mT, columns)

    def inverse(self) -> Array:
        """The blocks of (L L')^-1."""
        return self.backward(stack_rows(self.inverse_blocks)).reshape(self.inverse_blocks.shape)


def _times(blocks: Array, columns: Array) -> Array:
    """A block-diagonal matrix times columns. The blocks are too small to repay `matmul`."""
    columns = columns.reshape(*blocks.shape[:2], columns.shape[1])
    return stack_rows((blocks[..., None] * columns[:, None]).sum(2))
