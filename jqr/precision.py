"""Which library a call runs in, and in what precision. Nothing else in jqr decides this.

NumPy input is prepared with NumPy, and its compiled parts run in 64-bit mode. JAX input, or any
traced argument, stays in JAX, in the caller's dtype and under the caller's settings.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jqr.arrays import AnyArray, namespace
from jqr.jobs import launch, run_jobs

F = TypeVar("F", bound=Callable[..., Any])


class Precision(NamedTuple):
    xp: Any
    dtype: Any

    @staticmethod
    def of(data: Sequence[Any], others: Sequence[Any] = ()) -> "Precision":
        """JAX if any of the `data` is a JAX array or anything is traced, else NumPy float64."""
        arrays = [value for value in data if isinstance(value, jax.Array)]
        if not arrays:
            listed = [value for value in others if isinstance(value, jax.Array | list | tuple)]
            arrays = [leaf for leaf in jax.tree.leaves(listed) if isinstance(leaf, jax.core.Tracer)]
        if not arrays:
            return Precision(np, np.dtype(np.float64))
        return Precision(jnp, jnp.promote_types(jnp.result_type(*arrays, float), jnp.float32))

    def cast(self, value: Any) -> AnyArray:
        return self.xp.asarray(value, self.dtype)


def portable(function: F) -> F:
    """Run code written for either library: as it is on NumPy arrays, compiled on JAX arrays.

    Keyword-only arguments are static.
    """
    compiled = jax.jit(function, static_argnames=_keywords(function))

    @functools.wraps(function)
    def call(*args: Any, **static: Any) -> Any:
        if namespace(args) is jnp:
            return compiled(*args, **static)
        with np.errstate(all="ignore"):
            return function(*args, **static)

    return cast(F, call)


def compiled(function: F) -> F:
    """Compile JAX code, so that NumPy arguments give float64 NumPy results.

    Keyword-only arguments are static.
    """
    jitted = jax.jit(function, static_argnames=_keywords(function))

    @functools.wraps(function)
    def call(*args: Any, **static: Any) -> Any:
        if namespace(args) is jnp:
            return jitted(*args, **static)
        return run_jobs(functools.partial(launch, jitted, **static), [args])[0]

    return cast(F, call)


def _keywords(function: Callable[..., Any]) -> tuple[str, ...]:
    code = function.__code__
    return code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
