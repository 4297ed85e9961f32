"""Additive quantile and expectile regression on arrays."""

import numpy as np
from numpy.typing import ArrayLike

from jqr.additive.engine import Engine
from jqr.additive.engines import read_engine
from jqr.additive.lambdas import Lambdas
from jqr.additive.newton.marginal_likelihood import FitSettings
from jqr.additive.penalized import criteria
from jqr.additive.problem import check_aliasing
from jqr.additive.result import AdditiveFit
from jqr.additive.task import Terms, read_task
from jqr.core import checks
from jqr.core.alignment import aligned, index_of
from jqr.core.dispatch import FloatArray, is_traced
from jqr.core.losses import EXPECTILE, QUANTILE, Loss, loss_named
from jqr.core.parallel import blas_threads, each


def additive_quantile(
    terms: Terms,
    y: ArrayLike,
    tau: ArrayLike,
    *,
    lambdas: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    smoothing: ArrayLike | None = None,
    cluster: ArrayLike | None = None,
    method: Engine | None = None,
) -> AdditiveFit:
    """Structured additive quantile regression.

    The fit minimises sum_i weights_i rho_tau(y_i - eta_i) + sum_j lambdas_j g_j' K_j g_j, where
    eta is an intercept plus the terms. With `lambdas`, or no penalties, it is the exact minimiser.
    Otherwise it is the most accurate estimate that jqr can make: every level starts from one model
    of location and scale, with bases chosen from the data, and departs from it on evidence.

    Args:
        terms: A list from `jqr.terms`. Rows with a missing value are dropped.
        y: (rows,). The response.
        tau: Levels in (0, 1). They broadcast against `smoothing` and the leading axes of `lambdas`,
            which gives the batch shape.
        lambdas: (..., penalties), in the order of the terms, or one number for all.
        weights: (rows,). A row of weight 2 counts as that row twice, and one of 0 not at all.
        smoothing: The standard deviation, in the units of y, of normal noise over which the loss
            is averaged. 0 gives the exact loss.
        cluster: (rows,). Labels. Smoothing and intervals allow for dependence within a cluster.
        method: `Penalized()`, the default; `Gibbs()`; `Boosting()`; or your own `Engine`.

    Returns:
        An `AdditiveFit`, whose arrays start with the batch shape.

    References:
        Koenker and Bassett (1978), Regression quantiles.
        Kneib (2010), Semiparametric quantile and expectile regression.

    Example:
        >>> from jqr.terms import linear
        >>> fit = additive_quantile([linear(range(5))], [1, 3, 99, 7, 9], 0.5)
        >>> fit.coefficients.round(9)
        array([1., 2.])
    """
    return fit_terms(QUANTILE, terms, y, tau, lambdas, smoothing, weights, method, cluster)


def additive_expectile(
    terms: Terms,
    y: ArrayLike,
    tau: ArrayLike,
    *,
    lambdas: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    cluster: ArrayLike | None = None,
    method: Engine | None = None,
) -> AdditiveFit:
    """Structured additive expectile regression; at level 0.5, penalised least squares.

    The objective is that of `additive_quantile`, with the loss tau r^2 above the fit and
    (1 - tau) r^2 below it.

    Args:
        terms: A list from `jqr.terms`. Rows with a missing value are dropped.
        y: (rows,). The response.
        tau: Levels in (0, 1). They broadcast against the leading axes of `lambdas`.
        lambdas: (..., penalties), or one number for all. By default they are chosen.
        weights: (rows,). A row of weight 2 counts as that row twice.
        cluster: (rows,). Labels of the rows that may be dependent.
        method: `Penalized()`, the default; `Boosting()`; or your own `Engine`.

    Returns:
        An `AdditiveFit`, whose arrays start with the batch shape.

    References:
        Newey and Powell (1987), Asymmetric least squares estimation and testing.
        Kneib (2010), Semiparametric quantile and expectile regression.

    Example:
        >>> from jqr.terms import linear
        >>> additive_expectile([linear(range(5))], [1, 3, 99, 7, 9], 0.5).coefficients.round(9)
        array([19.8,  2. ])
    """
    return fit_terms(EXPECTILE, terms, y, tau, lambdas, None, weights, method, cluster)


