"""The caller's data, checked and put in standard units."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jqr.core import checks
from jqr.core.arguments import read_response
from jqr.core.arrays import constant, opaque
from jqr.core.dispatch import FloatArray, Precision, is_traced, namespace, portable
from jqr.core.scaling import Scale, scale_of, standardised
from jqr.io.model_file import storable
from jqr.local.solvers.windows import Table

_SECOND = np.timedelta64(1, "s")


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sample:
    """Rows in the caller's order. A dropped row has weight 0 and y = 0; a missing x stays NaN."""

    x: FloatArray
    y: FloatArray
    weight: FloatArray
    x_scale: Scale
    y_scale: Scale
    epoch: np.datetime64 | None = jax.tree.static()  # Set if x held dates.

    @property
    def precision(self) -> Precision:
        return Precision(namespace(self.x), self.x.dtype)

    def joined(self, *others: Any) -> "Sample":
        """The same sample, moved to JAX if one of the `others` is traced."""
        precision = Precision.of([self.x], others)
        if precision.xp is namespace(self.x):
            return self
        x, y, weight = map(precision.cast, (self.x, self.y, self.weight))
        return replace(self, x=x, y=y, weight=weight)

    def points(self, name: str, values: Any, infinite: bool = False) -> FloatArray:
        """Values of x in standard units."""
        dates = checks.dates(values)
        if (dates is None) != (self.epoch is None):
            kind = "dates" if dates is None else "numbers"
            raise ValueError(f"{name} must hold {kind}, as x does.")
        values = values if dates is None else (dates - self.epoch) / _SECOND
        values = (checks.numbers if infinite else checks.not_infinite)(name, values)
        return self.precision.cast(self.x_scale.apply(self._own(values, self.x_scale)))

    def bandwidths(self, name: str, values: Any) -> FloatArray:
        """Bandwidths in standard units. Where x holds dates, a number is a number of seconds."""
        if self.epoch is not None and not isinstance(values, jax.Array):
            spans = np.asarray(values)
            if spans.dtype.kind in "mO":
                values = (spans.astype("m8[us]") if spans.dtype.kind == "O" else spans) / _SECOND
            elif spans.size and not is_traced(self.x):
                gaps = np.diff(np.unique(np.asarray(self.x)[np.asarray(self.weight) > 0]))
                if gaps.size and spans.max() < 0.1 * gaps.min() * self.x_scale.unit:
                    raise ValueError(
                        f"x holds dates, so {name} is in seconds, and {spans.max():g} is far less "
                        "than any gap between them. Pass a span such as np.timedelta64(30, 'D')."
                    )
        values = self._own(checks.positive(name, values), self.x_scale)
        return self.precision.cast(values / self.x_scale.unit)

    def widths(self, smoothing: Any) -> FloatArray:
        """Widths of the smoothed loss in standard units."""
        widths = self._own(checks.non_negative("smoothing", smoothing), self.y_scale)
        return self.precision.cast(widths / self.y_scale.unit)

    def shown(self, points: FloatArray) -> np.ndarray:
        """Standard points as the caller would write them."""
        values = np.asarray(self.x_scale.undo(np.asarray(points, np.float64)))
        if self.epoch is None:
            return values
        return self.epoch + np.round(values * 1e6).astype("m8[us]")

    def _own(self, values: FloatArray, scale: Scale) -> FloatArray:
        """The values in float64 if they can be scaled in it, and else in the sample's precision."""
        if is_traced(values) or namespace(scale) is not np:
            return self.precision.cast(values)
        return np.asarray(values, np.float64)

    def table(self, length: int) -> tuple[Table, FloatArray]:
        """The rows sorted and padded to `length`, and the caller's number for each place."""
        xp = namespace(self.x)
        used = self.weight > 0
        # Sorting on y and weight too makes every result independent of the order of the rows.
        order = xp.lexsort(opaque(constant((self.weight, self.y, xp.where(used, self.x, xp.inf)))))
        last = xp.where(used.any(), xp.where(used, self.x, -xp.inf).max(), 0)
        spare = (0, length - len(order))
        weight = xp.pad(self.weight[order], spare)
        x = xp.where(weight > 0, xp.pad(self.x[order], spare), last)
        grain = self.precision.cast(1 + abs(self.y_scale.shift) / self.y_scale.unit)
        y = xp.pad(self.y[order], spare)
        return Table(x, y, weight, used.sum(dtype=xp.int32), grain), order


@portable
def sorted_table(sample: Sample) -> Table:
    """The table for automatic choices, which are constants under `grad`.

    All of it is worked on, so it is padded less than a sweep's.
    """
    rows = len(sample.x)
    length = max(1024 if rows < 1024 else 4096, 1 << rows.bit_length())
    return constant(sample).table(length if sample.precision.xp is np else max(rows, 8))[0]


def read_sample(x: Any, y: Any, weights: Any, others: tuple[Any, ...] = ()) -> Sample:
    """Check the data and drop incomplete rows. Traced `others` make the result a JAX one."""
    precision = Precision.of([x, y], [weights, *others])
    dates, epoch = checks.dates(x), None
    if dates is not None:
        epoch = next(iter(np.sort(dates.ravel())), np.datetime64("NaT", "s"))
        x = (dates - epoch) / _SECOND
    x = checks.not_infinite("x", x)
    missing = ~(jnp.isfinite(x) if is_traced(x) else np.isfinite(np.asarray(x)))
    y, y_scale, weight, used = read_response(y, weights, {"x": missing}, precision)
    x, x_scale = standardised(x, used, precision)
    weight = precision.cast(weight)
    weight = weight / scale_of(precision.xp.append(weight, 0), np.ones(len(weight) + 1, bool)).unit
    x = precision.xp.where(precision.xp.isfinite(x), x, np.nan)
    return Sample(x, y, weight, x_scale, y_scale, epoch)
