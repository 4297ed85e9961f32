import jax
import jax.numpy as jnp
import numpy as np
import pytest
from independent import pinball
from models import bsplines, roughness, table
from scipy import linalg, optimize

import jqr
from jqr import terms
from jqr.additive.boosting import driver
from jqr.additive.ranks import row_ranks
from jqr.additive.task import read_task
from jqr.core.losses import QUANTILE

DATA = table()


def test_steps_match_dense_boosting():
    def hat(x):
        basis = bsplines(x, 24)

        def at(power):
            return basis @ np.linalg.solve(basis.T @ basis + 10**power * roughness(24), basis.T)

        return at(
            optimize.brentq(lambda p: np.trace(2 * at(p) - at(p) @ at(p)) - 4, -3, 8, xtol=1e-13)
        )

    hats, y, chosen = [hat(DATA["x"]), hat(DATA["u"])], DATA["y"], []
    fitted = np.full(300, np.quantile(y, 0.8, method="inverted_cdf") - 0.01)
    method = jqr.Boosting(60, scaled=False, offset=fitted[0])
    for _ in range(60):
        gradient = 0.8 - (y < fitted)
        chosen.append(np.argmin([np.sum((gradient - h @ gradient) ** 2) for h in hats]))
        fitted = fitted + 0.1 * hats[chosen[-1]] @ gradient
    splines = [terms.pspline(DATA[name]) for name in "xu"]
    fit = jqr.additive_quantile(splines, y, 0.8, method=method)
    np.testing.assert_array_equal(fit.details.selected, chosen)
    np.testing.assert_allclose(fit.fitted, fitted, atol=1e-8)
    np.testing.assert_allclose(fit.details.risk[-1], pinball(y - fitted, 0.8).mean())
    stepper = method.stepper(splines, y, 0.8)
    end = jax.lax.fori_loop(0, 60, lambda _, state: stepper.step(state), stepper.init())
    np.testing.assert_allclose(stepper.coefficients(end), fit.coefficients, atol=0.01)


@pytest.mark.slow
def test_mboost_is_reproduced(shared):
    data, reference = shared("india.csv"), shared("mboost_india.json")
    model = [terms.pspline(data[learner["variable"]]) for learner in reference["learners"][:4]]
    model.append(terms.mrf(data.district, shared("india_neighbours.csv")))
    lambdas = [learner["lambda"] for learner in reference["learners"]]
    for expected in reference["fits"]:
        function = (
            jqr.additive_quantile if expected["family"] == "QuantReg" else jqr.additive_expectile
        )
        method = jqr.Boosting(1000, offset=expected["offset"], scaled=False)
        fit = function(model, data.stunting, expected["tau"], lambdas=lambdas, method=method)
        np.testing.assert_array_equal(fit.details.selected[:50], expected["selected_first_50"])
        np.testing.assert_allclose(
            fit.fitted[:200], expected["fitted_after_1000"], atol=1e-9, rtol=0
        )
        np.testing.assert_allclose(
            fit.details.at_step(50).fitted[:200], expected["fitted_after_50"], atol=1e-9, rtol=0
        )


@pytest.mark.parametrize("unit", [1, 0.01])
@pytest.mark.slow
def test_the_defaults_give_a_true_fifth_centile(shared, unit):
    boys = shared("dutchboys.csv")
    fit = jqr.additive_quantile(
        [terms.pspline(boys.age)], unit * boys.hgt, 0.05, method=jqr.Boosting()
    )
    assert 0.04 < np.mean(unit * boys.hgt < fit.fitted) < 0.06


@pytest.mark.parametrize("loss", ["quantile", "expectile"])
@pytest.mark.slow
def test_cross_validation_with_every_kind_of_term(loss):
    formula = "y ~ s(x) + u + mrf(region) + re(cluster)"
    options = {"loss": loss, "neighbours": {"region": [(a, a + 1) for a in range(11)]}}
    model = jqr.fit(formula, DATA, [0.2, 0.7], method=jqr.Boosting(), **options)
    np.testing.assert_array_equal(np.nanargmin(model.path.held_out, 1), model.path.steps)
    assert (model.score() < 0.6 * model.at_step(0).score()).all()
    np.testing.assert_allclose(model.score(), model.path.risk[[0, 1], model.path.steps], rtol=0.02)
    shares = model.path.importance()
    np.testing.assert_allclose(sum(shares.values()), 1)
    assert (shares["s(x)"] > 0.2).all() and "s(x), nonlinear" in model.path.learners
    lower, upper = model.interval()
    assert (
        0.3 < np.mean(upper - lower) < 2
        and model.path.plot().lines
        and "importance" in model.summary()
    )
    moved = {name: values[::-1] for name, values in (DATA | {"y": 1e3 * DATA["y"]}).items()}
    again = jqr.fit(formula, moved, [0.2, 0.7], method=jqr.Boosting(), **options)
    np.testing.assert_allclose(again.fitted[:, ::-1] / 1e3, model.fitted, atol=1e-6)
    grouped = jqr.fit(formula, DATA, [0.2, 0.7], method=jqr.Boosting(groups="cluster"), **options)
    assert (np.nanmin(grouped.path.held_out, 1) > 1.05 * np.nanmin(model.path.held_out, 1)).all()


