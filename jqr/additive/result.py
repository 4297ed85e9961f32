"""The result of an additive fit."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jqr.additive import intervals, prediction
from jqr.additive.assembly import part
from jqr.additive.engine import Engine, Solution, Task
from jqr.additive.penalized.exact import Duals
from jqr.additive.prediction import NewRows
from jqr.additive.saving import Snapshot
from jqr.additive.shortfall import shortfall
from jqr.additive.task import Request, cluster_codes
from jqr.core import checks, rearrangement, text
from jqr.core.arrays import concatenated, constant, matmul
from jqr.core.dispatch import FloatArray, Precision, is_traced, namespace
from jqr.core.parallel import each
from jqr.io import model_file
from jqr.linalg.blocks import Blocks
from jqr.linalg.design import Design
from jqr.terms.base import Term


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class AdditiveFit:
    """An additive model at each level. Every array starts with the batch shape.

    Attributes:
        fitted: Each level's own solution at the rows. Unlike `predict`, these may cross.
        coefficients: The intercept, then those of each term in its own basis and units. A column
            that earlier unpenalised ones span has coefficient 0.
        lambdas: One for each penalty.
        edf: The effective degrees of freedom of each term; the intercept has one more.
        converged: Whether each fit is what its method set out to find.
        tau, smoothing: What each fit was made with.
    """

    fitted: FloatArray
    coefficients: FloatArray
    lambdas: FloatArray
    edf: FloatArray
    converged: FloatArray
    tau: FloatArray
    smoothing: FloatArray
    request: Request
    solution: Solution
    method: Engine

    @property
    def task(self) -> Task:
        return self.request.task

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.task.structure.terms

    @property
    def certificate(self) -> Duals | None:
        """The proof of optimality if these are exact quantile fits, and otherwise None."""
        if not isinstance(self.solution.details, Duals):
            return None
        multipliers, gap = self.solution.details
        return Duals(self.batched(multipliers[:, : self.task.rows]), self.batched(gap))

    @property
    def details(self) -> Any:
        """What is particular to the method: the `Draws` of Gibbs, or the `Path` of Boosting."""
        return self.method.details(self)

    def batched(self, values: FloatArray) -> FloatArray:
        """An array over the members, in the batch shape."""
        return values.reshape(self.tau.shape + values.shape[1:])

    def with_solution(self, solution: Solution) -> "AdditiveFit":
        return conclude(self.request, solution, self.method)

    def predict(self, new: Sequence[Any] | None = None, *, rearrange: bool = True) -> FloatArray:
        """The fit at new covariates, by default at the rows.

        `new` has an entry for each term: an array, or a tuple for a term with two covariates.
        Levels are sorted so that they do not cross, unless `rearrange` is false.
        """
        curves = self.fitted
        if new is not None:
            chunks = NewRows.read(self.task, new).chunks()
            parts = [self._curves(rows.design(self.task), rows.missing) for rows in chunks]
            curves = concatenated(parts, axis=-1)
        return self._uncrossed(curves) if rearrange else curves

    def interval(
        self,
        new: Sequence[Any] | None = None,
        *,
        coverage: float = 0.95,
        simultaneous: bool = False,
        cluster: Any = None,
    ) -> tuple[FloatArray, FloatArray]:
        """Confidence limits for the true quantiles or expectiles, about `predict(new)`.

        They allow for the bias of the penalties and for a scale that changes. `simultaneous` limits
        hold for all the rows asked for at once. `cluster` labels the rows of the fit, and allows
        for any dependence within a cluster.
        """
        design, curves = self.task.problem.design, self.fitted
        if new is not None:
            rows = NewRows.read(self.task, new)
            design = rows.design(self.task).padded()
            curves = self._curves(design, rows.missing)
        curves = self._uncrossed(curves)
        if not curves.size:
            return curves, curves
        half = self._half_widths(design, None, coverage, simultaneous, cluster)
        half = half[..., : curves.shape[-1]]
        return curves - half, curves + half

    def effect(
        self,
        place: int,
        *,
        coverage: float | None = 0.95,
        simultaneous: bool = False,
        cluster: Any = None,
    ) -> tuple[list[np.ndarray], FloatArray, FloatArray | None]:
        """A grid of one term's covariates, its effect there, and the half-widths of limits on that.

        The effects of a linear term are its slopes. A term that is multiplied by a number is shown
        where that number is 1.
        """
        grid, design, centre = prediction.grid_design(self.task, place)
        theta = self.solution.theta * self.task.precision.cast(self.task.y_scale.unit)
        values = prediction.times(design, theta)
        if centre is not None:
            values -= matmul(theta, centre)[:, None]
        if coverage is None:
            return grid, self.batched(values), None
        half = self._half_widths(design.padded(), centre, coverage, simultaneous, cluster)
        return grid, self.batched(values), half[..., : values.shape[1]]

    def expected_shortfall(self, alpha: Any, new: Sequence[Any] | None = None) -> FloatArray:
        """E[Y | Y is below its alpha-quantile], in the shape of `alpha` followed by the rows.

        It refits the terms of an expectile model at the level whose curve has a share alpha of the
        rows below it. That is the quantile if only the location and scale of Y change.
        """
        return shortfall(self, alpha, new)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `jqr.load`. It holds the rows of the fit, which intervals need."""
        model_file.write(path, self)

    def stored(self) -> Snapshot:
        return Snapshot.of(self)

    def _uncrossed(self, curves: FloatArray) -> FloatArray:
        return rearrangement.rearrange(curves, self.request.tau, self.tau.shape)

    def _curves(self, design: Design, missing: FloatArray) -> FloatArray:
        return self.batched(prediction.curves(self.request, design, missing, self.solution.theta))

    def _covariance(self, cluster: Any) -> Blocks:
        codes = None if cluster is None else cluster_codes(self.task, cluster, "cluster")
        key = None if codes is None or is_traced(codes) else np.asarray(codes).tobytes()
        kept = vars(self).setdefault("_covariances", {})  # It can take as long as the fit did.
        if is_traced(codes) or key not in kept:
            found = self.method.covariance(constant(self.task), constant(self.solution), codes)
            if is_traced(found):
                return found
            kept[key] = found
        return kept[key]

    def _half_widths(
        self, design: Design, centre: FloatArray, coverage: Any, simultaneous: bool, cluster: Any
    ) -> FloatArray:
        cast = Precision.of([design.value], [coverage]).cast
        shared = constant((design, centre, cast(checks.coverage(coverage))))
        covariance = self._covariance(cluster)
        half = each(intervals.half_widths, shared, covariance, simultaneous=bool(simultaneous))
        return self.batched(half * cast(self.task.y_scale.unit))

    def __repr__(self) -> str:
        kind = f"Additive {self.task.loss.name} fit"
        if not isinstance(self.fitted, np.ndarray | jax.Array) or is_traced(self):
            return f"<{kind}>"
        names = ", ".join(term.name for term in self.terms) or "a constant"
        lines = [f"{kind} of {text.count(self.task.rows, 'row')} on {names}"]
        lines.append(f"{'tau':>8} {'edf':>8} {'smoothing':>11} {'converged':>10}")
        columns = map(np.ravel, (self.tau, self.edf.sum(-1) + 1, self.smoothing, self.converged))
        for tau, edf, smoothing, converged in zip(*columns, strict=True):
            lines.append(f"{tau:8.4g} {edf:8.1f} {smoothing:11.4g} {converged!s:>10}")
        return "\n".join(lines)


