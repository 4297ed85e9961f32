import jax
import numpy as np
import pytest
from independent import KERNELS, asymmetric_least_squares, pinball, quantile_line, wavy
from scipy import stats

import jqr
from jqr.simulate import ERRORS, LocationScaleModel, abberger, scenario

X, Y = wavy(200)
GRID, TAU = np.geomspace(0.04, 1, 9), np.array([0.25, 0.75])
PENALTIES = {
    "gcv": lambda t, n: -2 * np.log(1 - t / n),
    "aicc": lambda t, n: (1 + t / n) / (1 - (t + 2) / n),
    "rice": lambda t, n: -np.log(1 - 2 * t / n),
    "aic": lambda t, n: 2 * t / n,
}
pytestmark = pytest.mark.filterwarnings("ignore:The best bandwidth is at the edge")


@pytest.mark.parametrize("loss", ["quantile", "expectile"])
@pytest.mark.parametrize("criterion", PENALTIES)
def test_penalised_criteria_follow_their_formulas(criterion, loss):
    scored = (X >= 0.2) & (X <= 0.8)
    fit = getattr(jqr, f"local_{loss}")(X, Y, TAU[:, None], GRID)
    r, traces = (Y - fit.fitted)[..., scored], fit.leverage[..., scored].sum(-1)
    losses = pinball(r, TAU[:, None, None])
    fidelity = (
        2 * np.log(losses.mean(-1)) if loss == "quantile" else np.log((losses * abs(r)).mean(-1))
    )
    expected = fidelity + PENALTIES[criterion](traces, scored.sum())
    found = jqr.select_bandwidth(
        X, Y, TAU, criterion=criterion, bandwidths=GRID, within=(0.2, 0.8), loss=loss
    )
    np.testing.assert_allclose(found.scores, expected, atol=1e-12)
    np.testing.assert_allclose(found.traces, traces)
    np.testing.assert_array_equal(found.bandwidth, GRID[expected.argmin(1)])


@pytest.mark.parametrize(
    ("loss", "kernel"),
    [("quantile", "epanechnikov"), ("quantile", "gaussian"), ("expectile", "epanechnikov")],
)
def test_cross_validation_refits_without_each_row(loss, kernel):
    x, y = X[:150].round(2), Y[:150]
    for bandwidth in (0.1, 0.6):
        losses = []
        for row in range(150):
            dx, rest = np.delete(x - x[row], row), np.delete(y, row)
            weight = KERNELS[kernel](dx / bandwidth)
            if loss == "quantile":
                r = y[row] - quantile_line(dx, rest, weight, 0.37)[0]
            else:
                r = y[row] - asymmetric_least_squares(np.vander(dx, 2), rest, weight, 0.37)[0][1]
            losses.append(pinball(r, 0.37) * (1 if loss == "quantile" else abs(r)))
        found = jqr.bandwidth_score(x, y, 0.37, bandwidth, criterion="cv", loss=loss, kernel=kernel)
        np.testing.assert_allclose(found, np.mean(losses), rtol=1e-8)


@pytest.mark.slow
def test_rules_approach_the_asymptotic_bandwidth():
    model = LocationScaleModel(
        lambda rng: rng.uniform(size=900), lambda x: np.sin(6 * x), lambda x: 0.2, ERRORS["normal"]
    )
    variance = 0.2**2 * TAU * (1 - TAU) / stats.norm.pdf(stats.norm.ppf(TAU)) ** 2
    expected = (15 * variance / (900 * 6**4 / 2)) ** 0.2
    for criterion in ("plug-in", "yu-jones"):
        found = [
            jqr.select_bandwidth(*model.sample(s), TAU, criterion=criterion).bandwidth
            for s in range(3)
        ]
        np.testing.assert_allclose(np.mean(found, 0), expected, rtol=0.15)


def test_sparsity_charges_the_trace_at_its_true_price():
    # For exponential errors at 0.75 the price is tau / -log(1 - tau) / (1 - tau) = 2.16.
    x, y = np.arange(900.0), np.random.default_rng(0).exponential(size=900)
    options = {"bandwidths": [60.0]}
    plain, priced = (
        jqr.select_bandwidth(x, y, 0.75, criterion=c, **options) for c in ("aicc", "sparsity")
    )
    added = PENALTIES["aicc"](2.16 * plain.traces, 900) - PENALTIES["aicc"](plain.traces, 900)
    np.testing.assert_allclose(priced.scores - plain.scores, added, rtol=0.3)


