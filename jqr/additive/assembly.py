"""Assembling a model's terms into one design matrix and one set of penalties."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from jqr.core import text
from jqr.core.arrays import concatenated, matmul
from jqr.core.dispatch import FloatArray, Precision, is_traced, namespace
from jqr.linalg.banded_cholesky import banded_penalty
from jqr.linalg.design import Design, DesignShape, stored_coefficients
from jqr.linalg.penalty import MeanPenalty, OffDiagonal, Penalty
from jqr.terms.base import MAX_CORE, Basis, Rows, Term, check_size

# It makes theta from the saved coordinates of the intercept and of each term.
type JoinCoordinates = Callable[[Sequence[np.ndarray]], np.ndarray]

MAX_ENTRIES = 300_000_000  # Entries stored in the design: 3.6 GB with their indices.
MAX_CROSS = 100_000_000  # Grouped coordinates times core ones: 800 MB for each of a few copies.


class Storage(IntEnum):
    """How a term's columns are stored, in their order in the design; see `jqr.linalg.design`."""

    DENSE = 0  # Narrow, with every column written out, as for slopes.
    SPARSE = 1  # Narrow, with a few indexed entries in each row, as for splines.
    WIDE = 2
    GROUPED = 3


class Place(NamedTuple):
    """Where a term lies in the model. Grouped terms are interleaved, so their ranges have steps.

    Attributes:
        storage: How its columns are stored.
        columns: Its stored columns of the design.
        coordinates: Its entries of theta.
        entries: Its indexed entries in each row of the design.
        penalties: Its entries of the lambdas.
    """

    storage: Storage
    columns: range
    coordinates: range
    entries: range
    penalties: range


