"""The Gram matrix Z' diag(weight) Z, summed over pairs of a row's entries so zeros cost nothing."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqr.core.arrays import matmul
from jqr.core.dispatch import FloatArray
from jqr.linalg.blocks import BlockMatrix
from jqr.linalg.design import IN_RANGE, Design

# An update takes the changed rows in chunks of a sixteenth of all rows, and of at least 500. Each
# chunk needs a search through all the rows, which a smaller one would not repay.
_CHUNKS, _LEAST_CHUNK = 16, 500


class CrossProducts(NamedTuple):
    """Weighted sums of products of a design's stored columns, before any transform.

    Attributes:
        dense: (columns, dense columns). Every column with each dense one.
        half: (core columns, core columns). The core's indexed columns with each other are this
            matrix plus its transpose.
        cross: (grouped columns, core columns). The grouped columns with the core's indexed ones.
        groups: (groups, per_group, per_group). The grouped columns with each other.
    """

    dense: Array
    half: Array
    cross: Array
    groups: Array

    @staticmethod
    def zeros(design: Design) -> "CrossProducts":
        groups, per_group = design.shape.groups, design.shape.per_group
        core, zeros = design.columns - groups * per_group, partial(jnp.zeros_like, design.value)
        return CrossProducts(
            dense=zeros(shape=(design.columns, len(design.dense))),
            half=zeros(shape=(core, core)),
            cross=zeros(shape=(groups * per_group, core)),
            groups=zeros(shape=(groups, per_group, per_group)),
        )

    def plus_rows(self, design: Design, weight: FloatArray) -> "CrossProducts":
        """The sums with those of these weighted rows added."""
        entries, per_group = design.shape.core_entries, design.shape.per_group
        core, groups = len(self.half), self.groups
        if per_group:
            value, group = design.value[entries:].T, (design.index[entries] - core) // per_group
            products = (value * weight[:, None])[..., None] * value[:, None]
            groups = groups.at[group].add(products, **IN_RANGE)
        within = np.array(np.triu_indices(entries))
        across = np.mgrid[entries : entries + per_group, :entries].reshape(2, -1)
        return CrossProducts(
            _add_dense(self.dense, design, weight),
            _add_pairs(self.half, design, weight, within, 0),
            _add_pairs(self.cross, design, weight, across, core),
            groups,
        )

    def updated(self, design: Design, change: Array) -> "CrossProducts":
        """As `plus_rows`, in time proportional to the rows whose `change` of weight is not 0."""
        size = min(len(change), max(len(change) // _CHUNKS, _LEAST_CHUNK))

        def add_chunk(state: _Update) -> _Update:
            sums, pending = state
            _, rows = lax.top_k((pending != 0).astype(jnp.float32), size)
            sums = sums.plus_rows(design.rows(rows), pending[rows])
            return _Update(sums, pending.at[rows].set(0))

        start = _Update(self, change)
        return lax.while_loop(lambda state: state.pending.any(), add_chunk, start).sums

    def gram(self, design: Design) -> BlockMatrix:
        """The Gram matrix in the model's coordinates."""
        transform, dense, size = design.transform, len(design.dense), len(self.half)
        stored, narrow = transform.shape
        half = self.half.at[:, :dense].set(self.dense[:size].at[:dense].multiply(0.5))
        full = half + half.T
        top = design.to_coordinates(matmul(jnp.asarray(transform.T), full[:stored]))
        core = jnp.vstack([top, jnp.hstack([top[:, narrow:].T, full[stored:, stored:]])])
        cross = design.to_coordinates(self.cross.at[:, :dense].set(self.dense[size:]))
        return BlockMatrix(core, cross.reshape(*self.groups.shape[:2], len(core)), self.groups)


class _Update(NamedTuple):
    sums: CrossProducts
    pending: Array  # Each row's change of weight, or 0 once it is in the sums.


def _add_pairs(
    total: Array, design: Design, weight: FloatArray, pairs: np.ndarray, first: int
) -> Array:
    """For pairs of a row's entries, add their weighted product at their two columns.

    The first of each pair counts its columns from `first`. An entry paired with itself counts half.
    """

    @jax.checkpoint
    def add(cells: Array, pair: Array) -> tuple[Array, None]:
        a, b = pair
        cell = (design.index[a] - first) * total.shape[1] + design.index[b]
        product = weight * design.value[a] * design.value[b]
        return cells.at[cell].add(jnp.where(a == b, product / 2, product), **IN_RANGE), None

    if not pairs.size:
        return total
    return lax.scan(add, total.ravel(), pairs.T.astype(np.int32))[0].reshape(total.shape)


def _add_dense(total: Array, design: Design, weight: FloatArray) -> Array:
    weighted = design.dense * weight[None]
    by_row = weighted.T

    @jax.checkpoint
    def add(total: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
        index, value = entry
        return total.at[index].add(value[:, None] * by_row, **IN_RANGE), None

    total = total.at[: len(weighted)].add(matmul(weighted, design.dense.T))
    return lax.scan(add, total, (design.index, design.value))[0]


def gram(design: Design, weight: FloatArray) -> BlockMatrix:
    """Z' diag(weight) Z."""
    return CrossProducts.zeros(design).plus_rows(design, weight).gram(design)


def quadratic_forms(design: Design, matrix: BlockMatrix) -> Array:
    """z_i' M z_i for each row i. This is the gradient of tr(M Z' diag(weight) Z) in the weights."""
    if not len(design.value):  # The transpose of a dense product is laid out badly for a CPU.
        inner = matmul(matmul(design.transform, matrix.core), design.transform.T)
        products = matmul(inner, design.dense) * design.dense
        return matmul(jnp.ones(len(inner), inner.dtype), products)
    weight = jnp.zeros(design.value.shape[1], design.value.dtype)
    return jax.grad(lambda weight: gram(design, weight).inner(matrix))(weight)
