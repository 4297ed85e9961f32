"""Automatic additive quantiles against R on ten curves: `python experiments/additive_curves.py`.

A fit's excess risk is its expected check loss less that of the true quantile, averaged over the
rows, five levels and the samples. Each ratio is jqr's over that of the better peer on that curve:
qgam, or mgcv's gaulss with an adaptive mean. It needs Rscript, with mgcv and qgam.

A peer that fails or runs out of time on a sample is averaged over the others. The table counts the
samples that each one fitted.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from report import geometric_mean, table
from scipy import stats

import jqr

z = stats.norm.ppf
SCRIPT = "Rscript", Path(__file__).with_suffix(".R")
PEERS = "gaulss", "qgam"
LEVELS = np.array([0.02, 0.1, 0.5, 0.9, 0.98])
NODES = (np.arange(1000)[:, None] + 0.5) / 1000  # The levels over which a loss is averaged.
ROWS = 800
LIMIT = 120  # Seconds for one fit of a peer.


def bump(x, centre, width):
    return np.exp(-(((x - centre) / width) ** 2))


def peaks(x):
    return 1 + 6 * bump(x, 0.3, 0.03) + 4 * bump(x, 0.7, 0.06)


def height(x):
    return 50 + 35 * -np.expm1(-12 * x) + 75 * x + 18 / (1 + np.exp(-25 * (x - 0.7)))


def skewed(u, skew):
    return np.expm1(skew * z(u)) / skew


CURVES = {  # The quantile at x and level u. A curve's place here is part of its seed.
    "peaks": lambda x, u: peaks(x) * np.exp(0.25 * z(u)),
    "steep scale": lambda x, u: np.sin(5 * x) + 0.05 * 20**x * z(u),
    "chirp": lambda x, u: np.sin(30 * x**2) + 0.3 * z(u),
    "jump": lambda x, u: x + 2 * (x > 0.55) + 0.3 * stats.t.ppf(u, 5),
    "waves": lambda x, u: np.sin(24 * np.pi * x) + 0.4 * z(u),
    "line": lambda x, u: 2 * x + 0.5 * z(u),
    "growth": lambda x, u: height(x) * (1 + 0.04 * z(u)),
    "skewed x": lambda x, u: np.sqrt(x) / (1 + np.sqrt(x)) * 4 + 0.3 * z(u),
    "changing skew": lambda x, u: np.sin(4 * x) + 0.5 * skewed(u, 1.4 * (x - 0.5)),
    "one tail": lambda x, u: x + 0.5 * z(u) + 2 * bump(x, 0.5, 0.2) * np.maximum(z(u) - 0.5, 0),
}


def sample(name, seed):
    rng = np.random.default_rng([seed, list(CURVES).index(name)])
    x = rng.lognormal(0, 1.2, ROWS) if name == "skewed x" else rng.uniform(size=ROWS)
    return x, CURVES[name](x, rng.uniform(size=ROWS))


def excess_risk(name, x, curves):
    responses = CURVES[name](x, NODES)

    def risk(curve, tau):
        residual = responses - curve
        return (residual * (tau - (residual < 0))).mean()

    pairs = zip(curves, LEVELS, strict=True)
    return np.mean([risk(curve, tau) - risk(CURVES[name](x, tau), tau) for curve, tau in pairs])


def fitted(method, x, y):
    """The curves as (levels, rows), or None if a peer failed or was stopped at the limit."""
    if method == "jqr":
        return jqr.additive_quantile([jqr.terms.pspline(x)], y, LEVELS).predict()
    if method == "distribution":
        return jqr.additive_distribution([jqr.terms.pspline(x)], y).quantile(LEVELS)
    with tempfile.TemporaryDirectory() as folder:
        data, curves = Path(folder, "data.csv"), Path(folder, "curves.csv")
        np.savetxt(data, np.c_[x, y], delimiter=",", header="x,y", comments="")
        command = [*SCRIPT, method, data, ",".join(map(str, LEVELS)), curves]
        try:
            subprocess.run(command, check=True, timeout=LIMIT)
        except subprocess.SubprocessError:
            return None
        return np.loadtxt(curves, delimiter=",", skiprows=1).T


def excess_risks(method, name, samples):
    """That of each sample which the method fitted."""
    data = (sample(name, seed) for seed in range(samples))
    fits = ((x, fitted(method, x, y)) for x, y in data)
    return [excess_risk(name, x, curves) for x, curves in fits if curves is not None]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("curves", nargs="*", choices=list(CURVES))
    parser.add_argument("--samples", type=int, default=6)
    parser.add_argument("--distribution", action="store_true", help="judge additive_distribution")
    options, ratios = parser.parse_args(), {}
    ours = "distribution" if options.distribution else "jqr"

    def row(name):
        risks = {peer: excess_risks(peer, name, options.samples) for peer in PEERS}
        means = {peer: np.mean(own) for peer, own in risks.items() if own}
        if not means:
            raise SystemExit(f"Neither peer fitted {name}. Check that R has mgcv and qgam.")
        better = min(means, key=means.get)
        ratios[name] = np.mean(excess_risks(ours, name, options.samples)) / means[better]
        return [name, f"{ratios[name]:.2f}", better, *map(len, risks.values())]

    header = ["Curve", "Ratio", "Better peer", *(f"Samples of {peer}" for peer in PEERS)]
    table(header, map(row, options.curves or CURVES))
    worst, mean = max(ratios, key=ratios.get), geometric_mean(list(ratios.values()))
    print(f"\nGeometric mean {mean:.2f}; worst {ratios[worst]:.2f}, on {worst}.")


if __name__ == "__main__":
    main()
