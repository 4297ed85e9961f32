"""Files as agencies publish them, and the options for what a file cannot say."""

import bz2
import gzip
import lzma
from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jqr
from jqr.io import reading
from jqr.io.sheet import ReadOptions
from jqr.io.writing import write_table

ROWS = "1,3\n2,5.5\n4,-9\n"
EXPECTED = [[1, 2, 4], [3, 5.5, -9]]


@pytest.fixture
def read(tmp_path):
    def read(content, wanted=("x", "y"), name="in.csv", **options):
        path = tmp_path / name
        if callable(content):
            content(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return reading.read_sheet(path, wanted, ReadOptions(**options))

    return read


def assert_clean(sheet, expected=EXPECTED):
    np.testing.assert_array_equal([sheet.numbers("x"), sheet.numbers("y")], expected)


def column(read, cells, **options):
    return read("x;y\n" + "".join(f"{cell};1\n" for cell in cells.split("|")), **options)


@pytest.mark.parametrize(
    "text",
    [
        "# a remark, on the data\n" * 3000 + "x,y\n" + ROWS,
        '# x,y\n# The 5" gauge; "x" and y\n' + "# more\n" * 90 + "x,y\n" + ROWS,
        "A title, with x\nsep=,\n\nx,y\n" + ROWS,
        "# Made by savetxt\n# x,y\n" + ROWS,
        "x,y\n1,3\n# Second page\n\nx,y\n2,5.5\n  \n4,-9",
        "x,y\n---,---\n" + ROWS,
        "when              x    y\n2024-01-01 10:00  1    3\n2024-01-02 10:00  2  5.5\n"
        "2024-01-03 10:00  4   -9\n",
        "x,y\r1,3\r2,5.5\r4,-9\r",
        "#,x,y\n#1,1,3\n# 2,2,5.5\n#N/A,4,-9\n",
        '"Name\nof site",x,y\n"a\nSource: b",1,3\nb,2,5.5\n"c\n\nSource: d",4,-9\n',
        'note, "x", "y"\n"a, ""b""", 1, 3\nb, 2, "5.5"\n5" nail, 4, -9\n',
        'x, note, y\n1, "a, b", 3\n2, c, 5.5\n4, d, -9\n',
        "x,y\n1,3,\n2,5.5,\n4,-9,\n",
        f"x,note,y\n1,{'word ' * 400_000},3\n2,,5.5\n4,,-9\n",
        "    x     y\n    1     3\n    2   5.5\n    4    -9\n",
        "Table of x and y\r\n\r\nx  y\r\n-- ---\r\n1 3\r\n2\t5,5\r\n4  -9  \r\n",
        "# y against x\n#  x  y\n1 3\n# a gap\n2 5.5\n4 -9\n",
        'site x y\n"New York" 1 3\nb 2 5.5\nc 4 -9\n',
        "site       x  z    y\nNew York   1  7    3\nRome       2     5.5\nOslo       4  8   -9\n",
        "site name  x    y\na          1    3\nb          2  5.5\nc          4   -9\n",
        "   x    y\n0  1    3\n1  2  5.5\n2  4   -9\n",
        "# x year y\n  1 2020     3\n  2 2021   5.5\n4.0 2022    -9\n",
        "x    year y\n   1 2020     3\n   2 2021   5.5\n4.00 2022 -9.00\n",
        '"x" "y"\n"1" 1 3\n"2" 2 5.5\n"3" 4 -9\n',
        '"g"\t"x"\t"y"\r\n"1"\t"a b"\t1\t3\r\n"2"\tNA\t2\t5.5\r\n"3"\t"c"\t4\t-9\r\n',
        'g,x,y\n",",1,3\n"\na, b\n",2,5.5\n",c,",4,-9\n',
    ],
    ids=lambda text: text[:20],
)
def test_the_table_is_found(read, text):
    assert_clean(read(text))


@pytest.mark.parametrize(
    "text",
    [
        f"x,y\n{ROWS}\n__________\n1) Provisional.\nSource: the statistics office\n",
        f"x,y\n{ROWS}Source: the office, 2024\n",
        f'x,y\n{ROWS},\nQuelle,\n"Two\nlines",\nOf a, b, c, d and e\n',
        f"x,y\n{ROWS}* Estimated\n",
        "site,x,y\nNew York,1,3\nb,2,5.5\nc,4,-9\nSource: the office, 2024\n(a) Revised,,\n",
        "x y\n1 3\n2 5.5\n4 -9\n\nThe data are from 2020 on.\n1) Provisional\n",
    ],
)
def test_footnotes_are_left_out_and_named(read, text):
    with pytest.warns(jqr.FitWarning, match="for footnotes"):
        assert_clean(read(text))


def test_last_rows_with_gaps_are_no_footnotes(read):
    assert read("site,x,y\nRome,1,3\nb,2,5\nNew York,,\nKorea South,4,\n").length == 4
    assert read("site,x,y\nA: Farms,1,3\nB: Mines,2,5\nC: Mills,4,\n").length == 3
    assert read("site\na\n\nb\nRio de Janeiro\n", ["site"]).length == 3


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (ROWS, {}, "no column 'x'.*--names"),
        (ROWS, {"names": ("x", "y", "z")}, "each of the 3 --names"),
        (f"Größe\nx,y\n{ROWS}".encode("cp1252"), {}, "--encoding"),
        (f"x,y\n{ROWS}".encode("utf-16-le"), {}, "--encoding"),
        (f"x,y\n{ROWS}", {"encoding": "latin-99"}, "unknown encoding"),
        (f"x,y\n\n{ROWS}5,***\n", {}, r"row 6: '\*\*\*' is not a number.*--missing"),
        (f"x,y\n{ROWS}5,inf\n", {}, "'inf' is not a number"),
        (f"x,y\n{ROWS}tall,6\n", {}, "'tall' is not a number"),
        ('x,y,z\n1,2,"a\n3,4,b\n5,6,"c\n', {}, "quotes in '\"a"),
        ("x z y\n1 7 3\n20 5.5\n400 8 -9\n", {}, "row 3 has too many or too few"),
        (f"x,y\n{ROWS}", {"name": "in.csv.gz"}, "not what its name says"),
        (f"x,y\n{ROWS}", {"name": "in.xlsx"}, "cannot be read as a workbook"),
        (f"x,y\n{ROWS}", {"name": "in.parquet"}, "cannot be read as Parquet"),
        (f"x,y\n{ROWS}", {"sheet": "1"}, "--sheet is for workbooks"),
        (" \n,,\n", {}, "is empty"),
    ],
)
def test_the_error_names_the_cause(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        assert_clean(read(content, **options))


@pytest.mark.parametrize(
    "text",
    [
        ROWS,
        f"Report\n# of x, y\n{ROWS}",
        "Station 12 north\n 1 3\n 2 5.5\n 4 -9\n",
        "1;3\n2;5,5\n4;-9",
    ],
)
def test_names_for_a_file_with_no_header(read, text):
    assert_clean(read(text, names=("x", "y")))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_a_named_encoding(read, encoding):
    sheet = read("x,y\nGröße,1\n".encode(encoding), encoding=encoding.removesuffix("-sig"))
    assert sheet.labels("x").tolist() == ["Größe"]


def test_named_codes_are_missing_in_text_and_parquet(read):
    def save(path):
        pq.write_table(pa.table({"x": [1, -99, 4], "y": [-99, 2.5, 1], "g": ["*", "a", "b"]}), path)

    text = "x;y;g\n1;-99,00;*\n-99;2,5;a\n4;1;b\n"
    for content, name in (text, "in.csv"), (save, "in.parquet"):
        sheet = read(content, name=name, missing=("-99", "*"))
        assert_clean(sheet, [[1, np.nan, 4], [np.nan, 2.5, 1]])
        assert sheet.labels("g").tolist() == [None, "a", "b"]


@pytest.mark.parametrize(("suffix", "module"), [("GZ", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_text(read, suffix, module, monkeypatch):
    content = module.compress(f"x,y\n{ROWS}".encode())
    assert_clean(read(content, name=f"in.csv.{suffix}"))
    with pytest.raises(ValueError, match="damaged"):
        read(content[:-9], name=f"in.csv.{suffix}")
    monkeypatch.setattr(reading, "_MOST_INFLATED", 10)
    with pytest.raises(ValueError, match="inflates past 10 bytes"):
        read(content, name=f"in.csv.{suffix}")


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book.save


def test_a_workbook_opens_at_the_sheet_that_has_the_columns(read):
    day, span = datetime(2024, 1, 31), timedelta(hours=36)
    rows = [["Report"], [], [None, "X", "y", "code", "day", "span"]]
    rows += [[None, x, y, "01", day, span] for x, y in [(1, 3), ("2", 5.5), (4, -9)]]
    sheet = read(workbook(notes=[["Read me"]], data=rows), name="in.xlsx")
    assert_clean(sheet)
    assert sheet.holds_labels("code") and sheet.numbers("span")[0] == 1.5
    assert sheet.numbers("day", dates=True)[0] == np.datetime64(day) and sheet.rows[0] == 4


def test_a_sheet_must_be_named_if_several_would_do(read):
    save = workbook(old=[["x", "y"], [0, 0]], new=[["x", "y"], [1.234, 2]])
    with pytest.raises(ValueError, match=r"'old', 'new'.*--sheet"):
        read(save, name="in.xlsx")
    with pytest.raises(ValueError, match="--sheet must be one of"):
        read(save, name="in.xlsx", sheet="newer")
    for options in {"sheet": "NEW"}, {"sheet": "3", "decimal": ","}:
        assert_clean(read(save, name="in.xlsx", **options), [[1.234], [2]])


def test_parquet_columns_keep_their_names_and_types(read):
    columns = [[9, 9, 9], *EXPECTED, ["1", "2", "1"], [0, 0, 0], [1, 1, 1]]
    table = pa.table(columns, ["X", "x", "y", "code", "twice", "twice"])
    sheet = read(lambda path: pq.write_table(table, path), name="in.parquet")
    assert_clean(sheet)
    assert sheet.holds_labels("code") and not sheet.holds_labels("x")


def test_a_leading_zero_makes_labels_unless_a_number_is_needed(read):
    for cells in "00|05|23", "10|" * 500 + "07|11", "01|02|2A", "2019-20|2020-21":
        assert column(read, cells).holds_labels("x")
    for cells in "0|5|23", "0,5|05|2,25":
        assert not column(read, cells).holds_labels("x")
    assert column(read, "00|05|23").numbers("x", dates=True).tolist() == [0, 5, 23]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("20240131|20240201|NA", "2024-01-31|2024-02-01|NaT"),
        ("20240131.0||20240201.0", "2024-01-31|NaT|2024-02-01"),
        ("31012024|01022024", "2024-01-31|2024-02-01"),
        ("20240131 23:30|20240201 00:30", "2024-01-31T23:30|2024-02-01T00:30"),
        ("202312|202401", "2023-12|2024-01"),
        ("202401312330|202402010030", "2024-01-31T23:30|2024-02-01T00:30"),
        ("2024-01-31T23:30:00+01:00|2024-02-01 00:30Z", "2024-01-31T22:30|2024-02-01T00:30"),
        ("2024-01|2024-02", "2024-01|2024-02"),
        ("2024/01/02|2024/01/03 10:00", "2024-01-02|2024-01-03T10:00"),
        ("2024-01-02 1:05 PM|2024-01-03 12:05 AM", "2024-01-02T13:05|2024-01-03T00:05"),
        ("1/31/24 1:05 PM|2/1/24 12:05:30 AM", "2024-01-31T13:05|2024-02-01T00:05:30"),
        ("01.02.24|02.02.24|", "2024-02-01|2024-02-02|NaT"),
        ("31-JAN-24|01-FEB-24", "2024-01-31|2024-02-01"),
        ("1 May 2024|1 June 2024", "2024-05-01|2024-06-01"),
        ("May 1, 2024|Jun 1, 2024", "2024-05-01|2024-06-01"),
        ("1/13/2024 10:00 UTC+2|1/14/2024 1:00 PM GMT-03:30", "2024-01-13T08|2024-01-14T16:30"),
        ("2024-01-13 10:00:00 UTC|2024-01-14 10:00:00 UTC+2", "2024-01-13T10|2024-01-14T08"),
        ("01.2023|12.2024", "2023-01|2024-12"),
        ("1.2023|2.2023|12.2024", "2023-01|2023-02|2024-12"),
        ("13/01/24|14/01/24|01/02/24", "2024-01-13|2024-01-14|2024-02-01"),
    ],
)
def test_dates(read, cells, expected):
    sheet = column(read, cells)
    assert not sheet.holds_labels("x")
    np.testing.assert_array_equal(
        sheet.numbers("x", dates=True), np.array(expected.split("|"), "M8[s]")
    )


def test_digits_are_dates_only_if_they_can_be(read):
    assert column(read, "20240131|20245678|19990000").numbers("x", dates=True)[1] == 20245678
    assert column(read, "20240131|20240201").numbers("x")[0] == 20240131
    for cells in "20240131|20240231", "2024-01-31|2024-02-01|now", "13/01/2024|01/13/2024":
        with pytest.raises(ValueError, match=f"'{cells.split('|')[-1]}' is not a date"):
            column(read, cells).numbers("x", dates=True)


def test_a_date_format_without_a_year(read):
    found = column(read, "31/01|01/02", date_format="%d/%m").numbers("x", dates=True)
    np.testing.assert_array_equal(found, np.array(["1900-01-31", "1900-02-01"], "M8"))
    for way, message in ("%d/%m", "'29/02' is not a date like %d/%m, in 1900"), ("%Q", "directive"):
        with pytest.raises(ValueError, match=message):
            column(read, "31/01|29/02", date_format=way).numbers("x", dates=True)


@pytest.mark.parametrize(
    "cells",
    [
        "0 days 06:00:00|1 days 12:00:00",
        "6:00:00|36:00:00",
        "PT6H|P1DT12H",
        "6:00:00|1 day, 12:00:00",
    ],
)
def test_durations_are_in_days(read, cells):
    sheet = column(read, cells)
    assert not sheet.holds_labels("x") and sheet.numbers("x").tolist() == [0.25, 1.5]


@pytest.mark.parametrize(
    "total", ["Σύνολο,2190,{y}", "Gesamt,Summe,{y}", "All,,{y}", "合計,73,{y}"]
)
@pytest.mark.parametrize("place", [0, 30])
def test_a_row_of_totals_is_named_and_read_as_missing(read, total, place):
    y = np.random.default_rng(0).uniform(5, 50, 30)
    rows = [f"shop {at},{at * 4 + 15},{own:.1f}" for at, own in enumerate(y)]
    rows.insert(place, total.format(y=f"{y.sum():.1f}"))
    with pytest.warns(jqr.FitWarning, match=f"row {place + 2} .'{total.split(',')[0]}'"):
        sheet = read("\n".join(["name,x,y", *rows])).without_totals(["x", "y"])
    for values in sheet.numbers("x"), sheet.numbers("y"):
        assert np.flatnonzero(np.isnan(values)).tolist() == [place]
    assert sheet.labels("name")[place] is None and sheet.weights(None)[place] == 0


@pytest.mark.parametrize("wanted", [("x", "y"), ("g",)])
@pytest.mark.parametrize("name", ["in.csv", "in.txt", "in.xlsx"])
def test_a_summary_below_the_table_does_not_replace_it(read, name, wanted):
    rows = [["g", "x", "y"], *(["dog", at, at % 7] for at in range(30)), []]
    rows += [["stat", "g", "x", "y"], ["mean", "a", 14.5, 16.4], ["sd", "a", 8.8, 8.9]]
    text = "\n".join(("," if "csv" in name else " ").join(map(str, row)) for row in rows)
    with pytest.raises(ValueError, match="row 33 starts a second table"):
        read(workbook(data=rows) if "xlsx" in name else text, wanted, name)


def test_words_above_a_second_header_are_not_skipped_in_silence(read):
    with pytest.warns(jqr.FitWarning, match="row 5 for the header, though row 1"):
        assert read("x,height\ny,weight\nz,age\n\nx,y,z\n1,2,3\n", ["x"]).length == 1


@pytest.mark.parametrize(
    "text",
    [
        "pos;x;y\n1.1;1;1.234\n1.2;2;987\n2.1;3;12.345\n",
        "ids\tx\ty\n1,2\t1\t1,234\n3\t2\t987\n",
        "x\ty\n1\t1.234\n2\t987\n3\t12.500\n",
    ],
)
def test_a_mark_that_may_group_thousands_is_not_guessed(read, text):
    with pytest.raises(ValueError, match=r"could be.*--decimal"):
        read(text).numbers("y")


@pytest.mark.parametrize("cells", ["1.234|987.000|12.500", "1.234|987|2.345", "0.234|987|12.500"])
def test_three_decimals_between_tabs(read, cells):
    sheet = read("x\ty\n" + "".join(f"1\t{cell}\n" for cell in cells.split("|")))
    assert sheet.numbers("y").tolist() == list(map(float, cells.split("|")))


@pytest.mark.parametrize("mark", "-/.")
def test_a_short_year_may_come_first(read, mark):
    cells = "24-01-01|24-01-28|24-03-28".replace("-", mark)
    with pytest.raises(ValueError, match=r"could be.*--date-format"):
        column(read, cells).numbers("x", dates=True)
    sheet = column(read, cells, date_format=mark.join(["%y", "%m", "%d"]))
    assert sheet.numbers("x", dates=True)[1] == np.datetime64("2024-01-28")


def test_what_only_looks_like_dates(read):
    for cells in "2008-09|2009-10|2011-12", "2010/11|2011/12|2012/13":
        assert column(read, cells).holds_labels("x")
    for values in range(20240101, 20240135), range(20230201, 20230230), [1.1923, 1.2024, 1.2011]:
        sheet = column(read, "|".join(map(str, values)))
        assert sheet.numbers("x", dates=True).tolist() == list(values)


def test_an_unread_date_names_the_option(read):
    with pytest.raises(ValueError, match=r"not a date like the others.*--date-format"):
        column(read, "2024-01-13 10:00 h|2024-01-14 10:00 h").numbers("x", dates=True)


@pytest.mark.parametrize("separator", "\t,|")
@pytest.mark.parametrize("text", ['n,x\nA,1\n",3\n",4\nB,5\n', 'x,n\r\n1,A\r\n3,"\r\n4,"'])
def test_ditto_marks_swallow_no_row(read, text, separator):
    with pytest.raises(ValueError, match="ditto"):
        read(text.replace(",", separator), ["x"])


def test_a_label_with_a_space_does_not_fill_a_gap(read):
    text = "site      x    y\nSite 1         3\nRome      2  5.5\nOslo      4   -9\n"
    assert_clean(read(text), [[np.nan, 2, 4], EXPECTED[1]])
    with pytest.raises(ValueError, match=r"row 3 has.*Align"):
        read("site  x  y\nRome  2  5\nSite 1     3\nOslo  4  9\n")


@pytest.mark.parametrize("last", ["San Juan de la Cruz de Tenerife,4,", "Rio de Janeiro,,"])
def test_a_long_label_makes_no_footnote(read, last):
    assert read(f"city,x,y\nOslo,1,700\nRome,2,2800\nBern,3,140\n{last}\n").length == 4


@pytest.mark.parametrize("step", [25, 100, 1000])
def test_round_doses_that_add_up_are_no_total(read, step):
    rows = zip("ABCDE", [1, 2, 3, 4, 10], [3.1, 4.7, 5.2, 6.9, 8.8], strict=True)
    sheet = read("g,x,y\n" + "".join(f"{g},{x * step},{y}\n" for g, x, y in rows))
    assert sheet.without_totals(["x", "y"]).totals == ()


def test_a_side_note_in_a_workbook_is_a_column_with_no_name(read):
    rows = [["x", "y"], [1, 3], [2, 5.5, None, "check"], [4, -9]]
    sheet = read(workbook(data=rows), name="in.xlsx")
    assert_clean(sheet)
    assert sheet.columns[-1].to_pylist() == [None, "check", None]


def test_parquet_from_pandas(read, tmp_path):
    months = pd.PeriodIndex(["2024-01", None, "2024-03"], freq="M")
    data = {"x": months, "g": pd.Categorical(["a", None, "b"])}
    frame = pd.DataFrame(data, pd.RangeIndex(2020, 2023, name="year"))
    sheet = read(frame.to_parquet, name="in.parquet")
    assert sheet.labels("g").tolist() == ["a", None, "b"]
    np.testing.assert_array_equal(sheet.numbers("x", dates=True), months.to_timestamp())
    for name in "out.csv", "out.parquet":
        write_table(tmp_path / name, sheet.items())
    written = (tmp_path / "out.csv").read_text()
    assert written == "x,g,year\n2024-01,a,2020\n,,2021\n2024-03,b,2022\n"
    assert pd.read_parquet(tmp_path / "out.parquet").x.dtype == months.dtype
