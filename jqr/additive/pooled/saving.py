"""The pooled model's part of a model file, which docs/model-file.md describes."""

import numpy as np

from jqr.additive.assembly import JoinCoordinates, Structure
from jqr.additive.pooled.atoms import MOST_ATOMS, Atoms
from jqr.additive.pooled.errors import LOGITS, ErrorLaw
from jqr.additive.pooled.model import PooledModel, Predictor
from jqr.additive.pooled.regression import ridge_terms
from jqr.io import documents
from jqr.io.documents import Document


def predictor_to_document(structure: Structure, predictor: Predictor) -> Document:
    return {
        "coordinates": structure.split(predictor.theta),
        "edf": structure.split(predictor.edf),
        "lambdas": predictor.lambdas,
        "dispersion": predictor.dispersion,
    }


def coordinates(document: Document, key: str, *leading: int) -> list[np.ndarray]:
    """The arrays at a key: one for the intercept and one for each term."""
    return [documents.checked(key, part, *leading, None) for part in document[key]]


def predictor_from_document(
    document: Document, structure: Structure, join: JoinCoordinates, *leading: int
) -> Predictor:
    """The inverse of `predictor_to_document`, whose arrays start with the `leading` shape."""
    penalties = len(structure.term_of_penalty) + len(ridge_terms(structure))
    return Predictor(
        theta=join(coordinates(document, "coordinates", *leading)),
        edf=structure.joined(coordinates(document, "edf", *leading)),
        lambdas=documents.array(document, "lambdas", *leading, penalties),
        dispersion=documents.array(document, "dispersion", *leading),
    )


def _law_to_document(law: ErrorLaw) -> Document:
    return {"quantiles": law.quantiles, "effective_rows": law.rows}


def _law_from_document(document: Document) -> ErrorLaw:
    quantiles = documents.array(document, "quantiles", len(LOGITS))
    return ErrorLaw(quantiles, documents.array(document, "effective_rows"))


def atoms_to_document(atoms: Atoms) -> Document:
    return {
        "values": atoms.value,
        "lower": atoms.lower,
        "upper": atoms.upper,
        "has_least": bool(atoms.is_least),
        "has_greatest": bool(atoms.is_greatest),
    }


def atoms_from_document(document: Document) -> Atoms:
    ends = (documents.array(document, key, MOST_ATOMS) for key in ("values", "lower", "upper"))
    flags = (documents.array(document, key, dtype=bool) for key in ("has_least", "has_greatest"))
    return Atoms(*ends, *flags)


def to_document(structure: Structure, model: PooledModel, rows: int) -> Document:
    """The model, without the padding of its rows."""
    model, atoms = model.with_rows(rows, rows), None
    if model.atoms is not None and model.atoms.exist:
        atoms = atoms_to_document(model.atoms) | {"ranks": model.rank}
    return {
        "atoms": atoms,
        "location": predictor_to_document(structure, model.location),
        "location_tau": model.location_tau,
        "location_smoothing": model.location_width,
        "log_scale": predictor_to_document(structure, model.log_scale),
        "scales": model.scale,
        "additive_scale": structure.split(model.additive_scale),
        "leave_one_out": model.leave_one_out,
        "errors": _law_to_document(model.errors),
        "design_effects": model.design_effect,
    }


def from_document(
    document: Document, structure: Structure, join: JoinCoordinates, rows: int, aliased: np.ndarray
) -> PooledModel:
    """The inverse of `to_document`."""
    atoms = rank = None
    if (saved := document["atoms"]) is not None:
        atoms = atoms_from_document(saved)
        rank = documents.array(saved, "ranks", rows, dtype=np.int32)
    return PooledModel(
        atoms=atoms,
        rank=rank,
        location=predictor_from_document(document["location"], structure, join),
        location_tau=documents.array(document, "location_tau"),
        location_width=documents.array(document, "location_smoothing"),
        log_scale=predictor_from_document(document["log_scale"], structure, join),
        scale=documents.array(document, "scales", rows),
        additive_scale=join(coordinates(document, "additive_scale")),
        leave_one_out=documents.array(document, "leave_one_out", rows),
        errors=_law_from_document(document["errors"]),
        design_effect=documents.array(document, "design_effects", len(structure.terms) + 1),
        aliased=aliased,
    )
