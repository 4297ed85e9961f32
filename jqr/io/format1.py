"""The migration from format 1, which jqr 0.2.0 wrote, to format 2.

Format 1 holds records {"record": class, "fields": {...}}, named after that release's classes, and
the coordinates of all terms in one vector. What this file knows of that release's layout is frozen
here, and must not follow the rest of jqr.
"""

import math
from typing import NamedTuple

import numpy as np

from jqr.io.documents import Document

_TERM_KINDS = {
    "Linear": "linear",
    "Factor": "factor",
    "PSpline": "pspline",
    "Varying": "varying_coefficient",
    "ByLevel": "factor_smooth",
    "Tensor": "tensor",
    "Field": "mrf",
    "Random": "random",
    "Custom": "custom",
}
# The blocks of the coordinate vector, in their order after the intercept.
_DENSE, _BANDED, _WIDE, _GROUPED = range(4)


def migrate(content: Document) -> Document:
    """The "model" of format 2, from the "content" of format 1 with its arrays read."""
    convert = {"Model": _formula_model, "Snapshot": _additive_model, "LocalFit": _local_model}
    return convert[content["record"]](content["fields"])


def _some(fields: Document, *keys: str) -> Document:
    return {key: fields[key] for key in keys}


def _scaled(values: np.ndarray, scale: Document) -> Document:
    return {"values": values, **_some(scale["fields"], "shift", "unit")}


def _formula_model(model: Document) -> Document:
    return {
        "kind": "formula",
        **_some(model, "formula", "library"),
        # Only the covariates of the terms recorded whether they were dates.
        "columns": [
            {"name": name, "labels": labels, "dates": None}
            for name, labels in model["kinds"]["pairs"]
        ],
        "origins": [{"name": name, "origin": value} for name, value in model["origins"]["pairs"]],
        "plain_numbers": True,
        "fit": {**_additive_model(model["fit"]["fields"]), "cluster": model["cluster"]},
    }


def _local_model(fit: Document) -> Document:
    setting = fit["setting"]["fields"]
    sample, certificate = setting["sample"]["fields"], fit["certificate"]
    epoch = None if sample["epoch"] is None else str(sample["epoch"])
    return {
        "kind": "local",
        **_some(setting["method"]["fields"], "loss", "kernel", "degree", "solver"),
        "x": {**_scaled(sample["x"], sample["x_scale"]), "epoch": epoch},
        "response": _scaled(sample["y"], sample["y_scale"]),
        "weights": sample["weight"],
        **_some(setting, "tau", "bandwidth", "smoothing"),
        "curves": _some(fit, "tau", "bandwidth", "smoothing"),
        **_some(fit, "points", "fitted", "slope", "leverage", "converged"),
        "certificate": certificate and _some(certificate["fields"], "rows", "multipliers"),
    }


def _covariate(record: Document) -> Document:
    own = record["fields"]
    if record["record"] == "Labels":
        return {"kind": "labels", **_some(own, "name", "codes", "closed"), "levels": own["labels"]}
    return {
        "kind": "numbers",
        "name": own["name"],
        **_scaled(own["values"], own["scale"]),
        "range": own["ends"],
        "dates": own["dated"],
    }


def _term(record: Document) -> Document:
    """A term's kind, name, covariates and options."""
    own, kind = record["fields"], _TERM_KINDS[record["record"]]
    term = {
        "kind": kind,
        "name": own["name"],
        "covariates": list(map(_covariate, own["variables"])),
    }
    if kind == "linear":
        return term | _some(own, "mean")
    if kind == "factor":
        return term | _some(own, "contrasts")
    if kind == "mrf":
        return term | {"edges": np.array(own["edges"], np.int64).reshape(-1, 2)}
    if kind == "custom":
        return term | {"eigenvalues": np.array(own["values"]), "eigenvectors": own["vectors"]}
    if kind == "random":
        return term
    margins = own["margins"] if kind == "tensor" else [own["margin"]]
    keys = "size", "degree", "order", "knots", "period"
    return term | {"margins": [_some(margin["fields"], *keys) for margin in margins]}


class _TermSizes(NamedTuple):
    """A term's block, and how many it has of each thing."""

    block: int
    coefficients: int
    coordinates: int
    unpenalised: int  # Among the coordinates.
    penalties: int


def _term_sizes(term: Document) -> _TermSizes:
    kind = term["kind"]
    levels = [len(own["levels"]) for own in term["covariates"] if own["kind"] == "labels"]
    if kind == "linear":
        size = len(term["mean"])
        return _TermSizes(_DENSE, size, size, size, 0)
    if kind == "custom":
        size = len(term["eigenvalues"])
        return _TermSizes(_DENSE, size, size, int((term["eigenvalues"] == 0).sum()), 1)
    if kind in ("mrf", "random"):
        return _TermSizes(_WIDE, levels[0], levels[0], 0, 1)
    if kind == "factor":
        size = math.prod(n - bool(ref) for n, ref in zip(levels, term["contrasts"], strict=True))
        return _TermSizes(_BANDED, math.prod(levels), size, size, 0)
    curves, margins = math.prod(levels), term["margins"]
    size = curves * math.prod(int(own["size"]) for own in margins)
    null = curves * math.prod(int(own["order"]) if own["period"] is None else 1 for own in margins)
    constraints = int(kind != "varying_coefficient")
    return _TermSizes(_BANDED, size, size - constraints, null - constraints, curves * len(margins))


