"""Check every engine on the default device, then time it: `python experiments/device.py`.

The check is against float64 results from the CPU, which a second process computes. Nothing is
downloaded. The timed sweep has 100,000 rows and 32 bandwidths; the additive model is Kneib's.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from report import hardware, seconds, table

import jqr
from jqr.simulate import abberger, survey

ENGINES = {
    "expectile": {"loss": "expectile"},
    "quantile": {},
    "exact quantile": {"method": jqr.Penalized(lambdas=50.0)},
    "Gibbs, 20 sweeps": {"method": jqr.Gibbs(draws=20, warmup=0, chains=1)},
    "boosting, 200 steps": {"method": jqr.Boosting(200), "loss": "expectile"},
}

DTYPES = "float64", "float32"
# Mean errors. Rounding can tip a choice, and a chain then goes its own way within the posterior.
LOOSE = {"sweep, float32": 1e-3, "quantile": 1e-3, "distribution": 1e-3, "Gibbs, 20 sweeps": 0.1}


def sweep_data(n):
    return *abberger(1, n, stretch=True).sample(0), 0.75, n * np.geomspace(1 / 80, 1 / 4, 32)


def on_device(dtype, x, y, tau, bandwidths):
    """From JAX arrays to JAX arrays, so that nothing waits for the host."""
    with jax.enable_x64(dtype == "float64"):
        fit = jqr.local_quantile(jnp.asarray(x, dtype), jnp.asarray(y, dtype), tau, bandwidths)
        return fit.fitted.block_until_ready()


def additive(known, engine):
    maps = {"district": known.edges}
    return jqr.fit(known.formula, known.data, 0.1, neighbours=maps, **ENGINES[engine]).fitted


def distribution(known):
    maps = {"district": known.edges}
    return jqr.fit_distribution(known.formula, known.data, neighbours=maps).quantile(0.1)


def answers():
    data, known = sweep_data(2000), survey(0, 4000)
    found = {f"sweep, {dtype}": np.asarray(on_device(dtype, *data)) for dtype in DTYPES}
    found["sweep"] = jqr.local_quantile(*data).fitted
    found["local expectile"] = jqr.local_expectile(*data).fitted
    found["automatic local"] = jqr.local_quantile(*data[:3]).fitted
    found["distribution"] = distribution(known)
    return found | {engine: additive(known, engine) for engine in ENGINES}


@jax.jit
def dense_irls(x, y, tau, bandwidths):
    """The baseline: 30 reweighting steps on every row at 64 points, which is not exact."""

    def fit(point, bandwidth):
        dx = (x - point) / bandwidth
        kernel = jnp.maximum(1 - dx**2, 0)

        def step(_, line):
            r = y - line[0] - line[1] * dx
            weight = kernel * jnp.where(r < 0, 1 - tau, tau) / jnp.maximum(abs(r), 1e-4)
            a, b, c, d, e = ((weight * v).sum() for v in (1, dx, dx * dx, y, y * dx))
            return jnp.stack([c * d - b * e, a * e - b * d]) / (a * c - b * b)

        return jax.lax.fori_loop(0, 30, step, jnp.zeros(2))[0]

    return jax.lax.map(lambda h: jax.vmap(fit, (0, None))(x[:: len(x) // 64][:64], h), bandwidths)


def checks():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "cpu.npz")
        command = [sys.executable, __file__, "--reference", file]
        with subprocess.Popen(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}):
            found = answers()
        expected = dict(np.load(file))
    for name, values in found.items():
        error = np.mean(abs(values - expected["sweep" if "sweep," in name else name]))
        allowed = LOOSE.get(name, 1e-6)
        yield name, f"{error:.1e}", allowed, "pass" if error <= allowed else "FAIL"


def timed(name, job, fits=0):
    first, warm = seconds(job), seconds(job)
    return name, f"{first:.1f}", f"{warm:.3g}", f"{fits / warm:,.0f}" if fits else ""


def timings(rows):
    data, fits = sweep_data(100_000), 32 * 100_000
    yield timed("sweep from NumPy", lambda: jqr.local_quantile(*data), fits)
    for dtype in DTYPES:
        yield timed(f"sweep, {dtype}", partial(on_device, dtype, *data), fits)
    yield timed("dense IRLS, float32", lambda: dense_irls(*data).block_until_ready(), 32 * 64)
    known = survey(0, rows)
    for engine in ENGINES:
        yield timed(engine, partial(additive, known, engine))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("device.md"))
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the additive model")
    parser.add_argument("--reference", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The chains mixed poorly")
    if options.reference:
        return np.savez(options.reference, **answers())
    checked = list(checks())
    with options.output.open("w", buffering=1) as file, contextlib.redirect_stdout(file):
        print(f"{hardware()}; the additive model has {options.rows:,} rows")
        table(["Engine", "Mean error", "Allowed", "Check"], checked)
        table(["Job", "First, s", "Warm, s", "Fits a second"], timings(options.rows))
    print(options.output.read_text())
    sys.exit(any(row[-1] == "FAIL" for row in checked))


if __name__ == "__main__":
    main()
