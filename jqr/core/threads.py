"""Running compiled code on NumPy arrays, in 64-bit mode and on worker threads.

JAX's settings are each thread's own, so the threads also keep this work clear of any transform
that the caller has open.
"""

__lazy_modules__ = ["tqdm.auto"]

import functools
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from tqdm.auto import tqdm

type Static = tuple[tuple[str, Hashable], ...]  # Keyword arguments that a compilation fixes.

_LARGE = 2**21  # Numbers in one array, from which an operation on it repays a second thread.


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def workers() -> int:
    """How many compiled jobs the default device can usefully run at once."""
    if not on_cpu():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def progress[T](items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """The items, with a bar on a terminal's standard error once they have taken a while."""
    return tqdm(items, label, total, leave=False, delay=2, disable=None)


@functools.partial(
    jax.jit,
    static_argnums=(0, 1),
    compiler_options={"xla_disable_hlo_passes": "cpu-parallel-task-assigner"},
)
def _unsplit[R](function: Callable[..., R], fixed: Static, *arguments: object) -> R:
    return function(*arguments, **dict(fixed))


def launch[R](function: Callable[..., R], *arguments: object, **fixed: Hashable) -> R:
    """Call a jitted function. XLA would split small operations between threads, at a loss."""
    if on_cpu() and all(np.size(leaf) < _LARGE for leaf in jax.tree.leaves(arguments)):
        return _unsplit(function, tuple(fixed.items()), *arguments)
    return function(*arguments, **fixed)


@functools.cache
def _standing_pool(process: int) -> ThreadPoolExecutor:
    """Starting a thread would take longer than a small job. It is large because jobs nest."""
    return ThreadPoolExecutor(1024)


def run_jobs[R](
    function: Callable[..., R], jobs: Sequence[tuple[object, ...]], threads: int | None = None
) -> list[R]:
    """`function(*job)` for each job. Long work shows a progress bar."""
    device, threads = jax.config.values["jax_default_device"], threads or workers()

    def run(job: tuple[object, ...]) -> R:
        with jax.enable_x64(True), jax.default_device(device):
            return jax.device_get(function(*job))

    if len(jobs) == 1:
        return [_standing_pool(os.getpid()).submit(run, jobs[0]).result()]
    pool = ThreadPoolExecutor(threads)
    try:
        results = pool.map(run, jobs)
        return list(results if len(jobs) <= threads else progress(results, "Fitting", len(jobs)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
