"""The result of an additive fit."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jqr.additive import intervals, prediction, saving, shortfall
from jqr.additive.assembly import as_slice
from jqr.additive.engine import Duals, Engine, Solution, Uncertainty
from jqr.additive.lambdas import Lambdas
from jqr.additive.prediction import NewRows, TermGrid
from jqr.additive.task import Task
from jqr.core import checks, rearrangement, text
from jqr.core.arrays import constant, matmul
from jqr.core.dispatch import BoolArray, FloatArray, is_traced, namespace
from jqr.io import model_file
from jqr.io.documents import Document
from jqr.terms.base import Covariates, Term

# In scales. Noise makes neighbouring levels of an automatic fit cross by less than this.
_LARGEST_CROSSING = 0.25


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class AdditiveFit:
    """An additive model at each level. Every array starts with the batch shape.

    Attributes:
        fitted: (..., rows). Each level's own solution. Unlike `predict`, these may cross.
        coefficients: (..., coefficients). The intercept, then those of each term in its own basis
            and units. A column that earlier unpenalised ones span has coefficient 0.
        plain_lambdas: (..., penalties). The numbers in `lambdas`.
        edf: (..., terms). The effective degrees of freedom; the intercept has one more.
        converged: Whether each fit is what its method set out to find.
        tau, smoothing: What each fit was made with.
        task, solution, method: What the engine was given, what it returned, and the engine.

    Example:
        >>> import jqr
        >>> fit = jqr.additive_quantile([jqr.terms.linear(range(5))], [1, 3, 99, 7, 9], 0.5)
        >>> fit.predict([[10, 20]]).round(6)
        array([21., 41.])
    """

    fitted: FloatArray
    coefficients: FloatArray
    plain_lambdas: FloatArray
    edf: FloatArray
    converged: BoolArray
    tau: FloatArray
    smoothing: FloatArray
    task: Task
    solution: Solution
    method: Engine

    @staticmethod
    def of(task: Task, solution: Solution, method: Engine) -> "AdditiveFit":
        """Put an engine's solution in the caller's units and shapes."""
        xp = namespace(task, solution)
        coefficients = xp.where(task.valid[:, None], task.coefficients(solution.theta), np.nan)
        lambdas = solution.lambdas if task.lambdas is None else task.lambdas
        edf = [
            solution.edf[:, as_slice(place.coordinates)].sum(1, keepdims=True)
            for place in task.structure.places
        ]
        return AdditiveFit(
            fitted=task.batched(prediction.predict(task, solution.theta, NewRows.read(task, None))),
            coefficients=task.batched(coefficients),
            plain_lambdas=task.batched(xp.asarray(lambdas * task.lambda_unit)),
            edf=task.batched(xp.concatenate([solution.edf[:, :0], *edf], 1)),
            converged=task.batched(solution.converged & task.valid),
            tau=task.batched(xp.asarray(task.tau)),
            smoothing=task.batched(solution.width * task.y_unit),
            task=task,
            solution=solution,
            method=method,
        )

    @property
    def lambdas(self) -> FloatArray | Lambdas:
        """(..., penalties). An automatic fit's also carry its other choices; see `Lambdas`."""
        return self.method.reported_lambdas(self.task, self.solution, self.plain_lambdas)

    @property
    def terms(self) -> tuple[Term, ...]:
        """The terms, with the ranges and levels that they had in the fit."""
        return self.task.structure.terms

    @property
    def stacked_axes(self) -> int:
        """The number of leading axes that `jax.vmap` or `for_each` added; 0 for a single call."""
        return rearrangement.stacked_axes(self, self.task.y_scale.unit)

    @property
    def certificate(self) -> Duals | None:
        """The proof of optimality if these are exact quantile fits, and otherwise None."""
        self._require_single("certificate")
        return self.method.certificate(self.task, self.solution)

    @property
    def details(self) -> Any:
        """What is particular to the method: the `Draws` of Gibbs, or the `Path` of Boosting."""
        self._require_single("details")
        finish = partial(AdditiveFit.of, self.task, method=self.method)
        return self.method.details(self.task, self.solution, finish)

    def predict(
        self,
        new: Sequence[Covariates] | None = None,
        *,
        rearrange: bool = True,
        marginal: bool = False,
    ) -> FloatArray:
        """The fit at new covariates.

        Args:
            new: An entry for each term: an array of shape (rows,), or a tuple of them for a term
                with several covariates. By default, the rows of the fit.
            rearrange: Sort the levels at each row, so that they do not cross.
            marginal: Predict over all values of the random effects, as is always done for a
                cluster that the fit never saw.

        Returns:
            The batch shape followed by the rows, with NaN where a covariate is missing.

        References:
            Chernozhukov, Fernandez-Val and Galichon (2010), Quantile and probability curves
            without crossing.
        """
        curves = self.fitted
        if new is not None or marginal:
            self._require_single("predict(new)")
            rows = NewRows.read(self.task, new, marginal=marginal)
            curves = self.task.batched(prediction.predict(self.task, self.solution.theta, rows))
        return self._rearranged(curves) if rearrange else curves

    def interval(
        self,
        new: Sequence[Covariates] | None = None,
        *,
        coverage: float = 0.95,
        simultaneous: bool = False,
        cluster: ArrayLike | None = None,
        marginal: bool = False,
    ) -> tuple[FloatArray, FloatArray]:
        """Confidence limits for the true quantiles or expectiles, about `predict(new)`.

        They are normal limits from the engine's covariance, which allows for the bias of the
        penalties and for a scale that changes.

        Args:
            new, marginal: As for `predict`.
            coverage: The probability that the limits hold.
            simultaneous: Make them hold for all the rows asked for at once.
            cluster: A label for each row of the fit, to allow for dependence within a cluster.
                By default, the fit's own `cluster`.

        Returns:
            The lower and the upper limits, each shaped as `predict(new)` is.
        """
        self._require_single("interval")
        task, theta, share = self.task, self.solution.theta, checks.coverage(coverage)
        rows = NewRows.read(task, new, marginal=marginal)
        curves = self._rearranged(task.batched(prediction.predict(task, theta, rows)))
        if not curves.size:
            return curves, curves
        found = intervals.limits(
            task, theta, self._uncertainty(cluster), rows, share, simultaneous=simultaneous
        )
        lower, upper = map(task.batched, found)
        return namespace(lower).minimum(lower, curves), namespace(upper).maximum(upper, curves)

    def effect(
        self,
        place: int,
        *,
        coverage: float | None = 0.95,
        simultaneous: bool = False,
        cluster: ArrayLike | None = None,
    ) -> tuple[list[np.ndarray], FloatArray, FloatArray | None]:
        """One term's effect on a grid of its covariates.

        The effects of a linear term are its slopes. A term that is multiplied by a number is shown
        where that number is 1.

        Args:
            place: The number of the term, from 0.
            coverage: That of the limits, or None for no limits.
            simultaneous, cluster: As for `interval`.

        Returns:
            The grid, as an array of shape (points,) for each covariate; the effect, with the batch
            shape followed by the points; and the half-widths of its limits, shaped likewise.
        """
        self._require_single("effect")
        grid, design, centre = TermGrid.of(self.task, place)
        theta = self.solution.theta * self.task.y_unit
        values = prediction.linear_predictors(design, theta)
        if centre is not None:
            values -= matmul(theta, centre)[:, None]
        if coverage is None:
            return grid, self.task.batched(values), None
        half = intervals.half_widths(
            self.task,
            self._uncertainty(cluster),
            design,
            centre,
            checks.coverage(coverage),
            simultaneous=simultaneous,
            of_effect=True,
        )
        return grid, self.task.batched(values), self.task.batched(half)

    def expected_shortfall(
        self, alpha: ArrayLike, new: Sequence[Covariates] | None = None
    ) -> np.ndarray:
        """E[Y | Y is below its alpha-quantile], from an expectile model.

        It is the terms' automatic alpha-quantile less a positive gap, so it is never above that.

        Args:
            alpha: Shares in (0, 1).
            new: As for `predict`.

        Returns:
            The shape of `alpha` followed by the rows.

        References:
            Barendse (2020), Efficiently weighted estimation of tail and interquantile expectations.
        """
        self._require_single("expected_shortfall")
        return shortfall.expected_shortfall(self.task, alpha, new)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `jqr.load`. It holds the rows of the fit, which intervals need."""
        model_file.write(path, self.to_document())

    def to_document(self) -> Document:
        """The content of its model file."""
        return saving.to_document(self.task, self.solution, self.method)

    @staticmethod
    def from_document(document: Document) -> "AdditiveFit":
        """The inverse of `to_document`."""
        return AdditiveFit.of(*saving.from_document(document))

    def _rearranged(self, curves: FloatArray) -> FloatArray:
        stacked, model = self.stacked_axes, self.task.pooled
        if model is not None and self.task.tau.shape[-1] > 1 and curves.size:
            flat = curves.reshape(*self.task.tau.shape, -1)
            tolerance = _LARGEST_CROSSING * model.scale.min(-1) * self.task.y_unit
            curves = rearrangement.contained(flat, self.task.tau, tolerance).reshape(curves.shape)
        return rearrangement.rearrange(curves, self.task.given_tau, self.tau.shape, stacked)

    def _require_single(self, use: str) -> None:
        if self.stacked_axes:
            raise ValueError(
                f"These fits are stacked, and {use} is for one. Use it inside the mapped function, "
                "or pick a fit, such as jax.tree.map(lambda a: a[0], fits)."
            )

    def _uncertainty(self, cluster: ArrayLike | None) -> Uncertainty:
        """The engine's covariance. It can take as long as the fit, so a concrete one is kept."""
        codes = (
            self.task.cluster if cluster is None else self.task.cluster_codes(cluster, "cluster")
        )
        key = None if codes is None or is_traced(codes) else np.asarray(codes).tobytes()
        kept = vars(self).setdefault("_covariances", {})
        if is_traced(codes) or key not in kept:
            found = self.method.covariance(constant(self.task), constant(self.solution), codes)
            if is_traced(found):
                return found
            kept[key] = found
        return kept[key]

    def __repr__(self) -> str:
        kind = f"Additive {self.task.loss.name} fit"
        if not isinstance(self.fitted, np.ndarray | jax.Array) or is_traced(self):
            return f"<{kind}>"
        names = ", ".join(term.name for term in self.terms) or "a constant"
        columns = {
            "tau": np.ravel(self.tau),
            "edf": np.ravel(self.edf.sum(-1) + 1),
            "smoothing": np.ravel(self.smoothing),
            "converged": np.ravel(self.converged).astype(str),
        }
        heading = f"{kind} of {text.count(self.task.rows, 'row')} on {names}"
        return "\n".join([heading, *text.table(columns)])
