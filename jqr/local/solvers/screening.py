"""Screening: sum a window once for several points, and keep the rows that the line may cross.

A screen holds the solver's sums at each of some consecutive evaluation points, with the residuals
measured from a reference line. The rows nearest that line are the candidates. While the line stays
within `radius` of the reference, only candidates can change sides, so correcting for them gives
the sums of the whole window. Portnoy and Koenker (1997), The Gaussian hare and the Laplacian
tortoise, reduce a quantile regression to the rows near a preliminary fit in the same way.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.local.kernels import Kernel
from jqr.local.solvers.layout import SweepLayout
from jqr.local.solvers.least_squares import LineChange
from jqr.local.solvers.windows import (
    NO_ROW,
    SortedRows,
    Target,
    Window,
    WindowRows,
    columns,
    join,
    join_rows,
    kernel_sums,
    lane_slice,
    locate_window,
    row_sums,
)

NO_KEY = 0x7F800000  # The bits of float32 infinity.
_LARGEST_DISTANCE = 1e38  # It is finite in float32, so its key is below NO_KEY.


class Summand(NamedTuple):
    """Asks for the sums over the rows of K value (x - centre)^p, for each p below `powers`."""

    value: Array
    powers: int


class Screen(NamedTuple):
    """The sums of each lane's windows about a reference line, and the rows nearest that line.

    Attributes:
        candidates: The rows that may change sides.
        residual: Their residuals from the reference line.
        target: The evaluation points.
        totals: `weight_bound` and `sums` in one array, so that a step slices it only once.
        served: The number of leading points at which the sums are valid.
        centre: The x about which the sums' powers are taken.
        ends: The least and the greatest x in any of the windows, of shape (lanes, 2).
        radius: A lower bound on the absolute residual of every row that is not a candidate.
    """

    candidates: WindowRows
    residual: Array
    target: Target
    totals: Array
    served: Array
    centre: Array
    ends: Array
    radius: Array

    @property
    def weight_bound(self) -> Array:
        """An upper bound on the weight of each window, of shape (lanes, points)."""
        return self.totals[:, 0]

    @property
    def sums(self) -> Array:
        """The solver's sums, of shape (lanes, terms, points)."""
        return self.totals[:, 1:]

    @property
    def x_range(self) -> Array:
        return jnp.diff(self.ends)

    def cut(self, position: Array, size: int) -> "Screen":
        """The same screen at each lane's `size` points from its `position` on."""
        target, totals = self.target.cut(position, size), lane_slice(self.totals, position, size)
        return self._replace(target=target, totals=totals, served=self.served - position)

    def serves(self) -> Array:
        """Whether the sums are valid at each point, for the reference line."""
        return jnp.arange(self.totals.shape[2], dtype=jnp.int32)[None] < self.served

    def covers(self, kernel: Kernel, change: LineChange, radius: Array) -> Array:
        """Whether each point is served, and the change stays below `radius` over its window."""
        reach, (height, slope) = kernel.support * self.target.bandwidth, change
        left = jnp.maximum(self.target.point - reach, self.ends[:, :1]) - self.centre
        right = jnp.minimum(self.target.point + reach, self.ends[:, 1:]) - self.centre
        largest = jnp.maximum(abs(height + slope * left), abs(height + slope * right))
        return self.serves() & (largest < radius)

    def corrected(self, kernel: Kernel, changes: list[Summand]) -> list[Array]:
        """Each of the sums, after the candidates' summands have changed by `changes`."""
        values = _powers(changes, self.candidates.x - self.centre)
        change = kernel_sums(kernel, self.candidates, values, self.target)
        return list(jnp.unstack(self.sums + change, axis=1))


def distance_key(distance: Array) -> Array:
    """An int32 that sorts as `distance` does. Its low bits can be overwritten with an index."""
    single = jnp.minimum(distance, _LARGEST_DISTANCE).astype(jnp.float32)
    return lax.bitcast_convert_type(single, jnp.int32)


