import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import table
from scipy import special

import jqr
from jqr import terms
from jqr.additive.gibbs import sampler
from jqr.additive.gibbs.draws import mixing
from jqr.additive.task import read_task
from jqr.core.losses import QUANTILE

DATA = table()


@pytest.mark.slow
def test_the_sampler_keeps_the_joint_distribution():
    """Geweke's test: with y drawn afresh before each sweep, the draws must follow the prior.

    Free coordinates have flat priors, and so wander; everything else has known moments.
    """
    rng, tau, shape, rate = np.random.default_rng(0), 0.3, 5.0, 4.0
    x1, x2 = rng.uniform(size=(2, 12))
    model = [
        terms.tensor(x1, x2, k=3, degree=1, order=1),
        terms.mrf(np.arange(12) % 3, [(0, 1), (1, 2)]),
        terms.random(np.arange(12) % 4),
    ]
    with jax.enable_x64(True):
        problem = read_task(
            QUANTILE, model, jnp.zeros(12), tau, None, None, np.tile([0.5, 1.5], 6)
        ).problem
        problem, size = jax.tree.map(jnp.asarray, problem), problem.design.shape.size
        start = sampler.GibbsState(jnp.cos(jnp.arange(size)), jnp.ones(()), jnp.ones(4))
        approximations = jnp.zeros(size, bool), jnp.full(size, 0.3), start
        prior = sampler.Posterior(tau, shape, rate, jnp.full(4, rate), *approximations)

        def sweep(state, key):
            noise_key, key = jax.random.split(key)
            up, down = jax.random.exponential(noise_key, (2, 12)) * state.scale / problem.weight
            y = problem.design.times(state.theta) + up / tau - down / (1 - tau)
            state = sampler.step(key, problem._replace(y=y), prior, state)
            energy = state.theta @ problem.penalty.times(1 / state.variances, state.theta)
            logs = jnp.log(jnp.append(state.variances, state.scale))
            return state, jnp.concatenate(
                [logs, (logs - np.log(rate) + special.digamma(shape)) ** 2, energy[None]]
            )

        draws = np.asarray(
            jax.lax.scan(sweep, start, jax.random.split(jax.random.key(0), 60_000))[1]
        )
    expected = (
        [np.log(rate) - special.digamma(shape)] * 5 + [special.polygamma(1, shape)] * 5 + [size - 1]
    )
    errors = draws.reshape(60, 1000, -1).mean(1).std(0) / 60**0.5
    assert (abs(draws.mean(0) - expected) < 4 * errors).all() and (errors[:10] < 0.01).all()


@pytest.fixture(scope="module")
def model():
    return jqr.fit("y ~ s(x) + u", DATA, [0.2, 0.5], method=jqr.Gibbs(seed=3))


def test_draws_have_their_axes_and_the_fit_is_their_mean(model):
    assert model.draws["s(x)"].shape == (2, 4, 1000, 24)
    names = ["(intercept)", "s(x)", "u"]
    np.testing.assert_allclose(
        np.concatenate([model.draws[n].mean((1, 2)) for n in names], 1),
        model.coefficients,
        atol=1e-10,
    )
    # The penalised fit borrows from other levels, which moves its outer one but not its median.
    penalised = jqr.fit("y ~ s(x) + u", DATA, [0.2, 0.5])
    np.testing.assert_allclose(model.fitted[1], penalised.fitted[1], atol=0.15)
    lower, upper = penalised.interval()
    assert ((lower < model.fitted) & (model.fitted < upper)).all()
    assert "R-hat" in model.summary() and model.draws.plot().lines
    assert model.draws.to_arviz().posterior["s(x)"].shape == (4, 1000, 2, 24)


def test_a_seed_reproduces_the_draws_in_any_units_and_short_chains_warn(model):
    moved = DATA | {"y": 1e4 * DATA["y"] + 7, "u": 100 * DATA["u"]}
    with pytest.warns(jqr.FitWarning, match="mixed poorly"):
        short = jqr.fit(
            "y ~ s(x) + u",
            moved,
            [0.2, 0.5],
            method=jqr.Gibbs(draws=8, warmup=0, seed=jax.random.key(3)),
        )
        plain = jqr.fit(
            "y ~ s(x) + u", DATA, [0.2, 0.5], method=jqr.Gibbs(draws=8, warmup=0, seed=3)
        )
    np.testing.assert_allclose(short.draws["u"] / 100, plain.draws["u"], rtol=1e-5)
    assert np.ptp(plain.draws["u"][0, :, -1]) > 0


def test_init_and_step_run_in_a_scan(model):
    chain = jqr.Gibbs().sampler([terms.pspline(DATA["x"]), terms.linear(DATA["u"])], DATA["y"], 0.5)

    def sweep(state, key):
        return chain.step(key, state), chain.coefficients(state)[-1]

    slopes = jax.lax.scan(
        sweep, chain.init(jax.random.key(0)), jax.random.split(jax.random.key(1), 2000)
    )[1]
    expected = model.draws["u"][1]
    np.testing.assert_allclose(
        [slopes.mean(), slopes.std()], [expected.mean(), expected.std()], atol=0.01
    )


@pytest.mark.slow
def test_bayesx_is_reproduced(shared):
    data, reference = shared("india.csv"), shared("bayesx_india.json")
    splines = reference["fits"][0]["terms"][:4]
    model = [terms.pspline(data[t["variable"]], knots=t["knots"]) for t in splines]
    model.append(terms.mrf(data.district, shared("india_neighbours.csv")))
    method = jqr.Gibbs(800, 150, 2, posterior="plain", prior=(reference["a"], reference["b"]))
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore", jqr.FitWarning
        )  # The tolerances follow the effective sizes.
        fit = jqr.additive_quantile(model, data.stunting, [0.05, 0.5], method=method)
    for level, expected in enumerate(reference["fits"]):
        draws = fit.details
        pairs = [
            (draws["mrf"][level], expected["terms"][4]),
            (draws["(scale)"][level], expected["scale"]),
        ]
        pairs += [
            (draws["(variances)"][level][..., [j]], t["variance"])
            for j, t in enumerate(expected["terms"])
        ]
        for ours, theirs in pairs:
            error = np.array(theirs["sd"]) * np.sqrt(
                1 / np.array(theirs["ess"]) + 1 / mixing(ours)[1]
            )
            distance = (ours.mean((0, 1)) - theirs["mean"]) / error
            assert abs(distance).max() < 5 and np.mean(distance**2) < (
                1.5 if distance.size > 1 else 12
            )
        known = expected["predictor_first_200"]
        deviation = (fit.interval()[1] - fit.predict())[level, :200] / 1.96
        np.testing.assert_allclose(np.median(deviation / known["sd"]), 1, atol=0.07)
        assert np.mean(((fit.fitted[level, :200] - known["mean"]) / known["sd"]) ** 2) < 0.03
