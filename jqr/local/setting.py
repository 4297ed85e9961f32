"""A batch of curves to be fitted: the sample, and each curve's level, bandwidth and width."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jqr.core import checks
from jqr.core.arguments import read_smoothing
from jqr.core.dispatch import FloatArray, is_traced
from jqr.io.model_file import storable
from jqr.local.sample import Sample
from jqr.local.sweep import Fits, Method, sweep

FIT_BYTES = 150  # While a fit is collected.
MAX_FITS = 100_000_000


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Setting:
    """Everything that determines a batch of curves, in standard units."""

    sample: Sample
    tau: FloatArray
    bandwidth: FloatArray
    smoothing: FloatArray | None  # None stands for the exact loss.
    method: Method = jax.tree.static()

    @property
    def batch(self) -> tuple[int, ...]:
        widths = {} if self.smoothing is None else {"smoothing": self.smoothing}
        return checks.common_shape(tau=self.tau, bandwidth=self.bandwidth, **widths)

    def members(self) -> tuple[FloatArray, FloatArray, FloatArray | None]:
        """The level, bandwidth and width of each curve, as vectors."""
        precision, batch = self.sample.precision, self.batch
        return jax.tree.map(
            lambda values: precision.xp.broadcast_to(precision.cast(values), batch).ravel(),
            (self.tau, self.bandwidth, self.smoothing),
        )

    def level_of_member(self) -> np.ndarray:
        """Each curve's place among the levels."""
        return np.broadcast_to(np.arange(self.tau.size).reshape(self.tau.shape), self.batch).ravel()

    def joined(self, *others: Any) -> "Setting":
        return replace(self, sample=self.sample.joined(*others))

    def sweep(self, at: FloatArray | None = None, leave_out: bool = False) -> Fits:
        """The fits, shaped as the batch followed by the points."""
        shape = self.batch + (self.sample.x.shape if at is None else at.shape)
        if math.prod(shape) > MAX_FITS:
            raise ValueError(
                f"This asks for {math.prod(shape):,} fits, and one call makes up to {MAX_FITS:,}. "
                "Use fewer levels, bandwidths or evaluation points (`at`) at a time."
            )
        if not math.prod(self.batch):
            raise ValueError("tau, bandwidth and smoothing must each hold at least one value.")
        points, real = None, slice(None)
        if at is not None:  # A missing point costs nothing, and stands in where there is none.
            spare, real = (0, int(not at.size)), slice(at.size)
            points = self.sample.precision.xp.pad(at.ravel(), spare, constant_values=np.nan)
        fits = sweep(self.sample, *self.members(), points, method=self.method, leave_out=leave_out)
        return jax.tree.map(lambda values: values[:, real].reshape(shape + values.shape[2:]), fits)


def read_widths(sample: Sample, method: Method, smoothing: Any) -> FloatArray | None:
    """`smoothing` in standard units, or None if it plainly means the exact loss."""
    if smoothing is None:
        return None
    widths = checks.non_negative("smoothing", smoothing)
    if not is_traced(widths) and not widths.shape and not np.asarray(widths):
        return None
    return sample.widths(read_smoothing(method.loss, widths))
