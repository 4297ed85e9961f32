"""Kneib's analysis of child growth: `python experiments/kneib.py [FOLDER] [--figures FOLDER]`.

FOLDER holds india.csv and india_neighbours.csv. Without it the data are simulated at his size,
and the error against the known truth is reported too. A fifth of the rows is held out.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from report import table

import jqr
from jqr.simulate import survey

LEVELS = [0.05, 0.5]
METHODS = {
    "Quantile, penalised": ("quantile", None),
    "Quantile, Gibbs": ("quantile", jqr.Gibbs(draws=500, warmup=100, chains=2)),
    "Quantile, boosting": ("quantile", jqr.Boosting()),
    "Expectile, least squares": ("expectile", None),
    "Expectile, boosting": ("expectile", jqr.Boosting()),
}
SMOOTH = ["cage", "breastfeeding", "cbmi", "mbmi", "mage"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--figures", type=Path, default=Path("."))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.folder is None:
        known = survey(options.seed)
        data, edges, formula = pd.DataFrame(known.data), known.edges, known.formula
    else:
        data, edges = (
            pd.read_csv(options.folder / f"india{part}.csv") for part in ("", "_neighbours")
        )
        known, smooth = None, [f"s({name})" for name in SMOOTH if name in data]
        formula = f"stunting ~ {' + '.join(smooth)} + mrf(district)"
    test = data.index % 5 == 0
    shown = [f"s({name})" for name in SMOOTH if name in data and name != "cbmi"] + ["mrf(district)"]
    figure = Figure((3.4 * len(shown), 2.6 * len(METHODS)), layout="constrained")

    def row(name, panel):
        loss, method = METHODS[name]
        start = time.process_time()
        model = jqr.fit(
            formula, data[~test], LEVELS, loss=loss, method=method, neighbours={"district": edges}
        )
        cells = [
            f"{time.process_time() - start:.1f}",
            *(f"{s:.4f}" for s in model.score(data[test])),
        ]
        panel.suptitle(name, fontweight="bold")
        for term, ax in zip(shown, panel.subplots(1, len(shown)), strict=True):
            coverage = None if isinstance(method, jqr.Boosting) else 0.95  # Its bootstrap is slow.
            model.plot(term, ax, coverage=coverage, polygons=known and known.polygons)
        if known:
            errors = model.predict(data[test]) - [known.truth(tau, loss)[test] for tau in LEVELS]
            cells += [f"{error:.3f}" for error in np.sqrt(np.mean(errors**2, 1))]
        return [name, *cells]

    header = ["Method", "CPU seconds", *(f"Held-out loss, {tau}" for tau in LEVELS)]
    table(
        header + [f"RMS error, {tau}" for tau in LEVELS if known],
        map(row, METHODS, figure.subfigures(len(METHODS))),
    )
    figure.savefig(options.figures / f"kneib-{'simulated' if known else 'india'}.png", dpi=70)


if __name__ == "__main__":
    main()
