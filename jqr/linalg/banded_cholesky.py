"""The Cholesky factor of a field's part of the normal equations, in time that follows its edges.

In a good order a region's neighbours are all near it. Cut into blocks as long as that distance,
the matrix is block tridiagonal, and its factor is a chain of small dense ones.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqr.core.arrays import matmul
from jqr.linalg.blocks import flat
from jqr.linalg.design import Band, Penalty
from jqr.linalg.triangular import cholesky, invert_lower
from jqr.terms.base import Links

# With fewer regions or blocks than these, one dense factor is about as quick.
_LEAST_REGIONS, _LEAST_BLOCKS = 256, 4


def band_of(links: Links, regions: int, owner: int) -> Band | None:
    """Order the regions by Cuthill and McKee's search. None if that leaves no narrow band."""
    from scipy import sparse

    if regions < _LEAST_REGIONS:
        return None
    graph = sparse.csr_array((links.value, (links.row, links.column)), (regions, regions))
    order = sparse.csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True)
    place = np.argsort(order).astype(np.int32)
    size = max(abs(place[links.row] - place[links.column]).max(initial=0), 16)
    if _LEAST_BLOCKS * size > regions:
        return None
    order = np.pad(order, (0, -regions % size), constant_values=regions).reshape(-1, size)
    block, row = np.divmod(place[links.row], size)
    other, column = np.divmod(place[links.column], size)
    entries = np.zeros((3, len(order), size, size))
    entries[block - other, block, row, column] = links.value
    return Band(order, place, entries[0], entries[1], np.int32(owner))


class Chain(NamedTuple):
    """A factor L of L L', whose own side runs over the band's places.

    With the inverses W of its diagonal blocks, L^-1 = (I + N)^-1 W, where N holds `carry` below its
    diagonal. The penalty on the means of a map's parts adds V V' to the identity after that.
    """

    band: Band
    whiten: Array
    carry: Array
    means: Array  # V. No two parts share a region, so its columns are orthogonal.

    @staticmethod
    def of(diagonal: Array, penalty: Penalty, lambdas: Array) -> "Chain":
        """Of the matrix with this diagonal, and the field's links and means times its lambda."""
        band = penalty.band
        assert band is not None
        strength = lambdas[band.owner]

        def link(last: Array, own: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
            diagonal, within, before = own
            below = matmul(strength * before, last.T)
            left = jnp.diag(diagonal) + strength * within - matmul(below, below.T)
            whiten = invert_lower(cholesky(left))
            return whiten, (whiten, matmul(whiten, below))

        blocks = diagonal.at[band.order].get(mode="fill", fill_value=1), band.within, band.before
        whiten, carry = lax.scan(link, jnp.zeros_like(band.within[0]), blocks)[1]
        chain = Chain(band, whiten, carry, jnp.zeros((band.order.size, 0), diagonal.dtype))
        means = penalty.means.weights[:, -len(diagonal) :].T
        return chain._replace(means=jnp.sqrt(strength) * chain._down(means))

    def _down(self, columns: Array) -> Array:
        def step(last: Array, own: tuple[Array, Array]) -> tuple[Array, Array]:
            found = own[0] - matmul(own[1], last)
            return found, found

        blocks = matmul(self.whiten, columns.at[self.band.order].get(mode="fill", fill_value=0))
        return flat(lax.scan(step, jnp.zeros_like(blocks[0]), (blocks, self.carry))[1])

    def _up(self, columns: Array) -> Array:
        def step(passed: Array, own: tuple[Array, Array]) -> tuple[Array, Array]:
            found = own[0] - passed
            return matmul(own[1].T, found), found

        blocks = columns.reshape(*self.band.order.shape, columns.shape[1])
        blocks = lax.scan(step, jnp.zeros_like(blocks[0]), (blocks, self.carry), reverse=True)[1]
        return flat(matmul(self.whiten.mT, blocks))[self.band.place]

    def _shrunk(self, columns: Array) -> Array:
        """(I + V V')^(-1/2) columns."""
        root = jnp.sqrt(1 + (self.means**2).sum(0))[:, None]
        return columns - matmul(self.means, matmul(self.means.T, columns) / (root * (1 + root)))

    def forward(self, columns: Array) -> Array:
        """L^-1 columns."""
        return self._shrunk(self._down(columns))

    def backward(self, columns: Array) -> Array:
        """L'^-1 columns."""
        return self._up(self._shrunk(columns))

    def inverse(self) -> Array:
        """The diagonal of (L L')^-1, as blocks of one, by Takahashi's recurrence."""

        def step(passed: Array, carry: Array) -> tuple[Array, Array]:
            own = passed + jnp.eye(len(carry), dtype=carry.dtype)
            return matmul(carry.T, matmul(own, carry)), own

        inner = lax.scan(step, jnp.zeros_like(self.carry[0]), self.carry, reverse=True)[1]
        diagonal = (self.whiten * matmul(inner, self.whiten)).sum(1).ravel()[self.band.place]
        held = self._up(self.means) ** 2 / (1 + (self.means**2).sum(0, keepdims=True))
        return (diagonal - held.sum(1))[:, None, None]
