import jax
import jax.numpy as jnp
import numpy as np
import pytest
from marks import slow
from models import mixed, table

import jqr
from jqr import terms

DATA = table(120)
BASE = {
    "x": DATA["x"],
    "y": DATA["y"],
    "tau": 0.3,
    "lambdas": np.array([0.5, 2, 1, 3]),
    "weights": 1 + DATA["x"],
}


@pytest.fixture(autouse=True)
def strict_ranks():
    with jax.numpy_rank_promotion("raise"):
        yield


def summary(fit):
    return (fit.fitted * DATA["u"]).sum() + fit.coefficients[0]


KINDS = {
    "expectile": lambda *data, **options: summary(jqr.additive_expectile(*data, **options)),
    "exact": lambda *data, **options: summary(jqr.additive_quantile(*data, **options)),
    "smoothed": lambda *data, **options: summary(
        jqr.additive_quantile(*data, smoothing=0.2, **options)
    ),
    "loo": lambda *data, **options: jqr.smoothing_score(*data, criterion="loo", **options),
    "reml": lambda *data, **options: jqr.smoothing_score(
        *data, criterion="reml", loss="quantile", smoothing=0.2, **options
    ),
}


@pytest.mark.parametrize(
    ("kind", "x64"),
    [
        ("expectile", True),
        *(slow(kind, True) for kind in KINDS if kind != "expectile"),
        slow("expectile", False),
    ],
)
def test_derivatives_match_finite_differences(kind, x64):
    rng = np.random.default_rng(0)
    ways = {name: rng.normal(size=np.shape(value)) for name, value in BASE.items()}

    def along(steps):
        at = {name: BASE[name] + step * ways[name] for name, step in zip(BASE, steps, strict=True)}
        return KINDS[kind](mixed(DATA | {"x": at.pop("x")}), at.pop("y"), at.pop("tau"), **at)

    expected = [(along(step) - along(-step)) / 2e-6 for step in 1e-6 * np.eye(len(BASE))]
    with jax.enable_x64(x64):
        found = jax.jit(jax.grad(along))(jnp.zeros(len(BASE)))
        assert found.dtype == (jnp.float64 if x64 else jnp.float32)
    np.testing.assert_allclose(found, expected, rtol=1e-4 if x64 and kind != "exact" else 5e-3)


@pytest.mark.parametrize("function", [jqr.additive_expectile, jqr.additive_quantile])
@pytest.mark.slow
def test_automatic_fits_under_vmap_and_grad_with_a_bad_member(function):
    xs, ys = (np.stack([table(120, seed)[name] for seed in range(3)]) for name in "xy")
    ys[0, 5], tau = np.nan, np.array([0.3, 0.8, 1.5])

    def total(ys):
        fits = jax.vmap(lambda x, y, tau: function([terms.pspline(x)], y, tau))(xs, ys, tau)
        return jnp.nansum(fits.fitted), (fits.fitted, fits.converged)

    slope, (fitted, converged) = jax.jit(jax.grad(total, has_aux=True))(ys)
    assert converged.tolist() == [True, True, False] and np.isnan(fitted[2]).all()
    np.testing.assert_allclose(
        fitted[1], function([terms.pspline(xs[1])], ys[1], 0.8).fitted, atol=0.02
    )
    np.testing.assert_allclose(slope.sum(1), [120, 120, 0], rtol=1e-3)  # Shifting y shifts the fit.


@pytest.mark.slow
def test_a_float32_exact_fit_and_its_predictions_under_jit():
    expected = jqr.additive_quantile(mixed(DATA), DATA["y"], 0.3, lambdas=1.0)

    @jax.jit
    def run(data):
        fit = jqr.additive_quantile(mixed(data), data["y"], 0.3, lambdas=1.0)
        new = [data["x"], data["cluster"], data["u"], data["region"], (data["cluster"], data["u"])]
        return fit.predict(new), fit.converged, fit.interval(new)

    predicted, converged, limits = run(DATA)
    assert converged and predicted.dtype == jnp.float32
    np.testing.assert_allclose(predicted, expected.fitted, atol=5e-3)
    np.testing.assert_allclose(limits, expected.interval(), atol=0.05)


@pytest.mark.parametrize(
    "tau", [[0.8, 0.2], [[0.6, 0.4], [0.4, 0.6]]], ids=["one level each", "two levels each"]
)
@pytest.mark.slow
def test_stacked_fits_are_not_sorted_into_each_other(tau):
    def fit(y, tau):
        return jqr.additive_expectile([terms.pspline(DATA["x"])], y, tau, lambdas=1.0)

    ys, tau, new = np.stack([DATA["y"], DATA["y"] + 10]), np.array(tau), [DATA["x"][:3]]
    with jax.enable_x64(True):
        fits = jax.jit(jax.vmap(fit))(ys, tau)
        expected = [fit(*one).predict() for one in zip(ys, tau, strict=True)]
        np.testing.assert_allclose(fits.predict(), expected, atol=1e-8)
        first = jax.tree.map(lambda values: values[0], fits)
        np.testing.assert_allclose(first.predict(new), expected[0][..., :3], atol=1e-8)
        for use in (lambda: fits.predict(new), fits.interval, lambda: fits.effect(0)):
            with pytest.raises(ValueError, match="stacked"):
                use()


def test_second_derivatives():
    def curve(power):
        fit = jqr.additive_expectile([terms.pspline(DATA["x"])], DATA["y"], 0.3, lambdas=10**power)
        return summary(fit)

    with jax.enable_x64(True):
        found = jax.jit(jax.hessian(curve))(0.5)
    np.testing.assert_allclose(
        found, (curve(0.501) - 2 * curve(0.5) + curve(0.499)) / 1e-6, rtol=1e-3
    )


@pytest.mark.parametrize(
    "method", [None, jqr.Gibbs(), jqr.Boosting()], ids=["penalised", "gibbs", "boosting"]
)
def test_engines_lower_for_cuda_in_full_precision_without_callbacks(method, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    data = table(77)
    fit = jax.jit(lambda y: jqr.additive_quantile(mixed(data), y, [0.2, 0.5], method=method).fitted)
    text = fit.trace(data["y"]).lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in text
    assert text.count("dot_general") == text.count("precision = [HIGHEST, HIGHEST]") > 0


def test_engines_without_derivatives_say_so():
    def total(y):
        return jqr.additive_quantile(mixed(DATA), y, 0.5, method=jqr.Boosting(5)).fitted.sum()

    with pytest.raises(ValueError, match="Boosting has no derivatives"):
        jax.grad(total)(DATA["y"])
