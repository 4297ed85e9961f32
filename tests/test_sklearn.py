import numpy as np
import pandas as pd
import pytest
from models import table
from sklearn.metrics import d2_pinball_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_sample_weight_equivalence_on_dense_data,
    parametrize_with_checks,
)

import jqr
from jqr.sklearn import AdditiveRegressor, DistributionRegressor, LocalRegressor

DATA = pd.DataFrame(table())
GIVEN = {
    LocalRegressor: {"bandwidth": 50.0, "smoothing": 0.3},
    AdditiveRegressor: {"lambdas": 1.0, "smoothing": 0.3},
}


@parametrize_with_checks([LocalRegressor(), AdditiveRegressor(k=6)])
def test_estimator_checks(estimator, check):
    if (
        check.func is check_sample_weight_equivalence_on_dense_data
    ):  # Weights count at given smoothing.
        estimator = type(estimator)(**GIVEN[type(estimator)])
    check(estimator)


def test_a_search_in_a_pipeline_with_weights():
    pipeline = make_pipeline(StandardScaler(), LocalRegressor(0.8))
    search = GridSearchCV(pipeline, {"localregressor__bandwidth": [0.02, 0.6, 50]}, cv=3)
    search.fit(DATA[["x"]], DATA.y, localregressor__sample_weight=1 + DATA.x)
    assert search.best_params_ == {"localregressor__bandwidth": 0.6}
    expected = d2_pinball_score(DATA.y, search.predict(DATA[["x"]]), alpha=0.8)
    assert search.score(DATA[["x"]], DATA.y) == pytest.approx(expected, abs=1e-3)


def test_a_formula_on_a_frame():
    estimator = AdditiveRegressor([0.2, 0.8], loss="expectile", formula="s(x) + u")
    X = DATA[["u", "x"]]
    expected = jqr.fit("y ~ s(x) + u", DATA, [0.2, 0.8], loss="expectile").predict()
    np.testing.assert_allclose(estimator.fit(X, DATA.y).predict(X), expected.T)
    assert cross_val_score(estimator, X, DATA.y, cv=3).min() > 0.3


def weights_are_relative(_):
    return {"check_sample_weight_equivalence_on_dense_data": "Its smoothing is always chosen."}


@pytest.mark.slow
@parametrize_with_checks([DistributionRegressor(k=6)], expected_failed_checks=weights_are_relative)
def test_estimator_checks_of_the_distribution(estimator, check):
    check(estimator)


def test_a_distribution_changes_its_levels_without_a_new_fit():
    estimator = DistributionRegressor(formula="s(x)").fit(DATA[["x"]], DATA.y)
    expected = jqr.fit_distribution("y ~ s(x)", DATA).quantile([0.2, 0.8])
    np.testing.assert_allclose(
        estimator.set_params(tau=[0.2, 0.8]).predict(DATA[["x"]]), expected.T
    )
