"""Split conformal calibration keeps its promise whatever the model's faults."""

import numpy as np
import pytest
from responses import fitted, sample

import jqr
from jqr.core.conformal import conformal_score

TAU = np.array([0.1, 0.9])


def test_the_scores_are_the_order_statistics_of_the_theorem():
    scores = np.r_[np.arange(1.0, 20), np.nan]
    found = conformal_score(scores, np.array([0.04, 0.05, 0.12, 0.5, 0.88, 0.95, 0.96]))
    np.testing.assert_array_equal(found, [-np.inf, 1, 2, 10, 18, 19, np.inf])


def wrong_model(kind):
    """A way to calibrate, and to get the band of, a model fitted to data of another kind."""
    if kind == "distribution":
        return fitted("normal"), lambda dist, new: dist.quantile(TAU, new)
    return jqr.fit("y ~ s(x)", sample("normal"), TAU), jqr.Model.predict


@pytest.mark.parametrize("kind", ["distribution", "levels"])
def test_each_row_left_out_in_turn_is_covered_as_promised(kind):
    (model, band), rows = wrong_model(kind), sample("heavy tails", 1, rows=30)
    misses = np.zeros(2)
    for own in np.eye(30, dtype=bool):
        held_out, new = (
            {key: values[kept] for key, values in rows.items()} for kept in (~own, own)
        )
        lower, upper = band(model.calibrated(held_out), new)[:, 0]
        misses += [new["y"][0] < lower, new["y"][0] > upper]
    assert misses.tolist() == [3, 3]


@pytest.mark.parametrize("kind", ["distribution", "levels"])
def test_too_few_rows_give_an_infinite_band_which_is_saved(kind, tmp_path):
    model, band = wrong_model(kind)
    for rows, is_finite in (8, False), (9, True):
        calibrated = model.calibrated(sample("normal", 1, rows))
        calibrated.save(tmp_path / "model.jqr")
        found = band(jqr.load(tmp_path / "model.jqr"), {"x": [0.5]})
        np.testing.assert_allclose(found, band(calibrated, {"x": [0.5]}))
        assert found[0] < found[1] and (np.isfinite(found) == is_finite).all()


def test_an_expectile_model_is_refused():
    model = jqr.fit("y ~ s(x)", sample("normal"), 0.9, loss="expectile")
    with pytest.raises(ValueError, match="expectile"):
        model.calibrated(sample("normal", 1))
