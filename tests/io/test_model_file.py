import io
import json
import re
import subprocess
import sys
import tracemalloc
import warnings
import zipfile
from dataclasses import replace
from functools import cache, reduce
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from models import RING, table
from scipy import stats
from scipy.interpolate import BSpline

import jqr
from jqr.io import container
from jqr.terms import margin as margin_module

ROOT = Path(__file__).parents[2]
FORMAT_1 = ROOT / "tests" / "saved" / "1"  # These files and answers are never written again.
FORMAT_2 = FORMAT_1.with_name("2")  # Nor are these.
AUTOMATIC = json.loads((FORMAT_2 / "predictions.json").read_text())
DISTRIBUTIONS = json.loads((FORMAT_2 / "distributions.json").read_text())
DATA = table(60) | {"g": np.array(["a", "b"] * 30)}
DATA["day"] = DAYS = np.datetime64("2020-01-01") + (900 * DATA["x"]).astype("m8[D]")
DATA["code"] = np.array([f"{c % 4 + 1:02}" for c in DATA["cluster"]], object)
NEW = {name: values[:7] for name, values in DATA.items()}
FORMULA = "y ~ s(x, k=5) + g + u + s(x, k=4, by=u) + s(u, k=4, by=g)"
FORMULA += " + te(x, u, k=4) + mrf(region) + re(cluster)"


