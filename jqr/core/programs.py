"""Compiled programs, of which only the most recently used are kept.

Each takes tens of megabytes and hundreds of memory maps, and a process has about 65,000 of those.
JAX's own caches would keep thousands of programs. It frees one together with its jitted function,
so here every shape of the arguments has a jitted function of its own.
"""

import functools
import itertools
from collections.abc import Callable, Hashable
from threading import Lock, current_thread, main_thread
from typing import Any

import jax
import numpy as np

from jqr.core.threads import check_process, on_cpu, run_jobs

type Static = tuple[tuple[str, Hashable], ...]  # Keyword arguments that a compilation fixes.

_KEPT = 64  # An automatic fit with its intervals uses about a dozen.
# JAX also keeps what it traced on the way to each program, about a megabyte, and can only drop
# all its caches at once. That makes the caller's functions compile again, so it is done seldom.
_BETWEEN_CLEARINGS, _built = 400, itertools.count(1)
_LARGE = 2**21  # Numbers in one array, from which an operation on it repays a second thread.
_UNSPLIT = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_LOOKUP = Lock()  # Threads that ask for one program at once must get the same one.


@functools.lru_cache(_KEPT)
def _jitted(function: Callable[..., Any], fixed: Static, unsplit: bool, shapes: Hashable) -> Any:
    def program(*arguments: object) -> object:
        return function(*arguments, **dict(fixed))

    if next(_built) % _BETWEEN_CLEARINGS == 0:
        jax.clear_caches()
    return jax.jit(program, compiler_options=_UNSPLIT if unsplit else None)


def _is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _wait(result: object) -> None:
    jax.block_until_ready(result)


def call[R](
    function: Callable[..., R], arguments: tuple[object, ...], fixed: Static, unsplit: bool = False
) -> R:
    """Call a jitted function. Inside a transform, the program is the caller's to keep."""
    check_process()
    leaves, structure = jax.tree.flatten(arguments)
    if any(map(_is_tracer, leaves)):
        return function(*arguments, **dict(fixed))
    with _LOOKUP:
        built = _jitted.cache_info().misses
        program = _jitted(function, fixed, unsplit, (structure, *map(np.shape, leaves)))
        new = _jitted.cache_info().misses > built
    if current_thread() is not main_thread():
        return program(*arguments)
    # Ctrl-C would not reach the main thread while it compiled, or waited for a result.
    if new and not _is_tracer(jax.device_put(0)):  # Under `jit`, nothing compiles here.
        run_jobs(program.lower(*arguments).compile, [()])
    result = program(*arguments)
    arrays: list[Any] = [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]
    if not any(map(_is_tracer, arrays)) and not all(array.is_ready() for array in arrays):
        run_jobs(_wait, [(result,)])
    return result


def launch[R](function: Callable[..., R], *arguments: object, **fixed: Hashable) -> R:
    """`call`, outside any transform. XLA would split small operations over threads, at a loss."""
    small = on_cpu() and all(np.size(leaf) < _LARGE for leaf in jax.tree.leaves(arguments))
    return call(function, arguments, tuple(fixed.items()), unsplit=small)
