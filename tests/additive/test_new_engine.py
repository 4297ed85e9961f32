"""A new engine is one class with one method."""

import jax
import numpy as np
import pytest

import jqr
from jqr.additive.engine import Solution
from jqr.additive.engines import ENGINES

DATA = {"x": np.arange(5.0), "y": np.array([1.0, 3, 99, 7, 9])}
LINE = [jqr.terms.linear(DATA["x"])]


class Constant(jqr.Engine):
    """The mean of y, times a factor."""

    def __init__(self, factor):
        self.factor = factor

    def solve(self, task):
        _, _, y, weight = task.problem
        intercept = np.eye(task.structure.shape.size)[[0] * len(task.tau)]
        return Solution.of(task, intercept * (self.factor * (weight @ y) / weight.sum()))


def test_an_engine_needs_only_solve():
    model = jqr.fit("y ~ x", DATA, [0.2, 0.5], method=Constant(1))
    np.testing.assert_allclose(model.predict({"x": [7]}), [[23.8], [23.8]])
    assert model.fit.details is None and model.certificate is None and "Constant" in repr(model)
    with pytest.raises(ValueError, match="Constant gives no intervals"):
        model.interval()
    with pytest.raises(AttributeError, match=r"jqr\.Gibbs"):
        _ = model.draws


def test_the_fit_of_a_plain_engine_passes_through_jit():
    fit = jax.jit(lambda y: jqr.additive_quantile(LINE, y, 0.5, method=Constant(2)))(DATA["y"])
    np.testing.assert_allclose(fit.fitted, 47.6, rtol=1e-6)
    assert fit.method.factor == 2


def test_fits_that_failed_are_counted():
    with pytest.warns(jqr.FitWarning, match="2 of 2 fits did not converge"):
        jqr.additive_quantile(LINE, DATA["y"], [0.2, 0.5], method=Constant(np.nan))


def test_the_table_has_every_engine_by_name():
    assert {"penalized": jqr.Penalized, "gibbs": jqr.Gibbs, "boosting": jqr.Boosting} == ENGINES
