"""A term's partial residuals, sorted along its covariate and averaged in bins."""

from typing import NamedTuple

import numpy as np

from jqr.core.arrays import matmul, scatter_sum
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, namespace
from jqr.terms.margin import Curve

_MOST_BINS = 1536  # Four for each function of the largest basis that is chosen.
_BLOCKS = (2, 4, 8, 16, 32)  # The numbers of consecutive bins that the test of fit sums.
# That test rejects above this z. With six of them, a true model fails about once in fifty.
_LACK_OF_FIT = 3.0
# The mean squared second difference of this many bins is below this share of its expectation by
# chance about once in a hundred.
_WINDOW, _AGREEMENT = 25, 0.33
_LEAST_SPREAD = 4  # Added to each variance, since a chi-squared of few terms has a long tail.


class LackOfFit(NamedTuple):
    """Whether residuals are too large at any scale, and in sums of neighbouring bins."""

    anywhere: BoolArray
    in_runs: BoolArray


class ResidualBins(NamedTuple):
    """Bins of consecutive rows, in order of level and then of x. Tied rows share a bin.

    With few rows each distinct x has its own. Bins that hold no row come last.

    Attributes:
        of_row: (rows,). Each row's bin.
        x, level: Those of each bin's first row.
        residual: The weighted mean of its residuals, on the scale of the curve.
        root_precision: What multiplies that mean to give it the variance of one row.
        within, within_df: The sum of squares about those means, and its degrees of freedom.
    """

    of_row: IntArray
    x: FloatArray
    level: IntArray
    residual: FloatArray
    root_precision: FloatArray
    within: FloatArray
    within_df: FloatArray

    @property
    def filled(self) -> BoolArray:
        return self.root_precision > 0

    @property
    def used(self) -> FloatArray:
        """The number of bins that hold a row."""
        return self.filled.sum(dtype=self.x.dtype)

    def sharpening(self) -> FloatArray:
        """What multiplies `root_precision`: above 1 where neighbours agree better than it implies.

        A scale that was fitted to residuals takes a feature that the curve missed for noise, which
        second differences do not.
        """
        xp, standard = namespace(self), self.root_precision * self.residual
        counted = xp.pad(self.filled[2:], 1).astype(standard.dtype)
        squares, window = (
            counted * xp.pad(xp.diff(standard, 2), 1) ** 2,
            np.ones(_WINDOW, standard.dtype),
        )
        typical = squares.sum() / xp.maximum(counted.sum(), 1)
        # One typical value is added, so that a short window or exact zeros cannot give infinity.
        local = (xp.convolve(squares, window, "same") + typical / _WINDOW) / (
            xp.convolve(counted, window, "same") + 1 / _WINDOW
        )
        ratio = xp.where(local > 0, _AGREEMENT * typical / xp.where(local > 0, local, 1), 1)
        return xp.maximum(ratio, 1) ** 0.5

    def lacks_fit(self, standard: FloatArray, edf: FloatArray) -> LackOfFit:
        """The chi-squared test of fit of the bins' standardised residuals, at several scales.

        `edf` is that of the fitted curve.
        """
        xp = namespace(self, standard)
        total_df = xp.maximum(self.within_df + self.used - edf, 1)
        variance = (self.within + (standard**2).sum()) / total_df
        excess = (standard**2).sum() / variance - (self.used - edf)
        scores = [excess / xp.sqrt(2 * self.used)]
        fourths = ((standard**2) ** 2).sum()
        for length in _BLOCKS:
            blocks = standard.reshape(-1, length)
            squares, count = matmul(blocks**2, xp.ones(length, blocks.dtype)), self.used / length
            # The fit takes about `edf` from the sums' degrees of freedom, but never more than all.
            products = (matmul(blocks, xp.ones(length, blocks.dtype)) ** 2 - squares).sum() / (
                length * variance
            )
            excess = products - count * xp.expm1(-edf / count) - edf / length
            # This estimate of its variance holds where the rows' own variances differ.
            spread = 2 * ((squares**2).sum() - fourths) / (length * variance) ** 2
            scores.append(excess / xp.sqrt(spread + _LEAST_SPREAD))
        rejected = xp.stack(scores) > _LACK_OF_FIT
        return LackOfFit(rejected.any(), rejected[1:].any())


def bin_residuals(curve: Curve, residual: FloatArray, precision: FloatArray) -> ResidualBins:
    """Bin the rows of positive `precision`, which is 1 / variance up to a constant."""
    xp, x = namespace(curve, residual), curve.x.filled().astype(residual.dtype)
    rows, place = len(x), np.arange(len(x), dtype=np.int32)
    size = min(rows + -rows % _BLOCKS[-1], _MOST_BINS)
    used = precision > 0
    if curve.level is None:
        level, order = xp.zeros(rows, np.int32), xp.argsort(xp.where(used, x, np.inf))
    else:
        level, order = curve.level, xp.lexsort((x, curve.level, ~used))
    x, level, used = x[order], level[order], used[order]
    new_level = xp.append(True, level[1:] != level[:-1])
    is_first = (new_level | xp.append(True, x[1:] != x[:-1])) & used
    # A bin starts at the first new x in each equal share of the rows, and at each new level.
    shares = xp.minimum((size - curve.levels * (rows > size)) / xp.maximum(used.sum(), 1), 1)
    share = xp.maximum.accumulate(xp.where(is_first, (place * shares).astype(np.int32), 0))
    starts = is_first & (new_level | xp.append(True, share[1:] != share[:-1]))
    in_order = xp.clip(starts.cumsum(dtype=np.int32) - 1, 0, size - 1)
    of_row = scatter_sum(in_order, order, rows).astype(np.int32)

    by = 1 if curve.by is None else curve.by.astype(residual.dtype)
    mass = scatter_sum(precision * by**2, of_row, size)
    mean = scatter_sum(precision * by * residual, of_row, size) / xp.where(mass > 0, mass, 1)
    return ResidualBins(
        of_row=of_row,
        x=scatter_sum(xp.where(starts, x, 0), in_order, size),
        level=scatter_sum(xp.where(starts, level, 0), in_order, size).astype(np.int32),
        residual=mean,
        root_precision=xp.sqrt(mass),
        within=(precision * (residual - by * mean[of_row]) ** 2).sum(),
        within_df=used.sum(dtype=x.dtype) - (mass > 0).sum(dtype=x.dtype),
    )
