"""Finding a row of totals by its values, so that the language of its label does not matter."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jqr.io import cells, series

# The chance of a coincidence below which a row is a total: at an end of the table, and elsewhere.
_AT_AN_END, _INSIDE = 5e-3, 1e-4
_LEAST_PARTS = 3  # That one value is the sum of two others is no surprise.
_MOST_ROUNDED = 0.05  # The share of a total that rounding may account for.
_MOST_BELOW = 3  # Rows between a total and the end of the table.
_MOST_NESTED = 10_000  # Rows of a table that is searched for subtotals.


class Totals(NamedTuple):
    """The places of the total and then of any subtotals, and the total's label or ""."""

    rows: tuple[int, ...]
    name: str


def _subtotals(values: np.ndarray, slack: float) -> list[int]:
    """The rows that each end a block and are its sum, if such blocks make up the whole."""
    sums, rows, end = np.append(0, values.cumsum()), [], len(values) - 1
    while end > 0:
        misses = abs(sums[end] - sums[:end] - values[end])
        if misses[start := int(misses.argmin())] > slack:
            return []
        rows.append(end)
        end = start - 1
    return rows if end < 0 else []


def _match(values: np.ndarray) -> tuple[tuple[int, ...], float] | None:
    """The rows that are sums of the others, to within their rounding, and the chance of that.

    The chance is that of a total so large, under a Pareto tail, times that of one so near the sum.
    """
    values = values if np.isfinite(values.sum()) else np.where(np.isfinite(values), values, 0)
    last, whole, top = len(values) - 1, values.sum(), int(values.argmax())
    head = values[:1000][values[:1000] != 0]
    units = (10.0**-k for k in range(-3, 9) if np.allclose(head.round(k), head, 1e-12, 0))
    unit = next(units, 0) if len(head) else 1
    slack = min(unit * len(values) ** 0.5 + 1e-6 * abs(whole), _MOST_ROUNDED * abs(whole) / 2)
    # Each candidate's other rows are no parts of it: a mean or the like below it, or subtotals.
    singles = last, 0, top, int(values.argmin())
    misses: dict[tuple[int, ...], float] = {(row,): 2 * values[row] - whole for row in singles}
    if 0 < last - top <= _MOST_BELOW and abs(misses[top,]) > slack:
        misses[top,] = values[top] - values[:top].sum()
    if abs(3 * values[top] - whole) <= 2 * slack and 0 < last < _MOST_NESTED:
        others = np.delete(np.arange(len(values)), top)
        for order in others, others[::-1]:
            if len(subtotals := order[_subtotals(values[order], slack)].tolist()) > 1:
                misses[top, *subtotals] = values[top] - values[subtotals].sum()
    rows = min(misses, key=lambda own: abs(misses[own]))
    miss, size = abs(misses[rows]), abs(values[rows[0]])
    if not size or miss > slack:
        return None
    ratios = abs(np.delete(values, rows)) / size
    # In a series that doubles, each value is the sum of those before it.
    if np.count_nonzero(ratios) < _LEAST_PARTS or np.isclose(ratios.max(), 0.5, 0, 1e-6):
        return None
    return rows, max(min(unit, 1), 2 * miss) / size * (np.minimum(ratios, 1) ** 2).sum()


def _marks(row: int, columns: Sequence[Any]) -> list[str]:
    """The row's words that no other row has, and then "" for each of its gaps."""
    found = []
    for values in map(series.to_numpy, columns):
        cell = values[row] if values.ndim == 1 else 0
        if cell is None or str(cell).strip() in cells.MISSING:
            found.append("")
        elif isinstance(cell, str) and not cells.is_figure(cell) and (values == cell).sum() == 1:
            found.insert(len(list(filter(None, found))), cell.strip())
    return found


def _step(values: np.ndarray) -> int:
    """The greatest common divisor of whole numbers, by which a sum is likelier to hit one."""
    values = values[np.isfinite(values)]
    return 1 if (values % 1).any() else math.gcd(*map(int, values))


def find(numeric: Sequence[np.ndarray], columns: Sequence[Any]) -> Totals | None:
    """The rows that are sums of the others in some `numeric` columns, if there are any.

    Beside other numbers, one sum is not enough unless the row has a gap in the `columns`, or has a
    name there and the values are not so round that they may add up by chance, as doses do.
    """
    matches = [(*match, values) for values in numeric if len(values) and (match := _match(values))]
    for rows in sorted({rows for rows, *_ in matches}, key=len, reverse=True):
        chances, sums = zip(*(match[1:] for match in matches if match[0] == rows), strict=True)
        limit = _AT_AN_END if rows[0] in (0, len(numeric[0]) - 1) else _INSIDE
        if np.prod(chances) < limit:
            marks = _marks(rows[0], columns)
            named = marks and chances[0] * _step(sums[0]) < limit
            if named or "" in marks or len(sums) >= min(2, len(numeric)):
                return Totals(rows, marks[0] if marks else "")
    return None
