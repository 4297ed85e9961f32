"""Mapping one function over a batch: on threads, under `vmap`, or over a mesh of devices."""

__lazy_modules__ = ["threadpoolctl"]

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from jqr.core.arrays import concatenated, in_chunks, pick, stacked
from jqr.core.dispatch import namespace
from jqr.core.programs import Static, call, launch
from jqr.core.threads import on_cpu, run_jobs, workers

_HOST_BUDGET = 600_000_000  # Bytes: large enough to hide the dispatch, and small for a laptop.
_GPU_BATCH = 256  # Fits under one `vmap`: enough to fill a card with small ones.
_BLAS_OWNER = threading.RLock()


def memory_budget() -> int:
    """The bytes that one chunk of work may take: a tenth of a device's own memory, if it says."""
    stats = None if on_cpu() else jax.local_devices()[0].memory_stats()
    return stats["bytes_limit"] // 10 if stats and "bytes_limit" in stats else _HOST_BUDGET


def check_mesh(mesh: object) -> None:
    """Refuse a value of `mesh=` that is neither None nor a mesh."""
    if mesh is not None and not isinstance(mesh, jax.sharding.Mesh):
        raise ValueError('mesh must be a Mesh, such as jax.sharding.Mesh(jax.devices(), "all").')


def each[R](
    function: Callable[..., R],
    shared: tuple[object, ...],
    batch: object,
    *,
    mesh: Mesh | None = None,
    at_once: int = _GPU_BATCH,
    **fixed: Hashable,
) -> R:
    """`function(*shared, item, **fixed)` for each item along the batch's first axis, stacked.

    The function is a jitted one. A GPU takes up to `at_once` items under `vmap`. A CPU gains
    nothing from that, so there the items of NumPy input run side by side on threads, and share
    one compilation whatever their number.
    """
    count, at_once = _count(batch), 1 if on_cpu() else at_once
    static = dict(function=function, fixed=tuple(fixed.items()), mesh=mesh, at_once=at_once)

    def together(*arguments: object) -> R:
        return call(_together, arguments, tuple(static.items()))

    if namespace(shared, batch) is jnp:
        return together(shared, batch)
    if mesh is not None or at_once > 1:
        size = min(count, at_once * (1 if mesh is None else mesh.size))
        rounds = [(shared, pick(batch, own)) for own in in_chunks(count, size)]
        # One at a time, since every host must reach the rounds in the same order.
        return pick(concatenated(run_jobs(together, rounds, threads=1)), slice(count))
    jobs = [(pick(batch, at),) for at in range(count)]
    with blas_threads(max(1, workers() // max(count, 2))):
        return stacked(run_jobs(lambda item: launch(function, *shared, item, **fixed), jobs))


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """A context in which BLAS has this many threads. Idle ones spin, and starve XLA.

    The number belongs to the whole process, so only one thread at a time may change it. A second
    would take the first one's limit for the original, and restore that.
    """
    with ExitStack() as stack:
        if _BLAS_OWNER.acquire(blocking=False):
            stack.callback(_BLAS_OWNER.release)
            stack.enter_context(_lapack().limit(limits=count, user_api="blas"))
        yield


def _count(batch: object) -> int:
    return len(jax.tree.leaves(batch)[0])


@functools.cache
def _lapack() -> ThreadpoolController:
    import_module("scipy.linalg")  # JAX calls SciPy's LAPACK, which must be loaded to be found.
    return ThreadpoolController()


@functools.partial(jax.jit, static_argnames=("function", "fixed", "mesh", "at_once"))
def _together[R](
    shared: tuple[object, ...],
    batch: object,
    *,
    function: Callable[..., R],
    fixed: Static,
    mesh: Mesh | None,
    at_once: int,
) -> R:
    def own(shared: tuple[object, ...], batch: object) -> R:
        one = functools.partial(function, *shared, **dict(fixed))
        return jax.lax.map(one, batch, batch_size=at_once if at_once > 1 else None)

    if mesh is None:
        return own(shared, batch)

    def gathered(shared: tuple[object, ...], batch: object) -> R:
        """Every device gets the whole result, so that every host can read it."""
        return jax.lax.all_gather(own(shared, batch), "batch", tiled=True)

    line = jax.sharding.Mesh(mesh.devices.ravel(), "batch")
    specs = jax.P(), jax.P("batch")
    run = jax.shard_map(gathered, mesh=line, in_specs=specs, out_specs=jax.P(), check_vma=False)
    # Dealt in turn, so that neighbours, which cost about the same, go to different devices.
    order = in_chunks(_count(batch), line.size).T.ravel()
    return pick(run(shared, pick(batch, order)), np.unique(order, return_index=True)[1])


@functools.partial(jax.jit, static_argnames=("apply",))
def _apply[R](arguments: tuple[object, ...], *, apply: Callable[..., R]) -> R:
    return apply(*arguments)


def for_each[R](function: Callable[..., R], *arrays: ArrayLike, mesh: Mesh | None = None) -> R:
    """Apply a function to each data set along the first axis of the arrays, and stack the results.

    It is `jax.vmap` in bounded memory. NumPy arrays are fitted in float64, with a progress bar.
    With a `jax.sharding.Mesh` the data sets are spread over its devices. Pad short data sets with
    rows of weight 0, or with NaN.

    Args:
        function: Takes one slice of each array, and returns an array or a pytree of them.
        arrays: Each has shape (data sets, ...).
        mesh: The devices and hosts to use. Every host gets the whole result.

    Returns:
        The function's results, each with a new first axis over the data sets.

    Example:
        >>> from jqr import expectile
        >>> for_each(lambda y: expectile(y, 0.5), [[1.0, 3.0], [2.0, 6.0]])
        array([2., 4.])
    """
    check_mesh(mesh)
    sets = tuple(a if isinstance(a, jax.Array) else np.asarray(a) for a in arrays)
    if len({a.shape[:1] for a in sets}) != 1 or sets[0].shape[:1] in ((), (0,)):
        raise ValueError("The arrays must have one first axis, with at least one data set on it.")
    return each(_apply, (), sets, mesh=mesh, apply=function)
