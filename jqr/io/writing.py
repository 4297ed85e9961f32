"""Writing tables, so that nothing is lost, text stays text, and a failure spares the old file."""

__lazy_modules__ = ["pyarrow", "pyarrow.parquet"]

import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from jqr.io import cells, series
from jqr.io.atomic import replacing
from jqr.io.reading import COMPRESSED, STREAM

type Columns = Sequence[tuple[str, Any]]  # Each is a NumPy or an Arrow array.

_TEXT = {".tsv": "\t", ".tab": "\t"} | dict.fromkeys([".csv", ".txt", ".dat", ".out", ".tmp"], ",")
# A spreadsheet may split at any of these, and quotes only count at the start of one of its cells.
_BREAKS = ",;|\t\r\n"
_FORMULA = re.compile(
    rf"""(?:^|(?<=[{_BREAKS}]))(?=[ "]*[-+=@])(?!\s*[-+][\d.]*(?:$|[{_BREAKS}]))"""
)
_NEEDS_CARE = re.compile(f'[-+=@"{_BREAKS}]')


def check_table_name(path: Path) -> str | None:
    """The separator that a name asks for, or None for Parquet. Other formats are refused."""
    inner = Path(path.stem) if path.suffix.lower() in COMPRESSED else path
    suffix = inner.suffix.lower()
    if path.suffix.lower() == ".parquet":
        return None
    if suffix not in _TEXT and re.fullmatch(r"\.7?[a-z]\w{0,7}", suffix):
        raise ValueError(
            f"jqr does not write {path}. End its name in .parquet, .csv or .tsv, or add "
            f"{', '.join(COMPRESSED)} to one of the last two."
        )
    return _TEXT.get(suffix, ",")


def _cell(value: object) -> str:
    if value is None or value != value:
        return ""
    cell = str(value)
    if isinstance(value, float) or not _NEEDS_CARE.search(cell):
        return cell
    cell = cell if cells.is_number(cell.strip()) else _FORMULA.sub("'", cell)
    return '"' + cell.replace('"', '""') + '"' if re.search(f'["{_BREAKS}]', cell) else cell


def _cells(column: Any) -> Iterable[str]:
    if series.is_from_pandas(column):
        column = series.to_numpy(column)
    if not isinstance(column, np.ndarray):
        if not pa.types.is_timestamp(column.type) or column.type.tz:
            with suppress(OverflowError):  # Python's dates end in 9999, and NumPy's go on.
                return map(_cell, column.to_pylist())
        if not pa.types.is_temporal(column.type):
            raise ValueError(f"A column of {column.type} cannot be written as text. Write Parquet.")
        column = np.asarray(column)
    if column.dtype.kind != "M":
        return map(_cell, column.tolist())
    known = column[~np.isnat(column)]
    exact = (f"M8[{unit}]" for unit in "Ds" if (known == known.astype(f"M8[{unit}]")).all())
    spelled = np.datetime_as_string(column.astype(next(exact, column.dtype)))
    return np.where(np.isnat(column), "", spelled).tolist()


def _renamed(names: Iterable[str], taken: set[str], distinct: bool) -> list[str]:
    """With a number after each name that is `taken`, and if they must be `distinct` each repeat."""
    names, found = list(names), []
    for name in names:
        own, number = name, 1
        while own in taken or (own != name and own in names):
            number += 1
            own = f"{name} {number}"
        found.append(own)
        taken = taken | {own} if distinct or own != name else taken
    return found


def write_table(path: Path, given: Columns, results: Columns = ()) -> None:
    """Every column, in the format that the name gives. The `results` keep their names."""
    separator = check_table_name(path)
    added = _renamed((name for name, _ in results), set(), distinct=True)
    # Few programs can read Parquet in which a name is repeated.
    names = _renamed((name for name, _ in given), set(added), distinct=separator is None) + added
    columns = [column for _, column in (*given, *results)]
    if separator is None:
        arrays = [
            pa.array(c, from_pandas=True) if isinstance(c, np.ndarray) else c for c in columns
        ]
        with replacing(path) as draft:
            pyarrow.parquet.write_table(pa.table(arrays, names), draft)
        return
    # The csv module would not quote a cell for holding another spreadsheet's separator.
    rows = chain([map(_cell, names)], zip(*map(_cells, columns), strict=True))
    lines = (separator.join(row) + "\n" for row in rows)
    if path == STREAM:
        sys.stdout.writelines(lines)
        return
    opener = COMPRESSED.get(path.suffix.lower(), open)
    with replacing(path) as draft, opener(draft, "wt", encoding="utf-8", newline="") as file:
        file.writelines(lines)
