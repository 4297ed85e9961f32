"""Named columns from a frame or a file, read as numbers, dates or labels on demand."""

__lazy_modules__ = ["narwhals", "narwhals.typing", "pyarrow", "pyarrow.compute"]

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import narwhals as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from narwhals.typing import IntoDataFrame
from numpy.typing import ArrayLike

from jqr.core import checks, text
from jqr.core.alignment import aligned, index_of
from jqr.core.labels import folded
from jqr.io import cells, series, totals
from jqr.io.cells import TextColumn

_FEW = 20  # Distinct values, up to which a column of figures in an unread spelling is a factor.
_MOST_SEARCHED = 100_000  # Rows, up to which unused columns are searched for totals too.


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What cannot be known from a file.

    Args:
        encoding: That of a text file, such as cp1252 or utf-16.
        missing: A code for a missing value, such as -999. Repeat the option for several.
        names: The names of all the columns, for a file with no header.
        sheet: The name or number of a workbook's sheet, if several have the columns.
        decimal: The decimal mark, where the file leaves it in doubt.
        date_format: How the dates are written, such as %d/%m/%Y, where that is in doubt.
    """

    encoding: str = "utf-8"
    missing: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None


def heading(name: str) -> str:
    """What two spellings of a column's name share. A header may be written as a comment."""
    return folded(name).removeprefix("#").lstrip()


