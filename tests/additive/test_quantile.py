import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from independent import pinball
from models import bsplines, dense, mixed, roughness, table
from scipy import optimize, stats

import jqr
from jqr import terms

DATA = table()
RESPONSES = {
    "plain": lambda y: y,
    "counts": lambda y: np.round(np.maximum(y, 0)),
    "constant": lambda y: 0 * y + 3,
    "heavy": lambda y: np.tan(3 * y),
    "large": lambda y: 1e9 + y,
}


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.integers(0, 99),
    st.sampled_from([0.001, 0.1, 0.5, 0.999]),
    st.sampled_from(list(RESPONSES)),
    st.floats(-4, 4),
)
def test_the_certificate_proves_the_fit_optimal(seed, tau, kind, power):
    data, lambdas = table(seed=seed), 10**power * np.array([0.5, 2, 1, 3])
    y, weights = RESPONSES[kind](data["y"]), 1 + data["x"]
    fit = jqr.additive_quantile(mixed(data), y, tau, lambdas=lambdas, weights=weights)
    design, penalty = dense(data, lambdas)
    multipliers, gap = fit.certificate
    assert fit.converged and gap < 1e-9 and (abs(multipliers - tau + 0.5) <= 0.5 + 1e-12).all()
    np.testing.assert_allclose(
        design.T @ (weights * multipliers), 2 * penalty @ fit.coefficients, atol=1e-6
    )
    residual = y - design @ fit.coefficients
    spent = weights @ pinball(residual, tau)
    assert spent - weights @ (multipliers * residual) <= 1e-9 * spent + 1e-14 * weights @ (
        1 + abs(y)
    )


def test_a_general_optimiser_does_no_better():
    x = DATA["x"][:40]
    y = DATA["y"][:40]
    design = bsplines(DATA["x"][:40], 6)
    penalty = roughness(6)
    fit = jqr.additive_quantile([terms.pspline(x, k=6)], y, 0.3, lambdas=0.1)
    found = optimize.minimize(
        lambda v: 0.1 * v[:6] @ penalty @ v[:6] + v[6:].sum(),
        np.r_[np.zeros(6), abs(y)],
        constraints=[
            optimize.LinearConstraint(np.c_[s * design, np.eye(40)], s * y) for s in (0.3, -0.7)
        ],
        method="SLSQP",
        options={"ftol": 1e-13, "maxiter": 500},
    )
    np.testing.assert_allclose(fit.fitted, design @ found.x[:6], atol=1e-5)


@pytest.mark.parametrize(("n", "tau"), [(300, 0.05), (300, 0.6), (20_000, 0.9)])
def test_without_penalties_it_is_linear_quantile_regression(n, tau):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 3)) * [1, 1e4, 1e-4]
    y = X[:, 0] + rng.standard_t(2, n) * np.exp(X[:, 0])
    found = optimize.linprog(
        -y, A_eq=np.c_[np.ones(n), X].T, b_eq=np.zeros(4), bounds=(tau - 1, tau)
    )
    np.testing.assert_allclose(
        jqr.additive_quantile([terms.linear(X)], y, tau).coefficients,
        -found.eqlin.marginals,
        rtol=1e-6,
    )


@pytest.mark.parametrize("y", [DATA["y"], np.round(DATA["y"]), np.arange(10.0), np.array([4.0])])
def test_a_constant_is_the_sample_quantile(y):
    tau = [0.001, 0.1, 0.25, 0.5, 0.8]
    found = jqr.additive_quantile([], y, tau).coefficients[:, 0]
    np.testing.assert_allclose(found, np.quantile(y, tau, method="inverted_cdf"), atol=1e-14)


@pytest.mark.slow
def test_a_smoothed_fit_solves_its_equations_and_is_reproduced():
    tau = np.array([0.1, 0.7])
    fit = jqr.additive_quantile(mixed(DATA), DATA["y"], tau, smoothing=0.2)
    for level, lambdas, width, coefficients in zip(
        tau, fit.lambdas, fit.smoothing, fit.coefficients, strict=True
    ):
        design, penalty = dense(DATA, lambdas)
        score = level - stats.norm.cdf(design @ coefficients - DATA["y"], scale=width)
        np.testing.assert_allclose(design.T @ score, 2 * penalty @ coefficients, atol=1e-6)
    again = jqr.additive_quantile(
        mixed(DATA), DATA["y"], tau, lambdas=fit.lambdas, smoothing=fit.smoothing
    )
    np.testing.assert_allclose(again.fitted, fit.fitted, atol=1e-8)
    assert fit.certificate is None
    exact = jqr.additive_quantile(mixed(DATA), DATA["y"], tau, smoothing=0)
    again = jqr.additive_quantile(mixed(DATA), DATA["y"], tau, lambdas=exact.lambdas)
    np.testing.assert_allclose(again.fitted, exact.fitted, atol=1e-8)
    assert (exact.certificate.gap < 1e-9).all()


@pytest.mark.parametrize("kind", RESPONSES)
@pytest.mark.parametrize("fit", [jqr.additive_expectile, jqr.additive_quantile])
def test_automatic_fits_converge_on_awkward_data(fit, kind):
    y = RESPONSES[kind](DATA["y"])
    found = fit([terms.pspline(DATA["x"])], y, [0.01, 0.5, 0.99])
    assert found.converged.all() and np.isfinite(found.interval()).all()
    assert (abs(found.fitted - y.mean()) <= np.ptp(y) + 1e-9).all()


def test_a_quantile_on_an_atom_stays_there():
    y = np.where(DATA["u"] < 0, 0, np.exp(DATA["y"]))
    np.testing.assert_allclose(
        jqr.additive_quantile([terms.pspline(DATA["x"])], y, 0.2).fitted, 0, atol=0.01
    )