def _powers(summands: list[Summand], dx: Array) -> Array:
    return jnp.stack([value * dx**p for value, powers in summands for p in range(powers)], axis=1)


def _extent(
    kernel: Kernel, data: SortedRows, first: Target, layout: SweepLayout
) -> tuple[Window, list[Window], Array]:
    """How far a screen reaches from its `first` point.

    Returns:
        All the rows that it needs; for each kink of the kernel, the rows that pass it next as the
        point moves right; and the last point at which no other row has passed a kink.
    """
    if not kernel.kinks:
        window, sparse = locate_window(kernel, data, first, layout.block, kernel.max_shift)
        return window, [], first.point + jnp.where(sparse, 0, kernel.max_shift * first.bandwidth)
    offsets = jnp.asarray(kernel.kinks, data.x.dtype)[None] * first.bandwidth
    # Rows tied at the leading edge may all be in the first window, so its end is looked up too.
    end = first.point + first.bandwidth + first.margin()
    ranks = data.rank(join([first.point + offsets - first.margin(), end]))
    starts, end = ranks[:, :-1], ranks[:, -1:]
    stops = jnp.minimum(starts + layout.screen_points, data.size)
    passes = jnp.where(stops < data.size, data.at(stops).x - offsets - first.margin(), jnp.inf)
    window = Window(data, starts[:, :1], jnp.maximum(stops[:, -1:], end), layout.block)
    # In a narrow window the rows of two kinks overlap, and must be counted once.
    starts = jnp.maximum(starts, join([starts[:, :1], stops[:, :-1]]))
    near_kinks = [
        Window(data, start, stop, layout.screen_points)
        for start, stop in zip(columns(starts), columns(stops), strict=True)
    ]
    return window, near_kinks, passes.min(1, keepdims=True)


def _moments(
    kernel: Kernel, weight: Array, summands: list[Summand], u: Array, piece: Array
) -> Array:
    """A bound on the total weight, then the moments that `_expand` needs, as (lanes, moments)."""
    u = jnp.clip(u, -2 * kernel.support, 2 * kernel.support)  # The envelope is 0 out there.
    envelopes = kernel.envelopes(u, piece)
    products = [weight * envelopes[0]]
    for value, powers in summands:
        for envelope in envelopes:
            products.append(value * envelope)
            for _ in range(kernel.order + powers - 2):
                products.append(products[-1] * u)
    return row_sums(products)


def _expand(
    kernel: Kernel, moments: Array, summands: list[Summand], target: Target, centre: Array
) -> Array:
    """Turn `_moments` into the screen's totals at each point, as (lanes, terms, points)."""
    shift = (target.point - centre) / target.bandwidth
    shift = jnp.clip(shift, -kernel.max_shift, kernel.max_shift)
    coefficients = kernel.coefficients(shift)
    weight, *rest = columns(moments)
    sums = [weight + jnp.zeros_like(shift)]
    for _, powers in summands:
        own = [[rest.pop(0) for _ in range(kernel.order + powers - 1)] for _ in coefficients]
        for p in range(powers):
            pairs = (zip(c, m[p:], strict=False) for c, m in zip(coefficients, own, strict=True))
            sums.append(target.bandwidth**p * sum(a * b for pair in pairs for a, b in pair))
    return jnp.stack(sums, axis=1)


def _keep_nearest(kept: Array, keys: Array, groups: int) -> Array:
    """Merge a block's keys into each group's smallest so far, of shape (ranks, lanes * groups)."""
    dealt = keys.reshape(len(keys), -1, groups).swapaxes(0, 1).reshape(-1, kept.shape[1])
    pool = jnp.concatenate([kept, dealt])

    def take(rank: Array, found: Array) -> Array:
        above = pool > jnp.where(rank > 0, found[rank - 1], -1)[None]
        return found.at[rank].set(jnp.where(above, pool, NO_KEY).min(0))

    return lax.fori_loop(0, len(kept), take, kept)


