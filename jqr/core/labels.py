"""The labels of factors, regions and clusters: one spelling for each, and one order."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Container, Iterable

import numpy as np
from numpy.typing import ArrayLike

from jqr.core import checks, text

type Label = int | float | str

_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.0*|\.\d*[1-9])?")


def _tidy(label: str) -> str:
    """In one Unicode form, with single spaces only between its words, and none of zero width."""
    return " ".join(unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", label)).split())


def folded(name: object) -> str:
    """A name without differences of case, spacing or the width of its letters."""
    return _tidy(unicodedata.normalize("NFKC", str(name)).casefold())


def canonical(label: object) -> Label | None:
    """One spelling for 7, 7.0 and "7", and None for a missing label. "07" stays text."""
    if isinstance(label, np.datetime64):
        return None if np.isnat(label) else str(np.datetime_as_string(label, "auto"))
    if isinstance(label, np.generic):
        label = float(str(label)) if isinstance(label, np.float32) else label.item()
    if isinstance(label, str):
        tidy = _tidy(label)
        if not _PLAIN_NUMBER.fullmatch(tidy):
            return tidy or None
        whole, _, fraction = tidy.partition(".")
        return float(tidy) if fraction.strip("0") else int(whole)
    if label is None or (label == label) is not True:  # NaN, NaT, and the NA of pandas.
        return None
    if isinstance(label, bool) or not isinstance(label, int | float):
        return str(label)
    return int(label) if isinstance(label, float) and label.is_integer() else label


def distinct(
    name: str, values: ArrayLike, known: Container[object] = ()
) -> tuple[list[Label | None], np.ndarray]:
    """The different values of a vector, spelled canonically, and each row's index among them.

    A `known` spelling is kept: a model from an earlier release may tell two forms of a label apart.
    """

    def spelled(label: object) -> Label | None:
        return (
            label.strip() if isinstance(label, str) and label.strip() in known else canonical(label)
        )

    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if array.ndim != 1:
        raise ValueError(f"{name} must be a vector of labels, not of shape {array.shape}.")
    if array.dtype.kind != "O":
        found, index = np.unique(array, return_inverse=True)
        return list(map(spelled, found)), index
    seen = {value: index for index, value in enumerate(dict.fromkeys(array))}
    return list(map(spelled, seen)), np.fromiter(map(seen.__getitem__, array), int, len(array))


def meaning(label: Label | None) -> Label | None:
    """What two spellings can share: 5 for "05", 0.5 for "0.50", and one case for "TRUE"."""
    if not isinstance(label, str):
        return label
    if re.fullmatch(r"-?\d+(\.\d*)?", label):
        return float(label) if "." in label else int(label)
    return label.title() if label.title() in ("True", "False") else _tidy(label)


def warn_of_case(name: str, labels: Iterable[Label], among: Collection[Label]) -> None:
    """Name the labels that differ only in letter case from one of those `among` them."""
    groups, asked = defaultdict(list), set(among)
    for label in labels:
        if isinstance(label, str):
            groups[folded(label)].append(label)
    if alike := [own for own in groups.values() if len(own) > 1 and asked.intersection(own)]:
        checks.warn(
            f"{name} has labels that differ only in letter case or width: {text.listing(alike)}. "
            "They are kept apart; if they mean the same, spell them alike."
        )


def in_order(labels: Iterable[Label | None]) -> tuple[Label, ...]:
    """The different labels that are not missing: numbers by their value, and then text."""

    def key(label: Label) -> tuple[bool, Label | None, str]:
        return isinstance(meaning(label), str), meaning(label), str(label)

    return tuple(sorted({label for label in labels if label is not None}, key=key))
