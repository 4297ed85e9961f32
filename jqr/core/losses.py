"""The losses, as functions of the residual r, the level tau and a smoothing width in r's units.

A new loss is a subclass of `Loss`, with an instance in `LOSSES`.
"""

__lazy_modules__ = ["scipy"]

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, override

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import log_ndtr, ndtr, ndtri
from scipy import special

from jqr.core import checks
from jqr.core.arrays import weighted_mean
from jqr.core.control import repeat
from jqr.core.dispatch import FloatArray, namespace

_NEWTON_STEPS = 15  # For the best constant. The asymmetric squared loss needs under ten.
# Below this share of the total weight, a cumulative sum is taken to have reached tau.
_ROUNDING = 1e-7


def asymmetry[A: FloatArray](r: A, tau: FloatArray | float) -> A:
    """w(r): tau at or above the curve, 1 - tau below it."""
    return namespace(r, tau).where(r < 0, 1 - tau, tau)


def normal_density[A: FloatArray](z: A) -> A:
    """The standard normal density."""
    return namespace(z).exp(-0.5 * z * z) * (1 / math.sqrt(2 * math.pi))


def normal_cdf[A: FloatArray](z: A) -> A:
    """The standard normal distribution function."""
    return namespace(z).asarray((special.ndtr if namespace(z) is np else ndtr)(z))


def log_normal_cdf[A: FloatArray](z: A) -> A:
    """Its logarithm, which does not underflow."""
    return namespace(z).asarray((special.log_ndtr if namespace(z) is np else log_ndtr)(z))


def normal_quantile[A: FloatArray](p: A) -> A:
    """The standard normal quantile function."""
    return namespace(p).asarray((special.ndtri if namespace(p) is np else ndtri)(p))


@dataclass(frozen=True)
class Loss(ABC):
    """A convex loss rho(r), whose minimiser is the statistic at level tau.

    Attributes:
        name: What `loss=` calls it, and what a model file records.
        symbol: The first letter of an output column, as in q0.9.
        power: rho(c r) = c^power rho(r), which gives the units of a loss and of a lambda.
        kinked: Whether rho is piecewise linear. Newton's method then needs a positive width, and
            the exact minimiser is that of a linear program. Other losses ignore the width.
        piecewise_quadratic: Whether the curvature depends only on the sign of r, so that a solver
            need revisit only the rows that change sides.
    """

    name: ClassVar[str]
    symbol: ClassVar[str]
    power: ClassVar[int]
    kinked: ClassVar[bool] = False
    piecewise_quadratic: ClassVar[bool] = False

    @abstractmethod
    def value[A: FloatArray](
        self, r: A, tau: FloatArray | float, width: FloatArray | None = None
    ) -> A:
        """rho(r), smoothed if there is a width."""

    @abstractmethod
    def score[A: FloatArray](
        self, r: A, tau: FloatArray | float, width: FloatArray | None = None
    ) -> A:
        """The derivative of `value` in r."""

    @abstractmethod
    def curvature[A: FloatArray](
        self, r: A, tau: FloatArray | float, width: FloatArray | None = None
    ) -> A:
        """The second derivative of `value` in r."""

    def curvature_bound(self, r: Array, tau: Array, width: Array) -> Array:
        """A curvature with which a Newton step cannot overshoot by much."""
        return self.curvature(r, tau, width)

    def best_constant[A: FloatArray](self, y: A, tau: FloatArray | float, weight: FloatArray) -> A:
        """The c that minimises sum weight rho(y - c). The sum is along the last axis."""
        xp = namespace(y, tau, weight)

        def total(values: FloatArray) -> FloatArray:
            return (weight * values).sum(-1, keepdims=True)

        def newton_step(c: FloatArray) -> FloatArray:
            score, curvature = self.score(y - c, tau), self.curvature(y - c, tau)
            return c + xp.nan_to_num(total(score) / total(curvature))

        mean = total(y + 0 * tau) / weight.sum(-1, keepdims=True)
        return xp.squeeze(repeat(xp, _NEWTON_STEPS, newton_step, mean), -1)

    def inverse_curvature(self, r: Array, tau: Array, weight: Array) -> Array:
        """1 / E rho''(r) near the minimiser: the step that turns a mean score into a shift."""
        # From a level of 1/8 outward the floor binds: there a few rows hold all the curvature.
        return 1 / jnp.maximum(weighted_mean(weight, self.curvature(r, tau)), 0.25)


