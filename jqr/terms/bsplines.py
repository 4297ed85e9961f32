"""B-spline bases along one covariate."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from jqr.core import checks
from jqr.core.arrays import matmul
from jqr.core.dispatch import FloatArray, IntArray, Precision, namespace, portable
from jqr.io import documents
from jqr.io.documents import Document
from jqr.terms.base import Rows
from jqr.terms.penalties import Spectrum, cyclic_spectrum, difference_spectrum
from jqr.terms.variables import Numbers

# The penalty's SVD takes a second at this size, and its smallest eigenvalues begin to lose digits.
_MOST_FUNCTIONS = 1000


class SplineValues(NamedTuple):
    """The degree + 1 B-splines that are not zero at each row, both as (rows, degree + 1)."""

    function: IntArray
    value: FloatArray


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Margin:
    """A B-spline basis and its difference penalty: a P-spline, or one direction of a surface.

    The knots are equally spaced over the covariate's range, unless `knots` or a `period` is given.

    Attributes:
        knots: All size + degree + 1 of them, in the covariate's standard units.
        period: That of a cyclic spline, in the same units.
        size: The number of B-splines.
        degree: Their degree.
        order: That of the differences in the penalty.
    """

    knots: FloatArray | None
    period: FloatArray | None
    size: int = jax.tree.static()
    degree: int = jax.tree.static()
    order: int = jax.tree.static()

    @classmethod
    def read(
        cls,
        x: Numbers,
        k: int,
        degree: int,
        order: int,
        knots: ArrayLike | None,
        period: ArrayLike | None,
    ) -> Self:
        """Check the options of `pspline`, and put them in the standard units of x."""
        checks.whole("degree", degree, 0)
        if knots is not None:
            if period is not None:
                raise ValueError("Give knots or cyclic, not both.")
            knots = x.at(knots).values
            _check_knots(knots)
            k = len(knots) - degree - 1
        _check_sizes(k, degree, order)
        if period is not None:
            if isinstance(period, bool) or np.ndim(period):
                raise ValueError("cyclic must be the period, such as 24 for the hours of a day.")
            period = checks.positive("cyclic", period) / x.scale.unit
        return cls(knots, period, int(k), int(degree), int(order))

    def evaluate(self, x: Numbers) -> SplineValues:
        """The basis at x. Past the end knots, each function goes on along its tangent."""
        assert x.ends is not None
        precision = Precision.of([x.values, x.ends], [self.knots, self.period])
        xp, values = precision.xp, precision.cast(x.filled())
        low, high = x.ends
        if self.knots is not None:
            return _de_boor(values, precision.cast(self.knots), degree=self.degree)
        if self.period is not None:
            phase = (values - low) / self.period % 1 * self.size
            function, value = _uniform(phase, spans=self.size, degree=self.degree)
            return SplineValues(function % self.size, value)
        spans = self.size - self.degree
        position = (values - low) / xp.where(high > low, high - low, 1) * spans
        return _uniform(position, spans=spans, degree=self.degree)

    def spectrum(self, x: Numbers) -> Spectrum:
        """The penalty's eigendecomposition, with the constant first.

        If x does not vary the other vectors are zero, since they would only fit rounding errors.
        """
        assert x.ends is not None
        decompose = difference_spectrum if self.period is None else cyclic_spectrum
        values, vectors = decompose(self.size, self.order)
        kept = (x.ends[1] > x.ends[0]) | (np.arange(self.size) == 0)
        return Spectrum(values, vectors * kept[None])

    def to_document(self) -> Document:
        """Its part of a model file."""
        return {
            "size": self.size,
            "degree": self.degree,
            "order": self.order,
            "knots": self.knots,
            "period": self.period,
        }

    @classmethod
    def from_document(cls, document: Document) -> Self:
        """The inverse of `to_document`."""
        size, degree, order = document["size"], document["degree"], document["order"]
        _check_sizes(size, degree, order)
        knots = period = None
        if document["knots"] is not None:
            knots = documents.array(document, "knots", size + degree + 1)
            _check_knots(knots)
        if document["period"] is not None:
            period = checks.positive("period", documents.array(document, "period"))
        return cls(knots, period, size, degree, order)


def _check_knots(knots: FloatArray) -> None:
    gaps = knots[1:] - knots[:-1]
    checks.require("The gaps between knots", gaps, lambda gap: gap > 0, "positive")


def _check_sizes(k: int, degree: int, order: int) -> None:
    checks.whole("degree", degree, 0)
    checks.whole("order", order, 1)
    checks.whole("k, the number of basis functions,", k, max(degree, order) + 1)
    if k > _MOST_FUNCTIONS:
        raise ValueError(f"k is {k:,}, and a spline has up to {_MOST_FUNCTIONS:,} functions.")


def _clipped(x: FloatArray, low: FloatArray | int, high: FloatArray | int) -> FloatArray:
    """As `clip`, which would halve the derivative of a row that lies on an end."""
    xp = namespace(x, low, high)
    return xp.where(x < low, low, xp.where(x > high, high, x))


def _consecutive(first: IntArray, values: FloatArray) -> SplineValues:
    """The functions from each row's `first` on. In memory the rows come last, as in a design."""
    function = first[None] + np.arange(len(values), dtype=np.int32)[:, None]
    return SplineValues(function.T, values.T)


