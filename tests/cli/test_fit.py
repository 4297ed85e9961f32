import gzip
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from models import RING, table

import jqr
from jqr.cli import run

DATA = pd.DataFrame(table()).rename(columns={"x": "Größe (m)"}).assign(g=["=a", "b"] * 150)
FORMULA = "y ~ s(`größe (m)`) + g + mrf(region)"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA.to_csv("clean.csv", index=False)
    pd.DataFrame(RING, dtype=float).to_csv("edges.csv", index=False, header=False)


@pytest.fixture(scope="module")
def expected():
    return jqr.fit(FORMULA, DATA, [0.2, 0.8], neighbours={"region": RING})


def fit(file, *words):
    return run(["fit", file, FORMULA, "--tau", ".2", ".8", "--neighbours", "edges.csv", *words])


def test_every_kind_of_file_gives_the_clean_result(expected):
    saved = DATA.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    Path("saved.csv").write_bytes(f"\ufeffSurvey;;;;;\r\n\r\n{saved};;;;;\r\n".encode())
    DATA.to_csv("tabs.tsv", index=False, sep="\t")
    DATA.to_parquet("data.parquet")
    for name in "clean.csv", "saved.csv", "tabs.tsv", "data.parquet":
        assert fit(name, "--output", "out.parquet") == 0
        found = pd.read_parquet("out.parquet")
        np.testing.assert_allclose(found[["q0.2", "q0.8"]].T, expected.predict(), atol=1e-9)


def test_fit_save_and_predict_from_a_stream(expected, capsys, tmp_path):
    assert fit("clean.csv", "--save", "m.jqr", "--effects", "effects.tsv", "--plot", "m.svg") == 0
    assert "mrf(region)" in capsys.readouterr().out and Path("m.svg").stat().st_size > 1000
    assert "'=a" in pd.read_csv("effects.tsv", sep="\t").level.tolist()
    done = subprocess.run(
        [sys.executable, "-m", "jqr", "predict", "m.jqr", "-", "--interval", "0.9"],
        input=DATA[:4].drop(columns="y").to_csv(index=False).encode(),
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (0, b"")
    found = pd.read_csv(io.BytesIO(done.stdout))
    assert found.g.tolist() == ["'=a", "b"] * 2
    np.testing.assert_allclose(
        found.iloc[:, -6:].T,
        np.vstack([expected.predict(DATA[:4]), *expected.interval(DATA[:4], coverage=0.9)]),
    )


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("--method boosting --steps 30 --loss expectile", "importance"),
        ("--method gibbs --draws 20 --warmup 0", "R-hat"),
    ],
)
def test_other_methods(words, shown, capsys):
    assert run(["fit", "clean.csv", "y ~ u", "--tau", "0.5", *words.split()]) == 0
    assert shown in capsys.readouterr().out


def test_predict_keeps_every_cell_of_a_published_file(expected):
    expected.save("model.jqr")
    rows = [[0.25, "b", 1, "a;=1", "mine", "-9"], [-9, "b", 2, "", "too", "x"]]
    text = "Größe\n" + pd.DataFrame(rows).to_csv(index=False, header=False) + "\nSource: us\n"
    Path("new.csv.gz").write_bytes(gzip.compress(text.encode("cp1252")))
    names = ["Größe (m)", "g", "region", "note", "q0.2", "note"]
    words = ["--encoding", "cp1252", "--missing=-9", "--output", "out.csv.gz", "--names", *names]
    assert run(["predict", "model.jqr", "new.csv.gz", *words]) == 0
    found = pd.read_csv("out.csv.gz", header=None, na_filter=False).to_numpy().tolist()
    assert found[0] == [*names[:4], "q0.2 2", "note", "q0.2", "q0.8"]
    assert found[1][:6] == ["0.25", "b", "1", "a;'=1", "mine", "-9"]
    assert found[2] == ["-9.0", "b", "2", "", "too", "x", "", ""]
    curves = expected.predict({"Größe (m)": 0.25, "g": "b", "region": 1})
    np.testing.assert_allclose(np.array(found[1][6:], float), curves.ravel())


def test_a_saved_local_fit_predicts():
    assert (
        run(["smooth", "clean.csv", "--x", "u", "--y", "y", "--bandwidth", "2", "--save", "m"]) == 0
    )
    assert run(["predict", "m", "clean.csv", "--x", "u", "--output", "out.csv"]) == 0
    np.testing.assert_allclose(
        pd.read_csv("out.csv")["q0.5"],
        jqr.local_quantile(DATA.u, DATA.y, [0.1, 0.5, 0.9], 2).predict()[1],
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fit clean.csv y~s(age)", "no column 'age'"),
        ("fit clean.csv y~s(g)", "clean.csv, column 'g', row 2: '=a' is not a number"),
        ("fit clean.csv y~mrf(region)", "--neighbours"),
        ("fit clean.csv y~u --steps 5", "--method boosting"),
        ("fit absent.csv y~u", "no file absent.csv"),
        ("predict clean.csv edges.csv", "not a jqr model"),
    ],
)
def test_a_mistake_is_one_line_and_spares_the_output(words, message, capsys):
    Path("old.csv").write_text("kept")
    assert run([*words.split(), "--output", "old.csv"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and Path("old.csv").read_text() == "kept"


def test_a_plot_that_fails_spares_the_other_files(monkeypatch):
    def fail(*_):
        raise OSError("The disk is full.")

    words = ["smooth", "clean.csv", "--x", "u", "--y", "y", "--bandwidth", "2"]
    assert run([*words, "--save", "m"]) == 0
    Path("old").write_text("kept")
    monkeypatch.setattr("jqr.cli.common.draw", fail)
    assert run([*words, "--save", "old", "--plot", "a.png"]) == 2
    assert run(["predict", "m", "clean.csv", "--x", "u", "--output", "old", "--plot", "a.png"]) == 2
    assert Path("old").read_text() == "kept"
