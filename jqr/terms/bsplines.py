"""B-spline bases along one covariate."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from jqr.core.arrays import matmul
from jqr.core.dispatch import FloatArray, IntArray, namespace, portable


class SplineValues(NamedTuple):
    """The degree + 1 B-splines that are not zero at each row, both as (rows, degree + 1)."""

    function: IntArray
    value: FloatArray


def _clipped(x: FloatArray, low: FloatArray | int, high: FloatArray | int) -> FloatArray:
    """As `clip`, which would halve the derivative of a row that lies on an end."""
    xp = namespace(x, low, high)
    return xp.where(x < low, low, xp.where(x > high, high, x))


def _consecutive(first: IntArray, values: FloatArray) -> SplineValues:
    """The functions from each row's `first` on. In memory the rows come last, as in a design."""
    function = first[None] + np.arange(len(values), dtype=np.int32)[:, None]
    return SplineValues(function.T, values.T)


@portable
def de_boor(x: FloatArray, knots: FloatArray, *, degree: int) -> SplineValues:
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
def uniform(x: FloatArray, spans: IntArray | int, *, degree: int) -> SplineValues:
    """B-splines with knots at the whole numbers. Every span has the same polynomials."""
    xp, inside = namespace(x), _clipped(x, 0, namespace(x).asarray(spans, x.dtype))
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
