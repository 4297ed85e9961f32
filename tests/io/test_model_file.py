import json
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
from models import RING, table

import jqr

KEPT = Path(__file__).parents[1] / "saved"
DATA = table(60) | {"g": np.array(["a", "b"] * 30)}
NEW = {name: values[:7] for name, values in DATA.items()}
FORMULA = "y ~ s(x, k=5) + g + u + s(x, k=4, by=u) + s(u, k=4, by=g)"
FORMULA += " + te(x, u, k=4) + mrf(region) + re(cluster)"
DAYS = np.datetime64("2020-01-01") + (900 * DATA["x"]).astype("m8[D]")


def model(**options):
    return jqr.fit(FORMULA, DATA, [0.3, 0.7], neighbours={"region": RING}, **options)


FITS = {
    "exact": (lambda: model(method=jqr.Penalized(lambdas=2.0), cluster="cluster"), NEW),
    "gibbs": (lambda: model(method=jqr.Gibbs(draws=5, warmup=5, chains=2, posterior="plain")), NEW),
    "boosting": (lambda: model(method=jqr.Boosting(), loss="expectile"), NEW),
    "arrays": (
        lambda: jqr.additive_expectile(
            [jqr.terms.custom(DATA["x"], [[1]])], DATA["y"], 0.4, weights=DATA["x"]
        ),
        [NEW["x"]],
    ),
    "local": (lambda: jqr.local_quantile(DAYS, DATA["y"], [0.3, 0.7]), DAYS[:7]),
}


def answers(fit, new):
    return np.array([fit.predict(new), *fit.interval(new)])


@pytest.mark.parametrize("name", FITS)
def test_a_saved_fit_answers_as_it_did(name, tmp_path):
    make, new = FITS[name]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The chains mixed poorly")
        fit = make()
    fit.save(tmp_path / "fit")
    loaded = jqr.load(tmp_path / "fit")
    np.testing.assert_array_equal(answers(loaded, new), answers(fit, new))
    np.testing.assert_array_equal(loaded.fitted, fit.fitted)
    assert repr(loaded) == repr(fit)


@pytest.mark.parametrize("name", FITS)
def test_files_of_format_1_still_open(name):
    """These files, and the answers kept with them, are never to be written again."""
    expected = json.loads((KEPT / "1" / "answers.json").read_text())[name]
    np.testing.assert_allclose(
        answers(jqr.load(KEPT / "1" / f"{name}.jqr"), FITS[name][1]), expected, rtol=1e-6
    )


def test_a_new_process_gives_identical_answers(tmp_path):
    code = "import jqr, sys; print(repr(jqr.load(sys.argv[1]).interval()[1].tolist()))"
    fit = FITS["arrays"][0]()
    fit.save(tmp_path / "fit")
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "fit"])
    assert json.loads(printed) == fit.interval()[1].tolist()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "format version 2.*Upgrade"),
        ('"record": "Field"', '"record": "os.system"', "damaged"),
        ('"labels": ["a", "b"]', '"labels": ["a"]', "damaged"),
    ],
)
def test_an_altered_file_is_refused(old, new, message, tmp_path):
    with (
        zipfile.ZipFile(KEPT / "1" / "exact.jqr") as source,
        zipfile.ZipFile(tmp_path / "fit", "w") as copy,
    ):
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(old.encode(), new.encode()))
    with pytest.raises(ValueError, match=message):
        jqr.load(tmp_path / "fit")


def test_a_damaged_file_is_refused(tmp_path):
    whole = (KEPT / "1" / "exact.jqr").read_bytes()
    for content in b"", whole[:-40], whole[:300] + b"\xff" * 8 + whole[308:]:
        (tmp_path / "fit").write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            jqr.load(tmp_path / "fit")
