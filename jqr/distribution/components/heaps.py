"""Heaps: inner values, such as no change or 40 hours, with far more mass than their neighbours.

Spread over its own small interval, a heap would be a spike that no smooth law can follow. So the
latent axis is stretched there, until the heap has the density of the values around it.
"""

from typing import NamedTuple

import numpy as np

from jqr.core.dispatch import FloatArray, namespace

_AROUND = 0.08  # The share of the rows on each side from which that density is found.
_END = 0.002  # The share beyond each end of the rows, which may be wild.
_LEAST_STRETCH = 2.0  # A value is a heap if its interval needs to be this many times as long.


class Heaps(NamedTuple):
    """A piecewise linear map, by what it has `added` at each of its `knots`. Both are in order."""

    knots: FloatArray
    added: FloatArray

    @staticmethod
    def of(latent: FloatArray, weight: FloatArray, lower: FloatArray, upper: FloatArray) -> "Heaps":
        """From the rows, and the atoms' intervals in order, with repeats and infinities."""
        xp, used = namespace(latent, weight), weight > 0
        if xp is np and not xp.isfinite(lower).any():
            return Heaps(*np.zeros((2, 2 * len(lower))))
        most = xp.where(used, latent, -np.inf).max()
        order = xp.argsort(xp.where(used, latent, np.inf))
        ordered, share = xp.where(used, latent, most)[order], weight[order].cumsum() / weight.sum()
        knots = xp.stack([lower, upper], 1).ravel()
        knots = xp.maximum.accumulate(xp.where(knots < np.inf, knots, xp.minimum(knots[0], most)))
        start, stop = knots[::2], knots[1::2]
        first, last = (
            xp.pad(share, (1, 0))[xp.searchsorted(ordered, end)] for end in (start, stop)
        )
        before = xp.clip(first - _AROUND, xp.minimum(first, _END), 1)
        after = xp.clip(last + _AROUND, 0, xp.maximum(last, 1 - _END))
        sides = xp.stack([first - before, after - last])
        widths = xp.stack(
            [start - xp.interp(before, share, ordered), xp.interp(after, share, ordered) - stop]
        )
        # A heap stands above both sides, so the denser one counts. A value at an end is none.
        sparsity = xp.where(sides > _END, widths / xp.maximum(sides, _END), 0).min(0)
        needed = (last - first) * sparsity
        extra = xp.where(needed > _LEAST_STRETCH * (stop - start), needed - (stop - start), 0)
        return Heaps(knots, xp.stack([0 * extra, extra], 1).ravel().cumsum())

    def stretched(self, latent: FloatArray) -> FloatArray:
        xp = namespace(self, latent)
        if xp is np and not self.added[-1]:
            return latent
        return latent + xp.interp(latent, self.knots, self.added)

    def restored(self, latent: FloatArray) -> FloatArray:
        """The inverse of `stretched`."""
        return Heaps(self.knots + self.added, -self.added).stretched(latent)
