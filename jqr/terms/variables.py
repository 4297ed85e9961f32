"""Covariates: numbers in standard units, and labels as integer codes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jqr.core import checks, text
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, Precision, is_traced, namespace
from jqr.core.labels import Label, canonical, distinct, in_order, meaning, warn_of_case
from jqr.core.scaling import Scale, scale_of
from jqr.io import documents
from jqr.io.documents import Document

type Levels = Iterable[object] | int  # The labels in order, or their number if they are 0, 1, 2...

MISSING, UNSEEN = -1, -2  # The codes of a row with no label, and of one with an unknown label.
_DAY, _EPOCH = np.timedelta64(1, "D"), np.datetime64(0, "s")


def days(dates: np.ndarray) -> np.ndarray:
    """Dates as days since 1970."""
    return (dates - _EPOCH) / _DAY


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Numbers:
    """A numeric covariate: a vector, or a matrix of columns.

    Attributes:
        values: In standard units, with NaN where one is missing; (rows,) or (rows, columns).
        scale: What turns them back into the caller's units, by column.
        ends: The least and greatest of a vector's values among the rows that have weight.
        name: What messages call it.
        dated: Whether the caller gave dates, which count in days from 1970.
    """

    values: FloatArray
    scale: Scale
    ends: FloatArray | None
    name: str = jax.tree.static()
    dated: bool = jax.tree.static()

    @classmethod
    def read(
        cls, name: str, values: ArrayLike, *, matrix: bool = False, scaled: bool = True
    ) -> Self:
        """Check a vector, or with `matrix` its columns. Unless `scaled`, its units are kept."""
        values, dated = _read_numbers(name, values, matrix)
        if not values.size:
            raise ValueError(f"{name} must have at least one row and one column.")
        xp = namespace(values)
        zero = xp.zeros(values.shape[1:], values.dtype)
        scale = Scale(zero, zero + 1)
        if scaled:
            columns = values.reshape(len(values), -1).T
            found = zip(*(scale_of(x, xp.isfinite(x)) for x in columns), strict=True)
            scale = Scale(*(xp.stack(part).reshape(zero.shape) for part in found))
        return cls(_standardised(values, scale), scale, None, name, dated)

    def at(self, new: ArrayLike) -> Self:
        """The same covariate with new values, in the same standard units."""
        values, dated = _read_numbers(self.name, new, self.values.ndim == 2)
        if dated != self.dated:
            kind = "dates" if self.dated else "numbers"
            raise ValueError(f"{self.name} must hold {kind}, as it did in the fit.")
        if values.shape[1:] != self.values.shape[1:]:
            raise ValueError(f"{self.name} must have {self.values.shape[1]} columns.")
        return replace(self, values=_standardised(values, self.scale))

    def settled(self, weight: FloatArray) -> Self:
        """With the `ends` of the rows that have weight."""
        if self.values.ndim == 2:
            return self
        xp, used = namespace(self.values, weight), weight > 0
        low, high = (xp.where(used, self.values, end) for end in (np.inf, -np.inf))
        return replace(self, ends=xp.where(used.any(), xp.stack([low.min(), high.max()]), 0))

    def missing(self) -> BoolArray:
        """Whether each row lacks a value."""
        missing = ~namespace(self.values).isfinite(self.values)
        return missing.any(1) if missing.ndim == 2 else missing

    def filled(self) -> FloatArray:
        """The values, with 0 where one is missing."""
        xp = namespace(self.values)
        if xp is np and not xp.isnan(self.values).any():
            return self.values
        return xp.where(xp.isfinite(self.values), self.values, 0)

    def relative(self) -> FloatArray:
        """The `filled` values as shares of the way from one of the `ends` to the other."""
        assert self.ends is not None
        low, high = self.ends
        return (self.filled() - low) / namespace(self.ends).where(high > low, high - low, 1)

    def with_values(self, standard: FloatArray) -> Self:
        """The same covariate with other values, which are in its standard units."""
        return replace(self, values=standard)

    def cut(self, rows: slice) -> Self:
        """A slice of the rows."""
        return replace(self, values=self.values[rows])

    def as_given(self) -> np.ndarray:
        """The `filled` values, as numbers in the caller's units or as dates."""
        return self._unstandardised(self.filled())

    def grid(self, count: int) -> np.ndarray:
        """Evenly spaced values between the `ends`, in the caller's units or as dates."""
        low, high = np.asarray(self.ends)
        return self._unstandardised(np.linspace(low, high, count))

    def _unstandardised(self, standard: FloatArray) -> np.ndarray:
        values = np.asarray(self.scale.undo(np.asarray(standard, np.float64)))
        return _EPOCH + np.round(values * 86_400).astype("m8[s]") if self.dated else values

    def to_document(self) -> Document:
        """Its part of a model file."""
        return {
            "name": self.name,
            **documents.scaled(self.values, self.scale),
            "range": self.ends,
            "dates": self.dated,
        }

    @classmethod
    def from_document(cls, document: Document, rows: int) -> Self:
        """The inverse of `to_document`."""
        columns = np.shape(document["values"])[1:2]
        values = documents.array(document, "values", rows, *columns)
        scale = documents.scale(document, *columns)
        ends = None if columns else documents.array(document, "range", 2)
        return cls(values, scale, ends, str(document["name"]), bool(document["dates"]))


def _read_numbers(name: str, values: ArrayLike, matrix: bool) -> tuple[FloatArray, bool]:
    """The values as floats, and whether they were dates."""
    dates = checks.dates(values)
    values = checks.not_infinite(name, values if dates is None else days(dates))
    values = Precision.of([values]).cast(values)
    values = values[:, None] if matrix and values.ndim == 1 else values
    if values.ndim != 1 + matrix:
        kind = "a vector or a matrix" if matrix else "a vector"
        raise ValueError(f"{name} must be {kind}, not of shape {values.shape}.")
    return values, dates is not None


