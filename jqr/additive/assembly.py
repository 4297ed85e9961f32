"""Laying terms side by side as one design."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jqr.core import text
from jqr.core.arrays import concatenated, matmul
from jqr.core.dispatch import FloatArray, Precision, is_traced, namespace
from jqr.linalg.banded_cholesky import band_of
from jqr.linalg.design import Design, Entries, Means, Penalty, Shape, stored_coefficients
from jqr.terms.base import MAX_CORE, Basis, Rows, Term, check_size

MAX_ENTRIES = 300_000_000  # Stored in the design.
MAX_CROSS = 100_000_000  # Grouped coordinates times the others.

DENSE, BANDED, WIDE, GROUPED = range(4)


class Place(NamedTuple):
    """Where a term lies. Grouped terms are interleaved."""

    kind: int
    stored: range  # Among the columns of the design,
    free: range  # among the coordinates,
    entries: range  # and among the indexed entries of a row.
    penalties: range


def part(places: range) -> slice:
    return slice(places.start, places.stop, places.step)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Structure:
    """All that a model knows of its terms. It makes the design for any rows."""

    terms: tuple[Term, ...]
    transform: FloatArray
    penalty: Penalty
    centres: tuple[FloatArray | None, ...]
    places: tuple[Place, ...] = jax.tree.static()
    shape: Shape = jax.tree.static()
    free: tuple[int, ...] = jax.tree.static()  # The coordinates without a penalty.

    @property
    def names(self) -> list[str]:
        return text.unique_names([term.name for term in self.terms])

    def design(self, rows: Sequence[Rows], precision: Precision, count: int) -> Design:
        """The design from each term's `count` rows."""
        xp, dtype = precision

        def joined(blocks: list[FloatArray], dtype: Any) -> FloatArray:
            parts = [xp.asarray(block.T, dtype) for block in blocks]
            return xp.concatenate([xp.zeros((0, count), dtype), *parts])

        laid = sorted(zip(self.places, rows, strict=True), key=lambda pair: pair[0].stored.start)
        dense = [own.value for place, own in laid if place.kind == DENSE]
        indexed = [(place.stored, own) for place, own in laid if place.kind != DENSE]
        return Design(
            joined([xp.ones((count, 1), dtype), *dense], dtype),
            joined([place.start + place.step * own.index for place, own in indexed], np.int32),
            joined([own.value for _, own in indexed], dtype),
            precision.cast(self.transform),
            self.shape,
        )

    def published(self, theta: FloatArray) -> list[FloatArray]:
        """The intercept, then each term's coefficients in its own basis and units."""
        stored = stored_coefficients(self.transform.astype(theta.dtype), theta)
        intercept, found = stored[..., 0], []
        for term, place, centre in zip(self.terms, self.places, self.centres, strict=True):
            own = stored[..., part(place.stored)]
            mean = 0 * intercept if centre is None else matmul(own, centre.astype(own.dtype))
            own, shift = term.published(own - mean[..., None])
            intercept = intercept + mean + shift
            found.append(own.astype(theta.dtype))
        return [intercept[..., None].astype(theta.dtype), *found]


def _kinds(rows: Sequence[Rows], bases: Sequence[Basis]) -> list[int]:
    kinds = [
        WIDE if basis.transform is None else DENSE if own.index is None else BANDED
        for own, basis in zip(rows, bases, strict=True)
    ]
    ridges = [at for at, basis in enumerate(bases) if kinds[at] == WIDE and basis.links is None]
    largest = max(ridges, key=lambda at: bases[at].diagonals.size, default=None)
    for at in ridges:
        assert largest is not None
        pair = rows[at].index, rows[largest].index
        alike = bases[at].diagonals.size == bases[largest].diagonals.size
        if at == largest or (alike and not is_traced(pair) and np.array_equal(pair[0], pair[1])):
            kinds[at] = GROUPED
    return kinds


