"""Automatic fits, against the known truth of data built to break them."""

import jax
import numpy as np
import pytest
from additive_hard_cases import CASES, measure
from scipy import stats

import jqr
from jqr import terms

z = stats.norm.ppf


def curve(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=rows)
    return x, np.sin(6 * x) + (0.2 + x) * rng.normal(size=rows)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_hard_cases(name):
    """The margins allow for the few samples. The experiment holds many to the limits themselves."""
    found = measure(name, samples=8)
    assert found.miss < 1.5 * found.limit and found.cover > 0.65


def test_an_outer_level_of_few_rows_stays_outside_them():
    shares = []
    for seed in range(12):
        fit = jqr.additive_quantile([terms.pspline((data := curve(100, seed))[0])], data[1], 0.01)
        shares.append(stats.norm.cdf(fit.fitted, np.sin(6 * data[0]), 0.2 + data[0]).mean())
    assert np.mean(shares) < 0.035


def test_expectiles_of_a_censored_response_have_limits_of_its_size():
    x, y = curve()
    model = jqr.fit("y ~ s(x)", {"x": x, "y": np.maximum(y + 8 * x - 4, 0)}, 0.5, loss="expectile")
    lower, upper = model.interval()
    assert (upper - lower).max() < 2.5
    shortfall = model.expected_shortfall([0.02, 0.05, 0.2])
    assert shortfall.min() >= 0 and (np.diff(shortfall, axis=0) >= 0).all()


def test_quantiles_of_a_few_rare_counts_stay_near_them():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x, y = rng.uniform(size=16), rng.permutation(np.repeat([0, 1], [13, 3]))
        assert jqr.additive_quantile([terms.pspline(x)], y, 0.9).fitted.max() < 2.5


def test_clusters_without_weight_change_no_limit():
    (x, y), cluster = curve(), np.arange(300) // 10
    data = {"x": x, "y": y, "w": 1.0 * (cluster < 28)}
    limits = [
        jqr.fit("y ~ s(x)", data, 0.5, weights="w", cluster=labels).interval()
        for labels in (cluster, cluster % 28)
    ]
    np.testing.assert_allclose(*limits, atol=1e-9)


def test_limits_reach_further_where_the_density_falls():
    x, y = curve()
    fit = jqr.additive_quantile([terms.pspline(x)], y, [0.1, 0.9])
    (lower, upper), band = fit.interval(), fit.interval(simultaneous=True)
    ratio = (upper - fit.fitted) / (fit.fitted - lower)
    assert (ratio[0] < 0.9).all() and (ratio[1] > 1.1).all()
    assert (band[0] < lower).all() and (upper < band[1]).all()


def test_a_limit_that_the_rows_cannot_give_is_infinite():
    y = np.random.default_rng(0).normal(size=20)
    lower, upper = jqr.fit("y ~ x", {"x": np.arange(20), "y": y}, [0.5, 0.95]).interval()
    assert np.isfinite(lower).all() and np.isfinite(upper[0]).all() and np.isposinf(upper[1]).all()


@pytest.mark.parametrize("loss", ["quantile", "expectile"])
def test_the_order_of_the_rows_changes_nothing(loss):
    rng, x = np.random.default_rng(1), np.arange(300.0)
    y = np.maximum(np.sin(x / 40) + np.convolve(rng.normal(size=304), np.ones(5) / 5, "valid"), 0)

    def fitted(order):
        model = jqr.fit("y ~ s(x)", {"x": x[order], "y": y[order]}, [0.3, 0.9], loss=loss)
        return model.predict({"x": x})

    for order in (rng.permutation(300), np.argsort(y)):
        np.testing.assert_allclose(fitted(order), fitted(np.arange(300)), atol=1e-6)


def test_the_basis_grows_unless_its_size_is_given():
    rng = np.random.default_rng(2)
    x = rng.uniform(size=1000)
    y = np.sin(40 * np.pi * x) + 0.3 * rng.normal(size=1000)
    free, given = (jqr.additive_expectile([terms.pspline(x, k=k)], y, 0.5) for k in (None, 24))
    errors = [abs(fit.fitted - np.sin(40 * np.pi * x)).mean() for fit in (free, given)]
    assert errors[0] < 0.1 < 0.4 < errors[1]


