"""Which array library a call runs in, and in what precision. Nothing else in jqr decides this.

NumPy input is prepared with NumPy, and its compiled parts run in 64-bit mode. JAX input, or any
traced argument, stays in JAX, in the caller's dtype and under the caller's settings.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jqr.core import programs
from jqr.core.threads import check_process, run_jobs

# An array of either library, named for what it holds.
type FloatArray = np.ndarray | jax.Array
type IntArray = np.ndarray | jax.Array
type BoolArray = np.ndarray | jax.Array

_NOT_JAX = frozenset([np.ndarray, np.float64, np.int32, np.bool_, float, int, bool])


def is_traced(*trees: object) -> bool:
    """Whether any leaf is being traced by a JAX transform, so that its values are unknown."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: object) -> ModuleType:
    """`jax.numpy` if any leaf is a JAX array, else `numpy`."""
    # Testing for jax.Array is slow, and NumPy code asks this hundreds of times in a fit.
    others = (leaf for leaf in jax.tree.leaves(trees) if type(leaf) not in _NOT_JAX)
    return jnp if any(isinstance(leaf, jax.Array) for leaf in others) else np


class Precision(NamedTuple):
    """An array library and a floating-point type."""

    xp: ModuleType
    dtype: np.dtype

    @staticmethod
    def of(data: Sequence[object], options: Sequence[object] = ()) -> "Precision":
        """JAX if any of the `data` is a JAX array or an option is traced, else NumPy float64."""
        arrays = [value for value in data if isinstance(value, jax.Array)]
        if not arrays:
            listed = [value for value in options if isinstance(value, jax.Array | list | tuple)]
            arrays = [leaf for leaf in jax.tree.leaves(listed) if is_traced(leaf)]
        if not arrays:
            return Precision(np, np.dtype(np.float64))
        check_process()
        return Precision(jnp, jnp.promote_types(jnp.result_type(*arrays, float), jnp.float32))

    def cast(self, value: object) -> FloatArray:
        """The value as an array of this library and type."""
        return self.xp.asarray(value, self.dtype)


def portable[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run code written for either library: as it is on NumPy arrays, compiled on JAX arrays.

    Keyword-only arguments are static.
    """
    return _dispatched(function, lambda _: np.errstate(all="ignore")(function))


def compiled[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile JAX code, so that NumPy arguments give float64 NumPy results.

    Keyword-only arguments are static.
    """

    def on_a_thread(jitted: Callable[..., R]) -> Callable[..., R]:
        return lambda *args, **static: run_jobs(
            functools.partial(programs.launch, jitted, **static), [args]
        )[0]

    return _dispatched(function, on_a_thread)


def _dispatched[**P, R](
    function: Callable[P, R], for_numpy: Callable[[Callable[..., R]], Callable[..., R]]
) -> Callable[P, R]:
    jitted = jax.jit(function, static_argnames=inspect.getfullargspec(function).kwonlyargs)
    on_numpy = for_numpy(jitted)

    @functools.wraps(function)
    def call(*args: object, **static: object) -> R:
        if namespace(args) is jnp:
            return programs.call(jitted, args, tuple(static.items()))
        return on_numpy(*args, **static)

    return cast(Callable[P, R], call)