def conclude(request: Request, solution: Solution, method: Engine) -> AdditiveFit:
    """Put a solution in the caller's units and shapes."""
    task, sound = request.task, request.sound
    xp, structure = namespace(task, solution), task.structure

    def shaped(values: FloatArray) -> FloatArray:
        return xp.reshape(values, request.batch + values.shape[1:])

    flags = [np.zeros(task.rows, bool), *(term.missing() for term in structure.terms)]
    missing = xp.asarray(flags).any(0)
    fitted = prediction.curves(request, task.problem.design, missing, solution.theta)
    lambdas = solution.lambdas if task.lambdas is None else task.lambdas
    edf = [solution.freedom[:, part(at.free)].sum(1, keepdims=True) for at in structure.places]
    return AdditiveFit(
        fitted=shaped(fitted),
        coefficients=shaped(xp.where(sound[:, None], task.coefficients(solution.theta), np.nan)),
        lambdas=shaped(lambdas * task.lambda_unit),
        edf=shaped(xp.concatenate([solution.freedom[:, :0], *edf], 1)),
        converged=shaped(solution.converged & sound),
        tau=shaped(task.tau),
        smoothing=shaped(solution.width * task.precision.cast(task.y_scale.unit)),
        request=request,
        solution=solution,
        method=method,
    )
