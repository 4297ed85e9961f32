"""Half-widths of confidence limits for rows of a design, from the covariance of theta."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jqr.core.arrays import matmul
from jqr.linalg.blocks import BlockMatrix
from jqr.linalg.design import Design
from jqr.linalg.gram import quadratic_forms

_DRAWS = 2000  # With this many, a simultaneous band's critical value is good to about 1.5%.


def _variance(design: Design, centre: Array | None, covariance: BlockMatrix) -> Array:
    """(z_i - centre)' V (z_i - centre) for each row."""
    variance = quadratic_forms(design, covariance)
    if centre is not None:
        product = covariance.times(centre)
        variance += (centre * product).sum() - 2 * design.times(product)
    return jnp.maximum(variance, 0)


def _square_root(matrix: Array) -> Array:
    values, vectors = jnp.linalg.eigh(matrix)
    return matmul(vectors * jnp.sqrt(jnp.maximum(values, 0))[..., None, :], vectors.mT)


def _critical_value(
    design: Design, centre: Array | None, covariance: BlockMatrix, coverage: Array
) -> Array:
    """The quantile of the largest standardised error, by simulation with a fixed key.

    The grouped effects are drawn independently of the rest, which can only widen the band. See
    Ruppert, Wand and Carroll (2003), Semiparametric Regression, section 6.5.
    """
    independent = covariance._replace(cross=0 * covariance.cross)
    deviation = jnp.sqrt(_variance(design, centre, independent))
    root = independent._replace(
        core=_square_root(covariance.core), groups=_square_root(covariance.groups)
    )

    def largest(key: Array) -> Array:
        error = root.times(jax.random.normal(key, (design.shape.size,), deviation.dtype))
        errors = abs(design.times(error) - (0 if centre is None else (centre * error).sum()))
        return jnp.where(deviation > 0, errors / deviation, 0).max()

    return jnp.quantile(lax.map(largest, jax.random.split(jax.random.key(0), _DRAWS)), coverage)


@partial(jax.jit, static_argnames=("simultaneous",))
def half_widths(
    design: Design,
    centre: Array | None,
    coverage: Array,
    covariance: BlockMatrix,
    *,
    simultaneous: bool,
) -> Array:
    """Half-widths of normal limits for (z_i - centre)' theta, of shape (rows,), for one fit."""
    critical = ndtri((1 + coverage) / 2)
    if simultaneous:
        critical = jnp.maximum(critical, _critical_value(design, centre, covariance, coverage))
    return critical * jnp.sqrt(_variance(design, centre, covariance))
