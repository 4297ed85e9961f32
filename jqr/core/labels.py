"""The labels of factors, regions and clusters: one spelling for each, and one order."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

type Label = int | float | str

_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.0*|\.\d*[1-9])?")


def canonical(label: object) -> Label | None:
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


def distinct(name: str, values: ArrayLike) -> tuple[list[Label | None], np.ndarray]:
    """The different values of a vector, spelled canonically, and each row's index among them."""
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if array.ndim != 1:
        raise ValueError(f"{name} must be a vector of labels, not of shape {array.shape}.")
    if array.dtype.kind != "O":
        found, index = np.unique(array, return_inverse=True)
        return list(map(canonical, found)), index
    seen = {value: index for index, value in enumerate(dict.fromkeys(array))}
    return list(map(canonical, seen)), np.fromiter(map(seen.__getitem__, array), int, len(array))


def meaning(label: Label | None) -> Label | None:
    """What two spellings can share: 5 for "05", 0.5 for "0.50", and one case for "TRUE"."""
    if not isinstance(label, str):
        return label
    if re.fullmatch(r"-?\d+(\.\d*)?", label):
        return float(label) if "." in label else int(label)
    return label.title() if label.title() in ("True", "False") else label


def in_order(labels: Iterable[Label | None]) -> tuple[Label, ...]:
    """The different labels that are not missing: numbers by their value, and then text."""

    def key(label: Label) -> tuple[bool, Label | None, str]:
        return isinstance(meaning(label), str), meaning(label), str(label)

    return tuple(sorted({label for label in labels if label is not None}, key=key))
