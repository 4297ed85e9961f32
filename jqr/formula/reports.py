"""What a model says of itself in columns: its effects, and how well it is calibrated."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jqr.core import checks
from jqr.io.sheet import as_sheet, folded
from jqr.terms.linear import Linear
from jqr.terms.variables import Labels, days

if TYPE_CHECKING:
    from jqr.formula.model import Model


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
        x, x2, *_ = *numeric, np.nan, np.nan
        limits = [] if half is None else [values - half, values + half]
        parts: list[Any] = [name, model.tau[..., None], x, x2, labels_of(grid), values, *limits]
        for column, part in zip(columns.values(), parts, strict=True):
            column += np.broadcast_to(part, values.shape).ravel().tolist()
    return columns


def share_below(
    model: "Model", residual: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The share below each curve, and its distance from tau in standard errors."""
    tau = model.tau[..., None]
    mass = weight * (abs(residual) if model.loss == "expectile" else np.ones_like(residual))
    on_curve = abs(residual) <= 1e-9 * np.median(abs(residual))
    below = np.where(on_curve, tau, residual < 0)
    variance = (below - tau) ** 2 if model.loss == "expectile" else tau * (1 - tau)
    with np.errstate(invalid="ignore"):
        excess = (mass * (below - tau)).sum(-1)
        return model.tau + excess / mass.sum(-1), excess / np.sqrt((mass**2 * variance).sum(-1))


def _own_covariate(model: "Model", by: str) -> np.ndarray:
    """A column of the fit's rows, from a term that holds it as it was."""
    for (first, *others), term in zip(model.parsed.terms, model.fit.terms, strict=True):
        if others or (isinstance(term, Linear) and not first.column):
            continue
        given, named = first.arguments() if first.function else ([first], {})
        for part, variable in zip([*given, named.get("by")], term.variables, strict=False):
            if folded(part) != folded(by):
                continue
            if isinstance(variable, Labels):
                return np.array([*variable.labels, None, None], object)[variable.codes]
            return variable.shown(variable.filled()).ravel()
    raise ValueError(f"{by!r} is no covariate of the model. To bin by it, pass the data as new=.")


def _covariate(model: "Model", by: str | None, new: Any) -> np.ndarray:
    if by is None:
        return model.predict(new).reshape(model.tau.size, -1).mean(0)
    if new is None:
        return _own_covariate(model, by)
    sheet = as_sheet(new)
    if sheet.holds_labels(by):
        return sheet.labels(by).astype(object)
    return sheet.numbers(by, dates=True)


def _bins(name: str, values: np.ndarray, count: int) -> dict[str, np.ndarray]:
    """Which rows are in each bin: one for each label, or `count` of about equal size."""
    if values.dtype == object:
        labels = Labels.read(name, values)
        return {str(label): labels.codes == code for code, label in enumerate(labels.labels)}
    ordered = np.sort(values[~np.isnan(values)])
    starts = np.unique(ordered[np.arange(count) * len(ordered) // count])
    place = np.where(np.isnan(values), -1, np.searchsorted(starts, values, "right") - 1)
    show = str if values.dtype.kind == "M" else "{:.5g}".format
    members = (place == at for at in range(len(starts)))
    return {f"{show(values[rows].min())} to {show(values[rows].max())}": rows for rows in members}


def calibration(model: "Model", by: str | None, new: Any, bins: int) -> dict[str, Any]:
    checks.whole("bins", bins, 1)
    used, residual, weight = model.outcomes(new)
    groups = _bins(str(by), _covariate(model, by, new)[used], bins)
    found = [share_below(model, residual[..., rows], weight[rows]) for rows in groups.values()]
    below, z = np.stack(found, -1).reshape(2, -1)
    return {
        "tau": np.repeat(model.tau, len(groups)),
        "bin": list(groups) * model.tau.size,
        "rows": [int(rows.sum()) for rows in groups.values()] * model.tau.size,
        "below": below,
        "z": z,
    }