def model(**options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The chains mixed poorly")
        return jqr.fit(FORMULA, DATA, [0.3, 0.7], neighbours={"region": RING}, **options)


FITS = {
    "exact": lambda: model(method=jqr.Penalized(lambdas=2.0), cluster="cluster"),
    "gibbs": lambda: model(method=jqr.Gibbs(draws=5, warmup=5, chains=2, posterior="plain")),
    "boosting": lambda: model(method=jqr.Boosting(), loss="expectile"),
    "arrays": lambda: jqr.additive_expectile(
        [jqr.terms.custom(DATA["x"], [[1]])], DATA["y"], 0.4, weights=DATA["x"]
    ),
    "local": lambda: jqr.local_quantile(DAYS, DATA["y"], [0.3, 0.7]),
}
ROWS = {  # For the fits that do not take NEW.
    "arrays": [NEW["x"]],
    "local": DAYS[:7],
    "knots": [NEW["x"], np.c_[NEW["u"], NEW["u"] ** 2]],
    "local-exact": NEW["x"],
    "local-expectile": NEW["x"],
}
ANSWERS = json.loads((FORMAT_1 / "answers.json").read_text())
PREDICTIONS = json.loads((FORMAT_1 / "predictions.json").read_text())
PREDICTIONS |= {name: answer[0] for name, answer in ANSWERS.items()}


@cache
def fitted(name):
    return FITS[name]()


def answers(fit, name):
    new = ROWS.get(name, NEW)
    return np.array([fit.predict(new), *fit.interval(new)])


def reloaded(fit, folder):
    fit.save(folder / "fit")
    return jqr.load(folder / "fit")


def rewritten(source, path, change):
    """A copy of a file, with `change(name, content)` applied to each member."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return path


@pytest.fixture
def saved(tmp_path):
    """A file of format 2 with many kinds of term."""
    jqr.load(FORMAT_1 / "exact.jqr").save(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("name", FITS)
@pytest.mark.slow
def test_a_saved_fit_answers_as_it_did(name, tmp_path):
    fit = fitted(name)
    loaded = reloaded(fit, tmp_path)
    np.testing.assert_array_equal(answers(loaded, name), answers(fit, name))
    np.testing.assert_array_equal(loaded.fitted, fit.fitted)
    assert repr(loaded) == repr(fit)
    if isinstance(fit, jqr.Model):
        assert loaded.summary() == fit.summary()


def test_a_new_process_gives_identical_answers(tmp_path):
    code = "import jqr, sys; print(repr(jqr.load(sys.argv[1]).interval()[1].tolist()))"
    fit = fitted("arrays")
    fit.save(tmp_path / "fit")
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "fit"])
    assert json.loads(printed) == fit.interval()[1].tolist()


@pytest.mark.slow
def test_a_batch_in_float32_keeps_its_predictions(tmp_path):
    x, y = jnp.asarray(DATA["x"]), jnp.asarray(DATA["y"])
    terms, lambdas = [jqr.terms.pspline(x, k=6, cyclic=0.7)], [[1.0], [2.0], [3.0]]
    fit = jqr.additive_expectile(terms, y, [[0.3], [0.7]], lambdas=lambdas)
    loaded = reloaded(fit, tmp_path)
    np.testing.assert_allclose(loaded.predict([NEW["x"]]), fit.predict([NEW["x"]]), atol=1e-5)
    np.testing.assert_allclose(loaded.lambdas, fit.lambdas, rtol=1e-6)


@pytest.mark.slow
def test_a_later_basis_changes_no_answer(tmp_path, monkeypatch):
    fit, spectrum = fitted("gibbs"), margin_module.difference_spectrum
    fit.save(tmp_path / "fit")

    def rotated(size, order):
        values, vectors = spectrum(size, order)
        rotation = np.eye(size)
        rotation[-2:, -2:] = [[0.6, 0.8], [-0.8, 0.6]]
        return values, vectors @ rotation

    monkeypatch.setattr(margin_module, "difference_spectrum", rotated)
    loaded = jqr.load(tmp_path / "fit")
    assert abs(loaded.fit.solution.theta - fit.fit.solution.theta).max() > 1e-3
    np.testing.assert_allclose(answers(loaded, "gibbs"), answers(fit, "gibbs"), atol=1e-9)
    np.testing.assert_allclose(loaded.draws["te(x, u)"], fit.draws["te(x, u)"], atol=1e-9)
    np.testing.assert_allclose(loaded.edf, fit.edf)


def test_columns_are_read_as_they_were(tmp_path, monkeypatch):
    codes, dates = (reloaded(jqr.load(FORMAT_1 / f"{n}.jqr"), tmp_path) for n in ("codes", "dates"))
    monkeypatch.setattr("jqr.io.sheet.Sheet.holds_labels", lambda *_: True)
    np.testing.assert_allclose(codes.predict(NEW), PREDICTIONS["codes"], rtol=1e-9)
    with pytest.raises(ValueError, match="must hold dates"):
        dates.predict(NEW | {"day": np.arange(7)})


@pytest.mark.parametrize("name", PREDICTIONS)
def test_format_1_keeps_its_predictions(name, tmp_path):
    fit = jqr.load(FORMAT_1 / f"{name}.jqr")
    predicted = fit.predict(ROWS.get(name, NEW))
    rounding = 5e-10 * (name in ANSWERS)  # Those were kept to nine decimals.
    np.testing.assert_allclose(predicted, PREDICTIONS[name], rtol=1e-9, atol=rounding)
    again = reloaded(fit, tmp_path)
    np.testing.assert_array_equal(again.predict(ROWS.get(name, NEW)), predicted)
    assert repr(again) == repr(fit)
    assert (fit.certificate is not None) == (name in ("exact", "knots", "local-exact"))


@pytest.mark.parametrize("name", ANSWERS)
@pytest.mark.slow
def test_format_1_has_intervals_near_those_it_had(name):
    predicted, lower, upper = answers(jqr.load(FORMAT_1 / f"{name}.jqr"), name)
    _, old_lower, old_upper = np.array(ANSWERS[name])
    assert ((lower < predicted) & (predicted < upper)).all()
    assert (abs(np.log((upper - lower) / (old_upper - old_lower))) < np.log(3)).all()


@pytest.mark.slow
def test_format_1_opens_whole():
    names = "exact", "gibbs", "boosting"
    exact, gibbs, boosted = models = [jqr.load(FORMAT_1 / f"{name}.jqr") for name in names]
    for found in models:
        assert all(term in found.summary() for term in found.terms)
        assert set(found.effects(coverage=None).term) == set(found.terms)
    assert exact.certificate.multipliers.shape == (2, 60) and (exact.certificate.gap < 1e-8).all()
    np.testing.assert_allclose(exact.lambdas, 2)
    np.testing.assert_allclose(exact.edf, fitted("exact").edf, atol=1e-4)
    means = [gibbs.draws[name].mean((1, 2)) for name in ["(intercept)", *gibbs.terms]]
    np.testing.assert_allclose(np.hstack(means), gibbs.coefficients, atol=1e-9)
    rerun = boosted.at_step(int(boosted.path.steps[0]))
    np.testing.assert_allclose(rerun.fitted[0], boosted.fitted[0], atol=1e-8)
    np.testing.assert_array_equal(rerun.path.selected[0, :50], boosted.path.selected[0, :50])


@pytest.mark.parametrize("name", AUTOMATIC)
def test_format_2_keeps_its_predictions(name, tmp_path):
    fit, new = jqr.load(FORMAT_2 / f"{name}.jqr"), AUTOMATIC[name]["new"]
    predicted, (lower, upper) = fit.predict(new), fit.interval(new)
    np.testing.assert_allclose(predicted, AUTOMATIC[name]["predicted"], rtol=1e-9)
    np.testing.assert_array_equal(reloaded(fit, tmp_path).predict(new), predicted)
    assert ((lower <= predicted) & (predicted <= upper)).all()


def document_of(path):
    with zipfile.ZipFile(path) as file:

        def with_array(node):
            return np.load(file.open(node["array"] + ".npy")) if "array" in node else node

        return json.loads(file.read("model.json"), object_hook=with_array)


def documented_warp(warp, x, low, high):
    u = np.r_[0, 1, (x - low) / (high - low)]
    a = np.arctan((u[:, None] - warp["centres"]) / warp["widths"]).sum(1)
    return low + (high - low) * (a[2:] - a[0]) / (a[1] - a[0])


def documented_atoms(atoms, curves):
    values, lower, upper = atoms["values"], atoms["lower"], atoms["upper"]
    lower = np.where(atoms["has_least"] & (values == values[0]), -np.inf, lower)
    upper = np.where(
        atoms["has_greatest"] & (values == values.max(where=values < np.inf, initial=-np.inf)),
        np.inf,
        upper,
    )
    inside = (lower <= curves[..., None]) & (curves[..., None] <= upper)
    return np.where(inside.any(-1), values[inside.argmax(-1)], curves)


def documented_design(term):
    """A term's design at the rows of the fit, as docs/model-file.md defines it."""
    blocks, margins = [], list(term.get("margins", []))
    for covariate in term["covariates"]:
        if covariate["kind"] == "labels":
            blocks.append(np.eye(len(covariate["levels"]))[covariate["codes"]])
        elif not margins:
            blocks.append(covariate["values"].reshape(60, -1) - term.get("mean", 0))
        else:
            margin, x, (low, high) = margins.pop(0), covariate["values"], covariate["range"]
            size, degree, period, knots = (margin[k] for k in ("size", "degree", "period", "knots"))
            if adaptation := margin["adaptation"]:
                size = adaptation["least_size"] * 2 ** adaptation["doublings"]
                if adaptation["warp"]:
                    x = documented_warp(adaptation["warp"], x, low, high)
            if period is not None:
                x = low + (x - low) % period
                knots = low + period * np.arange(-degree, size + degree + 1) / size
            elif knots is None:
                knots = low + (high - low) * np.arange(-degree, size + 1) / (size - degree)
            splines = BSpline.design_matrix(x, knots, degree, extrapolate=True).toarray()
            blocks.append(splines @ np.eye(margin["size"])[np.arange(splines.shape[1]) % size])
    blocks = blocks[::-1] if term["kind"] == "factor_smooth" else blocks
    return reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(60, -1), blocks)


