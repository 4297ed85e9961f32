"""A term from the caller's own design matrix and penalty."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from jqr.core import checks
from jqr.core.dispatch import FloatArray, is_traced
from jqr.io.model_file import storable
from jqr.terms.base import Basis, Rows, Term
from jqr.terms.variables import Numbers


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Custom(Term):
    values: tuple[float, ...] = jax.tree.static()  # The penalty's eigenvalues,
    vectors: FloatArray = None  # and its eigenvectors.

    def at(self, new: Any) -> Self:
        return super().at(_dense(new))

    def rows(self) -> Rows:
        return Rows(None, self.variables[0].filled())

    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        return Basis(np.array([self.values]), self.vectors)

    def grid(self) -> tuple[Self, list[np.ndarray]]:
        """Each column by itself, so that the effects are the coefficients."""
        columns = replace(self.variables[0], values=np.eye(len(self.values)))
        return replace(self, variables=(columns,)), [np.arange(len(self.values))]


def _dense(matrix: Any) -> Any:
    return matrix.toarray() if hasattr(matrix, "toarray") else matrix


def custom(design: Any, penalty: Any, *, name: str = "custom") -> Term:
    """The effect `design @ g`, penalised by lambda g' `penalty` g. It is not centred.

    The penalty is a symmetric, positive semi-definite matrix, and cannot be traced. To predict,
    pass the design matrix of the new rows.
    """
    columns = Numbers.read(name, _dense(design), matrix=True, scaled=False)
    size = columns.values.shape[1]
    penalty = checks.require("penalty", _dense(penalty), np.isfinite, "finite")
    if is_traced(penalty) or penalty.shape != (size, size):
        raise ValueError(f"penalty must be a concrete {size} by {size} matrix for this design.")
    values, vectors = np.linalg.eigh(np.asarray(penalty, np.float64))
    rounding = size * np.finfo(np.result_type(penalty.dtype, np.float32)).eps * abs(values).max()
    if values[0] < -rounding or abs(penalty - penalty.T).max() > rounding or not values[-1]:
        raise ValueError("penalty must be symmetric, positive semi-definite and not all zero.")
    return Custom((columns,), name, tuple(np.where(values > rounding, values, 0)), vectors)
