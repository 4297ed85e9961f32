import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from independent import wavy

import jqr
from jqr.cli import run

EXAMPLE = Path(__file__).parents[2] / "examples" / "demand.csv"


def test_the_readme_command(tmp_path):
    words = "--x hour --y demand --tau 0.1 0.5 0.9 --output curves.csv --plot curves.png"
    command = [sys.executable, "-m", "jqr", "smooth", EXAMPLE, *words.split()]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and "600 rows" in done.stdout
    curves = pd.read_csv(tmp_path / "curves.csv")
    joined = pd.read_csv(EXAMPLE).merge(curves, on="hour")
    for tau in (0.1, 0.5, 0.9):
        assert (joined.demand < joined[f"q{tau}"]).mean() == pytest.approx(tau, abs=0.04)
    assert (np.diff(curves.iloc[:, 1:], axis=1) >= 0).all()
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_groups_dates_and_intervals(tmp_path, capsys):
    x, y = wavy(200)
    days = np.datetime64("2020-01-01") + (900 * x).astype("m8[D]")
    data = pd.DataFrame({"day": days, "$y^$": y, "site": ["=a", "$b_$"] * 100})
    data.loc[1, "$y^$"] = np.nan
    data.to_csv(tmp_path / "in.csv", index=False)
    words = "--x DAY --y $y^$ --by site --tau .8 .2 --bandwidth 200 --interval .9 --points 5"
    files = ["--output", str(tmp_path / "out.csv"), "--plot", str(tmp_path / "out.svg")]
    assert run(["smooth", str(tmp_path / "in.csv"), *words.split(), *files]) == 0
    assert capsys.readouterr().err == "jqr: warning: Dropped 1 row with a missing value.\n"
    curves = pd.read_csv(tmp_path / "out.csv", parse_dates=["DAY"], date_format="ISO8601")
    curves = curves[curves.site == "'=a"]
    fit = jqr.local_quantile(days[::2], y[::2], [0.2, 0.8], np.timedelta64(200, "D"), at=curves.DAY)
    expected = np.vstack([fit.predict(), *fit.interval(coverage=0.9)])
    np.testing.assert_allclose(curves.iloc[:, 2:].T, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--y demand", "--x"),
        ("--x hour --y load", "no column 'load'"),
        ("--x hour --y demand --tau 90", "tau must be"),
        ("--x hour --y demand --kernel box", "kernel must be"),
        ("--x hour --y demand --output nowhere/out.csv", "cannot be written"),
        ("--x hour --y demand --output in.csv", "different files"),
    ],
)
def test_a_mistake_is_one_line(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text(EXAMPLE.read_text())
    assert run(["smooth", "in.csv", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