@pytest.mark.parametrize("function", [jqr.additive_quantile, jqr.additive_expectile])
def test_what_a_fit_reports_reproduces_it(function):
    x, y = curve()
    model, tau = [terms.pspline(np.exp(6 * x))], np.array([0.03, 0.5, 0.8])
    fit = function(model, y, tau)
    for at in (slice(None), 0):
        method = jqr.Penalized(lambdas=fit.lambdas[at], smoothing=fit.smoothing[at])
        again = function(model, y, tau[at], method=method)
        np.testing.assert_allclose(again.fitted, fit.fitted[at], atol=1e-5)


@pytest.mark.parametrize(
    "method", [jqr.Penalized(), jqr.Gibbs(), jqr.Boosting()], ids=lambda m: type(m).__name__
)
@pytest.mark.slow
def test_every_engine_follows_skewed_x_past_one_wild_y(method):
    x, y = curve(500)
    y[0] = 99999
    model = jqr.fit("y ~ s(x)", {"x": np.exp(8 * x), "y": y}, 0.5, method=method)
    assert abs(model.predict() - np.sin(6 * x)).mean() < 0.16


def test_a_code_in_the_upper_tail_leaves_the_other_levels_alone():
    x, y = curve(600)
    coded = np.where(np.random.default_rng(3).uniform(size=600) < 0.05, 9999, y)
    median = jqr.fit("y ~ s(x)", {"x": x, "y": coded}, [0.5, 0.95]).predict()[0]
    assert abs(median - np.sin(6 * x)).max() < 0.6


@pytest.mark.parametrize("method", [jqr.Penalized(), jqr.Gibbs()], ids=lambda m: type(m).__name__)
@pytest.mark.slow
def test_an_unseen_cluster_gets_the_marginal_quantiles(method):
    rng, g = np.random.default_rng(4), np.arange(1000) // 10
    y = 3 * rng.normal(size=100)[g] + rng.normal(size=1000)
    model = jqr.fit("y ~ re(g)", {"g": g, "y": y}, [0.1, 0.9], method=method)
    unseen = model.predict({"g": [-1]})
    np.testing.assert_allclose(unseen[:, 0], np.quantile(y, [0.1, 0.9]), atol=0.4)
    np.testing.assert_allclose(model.predict({"g": [7]}, marginal=True), unseen)


@pytest.mark.slow
def test_marginal_quantiles_follow_effects_that_multiply():
    rng, g = np.random.default_rng(5), np.arange(1000) // 10
    x = rng.uniform(size=1000)
    y = np.exp(2 * x + 0.7 * rng.normal(size=100)[g] + 0.2 * rng.normal(size=1000))
    model = jqr.fit("y ~ s(x) + re(g)", {"x": x, "g": g, "y": y}, [0.1, 0.9])
    below = y < model.predict(marginal=True)
    for part in (x < 0.3, x > 0.7):
        np.testing.assert_allclose(below[:, part].mean(1), [0.1, 0.9], atol=0.07)


def test_expected_shortfall_is_beyond_the_quantile_and_near_the_truth():
    x, y = curve(1500)
    alpha = np.array([0.01, 0.1])
    shortfall = jqr.additive_expectile([terms.pspline(x)], y, 0.5).expected_shortfall(alpha)
    assert (shortfall < jqr.additive_quantile([terms.pspline(x)], y, alpha).fitted).all()
    truth = np.sin(6 * x) - (0.2 + x) * np.c_[stats.norm.pdf(z(alpha)) / alpha]
    assert abs(shortfall - truth).mean() < 0.15


@pytest.mark.slow
def test_a_traced_fit_chooses_the_same_basis_and_scales():
    x, y = curve(400)

    def fitted(y):
        return jqr.additive_quantile([terms.pspline(np.exp(6 * x), k=24)], y, 0.9).fitted

    with jax.enable_x64():
        np.testing.assert_allclose(jax.jit(fitted)(y), fitted(y), atol=1e-4)
