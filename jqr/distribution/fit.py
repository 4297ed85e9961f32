"""The whole conditional distribution, on arrays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jqr.additive.gibbs.engine import Gibbs
from jqr.additive.gibbs.stages import check_size
from jqr.additive.pooled.roles import Roles
from jqr.additive.problem import check_aliasing
from jqr.additive.task import Task, Terms, read_task, read_terms
from jqr.core import checks
from jqr.core.dispatch import is_traced
from jqr.core.losses import QUANTILE
from jqr.core.parallel import blas_threads
from jqr.distribution.fitting import fit_model, transformed_task
from jqr.distribution.model import DistributionModel
from jqr.distribution.posterior import sampled
from jqr.distribution.result import DistributionFit
from jqr.terms.base import Term


def _roles(
    location: Terms, scale: Terms | None, shape: Terms | None
) -> tuple[Sequence[Term], Roles]:
    """Each different term once, and those of each predictor."""
    own = [read_terms("terms", location)]
    own.append(own[0] if scale is None else read_terms("scale", scale))
    own.append(own[1] if shape is None else read_terms("shape", shape))
    distinct = {id(term): term for terms in own for term in terms}
    numbers = {key: number for number, key in enumerate(distinct, 1)}
    roles = (tuple(sorted({numbers[id(term)] for term in terms})) for terms in own)
    return list(distinct.values()), Roles(*roles)


def _check(task: Task, model: DistributionModel, roles: Roles) -> None:
    pooled = model.pooled
    if len(roles.location) == len(task.structure.terms) and pooled.aliased.any():
        check_aliasing(task.structure, transformed_task(task, model).problem, pooled.aliased)
    if not all(
        np.isfinite(np.asarray(part)).all()
        for part in (pooled.location.theta, pooled.scale, model.law.quantiles)
    ):
        checks.warn("The fit failed, and its answers are NaN. Try float64 data, or fewer terms.")


def additive_distribution(
    terms: Terms,
    y: ArrayLike,
    *,
    scale: Terms | None = None,
    shape: Terms | None = None,
    method: Gibbs | None = None,
    weights: ArrayLike | None = None,
    cluster: ArrayLike | None = None,
) -> DistributionFit:
    """Fit the whole distribution of y given the covariates, with no family to choose.

    The model is T(y) = location(x) + scale(x) error. T is the identity, a logarithm or a logit.
    The location and the log scale are additive. The errors have a smooth nonparametric law, whose
    shape may vary with x. An atom at an end of the range has a probability of its own, and a
    response on a lattice stays on it. All of this is chosen from the data.

    Args:
        terms: The location's, from `jqr.terms`. Rows with a missing value are dropped.
        y: (rows,). The response.
        scale: The terms of the log scale, or [] for none; by default, the location's. Any that the
            data do not support shrink to nothing. To use a term twice, pass the same object.
        shape: Likewise, those along which the errors' shape may vary; by default, the scale's.
        method: `Gibbs()` samples the location, the scale and a mixture of normals for the errors,
            whose shape then does not vary. It has no derivatives.
        weights: (rows,). They are relative, and a row of weight 0 affects nothing.
        cluster: (rows,). Labels. Smoothing and intervals allow for dependence within a cluster.

    Returns:
        A `DistributionFit`.

    References:
        Rigby and Stasinopoulos (2005), Generalized additive models for location, scale and shape.
        Kneib (2010), Semiparametric quantile and expectile regression.

    Example:
        >>> from jqr.terms import pspline
        >>> x = np.linspace(0, 1, 400)
        >>> y = np.exp(2 * x + 0.3 * np.random.default_rng(0).normal(size=400))
        >>> additive_distribution([pspline(x)], y).quantile([0.1, 0.9], [[0.5]]).round().ravel()
        array([2., 4.])
    """
    terms, roles = _roles(terms, scale, shape)
    if method is not None:
        if not isinstance(method, Gibbs):
            raise ValueError("For a distribution, method must be None or jqr.Gibbs().")
        if shape is not None and roles.shape:
            raise ValueError("With jqr.Gibbs() the errors' shape cannot vary: leave out shape.")
        roles = roles._replace(shape=())
    task = read_task(QUANTILE, terms, y, 0.5, weights=weights, cluster=cluster)
    if method is not None:
        check_size(method, 2 * task.structure.shape.size)
    marks = task.precision.cast(task.y_scale.apply(np.array([0, 1, 100], task.precision.dtype)))
    with blas_threads(1):
        margins, model = fit_model(task, marks, roles=roles)
        task = task.with_margins(margins)
        if not is_traced(model):
            _check(task, model, roles)
        if method is None:
            return DistributionFit(task, model, roles)
        model, draws = sampled(method, task, model, roles)
    return DistributionFit(task, model, roles, posterior=draws)
