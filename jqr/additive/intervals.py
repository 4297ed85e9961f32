"""Confidence limits for curves and effects, from the uncertainty of theta."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from jqr.additive.engine import Uncertainty
from jqr.additive.marginal import fewest_clusters
from jqr.additive.pooled.model import PooledModel
from jqr.additive.prediction import NewRows, Predictions, on_atoms
from jqr.additive.task import Task
from jqr.core.arrays import constant, effective_rows, matmul
from jqr.core.dispatch import BoolArray, FloatArray, Precision, namespace
from jqr.core.losses import normal_quantile
from jqr.core.parallel import each
from jqr.linalg.blocks import BlockMatrix
from jqr.linalg.design import Design
from jqr.linalg.gram import quadratic_forms

_DRAWS = 2000  # With this many, a simultaneous band's critical value is good to about 1.5%.
_MOST_STRETCH = 1 / 3  # In the logarithm. Beyond it the unknown terms of third order matter.


def row_variance(design: Design, centre: Array | None, covariance: BlockMatrix) -> Array:
    """(z_i - centre)' V (z_i - centre) for each row."""
    variance = quadratic_forms(design, covariance)
    if centre is not None:
        product = covariance.times(centre)
        variance += (centre * product).sum() - 2 * design.times(product)
    return jnp.maximum(variance, 0)


def _square_root(matrix: Array) -> Array:
    values, vectors = jnp.linalg.eigh(matrix)
    return matmul(vectors * jnp.sqrt(jnp.maximum(values, 0))[..., None, :], vectors.mT)


def critical_value(
    design: Design, centre: Array | None, covariance: BlockMatrix, coverage: Array
) -> Array:
    """The quantile of the largest standardised error, by simulation with a fixed key.

    The grouped effects are drawn independently of the rest, which can only widen the band. See
    Ruppert, Wand and Carroll (2003), Semiparametric Regression, section 6.5.
    """
    independent = covariance._replace(cross=0 * covariance.cross)
    deviation = jnp.sqrt(row_variance(design, centre, independent))
    root = independent._replace(
        core=_square_root(covariance.core), groups=_square_root(covariance.groups)
    )

    def largest(key: Array) -> Array:
        error = root.times(jax.random.normal(key, (design.shape.size,), deviation.dtype))
        errors = abs(design.times(error) - (0 if centre is None else (centre * error).sum()))
        return jnp.where(deviation > 0, errors / deviation, 0).max()

    return jnp.quantile(lax.map(largest, jax.random.split(jax.random.key(0), _DRAWS)), coverage)


@partial(jax.jit, static_argnames=("simultaneous",))
def _half_widths(
    design: Design,
    centre: Array | None,
    scale: Array | None,
    coverage: Array,
    fit: Uncertainty,
    *,
    simultaneous: bool,
) -> Array:
    """Half-widths of normal limits for (z_i - centre)' theta, of shape (rows,), for one fit."""
    critical, covariance = ndtri((1 + coverage) / 2), fit.covariance
    variance = row_variance(design, centre, covariance)
    if fit.relative is not None and scale is not None:
        variance += scale**2 * row_variance(design, centre, fit.relative)
        typical = jnp.exp(2 * jnp.log(scale).mean())
        covariance = covariance.plus(jax.tree.map(typical.__mul__, fit.relative))
    if simultaneous:
        critical = jnp.maximum(critical, critical_value(design, centre, covariance, coverage))
    return critical * jnp.sqrt(variance)


def half_widths(
    task: Task,
    uncertainty: Uncertainty,
    design: Design,
    centre: FloatArray | None,
    coverage: FloatArray,
    *,
    simultaneous: bool,
    of_effect: bool = False,
) -> FloatArray:
    """In the caller's units, as (fits, rows). An effect is shown where the scale is typical."""
    precision, model, scale = Precision.of([design.value], [coverage]), uncertainty.pooled, None
    rows, design = (
        design.dense.shape[1],
        design.padded() if design is not task.problem.design else design,
    )
    if model is not None and uncertainty.relative is not None:
        scale = (
            model.typical_scale(task.problem) + 0 * design.dense[0]
            if of_effect
            else model.scale_at(design)
        )
    shared = constant((design, centre, scale, precision.cast(coverage)))
    fits = uncertainty._replace(pooled=None, centre=None)
    half = each(_half_widths, shared, fits, simultaneous=bool(simultaneous))
    return half[:, :rows] * precision.cast(task.y_scale.unit)


def _stretch(task: Task, model: PooledModel, design: Design, half: FloatArray) -> FloatArray:
    """What multiplies a quantile's upper half-width, and divides its lower one.

    Limits from order statistics are equally far from the level in probability, so they reach
    further on the side where the density falls. This is that correction, to second order.
    """
    xp, scale = namespace(half), model.scale_at(design)[None, : half.shape[1]] * task.y_unit
    logs = xp.nan_to_num(model.errors.decay(task.tau)[:, None] * half / (2 * scale))
    return constant(xp.exp(xp.clip(logs, -_MOST_STRETCH, _MOST_STRETCH)))


def unbounded(task: Task, tau: FloatArray, coverage: FloatArray) -> tuple[BoolArray, BoolArray]:
    """Whether all the rows could well lie above the true quantile, and whether all could below.

    They then set no limit on that side.
    """
    count, miss = effective_rows(task.problem.weight), 1 - coverage
    return (1 - tau) ** count > miss, tau**count > miss


def limits(
    task: Task,
    theta: FloatArray,
    uncertainty: Uncertainty,
    rows: NewRows,
    coverage: FloatArray,
    *,
    simultaneous: bool,
) -> tuple[FloatArray, FloatArray]:
    """The lower and upper limits about each level's own curve, as (fits, rows)."""
    rows = rows._replace(known_design=rows.design(task))
    found = Predictions.of(task, theta if uncertainty.centre is None else uncertainty.centre, rows)
    half = half_widths(
        task, uncertainty, rows.design(task), None, coverage, simultaneous=simultaneous
    )
    xp, half = namespace(half), half[:, : len(rows.missing)]
    if found.marginal_shift is not None:  # It is about as uncertain as the effects' variance.
        half = xp.hypot(
            half,
            normal_quantile((1 + coverage) / 2)
            * found.marginal_shift
            / fewest_clusters(task) ** 0.5,
        )
    below = above = half
    if task.loss.kinked and uncertainty.pooled is not None:
        stretch = _stretch(task, uncertainty.pooled, rows.design(task), half)
        least = 1 if simultaneous else 0  # A band's critical value is that of symmetric limits.
        below, above = (half * xp.maximum(factor, least) for factor in (1 / stretch, stretch))
    lower, upper = found.latent - below, found.latent + above
    if task.loss.kinked:
        no_lower, no_upper = unbounded(task, task.tau[:, None], coverage)
        lower, upper = lower - xp.where(no_lower, np.inf, 0), upper + xp.where(no_upper, np.inf, 0)
    return on_atoms(task, uncertainty.pooled, lower), on_atoms(task, uncertainty.pooled, upper)