@dataclass(frozen=True)
class CheckLoss(Loss):
    """w(r) |r|, whose minimiser is the quantile (Koenker and Bassett 1978).

    With a width h it is averaged over normal noise: r (tau - Phi(-r/h)) + h phi(r/h).
    """

    name: ClassVar[str] = "quantile"
    symbol: ClassVar[str] = "q"
    power: ClassVar[int] = 1
    kinked: ClassVar[bool] = True

    @override
    def value[A: FloatArray](
        self, r: A, tau: FloatArray | float, width: FloatArray | None = None
    ) -> A:
        xp = namespace(r, tau)
        if width is None:
            return xp.multiply(asymmetry(r, tau), abs(r))
        return xp.multiply(r, self.score(r, tau, width)) + width * normal_density(r / width)

    @override
    def score[A: FloatArray](
        self, r: A, tau: FloatArray | float, width: FloatArray | None = None
    ) -> A:
        xp = namespace(r, tau)
        if width is None:
            return xp.where(r < 0, tau - 1, tau)
        erfc = special.erfc if namespace(r, width) is np else lax.erfc
        return xp.subtract(tau, 0.5 * erfc(r / width * math.sqrt(0.5)))

    @override
    def curvature[A: FloatArray](
        self, r: A, tau: FloatArray | float, width: FloatArray | None = None
    ) -> A:
        assert width is not None
        return namespace(r, width).divide(normal_density(r / width), width)

    @override
    def curvature_bound(self, r: Array, tau: Array, width: Array) -> Array:
        """That of reweighted least squares, 1 / (2 |r|), up to the largest curvature 0.4 / h."""
        return 0.5 / jnp.maximum(abs(r), 1.25 * width)

    @override
    def best_constant[A: FloatArray](self, y: A, tau: FloatArray | float, weight: FloatArray) -> A:
        """The least such c, for one vector y."""
        xp = namespace(y, tau, weight)
        order = xp.argsort(y)
        cumulative = xp.asarray(weight)[order].cumsum()
        return xp.asarray(y)[order[(cumulative < tau * cumulative[-1] * (1 - _ROUNDING)).sum()]]

    @override
    def inverse_curvature(self, r: Array, tau: Array, weight: Array) -> Array:
        """1 / density, for normal residuals with this mean loss."""
        most = 40 / jnp.minimum(tau, 1 - tau)  # It binds past level 0.003, where tails matter.
        risk = weighted_mean(weight, self.value(r, tau))
        return risk * jnp.minimum(normal_density(ndtri(tau)) ** -2, most)

    def taylor(self, r: Array, tau: Array, width: Array, order: int) -> list[Array]:
        """The coefficients of score(r - d width) in powers of d, up to `order`."""
        z = jnp.clip(r / width, -40, 40)  # The density is 0 there, and the powers stay finite.
        density = normal_density(z)
        hermite = [jnp.ones_like(z), z]
        for k in range(1, order - 1):
            hermite.append(z * hermite[k] - k * hermite[k - 1])
        later = [-density * hermite[k - 1] * (1 / math.factorial(k)) for k in range(1, order + 1)]
        return [self.score(r, tau, width), *later]


@dataclass(frozen=True)
class ExpectileLoss(Loss):
    """w(r) r^2, whose minimiser is the expectile (Newey and Powell 1987)."""

    name: ClassVar[str] = "expectile"
    symbol: ClassVar[str] = "e"
    power: ClassVar[int] = 2
    piecewise_quadratic: ClassVar[bool] = True

    @override
    def value[A: FloatArray](
        self, r: A, tau: FloatArray | float, width: FloatArray | None = None
    ) -> A:
        return namespace(r, tau).multiply(asymmetry(r, tau), r) * r

    @override
    def score[A: FloatArray](
        self, r: A, tau: FloatArray | float, width: FloatArray | None = None
    ) -> A:
        return namespace(r, tau).multiply(self.curvature(r, tau), r)

    @override
    def curvature[A: FloatArray](
        self, r: A, tau: FloatArray | float, width: FloatArray | None = None
    ) -> A:
        return 2 * namespace(r, tau).where(r < 0, 1 - tau, tau)


QUANTILE, EXPECTILE = CheckLoss(), ExpectileLoss()
LOSSES: dict[str, Loss] = {loss.name: loss for loss in (QUANTILE, EXPECTILE)}


def loss_named(name: str) -> Loss:
    """The loss that `loss=name` asks for."""
    checks.one_of("loss", name, LOSSES)
    return LOSSES[name]
