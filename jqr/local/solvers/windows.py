"""Rows and kernel windows, as a group of lanes sees them.

A lane works on one fit at a time. In compiled code every array has lanes on its first axis and
rows or evaluation points on its last; what a lane has one of, such as its level, is (lanes, 1).
"""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import matmul
from jqr.local.kernels import Kernel

T = TypeVar("T")

NO_ROW = -1

# Gaussian windows, in standard deviations. A row past _NEAR weighs under 1e-19 of one within
# _CORE, so it counts only where the core cannot hold a line.
_CORE, _NEAR = 3.0, 10.0


class Rows(NamedTuple):
    """Some rows of the table for each lane. An unused place has weight 0."""

    x: Array
    y: Array
    weight: Array
    row: Array

    def only(self, keep: Array) -> "Rows":
        return self._replace(weight=jnp.where(keep, self.weight, 0))


class Table(NamedTuple):
    """The observations, sorted by x. The first `size` have weight; the rest repeat the last x."""

    x: Array
    y: Array
    weight: Array
    size: Array
    grain: Array  # The typical size of y before it was centred.

    def at(self, row: Array) -> Rows:
        x, y, weight = (jnp.take(column, row, mode="clip") for column in self[:3])
        return Rows(x, y, weight, row)

    def rank(self, x: Array) -> Array:
        """The number of rows to the left of `x`. The table's length is a power of two."""

        def halve(step: Array, count: Array) -> Array:
            ahead = count + (len(self.x) >> (step + 1)).astype(jnp.int32)
            return jnp.where(jnp.take(self.x, ahead - 1, mode="clip") < x, ahead, count)

        found = lax.fori_loop(0, len(self.x).bit_length() - 1, halve, jnp.zeros_like(x, jnp.int32))
        return jnp.minimum(found, self.size)


class Target(NamedTuple):
    """What each lane is to fit, at one evaluation point or at several."""

    point: Array
    omit: Array | None  # The row that each point leaves out, for cross-validation.
    bandwidth: Array
    tau: Array
    smoothing: Array

    def ahead(self, position: Array, size: int) -> "Target":
        """Each lane's `size` points from `position` on."""
        point, omit = jax.tree.map(lambda values: ahead(values, position, size), self[:2])
        return self._replace(point=point, omit=omit)

    def weigh(self, kernel: Kernel, rows: Rows) -> Array:
        """Row weight times kernel weight: of several rows at one point, or of one at several."""
        weight = rows.weight * kernel((rows.x - self.point) / self.bandwidth)
        return weight if self.omit is None else jnp.where(rows.row == self.omit, 0, weight)

    def margin(self) -> Array:
        """A distance in x that covers the rounding of a window's edges."""
        return 4 * jnp.finfo(self.point.dtype).eps * (abs(self.point) + self.bandwidth)


class Window(NamedTuple):
    """For each lane, the rows from `start` up to `stop`, to be visited in blocks."""

    table: Table
    start: Array
    stop: Array
    block: int

    def rows(self, offset: Array | int = 0) -> Rows:
        first = self.start + offset
        row = first + jnp.arange(self.block, dtype=jnp.int32)[None]
        cut = jax.vmap(_slice, (None, 0, None))
        x, y, weight = (cut(column, first, self.block) for column in self.table[:3])
        return Rows(x, y, weight, row).only(row < self.stop)

    def only(self, keep: Array) -> "Window":
        """Empty the windows of the other lanes, so that they lengthen no loop."""
        return self._replace(stop=jnp.where(keep, self.stop, self.start))

    def fold(self, update: Callable[[T, Rows], T], initial: T) -> T:
        """Run `update` over the blocks. Their number is traced, so any bandwidth will do."""
        blocks = -(-jnp.max(self.stop - self.start) // self.block)

        def visit(at: Array, total: T) -> T:
            return update(total, self.rows(at * self.block))

        return lax.fori_loop(jnp.int32(0), blocks, visit, initial)

    def total(self, terms: Callable[[Rows], Sequence[Array]]) -> list[Array]:
        """The sum of each of `terms(rows)` over the window."""
        count = len(jax.eval_shape(lambda: terms(self.rows())))
        zero = jnp.zeros((len(self.start), count), self.table.x.dtype)
        return columns(self.fold(lambda total, rows: total + row_sums(terms(rows)), zero))


def locate(
    kernel: Kernel, table: Table, target: Target, further: float = 0
) -> tuple[Array, Array, Array]:
    """Start and stop of the rows that carry weight, and whether a Gaussian window is sparse.

    A Gaussian window also serves points up to `further` bandwidths on.
    """

    def within(radius: Array | float, further: float = 0) -> tuple[Array, Array]:
        reach = radius * target.bandwidth + target.margin()
        ends = [target.point - reach, target.point + reach + further * target.bandwidth]
        start, stop = columns(table.rank(join(ends)))
        return start, stop

    if kernel.kinks:
        return *within(kernel.reach), jnp.zeros_like(target.point, bool)
    start, stop = within(_CORE)  # A row is ignored at each end, since it may be the one left out.
    spread = table.at(stop - 2).x - table.at(start + 1).x
    sparse = (stop - start < 4) | (spread < 0.01 * target.bandwidth)
    return *within(jnp.where(sparse, kernel.reach, _NEAR).astype(spread.dtype), further), sparse


def kernel_sums(kernel: Kernel, rows: Rows, values: Array, target: Target) -> Array:
    """Kernel-weighted sums of `values` (lanes, kinds, rows), as (lanes, kinds, points)."""
    weight = kernel((rows.x[:, :, None] - target.point[:, None]) / target.bandwidth[:, None])
    if target.omit is not None:
        weight = jnp.where(rows.row[:, :, None] == target.omit[:, None], 0, weight)
    return matmul(values, weight)


def row_sums(terms: Sequence[Array]) -> Array:
    """Several sums in one pass over the rows, as (lanes, terms)."""
    zeros = [jnp.zeros((), term.dtype) for term in terms]
    sums = lax.reduce(list(terms), zeros, lambda a, b: list(map(operator.add, a, b)), (1,))
    return jnp.stack(sums, axis=1)


def _slice(values: Array, start: Array, size: int) -> Array:
    return lax.dynamic_slice_in_dim(values, start[0], size, -1, allow_negative_indices=False)


def ahead(values: Array, position: Array, size: int) -> Array:
    """Each lane's `size` entries from `position` on, along the last axis."""
    return jax.vmap(_slice, (0, 0, None))(values, position, size)


def join(parts: Sequence[Array]) -> Array:
    return jnp.concatenate(parts, axis=1)


def columns(values: Array) -> list[Array]:
    return list(jnp.split(values, values.shape[1], axis=1))


def scramble(row: Array) -> Array:
    """A fixed pseudo-random int32 for each row number."""
    bits = row.astype(jnp.uint32) + jnp.uint32(2)
    for multiplier in (0x9E3779B1, 0x85EBCA77):
        bits *= jnp.uint32(multiplier)
        bits ^= bits >> 15
    return bits.view(jnp.int32)
