import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from independent import KERNELS, excess_loss, quantile_line, wavy

import jqr

DESIGNS = {
    "random": lambda rng, n: rng.uniform(size=n),
    "even": lambda rng, n: np.arange(n, dtype=float),
    "tied": lambda rng, n: rng.integers(12, size=n) * 0.1,
    "clusters": lambda rng, n: rng.choice([0, 1, 1.2, 7], n) + rng.normal(0, 1e-3, n),
    "epoch": lambda rng, n: 1.7e9 + rng.integers(10**6, size=n),
    "skewed": lambda rng, n: rng.lognormal(0, 2, n),
}
RESPONSES = {
    "normal": lambda rng, t: np.sin(6 * t) + rng.normal(size=len(t)),
    "counts": lambda rng, t: rng.poisson(1 + 3 * t) * 1.0,
    "zeros": lambda rng, t: rng.exponential(size=len(t)) * (rng.uniform(size=len(t)) < 0.3),
    "constant": lambda rng, t: np.full_like(t, 3.3),
    "line": lambda rng, t: 100.1 - 0.7 * t,
    "heavy": lambda rng, t: rng.standard_cauchy(len(t)) ** 3,
    "huge": lambda rng, t: 1e9 + rng.normal(size=len(t)),
    "tiny": lambda rng, t: 1e-9 * rng.normal(size=len(t)),
}
LEVELS = np.array([0.001, 0.25, 0.5, 0.9, 0.999])


def check_sweep(rng, design, response, n, kernel="epanechnikov", degree=1, at_rows=True):
    x = DESIGNS[design](rng, n)
    span = np.ptp(x) or 1
    y = RESPONSES[response](rng, (x - x.min()) / span)
    weights = rng.choice([0.3, 1, 2], n) if rng.uniform() < 0.3 else np.ones(n)
    bandwidths = np.array([span / 100, span / 20, np.ceil(span / 5), 3 * span])
    at = x if at_rows else rng.choice(x, 40)
    options = {"kernel": kernel, "degree": degree, "weights": weights, "at": at}
    fit = jqr.local_quantile(x, y, LEVELS[:, None], bandwidths, **options)
    assert fit.converged.all()
    for index in rng.integers(fit.fitted.shape, size=(8, 3)):
        level, width, point = index = tuple(index)
        dx = x - at[point]
        weight = weights * KERNELS[kernel](dx / bandwidths[width])
        line = fit.fitted[index], fit.slope[index]
        assert excess_loss(dx, y, weight, LEVELS[level], *line, degree) < 1e-9


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, 2**32),
    st.sampled_from(list(DESIGNS)),
    st.sampled_from(list(RESPONSES)),
    st.sampled_from([1, 2, 3, 7, 40, 300, 900]),
)
def test_awkward_data_match_a_linear_program(seed, design, response, n):
    check_sweep(np.random.default_rng(seed), design, response, n)


@pytest.mark.parametrize(
    ("kernel", "degree"),
    [*((name, 1) for name in list(KERNELS)[1:]), ("uniform", 0), ("gaussian", 0)],
)
def test_every_kernel_matches_a_linear_program(kernel, degree):
    rng = np.random.default_rng(1)
    for design, response in itertools.product(DESIGNS, ("normal", "counts", "zeros")):
        check_sweep(rng, design, response, rng.choice([3, 30, 250]), kernel, degree)


@pytest.mark.parametrize(
    ("design", "response"), list(zip(itertools.cycle(DESIGNS), RESPONSES, strict=False))
)
def test_a_preliminary_line_on_awkward_data_changes_no_fit(design, response):
    check_sweep(np.random.default_rng(1), design, response, 17_000, at_rows=False)


@pytest.mark.parametrize(("n", "at_rows"), [(2_000, True), (17_000, False)])
@pytest.mark.parametrize("response", ["normal", "zeros", "counts"])
def test_larger_samples_match_a_linear_program(n, at_rows, response):
    check_sweep(np.random.default_rng(2), "random", response, n, at_rows=at_rows)


def test_distant_points_are_as_exact_as_near_ones():
    x, y = wavy(17_000)
    at = np.linspace(0, 1, 300)
    fit = jqr.local_quantile(x, y, 0.7, np.geomspace(0.02, 0.2, 16), at=at)
    for width, point in [(0, 150), (7, 31), (15, 299)]:
        dx = x - at[point]
        weight = KERNELS["epanechnikov"](dx / fit.bandwidth[width])
        line = fit.fitted[width, point], fit.slope[width, point]
        assert excess_loss(dx, y, weight, 0.7, *line) < 1e-9


