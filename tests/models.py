"""One simulated table that the additive tests share, and its model written out in dense NumPy."""

import numpy as np
from scipy import linalg
from scipy.interpolate import BSpline

from jqr import terms

RING = [(a, (a + 1) % 12) for a in range(12)]


def table(n=300, seed=0):
    rng = np.random.default_rng(seed)
    x, u = rng.uniform(size=n), rng.normal(size=n)
    region, cluster = rng.integers(11, size=n), rng.permutation(n) % 20  # Region 11 has no rows.
    mean = np.sin(6 * x) + 0.5 * u + 0.5 * np.cos(region / 2) + rng.normal(0, 0.4, 20)[cluster]
    y = mean + (0.3 + 0.4 * x) * rng.normal(size=n)
    return {"x": x, "u": u, "region": region, "cluster": cluster, "y": y}


def mixed(data):
    """Every way in which a design is stored: dense, banded, wide, and grouped in pairs."""
    return [
        terms.pspline(data["x"], k=10),
        terms.random(data["cluster"], levels=20),
        terms.linear(data["u"]),
        terms.mrf(data["region"], RING),
        terms.random(data["cluster"], by=data["u"], levels=20),
    ]


def bsplines(x, k, degree=3):
    knots = x.min() + np.ptp(x) * np.arange(-degree, k + 1) / (k - degree)
    return BSpline.design_matrix(x, knots, degree, extrapolate=True).toarray()


def roughness(k, order=2):
    differences = np.diff(np.eye(k), order, axis=0)
    return differences.T @ differences


def dense(data, lambdas):
    """The design and penalty of `mixed`, with the intercept first."""
    clusters, steps = np.eye(20)[data["cluster"]], np.eye(12) - np.roll(np.eye(12), 1, 1)
    blocks = [bsplines(data["x"], 10), clusters, data["u"], np.eye(12)[data["region"]]]
    design = np.column_stack([np.ones(len(clusters)), *blocks, clusters * data["u"][:, None]])
    a, b, c, d = lambdas
    parts = 0, a * roughness(10), b * np.eye(20), 0, c * steps.T @ steps, d * np.eye(20)
    return design, linalg.block_diag(*parts)