@portable
def _de_boor(x: FloatArray, knots: FloatArray, *, degree: int) -> SplineValues:
    """B-splines on any knots, by the recurrence of Cox and de Boor."""
    xp, size = namespace(x, knots), len(knots) - degree - 1
    inside = _clipped(x, knots[degree], knots[size])
    span = xp.minimum(xp.searchsorted(knots, inside, side="right") - 1, size - 1).astype(np.int32)
    near = {step: knots[span + step] for step in range(1 - degree, degree + 1)}
    values = [xp.ones_like(x)]
    for order in range(1, degree + 1):
        # Evaluating the last round this far outside the knots gives the tangent line.
        at = inside + degree * (x - inside) if order == degree else inside
        carried, raised = 0, []
        for place, value in enumerate(values):
            left, right = near[place + 1 - order], near[place + 1]
            share = value / (right - left)
            raised.append(carried + (right - at) * share)
            carried = (at - left) * share
        values = [*raised, carried]
    return _consecutive(span - degree, xp.stack(values))


@portable
def _uniform(x: FloatArray, *, spans: int, degree: int) -> SplineValues:
    """B-splines with knots at the whole numbers. Every span has the same polynomials."""
    xp, inside = namespace(x), _clipped(x, 0, spans)
    span = xp.minimum(inside.astype(np.int32), spans - 1)
    t, beyond = inside - span.astype(x.dtype), x - inside
    powers = [xp.ones_like(x)]
    for _ in range(degree):
        powers.append(powers[-1] * t)
    table = xp.asarray(powers)
    if xp is not np or beyond.any():  # Each power goes on along its tangent.
        slopes = [0 * x, *(k * power for k, power in enumerate(powers[:-1], 1))]
        table += beyond[None] * xp.asarray(slopes)
    return _consecutive(span, matmul(_polynomials(degree).astype(x.dtype), table))


@cache
def _polynomials(degree: int) -> np.ndarray:
    """For each uniform B-spline that is not zero on [0, 1], its coefficients of 1, t, t^2..."""
    table = np.zeros((degree + 1, degree + 1), object)
    for function, power in np.ndindex(table.shape):
        table[function, power] = math.comb(degree, power) * sum(
            (-1) ** k * math.comb(degree + 1, k) * (degree - function - k) ** (degree - power)
            for k in range(degree - function + 1)
        )
    return (table / math.factorial(degree)).astype(float)


def centred(vectors: FloatArray, rows: Rows, weight: FloatArray) -> FloatArray:
    """Shift each column of coefficients so that its curve has weighted mean zero over the rows.

    B-splines sum to one, so a shift of the coefficients is the same shift of the curve.
    """
    mean = rows.mean(weight, len(vectors))
    return vectors - (mean[:, None] * vectors).sum(0, keepdims=True)
