"""Covariates: numbers in standard units, and labels as codes."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jqr.core import checks, text
from jqr.core.dispatch import FloatArray, Precision, is_traced, namespace
from jqr.core.scaling import Scale, scale_of
from jqr.io.model_file import storable

Label = int | float | str
MISSING, UNSEEN = -1, -2
_DAY, _EPOCH = np.timedelta64(1, "D"), np.datetime64(0, "s")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.0*|\.\d*[1-9])?")


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Numbers:
    """A vector, or a matrix of columns. Dates count in days from 1970."""

    values: FloatArray  # In standard units, with NaN where one is missing.
    scale: Scale
    ends: FloatArray | None  # The least and greatest value among the rows that have weight.
    name: str = jax.tree.static()
    dated: bool = jax.tree.static()

    @staticmethod
    def read(name: str, values: Any, *, matrix: bool = False, scaled: bool = True) -> "Numbers":
        values, dated = _numbers(name, values, matrix)
        if not values.size:
            raise ValueError(f"{name} must have at least one row and one column.")
        xp = namespace(values)
        zero = xp.zeros(values.shape[1:], values.dtype)
        scale = Scale(zero, zero + 1)
        if scaled:
            columns = values.reshape(len(values), -1).T
            found = zip(*(scale_of(x, xp.isfinite(x)) for x in columns), strict=True)
            scale = Scale(*(xp.stack(part).reshape(zero.shape) for part in found))
        return Numbers(_standard(values, scale), scale, None, name, dated)

    def at(self, new: Any) -> "Numbers":
        values, dated = _numbers(self.name, new, self.values.ndim == 2)
        if dated != self.dated:
            kind = "dates" if self.dated else "numbers"
            raise ValueError(f"{self.name} must hold {kind}, as it did in the fit.")
        if values.shape[1:] != self.values.shape[1:]:
            raise ValueError(f"{self.name} must have {self.values.shape[1]} columns.")
        return replace(self, values=_standard(values, self.scale))

    def settled(self, weight: FloatArray) -> "Numbers":
        if self.values.ndim == 2:
            return self
        xp, used = namespace(self.values, weight), weight > 0
        low, high = (xp.where(used, self.values, end) for end in (np.inf, -np.inf))
        return replace(self, ends=xp.where(used.any(), xp.stack([low.min(), high.max()]), 0))

    def missing(self) -> FloatArray:
        missing = ~namespace(self.values).isfinite(self.values)
        return missing.any(1) if missing.ndim == 2 else missing

    def filled(self) -> FloatArray:
        xp = namespace(self.values)
        if xp is np and not np.isnan(self.values).any():
            return self.values
        return xp.where(xp.isfinite(self.values), self.values, 0)

    def cut(self, rows: slice) -> "Numbers":
        return replace(self, values=self.values[rows])

    def shown(self, standard: FloatArray) -> np.ndarray:
        """Standard values as the caller would write them."""
        values = np.asarray(self.scale.undo(np.asarray(standard, np.float64)))
        return _EPOCH + np.round(values * 86_400).astype("m8[s]") if self.dated else values

    def spread(self, count: int) -> np.ndarray:
        low, high = np.asarray(self.ends)
        return self.shown(np.linspace(low, high, count))


def days(dates: np.ndarray) -> np.ndarray:
    return (dates - _EPOCH) / _DAY


def _numbers(name: str, values: Any, matrix: bool) -> tuple[FloatArray, bool]:
    dates = checks.dates(values)
    values = checks.not_infinite(name, values if dates is None else days(dates))
    values = Precision.of([values]).cast(values)
    values = values[:, None] if matrix and values.ndim == 1 else values
    if values.ndim != 1 + matrix:
        kind = "a vector or a matrix" if matrix else "a vector"
        raise ValueError(f"{name} must be {kind}, not of shape {values.shape}.")
    return values, dates is not None


def _standard(values: FloatArray, scale: Scale) -> FloatArray:
    return Scale(*(Precision.of([values, *scale]).cast(v)[None] for v in scale)).apply(values)


def canonical(label: Any) -> Label | None:
    """One spelling for 7, 7.0 and "7", and None for a missing label. "07" stays text."""
    if isinstance(label, np.datetime64):
        return None if np.isnat(label) else str(np.datetime_as_string(label, "auto"))
    if isinstance(label, np.generic):
        label = float(str(label)) if isinstance(label, np.float32) else label.item()
    if isinstance(label, str):
        text = label.strip()
        if not _PLAIN_NUMBER.fullmatch(text):
            return text or None
        whole, _, fraction = text.partition(".")
        return float(text) if fraction.strip("0") else int(whole)
    if label is None or (label == label) is not True:  # NaN, NaT, and the NA of pandas.
        return None
    if isinstance(label, bool) or not isinstance(label, int | float):
        return str(label)
    return int(label) if isinstance(label, float) and label.is_integer() else label


def distinct(name: str, values: Any) -> tuple[list[Label | None], np.ndarray]:
    """The different values, each spelled canonically, and the place of each row's among them."""
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if array.ndim != 1:
        raise ValueError(f"{name} must be a vector of labels, not of shape {array.shape}.")
    if array.dtype.kind != "O":
        found, places = np.unique(array, return_inverse=True)
        return list(map(canonical, found)), places
    seen = {value: place for place, value in enumerate(dict.fromkeys(array))}
    return list(map(canonical, seen)), np.fromiter(map(seen.__getitem__, array), int, len(array))


