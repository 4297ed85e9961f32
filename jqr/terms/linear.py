"""Linear effects, which have no penalty."""

from dataclasses import replace
from typing import ClassVar, Self, override

import numpy as np
from numpy.typing import ArrayLike

from jqr.core.arrays import matmul
from jqr.core.dispatch import FloatArray, namespace
from jqr.io import documents
from jqr.io.documents import Document
from jqr.terms.base import Rows, Term, check_size
from jqr.terms.margin import Curve, Margin
from jqr.terms.variables import Numbers, Variable


def linear(x: ArrayLike, *, name: str = "linear") -> Term:
    """Linear effects of a vector, or of each column of a matrix.

    Args:
        x: Numbers or dates, (rows,) or (rows, columns). Dates count in days.
        name: What summaries and plots call the term.

    Returns:
        A term with a slope for each column, and no penalty.

    References:
        Koenker and Bassett (1978), Regression quantiles, Econometrica 46.

    Example:
        >>> from jqr import additive_quantile
        >>> fit = additive_quantile([linear([0, 1, 2, 3, 4])], [1, 3, 99, 7, 9], 0.5)
        >>> fit.coefficients.round(9)
        array([1., 2.])
    """
    columns = Numbers.read(name, x, matrix=True)
    return LinearEffect((columns,), name, np.zeros(columns.values.shape[1]))


class LinearEffect(Term):
    """(x - mean)'b. The columns are centred in the fit, and reported as if they were not."""

    mean: FloatArray  # Of each column in standard units, once the term is settled.

    parametric: ClassVar = True
    reports_slopes: ClassVar = True

    @override
    def settled(self, weight: FloatArray) -> Self:
        x = self.numbers[0].filled()
        # Measured from a row that has weight, a constant column is exactly zero.
        origin = namespace(x, weight).asarray(x)[weight.argmax()]
        return replace(self, mean=origin + Rows(None, x - origin[None]).mean(weight, len(origin)))

    @override
    def rows(self) -> Rows:
        return Rows(None, self.numbers[0].filled() - self.mean[None])

    @override
    def curve(self, weight: FloatArray) -> Curve | None:
        """Under tracing the search for serial errors would be compiled again for every slope."""
        (x,) = self.numbers
        if x.values.shape[1] > 1 or namespace(weight) is not np:
            return None
        column = x.with_values(x.values[:, 0]).settled(weight)
        return Curve(column, Margin.read(column, None, 3, 2, None, None))

    @override
    def published(self, coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
        scale = self.numbers[0].scale
        slopes = coefficients / scale.unit.reshape((1,) * (coefficients.ndim - 1) + (-1,))
        return slopes, -matmul(slopes, scale.undo(self.mean))

    @override
    def grid(self) -> tuple[Self, list[np.ndarray]]:
        """One unit of each column, so that the effects are the slopes."""
        (x,) = self.numbers
        steps = replace(x, values=np.diag(1 / np.asarray(x.scale.unit)))
        return replace(self, variables=(steps,), mean=0 * self.mean), [np.arange(len(self.mean))]

    @override
    def options_to_document(self) -> Document:
        return {"mean": self.mean}

    @classmethod
    @override
    def from_document(cls, variables: tuple[Variable, ...], name: str, document: Document) -> Self:
        size = variables[0].filled().shape[1]
        check_size(name, size)
        return cls(variables, name, documents.array(document, "mean", size))
