import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import jqr
from jqr import terms
from jqr.additive.gibbs.variances import VariancePrior
from jqr.additive.pooled.regression import Regressor
from jqr.additive.task import read_task
from jqr.core.losses import QUANTILE
from jqr.distribution.gibbs import chains, sampler
from jqr.distribution.gibbs.chains import PredictorStart, sample
from jqr.distribution.gibbs.gamma import log_gamma_variates
from jqr.distribution.gibbs.mixture import (
    COMPONENTS,
    CONCENTRATION,
    MEAN_PRECISION,
    VARIANCE_RATE,
    VARIANCE_SHAPE,
)
from jqr.distribution.gibbs.quantiles import mixture_quantiles


def unpadded(model, y, weights):
    """A problem on y as it is given, and a start at 0 in which only the intercept is free."""
    task = read_task(QUANTILE, model, np.arange(len(y)), 0.5, weights=weights)
    problem, size = task.problem, task.problem.design.shape.size
    held, effects = np.zeros(size, bool), np.ones(len(model) + 1)
    penalty = Regressor.of(task.structure, problem, effects, held, ridge=True).problem.penalty
    rows = np.arange(len(y))
    problem = problem._replace(design=problem.design.rows(rows), y=y, weight=problem.weight[rows])
    return problem, PredictorStart(penalty, np.zeros(size), np.ones(len(penalty.diagonals)), held)


def mean_and_error(draws, batches=50):
    """The mean over the first axis, and its standard error by batch means."""
    means = draws.reshape(batches, -1, draws.shape[-1]).mean(1)
    return means.mean(0), means.std(0, ddof=1) / batches**0.5


@pytest.mark.slow
def test_the_sampler_keeps_the_joint_distribution():
    """Geweke's test: with y drawn afresh before each sweep, the draws must follow the prior.

    One row has no weight. The scale holds a cluster and a region at 0.
    """
    rng, shape, rates, rows = np.random.default_rng(0), 5.0, (1.0, 0.2), 8
    model = [
        terms.tensor(*rng.uniform(size=(2, rows)), k=3, degree=1, order=1),
        terms.mrf(np.arange(rows) % 3, [(0, 1), (1, 2)]),
        terms.random(np.arange(rows) % 4),
    ]
    problem, start = unpadded(model, rng.normal(size=rows), np.arange(rows) > 0)
    size = len(start.theta)
    location = start._replace(theta=0.3 * np.cos(np.arange(size)))
    log_scale = start._replace(aliased=np.isin(np.arange(size), [size - 1, size - 5]))
    priors = tuple(VariancePrior(np.array(shape), np.array(rate)) for rate in rates)
    prepared = chains.prepare(problem, (location, log_scale), priors, np.int32(200))

    def sweep(state, key):
        label_key, noise_key, key = jax.random.split(key, 3)
        law, (beta, gamma) = state.mixture, (own.theta for own in state.predictors)
        label = jax.random.categorical(label_key, law.log_weights, shape=(rows,))
        errors = law.means[label] + law.deviations[label] * jax.random.normal(noise_key, (rows,))
        y = problem.design.times(beta) + jnp.exp(problem.design.times(gamma)) * errors
        state = sampler.step(key, problem._replace(y=y.at[0].set(99)), posterior, state)

        law, centred = state.mixture, []
        for own, rate, free in zip(state.predictors, rates, (size - 1, size - 3), strict=True):
            logs = jnp.log(own.variances / rate) + special.digamma(shape)
            energy = own.theta @ start.penalty.times(1 / own.variances, own.theta)
            centred += [logs, logs**2 - special.polygamma(1, shape), energy[None] / free - 1]
        logs = jnp.log(law.deviations**2 / VARIANCE_RATE) + special.digamma(VARIANCE_SHAPE)
        scores, weights = law.means / law.deviations * MEAN_PRECISION**0.5, jnp.exp(law.log_weights)
        own = jnp.stack([logs, scores, scores**2 - 1])
        squares = weights @ weights - (CONCENTRATION + 1) / (COMPONENTS * CONCENTRATION + 1)
        centred += [own.mean(1), own @ weights, squares[None]]
        return state, (jnp.concatenate(centred), state.acceptance)

    with jax.enable_x64(True):
        problem, (posterior, state) = jax.tree.map(jnp.asarray, (problem, prepared))
        keys = jax.random.split(jax.random.key(0), 26_000)
        last, (draws, acceptance) = jax.device_get(jax.lax.scan(sweep, state, keys))
    mean, error = mean_and_error(draws[1000:])
    assert (abs(mean) < 4 * error).all() and (error < 0.05).all()
    assert acceptance[:, 0].mean() > 0.5 and (acceptance[:, 1] == 1).all()
    assert not last.predictors[1].theta[log_scale.aliased].any()


