"""Time additive models beside their R peers: `python experiments/additive_speed.py [CASE ...]`.

jqr is timed through `jqr.fit`, smoothing selection included. With `--data FOLDER` the India cases
use india.csv; otherwise they are simulated at its size.
"""

import argparse
import re
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import peers
from report import fresh_process, hardware, peak_megabytes, table, warm_seconds

import jqr

SPLINES = "stunting ~ s(cage) + s(cbmi) + s(mage) + s(mbmi)"
ENGINES = {
    "expectile": ({"loss": "expectile"}, ["bam"]),
    "quantile": ({}, ["qgam"]),
    "boost": ({"method": jqr.Boosting(1000)}, ["mboost"]),
    "boost-cv": ({"method": jqr.Boosting()}, ["cvrisk"]),
    "exact": ({}, ["fn", "pfn"]),
}
CASES = [
    f"{engine}:{data}"
    for engine in ("expectile", "quantile")
    for data in ("india", "india-mrf", "kneib")
]
CASES += [f"{engine}:{data}" for engine in ("boost", "boost-cv") for data in ("india-mrf", "kneib")]
CASES += ["exact:linear"]
BAYESX = {0.05: 0.65, 0.5: 5.7}  # Its least effective sample size per CPU second.


def inputs(name, options):
    """The formula, with the peers' 22 functions to a spline; the table; and the map."""
    if name == "linear":
        rng = np.random.default_rng(options.seed)
        X = rng.normal(size=(100_000, 20))
        data = pd.DataFrame(X).add_prefix("x")
        return f"y ~ {' + '.join(data)}", data.assign(y=X.sum(1) + rng.standard_t(3, len(X))), None
    if name == "kneib" or options.data is None:
        survey = jqr.simulate.survey(options.seed, 24_316 if name == "kneib" else 4000)
        data, edges = pd.DataFrame(survey.data), survey.edges
    else:
        data = pd.read_csv(options.data / "india.csv")
        edges = pd.read_csv(options.data / "india_neighbours.csv")
    formula = survey.formula if name == "kneib" else SPLINES + " + mrf(district)" * ("mrf" in name)
    return re.sub(r"\bs\((\w+)\)", r"s(\1, k=22)", formula), data, edges


def call(case, options):
    engine, name = case.split(":")
    formula, data, edges = inputs(name, options)
    arguments, _ = ENGINES[engine]
    return partial(jqr.fit, formula, data, 0.05, neighbours={"district": edges}, **arguments)


def beside_peer(case, options, process, peak):
    engine, name = case.split(":")
    formula, data, edges = inputs(name, options)
    run = partial(peers.run, formula=formula, data=data, tau=0.05, edges=edges, limit=options.limit)
    runs = {peer: run(peer, repeats=4) for peer in ENGINES[engine][1]}
    best, peer = min(runs.items(), key=lambda pair: pair[1].seconds)
    ours, over = warm_seconds(call(case, options)), ">" * (peer.fitted is None)
    warm = f"{ours:.3g}", f"{best} {over}{peer.seconds:.3g}", f"{over}{peer.seconds / ours:.1f}x"
    # R's start and one fit, which its repeats would overstate.
    once = run(best) if peer.seconds < 4 else peer
    return [case, *warm, f"{process:.1f}", f"{over}{once.process:.1f}", f"{peak:.0f}"]


def mixing(tau, options):
    formula, data, edges = inputs("india-mrf", options)
    prior = 0.001, 0.001 * data.stunting.std()
    for draws, warmup in (4, 0), (2000, 200):  # The first only compiles.
        method = jqr.Gibbs(draws, warmup, 2, options.seed, "plain", prior)
        start = time.process_time()
        model = jqr.fit(formula, data, tau, method=method, neighbours={"district": edges})
    spent = time.process_time() - start
    least = min(np.nanmin(ess) for _, ess in model.draws.mixing().values())
    rate = least / spent
    return [tau, f"{least:.0f}", f"{spent:.1f}", f"{rate:.1f}", f"{rate / BAYESX[tau]:.1f}x"]


def main():
    parser, every = argparse.ArgumentParser(description=__doc__), [*CASES, "gibbs"]
    parser.add_argument("cases", nargs="*", default=every, help=", ".join(every))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=float, default=120, help="seconds that a peer may take")
    parser.add_argument("--once", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore", jqr.FitWarning)
    if options.once:
        call(options.once, options)()
        return print(peak_megabytes())
    fresh = {case: fresh_process(case) for case in options.cases if case != "gibbs"}
    print(hardware())
    header = ["Case", "jqr, s", "Peer, s", "Ratio", "jqr's process, s", "R's process, s"]
    table([*header, "Peak, MB"], (beside_peer(case, options, *fresh[case]) for case in fresh))
    if "gibbs" in options.cases:
        header = ["Gibbs at level", "Least ESS", "CPU, s", "ESS a second", "Over BayesX's"]
        table(header, (mixing(tau, options) for tau in BAYESX))


if __name__ == "__main__":
    main()
