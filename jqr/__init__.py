"""Exact, fast and differentiable quantile and expectile regression in JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jqr import terms
from jqr.additive.boosting import Boosting
from jqr.additive.fit import additive_expectile, additive_quantile, smoothing_score
from jqr.additive.gibbs import Gibbs
from jqr.additive.penalised import Penalized
from jqr.additive.result import AdditiveFit
from jqr.checks import FitWarning
from jqr.expectiles import distribution_expectile, expectile
from jqr.local.fit import local_expectile, local_quantile
from jqr.local.result import LocalFit
from jqr.local.selection import Selection, bandwidth_score, select_bandwidth
from jqr.parallel import for_each

if TYPE_CHECKING:
    from jqr.tables.model import Model, fit, load

__all__ = [
    "AdditiveFit",
    "Boosting",
    "FitWarning",
    "Gibbs",
    "LocalFit",
    "Model",
    "Penalized",
    "Selection",
    "additive_expectile",
    "additive_quantile",
    "bandwidth_score",
    "distribution_expectile",
    "expectile",
    "fit",
    "for_each",
    "load",
    "local_expectile",
    "local_quantile",
    "select_bandwidth",
    "smoothing_score",
    "terms",
]


def __getattr__(name: str) -> Any:
    """Tables, simulators and scikit-learn load on first use."""
    if name in ("Model", "fit", "load"):
        return getattr(import_module("jqr.tables.model"), name)
    if name in ("simulate", "sklearn"):
        return import_module(f"jqr.{name}")
    raise AttributeError(f"module 'jqr' has no attribute {name!r}")
