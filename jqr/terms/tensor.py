"""Surfaces: tensor products of two P-splines."""

from dataclasses import replace
from typing import ClassVar, Self, override

import numpy as np
from numpy.typing import ArrayLike

from jqr.core.arrays import pick
from jqr.core.dispatch import FloatArray, namespace
from jqr.io.documents import Document
from jqr.terms.base import Basis, Rows, Syntax, Term, check_size
from jqr.terms.margin import WEIGHT_NODES, Adaptation, Margin
from jqr.terms.variables import Numbers, Variable
from jqr.terms.warp import warp_choices

type OneOrPair[T] = T | tuple[T, T]


def tensor(
    x1: ArrayLike,
    x2: ArrayLike,
    *,
    k: OneOrPair[int] = 8,
    degree: OneOrPair[int] = 3,
    order: OneOrPair[int] = 2,
    cyclic: OneOrPair[float | None] = None,
    name: str = "tensor",
) -> Term:
    """A smooth surface with mean zero, which includes both main effects; also for coordinates.

    The effect is sum_jl g_jl B_j(x1) B_l(x2). Each direction has its own difference penalty.

    Args:
        x1, x2: Numbers or dates, each (rows,).
        k, degree, order, cyclic: As for `pspline`: one value for both directions, or a pair.
        name: What summaries and plots call the term.

    Returns:
        A term with two penalties and k1 k2 coefficients, among which x2's index runs fastest.

    References:
        Eilers and Marx (2003), Multivariate calibration with temperature interaction using
        two-dimensional penalized signal regression, Chemometrics and Intelligent Laboratory
        Systems 66.

    Example:
        >>> term = tensor([0, 1, 2], [5, 3, 4], k=(4, 6)).settled(np.ones(3))
        >>> term.basis(term.rows(), np.ones(3)).transform.shape
        (24, 23)
    """
    variables = Numbers.read(f"x1 of {name}", x1), Numbers.read(f"x2 of {name}", x2)
    pairs = [v if isinstance(v, tuple | list) else (v, v) for v in (k, degree, order, None, cyclic)]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"Each option of {name} must be one value or a pair.")
    first, second = map(Margin.read, variables, *pairs)
    check_size(name, first.size * second.size)
    return TensorProduct(variables, name, (first, second))


def _from_formula(
    x1: ArrayLike, x2: ArrayLike, *, name: str, cyclic: OneOrPair[float] = 0, **sizes: int
) -> Term:
    """A formula cannot say None, so there a period of 0 marks a direction that is not cyclic."""
    periods = cyclic if isinstance(cyclic, tuple) else (cyclic, cyclic)
    if len(periods) != 2:
        raise ValueError(f"Each option of {name} must be one value or a pair.")
    return tensor(x1, x2, cyclic=(periods[0] or None, periods[1] or None), name=name, **sizes)


class TensorProduct(Term):
    """f(x1, x2), with mean zero."""

    pair: tuple[Margin, ...]

    syntax: ClassVar = Syntax(
        "te", _from_formula, ("numbers", "numbers"), options=("k", "degree", "order", "cyclic")
    )

    @property
    @override
    def margins(self) -> tuple[Margin, ...]:
        return self.pair

    @override
    def with_margins(self, margins: tuple[Margin, ...]) -> Self:
        return replace(self, pair=margins)

    @override
    def adaptable(self, weight: FloatArray, most_functions: int) -> Self:
        """A surface has too few knots to waste, so they follow a covariate that is crowded."""
        xp, margins = namespace(weight), []
        for margin, x in zip(self.pair, self.numbers, strict=True):
            choices = warp_choices(xp.asarray(x.relative(), weight.dtype), weight > 0)
            constant, none = xp.zeros(WEIGHT_NODES, weight.dtype), xp.zeros((), np.int32)
            adaptation = Adaptation(
                none, pick(choices.warps, xp.where(choices.crowded, -1, 0)), constant
            )
            plain = margin.adaptable(weight, 0)
            margins.append(plain.adapted(adaptation) if xp is not np or choices.crowded else plain)
        return self.with_margins(tuple(margins))

    @override
    def rows(self) -> Rows:
        first, second = map(Margin.evaluate, self.margins, self.numbers)
        index = first.function[:, :, None] * self.margins[1].size + second.function[:, None]
        value = first.value[:, :, None] * second.value[:, None]
        shape = len(index), index.shape[1] * index.shape[2]
        return Rows(index.reshape(shape), value.reshape(shape))

    @override
    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        first, second = map(Margin.spectrum, self.margins, self.numbers)
        diagonals = np.reshape(np.meshgrid(first.values, second.values, indexing="ij"), (2, -1))
        products = namespace(first, second).kron(first.vectors, second.vectors)
        return Basis(diagonals[:, 1:], rows.centred(products[:, 1:], weight))

    @override
    def options_to_document(self) -> Document:
        return {"margins": [margin.to_document() for margin in self.margins]}

    @classmethod
    @override
    def from_document(cls, variables: tuple[Variable, ...], name: str, document: Document) -> Self:
        first, second = map(Margin.from_document, document["margins"])
        check_size(name, first.size * second.size)
        return cls(variables, name, (first, second))
