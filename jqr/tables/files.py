"""Reading tables from delimited text and Parquet, and writing them safely."""

import csv
import glob
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from jqr.archive import replacing
from jqr.tables import cells
from jqr.tables.sheet import Sheet, as_sheet, folded

STREAM = Path("-")
_PREAMBLE = 50  # Rows searched for the header.

Columns = Sequence[tuple[str, np.ndarray]]


@contextmanager
def _on_disk(path: Path) -> Iterator[str]:
    """DuckDB reads a file twice, so a stream is copied to one."""
    if path != STREAM and (not path.exists() or path.is_dir()):
        raise ValueError(f"There is no file {path}.")
    if path != STREAM and path.is_file():
        yield glob.escape(str(path.resolve()))
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        open(0 if path == STREAM else path, "rb", closefd=path != STREAM) as stream,
    ):
        with Path(folder, "stream").open("wb") as copy:
            shutil.copyfileobj(stream, copy)
        yield glob.escape(copy.name)


def read_sheet(
    path: Path, names: Sequence[str], decimal: str | None = None, date_format: str | None = None
) -> Sheet:
    """In delimited text, the header is the first row that has the most of the `names`."""
    source, parquet = (
        "Standard input" if path == STREAM else str(path),
        path.suffix.lower() == ".parquet",
    )
    try:
        with _on_disk(path) as file, duckdb.connect() as connection:
            if parquet:
                sheet = replace(as_sheet(connection.read_parquet(file).df()), source=source)
                return replace(sheet, decimal=decimal, date_format=date_format)
            options: dict[str, Any] = {
                "all_varchar": True,
                "header": False,
                "null_padding": True,
                "parallel": False,
            }
            table = connection.read_csv(file, comment="", **options).fetchall()
    except duckdb.Error as error:
        kind, reason = (
            "Parquet" if parquet else "CSV in UTF-8",
            " ".join(str(error).splitlines()[:1]),
        )
        raise ValueError(f"{source} cannot be read as {kind}; save it as that. {reason}") from None
    return replace(_below_header(source, table, names), decimal=decimal, date_format=date_format)


def _below_header(source: str, table: list[tuple[str | None, ...]], names: Sequence[str]) -> Sheet:
    rows = [[(cell or "").strip() for cell in row] for row in table]
    if not any(map(any, rows)):
        raise ValueError(f"{source} is empty.")

    def promise(row: list[str]) -> tuple[int, int]:
        return len(set(map(folded, names)) & set(map(folded, row))), sum(map(bool, row))

    top = max(range(min(len(rows), _PREAMBLE)), key=lambda at: promise(rows[at]))
    header = rows[top]
    kept = [at for at in range(top + 1, len(rows)) if any(rows[at]) and rows[at] != header]
    width = max((place + 1 for place, cell in enumerate(header) if cell), default=0)
    commas = any(cells.has_decimal_comma(cell) for at in kept[:1000] for cell in rows[at])

    def column(place: int) -> np.ndarray:
        return np.array([rows[at][place] for at in kept], object)

    sheet = Sheet(source, header[:width], column, len(kept), [at + 1 for at in kept], commas)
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
    if value is None or (value == value) is not True:
        return ""
    if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")):
        with suppress(cells.CellError):
            if not np.isnan(cells.numbers([value], None, "," in value)).all():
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
    """As Parquet or TSV if the name ends so, and otherwise as CSV."""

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
