"""Named columns from a frame or a file, read as numbers, dates or labels on demand."""

__lazy_modules__ = ["narwhals", "narwhals.typing"]

import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.typing import IntoDataFrame
from numpy.typing import ArrayLike

from jqr.core import checks, text
from jqr.core.labels import canonical
from jqr.io import cells

_FEW = 20  # Distinct values, up to which a column of figures in an unread spelling is a factor.


def folded(name: object) -> str:
    """A name without differences of case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


@dataclass(frozen=True)
class Sheet:
    """A table whose columns are converted only when a model asks for them.

    Attributes:
        source: What messages call the table.
        header: The names of the columns.
        column: It gives the raw values of the column at an index.
        length: The number of rows.
        rows: For a text file, each row's number in it, not counting blank lines.
        likely_decimal: The decimal mark that the rest of the file points to, if any.
        decimal, date_format: What the user said of the file's spelling.
        categories: It gives a categorical column's labels, which are [] if they have no chosen
            order, and None for any other column.
        library: "pandas" or "polars", for the frames that a model hands back.
    """

    source: str
    header: list[str]
    column: Callable[[int], np.ndarray]
    length: int
    rows: Sequence[int] | None = None
    likely_decimal: str | None = "."
    decimal: str | None = None
    date_format: str | None = None
    categories: Callable[[int], Sequence[object] | None] = field(default=lambda place: None)
    library: str = "pandas"

    def find(self, name: str) -> int:
        """A column by its name, or failing that by its name in another case."""
        places = [place for place, cell in enumerate(self.header) if cell == name]
        places = places or [p for p, cell in enumerate(self.header) if folded(cell) == folded(name)]
        if len(places) > 1:
            raise ValueError(f"{self.source} has {len(places)} columns called {name!r}. Keep one.")
        if not places:
            found = text.listing([cell for cell in self.header if cell], 30)
            raise ValueError(f"{self.source} has no column {name!r}. Its columns are {found}.")
        return places[0]

    def _values(self, name: str) -> np.ndarray:
        values = self.column(self.find(name))
        if values.shape != (self.length,):
            raise ValueError(f"Column {name!r} must have a value in each of {self.length:,} rows.")
        dates = checks.dates(values)
        return values if dates is None else dates

    def _text(self, values: np.ndarray) -> list[str] | None:
        """None if the values are numbers or dates already."""
        if values.dtype.kind in "iufbM":
            return None
        if self.rows is not None:
            return values.tolist()
        return [
            cell.strip() if isinstance(cell, str) else "" if canonical(cell) is None else str(cell)
            for cell in values.tolist()
        ]

    @contextmanager
    def _locating_errors(self, name: str, text: list[str], hint: str = "") -> Iterator[None]:
        try:
            yield
        except cells.CellError as error:
            place = text.index(error.cell)
            row = place if self.rows is None else self.rows[place]
            raise ValueError(
                f"{self.source}, column {name!r}, row {row}: {error.cell!r} {error}.{hint}"
            ) from None

    def numbers(self, name: str, *, dates: bool = False, hint: str = "") -> np.ndarray:
        """With `dates`, a column whose first values are dates gives those."""
        values = self._values(name)
        if dates and values.dtype.kind == "M":
            return values
        text = self._text(values)
        if text is None:
            return np.asarray(checks.not_infinite(name, values))
        with self._locating_errors(name, text, hint):
            if dates and self._kind(text) == "dates":
                return cells.dates(text, self.date_format)
            return cells.numbers(text, self.decimal, self.likely_decimal)

    def _kind(self, text: list[str]) -> str:
        """What most of a sample of the cells are, so that a stray one is reported as such."""
        given = [cell for cell in text if cell.casefold() not in cells.MISSING]
        sample = given[:: 1 + len(given) // 20]
        tests: dict[str, Callable[[str], bool]] = {
            "dates": lambda cell: cells.is_date(cell, self.date_format),
            "numbers": cells.is_number,
        }
        for kind in tests if self.date_format else reversed(tests):
            readable = sum(any(map(str.isdigit, cell)) and tests[kind](cell) for cell in sample)
            if 2 * readable >= len(sample):
                return kind
        # Such as 12.5% or $3: numbers in a spelling that is not read, and no factor either.
        figures = sum(sum(map(str.isdigit, cell)) > sum(map(str.isalpha, cell)) for cell in sample)
        return "numbers" if 2 * figures >= len(sample) and len(set(given)) > _FEW else "labels"

    def holds_labels(self, name: str) -> bool:
        values = self._values(name)
        if values.dtype.kind == "b" or self.levels(name) is not None:
            return True
        text = self._text(values)
        return text is not None and self._kind(text) == "labels"

    def labels(self, name: str) -> np.ndarray:
        """With None or NaN where one is missing. Only a file spells that with letters."""
        values = self._values(name)
        if self.rows is None:
            return values
        return np.array([None if cell in cells.NO_LABEL else cell for cell in values], object)

    def items(self) -> list[tuple[str, np.ndarray]]:
        return [(name, self.column(place)) for place, name in enumerate(self.header)]

    def with_column(self, name: str, values: np.ndarray) -> "Sheet":
        def column(place: int) -> np.ndarray:
            return values if place == len(self.header) else self.column(place)

        return replace(self, header=[*self.header, name], column=column)

    def levels(self, name: str) -> Sequence[object] | None:
        """The order that a categorical column gives its labels."""
        return self.categories(self.find(name))


type Table = Mapping[str, ArrayLike] | IntoDataFrame | Sheet


def as_sheet(data: Table) -> Sheet:
    """From a mapping of columns, or any frame that narwhals knows."""
    if isinstance(data, Sheet):
        return data
    if not isinstance(data, Mapping):
        return _of_frame(data)
    columns = [np.atleast_1d(_array(values)) for values in data.values()]
    length = max(map(len, columns), default=1)
    return Sheet("The data", list(map(str, data)), columns.__getitem__, length)


def _of_frame(data: IntoDataFrame) -> Sheet:
    try:
        frame = nw.from_native(data, eager_only=True)
    except TypeError:
        kinds = "a pandas or polars frame, or a dict of columns"
        raise ValueError(f"The data must be {kinds}, not {type(data).__name__}.") from None
    names, named = frame.columns, cache(frame.get_column)

    @cache
    def column(place: int) -> np.ndarray:
        series = named(names[place])
        values = series.to_numpy()  # Times with a zone come in UTC.
        if values.dtype.kind == "f" and series.dtype.is_integer():
            # Some are missing, and as floats the long ones would be rounded.
            return np.array(series.to_list(), object)
        return values

    def categories(place: int) -> Sequence[object] | None:
        """Those of polars come in no chosen order, unless they are an Enum."""
        series = named(names[place])
        kind = series.dtype
        if kind not in (nw.Categorical, nw.Enum):
            return None
        if frame.implementation.is_pandas():
            return list(series.to_native().cat.categories)
        return list(kind.categories) if isinstance(kind, nw.Enum) else []

    library = "polars" if frame.implementation.is_polars() else "pandas"
    header = list(map(str, names))
    return Sheet("The data", header, column, len(frame), categories=categories, library=library)


def _array(values: ArrayLike) -> np.ndarray:
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.nan, values.data.astype(object))
    dates = checks.dates(values)
    array = np.asarray(values) if dates is None else dates
    if array.dtype.kind == "U":  # NaN among text would become "nan".
        return np.asarray(values, object)
    return array


def frame(columns: Mapping[str, ArrayLike], library: str) -> Any:
    """The columns as a pandas or a polars frame."""
    return nw.from_dict(columns, backend="polars" if library == "polars" else "pandas").to_native()
