"""A batch of curves to be fitted: the sample, and each curve's level, bandwidth and smoothing."""

import math
from dataclasses import dataclass, replace

import jax
import numpy as np
from numpy.typing import ArrayLike

from jqr.core import checks
from jqr.core.arguments import read_smoothing
from jqr.core.dispatch import FloatArray, is_traced
from jqr.local.method import LocalMethod
from jqr.local.sample import Sample
from jqr.local.sweep import CurveParameters, PointFits, sweep

FIT_BYTES = 150  # The memory that one fit takes while a sweep is collected.
MAX_FITS = 100_000_000  # At 15 GB, more fits than this in one call are surely a mistake.


def check_fit_count(curves: int, points: int) -> None:
    """Refuse a sweep of no curves, or of more fits than memory would hold."""
    if not curves:
        raise ValueError("tau, bandwidth and smoothing must each hold at least one value.")
    if curves * points > MAX_FITS:
        raise ValueError(
            f"This asks for {curves * points:,} fits, and one call makes up to {MAX_FITS:,}. "
            "Use fewer levels, bandwidths or evaluation points (`at`) at a time."
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Setting:
    """Everything that determines a batch of curves, in standard units.

    Attributes:
        sample: The data.
        tau: The levels, in the shape that the caller gave.
        bandwidth: The bandwidths, in the standard units of x. They broadcast against `tau`.
        smoothing: The widths of the smoothed loss in the standard units of y, which broadcast
            against both; or None if the loss is known to be unsmoothed.
        method: The static options.
    """

    sample: Sample
    tau: FloatArray
    bandwidth: FloatArray
    smoothing: FloatArray | None
    method: LocalMethod = jax.tree.static()

    @property
    def batch(self) -> tuple[int, ...]:
        """The shape to which the levels, bandwidths and smoothing broadcast."""
        widths = {} if self.smoothing is None else {"smoothing": self.smoothing}
        return checks.common_shape(tau=self.tau, bandwidth=self.bandwidth, **widths)

    def curves(self) -> CurveParameters:
        """The parameters of each curve, as vectors over the flattened batch."""
        precision, batch = self.sample.precision, self.batch
        return jax.tree.map(
            lambda values: precision.xp.broadcast_to(precision.cast(values), batch).ravel(),
            CurveParameters(self.tau, self.bandwidth, self.smoothing),
        )

    def level_index(self) -> np.ndarray:
        """The index of each curve's level in `tau.ravel()`."""
        return np.broadcast_to(np.arange(self.tau.size).reshape(self.tau.shape), self.batch).ravel()

    def promoted(self, *others: object) -> "Setting":
        """The same setting, moved to JAX if one of the `others` is traced."""
        return replace(self, sample=self.sample.promoted(*others))

    def sweep(self, at: FloatArray | None = None, leave_out: bool = False) -> PointFits:
        """The fits at the standard points `at`, or at the rows, shaped as batch + points."""
        shape = self.batch + (self.sample.x.shape if at is None else at.shape)
        check_fit_count(math.prod(self.batch), math.prod(shape[len(self.batch) :]))
        points, real = None, slice(None)
        if at is not None:  # A sweep needs a point, so an empty `at` gets a missing one.
            spare, real = (0, int(not at.size)), slice(at.size)
            points = self.sample.precision.xp.pad(at.ravel(), spare, constant_values=np.nan)
        fits = sweep(self.sample, self.curves(), points, method=self.method, leave_out=leave_out)
        return jax.tree.map(lambda values: values[:, real].reshape(shape + values.shape[2:]), fits)


def read_widths(
    sample: Sample, method: LocalMethod, smoothing: ArrayLike | None
) -> FloatArray | None:
    """`smoothing` in standard units, or None if it is absent or a plain 0."""
    if smoothing is not None:
        given = checks.non_negative("smoothing", smoothing)
        if not is_traced(given) and not given.shape and not np.asarray(given):
            return None
    widths = read_smoothing(method.loss, smoothing)
    return None if widths is None else sample.standard_smoothing(widths)
