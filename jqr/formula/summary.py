"""What a model says of itself in text."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jqr.core import text
from jqr.formula.reports import labels_of, share_below
from jqr.terms.linear import Factor, Linear

if TYPE_CHECKING:
    from jqr.formula.model import Model

_MOST_LEVELS, _MOST_LAMBDAS = 12, 4  # Shown for one term.


class Text(str):
    """Text that a prompt or a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


class _Estimate(NamedTuple):
    name: str
    value: np.ndarray
    half_width: np.ndarray | None

    def row(self, member: tuple[int, ...]) -> list[Any]:
        value = self.value[member]
        if self.half_width is None:
            return [self.name, value, "", ""]
        return [self.name, value, value - self.half_width[member], value + self.half_width[member]]


def _table(header: list[str], rows: Any) -> list[str]:
    def shown(cell: Any) -> str:
        return cell if isinstance(cell, str) else f"{cell:.4g}"

    text = [header, *(list(map(shown, row)) for row in rows)]
    first, *others = (max(map(len, column)) for column in zip(*text, strict=True))
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], others)] for row in text)
    return ["  ".join(line).rstrip() for line in lines]


def overview(model: "Model") -> str:
    _, residual, weight = model.outcomes()
    method, rows = type(model.fit.method).__name__, text.count(len(weight), "row")
    columns = {
        "tau": model.tau,
        "loss": model.score(),
        "below": share_below(model, residual, weight)[0],
        "edf": model.edf.sum(-1) + 1,
        **({"smoothing": model.smoothing} if model.smoothing.any() else {}),
        "converged": np.where(model.converged, "yes", "NO"),
    }
    table = _table(list(columns), zip(*map(np.ravel, columns.values()), strict=True))
    return "\n".join([model.formula, f"Additive {model.loss} model of {rows} ({method})", *table])


def _estimates(model: "Model") -> list[_Estimate]:
    """The intercept, slopes and levels, without reference levels."""
    found = [_Estimate("(intercept)", model.coefficients[..., 0], None)]
    for place, (name, term) in enumerate(zip(model.terms, model.fit.terms, strict=True)):
        if isinstance(term, Linear | Factor):
            grid, values, half = model.fit.effect(place, cluster=model.cluster)
            assert half is not None
            found += [
                _Estimate(f"{name} {label}".strip(), values[..., at], half[..., at])
                for at, label in enumerate(labels_of(grid))
                if values[..., at].any() or not label
            ][:_MOST_LEVELS]
    return found


def _terms(model: "Model", notes: dict[str, Any], member: tuple[int, ...]) -> list[str]:
    rows, names = [], model.terms
    for at, place in enumerate(model.fit.task.structure.places):
        lambdas = model.lambdas[member][list(place.penalties)]
        shown = (f"{value:.3g}" for value in lambdas[:_MOST_LAMBDAS] if not np.isnan(value))
        listed = ", ".join(shown) + " ..." * (len(lambdas) > _MOST_LAMBDAS)
        rows.append([names[at], *(column[at][member] for column in notes.values()), listed])
    last = "" if np.isnan(model.lambdas).all() else "lambda"
    return _table(["term", *notes, last], rows) if rows else []


def summary(model: "Model") -> Text:
    details, estimates = model.fit.details, _estimates(model)
    notes = {"edf": np.moveaxis(model.edf, -1, 0)}
    notes |= details.notes() if hasattr(details, "notes") else {}
    lines = [overview(model)]
    for member in np.ndindex(model.tau.shape):
        header = [f"tau = {model.tau[member]:g}", "estimate", "2.5%", "97.5%"]
        lines += ["", *_table(header, (estimate.row(member) for estimate in estimates))]
        lines += _terms(model, notes, member)
    return Text("\n".join(lines))
