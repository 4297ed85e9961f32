"""The quantiles of mixtures of normals, by Newton's method within a bracket."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import erfc, ndtri

from jqr.core.dispatch import FloatArray, compiled
from jqr.core.threads import on_cpu

_MOST_STEPS = 200  # Newton needs about ten. Bisection alone would reach rounding within these.
_ROUNDING = 16  # The error of a sum of tail probabilities, in units of eps.
_GPU_BATCH = 4096  # Mixtures solved together. On a CPU each stops as soon as it has converged.


class _Search(NamedTuple):
    lower: Array
    upper: Array
    point: Array
    last_step: Array
    earlier_step: Array  # The one before that.
    done: Array
    steps: Array


def _normal_cdf(z: Array) -> Array:
    return erfc(-z * 0.5**0.5) / 2


def _quantiles(weights: Array, means: Array, deviations: Array, z: Array) -> Array:
    """Those of one mixture. Upper ones are lower ones of its mirror image, to keep their digits."""
    sign, eps = jnp.where(z > 0, -1, 1).astype(z.dtype), _ROUNDING * jnp.finfo(z.dtype).eps
    weights, means, deviations = weights[:, None], means[:, None] * sign[None], deviations[:, None]
    level = _normal_cdf(-abs(z))

    def first_to_hold(mass: Array) -> Array:
        """The least point below which one component has this mass."""
        return (means + deviations * ndtri(jnp.minimum(mass[None] / weights, 1))).min(0)

    def improved(old: _Search) -> _Search:
        standard = (old.point[None] - means) / deviations
        cdf = (weights * _normal_cdf(standard)).sum(0)
        density = (weights / deviations * jnp.exp(-(standard**2) / 2)).sum(0) / (2 * np.pi) ** 0.5
        excess = jnp.log(cdf / level)
        lower = jnp.where(excess < 0, old.point, old.lower)
        upper = jnp.where(excess < 0, old.upper, old.point)
        newton = old.point - excess * cdf / density
        # Steps must halve, or Newton could jump to and fro across a narrow component for ever.
        helps = (lower <= newton) & (newton <= upper)
        helps &= abs(newton - old.point) < old.earlier_step / 2
        point = jnp.where(helps, newton, (lower + upper) / 2)
        step = abs(point - old.point)
        solved = old.done | (abs(excess) <= eps)
        done = solved | ~(step > eps * abs(point))
        point = jnp.where(solved, old.point, point)
        return _Search(lower, upper, point, step, old.last_step, done, old.steps + 1)

    # At the quantile no component has more than the level's mass, and one has at least its share.
    lower = first_to_hold(level / len(weights))
    upper = jnp.minimum(first_to_hold(level), (means - deviations * abs(z)[None]).max(0))
    unlimited, done = jnp.full_like(z, jnp.inf), jnp.zeros(z.shape, bool)
    start = _Search(lower, upper, upper, unlimited, unlimited, done, jnp.int32(0))
    end = lax.while_loop(lambda now: ~now.done.all() & (now.steps < _MOST_STEPS), improved, start)
    return sign * end.point


@compiled
def mixture_quantiles(
    weights: FloatArray, means: FloatArray, deviations: FloatArray, z: FloatArray
) -> FloatArray:
    """The quantiles of mixtures of normals at the levels Phi(z).

    Args:
        weights, means, deviations: (..., components).
        z: (levels,). Normal scores, from -6 to 6.

    Returns:
        (..., levels).

    Example:
        >>> mixture_quantiles(np.ones(1), np.array([3.0]), np.array([2.0]), np.array([-6.0, 1.0]))
        array([-9.,  5.])
    """
    scores = jnp.asarray(z, means.dtype)
    flat = [jnp.reshape(part, (-1, means.shape[-1])) for part in (weights, means, deviations)]
    batch = None if on_cpu() else _GPU_BATCH
    found = lax.map(lambda own: _quantiles(own[0], own[1], own[2], scores), flat, batch_size=batch)
    return found.reshape(*means.shape[:-1], len(scores))
