"""The result of `jqr.fit_distribution`: a conditional distribution that knows its columns."""

__lazy_modules__ = ["jqr.plots.distribution", "matplotlib.axes", "matplotlib.figure"]

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self, override

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from jqr.core import checks, text
from jqr.core.alignment import aligned
from jqr.core.dispatch import FloatArray
from jqr.core.losses import normal_cdf
from jqr.distribution.result import DistributionFit
from jqr.formula import calibration, effects, summary
from jqr.formula.centiles import CENTILES, Columns, centile_chart
from jqr.formula.columns import ColumnEncoding
from jqr.formula.parsing import Formula, parse_predictors
from jqr.formula.rows import FittedFormula
from jqr.io import documents, model_file
from jqr.io.documents import Document
from jqr.io.sheet import Table, frame
from jqr.plots.distribution import CentileChart, plot_centiles, plot_checks

_CHECKED_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])


class Diagnostics(NamedTuple):
    """What `Distribution.check` gives.

    Attributes:
        figure: A worm plot, a histogram of the probability integral transform, and the calibration.
        calibration: A frame as from `Model.check`, at levels from 0.05 to 0.95.
        residuals: Each complete row's z-score, drawn at random within the mass of an atom.
    """

    figure: Figure
    calibration: Any
    residuals: np.ndarray


