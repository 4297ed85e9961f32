"""Markov random fields: effects of regions, shrunk toward those of their neighbours."""

__lazy_modules__ = ["scipy.sparse", "scipy.sparse.csgraph"]

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain
from typing import ClassVar, Self, override

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components, laplacian

from jqr.core import checks, text
from jqr.core.dispatch import FloatArray, is_traced
from jqr.core.labels import Label, canonical, distinct, in_order
from jqr.io import documents
from jqr.io.documents import Document
from jqr.terms.base import Basis, Links, Rows, Syntax, Term, check_size
from jqr.terms.custom import SparseMatrix
from jqr.terms.variables import Labels, Variable

type Neighbours = ArrayLike | Mapping[Hashable, Iterable[Hashable]] | SparseMatrix
type Edges = tuple[tuple[int, int], ...]

# The squared mean of a connected component is a dense block of the penalty. Up to this many regions
# its entries are stored; beyond, their number would exceed that of the edges by far.
_SMALL_COMPONENT = 32


def mrf(
    region: ArrayLike,
    neighbours: Neighbours,
    *,
    regions: Iterable[Hashable] | None = None,
    name: str = "mrf",
) -> Term:
    """An effect for each region, with mean zero over the rows.

    The penalty is the sum of squared differences between neighbours. If the map is in several
    parts, the squared mean of each part is added, so that an island is a random effect.

    Args:
        region: Each row's label, (rows,).
        neighbours: Two columns of labels, a mapping from each label to those of its neighbours,
            or a scipy.sparse adjacency matrix. An edge counts once, however often it is given.
        regions: All the labels: those of a matrix's rows, or of a map with islands. Without it,
            a region that is in the data and in no listed edge is an island, with a warning.
        name: What summaries and plots call the term.

    Returns:
        A term with a coefficient for each region of the map, in sorted order, and one penalty.

    References:
        Rue and Held (2005), Gaussian Markov Random Fields: Theory and Applications, chapter 3.

    Example:
        >>> mrf(["north", "south"], [("north", "middle"), ("middle", "south")]).edges
        ((0, 1), (0, 2))
    """
    pairs, every = _read_edges(neighbours, regions)
    named, index = distinct("neighbours", np.fromiter(chain.from_iterable(pairs), object))
    labels = in_order([*named, *map(canonical, () if every is None else every)])
    if every is None and not is_traced(region):
        seen = in_order(distinct(name, region)[0])
        islands = in_order(set(seen) - set(labels))
        if islands and 2 * len(islands) <= len(seen):  # More than that is the wrong map.
            checks.warn(f"No edge of {name} names {text.listing(islands)}: taken as islands.")
            labels = in_order(labels + islands)
    check_size(name, len(labels))
    code: dict[Label | None, int] = {label: at for at, label in enumerate(labels)}
    ends = np.array([code.get(label, -1) for label in named], int)[index].reshape(-1, 2)
    low, high = ends.min(1), ends.max(1)
    keys = np.unique((low * len(labels) + high)[(low >= 0) & (low < high)])
    edges = tuple(divmod(key, len(labels)) for key in keys.tolist())
    return MarkovRandomField((Labels.read(name, region, labels),), name, edges)


def _read_edges(
    neighbours: Neighbours, regions: Iterable[Hashable] | None
) -> tuple[Sequence[Sequence[Hashable]], Iterable[Hashable] | None]:
    """Pairs of labels; and every region, if the form that they came in names them all."""
    if isinstance(neighbours, SparseMatrix):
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


class MarkovRandomField(Term):
    """g_region, with the penalty of an intrinsic Gaussian Markov random field."""

    edges: Edges = jax.tree.static()  # Each pair of neighbours once, as indices among the labels.

    syntax: ClassVar = Syntax("mrf", mrf, ("labels",), needs_map=True)
    on_map: ClassVar = True

    @override
    def settled(self, weight: FloatArray) -> Self:
        return self  # Regions without data stay on the map.

    @override
    def rows(self) -> Rows:
        codes = self.factors[0].filled()[:, None]
        return Rows(codes, np.ones(codes.shape))

    @override
    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        size = len(self.factors[0].labels)
        return _penalty(self.edges, size)._replace(centre=rows.mean(weight, size))

    @override
    def options_to_document(self) -> Document:
        return {"edges": np.array(self.edges, np.int32).reshape(-1, 2)}

    @classmethod
    @override
    def from_document(cls, variables: tuple[Variable, ...], name: str, document: Document) -> Self:
        (region,) = variables
        if not isinstance(region, Labels):
            raise ValueError("regions must be labels")
        check_size(name, len(region.labels))
        edges = documents.indices(document, "edges", None, 2, within=range(len(region.labels)))
        return cls(variables, name, tuple((a, b) for a, b in edges.tolist()))


def _penalty(edges: Edges, size: int) -> Basis:
    """The graph's Laplacian, made proper by the squared mean of each connected component."""
    first, second = np.array(edges, np.int32).reshape(-1, 2).T
    ends = np.append(first, second), np.append(second, first)
    adjacency = coo_array((np.ones(2 * len(edges)), ends), (size, size))
    count, component = connected_components(adjacency)
    # The intercept takes up the mean of a connected map, so there one region can stand for it.
    averaged = np.arange(size if count > 1 else 1)
    sizes = np.bincount(component[averaged])
    shares = 1 / sizes[component[averaged]]
    means = csr_array((shares, (component[averaged], averaged)), (count, size))
    small, large = means[sizes <= _SMALL_COMPONENT], means[sizes > _SMALL_COMPONENT]
    penalty = coo_array(laplacian(adjacency) + small.T @ small)
    off = penalty.row != penalty.col
    row, column = (index[off].astype(np.int32) for index in penalty.coords)
    links = Links(row, column, penalty.data[off])
    return Basis(penalty.diagonal()[None], links=links, means=large.toarray())
