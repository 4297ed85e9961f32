"""The caller's data, checked and put in standard units."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jqr import checks
from jqr.archive import storable
from jqr.arrays import STATIC, AnyArray, constant, is_traced, namespace, opaque
from jqr.local.windows import Table
from jqr.precision import Precision, portable
from jqr.scaling import Scale, scale_of, standardised

_SECOND = np.timedelta64(1, "s")


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sample:
    """Rows in the caller's order. A dropped row has weight 0 and y = 0; a missing x stays NaN."""

    x: AnyArray
    y: AnyArray
    weight: AnyArray
    x_scale: Scale
    y_scale: Scale
    epoch: np.datetime64 | None = field(metadata=STATIC)  # Set if x held dates.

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

    def points(self, name: str, values: Any, infinite: bool = False) -> AnyArray:
        """Values of x in standard units."""
        dates = checks.dates(values)
        if (dates is None) != (self.epoch is None):
            kind = "dates" if dates is None else "numbers"
            raise ValueError(f"{name} must hold {kind}, as x does.")
        values = values if dates is None else (dates - self.epoch) / _SECOND
        values = (checks.numbers if infinite else checks.not_infinite)(name, values)
        return self.precision.cast(self.x_scale.apply(self._own(values, self.x_scale)))

    def bandwidths(self, name: str, values: Any) -> AnyArray:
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

    def widths(self, smoothing: Any) -> AnyArray:
        """Widths of the smoothed loss in standard units."""
        widths = self._own(checks.non_negative("smoothing", smoothing), self.y_scale)
        return self.precision.cast(widths / self.y_scale.unit)

    def shown(self, points: AnyArray) -> np.ndarray:
        """Standard points as the caller would write them."""
        values = np.asarray(self.x_scale.undo(np.asarray(points, np.float64)))
        if self.epoch is None:
            return values
        return self.epoch + np.round(values * 1e6).astype("m8[us]")

    def _own(self, values: AnyArray, scale: Scale) -> AnyArray:
        """The values in float64 if they can be scaled in it, and else in the sample's precision."""
        if is_traced(values) or namespace(scale) is not np:
            return self.precision.cast(values)
        return np.asarray(values, np.float64)

    def table(self, length: int) -> tuple[Table, AnyArray]:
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
    x, y = checks.not_infinite("x", x), checks.not_infinite("y", y)
    weight = np.ones(x.shape) if weights is None else checks.weights(weights)
    if x.ndim != 1 or not x.size or y.shape != x.shape or weight.shape != x.shape:
        given = "" if weights is None else f", weights {weight.shape}"
        raise ValueError(
            f"x, y and weights must be vectors of one length, not x {x.shape}, y {y.shape}{given}. "
            "Flatten a column with ravel(); fit several data sets with jax.vmap."
        )
    xp = precision.xp if is_traced(x, y, weight) else np
    seen_x, seen_y, seen_weight = map(xp.asarray, (x, y, weight))
    used = checks.complete_rows(~(xp.isfinite(seen_x) & xp.isfinite(seen_y)), seen_weight)
    x, x_scale = standardised(x, used, precision)
    y, y_scale = standardised(y, used, precision, robust=True)
    weight = precision.xp.where(used, precision.cast(weight), 0)
    weight = weight / scale_of(precision.xp.append(weight, 0), np.ones(len(weight) + 1, bool)).unit
    x = precision.xp.where(precision.xp.isfinite(x), x, np.nan)
    return Sample(x, precision.xp.where(used, y, 0), weight, x_scale, y_scale, epoch)
