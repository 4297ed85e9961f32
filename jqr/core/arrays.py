"""Small operations on arrays and on pytrees of them, most for NumPy and JAX alike."""

from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jqr.core.dispatch import BoolArray, FloatArray, IntArray, is_traced, namespace
from jqr.core.threads import on_cpu


def constant[T](value: T) -> T:
    """The value, without its derivatives."""
    return jax.lax.stop_gradient(value) if is_traced(value) else value


def opaque[T](value: T) -> T:
    """The value, hidden from XLA, which would otherwise spend seconds sorting a constant."""
    return jax.lax.optimization_barrier(value) if is_traced(value) else value


def without_derivatives[T](value: T, name: str) -> T:
    """The value, made to refuse differentiation rather than give zeros."""

    @jax.custom_jvp
    def same(leaf: jax.Array) -> jax.Array:
        return leaf

    @same.defjvp
    def refuse(*_: object) -> NoReturn:
        raise ValueError(f"{name} has no derivatives. Use Penalized(), or jax.lax.stop_gradient.")

    return jax.tree.map(lambda leaf: same(leaf) if is_traced(leaf) else leaf, value)


@jax.custom_batching.custom_vmap
def anywhere(flag: jax.Array) -> jax.Array:
    """Whether the flag is set in any member of a `vmap`, so that a `cond` on it stays a branch."""
    return flag


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return anywhere(flags.any()), False


def matmul[A: FloatArray](a: A, b: FloatArray) -> A:
    """a @ b in full precision. An accelerator would otherwise round float32 factors to TF32.

    On a CPU the request changes no digit, and makes a matrix-vector product five times slower.
    """
    xp = namespace(a, b)
    if xp is np or on_cpu() or jnp.result_type(a, b) == jnp.float64:
        return xp.matmul(a, b)
    return xp.matmul(a, b, precision="highest")


def weighted_mean(weight: jax.Array, values: jax.Array) -> jax.Array:
    """As one product, these sums stay on the calling thread, which in a tight loop is quicker."""
    total, mass = matmul(jnp.stack([values, jnp.ones_like(values)]), weight)
    return total / mass


def effective_rows[A: FloatArray](weight: A) -> A:
    """Kish's effective sample size, (sum weight)^2 / sum weight^2."""
    return namespace(weight).asarray(weight.sum() ** 2 / (weight**2).sum())


def scatter_sum(values: FloatArray, index: IntArray, size: int) -> FloatArray:
    """The sum of the `values` at each `index`, which has their shape."""
    if namespace(values, index) is np:
        return np.bincount(index.ravel(), values.ravel(), size)
    return jnp.zeros(size, values.dtype).at[index].add(values)


def choose[T](condition: BoolArray, yes: T, no: T) -> T:
    """`where` over pytrees."""
    xp = namespace(condition, yes, no)
    return jax.tree.map(lambda a, b: xp.where(condition, a, b), yes, no)


def pick[T](tree: T, which: object) -> T:
    """Indexing over pytrees."""
    return jax.tree.map(lambda values: values[which], tree)


def concatenated[T](parts: Sequence[T], axis: int = 0) -> T:
    """`concatenate` over pytrees."""
    return jax.tree.map(lambda *arrays: namespace(arrays).concatenate(arrays, axis), *parts)


def stacked[T](parts: Sequence[T]) -> T:
    """`stack` over pytrees."""
    return jax.tree.map(lambda *arrays: namespace(arrays).stack(arrays), *parts)


def in_chunks(count: int, size: int) -> np.ndarray:
    """The numbers below `count` in rows of `size`. The last is repeated to fill its row."""
    return np.minimum(np.arange(count + -count % size), count - 1).reshape(-1, size)
