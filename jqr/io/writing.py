"""Writing tables, so that text stays text and a failure spares the old file."""

__lazy_modules__ = ["duckdb", "pandas"]

import csv
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import duckdb
import numpy as np
import pandas as pd

from jqr.io import cells
from jqr.io.atomic import replacing
from jqr.io.reading import STREAM

type Columns = Sequence[tuple[str, np.ndarray]]
_FORMULA_STARTS = tuple("=+-@\t\r")  # A spreadsheet would evaluate such a cell.


def _cell(value: object) -> object:
    if isinstance(value, str):
        harmless = not value.startswith(_FORMULA_STARTS) or value == "-" or cells.is_number(value)
        return value if harmless else "'" + value
    if isinstance(value, np.ndarray):
        return str(value.tolist())
    return "" if value is None or (value == value) is not True else value


def _cells(values: np.ndarray) -> list[object]:
    if values.dtype.kind != "M":
        return list(map(_cell, values.tolist()))
    known = values[~np.isnat(values)]
    exact = (unit for unit in ("D", "s") if (known == known.astype(f"M8[{unit}]")).all())
    text = np.datetime_as_string(values.astype(f"M8[{next(exact, 'us')}]"))
    return np.where(np.isnat(values), "", text).tolist()


def _delimited(file: TextIO, columns: Columns, separator: str) -> None:
    rows = zip(*([_cell(name), *_cells(values)] for name, values in columns), strict=True)
    csv.writer(file, delimiter=separator, lineterminator="\n").writerows(rows)


def _parquet(path: Path, columns: Columns) -> None:
    table = pd.concat([pd.Series(values, name=name) for name, values in columns], axis=1)
    with duckdb.connect() as connection:
        connection.from_df(table).write_parquet(str(path))


def write_table(path: Path, columns: Columns) -> None:
    """As Parquet or TSV if the name ends so, else as CSV. A column replaces its namesakes."""
    named = {name or place: (name, values) for place, (name, values) in enumerate(columns)}
    columns, kind = list(named.values()), path.suffix.lower()
    if path == STREAM:
        return _delimited(sys.stdout, columns, ",")
    with replacing(path) as draft:
        if kind == ".parquet":
            return _parquet(draft, columns)
        with draft.open("w", newline="", encoding="utf-8") as file:
            _delimited(file, columns, "\t" if kind == ".tsv" else ",")
