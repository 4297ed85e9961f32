"""Reading tables from delimited text and Parquet, and writing them safely."""

import csv
import glob
import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from jqr.archive import replacing
from jqr.tables import cells
from jqr.tables.sheet import Sheet, as_sheet, folded

STREAM = Path("-")
_SEPARATORS = ";\t|,"  # A comma comes last, since in a single column it is a decimal mark.
_PREAMBLE = 50  # Rows searched for the header.

Columns = Sequence[tuple[str, np.ndarray]]


def read_sheet(
    path: Path, names: Sequence[str], decimal: str | None = None, date_format: str | None = None
) -> Sheet:
    """In delimited text, the header and the separator are those that show most of the `names`."""
    source, parquet = (
        "Standard input" if path == STREAM else str(path),
        path.suffix.lower() == ".parquet",
    )
    if path != STREAM and (not path.exists() or path.is_dir()):
        raise ValueError(f"There is no file {path}.")
    try:
        if parquet:
            with duckdb.connect() as connection:
                sheet = as_sheet(connection.read_parquet(glob.escape(str(path.resolve()))).df())
        else:
            content = sys.stdin.buffer.read() if path == STREAM else path.read_bytes()
            sheet = _delimited(source, content.decode("utf-8-sig"), names)
    except (duckdb.Error, csv.Error, UnicodeDecodeError) as error:
        kind, reason = "Parquet" if parquet else "CSV in UTF-8", str(error).partition("\n")[0]
        raise ValueError(
            f"{source} cannot be read as {kind}; save it as that ({reason})."
        ) from None
    return replace(sheet, source=source, decimal=decimal, date_format=date_format)


def _delimited(source: str, text: str, names: Sequence[str]) -> Sheet:
    """DuckDB's reader is not used: it takes decimal commas for separators, and guesses quotes."""

    def split(text: str, separator: str, strict: bool) -> Iterator[list[str]]:
        lines = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=strict)
        return ([cell.strip() for cell in row] for row in lines if row)

    def promise(row: list[str]) -> tuple[int, ...]:
        words = sum(any(map(str.isalpha, cell)) for cell in row) if names else 0
        return len(set(map(folded, names)) & set(map(folded, row))), words, sum(map(bool, row))

    if not text.strip(_SEPARATORS + " \r\n"):
        raise ValueError(f"{source} is empty.")
    heads = {
        mark: list(islice(split(text[:100_000], mark, False), _PREAMBLE if names else 3))
        for mark in _SEPARATORS
    }
    places = ((mark, at) for mark, head in heads.items() for at in range(len(head)))
    separator, top = max(places, key=lambda place: promise(heads[place[0]][place[1]]))
    rows = list(split(text, separator, True))
    header = rows[top]
    kept = [at for at in range(top + 1, len(rows)) if any(rows[at]) and rows[at] != header]
    width = max((place + 1 for place, cell in enumerate(header) if cell), default=0)
    likely = cells.likely_decimal({cell for at in kept[:200] for cell in rows[at]}, separator)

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


def _cell(value: object) -> object:
    if isinstance(value, np.ndarray):
        return str(value.tolist())
    if value is None or (value == value) is not True:
        return ""
    if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")):
        with suppress(cells.CellError):
            cells.numbers([value], None, "," if "," in value else ".")
            return value
        return "'" + value  # A spreadsheet would take it for a formula.
    return value


def _listed(values: np.ndarray) -> list[object]:
    if values.dtype.kind != "M":
        return values.tolist()
    known = values[~np.isnat(values)]
    whole = next(
        (unit for unit in ("D", "s") if (known == known.astype(f"M8[{unit}]")).all()), "us"
    )
    return np.where(
        np.isnat(values), "", np.datetime_as_string(values.astype(f"M8[{whole}]"))
    ).tolist()


def write_table(path: Path, columns: Columns) -> None:
    """As Parquet or TSV if the name ends so, else as CSV. A column replaces its namesakes."""
    columns = list(
        {name or place: (name, values) for place, (name, values) in enumerate(columns)}.values()
    )

    def write(file: Any) -> None:
        rows = zip(*([name, *_listed(values)] for name, values in columns), strict=True)
        separator = "\t" if path.suffix.lower() == ".tsv" else ","
        csv.writer(file, delimiter=separator, lineterminator="\n").writerows(
            map(_cell, row) for row in rows
        )

    if path == STREAM:
        return write(sys.stdout)
    with replacing(path) as draft:
        if path.suffix.lower() != ".parquet":
            with draft.open("w", newline="", encoding="utf-8") as file:
                return write(file)
        import pandas as pd

        table = pd.concat([pd.Series(values, name=name) for name, values in columns], axis=1)
        with duckdb.connect() as connection:
            connection.from_df(table).write_parquet(str(draft))
