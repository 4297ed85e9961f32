"""An order of the rows from which folds and resamples are made."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqr.additive.task import Task
from jqr.core.dispatch import FloatArray, IntArray


def row_ranks(task: Task) -> IntArray:
    """Each row's rank by y, then by the covariates, then by weight. Unused rows come last.

    Rows that tie on all of those are interchangeable. So folds made from the ranks depend neither
    on the order of the rows, nor on units, nor on the bases in which the terms are fitted.
    """
    y, weight = task.problem.y, task.problem.weight
    if task.precision.xp is np:
        used = np.asarray(y)[weight > 0]
        tie_breakers = _tie_breakers(task) if len(np.unique(used)) < len(used) else []
        return np.argsort(np.lexsort([*tie_breakers, y, weight == 0])).astype(np.int32)

    # One sort in a loop compiles in the same time for any number of keys, unlike `lexsort`.
    def sort_by(order: Array, key: Array) -> tuple[Array, None]:
        return order[jnp.argsort(key[order], stable=True)], None

    keys = jnp.stack([task.precision.cast(key) for key in (*_tie_breakers(task), y, weight == 0)])
    order, _ = lax.scan(sort_by, jnp.arange(len(y), dtype=jnp.int32), keys)
    return jnp.argsort(order).astype(np.int32)


def _tie_breakers(task: Task) -> list[FloatArray]:
    """The weight and every covariate, padded as y is, from the least significant to the most."""
    xp, padding = task.precision.xp, (0, len(task.problem.y) - task.rows)
    variables = (variable for term in task.structure.terms for variable in term.variables)
    columns = [column for one in variables for column in one.filled().reshape(task.rows, -1).T]
    return [task.problem.weight, *(xp.pad(column, padding) for column in reversed(columns))]
