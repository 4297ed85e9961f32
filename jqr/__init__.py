"""Exact, fast and differentiable quantile and expectile regression in JAX."""

from jqr import terms
from jqr.additive.fit import additive_expectile, additive_quantile, smoothing_score
from jqr.additive.boosting import Boosting
from jqr.additive.gibbs import Gibbs
from jqr.additive.penalised import Penalized
from jqr.additive.result import AdditiveFit
from jqr.checks import FitWarning
from jqr.expectiles import distribution_expectile, expectile
from jqr.local.fit import local_expectile, local_quantile
from jqr.local.result import LocalFit
from jqr.local.selection import Selection, bandwidth_score, select_bandwidth

__all__ = [
    "AdditiveFit",
    "Penalized",
    "additive_expectile",
    "additive_quantile",
    "smoothing_score",
    "terms",
    "FitWarning",
    "Boosting",
    "Gibbs",
    "LocalFit",
    "Selection",
    "bandwidth_score",
    "distribution_expectile",
    "expectile",
    "local_expectile",
    "local_quantile",
    "select_bandwidth",
]
