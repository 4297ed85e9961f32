"""The whole conditional distribution, on arrays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jqr.additive.pooled.roles import Roles
from jqr.additive.task import Terms, read_task, read_terms
from jqr.core.losses import QUANTILE
from jqr.core.parallel import blas_threads
from jqr.distribution.fitting import fit_model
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


def additive_distribution(
    terms: Terms,
    y: ArrayLike,
    *,
    scale: Terms | None = None,
    shape: Terms | None = None,
    method: object = None,
    weights: ArrayLike | None = None,
    cluster: ArrayLike | None = None,
) -> DistributionFit:
    """Fit the whole distribution of y given the covariates, with no family to choose."""
    terms, roles = _roles(terms, scale, shape)
    task = read_task(QUANTILE, terms, y, 0.5, weights=weights, cluster=cluster)
    marks = task.precision.cast(task.y_scale.apply(np.array([0, 1, 100], task.precision.dtype)))
    with blas_threads(1):
        margins, model = fit_model(task, marks, roles=roles)
    task = task.with_margins(margins)
    return DistributionFit(task, model, roles)
