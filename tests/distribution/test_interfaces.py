"""Terms, arguments, figures, files, commands, sampling and JAX."""

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from models import RING, table
from responses import KINDS, ROWS, fitted, sample

import jqr
from jqr import terms
from jqr.cli import run

NEW, TAU = {"x": [0.2, np.nan, 0.8], "y": [1.0, 1.0, 2.0]}, np.array([0.1, 0.5, 0.9])


def reloaded(fit, folder):
    fit.save(folder / "model.jqr")
    return jqr.load(folder / "model.jqr")


@pytest.mark.parametrize("kind", ["lognormal", "counts", "zeros", "unchanged"])
def test_a_saved_distribution_answers_as_it_did(kind, tmp_path):
    def answers(dist):
        return [
            *dist.quantile(TAU, NEW),
            dist.logpdf(NEW),
            dist.mean(NEW),
            *dist.interval(0.9, NEW),
        ]

    found, expected = answers(reloaded(fitted(kind), tmp_path)), answers(fitted(kind))
    np.testing.assert_allclose(found, expected, rtol=1e-9)
    assert np.isnan(found).tolist() == [[False, True, False]] * 7


def test_the_scale_and_the_location_have_their_own_terms():
    rng = np.random.default_rng(0)
    data = {"a": rng.uniform(size=ROWS), "b": rng.uniform(size=ROWS)}
    data["y"] = 3 * data["a"] + np.exp(2 * data["b"] - 2) * rng.normal(size=ROWS)
    dist = jqr.fit_distribution("y ~ a", data, scale="b", shape="1")
    effects = dist.effects().set_index(["term", "predictor"])
    assert list(effects.index) == [("a", "location"), ("b", "scale")]
    assert ((effects.lower < [3, 2]) & (effects.upper > [3, 2])).all()
    assert (effects.upper - effects.lower < 0.7).all()
    np.testing.assert_allclose(dist.edf, [[1, 0], [0, 1], [0, 0]], atol=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": "y ~ x"}, "scale must be the right side"),
        ({"shape": "s(x"}, "In shape"),
        ({"scale": "w"}, "no column 'w'"),
        ({"method": jqr.Boosting()}, "method must be"),
        ({"method": jqr.Gibbs(), "shape": "x"}, "leave out shape"),
        ({"weights": [1, 2]}, "weights must"),
    ],
)
def test_a_bad_argument_of_the_fit_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        jqr.fit_distribution("y ~ s(x)", sample("normal"), **options)


@pytest.mark.parametrize(
    ("question", "message"),
    [
        (lambda dist: dist.quantile(90), "tau must"),
        (lambda dist: dist.expected_shortfall(0), "alpha must"),
        (lambda dist: dist.expected_shortfall(0.1, tail="left"), "tail must"),
        (lambda dist: dist.cdf(NEW, y=[1, 2]), "y has shape"),
        (lambda dist: dist.z_score({"x": [1]}), "no column 'y'"),
        (lambda dist: dist.sample(0, seed=0), "draws must"),
        (lambda dist: dist.sample(10**7, seed=0), "limit"),
        (lambda dist: dist.interval(0.5, coverage=95), "coverage must"),
        (lambda dist: dist.plot("w"), "x must"),
    ],
)
def test_a_bad_argument_of_a_question_is_named(question, message):
    with pytest.raises(ValueError, match=message):
        question(fitted("normal"))


def test_figures_and_summaries_show_the_fit():
    dist = fitted("zeros")
    line = dist.plot(tau=0.9).lines[0]
    np.testing.assert_allclose(line.get_ydata(), dist.quantile(0.9, {"x": line.get_xdata()}))
    right = dist.check("x", sample("zeros", 1), bins=3)
    wrong = fitted("lognormal").check("x", sample("zeros", 1), bins=3)
    assert len(right.figure.axes) == 3
    assert abs(dist.check(new=sample("zeros", 2, 5000)).residuals.std() - 1) < 0.1
    assert right.calibration.z.abs().max() < 4 and wrong.calibration.z.abs().max() > 8
    assert "with atoms at 0" in dist.summary() and "log(y" in fitted("lognormal").summary()
    pyplot.close("all")