def kept(name):
    return jqr.load((FORMAT_2 if name in AUTOMATIC else FORMAT_1) / f"{name}.jqr")


@pytest.mark.parametrize(
    "name", ["exact", "arrays", "cyclic", "automatic", "dates", "knots", *AUTOMATIC]
)
def test_the_manual_is_enough_to_predict(name, tmp_path):
    original = kept(name)
    original.save(tmp_path / "fit")
    fit = document_of(tmp_path / "fit")["model"]
    fit = fit.get("fit", fit)
    curves = fit["intercept"]["coordinates"]
    for term in fit["terms"]:
        design = documented_design(term)
        design = design if term["basis"] is None else design @ term["basis"]
        curves = curves + term["coordinates"] @ design.T
    if fit["pooled"] and fit["pooled"]["atoms"]:
        curves = documented_atoms(fit["pooled"]["atoms"], curves)
    curves = fit["response"]["shift"] + fit["response"]["unit"] * curves
    np.testing.assert_allclose(curves.reshape(*fit["shape"], 60), original.fitted, atol=1e-9)


def documented_quantiles(fit, tau, x):
    """Those of a distribution with one linear term, as docs/model-file.md defines them."""
    (term,), support, curve = fit["terms"], fit["support"], fit["transformation"]
    (covariate,), scales = term["covariates"], fit["pooled"]["scales"]
    design = ((x - covariate["shift"]) / covariate["unit"])[:, None] - term["mean"]
    design = design if term["basis"] is None else design @ term["basis"]

    def predictor(saved):
        return saved["coordinates"][0] + saved["coordinates"][1] @ design.T

    def law(z):
        return np.interp(z, np.linspace(-6, 6, 193), fit["law"])

    (p, q), (point, step) = curve["rates"], support["lattice"]

    def slope(d):
        return 1 / ((1 + p * d) * (1 - q * d))

    def undone(t):
        if p + q == 0:
            return t
        inner = np.clip(
            t, *(np.log1p(p * curve["curved"]) - np.log1p(-q * curve["curved"])) / (p + q)
        )
        d = np.expm1((p + q) * inner) / (p + q * np.exp((p + q) * inner))
        return d + (t - inner) / slope(d)

    least = greatest = 0
    ends = fit["hurdle"]["values"] if fit["hurdle"] else [-np.inf, np.inf]
    if fit["hurdle"]:
        least, greatest = stats.norm.cdf(predictor(fit["hurdle"])) * np.isfinite(ends)[:, None]
    level = (tau - least) / ((1 - least) * (1 - greatest))
    error, shape = law(stats.norm.ppf(level.clip(0, 1))), fit["shape"]
    effects = predictor(shape).clip(shape["least"][:, None], shape["greatest"][:, None])
    for at, side in [(4, -1), (3, 1), (2, -1), (1, 1)]:
        beyond = side * np.maximum(side * (error - shape["pivots"][at]), 0)
        error = error + beyond * np.expm1(effects[at])
    scale = np.exp(predictor(fit["pooled"]["log_scale"])).clip(scales.min(), scales.max())
    median = predictor(fit["pooled"]["location"]) + scale * law(0)
    r = 2 * step * slope(undone(median).clip(*curve["curved"])) / (scale * (law(1) - law(-1)))
    scale = scale * np.sqrt(1 - np.minimum(r**2 / 6, 0.4))
    y = curve["centre"] + undone(median + scale * (error + effects[0] - law(0)))
    knots, gained = support["heaps"]
    y = y - np.interp(y, knots + gained, gained)
    y = (
        point + step * np.round((y - point) / step)
        if step
        else documented_atoms(support["atoms"], y)
    )
    for side, (b, k) in [(-1, support["floor"]), (1, support["ceiling"])]:
        past = side * y > side * k
        y[past] = b if b == k else b + (k - b) ** 2 / (2 * k - b - y[past])
    y = np.where(level <= 0, ends[0], np.where(level >= 1, ends[1], y))
    return fit["response"]["shift"] + fit["response"]["unit"] * y


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_kept_distribution_has_the_quantiles_that_the_manual_defines(name):
    file, x = FORMAT_2 / f"distribution-{name}.jqr", np.array([0.1, 0.5, 0.9])
    tau, fit = np.array([0.01, 0.3, 0.6, 0.99]), document_of(file)["model"]["fit"]
    for found in jqr.load(file).quantile(tau, {"x": x}), documented_quantiles(fit, tau[:, None], x):
        np.testing.assert_allclose(found, DISTRIBUTIONS[name], atol=1e-9)


