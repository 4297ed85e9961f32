"""The numbers that a solver sees: the design, the penalties, the response and the weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqr.additive.assembly import Structure
from jqr.core.arrays import effective_rows, matmul
from jqr.core.dispatch import BoolArray, FloatArray, Precision, namespace
from jqr.linalg.design import Design, DesignShape
from jqr.linalg.penalty import Penalty
from jqr.terms.base import Rows, Term

# Fewest regions for which the banded Cholesky factor repays its compilation within a few fits.
_LEAST_BANDED_REGIONS = 768
# The check of aliased columns is a dense least-squares fit, which these limits keep quick.
_MOST_CHECKED_COLUMNS, _CHECKED_ROWS = 500, 5000
_SPANNED_POWER = 0.6  # A unit column is spanned if its residual is under eps to this power.


class Problem(NamedTuple):
    """The data of sum_i weight_i rho(y_i - z_i' theta) + theta' S theta, in standard units.

    Attributes:
        design: Z. For NumPy input it has extra rows, as padding.
        penalty: The matrices K_j in S = sum_j lambda_j K_j.
        y: (rows,). It is 0 in rows that are dropped or padding.
        weight: (rows,). It is 0 in those rows, and has mean 1 over the others.
    """

    design: Design
    penalty: Penalty
    y: FloatArray
    weight: FloatArray

    @staticmethod
    def of(
        structure: Structure,
        rows: Sequence[Rows],
        y: FloatArray,
        weight: FloatArray,
        precision: Precision,
    ) -> "Problem":
        """The problem for what `assemble` returns, cast and padded."""

        def cast(values: FloatArray) -> FloatArray:
            return precision.cast(values) if values.dtype.kind == "f" else values

        design = structure.design(rows, precision, len(y)).padded()
        padding = 0, design.dense.shape[1] - len(y)
        y, weight = (precision.xp.pad(precision.cast(values), padding) for values in (y, weight))
        return Problem(design, jax.tree.map(cast, structure.penalty), y, weight)

    def with_banded_field(self, least: int = _LEAST_BANDED_REGIONS) -> "Problem":
        """The same problem, with a field of `least` regions or more set for a banded factor.

        The regions become the design's groups, unless it has groups already. An inverse then lacks
        its entries between regions, which a fit does not need, but intervals do.
        """
        shape = self.design.shape
        regions = 0 if self.penalty.band is None else len(self.penalty.band.position)
        if shape.per_group or regions < max(least, 1):
            return self
        shape = DesignShape(shape.core_entries - 1, 1, shape.core - regions, regions)
        return self._replace(design=replace(self.design, shape=shape))

    def residual(self, theta: Array) -> Array:
        """y - Z theta."""
        return jnp.subtract(self.y, self.design.times(theta))

    def mean[A: FloatArray](self, values: A) -> A:
        """The weighted mean over the rows, which are on the last axis."""
        xp = namespace(self.weight, values)
        return xp.divide(
            matmul(xp.asarray(values, self.weight.dtype), self.weight), self.weight.sum()
        )

    def within_used(self, values: FloatArray) -> FloatArray:
        """Values by row, kept within their range over the rows that have weight."""
        xp, used = namespace(self, values), self.weight > 0
        return xp.clip(
            values, xp.where(used, values, np.inf).min(), xp.where(used, values, -np.inf).max()
        )

    def standardised(self, scale: FloatArray) -> "Problem":
        """With each row of the design and the response divided by its `scale`."""
        dense, value = (part / scale[None] for part in (self.design.dense, self.design.value))
        return self._replace(
            design=replace(self.design, dense=dense, value=value), y=self.y / scale
        )

    def with_terms(
        self, structure: Structure, terms: Sequence[Term]
    ) -> tuple[Structure, "Problem"]:
        """The structure and the problem, once the structure's terms have other spline bases."""
        y, weight = self.y[: structure.rows], self.weight[: structure.rows]
        xp = namespace(self)
        structure, rows = structure.with_terms(terms, xp.asarray(structure.weight, y.dtype))
        return structure, Problem.of(structure, rows, y, weight, Precision(xp, y.dtype))

    @property
    def effective_rows(self) -> Array:
        """Kish's effective sample size."""
        return effective_rows(jnp.asarray(self.weight))


def check_aliasing(structure: Structure, problem: Problem, aliased: BoolArray) -> None:
    """Refuse a fit that treated a column as aliased which the others only nearly span.

    The normal equations lose half the digits, so this looks at a sample of the rows themselves.
    """
    unpenalised, aliased = np.array(structure.unpenalised), np.asarray(aliased)
    if not aliased.any() or len(unpenalised) > _MOST_CHECKED_COLUMNS:
        return
    design, weight = jax.tree.map(np.asarray, (problem.design, problem.weight))
    used, coordinates = np.flatnonzero(weight > 0), np.arange(len(aliased))
    design = design.rows(used[:: 1 + len(used) // _CHECKED_ROWS])
    columns = np.stack([design.times(1.0 * (coordinates == one)) for one in unpenalised], 1)
    columns /= np.linalg.norm(columns, axis=0) + np.finfo(np.float64).tiny
    is_dropped = aliased[unpenalised]
    kept, dropped = columns[:, ~is_dropped], columns[:, is_dropped]
    distance = np.linalg.norm(dropped - kept @ np.linalg.lstsq(kept, dropped)[0], axis=0)
    for one in unpenalised[is_dropped][distance > np.finfo(weight.dtype).eps ** _SPANNED_POWER]:
        pairs = zip(structure.terms, structure.places, strict=True)
        name = next(term.name for term, place in pairs if int(one) in place.coordinates)
        raise ValueError(
            f"{name} is too nearly a combination of other terms to be fitted. Drop it, or measure "
            "its covariate from the middle of its range, as in I((year - 2000)^3)."
        )