def _meaning(label: Label | None) -> Label | None:
    """What two spellings can share: 5 for "05", 0.5 for "0.50", and one case for "TRUE"."""
    if not isinstance(label, str):
        return label
    if re.fullmatch(r"-?\d+(\.\d*)?", label):
        return float(label) if "." in label else int(label)
    return label.title() if label.title() in ("True", "False") else label


def in_order(labels: Any) -> tuple[Label, ...]:
    def place(label: Label) -> tuple[Any, ...]:
        return isinstance(_meaning(label), str), _meaning(label), str(label)

    return tuple(sorted(set(labels) - {None}, key=place))


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Labels:
    """Each row's place among the labels, or MISSING, or UNSEEN."""

    codes: FloatArray
    labels: tuple[Label, ...] = jax.tree.static()
    name: str = jax.tree.static()
    closed: bool = jax.tree.static()  # Whether a label that is not among them is an error.

    @staticmethod
    def read(name: str, values: Any, levels: Any = None, *, closed: bool = True) -> "Labels":
        """`levels` lists the labels in order, or is their number if they are 0, 1, 2 and so on."""
        if levels is None:
            if is_traced(values):
                raise ValueError(f"{name} is traced, so pass its labels or their count as levels=.")
            labels = in_order(distinct(name, values)[0])
        else:
            levels = range(levels) if isinstance(levels, int | np.integer) else levels
            labels = tuple(label for label in map(canonical, levels) if label is not None)
        if not labels or len(set(labels)) < len(labels):
            raise ValueError(f"{name} must have at least one label, and its levels must differ.")
        return replace(Labels(np.zeros(0), labels, name, True).at(values), closed=closed)

    def at(self, new: Any) -> "Labels":
        if is_traced(new):
            return replace(self, codes=self._search(new))
        found, places = distinct(self.name, new)
        known: dict[Label | None, int] = {label: code for code, label in enumerate(self.labels)}
        if not known.keys() >= {*found} - {None}:  # Another spelling will do, if only one fits.
            meanings = Counter(map(_meaning, self.labels))
            meant = {_meaning(a): a for a in self.labels if meanings[_meaning(a)] == 1}
            found = [a if a in known else meant.get(_meaning(a), a) for a in found]
        unknown = in_order(label for label in found if label not in known)
        if unknown and self.closed:
            raise ValueError(
                f"{self.name} holds {text.listing(unknown)}, which the model does not know. "
                f"It knows {text.listing(self.labels)}."
            )
        known[None] = MISSING
        codes = np.array([known.get(label, UNSEEN) for label in found], np.int32)
        return replace(self, codes=codes[places])

    def _search(self, new: FloatArray) -> FloatArray:
        if any(isinstance(label, str) for label in self.labels):
            raise ValueError(f"{self.name} is traced, so its labels must be numbers.")
        xp, order = namespace(new), np.argsort(self.labels).astype(np.int32)
        ranked = xp.asarray(np.sort(self.labels), new.dtype)
        place = xp.minimum(xp.searchsorted(ranked, new), len(order) - 1)
        unknown = xp.where(xp.isnan(new) | self.closed, MISSING, UNSEEN).astype(np.int32)
        return xp.where(ranked[place] == new, xp.asarray(order)[place], unknown)

    def settled(self, weight: FloatArray) -> "Labels":
        """Without the labels that no weighted row has."""
        if is_traced(self.codes, weight):
            return self
        codes = np.asarray(self.codes)
        kept = np.flatnonzero(np.bincount(codes[np.asarray(weight) > 0]))
        recoded = np.full(len(self.labels) + 1, MISSING if self.closed else UNSEEN, np.int32)
        recoded[kept], recoded[MISSING] = np.arange(len(kept)), MISSING
        return replace(self, codes=recoded[codes], labels=tuple(self.labels[k] for k in kept))

    def missing(self) -> FloatArray:
        return self.codes == MISSING

    def cut(self, rows: slice) -> "Labels":
        return replace(self, codes=self.codes[rows])

    def filled(self) -> FloatArray:
        return namespace(self.codes).maximum(self.codes, 0)


Variable = Any  # Numbers or Labels. Each kind of term knows which it holds.
