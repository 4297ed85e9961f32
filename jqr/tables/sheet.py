"""Named columns from a frame or a file, read as numbers, dates or labels on demand."""

import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jqr import checks
from jqr.tables import cells
from jqr.terms.variables import canonical

_FEW_LEVELS = 20


def folded(name: object) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


@dataclass(frozen=True)
class Sheet:
    source: str
    header: list[str]
    column: Callable[[int], np.ndarray]
    length: int
    rows: Sequence[int] | None = None  # In a file, each row's number, not counting blank lines.
    likely_decimal: str | None = "."
    decimal: str | None = None
    date_format: str | None = None
    categories: Mapping[str, Sequence[Any] | None] = field(default_factory=dict)
    library: str = "pandas"  # For the frames that a model hands back.

    def find(self, name: str) -> int:
        """A column by its name, or failing that by its name in another case."""
        places = [place for place, cell in enumerate(self.header) if cell == name]
        places = places or [p for p, cell in enumerate(self.header) if folded(cell) == folded(name)]
        if len(places) > 1:
            raise ValueError(
                f"{self.source} has {len(places)} columns called {name!r}. Rename all but one."
            )
        if not places:
            found = checks.listing([cell for cell in self.header if cell], 30)
            raise ValueError(f"{self.source} has no column {name!r}. Its columns are {found}.")
        return places[0]

    def _read(self, name: str) -> tuple[np.ndarray, list[str] | None]:
        """The column, and its text unless it holds numbers or dates already."""
        values = self.column(self.find(name))
        if values.shape != (self.length,):
            raise ValueError(
                f"Column {name!r} must have one value for each of the {self.length:,} rows."
            )
        dates = checks.dates(values)
        if dates is not None or values.dtype.kind in "iufb":
            return values if dates is None else dates, None
        return values, [
            c.strip() if isinstance(c, str) else "" if canonical(c) is None else str(c)
            for c in values.tolist()
        ]

    @contextmanager
    def _blaming(self, name: str, text: list[str], hint: str = "") -> Iterator[None]:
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
        values, text = self._read(name)
        if text is None:
            return (
                values
                if dates and values.dtype.kind == "M"
                else checks.not_infinite(name, checks.numbers(name, values))
            )
        with self._blaming(name, text, hint):
            if dates and self._kind(text) == "dates":
                return cells.dates(text, self.date_format)
            return cells.numbers(text, self.decimal, self.likely_decimal)

    def _kind(self, text: list[str]) -> str:
        """What most of a sample of the cells are, so that a stray one is reported as such."""
        given = [cell for cell in text if cell.casefold() not in cells.MISSING]
        many = len(set(given)) > _FEW_LEVELS
        given = given[:: 1 + len(given) // 20]
        readers: dict[str, Callable[[list[str]], Any]] = {
            "dates": lambda cell: cells.dates(cell, self.date_format, sure=False),
            "numbers": lambda cell: cells.numbers(cell, None, "," if "," in cell[0] else "."),
        }
        for kind in readers if self.date_format else reversed(readers):
            readable = 0
            for cell in given:
                with suppress(cells.CellError):
                    readable += any(map(str.isdigit, cell)) and len(readers[kind]([cell]))
            if 2 * readable >= len(given):
                return kind
        # Such as 12.5% or $3: numbers in a spelling that is not read, and no factor either.
        figures = sum(sum(map(str.isdigit, cell)) > sum(map(str.isalpha, cell)) for cell in given)
        return "numbers" if many and 2 * figures >= len(given) else "labels"

    def holds_labels(self, name: str) -> bool:
        values, text = self._read(name)
        if values.dtype.kind == "b" or self.header[self.find(name)] in self.categories:
            return True
        return text is not None and self._kind(text) == "labels"

    def labels(self, name: str) -> np.ndarray:
        """With None or NaN where one is missing. Only a file spells that with letters."""
        values, text = self._read(name)
        if text is None or self.rows is None:
            return values
        return np.array([None if cell in cells.NO_LABEL else cell for cell in text], object)

    def items(self) -> list[tuple[str, np.ndarray]]:
        return [(name, self.column(place)) for place, name in enumerate(self.header)]

    def with_column(self, name: str, values: np.ndarray) -> "Sheet":
        def column(place: int) -> np.ndarray:
            return values if place == len(self.header) else self.column(place)

        return replace(self, header=[*self.header, name], column=column)

    def levels(self, name: str) -> Sequence[Any] | None:
        """The order that a categorical column gives its labels."""
        return self.categories.get(self.header[self.find(name)])


def as_sheet(data: Any) -> Sheet:
    """From a mapping of columns, or any frame that narwhals knows."""
    if isinstance(data, Sheet):
        return data
    if isinstance(data, Mapping):
        columns = [np.atleast_1d(_array(values)) for values in data.values()]
        return Sheet(
            "The data", list(map(str, data)), columns.__getitem__, max(map(len, columns), default=1)
        )
    import narwhals as nw

    try:
        frame = nw.from_native(data, eager_only=True)
    except TypeError:
        raise ValueError(
            "The data must be a pandas or polars frame, or a dict of columns, not "
            f"{type(data).__name__}."
        ) from None

    def column(place: int) -> np.ndarray:
        series = frame.get_column(frame.columns[place])
        if series.dtype.is_integer() and series.null_count():  # A float would round a long one.
            return np.array(series.to_list(), object)
        zoned = getattr(series.dtype, "time_zone", None)
        return (
            series.dt.convert_time_zone("UTC").dt.replace_time_zone(None) if zoned else series
        ).to_numpy()

    def order(name: Any, kind: Any) -> Sequence[Any] | None:
        """The categories of polars come in no chosen order, unless they are an Enum."""
        if frame.implementation.is_pandas():
            return list(data[name].cat.categories)
        return list(kind.categories) if kind == nw.Enum else None

    categories = {
        str(name): order(name, kind)
        for name, kind in frame.schema.items()
        if kind in (nw.Categorical, nw.Enum)
    }
    library = "polars" if frame.implementation.is_polars() else "pandas"
    return Sheet(
        "The data",
        list(map(str, frame.columns)),
        column,
        len(frame),
        categories=categories,
        library=library,
    )


def _array(values: Any) -> np.ndarray:
    if np.ma.isMaskedArray(values):
        return np.where(np.ma.getmaskarray(values), np.nan, values.data.astype(object))
    dates = checks.dates(values)
    array = np.asarray(values) if dates is None else dates
    return (
        np.asarray(values, object) if array.dtype.kind == "U" else array
    )  # Or NaN would be "nan".


def frame(columns: Mapping[str, Any], library: str) -> Any:
    import narwhals as nw

    return nw.from_dict(columns, backend="polars" if library == "polars" else "pandas").to_native()
