"""Kernels, and the expansions that let one set of moments serve neighbouring evaluation points.

Every kernel separates as K(u - d) = sum_p coefficient_p(d) envelope(u) u^p. A kernel-weighted sum
at any shift d then follows from the moments of the rows, without another pass over them.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class CompactKernel:
    """K(u) = (1 - |u|^inner)^outer on [-1, 1]. The usual constant factor changes no fit.

    Attributes:
        support: The |u| beyond which K is 0.
        max_shift: The longest range of evaluation points, in bandwidths, that one expansion
            serves. Over a longer range no row would stay inside the window.
    """

    inner: int
    outer: int
    support: ClassVar[float] = 1.0
    max_shift: ClassVar[float] = 2.0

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

    def envelopes(self, u: Array, piece: Array) -> list[Array]:
        """The envelope of the even powers of |u| and, if there are any, that of the odd powers.

        `piece` is u measured from one of the evaluation points that share the expansion. It
        tells which polynomial piece of K each row is on.
        """
        even = jnp.where(abs(piece) <= 1, jnp.ones_like(u), 0)
        return [even, jnp.where(piece < 0, -even, even)] if self.inner % 2 else [even]

    def coefficients(self, shift: Array) -> list[list[Array]]:
        """For each envelope, the coefficient of each power of u in K(u - shift)."""
        table = [[jnp.zeros_like(shift)] * self.order for _ in range(1 + self.inner % 2)]
        for j in range(self.outer + 1):
            power, factor = j * self.inner, (-1) ** j * math.comb(self.outer, j)
            for p in range(power + 1):
                table[power % 2][p] += factor * math.comb(power, p) * (-shift) ** (power - p)
        return table


@dataclass(frozen=True)
class GaussianKernel:
    """K(u) = exp(-u^2 / 2), with the attributes and methods of `CompactKernel`."""

    kinks: ClassVar[tuple[float, ...]] = ()
    support: ClassVar[float] = 39.0  # K underflows here.
    # Shifts from the middle are at most 1/2, where twenty terms of exp(u d) are exact to rounding.
    max_shift: ClassVar[float] = 1.0
    order: ClassVar[int] = 20

    def __call__(self, u: Array) -> Array:
        return jnp.exp(-0.5 * u * u)

    def integral(self, power: int, exponent: int = 1) -> float:
        return math.gamma((power + 1) / 2) * (2 / exponent) ** ((power + 1) / 2)

    def envelopes(self, u: Array, piece: Array) -> list[Array]:
        return [self(u)]

    def coefficients(self, shift: Array) -> list[list[Array]]:
        return [[self(shift) * shift**p * (1 / math.factorial(p)) for p in range(self.order)]]


type Kernel = CompactKernel | GaussianKernel
type KernelName = Literal[
    "epanechnikov", "gaussian", "biweight", "triweight", "tricube", "triangular", "uniform"
]

KERNELS: dict[str, Kernel] = {
    "epanechnikov": CompactKernel(2, 1),
    "gaussian": GaussianKernel(),
    "biweight": CompactKernel(2, 2),
    "triweight": CompactKernel(2, 3),
    "tricube": CompactKernel(3, 3),
    "triangular": CompactKernel(1, 1),
    "uniform": CompactKernel(2, 0),
}


def canonical_bandwidth(kernel: Kernel) -> float:
    """(R(K) / mu_2(K)^2)^(1/5). Kernels smooth alike at bandwidths in this proportion.

    References:
        Marron and Nolan (1988), Canonical kernels for density estimation.
    """
    return (kernel.integral(0, 2) / kernel.integral(2) ** 2) ** 0.2
