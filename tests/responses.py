"""Responses of many kinds, each by its true quantile at x and the level u."""

import functools

import numpy as np
from scipy import stats

import jqr

z = stats.norm.ppf
ROWS = 500


def above(u, share):
    """The level among the responses above a lowest share."""
    return np.clip((u - share) / (1 - share), 1e-12, 1)


KINDS = {
    "normal": lambda x, u: np.sin(6 * x) + (0.2 + 0.5 * x) * z(u),
    "lognormal": lambda x, u: np.exp(4 * x + 0.5 * z(u)),
    "proportions": lambda x, u: stats.logistic.cdf(8 * x - 4 + z(u)),
    "heavy tails": lambda x, u: np.sin(6 * x) + 0.3 * stats.t.ppf(u, 3),
    "two humps": lambda x, u: x + np.where(u < 0.3, z(u / 0.3 % 1) - 8, z(above(u, 0.3))) / 4,
    "changing skew": lambda x, u: x + np.expm1((x - 0.5) * 1.6 * z(u)) / (1.6 * (x - 0.5)),
    "counts": lambda x, u: stats.poisson.ppf(u, np.exp(4 * x - 1)),
    "rounded": lambda x, u: np.round(4 * x + z(u)) / 2,
    "zeros": lambda x, u: (u > 0.7 - 0.5 * x) * np.exp(x + 0.6 * z(above(u, 0.7 - 0.5 * x))),
    "capped": lambda x, u: np.minimum(4 * x + z(u), 3),
    "hours": lambda x, u: np.round(40 + 8 * np.sign(x + z(u)) * np.maximum(abs(x + z(u)) - 0.6, 0)),
    "unchanged": lambda x, u: (1 + x) * np.sign(z(u)) * np.maximum(abs(z(u)) - 0.4, 0),
}


def sample(kind, seed=0, rows=ROWS):
    x, u = np.random.default_rng(seed).uniform(size=(2, rows))
    return {"x": x, "y": KINDS[kind](x, u)}


@functools.cache
def fitted(kind):
    return jqr.fit_distribution("y ~ s(x)", sample(kind))
