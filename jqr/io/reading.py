"""Reading tables from delimited text and Parquet."""

__lazy_modules__ = ["duckdb"]

import csv
import glob
import io
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path

import duckdb
import numpy as np

from jqr.io import cells
from jqr.io.sheet import Sheet, as_sheet, folded

STREAM = Path("-")
_SEPARATORS = ";\t|,"  # A comma comes last, since in a single column it is a decimal mark.
_PREAMBLE = 50  # Rows searched for the header.


def read_sheet(
    path: Path, names: Sequence[str], decimal: str | None = None, date_format: str | None = None
) -> Sheet:
    """In delimited text, the header and the separator are those that show most of the `names`."""
    source = "Standard input" if path == STREAM else str(path)
    if path != STREAM and (not path.exists() or path.is_dir()):
        raise ValueError(f"There is no file {path}.")
    if path.suffix.lower() == ".parquet":
        sheet = _parquet(path)
    else:
        content = sys.stdin.buffer.read() if path == STREAM else path.read_bytes()
        try:
            sheet = _delimited(source, content.decode("utf-8-sig"), names)
        except (csv.Error, UnicodeDecodeError) as error:
            raise _unreadable(source, "CSV in UTF-8", error) from None
    return replace(sheet, source=source, decimal=decimal, date_format=date_format)


def _unreadable(source: object, kind: str, error: Exception) -> ValueError:
    reason = str(error).partition("\n")[0]
    return ValueError(f"{source} cannot be read as {kind}; save it as that ({reason}).")


def _parquet(path: Path) -> Sheet:
    try:
        with duckdb.connect() as connection:
            return as_sheet(connection.read_parquet(glob.escape(str(path.resolve()))).df())
    except duckdb.Error as error:
        raise _unreadable(path, "Parquet", error) from None


def _split(text: str, separator: str, strict: bool) -> Iterator[list[str]]:
    lines = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=strict)
    return (list(map(str.strip, row)) for row in lines if row)


def _find_header(text: str, names: Sequence[str]) -> tuple[str, int]:
    """The separator, and the number of rows above the header."""
    wanted = set(map(folded, names))

    def header_score(row: list[str]) -> tuple[int, ...]:
        words = sum(any(map(str.isalpha, cell)) for cell in row) if names else 0
        return len(wanted & set(map(folded, row))), words, sum(map(bool, row))

    scores = {
        (mark, at): header_score(row)
        for mark in _SEPARATORS
        for at, row in enumerate(islice(_split(text, mark, False), _PREAMBLE if names else 3))
    }
    return max(scores, key=scores.__getitem__)


def _delimited(source: str, text: str, names: Sequence[str]) -> Sheet:
    """DuckDB's reader is not used: it takes decimal commas for separators, and guesses quotes."""
    if not text.strip(_SEPARATORS + " \r\n"):
        raise ValueError(f"{source} is empty.")
    separator, top = _find_header(text[:100_000], names)
    rows = list(_split(text, separator, True))
    header = rows[top]
    kept = [at for at in range(top + 1, len(rows)) if any(rows[at]) and rows[at] != header]
    width = max((place + 1 for place, cell in enumerate(header) if cell), default=0)
    likely = cells.likely_decimal({cell for at in kept[:200] for cell in rows[at]}, separator)

    @cache
    def column(place: int) -> np.ndarray:
        return np.array([rows[at][place] if place < len(rows[at]) else "" for at in kept], object)

    sheet = Sheet(source, header[:width], column, len(kept), [at + 1 for at in kept], likely)
    for name in names:
        sheet.find(name)
    for at in kept:
        if any(rows[at][width:]):
            raise ValueError(
                f"{source}, row {at + 1} has more cells than the header has names. Name every "
                "column, and quote values that hold the separator."
            )
    if not kept:
        raise ValueError(f"{source} has no rows below its header.")
    return sheet
