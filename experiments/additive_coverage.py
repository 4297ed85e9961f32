"""How often additive 95% intervals hold the truth: `python experiments/additive_coverage.py`.

Each cell is the coverage averaged over 1,000 rows and the samples, and in brackets the same over
the half of the rows with the larger x, where a changing scale is largest.
"""

import argparse
import warnings

import numpy as np
from report import table

import jqr
from jqr.simulate import CURVES, ERRORS, SCALES, LocationScaleModel

FORMULA = "y ~ s(a) + s(b)"
ENGINES = {
    "expectile": ("expectile", None, [0.05, 0.5, 0.95], 100),
    "quantile": ("quantile", None, [0.1, 0.5, 0.9], 100),
    "distribution": ("quantile", "distribution", [0.1, 0.5, 0.9], 100),
    "gibbs": ("quantile", jqr.Gibbs(draws=300, warmup=100, chains=1), [0.1, 0.5, 0.9], 40),
    "plain gibbs": ("quantile", jqr.Gibbs(300, 100, 1, posterior="plain"), [0.1, 0.5, 0.9], 20),
    "boosting": ("quantile", jqr.Boosting(), [0.1, 0.5, 0.9], 6),
}
NOISES = {
    "normal": ("normal", "even"),
    "skewed": ("exponential", "even"),
    "changing scale": ("normal", "growing"),
}


def row(engine, noise, seed, repeats):
    loss, method, levels, samples = ENGINES[engine]
    errors, scale = NOISES[noise]
    model = LocationScaleModel(
        lambda rng: rng.uniform(size=(1000, 2)),
        lambda x: CURVES["smooth"](x[:, 0]) + np.exp(-(((x[:, 1] - 0.5) / 0.2) ** 2)),
        lambda x: SCALES[scale](x[:, 0]),
        ERRORS[errors],
    )
    hits, samples = [], samples * repeats
    for x, y in (model.sample([seed, k]) for k in range(samples)):
        data = {"a": x[:, 0], "b": x[:, 1], "y": y}
        if method == "distribution":
            lower, upper = jqr.fit_distribution(FORMULA, data).interval(levels)
        else:
            lower, upper = jqr.fit(FORMULA, data, levels, loss=loss, method=method).interval()
        truth = np.array([getattr(model, loss)(x, tau) for tau in levels])
        inside = (lower <= truth) & (truth <= upper)
        hits.append([inside.mean(1), inside[:, x[:, 0] > 0.5].mean(1)])
    return [engine, noise, samples, *(f"{a:.1%} ({b:.1%})" for a, b in np.mean(hits, 0).T)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=list(ENGINES), help=", ".join(ENGINES))
    parser.add_argument("--errors", nargs="+", default=list(NOISES), choices=NOISES)
    parser.add_argument("--repeats", type=int, default=1, help="multiplies the number of samples")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The chains mixed poorly")
    rows = (
        row(engine, noise, options.seed, options.repeats)
        for engine in options.engines
        for noise in options.errors
    )
    table(["Engine", "Errors", "Samples", "Low level", "0.5", "High level"], rows)


if __name__ == "__main__":
    main()
