"""Matching a pandas Series to the rows of the data, by its index."""

from typing import Any

import numpy as np


def index_of(*tables: object) -> Any:
    """The index of the first pandas frame or Series among these, or None."""
    return next((getattr(own, "index", None) for own in tables if hasattr(own, "iloc")), None)


def aligned(name: str, values: Any, rows: Any) -> Any:
    """A Series as an array in the order of the index `rows`, and anything else as it is.

    `rows` is None if the data have no index.
    """
    if (own := index_of(values)) is None:
        return values
    cure = "To match it by position, pass its to_numpy()."
    if rows is None:
        numbered = own.dtype.kind in "iu" and np.array_equal(own.sort_values(), range(len(own)))
        if numbered and not own.is_monotonic_increasing:
            raise ValueError(f"{name} has a shuffled index, and the data have none. {cure}")
    elif not own.equals(rows):
        if not own.is_unique or own.nlevels != rows.nlevels or not rows.isin(own).all():
            raise ValueError(f"The index of {name} must have each row of the data once. {cure}")
        values = values.reindex(rows)
    return values.to_numpy() if values.ndim > 1 else values.array
