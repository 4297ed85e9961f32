"""A fit at rows other than its own: new covariates, or the grid of one term."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jqr.additive.engine import Task
from jqr.additive.task import Request
from jqr.core.dispatch import FloatArray, Precision, namespace
from jqr.linalg.design import Design
from jqr.terms.base import Rows, Term

_CHUNK = 8192  # NumPy rows at a time, whose work then reuses its memory.


class NewRows(NamedTuple):
    terms: Sequence[Term]
    missing: FloatArray  # Whether each row lacks a covariate.
    precision: Precision

    @staticmethod
    def read(task: Task, new: Sequence[Any]) -> "NewRows":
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
        rows = [term.rows() for term in self.terms]
        return task.structure.design(rows, self.precision, len(self.missing))

    def chunks(self) -> list["NewRows"]:
        if self.precision.xp is not np or len(self.missing) <= _CHUNK:
            return [self]
        cuts = (slice(start, start + _CHUNK) for start in range(0, len(self.missing), _CHUNK))
        return [
            NewRows([term.cut(own) for term in self.terms], self.missing[own], self.precision)
            for own in cuts
        ]


def times(design: Design, theta: FloatArray) -> FloatArray:
    """Z theta for each member."""
    if namespace(design, theta) is np:
        return np.array([design.times(one) for one in theta])
    return jax.vmap(design.times)(Precision.of([theta, design.value]).cast(theta))


def curves(request: Request, design: Design, missing: FloatArray, theta: FloatArray) -> FloatArray:
    """In the caller's units, as (members, rows). The design may be padded."""
    values = times(design, theta)[:, : len(missing)]
    precision = Precision.of([values])
    y_scale = jax.tree.map(precision.cast, request.task.y_scale)
    return precision.xp.where(request.sound[:, None] & ~missing[None], y_scale.undo(values), np.nan)


def grid_design(task: Task, place: int) -> tuple[list[np.ndarray], Design, FloatArray | None]:
    """A term's grid, a design with that term alone, and the row from which it is measured."""
    structure, precision = task.structure, task.precision
    term, grid = structure.terms[place].grid()
    rows = [_silent(other.cut(slice(1)).rows(), len(grid[0])) for other in structure.terms]
    rows[place] = term.rows()
    design = structure.design(rows, precision, len(grid[0]))
    but_intercept = precision.cast(np.arange(len(design.dense)) > 0)[:, None]
    centre, own = structure.centres[place], structure.places[place].free
    if centre is not None:
        centre = precision.cast(np.pad(centre, (own.start, structure.shape.size - own.stop)))
    return grid, replace(design, dense=design.dense * but_intercept), centre


def _silent(rows: Rows, count: int) -> Rows:
    shape = count, rows.value.shape[1]
    return Rows(None if rows.index is None else np.zeros(shape, np.int32), np.zeros(shape))
