"""Screening: sum a window once for a run of points, and keep the rows that the line may cross.

A screen holds the solver's sums at every point of the run, with each row on the side of the line
where it lay. While the line stays within `radius` of where it was, only the candidates can have
changed sides, so correcting for them gives the sums of the whole window.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.local.kernels import Kernel
from jqr.local.solvers.layout import Layout
from jqr.local.solvers.windows import (
    NO_ROW,
    Rows,
    Table,
    Target,
    Window,
    ahead,
    columns,
    join,
    kernel_sums,
    locate,
    row_sums,
)

NO_KEY = 0x7F800000  # The bits of float32 infinity.

# A pair (v, q) asks for the sums of K v (x - centre)^p for each p below q.
Terms = list[tuple[Array, int]]


class Screen(NamedTuple):
    candidates: Rows
    residual: Array  # The candidates' residuals when they were screened.
    run: Target
    sums: Array  # (lanes, kinds, points). The first kind is a bound on the window's weight.
    served: Array  # How many points of the run the sums are good for.
    centre: Array
    ends: Array  # The least and greatest x in the run's windows.
    radius: Array

    def ahead(self, position: Array, size: int) -> "Screen":
        """The same screen, cut to `size` points from `position` on."""
        run, sums = self.run.ahead(position, size), ahead(self.sums, position, size)
        return self._replace(run=run, sums=sums, served=self.served - position)

    def serves(self) -> Array:
        return jnp.arange(self.sums.shape[2], dtype=jnp.int32)[None] < self.served

    def covers(self, kernel: Kernel, height: Array, slope: Array) -> Array:
        """Whether the sums hold at each point for a line that has moved by height + slope dx."""
        reach = kernel.reach * self.run.bandwidth
        left = jnp.maximum(self.run.point - reach, self.ends[:, :1]) - self.centre
        right = jnp.minimum(self.run.point + reach, self.ends[:, 1:]) - self.centre
        drift = jnp.maximum(abs(height + slope * left), abs(height + slope * right))
        return self.serves() & (drift < self.radius)

    def corrected(self, kernel: Kernel, changes: Terms) -> list[Array]:
        """The sums, after the candidates' terms have changed by `changes`."""
        values = _powers(changes, self.candidates.x - self.centre)
        change = kernel_sums(kernel, self.candidates, values, self.run)
        return list(jnp.unstack(self.sums[:, 1:] + change, axis=1))


def distance_key(distance: Array) -> Array:
    """An integer that orders as `distance` does; its low bits can be spared to say whose it is."""
    return lax.bitcast_convert_type(jnp.minimum(distance, 1e38).astype(jnp.float32), jnp.int32)


def _powers(terms: Terms, dx: Array) -> Array:
    return jnp.stack([value * dx**p for value, count in terms for p in range(count)], axis=1)


def _extent(
    kernel: Kernel, table: Table, first: Target, layout: Layout
) -> tuple[Window, list[Window], Array]:
    """A run's rows, the next ones to pass each kink, and the last point before another does."""
    if not kernel.kinks:
        start, stop, sparse = locate(kernel, table, first, kernel.stride)
        limit = first.point + jnp.where(sparse, 0, kernel.stride * first.bandwidth)
        return Window(table, start, stop, layout.block), [], limit
    offsets = jnp.asarray(kernel.kinks, table.x.dtype)[None] * first.bandwidth
    # Rows tied at the leading edge may all be in the first window, so its end is looked up too.
    end = first.point + first.bandwidth + first.margin()
    ranks = table.rank(join([first.point + offsets - first.margin(), end]))
    starts, end = ranks[:, :-1], ranks[:, -1:]
    stops = jnp.minimum(starts + layout.run, table.size)
    passes = jnp.where(stops < table.size, table.at(stops).x - offsets - first.margin(), jnp.inf)
    window = Window(table, starts[:, :1], jnp.maximum(stops[:, -1:], end), layout.block)
    starts = jnp.maximum(starts, join([starts[:, :1], stops[:, :-1]]))  # Narrow windows overlap.
    edges = [
        Window(table, start, stop, layout.run)
        for start, stop in zip(columns(starts), columns(stops), strict=True)
    ]
    return window, edges, passes.min(1, keepdims=True)


def _moments(kernel: Kernel, terms: Terms, u: Array, piece: Array) -> Array:
    """The gross weight, then the moments that `_expand` needs for each term."""
    u = jnp.clip(u, -2 * kernel.reach, 2 * kernel.reach)  # Rows out there have no carrier.
    carriers = kernel.carriers(u, piece)
    products = [terms[0][0] * carriers[0]]
    for value, count in terms[1:]:
        for carrier in carriers:
            products.append(value * carrier)
            for _ in range(kernel.order + count - 2):
                products.append(products[-1] * u)
    return row_sums(products)


