"""Fitting a formula to a table."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from jqr.additive.engine import Engine
from jqr.additive.engines import read_engine
from jqr.additive.fit import fit_terms
from jqr.core import checks
from jqr.core.losses import loss_named
from jqr.formula import builders
from jqr.formula.columns import CovariateReader
from jqr.formula.model import Model
from jqr.formula.parsing import parse
from jqr.io.sheet import Table, as_sheet
from jqr.terms import Labels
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
    tau, parsed, sheet = checks.levels(tau), parse(formula), as_sheet(data)
    if not sheet.length:
        raise ValueError("The data have no rows.")
    if neighbours is not None and not isinstance(neighbours, Mapping):
        raise ValueError('neighbours must name its column, as in neighbours={"district": edges}.')
    sheet = sheet.without_totals(parsed.columns())
    y, reader = CovariateReader(sheet).response(parsed.response), CovariateReader(sheet)
    terms = builders.build(parsed, reader, neighbours or {})
    codes = None
    if cluster is not None:
        codes = np.asarray(Labels.read("cluster", sheet.labels(cluster, "cluster")).codes)
        if codes.shape != y.shape:
            raise ValueError("cluster must have a label for each row.")
        y, codes = np.where(codes < 0, np.nan, y), np.maximum(codes, 0)
    method = read_engine(method).with_columns(lambda own: sheet.labels(own, "groups"))
    weights = sheet.weights(weights)
    found = fit_terms(loss_named(loss), terms, y, tau, None, None, weights, method, codes)
    return Model(formula, found, reader.encoding, sheet.library)
