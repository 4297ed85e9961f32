"""Gamma variates. Each use of `jax.random.gamma` takes seconds to compile, and this a fifth."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri


class _Attempt(NamedTuple):
    logs: Array
    pending: Array
    number: Array


def log_gamma_variates(key: Array, shapes: Array) -> Array:
    """The logarithms of draws from Gamma(shape, 1), which for small shapes would underflow.

    It is the rejection method of Marsaglia and Tsang (2000), A simple method for generating gamma
    variables. It draws for shape + 1, and multiplies by a uniform to the power 1 / shape.
    """
    dtype, d = shapes.dtype, shapes + 2 / 3

    def attempt(old: _Attempt) -> _Attempt:
        own = jax.random.fold_in(key, old.number)
        uniform = jax.random.uniform(own, (3, *shapes.shape), dtype, jnp.finfo(dtype).eps)
        normal = ndtri(uniform[0])
        log_cube = 3 * jnp.log1p(normal / jnp.sqrt(9 * d))  # It is NaN outside the support.
        accepts = jnp.log(uniform[1]) < normal**2 / 2 + d * (log_cube - jnp.expm1(log_cube))
        logs = jnp.log(d) + log_cube + jnp.log(uniform[2]) / shapes
        return _Attempt(
            jnp.where(old.pending, logs, old.logs), old.pending & ~accepts, old.number + 1
        )

    # A shape that is not finite would never be accepted. It gives NaN.
    start = _Attempt(jnp.full_like(shapes, jnp.nan), jnp.isfinite(shapes), jnp.int32(0))
    return lax.while_loop(lambda now: now.pending.any(), attempt, start).logs


def gamma_variates(key: Array, shapes: Array) -> Array:
    """The draws themselves."""
    return jnp.exp(log_gamma_variates(key, shapes))