def _all_sizes(terms: list[Document]) -> list[_TermSizes]:
    """The largest random effect is grouped, together with all others on the same clusters."""
    sizes = list(map(_term_sizes, terms))
    random = [at for at, term in enumerate(terms) if term["kind"] == "random"]
    codes = {at: np.maximum(terms[at]["covariates"][0]["codes"], 0) for at in random}
    largest = max(random, key=lambda at: sizes[at].coordinates, default=0)
    for at in random:
        alike = sizes[at].coordinates == sizes[largest].coordinates
        if alike and np.array_equal(codes[at], codes[largest]):
            sizes[at] = sizes[at]._replace(block=_GROUPED)
    return sizes


def _layout(
    sizes: list[_TermSizes], transform: np.ndarray
) -> tuple[list[slice], list[np.ndarray | None]]:
    """Each term's slice of the coordinates, and its block of the block-diagonal `transform`."""
    slices = [slice(0)] * len(sizes)
    bases: list[np.ndarray | None] = [None] * len(sizes)
    grouped = sum(own.block == _GROUPED for own in sizes)
    row = start = 1
    for at, own in sorted(enumerate(sizes), key=lambda pair: pair[1].block):
        step = grouped if own.block == _GROUPED else 1  # Grouped terms are interleaved.
        slices[at] = slice(start, start + step * own.coordinates, step)
        if own.block <= _BANDED:
            bases[at] = transform[row : row + own.coefficients, slices[at]]
            row += own.coefficients
        start += 1 if own.block == _GROUPED else own.coordinates
    if row != len(transform):
        raise ValueError("the terms do not match their basis")
    return slices, bases


def _learners(terms: list[Document], sizes: list[_TermSizes], split: bool | None) -> list[Document]:
    """Boosting's learners, which were numbered by their size, with grouped ones last."""
    if split is None:
        split = any(not own.penalties and 0 < own.coordinates < 3 for own in sizes)
    found = []
    for at, (term, own) in enumerate(zip(terms, sizes, strict=True)):
        parts = {"": own.coordinates}
        if split and 0 < own.unpenalised < own.coordinates:
            parts = {", linear": own.unpenalised, ", nonlinear": own.coordinates - own.unpenalised}
        found += [
            ((own.block == _GROUPED, size), {"term": at, "name": term["name"] + part})
            for part, size in parts.items()
            if size
        ]
    return [learner for _, learner in sorted(found, key=lambda pair: pair[0])]


def _engine(fit: Document, terms: list[Document], slices: list[slice]) -> Document:
    name, options = fit["method"]["record"], fit["method"]["fields"]
    details = fit["solution"]["fields"]["details"]
    found = details and details["fields"]
    if name == "Penalized":
        certificate = found and {
            "multipliers": found["multipliers"][:, : len(fit["y"])],
            "gap": found["gap"],
        }
        options = _some(options, "criterion", "lambdas", "smoothing")
        return {"kind": "penalized", "options": options, "certificate": certificate}
    if name == "Gibbs":
        return {
            "kind": "gibbs",
            "options": _some(options, "draws", "warmup", "chains", "seed", "posterior", "prior"),
            "coordinates": [found["theta"][..., own] for own in (slice(1), *slices)],
            **_some(found, "scale", "variances"),
        }
    return {
        "kind": {"Boosting": "boosting"}[name],
        "options": _some(options, "steps", "rate", "df", "split", "folds", "offset", "scaled"),
        "learners": _learners(terms, _all_sizes(terms), options["split"]),
        "selected": found["learner"],
        **_some(found, "df", "steps", "risk", "lambdas", "held_out"),
    }


def _additive_model(fit: Document) -> Document:
    solution, terms = fit["solution"]["fields"], list(map(_term, fit["terms"]))
    sizes = _all_sizes(terms)
    if solution["theta"].shape[1] != 1 + sum(own.coordinates for own in sizes):
        raise ValueError("the terms do not match their coordinates")
    slices, bases = _layout(sizes, fit["transform"])
    lambdas = np.split(
        solution["lambdas"], np.cumsum([own.penalties for own in sizes], dtype=int), 1
    )

    def estimates(own: slice) -> Document:
        names = {"coordinates": "theta", "edf": "freedom", "aliased": "dropped"}
        return {new: solution[old][:, own] for new, old in names.items()}

    return {
        "kind": "additive",
        "loss": fit["loss"],
        "response": _scaled(fit["y"], fit["y_scale"]),
        "weights": {"values": fit["weight"], "unit": fit["weight_unit"]},
        "tau": fit["levels"],
        "shape": list(np.shape(fit["tau"])),
        "valid": fit["sound"],
        "converged": solution["converged"],
        "smoothing": solution["width"],
        "intercept": estimates(slice(1)),
        "terms": [
            term | {"basis": bases[at], **estimates(slices[at]), "lambdas": lambdas[at]}
            for at, term in enumerate(terms)
        ],
        "engine": _engine(fit, terms, slices),
    }
