"""Judge the additive engines: `python experiments/additive_accuracy.py [STUDY ...]`.

league:   held-out loss on real data, over the peers' in league.json (needs --data and --league).
criteria: the same for each way of choosing an expectile's lambdas.
abberger: excess risk on his four settings, over that of the best local bandwidth.
qgam:     excess risk on additive models with skewed errors of changing scale (needs R).
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import peers
from report import geometric_mean, table

import jqr
from jqr.simulate import CURVES, ERRORS, SCALES, LocationScaleModel, abberger

LEVELS = np.array([0.05, 0.5, 0.95])
TASKS = {
    "mcycle": "accel ~ s(times)",
    "dutchboys": "hgt ~ s(age)",
    "india": "stunting ~ s(cage) + s(cbmi) + s(mage) + s(mbmi)",
    "rent99": "rentsqm ~ s(area) + s(yearc)",
}
TASKS |= {f"{name}_mrf": f"{TASKS[name]} + mrf(district)" for name in ("india", "rent99")}
MATCHES = {
    "expectile": ({"loss": "expectile"}, ("expectreg", "bam_loop")),
    "quantile": ({}, ("qgam",)),
    "boosting": ({"method": jqr.Boosting()}, ("mboost",)),
    "gibbs": ({"method": jqr.Gibbs(draws=400, warmup=100, chains=2)}, ("qgam",)),
}


def held_out(task, folder, arguments):
    """Row i is in fold i mod 5, and a task with a field uses only the first fold."""
    name, _, field = task.partition("_")
    data = pd.read_csv(folder / f"{name}.csv")
    maps = {"district": pd.read_csv(folder / f"{name}_neighbours.csv")} if field else None
    tests = [data.index % 5 == fold for fold in range(1 if field else 5)]
    scores = [
        jqr.fit(TASKS[task], data[~test], LEVELS, neighbours=maps, **arguments).score(data[test])
        for test in tests
    ]
    return np.average(scores, 0, [test.sum() for test in tests])


def match(name, arguments, rivals, options, tasks=TASKS):
    results = json.loads(options.league.read_text())["results"]
    theirs = {(r["task"], r["tau"]): r["mean_loss"] for r in results if r["method"] in rivals}
    ratios = {
        task: held_out(task, options.data, arguments) / [theirs[task, tau] for tau in LEVELS]
        for task in tasks
        if (task, 0.5) in theirs
    }
    cells = [" ".join(f"{ratio:.3f}" for ratio in ratios.get(task, [])) for task in TASKS]
    return [name, *cells, f"{geometric_mean(list(ratios.values())):.4f}"]


def league(options):
    rows = (
        match(name, *MATCHES[name], options, ["india_mrf"] if name == "gibbs" else TASKS)
        for name in options.engines
    )
    table(["Engine", *TASKS, "Geometric mean"], rows)


def criteria(options):
    def row(criterion):
        arguments = {"loss": "expectile", "method": jqr.Penalized(criterion)}
        return match(criterion, arguments, MATCHES["expectile"][1], options)

    table(["Criterion", *TASKS, "Geometric mean"], map(row, ["schall", "reml", "gcv", "loo"]))


def on_abberger(options):
    ratios, grid, rows = [], np.geomspace(5, 400, 40), slice(100, 300)
    for number in (1, 2):
        model = abberger(number)
        for tau in (0.25, 0.75):
            risks = []
            for x, y in (model.sample([options.seed, number, k]) for k in range(100)):
                ours = jqr.fit("y ~ s(x, k=40)", {"x": x, "y": y}, tau).fitted[rows]
                local = jqr.local_quantile(x, y, tau, grid, at=x[rows]).fitted
                risks.append([model.excess_risk(x[rows], c, tau).min() for c in (ours, local)])
            ratios.append(np.divide(*np.mean(risks, 0)))
    cells = [f"{ratio:.2f}" for ratio in [*ratios, geometric_mean(ratios)]]
    table(["I, 0.25", "I, 0.75", "II, 0.25", "II, 0.75", "Geometric mean"], [cells])


def additive_model(errors, n):
    """Two curves and a line, with a scale that follows the first covariate."""
    return LocationScaleModel(
        lambda rng: rng.uniform(size=(n, 3)),
        lambda x: CURVES["smooth"](x[:, 0]) + 4 * (x[:, 1] - 0.4) ** 2 + x[:, 2],
        lambda x: SCALES["growing"](x[:, 0]),
        ERRORS[errors],
    )


def beside_qgam(options):
    formula, levels, rows = "y ~ s(x0, k=24) + s(x1, k=24) + s(x2, k=24)", [0.1, 0.5, 0.9], []
    for errors in "exponential", "lognormal", "mixture":
        model, risks = additive_model(errors, 1500), []
        for x, y in (model.sample([options.seed, k]) for k in range(12)):
            data = pd.DataFrame(x).add_prefix("x").assign(y=y)
            for fit in jqr.fit(formula, data, levels), peers.run("qgam", formula, data, levels):
                pairs = zip(fit.fitted, levels, strict=True)
                risks.append([model.excess_risk(x, curve, tau) for curve, tau in pairs])
        ratios = np.mean(risks[::2], 0) / np.mean(risks[1::2], 0)
        rows.append([errors, *(f"{ratio:.2f}" for ratio in [*ratios, geometric_mean(ratios)])])
    table(["Excess risk over qgam's", *levels, "Geometric mean"], rows)


STUDIES = {"league": league, "criteria": criteria, "abberger": on_abberger, "qgam": beside_qgam}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    parser.add_argument("--data", type=Path, help="the folder of the real data")
    parser.add_argument("--league", type=Path, help="league.json")
    parser.add_argument("--engines", nargs="+", default=list(MATCHES), choices=MATCHES)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if {"league", "criteria"} & set(options.studies) and not (options.data and options.league):
        parser.error("league and criteria need --data and --league")
    warnings.filterwarnings("ignore", "The chains mixed poorly")
    for study in options.studies:
        STUDIES[study](options)


if __name__ == "__main__":
    main()
