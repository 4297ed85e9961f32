"""The result of an additive fit."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jqr import archive, checks, crossing
from jqr.additive import bands
from jqr.additive.assembly import part
from jqr.additive.design import Design
from jqr.additive.engine import Engine, Solution, Task
from jqr.additive.exact import Duals
from jqr.additive.normal import Blocks
from jqr.additive.shortfall import shortfall
from jqr.additive.snapshot import Snapshot
from jqr.additive.task import Request, cluster_codes
from jqr.arrays import AnyArray, constant, is_traced, matmul, namespace
from jqr.parallel import each
from jqr.precision import Precision
from jqr.terms.base import Rows, Term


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

    fitted: AnyArray
    coefficients: AnyArray
    lambdas: AnyArray
    edf: AnyArray
    converged: AnyArray
    tau: AnyArray
    smoothing: AnyArray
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

    def batched(self, values: AnyArray) -> AnyArray:
        """An array over the members, in the batch shape."""
        return values.reshape(self.tau.shape + values.shape[1:])

    def with_solution(self, solution: Solution) -> "AdditiveFit":
        return conclude(self.request, solution, self.method)

    def predict(self, new: Sequence[Any] | None = None, *, rearrange: bool = True) -> AnyArray:
        """The fit at new covariates, by default at the rows.

        `new` has an entry for each term: an array, or a tuple for a term with two covariates.
        Levels are sorted so that they do not cross, unless `rearrange` is false.
        """
        curves = self.fitted if new is None else self._at(new)[1]
        return self._uncrossed(curves) if rearrange else curves

    def interval(
        self,
        new: Sequence[Any] | None = None,
        *,
        coverage: float = 0.95,
        simultaneous: bool = False,
        cluster: Any = None,
    ) -> tuple[AnyArray, AnyArray]:
        """Confidence limits for the true quantiles or expectiles, about `predict(new)`.

        They allow for the bias of the penalties and for a scale that changes. `simultaneous` limits
        hold for all the rows asked for at once. `cluster` labels the rows of the fit, and allows
        for any dependence within a cluster.
        """
        design, curves = (self.task.problem.design, self.fitted) if new is None else self._at(new)
        centre, curves = np.zeros(design.shape.size), self._uncrossed(curves)
        design = design if new is None else design.padded()
        half = self._half_widths(design, centre, coverage, simultaneous, cluster)
        half = half[..., : curves.shape[-1]]
        return curves - half, curves + half

    def effect(
        self,
        place: int,
        *,
        coverage: float | None = 0.95,
        simultaneous: bool = False,
        cluster: Any = None,
    ) -> tuple[list[np.ndarray], AnyArray, AnyArray | None]:
        """A grid of one term's covariates, its effect there, and the half-widths of limits on that.

        The effects of a linear term are its slopes. A term that is multiplied by a number is shown
        where that number is 1.
        """
        structure, precision = self.task.structure, self.task.precision
        term, grid = self.terms[place].grid()
        count = len(grid[0])
        rows = [_silent(other.first_row().rows(), count) for other in self.terms]
        rows[place] = term.rows()
        design = structure.design(rows, precision, count)
        but_intercept = precision.cast(np.arange(len(design.dense)) > 0)[:, None]
        design = replace(design, dense=design.dense * but_intercept)
        centre = np.zeros(structure.shape.size)
        if structure.centres[place] is not None:
            centre[part(structure.places[place].free)] = structure.centres[place]
        theta = self.solution.theta * precision.cast(self.task.y_scale.unit)
        values = _times(design, theta) - matmul(theta, precision.cast(centre))[:, None]
        if coverage is None:
            return grid, self.batched(values), None
        half = self._half_widths(design.padded(), centre, coverage, simultaneous, cluster)
        return grid, self.batched(values), half[..., :count]

    def expected_shortfall(self, alpha: Any, new: Sequence[Any] | None = None) -> AnyArray:
        """E[Y | Y is below its alpha-quantile], in the shape of `alpha` followed by the rows.

        It refits the terms of an expectile model at the level whose curve has a share alpha of the
        rows below it. That is the quantile if only the location and scale of Y change.
        """
        return shortfall(self, alpha, new)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `jqr.load`. It holds the rows of the fit, which intervals need."""
        archive.write(path, self)

    def stored(self) -> Snapshot:
        return Snapshot.of(self)

    def _uncrossed(self, curves: AnyArray) -> AnyArray:
        return crossing.rearrange(curves, self.request.tau, self.tau.shape)

    def _at(self, new: Sequence[Any]) -> tuple[Design, AnyArray]:
        wanted = len(self.terms)
        if not isinstance(new, list | tuple) or len(new) != wanted:
            raise ValueError(f"Pass a list with the covariates of each of the {wanted} terms.")
        terms = [term.at(values) for term, values in zip(self.terms, new, strict=True)]
        count, *others = {len(term.missing()) for term in terms} or {1}
        if others:
            raise ValueError("The new covariates must all have the same number of rows.")
        leaves = [leaf for leaf in jax.tree.leaves(terms) if isinstance(leaf, jax.Array)]
        precision = Precision.of([self.task.problem.y, *leaves])
        design = self.task.structure.design([term.rows() for term in terms], precision, count)
        curves = _curves(self.request, terms, design, self.solution.theta, count)
        return design, self.batched(curves)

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
        self, design: Design, centre: np.ndarray, coverage: Any, simultaneous: bool, cluster: Any
    ) -> AnyArray:
        cast = Precision.of([design.value], [coverage]).cast
        shared = constant((design, cast(centre), cast(checks.coverage(coverage))))
        covariance = self._covariance(cluster)
        half = each(bands.half_widths, shared, covariance, simultaneous=bool(simultaneous))
        return self.batched(half * cast(self.task.y_scale.unit))

    def __repr__(self) -> str:
        kind = f"Additive {self.task.loss} fit"
        if not isinstance(self.fitted, np.ndarray | jax.Array) or is_traced(self):
            return f"<{kind}>"
        names = ", ".join(term.name for term in self.terms) or "a constant"
        lines = [f"{kind} of {checks.count(self.task.rows, 'row')} on {names}"]
        lines.append(f"{'tau':>8} {'edf':>8} {'smoothing':>11} {'converged':>10}")
        columns = map(np.ravel, (self.tau, self.edf.sum(-1) + 1, self.smoothing, self.converged))
        for tau, edf, smoothing, converged in zip(*columns, strict=True):
            lines.append(f"{tau:8.4g} {edf:8.1f} {smoothing:11.4g} {converged!s:>10}")
        return "\n".join(lines)


