"""The answers of one fit agree with one another, and with the known truth."""

import numpy as np
import pytest
from responses import KINDS, ROWS, fitted, sample, z
from scipy import integrate, stats

import jqr
from jqr.distribution.components.law import fit_law

NEW = {"x": np.array([0.15, 0.45, 0.85])}
LEVELS = np.array([0.001, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 0.999])
FINE = (np.arange(20_000) + 0.5) / 20_000
every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
def test_the_share_below_each_quantile_is_its_level(kind):
    x, tau = np.linspace(0.02, 0.98, 48), LEVELS[1:-1, None]
    curves, truth = fitted(kind).quantile(tau.ravel(), {"x": x}), KINDS[kind](x, FINE[::20, None])
    below, up_to = (
        (compare(truth[:, None], curves)).mean(0) for compare in (np.less, np.less_equal)
    )
    miss = np.maximum(below - tau, tau - up_to).clip(0) / np.sqrt(tau * (1 - tau))
    assert miss.reshape(len(tau), 3, -1).mean(-1).max() < 0.22


@every_kind
def test_the_quantile_is_the_generalised_inverse_of_the_cdf(kind):
    dist = fitted(kind)
    curves, nudge = (
        dist.quantile(LEVELS, NEW),
        1e-2 if kind in ("counts", "rounded", "hours") else 1e-9,
    )
    assert (np.diff(curves, axis=0) >= 0).all()
    assert (dist.cdf(NEW, y=curves) >= LEVELS[:, None] - 1e-9).all()
    assert (dist.cdf(NEW, y=curves - nudge) < LEVELS[:, None]).all()


@every_kind
def test_means_shortfalls_expectiles_and_scores_are_integrals_of_the_quantile(kind):
    dist = fitted(kind)
    values = dist.quantile(FINE, NEW)
    close = {"atol": 0.01 * values.std(0).min(), "rtol": 2e-3}
    np.testing.assert_allclose(dist.mean(NEW), values.mean(0), **close)
    np.testing.assert_allclose(dist.expected_shortfall(0.2, NEW), values[:4000].mean(0), **close)
    upper = dist.expected_shortfall(0.2, NEW, tail="upper")
    np.testing.assert_allclose(upper, values[-4000:].mean(0), **close)
    expected = stats.expectile(values, 0.8, axis=0)
    np.testing.assert_allclose(dist.expectile([0.5, 0.8], NEW), [dist.mean(NEW), expected], **close)
    y, spread = values[7000], 2 * ((2 * FINE[:, None] - 1) * values).mean(0)
    np.testing.assert_allclose(dist.crps(NEW, y=y), abs(values - y).mean(0) - spread / 2, **close)


@pytest.mark.parametrize("kind", ["normal", "lognormal", "proportions", "changing skew", "zeros"])
def test_the_density_integrates_to_the_cdf(kind):
    dist = fitted(kind)
    y = dist.quantile(np.linspace(0.7, 0.9999, 20_000), NEW)
    area = integrate.trapezoid(np.exp(dist.logpdf(NEW, y=y)), y, axis=0)
    np.testing.assert_allclose(area, 0.2999, rtol=2e-3)
    np.testing.assert_allclose(dist.z_score(NEW, y=y), z(dist.cdf(NEW, y=y)), atol=1e-8)


@pytest.mark.parametrize(("kind", "step"), [("counts", 1), ("rounded", 0.5)])
def test_a_lattice_has_all_the_mass(kind, step):
    dist, y = fitted(kind), step * np.arange(-200, 150)[:, None]
    mass, cdf = np.exp(dist.logpdf(NEW, y=y)), dist.cdf(NEW, y=y)
    np.testing.assert_allclose(mass.cumsum(0), cdf, atol=1e-9)
    np.testing.assert_allclose(cdf[-1], 1, atol=1e-6)
    np.testing.assert_allclose(stats.norm.cdf(dist.z_score(NEW, y=y)), cdf - mass / 2, atol=1e-9)
    assert not (dist.sample(200, NEW, seed=1) % step).any()


@pytest.mark.parametrize(
    ("kind", "atom", "truth"),
    [
        ("zeros", 0, 0.7 - 0.5 * NEW["x"]),
        ("capped", 3, stats.norm.sf(3 - 4 * NEW["x"])),
        ("unchanged", 0, 0.31),
        ("hours", 40, np.diff(stats.norm.cdf([[-0.6625], [0.6625]] - NEW["x"]), axis=0)[0]),
    ],
)
def test_an_atom_has_its_mass(kind, atom, truth):
    mass = np.exp(fitted(kind).logpdf(NEW, y=atom))
    np.testing.assert_allclose(mass, truth, atol=0.09)
    np.testing.assert_allclose(
        (fitted(kind).sample(4000, NEW, seed=0) == atom).mean(0), mass, atol=0.03
    )


@every_kind
def test_samples_follow_the_cdf(kind):
    dist = fitted(kind)
    draws, y = dist.sample(4000, NEW, seed=3), dist.quantile(LEVELS, NEW)
    np.testing.assert_allclose((draws[:, None] <= y).mean(0), dist.cdf(NEW, y=y), atol=0.03)
    np.testing.assert_array_equal(dist.sample(4000, NEW, seed=3), draws)


def test_bounds_hold_far_beyond_the_data():
    far, tau = {"x": [-3, 0, 1, 4]}, [1e-9, 0.5, 1 - 1e-9]
    for kind in ("lognormal", "counts", "zeros", "proportions"):
        assert fitted(kind).quantile(tau, far).min() >= 0
    assert fitted("proportions").quantile(tau, far).max() <= 1
    assert fitted("capped").quantile(tau, far).max() == 3
    assert (fitted("lognormal").cdf(far, y=0) == 0).all()


