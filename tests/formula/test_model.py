import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from models import RING, table

import jqr

DATA = pd.DataFrame(table())
DATA["g"], DATA["h"] = np.array(["b", "$a^$", "c"])[DATA.cluster % 3], DATA.region > 4
DATA["day"] = np.datetime64("2020-01-01") + np.arange(300).astype("m8[D]")
FORMULA = "y ~ s(x, k=8) + g + u + s(day, k=5, by=h) + te(x, u, k=4) + mrf(region) + re(cluster)"


def fit(formula, data=DATA, **options):
    return jqr.fit(
        formula, data, [0.2, 0.8], loss="expectile", neighbours={"region": RING}, **options
    )


@pytest.fixture(scope="module")
def model():
    return fit(FORMULA)


def test_every_kind_of_table_gives_one_fit_and_its_predictions(model):
    columns = {name: DATA[name].to_numpy() for name in DATA}
    columns["day"] = columns["day"].astype("M8[D]")
    for data in columns, pl.DataFrame(columns), DATA.astype({"region": str, "cluster": float}):
        np.testing.assert_array_equal(fit(FORMULA, data).fitted, model.fitted)
        np.testing.assert_allclose(model.predict(data, rearrange=False), model.fitted, atol=1e-12)
    for rows in (DATA.index == 7), (DATA.g == "c").to_numpy():
        new = DATA[rows].drop(columns="y").assign(extra="text")
        np.testing.assert_allclose(model.predict(new), model.predict()[:, rows], atol=1e-12)
        np.testing.assert_allclose(model.interval(new), np.array(model.interval())[..., rows])
    np.testing.assert_allclose(model.score(DATA), model.score())


def test_unseen_labels(model):
    for column in "g", "region":
        with pytest.raises(ValueError, match=f"{column}.* holds 'mars'"):
            model.predict(DATA[:1].assign(**{column: "mars"}))
    own = model.effects().query("term == 're(cluster)' and level == '0'").effect
    other = model.effects().query("term == 're(cluster)' and level == '1'").effect
    zero, one, unseen = (
        model.predict(DATA[:1].assign(cluster=c), rearrange=False) for c in (0, 1, "new")
    )
    np.testing.assert_allclose((zero - one)[:, 0], own.to_numpy() - other.to_numpy())
    np.testing.assert_allclose(unseen, model.predict(DATA[:1], rearrange=False, marginal=True))


def test_missing_values_are_dropped_once_and_rows_stay_aligned():
    holed = DATA.astype({"x": "Float64"})
    holed.loc[0, "y"], holed.loc[1, "x"], holed.loc[2, "g"] = np.nan, pd.NA, None
    with pytest.warns(jqr.FitWarning, match="Dropped 3 rows") as caught:
        found = fit("y ~ x + g", holed)
    assert len(caught) == 1 and np.flatnonzero(np.isnan(found.fitted[0])).tolist() == [1, 2]
    np.testing.assert_allclose(found.fitted[:, 3:], fit("y ~ x + g", DATA[3:]).fitted)


@pytest.mark.parametrize(
    ("formula", "columns"),
    [
        ("y ~ 1", []),
        ("y ~ x + I(2 * x) + I(0 * x + 3)", [DATA.x]),
        ("y ~ log(x) * h + I(u^2)", [np.log(DATA.x), DATA.h, np.log(DATA.x) * DATA.h, DATA.u**2]),
        ("y ~ g * h", [(DATA.g == g) & (DATA.h == h) for g in set(DATA.g) for h in (0, 1)]),
        ("y ~ x:factor(h)", [DATA.x * DATA.h, DATA.x]),
    ],
)
def test_parametric_terms_are_least_squares(formula, columns):
    design = np.column_stack([np.ones(300), *columns])
    model = jqr.fit(formula, DATA, loss="expectile")
    np.testing.assert_allclose(
        model.predict(DATA), design @ np.linalg.lstsq(design, DATA.y)[0], atol=1e-9
    )
    np.testing.assert_allclose(model.edf.sum() + 1, np.linalg.matrix_rank(design))


@pytest.mark.parametrize("loss", ["quantile", "expectile"])
@pytest.mark.parametrize(
    "data",
    [
        DATA[:15],
        DATA.assign(x=DATA.cluster % 3),
        DATA.assign(x=DATA.x * (DATA.u > 1.5)),
        DATA.assign(x=1),
    ],
)
def test_thin_data_fit(data, loss):
    model = jqr.fit("y ~ x + s(x)", data, [0.1, 0.9], loss=loss)
    assert model.converged.all() and (abs(model.fitted) < 1.5 * abs(data.y).max()).all()
    np.testing.assert_allclose(
        model.fitted, jqr.fit("y ~ s(x)", data, [0.1, 0.9], loss=loss).fitted, atol=1e-4
    )


