"""Simulated data with a known truth, and the oracles that judge a curve against it.

>>> model = abberger(1)
>>> x, y = model.sample(seed=0)
>>> model.excess_risk(x, model.quantile(x, 0.75), 0.75)
np.float64(0.0)
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
from scipy import optimize, stats

type Curve = Callable[[Any], Any]  # An elementwise function of a number or an array.
type Seed = int | Sequence[int] | np.random.Generator


@dataclass(frozen=True)
class Errors:
    """An error distribution.

    Attributes:
        draw: It gives n errors from a random generator.
        cdf: P(error <= t).
        shortfall: The lower partial moment E (t - error)+, which is the integral of the cdf.
    """

    draw: Callable[[np.random.Generator, int], np.ndarray]
    cdf: Curve
    shortfall: Curve

    @cache  # noqa: B019  The few instances live as long as the module.
    def quantile(self, tau: float) -> float:
        """The root of cdf(t) = tau."""
        return optimize.brentq(lambda t: self.cdf(t) - tau, -1e6, 1e6, xtol=1e-14)

    def expectile(self, tau: float) -> float:
        """The root of tau E (error - t)+ = (1 - tau) E (t - error)+."""
        mean = 1e4 - self.shortfall(np.float64(1e4))

        def balance(t: float) -> float:
            below = self.shortfall(np.float64(t))
            return tau * (below + mean - t) - (1 - tau) * below

        return optimize.brentq(balance, -1e3, 1e3)


def _normal_mixture(*parts: tuple[float, float, float]) -> Errors:
    """Components are (share, mean, standard deviation)."""
    shares, means, sds = np.transpose(parts)

    def draw(rng: np.random.Generator, n: int) -> np.ndarray:
        which = rng.choice(len(parts), n, p=shares)
        return rng.normal(means[which], sds[which])

    def shortfall(t: np.ndarray) -> np.ndarray:
        z = (np.asarray(t)[..., None] - means) / sds
        return (z * stats.norm.cdf(z) + stats.norm.pdf(z)) @ (shares * sds)

    def cdf(t: np.ndarray) -> np.ndarray:
        return stats.norm.cdf(np.asarray(t)[..., None], means, sds) @ shares

    return Errors(draw, cdf, shortfall)


def _lognormal_shortfall(t: np.ndarray) -> np.ndarray:
    value = np.maximum(t + 1, 1e-300)
    return value * stats.norm.cdf(np.log(value)) - np.exp(0.5) * stats.norm.cdf(np.log(value) - 1)


ERRORS = {
    "normal": _normal_mixture((1, 0, 1)),
    "t3": Errors(
        lambda rng, n: rng.standard_t(3, n),
        lambda t: stats.t.cdf(t, 3),
        lambda t: t * stats.t.cdf(t, 3) + (3 + t**2) / 2 * stats.t.pdf(t, 3),
    ),
    "lognormal": Errors(
        lambda rng, n: rng.lognormal(size=n) - 1,
        lambda t: stats.lognorm.cdf(t + 1, 1),
        _lognormal_shortfall,
    ),
    "mixture": _normal_mixture((0.7, -0.6, 0.5), (0.3, 1.4, 0.7)),
    "exponential": Errors(
        lambda rng, n: rng.exponential(size=n) - 1,
        lambda t: stats.expon.cdf(t + 1),
        lambda t: np.maximum(t + 1, 0) - stats.expon.cdf(t + 1),
    ),
}


@dataclass(frozen=True)
class LocationScaleModel:
    """y = location(x) + scale(x) error, at the x that `design(rng)` gives.

    The oracles take curves whose last axis runs over `x`, and return a loss for each curve.
    """

    design: Callable[[np.random.Generator], np.ndarray]
    location: Curve
    scale: Curve
    errors: Errors

    def sample(self, seed: Seed) -> tuple[np.ndarray, np.ndarray]:
        """One data set: x and y, each (rows,)."""
        rng = np.random.default_rng(seed)
        x = self.design(rng)
        return x, self.location(x) + self.scale(x) * self.errors.draw(rng, len(x))

    def quantile(self, x: np.ndarray, tau: float) -> np.ndarray:
        """The true quantile of y at each x."""
        return self.location(x) + self.scale(x) * self.errors.quantile(tau)

    def expectile(self, x: np.ndarray, tau: float) -> np.ndarray:
        """The true expectile of y at each x."""
        return self.location(x) + self.scale(x) * self.errors.expectile(tau)

    def ase(self, x: np.ndarray, curves: np.ndarray, tau: float) -> np.ndarray:
        """The average squared error."""
        return np.mean((curves - self.quantile(x, tau)) ** 2, axis=-1)

    def aawe(self, x: np.ndarray, curves: np.ndarray, tau: float) -> np.ndarray:
        """The average asymmetrically weighted error: the expected check loss, up to a constant."""
        standard = (curves - self.location(x)) / self.scale(x)
        return np.mean(self.scale(x) * self.errors.shortfall(standard) - tau * curves, axis=-1)

    def excess_risk(self, x: np.ndarray, curves: np.ndarray, tau: float) -> np.ndarray:
        """How much more check loss the curves expect on new responses than the true one does."""
        return self.aawe(x, curves, tau) - self.aawe(x, self.quantile(x, tau), tau)


def abberger(model: int, n: int = 400, *, stretch: bool = False) -> LocationScaleModel:
    """Abberger's simulation: exponential errors whose scale changes along x = 1..n.

    Args:
        model: 1, where the scale is periodic; or 2, where it grows exponentially.
        n: The number of rows.
        stretch: Let x = 1..n span what 1..400 does, so that only the sample size changes.

    Returns:
        The model, which gives samples and judges curves against the truth.

    References:
        Abberger, Penalizing function based bandwidth choice in nonparametric quantile regression.

    Example:
        >>> x, y = abberger(1).sample(seed=0)
        >>> x.shape, y.shape
        ((400,), (400,))
    """
    if model not in (1, 2):
        raise ValueError(f"model must be 1 or 2, not {model!r}.")
    pace = 400 / n if stretch else 1

    def scale(x: np.ndarray) -> np.ndarray:
        t = pace * x
        return 1 / (1.5 + np.sin(2 * np.pi * t / 100) if model == 1 else 10 * np.exp(-t / 200))

    return LocationScaleModel(
        lambda _: np.arange(1.0, n + 1), np.zeros_like, scale, ERRORS["exponential"]
    )


CURVES: dict[str, Curve] = {
    "smooth": lambda x: 2 * np.sin(2 * np.pi * x) + x,
    "peaked": lambda x: 2 * x + 4 * np.exp(-(((x - 0.45) / 0.05) ** 2)),
    "linear": lambda x: 3 * x,
}
SCALES: dict[str, Curve] = {
    "even": np.ones_like,
    "growing": lambda x: 0.3 + 1.5 * x,
    "waving": lambda x: np.exp(0.7 * np.sin(3 * np.pi * x)),
}


def scenario(
    n: int, curve: str, scale: str, errors: str, clustered: bool = False
) -> LocationScaleModel:
    """A location-scale model on x in [0, 1].

    Args:
        n: The number of rows.
        curve: The location: "smooth", "peaked" or "linear".
        scale: "even", "growing" or "waving".
        errors: "normal", "t3", "lognormal", "mixture" or "exponential".
        clustered: Draw x in four clumps, and not uniformly.

    Returns:
        The model, which gives samples and judges curves against the truth.

    Example:
        >>> scenario(100, "linear", "even", "normal").quantile(np.array([0.5]), 0.5).round(6)
        array([1.5])
    """

    def design(rng: np.random.Generator) -> np.ndarray:
        if not clustered:
            return rng.uniform(size=n)
        return rng.choice([0.1, 0.4, 0.52, 0.9], n) + 0.2 * (rng.beta(3, 3, n) - 0.5)

    return LocationScaleModel(design, CURVES[curve], SCALES[scale], ERRORS[errors])


@dataclass(frozen=True)
class Survey:
    """Children in districts, with y = location + scale error and a skewed error.

    Attributes:
        data: The columns, each (rows,). The response is "stunting".
        edges: The pairs of neighbouring districts, (edges, 2).
        polygons: Each district's outline, (4, 2).
        formula: The model with every covariate.
        location, scale: The truth at each row.
        errors: Their distribution.
    """

    data: dict[str, np.ndarray]
    edges: np.ndarray
    polygons: dict[int, np.ndarray]
    formula: str
    location: np.ndarray
    scale: np.ndarray
    errors: Errors

    def truth(self, tau: float, loss: Literal["quantile", "expectile"] = "quantile") -> np.ndarray:
        """The true quantile or expectile of each row."""
        return self.location + self.scale * getattr(self.errors, loss)(tau)


def grid_edges(height: int, width: int) -> np.ndarray:
    """The pairs of neighbours on a grid whose cells are numbered row by row."""
    cell = np.arange(height * width).reshape(height, width)
    pairs = (cell[1:], cell[:-1]), (cell[:, 1:], cell[:, :-1])
    return np.concatenate([np.stack([a.ravel(), b.ravel()], 1) for a, b in pairs])


def survey(seed: Seed, n: int = 24_316) -> Survey:
    """A simulated survey of child nutrition, of the size and structure of Kneib's analysis.

    It has 21 covariates, of which 5 are smooth and 6 have no effect, and a map of 440 districts.

    Args:
        seed: Of the random numbers.
        n: The number of rows.

    Returns:
        The data, the map and the truth.

    References:
        Kneib (2010), Semiparametric quantile and expectile regression.

    Example:
        >>> survey(seed=0, n=100).truth(0.1).shape
        (100,)
    """
    rng, edges = np.random.default_rng(seed), grid_edges(20, 22)
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    polygons = {d: square + np.array([d % 22, d // 22]) for d in range(440)}
    district = rng.choice(440, n, p=rng.dirichlet(np.full(440, 3)))
    age, mother_bmi = rng.integers(0, 36, n), 14 + rng.gamma(4, 1.5, n)
    data = {
        "cage": age,
        "breastfeeding": np.minimum(age, rng.gamma(4, 4, n).round()),
        "cbmi": rng.normal(15.5, 1.8, n),
        "mbmi": mother_bmi,
        "mage": (15 + rng.gamma(4, 2.7, n)).round(),
    }
    others = rng.uniform(size=(16, n)) < np.linspace(0.15, 0.6, 16)[:, None]
    location = -2.6 + 2.2 * np.exp(-age / 9) + 0.25 * np.sin(data["breastfeeding"] / 6)
    location += 0.6 * np.tanh((mother_bmi - 20) / 6) - 0.002 * (data["mage"] - 29) ** 2
    slopes = np.r_[np.linspace(-0.25, 0.25, 10), np.zeros(6)]
    location += slopes @ others - 0.15 * (data["cbmi"] - 15.5)
    location += 0.4 * np.sin(district % 22 / 3.5) * np.cos(district // 22 / 4)
    scale = 1.1 + 0.012 * age + 0.15 * others[0]
    errors = _normal_mixture((0.8, -0.1, 0.85), (0.2, 0.4, 1.4))
    terms = [*(f"s({name})" for name in data), *(f"z{k}" for k in range(16)), "mrf(district)"]
    formula = f"stunting ~ {' + '.join(terms)}"
    data |= {f"z{k}": column.astype(float) for k, column in enumerate(others)}
    data |= {"district": district, "stunting": location + scale * errors.draw(rng, n)}
    return Survey(data, edges, polygons, formula, location, scale, errors)
