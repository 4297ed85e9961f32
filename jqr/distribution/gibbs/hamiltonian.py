"""Hamiltonian Monte Carlo for several blocks of coordinates, each with a factorised mass matrix.

The leapfrog's kicks have length tan(angle / 2) and its drifts sin(angle). That is exact for any
normal target whose precision is the mass matrix, so coordinates that the prior determines cost no
acceptance, however many they are. One step through a right angle is a scoring proposal.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqr.core.arrays import choose
from jqr.linalg.cholesky import CholeskyFactor

_TRAJECTORY = np.pi / 2  # The total angle that would give an independent draw of that target.
_MOST_STEPS = 24  # It bounds the cost of a sweep. With smaller angles the trajectory is shorter.
_JITTER = 0.5  # The angle is cut at random by up to this share, to get out of narrow places.

type Blocks = tuple[Array, ...]


class Mass(NamedTuple):
    """The factor of a block's mass matrix, and which of its coordinates do not move."""

    factor: CholeskyFactor
    held: Array


class _Point(NamedTuple):
    position: Blocks
    momentum: Blocks  # These two are whitened by the factors.
    force: Blocks
    log_density: Array


def move(
    key: Array,
    log_density: Callable[[Blocks], Array],
    masses: Sequence[Mass],
    position: Blocks,
    angle: Array,
) -> tuple[Blocks, Array]:
    """One trajectory with steps of up to `angle`: the next position, and the chance to accept."""
    jitter_key, accept_key, *keys = jax.random.split(key, 2 + len(position))
    angle *= jax.random.uniform(jitter_key, (), angle.dtype, 1 - _JITTER)
    steps = jnp.clip(jnp.round(_TRAJECTORY / angle), 1, _MOST_STEPS).astype(jnp.int32)

    def evaluated(position: Blocks) -> tuple[Blocks, Array]:
        value, gradient = jax.value_and_grad(log_density)(position)
        pairs = zip(masses, gradient, strict=True)
        return tuple(m.factor.forward(jnp.where(m.held, 0, g)[:, None]) for m, g in pairs), value

    def kicked(momentum: Blocks, force: Blocks) -> Blocks:
        return jax.tree.map(lambda p, f: p + jnp.tan(angle / 2) * f, momentum, force)

    def leapfrog(_: Array, point: _Point) -> _Point:
        momentum = kicked(point.momentum, point.force)
        position = tuple(
            jnp.where(mass.held, own, own + jnp.sin(angle) * mass.factor.backward(p)[:, 0])
            for mass, own, p in zip(masses, point.position, momentum, strict=True)
        )
        force, value = evaluated(position)
        return _Point(position, kicked(momentum, force), force, value)

    force, value = evaluated(position)
    noise = (jax.random.normal(k, f.shape, f.dtype) for k, f in zip(keys, force, strict=True))
    start = _Point(position, tuple(noise), force, value)
    end = lax.fori_loop(0, steps, leapfrog, start)
    pairs = zip(start.momentum, end.momentum, strict=True)
    log_ratio = end.log_density - value + sum(((a - b) * (a + b)).sum() for a, b in pairs) / 2
    chance = jnp.nan_to_num(jnp.exp(jnp.minimum(log_ratio, 0)))
    accepts = jax.random.uniform(accept_key, (), angle.dtype) < chance
    return choose(accepts, end.position, position), chance
