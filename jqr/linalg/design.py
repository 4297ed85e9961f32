"""The design matrix Z of a whole model, stored as a few entries for each row.

A model is fitted in *coordinates* theta, which come in three consecutive parts:

1. The *narrow* terms, such as slopes and splines. A transform maps their coordinates to their
   coefficients, and applies their constraints.
2. The *wide* terms, which have a column for each label and no transform.
3. The *grouped* terms: the random effects of the grouping with most clusters. Their part of the
   normal equations is block diagonal, with one block for each group.

The first two parts are the *core*, whose part of the normal equations is treated as dense.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqr.core.arrays import matmul
from jqr.core.dispatch import FloatArray, IntArray, namespace

# Options for `.at[]`. Checking the indices of a design would take as long as using them.
IN_RANGE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_IF_IN_RANGE: dict[str, Any] = IN_RANGE | {"mode": "drop"}

_LEAST_PADDING_STEP = 512  # Fewer rows than this take no less time, so they share a compilation.
_MOST_COARSELY_PADDED = 8192  # Past this many rows, padding by up to double would cost too much.
_CACHE_OFFSET = 24  # Extra rows, so that the columns do not compete for one line of a CPU's cache.


class DesignShape(NamedTuple):
    """The sizes that fix the structure of a design and of its normal equations.

    Attributes:
        core_entries: The indexed entries in a row that belong to the core.
        per_group: The coordinates of each group. A row has one further entry for each of them.
        core: The number of core coordinates.
        groups: The number of groups.
    """

    core_entries: int
    per_group: int
    core: int
    groups: int

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return self.core + self.per_group * self.groups


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Design:
    """Z, of shape (rows, coordinates), as stored columns and a transform of the narrow ones.

    Attributes:
        dense: (dense columns, rows). These are the first stored columns, the intercept's first.
        index: (entries, rows). The stored column of each of a row's other entries.
        value: (entries, rows). The values of those entries.
        transform: (narrow stored columns, narrow coordinates).
        shape: How the coordinates divide into the core and the groups.
    """

    dense: FloatArray
    index: IntArray
    value: FloatArray
    transform: FloatArray
    shape: DesignShape = jax.tree.static()

    @property
    def columns(self) -> int:
        """The number of stored columns."""
        return len(self.transform) + self.shape.size - self.transform.shape[1]

    @overload
    def times(self, theta: Array) -> Array: ...
    @overload
    def times(self, theta: np.ndarray) -> FloatArray: ...
    def times(self, theta: FloatArray) -> FloatArray:
        """Z theta, of shape (rows,), for one vector theta."""
        coefficients = stored_coefficients(self.transform, theta)
        total = matmul(coefficients[: len(self.dense)], self.dense)
        if namespace(self, theta) is np:
            return total + np.einsum("ij,ij->j", self.value, coefficients[self.index])

        def add(total: Array, entry: tuple[IntArray, FloatArray]) -> tuple[Array, None]:
            index, value = entry
            return total + value * jnp.asarray(coefficients).at[index].get(**IN_RANGE), None

        return lax.scan(add, jnp.asarray(total), (self.index, self.value))[0]

    def transpose_times(self, values: FloatArray) -> Array:
        """Z' values, of shape (coordinates,)."""
        sums = jnp.pad(matmul(self.dense, values), (0, self.columns - len(self.dense)))
        return self.to_coordinates(sums.at[self.index].add(self.value * values[None], **IN_RANGE))

    def transpose_times_by(self, values: Array, label: Array, count: int) -> Array:
        """Z' values over the rows of each label from 0 to `count` - 1: (count, coordinates)."""
        sums = jnp.zeros((count, self.columns), values.dtype)
        dense, indexed = self.dense * values[None], self.value * values[None]
        sums = sums.at[label, : len(dense)].add(dense.T, **_IF_IN_RANGE)
        return self.to_coordinates(sums.at[label[None], self.index].add(indexed, **_IF_IN_RANGE))

    def to_coordinates(self, sums: Array) -> Array:
        """Turn products with the stored columns, on the last axis, into products with Z."""
        narrow, others = jnp.split(sums, [len(self.transform)], -1)
        return jnp.concatenate([matmul(narrow, self.transform), others], -1)

    def padded(self) -> "Design":
        """A NumPy design with its last row repeated up to `padded_length`; a JAX one as it is."""
        if namespace(self) is not np:
            return self
        spare = padded_length(self.dense.shape[1]) - self.dense.shape[1]
        dense, index, value = (
            np.concatenate([part, part[:, -1:].repeat(spare, 1)], 1)
            for part in (self.dense, self.index, self.value)
        )
        return replace(self, dense=dense, index=index, value=value)

    def rows(self, which: IntArray | slice) -> "Design":
        """The design of the rows with these numbers."""
        dense, index, value = (part[:, which] for part in (self.dense, self.index, self.value))
        return replace(self, dense=dense, index=index, value=value)


def padded_length(rows: int) -> int:
    """NumPy data are padded to one of a few lengths, so that another sample seldom recompiles."""
    power_of_two = 1 << (rows - 1).bit_length()
    step = max(_LEAST_PADDING_STEP, power_of_two // (2 if rows <= _MOST_COARSELY_PADDED else 8))
    return -(-rows // step) * step + _CACHE_OFFSET


def stored_coefficients[A: FloatArray](transform: FloatArray, theta: A) -> A:
    """The coefficients of a design's stored columns, from the coordinates on the last axis."""
    narrow = transform.shape[1]
    own = matmul(theta[..., :narrow], transform.T)
    return namespace(own).concatenate([own, theta[..., narrow:]], -1)
