"""Derivatives of the model's regressions, at the choices that were made for them."""

import numpy as np

from jqr.additive.penalized import criteria
from jqr.additive.pooled.model import Predictor
from jqr.additive.pooled.regression import Regressor, Request
from jqr.core.dispatch import FloatArray, namespace
from jqr.core.losses import QUANTILE


def with_derivatives(regressor: Regressor, request: Request, fit: Predictor) -> FloatArray:
    """The fit's coordinates, as a function of the response, the design and the weights."""
    if namespace(regressor, request) is np:
        return fit.theta
    problem = regressor.problem._replace(y=request.y)
    settings = request.settings._replace(lambdas=fit.lambdas)
    # A coordinate that the fit found to be aliased has no degree of freedom.
    aliased = regressor.aliased | (fit.theta == 0)
    return criteria.differentiable(problem, settings, fit.theta, aliased, QUANTILE)
