import numpy as np
import pytest

import jqr
from jqr import terms
from jqr.additive.penalized import sandwich
from jqr.simulate import scenario


@pytest.mark.parametrize("loss", ["quantile", "expectile"])
def test_intervals_cover_under_a_changing_scale(loss):
    model, tau, hits = scenario(500, "smooth", "growing", "normal"), [0.1, 0.5, 0.9], []
    for x, y in map(model.sample, range(60)):
        fit = getattr(jqr, f"additive_{loss}")([terms.pspline(x)], y, tau)
        truth = np.array([getattr(model, loss)(x, t) for t in tau])
        lower, upper = fit.interval()
        inside = (lower <= truth) & (truth <= upper)
        hits.append([inside.mean(), inside[:, x > 0.5].mean()])
    overall, noisy = np.mean(hits, 0)
    assert 0.92 < overall < 0.98 and noisy > 0.9


def test_a_simultaneous_band_for_a_line_is_that_of_working_and_hotelling():
    x, y = np.random.default_rng(0).normal(size=(2, 400))
    fit = jqr.additive_expectile([terms.linear(x)], y, 0.5)
    new = [np.tan(np.linspace(-1.55, 1.55, 99))]
    wide, narrow = (np.diff(fit.interval(new, simultaneous=s), axis=0) for s in (True, False))
    np.testing.assert_allclose(wide / narrow, 5.991**0.5 / 1.96, rtol=0.04)


def test_clustered_intervals_are_the_cluster_sandwich(monkeypatch):
    monkeypatch.setattr(sandwich, "_CHUNK_NUMBERS", 1)  # The clusters then take two rounds.
    rng, cluster = np.random.default_rng(0), np.arange(400) % 100
    x, y = rng.normal(size=(2, 100))[:, cluster] + 0.3 * rng.normal(size=(2, 400))
    fit, design = jqr.additive_expectile([terms.linear(x)], y, 0.5), np.c_[np.ones(400), x]
    bread = np.linalg.inv(design.T @ design)
    sums = np.eye(100)[cluster].T @ (design * (y - fit.fitted)[:, None])
    error = np.sqrt(np.einsum("ij,jk,ik->i", design, bread @ sums.T @ sums @ bread, design))
    np.testing.assert_allclose(
        fit.interval(cluster=cluster)[1] - fit.fitted, 1.96 * error, rtol=0.04
    )
    assert (fit.interval()[1] - fit.fitted < 1.4 * error).all()