def screen_windows(
    kernel: Kernel,
    residual: Callable[[WindowRows], Array],
    summands: Callable[[WindowRows, Array], list[Summand]],
    data: SortedRows,
    target: Target,
    length: Array,
    layout: SweepLayout,
) -> Screen:
    """Screen each lane, for `length` points at most, about the line that `residual` measures from.

    Rows are dealt into groups in turn, and each group keeps those nearest the line. That needs no
    sort and no threshold, and is valid because the radius is measured on the rows not kept.

    Most rows stay on one polynomial piece of the kernel for all the points, and enter through
    their moments. The few that pass a kink are summed directly at each point.
    """
    lanes, groups = layout.lanes, layout.groups
    first = target._replace(point=target.point[:, :1])
    window, near_kinks, limit = _extent(kernel, data, first, layout)
    served = (target.point <= limit) | (target.point == first.point)
    last = jnp.where(served, target.point, first.point).max(1, keepdims=True)
    start, centre = window.start, (first.point + last) / 2
    end = last + kernel.support * target.bandwidth + first.margin()
    index_bits = (1 << (layout.rows // groups).bit_length()) - 1

    def own_summands(rows: WindowRows) -> list[Summand]:
        return summands(rows, residual(rows))

    def moments_between_kinks(rows: WindowRows) -> Array:
        for near in near_kinks:
            rows = rows.only((rows.row < near.start) | (rows.row >= near.stop))
        u, piece = ((rows.x - origin) / target.bandwidth for origin in (centre, first.point))
        return _moments(kernel, rows.weight, own_summands(rows), u, piece)

    def add_block(so_far: tuple[Array, Array], rows: WindowRows) -> tuple[Array, Array]:
        nearest, moments = so_far
        place_in_group = (rows.row - start) >> (groups.bit_length() - 1)
        keys = distance_key(abs(residual(rows))) & ~index_bits | place_in_group
        keys = jnp.where((rows.weight > 0) & (rows.x <= end), keys, NO_KEY)
        return _keep_nearest(nearest, keys, groups), moments + moments_between_kinks(rows)

    # Each group keeps one key more than it has candidates, which gives the radius.
    nearest = jnp.full((layout.group_size + 1, lanes * groups), NO_KEY, jnp.int32)
    moments = jnp.zeros_like(jax.eval_shape(lambda: moments_between_kinks(window.rows())))
    nearest, moments = window.only(length > 0).fold(add_block, (nearest, moments))
    nearest = nearest.reshape(-1, lanes, groups).swapaxes(0, 1)
    keys, first_out = nearest[:, :-1].reshape(lanes, -1), nearest[:, -1].min(1, keepdims=True)
    group = jnp.arange(keys.shape[1], dtype=jnp.int32)[None] % groups
    row = start + (keys & index_bits) * groups + group
    candidates = data.at(jnp.where(keys < NO_KEY, row, NO_ROW)).only(keys < NO_KEY)
    radius = jnp.where(first_out < NO_KEY, first_out & ~index_bits, NO_KEY).view(jnp.float32)

    totals = _expand(kernel, moments, own_summands(candidates), target, centre)
    if near_kinks:
        rows = join_rows([near.rows() for near in near_kinks])
        values = _powers([Summand(rows.weight, 1), *own_summands(rows)], rows.x - centre)
        totals += kernel_sums(kernel, rows, values, target._replace(left_out=None))
    if target.left_out is not None:  # The row left out is at its own point, where K is 1.
        rows = data.at(target.left_out)
        totals = totals.at[:, 1:].add(-_powers(own_summands(rows), rows.x - centre))
    return Screen(
        candidates=candidates,
        residual=residual(candidates),
        target=target,
        totals=totals,
        served=jnp.minimum(served.sum(1, keepdims=True, dtype=jnp.int32), length),
        centre=centre,
        ends=jnp.minimum(data.at(join([start, window.stop - 1])).x, end),
        radius=radius.astype(centre.dtype),
    )
