"""A term from the caller's own design matrix and penalty."""

from dataclasses import replace
from typing import Protocol, Self, override, runtime_checkable

import jax
import numpy as np
from numpy.typing import ArrayLike

from jqr.core import checks
from jqr.core.dispatch import FloatArray, is_traced
from jqr.io import documents
from jqr.io.documents import Document
from jqr.terms.base import Basis, Covariates, Rows, Term
from jqr.terms.penalties import symmetric_spectrum
from jqr.terms.variables import Numbers, Variable


@runtime_checkable
class SparseMatrix(Protocol):
    """A matrix or array of `scipy.sparse`."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def toarray(self) -> np.ndarray: ...

    def nonzero(self) -> tuple[np.ndarray, np.ndarray]: ...


def _dense[T](matrix: T | SparseMatrix) -> T | np.ndarray:
    return matrix.toarray() if isinstance(matrix, SparseMatrix) else matrix


def custom(
    design: ArrayLike | SparseMatrix, penalty: ArrayLike | SparseMatrix, *, name: str = "custom"
) -> Term:
    """The effect `design @ g`, penalised by lambda g' `penalty` g. It is not centred.

    Args:
        design: (rows, columns), dense or sparse. To predict, pass that of the new rows.
        penalty: A symmetric, positive semi-definite matrix, (columns, columns). It is not traced.
        name: What summaries and plots call the term.

    Returns:
        A term with a coefficient for each column, and one penalty.

    References:
        Wood (2017), Generalized Additive Models: An Introduction with R, 2nd edition, chapter 5.

    Example:
        >>> ridge = custom([[1, 0], [1, 1], [0, 2]], np.eye(2))
        >>> ridge.basis(ridge.rows(), np.ones(3)).diagonals
        array([[1., 1.]])
    """
    columns = Numbers.read(name, _dense(design), matrix=True, scaled=False)
    size = columns.values.shape[1]
    matrix = checks.require("penalty", _dense(penalty), np.isfinite, "finite")
    if is_traced(matrix) or matrix.shape != (size, size):
        raise ValueError(f"penalty must be a concrete {size} by {size} matrix for this design.")
    rounding = size * float(np.finfo(np.result_type(matrix.dtype, np.float32)).eps)
    matrix = np.asarray(matrix, np.float64)
    values, vectors = symmetric_spectrum(matrix, rounding)
    if values[0] < 0 or abs(matrix - matrix.T).max() > rounding * values[-1] or not values[-1]:
        raise ValueError("penalty must be symmetric, positive semi-definite and not all zero.")
    return CustomTerm((columns,), name, tuple(values), vectors)


class CustomTerm(Term):
    """Z g, fitted in the eigenvectors of its penalty."""

    eigenvalues: tuple[float, ...] = jax.tree.static()
    eigenvectors: FloatArray

    @override
    def at(self, new: Covariates | SparseMatrix) -> Self:
        return super().at(_dense(new))

    @override
    def rows(self) -> Rows:
        return Rows(None, self.numbers[0].filled())

    @override
    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        return Basis(np.array([self.eigenvalues]), self.eigenvectors)

    @override
    def grid(self) -> tuple[Self, list[np.ndarray]]:
        """Each column by itself, so that the effects are the coefficients."""
        columns = replace(self.numbers[0], values=np.eye(len(self.eigenvalues)))
        return replace(self, variables=(columns,)), [np.arange(len(self.eigenvalues))]

    @override
    def options_to_document(self) -> Document:
        return {"eigenvalues": np.array(self.eigenvalues), "eigenvectors": self.eigenvectors}

    @classmethod
    @override
    def from_document(cls, variables: tuple[Variable, ...], name: str, document: Document) -> Self:
        size = variables[0].filled().shape[1]
        values = tuple(documents.array(document, "eigenvalues", size))
        return cls(variables, name, values, documents.array(document, "eigenvectors", size, size))
