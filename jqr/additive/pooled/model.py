"""The pooled model y = location(x) + scale(x) error, which every level of a fit shares."""

from typing import NamedTuple

from jqr.additive.assembly import Structure
from jqr.additive.newton.solver import NewtonFit
from jqr.additive.pooled.atoms import Atoms
from jqr.additive.pooled.errors import ErrorLaw
from jqr.additive.pooled.regression import Regressor
from jqr.additive.problem import Problem
from jqr.core.arrays import constant
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, namespace
from jqr.core.losses import Loss
from jqr.linalg.design import Design

# The relative error of the additive scale, from what estimation explains to what it cannot.
_MISFIT = 0.08, 0.16


class Predictor(NamedTuple):
    """An additive predictor: its coordinates, their edf, and its `Regressor`'s lambdas."""

    theta: FloatArray
    edf: FloatArray
    lambdas: FloatArray
    dispersion: FloatArray

    @staticmethod
    def of(fit: NewtonFit) -> "Predictor":
        return Predictor(fit.theta, fit.edf, fit.lambdas, fit.dispersion)


class DepartureChoices(NamedTuple):
    """What each level chose for its departure from the pooled model. The fits' axes lead."""

    lambdas: FloatArray  # As a `Regressor` has them.
    start: FloatArray  # The coordinates that the departure is shrunk toward.


class PooledModel(NamedTuple):
    """A fitted location and scale model, in standard units. Arrays over rows are padded.

    Attributes:
        atoms: The response's atoms, or None if it is known to have none.
        rank: (rows,). The order by which rows are spread over their atoms' intervals.
        location: It minimises the loss at `location_tau` and `location_width` of the residuals
            over their scales.
        log_scale: The logarithm of the scale.
        scale: (rows,). It is about the standard deviation, for normal errors.
        additive_scale: The coordinates of the sum of terms that is nearest to the scale.
        leave_one_out: (rows,). What leaving a row out of the location adds to its error.
        errors: The distribution of those leave-one-out errors.
        design_effect: That of the intercept, and then of each term.
        aliased: The coordinates that are held at 0.
    """

    atoms: Atoms | None
    rank: IntArray | None
    location: Predictor
    location_tau: FloatArray
    location_width: FloatArray
    log_scale: Predictor
    scale: FloatArray
    additive_scale: FloatArray
    leave_one_out: FloatArray
    errors: ErrorLaw
    design_effect: FloatArray
    aliased: BoolArray

    def with_rows(self, rows: int, length: int) -> "PooledModel":
        """With the caller's `rows` padded to another length."""

        def resized(values: FloatArray) -> FloatArray:
            return namespace(values).pad(values[:rows], (0, length - rows), "edge")

        rank = None if self.rank is None else resized(self.rank)
        return self._replace(
            rank=rank, scale=resized(self.scale), leave_one_out=resized(self.leave_one_out)
        )

    def latent(self, problem: Problem) -> Problem:
        """The problem with the atoms of its response spread out."""
        if self.atoms is None or self.rank is None:
            return problem
        return problem._replace(y=self.atoms.spread(problem.y, self.rank))

    def typical_scale(self, problem: Problem) -> FloatArray:
        """The geometric mean of the scale."""
        xp = namespace(self, problem)
        return xp.exp((problem.weight * xp.log(self.scale)).sum() / problem.weight.sum())

    def loss_weight(self, problem: Problem, loss: Loss) -> FloatArray:
        """The departures' weights, for a standardised problem.

        Where the terms can follow the scale, every row counts by its precision. Where they cannot,
        no fit suits all rows, and these weights turn the loss back into the caller's own.
        """
        xp = namespace(self, problem)
        misfit = problem.mean((problem.design.times(self.additive_scale) - 1) ** 2) ** 0.5
        share = xp.clip((misfit - _MISFIT[0]) / (_MISFIT[1] - _MISFIT[0]), 0, 1)
        return (self.scale / self.typical_scale(problem)) ** (share * loss.power)

    def scale_at(self, design: Design) -> FloatArray:
        """The scale at other rows. It stays within its range over the rows of the fit."""
        xp = namespace(self, design)
        low, high = xp.log(self.scale.min()), xp.log(self.scale.max())
        return xp.exp(xp.clip(design.times(self.log_scale.theta), low, high))

    def regressor(self, structure: Structure, problem: Problem, *, ridge: bool) -> Regressor:
        """With this model's design effects. A `ridge` lets whole terms shrink to nothing."""
        return Regressor.of(structure, problem, self.design_effect, self.aliased, ridge=ridge)

    def departure_regressor(self, structure: Structure, problem: Problem, loss: Loss) -> Regressor:
        """For a standardised problem, with the weights that give the caller's own loss."""
        weight = problem.weight * constant(self.loss_weight(problem, loss))
        return self.regressor(structure, problem._replace(weight=weight), ridge=True)
