"""scikit-learn regressors. With several levels, `predict` gives a column for each."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import LinearRegression
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from jqr.additive.engine import Engine
from jqr.additive.fit import fit_terms
from jqr.additive.gibbs.engine import Gibbs
from jqr.additive.penalized.engine import Penalized
from jqr.additive.result import AdditiveFit
from jqr.core import checks
from jqr.core.alignment import aligned, index_of
from jqr.core.dispatch import FloatArray, compiled
from jqr.core.losses import Loss, loss_named
from jqr.distribution.fit import additive_distribution
from jqr.distribution.result import DistributionFit
from jqr.formula.distribution import Distribution
from jqr.formula.fit import fit as fit_formula
from jqr.formula.fit import fit_distribution
from jqr.formula.model import Model
from jqr.io.sheet import Table, as_sheet
from jqr.local.fit import fit_local
from jqr.local.method import LocalMethod
from jqr.terms import Term, linear, pspline
from jqr.terms.mrf import Neighbours

_FEW_VALUES = 10  # A column with fewer distinct values shows no curve, and enters as a line.
# A kernel's weight vanishes at one bandwidth, so a row must be nearer than that to support a fit.
_WITHIN_WINDOW = 0.99


def _by_index(sample_weight: ArrayLike | None, X: object, y: object) -> ArrayLike | None:
    """A Series is matched to the index of X or y. If they have none, scikit-learn goes by order."""
    rows = index_of(X, y, sample_weight)
    return aligned("sample_weight", sample_weight, rows)


def _read_weights(sample_weight: ArrayLike | None, rows: int) -> np.ndarray:
    """A weight for each row, with the errors that scikit-learn's conventions ask for."""
    if sample_weight is None or np.isscalar(sample_weight):
        sample_weight = np.full(rows, 1 if sample_weight is None else sample_weight)
    weight = check_array(
        sample_weight,
        ensure_2d=False,
        dtype=np.float64,
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    if weight.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},), not {weight.shape}.")
    if not weight.any():
        raise ValueError("Sample weights must contain at least one non-zero number.")
    return weight


@compiled
def _best_constants(y: FloatArray, tau: FloatArray, weight: FloatArray, *, loss: Loss) -> jax.Array:
    return jax.vmap(loss.best_constant, (None, 0, None))(*map(jax.numpy.asarray, (y, tau, weight)))


