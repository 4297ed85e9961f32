"""Fitting a formula to a table."""

from collections.abc import Mapping

from numpy.typing import ArrayLike

from jqr.additive.engine import Engine
from jqr.additive.engines import read_engine
from jqr.additive.fit import fit_terms
from jqr.additive.gibbs.engine import Gibbs
from jqr.core import checks
from jqr.core.losses import loss_named
from jqr.distribution.fit import additive_distribution
from jqr.formula import builders
from jqr.formula.centiles import Columns
from jqr.formula.columns import CovariateReader
from jqr.formula.distribution import Distribution
from jqr.formula.model import Model
from jqr.formula.parsing import Formula, parse, parse_predictors
from jqr.formula.rows import FitRows
from jqr.io.sheet import Table
from jqr.terms import Term
from jqr.terms.mrf import Neighbours


def fit(
    formula: str,
    data: Table,
    tau: ArrayLike = 0.5,
    *,
    loss: str = "quantile",
    method: Engine | None = None,
    neighbours: Mapping[str, Neighbours] | None = None,
    weights: ArrayLike | None = None,
    cluster: ArrayLike | None = None,
) -> Model:
    """Fit a structured additive quantile or expectile model to a table.

    The formula's terms are built from the columns, and fitted as by `additive_quantile` or
    `additive_expectile`.

    Args:
        formula: Such as "y ~ s(age) + sex + mrf(district)"; see the guide to additive models.
        data: A pandas or polars frame, or a dict of columns. Incomplete rows are dropped, and so
            is a row of totals.
        tau: The levels, in (0, 1) and of any shape.
        loss: "quantile" or "expectile".
        method: `Penalized()`, the default; `Gibbs()`; `Boosting()`; or your own `Engine`.
        neighbours: For each column in an `mrf`, its map in a form that `jqr.terms.mrf` takes.
        weights: The name of a column, or an array, (rows,). A Series is matched by its index.
        cluster: The name of a column, or an array of labels, (rows,). Smoothing and intervals
            then allow for dependence within its clusters.

    Returns:
        The model, whose arrays start with the shape of `tau`.

    References:
        Kneib (2010), Semiparametric quantile and expectile regression.

    Example:
        >>> model = fit("y ~ x", {"x": [0, 1, 2, 3, 4], "y": [1, 3, 99, 7, 9]})
        >>> model.predict({"x": [10]}).round(6)
        array([21.])
    """
    tau, parsed = checks.levels(tau), parse(formula)
    sheet, y, codes = FitRows.read(parsed, data, neighbours, cluster)
    reader = CovariateReader(sheet)
    terms = builders.build(parsed, reader, neighbours or {})
    method = read_engine(method).with_columns(lambda own: sheet.labels(own, "groups"))
    weights = sheet.weights(weights)
    found = fit_terms(loss_named(loss), terms, y, tau, None, None, weights, method, codes)
    return Model(formula, found, reader.encoding, sheet.library)


def fit_distribution(
    formula: str,
    data: Table,
    *,
    scale: str | None = None,
    shape: str | None = None,
    method: Gibbs | None = None,
    neighbours: Mapping[str, Neighbours] | None = None,
    weights: ArrayLike | None = None,
    cluster: ArrayLike | None = None,
) -> Distribution:
    """Fit the whole distribution of a response given a table's columns, with no family to choose.

    The model is that of `additive_distribution`.

    Args:
        formula: The response and the terms of its location, as for `fit`.
        data, neighbours, weights, cluster: As for `fit`.
        scale: The terms of the log scale, such as "s(age) + sex", or "1" for none. By default it
            has the location's. Any that the data do not support shrink to nothing.
        shape: Likewise the terms along which the errors' shape may vary; by default, the scale's.
        method: `Gibbs()` to sample the location, the scale and a mixture for the errors.

    Returns:
        A `Distribution`, which gives quantiles, the cdf, z-scores, shortfalls and more.

    References:
        Kneib (2010), Semiparametric quantile and expectile regression.

    Example:
        >>> import numpy as np
        >>> x = np.linspace(0, 1, 400)
        >>> y = np.exp(2 * x + 0.3 * np.random.default_rng(0).normal(size=400))
        >>> dist = fit_distribution("y ~ s(x)", {"x": x, "y": y})
        >>> dist.quantile([0.1, 0.9], {"x": [0.5]}).round().ravel()
        array([2., 4.])
    """
    formulas = parse_predictors(formula, scale, shape)
    parsed = Formula.union(formulas)
    sheet, y, codes = FitRows.read(parsed, data, neighbours, cluster)
    reader, built = CovariateReader(sheet), dict[tuple[str, ...], Term]()
    for own in formulas:
        if not built.keys() >= set(own.spelled):
            terms = builders.build(own, reader, neighbours or {})
            built = dict(zip(own.spelled, terms, strict=True)) | built
    location, of_scale, of_shape = ([built[key] for key in own.spelled] for own in formulas)
    found = additive_distribution(
        location,
        y,
        scale=of_scale,
        shape=None if shape is None else of_shape,
        method=method,
        weights=sheet.weights(weights),
        cluster=codes,
    )
    columns = Columns.of(sheet, parsed, reader.numeric, found.task.response()[1] > 0)
    return Distribution(formula, scale, shape, found, reader.encoding, columns, sheet.library)
