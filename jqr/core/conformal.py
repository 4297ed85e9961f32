"""Split conformal calibration: the order statistic that a new score is beyond rarely enough."""

import numpy as np

from jqr.core.dispatch import FloatArray, namespace

_ROUNDING = 16  # In machine epsilons: (n + 1) tau within this of a whole number is that number.


def conformal_score(ordered: FloatArray, tau: FloatArray) -> FloatArray:
    """The score that stands for each level, or an infinity if the scores are too few.

    A new exchangeable score exceeds that of a level of 1/2 or more with probability at most
    1 - tau, and is below that of a lower level with probability at most tau.

    Args:
        ordered: The held-out scores in order, with any NaN last.
        tau: Levels of any shape.

    References:
        Romano, Patterson and Candes (2019), Conformalized quantile regression, theorem 2.
    """
    xp, count = namespace(ordered, tau), (ordered == ordered).sum(dtype=tau.dtype)
    place, slack = (count + 1) * tau, _ROUNDING * np.finfo(tau.dtype).eps * (count + 1)
    rank = xp.where(tau < 0.5, xp.floor(place + slack), xp.ceil(place - slack))
    found = xp.asarray(ordered)[xp.clip(rank - 1, 0, len(ordered) - 1).astype(np.int32)]
    return xp.where(rank < 1, -np.inf, xp.where(rank > count, np.inf, found))
