"""The losses, as functions of the residual r, the level tau and a width in the units of r."""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jqr.arrays import AnyArray, namespace


def asymmetry(r: AnyArray, tau: AnyArray) -> AnyArray:
    """w(r): tau at or above the curve, 1 - tau below it."""
    return namespace(r, tau).where(r < 0, 1 - tau, tau)


def check_loss(r: AnyArray, tau: AnyArray) -> AnyArray:
    return asymmetry(r, tau) * abs(r)


def normal_density(z: AnyArray) -> AnyArray:
    return namespace(z).exp(-0.5 * z * z) * (1 / math.sqrt(2 * math.pi))


@dataclass(frozen=True)
class Squared:
    """w(r) r^2, whose minimiser is the expectile. It has no use for the width."""

    power: ClassVar[int] = 2  # Of the units of r, in the loss.

    def value(self, r: AnyArray, tau: AnyArray, width: AnyArray) -> AnyArray:
        return asymmetry(r, tau) * r * r

    def slope(self, r: AnyArray, tau: AnyArray, width: AnyArray) -> AnyArray:
        return 2 * asymmetry(r, tau) * r

    def curvature(self, r: AnyArray, tau: AnyArray, width: AnyArray) -> AnyArray:
        return 2 * asymmetry(r, tau)

    def bound(self, r: Array, tau: Array, width: Array) -> Array:
        """A curvature with which a Newton step cannot overshoot by much."""
        return self.curvature(r, tau, width)


@dataclass(frozen=True)
class SmoothedCheck:
    """The check loss averaged over normal noise of standard deviation `width`."""

    power: ClassVar[int] = 1

    def value(self, r: Array, tau: Array, width: Array) -> Array:
        return r * self.slope(r, tau, width) + width * normal_density(r / width)

    def slope(self, r: Array, tau: Array, width: Array) -> Array:
        return tau - 0.5 * lax.erfc(r / width * math.sqrt(0.5))

    def curvature(self, r: AnyArray, tau: AnyArray, width: AnyArray) -> AnyArray:
        return normal_density(r / width) / width

    def bound(self, r: Array, tau: Array, width: Array) -> Array:
        return 0.5 / jnp.maximum(abs(r), 1.25 * width)

    def taylor(self, r: Array, tau: Array, width: Array, order: int) -> list[Array]:
        """The coefficients of slope(r - d width) in powers of d, up to `order`."""
        z = jnp.clip(r / width, -40, 40)  # The density is 0 there, and the powers stay finite.
        density = normal_density(z)
        hermite = [jnp.ones_like(z), z]
        for k in range(1, order - 1):
            hermite.append(z * hermite[k] - k * hermite[k - 1])
        later = [-density * hermite[k - 1] * (1 / math.factorial(k)) for k in range(1, order + 1)]
        return [self.slope(r, tau, width), *later]


Loss = Squared | SmoothedCheck
LOSSES: dict[str, Loss] = {"quantile": SmoothedCheck(), "expectile": Squared()}


def plain_loss(r: AnyArray, tau: AnyArray, loss: str) -> AnyArray:
    """The loss that a fit is judged by, which is never smoothed."""
    return check_loss(r, tau) if loss == "quantile" else Squared().value(r, tau, None)
