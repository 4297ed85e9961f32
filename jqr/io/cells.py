"""Reading a column of text as numbers, dates or labels, in whichever way it is spelled."""

__lazy_modules__ = ["pyarrow", "pyarrow.compute"]

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jqr.io import dates

type Cells = Any  # An Arrow array of strings. Arrow has no type stubs.

# A label may well be "None" or "-", so fewer spellings mean that one is missing.
NO_LABEL = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL"}
MISSING = NO_LABEL | {"NaT", "n.a.", "none", "..", *"-\u2013\u2014.?"}
MISSING |= {case(cell) for cell in MISSING for case in (str.lower, str.upper, str.title)}

_GROUPING = {".": ", \u00a0\u202f'", ",": ". \u00a0\u202f'"}
_NUMBER = {
    mark: "^[-+\u2212]?"
    rf"((\d+|[1-9]\d{{0,2}}([{others}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
    r"([eE][+-]?\d+)?$"
    for mark, others in _GROUPING.items()
}
_SAMPLE = 40  # Cells by which a column's kind is judged.


class CellError(ValueError):
    """Its arguments are the place of a cell in its column, and why it cannot be read."""


def is_number(cell: str, marks: str = ".,") -> bool:
    return any(re.fullmatch(_NUMBER[mark], cell, re.ASCII) for mark in marks)


def code(cell: str) -> float:
    """The number that a code for missing values spells, or else NaN."""
    return float(cell.replace(",", ".")) if re.fullmatch(r"-?\d+([.,]\d*)?", cell) else np.nan


def is_figure(cell: str) -> bool:
    """Whether it is mostly digits, as a number, a date, 12.5% or $3 is."""
    return sum(map(str.isdigit, cell)) > sum(map(str.isalpha, cell))


def are_figures(some: Sequence[str]) -> bool:
    return 2 * sum(map(is_figure, some)) >= len(some)


def are_codes(cells: Iterable[str]) -> bool:
    """Whether any is a whole number with a leading zero."""
    return any(re.fullmatch(r"0\d+", cell) for cell in cells)


def _clear_marks(cells: Collection[str]) -> set[str]:
    readable = ("".join(mark for mark in ".," if is_number(cell, mark)) for cell in cells)
    return {marks for marks in readable if len(marks) == 1}


def likely_decimal(cells: Collection[str], used: Collection[str], separator: str) -> str | None:
    """The mark that a file's clear numbers and its separator point to, if they agree.

    Only the `used` cells can overrule the separator: elsewhere, 1.2 may number a section.
    """
    marks = _clear_marks(cells)
    if not marks:
        return None if separator == ";" else "."
    trusted = {"," if separator == ";" else "."} | _clear_marks(() if separator == "," else used)
    return marks.pop() if len(marks) == 1 and marks <= trusted else None


def _holds(cells: Cells, marks: str) -> bool:
    """A search of all the cells end to end is twenty times quicker than one of each."""
    _, offsets, text = cells.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[cells.offset, cells.offset + len(cells)]]
    return any((np.frombuffer(text, np.uint8)[start:stop] == ord(mark)).any() for mark in marks)


def _cast(cells: Cells, mark: str) -> np.ndarray | None:
    """None unless every cell is a finite number with no mark but this one."""
    if mark == ",":
        if _holds(cells, "."):
            return None
        *layout, text = cells.buffers()
        buffers = [*layout, pa.py_buffer(bytes(text).translate(bytes.maketrans(b",", b".")))]
        cells = pa.Array.from_buffers(cells.type, len(cells), buffers, offset=cells.offset)
    with suppress(pa.ArrowInvalid):
        values = np.asarray(cells.cast(pa.float64()))
        if np.isfinite(values).sum() + cells.null_count == len(cells):
            return values
    return None


def _floats(cells: Cells, mark: str) -> np.ndarray:
    """With NaN for a cell that is no number with this decimal mark."""
    if (values := _cast(cells, mark)) is not None:
        return values
    cells = pc.if_else(pc.match_substring_regex(cells, _NUMBER[mark]), cells, None)
    for old, new in [*((other, "") for other in _GROUPING[mark]), ("\u2212", "-"), (",", ".")]:
        cells = pc.replace_substring(cells, old, new)
    return np.asarray(cells.cast(pa.float64()))


def _agreed(
    cells: Cells, readings: Collection[np.ndarray], noun: str, cure: str = ""
) -> np.ndarray:
    """The values, if every reading that accepts all the cells gives the same ones."""
    given = np.asarray(cells.is_valid())
    unread = [given & ~np.isfinite(values) for values in readings]
    whole = [values for values, flags in zip(readings, unread, strict=True) if not flags.any()]
    if not whole:
        reason = f"is not {noun}. Correct it, or if it stands for no value, name it with --missing"
        raise CellError(max(map(np.argmax, unread)), reason)
    for other in whole[1:]:
        for at in np.flatnonzero(given & (whole[0] != other)):
            raise CellError(at, f"could be {whole[0][at]} or {other[at]}. {cure}")
    return whole[0]