class _Regressor(RegressorMixin, BaseEstimator):
    tau: ArrayLike
    loss: str

    def _read(
        self, X: ArrayLike | Table, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        loss_named(self.loss)
        columns, response = validate_data(self, X, y, y_numeric=True, dtype=np.float64)
        return columns, response, _read_weights(_by_index(sample_weight, X, y), len(columns))

    def score(
        self, X: ArrayLike | Table, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """D squared: the share of the best constant's loss that the fit removes.

        It is averaged over the levels. For a quantile it is the R1 of Koenker and Machado (1999).
        """
        sample_weight = _by_index(sample_weight, X, y)
        y, tau, loss = np.ravel(y).astype(float), np.ravel(self.tau), loss_named(self.loss)
        weight = _read_weights(sample_weight, len(y))
        fits = self.predict(X).reshape(len(y), -1), _best_constants(y, tau, weight, loss=loss)
        left, whole = (weight @ loss.value(y[:, None] - fit, tau) for fit in fits)
        removed = np.where(whole > 0, 1 - left / np.where(whole > 0, whole, 1), left == 0)
        return float(removed.mean())


class LocalRegressor(_Regressor):
    """Local polynomial quantile or expectile regression.

    Several columns are first reduced to one index, their least-squares combination. Past the
    data, or in a gap wider than the window, a prediction is that at the nearest row.

    Args:
        tau: A level, or a vector of them.
        loss: "quantile" or "expectile".
        bandwidth, smoothing, kernel, degree: As for `jqr.local_quantile`.

    Attributes:
        fit_: The `LocalFit` on the index.
        direction_: Each column's coefficient in the index, (columns,).

    References:
        Yu and Jones (1998), Local linear quantile regression, JASA 93.

    Example:
        >>> X, y = [[0], [1], [2], [3], [4]], [1, 3, 99, 7, 9]
        >>> LocalRegressor(bandwidth=10).fit(X, y).predict([[2]]).round(6)
        array([5.])
    """

    def __init__(
        self,
        tau: ArrayLike = 0.5,
        *,
        loss: str = "quantile",
        bandwidth: ArrayLike | None = None,
        smoothing: ArrayLike | None = None,
        kernel: str = "epanechnikov",
        degree: int = 1,
    ) -> None:
        self.tau, self.loss, self.bandwidth = tau, loss, bandwidth
        self.smoothing, self.kernel, self.degree = smoothing, kernel, degree

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to X, (rows, columns), and y and the weights, (rows,)."""
        X, y, weight = self._read(X, y, sample_weight)
        self.direction_ = np.ones(1)
        if X.shape[1] > 1:
            self.direction_ = LinearRegression().fit(X, y, weight).coef_
        x = X @ self.direction_
        self.points_ = np.unique(x[weight > 0])
        method = LocalMethod(loss_named(self.loss), self.kernel, self.degree)
        self.fit_ = fit_local(
            method, x, y, self.tau, self.bandwidth, at=[], weights=weight, smoothing=self.smoothing
        )
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The curves at each row of X: (rows,), or (rows, levels)."""
        check_is_fitted(self)
        x = validate_data(self, X, reset=False, dtype=np.float64) @ self.direction_
        points = self.points_
        nearest = points[np.searchsorted((points[1:] + points[:-1]) / 2, x)]
        inside = (points[0] < x) & (x < points[-1])
        inside &= abs(x - nearest) < _WITHIN_WINDOW * self.fit_.bandwidth.min()
        return np.moveaxis(np.asarray(self.fit_.predict(np.where(inside, x, nearest))), -1, 0)


def _term_for_each(columns: np.ndarray, weight: np.ndarray, k: int | None) -> list[Term]:
    return [
        pspline(x, k=k) if len(np.unique(x[weight > 0])) >= _FEW_VALUES else linear(x)
        for x in columns.T
    ]


class _OnTerms(_Regressor):
    """A regressor that has a formula, or else a term for each column."""

    formula: str | None

    def _formula_and_table(self, X: ArrayLike | Table, y: ArrayLike) -> tuple[str, Table]:
        table = as_sheet(validate_data(self, X, skip_check_array=True))
        return f"`(y)` ~ {str(self.formula).rpartition('~')[2]}", table.with_column(
            "(y)", np.ravel(y)
        )

    def _new(self, X: ArrayLike | Table) -> Any:
        check_is_fitted(self)
        if self.formula is not None:
            return X
        return list(validate_data(self, X, reset=False, dtype=np.float64).T)


class AdditiveRegressor(_OnTerms):
    """Additive quantile or expectile regression, with a P-spline for each column.

    A column with fewer than ten distinct values enters as a line.

    Args:
        tau: A level, or a vector of them.
        loss: "quantile" or "expectile".
        formula: The terms, such as "s(age) + sex". X is then a frame, and the model is `jqr.fit`'s.
        k: The number of B-splines for each column, without a formula.
        method, lambdas, smoothing: As for `jqr.additive_quantile`.
        neighbours: As for `jqr.fit`.

    Attributes:
        fit_: The `AdditiveFit`, or with a formula the `Model`.

    References:
        Kneib (2010), Semiparametric quantile and expectile regression.

    Example:
        >>> regressor = AdditiveRegressor().fit([[0], [1], [2], [3], [4]], [1, 3, 99, 7, 9])
        >>> regressor.predict([[10]]).round(6)
        array([21.])
    """

    fit_: AdditiveFit | Model

    def __init__(
        self,
        tau: ArrayLike = 0.5,
        *,
        loss: str = "quantile",
        formula: str | None = None,
        method: Engine | None = None,
        k: int | None = None,
        lambdas: ArrayLike | None = None,
        smoothing: ArrayLike | None = None,
        neighbours: Mapping[str, Neighbours] | None = None,
    ) -> None:
        self.tau, self.loss, self.formula, self.method = tau, loss, formula, method
        self.k, self.lambdas, self.smoothing, self.neighbours = k, lambdas, smoothing, neighbours

    def fit(
        self, X: ArrayLike | Table, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit to X, (rows, columns), and y and the weights, (rows,)."""
        if self.formula is not None:
            self.fit_ = self._fit_formula(X, y, sample_weight)
            return self
        columns, y, weight = self._read(X, y, sample_weight)
        terms = _term_for_each(columns, weight, self.k)
        lambdas = self.lambdas if any(term.margins for term in terms) else None
        self.fit_ = fit_terms(
            loss_named(self.loss), terms, y, self.tau, lambdas, self.smoothing, weight, self.method
        )
        return self

    def _fit_formula(
        self, X: ArrayLike | Table, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> Model:
        method = self.method
        if self.lambdas is not None or self.smoothing is not None:
            if method is not None:
                raise ValueError("With a formula, give lambdas and smoothing to the method.")
            method = Penalized(lambdas=self.lambdas, smoothing=self.smoothing)
        return fit_formula(
            *self._formula_and_table(X, y),
            self.tau,
            loss=self.loss,
            method=method,
            neighbours=self.neighbours,
            weights=_by_index(sample_weight, X, y),
        )

    def predict(self, X: ArrayLike | Table) -> np.ndarray:
        """The curves at each row of X: (rows,), or (rows, levels)."""
        new = self._new(X)
        return np.moveaxis(np.asarray(self.fit_.predict(new)), -1, 0)


class DistributionRegressor(_OnTerms):
    """Quantiles from one fit of the whole distribution, with a P-spline for each column.

    A column with fewer than ten distinct values enters as a line.

    Args:
        tau: The level, or the vector of them, that `predict` gives. Changing it needs no new fit.
        formula: The terms, such as "s(age) + sex". X is then a frame, and the model is
            `jqr.fit_distribution`'s.
        scale, shape, neighbours: As for `jqr.fit_distribution`. They need a formula.
        method: As for `jqr.fit_distribution`.
        k: The number of B-splines for each column, without a formula.

    Attributes:
        fit_: The `DistributionFit`, or with a formula the `Distribution`, for other answers.

    References:
        Kneib (2010), Semiparametric quantile and expectile regression.

    Example:
        >>> X = np.repeat([[0], [1]], 200, 0)
        >>> y = np.random.default_rng(0).poisson(2 + 18 * X[:, 0])
        >>> DistributionRegressor().fit(X, y).predict([[0], [1]])
        array([ 2., 20.])
    """

    fit_: DistributionFit | Distribution
    loss = "quantile"

    def __init__(
        self,
        tau: ArrayLike = 0.5,
        *,
        formula: str | None = None,
        scale: str | None = None,
        shape: str | None = None,
        method: Gibbs | None = None,
        k: int | None = None,
        neighbours: Mapping[str, Neighbours] | None = None,
    ) -> None:
        self.tau, self.formula, self.scale, self.shape = tau, formula, scale, shape
        self.method, self.k, self.neighbours = method, k, neighbours

    def fit(
        self, X: ArrayLike | Table, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit to X, (rows, columns), and y and the weights, (rows,)."""
        checks.levels(self.tau)
        if self.formula is not None:
            self.fit_ = fit_distribution(
                *self._formula_and_table(X, y),
                scale=self.scale,
                shape=self.shape,
                method=self.method,
                neighbours=self.neighbours,
                weights=_by_index(sample_weight, X, y),
            )
            return self
        if self.scale is not None or self.shape is not None:
            raise ValueError("scale and shape name columns, so they need a formula.")
        columns, y, weight = self._read(X, y, sample_weight)
        terms = _term_for_each(columns, weight, self.k)
        self.fit_ = additive_distribution(terms, y, method=self.method, weights=weight)
        return self

    def predict(self, X: ArrayLike | Table) -> np.ndarray:
        """The quantiles at each row of X: (rows,), or (rows, levels)."""
        new = self._new(X)
        return np.moveaxis(np.asarray(self.fit_.quantile(self.tau, new)), -1, 0)
