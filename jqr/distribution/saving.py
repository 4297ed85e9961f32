"""A conditional distribution's part of a model file, which docs/model-file.md describes."""

import numpy as np

from jqr.additive import saving
from jqr.additive.assembly import JoinCoordinates
from jqr.additive.pooled import saving as pooled_saving
from jqr.additive.pooled.roles import Roles
from jqr.additive.task import Task
from jqr.core.dispatch import FloatArray
from jqr.core.losses import QUANTILE
from jqr.distribution.components.heaps import Heaps
from jqr.distribution.components.hurdle import Ends, Hurdle
from jqr.distribution.components.law import SCORES, Law
from jqr.distribution.components.shape import SIDES, Shape
from jqr.distribution.components.support import Bound, Support
from jqr.distribution.components.transformation import Transformation
from jqr.distribution.gibbs.chains import MixtureDraws
from jqr.distribution.model import DistributionModel
from jqr.io import documents
from jqr.io.documents import Document


def _shape_to_document(task: Task, shape: Shape) -> Document:
    ranges = {"pivots": shape.pivot, "least": shape.low, "greatest": shape.high}
    return ranges | pooled_saving.predictor_to_document(task.structure, shape.predictor)


def _shape_from_document(document: Document, task: Task, join: JoinCoordinates) -> Shape:
    steps = len(SIDES)
    pivot, low, high = (
        documents.array(document, key, steps) for key in ("pivots", "least", "greatest")
    )
    return Shape(
        pivot,
        pooled_saving.predictor_from_document(document, task.structure, join, steps),
        low,
        high,
    )


def _draws_to_document(task: Task, draws: MixtureDraws) -> Document:
    return {
        "location": task.structure.split(draws.location),
        "log_scale": task.structure.split(draws.log_scale),
        "location_variances": draws.location_variances,
        "log_scale_variances": draws.log_scale_variances,
        "weights": draws.weights,
        "means": draws.means,
        "deviations": draws.deviations,
    }


def _draws_from_document(document: Document, join: JoinCoordinates) -> MixtureDraws:
    chains, draws, components = documents.array(document, "weights", None, None, None).shape

    def drawn(key: str, size: int | None) -> np.ndarray:
        return documents.array(document, key, chains, draws, size)

    return MixtureDraws(
        location=join(pooled_saving.coordinates(document, "location", chains, draws)),
        log_scale=join(pooled_saving.coordinates(document, "log_scale", chains, draws)),
        location_variances=drawn("location_variances", None),
        log_scale_variances=drawn("log_scale_variances", None),
        weights=drawn("weights", components),
        means=drawn("means", components),
        deviations=drawn("deviations", components),
    )


def to_document(
    task: Task,
    model: DistributionModel,
    roles: Roles,
    held_out: FloatArray | None,
    draws: MixtureDraws | None,
) -> Document:
    """The model of kind "distribution"."""
    support, transformation, hurdle = model.support, model.transformation, None
    if model.hurdle is not None and model.hurdle.ends.exist.any():
        hurdle = pooled_saving.predictor_to_document(task.structure, model.hurdle.predictor)
        hurdle["values"] = model.hurdle.ends.values
    return {
        "kind": "distribution",
        **saving.rows_to_document(task),
        "predictors": {
            "location": list(roles.location),
            "scale": list(roles.scale),
            "shape": list(roles.shape),
        },
        "hurdle": hurdle,
        "support": {
            "atoms": pooled_saving.atoms_to_document(support.atoms),
            "lattice": np.array([support.origin, support.step]),
            "heaps": np.array(support.heaps),
            "floor": np.array(support.floor),
            "ceiling": -np.array(support.ceiling),
        },
        "transformation": {
            "centre": transformation.centre,
            "rates": np.array([transformation.below, transformation.above]),
            "curved": np.array([transformation.low, transformation.high]),
        },
        "pooled": pooled_saving.to_document(task.structure, model.pooled, task.rows),
        "aliased": task.structure.split(model.pooled.aliased),
        "shape": None if model.shape is None else _shape_to_document(task, model.shape),
        "law": model.law.quantiles,
        "marginal_law": None if model.marginal_law is None else model.marginal_law.quantiles,
        "held_out": held_out,
        "draws": None if draws is None else _draws_to_document(task, draws),
    }


def from_document(
    document: Document,
) -> tuple[Task, DistributionModel, Roles, np.ndarray | None, MixtureDraws | None]:
    """The inverse of `to_document`, in NumPy float64."""
    task, join, _ = saving.rows_from_document(document, QUANTILE)
    structure, bounds, curve = task.structure, document["support"], document["transformation"]

    def pair(part: Document, key: str) -> np.ndarray:
        return documents.array(part, key, 2)

    def law(key: str) -> Law:
        return Law(documents.array(document, key, len(SCORES)))

    parts = [documents.checked("aliased", own, None, dtype=bool) for own in document["aliased"]]
    pooled = pooled_saving.from_document(
        document["pooled"], structure, join, task.rows, structure.joined(parts)
    )
    origin, step = pair(bounds, "lattice")
    (below, above), (low, high) = pair(curve, "rates"), pair(curve, "curved")
    hurdle = None
    if (saved := document["hurdle"]) is not None:
        predictor = pooled_saving.predictor_from_document(saved, structure, join, 2)
        hurdle = Hurdle(Ends(pair(saved, "values")), predictor)
    model = DistributionModel(
        hurdle=hurdle,
        support=Support(
            atoms=pooled_saving.atoms_from_document(bounds["atoms"]),
            origin=origin,
            step=step,
            heaps=Heaps(*documents.array(bounds, "heaps", 2, None)),
            floor=Bound(*pair(bounds, "floor")),
            ceiling=Bound(*-pair(bounds, "ceiling")),
        ),
        transformation=Transformation(documents.array(curve, "centre"), below, above, low, high),
        pooled=pooled.with_rows(task.rows, len(task.problem.y)),
        shape=None
        if document["shape"] is None
        else _shape_from_document(document["shape"], task, join),
        law=law("law"),
        marginal_law=None if document["marginal_law"] is None else law("marginal_law"),
    )
    roles = Roles(
        *(tuple(map(int, document["predictors"][key])) for key in ("location", "scale", "shape"))
    )
    held_out = None if document["held_out"] is None else documents.array(document, "held_out", None)
    draws = None if document["draws"] is None else _draws_from_document(document["draws"], join)
    return task, model, roles, held_out, draws
