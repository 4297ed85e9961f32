"""The values that the response takes between any atoms at its ends: bounds, atoms and a lattice.

The model is of a continuous latent response, which a monotone map turns into the observed one. A
lattice, as of counts, is a rounding.
"""

from typing import NamedTuple

import numpy as np

from jqr.additive.pooled.atoms import MOST_ATOMS, Atoms, evenly_spread, find_atoms
from jqr.core.arrays import choose, constant
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, is_traced, namespace
from jqr.core.losses import QUANTILE
from jqr.distribution.components.heaps import Heaps
from jqr.distribution.components.hurdle import Ends

# A lattice counts if at most this share of the rows are distinct, and the quartiles are at most
# this many steps apart. A finer rounding changes no quantile by a hundredth of the spread. Counts
# are coarse where they are small, so it is enough that the lowest quarter spans a fourth as many.
_MOST_DISTINCT, _MOST_STEPS = 0.9, 200
_OFF_LATTICE = 1e-3  # In steps. It covers the rounding of decimals in float32.
_NEAR_BOUND = 0.9  # The share of 1 or 100 that proportions or percentages must reach.


class Bound(NamedTuple):
    """A lower limit. From `knee` down, the response approaches it along a hyperbola.

    If the two are equal it is reached, and is an atom. Both are -inf if there is no limit.
    """

    value: FloatArray
    knee: FloatArray

    @staticmethod
    def of(value: FloatArray, least: FloatArray, step: FloatArray) -> "Bound":
        """The knee is halfway to the `least` row. A lattice, of positive `step`, has none."""
        return Bound(value, namespace(value).where(step > 0, value, (value + least) / 2))

    def _room(self) -> tuple[BoolArray, FloatArray, FloatArray]:
        xp, is_soft = namespace(self), self.knee > self.value
        value, knee = xp.where(is_soft, self.value, 0), xp.where(is_soft, self.knee, 1)
        return is_soft, value, knee - value

    def apply(self, latent: FloatArray) -> FloatArray:
        xp, (is_soft, value, room) = namespace(self, latent), self._room()
        near = value + room / xp.maximum(2 - (latent - value) / room, 1)
        return xp.where(is_soft & (latent < self.knee), near, xp.maximum(latent, self.value))

    def undo(self, y: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The latent value of a y above the limit, and its derivative."""
        xp, (is_soft, value, room) = namespace(self, y), self._room()
        is_near = is_soft & (y < self.knee) & (y > self.value)
        share = xp.where(is_near, (y - value) / room, 1)
        return xp.where(is_near, value + room * (2 - 1 / share), y), share**-2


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
        heaps: Where the latent axis is stretched.
        floor: The lower bound.
        ceiling: The lower bound of minus the response.
    """

    atoms: Atoms
    origin: FloatArray
    step: FloatArray
    heaps: Heaps
    floor: Bound
    ceiling: Bound

    @staticmethod
    def of(y: FloatArray, weight: FloatArray, ends: Ends, zero: FloatArray) -> "Support":
        """From the rows. A response that is never below `zero` is taken to be bounded there."""
        xp, inner = namespace(y, weight), ends.between(y, weight)
        least, most = xp.where(inner > 0, y, np.inf).min(), xp.where(inner > 0, y, -np.inf).max()
        step = _lattice_step(y, weight, inner)
        on_lattice = least - step * xp.floor(
            (least - zero) / xp.where(step > 0, step, 1) + _OFF_LATTICE
        )
        floor = xp.where(least >= zero, xp.where(step > 0, on_lattice, zero), -np.inf)
        floor = xp.where(ends.exist[0], xp.minimum(ends.values[0] + step, least), floor)
        ceiling = xp.maximum(ends.values[1] - step, most)
        bounds = Bound.of(floor, least, step), Bound.of(-ceiling, -most, step)
        none = xp.zeros(2 * MOST_ATOMS, y.dtype)
        return Support(find_atoms(y, inner), least, step, Heaps(none, none), *bounds)

    def with_heaps(self, latent: FloatArray, weight: FloatArray) -> "Support":
        """From the rows' latent responses, as they are without any."""
        xp, atoms, half = namespace(self, latent), self.atoms, self.step / 2
        lower = xp.where(half > 0, atoms.value - half, atoms.lower)
        upper = xp.where(half > 0, atoms.value + half, atoms.upper)
        return self._replace(heaps=Heaps.of(latent, weight, lower, upper))

    @property
    def is_discrete(self) -> BoolArray:
        """Whether any value is an atom."""
        return self.atoms.exist | (self.step > 0)

    def as_shares(self, most: FloatArray, marks: FloatArray, is_bounded: BoolArray) -> "Support":
        """With a ceiling for a proportion, or a percentage that `is_bounded` or reaches 100.

        `most` is its greatest value, and `marks` are 0, 1 and 100.
        """
        whole = _whole(most, marks)
        is_lower = (whole < -self.ceiling.value) & (
            is_bounded | (whole < marks[2]) | (most == whole)
        )
        is_lower &= (self.floor.value >= marks[0]) & (self.step == 0)
        return self._replace(
            ceiling=choose(is_lower, Bound.of(-whole, -most, self.step), self.ceiling)
        )

    def spread(self, y: FloatArray, rank: IntArray) -> FloatArray:
        """The latent response, with each atom's rows spread out in the order of their `rank`."""
        jittered = y + self.step * (evenly_spread(rank, y.dtype) - 0.5)
        latent = namespace(self, y).where(self.step > 0, jittered, self.atoms.spread(y, rank))
        return self.heaps.stretched(constant(latent)) + (latent - constant(latent))

    def observed(self, latent: FloatArray) -> FloatArray:
        """The response at latent values. An atom passes derivatives through."""
        xp, latent = namespace(self, latent), self.heaps.restored(latent)
        fixed = constant(latent)
        cells = xp.round((fixed - self.origin) / xp.where(self.step > 0, self.step, 1))
        rounded = self.origin + self.step * cells + (latent - fixed if is_traced(latent) else 0)
        if xp is not np or self.is_discrete:
            latent = xp.where(self.step > 0, rounded, self.atoms.snapped(latent))
        return -self.ceiling.apply(-self.floor.apply(latent))

    def interval(self, y: FloatArray) -> LatentInterval:
        """The latent values that give each y."""
        xp, atom = namespace(self, y), self.atoms.snapped(y)
        start, stop = (atom + end for end in self.atoms.reach(constant(atom)))
        # An atom at an end of these values has all the latent ones beyond it.
        start = xp.where(self.atoms.is_least & (atom == self.atoms.value[0]), -np.inf, start)
        last = xp.where(self.atoms.value < np.inf, self.atoms.value, -np.inf).max()
        stop = xp.where(self.atoms.is_greatest & (atom == last), np.inf, stop)
        lower, upper = xp.where(y > atom, stop, start), xp.where(y >= atom, stop, start)
        cells = (y - self.origin) / xp.where(self.step > 0, self.step, 1)
        edges = xp.ceil(cells - _OFF_LATTICE) - 0.5, xp.floor(cells + _OFF_LATTICE) + 0.5
        ends: list[FloatArray] = []
        for edge, end in zip(edges, (lower, upper), strict=True):
            end, below = self.floor.undo(
                xp.where(self.step > 0, self.origin + self.step * edge, end)
            )
            end, above = self.ceiling.undo(-end)
            ends.append(self.heaps.stretched(-end))
        # The tolerance keeps a lattice's first point, which is computed, level with the data's own.
        floor, ceiling, near = self.floor, self.ceiling, _OFF_LATTICE * self.step
        too_low = (y < floor.value - near) | ((y == floor.value) & (floor.knee > floor.value))
        too_high = (-y < ceiling.value - near) | (
            (-y == ceiling.value) & (ceiling.knee > ceiling.value)
        )
        lower = xp.where(y <= floor.value + near, -np.inf, xp.where(too_high, np.inf, ends[0]))
        upper = xp.where(-y <= ceiling.value + near, np.inf, xp.where(too_low, -np.inf, ends[1]))
        return LatentInterval(lower, upper, below * above)


def _whole(most: FloatArray, marks: FloatArray) -> FloatArray:
    """1 or 100, if the greatest value is near enough below it to be a share; or else infinity."""
    wholes = marks[1:]
    fits = (most <= wholes) & (most - marks[0] > _NEAR_BOUND * (wholes - marks[0]))
    return namespace(most, marks).where(fits, wholes, np.inf).min()


def natural_origins(y: FloatArray, weight: FloatArray, marks: FloatArray) -> FloatArray:
    """0 for a positive response, and 1 or 100 for a share. One that is absent is infinite."""
    xp, used = namespace(y, weight, marks), weight > 0
    least, most = xp.where(used, y, np.inf).min(), xp.where(used, y, -np.inf).max()
    origins = xp.stack([marks[0], xp.where(most < marks[1], marks[1], _whole(most, marks))])
    return xp.where(least > marks[0], origins, np.array([-np.inf, np.inf], y.dtype))


def _lattice_step(y: FloatArray, weight: FloatArray, inner: FloatArray) -> FloatArray:
    """The spacing of a coarse lattice that holds every y, or else 0.

    The `inner` weights leave out the atoms at its ends.
    """
    xp, used, eps = namespace(y, weight), weight > 0, np.finfo(y.dtype).eps
    ordered = xp.sort(xp.where(used, y, xp.where(used, y, -np.inf).max()))
    gaps, span = xp.diff(ordered, append=ordered[-1:]), ordered[-1] - ordered[0]
    is_gap = gaps > 8 * eps * abs(ordered)
    least = xp.where(is_gap.any(), xp.where(is_gap, gaps, np.inf).min(), 1)
    step = span / xp.maximum(xp.round(span / least), 1)
    cells = (ordered - ordered[0]) / xp.where(step > 0, step, 1)
    first, third = (QUANTILE.best_constant(y, level, inner) for level in (0.25, 0.75))
    holds = (abs(cells - xp.round(cells)) < _OFF_LATTICE).all()
    holds &= is_gap.sum() < _MOST_DISTINCT * used.sum() - 1
    holds &= xp.minimum(third - first, 4 * (first - ordered[0])) <= _MOST_STEPS * step
    return xp.where(holds, step, 0)
