"""Which of a model's terms enter each of its predictors."""

from typing import NamedTuple

import numpy as np

from jqr.additive.assembly import Structure
from jqr.additive.pooled.model import PooledModel
from jqr.additive.pooled.regression import Regressor
from jqr.additive.problem import Problem

# For `Regressor.wary`. A spread takes more rows to find than a location does.
FEW_FOR_LOCATION, FEW_FOR_SPREAD = 12, 25


class Roles(NamedTuple):
    """The terms of each predictor, counted from 1. They share a design, with the rest at 0."""

    location: tuple[int, ...]
    scale: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def hurdle(self) -> tuple[int, ...]:
        """Those of the probability of an atom at an end: the location's and the scale's."""
        return tuple(sorted({*self.location, *self.scale}))

    @staticmethod
    def held(terms: tuple[int, ...], structure: Structure) -> np.ndarray:
        """Whether each coordinate is neither the intercept nor one of the `terms`'."""
        return ~np.isin(structure.term_of_coordinate, (0, *terms))

    @staticmethod
    def regressor(
        terms: tuple[int, ...], model: PooledModel, structure: Structure, problem: Problem
    ) -> Regressor:
        """For a predictor of these `terms`, each of which can shrink to nothing."""
        regressor = model.regressor(structure, problem, ridge=True)
        return regressor._replace(aliased=Roles.held(terms, structure))
