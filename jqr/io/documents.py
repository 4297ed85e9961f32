"""Documents: the plain form in which models, terms and engines are saved.

A document is a dict of None, booleans, numbers, strings, arrays, lists and further documents.
docs/model-file.md lists the keys. To add an optional key, write it in the owner's `to_document`,
read it with `document.get`, and add it to that page; the format's version stays as it is.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jqr.core.dispatch import FloatArray
from jqr.core.scaling import Scale

type Document = dict[str, Any]


class UnknownKindError(ValueError):
    """A file names a kind of model, term, engine or loss that this release does not have."""


def look_up[T](table: Mapping[str, T], kind: str, what: str) -> T:
    """The entry of a table for a kind that a file names. `what` is such as "term"."""
    if kind not in table:
        raise UnknownKindError(f"the {what} {kind!r:.60}")
    return table[kind]


def read_kind[T](
    readers: Mapping[str, Callable[[Document], T]], document: Document, what: str
) -> T:
    """A document, read by the function for its kind."""
    return look_up(readers, document["kind"], what)(document)


def kind_of(table: Mapping[str, type], value: object, what: str) -> str:
    """The kind under which a file names the value's class. A user's own class is refused."""
    for kind, cls in table.items():
        if type(value) is cls:
            return kind
    raise ValueError(
        f"The {what} {type(value).__name__} is not one of jqr's own, so this fit cannot be saved: "
        "a model file holds no code."
    )


def checked(
    name: str, values: ArrayLike, *shape: int | None, dtype: type = np.float64
) -> np.ndarray:
    """Values from a file as an array, after checking their type and shape.

    None in `shape` allows any length. A JSON number is an array of shape ().
    """
    values = np.asarray(values)
    fits = values.ndim == len(shape) and all(
        wanted in (None, found) for wanted, found in zip(shape, values.shape, strict=True)
    )
    if not fits or not np.can_cast(values.dtype, dtype, "same_kind"):
        raise ValueError(f"{name} holds {values.dtype} of shape {values.shape}")
    return values.astype(dtype, copy=False)


def array(document: Document, key: str, *shape: int | None, dtype: type = np.float64) -> np.ndarray:
    """The `checked` array at a key."""
    return checked(key, document[key], *shape, dtype=dtype)


def optional_array(document: Document, key: str) -> np.ndarray | None:
    """The floats at a key, of any shape; or None if the key is null or absent."""
    return None if document.get(key) is None else np.asarray(document[key], np.float64)


def scaled(values: FloatArray, scale: Scale) -> Document:
    """Values in standard units, with the scale that restores the caller's."""
    return {"values": values, "shift": scale.shift, "unit": scale.unit}


def scale(document: Document, *shape: int) -> Scale:
    """The scale in what `scaled` gave."""
    shift, unit = array(document, "shift", *shape), array(document, "unit", *shape)
    if not np.all(np.isfinite(shift) & np.isfinite(unit) & (unit > 0)):
        raise ValueError("a scale is not finite and positive")
    return Scale(shift, unit)


def indices(document: Document, key: str, *shape: int | None, within: range) -> np.ndarray:
    """An `array` of int32 indices, after checking their range, which compiled code trusts."""
    values = array(document, key, *shape, dtype=np.int64)
    if values.size and not within.start <= values.min() <= values.max() < within.stop:
        raise ValueError(f"{key} holds an index that is out of range")
    return values.astype(np.int32)
