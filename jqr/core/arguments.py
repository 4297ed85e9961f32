"""The arguments that every fit shares: the response, the weights and the smoothing."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from jqr.core import checks
from jqr.core.alignment import aligned, index_of
from jqr.core.dispatch import BoolArray, FloatArray, Precision, is_traced, namespace
from jqr.core.losses import Loss
from jqr.core.scaling import Scale, standardised


class Response(NamedTuple):
    """The response in standard units, by row. A row that is not `used` has y and weight 0."""

    y: FloatArray
    scale: Scale
    weight: FloatArray  # As given, and in NumPy unless it or the choice of rows is traced.
    used: BoolArray


def read_response(
    y: ArrayLike, weights: ArrayLike | None, missing: Mapping[str, BoolArray], precision: Precision
) -> Response:
    """Check y and the weights, and drop the rows where they or a covariate are missing.

    `missing` has each covariate's flags by its name.
    """
    y, weights = checks.not_infinite("y", y), aligned("weights", weights, index_of(y))
    weight = np.ones(y.shape) if weights is None else checks.weights(weights)
    if not y.size:
        raise ValueError("y has no rows.")
    others = {**missing} if weights is None else {**missing, "weights": weight}
    if y.ndim != 1 or any(values.shape != y.shape for values in others.values()):
        shapes = "".join(f", {name} {values.shape}" for name, values in others.items())
        raise ValueError(
            f"The data must be vectors of one length, with a row for each observation, not y "
            f"{y.shape}{shapes}. Flatten a column with ravel(); map over data sets with jax.vmap."
        )
    weight = weight if is_traced(weight) else np.asarray(weight, np.float64)
    flags, seen = list(missing.values()), y
    if not is_traced(flags, y, weight):
        flags, seen = jax.tree.map(np.asarray, (flags, y))
    xp = namespace(flags, seen, weight)
    used = checks.complete_rows(xp.stack([~xp.isfinite(seen), *flags]).any(0), weight)
    y, scale = standardised(y, used, precision, robust=True)
    return Response(precision.xp.where(used, y, 0), scale, xp.where(used, weight, 0), used)


def read_smoothing(loss: Loss, smoothing: ArrayLike | None) -> FloatArray | None:
    """The width of the smoothed loss in the units of y, if one was given."""
    if smoothing is None:
        return None
    smoothing = checks.non_negative("smoothing", smoothing)
    if not loss.kinked and (is_traced(smoothing) or np.any(smoothing)):
        raise ValueError(f"smoothing is for quantiles: the {loss.name} loss is smooth as it is.")
    return smoothing if loss.kinked else None  # An expectile fit reports zeros.
