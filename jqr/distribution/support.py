"""The values that the response can take: its bounds, its atoms, and any lattice that it lies on.

The model is of a continuous latent response, which a monotone map turns into the observed one. An
atom at an end is a censoring point. A lattice, as of counts, is a rounding.
"""

from typing import NamedTuple

import numpy as np

from jqr.additive.pooled.atoms import Atoms, evenly_spread, find_atoms
from jqr.core.arrays import constant
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, is_traced, namespace
from jqr.core.losses import QUANTILE

# A lattice counts if at most this share of the rows are distinct, and the quartiles are at most
# this many steps apart. A finer rounding changes no quantile by a hundredth of the spread.
_MOST_DISTINCT, _MOST_STEPS = 0.9, 200
_OFF_LATTICE = 1e-3  # In steps. It covers the rounding of decimals in float32.
_NEAR_BOUND = 0.9  # The share of 1 or 100 that proportions or percentages must reach.


class Bound(NamedTuple):
    """A lower limit. From `knee` down, the response approaches it exponentially.

    If the two are equal it is reached, and is an atom. Both are -inf if there is no limit.
    """

    value: FloatArray
    knee: FloatArray

    def _room(self) -> tuple[BoolArray, FloatArray, FloatArray]:
        xp, is_soft = namespace(self), self.knee > self.value
        value, knee = xp.where(is_soft, self.value, 0), xp.where(is_soft, self.knee, 1)
        return is_soft, value, knee - value

    def apply(self, latent: FloatArray) -> FloatArray:
        xp, (is_soft, value, room) = namespace(self, latent), self._room()
        near = value + room * xp.exp(xp.minimum((latent - value) / room - 1, 0))
        return xp.where(is_soft & (latent < self.knee), near, xp.maximum(latent, self.value))

    def undo(self, y: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The latent value of a y above the limit, and its derivative."""
        xp, (is_soft, value, room) = namespace(self, y), self._room()
        is_near = is_soft & (y < self.knee) & (y > self.value)
        share = xp.where(is_near, (y - value) / room, 1)
        return xp.where(is_near, value + room * (1 + xp.log(share)), y), 1 / share


class LatentInterval(NamedTuple):
    """Y < y where the latent response is below `lower`, and Y <= y where it is below `upper`."""

    lower: FloatArray
    upper: FloatArray
    slope: FloatArray  # The derivative of the latent response in y, if the two are equal.


class Support(NamedTuple):
    """In standard units.

    Attributes:
        atoms: Those of a response that is on no lattice.
        origin, step: A point of the lattice, and its spacing. That is 0 if there is none.
        floor: The lower bound.
        ceiling: The lower bound of minus the response.
    """

    atoms: Atoms
    origin: FloatArray
    step: FloatArray
    floor: Bound
    ceiling: Bound

    @staticmethod
    def of(y: FloatArray, weight: FloatArray, zero: FloatArray) -> "Support":
        """From the rows. A response that is never below `zero` is taken to be bounded there."""
        xp, atoms, used = namespace(y, weight), find_atoms(y, weight), weight > 0
        least, most = xp.where(used, y, np.inf).min(), xp.where(used, y, -np.inf).max()
        at_end = (atoms.is_least & (y == least)) | (atoms.is_greatest & (y == most))
        step = _lattice_step(y, weight, at_end)
        spacing = xp.where(step > 0, step, 1)
        on_lattice = least - step * xp.floor((least - zero) / spacing + _OFF_LATTICE)
        floor = xp.where(least >= zero, xp.where(step > 0, on_lattice, zero), -np.inf)
        floor = xp.where(atoms.is_least, least, floor)
        knee = xp.where((step > 0) | (floor == -np.inf), floor, (floor + least) / 2)
        ceiling = xp.where(atoms.is_greatest, -most, -np.inf)
        return Support(atoms, least, step, Bound(floor, knee), Bound(ceiling, ceiling))

    @property
    def is_discrete(self) -> BoolArray:
        """Whether any value is an atom."""
        return self.atoms.exist | (self.step > 0)

    def as_shares(self, y: FloatArray, weight: FloatArray, marks: FloatArray) -> "Support":
        """With an upper bound if y is a proportion or a percentage. `marks` are 0, 1 and 100."""
        xp, used = namespace(self, y), weight > 0
        most, wholes = xp.where(used, y, -np.inf).max(), marks[1:]
        fits = (most <= wholes) & (most - marks[0] > _NEAR_BOUND * (wholes - marks[0]))
        whole = xp.where(fits & (self.origin >= marks[0]), wholes, np.inf).min()
        whole = xp.where(self.atoms.is_greatest | (self.step > 0), -self.ceiling.value, whole)
        return self._replace(ceiling=Bound(-whole, -(whole + most) / 2))

    def spread(self, y: FloatArray, weight: FloatArray, rank: IntArray) -> FloatArray:
        """The latent response. Rows on an atom at an end stay tied, for a fit to spread outward."""
        xp, fixed, used = namespace(self, y), constant(y), weight > 0
        lowest = self.atoms.is_least & (fixed == self.floor.value)
        highest = self.atoms.is_greatest & (-fixed == self.ceiling.value)
        jittered = fixed + self.step * (evenly_spread(rank, y.dtype) - 0.5)
        latent = xp.where(self.step > 0, jittered, self.atoms.spread(fixed, rank))
        latent = xp.where(lowest | highest, fixed, latent)
        # A fit ends their interval halfway to the next value, which must be the edge of their cell.
        above = xp.where(used & ~lowest, latent, np.inf).min()
        below = xp.where(used & ~highest, latent, -np.inf).max()
        latent = xp.where(lowest & (self.step > 0), 2 * fixed + self.step - above, latent)
        latent = xp.where(highest & (self.step > 0), 2 * fixed - self.step - below, latent)
        return latent + (y - fixed)

    def observed(self, latent: FloatArray) -> FloatArray:
        """The response at latent values. An atom passes derivatives through."""
        xp, fixed = namespace(self, latent), constant(latent)
        cells = xp.round((fixed - self.origin) / xp.where(self.step > 0, self.step, 1))
        rounded = self.origin + self.step * cells + (latent - fixed if is_traced(latent) else 0)
        if xp is not np or self.is_discrete:
            latent = xp.where(self.step > 0, rounded, self.atoms.snapped(latent))
        return -self.ceiling.apply(-self.floor.apply(latent))

    def interval(self, y: FloatArray) -> LatentInterval:
        """The latent values that give each y."""
        xp, atom = namespace(self, y), self.atoms.snapped(y)
        start, stop = (atom + end for end in self.atoms.reach(constant(atom)))
        lower, upper = xp.where(y > atom, stop, start), xp.where(y >= atom, stop, start)
        cells = (y - self.origin) / xp.where(self.step > 0, self.step, 1)
        edges = xp.ceil(cells - _OFF_LATTICE) - 0.5, xp.floor(cells + _OFF_LATTICE) + 0.5
        ends, slope = [], 1
        for edge, end in zip(edges, (lower, upper), strict=True):
            end, below = self.floor.undo(
                xp.where(self.step > 0, self.origin + self.step * edge, end)
            )
            end, above = self.ceiling.undo(-end)
            ends, slope = [*ends, -end], below * above
        # The tolerance keeps a lattice's first point, which is computed, level with the data's own.
        floor, ceiling, near = self.floor, self.ceiling, _OFF_LATTICE * self.step
        too_low = (y < floor.value - near) | ((y == floor.value) & (floor.knee > floor.value))
        too_high = (-y < ceiling.value) | ((-y == ceiling.value) & (ceiling.knee > ceiling.value))
        lower = xp.where(y <= floor.value + near, -np.inf, xp.where(too_high, np.inf, ends[0]))
        upper = xp.where(-y <= ceiling.value, np.inf, xp.where(too_low, -np.inf, ends[1]))
        return LatentInterval(lower, upper, slope)


def _lattice_step(y: FloatArray, weight: FloatArray, at_end: BoolArray) -> FloatArray:
    """The spacing of a coarse lattice that holds every y, or else 0."""
    xp, used, eps = namespace(y, weight), weight > 0, np.finfo(y.dtype).eps
    ordered = xp.sort(xp.where(used, y, xp.where(used, y, -np.inf).max()))
    gaps, span = xp.diff(ordered, append=ordered[-1:]), ordered[-1] - ordered[0]
    is_gap = gaps > 8 * eps * abs(ordered)
    least = xp.where(is_gap.any(), xp.where(is_gap, gaps, np.inf).min(), 1)
    step = span / xp.maximum(xp.round(span / least), 1)
    cells = (ordered - ordered[0]) / xp.where(step > 0, step, 1)
    inner = xp.where(at_end, eps, 1) * weight
    first, third = (QUANTILE.best_constant(y, level, inner) for level in (0.25, 0.75))
    holds = (abs(cells - xp.round(cells)) < _OFF_LATTICE).all()
    holds &= (is_gap.sum() < _MOST_DISTINCT * used.sum() - 1) & (
        third - first <= _MOST_STEPS * step
    )
    return xp.where(holds, step, 0)
