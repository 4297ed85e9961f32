"""Where a call runs, and in what precision. Nothing else in jqr decides this.

NumPy input is prepared with NumPy, and its compiled parts run in 64-bit mode on worker threads,
which also keeps them clear of any transform that the caller has open. JAX input, or any traced
argument, stays in JAX, in the caller's dtype and under the caller's settings.
"""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

# An array of either library. The type checker cannot follow code that is generic over the two.
AnyArray = Any
STATIC = {"static": True}  # The metadata of a registered dataclass's field that is no array.
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def is_traced(*values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def namespace(*values: Any) -> Any:
    """`jax.numpy` if any of the values holds a JAX array, else `numpy`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)) else np


def constant(value: Any) -> Any:
    """The value, without its derivatives."""
    return jax.lax.stop_gradient(value) if is_traced(value) else value


@jax.custom_batching.custom_vmap
def anywhere(flag: jax.Array) -> jax.Array:
    """Whether the flag is set in any member of a `vmap`, so that a `cond` on it stays a branch."""
    return flag


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return anywhere(flags.any()), False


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


def matmul(a: AnyArray, b: AnyArray) -> AnyArray:
    """a @ b in full precision, which a GPU does not give by default."""
    return a @ b if namespace(a, b) is np else jnp.matmul(a, b, precision="highest")


def scatter_sum(values: AnyArray, index: AnyArray, size: int) -> AnyArray:
    """The sum of the `values` at each `index`, which has their shape."""
    if namespace(values, index) is np:
        return np.bincount(index.ravel(), values.ravel(), size)
    return jnp.zeros(size, values.dtype).at[index].add(values)


def choose(condition: AnyArray, yes: T, no: T) -> T:
    """`where` over pytrees."""
    xp = namespace(condition, yes, no)
    return jax.tree.map(lambda a, b: xp.where(condition, a, b), yes, no)


def concatenated(parts: Sequence[T], axis: int = 0) -> T:
    """`concatenate` over pytrees."""
    return jax.tree.map(lambda *arrays: namespace(arrays).concatenate(arrays, axis), *parts)


def first_rows(flags: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """The first `size` rows that are flagged, with row 0 to spare, and how many are flagged."""
    count = jnp.cumsum(flags, dtype=jnp.int32)
    rows, place = jnp.arange(len(flags), dtype=jnp.int32), jnp.where(flags, count - 1, size)
    return jnp.zeros(size, jnp.int32).at[place].set(rows, mode="drop"), count[-1]


def without_derivatives(value: Any, name: str) -> Any:
    """The value, made to refuse differentiation rather than give zeros."""

    @jax.custom_jvp
    def same(leaf: jax.Array) -> jax.Array:
        return leaf

    @same.defjvp
    def refuse(*_: Any) -> Any:
        raise ValueError(f"{name} has no derivatives. Use Penalized(), or jax.lax.stop_gradient.")

    return jax.tree.map(lambda leaf: same(leaf) if is_traced(leaf) else leaf, value)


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
        return run_jobs(functools.partial(jitted, **static), [args])[0]

    return cast(F, call)


def progress(items: Any, label: str, total: int | None = None) -> Any:
    """The items, with a bar on a terminal's standard error once they have taken a while."""
    from tqdm.auto import tqdm

    return tqdm(items, label, total, leave=False, delay=2, disable=None)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _keywords(function: Callable[..., Any]) -> tuple[str, ...]:
    code = function.__code__
    return code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]


def workers() -> int:
    """How many compiled jobs the default device can usefully run at once."""
    if not on_cpu():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_jobs(
    function: Callable[..., Any], jobs: Sequence[tuple[Any, ...]], threads: int | None = None
) -> list[Any]:
    """`function(*job)` for each job, in 64-bit mode. Long work shows a progress bar."""
    device = jax.config.values["jax_default_device"]

    def run(job: tuple[Any, ...]) -> Any:
        with jax.enable_x64(True), jax.default_device(device):
            return jax.device_get(function(*job))

    pool = ThreadPoolExecutor(threads or workers())
    try:
        results = pool.map(run, jobs)
        if len(jobs) <= (threads or workers()):
            return list(results)
        return list(progress(results, "Fitting", len(jobs)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
