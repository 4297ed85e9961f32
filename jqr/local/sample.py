"""The caller's data, checked and put in standard units."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jqr.core import checks
from jqr.core.alignment import aligned, index_of
from jqr.core.arguments import read_response
from jqr.core.arrays import constant, opaque
from jqr.core.dispatch import FloatArray, IntArray, Precision, is_traced, namespace, portable
from jqr.core.scaling import Scale, scale_of, standardised
from jqr.local.solvers.windows import SortedRows

_SECOND = np.timedelta64(1, "s")
# A bandwidth below this share of the least gap between dates was surely not meant in seconds.
_IMPLAUSIBLE_BANDWIDTH = 0.1
# The least lengths to which NumPy data are padded for the pilot, so that samples of many sizes
# share one compilation. JAX data need only fill the pilot's running median.
_SHORT_PADDING, _LONG_PADDING, _JAX_PADDING = 1024, 4096, 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sample:
    """The data of a local fit, in standard units and in the caller's order.

    Attributes:
        x: The covariate, of shape (rows,). It is NaN where it is missing.
        y: The response, of shape (rows,). It is 0 in a row that was dropped.
        weight: The row weights, divided by a power of two. A row that was dropped has weight 0.
        x_scale, y_scale: The maps between standard units and the caller's.
        epoch: If x held dates, the date from which it is measured in seconds, and otherwise None.
    """

    x: FloatArray
    y: FloatArray
    weight: FloatArray
    x_scale: Scale
    y_scale: Scale
    epoch: np.datetime64 | None = jax.tree.static()

    @property
    def precision(self) -> Precision:
        return Precision(namespace(self.x), self.x.dtype)

    def promoted(self, *others: object) -> "Sample":
        """The same sample, moved to JAX if one of the `others` is traced."""
        precision = Precision.of([self.x], others)
        if precision.xp is namespace(self.x):
            return self
        x, y, weight = map(precision.cast, (self.x, self.y, self.weight))
        return replace(self, x=x, y=y, weight=weight)

    def read_points(self, name: str, values: ArrayLike, infinite: bool = False) -> FloatArray:
        """Check the argument `name`, which holds values of x, and put it in standard units."""
        dates = checks.dates(values)
        if (dates is None) != (self.epoch is None):
            kind = "dates" if dates is None else "numbers"
            raise ValueError(f"{name} must hold {kind}, as x does.")
        values = values if dates is None else (dates - self.epoch) / _SECOND
        values = (checks.numbers if infinite else checks.not_infinite)(name, values)
        return self.precision.cast(self.x_scale.apply(self._widest(values, self.x_scale)))

    def read_bandwidths(self, name: str, values: ArrayLike) -> FloatArray:
        """Check bandwidths and put them in standard units. With dates, numbers are seconds."""
        if self.epoch is not None and not isinstance(values, jax.Array):
            spans = np.asarray(values)
            if spans.dtype.kind in "mO":
                values = (spans.astype("m8[us]") if spans.dtype.kind == "O" else spans) / _SECOND
            elif spans.size and not is_traced(self.x):
                gaps = np.diff(np.unique(self.used_x()))
                least = _IMPLAUSIBLE_BANDWIDTH * gaps.min() * self.x_scale.unit if gaps.size else 0
                if gaps.size and spans.max() < least:
                    raise ValueError(
                        f"x holds dates, so {name} is in seconds, and {spans.max():g} is far less "
                        "than any gap between them. Pass a span such as np.timedelta64(30, 'D')."
                    )
        values = self._widest(checks.positive(name, values), self.x_scale)
        return self.precision.cast(values / self.x_scale.unit)

    def standard_smoothing(self, smoothing: FloatArray) -> FloatArray:
        """Widths of the smoothed loss, from the units of y to standard units."""
        return self.precision.cast(self._widest(smoothing, self.y_scale) / self.y_scale.unit)

    def original_x(self, points: FloatArray) -> np.ndarray:
        """Standard points as the caller would write them: in the units of x, or as dates."""
        values = np.asarray(self.x_scale.undo(np.asarray(points, np.float64)))
        if self.epoch is None:
            return values
        return self.epoch + np.round(values * 1e6).astype("m8[us]")

    def used_x(self) -> np.ndarray:
        """The standard x of the rows that have weight. The sample must not be traced."""
        return np.asarray(self.x)[np.asarray(self.weight) > 0]

    def _widest(self, values: FloatArray, scale: Scale) -> FloatArray:
        """The values in float64 if they can be scaled in it, and else in the sample's precision."""
        if is_traced(values) or namespace(scale) is not np:
            return self.precision.cast(values)
        return np.asarray(values, np.float64)

    def sorted(self, length: int) -> tuple[SortedRows, IntArray]:
        """The rows sorted and padded to `length`, and the caller's number for each sorted row."""
        xp = namespace(self.x)
        used = self.weight > 0
        # Sorting on y and weight too makes every result independent of the order of the rows.
        order = xp.lexsort(opaque(constant((self.weight, self.y, xp.where(used, self.x, xp.inf)))))
        last = xp.where(used.any(), xp.where(used, self.x, -xp.inf).max(), 0)
        spare = (0, length - len(order))
        weight = xp.pad(self.weight[order], spare)
        x = xp.where(weight > 0, xp.pad(self.x[order], spare), last)
        y = xp.pad(self.y[order], spare)
        offset = namespace(self.y_scale).abs(self.y_scale.shift) / self.y_scale.unit
        y_magnitude = xp.asarray(1 + offset, self.x.dtype)
        return SortedRows(x, y, weight, xp.sum(used, dtype=xp.int32), y_magnitude), order


@portable
def rows_for_pilot(sample: Sample) -> SortedRows:
    """The sorted rows behind automatic choices, which are constants under `grad`.

    The pilot works on the padding too, so there is less of it than in a sweep.
    """
    rows = len(sample.x)
    if sample.precision.xp is np:
        least = _SHORT_PADDING if rows < _SHORT_PADDING else _LONG_PADDING
        length = max(least, 1 << rows.bit_length())
    else:
        length = max(rows, _JAX_PADDING)
    data, _ = constant(sample).sorted(length)
    return data


def read_sample(
    x: ArrayLike, y: ArrayLike, weights: ArrayLike | None, others: tuple[object, ...] = ()
) -> Sample:
    """Check the data and drop incomplete rows. If any of the `others` is traced, it is in JAX."""
    precision = Precision.of([x, y], [weights, *others])
    weights = aligned("weights", weights, index_of(y, x))
    timed = any(checks.times(own) is not None for own in others)
    if timed and checks.times(x) is None and checks.times(y) is None:
        raise ValueError("x holds plain numbers, so no option can be a date or a duration.")
    dates, epoch = checks.dates(x), None
    if dates is not None:
        epoch = next(iter(np.sort(dates.ravel())), np.datetime64("NaT", "s"))
        x = (dates - epoch) / _SECOND
    x = checks.not_infinite("x", x)
    missing = ~(jnp.isfinite(x) if is_traced(x) else np.isfinite(np.asarray(x)))
    response = read_response(y, weights, {"x": missing}, precision)
    x, x_scale = standardised(x, response.used, precision)
    x = precision.xp.where(precision.xp.isfinite(x), x, np.nan)
    weight = precision.cast(response.weight)
    # The appended 0 keeps the scale from shifting the weights.
    weight = weight / scale_of(precision.xp.append(weight, 0), np.ones(len(weight) + 1, bool)).unit
    return Sample(x, response.y, weight, x_scale, response.scale, epoch)
