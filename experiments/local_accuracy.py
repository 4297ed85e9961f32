"""Judge the automatic local fit on a wide suite: `python experiments/local_accuracy.py`.

Prints its excess risk beside those of cross-validation and Yu and Jones's rule, and how often its
95% intervals hold the true quantile and expectile curves.
"""

import argparse
import itertools
import warnings

import numpy as np
from report import geometric_mean, table

import jqr
from jqr.simulate import CURVES, SCALES, scenario

LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
SAMPLES = {50: 40, 400: 20, 2_000: 8, 10_000: 4}


def models(size):
    """Every pairing of errors and curve. Scales and designs rotate, and differ between sizes."""
    pairs = itertools.product(["normal", "t3", "lognormal", "mixture"], CURVES)
    for place, (errors, curve) in enumerate(pairs):
        turn = place + list(SAMPLES).index(size)
        name = curve, list(SCALES)[(turn + place // 3) % 3], errors, turn % 2 == 1
        yield name, scenario(size, *name)


def risks(model, x, y, levels=LEVELS):
    """The excess risks of the default, CV and Yu-Jones, as (methods, levels)."""
    at = x[:400]  # The rows are in random order.
    cv = jqr.select_bandwidth(x, y, levels, criterion="cv")
    rule = jqr.select_bandwidth(
        x, y, levels, criterion="yu-jones", bandwidths=cv.bandwidths[[0, -1]]
    )
    chosen = cv.bandwidth, rule.bandwidth
    fits = [jqr.local_quantile(x, y, levels, h, at=at).fitted for h in (None, *chosen)]
    return [[model.excess_risk(at, *pair) for pair in zip(f, levels, strict=True)] for f in fits]


def confirmed(size, name, tau, seed):
    """One case's risk over CV's. The worst of many noisy ratios is biased, so this is afresh."""
    model = scenario(size, *name)
    found = [risks(model, *model.sample([seed, 1, k]), [tau]) for k in range(5 * SAMPLES[size])]
    ours, cv, _ = np.mean(found, 0)[:, 0]
    return ours / cv, f"{', '.join(name[:3])}, {'clustered, ' * name[3]}{tau}"


def covered(model, x, y):
    """Pointwise, then simultaneous coverage, as (losses, kinds, levels)."""
    at, found = x[:400], []
    for local, truth in (
        (jqr.local_quantile, model.quantile),
        (jqr.local_expectile, model.expectile),
    ):
        fit, curves = local(x, y, LEVELS, at=at), np.array([truth(at, tau) for tau in LEVELS])
        pointwise, whole = (
            (lower <= curves) & (curves <= upper)
            for lower, upper in (fit.interval(simultaneous=kind) for kind in (False, True))
        )
        found.append([pointwise.mean(1), whole.all(1)])
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sizes", type=int, nargs="+", default=list(SAMPLES), choices=SAMPLES)
    options = parser.parse_args()
    warnings.simplefilter("ignore", jqr.FitWarning)
    accuracy, coverage = [], []
    for size in options.sizes:
        names, risk, cover = [], [], []
        for place, (name, model) in enumerate(models(size)):
            samples = [model.sample([options.seed, size, place, k]) for k in range(SAMPLES[size])]
            names.append(name)
            risk.append(np.mean([risks(model, *sample) for sample in samples], axis=0))
            cover += [covered(model, *sample) for sample in samples if size >= 400]
        ours, cv, rule = np.swapaxes(risk, 0, 1)
        doubtful = np.argwhere(ours / cv >= min(1.15, (ours / cv).max()))
        worst, where = max(confirmed(size, names[a], LEVELS[b], options.seed) for a, b in doubtful)
        ratios = geometric_mean(ours / cv), geometric_mean(ours / rule), (ours / cv).max(), worst
        accuracy.append([size, *(f"{ratio:.2f}" for ratio in ratios), where])
        if cover:
            for loss, (point, whole) in zip(
                ["quantile", "expectile"], np.mean(cover, 0), strict=True
            ):
                shares = [*point, point.mean(), whole.mean()]
                coverage.append([size, loss, *(f"{share:.1%}" for share in shares)])
    table(
        ["n", "Risk / CV's", "Risk / Yu-Jones's", "Worst, screened", "Worst, afresh", "Its case"],
        accuracy,
    )
    table(["n", "Loss", *LEVELS, "Mean", "Simultaneous"], coverage)


if __name__ == "__main__":
    main()
