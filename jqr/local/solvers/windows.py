"""The sorted data, and each lane's kernel window on them."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import matmul
from jqr.local.kernels import Kernel

NO_ROW = -1

# Radii of Gaussian windows, in standard deviations. A row beyond the outer radius weighs under
# 1e-19 of one within the inner radius, so it matters only if those rows do not determine a line.
_INNER_RADIUS, OUTER_RADIUS = 3.0, 10.0
_LEAST_RANGE = 0.01  # Rows that span fewer bandwidths than this do not determine a slope.
_EDGE_ROUNDING = 4  # A bound, in machine epsilons, on the relative error of a window's edge.


class WindowRows(NamedTuple):
    """Some rows for each lane, as arrays of shape (lanes, rows). An unused place has weight 0."""

    x: Array
    y: Array
    weight: Array
    row: Array  # The row's number in the sorted data.

    def only(self, keep: Array) -> "WindowRows":
        """The same rows, with weight 0 where `keep` is false."""
        return self._replace(weight=jnp.where(keep, self.weight, 0))


class SortedRows(NamedTuple):
    """The observations in standard units, sorted by x and padded.

    Attributes:
        x, y, weight: Vectors of one length. The padding has weight 0 and repeats the last x.
        size: The number of rows before the padding, all of which have a positive weight.
        y_magnitude: The typical size of y before it was centred, which sets its rounding error.
    """

    x: Array
    y: Array
    weight: Array
    size: Array
    y_magnitude: Array

    def at(self, row: Array) -> WindowRows:
        """The rows with these numbers. A number out of range gives the nearest row."""
        x, y, weight = (jnp.take(v, row, mode="clip") for v in (self.x, self.y, self.weight))
        return WindowRows(x, y, weight, row)

    def rank(self, x: Array) -> Array:
        """The number of rows to the left of `x`, by bisection. The length must be a power of 2."""

        def halve(step: Array, count: Array) -> Array:
            ahead = count + (len(self.x) >> (step + 1)).astype(jnp.int32)
            return jnp.where(jnp.take(self.x, ahead - 1, mode="clip") < x, ahead, count)

        found = lax.fori_loop(0, len(self.x).bit_length() - 1, halve, jnp.zeros_like(x, jnp.int32))
        return jnp.minimum(found, self.size)


class Target(NamedTuple):
    """What each lane is to fit.

    Attributes:
        point: The evaluation points, of shape (lanes, points).
        left_out: For cross-validation, the row that the fit at each point leaves out.
        bandwidth, tau, smoothing: Those of the lane's curve, of shape (lanes, 1).
    """

    point: Array
    left_out: Array | None
    bandwidth: Array
    tau: Array
    smoothing: Array

    def map_points(self, function: Callable[[Array], Array]) -> "Target":
        """Apply a function to the fields that run over the points."""
        point, left_out = jax.tree.map(function, (self.point, self.left_out))
        return self._replace(point=point, left_out=left_out)

    def cut(self, position: Array, size: int) -> "Target":
        """Each lane's `size` points from its `position` on."""
        return self.map_points(lambda values: lane_slice(values, position, size))

    def weights(self, kernel: Kernel, rows: WindowRows) -> Array:
        """Row weight times kernel weight, of several rows at one point or one row at several."""
        weight = rows.weight * kernel((rows.x - self.point) / self.bandwidth)
        return weight if self.left_out is None else jnp.where(rows.row == self.left_out, 0, weight)

    def margin(self) -> Array:
        """A distance in x that covers the rounding error of a window's edges."""
        eps = jnp.finfo(self.point.dtype).eps
        return _EDGE_ROUNDING * eps * (abs(self.point) + self.bandwidth)