def test_effects_sum_to_the_fit():
    model = fit("y ~ s(x) + mrf(region)")
    curve, field = (
        model.effects().query(f"term == '{name}' and tau == 0.2") for name in model.terms
    )
    expected = model.coefficients[0, 0] + curve.effect + field.effect.iloc[3]
    np.testing.assert_allclose(
        model.predict({"x": curve.x, "region": [3] * 100}, rearrange=False)[0], expected
    )
    assert (curve.lower < curve.effect).all() and (field.upper - field.effect).between(0.1, 1).all()


def test_check_finds_a_missing_curve():
    straight, bent = (
        jqr.fit(formula, DATA, 0.3).check("x", bins=5) for formula in ("y ~ x", "y ~ s(x)")
    )
    assert (
        straight.rows.tolist() == [60] * 5 and abs(straight.z).max() > 3.5 > 2 > abs(bent.z).max()
    )
    assert jqr.fit("y ~ x", DATA, 0.3).check("g", DATA).bin.tolist() == ["$a^$", "b", "c"]


def test_summary_and_plots(model):
    assert all(word in model.summary() for word in [*model.terms, "g c", "300 rows"])
    squares = {r: np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) + np.array([r, 0]) for r in range(12)}
    figure = model.plot(polygons=squares)
    figure.canvas.draw()  # A label read as mathematics would fail here.
    assert sum(bool(ax.get_title()) for ax in figure.axes) == 9
    assert len(model.plot("mrf(region)", Figure().add_subplot(), polygons=squares).child_axes) == 2
    ax = Figure().add_subplot()
    assert model.plot("s(x)", ax) is ax and len(ax.collections) == 2


def test_a_stray_word_among_numbers_is_an_error():
    with pytest.raises(
        ValueError, match=r"column 'x', row 5: 'unknown' is not a number.*factor\(x\)"
    ):
        fit("y ~ x", DATA.assign(x=DATA.x.astype(object).mask(DATA.index == 5, "unknown")))


def test_percentages_are_no_factor():
    with pytest.raises(ValueError, match="is not a number"):
        fit("y ~ x", DATA.assign(x=DATA.x.map("{:.1%}".format)))


def test_an_offset_loses_no_term():
    expected = fit("y ~ h * x").fitted
    np.testing.assert_allclose(
        fit("y ~ h * x", DATA.assign(x=2_460_000 + DATA.x)).fitted, expected, atol=1e-6
    )
    dated = fit("y ~ h * day")
    np.testing.assert_allclose(
        dated.predict(DATA), fit("y ~ h * day", DATA.assign(day=DATA.index)).predict()
    )
    with pytest.raises(ValueError, match=r"I\(x\^3\) is too nearly"):
        fit("y ~ x + I(x^2) + I(x^3)", DATA.assign(x=2010 + 12 * DATA.x))


def test_a_column_of_dates_stays_one():
    with pytest.raises(ValueError, match="day must hold dates"):
        fit("y ~ h:day").predict(DATA.assign(day=DATA.index))


def test_labels_match_in_another_spelling():
    model = fit("y ~ re(cluster)", DATA.assign(cluster=DATA.cluster.map("{:02}".format)))
    np.testing.assert_allclose(model.predict(DATA), model.predict())


def test_a_level_of_one_row_has_a_wide_interval():
    lower, upper = fit("y ~ g", DATA.assign(g=DATA.g.mask(DATA.index == 0, "alone"))).interval()
    assert ((upper - lower)[:, 0] > 3 * (upper - lower)[:, 1]).all()


def test_ties_do_not_depend_on_the_order_of_rows():
    data = pd.DataFrame({"g": list("aaaabbbb"), "y": [1, 2, 3, 4, 10, 20, 30, 40]})
    found = [jqr.fit("y ~ g", data.sample(frac=1, random_state=k)).coefficients for k in range(4)]
    np.testing.assert_allclose(found, [found[0]] * 4, atol=1e-5)


def test_no_rows_and_many_rows_are_predicted(model):
    assert model.predict(DATA[:0]).shape == model.interval(DATA[:0])[0].shape == (2, 0)
    rows = np.arange(20_000) % 300
    np.testing.assert_allclose(model.predict(DATA.iloc[rows]), model.predict()[:, rows], atol=1e-12)


def test_levels_that_never_met_in_the_fit_warn():
    unseen = (DATA.g == "c") & DATA.h
    model = fit("y ~ g * h", weights=1.0 * ~unseen)
    model.predict(DATA[~unseen])
    with pytest.warns(jqr.FitWarning, match=f"g:h that are in {unseen.sum()} rows"):
        model.predict(DATA)


def test_a_design_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("jqr.additive.assembly.MAX_ENTRIES", 1499)
    with pytest.raises(ValueError, match="1,500 entries"):
        fit("y ~ s(x) + u")
