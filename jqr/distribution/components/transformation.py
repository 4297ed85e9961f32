"""A monotone transformation of the response: none, a shifted logarithm, or a shifted logit.

These are Johnson's (1949) S_L and S_B systems. An origin is measured from an end of the data, or is
a natural one: 0, or the 1 or 100 of a share. Well beyond the data the transformation continues as a
line, so that it cannot turn a tail of the errors into an infinite mean.
"""

from typing import NamedTuple

import numpy as np

from jqr.additive.pooled.errors import expit
from jqr.core.dispatch import FloatArray, namespace

_END = 0.002  # The share of the rows beyond each end, which may be wild.
_CURVED = 0.9  # It is curved for this share of the way from an end of the data to an origin.
_LEAST_INSIDE = 5  # Rows. A nearer origin would win by the likelihood of the one row next to it.
_RANGES = 2  # Toward no origin, T is curved for this many ranges of the data.


class Transformation(NamedTuple):
    """T(y) = (log(1 + p d) - log(1 - q d)) / (p + q) for d = y - centre, so T'(centre) = 1.

    Attributes:
        centre: The median.
        below, above: p and q, the reciprocal distances from the centre to each origin, or 0.
        low, high: The values of d outside which T is a line.
    """

    centre: FloatArray
    below: FloatArray
    above: FloatArray
    low: FloatArray
    high: FloatArray

    def _curve(self, d: FloatArray) -> FloatArray:
        xp, rate = namespace(self, d), self.below + self.above
        logit = xp.log1p(self.below * d) - xp.log1p(-self.above * d)
        return xp.where(rate > 0, logit / xp.where(rate > 0, rate, 1), d)

    def _slope(self, d: FloatArray) -> FloatArray:
        return 1 / ((1 + self.below * d) * (1 - self.above * d))

    def derivative(self, y: FloatArray) -> FloatArray:
        return self._slope(namespace(self, y).clip(y - self.centre, self.low, self.high))

    def apply(self, y: FloatArray) -> FloatArray:
        d = y - self.centre
        inner = namespace(self, y).clip(d, self.low, self.high)
        return self._curve(inner) + self._slope(inner) * (d - inner)

    def undo(self, t: FloatArray) -> FloatArray:
        xp, rate = namespace(self, t), self.below + self.above
        if xp is np and not rate:
            return self.centre + t
        inner = xp.clip(t, self._curve(self.low), self._curve(self.high))
        growth = xp.expm1(rate * inner)
        d = xp.where(rate > 0, growth / xp.where(rate > 0, rate + self.above * growth, 1), inner)
        return self.centre + d + (t - inner) / self._slope(d)


class SortedResponse(NamedTuple):
    """The response in order, the share of the weight up to each row, and the natural origins."""

    values: FloatArray
    share: FloatArray
    natural: FloatArray

    @staticmethod
    def of(y: FloatArray, weight: FloatArray, natural: FloatArray) -> "SortedResponse":
        order = namespace(y, weight).argsort(y)
        return SortedResponse(y[order], weight[order].cumsum() / weight.sum(), natural)

    def _quantile(self, level: FloatArray | float) -> FloatArray:
        xp = namespace(self, level)
        # The irregular factor keeps rounding from deciding between two rows.
        level = xp.clip(level * (1 - np.e / 1e5), _END / 100, 1 - _END / 100)
        return self.values[(self.share < level).sum()]

    def _share(self, rows: FloatArray) -> FloatArray:
        return namespace(self).where(rows, self.share, 0).max()

    def transformation(self, logits: FloatArray) -> Transformation:
        """The one whose two origins are set by a pair of `logits`, or are absent at inf.

        An origin lies as far outside its end of the data as the quantile at expit(logit) of the
        other rows, counted from that end, lies inside. At -inf it is the natural one.
        """
        xp = namespace(self, logits)
        rows = (xp.diff(self.share) > 0).sum(dtype=logits.dtype) + 1
        levels = xp.maximum(expit(logits), xp.minimum(_LEAST_INSIDE / rows, 0.5))
        first, centre, last = (self._quantile(level) for level in (_END, 0.5, 1 - _END))
        start, stop = self._share(self.values <= first), self._share(self.values < last)
        inside = (
            self._quantile(start + levels[0] * (1 - start)),
            self._quantile(stop * (1 - levels[1])),
        )
        gaps = xp.stack([inside[0] - first, last - inside[1]])
        natural = xp.stack([first - self.natural[0], self.natural[1] - last])
        gaps = xp.where(logits == -np.inf, xp.where(natural < np.inf, natural, 0), gaps)
        ends, exists = xp.stack([centre - first, last - centre]), (logits < np.inf) & (gaps > 0)
        below, above = xp.where(exists, 1 / xp.where(exists, ends + gaps, 1), 0)
        low, high = ends + xp.where(exists, _CURVED * gaps, _RANGES * (last - first))
        return Transformation(centre, below, above, -low, high)