def _silent(rows: Rows, count: int) -> Rows:
    shape = count, rows.value.shape[1]
    return Rows(None if rows.index is None else np.zeros(shape, np.int32), np.zeros(shape))


def _times(design: Design, theta: AnyArray) -> AnyArray:
    if namespace(design, theta) is np:
        return np.stack([design.times(one) for one in theta])
    return jax.vmap(design.times)(Precision.of([theta, design.value]).cast(theta))


def _curves(
    request: Request, terms: Sequence[Term], design: Design, theta: AnyArray, count: int
) -> AnyArray:
    values = _times(design, theta)[:, :count]
    precision, known = Precision.of([values]), request.sound[:, None]
    for term in terms:
        known = known & ~term.missing()[None]
    y_scale = jax.tree.map(precision.cast, request.task.y_scale)
    return precision.xp.where(known, y_scale.undo(values), np.nan)


def conclude(request: Request, solution: Solution, method: Engine) -> AdditiveFit:
    """Put a solution in the caller's units and shapes."""
    task, sound = request.task, request.sound
    xp, structure = namespace(task, solution), task.structure

    def shaped(values: AnyArray) -> AnyArray:
        return xp.reshape(values, request.batch + values.shape[1:])

    fitted = _curves(request, structure.terms, task.problem.design, solution.theta, task.rows)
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
