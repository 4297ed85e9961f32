"""`jqr fit`: an additive model from a file."""

__lazy_modules__ = ["jqr.plots.additive"]

from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from cyclopts import Parameter

from jqr.additive.engine import Engine
from jqr.additive.engines import ENGINES
from jqr.additive.gibbs.engine import Gibbs
from jqr.cli import common
from jqr.cli.common import LossName, Names, Numbers, Output, Reading, Stream
from jqr.core import checks, text
from jqr.core.labels import folded
from jqr.formula.columns import term_call
from jqr.formula.distribution import Distribution
from jqr.formula.fit import fit as fit_formula
from jqr.formula.fit import fit_distribution
from jqr.formula.model import Model
from jqr.formula.parsing import Formula, parse_predictors
from jqr.io.reading import read_sheet
from jqr.io.sheet import ReadOptions
from jqr.io.writing import write_table
from jqr.plots.additive import check_panel_count


def fit(
    file: Stream,
    formula: str,
    /,
    *,
    tau: Numbers = common.DEFAULT_LEVELS,
    loss: LossName = "quantile",
    method: Literal["penalized", "gibbs", "boosting"] = "penalized",
    distribution: Annotated[bool, Parameter(negative=())] = False,
    scale: str | None = None,
    shape: str | None = None,
    save: Path | None = None,
    output: Output = None,
    effects: Path | None = None,
    plot: Path | None = None,
    interval: float | None = None,
    neighbours: Names = (),
    weights: str | None = None,
    cluster: str | None = None,
    criterion: str | None = None,
    lambdas: Numbers = (),
    smoothing: float | None = None,
    draws: int | None = None,
    warmup: int | None = None,
    chains: int | None = None,
    seed: int | None = None,
    posterior: str | None = None,
    steps: int | None = None,
    rate: float | None = None,
    df: float | None = None,
    groups: str | None = None,
    reading: Reading = None,
) -> None:
    """Fit an additive model, and print a summary.

    Example: jqr fit growth.csv "height ~ s(age) + sex" --tau 0.1 0.9 --save growth.jqr

    Example: jqr fit rents.csv "rent ~ s(area) + mrf(district)" --neighbours edges.csv --plot a.png

    Args:
        file: Delimited text, a workbook or Parquet, or - for standard input.
        formula: The response, ~, and terms: columns, factor(x), a:b, log(x), s(x), s(x, by=u),
            te(x1, x2), mrf(region), re(cluster). A name with spaces goes in backticks.
        tau: The levels, each between 0 and 1.
        loss: The kind of curve.
        method: The engine.
        distribution: Fit the whole distribution, of which --tau then picks the quantiles to show.
        scale: Distribution: the terms of the scale, or 1 for none. By default, the formula's.
        shape: Distribution: those of the errors' shape. By default, the scale's.
        save: Keep the model in this file, for jqr predict. It holds the rows of the fit.
        output: Write the input with its fitted values to this table, or - for standard output.
        effects: Write each term's effect on a grid to this table.
        plot: Draw the effects, or a centile chart, in this file (.png, .pdf or .svg).
        interval: Add confidence limits of this coverage to --output; the others have 0.95.
        neighbours: For mrf, a table with two columns of neighbouring regions. With several
            fields, write COLUMN=FILE for each.
        weights: A column of row weights.
        cluster: A column of labels, within which smoothing and limits allow for dependence.
        criterion: Penalized: calibrated, reml, gcv, loo or schall.
        lambdas: Penalized: one for each penalty, in place of a criterion.
        smoothing: Penalized: the width of the smoothed quantile loss; 0 for the exact one.
        draws: Gibbs: those that each chain keeps.
        warmup: Gibbs: those that it discards first.
        chains: Gibbs: for each level.
        seed: Gibbs: of the random numbers.
        posterior: Gibbs: calibrated or plain.
        steps: Boosting: in place of cross-validation.
        rate: Boosting: the share of each step's fit that is added.
        df: Boosting: each learner's degrees of freedom.
        groups: Boosting: a column of labels whose rows share a fold.
    """
    levels = np.unique(checks.levels(tau))
    parsed = Formula.union(parse_predictors(formula, scale, shape))
    if distribution:
        foreign = {
            "loss": loss != "quantile",
            "method boosting": method == "boosting",
            "criterion": criterion,
            "lambdas": lambdas,
            "smoothing": smoothing is not None,
            "posterior": posterior,
        }
        for name in filter(foreign.__getitem__, foreign):
            raise ValueError(f"--{name} cannot go with --distribution.")
    elif scale is not None or shape is not None:
        raise ValueError("--scale and --shape belong to --distribution.")
    engine = _engine(
        method,
        penalized=dict(criterion=criterion, lambdas=lambdas or None, smoothing=smoothing),
        gibbs=dict(draws=draws, warmup=warmup, chains=chains, seed=seed, posterior=posterior),
        boosting=dict(steps=steps, rate=rate, df=df, groups=groups),
    )
    maps = _maps(parsed, neighbours)
    common.check_interval(interval)
    common.check_paths([file, *maps.values()], plot, save, output, effects)
    if plot is not None and not distribution:
        check_panel_count(len(parsed.terms))
    names = [*parsed.columns(), *(name for name in (weights, cluster, groups) if name)]
    sheet = read_sheet(file, names, reading)
    options = ReadOptions(encoding=sheet.options.encoding)
    edges = {column: _edges(path, options) for column, path in maps.items()}
    rows = dict[str, Any](neighbours=edges, weights=weights, cluster=cluster)
    model: Model | Distribution
    if distribution:
        sampler = engine if isinstance(engine, Gibbs) else None
        model = fit_distribution(formula, sheet, scale=scale, shape=shape, method=sampler, **rows)
    else:
        model = fit_formula(formula, sheet, levels, loss=loss, method=engine, **rows)
    common.say(model.summary(), output)
    if plot is not None:
        common.draw_model(plot, model, levels, interval)
    if output is not None:
        write_table(output, sheet.items(), common.model_curves(model, levels, None, interval))
    if effects is not None:
        table = model.effects(coverage=interval or 0.95)
        write_table(effects, [], [(name, table[name].to_numpy()) for name in table])
    if save is not None:  # Last, so that a run that fails leaves an earlier model in place.
        model.save(save)


