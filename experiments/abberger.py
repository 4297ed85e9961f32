"""Abberger's study at his sample sizes: `python experiments/abberger.py [--figures FOLDER]`.

Draws his Figures 1 to 7, and prints the bandwidths and excess risks behind them. The kernel is
Epanechnikov's and the grid has 40 geometric values from 5 to 400, since he names neither.
"""

import argparse
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from report import geometric_mean, table
from scipy.stats import gaussian_kde
from tqdm.auto import tqdm

import jqr
from jqr.core.losses import QUANTILE
from jqr.local.bandwidth.criteria import penalty
from jqr.plots import style
from jqr.simulate import abberger

GRID = np.geomspace(5, 400, 40)
SETTINGS = [(1, 0.25), (1, 0.75), (2, 0.25), (2, 0.75)]
PUBLISHED = [19.95, 58.1, 109.6, 245.6]
HIS = [("cv", "exact"), *((c, s) for s in ("exact", "irls") for c in ("gcv", "aicc", "rice"))]
OURS = [(criterion, "exact") for criterion in ("sparsity", "yu-jones", "plug-in", "auto")]


def label(criterion, solver):
    return criterion if solver == "exact" else f"{criterion}, IRLS"


@cache
def reweighted(number, tau, seed):
    """IRLS is slow, so one sweep serves every criterion: its losses and leverages, by row."""
    x, y = abberger(number).sample(seed)
    fit = jqr.local_quantile(x, y, tau, GRID, at=x[100:300], solver="irls")
    return QUANTILE.value(y[100:300] - fit.fitted, tau), fit.leverage


def trial(number, tau, seed, within, selectors):
    """Each method's bandwidth and excess risk on one sample."""
    model = abberger(number)
    x, y = model.sample(seed)
    at = x[within[0] - 1 : within[1]]
    curves = jqr.local_quantile(x, y, tau, GRID, at=at).fitted
    aawe, ase = model.aawe(at, curves, tau), model.ase(at, curves, tau)
    chosen = {"AAWE oracle": GRID[aawe.argmin()], "ASE oracle": GRID[ase.argmin()]}
    chosen["AAWE oracle up to 100"] = GRID[aawe[GRID <= 101].argmin()]
    loss, share = np.array(reweighted(number, tau, seed))[..., at.astype(int) - 101].mean(-1)
    for criterion, solver in selectors:
        if solver == "irls":
            best = GRID[np.argmin(2 * np.log(loss) + penalty(criterion, share, len(at)))]
        else:
            options = {"criterion": criterion, "bandwidths": GRID, "within": within}
            best = jqr.select_bandwidth(x, y, tau, **options).bandwidth
        chosen[label(criterion, solver)] = best
    curves = jqr.local_quantile(x, y, tau, list(chosen.values()), at=at).fitted
    default = jqr.local_quantile(x, y, tau, at=at)
    risks = model.excess_risk(at, np.vstack([curves, default.fitted]), tau)
    chosen["default fit"] = default.bandwidth
    return {name: pair for name, *pair in zip(chosen, chosen.values(), risks, strict=True)}


def study(number, tau, samples, seed, within=(101, 300), selectors=HIS + OURS):
    """For each method, the bandwidths and the excess risks, as (2, samples)."""
    seeds = tqdm([(seed, number, k) for k in range(samples)], leave=False, disable=None)
    trials = [trial(number, tau, one, within, selectors) for one in seeds]
    return {name: np.transpose([one[name] for one in trials]) for name in trials[0]}


def log_ratios(found, name):
    return np.log(found[name][0] / found["AAWE oracle"][0])


def densities(ax, samples, title, xlabel):
    points = np.linspace(-5, 4, 300)
    for (name, values), colour in zip(samples.items(), style.colours(len(samples)), strict=True):
        ax.plot(points, gaussian_kde(values)(points), color=colour, label=name)
    style.axes(ax).axvline(0, color="0.7", linewidth=0.8)
    ax.set(title=title, xlabel=xlabel, ylabel="density")
    ax.legend(frameon=False, fontsize="small")


def oracles(axes, samples, seed):
    """Figures 1 and 2: the two oracles for a local constant."""
    model, ratios = abberger(1, 600), []
    for k in range(samples):
        x, y = model.sample([seed, 0, k])
        curves = jqr.local_quantile(x, y, 0.75, GRID, degree=0).fitted
        best = [oracle(x, curves, 0.75).argmin() for oracle in (model.ase, model.aawe)]
        ratios.append(np.log(GRID[best[0]] / GRID[best[1]]))
    densities(axes[0], {"ASE": ratios}, "1. The oracles", "log(h ASE / h AAWE)")
    axes[0].set_xlim(-1.5, 1.5)
    style.cloud(style.axes(axes[1]), x, y)
    axes[1].plot(x, model.quantile(x, 0.75), "k:", label="truth")
    for name, place, colour in zip(["ASE", "AAWE"], best, style.colours(2), strict=True):
        axes[1].plot(x, curves[place], color=colour, label=f"{name}, h = {GRID[place]:.0f}")
    axes[1].set(title="2. One sample", xlabel="x", ylabel="y", ylim=(-2, 3))
    axes[1].legend(frameon=False, fontsize="small")
    shares = [f"{np.mean(np.sign(ratios) == side):.0%}" for side in (-1, 0, 1)]
    table(["h ASE is smaller", "equal", "larger"], [shares])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", type=Path, default=Path("."))
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore", jqr.FitWarning)
    figure = Figure((10, 12), layout="constrained")
    axes = figure.subplots(4, 2).ravel()
    axes[-1].remove()
    oracles(axes, 10 * options.samples, options.seed)
    studies = [study(*setting, options.samples, options.seed) for setting in SETTINGS]
    short = study(1, 0.75, options.samples, options.seed, (151, 250), HIS)
    titles = [f"{'I' * number}, {tau}" for number, tau in SETTINGS] + ["I, 0.75, 100 rows"]
    for place, (title, found) in enumerate(zip(titles, [*studies, short], strict=True), 2):
        shown = {
            name: log_ratios(found, name) for name in ("cv", "gcv, IRLS", "aicc, IRLS", "aicc")
        }
        densities(axes[place], shown, f"{place + 1}. Model {title}", "log(h / h AAWE)")
    figure.savefig(options.figures / "abberger.png", dpi=80)

    means = {
        name: [f"{found[name][0].mean():.1f}" for found in studies]
        for name in ("AAWE oracle", "AAWE oracle up to 100", "ASE oracle")
    }
    rows = [[name, *values] for name, values in ({"Paper": PUBLISHED} | means).items()]
    table(["Mean bandwidth", *titles[:4]], rows)
    rows = []
    for name in (label(*selector) for selector in HIS):
        ratios = (log_ratios(found, name) for found in [*studies, short])
        rows.append([name, *(f"{ratio.mean():+.2f} ({ratio.std():.2f})" for ratio in ratios)])
    table(["log(h / h AAWE): mean (sd)", *titles], rows)
    rows = []
    for name in list(studies[0])[3:]:
        ratios = [found[name][1].mean() / found["AAWE oracle"][1].mean() for found in studies]
        rows.append([name, *(f"{ratio:.2f}" for ratio in [*ratios, geometric_mean(ratios)])])
    table(["Excess risk over the oracle's", *titles[:4], "Geometric mean"], rows)


if __name__ == "__main__":
    main()
