"""The penalised regressions of the pooled model, all of which share one compiled program."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jqr.additive.assembly import Structure
from jqr.additive.newton import solver
from jqr.additive.newton.marginal_likelihood import Control, FitSettings
from jqr.additive.newton.solver import NewtonFit
from jqr.additive.problem import Problem
from jqr.core.arrays import constant, effective_rows, matmul, pick
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, namespace
from jqr.core.losses import Loss
from jqr.core.parallel import each

# Smoothed over this many standard deviations, the check loss is least squares with a bound on the
# influence of outliers.
_QUADRATIC_WIDTH = 6.0


class Request(NamedTuple):
    """A response, and how to fit it. In a batch, each array has a first axis over the fits."""

    y: FloatArray
    settings: FitSettings


@partial(jax.jit, static_argnames=("loss",))
def _solve(problem: Problem, request: Request, *, loss: Loss) -> NewtonFit:
    return solver.solve(problem._replace(y=request.y), request.settings, loss=loss)


def ridge_terms(structure: Structure) -> np.ndarray:
    """The terms, counted from 1, that have coordinates without a penalty."""
    owners = structure.term_of_coordinate[list(structure.unpenalised)]
    return np.unique(owners[owners > 0])


class Regressor(NamedTuple):
    """A design whose terms have one more penalty each: a ridge on their unpenalised coordinates.

    With it, a whole term can shrink to nothing (Marra and Wood 2011, Practical variable selection
    for generalized additive models). Its lambdas follow the model's own.

    Attributes:
        problem: The design, the weights and all those penalties.
        term_of_penalty: The term of each, counted from 1.
        design_effect: For each penalty, what multiplies the dispersion when its lambda is chosen.
        aliased: The coordinates that are known to be aliased.
    """

    problem: Problem
    term_of_penalty: IntArray
    design_effect: FloatArray
    aliased: BoolArray

    @staticmethod
    def of(
        structure: Structure,
        problem: Problem,
        design_effect: FloatArray,
        aliased: BoolArray,
        *,
        ridge: bool,
    ) -> "Regressor":
        """`design_effect` is by term. Without `ridge` the added penalties are zero."""
        xp, terms, design = namespace(problem), ridge_terms(structure), problem.design
        is_free = np.isin(np.arange(design.shape.size), structure.unpenalised)
        pattern = (structure.term_of_coordinate[None] == terms[:, None]) & is_free[None] & ridge
        # Columns that are written out count by their size, so that their units do not matter.
        sizes = matmul(design.dense**2, problem.weight)
        sizes = xp.pad(sizes, (0, len(design.transform) - len(sizes)), constant_values=1)
        sizes = matmul(sizes, design.transform**2)
        ridges = pattern * xp.pad(sizes, (0, design.shape.size - len(sizes)))[None]
        diagonals = xp.concatenate([problem.penalty.diagonals, ridges])
        owners = np.append(structure.term_of_penalty, terms)
        return Regressor(
            problem._replace(penalty=problem.penalty._replace(diagonals=diagonals)),
            owners,
            design_effect[owners],
            aliased,
        )

    def wary(self, rows: float) -> "Regressor":
        """With a term needing more evidence on few rows: twice as much on this many.

        The marginal likelihood takes its dispersion for known, and so overfits them, as AIC does.
        """
        factor = 1 + (rows / effective_rows(constant(self.problem.weight))) ** 2
        return self._replace(design_effect=factor * self.design_effect)

    def request(
        self,
        y: FloatArray,
        tau: FloatArray | float,
        width: FloatArray | float,
        *,
        start: FloatArray | None = None,
        first_width: FloatArray | float = 0,
        log_ratio: FloatArray | float = 0,
        lambdas: FloatArray | None = None,
        dispersion: FloatArray | float = np.nan,
        rough: BoolArray | bool = True,
        leverages: bool = False,
    ) -> Request:
        """One fit, with the options of a `Control`. The lambdas are chosen unless given."""
        xp, zero = namespace(self, y), 0 * self.design_effect

        def cast(value: FloatArray | float) -> FloatArray:
            return xp.asarray(value, y.dtype)

        control = Control(
            theta=cast(np.zeros(len(self.aliased)) if start is None else start),
            aliased=self.aliased,
            first_width=cast(xp.maximum(first_width, width)),
            chooses_lambdas=xp.asarray(lambdas is None),
            log_ratio=cast(zero + log_ratio),
            design_effect=cast(self.design_effect),
            dispersion=cast(dispersion),
            rough=xp.asarray(rough),
            wants_leverages=xp.asarray(leverages),
        )
        given = cast(zero + 1 if lambdas is None else lambdas)
        return Request(y, FitSettings(cast(tau), given, cast(width), control))

    def mean_request(self, y: FloatArray, log_ratio: FloatArray | float = 0) -> Request:
        """A request for the conditional mean of a response that has no wild values."""
        xp, weight = namespace(self, y), self.problem.weight
        mean = (weight * y).sum() / weight.sum()
        spread = xp.sqrt((weight * (y - mean) ** 2).sum() / weight.sum())
        width = _QUADRATIC_WIDTH * spread + np.finfo(y.dtype).eps ** 0.25
        start = mean * (np.arange(len(self.aliased)) == 0)
        return self.request(y, 0.5, width, start=start, log_ratio=log_ratio)

    def fit_all(self, requests: Request, loss: Loss) -> NewtonFit:
        """The fits of a batch of requests."""
        return each(_solve, (self.problem,), requests, loss=loss)

    def fit(self, request: Request, loss: Loss) -> NewtonFit:
        """The fit of one request."""
        if namespace(self, request) is not np:
            return _solve(self.problem, request, loss=loss)
        return pick(self.fit_all(pick(request, None), loss), 0)