def test_a_logarithm_leaves_the_mean_of_heavy_tails_finite():
    x, u = np.random.default_rng(0).uniform(size=(2, ROWS))
    y = np.exp(3 * x + 0.4 * stats.t.ppf(u, 4))
    dist = jqr.fit_distribution("y ~ s(x)", {"x": x, "y": y})
    assert np.isfinite(dist.fit.origins[0])
    assert dist.mean().mean() == pytest.approx(y.mean(), rel=0.2)


@pytest.mark.parametrize("law", [stats.norm, stats.expon, stats.t(3), stats.uniform, stats.cauchy])
def test_the_law_is_as_near_as_the_sample_quantiles(law):
    tau, errors = LEVELS[1:-1], []
    for seed in range(20):
        drawn = law.rvs(size=400, random_state=seed)
        smooth = fit_law(drawn, np.ones(400), np.array(400.0)).quantile(z(tau))
        errors.append([(law.cdf(found) - tau) ** 2 for found in (smooth, np.quantile(drawn, tau))])
    ours, theirs = (np.mean(errors, 0) / (tau * (1 - tau))).mean(1)
    assert ours < 1.1 * theirs


@pytest.mark.parametrize("kind", ["normal", "lognormal", "zeros"])
def test_intervals_cover(kind):
    tau, hits = np.array([0.1, 0.5, 0.9]), []
    for seed in range(10):
        data = sample(kind, seed)
        lower, upper = jqr.fit_distribution("y ~ s(x)", data).interval(tau)
        truth = KINDS[kind](data["x"], tau[:, None])
        hits.append(((lower <= truth) & (truth <= upper)).mean())
    assert 0.87 < np.mean(hits) < 0.995


@pytest.mark.parametrize("kind", ["normal", "lognormal", "counts", "zeros"])
def test_order_units_and_weightless_rows_change_nothing(kind):
    data, order = sample(kind), np.random.default_rng(1).permutation(ROWS)
    moved = {"x": np.r_[5 + 30 * data["x"][order], 999], "y": np.r_[1e3 * data["y"][order], -1e9]}
    dist = jqr.fit_distribution("y ~ s(x)", moved, weights=np.r_[np.full(ROWS, 7), 0])
    found = dist.quantile(LEVELS, {"x": 5 + 30 * NEW["x"]}) / 1e3
    np.testing.assert_allclose(found, fitted(kind).quantile(LEVELS, NEW), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("y", [[3.5] * 30, [0, 1] * 15, [0] * 29 + [7], np.arange(30) / 7, [1, 4]])
def test_degenerate_responses_stay_near_their_values(y):
    dist = jqr.fit_distribution("y ~ s(x)", {"x": np.arange(len(y)), "y": y})
    found = np.r_[dist.quantile([0.1, 0.5, 0.9]).ravel(), dist.mean()]
    assert (min(y) - np.ptp(y) <= found).all() and (found <= max(y) + np.ptp(y)).all()
    assert not np.isnan(dist.interval(0.5)).any() and not np.isnan(dist.cdf()).any()


@pytest.mark.parametrize("kind", ["counts", "zeros", "capped", "normal"])
def test_a_missing_response_has_no_score_and_calibrates_nothing(kind):
    dist, held_out = fitted(kind), sample(kind, seed=1, rows=100)
    for answer in (dist.z_score, dist.cdf, dist.logpdf, dist.crps):
        assert np.isnan(answer({"x": [0.5], "y": [np.nan]})).all()
    gaps = {"x": np.r_[held_out["x"], [0.5] * 20], "y": np.r_[held_out["y"], [np.nan] * 20]}
    with pytest.warns(jqr.FitWarning, match="Dropped 20 rows"):
        found = dist.calibrated(gaps).quantile(0.95)
    np.testing.assert_array_equal(found, dist.calibrated(held_out).quantile(0.95))


@pytest.mark.parametrize("origin", [0, 1000, -7])
def test_a_line_in_the_logarithm_is_found(origin):
    x, noise = np.linspace(0, 20, ROWS), np.random.default_rng(0).normal(size=ROWS)
    dist = jqr.fit_distribution("y ~ x", {"x": x, "y": origin + np.exp(x / 4 + noise / 20)})
    np.testing.assert_allclose(dist.quantile(0.5) - origin, np.exp(x / 4), rtol=0.03)


def test_a_few_heavy_rows_do_not_bend_the_mass_of_an_atom():
    x, u = np.random.default_rng(0).uniform(size=(2, ROWS))
    y = np.where(np.arange(ROWS) < 10, 0, 1 + u)
    dist = jqr.fit_distribution("y ~ s(x)", {"x": x, "y": y}, weights=np.where(y == 0, 49, 1))
    np.testing.assert_allclose(dist.cdf(y=0), 0.5, atol=0.15)


def test_the_only_row_of_a_level_does_not_set_its_scale():
    rng, g = np.random.default_rng(1), np.append(np.arange(ROWS - 1) % 3, 3)
    data = {"g": g.astype(str), "y": np.array([1, 3, 10, 3])[g] * rng.normal(size=ROWS)}
    lower, upper = jqr.fit_distribution("y ~ g", data).quantile([0.16, 0.84], {"g": ["3"]})
    assert 1.5 < (upper - lower) / 2 < 10


def test_a_dozen_rows_get_limits_and_a_plain_model():
    for seed in range(8):
        x, u = np.random.default_rng(seed).uniform(size=(2, 12))
        dist = jqr.fit_distribution("y ~ s(x)", {"x": x, "y": x + stats.norm.ppf(u)})
        assert np.isfinite(dist.interval(0.5)).all()
        assert dist.edf.sum() < 4