def fit_terms(
    loss: Loss,
    terms: Terms,
    y: ArrayLike,
    tau: ArrayLike,
    lambdas: ArrayLike | None,
    smoothing: ArrayLike | None,
    weights: ArrayLike | None,
    method: Engine | None,
    cluster: ArrayLike | None = None,
) -> AdditiveFit:
    """`additive_quantile` for any loss."""
    engine = read_engine(method).with_columns(lambda own: aligned("groups", own, index_of(y)))
    lambdas = _given_once("lambdas", lambdas, engine)
    smoothing = _given_once("smoothing", smoothing, engine)
    task = read_task(loss, terms, y, tau, _plain(lambdas), smoothing, weights, cluster)
    with blas_threads(1):
        task = (
            lambdas.restored(task, smoothing)
            if isinstance(lambdas, Lambdas)
            else engine.prepare(task)
        )
        solution = engine.solve(task)
    if not is_traced(solution):
        check_aliasing(task.structure, task.problem, solution.aliased[0])
        engine.report(task, solution)
    return AdditiveFit.of(task, solution, engine)


def _plain[T](lambdas: T | Lambdas) -> T | FloatArray:
    return lambdas.values if isinstance(lambdas, Lambdas) else lambdas


def _given_once(name: str, argument: ArrayLike | None, engine: Engine) -> ArrayLike | None:
    option = engine.given_arguments().get(name)
    if argument is not None and option is not None:
        raise ValueError(f"Give {name} to the fit or to its method, not to both.")
    return option if argument is None else argument


def smoothing_score(
    terms: Terms,
    y: ArrayLike,
    tau: ArrayLike,
    lambdas: ArrayLike,
    *,
    criterion: str = "loo",
    loss: str = "expectile",
    weights: ArrayLike | None = None,
    smoothing: ArrayLike | None = None,
) -> FloatArray:
    """The logarithm of a criterion for the lambdas. Lower is better.

    It is differentiable in the lambdas, y, the weights, the level and numeric covariates.

    Args:
        terms, y, tau, weights: As for `additive_quantile`.
        lambdas: (..., penalties). They must be positive.
        criterion: "loo", the leave-one-out loss by one Newton step; "gcv", generalised
            cross-validation; or "reml", the restricted likelihood. The last holds a constant that
            depends on the terms, so it compares lambdas and not models.
        loss: "expectile" or "quantile".
        smoothing: The width of the smoothed check loss. Quantiles need a positive one.

    Returns:
        The scores, in the shape to which `tau`, `smoothing` and the leading axes of `lambdas`
        broadcast.

    References:
        Wood (2017), Generalized Additive Models: An Introduction with R, chapter 6.

    Example:
        >>> from jqr.terms import random
        >>> clusters = [random([0, 0, 0, 1, 1])]
        >>> weak, strong = smoothing_score(clusters, [1, 2, 1, 8, 9], 0.5, [[0.1], [100]])
        >>> print(weak < strong)
        True
    """
    checks.one_of("criterion", criterion, criteria.SCORES)
    rho = loss_named(loss)
    if rho.kinked:
        checks.positive("smoothing", 0 if smoothing is None else smoothing)
    task = read_task(
        rho, terms, y, tau, checks.positive("lambdas", _plain(lambdas)), smoothing, weights
    )
    xp = task.precision.xp
    width = 0 * task.tau if task.width is None else task.width
    settings = FitSettings(task.tau, task.lambdas, width)
    scores = each(criteria.score, (task.problem,), settings, loss=rho, criterion=criterion)
    scores = scores + rho.power * xp.log(task.y_unit)
    return task.batched(xp.where(task.valid, scores, np.nan))[()]
