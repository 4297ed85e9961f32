"""Time local sweeps beside the fastest peer: `python experiments/local_speed.py [CASE ...]`.

jqr is timed through its public call, from NumPy input to NumPy output, on the default device. The
peer is quantreg's Fortran, through pinball-qr, on a sample of the windows. For each bandwidth it
gets the best of its three solvers, and is charged neither for building windows nor for tied points.
"""

import argparse
import time
import warnings
from typing import NamedTuple

import numpy as np
from report import fresh_process, hardware, peak_megabytes, table, warm_seconds

import jqr
from jqr.simulate import abberger


class Case(NamedTuple):
    n: int
    kernel: str = "epanechnikov"
    levels: int = 1
    points: int | None = None
    shape: str = "plain"
    leave_out: bool = False


VARIANTS = {
    "leave-one-out": {"leave_out": True},
    "gaussian": {"kernel": "gaussian"},
    "19-levels": {"levels": 19},
    "clustered": {"shape": "clustered"},
    "tied": {"shape": "tied"},
    "200-points": {"points": 200},
}
CASES = {f"{n}": Case(n) for n in (400, 5_000, 100_000)}
CASES |= {
    f"{name}-{n}": Case(n, **change) for n in (400, 5_000) for name, change in VARIANTS.items()
}
CASES["200-points-100000"] = Case(100_000, points=200)


def inputs(case, seed):
    """Model I stretched to n rows, with 32 bandwidths from 1/80 to 1/4 of the range."""
    model, rng = abberger(1, case.n, stretch=True), np.random.default_rng(seed)
    x, y = model.sample(rng)
    if case.shape == "clustered":
        x = case.n * (
            rng.uniform(size=8)[rng.integers(8, size=case.n)] + rng.normal(0, 0.02, case.n)
        )
        y = model.scale(x) * model.errors.draw(rng, case.n)
    if case.shape == "tied":
        x, y = np.round(x / 4), np.round(3 * y)
    tau = np.array([0.75]) if case.levels == 1 else np.linspace(0.05, 0.95, case.levels)
    at = None if case.points is None else np.linspace(x.min(), x.max(), case.points)
    return x, y, tau, np.ptp(x) * np.geomspace(1 / 80, 1 / 4, 32), at


def run_jqr(case, x, y, tau, bandwidths, at):
    if case.leave_out:
        return jqr.select_bandwidth(x, y, tau, criterion="cv", bandwidths=bandwidths)
    return jqr.local_quantile(x, y, tau[:, None], bandwidths, at=at, kernel=case.kernel)


def peer_seconds(case, x, y, tau, bandwidths, at):
    from pinball.linear.solvers import get_solver

    rng = np.random.default_rng(0)
    points = at if at is not None else x if case.leave_out else np.unique(x)
    total = 0
    for bandwidth in bandwidths:
        times = {"br": [], "fnb": [], "pfn": []}
        for point in rng.choice(points, 4 if case.n > 20_000 else 16):
            u, level = (x - point) / bandwidth, rng.choice(tau)
            weight = np.exp(-u * u / 2) if case.kernel == "gaussian" else 1 - u * u
            kept = weight > 1e-16
            design = np.column_stack([weight, weight * u])[kept]
            response = (weight * y)[kept]
            for name, found in times.items():
                if name == "br" and kept.sum() > 10_000:  # It is quadratic, and far behind by now.
                    continue
                start = time.perf_counter()
                try:
                    get_solver(name).solve(design, response, level)
                except (ValueError, RuntimeError, np.linalg.LinAlgError):
                    continue
                found.append(time.perf_counter() - start)
        best = min(np.median(found) for found in times.values() if len(found) > 2)
        total += best * len(points) * len(tau)
    return total


def beside_peer(name, seed, fresh):
    case = CASES[name]
    data = inputs(case, seed)
    ours, peer = warm_seconds(lambda: run_jqr(case, *data)), peer_seconds(case, *data)
    cold = [f"{fresh[0]:.1f}", f"{peer / fresh[0]:.3g}x", f"{fresh[1]:.0f}"] if fresh else [""] * 3
    return [name, f"{ours:.3g}", f"{peer:.3g}", f"{peer / ours:.0f}x", *cold]


def beside_sweep(case, seed):
    x, y, tau, bandwidths, _ = inputs(case, seed)
    sweep = warm_seconds(lambda: jqr.local_quantile(x, y, tau, bandwidths))
    automatic = warm_seconds(lambda: jqr.local_quantile(x, y, tau))
    expectiles = warm_seconds(lambda: jqr.local_expectile(x, y, tau, bandwidths))
    return [case.n, f"{automatic / sweep:.2f}", f"{expectiles / sweep:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--once", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.once:
        case = CASES[options.once]
        run_jqr(case, *inputs(case, options.seed))
        print(peak_megabytes())
        return
    # Before this process touches the device: on a GPU it would keep most of the memory.
    fresh = {name: fresh_process(name) for name in options.cases if name.isdigit()}
    print(hardware())
    table(
        ["Case", "jqr, s", "Peer, s", "Ratio", "New process, s", "Ratio", "Peak, MB"],
        (beside_peer(name, options.seed, fresh.get(name)) for name in options.cases),
    )
    table(
        ["n", "Automatic fit / sweep", "Expectile sweep / sweep"],
        (beside_sweep(CASES[name], options.seed) for name in fresh),
    )


if __name__ == "__main__":
    main()