@dataclass(frozen=True)
class Sheet:
    """A table whose columns are converted only when a model asks for them.

    Attributes:
        source: What messages call the table.
        header: The names of the columns.
        columns: As their own library holds them; for a text file, as Arrow strings.
        length: The number of rows.
        rows: For a text file, which has no types, each row's number in it.
        likely_decimal: The decimal mark that the rest of the file points to, if any.
        options: What the user said of the file.
        library: "pandas" or "polars", for the frames that a model hands back.
        index: The pandas index of the rows, if they have one.
        totals: The rows of totals, which are read as missing, once `without_totals` has found any.
        plain_numbers: Whether to see no durations, and no dates in digits such as 20240131.
    """

    source: str
    header: list[str]
    columns: Sequence[Any]
    length: int
    rows: np.ndarray | None = None
    likely_decimal: str | None = "."
    options: ReadOptions = field(default_factory=ReadOptions)
    library: str = "pandas"
    index: Any = None
    totals: tuple[int, ...] = ()
    plain_numbers: bool = False
    _cache: dict[int, TextColumn | np.ndarray] = field(default_factory=dict, init=False)

    def find(self, name: str) -> int:
        """A column by its name, or failing that by its name in another case."""
        places = [place for place, cell in enumerate(self.header) if cell == name]
        places = places or [p for p, own in enumerate(self.header) if heading(own) == heading(name)]
        if len(places) > 1:
            raise ValueError(f"{self.source} has {len(places)} columns called {name!r}. Keep one.")
        if not places:
            found = text.listing([cell for cell in self.header if cell], 30)
            found += ". If it has no header, give --names" * (self.rows is not None)
            raise ValueError(f"{self.source} has no column {name!r}. Its columns are {found}.")
        if not self._is_whole(self.columns[places[0]]):
            raise ValueError(f"Column {name!r} must have a value in each of {self.length:,} rows.")
        return places[0]

    def _is_whole(self, column: Any) -> bool:
        return getattr(column, "ndim", 1) == 1 and len(column) == self.length

    def _content(self, place: int) -> TextColumn | np.ndarray:
        if place not in self._cache:
            self._cache[place] = self._read(self.columns[place])
        return self._cache[place]

    def _named(self, name: str) -> TextColumn | np.ndarray:
        own = self._content(self.find(name))
        nested = {list, dict, set, np.ndarray}
        if isinstance(own, np.ndarray) and (own.ndim > 1 or series.types(own) & nested):
            raise ValueError(f"Column {name!r} holds lists or records. Give each row one value.")
        return own

    def _is_total(self) -> np.ndarray:
        return np.isin(np.arange(self.length), self.totals)

    def _read(self, column: Any) -> TextColumn | np.ndarray:
        if self.rows is not None:
            return self._text(pc.if_else(self._is_total(), None, column) if self.totals else column)
        values = series.to_numpy(column)
        if self.totals or self.options.missing:
            values = values.astype(values.dtype if values.dtype.kind in "fmM" else object)
            values[self._is_total()] = None
            for code in self.options.missing if values.dtype.kind in "fO" else ():
                values[(values == code) | (values == cells.code(code))] = None
        return values

    def _text(self, raw: cells.Cells) -> TextColumn:
        said = self.options
        return TextColumn(raw, said.missing, said.decimal, said.date_format, self.likely_decimal)

    def _spelled(self, name: str) -> TextColumn | np.ndarray:
        """A column's content. What is no number, date or duration in a frame is read as text."""
        own = self._named(name)
        if isinstance(own, TextColumn):
            return own
        typed = series.is_numeric(own) or own.dtype.kind == "M"
        if typed and not (own.dtype.kind == "m" and self.plain_numbers):
            return own
        spelled = [None if cell is None else str(cell) for cell in own.tolist()]
        return self._text(pa.array(spelled, pa.string()))

    def numbers(self, name: str, *, dates: bool = False, hint: str = "") -> np.ndarray:
        """Durations are in days. With `dates`, a column of dates gives those."""
        if isinstance(own := self._spelled(name), TextColumn):
            kind, raw = own.kind(self.plain_numbers), own.raw
            try:
                timed = kind == "durations" or (dates and kind == "dates")
                own = own.times(kind) if timed else own.numbers()
            except cells.CellError as error:
                place, reason = error.args
                if dates and kind in ("labels", "dates") and "--date-format" not in reason:
                    hint += " For dates in another spelling, give --date-format."
                row = place if self.rows is None else self.rows[place]
                where, cell = f"{self.source}, column {name!r}, row {row}", raw[place].as_py()
                raise ValueError(f"{where}: {cell.strip()[:80]!r} {reason}.{hint}") from None
        return (
            own if dates and own.dtype.kind == "M" else np.asarray(checks.not_infinite(name, own))
        )

    def holds_labels(self, name: str) -> bool:
        """A frame's types say so. In a text file, words and codes such as 01 are labels."""
        if isinstance(own := self._named(name), np.ndarray):
            if (types := series.types(own)) == {bool} or self.levels(name) is not None:
                return True
            if types == {str}:
                found = list(filter(None, dict.fromkeys(own)))
                many = len(found) > max(_FEW, self.length / 2)
                if many and cells.are_figures(found[:40]) and not cells.are_codes(found):
                    raise ValueError(
                        f"{self.source}, column {name!r}: {found[0]!r} is not a number or a date "
                        "but text, and most rows have their own. Convert the column, or write "
                        f"factor({name})."
                    )
                return True
        if not isinstance(own := self._spelled(name), TextColumn):
            return False
        if (kind := own.kind(self.plain_numbers)) != "labels":
            return kind == "numbers" and own.holds_codes()
        # Such as 12.5% or $3: numbers in a spelling that is not read, and no factor either.
        return not cells.are_figures(own.sample) or len(set(own.labels()) - {None}) <= _FEW

    def labels(self, name: ArrayLike, argument: str = "labels") -> np.ndarray:
        """A column, with None or NaN where one is missing; or an `argument`, in the rows' order."""
        if not isinstance(name, str):
            return aligned(argument, name, self.index)
        own = self._named(name)
        return own.labels() if isinstance(own, TextColumn) else own

    def levels(self, name: str) -> Sequence[object] | None:
        """The order that a categorical column gives its labels."""
        return series.levels(self.columns[self.find(name)])

    def weights(self, weights: ArrayLike | None) -> np.ndarray:
        """From a column or an argument, and by default 1. That of a total is 0."""
        given = self.numbers(weights) if isinstance(weights, str) else weights
        given = np.ones(self.length) if given is None else aligned("weights", given, self.index)
        if (given := np.asarray(checks.weights(given))).shape != (self.length,):
            raise ValueError(f"weights must have a value for each of the {self.length:,} rows.")
        return np.where(self._is_total(), 0, given)

    def _addends(self, place: int) -> np.ndarray | None:
        """A column's numbers, with NaN for its other cells, or None if it is not of numbers."""
        if self.rows is None and not series.is_numeric(series.to_numpy(self.columns[place][:99])):
            return None  # This spares the conversion of text that is never used.
        if isinstance(own := self._content(place), TextColumn):
            return own.floats[1] if any(map(cells.is_number, own.sample)) else None
        return np.asarray(checks.numbers("", own)) if series.is_numeric(own) else None

    def without_totals(self, used: Sequence[str]) -> Self:
        """With any rows of totals read as missing, and a warning that names them."""
        if self.totals:
            return self
        every = [place for place, column in enumerate(self.columns) if self._is_whole(column)]
        searched = every if self.length <= _MOST_SEARCHED else map(self.find, used)
        numeric = [own for own in map(self._addends, searched) if own is not None]
        others = [self.columns[place] for place in every]
        if not (found := totals.find(numeric, others + [self.index] * (self.index is not None))):
            return self
        row = found.rows[0] if self.rows is None else self.rows[found.rows[0]]
        name = f" ({found.name[:40]!r})" if found.name else ""
        more = f", and {len(found.rows) - 1} subtotals" * (len(found.rows) > 1)
        checks.warn(f"{self.source}: left out row {row}{name}, the total of the others{more}.")
        return replace(self, totals=found.rows)

    def despite_totals[R](self, predict: Callable[[Self], R], used: Sequence[str]) -> R:
        """`predict` at every row; or, if a row of totals cannot be read, with that as missing."""
        try:
            return predict(self)
        except ValueError:
            if (sheet := self.without_totals(used)) is self:
                raise
        return predict(sheet)

    def with_column(self, name: str, values: np.ndarray) -> Self:
        return replace(self, header=[*self.header, name], columns=[*self.columns, values])

    def items(self) -> list[tuple[str, Any]]:
        return list(zip(self.header, self.columns, strict=True))