X = np.array([-1.4, -1.0, -0.5, -0.1, 0.2, 0.6, 0.9, 1.3])
Y = np.array([-0.9, -0.4, -0.6, 0.1, -0.2, 0.5, 2.4, 0.3])
WEIGHTS = np.array([0.3, 1.6, 0.5, 2.4, 0.2, 1.3, 0.6, 1.1])
PRIOR = 4.0, 1.0


@pytest.fixture(scope="module")
def line():
    return unpadded([terms.linear(X)], Y, WEIGHTS)


def summaries(beta, gamma, variance, weights, means, deviations):
    cdfs = [(weights * special.ndtr((at - means) / deviations)).sum(-1) for at in (-0.5, 0.2, 1)]
    return np.stack([beta, gamma, beta**2, gamma**2, np.log(variance), *cdfs], -1)


@pytest.mark.slow
def test_weights_are_powers_of_the_likelihood(line):
    """The posterior of a line, against importance sampling from its prior."""
    (problem, start), rng, count = line, np.random.default_rng(0), 300_000
    variances = PRIOR[1] / rng.gamma(PRIOR[0], size=(2, count))
    beta, gamma = rng.normal(0, (variances / start.penalty.diagonals[0, 1]) ** 0.5)
    weights = rng.dirichlet(np.full(COMPONENTS, CONCENTRATION), count)
    deviations = (VARIANCE_RATE / rng.gamma(VARIANCE_SHAPE, size=weights.shape)) ** 0.5
    means = rng.normal(0, deviations / MEAN_PRECISION**0.5)
    likelihood = np.ones(count)
    for z, y, power in zip(problem.design.times(np.array([0.0, 1])), Y, WEIGHTS, strict=True):
        scale = np.exp(z * gamma)
        standard = (((y - z * beta) / scale)[:, None] - means) / deviations
        likelihood *= ((weights / deviations * np.exp(-(standard**2) / 2)).sum(1) / scale) ** power
    share = likelihood / likelihood.sum()
    values = summaries(beta, gamma, variances[1], weights, means, deviations)
    expected = share @ values
    own_error = (share**2 @ (values - expected) ** 2) ** 0.5

    draws = sample(jqr.Gibbs(4000, prior=PRIOR), problem, start, start)
    slopes = draws.location[..., 1], draws.log_scale[..., 1]
    found = summaries(*slopes, draws.log_scale_variances[..., 0], *draws[-3:])
    mean, error = mean_and_error(found.reshape(-1, len(expected)))
    error = np.hypot(error, own_error)
    assert (abs(mean - expected) < 4 * error).all() and (error < 0.015).all()


