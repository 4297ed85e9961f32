"""Rearrangement: sorting curves so that a higher level never lies below a lower one."""

import math

import numpy as np

from jqr.core.dispatch import FloatArray, is_traced, namespace


def rearrange(curves: FloatArray, tau: FloatArray, batch: tuple[int, ...]) -> FloatArray:
    """Sort `curves`, of shape `batch` + points, along the axes on which `tau` varies.

    NaN stays in place, and the other values share out the remaining places.
    """
    xp = namespace(curves, tau)
    tau = tau.reshape((1,) * (len(batch) - tau.ndim) + tau.shape)
    axes = [axis for axis, size in enumerate(tau.shape) if size > 1]
    if not is_traced(tau):
        axes = [axis for axis in axes if np.diff(np.asarray(tau), axis=axis).any()]
    if not axes or not curves.size:
        return curves
    front = range(len(axes))
    moved = xp.moveaxis(curves, axes, front)
    flat = moved.reshape(math.prod(moved.shape[: len(axes)]), -1)
    tau = xp.broadcast_to(tau.reshape(tau.shape + (1,) * (curves.ndim - len(batch))), curves.shape)
    tau = xp.moveaxis(tau, axes, front).reshape(flat.shape)
    rank = xp.argsort(xp.argsort(xp.where(xp.isnan(flat), 2, tau), axis=0, stable=True), axis=0)
    ordered = xp.take_along_axis(xp.sort(flat, axis=0), rank, axis=0)
    ordered = xp.where((tau != tau[:1]).any(0, keepdims=True), ordered, flat)
    return xp.moveaxis(ordered.reshape(moved.shape), front, axes)
