import numpy as np
import pytest

from jqr.io.atomic import replacing
from jqr.io.reading import read_sheet
from jqr.io.sheet import ReadOptions
from jqr.io.writing import write_table


def read(tmp_path, text, decimal=None, spelling=None):
    path = tmp_path / "data [1].csv"
    path.write_bytes(text.encode())
    sheet = read_sheet(path, ["x", "größe"], ReadOptions(decimal=decimal, date_format=spelling))
    return sheet.numbers("x", dates=True), sheet.numbers("größe")


@pytest.mark.parametrize(
    "text",
    [
        "x,größe\n1.5,-2\n2,\n3,1234.5\n",
        "\ufeffX;Größe\r\n1,5;-2\r\n2;NA\r\n;\r\n3;1.234,5\r\n",
        "Survey of 2020\n\nx\tnote\tgröße\n1.5\ta\t\u22122\n2\tb\tn/a\n\n3\tc\t1,234.5\n",
        "x;größe\n1,5;-2,0\n2,0;\r\n3,0;1234,5\n",
        "n,x,größe\n's-Hertogenbosch,1.5,-2\nb,2\nJones',3,1234.5\n",
        'Survey,,\n,,\n" x ",größe,\n1.5, -2 ,\n2,#N/A,\n3,1.2345E3,\n',
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    np.testing.assert_array_equal(read(tmp_path, text), [[1.5, 2, 3], [-2, np.nan, 1234.5]])


@pytest.mark.parametrize(
    "days",
    [
        "2024-02-01|2024-02-13",
        "01/02/2024|13/02/2024",
        "2/1/2024|2/13/2024",
        "01/02/2024|13/02/2024 00:00",
        "1 Feb 2024|13 Feb 2024",
    ],
)
def test_dates_in_any_clear_spelling(tmp_path, days):
    x, _ = read(tmp_path, "x,größe\n" + "".join(f"{day},1\n" for day in days.split("|")))
    np.testing.assert_array_equal(x, np.array(["2024-02-01", "2024-02-13"], "M8[D]"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;größe\n1;1,234\n2;5\n", "row 2: '1,234' could be 1234.0 or 1.234.*--decimal"),
        ("x;größe\n1,5;1.234\n2;5\n", "'1.234' could be"),
        ("x,größe\n01/02/2024,1\n03/04/2024,2\n", "could be 2024-02-01.*--date-format"),
        ("x,größe\n1,2\n2,tall\n3,4\n", "column 'größe', row 3: 'tall' is not a number"),
        ("x,größe\n1,2\n2,3,5\n3,4\n", "row 3 has more cells"),
        ("x,size\n1,2\n", "no column 'größe'. Its columns are 'x', 'size'"),
        ("x,x,größe\n1,2,3\n", "2 columns called 'x'"),
        ("x,größe\n", "no rows"),
        ("x;größe\n1;987\n2;1.234\n", "'1.234' could be"),
        ("x,größe\n25/03/65,1\n26/04/85,2\n", "either century"),
        ('x,größe\n1,"2\n3,4\n', "cannot be read as CSV"),
    ],
)
def test_doubts_are_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_options_settle_doubts(tmp_path):
    x, y = read(tmp_path, "x;größe\n01/02/2024;1,234\n", ",", "%d/%m/%Y")
    assert x[0] == np.datetime64("2024-02-01") and y[0] == 1.234


def test_text_stays_text_and_a_failure_spares_the_old_file(tmp_path):
    path = tmp_path / "out.csv"
    write_table(path, [("=x", np.array(["@sum", "-3"])), ("y", np.array([-1.5, np.nan]))])
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "'=x,y\n'@sum,-1.5\n-3,\n"
    assert list(tmp_path.iterdir()) == [path]
