"""What a model file keeps of an additive fit. The design is rebuilt from the terms."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jqr.additive.assembly import assemble
from jqr.additive.engine import Engine, Solution, Task
from jqr.additive.task import Request, pose
from jqr.archive import storable
from jqr.precision import AnyArray, Precision
from jqr.scaling import Scale
from jqr.terms.base import Term

if TYPE_CHECKING:
    from jqr.additive.result import AdditiveFit


@storable
class Snapshot(NamedTuple):
    loss: str
    terms: tuple[Term, ...]
    transform: AnyArray  # It comes from eigenvectors, whose signs differ between machines.
    y: AnyArray
    weight: AnyArray
    y_scale: Scale
    weight_unit: AnyArray
    levels: AnyArray
    tau: AnyArray
    sound: AnyArray
    solution: Solution
    method: Engine

    @staticmethod
    def of(fit: "AdditiveFit") -> "Snapshot":
        task = fit.task
        data = (
            task.problem.y[: task.rows],
            task.problem.weight[: task.rows],
            task.y_scale,
            task.weight_unit,
        )
        members = fit.request.tau, fit.tau, fit.request.sound
        return Snapshot(
            task.loss,
            fit.terms,
            task.structure.transform,
            *data,
            *members,
            fit.solution,
            fit.method,
        )

    def restored(self) -> "AdditiveFit":
        from jqr.additive.result import conclude

        structure, rows = assemble(self.terms, self.weight)
        (_, _, core, _), penalty = structure.shape, structure.penalty
        # Compiled code trusts its indices, so a file's must be checked.
        spans = [
            (own.index, len(place.stored))
            for own, place in zip(rows, structure.places, strict=True)
        ]
        for index, size in [*spans, (penalty.row, core), (penalty.column, core)]:
            if index is not None and not (
                index.dtype.kind == "i" and ((index >= 0) & (index < size)).all()
            ):
                raise ValueError("an index is out of range")
        structure = replace(structure, transform=self.transform.reshape(structure.transform.shape))
        problem = pose(structure, rows, self.y, self.weight, Precision.of([]))
        task = Task(
            structure,
            problem,
            self.y_scale,
            self.weight_unit,
            np.ravel(self.tau),
            None,
            None,
            self.loss,
            len(self.y),
        )
        return conclude(
            Request(task, self.levels, self.sound, np.shape(self.tau)), self.solution, self.method
        )