def _engine(method: str, **options: dict[str, object]) -> Engine:
    """From the options of every method, which are None where they were not given."""
    given = {
        owner: {name: value for name, value in own.items() if value is not None}
        for owner, own in options.items()
    }
    for owner, own in given.items():
        if own and owner != method:
            raise ValueError(f"--{next(iter(own))} belongs to --method {owner}.")
    return ENGINES[method](**given[method])


def _maps(formula: Formula, given: tuple[str, ...]) -> dict[str, Path]:
    """The file of neighbours for each column that needs a map."""
    calls = filter(None, map(term_call, formula.terms))
    fields = [str(call.covariates[0]) for call in calls if call.syntax.needs_map]
    if len(given) != len(fields):
        raise ValueError(f"--neighbours needs a file for each of the {len(fields)} mrf() terms.")
    pairs = (item.partition("=") for item in given)
    named = {folded(column): Path(path) for column, _, path in pairs}
    if all(folded(field) in named for field in fields):
        return {field: named[folded(field)] for field in fields}
    if len(fields) > 1:
        raise ValueError(f"Write --neighbours COLUMN=FILE for each of {text.listing(fields)}.")
    return {fields[0]: Path(given[0])}


def _edges(path: Path, options: ReadOptions) -> np.ndarray:
    """The pairs of neighbouring regions in a file, (edges, 2)."""
    sheet = read_sheet(path, [], options)
    if len(sheet.header) != 2:
        raise ValueError(
            f"{path} must have two columns, with two neighbouring regions in each row."
        )
    edges = np.array([column.to_pylist() for column in sheet.columns], object).T
    # Without a header, the first row is an edge like the others.
    headless = set(sheet.header) & {str(label).strip() for label in edges.flat} or all(
        map(str.isdigit, sheet.header)
    )
    return np.vstack([np.array([sheet.header], object), edges]) if headless else edges
