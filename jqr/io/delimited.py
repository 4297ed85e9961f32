"""Splitting text into columns of cells, with Arrow's CSV reader."""

__lazy_modules__ = ["pandas", "pyarrow", "pyarrow.compute", "pyarrow.csv"]

import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jqr.core import checks
from jqr.io import cells, layout
from jqr.io.layout import Header
from jqr.io.sheet import ReadOptions, Sheet, heading

_BLOCK = 100_000_000  # Bytes that Arrow parses before it heeds Ctrl-C. No row can be longer.
_MOST_NOTES = 500  # Rows at the end that may be footnotes, and cells that one may split into.


def _single_spaced(content: bytes) -> bytes:
    """With one space between the words of a line, and none at its ends."""
    codes = np.frombuffer(b"\n" + content.translate(bytes.maketrans(b"\t", b" ")), np.uint8)
    codes = codes[1:][(codes[1:] != ord(" ")) | (codes[:-1] > ord(" "))]
    return codes.tobytes().replace(b" \n", b"\n").rstrip(b" ")


def _check_quotes(content: bytes, separator: str) -> bytes:
    """Arrow would take a quote after a space for text, and let a stray one swallow rows."""
    quoted, ends = '"(?:[^"]|"")*"', rf"{separator}\r\n"
    field = rf'(?:{quoted} *|(?: *[^ "{ends}][^{ends}]*)?| +)'
    fields = rf"^(?:{field}[{ends}])*"
    whole = pa.scalar(content, pa.large_binary())
    # Two ditto marks look like the quotes of one cell, which holds all that is between them.
    between = rf'[{separator}][^"]*[\r\n](?:[^"]*[{separator}])?|[\r\n][^"]*[{separator}]'
    between += r'|\t(?:[^"]*\t)?' * (separator == "\t")
    if pc.match_substring_regex(whole, rf'{fields}"(?:{between})"(?:[{ends}]|$)').as_py():
        raise ValueError('some cells are a lone ". Replace such ditto marks with their values')
    if pc.match_substring_regex(whole, f"{fields}{field}$").as_py():
        return content
    tight = re.sub(rf"(?<![^{ends}]) *({quoted})".encode(), rb"\1", content)
    if tight != content:
        return _check_quotes(tight, separator)
    rest = re.sub(f"{fields}+", "", content.decode())
    raise ValueError(f"the quotes in {rest[:30]!r} do not enclose one cell")


def _split(content: bytes, separator: str, width: int) -> Any:
    """An Arrow table of strings, null where empty, with a row for every record."""
    longer: set[int] = set()

    def note_width(row: Any) -> str:
        longer.add(row.actual_columns)
        return "skip"

    names = list(map(str, range(width)))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=_BLOCK, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=b'"' in content,
            ignore_empty_lines=False,
            invalid_row_handler=note_width,
            pad_short_rows=True,
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    if max(longer, default=0) > width + _MOST_NOTES:
        raise ValueError(f"a row has {max(longer):,} cells, and the header {width:,}")
    return _split(content, separator, max(longer)) if longer else table


def _rows(table: Any, which: np.ndarray) -> list[list[str]]:
    columns = (column.to_pylist() for column in table.take(which).columns)
    return [[(cell or "").strip() for cell in row] for row in zip(*columns, strict=True)]


def _joined(columns: Sequence[Any]) -> Any:
    """Each row's cells with tabs between them, and no blanks at the ends."""
    joined = pc.binary_join_element_wise(*columns, "\t", null_handling="replace")
    return pc.utf8_trim_whitespace(joined)


def _data_rows(source: str, table: Any, header: list[str], spaced: bool) -> np.ndarray:
    """The numbers of the rows that are not empty, a header, a rule, a comment or a footnote."""
    # Only a row that starts with a blank, a # or the first name needs a closer look.
    odd = np.asarray(pc.or_(pc.less(table[0], "$"), pc.equal(table[0], header[0])).fill_null(True))
    lines, kept = _joined(table.filter(odd).columns), ~odd
    # Among the rows, a comment is a line that has no other cell. A label may be "#1" or "#N/A".
    skipped = pc.match_substring_regex(lines, r"^$|^#+(\s|$)" if spaced else r"^$|^#+( [^\t]*)?$")
    kept[odd] = ~np.asarray(pc.or_(skipped, pc.equal(lines, "\t".join(header).strip())))
    rows = np.flatnonzero(kept)
    head = _rows(table, rows[:100])
    if head and layout.is_rule(head[0]):
        rows, head = rows[1:], head[1:]
    if not head:
        raise ValueError(f"{source} has no rows below its header.")
    last = np.arange(max(rows[0] + 1, rows[-1] - _MOST_NOTES), rows[-1] + 1)
    tail = _rows(table, last)
    if (first := layout.first_note(head, tail)) == len(tail):
        return rows
    note = " ".join(filter(None, tail[first]))[:40]
    checks.warn(f"{source}: took the lines from {note!r} on for footnotes.")
    return rows[rows < last[first]]


def _second_header(table: Any, rows: np.ndarray, wanted: Sequence[str]) -> int | None:
    """The first of the `rows` that names the columns again, soon after some that were skipped."""
    names, after = set(map(heading, wanted)), np.flatnonzero(np.diff(rows) > 1)[:_MOST_NOTES]
    near = rows[np.unique(np.minimum(after[:, None] + [1, 2, 3], len(rows) - 1))]
    for at, row in zip(near, _rows(table, near), strict=True):
        found = set(map(heading, row))
        if names and names <= found and not any(map(cells.is_figure, found - names)):
            return int(at)
    return None


