import jax
import numpy as np
import pandas as pd
import pytest
from independent import wavy

import jqr
from jqr.core.rearrangement import rearrange

X, Y = wavy(120)
FITS = [
    pytest.param(lambda *a, **k: jqr.local_quantile(*a, [0.2, 0.8], **k), id="quantile"),
    pytest.param(lambda *a, **k: jqr.local_expectile(*a, [0.2, 0.8], **k), id="expectile"),
]


def test_levels_lead_and_points_follow():
    tau, at = np.array([[0.2], [0.8]]), np.linspace(0, 1, 6).reshape(2, 3)
    fit = jqr.local_quantile(X, Y, tau, [0.1, 0.2, 0.3], at=at)
    assert fit.fitted.shape == fit.slope.shape == fit.leverage.shape == (2, 3, 2, 3)
    assert fit.bandwidth.shape == fit.smoothing.shape == (2, 3)
    assert isinstance(fit.fitted, np.ndarray) and fit.fitted.dtype == np.float64
    assert fit.fitted[1, 2, 0, 1] == jqr.local_quantile(X, Y, 0.8, 0.3, at=at[0, 1]).fitted
    assert fit.predict([0.5]).shape == (2, 3, 1)
    assert fit.predict([]).shape == (2, 3, 0)
    assert "36 fits, 36 converged" in repr(fit)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("bandwidth", [0.2, None])
def test_units_do_not_matter(fit, bandwidth):
    plain = fit(X, Y, bandwidth=bandwidth)
    scaled = fit(3e4 * X + 1.7e9, 7e-9 * Y + 1e-6, bandwidth=bandwidth and 3e4 * bandwidth)
    np.testing.assert_allclose((scaled.fitted - 1e-6) / 7e-9, plain.fitted, atol=1e-6)
    np.testing.assert_allclose(scaled.slope * 3e4 / 7e-9, plain.slope, atol=1e-5)
    np.testing.assert_allclose(
        (np.array(scaled.interval()) - 1e-6) / 7e-9, plain.interval(), atol=1e-5
    )


@pytest.mark.parametrize("fit", FITS)
def test_a_weight_of_two_is_the_row_twice(fit):
    counts = np.random.default_rng(0).integers(3, size=len(X))
    weighted = fit(X, Y, bandwidth=0.2, weights=counts)
    repeated = fit(X.repeat(counts), Y.repeat(counts), bandwidth=0.2, at=X)
    np.testing.assert_allclose(weighted.fitted, repeated.fitted, atol=1e-10)


@pytest.mark.parametrize("fit", FITS)
def test_automatic_choices_ignore_padding_order_and_the_scale_of_weights(fit):
    weights = np.random.default_rng(0).uniform(0.5, 2, len(X))
    plain = fit(X, Y, weights=weights)
    padded = [np.append(v[::-1], [pad] * 9) for v, pad in ((X, 1e6), (Y, -1e9), (30 * weights, 0))]
    other = fit(*padded[:2], weights=padded[2])
    np.testing.assert_allclose(other.fitted[:, :120], plain.fitted[:, ::-1], atol=1e-9)
    np.testing.assert_allclose(other.interval(X), plain.interval(), atol=1e-8)


def test_missing_values_are_dropped_and_rows_stay_aligned():
    x, y = X.copy(), Y.copy()
    x[3], y[7] = np.nan, np.nan
    with pytest.warns(jqr.FitWarning, match="Dropped 2 rows") as caught:
        fit = jqr.local_quantile(pd.Series(x), pd.Series(y, dtype="Float64"), 0.5, 0.2)
    assert [warning.filename for warning in caught] == [__file__]
    clean = jqr.local_quantile(np.delete(X, [3, 7]), np.delete(Y, [3, 7]), 0.5, 0.2, at=X)
    np.testing.assert_array_equal(fit.fitted, np.where(np.isnan(x), np.nan, clean.fitted))