@pytest.mark.slow
def test_a_seed_reproduces_the_draws_and_the_warmup_is_dropped(line):
    problem, start = line

    def run(draws, seed, prior=PRIOR, unit=1.0):
        method = jqr.Gibbs(draws, 20, 3, seed=seed, prior=prior)
        return sample(method, problem, start, start, unit=unit)

    short, long = run(40, 3), run(90, jax.random.key(3))
    assert short.location.shape == (3, 40, 2) and short.means.dtype == np.float64
    for few, many in zip(short, long, strict=True):
        np.testing.assert_array_equal(few, many[:, :40])
    assert np.ptp(short.location[:, -1, 1]) > 0 and (short.means != run(40, 4).means).all()
    shrunk = run(40, 3, unit=100.0)
    assert shrunk.location_variances.mean() < 0.01 < shrunk.log_scale_variances.mean()


@pytest.mark.slow
def test_a_wild_value_and_a_held_term_leave_the_draws_finite(line):
    problem, start = line
    problem = problem._replace(y=np.where(np.arange(8) == 2, 1e9, Y))
    held = start._replace(theta=np.array([0.1, 0.5]), aliased=np.array([False, True]))
    draws = sample(jqr.Gibbs(200, prior=PRIOR), problem, start, held)
    assert all(np.isfinite(own).all() for own in draws) and abs(draws.location).max() < 5
    assert (draws.log_scale == [0.1, 0]).all() and (draws.log_scale_variances == 1).all()


def test_a_batch_in_float32_is_traced(line):
    problem, start = jax.tree.map(jnp.asarray, line)

    def run(y, seed):
        return sample(jqr.Gibbs(6, 2, 3, seed=seed), problem._replace(y=y), start, start)

    with jax.numpy_rank_promotion("raise"):
        draws = jax.eval_shape(jax.vmap(run), np.zeros((2, 8), np.float32), np.arange(2))
    assert {(own.shape[:3], own.dtype.name) for own in draws} == {((2, 3, 6), "float32")}


def test_gamma_variates_have_their_distribution():
    shapes = np.array([0.1, 1.0, 7.5, 1e6], np.float32)
    logs = jax.jit(log_gamma_variates)(jax.random.key(0), np.tile(shapes, (5000, 1)))
    for shape, own in zip(shapes, np.asarray(logs, float).T, strict=True):
        assert stats.kstest(own, stats.loggamma(float(shape)).cdf).pvalue > 1e-3


@pytest.mark.parametrize(("xp", "tolerance"), [(np, 1e-10), (jnp, 2e-4)])
def test_quantiles_agree_with_scipy(xp, tolerance):
    cases = [  # Weights, means and deviations.
        ([0.3, 0.7, 0], [-5, 5, 0], [0.05, 0.1, 9]),  # Two humps with a gap.
        ([0.6, 0.399, 1e-3], [0, 1, 1e6], [1, 0.2, 3e5]),  # A wild value.
        ([0.8, 0.17, 0.03], [0, 0.3, -2], [1, 8, 300]),  # Heavy tails.
        ([1 - 1e-8, 1e-30, 1e-8], [2, -50, 9], [0.5, 1, 0.01]),  # Empty components.
        ([0.17, 0.54, 0.29], [0.8, -2.1, 0.3], [0.18, 4.27, 0.82]),  # Newton cycles on these two.
        ([0.07, 0.79, 0.14], [0.4, 153.1, 7.3], [0.71, 84.44, 9.84]),
    ]
    parts, z = np.array(cases).swapaxes(0, 1), np.linspace(-6, 6, 25)

    def solved(weights, means, deviations, z):
        def excess(q):
            tail = special.ndtr(np.copysign(1, z) * (means - q) / deviations)
            return weights @ tail - special.ndtr(-abs(z))

        return optimize.brentq(excess, -1e8, 1e8, xtol=1e-13, maxiter=500)

    expected = [[solved(*one, at) for at in z] for one in np.array(cases)]
    found = mixture_quantiles(*(xp.asarray(part).reshape(2, 3, 3) for part in parts), z)
    assert isinstance(found, xp.ndarray) and found.shape == (2, 3, 25)
    np.testing.assert_allclose(found.reshape(6, 25), expected, rtol=tolerance, atol=tolerance)
