"""Surfaces: tensor products of two P-splines."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jqr.core.dispatch import FloatArray, namespace
from jqr.io.model_file import storable
from jqr.terms.base import Basis, Rows, Term, check_size
from jqr.terms.bsplines import Margin, centred
from jqr.terms.variables import Numbers


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tensor(Term):
    margins: tuple[Margin, Margin]

    def rows(self) -> Rows:
        first, second = (m.rows(x) for m, x in zip(self.margins, self.variables, strict=True))
        index = first.index[:, :, None] * self.margins[1].size + second.index[:, None]
        value = first.value[:, :, None] * second.value[:, None]
        shape = len(index), index.shape[1] * index.shape[2]
        return Rows(index.reshape(shape), value.reshape(shape))

    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        values, vectors = zip(*map(Margin.spectrum, self.margins, self.variables), strict=True)
        diagonals = np.reshape(np.meshgrid(*values, indexing="ij"), (2, -1))
        products = namespace(vectors).kron(*vectors)
        return Basis(diagonals[:, 1:], centred(products[:, 1:], rows, weight))


def tensor(
    x1: Any,
    x2: Any,
    *,
    k: int | tuple[int, int] = 8,
    degree: int | tuple[int, int] = 3,
    order: int | tuple[int, int] = 2,
    cyclic: Any = None,
    name: str = "tensor",
) -> Term:
    """A smooth surface with mean zero, which includes both main effects; also for coordinates.

    Each direction has its own lambda. The options are those of `pspline`, for both directions or
    as a pair.
    """
    variables = Numbers.read(f"x1 of {name}", x1), Numbers.read(f"x2 of {name}", x2)
    pairs = [v if isinstance(v, tuple | list) else (v, v) for v in (k, degree, order, None, cyclic)]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"Each option of {name} must be one value or a pair.")
    first, second = map(Margin.read, variables, *pairs)
    check_size(name, first.size * second.size)
    return Tensor(variables, name, (first, second))