def test_an_empty_window_names_the_bandwidth_needed():
    with pytest.warns(jqr.FitWarning, match="1 fit had no row.*above 4 "):
        fit = jqr.local_quantile([0, 1, 2, 10], [1, 2, 3, 4], 0.5, 1.5, at=[1, 6])
    np.testing.assert_array_equal(fit.fitted, [2, np.nan])
    np.testing.assert_array_equal(fit.converged, [True, False])


@pytest.mark.parametrize("unit", ["D", "s", "ns"])
def test_dates(unit):
    days = np.round(1000 * X)
    dates = (np.datetime64("2020-01-01") + days.astype("m8[D]")).astype(f"M8[{unit}]")
    expected = jqr.local_quantile(days, Y, 0.3, 150).fitted
    fit = jqr.local_quantile(dates, Y, 0.3, np.timedelta64(150, "D"))
    np.testing.assert_allclose(fit.fitted, expected, atol=1e-12)
    np.testing.assert_allclose(fit.predict(dates[:3]), expected[:3], atol=1e-12)
    zoned = pd.Series(dates).dt.tz_localize("UTC")
    np.testing.assert_array_equal(
        jqr.local_quantile(zoned, Y, 0.3, fit.bandwidth).fitted, fit.fitted
    )
    with pytest.raises(ValueError, match="seconds"):
        jqr.local_quantile(dates, Y, 0.3, 150)


def test_predictions_never_cross():
    tau = np.array([0.55, 0.45, 0.5])
    fit = jqr.local_quantile(X, Y, tau[:, None], [0.05, 0.1])
    assert (np.diff(fit.fitted[[1, 2, 0]], axis=0) < 0).any()
    np.testing.assert_array_equal(fit.predict(X)[[1, 2, 0]], np.sort(fit.fitted, axis=0))
    np.testing.assert_array_equal(fit.predict(X, rearrange=False), fit.fitted)


@pytest.mark.parametrize("traced", [False, True])
def test_sorting_keeps_bandwidths_apart_when_the_levels_are_repeated_for_each(traced):
    curves = np.random.default_rng(0).normal(size=(3, 2, 5))
    tau = np.tile([[0.2], [0.5], [0.8]], 2)
    sort = jax.jit(rearrange, static_argnums=2) if traced else rearrange
    np.testing.assert_allclose(sort(curves, tau, (3, 2)), np.sort(curves, axis=0), rtol=1e-6)


def test_new_bandwidths_and_sizes_do_not_recompile(caplog):
    jqr.local_quantile(X, Y, 0.5, 0.2)
    jax.config.update("jax_log_compiles", True)
    try:
        jqr.local_quantile(*wavy(131), [[0.1], [0.7]], [0.11, 0.3, 0.6], at=[0.2, 0.4])
        assert "Compiling" not in caplog.text
        jax.jit(lambda v: v + 1)(1.0)
        assert "Compiling" in caplog.text
    finally:
        jax.config.update("jax_log_compiles", False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tau": 5}, "tau must be strictly between"),
        ({"tau": np.nan}, "tau must be"),
        ({"bandwidth": 0}, "bandwidth must be positive"),
        ({"tau": [0.1, 0.2], "bandwidth": [1, 2, 3]}, r"tau\[:, None\]"),
        ({"y": Y[:-1]}, "one length"),
        ({"y": np.where(X < 0.5, np.inf, Y)}, "y must be finite"),
        ({"y": ["a"] * 120}, "y must hold numbers"),
        ({"weights": -X}, "weights must be"),
        ({"weights": 0 * X}, "No row is complete and has a positive weight"),
        ({"kernel": "box"}, "kernel must be one of"),
        ({"degree": 2}, "degree must be one of"),
        ({"solver": "newton"}, "solver must be one of"),
        ({"smoothing": -1}, "smoothing must be"),
        ({"at": np.zeros(10**6), "bandwidth": np.ones(10**3)}, "1,000,000,000 fits"),
    ],
)
def test_mistakes_name_the_argument(change, message):
    with pytest.raises(ValueError, match=message):
        jqr.local_quantile(**{"x": X, "y": Y, "tau": 0.5, "bandwidth": 0.2} | change)