@dataclass(frozen=True)
class TextColumn:
    """A column of text, and what is known of its spelling.

    Attributes:
        raw: The cells, which are null where empty.
        missing, decimal, date_format: What the user said of them.
        likely: The decimal mark that the rest of the file points to, if any.
    """

    raw: Cells
    missing: Sequence[str]
    decimal: str | None
    date_format: str | None
    likely: str | None

    def _tidy(self, cells: Cells, missing: Collection[str] = MISSING) -> Cells:
        cells = pc.utf8_trim_whitespace(cells)
        absent = pc.is_in(cells, pa.array([*missing, *self.missing]))
        return pc.if_else(absent, None, cells) if absent.true_count else cells

    @cached_property
    def _distinct(self) -> tuple[Cells, np.ndarray]:
        """The different cells as they first appear, and each row's index among them."""
        found = self.raw.dictionary_encode("encode")
        return found.dictionary, np.asarray(found.indices)

    @cached_property
    def sample(self) -> list[str]:
        """Some cells that are not missing, from all along the column."""
        some = self._tidy(self.raw[:: 1 + len(self.raw) // _SAMPLE]).drop_null()
        if 2 * len(some) < _SAMPLE:
            some = self._tidy(self.raw).drop_null()
        return some[:: 1 + len(some) // (_SAMPLE + 1)].to_pylist()

    def kind(self, plain: bool) -> str:
        """What most of the cells are, so that a stray one is reported as such.

        Digits such as 20240131 are dates if nearly all can be. `plain` sees none, and no durations.
        """
        some, told = self.sample, self.date_format

        def most(flags: Iterable[object], share: float = 0.5) -> bool:
            return sum(map(bool, flags)) >= share * len(some)

        if some and told and most(~np.isnat(dates.as_told(some, told))):
            return "dates"
        if not plain and dates.are_fiscal_years(some):
            return "labels"
        if some and not plain and most((re.fullmatch(dates.DIGITS, cell) for cell in some), 0.9):
            return "numbers" if self._is_serial() else "dates"
        if not plain and dates.are_months(some):
            return "dates"
        if most(map(is_number, some)):
            return "numbers"
        if not plain and most(re.fullmatch(dates.DURATION, cell) for cell in some):
            return "durations"
        dated = (re.fullmatch(dates.ISO, cell) or dates.day_formats(cell) for cell in some)
        return "dates" if not told and most(dated) else "labels"

    @cached_property
    def floats(self) -> tuple[Cells, np.ndarray]:
        """The cells, and their numbers by the given or likely mark, with NaN where that fails."""
        cells, mark = self.raw, self.decimal or self.likely or "."
        if self.missing or (values := _cast(cells, mark)) is None:
            cells = self._tidy(cells)
            values = _floats(cells, mark)
        if self.missing:  # The code -99 stands for -99.00 too.
            coded = np.isin(values, list(map(code, self.missing)))
            return pc.if_else(coded, None, cells), np.where(coded, np.nan, values)
        return cells, values

    def holds_codes(self) -> bool:
        """Whether these numbers are whole, and one has a leading zero."""
        cells, _ = self.floats
        return not _holds(cells, ".,") and are_codes(
            cells.filter(pc.starts_with(cells, "0")).unique().to_pylist()
        )

    def _looks_grouped(self, cells: Cells) -> bool:
        """No format for decimals writes both 12.500 and 987: it pads all with zeros, or none."""
        if _clear_marks(self.sample) or pc.match_substring(cells, self.likely).false_count == 0:
            return False
        return bool(pc.match_substring_regex(cells, r"[.,]\d\d0$").true_count)

    def _is_serial(self) -> bool:
        """Whether digits such as 20240101 count on past the end of their only month."""
        if len({cell.removesuffix(".0")[:-2] for cell in self.sample}) > 1:
            return False
        low, high = np.nanmin(self.floats[1]), np.nanmax(self.floats[1])
        last = dates.readings(pa.array([f"{high:.0f}"]).to_pandas(), self.sample)
        return low // 100 == high // 100 < 1e6 and all(np.isnat(own[0]) for own in last.values())

    def numbers(self) -> np.ndarray:
        """The mark in 1.234 or 1,234 is a decimal one if that is `likely`, and else in doubt."""
        cells, values = self.floats
        whole = np.isfinite(values).sum() + cells.null_count == len(cells)
        decimal = self.likely and _holds(cells, self.likely) and not self._looks_grouped(cells)
        if whole and (decimal or not _holds(cells, ".,")):
            return values
        readings = [_floats(cells, mark) for mark in self.decimal or ".,"]
        return _agreed(cells, readings, "a number", "Name the decimal mark with --decimal")

    def labels(self) -> np.ndarray:
        """With None where one is missing."""
        cells, index = self._distinct
        return np.array(self._tidy(cells, NO_LABEL).to_pylist(), object)[index]

    def times(self, kind: str) -> np.ndarray:
        """The "dates" or "durations". One spelling must serve the whole column."""
        if kind == "dates" and not self.date_format and re.fullmatch(dates.ISO, self.sample[0]):
            with suppress(pa.ArrowInvalid):  # Arrow is quicker, but takes fewer forms.
                zone = "UTC" if re.search(":.*[-+Z]", self.sample[0]) else None
                return np.asarray(self._tidy(self.raw).cast(pa.timestamp("us", zone)))
        cells, index = self._distinct
        try:
            return self._times(self._tidy(cells), kind)[index]
        except CellError as error:
            raise CellError(np.argmax(index == error.args[0]), error.args[1]) from None

    def _times(self, cells: Cells, kind: str) -> np.ndarray:
        text, told = cells.to_pandas(), self.date_format
        if kind == "durations":
            return _agreed(cells, [dates.durations(text)], "a duration like the others")
        if told:
            noun = f"a date like {told}" + ", in 1900" * ("%y" not in told.lower())
            return _agreed(cells, [dates.as_told(text, told)], noun)
        readings = dates.readings(text, self.sample)
        cure = "Give the order with --date-format, such as %d/%m/%Y"
        values = _agreed(cells, readings.values(), "a date like the others", cure)
        if "%y" in "".join(readings) and (late := values >= np.datetime64("2040")).any():
            raise CellError(
                late.argmax(), "could be in either century. Write years with four digits"
            )
        return values
