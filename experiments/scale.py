"""CPU time and peak memory of large jobs: `python experiments/scale.py`."""

import argparse
import time
import warnings

import numpy as np
from report import fresh_process, hardware, peak_megabytes, table

import jqr
from jqr.simulate import abberger, grid_edges, survey


def selection(n):
    """32 bandwidths at 3 levels."""
    x, y = abberger(1, n, stretch=True).sample(0)
    jqr.select_bandwidth(
        x, y, [0.25, 0.5, 0.75], criterion="aicc", bandwidths=n * np.geomspace(1 / 800, 1 / 4, 32)
    )


def series(count):
    """Series of 400 rows, each with its own bandwidth."""
    xs, ys = np.stack([abberger(1).sample(seed) for seed in range(count)], 1)
    jqr.for_each(lambda x, y: jqr.local_quantile(x, y, 0.75).fitted, xs, ys)


def additive(n):
    """Kneib's model."""
    found = survey(0, n)
    jqr.fit(found.formula, found.data, 0.05, loss="expectile", neighbours={"district": found.edges})


def distribution(n):
    """Four splines and a skewed response, with three quantiles and the z-score of every row."""
    rng = np.random.default_rng(0)
    data = dict(zip("abcd", rng.uniform(size=(4, n)), strict=True))
    a, b, c, d = data.values()
    data["y"] = np.exp(np.sin(6 * a) + b**2 + np.cos(3 * c) + (0.2 + d / 3) * rng.normal(size=n))
    dist = jqr.fit_distribution("y ~ s(a) + s(b) + s(c) + s(d)", data)
    dist.quantile([0.01, 0.5, 0.99])
    dist.z_score()


def clusters(count):
    """A spline, and a random intercept and slope for clusters of 10 rows, with intervals."""
    rng, cluster = np.random.default_rng(0), np.arange(10 * count) % count
    x = rng.uniform(size=len(cluster))
    level, slope = rng.normal(size=(2, count))[:, cluster]
    data = {"x": x, "g": cluster, "y": np.sin(6 * x) + level + slope * x + rng.normal(size=len(x))}
    jqr.fit("y ~ s(x) + re(g) + re(g, by=x)", data, 0.05, loss="expectile").interval()


def large_map(side):
    """A spline and a field on a square grid, with 10 rows to a region."""
    rng, rows, edges = np.random.default_rng(0), 10 * side**2, grid_edges(side, side)
    region, x = rng.integers(side**2, size=rows), rng.uniform(size=rows)
    y = np.sin(6 * x) + np.cos(region // side / 7) + rng.normal(size=len(x))
    jqr.fit("y ~ s(x) + mrf(g)", {"x": x, "g": region, "y": y}, 0.05, neighbours={"g": edges})


JOBS = {
    "selection-100000": lambda: selection(100_000),
    "selection-1000000": lambda: selection(1_000_000),
    "series-10000": lambda: series(10_000),
    "expectile-100000": lambda: additive(100_000),
    "expectile-1000000": lambda: additive(1_000_000),
    "distribution-1000000": lambda: distribution(1_000_000),
    "clusters-20000": lambda: clusters(20_000),
    "regions-6400": lambda: large_map(80),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--once", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The best bandwidth is at the edge")
    if options.once:
        JOBS[options.once]()
        return print(time.process_time(), peak_megabytes())
    table(
        ["Job", "CPU seconds", "Peak, MB"],
        ([job, *map(round, fresh_process(job)[1:])] for job in options.jobs),
    )
    print(hardware())


if __name__ == "__main__":
    main()
