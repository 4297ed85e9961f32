"""B-spline bases along one covariate, with their difference penalties."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np

from jqr.core import checks
from jqr.core.arrays import matmul
from jqr.core.dispatch import FloatArray, Precision, namespace, portable
from jqr.io.model_file import storable
from jqr.terms.base import Rows
from jqr.terms.variables import Numbers

_MOST_FUNCTIONS = 1000


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Margin:
    """Equal knots over the data's range, unless `knots` or a `period` is given (standard units)."""

    knots: FloatArray | None
    period: FloatArray | None
    size: int = jax.tree.static()
    degree: int = jax.tree.static()
    order: int = jax.tree.static()

    @staticmethod
    def read(x: Numbers, k: int, degree: int, order: int, knots: Any, period: Any) -> "Margin":
        checks.whole("degree", degree, 0)
        checks.whole("order", order, 1)
        if knots is not None:
            if period is not None:
                raise ValueError("Give knots or cyclic, not both.")
            knots = x.at(knots).values
            gaps = knots[1:] - knots[:-1]
            checks.require("The gaps between knots", gaps, lambda gap: gap > 0, "positive")
            k = len(knots) - degree - 1
        checks.whole("k, the number of basis functions,", k, max(degree, order) + 1)
        if k > _MOST_FUNCTIONS:
            raise ValueError(f"k is {k:,}, and a spline has up to {_MOST_FUNCTIONS:,} functions.")
        if period is not None:
            if isinstance(period, bool) or np.ndim(period):
                raise ValueError("cyclic must be the period, such as 24 for the hours of a day.")
            period = checks.positive("cyclic", period) / x.scale.unit
        return Margin(knots, period, int(k), int(degree), int(order))

    def rows(self, x: Numbers) -> Rows:
        assert x.ends is not None
        precision = Precision.of([x.values, x.ends], [self.knots, self.period])
        xp, values = precision.xp, precision.cast(x.filled())
        low, high = x.ends
        if self.knots is not None:
            return _on_knots(values, precision.cast(self.knots), degree=self.degree)
        if self.period is not None:
            phase = (values - low) / self.period % 1 * self.size
            index, value = _on_steps(phase, spans=self.size, degree=self.degree)
            return Rows(index % self.size, value)
        spans = self.size - self.degree
        place = (values - low) / xp.where(high > low, high - low, 1) * spans
        return _on_steps(place, spans=spans, degree=self.degree)

    def spectrum(self, x: Numbers) -> tuple[np.ndarray, FloatArray]:
        """If x does not vary, only the constant is left: the rest would fit rounding errors."""
        assert x.ends is not None
        values, vectors = _spectrum(self.size, self.order, self.period is not None)
        return values, vectors * ((x.ends[1] > x.ends[0]) | (np.arange(self.size) == 0))[None]


def _within(x: FloatArray, low: FloatArray, high: FloatArray) -> FloatArray:
    """As `clip`, which would halve the derivative of a row that lies on an end."""
    xp = namespace(x, low, high)
    return xp.where(x < low, low, xp.where(x > high, high, x))


def _band(first: FloatArray, values: FloatArray) -> Rows:
    """Consecutive functions from the `first` on, laid out with the rows last as a design is."""
    return Rows((first[None] + np.arange(len(values), dtype=np.int32)[:, None]).T, values.T)


@portable
def _on_knots(x: FloatArray, knots: FloatArray, *, degree: int) -> Rows:
    """The recurrence of Cox and de Boor. Past the end knots each function goes on as a line."""
    xp, size = namespace(x, knots), len(knots) - degree - 1
    inside = _within(x, knots[degree], knots[size])
    span = xp.minimum(xp.searchsorted(knots, inside, side="right") - 1, size - 1).astype(np.int32)
    near = {step: knots[span + step] for step in range(1 - degree, degree + 1)}
    values = [xp.ones_like(x)]
    for order in range(1, degree + 1):
        # The last round also gives the slope.
        at = inside + degree * (x - inside) if order == degree else inside
        carried, raised = 0, []
        for place, value in enumerate(values):
            left, right = near[place + 1 - order], near[place + 1]
            share = value / (right - left)
            raised.append(carried + (right - at) * share)
            carried = (at - left) * share
        values = [*raised, carried]
    return _band(span - degree, xp.stack(values))


@portable
def _on_steps(x: FloatArray, *, spans: int, degree: int) -> Rows:
    """With knots at the whole numbers, every span has the same polynomials, which is quicker."""
    xp, inside = namespace(x), _within(x, 0, spans)
    span = xp.minimum(inside.astype(np.int32), spans - 1)
    t, beyond = inside - span.astype(x.dtype), x - inside
    powers = [xp.ones_like(x)]
    for _ in range(degree):
        powers.append(powers[-1] * t)
    table = xp.asarray(powers)
    if xp is not np or beyond.any():  # Each power goes on along its tangent.
        slopes = [0 * x, *(k * power for k, power in enumerate(powers[:-1], 1))]
        table += beyond[None] * xp.asarray(slopes)
    return _band(span, matmul(_polynomials(degree).astype(x.dtype), table))


@cache
def _polynomials(degree: int) -> np.ndarray:
    """For each function that is not zero on [0, 1], its coefficients of 1, t, t^2 and so on."""
    table = np.zeros((degree + 1, degree + 1), object)
    for function, power in np.ndindex(table.shape):
        table[function, power] = math.comb(degree, power) * sum(
            (-1) ** k * math.comb(degree + 1, k) * (degree - function - k) ** (degree - power)
            for k in range(degree - function + 1)
        )
    return (table / math.factorial(degree)).astype(float)


@cache
def _spectrum(size: int, order: int, cyclic: bool) -> tuple[np.ndarray, np.ndarray]:
    """The penalty's eigenvalues and vectors. The constant comes first, then other free ones."""
    identity = np.eye(size)
    differences = np.diff(np.vstack([identity, identity[: order * cyclic]]), order, axis=0)
    _, roots, vectors = np.linalg.svd(differences)
    free = 1 if cyclic else order
    powers = np.linalg.qr(np.vander(np.linspace(-1, 1, size), free, increasing=True))[0]
    values = np.concatenate([np.zeros(free), roots[: size - free][::-1] ** 2])
    return values, np.hstack([powers, vectors[: size - free][::-1].T])


def centred(vectors: FloatArray, rows: Rows, weight: FloatArray) -> FloatArray:
    """Shift each column so that its curve has mean zero. B-splines sum to one, so this is exact."""
    mean = rows.mean(weight, len(vectors))
    return vectors - (mean[:, None] * vectors).sum(0, keepdims=True)
