import jax
import numpy as np
import pytest
from scipy import optimize, stats

import jqr
from jqr.simulate import ERRORS, scenario

TAU = np.array([0.001, 0.3, 0.5, 0.95])


def by_root(y, weights, tau):
    def balance(e):
        return weights @ (np.where(y < e, 1 - tau, tau) * (y - e))

    return optimize.brentq(balance, y.min() - 1, y.max() + 1, xtol=1e-14)


def test_sample_expectiles_balance_on_any_axis():
    rng = np.random.default_rng(0)
    y, weights = rng.poisson(3, (3, 9, 2)), rng.integers(3, size=9)
    found = jqr.expectile(y, TAU, axis=1, weights=weights)
    for level, i, j in np.ndindex(4, 3, 2):
        assert found[level, i, j] == pytest.approx(by_root(y[i, :, j], weights, TAU[level]))
    np.testing.assert_allclose(jqr.expectile(y, 0.5, axis=(0, 2)), y.mean((0, 2)))
    assert jqr.expectile(1e12 + y, 0.3) - 1e12 == pytest.approx(jqr.expectile(y, 0.3), abs=1e-3)
    with pytest.warns(jqr.FitWarning, match="1 missing"):
        assert jqr.expectile([1, np.nan, 3], 0.5) == 2


def test_sample_expectiles_are_differentiable():
    rng = np.random.default_rng(1)
    base, way = ([rng.normal(size=20), rng.uniform(size=20), np.float64(t)] for t in (0.8, 1))

    def along(step):
        y, weights, tau = (a + step * b for a, b in zip(base, way, strict=True))
        return jqr.expectile(y, tau, weights=weights)

    assert jax.jit(jax.grad(along))(0.0) == pytest.approx(
        (along(1e-7) - along(-1e-7)) / 2e-7, rel=1e-4
    )


def test_distribution_expectiles_match_closed_forms():
    root = np.sqrt(TAU)
    uniform = jqr.distribution_expectile(stats.uniform(1e-9, 1e-9), TAU)
    np.testing.assert_allclose(uniform, 1e-9 * (1 + root / (root + np.sqrt(1 - TAU))), rtol=1e-9)
    e = jqr.distribution_expectile(stats.expon(), TAU)
    np.testing.assert_allclose(TAU * np.exp(-e), (1 - TAU) * (e - 1 + np.exp(-e)), rtol=1e-8)
    # Student's t with two degrees of freedom has the same expectiles as quantiles.
    np.testing.assert_allclose(
        jqr.distribution_expectile(stats.t(2), TAU), stats.t(2).ppf(TAU), atol=1e-6
    )
    coin = jqr.distribution_expectile(stats.bernoulli(0.2), TAU)
    np.testing.assert_allclose(coin, 0.2 * TAU / (0.2 * TAU + 0.8 * (1 - TAU)))
    with pytest.raises(ValueError, match="finite mean"):
        jqr.distribution_expectile(stats.cauchy(), 0.5)


@pytest.mark.parametrize("errors", ERRORS)
def test_the_simulators_oracles_match_their_draws(errors):
    model = scenario(400_000, "smooth", "waving", errors)
    x, y = model.sample(0)
    truth = model.quantile(x, 0.8)
    losses = [np.mean((y - curve) * (0.8 - (y < curve))) for curve in (truth, truth - 0.7)]
    r = y - model.expectile(x, 0.8)
    assert np.mean(y < truth) == pytest.approx(0.8, abs=0.003)
    assert np.mean(np.where(r < 0, 0.2, 0.8) * r) == pytest.approx(0, abs=0.01)
    assert model.excess_risk(x, truth - 0.7, 0.8) == pytest.approx(losses[1] - losses[0], rel=0.04)
