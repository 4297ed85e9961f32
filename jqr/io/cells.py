"""Reading the text of a column as numbers or dates, in whichever way it is spelled."""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

MISSING = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none"}
MISSING |= set("-\u2013\u2014.?")

# A label may well be "None" or "-", so fewer spellings mean that one is missing.
NO_LABEL = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL"}

_SPACES = " \u00a0\u202f'"
_GROUPING = {".": f",{_SPACES}", ",": f".{_SPACES}"}
_NUMBER = {
    decimal: re.compile(
        rf"[+-]?(?:\d+|[1-9]\d{{0,2}}(?:[{marks}]\d{{3}})+|(?=[{decimal}]\d))"
        rf"(?:[{decimal}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for decimal, marks in _GROUPING.items()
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


def is_number(cell: str, decimals: str = ".,") -> bool:
    cell = cell.replace("\u2212", "-")
    return any(_NUMBER[decimal].fullmatch(cell) for decimal in decimals)


def _numbers(decimal: str, cells: list[str]) -> list[float]:
    """The cells as far as they can be read. One match covers them all, for speed."""
    text = "".join(f"{cell};" if ";" not in cell else "x" for cell in cells).replace("\u2212", "-")
    readable = re.match(f"(?:{_NUMBER[decimal].pattern};)*+", text)
    assert readable is not None
    plain = readable[0].translate(str.maketrans(decimal, ".", _GROUPING[decimal]))
    return list(map(float, plain.split(";")[:-1]))


def _date(spelling: str | None, cell: str) -> datetime:
    if spelling and ":" not in cell:  # A spreadsheet leaves out the time at midnight.
        spelling = re.sub(r" %[HI]:.*", "", spelling)
    date = datetime.fromisoformat(cell) if spelling is None else datetime.strptime(cell, spelling)
    return date.astimezone(UTC).replace(tzinfo=None) if date.tzinfo else date


def _dates(spelling: str | None, cells: list[str]) -> list[datetime]:
    """The cells as far as they can be read."""
    found = []
    with suppress(ValueError):
        for cell in cells:
            found.append(_date(spelling, cell))
    return found


def _readings[Way, T](
    cells: list[str], read: Callable[[Way, list[str]], list[T]], ways: Iterable[Way], kind: str
) -> dict[Way, list[T]]:
    """What each way of reading that accepts every cell makes of them."""
    tried = {way: read(way, cells) for way in ways}
    furthest = max(map(len, tried.values()))
    if furthest < len(cells):
        raise CellError(cells[furthest], f"is not {kind}. Correct it, or leave it empty")
    return {way: values for way, values in tried.items() if len(values) == len(cells)}


def _agreed[Way, T](cells: list[str], readings: dict[Way, list[T]], cure: str) -> list[T]:
    """The values, if every way of reading the cells gives the same ones."""
    first, *others = readings.values()
    for other in others:
        for cell, one, another in zip(cells, first, other, strict=True):
            if one != another:
                raise CellError(cell, f"could be {one} or {another}. {cure}")
    return first


def _convert[T](column: list[str], read: Callable[[list[str]], list[T]], dtype: str) -> np.ndarray:
    """Read each different cell once. Missing ones become NaN or NaT."""
    cells = [cell for cell in dict.fromkeys(column) if cell.casefold() not in MISSING]
    values = dict(zip(cells, read(cells), strict=True))
    return np.array(list(map(values.get, column)), dtype)


def likely_decimal(cells: Collection[str], separator: str) -> str | None:
    """The mark that a file's clear numbers and its separator point to, if they agree."""
    readable = [{mark for mark in ".," if is_number(cell, mark)} for cell in cells]
    points, commas = {"."} in readable, {","} in readable
    if commas:
        return "," if not points and separator != "," else None
    return "." if points or separator != ";" else None


def numbers(column: list[str], decimal: str | None, likely: str | None) -> np.ndarray:
    """The mark in 1.234 or 1,234 is a decimal one if that is `likely`, and else it is in doubt."""

    def read(cells: list[str]) -> list[float]:
        readings = _readings(cells, _numbers, decimal or ".,", "a number")
        if len(readings) == 2 and likely and any(likely in cell for cell in cells):
            return readings[likely]
        return _agreed(cells, readings, "Name the decimal mark with --decimal")

    return _convert(column, read, "f8")


def _spellings(given: str | None) -> list[str | None]:
    """None stands for ISO's."""
    return [given] if given else [None, *(day + clock for day in _DAYS for clock in _CLOCKS)]


def is_date(cell: str, spelling: str | None) -> bool:
    return any(_dates(way, [cell]) for way in _spellings(spelling))


def dates(column: list[str], spelling: str | None) -> np.ndarray:
    def read(cells: list[str]) -> list[datetime]:
        readings = _readings(cells, _dates, _spellings(spelling), "a date like the others")
        first, values = next(iter(readings.items()))
        if "%y" in str(first) and max(values, default=datetime.min).year >= 2040:
            cell = cells[values.index(max(values))]
            raise CellError(cell, "could be in either century. Write years with four digits")
        return _agreed(cells, readings, "Give the order with --date-format, such as %d/%m/%Y")

    return _convert(column, read, "M8[us]")
