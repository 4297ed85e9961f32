"""Design effects: how many dependent rows tell as much about a term as one independent row.

Dependence within groups matters to a term as far as its covariate is constant within them, which
is Moulton's factor (Moulton 1986, Random group effects and the precision of regression estimates).
The groups are the caller's clusters, or stretches of a covariate along which errors are serial.
"""

from typing import NamedTuple

import numpy as np

from jqr.additive.assembly import Structure
from jqr.additive.problem import Problem
from jqr.core.arrays import scatter_sum
from jqr.core.dispatch import FloatArray, IntArray, namespace

# The fit takes degrees of freedom from the groups' totals, but is taken to leave this share.
_LEAST_SHARE_LEFT = 0.25


class Grouping(NamedTuple):
    """Each row's group, numbered from 0 to below the number of rows, and the rows' weights."""

    group: IntArray
    weight: FloatArray

    def squared_totals(self, values: FloatArray) -> FloatArray:
        """The sum of the squares of the groups' weighted totals."""
        return (scatter_sum(self.weight * values, self.group, len(values)) ** 2).sum()

    @property
    def effective_groups(self) -> FloatArray:
        """The effective number of groups."""
        return self.weight.sum() ** 2 / self.squared_totals(namespace(self).ones_like(self.weight))

    def correlation(self, values: FloatArray) -> FloatArray:
        """The intraclass correlation: that of the values of two rows in one group."""
        xp, weight = namespace(self, values), self.weight
        centred = values - (weight * values).sum() / weight.sum()
        pairs = self.squared_totals(xp.ones_like(weight)) - (weight**2).sum()
        products = self.squared_totals(centred) - ((weight * centred) ** 2).sum()
        most = pairs * (weight * centred**2).sum() / weight.sum()
        return xp.clip(products / xp.where(most > 0, most, np.inf), 0, 1)

    def shares(self, structure: Structure, problem: Problem, theta: FloatArray) -> FloatArray:
        """The intraclass correlation of each term's effect, after the intercept's 1."""
        xp, owner = namespace(self, theta), structure.term_of_coordinate
        effects = (theta * (owner == term) for term in range(1, len(structure.terms) + 1))
        found = [self.correlation(problem.design.times(own)) for own in effects]
        return xp.stack([xp.ones((), theta.dtype), *found])

    def design_effect(self, scores: FloatArray, edf: FloatArray) -> FloatArray:
        """That of the mean, from the rows' scores in a fit that spent `edf` between the groups."""
        xp = namespace(self, scores)
        left = xp.maximum(1 - edf / self.effective_groups, _LEAST_SHARE_LEFT)
        independent = ((self.weight * scores) ** 2).sum()
        ratio = self.squared_totals(scores) / xp.where(independent > 0, independent, np.inf)
        return xp.maximum(ratio / left, 1)


def by_term(design_effect: FloatArray, shares: FloatArray) -> FloatArray:
    """Moulton's factor for the intercept and each term."""
    return 1 + (design_effect - 1) * shares


def cluster_effects(
    clusters: Grouping,
    structure: Structure,
    problem: Problem,
    theta: FloatArray,
    edf: FloatArray,
    scores: FloatArray,
) -> FloatArray:
    """The design effects of the intercept and each term, given a fit and its rows' scores."""
    shares = clusters.shares(structure, problem, theta)
    between = (edf * shares[structure.term_of_coordinate]).sum()
    return by_term(clusters.design_effect(scores, between), shares)
