"""Finding the table in a text file, among titles, comments and footnotes."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from jqr.core import checks
from jqr.io import cells
from jqr.io.sheet import heading

# A comma comes after the others, since in a single column it is a decimal mark.
SEPARATORS = ";\t|, "
_RIVALS = 50  # Lines after a possible header, in which a better one may stand.
_MOST_ABOVE = 20_000  # Lines that are searched for the header.
_LONGEST = 100_000  # Bytes of a record that are looked at. The csv module refuses more.
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_NOTE = re.compile(r"[#*\u2020\u00a9_=]|---|[(\[]?\w[)\]](\s|$)|.*:(\s|$)")


class Header(NamedTuple):
    """The record that names the columns, or with --names the first row."""

    found: int  # How many of the wanted names it has.
    separator: str
    cells: list[str]
    line: int  # How many come before it.
    start: int  # Its place in the text.


def is_rule(row: Sequence[str]) -> bool:
    return bool(re.fullmatch("[-=+]{3,}", "".join(row)))


def _records(text: bytes, start: int, separator: str) -> Iterator[list[str]]:
    lines = (
        line[0].decode(errors="ignore") for line in _LINE.finditer(text, start, start + _LONGEST)
    )
    lines = (line.strip().lstrip("#") + "\n" for line in lines) if separator == " " else lines
    for record in csv.reader(lines, delimiter=separator, skipinitialspace=True):
        if any(record := [cell.strip() for cell in record]) and not is_rule(record):
            yield record


def _score(rows: list[list[str]], separator: str, names: set[str], width: int) -> tuple[int, ...]:
    """How well the first of two records would start a table, with the weightiest sign first."""
    row, below = rows[0], rows[0 if width else -1]
    filled, figures = sum(map(bool, row)), any(map(cells.is_figure, below))
    if width:  # A lone word is a title.
        fits = len(row) >= width and not any(row[width:]) and (filled > 1 or figures or width == 1)
        found = len(names) * fits
    elif separator == " ":  # A name may have spaces too.
        found = sum(f" {name} " in f" {heading(' '.join(row))} " for name in names)
    else:
        found = len(names & set(map(heading, row)))
    split = figures * (1 + (len(row) == len(below))) if separator == " " else 3 * (filled > 1) or 1
    words = sum(any(map(str.isalpha, cell)) for cell in row) if names and not width else 0
    return found, split, words * (separator != " ")


def _is_row(line: bytes, top: Header) -> bool:
    """Whether the line has a figure under one of the names, as no title or comment has."""
    row = [] if line.lstrip().startswith(b"#") else next(_records(line, 0, top.separator), [])
    fits = top.separator != " " or len(row) == len(top.cells)
    return fits and any(
        cells.is_figure(cell) for name, cell in zip(top.cells, row, strict=False) if name
    )


def find_header(text: bytes, wanted: Sequence[str], width: int, separators: str) -> Header | None:
    """The first line that best shows the `wanted` names; or, given a `width`, that many cells."""
    names, best = set(map(heading, wanted)), None
    most: tuple[int, ...] = ()
    for number, line in enumerate(islice(_LINE.finditer(text), _MOST_ABOVE)):
        if best and most[:2] == (len(names), True) and number > best.line + _RIVALS:
            break
        shown = heading(line[0][:_LONGEST].decode(errors="ignore"))
        rival = best if best and not width and best.found == len(names) > 0 else None
        named = (re.search(rf"(?<!\w){re.escape(name)}(?!\w)", shown) for name in names)
        if rival and _is_row(line[0], rival) and not all(named):
            break  # The table has begun, and a later header is that of another.
        if best and (not shown or not (width or any(name in shown for name in names or [""]))):
            continue
        for separator in separators:
            if rows := list(islice(_records(text, line.start(), separator), 2)):
                found, *signs = _score(rows, separator, names, width)
                score = found, not line[0].lstrip(b' "').startswith((b"# ", b"##")), *signs
                if best is None or (score > most and rows[0] != best.cells):
                    best, most = Header(found, separator, rows[0], number, line.start()), score
        # Several lines of words under the names may be a glossary, or a table of labels.
        if rival and rival is not best and rival.separator != " " and text[rival.start] != ord("#"):
            between = text[rival.start : line.start()]
            if len(list(islice(_records(between, 0, rival.separator), 3))) > 2:
                checks.warn(
                    f"Took row {number + 1} for the header, though row {rival.line + 1} fits."
                )
    return best


def first_note(head: list[list[str]], tail: list[list[str]]) -> int:
    """Where the footnotes begin in `tail`, which is the table's last rows, or else its length.

    They lack numbers where the rows of the `head` have them. The first follows an empty row, is
    marked as no label of the table is, or starts with many words where a number belongs.
    """
    some = head[: min(5, 1 + len(head) // 3)]
    numeric = {at for row in some for at, cell in enumerate(row) if cells.is_figure(cell)}

    def lead(row: list[str]) -> str:
        return next(filter(None, row), "")

    def figures(row: list[str]) -> int:
        return sum(cells.is_figure(row[at]) and not _NOTE.match(row[at]) for at in numeric)

    labels = [lead(row) for row in head if figures(row) == len(numeric) > 0] or [lead(head[0])]
    marks = not any(map(_NOTE.match, labels))
    words = 2 * max(len(label.split()) for label in labels)
    first = len(tail)
    for at, row in reversed(list(enumerate(tail))):
        label, found = lead(row), figures(row)
        marked, apart = marks and bool(_NOTE.match(label)), at > 0 and not any(tail[at - 1])
        prose = sum(row[n] not in cells.MISSING and not cells.is_figure(row[n]) for n in numeric)
        wordy = len(label.split()) > words + 3 * bool(found) or prose > 1
        if found:  # A note's commas can leave a year where a number belongs.
            marked &= " " in label or label.endswith(")")
            if not ((marked or wordy) and (found < len(numeric) or apart)):
                break
        elif not numeric and (sum(map(bool, row)) > 1 or len(head[0]) == 1):
            break
        wordy &= apart or (bool(label) and row.index(label) in numeric)
        if label not in cells.MISSING and (marked or wordy or (apart and numeric)):
            first = at
    return first
