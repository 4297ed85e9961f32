"""Z' diag(weight) Z, summed over pairs of a row's entries, so that zeros cost nothing."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqr.core.arrays import matmul
from jqr.linalg.blocks import Blocks
from jqr.linalg.design import IN_RANGE, Design

# Rows whose weight has changed are visited in chunks: a share of all, that repays its overhead.
_CHUNKS, _LEAST_CHUNK = 16, 500


class Sums(NamedTuple):
    """Weighted products of the stored columns, before any transform."""

    dense: Array  # Of every column with the dense ones.
    half: Array  # Of the core's indexed columns. Its transpose makes up the rest.
    cross: Array  # Of the grouped columns with those.
    groups: Array

    @staticmethod
    def empty(design: Design) -> "Sums":
        _, grouped, _, groups = design.shape
        size, zeros = design.columns - groups * grouped, partial(jnp.zeros_like, design.value)
        return Sums(
            dense=zeros(shape=(design.columns, len(design.dense))),
            half=zeros(shape=(size, size)),
            cross=zeros(shape=(groups * grouped, size)),
            groups=zeros(shape=(groups, grouped, grouped)),
        )

    def added(self, design: Design, weight: Array) -> "Sums":
        entries, grouped, _, _ = design.shape
        size, groups = len(self.half), self.groups
        if grouped:
            value = design.value[entries:].T
            products = (value * weight[:, None])[..., None] * value[:, None]
            groups = groups.at[(design.index[entries] - size) // grouped].add(products, **IN_RANGE)
        within = np.array(np.triu_indices(entries))
        across = np.mgrid[entries : entries + grouped, :entries].reshape(2, -1)
        return Sums(
            _add_dense(self.dense, design, weight),
            _add_pairs(self.half, design, weight, within, 0),
            _add_pairs(self.cross, design, weight, across, size),
            groups,
        )

    def changed(self, design: Design, change: Array) -> "Sums":
        """`added`, in a time that follows the number of rows whose `change` of weight is not 0."""
        size = min(len(change), max(len(change) // _CHUNKS, _LEAST_CHUNK))

        def add(now: tuple[Sums, Array]) -> tuple[Sums, Array]:
            sums, left = now
            _, rows = lax.top_k((left != 0).astype(jnp.float32), size)
            return sums.added(design.rows(rows), left[rows]), left.at[rows].set(0)

        return lax.while_loop(lambda now: now[1].any(), add, (self, change))[0]

    def gram(self, design: Design) -> Blocks:
        """In the coordinates."""
        transform, dense, size = design.transform, len(design.dense), len(self.half)
        stored, narrow = transform.shape
        half = self.half.at[:, :dense].set(self.dense[:size].at[:dense].multiply(0.5))
        full = half + half.T
        side = design.turned(matmul(transform.T, full[:stored]))
        core = jnp.vstack([side, jnp.hstack([side[:, narrow:].T, full[stored:, stored:]])])
        cross = design.turned(self.cross.at[:, :dense].set(self.dense[size:]))
        return Blocks(core, cross.reshape(*self.groups.shape[:2], len(core)), self.groups)


def _add_pairs(total: Array, design: Design, weight: Array, pairs: np.ndarray, first: int) -> Array:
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


def _add_dense(total: Array, design: Design, weight: Array) -> Array:
    heavy = design.dense * weight[None]
    by_row = heavy.T

    @jax.checkpoint
    def add(total: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
        index, value = entry
        return total.at[index].add(value[:, None] * by_row, **IN_RANGE), None

    total = total.at[: len(heavy)].add(matmul(heavy, design.dense.T))
    return lax.scan(add, total, (design.index, design.value))[0]


def gram(design: Design, weight: Array) -> Blocks:
    return Sums.empty(design).added(design, weight).gram(design)


def quadratic(design: Design, matrix: Blocks) -> Array:
    """z_i' M z_i for each row. It is the transpose of `gram`, so that serves for both."""
    if not len(design.value):  # The transpose of a dense product is laid out badly for a CPU.
        inner = matmul(matmul(design.transform, matrix.core), design.transform.T)
        products = matmul(inner, design.dense) * design.dense
        return matmul(jnp.ones(len(inner), inner.dtype), products)
    weight = jnp.zeros(design.value.shape[1], design.value.dtype)
    return jax.grad(lambda weight: gram(design, weight).inner(matrix))(weight)
