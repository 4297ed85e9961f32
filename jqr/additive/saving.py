"""An additive fit's part of a model file, which docs/model-file.md describes.

The file holds each term's own coordinates, with the basis that they refer to, so it depends neither
on how terms are laid out in theta nor on the basis that a later release would choose. The design is
rebuilt from the covariates, and intervals are computed from it afresh.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jqr.additive.assembly import (
    JoinCoordinates,
    Place,
    Storage,
    Structure,
    as_slice,
    assemble_settled,
)
from jqr.additive.engine import Engine, Solution
from jqr.additive.engines import ENGINES
from jqr.additive.pooled import saving as pooled_saving
from jqr.additive.problem import Problem
from jqr.additive.task import Task
from jqr.core.dispatch import Precision
from jqr.core.losses import LOSSES, Loss
from jqr.io import documents
from jqr.io.documents import Document
from jqr.terms.base import Rows
from jqr.terms.kinds import term_from_document, term_to_document

# An entry of a change of basis that is below this is a rounding error, even of a float32 fit.
_ROUNDING = 1e-5


def _basis(structure: Structure, place: Place) -> np.ndarray | None:
    """The matrix from a term's coordinates to its coefficients, or None if they are the same."""
    if place.storage >= Storage.WIDE:
        return None
    return np.asarray(structure.transform[as_slice(place.columns), as_slice(place.coordinates)])


def rows_to_document(task: Task) -> Document:
    """The response, the weights, the clusters, and the terms with their bases."""
    if task.problem.y.ndim > 1:
        raise ValueError("These fits were stacked by vmap or for_each. Save them one at a time.")
    structure = task.structure
    return {
        "response": documents.scaled(task.problem.y[: task.rows], task.y_scale),
        "weights": {"values": task.problem.weight[: task.rows], "unit": task.weight_unit},
        "cluster": None if task.cluster is None else task.cluster[: task.rows],
        "terms": [
            {**term_to_document(term), "basis": _basis(structure, place)}
            for term, place in zip(structure.terms, structure.places, strict=True)
        ],
    }


def to_document(task: Task, solution: Solution, engine: Engine) -> Document:
    """The model of kind "additive"."""
    rows = rows_to_document(task)
    kind, structure = documents.kind_of(ENGINES, engine, "engine"), task.structure
    by_term = map(structure.split, (solution.theta, solution.edf, solution.aliased))
    intercept, *estimates = (
        {"coordinates": theta, "edf": edf, "aliased": aliased}
        for theta, edf, aliased in zip(*by_term, strict=True)
    )
    lambdas = solution.lambdas if task.lambdas is None else task.lambdas
    return {
        "kind": "additive",
        "loss": task.loss.name,
        **rows,
        "tau": task.given_tau,
        "shape": list(task.batch),
        "valid": task.valid,
        "converged": solution.converged,
        "smoothing": solution.width,
        "lambdas_given": task.lambdas is not None,
        "pooled": None
        if task.pooled is None
        else pooled_saving.to_document(structure, task.pooled, task.rows),
        "intercept": intercept,
        "terms": [
            {**term, **own, "lambdas": lambdas[:, as_slice(place.penalties)]}
            for term, place, own in zip(rows["terms"], structure.places, estimates, strict=True)
        ],
        "engine": {"kind": kind, **engine.to_document(task, solution)},
    }


class _ChangeOfBasis(NamedTuple):
    """From a term's saved coordinates to its present ones.

    Attributes:
        matrix: (present, saved).
        constant: (saved,). What each saved coordinate adds to the intercept.
    """

    matrix: np.ndarray
    constant: np.ndarray


def _change_of_basis(
    term: Document, present: np.ndarray | None, rows: Rows, columns: int
) -> _ChangeOfBasis | None:
    """Express the saved basis in the present one by least squares. None if they are the same."""
    saved = None if term["basis"] is None else documents.array(term, "basis", columns, None)
    if saved is None and present is None:
        return None
    saved, present = (np.eye(columns) if basis is None else basis for basis in (saved, present))
    if np.array_equal(saved, present):
        return None
    # Two centred bases may differ by a constant function. Where each row of the design sums to
    # one, as B-splines do, that is the vector of ones, and the intercept takes it up.
    size = present.shape[1]
    has_constant = size < columns and np.allclose(rows.value.sum(1), 1)
    extended = np.column_stack([present, np.full(columns, float(has_constant))])
    found = np.linalg.lstsq(extended, saved)[0]
    if not np.allclose(extended @ found, saved, rtol=0, atol=_ROUNDING):
        raise ValueError(f"the basis of {term['name']} does not fit that term")
    return _ChangeOfBasis(found[:size], found[size])


