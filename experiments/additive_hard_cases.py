"""Automatic additive fits on data built to break them: `python experiments/additive_hard_cases.py`.

Each case has a known quantile function. Its rows are cut into thirds along x, and each figure is
that of the worst level in the worst third, averaged over the samples.

    Miss    How far the share of new responses below the curve is from the level. For an
            expectile it is the share of their absolute distances from the curve.
    Cover   How often the 95% interval holds the true curve.
    Width   The intervals' mean width, over what the curves' own errors call for.

A case passes with a miss within its limit, a cover of 85% or more, and a width of at most 2.5. The
limits are round numbers, set before any fit from how many rows bear on each point.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from report import table
from scipy import signal, stats

import jqr

z = stats.norm.ppf
LEVELS = (np.arange(200)[:, None] + 0.5) / 200
NORMAL_WIDTH = 2 * 1.96 / np.sqrt(2 / np.pi)  # Of a 95% interval, in mean absolute errors.


class Case(NamedTuple):
    data: dict  # Its rows are in order of x. Without y, they get independent draws.
    quantile: Callable  # Of each row, from one level or from one for each row.
    limit: float
    formula: str = "y ~ s(x)"
    tau: tuple = (0.1, 0.5, 0.9)
    cluster: str | None = None
    loss: str = "quantile"


def uniform(rng, rows=600):
    return np.sort(rng.uniform(size=rows))


def autoregression(rng, rows, correlation):
    shocks = rng.normal(size=rows + 200) * np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], shocks)[200:]


def two_distant_clumps(rng):
    t = uniform(rng)
    return Case({"x": t + 1000 * (t > 0.5)}, lambda u: np.sin(12 * t) + 0.3 * z(u), 0.08)


def a_long_left_tail_of_x(rng):
    x = np.sort(-rng.pareto(1, 600))
    return Case({"x": x}, lambda u: np.sin(np.log1p(-x)) + 0.3 * z(u), 0.07)


def a_line_on_skewed_x(rng):
    x = np.sort(rng.lognormal(0, 1.5, 600))
    return Case({"x": x}, lambda u: 2 * x + z(u), 0.05)


def forty_cycles(rng):
    x = uniform(rng, 2000)
    return Case({"x": x}, lambda u: np.sin(80 * np.pi * x) + 0.5 * z(u), 0.13)


def a_narrow_peak(rng):
    x = uniform(rng, 800)
    return Case({"x": x}, lambda u: 8 * np.exp(-(((x - 0.6) / 0.01) ** 2)) + 0.3 * z(u), 0.07)


def a_step(rng):
    x = uniform(rng)
    return Case({"x": x}, lambda u: 3.0 * (x > 0.4) + 0.5 * z(u), 0.07)


def counts(rng):
    x = uniform(rng)
    return Case({"x": x}, lambda u: stats.poisson.ppf(u, 0.5 + 6 * x), 0.04)


def ratings(rng):
    x = uniform(rng)
    return Case({"x": x}, lambda u: np.clip(np.round(1.5 + 3 * x + z(u)), 1, 5), 0.04)


def capped_at_the_top(rng):
    x = uniform(rng)
    return Case({"x": x}, lambda u: np.minimum(4 * x + z(u), 3), 0.06)


def mostly_unchanged(rng):
    x = uniform(rng)

    def quantile(u):
        return (1 + x) * np.sign(z(u)) * np.maximum(abs(z(u)) - 0.6, 0)

    return Case({"x": x}, quantile, 0.05)


def cauchy_errors(rng):
    x = uniform(rng)
    return Case({"x": x}, lambda u: np.sin(6 * x) + 0.3 * stats.cauchy.ppf(u), 0.06)


def a_scale_that_jumps(rng):
    x = uniform(rng)
    return Case({"x": x}, lambda u: x + np.where(x > 0.5, 2, 0.1) * z(u), 0.08)


def multiplicative_noise(rng):
    x = uniform(rng)
    return Case({"x": x}, lambda u: np.exp(5 * x + 0.5 * z(u)), 0.06)


def an_effect_in_one_tail(rng):
    x = uniform(rng, 1500)
    return Case(
        {"x": x}, lambda u: z(u) + 4 * x * np.maximum(z(u) - 0.7, 0), 0.04, tau=(0.05, 0.5, 0.95)
    )


def thirty_rows(rng):
    x = uniform(rng, 30)
    return Case({"x": x}, lambda u: 2 * x + 0.5 * z(u), 0.14, tau=(0.2, 0.5, 0.8))


def outer_levels(rng):
    x = uniform(rng, 1000)
    return Case({"x": x}, lambda u: np.sin(6 * x) + (0.3 + x) * z(u), 0.006, tau=(0.004, 0.996))


def groups_of_unequal_noise(rng):
    x, g = uniform(rng), rng.integers(3, size=600)

    def quantile(u):
        return np.sin(6 * x) + g + 0.1 * 5.0**g * z(u)

    return Case({"x": x, "g": g}, quantile, 0.07, "y ~ s(x) + factor(g)")


def a_rough_curve_for_each_group(rng):
    x, g = uniform(rng, 1500), rng.integers(2, size=1500)

    def quantile(u):
        return np.sin(np.where(g, 24, 3) * np.pi * x) + 0.4 * z(u)

    return Case({"x": x, "g": g}, quantile, 0.11, "y ~ s(x, by=factor(g))")


def serial_errors_about_a_line(rng):
    x, w = np.linspace(0, 1, 600), rng.normal(size=600)
    data = {"x": x, "w": w, "y": x + w + autoregression(rng, 600, 0.8)}
    return Case(data, lambda u: x + w + z(u), 0.1, "y ~ x + w")


def shocks_shared_by_each_day(rng):
    day = np.arange(1000) // 10
    y = np.sin(day / 20) + (rng.normal(size=100)[day] + rng.normal(size=1000)) / 2**0.5
    return Case({"x": day, "y": y}, lambda u: np.sin(day / 20) + z(u), 0.08)


def unequal_clusters(rng):
    cluster = np.sort(rng.choice(60, 900, p=rng.dirichlet(np.full(60, 2))))
    x, w = uniform(rng, 60)[cluster], rng.uniform(size=900)
    y = x + np.sin(6 * w) + (rng.normal(size=60)[cluster] + rng.normal(size=900)) / 2**0.5
    data = {"x": x, "w": w, "cluster": cluster, "y": y}
    return Case(data, lambda u: x + np.sin(6 * w) + z(u), 0.1, "y ~ s(x) + s(w)", cluster="cluster")


def expectiles_on_a_steep_scale(rng):
    x = uniform(rng)
    return Case({"x": x}, lambda u: x + 0.02 * 300**x * z(u), 0.06, loss="expectile")


def expectiles_of_tenfold_groups(rng):
    data = {"x": rng.uniform(size=600), "g": np.arange(600) // 100}
    formula = "y ~ s(x) + factor(g)"
    return Case(
        data, lambda u: 10.0 ** data["g"] * np.exp(z(u) / 2), 0.07, formula, loss="expectile"
    )


def expectiles_of_counts(rng):
    x = uniform(rng)
    return Case({"x": x}, lambda u: stats.poisson.ppf(u, np.exp(5 * x - 2)), 0.07, loss="expectile")


def proportions(rng):
    x = uniform(rng)
    return Case({"x": x}, lambda u: 1 / (1 + np.exp(4 - 8 * x - z(u))), 0.07)


CASES = {
    make.__name__: make
    for make in (
        *(two_distant_clumps, a_long_left_tail_of_x, a_line_on_skewed_x, forty_cycles),
        *(a_narrow_peak, a_step, counts, ratings, capped_at_the_top, mostly_unchanged),
        *(cauchy_errors, a_scale_that_jumps, multiplicative_noise, an_effect_in_one_tail),
        *(thirty_rows, outer_levels, groups_of_unequal_noise, a_rough_curve_for_each_group),
        *(serial_errors_about_a_line, shocks_shared_by_each_day, unequal_clusters),
        *(expectiles_on_a_steep_scale, expectiles_of_tenfold_groups, expectiles_of_counts),
        proportions,
    )
}


class Figures(NamedTuple):
    miss: float
    limit: float
    cover: float
    width: float

    @property
    def passed(self):
        return self.miss <= self.limit and self.cover >= 0.85 and self.width <= 2.5


def fitted(case, data, method):
    """The curves and their limits, by an engine of `jqr.fit` or by "distribution"."""
    if method == "distribution":
        dist = jqr.fit_distribution(case.formula, data, cluster=case.cluster)
        return dist.quantile(case.tau), *dist.interval(case.tau)
    options = {"loss": case.loss, "cluster": case.cluster, "method": method}
    model = jqr.fit(case.formula, data, case.tau, **options)
    return model.predict(), *model.interval()


def by_third(case, rng, method):
    """The miss, cover, width and absolute error of one sample, as (4, levels, thirds)."""
    data = {"y": case.quantile(rng.uniform(size=len(case.data["x"])))} | case.data
    (curves, lower, upper), tau = fitted(case, data, method), np.c_[list(case.tau)]
    levels = LEVELS if min(case.tau) > 0.02 else (np.arange(5000)[:, None] + 0.5) / 5000
    new = case.quantile(levels)[:, None]
    if case.loss == "expectile":
        truth = jqr.expectile(new[:, 0], case.tau, axis=0)
        miss = abs((curves - new).clip(0).mean(0) / abs(curves - new).mean(0) - tau)
    else:  # On an atom, a curve is right for every level between the shares below and up to it.
        truth = np.array([case.quantile(level) for level in case.tau])
        miss = np.maximum((new < curves).mean(0) - tau, tau - (new <= curves).mean(0)).clip(0)
    covered = (lower <= truth) & (truth <= upper)
    figures = np.array([miss, covered, upper - lower, abs(curves - truth)])
    return np.stack([third.mean(-1) for third in np.array_split(figures, 3, -1)], -1)


def measure(name, samples, seed=0, method=None):
    rng = np.random.default_rng([seed, list(CASES).index(name)])
    cases = [CASES[name](rng) for _ in range(samples)]
    miss, cover, width, error = np.mean([by_third(case, rng, method) for case in cases], 0)
    return Figures(
        miss.max(), cases[0].limit, cover.min(), width.sum() / error.sum() / NORMAL_WIDTH
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--samples", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--distribution", action="store_const", const="distribution", dest="method")
    options = parser.parse_args()
    cases = [name for name in options.cases if not (options.method and "expectiles" in name)]

    def row(name):
        found = measure(name, options.samples, options.seed, options.method)
        figures = f"{found.miss:.3f}", found.limit, f"{found.cover:.0%}", f"{found.width:.1f}"
        return [name.replace("_", " "), *figures, "yes" if found.passed else "NO"]

    table(["Case", "Miss", "Limit", "Cover", "Width", "Passes"], map(row, cases))


if __name__ == "__main__":
    main()
