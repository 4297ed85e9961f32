import numpy as np
import pytest
from independent import asymmetric_least_squares
from models import dense, mixed, table
from scipy import stats

import jqr
from jqr import terms

DATA, LAMBDAS = table(), np.array([0.5, 2.0, 1.0, 3.0])
WEIGHTS = np.random.default_rng(0).integers(1, 4, 300)


@pytest.mark.parametrize("tau", [0.001, 0.5, 0.9])
def test_a_fit_at_given_lambdas_is_that_of_dense_least_squares(tau):
    fit = jqr.additive_expectile(mixed(DATA), DATA["y"], tau, lambdas=LAMBDAS, weights=WEIGHTS)
    design, penalty = dense(DATA, LAMBDAS)
    coefficients, tilt = asymmetric_least_squares(design, DATA["y"], WEIGHTS, tau, penalty)
    np.testing.assert_allclose(fit.fitted, design @ coefficients, atol=1e-8)
    np.testing.assert_allclose(design @ fit.coefficients, fit.fitted, atol=1e-10)
    gram = design.T * tilt @ design
    np.testing.assert_allclose(
        fit.edf.sum() + 1, np.trace(np.linalg.pinv(gram + penalty, 1e-12) @ gram)
    )
    for block in (slice(1, 11), slice(32, 44)):  # The spline and the field are centred.
        assert abs(WEIGHTS @ design[:, block] @ fit.coefficients[block]) < 1e-8


@pytest.mark.parametrize("fit", [jqr.additive_expectile, jqr.additive_quantile])
def test_order_units_and_weightless_rows_change_nothing(fit):
    tau, rng = [0.1, 0.8], np.random.default_rng(1)
    expected = fit(mixed(DATA), DATA["y"], tau, weights=WEIGHTS)
    order = rng.permutation(300)
    moved = {name: np.append(values[order], values[:5]) for name, values in DATA.items()}
    moved |= {"x": np.append(1.7e9 + 1e6 * moved["x"][:300], [1e12] * 5), "u": 1e-3 * moved["u"]}
    found = fit(
        mixed(moved), 5 + 3e-4 * moved["y"], tau, weights=np.pad(7 * WEIGHTS[order], (0, 5))
    )
    np.testing.assert_allclose(
        (found.fitted[:, :300] - 5) / 3e-4, expected.fitted[:, order], atol=1e-6
    )
    widths = [np.diff(one.interval(), axis=0)[0] for one in (found, expected)]
    np.testing.assert_allclose(widths[0][:, :300] / 3e-4, widths[1][:, order], rtol=1e-5)


def test_a_weight_of_two_is_two_rows():
    twice = {name: np.repeat(values[:150], WEIGHTS[:150]) for name, values in DATA.items()}
    weights = np.where(np.arange(300) < 150, WEIGHTS, 0)
    one = jqr.additive_expectile(mixed(DATA), DATA["y"], 0.2, lambdas=LAMBDAS, weights=weights)
    two = jqr.additive_expectile(mixed(twice), twice["y"], 0.2, lambdas=LAMBDAS)
    np.testing.assert_allclose(one.coefficients, two.coefficients, atol=1e-9)


@pytest.mark.slow
def test_the_scores_match_their_definitions():
    design, penalty = dense(DATA, LAMBDAS)
    hat = design @ np.linalg.pinv(design.T @ design + 2 * penalty, 1e-12) @ design.T
    residual = DATA["y"] - hat @ DATA["y"]
    for criterion, leverage in ("loo", hat.diagonal()), ("gcv", hat.trace() / 300):
        found = jqr.smoothing_score(mixed(DATA), DATA["y"], 0.5, LAMBDAS, criterion=criterion)
        np.testing.assert_allclose(found, np.log(np.mean((residual / (1 - leverage)) ** 2) / 2))


@pytest.mark.parametrize("criterion", ["gcv", "loo"])
@pytest.mark.slow
def test_the_search_finds_a_least_score(criterion):
    spline = [terms.pspline(DATA["x"])]
    fit = jqr.additive_expectile(spline, DATA["y"], 0.5, method=jqr.Penalized(criterion))
    grid = fit.lambdas * np.exp(np.linspace(-1, 1, 33))[:, None]
    assert jqr.smoothing_score(spline, DATA["y"], 0.5, grid, criterion=criterion).argmin() == 16


def test_expectreg_is_reproduced(shared):
    boys, reference = shared("dutchboys.csv"), shared("expectreg_dutchboys.json")
    tau, lambdas, curves, edf = (
        [fit[key] for fit in reference["fixed"]] for key in ("tau", "lambda", "fitted_grid", "edf")
    )
    spline = terms.pspline(boys.age, knots=reference["basis"]["knots"])
    fit = jqr.additive_expectile([spline], boys.hgt, tau, lambdas=np.c_[lambdas])
    np.testing.assert_allclose(
        fit.predict([reference["grid"]], rearrange=False), curves, atol=1e-8, rtol=0
    )
    np.testing.assert_allclose(fit.edf[:, 0] + 1, edf)


@pytest.mark.parametrize(
    ("name", "criterion"), [("mcycle", "reml"), ("india", "reml"), ("india", "schall")]
)
def test_mgcv_is_reproduced(shared, name, criterion):
    data, reference = shared(f"{name}.csv"), shared(f"mgcv_{name}.json")
    model = [
        terms.pspline(data[term["variable"]], knots=term["knots"])
        if term["type"] == "pspline"
        else terms.mrf(data.district, shared("india_neighbours.csv"))
        for term in reference["terms"]
    ]
    fit = jqr.additive_expectile(model, data[reference["y"]], 0.5, method=jqr.Penalized(criterion))
    np.testing.assert_allclose(fit.edf, [term["edf"] for term in reference["terms"]], atol=0.02)
    np.testing.assert_allclose(
        fit.fitted[:200], reference["fitted"], atol=1e-3 * reference["scale"] ** 0.5
    )


@pytest.mark.slow
def test_expected_shortfall_is_that_of_the_distribution():
    rng, alpha = np.random.default_rng(0), np.array([0.05, 0.5])
    x = rng.uniform(size=8000)
    fit = jqr.additive_expectile([terms.linear(x)], x + (1 + x) * rng.normal(size=8000), 0.5)
    at = np.array([0.1, 0.9])
    expected = at - (1 + at) * (stats.norm.pdf(stats.norm.ppf(alpha)) / alpha)[:, None]
    np.testing.assert_allclose(fit.expected_shortfall(alpha, [at]), expected, rtol=0.06)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tau": 5}, "tau must be strictly between"),
        ({"lambdas": [1, 2]}, "each of the model's 4 penalties"),
        ({"lambdas": -1}, "lambdas must be"),
        ({"y": DATA["y"][:9]}, "a row for each"),
        ({"y": np.full(300, np.inf)}, "y must be finite"),
        ({"terms": [DATA["x"]]}, "terms must be a list from jqr.terms"),
        ({"method": "gibbs"}, "method must be"),
        ({"method": jqr.Gibbs()}, "for quantiles"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        jqr.additive_expectile(**{"terms": mixed(DATA), "y": DATA["y"], "tau": 0.5} | arguments)
