"""A growth chart of Dutch boys, beside gamlss: `python experiments/growth_chart.py dutchboys.csv`.

Both are fitted to half of the boys and judged on the others, for height and for weight. The figure
is of all of them. It needs Rscript, with gamlss.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from distribution_tables import run_peer
from matplotlib.figure import Figure
from report import geometric_mean, table, warm_seconds

import jqr
from jqr.formula.centiles import CENTILES

LEVELS = np.array(CENTILES)
FIGURE = Path(__file__).parents[1] / "docs/figures/growth.png"


def compared(boys, response):
    """For each method: the percentage of other boys below each centile, the loss, and seconds."""
    data = pd.DataFrame({"y": boys[response], "age": boys.age}).sample(frac=1, random_state=0)
    train, test = data[::2], data[1::2]
    ours = jqr.fit_distribution("y ~ s(age)", train).quantile(LEVELS, test)
    results = {"jqr": (warm_seconds(lambda: jqr.fit_distribution("y ~ s(age)", train)), ours)}
    # Its users transform age first, since growth is fastest in the first year.
    rooted = (part.assign(age=part.age**0.5) for part in (train, test))
    results["gamlss"] = run_peer("gamlss", "y ~ s(age)", *rooted, LEVELS)
    for name, (seconds, curves) in results.items():
        residual = test.y.to_numpy() - curves
        loss = geometric_mean((residual * (LEVELS[:, None] - (residual < 0))).mean(1))
        below = (f"{100 * share:.1f}" for share in (residual < 0).mean(1))
        yield [f"{response}, {name}", *below, f"{loss:.4f}", f"{seconds:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="with the columns age, hgt and wgt")
    boys = pd.read_csv(parser.parse_args().data)
    header = ["Method", *(f"{100 * level:g}" for level in LEVELS), "Loss", "Seconds"]
    table(header, (row for response in ("hgt", "wgt") for row in compared(boys, response)))

    figure = Figure((11, 4.5), layout="constrained")
    for ax, response in zip(figure.subplots(1, 2), ("hgt", "wgt"), strict=True):
        chart = jqr.fit_distribution(f"{response} ~ s(age)", boys)
        chart.plot(ax=ax)
        scores = chart.z_score()
        by_age = pd.Series(scores).groupby(pd.qcut(boys.age, 8), observed=True).agg(["mean", "std"])
        print(f"\n{chart.summary()}\nz-scores by age:\n{by_age.round(2)}")
        print("A boy of 10:", chart.z_score({"age": [10]}, y={"hgt": 130, "wgt": 45}[response]))
    figure.savefig(FIGURE, dpi=90)


if __name__ == "__main__":
    main()