def as_slice(numbers: range) -> slice:
    return slice(numbers.start, numbers.stop, numbers.step)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Structure:
    """All that a model knows of its terms. It makes the design for any rows.

    Attributes:
        terms: The terms, with their ranges and levels fixed by the rows of the fit.
        transform: From the narrow coordinates to their coefficients.
        penalty: The penalty matrices, in the coordinates.
        centres: For each term that is fitted without centring, the mean of its rows; else None.
        weight: (rows,). The weights by which the terms were centred.
        places: Where each term lies.
        shape: The numbers of coordinates.
        unpenalised: The numbers of the coordinates that have no penalty.
    """

    terms: tuple[Term, ...]
    transform: FloatArray
    penalty: Penalty
    centres: tuple[FloatArray | None, ...]
    weight: FloatArray
    places: tuple[Place, ...] = jax.tree.static()
    shape: DesignShape = jax.tree.static()
    unpenalised: tuple[int, ...] = jax.tree.static()

    @property
    def names(self) -> list[str]:
        """The names of the terms, made unique."""
        return text.unique_names([term.name for term in self.terms])

    @property
    def rows(self) -> int:
        """The number of the caller's rows, if there is a term."""
        return len(self.terms[0].missing()) if self.terms else 0

    @property
    def term_of_coordinate(self) -> np.ndarray:
        """The term of each coordinate, counted from 1. The intercept's is 0."""
        owners = np.zeros(self.shape.size, np.int32)
        for term, place in enumerate(self.places, 1):
            owners[as_slice(place.coordinates)] = term
        return owners

    @property
    def term_of_penalty(self) -> np.ndarray:
        """The term of each penalty, counted from 1."""
        counts = np.array([len(place.penalties) for place in self.places], int)
        return np.repeat(np.arange(1, len(counts) + 1, dtype=np.int32), counts)

    def with_terms(
        self, terms: Sequence[Term], weight: FloatArray
    ) -> tuple["Structure", list[Rows]]:
        """As `assemble`, for the same terms with other spline bases."""
        sizes = [[margin.size for t in own for margin in t.margins] for own in (terms, self.terms)]
        if sizes[0] != sizes[1]:
            return assemble_settled(terms, weight)
        rows = [term.rows() for term in terms]
        transforms = [
            term.basis(own, weight).transform if place.storage <= Storage.SPARSE else None
            for term, own, place in zip(terms, rows, self.places, strict=True)
        ]
        return replace(
            self, terms=tuple(terms), transform=_transform(transforms, self.places)
        ), rows

    def design(self, rows: Sequence[Rows], precision: Precision, count: int) -> Design:
        """The design from each term's `count` rows."""
        xp, dtype = precision

        def joined(blocks: list[FloatArray], dtype: DTypeLike) -> FloatArray:
            parts = [xp.asarray(block.T, dtype) for block in blocks]
            return xp.concatenate([xp.zeros((0, count), dtype), *parts])

        dense, index, value = [xp.ones((count, 1), dtype)], [], []
        for term in _in_design_order(self.places):
            place, own = self.places[term], rows[term]
            if own.index is None:
                dense.append(own.value)
            else:
                index.append(place.columns.start + place.columns.step * own.index)
                value.append(own.value)
        return Design(
            dense=joined(dense, dtype),
            index=joined(index, np.int32),
            value=joined(value, dtype),
            transform=precision.cast(self.transform),
            shape=self.shape,
        )

    def split(self, theta: FloatArray) -> list[FloatArray]:
        """An array with the coordinates on its last axis, cut into the intercept and the terms."""
        return [theta[..., :1], *(theta[..., as_slice(own.coordinates)] for own in self.places)]

    def joined(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """The inverse of `split`, in NumPy."""
        ranges, leading = [range(1), *(own.coordinates for own in self.places)], parts[0].shape[:-1]
        if [part.shape for part in parts] != [(*leading, len(own)) for own in ranges]:
            raise ValueError("The coordinates do not fit the terms.")
        theta = np.zeros((*leading, self.shape.size), parts[0].dtype)
        for own, part in zip(ranges, parts, strict=True):
            theta[..., as_slice(own)] = part
        return theta

    def coefficients_by_term(self, theta: FloatArray) -> list[FloatArray]:
        """The intercept, then each term's coefficients in its own basis and covariates' units."""
        stored = stored_coefficients(self.transform.astype(theta.dtype), theta)
        intercept, found = stored[..., 0], []
        for term, place, centre in zip(self.terms, self.places, self.centres, strict=True):
            own = stored[..., as_slice(place.columns)]
            mean = 0 * intercept if centre is None else matmul(own, centre.astype(own.dtype))
            own, shift = term.published(own - mean[..., None])
            intercept = intercept + mean + shift
            found.append(own.astype(theta.dtype))
        return [intercept[..., None].astype(theta.dtype), *found]


def _in_design_order(places: Sequence[Place]) -> list[int]:
    return sorted(range(len(places)), key=lambda term: places[term].columns.start)


def _storages(rows: Sequence[Rows], bases: Sequence[Basis]) -> list[Storage]:
    """The largest random effect is grouped, along with any other on the same clusters."""
    storages = [Storage.DENSE if own.index is None else Storage.SPARSE for own in rows]
    random_effects = []
    for term, basis in enumerate(bases):
        if basis.transform is None:
            storages[term] = Storage.WIDE
            if basis.links is None:
                random_effects.append(term)
    if not random_effects:
        return storages
    largest = max(random_effects, key=lambda term: bases[term].diagonals.size)
    for term in random_effects:
        own, other = rows[term].index, rows[largest].index
        assert own is not None and other is not None
        same_size = bases[term].diagonals.size == bases[largest].diagonals.size
        if term == largest or (
            same_size and not is_traced(own, other) and np.array_equal(own, other)
        ):
            storages[term] = Storage.GROUPED
    return storages


def _places(rows: Sequence[Rows], bases: Sequence[Basis]) -> tuple[tuple[Place, ...], DesignShape]:
    """Where each term lies, and the shape of the whole design."""
    storages = _storages(rows, bases)
    per_group = storages.count(Storage.GROUPED)
    first_penalty = np.cumsum([0, *(len(basis.diagonals) for basis in bases)]).tolist()
    places, groups, entry = {}, 1, 0
    column = coordinate = core = 1  # The intercept comes first.
    for term in sorted(range(len(storages)), key=storages.__getitem__):
        storage, transform = storages[term], bases[term].transform
        size = bases[term].diagonals.shape[1]
        columns = size if transform is None else len(transform)
        entries = 0 if storage == Storage.DENSE else rows[term].value.shape[1]
        stride = per_group if storage == Storage.GROUPED else 1
        places[term] = Place(
            storage=storage,
            columns=range(column, column + stride * columns, stride),
            coordinates=range(coordinate, coordinate + stride * size, stride),
            entries=range(entry, entry + entries),
            penalties=range(first_penalty[term], first_penalty[term + 1]),
        )
        entry += entries
        if storage == Storage.GROUPED:
            column, coordinate, groups = column + 1, coordinate + 1, size
        else:
            column, coordinate, core = column + columns, coordinate + size, core + size
    shape = DesignShape(entry - per_group, per_group, core, groups)
    check_size("The model", core)
    if (shape.size - core) * core > MAX_CROSS:
        raise ValueError(
            f"The largest random effect has {shape.size - core:,} coefficients and the rest of the "
            f"model {core:,}. The limit for their product is {MAX_CROSS:,}: "
            "lower k, or drop a term."
        )
    return tuple(places[term] for term in range(len(storages))), shape


def _penalty(bases: Sequence[Basis], places: Sequence[Place], shape: DesignShape) -> Penalty:
    """The terms' penalties, moved to their places among the model's coordinates."""
    diagonals = np.zeros((sum(len(place.penalties) for place in places), shape.size))
    none = np.zeros(0, np.int32)
    entries = [OffDiagonal(none, none, np.zeros(0), none)]
    means, band = [MeanPenalty(np.zeros((0, shape.size)), none)], None
    for basis, place in zip(bases, places, strict=True):
        diagonals[as_slice(place.penalties), as_slice(place.coordinates)] = basis.diagonals
        first, stop, owner = place.coordinates.start, place.coordinates.stop, place.penalties.start
        if basis.means is not None:
            weights = np.pad(basis.means, ((0, 0), (first, shape.size - stop)))
            means.append(MeanPenalty(weights, np.full(len(weights), owner, np.int32)))
        if basis.links is not None:
            row, column, value = basis.links
            entries.append(
                OffDiagonal(row + first, column + first, value, np.full_like(row, owner))
            )
            if stop == shape.size:
                band = banded_penalty(basis.links, len(place.coordinates), owner)
    return Penalty(diagonals, concatenated(entries), concatenated(means), band)


def _transform(transforms: Sequence[FloatArray | None], places: Sequence[Place]) -> FloatArray:
    """The block-diagonal matrix of the intercept's 1 and the narrow terms' transforms."""
    ordered = (transforms[term] for term in _in_design_order(places))
    blocks = [np.ones((1, 1)), *(block for block in ordered if block is not None)]
    xp, ends = namespace(blocks), np.cumsum([block.shape[1] for block in blocks]).tolist()
    rows = (
        xp.pad(block, ((0, 0), (end - block.shape[1], ends[-1] - end)))
        for block, end in zip(blocks, ends, strict=True)
    )
    return xp.concatenate(list(rows))


def _check_entries(terms: Sequence[Term], count: int) -> None:
    """Refuse a design of `count` rows that would be too large, before it is built."""
    if count * MAX_CORE <= MAX_ENTRIES:  # Rows wide enough to pass the limit would pass MAX_CORE.
        return
    entries = count * sum(term.cut(slice(1)).rows().value.shape[1] for term in terms)
    if entries > MAX_ENTRIES:
        raise ValueError(
            f"The design has {entries:,} entries that are not zero, and the limit is "
            f"{MAX_ENTRIES:,}. Fit a sample of the rows, or fewer terms."
        )


def assemble(terms: Sequence[Term], weight: FloatArray) -> tuple[Structure, list[Rows]]:
    """Fix the terms' ranges and levels on the rows that have weight, and lay the terms out.

    Returns:
        The model's structure, and each term's rows of the design.
    """
    return assemble_settled([term.settled(weight) for term in terms], weight)


def assemble_settled(terms: Sequence[Term], weight: FloatArray) -> tuple[Structure, list[Rows]]:
    """As `assemble`, for terms whose ranges and levels are fixed already."""
    _check_entries(terms, len(weight))
    rows = [term.rows() for term in terms]
    bases = [term.basis(own, weight) for term, own in zip(terms, rows, strict=True)]
    places, shape = _places(rows, bases)
    penalty = _penalty(bases, places, shape)
    structure = Structure(
        terms=tuple(terms),
        transform=_transform([basis.transform for basis in bases], places),
        penalty=penalty,
        centres=tuple(basis.centre for basis in bases),
        weight=weight,
        places=places,
        shape=shape,
        unpenalised=tuple(np.flatnonzero(penalty.unpenalised).tolist()),
    )
    return structure, rows
