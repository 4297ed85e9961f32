"""Cholesky factors of dense matrices, and of a stack of small ones."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jqr.core.arrays import matmul
from jqr.linalg.blocks import flat

_HALVED = 320  # From this size on, it pays not to solve for the zeros of a triangular inverse.


def cholesky(matrix: Array) -> Array:
    if matrix.shape[-1] <= 1:
        return jnp.sqrt(matrix)
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def invert_lower(lower: Array) -> Array:
    if lower.shape[-1] <= 1:
        return 1 / lower
    if lower.ndim == 2 and len(lower) > _HALVED:
        half = len(lower) // 2
        first, second = invert_lower(lower[:half, :half]), invert_lower(lower[half:, half:])
        corner = -matmul(second, matmul(lower[half:, :half], first))
        return jnp.block([[first, jnp.zeros_like(corner.T)], [corner, second]])
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return solve_triangular(lower, identity, lower=True)


class Apart(NamedTuple):
    """The factor L of a block-diagonal matrix L L', by the inverse of each block's."""

    whiten: Array

    @staticmethod
    def of(blocks: Array) -> "Apart":
        return Apart(invert_lower(cholesky(blocks)))

    def forward(self, columns: Array) -> Array:
        """L^-1 columns."""
        return _times(self.whiten, columns)

    def backward(self, columns: Array) -> Array:
        """L'^-1 columns."""
        return _times(self.whiten.mT, columns)

    def inverse(self) -> Array:
        """The blocks of (L L')^-1."""
        return self.backward(flat(self.whiten)).reshape(self.whiten.shape)


def _times(blocks: Array, columns: Array) -> Array:
    """These blocks are too small to repay a matrix multiplication."""
    columns = columns.reshape(*blocks.shape[:2], columns.shape[1])
    return flat((blocks[..., None] * columns[:, None]).sum(2))
