"""Monotone maps of a covariate's range onto itself, which give a spline uneven knots.

A spline with equal knots in t = warp(u) has them close together in u where the warp is steep. Every
warp here is a mixture of Cauchy distribution functions, which is smooth, and can be a line, nearly
a logarithm, or a smoothed rank.
"""

from typing import NamedTuple

import numpy as np

from jqr.core.arrays import stacked
from jqr.core.dispatch import BoolArray, FloatArray, namespace

COMPONENTS = 8  # Enough to follow a logarithm over six decades with a ripple of 1%.
_FLAT_WIDTH = 1e4  # Over [0, 1], a component this wide is a line to 1e-8.
# The logarithms start this far outside the data: as far as these shares of the values lie inside.
_LOG_OFFSETS = (0.02, 0.3)
# Values are evenly spread if no quantile is further than this share of the range from a uniform
# sample's. Those of 100 uniform values pass 98 times in 100.
_EVEN = 0.15
_CROWDED = 0.6  # At this distance, most values lie in one of five equal intervals.


class Warp(NamedTuple):
    """t(u) is sum_j arctan((u - centres_j) / widths_j), rescaled to map [0, 1] onto itself."""

    centres: FloatArray
    widths: FloatArray

    def __call__(self, u: FloatArray) -> FloatArray:
        """t at the vector u. Outside [0, 1] it goes on along its tangent."""
        xp, ends = namespace(self, u), np.array([0, 1], u.dtype)
        centres, widths = (
            self.centres.astype(u.dtype)[:, None],
            self.widths.astype(u.dtype)[:, None],
        )
        inside = xp.where(u < 0, 0, xp.where(u > 1, 1, u))
        low, high = xp.arctan((ends[None] - centres) / widths).sum(0)
        slopes = (widths / (widths**2 + (ends[None] - centres) ** 2)).sum(0)
        t = xp.arctan((inside[None] - centres) / widths).sum(0)
        return (t + (u - inside) * xp.where(u < 0, slopes[0], slopes[1]) - low) / (high - low)


class WarpChoices(NamedTuple):
    """The warps that suit some values, and how far those values are from evenly spread."""

    warps: Warp  # Along a first axis: the identity, two logarithms and the smoothed rank.
    unevenness: FloatArray  # Kolmogorov's distance from the uniform distribution.

    @property
    def uneven(self) -> BoolArray:
        return self.unevenness > _EVEN

    @property
    def crowded(self) -> BoolArray:
        return self.unevenness > _CROWDED


def identity(like: FloatArray) -> Warp:
    """The warp that changes nothing, in the library and type of an array."""
    centres = namespace(like).full(COMPONENTS, 0.5, like.dtype)
    return Warp(centres, 2 * _FLAT_WIDTH * centres)


def warp_choices(u: FloatArray, used: BoolArray) -> WarpChoices:
    """The candidate warps for the values u in [0, 1] that are `used`."""
    xp = namespace(u, used)
    ordered, last = xp.sort(xp.where(used, u, 1)), xp.maximum(used.sum() - 1, 0).astype(u.dtype)

    def quantiles(levels: np.ndarray) -> FloatArray:
        return xp.interp(levels.astype(u.dtype) * last, xp.arange(len(u), dtype=u.dtype), ordered)

    levels = (np.arange(COMPONENTS, dtype=u.dtype) + 0.5) / COMPONENTS
    centres = quantiles(levels)
    distance = xp.abs(centres[:, None] - centres[None])
    rank = Warp(centres, xp.where(distance > 0, distance, 1).min(1))

    # A sum of arctangents whose widths are in geometric progression is a logarithm between them.
    tail_above, logarithms = centres.mean() < 0.5, []
    for share in _LOG_OFFSETS:
        lower, upper = quantiles(np.array([share, 1 - share]))
        offset = xp.where(tail_above, lower, 1 - upper)
        offset = xp.where(offset > 0, offset, rank.widths.min() / 10)  # The end is a tied value.
        widths = offset / 5 * (25 / offset) ** np.linspace(0, 1, COMPONENTS, dtype=u.dtype)
        logarithms.append(Warp(0 * widths + xp.where(tail_above, -offset, 1 + offset), widths))
    return WarpChoices(stacked([identity(u), *logarithms, rank]), xp.abs(centres - levels).max())
