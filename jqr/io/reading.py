"""Reading a table from a file, by the format that its name gives."""

__lazy_modules__ = ["pandas", "pyarrow", "pyarrow.parquet", "python_calamine"]

import bz2
import csv
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import python_calamine

from jqr.core import text
from jqr.core.labels import folded
from jqr.io.delimited import read_delimited
from jqr.io.layout import SEPARATORS, find_header
from jqr.io.sheet import ReadOptions, Sheet

STREAM = Path("-")
COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_WORKBOOKS = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"
_MOST_INFLATED = 1_000_000_000  # Bytes of text from a compressed file, which may be a thousandth.


def read_sheet(path: Path, wanted: Sequence[str], options: ReadOptions | None = None) -> Sheet:
    """The header, the separator and a workbook's sheet are those that show the `wanted` names."""
    source, suffix = "Standard input" if path == STREAM else str(path), path.suffix.lower()
    options = options or ReadOptions()
    if path != STREAM and (not path.exists() or path.is_dir()):
        raise ValueError(f"There is no file {path}.")
    if options.sheet is not None and suffix not in _WORKBOOKS:
        raise ValueError(f"--sheet is for workbooks, and {source} is not named as one.")
    if suffix == ".parquet":
        return _parquet(path, options)
    texts = _sheets(path, options) if suffix in _WORKBOOKS else {"": _text(path, source, options)}
    separators = "," if suffix in _WORKBOOKS else SEPARATORS
    names, width = options.names or wanted, len(options.names)
    tops = {name: find_header(own, names, width, separators) for name, own in texts.items()}
    most = max((top.found for top in tops.values() if top), default=0)
    best = {name: top for name, top in tops.items() if top and top.found == most}
    if not any("".join(top.cells).strip(SEPARATORS) for top in best.values()):
        raise ValueError(f"{source} is empty.")
    if len(best) > 1:
        raise ValueError(f"{source} has the sheets {text.listing(best)}. Name one with --sheet.")
    if width and not most:
        raise ValueError(f"No row of {source} has a cell for each of the {width} --names.")
    ((name, top),) = best.items()
    return read_delimited(source, texts[name], top, wanted, options, suffix in _WORKBOOKS)


def _text(path: Path, source: str, options: ReadOptions) -> bytes:
    """In UTF-8, with no byte-order mark."""
    if opener := COMPRESSED.get(path.suffix.lower()):
        try:
            with opener(path) as file:
                content = file.read(_MOST_INFLATED + 1)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{source} is damaged, or not what its name says: {error}.") from None
        if len(content) > _MOST_INFLATED:
            raise ValueError(f"{source} inflates past {_MOST_INFLATED:,} bytes. Unpack it first.")
    else:
        content = sys.stdin.buffer.read() if path == STREAM else path.read_bytes()
    try:
        if options.encoding != "utf-8" or not content.isascii():
            content = content.decode(options.encoding).removeprefix("\ufeff").encode()
        if b"\0" in content[:8]:
            raise UnicodeError("it starts with null characters")
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{source} cannot be read as text in {options.encoding} ({error}). If it is text, name "
            "its encoding with --encoding, such as cp1252 or utf-16. If not, its name must end in "
            f"{', '.join([*COMPRESSED, *_WORKBOOKS])} or .parquet."
        ) from None
    return content


def _sheets(path: Path, options: ReadOptions) -> dict[str, bytes]:
    """Each sheet as CSV, since numbers and dates in a workbook are often typed as text."""

    def spelled(cell: object) -> object:
        if isinstance(cell, float):
            return str(cell).removesuffix(".0").replace(".", options.decimal or ".")
        return cell.value if isinstance(cell, python_calamine.CellError) else cell

    def as_csv(name: str) -> bytes:
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        file = io.StringIO()
        file.write("\n" * (sheet.start or [0])[0])  # So that the rows keep their numbers.
        csv.writer(file).writerows(
            map(spelled, row) for row in sheet.to_python(preserve_errors=True)
        )
        return file.getvalue().encode()

    try:
        with python_calamine.CalamineWorkbook.from_path(path) as book:
            names = book.sheet_names
            if options.sheet is None:
                return {name: as_csv(name) for name in names}
            known = {str(at): name for at, name in enumerate(names, 1)}
            known |= {folded(name): name for name in names}
            if folded(options.sheet) not in known:
                raise ValueError(f"--sheet must be one of {text.listing(names, 30)}.")
            return {options.sheet: as_csv(known[folded(options.sheet)])}
    except python_calamine.CalamineError as error:
        raise ValueError(f"{path} cannot be read as a workbook: {error}.") from None


def _parquet(path: Path, options: ReadOptions) -> Sheet:
    try:
        schema = pyarrow.parquet.read_schema(path)
        if any(b"pandas." in b"".join((field.metadata or {}).values()) for field in schema):
            pa.array(pd.array([], "period[D]"))  # This teaches Arrow the types of pandas.
        with pyarrow.parquet.ParquetFile(path) as file:
            table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None
    if options.names:
        raise ValueError(f"--names is for a file with no header, and {path} names its columns.")
    # pandas stores a RangeIndex as its limits, in notes that outlast a filter of the rows.
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] not in (None, *table.column_names):
            values = np.arange(index["start"], index["stop"], index["step"])
            if len(values) == len(table):
                table = table.append_column(str(index["name"]), pa.array(values))
    return Sheet(str(path), table.column_names, table.columns, len(table), options=options)