def test_the_edge_of_the_grid_is_reported():
    with pytest.warns(jqr.FitWarning, match="edge of the grid"):
        found = jqr.select_bandwidth(X, Y, 0.5, bandwidths=[1.0, 0.6, 2.0])
    assert found.bandwidth == 0.6 and found.at_edge and "at the edge" in repr(found)
    assert not jqr.select_bandwidth(X, Y, 0.5).at_edge


def test_scores_are_infinite_where_their_formula_fails():
    for criterion in ("gcv", "rice", "aicc", "cv"):
        scores = jqr.select_bandwidth(X, Y, 0.5, criterion=criterion, bandwidths=[1e-9, 0.2]).scores
        assert scores[0] == np.inf and np.isfinite(scores[1])


@pytest.mark.slow
def test_selection_is_the_same_under_jit():
    expected = jqr.select_bandwidth(X, Y, TAU, criterion="aicc")
    with jax.enable_x64(True):
        found = jax.jit(lambda x, y: jqr.select_bandwidth(x, y, TAU, criterion="aicc"))(X, Y)
    np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-10)
    np.testing.assert_allclose(found.bandwidth, expected.bandwidth, rtol=1e-10)


def test_the_automatic_fit_is_reproduced_by_its_choices():
    fit = jqr.local_quantile(X, Y, TAU)
    again = jqr.local_quantile(X, Y, TAU, fit.bandwidth, smoothing=fit.smoothing)
    assert (fit.smoothing > 0).any()
    np.testing.assert_array_equal(again.fitted, fit.fitted)
    assert jqr.local_quantile(X, Y, TAU, smoothing=0).certificate is not None


def test_the_automatic_fit_keeps_an_atom():
    y = np.where(np.random.default_rng(1).uniform(size=200) < 0.5, 0, np.exp(Y))
    np.testing.assert_array_equal(jqr.local_quantile(X, y, 0.15).fitted, 0)


@pytest.mark.parametrize("n", [1, 2, 3, 8])
def test_the_automatic_fit_copes_with_a_few_rows(n):
    for x in (X[:n], np.zeros(n)):
        fit = jqr.local_quantile(x, Y[:n], TAU)
        assert np.isfinite(fit.fitted).all() and np.isfinite(fit.interval()).all()


@pytest.mark.parametrize(
    "model", [abberger(2), scenario(400, "peaked", "growing", "t3")], ids=["II", "peaked"]
)
def test_the_automatic_fit_beats_cross_validation(model):
    risks = np.zeros((2, 2))
    for seed in range(12):
        x, y = model.sample(seed)
        for method, bandwidth in enumerate(
            [None, jqr.select_bandwidth(x, y, TAU, criterion="cv").bandwidth]
        ):
            curves = jqr.local_quantile(x, y, TAU, bandwidth).fitted
            risks[method] += [
                model.excess_risk(x, c, tau) for c, tau in zip(curves, TAU, strict=True)
            ]
    assert (risks[0] < risks[1]).all()


@pytest.mark.parametrize("loss", ["quantile", "expectile"])
def test_intervals_cover(loss):
    model, pointwise, whole = scenario(600, "smooth", "growing", "normal"), [], []
    at = np.linspace(0.01, 0.99, 50)
    truth = np.array([getattr(model, loss)(at, tau) for tau in TAU])
    for seed in range(40):
        fit = getattr(jqr, f"local_{loss}")(*model.sample(seed), TAU, at=at)
        lower, upper = fit.interval()
        lowest, highest = fit.interval(simultaneous=True)
        assert (np.diff([lowest, lower, fit.predict(), upper, highest], axis=0) > 0).all()
        pointwise.append((lower <= truth) & (truth <= upper))
        whole.append(((lowest <= truth) & (truth <= highest)).all(1))
    assert 0.92 < np.mean(pointwise) < 0.98
    assert np.mean(np.array(pointwise)[..., at > 0.5]) > 0.9 and np.mean(whole) > 0.88