type Table = Mapping[str, ArrayLike] | IntoDataFrame | Sheet


def as_sheet(data: Table) -> Sheet:
    """From a mapping of columns, or any frame that narwhals knows."""
    if isinstance(data, Sheet):
        return data
    if isinstance(data, Mapping):
        columns = [_column(values) for values in data.values()]
        length, index = max(map(len, columns), default=1), index_of(*columns)
        return Sheet("The data", list(map(str, data)), columns, length, index=index)
    if nw.dependencies.is_pandas_dataframe(data):  # narwhals refuses a name that is repeated.
        header, columns = list(map(str, data.columns)), [column for _, column in data.items()]
        return Sheet("The data", header, columns, len(data), index=data.index)
    try:
        frame = nw.from_native(data, eager_only=True)
    except TypeError:
        kinds = "a pandas or polars frame, or a dict of columns"
        raise ValueError(f"The data must be {kinds}, not {type(data).__name__}.") from None
    columns = [column.to_native() for column in frame.iter_columns()]
    library = "polars" if frame.implementation.is_polars() else "pandas"
    return Sheet("The data", list(map(str, frame.columns)), columns, len(frame), library=library)


def _column(values: ArrayLike) -> Any:
    column = values if np.ndim(values) else [values]
    return column if hasattr(column, "dtype") else series.to_numpy(column)


def frame(columns: Mapping[str, ArrayLike], library: str) -> Any:
    """The columns as a pandas or a polars frame."""
    return nw.from_dict(columns, backend="polars" if library == "polars" else "pandas").to_native()
