"""Exact, fast and differentiable quantile and expectile regression in JAX."""

__lazy_modules__ = [
    "jqr.formula.distribution",
    "jqr.formula.fit",
    "jqr.formula.model",
    "jqr.formula.saving",
    "jqr.simulate",
]

from importlib import import_module
from types import ModuleType

import jqr.simulate as simulate
from jqr import terms
from jqr.additive.boosting.engine import Boosting
from jqr.additive.engine import Engine
from jqr.additive.fit import additive_expectile, additive_quantile, smoothing_score
from jqr.additive.gibbs.engine import Gibbs
from jqr.additive.lambdas import Lambdas
from jqr.additive.penalized.engine import Penalized
from jqr.additive.result import AdditiveFit
from jqr.core.checks import FitWarning
from jqr.core.expectiles import distribution_expectile, expectile
from jqr.core.parallel import for_each
from jqr.distribution.fit import additive_distribution
from jqr.distribution.result import DistributionFit
from jqr.formula.distribution import Distribution
from jqr.formula.fit import fit, fit_distribution
from jqr.formula.model import Model
from jqr.formula.saving import load
from jqr.local.bandwidth.selection import Selection, bandwidth_score, select_bandwidth
from jqr.local.fit import local_expectile, local_quantile
from jqr.local.result import LocalFit
from jqr.terms import Term

__all__ = [
    "AdditiveFit",
    "Boosting",
    "Distribution",
    "DistributionFit",
    "Engine",
    "FitWarning",
    "Gibbs",
    "Lambdas",
    "LocalFit",
    "Model",
    "Penalized",
    "Selection",
    "Term",
    "additive_distribution",
    "additive_expectile",
    "additive_quantile",
    "bandwidth_score",
    "distribution_expectile",
    "expectile",
    "fit",
    "fit_distribution",
    "for_each",
    "load",
    "local_expectile",
    "local_quantile",
    "select_bandwidth",
    "simulate",
    "smoothing_score",
    "terms",
]


def __getattr__(name: str) -> ModuleType:
    """`jqr.sklearn` needs an optional dependency, so only a use of it may import it."""
    if name == "sklearn":
        return import_module("jqr.sklearn")
    raise AttributeError(f"module 'jqr' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
