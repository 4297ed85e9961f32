"""A typed column of NumPy, pandas, polars or Arrow, as a NumPy array."""

__lazy_modules__ = ["narwhals"]

from decimal import Decimal
from typing import Any

import narwhals as nw
import numpy as np

from jqr.core import checks
from jqr.core.labels import canonical


def is_from_pandas(column: Any) -> bool:
    """Whether it is an Arrow array of periods or intervals, which only pandas can read."""
    return getattr(getattr(column, "type", None), "extension_name", "").startswith("pandas.")


def to_numpy(column: Any) -> np.ndarray:
    """Times with a zone come in UTC. Text comes as objects, among which a gap is None."""
    if is_from_pandas(column):
        column = column.to_pandas()
    elif hasattr(getattr(column, "type", None), "index_type"):
        column = column.cast(column.type.value_type)  # Arrow would give a null some label.
    series = nw.from_native(column, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        if series.implementation.is_polars() and "Int128" in str(column.dtype):  # NumPy has none.
            return np.fromiter(series.to_list(), object)
        column = series.to_numpy()
        # If some integers are missing, the long ones would be rounded as floats.
        if column.dtype.kind == "f" and series.dtype.is_integer():
            column = np.array(series.to_list(), object)
    if isinstance(column, np.ma.MaskedArray):
        column = column.astype(object).filled(np.nan)
    times = checks.times(column)
    array = np.asarray(column) if times is None else times
    if array.dtype.kind not in "OUT" or array.ndim > 1:
        return array
    own = np.asarray(column, object)  # In an array of strings, NaN has become "nan".
    cells = (
        c if isinstance(c, (str, np.ndarray)) or canonical(c) is not None else None for c in own
    )
    return np.fromiter(cells, object, len(own))


def types(values: np.ndarray) -> set[type]:
    """The Python types of the values that are not missing."""
    some = values if values.dtype == object else values[:1]
    examples = {type(cell): cell for cell in some if cell is not None}.values()
    return {type(cell.item() if isinstance(cell, np.generic) else cell) for cell in examples}


def is_numeric(values: np.ndarray) -> bool:
    """Whether it holds only numbers, booleans or durations."""
    kind = values.dtype.kind if values.ndim == 1 else "V"
    return kind in "iufbm" or (kind == "O" and types(values) <= {int, float, bool, Decimal})


def levels(column: Any) -> list[object] | None:
    """A categorical column's labels, which are [] if they have no chosen order."""
    if hasattr(getattr(column, "dtype", None), "ordered"):  # That of pandas.
        return list(to_numpy(column.dtype.categories))
    series = nw.from_native(column, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series) or series.dtype not in (nw.Categorical, nw.Enum):
        return None
    return list(series.dtype.categories) if isinstance(series.dtype, nw.Enum) else []
