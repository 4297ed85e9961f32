"""Additive models on tables."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jqr.additive.boosting.engine import Boosting
from jqr.additive.boosting.path import Path
from jqr.additive.engine import Engine
from jqr.additive.fit import fit_terms
from jqr.additive.gibbs.draws import Draws
from jqr.additive.result import AdditiveFit
from jqr.core import checks
from jqr.core.losses import loss_named
from jqr.formula import builders, reports, summary
from jqr.formula.builders import Reader
from jqr.formula.parsing import Formula, parse
from jqr.io import model_file
from jqr.io.sheet import Sheet, as_sheet, frame
from jqr.terms.variables import Labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _of_fit(name: str) -> Any:
    return property(lambda model: getattr(model.fit, name), doc=f"As `AdditiveFit.{name}`.")


@model_file.storable
@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """A fitted formula. `new` is a frame or a dict of columns; by default, the rows of the fit.

    Arrays have the shape of `tau` followed by the rows. `fit` is the `AdditiveFit` underneath.
    """

    formula: str
    fit: AdditiveFit
    kinds: dict[str, bool]  # Whether each plain column holds labels.
    origins: dict[str, float]  # Of the numbers in products that are not measured from 0.
    cluster: np.ndarray | None
    library: str

    tau = _of_fit("tau")
    fitted = _of_fit("fitted")
    coefficients = _of_fit("coefficients")
    lambdas = _of_fit("lambdas")
    smoothing = _of_fit("smoothing")
    edf = _of_fit("edf")
    converged = _of_fit("converged")
    certificate = _of_fit("certificate")

    @property
    def parsed(self) -> Formula:
        return parse(self.formula)

    @property
    def loss(self) -> str:
        return self.fit.task.loss.name

    @property
    def terms(self) -> list[str]:
        """Their names, in the order of `edf`."""
        return self.fit.task.structure.names

    @cached_property
    def draws(self) -> Draws:
        """The posterior draws of a model fitted by `Gibbs`."""
        return self._details(Draws, "Gibbs")

    @property
    def path(self) -> Path:
        """The risks, choices, importances and stability of a model fitted by `Boosting`."""
        return self._details(Path, "Boosting")

    def _details(self, kind: type, method: str) -> Any:
        details = self.fit.details
        if not isinstance(details, kind):
            raise AttributeError(f"Only a model fitted with method=jqr.{method}() has that.")
        return details

    def at_step(self, step: int) -> "Model":
        """A boosted model as it stood after this many steps."""
        return replace(self, fit=self.path.at_step(step))

    def _covariates(self, new: Any) -> list[Any] | None:
        if new is None:
            return None
        reader = Reader(as_sheet(new), self.kinds, self.origins)
        found = [reader.covariates(term) for term in self.parsed.terms]
        return [own[0] if len(own) == 1 else tuple(own) for own in found]

    def _rows(self, values: np.ndarray, new: Any) -> np.ndarray:
        """A model without terms cannot see how many new rows there are."""
        if new is None or self.fit.terms:
            return values
        return np.repeat(values, as_sheet(new).length, -1)

    def predict(self, new: Any = None, *, rearrange: bool = True) -> np.ndarray:
        """Levels are sorted so that they do not cross, unless `rearrange` is false."""
        return self._rows(self.fit.predict(self._covariates(new), rearrange=rearrange), new)

    def interval(
        self, new: Any = None, *, coverage: float = 0.95, simultaneous: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Confidence limits for the true quantiles or expectiles; see `AdditiveFit.interval`."""
        lower, upper = self.fit.interval(
            self._covariates(new),
            coverage=coverage,
            simultaneous=simultaneous,
            cluster=self.cluster,
        )
        return self._rows(lower, new), self._rows(upper, new)

    def expected_shortfall(self, alpha: Any, new: Any = None) -> np.ndarray:
        """The mean of the lowest share `alpha` of the response; see `AdditiveFit`'s."""
        return self._rows(self.fit.expected_shortfall(alpha, self._covariates(new)), new)

    def outcomes(
        self, new: Any = None, weights: Any = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which rows are complete, and their residuals and weights."""
        if new is None and weights is not None:
            raise ValueError("weights are for new rows; pass the data too.")
        if new is None:
            y, weight = self.fit.task.response()
            residual, used = y - self.predict(), weight > 0
        else:
            sheet = as_sheet(new)
            residual = _response(self.parsed, sheet) - self.predict(sheet)
            weight = _column(sheet, weights, "numbers")
            weight = np.ones(sheet.length) if weight is None else checks.weights(weight)
            missing = np.isnan(residual).reshape(self.tau.size, -1).any(0)
            used = checks.complete_rows(missing, weight)
        return used, residual[..., used], weight[used]

    def score(self, new: Any = None, *, weights: Any = None) -> np.ndarray:
        """Each level's mean loss; lower is better. `weights` are those of the `new` rows."""
        _, residual, weight = self.outcomes(new, weights)
        return np.average(self.fit.task.loss.value(residual, self.tau[..., None]), -1, weight)

    def effects(self, *, coverage: float | None = 0.95, simultaneous: bool = False) -> Any:
        """A tidy frame of each term's effect on a grid, with limits unless `coverage` is None.

        Its columns are term, tau, x and x2 (numeric covariates; dates count in days from 1970),
        level (labels), effect, lower and upper. The effect of a linear term is its slope.
        """
        return frame(reports.effects(self, coverage, simultaneous), self.library)

    def check(self, by: str | None = None, new: Any = None, *, bins: int = 10) -> Any:
        """A frame of the share of rows below each curve, in bins of a covariate or of the fit.

        It should be near tau in every bin; `z` is its distance from that in standard errors. For
        expectiles the rows count by the size of their residuals, which makes the same true.
        """
        return frame(reports.calibration(self, by, new, bins), self.library)

    def summary(self) -> str:
        return summary.summary(self)

    def plot(
        self,
        term: str | None = None,
        ax: "Axes | None" = None,
        *,
        coverage: float | None = 0.95,
        polygons: Any = None,
    ) -> Any:
        """Draw every term in a new figure and return it, or one `term` and return its axes.

        `polygons` maps each region of a field to its outline, (points, 2), or to a list of them.
        """
        from jqr.plots.additive import plot_model

        return plot_model(self, term, ax, coverage, polygons)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `jqr.load`. It holds the rows of the fit, which intervals need."""
        model_file.write(path, self)

    def __repr__(self) -> str:
        return summary.overview(self)


def _response(formula: Formula, sheet: Sheet) -> np.ndarray:
    values = Reader(sheet, {}, {}).read(formula.response, "numbers")
    return checks.numbers(str(formula.response), values)


def _column(sheet: Sheet, given: Any, holds: str) -> Any:
    return getattr(sheet, holds)(given) if isinstance(given, str) else given


def fit(
    formula: str,
    data: Any,
    tau: Any = 0.5,
    *,
    loss: str = "quantile",
    method: Engine | None = None,
    neighbours: Mapping[str, Any] | None = None,
    weights: Any = None,
    cluster: Any = None,
) -> Model:
    """Fit a structured additive quantile or expectile model to a table.

    Args:
        formula: Such as "y ~ s(age) + sex + mrf(district)"; see the guide to additive models.
        data: A pandas or polars frame, or a dict of columns. Incomplete rows are dropped.
        tau: The levels.
        loss: "quantile" or "expectile".
        method: `Penalized()`, the default; `Gibbs()`; or `Boosting()`.
        neighbours: For each column in an `mrf`, its map in a form that `jqr.terms.mrf` takes.
        weights: A column, or an array.
        cluster: A column, or an array. Intervals then allow for dependence within its clusters.

    Example:
        >>> model = fit("y ~ x", {"x": [0, 1, 2, 3, 4], "y": [1, 3, 99, 7, 9]})
        >>> model.predict({"x": [10]}).round(6)
        array([21.])
    """
    tau, parsed, sheet = checks.levels(tau), parse(formula), as_sheet(data)
    if not sheet.length:
        raise ValueError("The data have no rows.")
    if neighbours is not None and not isinstance(neighbours, Mapping):
        raise ValueError('neighbours must name its column, as in neighbours={"district": edges}.')
    reader, y = Reader(sheet, {}, {}), _response(parsed, sheet)
    terms = builders.build(parsed, reader, neighbours or {})
    if cluster is not None:
        cluster = Labels.read("cluster", _column(sheet, cluster, "labels")).codes
        if cluster.shape != y.shape:
            raise ValueError("cluster must have a label for each row.")
        y, cluster = np.where(cluster < 0, np.nan, y), np.maximum(cluster, 0)
    if isinstance(method, Boosting):
        method = replace(method, groups=_column(sheet, method.groups, "labels"))
    found = fit_terms(
        loss_named(loss), terms, y, tau, None, None, _column(sheet, weights, "numbers"), method
    )
    return Model(formula, found, reader.kinds, reader.origins, cluster, sheet.library)


def load(path: str | os.PathLike[str]) -> Any:
    """Open a file that the `save` of a `Model`, `AdditiveFit` or `LocalFit` wrote."""
    found = model_file.read(path)
    if not hasattr(found, "predict"):
        raise ValueError(f"{path} holds no model.")
    return found
