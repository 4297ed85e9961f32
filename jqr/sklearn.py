"""scikit-learn regressors. With several levels, `predict` gives a column for each."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

import jqr
from jqr.additive.fit import fit_terms
from jqr.core.losses import loss_named

_FEW_VALUES = 10  # A column with fewer distinct values than this enters as a line.


class _Regressor(RegressorMixin, BaseEstimator):
    tau: Any
    loss: str

    def _read(
        self, X: Any, y: Any, sample_weight: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        loss_named(self.loss)
        X, y = validate_data(self, X, y, y_numeric=True, dtype=np.float64)
        return X, y, _check_sample_weight(sample_weight, X, ensure_non_negative=True)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """D squared: the share of the best constant's loss that the fit removes, on average."""
        y, tau = np.ravel(y).astype(float), np.ravel(self.tau)
        weight = _check_sample_weight(sample_weight, y)
        if self.loss == "quantile":
            constant = np.quantile(y, tau, weights=weight, method="inverted_cdf")
        else:
            constant = jqr.expectile(y, tau, weights=weight)
        fits = self.predict(X).reshape(len(y), -1), constant
        left, whole = (weight @ loss_named(self.loss).value(y[:, None] - fit, tau) for fit in fits)
        removed = np.where(whole > 0, 1 - left / np.where(whole > 0, whole, 1), left == 0)
        return float(removed.mean())


class LocalRegressor(_Regressor):
    """`jqr.local_quantile` or `jqr.local_expectile`, whose arguments it takes.

    Several columns are first reduced to one index, their least-squares combination. Past the
    data, or in a gap wider than the window, a prediction is that at the nearest row.
    """

    def __init__(
        self,
        tau: Any = 0.5,
        *,
        loss: str = "quantile",
        bandwidth: Any = None,
        smoothing: Any = None,
        kernel: str = "epanechnikov",
        degree: int = 1,
    ) -> None:
        self.tau, self.loss, self.bandwidth = tau, loss, bandwidth
        self.smoothing, self.kernel, self.degree = smoothing, kernel, degree

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weight = self._read(X, y, sample_weight)
        self.direction_ = np.ones(1)
        if X.shape[1] > 1:
            from sklearn.linear_model import LinearRegression

            self.direction_ = LinearRegression().fit(X, y, weight).coef_
        x = X @ self.direction_
        self.points_ = np.unique(x[weight > 0])
        options = {"kernel": self.kernel, "degree": self.degree, "weights": weight, "at": []}
        options |= {} if self.smoothing is None else {"smoothing": self.smoothing}
        local: Any = jqr.local_quantile if self.loss == "quantile" else jqr.local_expectile
        self.fit_ = local(x, y, self.tau, self.bandwidth, **options)
        return self

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        x = validate_data(self, X, reset=False, dtype=np.float64) @ self.direction_
        points = self.points_
        nearest = points[np.searchsorted((points[1:] + points[:-1]) / 2, x)]
        inside = (points[0] < x) & (x < points[-1])
        inside &= abs(x - nearest) < 0.99 * self.fit_.bandwidth.min()
        return np.moveaxis(self.fit_.predict(np.where(inside, x, nearest)), -1, 0)


class AdditiveRegressor(_Regressor):
    """An additive model with a P-spline of `k` functions for each column that has values enough.

    With `formula`, such as "s(age) + sex", X is a frame and the model is `jqr.fit`'s. The other
    arguments are those of `jqr.additive_quantile` and `jqr.fit`.
    """

    def __init__(
        self,
        tau: Any = 0.5,
        *,
        loss: str = "quantile",
        formula: str | None = None,
        method: Any = None,
        k: int = 24,
        lambdas: Any = None,
        smoothing: Any = None,
        neighbours: Any = None,
    ) -> None:
        self.tau, self.loss, self.formula, self.method = tau, loss, formula, method
        self.k, self.lambdas, self.smoothing, self.neighbours = k, lambdas, smoothing, neighbours

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        self.fit_: Any
        if self.formula is not None:
            return self._fit_formula(X, y, sample_weight)
        X, y, weight = self._read(X, y, sample_weight)
        smooth = [len(np.unique(x[weight > 0])) >= _FEW_VALUES for x in X.T]
        terms = [
            jqr.terms.pspline(x, k=self.k) if s else jqr.terms.linear(x)
            for x, s in zip(X.T, smooth, strict=True)
        ]
        lambdas = self.lambdas if any(smooth) else None
        self.fit_ = fit_terms(
            loss_named(self.loss), terms, y, self.tau, lambdas, self.smoothing, weight, self.method
        )
        return self

    def _fit_formula(self, X: Any, y: Any, sample_weight: Any) -> Self:
        from jqr.io.sheet import as_sheet

        validate_data(self, X, skip_check_array=True)
        method = self.method
        if self.lambdas is not None or self.smoothing is not None:
            if method is not None:
                raise ValueError("With a formula, give lambdas and smoothing to the method.")
            method = jqr.Penalized(lambdas=self.lambdas, smoothing=self.smoothing)
        data = as_sheet(X).with_column("(y)", np.ravel(y))
        formula = f"`(y)` ~ {str(self.formula).rpartition('~')[2]}"
        options = {"loss": self.loss, "method": method, "neighbours": self.neighbours}
        self.fit_ = jqr.fit(formula, data, self.tau, weights=sample_weight, **options)
        return self

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        if self.formula is None:
            X = list(validate_data(self, X, reset=False, dtype=np.float64).T)
        return np.moveaxis(self.fit_.predict(X), -1, 0)
