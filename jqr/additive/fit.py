"""Additive quantile and expectile regression on arrays."""

from typing import Any

import numpy as np

from jqr.additive.engine import Engine
from jqr.additive.penalized import criteria
from jqr.additive.penalized.engine import Penalized
from jqr.additive.penalized.marginal_likelihood import Member
from jqr.additive.result import AdditiveFit, conclude
from jqr.additive.task import check_aliasing, read_task
from jqr.core import checks
from jqr.core.dispatch import FloatArray, is_traced
from jqr.core.losses import EXPECTILE, QUANTILE, Loss, loss_named
from jqr.core.parallel import each


def additive_quantile(
    terms: Any,
    y: Any,
    tau: Any,
    *,
    lambdas: Any = None,
    weights: Any = None,
    smoothing: Any = None,
    method: Engine | None = None,
) -> AdditiveFit:
    """Structured additive quantile regression.

    The fit minimises sum_i weights_i rho_tau(y_i - eta_i) + sum_j lambdas_j g_j' K_j g_j, where
    eta is an intercept plus the terms. With `lambdas`, or no penalties, it is the exact minimiser.
    Otherwise the lambdas and the `smoothing` are chosen for accuracy.

    Args:
        terms: A list from `jqr.terms`. Rows with a missing value are dropped.
        y: The response.
        tau: Levels in (0, 1). They broadcast against `smoothing` and the leading axes of `lambdas`.
        lambdas: On the last axis, one for each penalty, in the order of the terms.
        weights: A row of weight 2 counts as that row twice, and one of weight 0 not at all.
        smoothing: The standard deviation, in the units of y, of normal noise over which the loss
            is averaged. 0 gives the exact loss.
        method: `Penalized()`, the default; `Gibbs()`; or `Boosting()`.

    Example:
        >>> from jqr.terms import linear
        >>> fit = additive_quantile([linear([0, 1, 2, 3, 4])], [1, 3, 99, 7, 9], 0.5)
        >>> fit.coefficients.round(9)
        array([1., 2.])
    """
    return fit_terms(QUANTILE, terms, y, tau, lambdas, smoothing, weights, method)


def additive_expectile(
    terms: Any,
    y: Any,
    tau: Any,
    *,
    lambdas: Any = None,
    weights: Any = None,
    method: Engine | None = None,
) -> AdditiveFit:
    """Structured additive expectile regression; at level 0.5, penalised least squares.

    The loss is tau r^2 above the fit and (1 - tau) r^2 below it. The arguments are those of
    `additive_quantile`.
    """
    return fit_terms(EXPECTILE, terms, y, tau, lambdas, None, weights, method)


def fit_terms(
    loss: Loss,
    terms: Any,
    y: Any,
    tau: Any,
    lambdas: Any,
    smoothing: Any,
    weights: Any,
    method: Any,
) -> AdditiveFit:
    method = Penalized() if method is None else method
    if isinstance(method, type) or not hasattr(method, "solve"):
        raise ValueError("method must be jqr.Penalized(), jqr.Gibbs() or jqr.Boosting().")
    if isinstance(method, Penalized):
        lambdas = _once("lambdas", lambdas, method.lambdas)
        smoothing = _once("smoothing", smoothing, method.smoothing)
    request = read_task(loss, terms, y, tau, lambdas, smoothing, weights)
    solution = method.solve(request.task)
    if not is_traced(solution):
        check_aliasing(request.task, solution.dropped[0])
        method.report(request.task, solution)
    return conclude(request, solution, method)


def _once(name: str, argument: Any, option: Any) -> Any:
    if argument is not None and option is not None:
        raise ValueError(f"Give {name} to the fit or to its method, not to both.")
    return option if argument is None else argument


def smoothing_score(
    terms: Any,
    y: Any,
    tau: Any,
    lambdas: Any,
    *,
    criterion: str = "loo",
    loss: str = "expectile",
    weights: Any = None,
    smoothing: Any = None,
) -> FloatArray:
    """The logarithm of a criterion for the lambdas: "reml", "gcv" or "loo". Lower is better.

    It is differentiable in the lambdas, y, the weights, the level and numeric covariates. Quantiles
    need a positive `smoothing`. "reml" holds a constant that depends on the terms, so it compares
    lambdas and not models.
    """
    checks.one_of("criterion", criterion, criteria.SCORES)
    kind = loss_named(loss)
    if kind.kinked:
        checks.positive("smoothing", 0 if smoothing is None else smoothing)
    lambdas = checks.positive("lambdas", lambdas)
    request = read_task(kind, terms, y, tau, lambdas, smoothing, weights)
    task = request.task
    xp = task.precision.xp
    member = Member(task.tau, task.lambdas, 0 * task.tau if task.width is None else task.width)
    scores = each(criteria.score, (task.problem,), member, loss=kind, criterion=criterion)
    scores = scores + kind.power * xp.log(task.precision.cast(task.y_scale.unit))
    return xp.where(request.sound, scores, np.nan).reshape(request.batch)[()]