def test_the_commands_fit_and_predict(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(sample("lognormal")).to_csv("in.csv", index=False)
    files = ["--save", "d.jqr", "--plot", "d.png", "--effects", "e.csv", "--output", "f.csv"]
    assert run(["fit", "in.csv", "y ~ s(x)", "--distribution", *files]) == 0
    assert (
        run(["predict", "d.jqr", "in.csv", "--tau", "0.03", "--z-score", "--output", "p.csv"]) == 0
    )
    found, dist = pd.read_csv("p.csv"), fitted("lognormal")
    np.testing.assert_allclose(found[["q0.03", "z_score"]].T, [dist.quantile(0.03), dist.z_score()])
    np.testing.assert_allclose(pd.read_csv("f.csv")["q0.9"], dist.quantile(0.9))
    assert set(pd.read_csv("e.csv").predictor) == {"location", "scale"}
    assert run(["fit", "in.csv", "y ~ x", "--distribution", "--loss", "expectile"]) == 2
    assert run(["fit", "in.csv", "y ~ x", "--scale", "x"]) == 2


@pytest.mark.slow
def test_every_kind_of_term_with_weights_and_clusters(tmp_path):
    data = table(600) | {"g": np.resize(["a", "b"], 600)}
    formula = "y ~ s(x, k=8) + g + s(u, k=6, by=g) + te(x, u, k=4) + mrf(region) + re(cluster)"
    options = {"neighbours": {"region": RING}, "weights": 1 + data["x"], "cluster": "cluster"}
    data["y"] = np.maximum(data["y"], np.quantile(data["y"], 0.1))
    dist = jqr.fit_distribution(formula, data, **options)
    for marginal in (False, True):
        curves = dist.quantile([0.3, 0.9], marginal=marginal)
        np.testing.assert_allclose((data["y"] <= curves).mean(1), [0.3, 0.9], atol=0.07)
    loaded, (lower, upper) = reloaded(dist, tmp_path), dist.interval(0.9, simultaneous=True)
    np.testing.assert_allclose(loaded.quantile(TAU, data), dist.quantile(TAU), rtol=1e-8)
    inner = dist.interval(0.9)
    assert (lower <= inner[0]).all() and (inner[1] < upper).all()
    assert loaded.plot("u", at={"g": data["g"][0]}).lines


@pytest.mark.slow
def test_an_unseen_cluster_gets_the_marginal_distribution():
    rng, g = np.random.default_rng(4), np.arange(1000) // 10
    y = 3 * rng.exponential(size=100)[g] + rng.normal(size=1000)
    dist = jqr.fit_distribution("y ~ re(g)", {"g": g, "y": y})
    below = (y <= dist.quantile(TAU, {"g": [-1]})).mean(1)
    np.testing.assert_allclose(below, TAU, atol=0.04)


@pytest.mark.slow
def test_gibbs_finds_two_humps_and_covers_them(tmp_path):
    data, tau = sample("two humps"), np.array([0.1, 0.6, 0.9])
    dist = jqr.fit_distribution("y ~ s(x)", data, method=jqr.Gibbs(draws=700, chains=2))
    truth, (lower, upper) = KINDS["two humps"](data["x"], tau[:, None]), dist.interval(tau)
    assert abs(dist.quantile(tau) - truth).mean() < 0.06
    assert ((lower < truth) & (truth < upper)).mean() > 0.8 and (upper - lower).mean() < 0.3
    assert dist.logpdf({"x": [0.5]}, y=-0.5) < dist.logpdf({"x": [0.5]}, y=0.5) - 3
    assert dist.draws["location: s(x)"].shape[:2] == (2, 700)
    np.testing.assert_allclose(reloaded(dist, tmp_path).interval(tau), [lower, upper], rtol=1e-8)


@pytest.mark.slow
def test_jit_vmap_and_grad_with_a_bad_member():
    data = [sample(kind, rows=200) for kind in ("lognormal", "zeros", "lognormal", "normal")]
    x, y = (np.array([own[key] for own in data]) for key in "xy")
    y[2] -= 5  # Its logarithm then has an origin that moves with y. The first's stays at 0.
    y[3] = np.nan

    def answer(y, x):
        dist = jqr.additive_distribution([terms.pspline(x, k=8)], y)
        curves = dist.quantile(TAU)
        return curves[2].mean(), curves

    with jax.numpy_rank_promotion("raise"):
        (value, curves), slope = jax.jit(jax.vmap(jax.value_and_grad(answer, has_aux=True)))(y, x)
    assert curves.dtype == np.float32 and np.isnan(curves[3]).all()
    for own in range(3):
        np.testing.assert_allclose(curves[own], answer(y[own], x[own])[1], rtol=0.02, atol=0.01)
        # Scaling y scales the quantile.
        assert slope[own] @ y[own] == pytest.approx(float(value[own]), rel=0.1)
    assert slope[2].sum() == pytest.approx(1, abs=0.02)


def test_a_numpy_fit_has_derivatives_in_new_rows_and_levels():
    fit = fitted("lognormal").fit

    def quantile(x, tau):
        return fit.quantile(tau, [x * np.ones(1)])[0]

    with jax.enable_x64(True):
        found = jax.grad(quantile, (0, 1))(0.4, 0.7)
    changes = quantile(0.4 + 1e-7, 0.7), quantile(0.4, 0.7 + 1e-7)
    np.testing.assert_allclose(found, (changes - quantile(0.4, 0.7)) / 1e-7, rtol=1e-4)
