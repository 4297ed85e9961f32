"""Check every engine on the default device, then time it: `python experiments/device.py`.

The check is against float64 results from the CPU, which a second process computes. Nothing is
downloaded. On a CPU the timed additive problems are smaller.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import warnings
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
    "Gibbs, 50 sweeps": {"method": jqr.Gibbs(draws=40, warmup=10, chains=1)},
    "boosting, 200 steps": {"method": jqr.Boosting(200), "loss": "expectile"},
}


def sweep_data(n):
    return *abberger(1, n, stretch=True).sample(0), 0.75, n * np.geomspace(1 / 80, 1 / 4, 32)


def in_float32(x, y, tau, bandwidths):
    return np.asarray(
        jqr.local_quantile(*(jnp.asarray(v, jnp.float32) for v in (x, y)), tau, bandwidths).fitted
    )


def additive(known, engine):
    return jqr.fit(
        known.formula, known.data, 0.1, neighbours={"district": known.edges}, **ENGINES[engine]
    ).fitted


def answers():
    data, known = sweep_data(2000), survey(0, 4000)
    found = {"sweep": jqr.local_quantile(*data).fitted, "sweep, float32": in_float32(*data)}
    found["local expectile"] = jqr.local_expectile(*data).fitted
    return found | {engine: additive(known, engine) for engine in ENGINES}


@jax.jit
def dense_irls(x, y, tau, bandwidths):
    """The baseline: 30 reweighting steps on every row at every point, which is not exact."""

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
        with subprocess.Popen(
            [sys.executable, __file__, "--reference", file],
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
        ):
            found = answers()
        expected = dict(np.load(file))
    expected["sweep, float32"] = expected["sweep"]
    for name, values in found.items():
        # Rounding can tip a choice, and a chain then goes its own way within the posterior.
        allowed = (
            0.1 if "Gibbs" in name else 1e-3 if "float32" in name or name == "quantile" else 1e-6
        )
        error = np.mean(abs(values - expected[name]))
        yield name, f"{error:.1e}", allowed, "pass" if error <= allowed else "FAIL"


def timings():
    data, rows = sweep_data(100_000), 50_000 if jax.default_backend() == "cpu" else 1_000_000
    known, fits = survey(0, rows), 32 * 100_000
    jobs = {
        "sweep, float64, n = 100,000": (lambda: jqr.local_quantile(*data), fits),
        "sweep, float32, n = 100,000": (lambda: in_float32(*data), fits),
        "dense IRLS, float32, 64 points": (lambda: dense_irls(*data).block_until_ready(), 32 * 64),
    }
    jobs |= {
        f"{engine}, n = {rows:,}": (lambda e=engine: additive(known, e), 0) for engine in ENGINES
    }
    for name, (job, count) in jobs.items():
        first, warm = seconds(job), seconds(job)
        yield name, f"{first:.1f}", f"{warm:.3g}", f"{count / warm:,.0f}" if count else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("device.md"))
    parser.add_argument("--reference", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The chains mixed poorly")
    if options.reference:
        return np.savez(options.reference, **answers())
    checked = list(checks())
    with options.output.open("w", buffering=1) as file, contextlib.redirect_stdout(file):
        print(hardware())
        table(["Engine", "Mean error", "Allowed", "Check"], checked)
        table(["Job", "First, s", "Warm, s", "Fits a second"], timings())
    print(options.output.read_text())
    sys.exit(any(row[-1] == "FAIL" for row in checked))


if __name__ == "__main__":
    main()