@pytest.mark.slow
def test_stability_selection_finds_the_real_terms_within_its_bound():
    false = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        X = rng.uniform(-1, 1, (50, 500))
        y = (
            X[0]
            - X[1]
            + np.sin(3 * X[2])
            + 2 * X[3] ** 2
            + np.exp(X[4])
            + 0.7 * rng.normal(size=500)
        )
        model = [terms.pspline(x, k=8) for x in X]
        found = jqr.additive_quantile(model, y, 0.5, method=jqr.Boosting(10)).details.stability()
        selected = np.array(list(found.selected.values()))
        assert selected[:5].all() and found.bound <= 1
        false.append(selected[5:].sum())
    assert np.mean(false) <= found.bound


def test_tied_rows_are_ranked_by_their_covariates_and_then_their_weight():
    y, x, weights = (
        DATA["y"].round(),
        DATA["x"].round(1),
        np.random.default_rng(0).uniform(size=300),
    )
    expected = np.argsort(np.lexsort((weights, DATA["region"], x, y)))

    def ranks(x, region, y, weights):
        model = [terms.pspline(x, cyclic=7), terms.random(region, levels=11)]
        task = read_task(QUANTILE, model, y, 0.5, weights=weights)
        return row_ranks(task.structure, task.problem)[:300]

    np.testing.assert_array_equal(ranks(x, DATA["region"], y, weights), expected)
    moved = (values[::-1] for values in (3 * x + 1, DATA["region"], 1e3 * y - 5, 7 * weights))
    np.testing.assert_array_equal(ranks(*moved)[::-1], expected)
    np.testing.assert_array_equal(ranks(x, DATA["region"], jnp.asarray(y), weights), expected)


class Rotated(jqr.Term):
    """A cyclic spline with other eigenvectors, as another linear algebra library might choose."""

    spline: jqr.Term
    angle: float = jax.tree.static()

    def settled(self, weight):
        spline = self.spline.settled(weight)
        return Rotated(spline.variables, self.name, spline, self.angle)

    def rows(self):
        return self.spline.rows()

    def basis(self, rows, weight):
        basis, cos, sin = self.spline.basis(rows, weight), np.cos(self.angle), np.sin(self.angle)
        rotation = linalg.block_diag(*[[[cos, sin], [-sin, cos]]] * 11, np.sign(cos))
        np.testing.assert_allclose(basis.diagonals @ rotation**2, basis.diagonals)
        return basis._replace(transform=basis.transform @ rotation)


@pytest.mark.parametrize(("scaled", "tolerance"), [(False, 1e-8), (True, 1e-6)])
def test_cross_validation_does_not_depend_on_the_eigenvectors_of_a_penalty(scaled, tolerance):
    """The rows' scales come from a search for lambdas, whose tolerance then limits the match."""
    spline = terms.pspline(DATA["x"], cyclic=1)
    first, second = (
        jqr.additive_quantile(
            Rotated(spline.variables, "s", spline, angle),
            DATA["y"].round(1),
            0.7,
            method=jqr.Boosting(scaled=scaled),
        )
        for angle in (0.0, 2.0)
    )
    assert first.details.steps == second.details.steps > 10
    np.testing.assert_allclose(first.details.held_out, second.details.held_out, rtol=10 * tolerance)
    np.testing.assert_allclose(first.fitted, second.fitted, atol=tolerance)


@pytest.mark.slow
def test_stages_of_any_length_give_the_same_fit(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.random(200)
    y = np.sin(25 * x) + rng.normal(0, 0.1, 200)

    def record():
        terms, method = [jqr.terms.pspline(x, k=24)], jqr.Boosting(scaled=False)
        return jqr.additive_expectile(terms, y, [0.5, 0.9], method=method).solution.details

    whole = record()
    assert (whole.df > 4).all()  # So the search began again, in the middle of a stage.
    np.testing.assert_array_equal(np.nanargmin(whole.held_out, 1), whole.steps)
    monkeypatch.setattr(driver, "_STAGE_NUMBERS", 5_000_000)
    for staged, expected in zip(record(), whole, strict=True):
        np.testing.assert_array_equal(staged, expected)
