"""Checks on arguments. They pass traced values unseen, since nothing may raise in compiled code."""

import datetime
import os
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jqr.core.dispatch import BoolArray, FloatArray, is_traced
from jqr.core.text import count

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_TIMES = {datetime.date: "M8[us]", datetime.timedelta: "m8[us]"}


class FitWarning(UserWarning):
    """A result is incomplete or in doubt; the message says how much of it, and what to try."""


def warn(message: str) -> None:
    """Issue a `FitWarning` that points at the caller's own line."""
    warnings.warn(message, FitWarning, skip_file_prefixes=(_PACKAGE,))


def numbers(name: str, values: ArrayLike) -> FloatArray:
    """A JAX array as it is, and anything else as NumPy float64 with NaN for missing values.

    Durations are in days.
    """
    if isinstance(values, list | tuple) and values and isinstance(values[0], jax.Array):
        values = jnp.asarray(values) if is_traced(values) else values
    dtype = getattr(values, "dtype", None)
    if getattr(dtype, "kind", "f") in "cM":
        raise ValueError(f"{name} must hold real numbers, not {dtype}; convert it first.")
    if isinstance(values, jax.Array):
        return values
    try:
        if (spans := times(values)) is not None and spans.dtype.kind == "m":
            return np.asarray(spans / np.timedelta64(1, "D"))
        if np.ma.isMaskedArray(values):
            return np.ma.filled(values.astype(np.float64), np.nan)
        return np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers, and NaN for missing ones: {error}") from None


def _naive(value: Any) -> Any:
    """A date, time or duration as NumPy can take it: None if missing, and in UTC with no zone."""
    if value is None or (value == value) is not True:
        return None
    zoned = getattr(value, "tzinfo", None)
    return value.astimezone(datetime.UTC).replace(tzinfo=None) if zoned else value


def times(values: Any) -> np.ndarray | None:
    """The values as datetime64 in UTC or as timedelta64, or None if they are neither."""
    if isinstance(values, jax.Array) or (isinstance(values, list | tuple) and is_traced(values)):
        return None
    zoned = getattr(getattr(values, "dtype", None), "tz", None) is not None
    array = np.asarray(values, "M8[us]" if zoned else None)
    for kind, dtype in _TIMES.items() if array.dtype.kind == "O" else ():
        flags = (isinstance(value, kind) for value in map(_naive, array.flat) if value is not None)
        if next(flags, False) and all(flags):
            return np.array(list(map(_naive, array.flat)), dtype).reshape(array.shape)
    if array.dtype.kind != "M":
        return array if array.dtype.kind == "m" else None
    return array.astype(np.promote_types(array.dtype, "M8[s]"))  # Months have no fixed length.


def dates(values: ArrayLike) -> np.ndarray | None:
    """The values as datetime64 in UTC, or None if they are not dates."""
    found = times(values)
    return found if found is not None and found.dtype.kind == "M" else None


def require(
    name: str, values: ArrayLike, holds: Callable[[np.ndarray], np.ndarray], rule: str
) -> FloatArray:
    """`values` as numbers, after checking that each obeys the rule."""
    values = numbers(name, values)
    if not is_traced(values):
        seen = np.asarray(values)
        broken = seen[~holds(seen)]
        if broken.size:
            raise ValueError(f"{name} must be {rule}, but it holds {broken[0]:g}.")
    return values


def levels(tau: ArrayLike) -> FloatArray:
    rule = "strictly between 0 and 1 (write 90% as 0.9)"
    return require("tau", tau, lambda tau: (tau > 0) & (tau < 1), rule)


def shares(name: str, values: ArrayLike) -> FloatArray:
    return require(name, values, lambda v: (v > 0) & (v < 1), "strictly between 0 and 1")


def positive(name: str, values: ArrayLike) -> FloatArray:
    return require(name, values, lambda v: (v > 0) & (v < np.inf), "positive and finite")


def non_negative(name: str, values: ArrayLike) -> FloatArray:
    return require(name, values, lambda v: (v >= 0) & (v < np.inf), "finite and at least 0")


def not_infinite(name: str, values: ArrayLike) -> FloatArray:
    return require(name, values, lambda v: ~np.isinf(v), "finite, or NaN where it is missing")


def weights(values: ArrayLike) -> FloatArray:
    return require("weights", values, lambda w: ~(w < 0) & ~np.isinf(w), "finite and at least 0")


def complete_rows(missing: BoolArray, weight: FloatArray) -> BoolArray:
    """The rows to fit: those with a positive weight and nothing missing."""
    used = ~missing & (weight > 0) & (weight < np.inf)
    if is_traced(used):
        return used
    if not used.any():
        raise ValueError("No row is complete and has a positive weight.")
    dropped = int((~used & (weight != 0)).sum())
    if dropped:
        warn(f"Dropped {count(dropped, 'row')} with a missing value.")
    return used


def whole(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r}.")


def coverage(value: ArrayLike) -> FloatArray:
    rule = "one number strictly between 0 and 1 (write 95% as 0.95)"
    return require("coverage", value, lambda c: (c > 0) & (c < 1) & (c.ndim == 0), rule)


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    comparable = (choice for choice in choices if isinstance(value, type(choice) | np.generic))
    if value not in comparable:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def common_shape(**arrays: FloatArray) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        shapes = " and ".join(f"{name} {a.shape}" for name, a in arrays.items() if a.shape)
        raise ValueError(
            f"The shapes of {shapes} do not broadcast. For every pairing, pass tau[:, None]."
        ) from None
