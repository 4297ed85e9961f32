"""Time every feature through every interface: `python experiments/speed.py --seed N`.

It runs local_speed.py and additive_speed.py, which cover arrays and formulas, and then the other
interfaces and uses. `--only-interfaces` skips those two.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import local_speed
import numpy as np
import pandas as pd
import peers
from report import fresh_process, hardware, peak_megabytes, seconds, table, warm_seconds

import jqr
from jqr.simulate import scenario, survey

FORMULA, NINETEEN = (
    "stunting ~ s(cage, k=22) + s(cbmi, k=22) + s(mbmi, k=22)",
    np.linspace(0.05, 0.95, 19),
)


def additive_cases(n, seed, folder):
    """For each case, a function that prepares the call, and one that times the peer."""
    data = pd.DataFrame(survey(seed, n).data)[["stunting", "cage", "cbmi", "mbmi"]]
    X, y = data.iloc[:, 1:].to_numpy(), data.stunting.to_numpy()

    def fitted(y):
        return jqr.additive_quantile([jqr.terms.pspline(x, k=22) for x in X.T], y, 0.1).fitted.sum()

    def under(transform):
        function = jax.jit(transform(fitted))
        return lambda: function(jnp.asarray(y)).block_until_ready()

    def with_model(use):
        model = jqr.fit(FORMULA, data, 0.1)
        return lambda: use(model)

    def command():
        data.to_csv(folder / "data.csv", index=False)
        words = [sys.executable, "-m", "jqr", "fit", folder / "data.csv", FORMULA, "--tau", "0.1"]
        return lambda: subprocess.run(words, check=True, capture_output=True)

    def peer(method, tau=0.1, clock="seconds"):
        return lambda: getattr(
            peers.run(method, FORMULA, data, tau, repeats=1 + (clock == "seconds")), clock
        )

    return {
        "arrays": (lambda: lambda: fitted(y), peer("qgam")),
        "jit": (lambda: under(lambda f: f), peer("qgam")),
        "grad": (lambda: under(jax.grad), peer("qgam")),
        "sklearn": (
            lambda: lambda: jqr.sklearn.AdditiveRegressor(0.1, k=22).fit(X, y),
            peer("qgam"),
        ),
        "19-levels": (
            lambda: lambda: jqr.fit(FORMULA, data, NINETEEN, loss="expectile"),
            peer("bam", NINETEEN),
        ),
        "predict": (lambda: with_model(lambda model: model.predict(data)), peer("predict")),
        "interval": (lambda: with_model(lambda model: model.interval(data)), peer("interval")),
        "command": (command, peer("qgam", clock="process")),
    }


def local_cases(n, seed):
    case = local_speed.Case(n)
    x, y, tau, bandwidths, _ = data = local_speed.inputs(case, seed)
    one = x, y, tau, bandwidths[16:17], None

    def under(transform):
        function = jax.jit(
            transform(lambda y: jqr.local_quantile(x, y, tau, bandwidths).fitted.sum())
        )
        return lambda: function(jnp.asarray(y)).block_until_ready()

    def estimator():
        return (
            jqr.sklearn.LocalRegressor(tau, bandwidth=bandwidths[16])
            .fit(x[:, None], y)
            .predict(x[:, None])
        )

    return {
        "local-jit": (lambda: under(lambda f: f), lambda: local_speed.peer_seconds(case, *data)),
        "local-grad": (lambda: under(jax.grad), lambda: local_speed.peer_seconds(case, *data)),
        "local-sklearn": (lambda: estimator, lambda: local_speed.peer_seconds(case, *one)),
    }


def small_sets(seed):
    """30 data sets of 50 to 1,000 rows."""
    sizes = np.random.default_rng(seed).integers(50, 1000, 30)
    sets = [
        pd.DataFrame(
            np.transpose(scenario(n, "smooth", "growing", "t3").sample(n)), columns=["x", "y"]
        )
        for n in sizes
    ]

    def peer():  # From a tenth of them, since each run starts R.
        return 10 * sum(
            peers.run("qgam", "y ~ s(x, k=22)", data, 0.1, repeats=2).seconds for data in sets[:3]
        )

    return {
        "small-sets": (
            lambda: lambda: [jqr.fit("y ~ s(x, k=22)", data, 0.1) for data in sets],
            peer,
        )
    }


def cases(seed, folder):
    found = small_sets(seed)
    for n in 500, 20_000:
        own = additive_cases(n, seed, folder) | local_cases(n, seed)
        found |= {f"{name}-{n}": case for name, case in own.items()}
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only-interfaces", action="store_true")
    parser.add_argument("--once", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="pinball")
    with tempfile.TemporaryDirectory() as folder:
        every = cases(options.seed, Path(folder))
        if options.once:
            call = every[options.once][0]()
            first, warm = seconds(call), warm_seconds(call)
            return print(first, warm, peak_megabytes())
        for script in ["local_speed.py", "additive_speed.py"] * (
            not options.only_interfaces and not options.cases
        ):
            subprocess.run(
                [sys.executable, Path(__file__).with_name(script), "--seed", str(options.seed)],
                check=True,
            )

        def row(name):
            (_, first, warm, peak), peer = fresh_process(name), every[name][1]()
            return [
                name,
                f"{first:.2f}",
                f"{warm:.3g}",
                f"{peer:.3g}",
                f"{peer / warm:.1f}x",
                f"{peak:.0f}",
            ]

        table(
            ["Case", "First call, s", "Warm, s", "Peer, s", "Ratio", "Peak, MB"],
            map(row, options.cases or every),
        )
    print(hardware())


if __name__ == "__main__":
    main()
