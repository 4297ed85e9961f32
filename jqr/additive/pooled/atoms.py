"""Atoms: values that the response takes with positive probability, such as zero or a count.

A quantile that falls on an atom is exactly that value, and its density is infinite. So each atom
is spread evenly over an interval around it, quantiles are fitted to that continuous response, and
the interval is then mapped back to its atom. A monotone map commutes with quantiles (Machado and
Santos Silva 2005, Quantiles for counts).
"""

from typing import NamedTuple

import numpy as np

from jqr.core.arrays import constant
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, is_traced, namespace
from jqr.core.scaling import Scale

# An atom has at least one part in this many of the weight. A lighter one can shift a curve's level
# by at most 0.01.
MOST_ATOMS = 50
_LEAST_ROWS = 5  # Fewer equal values arise by chance in rounded data.
# Among continuous values, an atom's interval reaches toward the quantile that is this share of its
# own probability away. The interval needs some length, and the curves in it are moved to the atom.
_REACH = 0.1
_GOLDEN = 2654435769  # 2^32 over the golden ratio. Its multiples fill an interval most evenly.


def evenly_spread(rank: IntArray, dtype: np.dtype) -> FloatArray:
    """A number in [0, 1] for each rank, such that any run of ranks fills that interval evenly."""
    return (rank.astype(np.uint32) * np.uint32(_GOLDEN)).astype(dtype) / 2.0**32


class Atoms(NamedTuple):
    """Each atom and its interval, in order, with repeats. Spare entries are infinite."""

    value: FloatArray
    lower: FloatArray
    upper: FloatArray
    is_least: BoolArray  # Whether the first atom is the least value of the response.
    is_greatest: BoolArray

    @property
    def exist(self) -> BoolArray:
        return self.value[0] < np.inf

    def in_units(self, scale: Scale) -> "Atoms":
        """Those of the response before it was standardised."""
        value, lower, upper = map(scale.undo, (self.value, self.lower, self.upper))
        return self._replace(value=value, lower=lower, upper=upper)

    def spread(self, y: FloatArray, rank: IntArray) -> FloatArray:
        """The response with its atoms spread out, by each row's `rank` in a fixed order."""
        lower, upper = self.reach(constant(y))
        return y + lower + evenly_spread(rank, y.dtype) * (upper - lower)

    def reach(self, y: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The ends of each row's interval, less its y. Both are 0 unless it is on an atom."""
        xp = namespace(self, y)
        own = xp.minimum(xp.searchsorted(self.value, y), MOST_ATOMS - 1)
        lower, upper = (
            xp.where(self.value[own] == y, end[own] - y, 0) for end in (self.lower, self.upper)
        )
        return lower, upper

    def snapped(self, curves: FloatArray) -> FloatArray:
        """The inverse of `spread`. It passes derivatives through."""
        xp, fixed = namespace(self, curves), constant(curves)
        value, lower, upper = (
            xp.asarray(part, curves.dtype) for part in (self.value, self.lower, self.upper)
        )
        last = xp.maximum((value < np.inf).sum() - 1, 0)
        own = xp.minimum(xp.searchsorted(upper, fixed), last)
        above = (lower[own] <= fixed) | (self.is_least & (own == 0))
        below = (fixed <= upper[own]) | (self.is_greatest & (own == last))
        derivative = curves - fixed if is_traced(curves) else 0
        return xp.where(above & below & self.exist, value[own] + derivative, curves)


def find_atoms(y: FloatArray, weight: FloatArray) -> Atoms:
    """The atoms among the rows of positive weight."""
    xp, used = namespace(y, weight), weight > 0
    order = xp.argsort(xp.where(used, y, np.inf))
    ordered, last = xp.where(used, y, np.inf)[order], used.sum() - 1
    below = xp.pad(weight[order].cumsum() / weight.sum(), (1, 0))

    def quantile(level: FloatArray) -> FloatArray:
        return ordered[xp.clip(xp.searchsorted(below, level) - 1, 0, last)]

    def ties(values: FloatArray) -> tuple[IntArray, IntArray]:
        return xp.searchsorted(ordered, values), xp.searchsorted(ordered, values, "right")

    # The levels are irregular, so that rounding cannot decide between two values.
    value = quantile((np.arange(MOST_ATOMS, dtype=y.dtype) + np.e / 5) / MOST_ATOMS)
    first, stop = ties(value)
    mass = below[stop] - below[first]
    is_atom = (mass > 0.999 / MOST_ATOMS) & (stop - first >= _LEAST_ROWS)
    is_least, is_greatest = first == 0, stop > last
    previous, following = ordered[xp.maximum(first - 1, 0)], ordered[xp.minimum(stop, last)]

    def edge(neighbour: FloatArray, further: FloatArray) -> FloatArray:
        start, end = ties(neighbour)
        is_continuous = (end - start < _LEAST_ROWS) & ~is_least & ~is_greatest
        return (value + xp.where(is_continuous, further, neighbour)) / 2

    lower = edge(previous, quantile(below[first] - _REACH * mass))
    upper = edge(following, quantile(below[stop] + _REACH * mass))
    # At an end there is room to give the atom the density of the values next to it.
    share = xp.minimum(mass, (1 - mass) / np.e)
    inward = xp.where(is_least, below[stop] + share, below[first] - share)
    length = abs(quantile(inward) - value) * mass / xp.where(share > 0, share, 1)
    # Beside a few rare values that density is so low that the interval would dwarf the data.
    length = xp.where(is_least & is_greatest, 1, xp.minimum(length, ordered[last] - ordered[0]))
    lower = xp.where(is_least, value - xp.maximum(length - (upper - value), upper - value), lower)
    upper = xp.where(
        is_greatest, value + xp.maximum(length - (value - lower), value - lower), upper
    )

    value, lower, upper = (xp.sort(xp.where(is_atom, v, np.inf)) for v in (value, lower, upper))
    return Atoms(value, lower, upper, (is_atom & is_least).any(), (is_atom & is_greatest).any())
