"""Kernels, and the expansions that let one set of moments serve a run of evaluation points.

Every kernel separates as K(u - d) = sum_p coefficient_p(d) carrier(u) u^p. A sum over rows at any
shift d then follows from the rows' moments, without another visit to the rows.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class Compact:
    """K(u) = (1 - |u|^inner)^outer on [-1, 1]. The usual constant factor changes no fit."""

    inner: int
    outer: int
    reach: ClassVar[float] = 1.0
    stride: ClassVar[float] = 2.0  # No row stays inside the window over a longer run of points.

    @property
    def kinks(self) -> tuple[float, ...]:
        """Where K passes from one polynomial to another."""
        return (-1.0, 0.0, 1.0) if self.inner % 2 else (-1.0, 1.0)

    @property
    def order(self) -> int:
        """The number of powers in the expansion."""
        return self.inner * self.outer + 1

    def __call__(self, u: Array) -> Array:
        return jnp.where(abs(u) <= 1, (1 - jnp.minimum(abs(u), 1) ** self.inner) ** self.outer, 0)

    def integral(self, power: int, exponent: int = 1) -> float:
        """The integral of |u|^power K(u)^exponent."""
        outer = self.outer * exponent
        return sum(
            2 * (-1) ** j * math.comb(outer, j) / (j * self.inner + power + 1)
            for j in range(outer + 1)
        )

    def carriers(self, u: Array, piece: Array) -> list[Array]:
        """One carrier for the even powers of |u| and, if there are any, one for the odd powers.

        `piece` is u as seen from a point of the run: it says which polynomial the row is on.
        """
        even = jnp.where(abs(piece) <= 1, jnp.ones_like(u), 0)
        return [even, jnp.where(piece < 0, -even, even)] if self.inner % 2 else [even]

    def coefficients(self, shift: Array) -> list[list[Array]]:
        """For each carrier, the coefficient of each power of u in K(u - shift)."""
        table = [[jnp.zeros_like(shift)] * self.order for _ in range(1 + self.inner % 2)]
        for j in range(self.outer + 1):
            power, factor = j * self.inner, (-1) ** j * math.comb(self.outer, j)
            for p in range(power + 1):
                table[power % 2][p] += factor * math.comb(power, p) * (-shift) ** (power - p)
        return table


@dataclass(frozen=True)
class Gaussian:
    """K(u) = exp(-u^2 / 2)."""

    kinks: ClassVar[tuple[float, ...]] = ()
    reach: ClassVar[float] = 39.0  # K underflows here.
    # Shifts within a run are at most 1/2, where twenty terms of exp(u d) are exact to rounding.
    stride: ClassVar[float] = 1.0
    order: ClassVar[int] = 20

    def __call__(self, u: Array) -> Array:
        return jnp.exp(-0.5 * u * u)

    def integral(self, power: int, exponent: int = 1) -> float:
        return math.gamma((power + 1) / 2) * (2 / exponent) ** ((power + 1) / 2)

    def carriers(self, u: Array, piece: Array) -> list[Array]:
        return [self(u)]

    def coefficients(self, shift: Array) -> list[list[Array]]:
        return [[self(shift) * shift**p * (1 / math.factorial(p)) for p in range(self.order)]]


Kernel = Compact | Gaussian

KERNELS: dict[str, Kernel] = {
    "epanechnikov": Compact(2, 1),
    "gaussian": Gaussian(),
    "biweight": Compact(2, 2),
    "triweight": Compact(2, 3),
    "tricube": Compact(3, 3),
    "triangular": Compact(1, 1),
    "uniform": Compact(2, 0),
}


def canonical(kernel: Kernel) -> float:
    """(R(K) / mu_2(K)^2)^(1/5): kernels smooth alike at bandwidths in this proportion."""
    return (kernel.integral(0, 2) / kernel.integral(2) ** 2) ** 0.2
