"""Half-widths of confidence limits for rows of a design, from the covariance of theta."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jqr.core.arrays import matmul
from jqr.linalg.blocks import Blocks
from jqr.linalg.design import Design
from jqr.linalg.gram import quadratic

_DRAWS = 2000  # Behind a simultaneous band; its critical value is then good to about 1.5%.


def _variance(design: Design, centre: Array | None, covariance: Blocks) -> Array:
    variance = quadratic(design, covariance)
    if centre is not None:
        pulled = covariance.times(centre)
        variance += (centre * pulled).sum() - 2 * design.times(pulled)
    return jnp.maximum(variance, 0)


def _critical(design: Design, centre: Array | None, covariance: Blocks, coverage: Array) -> Array:
    """The quantile of the largest standardised error, by simulation with a fixed key.

    Grouped effects are drawn apart from the rest, which can only widen the band.
    """
    apart = Blocks(covariance.core, 0 * covariance.cross, covariance.groups)
    deviation = jnp.sqrt(_variance(design, centre, apart))

    def root(matrix: Array) -> Array:
        values, vectors = jnp.linalg.eigh(matrix)
        return matmul(vectors * jnp.sqrt(jnp.maximum(values, 0))[..., None, :], vectors.mT)

    roots = apart._replace(core=root(apart.core), groups=root(apart.groups))

    def largest(key: Array) -> Array:
        error = roots.times(jax.random.normal(key, (design.shape.size,), deviation.dtype))
        errors = abs(design.times(error) - (0 if centre is None else (centre * error).sum()))
        return jnp.where(deviation > 0, errors / deviation, 0).max()

    return jnp.quantile(lax.map(largest, jax.random.split(jax.random.key(0), _DRAWS)), coverage)


@partial(jax.jit, static_argnames=("simultaneous",))
def half_widths(
    design: Design, centre: Array | None, coverage: Array, covariance: Blocks, *, simultaneous: bool
) -> Array:
    """For each row of the design minus `centre`, if there is one."""
    factor = ndtri((1 + coverage) / 2)
    if simultaneous:
        factor = jnp.maximum(factor, _critical(design, centre, covariance, coverage))
    return factor * jnp.sqrt(_variance(design, centre, covariance))
