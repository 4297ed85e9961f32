"""The design matrix of a whole model, held in the form that its terms have, and its penalties.

Coefficients come in three runs. The narrow terms are fitted in transformed coordinates. Wide terms
have a column for each label. Last come the grouped ones: the random effects of the one grouping
with most clusters, whose part of the normal equations is block diagonal.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqr.precision import STATIC, AnyArray, matmul, namespace

# Checking the indices of a design would take as long as using them.
IN_RANGE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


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

    dense: AnyArray
    index: AnyArray
    value: AnyArray
    transform: AnyArray  # From the narrow coordinates to the narrow coefficients.
    shape: Shape = field(metadata=STATIC)

    def times(self, theta: AnyArray) -> AnyArray:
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
        stored, narrow = self.transform.shape
        sums = jnp.pad(
            matmul(self.dense, values), (0, stored + self.shape.size - narrow - len(self.dense))
        )
        sums = sums.at[self.index].add(self.value * values[None], **IN_RANGE)
        return jnp.concatenate([matmul(sums[:stored], self.transform), sums[stored:]])

    def rows(self, which: Array) -> "Design":
        dense, index, value = (part[:, which] for part in (self.dense, self.index, self.value))
        return replace(self, dense=dense, index=index, value=value)


def stored_coefficients(transform: AnyArray, theta: AnyArray) -> AnyArray:
    """The multipliers of a design's stored columns, from the coordinates on the last axis."""
    narrow = transform.shape[1]
    own = matmul(theta[..., :narrow], transform.T)
    return namespace(own).concatenate([own, theta[..., narrow:]], -1)


class Penalty(NamedTuple):
    """The matrices K_j, by their diagonals and the few entries that are off them."""

    diagonals: AnyArray  # (penalties, coordinates)
    row: AnyArray
    column: AnyArray
    value: AnyArray
    owner: AnyArray  # The penalty that each entry belongs to.

    @property
    def free(self) -> AnyArray:
        return ~(self.diagonals > 0).any(0)

    def each(self, theta: Array) -> Array:
        """K_j theta for each j."""
        linked = self.value * theta[self.column]
        return (self.diagonals * theta[None]).at[self.owner, self.row].add(linked)

    def times(self, lambdas: Array, theta: Array) -> Array:
        """S theta."""
        linked = lambdas[self.owner] * self.value * theta[self.column]
        return (matmul(lambdas, self.diagonals) * theta).at[self.row].add(linked)

    def ranks(self, lambdas: Array) -> Array:
        """tr(S^+ lambda_j K_j): the rank of K_j, shared out where penalties overlap."""
        total = matmul(lambdas, self.diagonals)
        return lambdas * matmul(self.diagonals, jnp.where(total > 0, 1 / total, 0))

    def log_determinant(self, lambdas: Array) -> Array:
        """Of S on its range, up to a constant. A penalty with links has a term to itself."""
        return jnp.log(jnp.where(self.free, 1, matmul(lambdas, self.diagonals))).sum()


class Problem(NamedTuple):
    """A fit's data in standard units. Rows that are dropped or padding have weight 0 and y = 0."""

    design: Design
    penalty: Penalty
    y: AnyArray
    weight: AnyArray  # With mean 1 over the rows that have any.

    def mean(self, values: Array) -> Array:
        return matmul(self.weight, values.astype(self.weight.dtype)) / self.weight.sum()

    @property
    def rows(self) -> Array:
        """The number of equally weighted rows that would tell as much."""
        return self.weight.sum() ** 2 / (self.weight**2).sum()
