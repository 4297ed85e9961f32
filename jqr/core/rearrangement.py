"""Rearrangement: sorting curves so that a higher level never lies below a lower one.

References:
    Chernozhukov, Fernandez-Val and Galichon (2010), Quantile and probability curves without
    crossing.
"""

import math

import jax
import numpy as np

from jqr.core.dispatch import FloatArray, IntArray, is_traced, namespace


def stacked_axes(fit: object, scalar: FloatArray) -> int:
    """The number of leading axes that `jax.vmap` or `for_each` has added to a fit.

    Args:
        fit: The pytree that a fitting function returned.
        scalar: A leaf of it that has no axes in a single call, so that its shape is the stack's.
    """
    stack = np.shape(scalar)
    if stack and any(np.shape(leaf)[: len(stack)] != stack for leaf in jax.tree.leaves(fit)):
        raise ValueError("Fits must be stacked along their first axes, as with out_axes=0.")
    return len(stack)


def rearrange(
    curves: FloatArray, tau: FloatArray, batch: tuple[int, ...], stacked: int = 0
) -> FloatArray:
    """Sort curves into the order of their levels, along the axes on which the levels vary.

    NaN stays in place, and the other values share out the remaining places.

    Args:
        curves: Of shape `batch` followed by the shape of the points.
        tau: The levels: the stacked axes, followed by the shape that the fitting call was given.
        batch: The stacked axes, followed by the batch shape of one call.
        stacked: The number of axes over separate calls, along which nothing is sorted.

    Returns:
        The sorted curves, in the same shape.
    """
    xp = namespace(curves, tau)
    padding, points = (1,) * (len(batch) - tau.ndim), (1,) * (curves.ndim - len(batch))
    tau = tau.reshape(tau.shape[:stacked] + padding + tau.shape[stacked:] + points)
    own_axes = tuple(range(stacked, tau.ndim))
    levels = tau if is_traced(tau) else np.asarray(tau)
    varies = {
        axis: (namespace(levels).diff(levels, axis=axis) != 0).any(own_axes, keepdims=True)
        for axis in own_axes
        if tau.shape[axis] > 1
    }
    axes = [axis for axis, flag in varies.items() if is_traced(flag) or flag.any()]
    if not axes or not curves.size:
        return curves
    front, sizes = range(len(axes)), [curves.shape[axis] for axis in axes]

    def flattened(values: FloatArray) -> FloatArray:
        moved = xp.moveaxis(xp.broadcast_to(values, curves.shape), axes, front)
        return moved.reshape(math.prod(sizes), -1)

    # Whether the levels vary along an axis may be unknown until run time, or differ between
    # stacked calls. Where they do not, each index on that axis is a group that is sorted apart.
    index = np.indices(tau.shape, np.int32, sparse=True)
    groups = [
        flattened(xp.where(varies[axis], 0, index[axis]))
        for axis in axes
        if is_traced(tau) or not varies[axis].all()
    ]

    def order(key: FloatArray) -> IntArray:
        return xp.lexsort((key, *groups), axis=0) if groups else xp.argsort(key, 0, stable=True)

    flat = flattened(curves)
    rank = xp.argsort(order(xp.where(xp.isnan(flat), np.inf, flattened(tau))), axis=0)
    ascending = xp.take_along_axis(flat, order(flat), axis=0) if groups else xp.sort(flat, axis=0)
    others = [size for axis, size in enumerate(curves.shape) if axis not in axes]
    ordered = xp.take_along_axis(ascending, rank, axis=0).reshape(sizes + others)
    return xp.moveaxis(ordered, front, axes)


def contained(curves: FloatArray, tau: FloatArray, tolerance: FloatArray) -> FloatArray:
    """Keep a level that has failed from displacing the others when they are sorted.

    A level nearer the median rests on more rows. So where a curve crosses a more central one by
    more than the tolerance, it is taken to be wrong there, and gives way to that curve.

    Args:
        curves: (..., levels, points), all of one conditional distribution.
        tau: (..., levels), in any order.
        tolerance: (...,).
    """
    xp = namespace(curves, tau)
    order = xp.argsort(tau, -1)[..., None]
    ordered, levels = (xp.take_along_axis(own, order, -2) for own in (curves, tau[..., None]))
    place = xp.arange(tau.shape[-1]).reshape((1,) * (tau.ndim - 1) + (-1, 1))
    centre = abs(levels - 0.5).argmin(-2, keepdims=True)
    known = ~xp.isnan(ordered)
    floor = xp.maximum.accumulate(xp.where((place >= centre) & known, ordered, -np.inf), -2)
    lower = xp.flip(xp.where((place <= centre) & known, ordered, np.inf), -2)
    ceiling = xp.flip(xp.minimum.accumulate(lower, -2), -2)
    margin = xp.asarray(tolerance)[..., None, None]
    ordered = xp.where(
        ordered < floor - margin, floor, xp.where(ordered > ceiling + margin, ceiling, ordered)
    )
    return xp.take_along_axis(ordered, xp.argsort(order, -2), -2)
