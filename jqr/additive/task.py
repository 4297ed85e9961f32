"""The caller's terms, response and options, checked and put in standard units."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jqr.additive.assembly import Structure, assemble
from jqr.additive.engine import Task
from jqr.core import checks, text
from jqr.core.arguments import read_response, read_smoothing
from jqr.core.arrays import constant
from jqr.core.dispatch import FloatArray, Precision, is_traced, namespace
from jqr.core.losses import Loss
from jqr.linalg.design import Problem
from jqr.terms.base import Rows, Term
from jqr.terms.variables import Labels

_MOST_CHECKED = 500  # Unpenalised columns.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Request:
    task: Task
    tau: FloatArray  # As it was given.
    sound: FloatArray  # Whether each member is in range, as a traced one need not be.
    batch: tuple[int, ...] = jax.tree.static()


def pose(
    structure: Structure,
    rows: Sequence[Rows],
    y: FloatArray,
    weight: FloatArray,
    precision: Precision,
) -> Problem:
    def cast(values: FloatArray) -> FloatArray:
        return precision.cast(values) if values.dtype.kind == "f" else values

    design = structure.design(rows, precision, len(y)).padded()
    spare = 0, design.dense.shape[1] - len(y)
    y, weight = (precision.xp.pad(precision.cast(values), spare) for values in (y, weight))
    return Problem(design, jax.tree.map(cast, structure.penalty), y, weight)


def _read_terms(terms: Any) -> tuple[Term, ...]:
    terms = (terms,) if isinstance(terms, Term) else terms
    if not isinstance(terms, Sequence) or not all(isinstance(term, Term) for term in terms):
        raise ValueError("terms must be a list from jqr.terms, such as [jqr.terms.pspline(x)].")
    return tuple(terms)


def read_task(
    loss: Loss, terms: Any, y: Any, tau: Any, lambdas: Any, smoothing: Any, weights: Any
) -> Request:
    terms, tau = _read_terms(terms), checks.levels(tau)
    precision = Precision.of([y, *jax.tree.leaves(terms)], [weights, tau, lambdas, smoothing])
    missing = dict(
        zip(
            text.unique_names(term.name for term in terms),
            (term.missing() for term in terms),
            strict=True,
        )
    )
    y, y_scale, weight, used = read_response(y, weights, missing, precision)
    cast, own = precision.cast, namespace(used, weight)
    # A constant unit keeps weights meaning counts at given lambdas, also under `grad`.
    weight_unit = constant(own.where(used.any(), weight.sum() / own.maximum(used.sum(), 1), 1))
    weight = weight / weight_unit
    structure, rows = assemble(terms, own.where(used.any(), weight, 1))

    problem = pose(structure, rows, y, weight, precision)
    task = Task(structure, problem, y_scale, weight_unit, cast(tau), None, None, loss, len(y))
    return _with_members(task, lambdas, smoothing, used.any())


def one_level(loss: Loss, terms: Any, y: Any, tau: Any, weights: Any) -> Task:
    """The task of an engine's `init` and `step`."""
    task = read_task(loss, terms, y, tau, None, None, weights).task
    if len(task.tau) > 1:
        raise ValueError("init and step are for one level; use jax.vmap for several.")
    return task


def _with_members(task: Task, lambdas: Any, smoothing: Any, some: FloatArray) -> Request:
    xp, cast, count = task.precision.xp, task.precision.cast, len(task.problem.penalty.diagonals)
    given = {"tau": task.tau}
    if lambdas is not None or not count:
        lambdas = cast(checks.non_negative("lambdas", () if lambdas is None else lambdas))
        if lambdas.shape[-1:] not in ((), (count,)):
            raise ValueError(
                f"The last axis of lambdas must have a value for each of the model's {count} "
                f"penalties, in the order of the terms, but its shape is {lambdas.shape}."
            )
        given["lambdas"] = xp.zeros(lambdas.shape[:-1])
    if smoothing is not None:
        given["smoothing"] = smoothing = read_smoothing(task.loss, smoothing)
    batch = checks.common_shape(**given)
    if not math.prod(batch):
        raise ValueError("tau must hold at least one level.")
    tau = xp.broadcast_to(task.tau, batch).ravel()
    sound, width = (tau > 0) & (tau < 1) & some, None
    if lambdas is not None:
        lambdas = xp.broadcast_to(lambdas / task.lambda_unit, (*batch, count))
        lambdas = lambdas.reshape(len(tau), count)
        sound &= ((lambdas >= 0) & (lambdas < np.inf)).all(1)
    if smoothing is not None and not is_traced(smoothing) and not np.any(smoothing):
        width = np.zeros(len(tau), task.precision.dtype)  # Known to be exact, whatever is traced.
    elif smoothing is not None:
        width = xp.broadcast_to(cast(smoothing) / cast(task.y_scale.unit), batch).ravel()
        sound &= (width >= 0) & (width < np.inf)
        width = xp.where(sound, width, 1)
    lambdas = None if lambdas is None else xp.where(sound[:, None], lambdas, 1)
    members = replace(task, tau=xp.where(sound, tau, 0.5), lambdas=lambdas, width=width)
    return Request(members, task.tau, sound, batch)


def cluster_codes(task: Task, cluster: Any, name: str) -> FloatArray:
    """The clusters of the rows, numbered from 0, and padded as they are."""
    codes = cluster if is_traced(cluster) else Labels.read(name, cluster).codes
    weight = task.problem.weight
    if codes.shape != (task.rows,):
        raise ValueError(f"{name} must have a label for each of the fit's {task.rows:,} rows.")
    if not is_traced(codes, weight):
        used = codes[np.asarray(weight)[: task.rows] > 0]
        if (used < 0).any() or (used == used[0]).all():
            raise ValueError(f"{name} must label every row of the fit, with at least two labels.")
        codes = np.searchsorted(np.unique(used), codes).astype(np.int32)
    return namespace(codes).pad(codes, (0, len(weight) - task.rows))


def check_aliasing(task: Task, dropped: FloatArray) -> None:
    """Refuse a fit that dropped a column which the others only nearly span.

    The normal equations lose half the digits, so this looks at a sample of the rows themselves.
    """
    free, dropped = np.array(task.structure.free), np.asarray(dropped)
    if not dropped.any() or len(free) > _MOST_CHECKED:
        return
    design, _, _, weight = jax.tree.map(np.asarray, task.problem)
    used = np.flatnonzero(weight > 0)
    design, places = design.rows(used[:: 1 + len(used) // 5000]), np.arange(len(dropped))
    columns = np.stack([design.times(1.0 * (places == at)) for at in free], 1)
    columns /= np.linalg.norm(columns, axis=0) + 1e-300
    kept, lost = columns[:, ~dropped[free]], columns[:, dropped[free]]
    left = np.linalg.norm(lost - kept @ np.linalg.lstsq(kept, lost)[0], axis=0)
    for at in free[dropped[free]][left > np.finfo(weight.dtype).eps ** 0.6]:
        pairs = zip(task.structure.terms, task.structure.places, strict=True)
        name = next(term.name for term, place in pairs if int(at) in place.free)
        raise ValueError(
            f"{name} is too nearly a combination of other terms to be fitted. Drop it, or measure "
            "its covariate from the middle of its range, as in I((year - 2000)^3)."
        )
