"""Calibration: whether a share tau of the rows lies below each curve, overall and in bins."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jqr.core import checks
from jqr.core.labels import folded
from jqr.core.losses import Loss
from jqr.formula.parsing import Formula
from jqr.io.sheet import Sheet
from jqr.terms import Labels, Term

# A residual below this share of the median one is a rounding error at an interpolated row.
_ON_CURVE = 1e-9


class Residuals(NamedTuple):
    """The complete rows of a table, against a model's curves.

    Attributes:
        used: Whether each row of the table is complete and has weight, (rows,).
        residual: y minus each curve, with the shape of tau followed by the used rows.
        weight: That of each used row.
    """

    used: np.ndarray
    residual: np.ndarray
    weight: np.ndarray


class ShareBelow(NamedTuple):
    """The share of rows below each curve, and its distance from tau in standard errors."""

    share: np.ndarray
    z: np.ndarray


def share_below(
    loss: Loss, tau: np.ndarray, residual: np.ndarray, weight: np.ndarray
) -> ShareBelow:
    """The share, with each row counted by the size of its score, which makes it tau at a minimum.

    That size is the same for all rows under the check loss, and |r| under the expectile loss.
    """
    level = tau[..., None]
    mass = weight * abs(residual) ** (loss.power - 1)
    on_curve = abs(residual) <= _ON_CURVE * np.median(abs(residual))
    below = np.where(on_curve, level, residual < 0)
    # For quantiles the indicator is Bernoulli(tau). Otherwise its variance must be estimated.
    variance = level * (1 - level) if loss.kinked else (below - level) ** 2
    with np.errstate(invalid="ignore"):
        excess = (mass * (below - level)).sum(-1)
        error = np.sqrt((mass**2 * variance).sum(-1))
        return ShareBelow(tau + excess / mass.sum(-1), excess / error)


def own_covariate(terms: Sequence[Term], formula: Formula, name: str) -> np.ndarray:
    """A column of the fit's rows, from a term that holds it untransformed."""
    for (first, *others), term in zip(formula.terms, terms, strict=True):
        if others or (term.reports_slopes and not first.column):
            continue
        given, named = first.arguments() if first.function else ([first], {})
        for part, variable in zip([*given, named.get("by")], term.variables, strict=False):
            if folded(part) == folded(name):
                return variable.as_given().ravel()
    raise ValueError(f"{name!r} is no covariate of the model. To bin by it, pass the data as new=.")


def new_covariate(sheet: Sheet, name: str) -> np.ndarray:
    """A column of new rows: numbers, dates, or labels in an array of dtype object."""
    if sheet.holds_labels(name):
        return sheet.labels(name).astype(object)
    return sheet.numbers(name, dates=True)


def _bins(values: np.ndarray, count: int) -> dict[str, np.ndarray]:
    """Which rows are in each bin: one for each label, or `count` of about equal size."""
    if values.dtype == object:
        labels = Labels.read("by", values)
        return {
            str(label): np.asarray(labels.codes) == at for at, label in enumerate(labels.labels)
        }
    ordered = np.sort(values[~np.isnan(values)])
    starts = np.unique(ordered[np.arange(count) * len(ordered) // count])
    index = np.where(np.isnan(values), -1, np.searchsorted(starts, values, "right") - 1)
    show = str if values.dtype.kind == "M" else "{:.5g}".format
    bins = (index == at for at in range(len(starts)))
    return {f"{show(values[rows].min())} to {show(values[rows].max())}": rows for rows in bins}


def calibration_table(
    loss: Loss, tau: np.ndarray, residuals: Residuals, covariate: np.ndarray, bins: int
) -> dict[str, ArrayLike]:
    """The columns of `Model.check`, with a row for each level and each bin of the covariate."""
    checks.whole("bins", bins, 1)
    used, residual, weight = residuals
    groups = _bins(covariate[used], bins)
    found = [share_below(loss, tau, residual[..., rows], weight[rows]) for rows in groups.values()]
    below, z = np.stack(found, -1).reshape(2, -1)
    return {
        "tau": np.repeat(tau, len(groups)),
        "bin": list(groups) * tau.size,
        "rows": [int(rows.sum()) for rows in groups.values()] * tau.size,
        "below": below,
        "z": z,
    }
