"""What a centile chart shows: the quantiles along one column, with the others held still."""

__lazy_modules__ = ["jqr.plots.distribution"]

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from jqr.core import checks
from jqr.core.labels import Label, distinct
from jqr.formula.parsing import Formula
from jqr.io import documents
from jqr.io.documents import Document
from jqr.io.sheet import Sheet, Table
from jqr.plots.distribution import CentileChart

# Two thirds of a standard deviation apart, as on the charts of Cole (1994).
CENTILES = 0.004, 0.02, 0.09, 0.25, 0.5, 0.75, 0.91, 0.98, 0.996
_POINTS = 200  # Evenly spaced, and as many again at the column's quantiles.
_DATES = "M8[us]"


class Columns(NamedTuple):
    """A fit's columns: the values of those read as numbers or dates, and the others' modes."""

    numeric: dict[str, np.ndarray]
    commonest: dict[str, Label | None]

    @staticmethod
    def of(sheet: Sheet, formula: Formula, numeric: set[str], used: np.ndarray) -> "Columns":
        """From the rows that are `used`. The others are held as missing."""
        found = Columns({}, {})
        for name in formula.columns(response=False):
            if name in numeric:
                values = sheet.numbers(name, dates=True)
                values = values.astype(_DATES if values.dtype.kind == "M" else float)
                values[~used] = None
                found.numeric[name] = values
            else:
                labels, index = distinct(name, sheet.labels(name))
                found.commonest[name] = labels[np.bincount(index[used]).argmax()]
        return found

    def typical(self) -> dict[str, object]:
        """The lower median of each number, and the commonest of each label."""
        known = {name: np.sort(own[own == own]) for name, own in self.numeric.items()}
        return {name: own[(len(own) - 1) // 2] for name, own in known.items()} | self.commonest

    def to_document(self) -> Document:
        return {
            "numeric": [
                {
                    "name": name,
                    "dates": own.dtype.kind == "M",
                    "values": own.view(np.int64) if own.dtype.kind == "M" else own,
                }
                for name, own in self.numeric.items()
            ],
            "commonest": [{"name": name, "label": own} for name, own in self.commonest.items()],
        }

    @staticmethod
    def from_document(document: Document, rows: int) -> "Columns":
        def values(column: Document) -> np.ndarray:
            if column["dates"]:
                return documents.array(column, "values", rows, dtype=np.int64).view(_DATES)
            return documents.array(column, "values", rows)

        numeric = {str(own["name"]): values(own) for own in document["numeric"]}
        return Columns(numeric, {str(own["name"]): own["label"] for own in document["commonest"]})


def centile_chart(
    columns: Columns,
    response: tuple[str, np.ndarray],
    tau: np.ndarray,
    curves: Callable[[Table | None], list[np.ndarray]],
    x: str | None,
    at: Mapping[str, object],
) -> CentileChart:
    """`curves` gives the quantiles at some rows, and then any lower and upper limits."""
    (name, y), held = response, columns.typical()
    for key in at:
        checks.one_of("Each key of at", key, held)
    if x is None and not columns.numeric:
        found = np.array(curves(None))
        middle = found[0, np.argmin(abs(tau - 0.5))]
        _, rows = np.unique(middle, return_index=True)
        return CentileChart(
            "central quantile", name, "", tau, middle[rows], found[..., rows], (middle, y)
        )
    x = next(iter(columns.numeric)) if x is None else x
    checks.one_of("x", x, columns.numeric)
    values, held = (
        columns.numeric[x],
        {key: at.get(key, own) for key, own in held.items() if key != x},
    )
    known = np.sort(values[values == values])
    shares = np.linspace(0, 1, _POINTS)
    grid = np.union1d(
        known[0] + (known[-1] - known[0]) * shares, known[(shares * (len(known) - 1)).astype(int)]
    )
    found = np.array(
        curves(
            {x: grid} | {key: np.repeat(np.array([own]), len(grid)) for key, own in held.items()}
        )
    )
    note = ", ".join(
        f"{key} = {own:.4g}" if isinstance(own, float) else f"{key} = {own}"
        for key, own in held.items()
    )
    return CentileChart(x, name, note, tau, grid, found, None if held else (values, y))
