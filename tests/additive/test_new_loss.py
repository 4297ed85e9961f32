"""A new loss is one class and one entry in a table."""

import numpy as np
import pytest
from models import bsplines, roughness, table
from scipy import optimize

import jqr
from jqr.core.losses import LOSSES, Loss, asymmetry

DATA = table()


class Quartic(Loss):
    name, symbol, power = "quartic", "p", 4

    def value(self, r, tau, width=None):
        return asymmetry(r, tau) * r**4

    def score(self, r, tau, width=None):
        return 4 * asymmetry(r, tau) * r**3

    def curvature(self, r, tau, width=None):
        return 12 * asymmetry(r, tau) * r**2


@pytest.fixture(autouse=True)
def quartic(monkeypatch):
    monkeypatch.setitem(LOSSES, "quartic", Quartic())


@pytest.mark.parametrize("unit", [1, 100])
def test_a_new_loss_is_minimised(unit):
    design, penalty = bsplines(DATA["x"], 8), 3 * roughness(8)

    def objective(g):
        r = DATA["y"] - design @ g
        return np.where(r < 0, 0.2, 0.8) @ r**4 + g @ penalty @ g

    expected = optimize.minimize(objective, np.zeros(8), jac="cs").x
    data, method = DATA | {"y": unit * DATA["y"]}, jqr.Penalized(lambdas=3 * unit**2)
    model = jqr.fit("y ~ s(x, k=8)", data, 0.8, loss="quartic", method=method)
    np.testing.assert_allclose(model.fitted / unit, design @ expected, atol=1e-5)
    assert model.converged and "quartic" in model.summary()


def test_a_new_loss_has_automatic_fits_and_intervals():
    model = jqr.fit("y ~ s(x, k=8)", DATA, 0.8, loss="quartic")
    lower, upper = model.interval()
    assert (lower < model.fitted).all() and (upper - lower < 2).all()
    assert np.corrcoef(model.fitted, np.sin(6 * DATA["x"]))[0, 1] > 0.9
