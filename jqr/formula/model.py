"""The result of `jqr.fit`: an additive fit that knows its formula and its columns."""

__lazy_modules__ = ["jqr.plots.additive", "matplotlib.axes", "matplotlib.figure"]

import os
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, override

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from jqr.additive import conformal
from jqr.additive.boosting.path import Path
from jqr.additive.engines import ENGINES
from jqr.additive.gibbs.draws import Draws
from jqr.additive.result import AdditiveFit
from jqr.core import checks
from jqr.formula import calibration, effects, summary
from jqr.formula.calibration import Residuals
from jqr.formula.columns import ColumnEncoding
from jqr.formula.parsing import Formula, parse
from jqr.formula.rows import FittedFormula
from jqr.io import documents, model_file
from jqr.io.documents import Document
from jqr.io.sheet import Table, frame
from jqr.plots.additive import EffectPanel, Polygons, check_panel_count, plot_effect, plot_effects


def _of_fit(name: str) -> Any:
    return property(lambda model: getattr(model.fit, name), doc=f"As `AdditiveFit.{name}`.")


@dataclass(frozen=True, repr=False, eq=False)
class Model(FittedFormula):
    """A fitted formula, as `jqr.fit` returns it.

    In every method, `new` is a frame or a dict of columns; by default, the rows of the fit. Arrays
    have the shape of `tau` followed by the rows.

    Attributes:
        formula: As it was given.
        fit: The `AdditiveFit` underneath, whose arrays the model also has.
        encoding: How each column is read.
        library: "pandas" or "polars", for the frames that the model returns.
        offsets: What `calibrated` adds to each level, in each row's scale; or None.

    References:
        Kneib (2010), Semiparametric quantile and expectile regression.

    Example:
        >>> from jqr import fit
        >>> model = fit("y ~ x", {"x": [0, 1, 2, 3, 4], "y": [1, 3, 99, 7, 9]})
        >>> model.terms, model.score().round(6)
        (['x'], np.float64(9.4))
    """

    formula: str
    fit: AdditiveFit
    encoding: ColumnEncoding
    library: str
    offsets: np.ndarray | None = None

    tau = _of_fit("tau")
    fitted = _of_fit("fitted")
    coefficients = _of_fit("coefficients")
    lambdas = _of_fit("lambdas")
    smoothing = _of_fit("smoothing")
    edf = _of_fit("edf")
    converged = _of_fit("converged")
    certificate = _of_fit("certificate")

    @property
    @override
    def parsed(self) -> Formula:
        """The formula's response and terms."""
        return parse(self.formula)

    @property
    def loss(self) -> str:
        """The name of the loss, such as "quantile"."""
        return self.fit.task.loss.name

    @property
    def terms(self) -> list[str]:
        """Their names, in the order of `edf`."""
        return self.fit.task.structure.names

    @property
    def origins(self) -> dict[str, float]:
        """What is subtracted from each number in an interaction that lies far from zero."""
        return self.encoding.origins

    @cached_property
    def draws(self) -> Draws:
        """The posterior draws of a model fitted by `Gibbs`."""
        return self._details("draws")

    @property
    def path(self) -> Path[AdditiveFit]:
        """The risks, choices, importances and stability of a model fitted by `Boosting`."""
        return self._details("path")

    def _details(self, name: str) -> Any:
        if self.fit.method.details_name != name:
            method = next(one.__name__ for one in ENGINES.values() if one.details_name == name)
            raise AttributeError(f"Only a model fitted with method=jqr.{method}() has that.")
        return self.fit.details

    def at_step(self, step: int) -> Self:
        """A boosted model as it stood after this many steps."""
        return replace(self, fit=self.path.at_step(step), offsets=None)

    def predict(
        self, new: Table | None = None, *, rearrange: bool = True, marginal: bool = False
    ) -> np.ndarray:
        """The curves at each row, sorted so that they do not cross unless `rearrange` is false.

        With `marginal` they are over all values of the random effects, as for an unseen cluster.
        """
        answer: partial[Any]
        if self.offsets is None:
            answer = partial(self.fit.predict, rearrange=rearrange, marginal=marginal)
        else:
            answer = partial(conformal.predict, self.fit, self.offsets, rearrange, marginal)
        return self._for_each_row(self._at(new, answer), new)

    def calibrated(self, held_out: Table) -> Self:
        """The quantile model with conformal predictions, from rows that it has not seen.

        A new row, exchangeable with those, is above the prediction of a level tau >= 1/2 with
        probability at most 1 - tau, and below that of a lower level with probability at most tau.
        Where the rows are too few to promise that, the prediction is infinite.

        References:
            Romano, Patterson and Candes (2019), Conformalized quantile regression.
        """
        sheet, y = self._with_response(held_out)
        return replace(self, offsets=self._at(sheet, partial(conformal.offsets, self.fit, y)))

    def interval(
        self,
        new: Table | None = None,
        *,
        coverage: float = 0.95,
        simultaneous: bool = False,
        marginal: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Lower and upper confidence limits for the true curves; see `AdditiveFit.interval`."""
        limits = partial(
            self.fit.interval, coverage=coverage, simultaneous=simultaneous, marginal=marginal
        )
        lower, upper = self._at(new, limits)
        lower, upper = self._for_each_row(lower, new), self._for_each_row(upper, new)
        if self.offsets is None:
            return lower, upper
        curves = self.predict(new, marginal=marginal)
        return np.minimum(lower, curves), np.maximum(upper, curves)

    def expected_shortfall(self, alpha: ArrayLike, new: Table | None = None) -> np.ndarray:
        """The mean of the lowest share `alpha` of the response; see `AdditiveFit`'s."""
        return self._for_each_row(self._at(new, partial(self.fit.expected_shortfall, alpha)), new)

    def residuals(self, new: Table | None = None, weights: ArrayLike | None = None) -> Residuals:
        """Which rows are complete, and their residuals from `predict` and their weights."""
        if new is None:
            if weights is not None:
                raise ValueError("weights are for new rows; pass the data too.")
            y, weight = self.fit.task.response()
            residual, used = y - self.predict(), weight > 0
        else:
            sheet, y = self._with_response(new)
            residual = y - self.predict(sheet)
            weight = sheet.weights(weights)
            missing = np.isnan(residual).reshape(self.tau.size, -1).any(0)
            used = np.asarray(checks.complete_rows(missing, weight))
        return Residuals(used, residual[..., used], weight[used])

    def score(self, new: Table | None = None, *, weights: ArrayLike | None = None) -> np.ndarray:
        """Each level's mean loss, in the shape of `tau`; lower is better.

        `weights` are those of the `new` rows: a column, or an array.
        """
        _, residual, weight = self.residuals(new, weights)
        return np.average(self.fit.task.loss.value(residual, self.tau[..., None]), -1, weight)

    def effects(self, *, coverage: float | None = 0.95, simultaneous: bool = False) -> Any:
        """Each term's effect on a grid. The effect of a linear term is its slope.

        Args:
            coverage: That of the confidence limits, or None to leave them out.
            simultaneous: Whether the limits hold over a term's whole grid at once.

        Returns:
            A tidy frame with the columns term, tau, x and x2 (numeric covariates; dates count in
            days from 1970), level (labels), effect, lower and upper.
        """
        columns = effects.effects_table(self.fit, coverage, simultaneous)
        return frame(columns, self.library)

    def check(self, by: str | None = None, new: Table | None = None, *, bins: int = 10) -> Any:
        """The share of rows below each curve, which should be near tau in every bin.

        For expectiles the rows count by the size of their residuals, which makes the same true.

        Args:
            by: The column to bin by; by default, the mean of the curves.
            new: Rows with a response; by default, those of the fit.
            bins: How many, of about equal size. A column of labels has one for each label.

        Returns:
            A frame with the columns tau, bin, rows, below, and z, which is the distance of that
            share from tau in standard errors.
        """
        new = None if new is None else self._sheet(new).without_totals(self.parsed.columns())
        residuals = self.residuals(new)
        if by is None:
            covariate = self.predict(new).reshape(self.tau.size, -1).mean(0)
        elif new is None:
            covariate = calibration.own_covariate(self.fit.terms, self.parsed, by)
        else:
            covariate = calibration.new_covariate(new, by)
        loss = self.fit.task.loss
        columns = calibration.calibration_table(loss, self.tau, residuals, covariate, bins)
        return frame(columns, self.library)

    def summary(self) -> str:
        """For each level: the parametric estimates with 95% limits, and each term's edf."""
        return summary.summary(repr(self), self.fit)

    def panels(self, coverage: float | None, polygons: Polygons | None = None) -> list[EffectPanel]:
        """The arrays that `plot` draws, for every term."""
        check_panel_count(len(self.terms))
        return [self._panel(index, coverage, polygons) for index in range(len(self.terms))]

    def _panel(self, index: int, coverage: float | None, polygons: Polygons | None) -> EffectPanel:
        return effects.effect_panel(self.fit, self.parsed, index, coverage, polygons)

    def plot(
        self,
        term: str | None = None,
        ax: Axes | None = None,
        *,
        coverage: float | None = 0.95,
        polygons: Polygons | None = None,
    ) -> Figure | Axes:
        """Draw the effects of the terms.

        Args:
            term: One of `terms`; by default, all of them.
            ax: Where to draw one term; by default, in a new figure.
            coverage: That of the confidence limits, or None to leave them out.
            polygons: For each region of a field, its outline, (points, 2), or a list of them.

        Returns:
            The new figure of all the terms, or the axes of one.
        """
        if term is None and ax is None:
            return plot_effects(self.panels(coverage, polygons))
        term = self.terms[0] if term is None and len(self.terms) == 1 else term
        checks.one_of("term", term, self.terms)
        return plot_effect(self._panel(self.terms.index(str(term)), coverage, polygons), ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `jqr.load`. It holds the rows of the fit, which intervals need."""
        model_file.write(path, self.to_document())

    def to_document(self) -> Document:
        """The content of its model file."""
        return {
            # An earlier release, which would ignore the offsets, does not know this kind.
            "kind": "formula" if self.offsets is None else "calibrated formula",
            "offsets": self.offsets,
            "formula": self.formula,
            **self.encoding.to_document(),
            "library": self.library,
            "fit": self.fit.to_document(),
        }

    @classmethod
    def from_document(cls, document: Document) -> Self:
        """The inverse of `to_document`."""
        kinds = {"additive": AdditiveFit.from_document}
        fit = documents.read_kind(kinds, document["fit"], "kind of fit")
        encoding = ColumnEncoding.from_document(document)
        offsets = None
        if document.get("offsets") is not None:
            offsets = documents.array(document, "offsets", *fit.tau.shape)
        return cls(str(document["formula"]), fit, encoding, str(document["library"]), offsets)

    def __repr__(self) -> str:
        return summary.overview(self.formula, self.fit, self.residuals(), self.score())