def test_the_manual_has_every_key_and_kind(tmp_path):
    def words(node):
        if isinstance(node, dict):
            yield from [*node, node.get("kind", "kind")]
        if isinstance(node, dict | list):
            for child in node.values() if isinstance(node, dict) else node:
                yield from words(child)

    documented = set(re.findall(r'`"?(\w[\w ]*)"?`', (ROOT / "docs" / "model-file.md").read_text()))
    for name in PREDICTIONS | AUTOMATIC:
        kept(name).save(tmp_path / "fit")
        assert set(words(document_of(tmp_path / "fit"))) <= documented
    for name in DISTRIBUTIONS:
        jqr.load(FORMAT_2 / f"distribution-{name}.jqr").save(tmp_path / "fit")
        assert set(words(document_of(tmp_path / "fit"))) <= documented


def test_a_class_of_ones_own_is_not_saved(tmp_path):
    class Slope(jqr.Term):
        def rows(self):
            return jqr.terms.Rows(None, self.numbers[0].filled()[:, None])

    class Mine(jqr.Penalized):
        pass

    own_term = [Slope((jqr.terms.Numbers.read("x", DATA["x"]),), "x")]
    fits = (
        jqr.additive_expectile(own_term, DATA["y"], 0.5),
        replace(fitted("arrays"), method=Mine()),
    )
    for fit, name in zip(fits, ["term Slope", "engine Mine"], strict=True):
        with pytest.raises(ValueError, match=f"{name} is not one of jqr's own"):
            fit.save(tmp_path / "fit")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("version", "old", "new", "message"),
    [
        (1, '"record": "Field"', '"record": "os.system"', "damaged"),
        (1, '"labels": ["a", "b"]', '"labels": ["a"]', "damaged"),
        (2, '"version": 2', '"version": 3', "format version 3.*Upgrade"),
        (2, '"kind": "formula"', '"kind": "forest"', "model 'forest'.*Upgrade"),
        (2, '"kind": "mrf"', '"kind": "wavelet"', "term 'wavelet'.*Upgrade"),
        (2, '"kind": "penalized"', '"kind": "annealing"', "engine 'annealing'.*Upgrade"),
        (2, '"levels": ["a", "b"]', '"levels": ["a"]', "damaged"),
        (2, '"size": 5', '"size": 4', "damaged"),
        (2, '"size": 5', '"size": 5000000000', "damaged"),
        (2, '"kind": "random"', '"kind": "pspline"', "damaged"),
    ],
)
def test_an_altered_file_is_refused(version, old, new, message, saved, tmp_path):
    source = saved if version == 2 else FORMAT_1 / "exact.jqr"
    rewritten(source, tmp_path / "fit", lambda _, text: text.replace(old.encode(), new.encode()))
    with pytest.raises(ValueError, match=message):
        jqr.load(tmp_path / "fit")


