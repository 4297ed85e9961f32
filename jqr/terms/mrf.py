"""Markov random fields: effects of regions, drawn toward those of their neighbours."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import numpy as np

from jqr import checks
from jqr.archive import storable
from jqr.precision import STATIC, AnyArray, is_traced
from jqr.terms.base import Basis, Links, Rows, Term, check_size
from jqr.terms.variables import Label, Labels, canonical, distinct, in_order

Edge = tuple[Label | None, Label | None]


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Field(Term):
    edges: tuple[tuple[int, int], ...] = field(metadata=STATIC)

    def settled(self, weight: AnyArray) -> Self:
        return self  # Regions without data stay on the map.

    def rows(self) -> Rows:
        codes = self.variables[0].filled()[:, None]
        return Rows(codes, np.ones(codes.shape))

    def basis(self, rows: Rows, weight: AnyArray) -> Basis:
        size = len(self.variables[0].labels)
        return Basis(*_penalty(self.edges, size), centre=rows.mean(weight, size))


def _penalty(edges: tuple[tuple[int, int], ...], size: int) -> tuple[np.ndarray, None, Links]:
    """The graph's Laplacian, made proper by a ridge on the mean of each of its components."""
    from scipy import sparse

    ends = np.array(edges, np.int32).reshape(-1, 2).T
    adjacency = sparse.coo_array((np.ones(len(edges)), tuple(ends)), (size, size))
    adjacency = adjacency + adjacency.T
    count, component = sparse.csgraph.connected_components(adjacency)
    # The intercept takes up the mean of a connected map, so one region can stand for it.
    members = np.arange(size if count > 1 else 1)
    shares = 1 / np.bincount(component[members])[component[members]]
    means = sparse.coo_array((shares, (component[members], members)), (count, size))
    penalty = sparse.coo_array(sparse.csgraph.laplacian(adjacency) + means.T @ means)
    off = penalty.row != penalty.col
    return (
        penalty.diagonal()[None],
        None,
        Links(penalty.row[off], penalty.col[off], penalty.data[off]),
    )


def _read_edges(neighbours: Any, regions: Any) -> tuple[list[Edge], bool]:
    """Pairs of labels, and whether the form that they came in names every region."""
    if hasattr(neighbours, "tocoo"):
        size = neighbours.shape[0]
        labels = list(map(canonical, range(size) if regions is None else regions))
        if neighbours.shape != (len(labels), len(labels)):
            raise ValueError(
                "A matrix of neighbours must be square, with a row for each of regions=."
            )
        pairs = zip(*neighbours.nonzero(), strict=True)
        return [(labels[a], labels[b]) for a, b in pairs] + [(a, None) for a in labels], True
    if isinstance(neighbours, Mapping):
        listing = ((a, b) for a, others in neighbours.items() for b in [None, *others])
        return [(canonical(a), canonical(b)) for a, b in listing], True
    table = np.asarray(neighbours, object)
    if table.ndim != 2 or table.shape[1] != 2:
        raise ValueError(
            "neighbours must be two columns of region labels, a mapping from each region to its "
            f"neighbours, or a scipy.sparse matrix; not of shape {table.shape}."
        )
    listed = [(canonical(a), None) for a in (() if regions is None else regions)]
    return [(canonical(a), canonical(b)) for a, b in table] + listed, regions is not None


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
    pairs, complete = _read_edges(neighbours, regions)
    labels = in_order(label for pair in pairs for label in pair)
    if not complete and not is_traced(region):
        seen = in_order(distinct(name, region)[0])
        islands = in_order(set(seen) - set(labels))
        if islands and 2 * len(islands) <= len(seen):  # More than that is the wrong map.
            checks.warn(f"No edge of {name} names {checks.listing(islands)}: taken as islands.")
            labels = in_order(labels + islands)
    check_size(name, len(labels))
    code = {label: place for place, label in enumerate(labels)}
    linked = ((code[a], code[b]) for a, b in pairs if a is not None and b is not None and a != b)
    edges = tuple(sorted({(min(pair), max(pair)) for pair in linked}))
    return Field((Labels.read(name, region, labels),), name, edges)
