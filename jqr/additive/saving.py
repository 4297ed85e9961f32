"""What a model file keeps of an additive fit. The design is rebuilt from the terms."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jqr.additive.assembly import assemble
from jqr.additive.engine import Engine, Solution
from jqr.additive.problem import Problem
from jqr.additive.result import AdditiveFit
from jqr.additive.task import Task
from jqr.core.dispatch import FloatArray, Precision
from jqr.core.losses import loss_named
from jqr.core.scaling import Scale
from jqr.io.model_file import storable
from jqr.terms.base import Term


@storable
class Snapshot(NamedTuple):
    loss: str
    terms: tuple[Term, ...]
    transform: FloatArray  # It comes from eigenvectors, whose signs differ between machines.
    y: FloatArray
    weight: FloatArray
    y_scale: Scale
    weight_unit: FloatArray
    levels: FloatArray
    tau: FloatArray
    sound: FloatArray
    solution: Solution
    method: Engine

    @staticmethod
    def of(fit: "AdditiveFit") -> "Snapshot":
        task = fit.task
        return Snapshot(
            loss=task.loss.name,
            terms=fit.terms,
            transform=task.structure.transform,
            y=task.problem.y[: task.rows],
            weight=task.problem.weight[: task.rows],
            y_scale=task.y_scale,
            weight_unit=task.weight_unit,
            levels=task.given_tau,
            tau=fit.tau,
            sound=task.valid,
            solution=fit.solution,
            method=fit.method,
        )

    def restored(self) -> "AdditiveFit":
        structure, rows = assemble(self.terms, self.weight)
        for own, place in zip(rows, structure.places, strict=True):
            _check_indices(own.index, len(place.columns))
        structure = replace(structure, transform=self.transform.reshape(structure.transform.shape))
        problem = Problem.of(structure, rows, self.y, self.weight, Precision.of([]))
        units, tau = (self.y_scale, self.weight_unit), np.ravel(self.tau)
        loss, count, batch = loss_named(self.loss), len(self.y), np.shape(self.tau)
        task = Task(
            structure, problem, *units, tau, None, None, self.sound, self.levels, loss, count, batch
        )
        return AdditiveFit.of(task, self.solution, self.method)


def _check_indices(index: FloatArray | None, size: int) -> None:
    """Compiled code trusts its indices, so a file's must be checked. SciPy checks a map's."""
    if index is not None and (index.dtype.kind != "i" or index.min() < 0 or index.max() >= size):
        raise ValueError("an index is out of range")
