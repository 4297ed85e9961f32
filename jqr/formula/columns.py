"""Computing a formula's covariates from a table, in the same way in the fit and ever after."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from jqr.core import text
from jqr.core.labels import canonical, distinct, in_order
from jqr.formula.parsing import FUNCTIONS, Part
from jqr.io.documents import Document
from jqr.io.sheet import Sheet
from jqr.terms.base import Holds, Syntax
from jqr.terms.kinds import formula_functions
from jqr.terms.variables import Levels, days

type Product = tuple[Part, ...]  # A term of a formula.

# A number this many of its ranges from zero would cost a product half its digits in the normal
# equations, so it is measured from its median.
_FAR_FROM_ZERO = 1000


@dataclass(frozen=True)
class ColumnEncoding:
    """How a model reads its columns. The fit fills this in, and later data must follow it.

    Attributes:
        labels: For each column that the formula would accept as either, whether it holds labels.
        dates: For each numeric column that could hold dates, whether it does.
        origins: What is subtracted from a number in a product, by such a name as "day in g:day".
        plain_numbers: Whether the model is from format 1, whose release saw no durations, and no
            dates in digits such as 20240131.
    """

    labels: dict[str, bool] = field(default_factory=dict)
    dates: dict[str, bool] = field(default_factory=dict)
    origins: dict[str, float] = field(default_factory=dict)
    plain_numbers: bool = False

    def to_document(self) -> Document:
        """Its keys in a model file."""
        return {
            "columns": [
                {"name": name, "labels": self.labels.get(name), "dates": self.dates.get(name)}
                for name in self.labels | self.dates
            ],
            "origins": [{"name": name, "origin": value} for name, value in self.origins.items()],
            "plain_numbers": self.plain_numbers,
        }

    @classmethod
    def from_document(cls, document: Document) -> Self:
        """The inverse of `to_document`."""
        labels, dates = (
            {
                str(own["name"]): bool(own[key])
                for own in document["columns"]
                if own[key] is not None
            }
            for key in ("labels", "dates")
        )
        origins = {str(own["name"]): float(own["origin"]) for own in document["origins"]}
        return cls(labels, dates, origins, bool(document.get("plain_numbers")))


class TermCall(NamedTuple):
    """A call that makes a term, such as s(x, k=10, by=g), with its arguments checked."""

    syntax: Syntax
    covariates: list[Part]
    by: Part | None
    options: dict[str, Part]


def term_call(term: Product) -> TermCall | None:
    """The call that this term of a formula is, or None if it is a parametric term."""
    syntax = formula_functions().get(term[0].function or "")
    if syntax is None or len(term) > 1:
        return None
    given, named = term[0].arguments()
    allowed = (*syntax.options, *["by"] * bool(syntax.by))
    if len(given) != len(syntax.covariates) or set(named) - set(allowed):
        columns = text.count(len(syntax.covariates), "column")
        options = f"these options: {', '.join(allowed)}" if allowed else "no options"
        raise ValueError(f"In {term[0]}, {syntax.function}() takes {columns}, and {options}.")
    by = named.pop("by", None)
    return TermCall(syntax, given, by, named)


def product_name(term: Product) -> str:
    """Such as "g:day"."""
    return ":".join(map(str, term))


@dataclass(frozen=True)
class CovariateReader:
    """A table, and the encoding by which it is read. What the encoding lacks is added to it.

    `numeric` collects the columns that have been read as numbers or dates.
    """

    sheet: Sheet
    encoding: ColumnEncoding = field(default_factory=ColumnEncoding)
    numeric: set[str] = field(default_factory=set)

    def is_factor(self, part: Part) -> bool:
        """Whether this is factor(x), or a column of labels."""
        if part.column is None:
            return part.function == "factor"
        if part.column not in self.encoding.labels:
            self.encoding.labels[part.column] = self.sheet.holds_labels(part.column)
        return self.encoding.labels[part.column]

    def read(self, part: Part, holds: Holds) -> np.ndarray:
        """The labels, numbers or dates of a column or an expression, (rows,)."""
        if holds == "labels" or (holds == "either" and self.is_factor(part)):
            return self.sheet.labels(_label_column(part))
        self.numeric.update(part.used_columns())
        if part.column is not None:
            hint = f" If it holds labels, write factor({part.column})." * (holds == "either")
            return self._numbers_or_dates(part.column, hint)
        if part.function not in (None, *FUNCTIONS):
            known = ", ".join([*formula_functions(), "factor", *FUNCTIONS])
            raise ValueError(
                f"The formula cannot use {part} there. Its functions are {known}; to multiply a "
                "smooth term, use by=."
            )
        values = np.asarray(part.evaluate(self.sheet.numbers))
        if values.shape != (self.sheet.length,):
            raise ValueError(f"In the formula, {part} must use a column.")
        return values

    def response(self, part: Part) -> np.ndarray:
        """The left side of a formula, (rows,)."""
        return (
            self.read(part, "numbers") if part.column is None else self.sheet.numbers(part.column)
        )

    def _numbers_or_dates(self, column: str, hint: str) -> np.ndarray:
        dates = self.encoding.dates
        values = self.sheet.numbers(column, dates=dates.get(column, True), hint=hint)
        if dates.setdefault(column, values.dtype.kind == "M") and values.dtype.kind != "M":
            cure = " Give their spelling with --date-format." * (self.sheet.rows is not None)
            raise ValueError(f"{column} must hold dates, as it did in the fit.{cure}")
        return values

    def levels(self, part: Part, values: np.ndarray) -> Levels:
        """A factor's labels: in the order of a categorical column, or else sorted."""
        chosen = map(canonical, self.sheet.levels(_label_column(part)) or ())
        return list(dict.fromkeys(chosen)) or in_order(distinct(str(part), values)[0])

    def covariates(self, term: Product) -> list[np.ndarray]:
        """A term's covariates, in the order of the variables of the `Term` that it makes."""
        if call := term_call(term):
            by = [self.read(call.by, call.syntax.by)] if call.by and call.syntax.by else []
            return [*map(self.read, call.covariates, call.syntax.covariates), *by]
        factors = [self.read(part, "labels") for part in term if self.is_factor(part)]
        parts = [part for part in term if not self.is_factor(part)]
        if len(term) == 1 or not parts:
            return factors + [self.read(part, "either") for part in parts]
        origins = (self.encoding.origins.get(_origin_name(part, term), 0) for part in parts)
        shifted = [self._in_product(part) - at for part, at in zip(parts, origins, strict=True)]
        return [*factors, np.prod(shifted, axis=0)]

    def choose_origin(self, part: Part, term: Product) -> None:
        """Measure a number in a product from its median if it is far from zero, as a date is."""
        low, middle, high = np.nanquantile(self._in_product(part), [0.05, 0.5, 0.95])
        if abs(middle) > _FAR_FROM_ZERO * (high - low):
            self.encoding.origins[_origin_name(part, term)] = float(middle)

    def _in_product(self, part: Part) -> np.ndarray:
        values = self.read(part, "either")
        return days(values) if values.dtype.kind == "M" else values


def _origin_name(part: Part, term: Product) -> str:
    return f"{part} in {product_name(term)}"


def _label_column(part: Part) -> str:
    given, named = part.arguments() if part.function == "factor" else ([part], {})
    if len(given) != 1 or named or given[0].column is None:
        raise ValueError(f"In the formula, {part} must name one column of labels.")
    return given[0].column
