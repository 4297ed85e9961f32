"""P-splines: a curve, a coefficient that varies along one, and a curve for each level."""

from dataclasses import replace
from typing import ClassVar, Self, override

import numpy as np
from numpy.typing import ArrayLike

from jqr.core.dispatch import FloatArray, is_traced, namespace
from jqr.io.documents import Document
from jqr.terms.base import Basis, Rows, Syntax, Term, check_size
from jqr.terms.margin import Curve, Margin
from jqr.terms.variables import Labels, Levels, Numbers, Variable, multiplier


def pspline(
    x: ArrayLike,
    *,
    k: int | None = None,
    degree: int = 3,
    order: int = 2,
    knots: ArrayLike | None = None,
    cyclic: ArrayLike | None = None,
    by: ArrayLike | None = None,
    levels: Levels | None = None,
    name: str = "pspline",
) -> Term:
    """A smooth effect of x, with mean zero over the rows. Past the data it goes on as a line.

    The effect is sum_j g_j B_j(x) for B-splines B_j, and its penalty is the sum of the squared
    differences of the coefficients g.

    Args:
        x: Numbers or dates, (rows,).
        k: The number of B-splines. By default it is 24, which an automatic fit may double. The
            knots are equally spaced over the range of x, unless an automatic fit moves them.
        degree: Their degree.
        order: That of the differences in the penalty.
        knots: All k + degree + 1 knots, with the `degree` outer ones on each side. It sets k.
        cyclic: The period of an effect that repeats; for dates, in days.
        by: Numbers, which multiply the curve; or labels, which each get a curve and a lambda.
            Either way it is (rows,), and the term includes the main effect of `by`.
        levels: The labels of `by`, or their number. Give this to treat numbers as labels.
        name: What summaries and plots call the term.

    Returns:
        A term with k coefficients and one penalty, or that many for each label of `by`.

    References:
        Eilers and Marx (1996), Flexible smoothing with B-splines and penalties, Statistical
        Science 11. Hastie and Tibshirani (1993), Varying-coefficient models, JRSS B 55.

    Example:
        >>> term = pspline([0, 1, 2], k=4, degree=1).settled(np.ones(3))
        >>> term.rows().value[1]
        array([0.5, 0.5])
    """
    numbers = Numbers.read(name, x)
    margin = Margin.read(numbers, k, degree, order, knots, cyclic)
    if by is None:
        return PSpline((numbers,), name, margin)
    if levels is None and (is_traced(by) or np.asarray(by).dtype.kind in "iuf"):
        return VaryingCoefficient((numbers, *multiplier(name, by)), name, margin)
    return FactorSmooth((numbers, Labels.read(f"by of {name}", by, levels)), name, margin)


class _SplineTerm(Term):
    """A term with a B-spline basis along its first variable."""

    margin: Margin

    @property
    @override
    def margins(self) -> tuple[Margin, ...]:
        return (self.margin,)

    @override
    def with_margins(self, margins: tuple[Margin, ...]) -> Self:
        return replace(self, margin=margins[0])

    @override
    def curve(self, weight: FloatArray) -> Curve:
        x, *by = self.numbers
        curve = Curve(replace(x, name="", dated=False), self.margin, by[0].filled() if by else None)
        if not self.factors:
            return curve
        return replace(curve, level=self.factors[0].filled(), levels=len(self.factors[0].labels))

    @override
    def adaptable(self, weight: FloatArray, most_functions: int) -> Self:
        most = most_functions // self.curve(weight).levels
        return self.with_margins((self.margin.adaptable(weight, most),))

    def _with_constant(self, splines: Rows, weight: FloatArray) -> Basis:
        """The basis of one curve that keeps its constant. Its other columns are centred."""
        values, vectors = self.margin.spectrum(self.numbers[0])
        columns = vectors[:, :1], splines.centred(vectors[:, 1:], weight)
        return Basis(values[None], namespace(splines, weight).hstack(columns))

    @override
    def options_to_document(self) -> Document:
        return {"margins": [self.margin.to_document()]}

    @classmethod
    @override
    def from_document(cls, variables: tuple[Variable, ...], name: str, document: Document) -> Self:
        (margin,) = document["margins"]
        return cls(variables, name, Margin.from_document(margin))


class PSpline(_SplineTerm):
    """f(x), with mean zero."""

    syntax: ClassVar = Syntax(
        "s", pspline, ("numbers",), "either", ("k", "degree", "order", "cyclic", "knots")
    )

    @override
    def rows(self) -> Rows:
        return Rows(*self.margin.evaluate(self.numbers[0]))

    @override
    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        values, vectors = self.margin.spectrum(self.numbers[0])
        return Basis(values[None, 1:], rows.centred(vectors[:, 1:], weight))


class VaryingCoefficient(_SplineTerm):
    """u f(x). The constant part of f is the main effect of u."""

    @property
    @override
    def multipliers(self) -> int:
        return 1

    @override
    def rows(self) -> Rows:
        x, by = self.numbers
        function, value = self.margin.evaluate(x)
        return Rows(function, value * by.filled()[:, None])

    @override
    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        return self._with_constant(Rows(*self.margin.evaluate(self.numbers[0])), weight)


class FactorSmooth(_SplineTerm):
    """A curve for each level of a factor, each with its own penalty and constant."""

    @override
    def rows(self) -> Rows:
        function, value = self.margin.evaluate(self.numbers[0])
        return Rows(function + self.margin.size * self.factors[0].filled()[:, None], value)

    @override
    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        assert rows.index is not None
        count = len(self.factors[0].labels)
        check_size(self.name, count * self.margin.size)
        curve = self._with_constant(Rows(rows.index % self.margin.size, rows.value), weight)
        transform = namespace(rows, weight).kron(np.eye(count), curve.transform)
        # The intercept stands for the first level's constant.
        return Basis(np.kron(np.eye(count), curve.diagonals)[:, 1:], transform[:, 1:])
