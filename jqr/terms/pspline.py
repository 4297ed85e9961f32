"""P-splines, and coefficients that vary along one."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jqr.core.dispatch import FloatArray, is_traced, namespace
from jqr.io.model_file import storable
from jqr.terms.base import Basis, Rows, Term, check_size
from jqr.terms.bsplines import Margin, centred
from jqr.terms.variables import Labels, Numbers


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PSpline(Term):
    margin: Margin

    def rows(self) -> Rows:
        return self.margin.rows(self.variables[0])

    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        values, vectors = self.margin.spectrum(self.variables[0])
        return Basis(values[None, 1:], centred(vectors[:, 1:], rows, weight))


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Varying(Term):
    """u f(x). The constant part of f is u's main effect."""

    margin: Margin

    def rows(self) -> Rows:
        x, by = self.variables
        index, value = self.margin.rows(x)
        return Rows(index, value * by.filled()[:, None])

    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        values, vectors = self.margin.spectrum(self.variables[0])
        unmultiplied = self.margin.rows(self.variables[0])
        return Basis(values[None], _with_constant(vectors, unmultiplied, weight))

    @property
    def multipliers(self) -> int:
        return 1


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ByLevel(Term):
    """A curve for each level, each with its own penalty and constant."""

    margin: Margin

    def rows(self) -> Rows:
        x, level = self.variables
        index, value = self.margin.rows(x)
        return Rows(index + self.margin.size * level.filled()[:, None], value)

    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        values, vectors = self.margin.spectrum(self.variables[0])
        count = len(self.variables[1].labels)
        check_size(self.name, count * self.margin.size)
        xp, own = namespace(rows, weight), Rows(rows.index % self.margin.size, rows.value)
        transform = xp.kron(np.eye(count), _with_constant(vectors, own, weight))
        # The intercept stands for the first level's constant.
        return Basis(np.kron(np.eye(count), values)[:, 1:], transform[:, 1:])


def _with_constant(vectors: FloatArray, rows: Rows, weight: FloatArray) -> FloatArray:
    return namespace(rows, weight).hstack([vectors[:, :1], centred(vectors[:, 1:], rows, weight)])


def pspline(
    x: Any,
    *,
    k: int = 24,
    degree: int = 3,
    order: int = 2,
    knots: Any = None,
    cyclic: Any = None,
    by: Any = None,
    levels: Any = None,
    name: str = "pspline",
) -> Term:
    """A smooth effect of x, with mean zero over the rows. Past the data it goes on as a line.

    Args:
        k: The number of B-splines, on equal knots over the range of x.
        degree: Their degree.
        order: The penalty is the sum of squared differences of this order between coefficients.
        knots: All k + degree + 1 knots, with the `degree` outer ones on each side. It sets k.
        cyclic: The period of an effect that repeats; for dates, in days.
        by: Numbers, which multiply the curve; or labels, which each get a curve and a lambda.
            Either way the term includes the main effect of `by`.
        levels: The labels of `by`, or their number. Give this to treat numbers as labels.
    """
    numbers = Numbers.read(name, x)
    margin = Margin.read(numbers, k, degree, order, knots, cyclic)
    if by is None:
        return PSpline((numbers,), name, margin)
    if levels is None and (is_traced(by) or np.asarray(by).dtype.kind in "iuf"):
        return Varying((numbers, Numbers.read(f"by of {name}", by, scaled=False)), name, margin)
    return ByLevel((numbers, Labels.read(f"by of {name}", by, levels)), name, margin)
