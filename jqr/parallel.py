"""Running one function on many members: on threads, under `vmap`, or over a mesh of devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jqr.arrays import concatenated, in_chunks, namespace, pick, stacked
from jqr.jobs import launch, on_cpu, run_jobs, workers

_HOST_BUDGET = 600_000_000
_GPU_MEMBERS = 256


def memory_budget() -> int:
    """The bytes that one chunk of work may take: a tenth of a device's own memory, if it says."""
    stats = None if on_cpu() else jax.local_devices()[0].memory_stats()
    return stats["bytes_limit"] // 10 if stats and "bytes_limit" in stats else _HOST_BUDGET


def check_mesh(mesh: Any) -> None:
    if mesh is not None and not isinstance(mesh, jax.sharding.Mesh):
        raise ValueError('mesh must be a Mesh, such as jax.sharding.Mesh(jax.devices(), "all").')


def each(
    function: Callable[..., Any],
    shared: tuple[Any, ...],
    members: Any,
    *,
    mesh: Any = None,
    at_once: int = _GPU_MEMBERS,
    **fixed: Any,
) -> Any:
    """`function(*shared, member, **fixed)` for each member along the first axis, stacked.

    The function is a jitted one. A GPU takes up to `at_once` members under `vmap`. A CPU gains
    nothing from that, so there the members of NumPy input run side by side on threads, and share
    one compilation whatever their number.
    """
    count, at_once = _count(members), 1 if on_cpu() else at_once
    together = functools.partial(_together, function, tuple(fixed.items()), mesh, at_once)
    if namespace(shared, members) is jnp:
        return together(shared, members)
    if mesh is not None or at_once > 1:
        size = min(count, at_once * (1 if mesh is None else mesh.size))
        rounds = [(shared, pick(members, own)) for own in in_chunks(count, size)]
        # One at a time, since every host must reach the rounds in the same order.
        return pick(concatenated(run_jobs(together, rounds, threads=1)), slice(count))
    jobs = [(function, *shared, pick(members, at)) for at in range(count)]
    # Idle LAPACK threads spin, and would take the cores that XLA and the other members need.
    with _lapack().limit(limits=max(1, workers() // max(count, 2)), user_api="blas"):
        return stacked(run_jobs(functools.partial(launch, **fixed), jobs))


def once(function: Callable[..., Any], *arguments: Any) -> Any:
    """`each`, for one member."""
    return pick(each(function, arguments[:-1], pick(arguments[-1], None)), 0)


def _count(members: Any) -> int:
    return len(jax.tree.leaves(members)[0])


@functools.cache
def _lapack() -> Any:
    import scipy.linalg  # noqa: F401  JAX calls SciPy's LAPACK, which must be loaded to be found.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _together(
    function: Any, fixed: Any, mesh: Any, at_once: int, shared: tuple[Any, ...], members: Any
) -> Any:
    def own(shared: tuple[Any, ...], members: Any) -> Any:
        call = functools.partial(function, *shared, **dict(fixed))
        return jax.lax.map(call, members, batch_size=at_once if at_once > 1 else None)

    if mesh is None:
        return own(shared, members)

    def gathered(shared: tuple[Any, ...], members: Any) -> Any:
        """Every device gets the whole result, so that every host can read it."""
        return jax.lax.all_gather(own(shared, members), "members", tiled=True)

    line = jax.sharding.Mesh(mesh.devices.ravel(), "members")
    specs = jax.P(), jax.P("members")
    run = jax.shard_map(gathered, mesh=line, in_specs=specs, out_specs=jax.P(), check_vma=False)
    # Dealt in turn, so that neighbours, which cost about the same, go to different devices.
    order = in_chunks(_count(members), line.size).T.ravel()
    return pick(run(shared, pick(members, order)), np.unique(order, return_index=True)[1])


@functools.partial(jax.jit, static_argnames=("apply",))
def _apply(arguments: tuple[Any, ...], *, apply: Callable[..., Any]) -> Any:
    return apply(*arguments)


def for_each(function: Callable[..., Any], *arrays: Any, mesh: Any = None) -> Any:
    """Apply a function to each data set along the first axis of the arrays, and stack the results.

    It is `jax.vmap` in bounded memory. NumPy arrays are fitted in float64, with a progress bar.
    With a `jax.sharding.Mesh` the data sets are spread over its devices. Pad short data sets with
    rows of weight 0, or with NaN.

    Example:
        >>> from jqr import expectile
        >>> for_each(lambda y: expectile(y, 0.5), [[1.0, 3.0], [2.0, 6.0]])
        array([2., 4.])
    """
    check_mesh(mesh)
    arrays = tuple(a if isinstance(a, jax.Array) else np.asarray(a) for a in arrays)
    if len({a.shape[:1] for a in arrays}) != 1 or arrays[0].shape[:1] in ((), (0,)):
        raise ValueError("The arrays must have one first axis, with at least one data set on it.")
    return each(_apply, (), arrays, mesh=mesh, apply=function)