class Window(NamedTuple):
    """For each lane, the rows from `start` up to `stop`, to be read `block` rows at a time."""

    data: SortedRows
    start: Array
    stop: Array
    block: int

    def rows(self, offset: Array | int = 0) -> WindowRows:
        """The block that begins `offset` rows into each window."""
        data, first = self.data, self.start + offset
        row = first + jnp.arange(self.block, dtype=jnp.int32)[None]
        cut = jax.vmap(_slice, (None, 0, None))
        x, y, weight = (cut(column, first, self.block) for column in (data.x, data.y, data.weight))
        return WindowRows(x, y, weight, row).only(row < self.stop)

    def middle_row(self) -> WindowRows:
        return self.data.at(jnp.maximum((self.start + self.stop - 1) // 2, 0))

    def only(self, keep: Array) -> "Window":
        """Empty the windows of the lanes where `keep` is false, so that they lengthen no loop."""
        return self._replace(stop=jnp.where(keep, self.stop, self.start))

    def fold[T](self, update: Callable[[T, WindowRows], T], initial: T) -> T:
        """Accumulate `update` over the blocks. Their number is traced, so any bandwidth will do."""
        blocks = -(-jnp.max(self.stop - self.start) // self.block)

        def visit(at: Array, total: T) -> T:
            return update(total, self.rows(at * self.block))

        return lax.fori_loop(jnp.int32(0), blocks, visit, initial)

    def total(self, terms: Callable[[WindowRows], Sequence[Array]]) -> list[Array]:
        """The sum over the window of each of `terms(rows)`, of shape (lanes, 1)."""
        count = len(jax.eval_shape(lambda: terms(self.rows())))
        zero = jnp.zeros((len(self.start), count), self.data.x.dtype)
        return columns(self.fold(lambda total, rows: total + row_sums(terms(rows)), zero))


def locate_window(
    kernel: Kernel, data: SortedRows, target: Target, block: int, further: float = 0
) -> tuple[Window, Array]:
    """The rows that carry weight at each lane's one point, and whether the window is sparse.

    Only a Gaussian window can be sparse: the rows near the point do not determine a line, so it
    takes in the kernel's far tails. It also serves points up to `further` bandwidths to the right.
    """

    def within(radius: Array | float, further: float = 0) -> Window:
        reach = radius * target.bandwidth + target.margin()
        ends = [target.point - reach, target.point + reach + further * target.bandwidth]
        start, stop = columns(data.rank(join(ends)))
        return Window(data, start, stop, block)

    if kernel.kinks:
        return within(kernel.support), jnp.zeros_like(target.point, bool)
    # A line needs two rows, not counting the one at each end, which may be the row left out.
    inner = within(_INNER_RADIUS)
    x_range = data.at(inner.stop - 2).x - data.at(inner.start + 1).x
    sparse = (inner.stop - inner.start < 4) | (x_range < _LEAST_RANGE * target.bandwidth)
    radius = jnp.where(sparse, kernel.support, OUTER_RADIUS).astype(x_range.dtype)
    return within(radius, further), sparse


def kernel_sums(kernel: Kernel, rows: WindowRows, values: Array, target: Target) -> Array:
    """Kernel-weighted sums of `values` (lanes, terms, rows), as (lanes, terms, points)."""
    weight = kernel((rows.x[:, :, None] - target.point[:, None]) / target.bandwidth[:, None])
    if target.left_out is not None:
        weight = jnp.where(rows.row[:, :, None] == target.left_out[:, None], 0, weight)
    return matmul(values, weight)


def row_sums(terms: Sequence[Array]) -> Array:
    """Several sums in one pass over the rows, as (lanes, terms)."""
    zeros = [jnp.zeros((), term.dtype) for term in terms]
    sums = lax.reduce(list(terms), zeros, lambda a, b: list(map(operator.add, a, b)), (1,))
    return jnp.stack(sums, axis=1)


def _slice(values: Array, start: Array, size: int) -> Array:
    return lax.dynamic_slice_in_dim(values, start[0], size, -1, allow_negative_indices=False)


def lane_slice(values: Array, position: Array, size: int) -> Array:
    """Each lane's `size` entries from its `position` on, along the last axis."""
    return jax.vmap(_slice, (0, 0, None))(values, position, size)


def join(parts: Sequence[Array]) -> Array:
    """Concatenate each lane's entries."""
    return jnp.concatenate(parts, axis=1)


def join_rows(parts: Sequence[WindowRows]) -> WindowRows:
    """Concatenate each lane's rows."""
    return jax.tree.map(lambda *fields: join(fields), *parts)


def columns(values: Array) -> list[Array]:
    """Split an array of shape (lanes, k) into k arrays of shape (lanes, 1)."""
    return list(jnp.split(values, values.shape[1], axis=1))


def row_hash(row: Array) -> Array:
    """A fixed pseudo-random int32 for each row number, by multiplicative hashing."""
    bits = row.astype(jnp.uint32) + jnp.uint32(2)
    for multiplier in (0x9E3779B1, 0x85EBCA77):
        bits *= jnp.uint32(multiplier)
        bits ^= bits >> 15
    return bits.view(jnp.int32)
