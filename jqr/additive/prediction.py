"""A solution's curves: at the rows of the fit, at new covariates, or on the grid of one term."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jqr.additive.marginal import has_unseen, marginal_shifts
from jqr.additive.pooled.model import PooledModel
from jqr.additive.task import Task
from jqr.core.arrays import concatenated
from jqr.core.dispatch import BoolArray, FloatArray, Precision, namespace
from jqr.linalg.design import Design
from jqr.terms.base import Covariates, Rows, Term

_CHUNK = 8192  # NumPy rows at a time: few enough that each chunk reuses the memory of the last.


class NewRows(NamedTuple):
    """A model's terms at new covariates."""

    terms: Sequence[Term]
    missing: BoolArray  # Whether each row lacks a covariate.
    precision: Precision
    known_design: Design | None = None

    @staticmethod
    def read(task: Task, new: Sequence[Covariates] | None, *, marginal: bool = False) -> "NewRows":
        """By default the task's own rows. With `marginal`, no random effect counts as seen."""
        rows = NewRows._own(task) if new is None else NewRows._new(task, new)
        if not marginal:
            return rows
        return rows._replace(terms=[term.marginal() for term in rows.terms], known_design=None)

    @staticmethod
    def _own(task: Task) -> "NewRows":
        terms = task.structure.terms
        flags = [np.zeros(task.rows, bool), *(term.missing() for term in terms)]
        missing = namespace(task).asarray(flags).any(0)
        return NewRows(terms, missing, task.precision, task.problem.design)

    @staticmethod
    def _new(task: Task, new: Sequence[Covariates]) -> "NewRows":
        fitted = task.structure.terms
        if not isinstance(new, list | tuple) or len(new) != len(fitted):
            raise ValueError(f"Pass a list with the covariates of each of the {len(fitted)} terms.")
        terms = [term.at(values) for term, values in zip(fitted, new, strict=True)]
        flags = [term.missing() for term in terms] or [np.zeros(1, bool)]
        if len(set(map(len, flags))) > 1:
            raise ValueError("The new covariates must all have the same number of rows.")
        for old, term in zip(fitted, terms, strict=True):
            old.check_new(term, task.problem.weight)
        precision = Precision.of([task.problem.y, *jax.tree.leaves(terms)])
        return NewRows(terms, precision.xp.asarray(flags).any(0), precision)

    def design(self, task: Task) -> Design:
        if self.known_design is not None:
            return self.known_design
        rows = [term.rows() for term in self.terms]
        return task.structure.design(rows, self.precision, len(self.missing))

    def chunks(self) -> list["NewRows"]:
        if (
            self.precision.xp is not np
            or len(self.missing) <= _CHUNK
            or self.known_design is not None
        ):
            return [self]
        cuts = (slice(start, start + _CHUNK) for start in range(0, len(self.missing), _CHUNK))
        return [
            NewRows([term.cut(rows) for term in self.terms], self.missing[rows], self.precision)
            for rows in cuts
        ]


def linear_predictors(design: Design, theta: FloatArray) -> FloatArray:
    """Z theta for each fit, of shape (fits, rows)."""
    if namespace(design, theta) is np:
        return np.array([design.times(one) for one in theta])
    return jax.vmap(design.times)(Precision.of([theta, design.value]).cast(theta))


class Predictions(NamedTuple):
    """Each fit at some rows, as (fits, rows) in the caller's units. NaN marks a missing covariate.

    Attributes:
        curves: The predictions.
        latent: The same before any is moved onto an atom of the response.
        marginal_shift: The part of those that allows for unseen random effects, if there are any.
    """

    curves: FloatArray
    latent: FloatArray
    marginal_shift: FloatArray | None

    @staticmethod
    def of(task: Task, theta: FloatArray, rows: NewRows) -> "Predictions":
        design, shift = rows.design(task), None
        values = linear_predictors(design, theta)[:, : len(rows.missing)]
        precision = Precision.of([values])
        if has_unseen(rows.terms):
            shift = marginal_shifts(task, theta, rows.terms, design)
            values, shift = values + shift, shift * task.y_unit
        values = jax.tree.map(precision.cast, task.y_scale).undo(values)
        latent = precision.xp.where(task.valid[:, None] & ~rows.missing[None], values, np.nan)
        return Predictions(on_atoms(task, task.pooled, latent), latent, shift)


def on_atoms(task: Task, model: PooledModel | None, values: FloatArray) -> FloatArray:
    """Values in the caller's units, with those in an atom's interval moved onto it."""
    if model is None or model.atoms is None:
        return values
    return model.atoms.in_units(task.y_scale).snapped(values)


def predict(task: Task, theta: FloatArray, rows: NewRows) -> FloatArray:
    """Each fit at the rows: (fits, rows)."""
    chunks = [rows] if has_unseen(rows.terms) else rows.chunks()
    return concatenated([Predictions.of(task, theta, one).curves for one in chunks], -1)


class TermGrid(NamedTuple):
    """The points at which a term's effect is shown. The effect is (design - centre) theta.

    Attributes:
        covariates: The values at the points of each covariate that varies.
        design: A row for each point, which is zero outside the term's columns.
        centre: (coordinates,). The term's mean row, if it is fitted without centring.
    """

    covariates: list[np.ndarray]
    design: Design
    centre: FloatArray | None

    @staticmethod
    def of(task: Task, place: int) -> "TermGrid":
        """The grid of term number `place`."""
        structure, precision = task.structure, task.precision
        term, covariates = structure.terms[place].grid()
        points = len(covariates[0])
        rows = [_zero_rows(other.cut(slice(1)).rows(), points) for other in structure.terms]
        rows[place] = term.rows()
        design = structure.design(rows, precision, points)
        but_intercept = precision.cast(np.arange(len(design.dense)) > 0)[:, None]
        centre, own = structure.centres[place], structure.places[place].coordinates
        if centre is not None:
            centre = precision.cast(np.pad(centre, (own.start, structure.shape.size - own.stop)))
        return TermGrid(covariates, replace(design, dense=design.dense * but_intercept), centre)


def _zero_rows(like: Rows, count: int) -> Rows:
    shape = count, like.value.shape[1]
    return Rows(None if like.index is None else np.zeros(shape, np.int32), np.zeros(shape))
