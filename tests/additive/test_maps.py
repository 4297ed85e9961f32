"""Large maps, whose factor is banded, against dense NumPy."""

import jax
import numpy as np
import pytest
from independent import asymmetric_least_squares, pinball
from models import bsplines, roughness
from scipy import linalg

import jqr
from jqr import terms
from jqr.additive.task import read_task
from jqr.core.losses import QUANTILE
from jqr.linalg.cholesky import factorise
from jqr.linalg.gram import gram
from jqr.simulate import grid_edges

# Grids of these shapes, in shuffled order. The third has no rows, and the last is an island.
PARTS = [(40, 14), (12, 15), (6, 7), (2, 3), (1, 1)]
RNG = np.random.default_rng(0)
SIZES = [height * width for height, width in PARTS]
GRIDS = np.split(RNG.permutation(sum(SIZES)), np.cumsum(SIZES)[:-1])
EDGES = np.vstack([grid[grid_edges(*shape)] for grid, shape in zip(GRIDS, PARTS, strict=True)])
REGION = RNG.choice(np.concatenate(GRIDS[:2] + GRIDS[3:]), 1500)
X = RNG.uniform(size=1500)
Y = np.sin(6 * X) + np.isin(REGION, GRIDS[1]) + RNG.normal(size=1500)
MODEL = [terms.pspline(X, k=8), terms.mrf(REGION, EDGES, regions=range(sum(SIZES)))]
LAMBDAS = np.array([0.5, 2.0])


def dense():
    identity = np.eye(sum(SIZES))
    steps = identity[EDGES[:, 0]] - identity[EDGES[:, 1]]
    rows = np.vstack([steps, *(identity[grid].mean(0) for grid in GRIDS)])
    design = np.column_stack([np.ones(1500), bsplines(X, 8), identity[REGION]])
    return design, linalg.block_diag(0, LAMBDAS[0] * roughness(8), LAMBDAS[1] * rows.T @ rows)


def test_an_expectile_fit_and_its_degrees_of_freedom():
    fit = jqr.additive_expectile(MODEL, Y, 0.2, lambdas=LAMBDAS)
    assert fit.task.problem.with_banded_field().design.shape.groups == sum(SIZES)
    design, penalty = dense()
    coefficients, tilt = asymmetric_least_squares(design, Y, 1, 0.2, penalty)
    np.testing.assert_allclose(fit.fitted, design @ coefficients, atol=1e-8)
    matrix = design.T * tilt @ design
    expected = np.trace(np.linalg.pinv(matrix + penalty, 1e-12, hermitian=True) @ matrix)
    np.testing.assert_allclose(fit.edf.sum() + 1, expected)


def test_a_banded_factor_draws_with_the_covariance_of_the_dense_factor():
    problem = read_task(QUANTILE, MODEL, Y, 0.5).problem

    @jax.jit
    def covariance(problem, lambdas):
        design, penalty, _, weight = problem
        identity = np.eye(design.shape.size)
        factor = factorise(gram(design, weight), penalty, lambdas, identity[0] < 0)
        root = factor.backward(np.eye(len(factor.forward(identity[:, :1]))))
        return root @ root.T

    with jax.enable_x64(True):
        found, expected = (
            covariance(one, LAMBDAS) for one in (problem.with_banded_field(), problem)
        )
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.slow
def test_an_exact_quantile_fit_meets_its_dual_bound():
    fit = jqr.additive_quantile(MODEL, Y, 0.3, lambdas=LAMBDAS)
    design, penalty = dense()
    multipliers = fit.certificate.multipliers
    assert (multipliers >= -0.7 - 1e-9).all() and (multipliers <= 0.3 + 1e-9).all()
    pull = design.T @ multipliers
    best = np.linalg.lstsq(2 * penalty, pull, rcond=1e-12)[0]
    np.testing.assert_allclose(2 * penalty @ best, pull, atol=1e-7)
    bound = multipliers @ Y - best @ penalty @ best
    # The reported field has mean zero, so move it back to where its penalty is least.
    shift = np.r_[np.zeros(9), np.ones(sum(SIZES))]
    g = fit.coefficients - shift * (shift @ penalty @ fit.coefficients) / (shift @ penalty @ shift)
    np.testing.assert_allclose(pinball(Y - fit.fitted, 0.3).sum() + g @ penalty @ g, bound)
