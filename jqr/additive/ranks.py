"""An order of the rows from which folds, resamples and the spread of atoms are made."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqr.additive.assembly import Structure
from jqr.additive.problem import Problem
from jqr.core.dispatch import FloatArray, IntArray, namespace


def row_ranks(structure: Structure, problem: Problem) -> IntArray:
    """Each row's rank by y, then by the covariates, then by weight. Unused rows come last.

    Rows that tie on all of those are interchangeable. So folds made from the ranks depend neither
    on the order of the rows, nor on units, nor on the bases in which the terms are fitted.
    """
    y, weight = problem.y, problem.weight
    if namespace(problem) is np:
        used = np.asarray(y)[weight > 0]
        tie_breakers = _tie_breakers(structure, problem) if len(np.unique(used)) < len(used) else []
        return np.argsort(np.lexsort([*tie_breakers, y, weight == 0])).astype(np.int32)

    # One sort in a loop compiles in the same time for any number of keys, unlike `lexsort`.
    def sort_by(order: Array, key: Array) -> tuple[Array, None]:
        return order[jnp.argsort(key[order], stable=True)], None

    keys = jnp.stack(
        [jnp.asarray(key, y.dtype) for key in (*_tie_breakers(structure, problem), y, weight == 0)]
    )
    order, _ = lax.scan(sort_by, jnp.arange(len(y), dtype=jnp.int32), keys)
    return jnp.argsort(order).astype(np.int32)


def _tie_breakers(structure: Structure, problem: Problem) -> list[FloatArray]:
    """The weight and every covariate, padded as y is, from the least significant to the most."""
    xp, padding = namespace(problem), (0, len(problem.y) - structure.rows)
    variables = (variable for term in structure.terms for variable in term.variables)
    columns = [column for one in variables for column in one.filled().reshape(structure.rows, -1).T]
    return [problem.weight, *(xp.pad(column, padding) for column in reversed(columns))]
