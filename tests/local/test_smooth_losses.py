from dataclasses import dataclass

import numpy as np
import pytest
from independent import KERNELS, asymmetric_least_squares, smoothed_line, wavy
from scipy.optimize import minimize

import jqr
from jqr.core.losses import Loss, asymmetry
from jqr.local.fit import fit_local
from jqr.local.method import LocalMethod


@pytest.mark.parametrize(
    ("n", "kernel", "degree"),
    [
        (300, "epanechnikov", 1),
        (300, "gaussian", 1),
        (300, "tricube", 0),
        (3000, "epanechnikov", 1),
    ],
)
def test_expectiles_and_leverages_match_dense_least_squares(n, kernel, degree):
    x, y = wavy(n)
    tau, bandwidths, weights = np.array([0.01, 0.5, 0.8]), [0.03, 0.4], 1 + x
    options = {"kernel": kernel, "degree": degree, "weights": weights}
    fit = jqr.local_expectile(x, y, tau[:, None], bandwidths, **options)
    assert fit.converged.all()
    for level, width, row in np.ndindex(3, 2, 30):
        dx = x - x[row]
        design = np.vander(dx, degree + 1, increasing=True)
        weight = weights * KERNELS[kernel](dx / bandwidths[width])
        line, weight = asymmetric_least_squares(design, y, weight, tau[level])
        leverage = np.linalg.inv(design.T * weight @ design)[0, 0] * weight[row]
        found = [values[level, width, row] for values in (fit.fitted, fit.slope, fit.leverage)]
        np.testing.assert_allclose(found, [line[0], degree * line[-1], leverage], atol=1e-9)


@pytest.mark.parametrize("n", [300, 3000])
def test_smoothed_quantiles_solve_their_equations(n):
    x, y = wavy(n)
    widths, bandwidths = np.array([0.01, 0.3]), [0.05, 0.5]
    fit = jqr.local_quantile(x, y, 0.8, bandwidths, smoothing=widths[:, None])
    assert fit.converged.all()
    for width, band, row in np.ndindex(2, 2, 6):
        weight = KERNELS["epanechnikov"]((x - x[row]) / bandwidths[band])
        line = smoothed_line(x - x[row], y, weight, 0.8, widths[width])
        found = fit.fitted[width, band, row], fit.slope[width, band, row]
        np.testing.assert_allclose(found, line, atol=1e-8)


@dataclass(frozen=True)
class QuarticLoss(Loss):
    name, symbol, power = "quartic", "p", 4

    def value(self, r, tau, width=None):
        return asymmetry(r, tau) * r**4

    def score(self, r, tau, width=None):
        return 4 * asymmetry(r, tau) * r**3

    def curvature(self, r, tau, width=None):
        return 12 * asymmetry(r, tau) * r**2


def test_any_smooth_loss_is_minimised():
    x, y = wavy(200)
    fit = fit_local(LocalMethod(QuarticLoss()), x, y, 0.8, 0.2)
    assert fit.converged.all()

    def objective(line, dx):
        r = y - line[0] - line[1] * dx
        return KERNELS["epanechnikov"](dx / 0.2) @ (np.where(r < 0, 0.2, 0.8) * r**4)

    for row in range(5):
        best = minimize(objective, [0, 0], (x - x[row],), jac="3-point", tol=1e-10)
        np.testing.assert_allclose([fit.fitted[row], fit.slope[row]], best.x, atol=1e-5)


def test_smoothing_tends_to_the_exact_fit_and_zero_is_it():
    x, y = wavy(200)
    fit = jqr.local_quantile(x, y, 0.3, 0.2, smoothing=[0, 1e-5])
    np.testing.assert_array_equal(fit.fitted[0], jqr.local_quantile(x, y, 0.3, 0.2).fitted)
    np.testing.assert_allclose(fit.fitted[1], fit.fitted[0], atol=2e-4)


@pytest.mark.parametrize("y", [np.full(50, 2.5), 3 - np.arange(50) / 7], ids=["constant", "line"])
def test_noiseless_data_are_reproduced(y):
    for fit in (jqr.local_expectile, jqr.local_quantile):
        for bandwidth in (0.5, 4, None):
            np.testing.assert_allclose(
                fit(np.arange(50), y, [0.1, 0.9], bandwidth).fitted, [y, y], atol=1e-9
            )


@pytest.mark.parametrize("n", [150, 1500])
def test_smoothed_leverage_is_the_derivative_of_a_fit_in_its_own_y(n):
    x, y = wavy(n)
    fit = jqr.local_quantile(x, y, 0.7, 0.2, smoothing=0.2)
    for row in (0, 7, 40):
        step = 1e-4 * (np.arange(n) == row)
        up, down = (jqr.local_quantile(x, y + s, 0.7, 0.2, smoothing=0.2) for s in (step, -step))
        slope = (up.fitted[row] - down.fitted[row]) / 2e-4
        np.testing.assert_allclose(fit.leverage[row], slope, rtol=1e-3, atol=1e-6)
