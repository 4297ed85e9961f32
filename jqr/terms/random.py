"""Random intercepts and slopes."""

from typing import ClassVar, override

import numpy as np
from numpy.typing import ArrayLike

from jqr.core.dispatch import FloatArray, namespace
from jqr.terms.base import Basis, Rows, Syntax, Term
from jqr.terms.variables import Labels, Levels, multiplier


def random(
    cluster: ArrayLike,
    *,
    by: ArrayLike | None = None,
    levels: Levels | None = None,
    name: str = "random",
) -> Term:
    """An intercept for each cluster, or a slope on `by`, under a ridge penalty.

    An unseen cluster has effect 0.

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
    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        return Basis(np.ones((1, len(self.factors[0].labels))))
