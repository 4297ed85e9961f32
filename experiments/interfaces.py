"""The cases of `speed.py`. Each makes a call to time, and says how to time its fastest peer."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import local_speed
import numpy as np
import pandas as pd
import peers
from report import warm_seconds
from scipy import stats

import jqr
from jqr.simulate import scenario, survey

SPLINES = "stunting ~ s(cage, k=22) + s(cbmi, k=22) + s(mbmi, k=22)"
CURVE = "y ~ s(x, k=22)"
NINETEEN = np.linspace(0.05, 0.95, 19)


class Case(NamedTuple):
    call: Callable
    peer: str
    peer_seconds: Callable
    prepare: Callable = tuple  # Not timed. It gives the call's arguments.


def in_r(formula, data, *methods, tau=0.1, process=False):
    """The name of a peer in `peers.R`, or of the best of several, and its timer."""

    def seconds():
        runs = (peers.run(m, formula, data, tau, repeats=1 if process else 9) for m in methods)
        return min(run.process if process else run.seconds for run in runs)

    return methods[0], seconds


def jitted(function, y):
    function = jax.jit(function)
    return lambda: function(jnp.asarray(y)).block_until_ready()


def additive(data):
    X, y = data[["cage", "cbmi", "mbmi"]].to_numpy(), data.stunting.to_numpy()
    table = data[["stunting", "cage", "cbmi", "mbmi"]]
    clustered = table.assign(child=np.arange(len(y)) % min(len(y) // 10, 200))
    qgam = in_r(SPLINES, table, "qgam")

    def arrays(y):
        return jqr.additive_quantile([jqr.terms.pspline(x, k=22) for x in X.T], y, 0.1).fitted.sum()

    def formula(text, data, *methods, tau=0.1, **options):
        call = partial(jqr.fit, text, data, tau, **options)
        return Case(call, *in_r(text, data, *methods, tau=tau))

    def use(name):
        def prepare():
            return [getattr(jqr.fit(SPLINES, table, 0.1), name)]

        return Case(lambda method: method(table), *in_r(SPLINES, table, name), prepare)

    expectiles = partial(formula, loss="expectile")
    return {
        "arrays": Case(partial(arrays, y), *qgam),
        "jit": Case(jitted(arrays, y), *qgam),
        "grad": Case(jitted(jax.grad(arrays), y), *qgam),
        "sklearn": Case(lambda: jqr.sklearn.AdditiveRegressor(0.1, k=22).fit(X, y), *qgam),
        "19-levels": expectiles(SPLINES, table, "bam", tau=NINETEEN),
        "tied": formula(SPLINES, table.round(), "qgam"),
        "clustered": expectiles(f"{SPLINES} + re(child)", clustered, "bam"),
        "surface": expectiles("stunting ~ te(cbmi, mbmi)", table, "bam"),
        "linear": formula("stunting ~ cage + cbmi + mbmi", table, "rq", "rq-pfn"),
        "boosting": formula(SPLINES, table, "mboost", method=jqr.Boosting(1000)),
        "predict": use("predict"),
        "interval": use("interval"),
    }


def local(n, seed):
    case = local_speed.Case(n)
    x, y, tau, bandwidths, _ = local_speed.inputs(case, seed)
    one, new = bandwidths[16:17], np.linspace(x.min(), x.max(), 200)
    qgam = in_r(CURVE, {"x": x, "y": y}, "qgam", tau=tau)

    def quantreg(bandwidths, at=None):
        return "quantreg", partial(local_speed.peer_seconds, case, x, y, tau, bandwidths, at)

    def sweep(y):
        return jqr.local_quantile(x, y, tau, bandwidths).fitted.sum()

    def score(bandwidth):
        return jqr.bandwidth_score(x, y, tau, bandwidth, smoothing=0.1).sum()

    def estimator():
        regressor = jqr.sklearn.LocalRegressor(tau, bandwidth=one)
        return regressor.fit(x[:, None], y).predict(x[:, None])

    def fitted():
        return [jqr.local_quantile(x, y, tau, one, at=[])]

    def expectiles(levels):
        def with_scipy():
            return warm_seconds(lambda: [stats.expectile(y, level) for level in levels])

        return Case(partial(jqr.expectile, y, levels), "SciPy", with_scipy)

    return {
        "local-jit": Case(jitted(sweep, y), *quantreg(bandwidths)),
        "local-grad": Case(jitted(jax.grad(sweep), y), *quantreg(bandwidths)),
        "local-score-grad": Case(jitted(jax.grad(score), one), *quantreg(one)),
        "local-sklearn": Case(estimator, *quantreg(one)),
        "local-predict": Case(lambda fit: fit.predict(new), *quantreg(one, new), fitted),
        "local-automatic": Case(lambda: jqr.local_quantile(x, y, tau), *qgam),
        "local-interval": Case(lambda: jqr.local_quantile(x, y, tau).interval(), *qgam),
        "one-expectile": expectiles(tau),
        "19-expectiles": expectiles(NINETEEN),
    }


def commands(data, folder):
    """Whole processes. The first call of each finds its cache of compiled code empty."""
    table = data[["stunting", "cage", "cbmi", "mbmi"]]
    file, model = folder / "data.csv", folder / "model.jqr"
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}

    def prepare():
        table.to_csv(file, index=False)
        jqr.fit(SPLINES, table, 0.1).save(model)
        return []

    def command(words, formula, method):
        line = [sys.executable, "-m", "jqr", *words]
        call = partial(subprocess.check_output, line, env=environment)
        return Case(call, *in_r(formula, table, method, process=True), prepare)

    fit = ["fit", file, SPLINES, "--tau", "0.1"]
    smooth = ["smooth", file, "--x", "cbmi", "--y", "stunting", "--tau", "0.1"]
    return {
        "command-fit": command(fit, SPLINES, "qgam"),
        "command-smooth": command(smooth, "stunting ~ s(cbmi, k=22)", "qgam"),
        "command-predict": command(["predict", model, file], SPLINES, "saved"),
    }


def small_sets(seed):
    """30 data sets of 50 to 1,000 rows."""
    sizes = np.random.default_rng(seed).integers(50, 1000, 30)
    samples = (scenario(n, "smooth", "growing", "t3").sample(n) for n in sizes)
    sets = [{"x": x, "y": y} for x, y in samples]

    def peer():  # From a tenth of them, since each run starts R.
        return 10 * sum(peers.run("qgam", CURVE, data, 0.1, repeats=2).seconds for data in sets[:3])

    def each(fit):
        return Case(lambda: list(map(fit, sets)), "qgam", peer)

    return {
        "small-sets": each(lambda data: jqr.fit(CURVE, data, 0.1)),
        "local-small-sets": each(lambda data: jqr.local_quantile(**data, tau=0.1)),
    }


def cases(seed, folder):
    found = small_sets(seed)
    for n in 500, 20_000:
        data = pd.DataFrame(survey(seed, n).data)
        own = additive(data) | local(n, seed) | commands(data, folder)
        found |= {f"{name}-{n}": case for name, case in own.items()}
    return found
