import jax
import jax.numpy as jnp
import numpy as np
import pytest
from independent import pinball, wavy
from marks import slow

import jqr

X, Y = wavy(150)
AT = np.linspace(0.1, 0.9, 7)
ARGUMENTS = {"x": X, "y": Y, "tau": 0.7, "bandwidth": 0.25, "at": AT, "weights": 1 + X}
KINDS = {
    "exact": (jqr.local_quantile, {}, ("x", "y", "at")),
    "smoothed": (jqr.local_quantile, {"smoothing": 0.2}, (*ARGUMENTS, "smoothing")),
    "expectile": (jqr.local_expectile, {}, tuple(ARGUMENTS)),
}


@pytest.fixture(autouse=True)
def strict_ranks():
    with jax.numpy_rank_promotion("raise"):
        yield


def summary(function, arguments):
    fit = function(**arguments)
    return (fit.fitted * AT).sum() + 0.1 * fit.slope.sum()


@pytest.mark.parametrize("x64", [slow(False), True])
@pytest.mark.parametrize("kind", ["exact", slow("smoothed"), "expectile"])
def test_derivatives_match_finite_differences(kind, x64):
    function, extra, names = KINDS[kind]
    base, rng = ARGUMENTS | extra, np.random.default_rng(0)
    ways = {name: rng.normal(size=np.shape(base[name])) for name in names}

    def along(steps):
        moved = {
            name: base[name] + step * ways[name] for name, step in zip(names, steps, strict=True)
        }
        return summary(function, base | moved)

    expected = [(along(step) - along(-step)) / 2e-7 for step in 1e-7 * np.eye(len(names))]
    with jax.enable_x64(x64):
        forward, reverse = jax.jit(lambda v: (jax.jacfwd(along)(v), jax.grad(along)(v)))(
            jnp.zeros(len(names))
        )
        assert reverse.dtype == (jnp.float64 if x64 else jnp.float32)
    np.testing.assert_allclose([forward, reverse], [expected] * 2, rtol=1e-5 if x64 else 5e-3)


@pytest.mark.slow
def test_second_derivatives_inside_a_loop():
    def total(bandwidth, tau):
        fit = jqr.local_quantile(X, Y, tau, bandwidth, at=X[:7], smoothing=0.2, kernel="triweight")
        return (fit.fitted * AT).sum() + fit.leverage.sum()

    def looped(bandwidth):
        return jax.lax.map(lambda tau: total(bandwidth, tau), jnp.array([0.3, 0.7])).sum()

    with jax.enable_x64(True):
        found = jax.jit(jax.hessian(looped))(0.25)
    low, middle, high = (total(0.25 + h, 0.3) + total(0.25 + h, 0.7) for h in (-1e-4, 0, 1e-4))
    np.testing.assert_allclose(found, (low - 2 * middle + high) / 1e-8, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "x64"),
    [("exact", False), ("expectile", True), ("smoothed", False)],
)
@pytest.mark.slow
def test_jit_and_vmap_in_both_orders_with_a_bad_member(kind, x64):
    function, extra, _ = KINDS[kind]
    xs, ys = np.stack([wavy(150, seed) for seed in range(3)], axis=1)
    ys[0, 5], tau, bandwidth = np.nan, np.array([0.3, 0.8, 1.5]), np.array([0.2, 0.3, 0.2])

    @jax.jit
    def curve(x, y, tau, bandwidth):
        return function(x, y, tau, bandwidth, at=AT, **extra).fitted

    def total(*arguments):
        return jnp.nansum(curve(*arguments))

    with jax.enable_x64(x64):
        data = xs, ys, tau, bandwidth
        inside = jax.vmap(jax.jit(jax.value_and_grad(total, (1, 3))))(*data)
        outside = jax.jit(jax.grad(lambda *data: jax.vmap(total)(*data).sum(), (1, 3)))(*data)
    for member, rows in enumerate([np.arange(150) != 5, slice(None)]):
        expected = function(
            xs[member, rows], ys[member, rows], tau[member], bandwidth[member], at=AT, **extra
        )
        np.testing.assert_allclose(inside[0][member], expected.fitted.sum(), atol=1e-4)
    for one, other in zip(inside[1], outside, strict=True):
        assert np.isfinite(one).all() and not np.any(one[2])
        np.testing.assert_allclose(one, other, atol=1e-4)
    # Shifting y shifts each of the seven fits.
    np.testing.assert_allclose(np.sum(outside[0], axis=1), [7, 7, 0], atol=1e-3)


@pytest.mark.parametrize(
    "tau", [[0.8, 0.2], [[0.5, 0.45], [0.45, 0.5]]], ids=["one level each", "two levels each"]
)
@pytest.mark.slow
def test_stacked_fits_predict_as_each_does_alone(tau):
    ys, tau = np.stack([Y, Y + 10]), np.array(tau)
    alone = [jqr.local_quantile(X, y, own, 0.1) for y, own in zip(ys, tau, strict=True)]
    with jax.enable_x64(True):
        fits = jax.vmap(lambda y, tau: jqr.local_quantile(X, y, tau, 0.1))(ys, tau)
        np.testing.assert_allclose(
            jax.jit(jqr.LocalFit.predict)(fits), [a.predict() for a in alone]
        )
        np.testing.assert_allclose(fits.predict(X), [a.predict(X) for a in alone])
    fits = jax.device_get(fits)  # As `for_each` gives them.
    for new in (None, AT):
        np.testing.assert_allclose(fits.predict(new), [a.predict(new) for a in alone])
    np.testing.assert_allclose(np.stack(fits.interval(AT), 1), [a.interval(AT) for a in alone])
    with pytest.raises(ValueError, match="stacked"):
        fits.plot()
    with pytest.raises(ValueError, match="first axes"):
        jax.tree.map(lambda values: np.moveaxis(values, 0, -1), fits).predict()


