"""The design matrix of a whole model, held in the form that its terms have, and its penalties.

Coefficients come in three runs. The narrow terms are fitted in transformed coordinates. Wide terms
have a column for each label. Last come the grouped ones: the random effects of the one grouping
with most clusters, whose part of the normal equations is block diagonal.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqr.core.arrays import matmul
from jqr.core.dispatch import FloatArray, namespace

# Checking the indices of a design would take as long as using them.
IN_RANGE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_IF_IN_RANGE: dict[str, Any] = IN_RANGE | {"mode": "drop"}
_LARGE_MAP = 768  # Regions from which a chain repays its compilation within a few fits.


class Shape(NamedTuple):
    entries: int  # Indexed entries in a row, without
    grouped: int  # those of the grouped terms.
    core: int  # Coordinates that are not grouped.
    groups: int

    @property
    def size(self) -> int:
        return self.core + self.grouped * self.groups


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Design:
    """Z, with rows on the last axis. `dense` columns come first, then `value` at `index`."""

    dense: FloatArray
    index: FloatArray
    value: FloatArray
    transform: FloatArray  # From the narrow coordinates to the narrow coefficients.
    shape: Shape = jax.tree.static()

    @property
    def columns(self) -> int:
        """How many are stored."""
        return len(self.transform) + self.shape.size - self.transform.shape[1]

    def times(self, theta: FloatArray) -> FloatArray:
        """Z theta, for one vector."""
        coefficients = stored_coefficients(self.transform, theta)
        total = matmul(coefficients[: len(self.dense)], self.dense)
        if namespace(self, theta) is np:
            return total + np.einsum("ij,ij->j", self.value, coefficients[self.index])

        def add(total: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
            return total + entry[1] * coefficients.at[entry[0]].get(**IN_RANGE), None

        return lax.scan(add, total, (self.index, self.value))[0]

    def collect(self, values: Array) -> Array:
        """Z' values."""
        sums = jnp.pad(matmul(self.dense, values), (0, self.columns - len(self.dense)))
        return self.turned(sums.at[self.index].add(self.value * values[None], **IN_RANGE))

    def collect_by(self, values: Array, group: Array, count: int) -> Array:
        """Z' values over the rows of each `group` from 0 to below `count`, as that many rows."""
        sums = jnp.zeros((count, self.columns), values.dtype)
        dense, indexed = self.dense * values[None], self.value * values[None]
        sums = sums.at[group, : len(dense)].add(dense.T, **_IF_IN_RANGE)
        return self.turned(sums.at[group[None], self.index].add(indexed, **_IF_IN_RANGE))

    def turned(self, sums: Array) -> Array:
        """Sums for the stored columns, on the last axis, as those for the coordinates."""
        narrow, others = jnp.split(sums, [len(self.transform)], -1)
        return jnp.concatenate([matmul(narrow, self.transform), others], -1)

    def padded(self) -> "Design":
        """With the last row repeated up to the `padded_length`."""
        if namespace(self) is not np:
            return self
        spare = padded_length(self.dense.shape[1]) - self.dense.shape[1]
        dense, index, value = (
            np.concatenate([part, part[:, -1:].repeat(spare, 1)], 1)
            for part in (self.dense, self.index, self.value)
        )
        return replace(self, dense=dense, index=index, value=value)

    def rows(self, which: Array) -> "Design":
        dense, index, value = (part[:, which] for part in (self.dense, self.index, self.value))
        return replace(self, dense=dense, index=index, value=value)


def padded_length(rows: int) -> int:
    """NumPy data are padded to one of a few lengths, so that another sample seldom recompiles."""
    step = max(512, 1 << (rows - 1).bit_length() >> (1 if rows <= 8192 else 3))
    # With the odd extra, the columns of a design do not all compete for one line of a CPU's cache.
    return -(-rows // step) * step + 24


def stored_coefficients(transform: FloatArray, theta: FloatArray) -> FloatArray:
    """The multipliers of a design's stored columns, from the coordinates on the last axis."""
    narrow = transform.shape[1]
    own = matmul(theta[..., :narrow], transform.T)
    return namespace(own).concatenate([own, theta[..., narrow:]], -1)


class Entries(NamedTuple):
    """The penalties' entries that are off their diagonals, and the penalty that each is in."""

    row: FloatArray
    column: FloatArray
    value: FloatArray
    owner: FloatArray


class Means(NamedTuple):
    """The squares of these weighted sums are in the penalties too. Written out, they are dense."""

    weights: FloatArray  # (means, coordinates)
    owner: FloatArray


class Band(NamedTuple):
    """The links of a field that has the last coordinates, in an order that keeps them short."""

    order: FloatArray  # (blocks, places): the region at each, or the number of regions if none is.
    place: FloatArray  # Of each region.
    within: FloatArray  # The links within each block,
    before: FloatArray  # and those to the block before it.
    owner: FloatArray


class Penalty(NamedTuple):
    """The matrices K_j."""

    diagonals: FloatArray  # (penalties, coordinates)
    links: Entries
    means: Means
    band: Band | None

    @property
    def free(self) -> FloatArray:
        return ~(self.diagonals > 0).any(0)

    def each(self, theta: Array) -> Array:
        """K_j theta for each j."""
        row, column, value, owner = self.links
        means = self.means.weights
        linked = (self.diagonals * theta[None]).at[owner, row].add(value * theta[column])
        return linked.at[self.means.owner].add(matmul(means, theta)[:, None] * means)

    def times(self, lambdas: Array, theta: Array) -> Array:
        """S theta."""
        row, column, value, owner = self.links
        means = self.means.weights
        total = matmul(lambdas, self.diagonals) * theta
        total += matmul(lambdas[self.means.owner] * matmul(means, theta), means)
        return total.at[row].add(lambdas[owner] * value * theta[column])

    def shares(self, lambdas: Array) -> Array:
        """Each penalty's share of S in each coordinate. Their sum is tr(S^+ lambda_j K_j)."""
        total = matmul(lambdas, self.diagonals)
        return lambdas[:, None] * self.diagonals * jnp.where(total > 0, 1 / total, 0)[None]

    def log_determinant(self, lambdas: Array) -> Array:
        """Of S on its range, up to a constant. A penalty with links has a term to itself."""
        return jnp.log(jnp.where(self.free, 1, matmul(lambdas, self.diagonals))).sum()


class Problem(NamedTuple):
    """A fit's data in standard units. Rows that are dropped or padding have weight 0 and y = 0."""

    design: Design
    penalty: Penalty
    y: FloatArray
    weight: FloatArray  # With mean 1 over the rows that have any.

    def chained(self, least: int = _LARGE_MAP) -> "Problem":
        """The same problem with the regions of a banded field as its groups, if it has `least`.

        An inverse then lacks its entries between regions, which a fit can spare and intervals
        cannot.
        """
        entries, grouped, core, _ = self.design.shape
        regions = 0 if self.penalty.band is None else len(self.penalty.band.place)
        if grouped or regions < max(least, 1):
            return self
        shape = Shape(entries - 1, 1, core - regions, regions)
        return self._replace(design=replace(self.design, shape=shape))

    def mean(self, values: Array) -> Array:
        return matmul(self.weight, values.astype(self.weight.dtype)) / self.weight.sum()

    @property
    def rows(self) -> Array:
        """The number of equally weighted rows that would tell as much."""
        return self.weight.sum() ** 2 / (self.weight**2).sum()
