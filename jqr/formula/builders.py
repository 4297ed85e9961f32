"""From the terms of a formula, and a sheet, to the terms of a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jqr import terms
from jqr.core import text
from jqr.formula.parsing import FUNCTIONS, Formula, Part
from jqr.io.sheet import Sheet
from jqr.terms.linear import crossed
from jqr.terms.variables import Labels, days, distinct, in_order

_FAR = 1000  # Ranges from zero.


class Kind(NamedTuple):
    """A function of the formula that makes a term."""

    build: Callable[..., terms.Term]
    covariates: tuple[str, ...]  # What each positional argument holds.
    by: str | None = None  # What `by=` may hold.
    options: tuple[str, ...] = ()  # Those that are numbers.


def _tensor(*covariates: Any, cyclic: Any = 0, **options: Any) -> terms.Term:
    periods = cyclic if isinstance(cyclic, tuple) else (cyclic, cyclic)
    return terms.tensor(*covariates, cyclic=tuple(period or None for period in periods), **options)


TERMS = {
    "s": Kind(terms.pspline, ("numbers",), "either", ("k", "degree", "order", "cyclic", "knots")),
    "te": Kind(_tensor, ("numbers", "numbers"), None, ("k", "degree", "order", "cyclic")),
    "mrf": Kind(terms.mrf, ("labels",)),
    "re": Kind(terms.random, ("labels",), "numbers"),
}


@dataclass(frozen=True)
class Reader:
    """Computes covariates. `kinds` and `origins` are filled in the fit, and then kept."""

    sheet: Sheet
    kinds: dict[str, bool]
    origins: dict[str, float]

    def is_factor(self, part: Part) -> bool:
        if part.column is not None and part.column not in self.kinds:
            self.kinds[part.column] = self.sheet.holds_labels(part.column)
        return part.function == "factor" or self.kinds.get(part.column or "", False)

    def _label_column(self, part: Part) -> str:
        given, named = part.arguments() if part.function == "factor" else ([part], {})
        if len(given) != 1 or named or given[0].column is None:
            raise ValueError(f"In the formula, {part} must name one column of labels.")
        return given[0].column

    def read(self, part: Part, holds: str) -> np.ndarray:
        if holds == "labels" or (holds == "either" and self.is_factor(part)):
            return self.sheet.labels(self._label_column(part))
        if part.column is not None:
            hint = f" If it holds labels, write factor({part.column})." * (holds == "either")
            return self.sheet.numbers(part.column, dates=True, hint=hint)
        if part.function not in (None, *FUNCTIONS):
            known = ", ".join([*TERMS, "factor", *FUNCTIONS])
            raise ValueError(
                f"The formula cannot use {part} there. Its functions are {known}; to multiply a "
                "smooth term, use by=."
            )
        values = part.evaluate(self.sheet.numbers)
        if np.shape(values) != (self.sheet.length,):
            raise ValueError(f"In the formula, {part} must use a column.")
        return values

    def levels(self, part: Part, values: np.ndarray) -> Any:
        chosen = self.sheet.levels(self._label_column(part))
        return chosen or in_order(distinct(str(part), values)[0])

    def covariates(self, term: tuple[Part, ...]) -> list[np.ndarray]:
        """In the order of the variables of the model's term."""
        if _is_special(term):
            kind, given, named = checked(term[0])
            by = [self.read(named["by"], str(kind.by))] if "by" in named else []
            return [*map(self.read, given, kind.covariates), *by]
        factors = [self.read(part, "labels") for part in term if self.is_factor(part)]
        parts = [part for part in term if not self.is_factor(part)]
        if len(term) == 1 or not parts:
            return factors + [self.read(part, "either") for part in parts]
        shifted = [self._multiplier(part) - self.origins.get(_key(part, term), 0) for part in parts]
        return [*factors, np.prod(shifted, axis=0)]

    def _multiplier(self, part: Part) -> np.ndarray:
        values = self.read(part, "either")
        return days(values) if values.dtype.kind == "M" else values

    def find_origins(self, term: tuple[Part, ...], present: list[set[str]]) -> None:
        """In a product, measure from its median a number like a date, whose digits would be lost.

        That changes no fit if the model also has the product without that number.
        """
        for part in term if len(term) > 1 else ():
            if not self.is_factor(part) and _without(term, part) in present:
                low, middle, high = np.nanquantile(self._multiplier(part), [0.05, 0.5, 0.95])
                if abs(middle) > _FAR * (high - low):
                    self.origins[_key(part, term)] = float(middle)


def _is_special(term: tuple[Part, ...]) -> bool:
    return len(term) == 1 and term[0].function in TERMS


def _without(term: tuple[Part, ...], part: Part) -> set[str]:
    return set(map(str, term)) - {str(part)}


def _name(term: tuple[Part, ...]) -> str:
    return ":".join(map(str, term))


def _key(part: Part, term: tuple[Part, ...]) -> str:
    return f"{part} in {_name(term)}"


def checked(call: Part) -> tuple[Kind, list[Part], dict[str, Part]]:
    """The kind of term that is called for, and its arguments by position and by name."""
    kind = TERMS[str(call.function)]
    given, named = call.arguments()
    allowed = (*kind.options, *["by"] * bool(kind.by))
    if len(given) != len(kind.covariates) or set(named) - set(allowed):
        columns = text.count(len(kind.covariates), "column")
        options = f"these options: {', '.join(allowed)}" if allowed else "no options"
        raise ValueError(f"In {call}, {call.function}() takes {columns}, and {options}.")
    return kind, given, named


def _special(
    call: Part, covariates: list[np.ndarray], reader: Reader, neighbours: Mapping[str, Any]
) -> terms.Term:
    kind, given, named = checked(call)
    options = {name: value.constant() for name, value in named.items() if name != "by"}
    shown = [*map(str, given), *([f"by={named['by']}"] if "by" in named else [])]
    if "by" in named:
        options["by"] = covariates[-1]
        if kind.by == "either" and reader.is_factor(named["by"]):
            options["levels"] = reader.levels(named["by"], covariates[-1])
    if kind.build is terms.mrf:
        if str(given[0]) not in neighbours:
            raise ValueError(f'{call} needs a map: pass neighbours={{"{given[0]}": edges}}.')
        options["neighbours"] = neighbours[str(given[0])]
    name = f"{call.function}({', '.join(shown)})"
    return kind.build(*covariates[: len(given)], name=name, **options)


def _parametric(
    term: tuple[Part, ...], covariates: list[np.ndarray], reader: Reader, present: list[set[str]]
) -> terms.Term:
    """A factor has a reference level if the model also has the term without that factor."""
    name, parts = _name(term), [part for part in term if reader.is_factor(part)]
    if not parts:
        return terms.linear(covariates[0], name=name)
    contrasts = [_without(term, part) in present for part in parts]
    factors = [
        Labels.read(str(part), values, reader.levels(part, values))
        for part, values in zip(parts, covariates, strict=False)
    ]
    by = covariates[-1] if len(covariates) > len(parts) else None
    return crossed(factors, contrasts, by, name)


def build(formula: Formula, reader: Reader, neighbours: Mapping[str, Any]) -> list[terms.Term]:
    present = [set(), *(set(map(str, term)) for term in formula.terms)]
    for term in formula.terms:
        reader.find_origins(term, present)
    return [
        _special(term[0], reader.covariates(term), reader, neighbours)
        if _is_special(term)
        else _parametric(term, reader.covariates(term), reader, present)
        for term in formula.terms
    ]
