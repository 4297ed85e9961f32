"""What an engine is given: the caller's terms, response and options, in standard units."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from numpy.typing import ArrayLike

from jqr.additive.assembly import Structure, assemble
from jqr.additive.pooled.fitting import fit_pooled
from jqr.additive.pooled.model import DepartureChoices, PooledModel
from jqr.additive.pooled.roles import Roles
from jqr.additive.problem import Problem
from jqr.core import checks, text
from jqr.core.alignment import aligned, index_of
from jqr.core.arguments import read_response, read_smoothing
from jqr.core.arrays import constant
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, Precision, is_traced, namespace
from jqr.core.losses import Loss
from jqr.core.scaling import Scale
from jqr.terms.base import Term
from jqr.terms.margin import Margin
from jqr.terms.variables import Labels

# Under tracing a spline that may grow has its largest size at once, and the cost of that. So the
# splines share this many functions, and each has at most one for this many rows.
_TRACED_FUNCTIONS, _ROWS_FOR_FUNCTION = 192, 8

type Terms = Term | Sequence[Term]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Task:
    """The data, and a flat batch of fits to make to them.

    Attributes:
        structure: The terms, and where each lies among the coordinates.
        problem: The design, penalties, response and weights.
        y_scale: How the response was standardised.
        weight_unit: The mean of the caller's positive weights.
        tau: (fits,). The level of each fit.
        lambdas: (fits, penalties), or None if they are to be chosen.
        width: (fits,). The smoothing of a quantile loss, or None if it was not given.
        valid: (fits,). Whether each fit's options are in range, as traced ones need not be. One
            that is not valid is made with harmless stand-ins, and reported as NaN.
        given_tau: The levels in the shape that the caller gave them.
        cluster: Each row's cluster from 0, padded as the rows are, if the fit was given any.
        pooled: The model of location and scale, if the fits rest on one.
        departures: How each level may depart from that model, if it is not to be chosen.
        loss: The loss to minimise.
        rows: The number of the caller's rows, before padding.
        batch: The shape that the options broadcast to. Its size is the number of fits.
    """

    structure: Structure
    problem: Problem
    y_scale: Scale
    weight_unit: FloatArray
    tau: FloatArray
    lambdas: FloatArray | None
    width: FloatArray | None
    valid: BoolArray
    given_tau: FloatArray
    cluster: IntArray | None
    pooled: PooledModel | None
    departures: DepartureChoices | None
    loss: Loss = jax.tree.static()
    rows: int = jax.tree.static()
    batch: tuple[int, ...] = jax.tree.static()

    @property
    def precision(self) -> Precision:
        return Precision(namespace(self.problem), self.problem.y.dtype)

    @property
    def y_unit(self) -> FloatArray:
        """One standard unit of y, in the caller's units."""
        return self.precision.cast(self.y_scale.unit)

    @property
    def lambda_unit(self) -> FloatArray:
        """One standard unit of a lambda, in the caller's units."""
        return self.precision.cast(self.weight_unit / self.y_scale.unit ** (2 - self.loss.power))

    def batched(self, values: FloatArray) -> FloatArray:
        """Reshape the first axis, which runs over the fits, to the batch shape."""
        return values.reshape(self.batch + values.shape[1:])

    def response(self) -> tuple[np.ndarray, np.ndarray]:
        """y in the caller's units, and the relative weights, which are 0 for dropped rows."""
        y, weight = self.problem.y[: self.rows], self.problem.weight[: self.rows]
        return np.asarray(self.y_scale.undo(np.asarray(y))), np.asarray(weight)

    def coefficients_by_term(self, theta: FloatArray) -> list[FloatArray]:
        """The intercept, then each term's coefficients, in the caller's units."""
        intercept, *others = self.structure.coefficients_by_term(theta * self.y_unit)
        return [intercept + self.precision.cast(self.y_scale.shift), *others]

    def coefficients(self, theta: FloatArray) -> FloatArray:
        """All those coefficients, joined on the last axis."""
        return namespace(self, theta).concatenate(self.coefficients_by_term(theta), -1)

    def with_batch(
        self, tau: FloatArray, lambdas: ArrayLike | None = None, smoothing: ArrayLike | None = None
    ) -> "Task":
        """The same data with another batch of fits, from options in the caller's units."""
        xp, cast = self.precision.xp, self.precision.cast
        penalties, given_tau = len(self.problem.penalty.diagonals), cast(tau)
        given_lambdas = _read_lambdas(lambdas, penalties, self.precision)
        given_width = read_smoothing(self.loss, smoothing)
        batch = _batch_shape(given_tau, given_lambdas, given_width)
        tau = xp.broadcast_to(given_tau, batch).ravel()
        valid = (tau > 0) & (tau < 1) & self.valid.any()
        standard = width = None
        if given_lambdas is not None:
            standard = xp.broadcast_to(given_lambdas / self.lambda_unit, (*batch, penalties))
            standard = standard.reshape(len(tau), penalties)
            valid &= ((standard >= 0) & (standard < np.inf)).all(1)
        if given_width is not None and not is_traced(given_width) and not np.any(given_width):
            width = np.zeros(len(tau), self.precision.dtype)  # It stays known under tracing.
        elif given_width is not None:
            width = xp.broadcast_to(cast(given_width) / self.y_unit, batch).ravel()
            valid &= (width >= 0) & (width < np.inf)
            width = xp.where(valid, width, 1)
        return replace(
            self,
            tau=xp.where(valid, tau, 0.5),
            lambdas=None if standard is None else xp.where(valid[:, None], standard, 1),
            width=width,
            valid=valid,
            given_tau=given_tau,
            batch=batch,
        )

    @property
    def is_automatic(self) -> bool:
        """Whether the model has penalties, and the caller left all its smoothing to be chosen."""
        return self.lambdas is None and self.width is None

    def scaled_problem(self) -> Problem:
        """The problem, with any atoms spread out and each row over its relative scale."""
        if self.pooled is None:
            return self.problem
        relative = self.pooled.scale / self.pooled.typical_scale(self.problem)
        return self.pooled.latent(self.problem).standardised(relative)

    def with_margins(self, margins: Sequence[tuple[Margin, ...]]) -> "Task":
        """The task with other spline bases, given for each term."""
        terms = self.structure.terms
        if all(
            new is old
            for own, term in zip(margins, terms, strict=True)
            for new, old in zip(own, term.margins, strict=True)
        ):
            return self
        terms = tuple(term.with_margins(own) for term, own in zip(terms, margins, strict=True))
        structure, problem = self.problem.with_terms(self.structure, terms)
        return replace(self, structure=structure, problem=problem)

    def adaptable(self) -> "Task":
        """With bases from which an automatic fit can choose."""
        terms, weight = self.structure.terms, self.problem.weight[: self.rows]
        splines = sum(len(term.margins) == 1 for term in terms)
        most = min(_TRACED_FUNCTIONS // max(splines, 1), self.rows // _ROWS_FOR_FUNCTION)
        return self.with_margins([term.adaptable(weight, most).margins for term in terms])

    def with_pooled(self, *, adapts: bool, roles: Roles | None = None) -> "Task":
        """With the pooled model, and if it `adapts` with the bases that it chose.

        All of it is constant under differentiation.
        """
        fixed = constant(self).adaptable() if adapts else constant(self)
        terms, model = fit_pooled(
            fixed.structure, fixed.problem, self.cluster, loss=self.loss, adapts=adapts, roles=roles
        )
        task = self.with_margins([term.margins for term in terms]) if adapts else self
        return replace(task, pooled=model)

    def cluster_codes(self, cluster: ArrayLike, name: str, index: object = None) -> IntArray:
        """The rows' clusters numbered from 0, and padded. A Series is matched to the `index`."""
        cluster = aligned(name, cluster, index)
        traced = isinstance(cluster, jax.Array) and is_traced(cluster)
        codes = jax.numpy.asarray(cluster) if traced else Labels.read(name, cluster).codes
        weight = self.problem.weight
        if codes.shape != (self.rows,):
            raise ValueError(f"{name} must have a label for each of the fit's {self.rows:,} rows.")
        if not is_traced(codes, weight):
            used = codes[np.asarray(weight)[: self.rows] > 0]
            if (used < 0).any() or (used == used[0]).all():
                raise ValueError(
                    f"{name} must label every row of the fit, with at least two labels."
                )
            # Without the last label, a cluster that has no weight cannot add to the count.
            codes = np.searchsorted(np.unique(used)[:-1], codes).astype(np.int32)
        return namespace(codes).pad(codes, (0, len(weight) - self.rows))


def read_terms(name: str, terms: Terms) -> tuple[Term, ...]:
    """Check the argument of this `name`."""
    terms = (terms,) if isinstance(terms, Term) else terms
    if not isinstance(terms, Sequence) or not all(isinstance(term, Term) for term in terms):
        raise ValueError(f"{name} must be a list from jqr.terms, such as [jqr.terms.pspline(x)].")
    return tuple(terms)


def _read_lambdas(
    lambdas: ArrayLike | None, penalties: int, precision: Precision
) -> FloatArray | None:
    """The lambdas, if there are none left to choose."""
    if lambdas is None and penalties:
        return None
    lambdas = precision.cast(checks.non_negative("lambdas", () if lambdas is None else lambdas))
    if lambdas.shape[-1:] not in ((), (penalties,)):
        raise ValueError(
            f"The last axis of lambdas must have a value for each of the model's {penalties} "
            f"penalties, in the order of the terms, but its shape is {lambdas.shape}."
        )
    return lambdas


def _batch_shape(
    tau: FloatArray, lambdas: FloatArray | None, smoothing: FloatArray | None
) -> tuple[int, ...]:
    batch = checks.common_shape(
        tau=tau,
        lambdas=np.zeros(() if lambdas is None else lambdas.shape[:-1]),
        smoothing=np.zeros(()) if smoothing is None else smoothing,
    )
    if not math.prod(batch):
        raise ValueError("tau must hold at least one level.")
    return batch


def read_task(
    loss: Loss,
    terms: Terms,
    y: ArrayLike,
    tau: ArrayLike,
    lambdas: ArrayLike | None = None,
    smoothing: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    cluster: ArrayLike | None = None,
) -> Task:
    """Check and standardise the arguments of `additive_quantile`, and assemble the model."""
    terms, tau = read_terms("terms", terms), checks.levels(tau)
    precision = Precision.of([y, *jax.tree.leaves(terms)], [weights, tau, lambdas, smoothing])
    index = index_of(y)
    names = text.unique_names(term.name for term in terms)
    missing = {name: term.missing() for name, term in zip(names, terms, strict=True)}
    y, y_scale, weight, used = read_response(y, weights, missing, precision)
    xp, has_rows = namespace(used, weight), used.any()
    # A constant unit keeps weights meaning counts at given lambdas, also under `grad`.
    weight_unit = constant(xp.where(has_rows, weight.sum() / xp.maximum(used.sum(), 1), 1))
    weight = weight / weight_unit
    structure, rows = assemble(terms, xp.where(has_rows, weight, 1))
    task = Task(
        structure=structure,
        problem=Problem.of(structure, rows, y, weight, precision),
        y_scale=y_scale,
        weight_unit=weight_unit,
        tau=tau,
        lambdas=None,
        width=None,
        valid=xp.asarray(has_rows),
        given_tau=tau,
        cluster=None,
        pooled=None,
        departures=None,
        loss=loss,
        rows=len(y),
        batch=(),
    )
    if cluster is not None:
        task = replace(task, cluster=task.cluster_codes(cluster, "cluster", index))
    return task.with_batch(tau, lambdas, smoothing)


def read_single_task(
    loss: Loss, terms: Terms, y: ArrayLike, tau: ArrayLike, weights: ArrayLike | None
) -> Task:
    """A task of one level, for an engine's `init` and `step`."""
    task = read_task(loss, terms, y, tau, weights=weights)
    if len(task.tau) > 1:
        raise ValueError("init and step are for one level; use jax.vmap for several.")
    return task