def _places(rows: Sequence[Rows], bases: Sequence[Basis]) -> tuple[tuple[Place, ...], Shape]:
    kinds = _kinds(rows, bases)
    owned = np.cumsum([0, *(len(basis.diagonals) for basis in bases)]).tolist()
    places, stored, free, core, groups, entries = {}, 1, 1, 1, 1, 0
    for at in sorted(range(len(kinds)), key=kinds.__getitem__):
        size, transform = bases[at].diagonals.shape[1], bases[at].transform
        columns, stride = size if transform is None else len(transform), 1
        width = 0 if kinds[at] == DENSE else rows[at].value.shape[1]
        if kinds[at] == GROUPED:
            groups, stride = size, kinds.count(GROUPED)
        places[at] = Place(
            kinds[at],
            range(stored, stored + stride * columns, stride),
            range(free, free + stride * size, stride),
            range(entries, entries + width),
            range(owned[at], owned[at + 1]),
        )
        entries += width
        if kinds[at] == GROUPED:
            stored, free = stored + 1, free + 1
        else:
            stored, free, core = stored + columns, free + size, core + size
    shape = Shape(entries - kinds.count(GROUPED), kinds.count(GROUPED), core, groups)
    check_size("The model", core)
    if (shape.size - core) * core > MAX_CROSS:
        raise ValueError(
            f"The largest random effect has {shape.size - core:,} coefficients and the rest of the "
            f"model {core:,}. The limit for their product is {MAX_CROSS:,}: "
            "lower k, or drop a term."
        )
    return tuple(places[at] for at in range(len(kinds))), shape


def _penalty(bases: Sequence[Basis], places: Sequence[Place], shape: Shape) -> Penalty:
    diagonals = np.zeros((sum(len(place.penalties) for place in places), shape.size))
    none = np.zeros(0, np.int32)
    links = [Entries(none, none, np.zeros(0), none)]
    means, band = [Means(np.zeros((0, shape.size)), none)], None
    for basis, place in zip(bases, places, strict=True):
        diagonals[part(place.penalties), part(place.free)] = basis.diagonals
        first, owner = place.free.start, place.penalties.start
        if basis.means is not None:
            weights = np.pad(basis.means, ((0, 0), (first, shape.size - place.free.stop)))
            means.append(Means(weights, np.full(len(weights), owner, np.int32)))
        if basis.links is not None:
            row, column, value = basis.links
            links.append(Entries(row + first, column + first, value, np.full_like(row, owner)))
            if place.free.stop == shape.size:
                band = band_of(basis.links, len(place.free), owner)
    return Penalty(diagonals, concatenated(links), concatenated(means), band)


def _transform(bases: Sequence[Basis], places: Sequence[Place]) -> FloatArray:
    """The intercept's 1 and the narrow terms' transforms, down a diagonal."""
    laid = sorted(zip(places, bases, strict=True), key=lambda pair: pair[0].stored.start)
    blocks: list[FloatArray] = [np.ones((1, 1))]
    blocks += [basis.transform for place, basis in laid if place.kind <= BANDED]
    xp, ends = namespace(blocks), np.cumsum([block.shape[1] for block in blocks]).tolist()
    rows = (
        xp.pad(block, ((0, 0), (end - block.shape[1], ends[-1] - end)))
        for block, end in zip(blocks, ends, strict=True)
    )
    return xp.concatenate(list(rows))


def _check_entries(terms: Sequence[Term], count: int) -> None:
    if count * MAX_CORE <= MAX_ENTRIES:  # Rows wide enough to pass it break that other limit.
        return
    entries = count * sum(term.cut(slice(1)).rows().value.shape[1] for term in terms)
    if entries > MAX_ENTRIES:
        raise ValueError(
            f"The design has {entries:,} entries that are not zero, and the limit is "
            f"{MAX_ENTRIES:,}. Fit a sample of the rows, or fewer terms."
        )


def assemble(terms: Sequence[Term], weight: FloatArray) -> tuple[Structure, list[Rows]]:
    """Settle the terms on the rows that have weight. Also returns those terms' rows."""
    terms = tuple(term.settled(weight) for term in terms)
    _check_entries(terms, len(weight))
    rows = [term.rows() for term in terms]
    bases = [term.basis(own, weight) for term, own in zip(terms, rows, strict=True)]
    places, shape = _places(rows, bases)
    centres = tuple(basis.centre for basis in bases)
    penalty = _penalty(bases, places, shape)
    free = tuple(np.flatnonzero(penalty.free).tolist())
    return Structure(terms, _transform(bases, places), penalty, centres, places, shape, free), rows
