"""Factors and their interactions, which have no penalty."""

import math
from collections.abc import Sequence
from typing import ClassVar, Self, override

import jax
import numpy as np
from numpy.typing import ArrayLike

from jqr.core import checks, text
from jqr.core.dispatch import FloatArray, IntArray, is_traced
from jqr.io.documents import Document
from jqr.terms.base import Basis, Rows, Term, check_size
from jqr.terms.variables import Labels, Levels, Variable, multiplier


def factor(
    level: ArrayLike,
    *,
    by: ArrayLike | None = None,
    levels: Levels | None = None,
    name: str = "factor",
) -> Term:
    """An effect for each level, or a slope on `by` for each.

    Without `by` these are treatment contrasts: the first coefficient is 0, and the others are
    differences from it. An unseen level is an error.

    Args:
        level: Each row's label, (rows,).
        by: Numbers that multiply the effect, (rows,).
        levels: The labels in order, or their number if they are 0, 1, 2 and so on. By default
            they are sorted.
        name: What summaries and plots call the term.

    Returns:
        A term with a coefficient for every level, and no penalty.

    References:
        Chambers and Hastie (1992), Statistical Models in S, chapter 2.

    Example:
        >>> factor(["low", "high", "low"], levels=["low", "high"]).rows().index.ravel().tolist()
        [0, 1, 0]
    """
    return interaction([Labels.read(name, level, levels)], [by is None], by, name)


def interaction(
    factors: Sequence[Labels], contrasts: Sequence[bool], by: ArrayLike | None, name: str
) -> Term:
    """An effect for each combination of levels, or a slope on `by` for each."""
    return FactorEffect((*factors, *multiplier(name, by)), name, tuple(contrasts))


class FactorEffect(Term):
    """An effect for each cell, or combination of levels. The last factor's level runs fastest."""

    # Whether each factor's first level is its reference.
    contrasts: tuple[bool, ...] = jax.tree.static()

    parametric: ClassVar = True

    @property
    @override
    def multipliers(self) -> int:
        return len(self.numbers)

    def _cells(self) -> IntArray:
        first, *others = self.factors
        cells = first.filled()
        for other in others:
            cells = cells * len(other.labels) + other.filled()
        return cells

    @override
    def rows(self) -> Rows:
        cells = self._cells()
        value = self.numbers[0].filled() if self.multipliers else np.ones(len(cells))
        return Rows(cells[:, None], value[:, None])

    @override
    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        sizes = [len(factor.labels) for factor in self.factors]
        check_size(self.name, math.prod(sizes))
        transform = np.ones((1, 1))
        for size, has_reference in zip(sizes, self.contrasts, strict=True):
            transform = np.kron(transform, np.eye(size)[:, int(has_reference) :])
        return Basis(np.zeros((0, transform.shape[1])), transform)

    @override
    def check_new(self, new: Self, weight: FloatArray) -> None:
        if len(self.factors) < 2 or is_traced(self, new, weight):
            return
        cells, asked = np.asarray(self._cells()), np.asarray(new._cells())
        known = np.isin(asked, cells[np.asarray(weight)[: len(cells)] > 0]) | new.missing()
        if not known.all():
            rows = text.count(int((~known).sum()), "row")
            checks.warn(
                f"The fit had no row with the levels of {self.name} that are in {rows} here. "
                "Predictions for those are not determined by the data."
            )

    @override
    def options_to_document(self) -> Document:
        return {"contrasts": list(self.contrasts)}

    @classmethod
    @override
    def from_document(cls, variables: tuple[Variable, ...], name: str, document: Document) -> Self:
        return cls(variables, name, tuple(map(bool, document["contrasts"])))