def _standardised(values: FloatArray, scale: Scale) -> FloatArray:
    return Scale(*(Precision.of([values, *scale]).cast(v)[None] for v in scale)).apply(values)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Labels:
    """A categorical covariate.

    Attributes:
        codes: Each row's index among the labels, or MISSING, or UNSEEN; (rows,).
        labels: The levels, in order.
        name: What messages call it.
        closed: Whether a new label that is not among the levels is an error.
    """

    codes: IntArray
    labels: tuple[Label, ...] = jax.tree.static()
    name: str = jax.tree.static()
    closed: bool = jax.tree.static()

    @classmethod
    def read(
        cls, name: str, values: ArrayLike, levels: Levels | None = None, *, closed: bool = True
    ) -> Self:
        """Code a vector of labels. They are sorted, unless `levels` gives their order."""
        if levels is None:
            if is_traced(values):
                raise ValueError(f"{name} is traced, so pass its labels or their count as levels=.")
            labels = in_order(distinct(name, values)[0])
        else:
            levels = range(levels) if isinstance(levels, int | np.integer) else levels
            labels = tuple(label for label in map(canonical, levels) if label is not None)
        if not labels or len(set(labels)) < len(labels):
            raise ValueError(f"{name} must have at least one label, and its levels must differ.")
        warn_of_case(name, labels, labels)
        return replace(cls(np.zeros(0), labels, name, True).at(values), closed=closed)

    def at(self, new: ArrayLike) -> Self:
        """The same covariate with new values, coded by the same levels."""
        if is_traced(new):
            return replace(self, codes=self._traced_codes(jnp.asarray(new)))
        known: dict[Label | None, int] = {label: code for code, label in enumerate(self.labels)}
        found, index = distinct(self.name, new, known)
        if not known.keys() >= {*found} - {None}:  # Another spelling will do, if only one fits.
            meanings = Counter(map(meaning, self.labels))
            meant = {meaning(a): a for a in self.labels if meanings[meaning(a)] == 1}
            found = [a if a in known else meant.get(meaning(a), a) for a in found]
        unknown = in_order(label for label in found if label not in known)
        if unknown and self.closed:
            raise ValueError(
                f"{self.name} holds {text.listing(unknown)}, which the model does not know. "
                f"It knows {text.listing(self.labels)}."
            )
        if unknown:
            warn_of_case(self.name, self.labels + unknown, unknown)
        known[None] = MISSING
        codes = np.array([known.get(label, UNSEEN) for label in found], np.int32)
        return replace(self, codes=codes[index])

    def _traced_codes(self, new: jax.Array) -> jax.Array:
        """By binary search. Compiled code cannot raise, so what would be an error is MISSING."""
        if any(isinstance(label, str) for label in self.labels):
            raise ValueError(f"{self.name} is traced, so its labels must be numbers.")
        order = np.argsort(self.labels).astype(np.int32)
        ranked = jnp.asarray(np.sort(self.labels), new.dtype)
        rank = jnp.minimum(jnp.searchsorted(ranked, new), len(order) - 1)
        unknown = jnp.where(jnp.isnan(new) | self.closed, MISSING, UNSEEN).astype(np.int32)
        return jnp.where(ranked[rank] == new, jnp.asarray(order)[rank], unknown)

    def settled(self, weight: FloatArray) -> Self:
        """Without the levels that no row of positive weight has."""
        if is_traced(self.codes, weight):
            return self
        codes = np.asarray(self.codes)
        kept = np.flatnonzero(np.bincount(codes[np.asarray(weight) > 0]))
        recoded = np.full(len(self.labels) + 1, MISSING if self.closed else UNSEEN, np.int32)
        recoded[kept], recoded[MISSING] = np.arange(len(kept)), MISSING
        return replace(self, codes=recoded[codes], labels=tuple(self.labels[k] for k in kept))

    def missing(self) -> BoolArray:
        """Whether each row lacks a label."""
        return namespace(self.codes).equal(self.codes, MISSING)

    def filled(self) -> IntArray:
        """The codes, with 0 where a label is missing or unseen."""
        return namespace(self.codes).maximum(self.codes, 0)

    def cut(self, rows: slice) -> Self:
        """A slice of the rows."""
        return replace(self, codes=self.codes[rows])

    def as_given(self) -> np.ndarray:
        """Each row's label, or None, in an array of dtype object."""
        return np.array([*self.labels, None, None], object)[self.codes]

    def grid(self, count: int) -> np.ndarray:
        """All the levels, whatever the `count`, in an array of dtype object."""
        return np.array(self.labels, object)

    def to_document(self) -> Document:
        """Its part of a model file."""
        return {
            "name": self.name,
            "codes": self.codes,
            "levels": list(self.labels),
            "closed": self.closed,
        }

    @classmethod
    def from_document(cls, document: Document, rows: int) -> Self:
        """The inverse of `to_document`."""
        labels = tuple(document["levels"])
        if not labels or not all(isinstance(label, int | float | str) for label in labels):
            raise ValueError("levels must be numbers or text")
        codes = documents.indices(document, "codes", rows, within=range(UNSEEN, len(labels)))
        return cls(codes, labels, str(document["name"]), bool(document["closed"]))


type Variable = Numbers | Labels

# Model files hold these keys.
VARIABLES: dict[str, type[Variable]] = {"numbers": Numbers, "labels": Labels}


def multiplier(term: str, by: ArrayLike | None) -> tuple[Numbers, ...]:
    """The variable that multiplies a term's effect, in its own units; or none if `by` is None."""
    return () if by is None else (Numbers.read(f"by of {term}", by, scaled=False),)
