"""Reading the text of a column as numbers or dates, in whichever way it is spelled."""

import re
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np

MISSING = {"", *"na n/a n.a. #n/a <na> nan nat null none - \u2013 \u2014 . ?".split()}  # noqa: SIM905

# A label may well be "None" or "-", so fewer spellings mean that one is missing.
NO_LABEL = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL"}

_SPACES = " \u00a0\u202f'"
_NUMBER = {
    decimal: re.compile(
        rf"[+-]?(\d+|[1-9]\d{{0,2}}([{group}{_SPACES}]\d{{3}})+|(?=[{decimal}]\d))"
        rf"([{decimal}]\d*)?(e[+-]?\d+)?",
        re.IGNORECASE,
    )
    for decimal, group in (".,", ",.")
}
_DAYS = [
    *(order.replace("/", mark) for mark in "/.-" for order in ("%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d")),
    *("%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%b-%Y", "%d-%b-%y", "%Y-%m"),
    *(order.replace("%b", month) for month in ("%b", "%B") for order in ("%d %b %Y", "%b %d, %Y")),
]
_DAYS.remove("%m.%d.%Y")  # Nobody writes that, so a dotted date is never in doubt.
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


class CellError(ValueError):
    """A cell that cannot be read, and why."""

    def __init__(self, cell: str, reason: str) -> None:
        super().__init__(reason)
        self.cell = cell


def _number(decimal: str, cell: str) -> float:
    cell = cell.replace("\u2212", "-")
    if not _NUMBER[decimal].fullmatch(cell):
        raise ValueError(cell)
    return float(re.sub(rf"[^\deE+\-{decimal}]", "", cell).replace(",", "."))


def _date(spelling: str | None, cell: str) -> datetime:
    if spelling and ":" not in cell:  # A spreadsheet leaves out the time at midnight.
        spelling = re.sub(r" %[HI]:.*", "", spelling)
    date = datetime.fromisoformat(cell) if spelling is None else datetime.strptime(cell, spelling)
    return date.astimezone(UTC).replace(tzinfo=None) if date.tzinfo else date


def _readings(
    cells: list[str], readers: dict[Any, Callable[[str], Any]], kind: str
) -> dict[Any, list[Any]]:
    """What each reader that accepts every cell makes of them."""
    readings, furthest = {}, 0
    for name, reader in readers.items():
        values = []
        try:
            for cell in cells:
                values.append(reader(cell))
            readings[name] = values
        except ValueError:
            furthest = max(furthest, len(values))
    if not readings:
        raise CellError(cells[furthest], f"is not {kind}. Correct it, or leave it empty")
    return readings


def _agreed(cells: list[str], readings: dict[Any, list[Any]], cure: str) -> list[Any]:
    first, *others = readings.values()
    for other in others:
        for cell, one, another in zip(cells, first, other, strict=True):
            if one != another:
                raise CellError(cell, f"could be {one} or {another}. {cure}")
    return first


def _convert(column: list[str], read: Callable[[list[str]], list[Any]], dtype: str) -> np.ndarray:
    cells = [cell for cell in dict.fromkeys(column) if cell.casefold() not in MISSING]
    values = dict(zip(cells, read(cells), strict=True))
    return np.array([values.get(cell) for cell in column], dtype)


def likely_decimal(cells: Collection[str], separator: str) -> str | None:
    """The mark that a file's clear numbers and its separator point to, if they agree."""
    readable = [{mark for mark in ".," if _NUMBER[mark].fullmatch(cell)} for cell in cells]
    points, commas = {"."} in readable, {","} in readable
    if commas:
        return "," if not points and separator != "," else None
    return "." if points or separator != ";" else None


def numbers(column: list[str], decimal: str | None, likely: str | None) -> np.ndarray:
    """The mark in 1.234 or 1,234 is a decimal one if that is `likely`, and else it is in doubt."""

    def read(cells: list[str]) -> list[float]:
        readers: dict[Any, Callable[[str], Any]] = {m: partial(_number, m) for m in decimal or ".,"}
        readings = _readings(cells, readers, "a number")
        if len(readings) == 2 and likely and any(likely in cell for cell in cells):
            return readings[likely]
        return _agreed(cells, readings, "Name the decimal mark with --decimal")

    return _convert(column, read, "f8")


def dates(column: list[str], spelling: str | None, *, sure: bool = True) -> np.ndarray:
    """Unless they must be `sure`, dates that can be read in two ways take the first."""

    def read(cells: list[str]) -> list[datetime]:
        spellings = [spelling] if spelling else [None, *(d + c for d in _DAYS for c in _CLOCKS)]
        readings = _readings(
            cells, {s: partial(_date, s) for s in spellings}, "a date like the others"
        )
        first, values = next(iter(readings.items()))
        if not sure:
            return values
        if "%y" in str(first) and max(values, default=datetime.min).year >= 2040:
            cell = cells[values.index(max(values))]
            raise CellError(cell, "could be in either century. Write years with four digits")
        return _agreed(cells, readings, "Give the order with --date-format, such as %d/%m/%Y")

    return _convert(column, read, "M8[us]")
