import csv
import gzip
import io
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jqr.io.writing import write_table

GIVEN = [(name, pa.array([f" {at} "])) for at, name in enumerate(["a", "a", "q0.5", "q0.5 2", ""])]
RESULTS = [("q0.5", np.array([1.5]))]


def test_every_column_and_cell_is_kept_and_results_keep_their_names(tmp_path):
    write_table(tmp_path / "out.csv", GIVEN, RESULTS)
    assert (
        tmp_path / "out.csv"
    ).read_text() == "a,a,q0.5 3,q0.5 2,,q0.5\n 0 , 1 , 2 , 3 , 4 ,1.5\n"
    write_table(tmp_path / "out.parquet", GIVEN, RESULTS)
    (row,) = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert row == {
        "a": " 0 ",
        "a 2": " 1 ",
        "q0.5 3": " 2 ",
        "q0.5 2": " 3 ",
        "": " 4 ",
        "q0.5": 1.5,
    }


def test_typed_columns_lose_nothing(tmp_path):
    given = {
        "id": pa.array([2**62 + 1, None]),
        "at": pa.array([1, None], pa.timestamp("ns")),
        "zoned": pa.array([0, None], pa.timestamp("s", "+05:30")).cast(
            pa.timestamp("ms", "+05:30")
        ),
        "list": pa.array([[1], None]),
    }
    for name in "out.parquet", "out.csv":
        write_table(tmp_path / name, list(given.items()))
    assert pq.read_table(tmp_path / "out.parquet").equals(pa.table(given))
    assert (tmp_path / "out.csv").read_text().splitlines()[1:] == [
        f"{2**62 + 1},1970-01-01T00:00:00.000000001,1970-01-01 05:30:00+05:30,[1]",
        ",,,",
    ]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
@pytest.mark.parametrize("formula", ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", '"=1+1"', "-1+1"])
def test_text_stays_text_after_any_separator(tmp_path, name, formula):
    cells = [formula, *(f"a{mark}{formula}" for mark in [*",;|\t\r\n", "\r\n"])]
    write_table(tmp_path / name, [(f"b;{formula}", np.array(cells, object))])
    written = (tmp_path / name).read_bytes().decode()
    assert not re.search(r"(^|[,;|\t\r\n])[ \"]*[-+=@]", written)
    rows = csv.reader(io.StringIO(written, newline=""), delimiter="," if "csv" in name else "\t")
    assert [cell.replace("'", "") for (cell,) in rows][1:] == cells


def test_harmless_text_is_unchanged(tmp_path):
    cells = ["-1,5", "-", "a = b", "x@y.org", "1;-2", 'the "best"', "-1e-3"]
    write_table(tmp_path / "out.csv", [("a", np.array(cells, object))])
    with open(tmp_path / "out.csv") as file:
        assert [cell for (cell,) in csv.reader(file)][1:] == cells


def test_the_name_gives_the_format(tmp_path):
    write_table(tmp_path / "out.TSV.gz", GIVEN[:1], RESULTS)
    assert gzip.decompress((tmp_path / "out.TSV.gz").read_bytes()) == b"a\tq0.5\n 0 \t1.5\n"
    for name in "out.xlsx", "out.json", "out.csv.zip", "out.parquet.gz", "out.tar.gz":
        with pytest.raises(ValueError, match="does not write"):
            write_table(tmp_path / name, GIVEN)


def test_dates_past_the_year_9999(tmp_path):
    day = pa.array([2932897, None], pa.date32())
    zoned = day.cast(pa.timestamp("ms", "UTC"))
    write_table(tmp_path / "out.csv", [("day", day), ("zoned", zoned)])
    assert (tmp_path / "out.csv").read_text() == "day,zoned\n10000-01-01,10000-01-01\n,\n"
    with pytest.raises(ValueError, match="Parquet"):
        write_table(tmp_path / "out.csv", [("days", pa.ListArray.from_arrays([0, 2], day))])
