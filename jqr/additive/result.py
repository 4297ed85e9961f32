"""The result of an additive fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jqr import checks, crossing
from jqr.additive import bands
from jqr.additive.assembly import part
from jqr.additive.design import Design
from jqr.additive.engine import Engine, Solution, Task
from jqr.additive.interior import Certificate
from jqr.additive.normal import Blocks
from jqr.additive.task import Request, padded_length
from jqr.precision import AnyArray, Precision, constant, each, is_traced, matmul, namespace, static
from jqr.terms.base import Rows, Term
from jqr.terms.variables import Labels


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
    levels: AnyArray  # `tau` as it was given.
    task: Task
    solution: Solution
    method: Engine = static()

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.task.structure.terms

    @property
    def certificate(self) -> Certificate | None:
        """The proof of optimality if these are exact quantile fits, and otherwise None."""
        if not isinstance(self.solution.details, Certificate):
            return None
        multipliers, gap = self.solution.details
        return Certificate(self.batched(multipliers[:, : self.task.rows]), self.batched(gap))

    def batched(self, values: AnyArray) -> AnyArray:
        """An array over the members, in the batch shape."""
        return values.reshape(self.tau.shape + values.shape[1:])

    def predict(self, new: Sequence[Any] | None = None, *, rearrange: bool = True) -> AnyArray:
        """The fit at new covariates, by default at the rows.

        `new` has an entry for each term: an array, or a tuple for a term with two covariates.
        Levels are sorted so that they do not cross, unless `rearrange` is false.
        """
        curves = self.fitted if new is None else self.predict_terms(self.terms_at(new))
        return self.uncrossed(curves) if rearrange else curves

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
        terms = self.terms if new is None else self.terms_at(new)
        curves = self.uncrossed(self.predict_terms(terms))
        half = self._half_widths(*self._design(terms), None, coverage, simultaneous, cluster)
        half = half[..., : curves.shape[-1]]
        return curves - half, curves + half

    def effect(
        self,
        place: int,
        term: Term,
        *,
        coverage: float | None = 0.95,
        simultaneous: bool = False,
        cluster: Any = None,
    ) -> tuple[AnyArray, AnyArray | None]:
        """One term's part of the fit at its covariates, and the half-widths of limits about it.

        `term` is `terms[place]`, or that on other covariates, from its `at` or `grid`.
        """
        structure, (xp, dtype) = self.task.structure, self.task.precision
        own = term.rows()
        count = len(own.value)
        silent = [
            Rows(
                *(
                    None if v is None else xp.zeros((count, v.shape[1]), v.dtype)
                    for v in other.rows()
                )
            )
            for other in (other.first_row() for other in self.terms)
        ]
        silent[place] = own
        design = structure.design(
            silent, self.task.precision, padded_length(count, self.task.precision), 0
        )
        centre = xp.zeros(structure.shape.size, dtype)
        if structure.centres[place] is not None:
            free = structure.places[place].free
            centre = xp.pad(structure.centres[place], (free.start, len(centre) - free.stop)).astype(
                dtype
            )
        values = (
            _times(design, self.solution.theta)[:, :count]
            - matmul(self.solution.theta, centre)[:, None]
        )
        values = self.batched(
            xp.where(
                term.missing()[None],
                np.nan,
                values * self.task.precision.cast(self.task.y_scale.unit),
            )
        )
        if coverage is None:
            return values, None
        return values, self._half_widths(design, count, centre, coverage, simultaneous, cluster)[
            ..., :count
        ]

    def uncrossed(self, curves: AnyArray) -> AnyArray:
        return crossing.rearrange(curves, self.levels, self.tau.shape)

    def terms_at(self, new: Sequence[Any]) -> list[Term]:
        if not isinstance(new, list | tuple) or len(new) != len(self.terms):
            raise ValueError(
                f"Pass a list with the covariates of each of the {len(self.terms)} terms."
            )
        return [term.at(values) for term, values in zip(self.terms, new, strict=True)]

    def predict_terms(self, terms: Sequence[Term]) -> AnyArray:
        design, count = self._design(terms)
        theta = design.value.dtype.type(1) * self.solution.theta
        return self.batched(_curves(self.task, terms, design, theta, count, self.fitted_members()))

    def fitted_members(self) -> AnyArray:
        return ~namespace(self.coefficients).isnan(self.coefficients[..., 0]).ravel()

    def _design(self, terms: Sequence[Term]) -> tuple[Design, int]:
        if terms is self.terms:
            return self.task.problem.design, self.task.rows
        counts = {len(term.missing()) for term in terms} or {1}
        if len(counts) > 1:
            raise ValueError("The new covariates must all have the same number of rows.")
        (count,) = counts
        precision = Precision.of([self.task.problem.y], [terms])
        rows = [term.rows() for term in terms]
        return self.task.structure.design(rows, precision, padded_length(count, precision)), count

    def _covariance(self, cluster: Any) -> Blocks:
        codes = None if cluster is None else _cluster_codes(self.task, cluster)
        key = None if codes is None or is_traced(codes) else np.asarray(codes).tobytes()
        kept = vars(self).setdefault("_covariances", {})  # It can take as long as the fit did.
        if is_traced(codes) or key not in kept:
            found = self.method.covariance(*constant((self.task, self.solution)), codes)
            if is_traced(found):
                return found
            kept[key] = found
        return kept[key]

    def _half_widths(
        self,
        design: Design,
        count: int,
        centre: AnyArray | None,
        coverage: Any,
        simultaneous: bool,
        cluster: Any,
    ) -> AnyArray:
        cast = Precision.of([design.value], [coverage]).cast
        centre = np.zeros(design.shape.size) if centre is None else centre
        shared = constant((design, cast(centre), cast(checks.coverage(coverage))))
        half = each(
            bands.half_widths, shared, self._covariance(cluster), simultaneous=bool(simultaneous)
        )
        return self.batched(half * cast(self.task.y_scale.unit))

    def __repr__(self) -> str:
        kind = f"Additive {self.task.loss} fit"
        if not isinstance(self.fitted, np.ndarray | jax.Array) or is_traced(self):
            return f"<{kind}>"
        names = ", ".join(term.name for term in self.terms) or "a constant"
        lines = [f"{kind} of {checks.count(self.task.rows, 'row')} on {names}"]
        lines.append(f"{'tau':>8} {'edf':>8} {'smoothing':>11} {'converged':>10}")
        columns = map(np.ravel, (self.tau, self.edf.sum(-1) + 1, self.smoothing, self.converged))
        lines += [
            f"{a:8.4g} {b:8.1f} {c:11.4g} {d!s:>10}" for a, b, c, d in zip(*columns, strict=True)
        ]
        return "\n".join(lines)


def _cluster_codes(task: Task, cluster: Any) -> AnyArray:
    codes = cluster if is_traced(cluster) else Labels.read("cluster", cluster).codes
    weight = task.problem.weight
    if codes.shape != (task.rows,):
        raise ValueError(f"cluster must have a label for each of the fit's {task.rows:,} rows.")
    if not is_traced(codes, weight):
        used = codes[np.asarray(weight)[: task.rows] > 0]
        if (used < 0).any() or (used == used[0]).all():
            raise ValueError("cluster must label every row of the fit, with at least two labels.")
    return namespace(codes).pad(codes, (0, len(weight) - task.rows), constant_values=-1)


def _times(design: Design, theta: AnyArray) -> AnyArray:
    if namespace(design, theta) is np:
        return np.stack([design.times(one) for one in theta])
    return jax.vmap(jax.tree.map(jax.numpy.asarray, design).times)(theta)


def _curves(
    task: Task, terms: Sequence[Term], design: Design, theta: AnyArray, count: int, sound: AnyArray
) -> AnyArray:
    values = _times(design, theta)[:, :count]
    precision = Precision.of([values])
    known = sound[:, None]
    for term in terms:
        known = known & ~term.missing()[None]
    return precision.xp.where(
        known, jax.tree.map(precision.cast, task.y_scale).undo(values), np.nan
    )


def conclude(request: Request, solution: Solution, method: Engine) -> AdditiveFit:
    """Put a solution in the caller's units and shapes."""
    task, levels, batch, sound = request
    xp, structure = task.precision.xp, task.structure
    fitted = _curves(task, structure.terms, task.problem.design, solution.theta, task.rows, sound)
    coefficients = xp.concatenate(task.published(solution.theta), -1)
    edf = [
        solution.freedom[:, part(place.free)].sum(1, keepdims=True) for place in structure.places
    ]
    lambdas = solution.lambdas if task.lambdas is None else task.lambdas
    arrays = [
        fitted,
        xp.where(sound[:, None], coefficients, np.nan),
        lambdas * task.lambda_unit,
        xp.concatenate([solution.freedom[:, :0], *edf], 1),
        solution.converged & sound,
        task.tau,
        solution.width * task.precision.cast(task.y_scale.unit),
    ]
    shaped = (values.reshape(batch + values.shape[1:]) for values in arrays)
    return AdditiveFit(*shaped, levels, task, solution, method)  # type: ignore[call-arg]
