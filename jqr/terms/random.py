"""Random intercepts and slopes."""

from dataclasses import replace
from typing import ClassVar, Self, override

import numpy as np
from numpy.typing import ArrayLike

from jqr.core.dispatch import FloatArray, namespace
from jqr.terms.base import Basis, Rows, Syntax, Term
from jqr.terms.variables import UNSEEN, Labels, Levels, multiplier


def random(
    cluster: ArrayLike,
    *,
    by: ArrayLike | None = None,
    levels: Levels | None = None,
    name: str = "random",
) -> Term:
    """An intercept for each cluster, or a slope on `by`, under a ridge penalty.

    For an unseen cluster, a model predicts the marginal quantile or expectile.

    Args:
        cluster: Each row's label, (rows,).
        by: Numbers that multiply the effect, (rows,).
        levels: The clusters, or their number if they are 0, 1, 2 and so on. A traced `cluster`
            needs it.
        name: What summaries and plots call the term.

    Returns:
        A term with a coefficient for each cluster, and one penalty.

    References:
        Ruppert, Wand and Carroll (2003), Semiparametric Regression, chapter 4.

    Example:
        >>> random(["b", "a", "b"]).rows().index.ravel().tolist()
        [1, 0, 1]
    """
    clusters = Labels.read(name, cluster, levels, closed=False)
    return RandomEffect((clusters, *multiplier(name, by)), name)


class RandomEffect(Term):
    """b_cluster, or b_cluster u, with the penalty sum b^2."""

    syntax: ClassVar = Syntax("re", random, ("labels",), by="numbers")

    @property
    @override
    def multipliers(self) -> int:
        return len(self.numbers)

    @override
    def rows(self) -> Rows:
        (cluster,) = self.factors
        slope = self.numbers[0].filled() if self.multipliers else 1.0
        value = namespace(self).where(cluster.codes >= 0, slope, 0)
        return Rows(cluster.filled()[:, None], value[:, None])

    @override
    def marginal(self) -> Self:
        (cluster,) = self.factors
        codes = namespace(cluster).where(cluster.missing(), cluster.codes, UNSEEN)
        return replace(self, variables=(replace(cluster, codes=codes), *self.numbers))

    @override
    def unseen(self) -> FloatArray:
        slope = self.numbers[0].filled() if self.multipliers else 1.0
        return namespace(self).where(self.factors[0].codes == UNSEEN, slope, 0)

    @override
    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        return Basis(np.ones((1, len(self.factors[0].labels))))
