"""Markov random fields: effects of regions, drawn toward those of their neighbours."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import jax
import numpy as np

from jqr.core import checks, text
from jqr.core.dispatch import FloatArray, is_traced
from jqr.io.model_file import storable
from jqr.terms.base import Basis, Links, Rows, Term, check_size
from jqr.terms.variables import Labels, canonical, distinct, in_order

_SMALL_PART = 32  # Up to this many regions, the square of their mean is written out as links.


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Field(Term):
    edges: tuple[tuple[int, int], ...] = jax.tree.static()

    def settled(self, weight: FloatArray) -> Self:
        return self  # Regions without data stay on the map.

    def rows(self) -> Rows:
        codes = self.variables[0].filled()[:, None]
        return Rows(codes, np.ones(codes.shape))

    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        size = len(self.variables[0].labels)
        return _penalty(self.edges, size)._replace(centre=rows.mean(weight, size))


def _penalty(edges: tuple[tuple[int, int], ...], size: int) -> Basis:
    """The graph's Laplacian, made proper by a ridge on the mean of each of its parts."""
    from scipy import sparse

    first, second = np.array(edges, np.int32).reshape(-1, 2).T
    ends = np.append(first, second), np.append(second, first)
    adjacency = sparse.coo_array((np.ones(2 * len(edges)), ends), (size, size))
    count, part = sparse.csgraph.connected_components(adjacency)
    # The intercept takes up the mean of a connected map, so one region can stand for it.
    members = np.arange(size if count > 1 else 1)
    sizes = np.bincount(part[members])
    shares = 1 / sizes[part[members]]
    means = sparse.csr_array((shares, (part[members], members)), (count, size))
    small, large = means[sizes <= _SMALL_PART], means[sizes > _SMALL_PART]
    penalty = sparse.coo_array(sparse.csgraph.laplacian(adjacency) + small.T @ small)
    off = penalty.row != penalty.col
    row, column = (index[off].astype(np.int32) for index in penalty.coords)
    links = Links(row, column, penalty.data[off])
    return Basis(penalty.diagonal()[None], links=links, means=large.toarray())


def _read_edges(neighbours: Any, regions: Any) -> tuple[Any, Any]:
    """Pairs of labels; and every region, if the form that they came in names them all."""
    if hasattr(neighbours, "tocoo"):
        labels = list(range(neighbours.shape[0]) if regions is None else regions)
        if neighbours.shape != (len(labels), len(labels)):
            raise ValueError(
                "A matrix of neighbours must be square, with a row for each of regions=."
            )
        return [(labels[a], labels[b]) for a, b in zip(*neighbours.nonzero(), strict=True)], labels
    if isinstance(neighbours, Mapping):
        return [(a, b) for a, others in neighbours.items() for b in others], neighbours
    table = np.asarray(neighbours, object)
    if table.ndim != 2 or table.shape[1] != 2:
        raise ValueError(
            "neighbours must be two columns of region labels, a mapping from each region to its "
            f"neighbours, or a scipy.sparse matrix; not of shape {table.shape}."
        )
    return table.tolist(), regions


def mrf(region: Any, neighbours: Any, *, regions: Any = None, name: str = "mrf") -> Term:
    """An effect for each region, with mean zero over the rows.

    The penalty is the sum of squared differences between neighbours. If the map is in several
    parts, the squared mean of each part is added, so that an island is a random effect.

    Args:
        region: Each row's label.
        neighbours: Two columns of labels, a mapping from each label to those of its neighbours,
            or a scipy.sparse adjacency matrix. An edge counts once, however often it is given.
        regions: All the labels: those of a matrix's rows, or of a map with islands. Without it,
            a region that is in the data and in no listed edge is an island, with a warning.
    """
    pairs, every = _read_edges(neighbours, regions)
    named, places = distinct("neighbours", np.fromiter(chain.from_iterable(pairs), object))
    labels = in_order([*named, *map(canonical, () if every is None else every)])
    if every is None and not is_traced(region):
        seen = in_order(distinct(name, region)[0])
        islands = in_order(set(seen) - set(labels))
        if islands and 2 * len(islands) <= len(seen):  # More than that is the wrong map.
            checks.warn(f"No edge of {name} names {text.listing(islands)}: taken as islands.")
            labels = in_order(labels + islands)
    check_size(name, len(labels))
    code: dict[Any, int] = {label: place for place, label in enumerate(labels)}
    ends = np.array([code.get(label, -1) for label in named], int)[places].reshape(-1, 2)
    low, high = ends.min(1), ends.max(1)
    keys = np.unique((low * len(labels) + high)[(low >= 0) & (low < high)])
    edges = tuple(divmod(key, len(labels)) for key in keys.tolist())
    return Field((Labels.read(name, region, labels),), name, edges)
