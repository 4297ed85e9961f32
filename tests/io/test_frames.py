"""Frames: their types, indexes and labels, and a row of totals."""

import subprocess
import sys
from datetime import timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jqr
from jqr.additive.task import read_task
from jqr.core.losses import QUANTILE
from jqr.formula import builders
from jqr.formula.columns import CovariateReader
from jqr.formula.parsing import parse
from jqr.io.sheet import as_sheet
from jqr.local.sample import read_sample
from jqr.terms import Labels

each_library = pytest.mark.parametrize("table", [dict, pd.DataFrame, pl.DataFrame, pa.table])


def variable(formula, data):
    (term,) = builders.build(parse(formula), CovariateReader(as_sheet(data)), {})
    return term.variables[0]


@each_library
def test_text_is_labels_unless_a_number_is_needed(table):
    data = table({"code": ["01", "02", "12", None], "plain": ["1", "2", "2.5", "1"]})
    assert variable("y ~ code", data).labels == ("01", "02", 12)
    assert variable("y ~ plain", data).labels == (1, 2, 2.5)
    np.testing.assert_allclose(variable("y ~ I(plain)", data).as_given().ravel(), [1, 2, 2.5, 1])


@each_library
def test_durations_and_decimals_are_numbers(table):
    spans = [timedelta(hours=6), None, timedelta(days=2)]
    sheet = as_sheet(table({"t": spans, "d": [Decimal("0.25"), None, Decimal(2)]}))
    for name in "td":
        assert not sheet.holds_labels(name)
        np.testing.assert_array_equal(sheet.numbers(name, dates=True), [0.25, np.nan, 2])


@pytest.mark.parametrize("unit", ["ns", "s", "h"])
def test_durations_are_days_in_fits_on_arrays(unit):
    spans = np.array([6, 12, 48], "m8[h]").astype(f"m8[{unit}]")
    np.testing.assert_allclose(jqr.terms.pspline(spans).variables[0].as_given(), [0.25, 0.5, 2])
    sample = read_sample(spans, [1, 2, 3], None)
    assert sample.read_bandwidths("h", timedelta(hours=12)) * sample.x_scale.unit == 0.5
    with pytest.raises(ValueError, match="plain numbers"):
        jqr.local_quantile([1, 2, 3], [1, 2, 3], 0.5, spans[0])


@pytest.mark.parametrize("zone", [None, "Asia/Kolkata"])
def test_a_categorical_of_dates(zone):
    days = pd.to_datetime(["2024-03-01", "2024-01-01", "2024-03-01"]).tz_localize(zone)
    column = pd.Categorical(days, days[:2])
    for data in {"day": column}, pd.DataFrame({"day": column}):
        assert variable("y ~ day", data).codes.tolist() == [0, 1, 0]
        assert variable("y ~ s(day)", data).dated


def test_a_repeated_name_matters_only_if_it_is_used():
    sheet = as_sheet(pd.DataFrame([[1, 2, 3]], columns=["x", "note", "note"]))
    assert sheet.numbers("x") == 1
    with pytest.raises(ValueError, match="2 columns called 'note'"):
        sheet.numbers("note")


@pytest.mark.parametrize("dtype", [object, "category"])
def test_forms_and_stray_spaces_make_one_label(dtype):
    forms = [
        "caf\u00e9 au",
        "cafe\u0301 au",
        " caf\u00e9  au ",
        "caf\u00e9\u00a0au\u200b",
        "m\u00b2",
    ]
    found = variable("y ~ g", pd.DataFrame({"g": forms}, dtype=dtype))
    assert found.labels == (forms[0], forms[-1]) and found.codes.tolist() == [0, 0, 0, 0, 1]


def test_a_saved_model_keeps_the_labels_that_it_told_apart():
    levels = ["caf\u00e9", "cafe\u0301", "a  b"]
    saved = {"name": "g", "codes": np.arange(3), "levels": levels, "closed": True}
    assert Labels.from_document(saved, 3).at([*levels, "a b"]).codes.tolist() == [0, 1, 2, 2]


def test_labels_that_differ_in_case_are_named():
    with pytest.warns(jqr.FitWarning, match="'North', 'north'"):
        assert len(Labels.read("g", ["North", "north", "South"]).labels) == 3
    with pytest.warns(jqr.FitWarning, match="'South', 'SOUTH'"):
        Labels.read("g", ["North", "South"], closed=False).at(["SOUTH"])


def test_a_series_is_matched_by_its_index():
    data = pd.DataFrame({"y": [1.0, 2, 3, 4], "w": [1.0, 2, 3, 6], "g": list("aabb")}, list("pqrs"))
    w, g, sheet = data.w[::-1], data.g[::-1], as_sheet(data[1:])
    assert sheet.weights(w).tolist() == [2, 3, 6] and list(sheet.labels(g)) == list("abb")
    task = read_task(QUANTILE, [], data.y, 0.5, weights=w, cluster=g)
    assert (3 * task.problem.weight[:4]).tolist() == [1, 2, 3, 6]
    assert task.cluster[:4].tolist() == [0, 0, 1, 1]
    assert (np.diff(read_sample(data.y, data.y.to_numpy(), w).weight) > 0).all()
    assert jqr.expectile(data.y, 0.5, weights=w) == pytest.approx(
        np.average(data.y, weights=data.w)
    )