def _expand(kernel: Kernel, moments: Array, counts: list[int], run: Target, centre: Array) -> Array:
    """Turn moments into the sums at each point of the run."""
    shift = jnp.clip((run.point - centre) / run.bandwidth, -kernel.stride, kernel.stride)
    coefficients = kernel.coefficients(shift)
    mass, *rest = columns(moments)
    sums = [mass + jnp.zeros_like(shift)]
    for count in counts[1:]:
        width = kernel.order + count - 1
        own = [[rest.pop(0) for _ in range(width)] for _ in coefficients]
        for p in range(count):
            pairs = (zip(c, m[p:], strict=False) for c, m in zip(coefficients, own, strict=True))
            sums.append(run.bandwidth**p * sum(a * b for pair in pairs for a, b in pair))
    return jnp.stack(sums, axis=1)


def _keep_nearest(kept: Array, keys: Array, groups: int) -> Array:
    """Merge a block's keys into the smallest so far, which are (depth, lanes times groups)."""
    dealt = keys.reshape(len(keys), -1, groups).swapaxes(0, 1).reshape(-1, kept.shape[1])
    pool = jnp.concatenate([kept, dealt])

    def take(rank: Array, found: Array) -> Array:
        above = pool > jnp.where(rank > 0, found[rank - 1], -1)[None]
        return found.at[rank].set(jnp.where(above, pool, NO_KEY).min(0))

    return lax.fori_loop(0, len(kept), take, kept)


def screen(
    kernel: Kernel,
    residual: Callable[[Rows], Array],
    terms: Callable[[Rows, Array], Terms],
    table: Table,
    run: Target,
    length: Array,
    layout: Layout,
) -> Screen:
    """Screen each lane, for `length` points at most, about the line that `residual` measures from.

    Rows are dealt into groups in turn, and each group keeps its nearest. That needs no sort and no
    threshold, and it is sound because the radius is measured on the rows that were not kept.
    """
    lanes, groups = layout.lanes, layout.groups
    first = run._replace(point=run.point[:, :1])
    window, edges, limit = _extent(kernel, table, first, layout)
    served = (run.point <= limit) | (run.point == first.point)
    last = jnp.where(served, run.point, first.point).max(1, keepdims=True)
    start, centre = window.start, (first.point + last) / 2
    end = last + kernel.reach * run.bandwidth + first.margin()
    low = (1 << (layout.rows // groups).bit_length()) - 1

    def all_terms(rows: Rows) -> Terms:
        return [(rows.weight, 1), *terms(rows, residual(rows))]

    def inner_moments(rows: Rows) -> Array:
        for edge in edges:
            rows = rows.only((rows.row < edge.start) | (rows.row >= edge.stop))
        u, piece = ((rows.x - origin) / run.bandwidth for origin in (centre, first.point))
        return _moments(kernel, all_terms(rows), u, piece)

    def scan(total: tuple[Array, Array], rows: Rows) -> tuple[Array, Array]:
        turn = (rows.row - start) >> (groups.bit_length() - 1)
        keys = distance_key(abs(residual(rows))) & ~low | turn
        keys = jnp.where((rows.weight > 0) & (rows.x <= end), keys, NO_KEY)
        return _keep_nearest(total[0], keys, groups), total[1] + inner_moments(rows)

    nearest = jnp.full((layout.depth + 1, lanes * groups), NO_KEY, jnp.int32)
    moments = jnp.zeros_like(jax.eval_shape(lambda: inner_moments(window.rows())))
    nearest, moments = window.only(length > 0).fold(scan, (nearest, moments))
    nearest = nearest.reshape(-1, lanes, groups).swapaxes(0, 1)
    keys, first_out = nearest[:, :-1].reshape(lanes, -1), nearest[:, -1].min(1, keepdims=True)
    row = start + (keys & low) * groups + jnp.arange(keys.shape[1], dtype=jnp.int32)[None] % groups
    candidates = table.at(jnp.where(keys < NO_KEY, row, NO_ROW)).only(keys < NO_KEY)
    radius = jnp.where(first_out < NO_KEY, first_out & ~low, NO_KEY).view(jnp.float32)

    sums = _expand(kernel, moments, [count for _, count in all_terms(candidates)], run, centre)
    if edges:
        rows = Rows(*map(join, zip(*(edge.rows() for edge in edges), strict=True)))
        values = _powers(all_terms(rows), rows.x - centre)
        sums += kernel_sums(kernel, rows, values, run._replace(omit=None))
    if run.omit is not None:  # The row left out is at its own point, where K is 1.
        rows = table.at(run.omit)
        sums = sums.at[:, 1:].add(-_powers(all_terms(rows)[1:], rows.x - centre))
    return Screen(
        candidates=candidates,
        residual=residual(candidates),
        run=run,
        sums=sums,
        served=jnp.minimum(served.sum(1, keepdims=True, dtype=jnp.int32), length),
        centre=centre,
        ends=jnp.minimum(table.at(join([start, window.stop - 1])).x, end),
        radius=radius.astype(centre.dtype),
    )
