"""Reading named columns from a delimited file, and writing files safely."""

import csv
import glob
import os
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np

from jqr.tables import cells

_PREAMBLE = 50  # Rows searched for the header.


@dataclass(frozen=True)
class Sheet:
    """The text of the columns that were asked for, by the names they were asked by."""

    path: Path
    columns: dict[str, list[str]]
    rows: list[int]  # The number of each row in the file, not counting blank lines.
    decimal_commas: bool

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except cells.CellError as error:
            row = self.rows[self.columns[name].index(error.cell)]
            raise ValueError(
                f"{self.path}, column {name!r}, row {row}: {error.cell!r} {error}."
            ) from None

    def numbers(self, name: str, decimal: str | None = None) -> np.ndarray:
        with self._blaming(name):
            return cells.numbers(self.columns[name], decimal, self.decimal_commas)

    def numbers_or_dates(self, name: str, decimal: str | None, spelling: str | None) -> np.ndarray:
        """Dates if a spelling is given, or if the first value is no number."""
        first = [cell for cell in self.columns[name] if cell.casefold() not in cells.MISSING][:1]
        if not spelling:
            with suppress(cells.CellError):
                cells.numbers(first, None, any("," in cell for cell in first))
                return self.numbers(name, decimal)
        with self._blaming(name):
            return cells.dates(self.columns[name], spelling)


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _find(path: Path, header: list[str], name: str) -> int:
    places = [place for place, cell in enumerate(header) if cell == name]
    places = places or [
        place for place, cell in enumerate(header) if _folded(cell) == _folded(name)
    ]
    if len(places) > 1:
        raise ValueError(f"{path} has {len(places)} columns called {name!r}. Rename all but one.")
    if not places:
        found = ", ".join(repr(cell) for cell in header if cell)
        raise ValueError(f"{path} has no column {name!r}. Its columns are {found}.")
    return places[0]


def read_sheet(path: Path, names: Sequence[str]) -> Sheet:
    """Read the named columns. The header is the first row that has the names; case is free."""
    if not path.is_file():
        raise ValueError(f"There is no file {path}.")
    try:
        with duckdb.connect() as connection:
            table = connection.read_csv(
                glob.escape(str(path.resolve())),
                comment="",
                all_varchar=True,
                header=False,
                null_padding=True,
                parallel=False,
            ).fetchall()
    except duckdb.Error as error:
        reason = " ".join(str(error).splitlines()[:1])
        raise ValueError(
            f"{path} cannot be read as CSV in UTF-8; save it as that. {reason}"
        ) from None
    rows = [[(cell or "").strip() for cell in row] for row in table]
    if not rows:
        raise ValueError(f"{path} is empty.")

    def promise(row: list[str]) -> tuple[int, int]:
        return len(set(map(_folded, names)) & set(map(_folded, row))), sum(map(bool, row))

    top = max(range(min(len(rows), _PREAMBLE)), key=lambda at: promise(rows[at]))
    header = rows[top]
    places = {name: _find(path, header, name) for name in names}
    kept = [at for at in range(top + 1, len(rows)) if any(rows[at]) and rows[at] != header]
    width = max(place for place, cell in enumerate(table[top]) if cell) + 1
    for at in kept:
        if any(rows[at][width:]):
            raise ValueError(
                f"{path}, row {at + 1} has more cells than the header has names. Name every "
                "column, and quote values that hold the separator."
            )
    if not kept:
        raise ValueError(f"{path} has no rows below its header.")
    columns = {name: [rows[at][place] for at in kept] for name, place in places.items()}
    commas = any(cells.has_decimal_comma(cell) for at in kept[:1000] for cell in rows[at])
    return Sheet(path, columns, [at + 1 for at in kept], commas)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write, which takes the place of `path` only if all goes well."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".jqr-") as folder:
        draft = Path(folder, path.name)
        yield draft
        if path.exists():
            draft.chmod(path.stat().st_mode)
        os.replace(draft, path)


def _cell(value: object) -> object:
    if isinstance(value, float) and np.isnan(value):
        return ""
    if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")):
        with suppress(ValueError):
            float(value)
            return value
        return "'" + value  # A spreadsheet would take it for a formula.
    return value


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(map(_cell, row) for row in [header, *rows])