@pytest.mark.parametrize(
    ("table", "index"),
    [
        (pd.DataFrame, [1, 2, 3]),
        (pd.DataFrame, [0, 1, 1]),
        (dict, [2, 0, 1]),
        (pl.DataFrame, [2, 0, 1]),
    ],
)
def test_a_series_that_does_not_fit_is_refused(table, index):
    data, series = table({"y": [1.0, 2, 3]}), pd.Series([1, 2, 2], index)
    for options in (
        {"weights": series},
        {"cluster": series},
        {"method": jqr.Boosting(groups=series)},
    ):
        with pytest.raises(ValueError, match=r"index.*to_numpy"):
            jqr.fit("y ~ 1", data, **options)


@each_library
def test_a_row_of_totals_is_not_fitted_but_is_predicted(table):
    x = np.arange(30.0)
    rate = [*(2 * x + 1), 1000.0]
    data = table({"g": [*"ab" * 15, "Celkem"], "x": [*x, 435], "n": [*(x + 7), 645], "y": rate})
    with pytest.warns(jqr.FitWarning, match=r"row 30 \('Celkem'\)") as caught:
        model = jqr.fit("y ~ x + g", data, loss="expectile")
    assert len(caught) == 1
    with pytest.warns(jqr.FitWarning, match="Celkem"):
        np.testing.assert_allclose(model.predict(data), [*rate[:-1], np.nan], atol=1e-9)
    with pytest.warns(jqr.FitWarning, match="Celkem"):
        assert model.score(data) < 1e-12


def test_a_total_is_found_wherever_a_sort_left_it():
    data = pd.DataFrame(np.random.default_rng(0).integers(100, 900, (12, 2)), list("abcdefuvwxyz"))
    data.loc["total"] = data.sum()
    with pytest.warns(jqr.FitWarning, match="'total'"):
        assert as_sheet(data.sort_index()).without_totals([]).totals == (6,)


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        ([101, 203, 355, 659, 411, 122, 307, 840, 1499], {3, 7, 8}),
        ([1499, 659, 101, 203, 355, 840, 411, 122, 307], {0, 1, 5}),
        ([101.5, 203, 355, 411, 1070.5, 267.6], {4}),
        ([1100, 2300, 3500, 4100, 1700, 12800], {5}),
    ],
    ids=["subtotals", "sums above their parts", "a mean below", "rounded to hundreds"],
)
def test_other_layouts_of_totals(y, expected):
    with pytest.warns(jqr.FitWarning, match="the total of the others"):
        assert set(as_sheet({"y": y}).without_totals([]).totals) == expected


def test_unused_columns_of_any_type_are_no_obstacle():
    data = pl.DataFrame({"y": [101, 203, 355, 659], "s": [{"a": 1, "b": 2}] * 4, "l": [[1]] * 4})
    with pytest.warns(jqr.FitWarning, match="row 3"):
        assert as_sheet(data).without_totals(["y"]).totals == (3,)


def test_coincidences_are_no_totals():
    rng = np.random.default_rng(0)
    cases = [[1, 2, 3], [0, 1, 2, 3], [0, 1, 0, 1], 2 ** np.arange(20), np.arange(-3, 5) * np.pi]
    cases += [[1, 2, 3] * 9, [0] * 9999 + [1, 1, 1, 90]]
    for rows in [5, 12, 50, 400] * 40:
        cases += [rng.poisson(0.7, rows), rng.integers(-5, 6, rows), rng.normal(size=rows).round(2)]
        cases.append(np.sort(rng.lognormal(0, 1.5, rows)).round(1))
    for y in cases:
        data = {"name": [f"shop {chr(0x4E00 + at)}" for at in range(len(y))], "y": y}
        assert as_sheet(data).without_totals([]).totals == ()
    assert as_sheet({"x": range(31), "y": [*range(100, 130), 3435]}).without_totals([]).totals == ()


@pytest.mark.slow
def test_a_dict_of_arrays_needs_no_reader_of_files():
    code = """
import sys
sys.modules["pyarrow"] = sys.modules["python_calamine"] = None
import jqr
data = {"g": ["01", "02", "01", "02", None], "x": [0, 1, 2, 4, None], "y": [1, 3, 5, 9, 2]}
print(jqr.fit("y ~ g + x", data, loss="expectile").predict({"g": "01", "x": 3}).round(6))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[7.]\n"


def test_a_gap_in_an_arrow_dictionary_is_missing():
    column = pa.array(["a", None, "b"]).dictionary_encode()
    for data in pa.table({"g": column}), pd.DataFrame({"g": pd.arrays.ArrowExtensionArray(column)}):
        assert as_sheet(data).labels("g").tolist() == ["a", None, "b"]


def test_integers_of_128_bits():
    types = {"id": pl.Int128, "ids": pl.List(pl.Int128)}
    data = {"y": [101, 203, 355, 659], "id": [1, 2, 2**100, None], "ids": [[1]] * 4}
    sheet = as_sheet(pl.DataFrame(data, schema_overrides=types))
    with pytest.warns(jqr.FitWarning, match="row 3"):
        assert sheet.without_totals(["y"]).labels("id")[2] == 2**100


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("cells", [[[1], [2, 3]], [{"a": 1}, {"a": 2}]])
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ factor(x)"])
def test_a_column_of_lists_is_refused(table, cells, formula):
    with pytest.raises(ValueError, match="'x' holds lists"):
        variable(formula, table({"x": cells}))