def _join(
    structure: Structure, changes: Sequence[_ChangeOfBasis | None], parts: Sequence[np.ndarray]
) -> np.ndarray:
    """theta in the present bases, from the saved coordinates of the intercept and of each term."""
    intercept, *terms = parts
    for at, change in enumerate(changes):
        if change is not None:
            intercept = intercept + (terms[at] @ change.constant)[..., None]
            terms[at] = terms[at] @ change.matrix.T
    return structure.joined([intercept, *terms])


def _edf_and_aliased(
    part: Document, change: _ChangeOfBasis | None, fits: int
) -> tuple[np.ndarray, np.ndarray]:
    """Those of each present coordinate, (fits, coordinates). The term keeps its total edf."""
    edf = documents.array(part, "edf", fits, None)
    aliased = documents.array(part, "aliased", fits, None, dtype=bool)
    if change is None:
        return edf, aliased
    overlap = change.matrix**2 + np.finfo(float).eps  # Never all zero for one saved coordinate.
    # A present coordinate is aliased if it draws on no saved one that was free to move.
    return edf @ (overlap / overlap.sum(0)).T, ~aliased @ change.matrix.T**2 < _ROUNDING**2


def _check_rows(rows: Rows, place: Place, count: int) -> None:
    """Compiled code trusts its indices, so those that come from a file must be checked."""
    if rows.value.ndim != 2 or len(rows.value) != count:
        raise ValueError("a term does not fit its covariates")
    if rows.index is not None:
        within = range(len(place.columns))
        documents.indices(rows._asdict(), "index", *rows.value.shape, within=within)


def rows_from_document(
    document: Document, loss: Loss
) -> tuple[Task, JoinCoordinates, list[_ChangeOfBasis | None]]:
    """From `rows_to_document`: a task at level 0.5, its `JoinCoordinates` and their changes."""
    y = documents.array(document["response"], "values", None)
    weight = documents.array(document["weights"], "values", len(y))
    saved, changes = document["terms"], []
    # The ranges and levels are the file's, whatever this release would choose from the rows.
    structure, rows = assemble_settled([term_from_document(own, len(y)) for own in saved], weight)
    for term, own, place in zip(saved, rows, structure.places, strict=True):
        _check_rows(own, place, len(y))
        changes.append(_change_of_basis(term, _basis(structure, place), own, len(place.columns)))
    task = Task(
        structure=structure,
        problem=Problem.of(structure, rows, y, weight, Precision.of([])),
        y_scale=documents.scale(document["response"]),
        weight_unit=documents.array(document["weights"], "unit"),
        tau=np.array([0.5]),
        lambdas=None,
        width=None,
        valid=np.array([True]),
        given_tau=np.array(0.5),
        cluster=None,
        pooled=None,
        departures=None,
        loss=loss,
        rows=len(y),
        batch=(),
    )
    if document.get("cluster") is not None:
        codes = documents.indices(document, "cluster", len(y), within=range(len(y) + 1))
        task = replace(task, cluster=task.cluster_codes(codes, "cluster"))
    return task, partial(_join, structure, changes), changes


def from_document(document: Document) -> tuple[Task, Solution, Engine]:
    """The inverse of `to_document`, in NumPy float64."""
    engine_class = documents.look_up(ENGINES, document["engine"]["kind"], "engine")
    loss = documents.look_up(LOSSES, document["loss"], "loss")
    task, join, changes = rows_from_document(document, loss)
    structure, saved, batch = task.structure, document["terms"], tuple(map(int, document["shape"]))
    fits = math.prod(batch)
    valid = documents.array(document, "valid", fits, dtype=bool)
    lambdas = [np.zeros((fits, 0))]
    for term, place in zip(saved, structure.places, strict=True):
        lambdas.append(documents.array(term, "lambdas", fits, len(place.penalties)))
    given_tau = np.asarray(document["tau"], np.float64)
    task = replace(
        task,
        tau=np.where(valid, np.broadcast_to(given_tau, batch).ravel(), 0.5),
        lambdas=np.hstack(lambdas) if document.get("lambdas_given") else None,
        valid=valid,
        given_tau=given_tau,
        batch=batch,
    )

    parts = [document["intercept"], *saved]
    converted = map(partial(_edf_and_aliased, fits=fits), parts, [None, *changes])
    edf, aliased = map(structure.joined, zip(*converted, strict=True))
    if document.get("pooled") is not None:
        model = pooled_saving.from_document(
            document["pooled"], structure, join, task.rows, aliased[0]
        )
        task = replace(task, pooled=model.with_rows(task.rows, len(task.problem.y)))
    engine, details = engine_class.from_document(document["engine"], task, join)
    solution = Solution(
        theta=join([documents.array(part, "coordinates", fits, None) for part in parts]),
        lambdas=np.hstack(lambdas),
        width=documents.array(document, "smoothing", fits),
        edf=edf,
        aliased=aliased,
        converged=documents.array(document, "converged", fits, dtype=bool),
        details=details,
    )
    return task, solution, engine