@dataclass(frozen=True, repr=False, eq=False)
class Distribution(FittedFormula):
    """The conditional distribution of a response, as `jqr.fit_distribution` returns it.

    In every method, `new` is a frame or a dict of columns; by default, the rows of the fit. Levels
    lead, and the rows come last. `y` broadcasts against the rows, and is by default their response.
    `marginal=True` answers over all values of the random effects, as for an unseen cluster.

    Attributes:
        formula, scale, shape: As they were given.
        fit: The `DistributionFit` underneath.
        encoding: How each column is read.
        columns: What a centile chart needs of the fit's columns.
        library: "pandas" or "polars", for the frames that it returns.

    Example:
        >>> from jqr import fit_distribution
        >>> g = np.repeat(["few", "many"], 200)
        >>> y = np.random.default_rng(0).poisson(np.where(g == "few", 2, 20))
        >>> fit_distribution("y ~ g", {"g": g, "y": y}).mean({"g": ["few", "many"]}).round()
        array([ 2., 20.])
    """

    formula: str
    scale: str | None
    shape: str | None
    fit: DistributionFit
    encoding: ColumnEncoding
    columns: Columns
    library: str

    @property
    @override
    def parsed(self) -> Formula:
        return Formula.union(parse_predictors(self.formula, self.scale, self.shape))

    @property
    def terms(self) -> list[str]:
        """Their names, in the order of `edf`."""
        return self.fit.task.structure.names

    @property
    def edf(self) -> np.ndarray:
        """(3, terms). The effective degrees of freedom in the location, the scale and the shape."""
        return np.asarray(self.fit.edf)

    @property
    def draws(self) -> dict[str, FloatArray]:
        """As `DistributionFit.draws`."""
        return self.fit.draws

    def _answer(
        self,
        new: Table | None,
        question: Callable[..., ArrayLike],
        *first: object,
        **options: object,
    ) -> np.ndarray:
        return self._for_each_row(self._at(new, partial(question, *first, **options)), new)

    def _of_response(
        self,
        question: Callable[..., ArrayLike],
        new: Table | None,
        y: ArrayLike | None,
        marginal: bool,
    ) -> np.ndarray:
        if new is not None and y is None:
            new, y = self._with_response(new)
        elif new is not None:
            y = aligned("y", y, self._sheet(new).index)
        return self._answer(new, question, y=y, marginal=marginal)

    def quantile(
        self, tau: ArrayLike, new: Table | None = None, *, marginal: bool = False
    ) -> np.ndarray:
        """The least y with `cdf` at least tau. Quantiles never cross."""
        return self._answer(new, self.fit.quantile, tau, marginal=marginal)

    def expectile(
        self, tau: ArrayLike, new: Table | None = None, *, marginal: bool = False
    ) -> np.ndarray:
        """The expectiles at levels in (0, 1)."""
        return self._answer(new, self.fit.expectile, tau, marginal=marginal)

    def mean(self, new: Table | None = None, *, marginal: bool = False) -> np.ndarray:
        """The mean of each row."""
        return self._answer(new, self.fit.mean, marginal=marginal)

    def expected_shortfall(
        self,
        alpha: ArrayLike,
        new: Table | None = None,
        *,
        tail: Literal["lower", "upper"] = "lower",
        marginal: bool = False,
    ) -> np.ndarray:
        """The mean of the quantiles in the lowest or the highest share `alpha` of the levels."""
        return self._answer(new, self.fit.expected_shortfall, alpha, tail=tail, marginal=marginal)

    def sample(
        self, draws: int, new: Table | None = None, *, seed: int, marginal: bool = False
    ) -> np.ndarray:
        """Independent responses, (draws, rows)."""
        checks.whole("draws", draws, 1)
        copies = 1 if new is None or self.terms else self._sheet(new).length
        question = partial(self.fit.sample, draws * copies, seed=seed, marginal=marginal)
        return np.reshape(self._at(new, question), (draws, -1))

    def interval(
        self,
        tau: ArrayLike,
        new: Table | None = None,
        *,
        coverage: float = 0.95,
        simultaneous: bool = False,
        marginal: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Lower and upper confidence limits for the true quantiles; see `DistributionFit`'s."""
        limits = partial(
            self.fit.interval, tau, coverage=coverage, simultaneous=simultaneous, marginal=marginal
        )
        lower, upper = self._at(new, limits)
        return self._for_each_row(lower, new), self._for_each_row(upper, new)

    def cdf(
        self, new: Table | None = None, *, y: ArrayLike | None = None, marginal: bool = False
    ) -> np.ndarray:
        """P(Y <= y)."""
        return self._of_response(self.fit.cdf, new, y, marginal)

    def z_score(
        self, new: Table | None = None, *, y: ArrayLike | None = None, marginal: bool = False
    ) -> np.ndarray:
        """The normal quantile of `cdf`. At an atom, half of its mass counts."""
        return self._of_response(self.fit.z_score, new, y, marginal)

    def logpdf(
        self, new: Table | None = None, *, y: ArrayLike | None = None, marginal: bool = False
    ) -> np.ndarray:
        """The logarithm of the density, or of the mass at an atom."""
        return self._of_response(self.fit.logpdf, new, y, marginal)

    def crps(
        self, new: Table | None = None, *, y: ArrayLike | None = None, marginal: bool = False
    ) -> np.ndarray:
        """Each row's continuous ranked probability score, in the units of y."""
        return self._of_response(self.fit.crps, new, y, marginal)

    def score(self, new: Table | None = None, *, weights: ArrayLike | None = None) -> np.ndarray:
        """The mean `crps`; lower is better. `weights` are those of the `new` rows."""
        if new is None:
            if weights is not None:
                raise ValueError("weights are for new rows; pass the data too.")
            return np.asarray(self.fit.score())[()]
        sheet, y = self._with_response(new)
        scores, weight = self.crps(sheet, y=y), sheet.weights(weights)
        used = checks.complete_rows(np.isnan(scores), weight)
        return np.average(scores[used], weights=weight[used])

    def calibrated(self, held_out: Table) -> Self:
        """The distribution with conformal quantiles; see `DistributionFit.calibrated`."""
        sheet, y = self._with_response(held_out)
        return replace(self, fit=self._at(sheet, partial(self.fit.calibrated, y=y)))

    def effects(self, *, coverage: float | None = 0.95, simultaneous: bool = False) -> Any:
        """Each term's effect on the location of T(y), and on the logarithm of its scale.

        T has slope 1 at the median of y, and `summary` names it.

        Returns:
            A frame as from `Model.effects`, with a column `predictor` in place of tau, which is
            "location" or "scale".
        """
        return frame(effects.distribution_table(self.fit, coverage, simultaneous), self.library)

    def check(
        self, by: str | None = None, new: Table | None = None, *, bins: int = 10
    ) -> Diagnostics:
        """Draw and tabulate how well the rows agree with their distributions.

        Args:
            by: The column whose regions are checked; by default, the fitted median.
            new: Rows with a response; by default, those of the fit.
            bins: How many regions, of about equal size. A column of labels has one for each label.

        References:
            van Buuren and Fredriks (2001), Worm plot.
            Dunn and Smyth (1996), Randomized quantile residuals.
        """
        sheet, y = (None, None) if new is None else self._with_response(new)
        z = self._answer(sheet, self.fit.residuals, y=y)
        weight = self.fit.task.response()[1] if sheet is None else sheet.weights(None)
        used = ~np.isnan(z) & (weight > 0)
        if not used.any():
            raise ValueError("No row is complete and has a positive weight.")
        if by is None:
            covariate = self.quantile(0.5, sheet)
        elif sheet is not None:
            covariate = calibration.new_covariate(sheet, by)
        elif by in self.columns.numeric:
            covariate = self.columns.numeric[by]
        else:
            covariate = calibration.own_covariate(self.fit.terms, self.parsed, by)
        residual = normal_cdf(z[used])[None] - _CHECKED_LEVELS[:, None]
        found = calibration.Residuals(used, residual, weight[used])
        table = calibration.calibration_table(
            self.fit.task.loss, _CHECKED_LEVELS, found, covariate, bins
        )
        figure = plot_checks(z[used], weight[used], table, by or "fitted median")
        return Diagnostics(figure, frame(table, self.library), z[used])

    def summary(self) -> str:
        """The transformation, the support and the errors, and each term's degrees of freedom."""
        return summary.of_distribution(repr(self), self.fit, str(self.parsed.response))

    def chart(
        self,
        x: str | None = None,
        tau: ArrayLike = CENTILES,
        at: Mapping[str, object] | None = None,
        coverage: float | None = None,
    ) -> CentileChart:
        """The arrays that `plot` draws."""
        levels = np.sort(np.ravel(checks.levels(tau)))

        def curves(new: Table | None) -> list[np.ndarray]:
            limits = () if coverage is None else self.interval(levels, new, coverage=coverage)
            return [self.quantile(levels, new), *limits]

        y, weight = self.fit.task.response()
        response = str(self.parsed.response), np.where(weight > 0, y, np.nan)
        return centile_chart(self.columns, response, levels, curves, x, at or {})

    def plot(
        self,
        x: str | None = None,
        ax: Axes | None = None,
        *,
        tau: ArrayLike = CENTILES,
        at: Mapping[str, object] | None = None,
        coverage: float | None = None,
    ) -> Axes:
        """Draw a centile chart.

        Args:
            x: The column on the horizontal axis; by default, the first numeric one. A model with
                none is drawn against its fitted median.
            ax: Where to draw; by default, in a new figure.
            tau: The levels; by default, those of a growth chart, from 0.4% to 99.6%.
            at: Values of the other columns; by default, each one's median or commonest label. The
                data are shown only if there is no other column.
            coverage: That of confidence limits, or None to leave them out.
        """
        return plot_centiles(self.chart(x, tau, at, coverage), ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `jqr.load`. It holds the rows of the fit, which intervals need."""
        model_file.write(path, self.to_document())

    def to_document(self) -> Document:
        """The content of its model file."""
        return {
            "kind": "formula distribution",
            "formula": self.formula,
            "scale": self.scale,
            "shape": self.shape,
            **self.encoding.to_document(),
            "chart": self.columns.to_document(),
            "library": self.library,
            "fit": self.fit.to_document(),
        }

    @classmethod
    def from_document(cls, document: Document) -> Self:
        """The inverse of `to_document`."""
        kinds = {"distribution": DistributionFit.from_document}
        fit = documents.read_kind(kinds, document["fit"], "kind of fit")
        scale, shape = (
            None if document[key] is None else str(document[key]) for key in ("scale", "shape")
        )
        columns = Columns.from_document(document["chart"], fit.task.rows)
        encoding = ColumnEncoding.from_document(document)
        return cls(
            str(document["formula"]), scale, shape, fit, encoding, columns, str(document["library"])
        )

    def __repr__(self) -> str:
        given = {"scale": self.scale, "shape": self.shape}
        formulas = [
            f"{name} ~ {own.rpartition('~')[2].strip()}" for name, own in given.items() if own
        ]
        rows = text.count(int((self.fit.task.response()[1] > 0).sum()), "row")
        return "\n".join([self.formula, *formulas, f"Conditional distribution of {rows}"])