def test_lprq_on_mcycle(shared):
    data, reference = shared("mcycle.csv"), shared("lprq_mcycle.json")
    x, y, grid = data.times.to_numpy(), data.accel.to_numpy(), np.array(reference["grid"])
    for expected in reference["fits"]:
        tau, h = expected["tau"], expected["h"]
        fit = jqr.local_quantile(x, y, tau, h, at=grid, kernel="gaussian")
        dx = x - grid[:, None]
        r = y - fit.fitted[:, None] - fit.slope[:, None] * dx
        loss = (KERNELS["gaussian"](dx / h) * r * (tau - (r < 0))).sum(1) / np.sqrt(2 * np.pi)
        np.testing.assert_allclose(fit.fitted, expected["fitted"], atol=1e-9)
        np.testing.assert_allclose(fit.slope, expected["slope"], atol=1e-9)
        np.testing.assert_allclose(loss, expected["objective"], rtol=1e-10)


def test_the_certificate_proves_each_fit():
    x, y = wavy(300)
    fit = jqr.local_quantile(x, y, 0.3, 0.2)
    rows, multipliers = fit.certificate
    dx = x - x[:, None]
    r = y - fit.fitted[:, None] - fit.slope[:, None] * dx
    score = 0.3 - (r < 0)
    np.put_along_axis(score, rows, multipliers, axis=1)
    score *= KERNELS["epanechnikov"](dx / 0.2)
    np.testing.assert_allclose(np.take_along_axis(r, rows, axis=1), 0, atol=1e-12)
    np.testing.assert_allclose([score.sum(1), (score * dx).sum(1)], 0, atol=1e-11)
    assert ((multipliers >= -0.7) & (multipliers <= 0.3)).all()
    np.testing.assert_array_equal(fit.leverage, (rows == np.arange(300)[:, None]).any(1))


@pytest.mark.parametrize("degree", [0, 1])
def test_one_distinct_x_gives_the_weighted_quantile(degree):
    rng = np.random.default_rng(3)
    x, y, weights = np.repeat([0.0, 5.0], 20), rng.normal(size=40), rng.integers(1, 3, 40)
    tau = np.arange(1, 8) / 8
    options = {"weights": weights, "at": [-0.5, 0, 0.5], "kernel": "uniform", "degree": degree}
    fit = jqr.local_quantile(x, y, tau, 1, **options)
    expected = np.quantile(y[:20], tau, weights=weights[:20], method="inverted_cdf")
    np.testing.assert_array_equal(fit.fitted, np.tile(expected[:, None], 3))
    np.testing.assert_array_equal(fit.slope, 0)


def test_ties_do_not_depend_on_row_order_or_on_the_path():
    rng = np.random.default_rng(4)
    x, y, order = np.arange(400) // 2, rng.poisson(3, 400), rng.permutation(400)
    tau, bandwidths = np.array([[0.25], [0.5]]), [2, 5, 20]
    fit = jqr.local_quantile(x, y, tau, bandwidths, kernel="uniform")
    shuffled = jqr.local_quantile(x[order], y[order], tau, bandwidths, kernel="uniform")
    alone = jqr.local_quantile(x, y, tau, bandwidths, kernel="uniform", at=x[::23])
    np.testing.assert_array_equal(shuffled.fitted, fit.fitted[..., order])
    np.testing.assert_allclose(alone.fitted, fit.fitted[..., ::23], atol=1e-12)
    np.testing.assert_allclose(alone.slope, fit.slope[..., ::23], atol=1e-12)


def test_irls_is_right_wherever_it_claims_to_be():
    x, y = wavy(200)
    exact = jqr.local_quantile(x, y, 0.75, [0.08, 0.3])
    with pytest.warns(jqr.FitWarning, match="did not converge"):
        irls = jqr.local_quantile(x, y, 0.75, [0.08, 0.3], solver="irls")
    assert 0.8 < irls.converged.mean() < 1
    for width, point in np.ndindex(2, 200):
        if point % 10 == 0 or not irls.converged[width, point]:
            weight = KERNELS["epanechnikov"]((x - x[point]) / exact.bandwidth[width])
            line = irls.fitted[width, point], irls.slope[width, point]
            excess = excess_loss(x - x[point], y, weight, 0.75, *line)
            assert excess < 1e-5 if irls.converged[width, point] else excess > 1e-7
    np.testing.assert_allclose(irls.leverage.sum(1), exact.leverage.sum(1), rtol=0.2)


def test_a_wide_uniform_window_is_linear_quantile_regression():
    x, y = wavy(100)
    intercept, slope = quantile_line(x, y, np.ones(100), 0.63)
    fit = jqr.local_quantile(x, y, 0.63, 1e9, kernel="uniform")
    np.testing.assert_allclose(fit.fitted, intercept + slope * x, atol=1e-9)