def test_an_unknown_key_is_ignored(saved, tmp_path):
    rewritten(saved, tmp_path / "fit", lambda _, text: text.replace(b'"kind"', b'"new": 1, "kind"'))
    assert repr(jqr.load(tmp_path / "fit")) == repr(jqr.load(saved))


def test_a_damaged_file_is_refused(tmp_path):
    whole = (FORMAT_1 / "exact.jqr").read_bytes()
    for content in b"", whole[:-40], whole[:300] + b"\xff" * 8 + whole[308:]:
        (tmp_path / "fit").write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            jqr.load(tmp_path / "fit")


def assert_refused_cheaply(path, message):
    tracemalloc.start()
    with pytest.raises(ValueError, match=message):
        jqr.load(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3_000_000


def test_a_header_that_overstates_its_array_allocates_nothing(saved, tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**8,)}
    np.lib.format.write_array_header_1_0(header, claim)
    rewritten(
        saved, tmp_path / "fit", lambda name, old: header.getvalue() if "tau" in name else old
    )
    assert_refused_cheaply(tmp_path / "fit", "does not match its content")


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_JSON_BYTES", "ALWAYS_ALLOWED_BYTES"])
def test_a_file_past_a_limit_is_not_inflated(limit, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(container, limit, 10**6)
    rewritten(saved, tmp_path / "fit", lambda name, old: old + b" " * 10**7 * ("json" in name))
    assert_refused_cheaply(tmp_path / "fit", "too large to open")


def test_what_could_not_be_loaded_is_not_saved(saved, monkeypatch):
    fit, before = jqr.load(saved), saved.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(container, "MAX_BYTES", 1000)
        with pytest.raises(ValueError, match="too large to save"):
            fit.save(saved)
    assert saved.read_bytes() == before
    monkeypatch.setattr(container, "ALWAYS_ALLOWED_BYTES", 0)
    monkeypatch.setattr(container, "MAX_RATIO", 1)
    assert repr(reloaded(fit, saved.parent)) == repr(fit)
