"""Answers that share no code with jqr: linear programs and dense NumPy."""

import numpy as np
from scipy import optimize, stats

KERNELS = {
    "epanechnikov": lambda u: np.maximum(1 - u**2, 0),
    "gaussian": lambda u: np.exp(-(u**2) / 2),
    "biweight": lambda u: np.maximum(1 - u**2, 0) ** 2,
    "triweight": lambda u: np.maximum(1 - u**2, 0) ** 3,
    "tricube": lambda u: np.maximum(1 - abs(u) ** 3, 0) ** 3,
    "triangular": lambda u: np.maximum(1 - abs(u), 0),
    "uniform": lambda u: 1.0 * (abs(u) <= 1),
}


def pinball(r, tau):
    return r * (tau - (r < 0))


def wavy(n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=n)
    return x, np.sin(6 * x) + (0.2 + 0.4 * x) * rng.normal(size=n)


def quantile_line(dx, y, weight, tau, degree=1):
    """The coefficients of a weighted quantile regression, from the dual linear program."""
    design = np.stack([np.ones_like(dx), dx])[: degree + 1]
    bounds = np.outer(weight / weight.max(), [tau - 1, tau])
    found = optimize.linprog(-y, A_eq=design, b_eq=np.zeros(degree + 1), bounds=bounds)
    assert found.success
    return -found.eqlin.marginals


def excess_loss(dx, y, weight, tau, value, slope, degree=1):
    """The share of a line's loss that a linear program can remove, beyond the rounding of y."""
    dx, y, weight = (values[weight > 0] for values in (dx, y, weight))
    r = y - value - slope * dx
    loss = weight @ pinball(r, tau)
    rounding = 1e-15 * weight @ (abs(y) + abs(value) + abs(slope * dx))
    if loss <= rounding:
        return 0.0
    unit, u = np.median(abs(r[r != 0])), dx / (abs(dx).max() or 1)
    change = unit * quantile_line(u, np.clip(r / unit, -1e8, 1e8), weight, tau, degree)
    return (loss - weight @ pinball(r - np.polyval(change[::-1], u), tau) - rounding) / loss


def asymmetric_least_squares(design, y, weight, tau, penalty=0):
    """Coefficients and final weights, iterating until the signs repeat."""
    tilt = np.full(len(y), 0.5)
    for _ in range(200):
        weighted = design.T * weight * tilt
        coefficients = np.linalg.lstsq(weighted @ design + penalty, weighted @ y, rcond=1e-13)[0]
        tilt, last = np.where(y < design @ coefficients, 1 - tau, tau), tilt
        if (tilt == last).all():
            return coefficients, weight * tilt
    raise AssertionError("The reference iteration cycles.")


def smoothed_line(dx, y, weight, tau, width):
    design = np.stack([np.ones_like(dx), dx], axis=1)

    def score(line):
        return design.T @ (weight * (tau - stats.norm.cdf((design @ line - y) / width)))

    return optimize.root(score, quantile_line(dx, y, weight, tau), tol=1e-14).x
