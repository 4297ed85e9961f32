"""What a model says of itself, as text and as columns."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jqr import checks
from jqr.tables.sheet import as_sheet, folded
from jqr.terms.linear import Factor, Linear
from jqr.terms.variables import Labels, Numbers, days

if TYPE_CHECKING:
    from jqr.tables.model import Model

_MOST_LEVELS = 12  # Of one factor in a summary.


class Text(str):
    """Text that a prompt or a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def labels_of(grid: list[np.ndarray]) -> list[str]:
    named = [axis for axis in grid if axis.dtype == object]
    return [":".join(map(str, point)) for point in zip(*named, strict=True)] or [""] * len(grid[0])


def effects(model: "Model", coverage: float | None, simultaneous: bool) -> dict[str, Any]:
    names = ["term", "tau", "x", "x2", "level", "effect", *(["lower", "upper"] if coverage else [])]
    columns: dict[str, list[Any]] = {name: [] for name in names}
    for place, (name, term) in enumerate(zip(model.terms, model.fit.terms, strict=True)):
        grid, values, half = model.fit.effect(
            place, coverage=coverage, simultaneous=simultaneous, cluster=model.cluster
        )
        numeric = [axis for axis in grid if axis.dtype != object and not isinstance(term, Linear)]
        numeric = [days(axis) if axis.dtype.kind == "M" else axis for axis in numeric]
        limits = [] if half is None else [values - half, values + half]
        parts: list[Any] = [
            name,
            model.tau[..., None],
            *[*numeric, np.nan, np.nan][:2],
            labels_of(grid),
            values,
            *limits,
        ]
        for column, part in zip(columns.values(), parts, strict=True):
            column += np.broadcast_to(part, values.shape).ravel().tolist()
    return columns


def _below(
    model: "Model", residual: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The share below each curve, and its distance from tau in standard errors."""
    tau = model.tau[..., None]
    mass = weight * (abs(residual) if model.loss == "expectile" else np.ones_like(residual))
    below = np.where(
        abs(residual) <= 1e-9 * np.median(abs(residual)), tau, residual < 0
    )  # On the curve.
    variance = (below - tau) ** 2 if model.loss == "expectile" else tau * (1 - tau)
    with np.errstate(invalid="ignore"):
        excess = (mass * (below - tau)).sum(-1)
        return model.tau + excess / mass.sum(-1), excess / np.sqrt((mass**2 * variance).sum(-1))


def _covariate(model: "Model", by: str | None, new: Any) -> np.ndarray:
    if by is None:
        curves = model.predict(new)
        return curves.reshape(-1, curves.shape[-1]).mean(0)
    if new is not None:
        sheet = as_sheet(new)
        return (
            sheet.labels(by).astype(object)
            if sheet.holds_labels(by)
            else sheet.numbers(by, dates=True)
        )
    for parts, term in zip(model.parsed.terms, model.fit.terms, strict=True):
        given, named = parts[0].arguments() if parts[0].function else ([parts[0]], {})
        if len(parts) == 1 and (not isinstance(term, Linear) or parts[0].column):
            for part, variable in zip([*given, *[named.get("by")]], term.variables, strict=False):
                if folded(part) == folded(by) and isinstance(variable, Labels):
                    return np.array([*variable.labels, None, None], object)[variable.codes]
                if folded(part) == folded(by) and isinstance(variable, Numbers):
                    return variable.shown(variable.filled()).ravel()
    raise ValueError(
        f"{by!r} is no covariate of the model. To bin by another column, pass the data as new=."
    )


def calibration(model: "Model", by: str | None, new: Any, bins: int) -> dict[str, Any]:
    checks.whole("bins", bins, 1)
    used, residual, weight = model.outcomes(new)
    values = _covariate(model, by, new)[used]
    if values.dtype == object:
        labels = Labels.read(str(by), values)
        groups = {str(label): labels.codes == code for code, label in enumerate(labels.labels)}
    else:
        ordered = np.sort(values[~np.isnan(values)])
        starts = np.unique(ordered[np.arange(bins) * len(ordered) // bins])
        place = np.where(np.isnan(values), -1, np.searchsorted(starts, values, "right") - 1)
        show = str if values.dtype.kind == "M" else "{:.5g}".format
        members = (place == at for at in range(len(starts)))
        groups = {
            f"{show(values[rows].min())} to {show(values[rows].max())}": rows for rows in members
        }
    found = np.array([_below(model, residual[..., rows], weight[rows]) for rows in groups.values()])
    below, z = found.reshape(len(groups), 2, -1).transpose(1, 2, 0).reshape(2, -1)
    counts, levels = [int(rows.sum()) for rows in groups.values()], model.tau.size
    return {
        "tau": np.repeat(model.tau, len(groups)),
        "bin": list(groups) * levels,
        "rows": counts * levels,
        "below": below,
        "z": z,
    }


def _table(header: list[str], rows: list[list[Any]]) -> list[str]:
    text = [header] + [
        [cell if isinstance(cell, str) else f"{cell:.4g}" for cell in row] for row in rows
    ]
    first, *others = (max(map(len, column)) for column in zip(*text, strict=True))
    return [
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]).rstrip() for row in text
    ]


def overview(model: "Model") -> str:
    _, residual, weight = model.outcomes()
    method, rows = type(model.fit.method).__name__, checks.count(len(weight), "row")
    columns = {
        "tau": model.tau,
        "loss": model.score(),
        "below": _below(model, residual, weight)[0],
        "edf": model.edf.sum(-1) + 1,
        **({"smoothing": model.smoothing} if model.smoothing.any() else {}),
        "converged": np.where(model.converged, "yes", "NO"),
    }
    table = _table(
        list(columns), [list(row) for row in zip(*map(np.ravel, columns.values()), strict=True)]
    )
    return "\n".join([model.formula, f"Additive {model.loss} model of {rows} ({method})", *table])


def summary(model: "Model") -> Text:
    fit, details = model.fit, model.fit.details
    notes = details.notes() if hasattr(details, "notes") else {}
    notes = {"edf": list(np.moveaxis(model.edf, -1, 0)), **notes}
    estimates = [("(intercept)", model.coefficients[..., 0], None)]
    for place, (name, term) in enumerate(zip(model.terms, fit.terms, strict=True)):
        if isinstance(term, Linear | Factor):
            grid, values, half = fit.effect(place, cluster=model.cluster)
            assert half is not None
            shown = [
                (at, label)
                for at, label in enumerate(labels_of(grid))
                if values[..., at].any() or not label
            ]
            estimates += [
                (f"{name} {label}".strip(), values[..., at], half[..., at])
                for at, label in shown[:_MOST_LEVELS]
            ]
    lines = [overview(model)]
    for member in np.ndindex(model.tau.shape):
        rows = [
            [
                name,
                value[member],
                *(["", ""] if half is None else value[member] + half[member] * np.array([-1, 1])),
            ]
            for name, value, half in estimates
        ]
        lines += ["", *_table([f"tau = {model.tau[member]:g}", "estimate", "2.5%", "97.5%"], rows)]
        rows = []
        for place, name in enumerate(model.terms):
            lambdas = model.lambdas[member][list(fit.task.structure.places[place].penalties)]
            listed = ", ".join(f"{value:.3g}" for value in lambdas[:4] if not np.isnan(value))
            rows.append(
                [
                    name,
                    *(column[place][member] for column in notes.values()),
                    listed + " ..." * (len(lambdas) > 4),
                ]
            )
        lines += (
            _table(["term", *notes, "" if np.isnan(model.lambdas).all() else "lambda"], rows)
            if rows
            else []
        )
    return Text("\n".join(lines))