@pytest.mark.slow
def test_float32_is_kept_and_certified_in_a_large_sample():
    x, y = (values.astype(np.float32) for values in wavy(5000))
    tau, bandwidths = np.array([[0.05], [0.5]]), np.array([0.01, 0.3])
    expected = jqr.local_quantile(x, y, tau, bandwidths)
    with jax.enable_x64(True):
        fit = jqr.local_quantile(jnp.asarray(x), jnp.asarray(y), tau, bandwidths)
        assert fit.fitted.dtype == fit.bandwidth.dtype == jnp.float32 and fit.converged.all()
    # Lines whose losses float32 cannot tell apart are equally right, so compare the losses.
    dx = x[None].astype(float) - x[::25, None]
    weight = np.maximum(1 - (dx / bandwidths[:, None, None]) ** 2, 0)

    def losses(fit):
        value, slope = (np.asarray(v, float)[..., ::25, None] for v in (fit.fitted, fit.slope))
        return (weight * pinball(y - value - slope * dx, tau[..., None, None])).sum(-1)

    np.testing.assert_allclose(losses(fit), losses(expected), rtol=1e-5)
    assert np.quantile(abs(np.asarray(fit.fitted) - expected.fitted), 0.9) < 1e-5


@pytest.mark.slow
def test_float32_copes_with_windows_whose_rounding_outweighs_a_row():
    x, y = jqr.simulate.abberger(1, 100_000, stretch=True).sample(0)
    fit = jqr.local_quantile(jnp.asarray(x), jnp.asarray(y), 0.75, 25_000, at=x[::4])
    assert fit.converged.all()
    for point in range(0, 25_000, 2500):
        dx = x - x[4 * point]
        below = y < fit.fitted[point] + fit.slope[point] * dx
        weight = np.maximum(1 - (dx / 25_000) ** 2, 0)
        assert np.average(below, weights=weight) == pytest.approx(0.75, abs=2e-4)


@pytest.mark.slow
def test_float32_takes_no_preliminary_line_for_a_solution():
    x, y = jqr.simulate.abberger(1, 100_000, stretch=True).sample(0)
    bandwidths = np.linspace(20_000, 25_000, 96)
    fit = jqr.local_quantile(jnp.asarray(x), jnp.asarray(y), 0.75, bandwidths, at=x[50_000])
    assert fit.converged.all() and (fit.certificate.rows >= 0).all()


def test_numpy_data_keep_their_digits_beside_traced_arguments():
    x = 1.7e9 + 1000 * X
    expected = jqr.local_quantile(x, Y, 0.4, 200).fitted

    @jax.jit
    def both(bandwidth):
        inside = jqr.local_quantile(x, Y, 0.4, 200).fitted
        assert isinstance(inside, np.ndarray) and inside.dtype == np.float64
        return jqr.local_quantile(x, Y, 0.4, bandwidth)

    np.testing.assert_allclose(both(200.0).fitted, expected, atol=1e-4)


@pytest.mark.slow
def test_the_automatic_fit_is_traceable_and_its_choice_is_constant():
    expected = jqr.local_quantile(X, Y, 0.7)

    def curve(y):
        fit = jqr.local_quantile(X, y, 0.7)
        return fit.fitted.mean(), (fit.bandwidth, fit.interval(AT))

    (_, (bandwidth, limits)), slope = jax.jit(jax.value_and_grad(curve, has_aux=True))(
        jnp.asarray(Y)
    )
    np.testing.assert_allclose(bandwidth, expected.bandwidth, rtol=1e-4)
    np.testing.assert_allclose(limits, expected.interval(AT), atol=5e-3)
    np.testing.assert_allclose(slope.sum(), 1, atol=1e-3)


@pytest.mark.parametrize(
    ("criterion", "options"), [("gcv", {"smoothing": 0.2}), ("cv", {"loss": "expectile"})]
)
@pytest.mark.slow
def test_criteria_have_gradients(criterion, options):
    def score(bandwidth):
        return jqr.bandwidth_score(
            X, Y, 0.7, bandwidth, criterion=criterion, kernel="triweight", **options
        )

    with jax.enable_x64(True):
        slope = jax.grad(score)(0.2)
    np.testing.assert_allclose(slope, (score(0.2 + 1e-5) - score(0.2 - 1e-5)) / 2e-5, atol=1e-5)


def test_a_sweep_lowers_for_cuda_without_host_callbacks(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    sweep = jax.jit(lambda x, y, h: jqr.local_quantile(x, y, 0.5, h).fitted)
    text = sweep.trace(*wavy(777), np.ones(3)).lower(lowering_platforms=("cuda",)).as_text()
    assert "tensor<1600x" in text and "callback" not in text
    assert text.count("dot_general") == text.count("precision = [HIGHEST, HIGHEST]") > 0
