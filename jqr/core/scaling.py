"""Standard units that lose nothing, so that no tolerance in jqr depends on the data's own."""

from typing import NamedTuple

import numpy as np

from jqr.core.arrays import constant
from jqr.core.dispatch import BoolArray, FloatArray, Precision, is_traced, namespace, portable


class Scale(NamedTuple):
    """value = shift + unit * standard. The unit is a power of two."""

    shift: FloatArray
    unit: FloatArray

    def apply(self, values: FloatArray) -> FloatArray:
        return (values - self.shift) / self.unit

    def undo(self, values: FloatArray) -> FloatArray:
        return self.shift + self.unit * values


@portable
def scale_of(values: FloatArray, used: BoolArray, *, robust: bool = False) -> Scale:
    """A scale that changes no digit of the values that are `used`.

    They are shifted only if all lie within a factor of two of each other, where subtraction is
    exact; otherwise their spread is already about their size. The unit follows the largest value,
    or with `robust` the typical one.
    """
    xp = namespace(values, used)
    values = constant(values)
    low, high = values.min(where=used, initial=xp.inf), values.max(where=used, initial=-xp.inf)
    shift = xp.where((high <= 2 * low) & (low <= high), low, xp.where(low >= 2 * high, high, 0))
    shift = xp.where(used.any(), shift, 0)
    if robust:
        sizes = xp.where(used, abs(values - shift), 0)
        exponent = xp.frexp(sizes)[1].sum() // xp.maximum((sizes > 0).sum(), 1)
    else:
        exponent = xp.frexp(xp.where(used.any(), xp.maximum(high - shift, shift - low), 0))[1]
    return Scale(shift, xp.ldexp(xp.ones_like(shift), exponent))


def standardised(
    values: FloatArray, used: BoolArray, precision: Precision, *, robust: bool = False
) -> tuple[FloatArray, Scale]:
    """The values in standard units, and their scale. NumPy values are scaled before any cast."""
    if namespace(values) is not np:
        values = precision.cast(values)
    elif is_traced(used):
        used = np.isfinite(np.asarray(values))
    scale = scale_of(values, used, robust=robust)
    return precision.cast(scale.apply(values)), scale