def _shifted(body: bytes, rows: np.ndarray) -> np.ndarray:
    """Which rows of aligned columns are blank under a name, and may have a space in a cell."""
    blank = np.zeros(len(rows), bool)
    if b"  " not in body or b'"' in body or b"\t" in body:
        return blank
    text = body.decode() + "\n"
    codes = np.frombuffer(text.encode("ascii", "replace"), np.uint8)  # A byte for each character.
    ends = np.flatnonzero(codes == ord("\n"))
    names = list(re.finditer(r"\S+", text[: ends[0]]))
    starts, ends = np.append(0, ends + 1)[rows], ends[rows]
    for name in names:
        empty = np.arange(len(rows))
        for place in reversed(range(*name.span())):
            empty = empty[codes[np.minimum(starts[empty] + place, ends[empty])] <= ord(" ")]
        blank[empty] = True
    # The columns are aligned if a full row has each of its words under its own name.
    full = text[starts[blank.argmin()] : ends[blank.argmin()]]
    pairs = zip(names, re.finditer(r"\S+", full), strict=False)
    blank &= all(word.start() < name.end() and name.start() < word.end() for name, word in pairs)
    for at in np.flatnonzero(blank):
        blank[at] = bool(re.search(r"\S \S.*  \S|\S  .*\S \S", text[starts[at] : ends[at]]))
    return blank


def _fixed_width(body: bytes, rows: np.ndarray, names: list[str]) -> tuple[Any, ...]:
    """The header and table, cut where every line has a space; or nothing, if that makes no sense.

    This is for cells that are empty or hold spaces. A single space is a gap between columns unless
    that gives a column with no name or no value: then it is part of a name, or else of any cell.
    """
    lines = body.decode().split("\n")
    text = "\n".join(lines[at] for at in (rows if names else [0, *rows]))
    options = {"header": None, "dtype": str, "na_filter": False, "infer_nrows": len(rows) + 1}
    for end in 0, text.find("\n"), len(text):
        tied = re.sub(r"(?<=\S) (?=\S)", "\u00a0", text[:end]) + text[end:]
        cut = pd.read_fwf(io.StringIO(tied), **options).replace("\u00a0", " ", regex=True)
        header, cut = (names, cut) if names else (cut.iloc[0].tolist(), cut[1:])
        if all(header[1:]) and len(header) == cut.shape[1] > 1 and (cut != "").any().all():
            return header, pa.table([pa.array(cut[at], pa.string()) for at in cut], header)
    return ()


def read_delimited(
    source: str,
    content: bytes,
    top: Header,
    wanted: Sequence[str],
    options: ReadOptions,
    grid: bool,
) -> Sheet:
    """The table that starts at `top`. In the `grid` of a workbook, no cell can have been split."""
    body, spaced, names = content[top.start :], top.separator == " ", list(options.names)
    header = names or top.cells
    header = header[: max(place + 1 for place, cell in enumerate(header) if cell)]
    if names or top.found < len(set(map(heading, wanted))):  # This names the first that is absent.
        list(map(Sheet(source, header, [()] * len(header), 0, np.zeros(0)).find, wanted))
    if spaced:
        body = body.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in body else body
        body = body.replace(b"#", b" ", body[:99].lstrip().startswith(b"#"))
    try:
        content = _single_spaced(body) if spaced else body
        content = _check_quotes(content, top.separator) if b'"' in content else content
        table = _split(content, top.separator, len(top.cells))
    except ValueError as error:
        raise ValueError(f"{source} cannot be read as CSV: {error}.") from None
    spelled = names or [column[0].as_py() or "" for column in table.columns[: len(header)]]
    rows = _data_rows(source, table, spelled, spaced)
    if second := _second_header(table, rows, wanted):
        raise ValueError(
            f"{source}, row {second + top.line + 1} starts a second table. Give each table a file "
            "or a sheet of its own."
        )
    table = table[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] < len(rows) else table.take(rows)
    ragged = np.zeros(len(rows), bool)
    if extra := table.columns[len(header) :]:
        ragged = np.asarray(pc.not_equal(_joined(extra), ""))
    if not names and ragged.any():
        quoted = body.startswith(b'"') and body.count(b'\n"') >= len(rows)
        if grid:
            header, ragged[:] = header + [""] * len(extra), False
        elif quoted and ragged.all() and len(extra) == 1 and top.separator != ",":
            header, ragged[:] = ["", *header], False  # R gives its row names no heading.
    reason = "more cells than the header has names. Name every column, and quote values that hold"
    if spaced:
        ragged |= np.asarray(table[len(header) - 1].is_null()) | _shifted(body, rows)
    if spaced and ragged.any():
        reason = "too many or too few cells. Align the columns, or fill gaps and quote cells with"
        if cut := _fixed_width(body, rows, names):
            (header, table), ragged[:] = cut, False
    rows += top.line + 1
    if ragged.any():
        raise ValueError(f"{source}, row {rows[ragged.argmax()]} has {reason} the separator.")
    head, asked = _rows(table, np.arange(min(len(table), 200))), set(map(heading, wanted))
    used = {row[at] for at, name in enumerate(header) if heading(name) in asked for row in head}
    columns = [column.combine_chunks() for column in table.columns[: len(header)]]
    likely = cells.likely_decimal({cell for row in head for cell in row}, used, top.separator)
    return Sheet(source, header, columns, len(rows), rows, likely, options)
