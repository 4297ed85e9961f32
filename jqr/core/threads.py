"""Running compiled code on NumPy arrays, in 64-bit mode and on worker threads.

JAX's settings are each thread's own, so the threads also keep this work clear of any transform
that the caller has open.
"""

__lazy_modules__ = ["tqdm.auto"]

import atexit
import functools
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any

import jax
from tqdm.auto import tqdm

type _Inbox = SimpleQueue[Callable[[], None]]

# The inboxes of the threads that wait for work. Starting one would take longer than a small job.
_idle: list[_Inbox] = []
_running: set[Future[Any]] = set()
_GRACE = 0.3  # Seconds for which an exit on Ctrl-C waits for running jobs.


@functools.cache
def _first_process() -> int:
    return os.getpid()


def check_process() -> None:
    """Refuse to use JAX in a fork of a process that has used it, where it would hang."""
    if _first_process() != os.getpid():
        raise RuntimeError(
            "This process was forked after a fit, and JAX's threads do not survive a fork. Start "
            'it with multiprocessing.get_context("spawn") or "forkserver", or use jqr.for_each.'
        )


def on_cpu() -> bool:
    """Whether JAX's default device is a CPU."""
    check_process()
    return jax.default_backend() == "cpu"


def workers() -> int:
    """How many compiled jobs the default device can usefully run at once."""
    if not on_cpu():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def progress[T](items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """The items, with a bar on a terminal's standard error once they have taken a while."""
    return tqdm(items, label, total, leave=False, delay=2, disable=None)


def _serve(inbox: _Inbox) -> None:
    while True:
        inbox.get()()
        _idle.append(inbox)


def _start(work: Callable[[], None]) -> None:
    """On a daemon thread, since Python waits at exit for any other, even after Ctrl-C."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        Thread(target=_serve, args=(inbox,), name="jqr", daemon=True).start()
    inbox.put(work)


@atexit.register
def _finish_jobs() -> None:
    """Compiled code cannot be stopped, and Python would crash if it shut down around it.

    So an exit waits for the jobs that an interrupt left running. If that interrupt was not handled,
    or another comes, the process ends by the signal instead.
    """
    if not _running or _first_process() != os.getpid():
        return
    unhandled = isinstance(getattr(sys, "last_exc", None), KeyboardInterrupt)
    with suppress(KeyboardInterrupt):
        wait(set(_running), _GRACE if unhandled else None)
    if any(not future.done() for future in set(_running)):
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)


def run_jobs[R](
    function: Callable[..., R], jobs: Sequence[tuple[object, ...]], threads: int | None = None
) -> list[R]:
    """`function(*job)` for each job. Long work shows a progress bar.

    An error or an interrupt returns at once, and the jobs that have not begun are dropped.
    """
    check_process()
    device, threads = jax.config.values["jax_default_device"], threads or workers()
    futures: list[Future[R]] = [Future() for _ in jobs]
    waiting = deque(zip(futures, jobs, strict=True))

    def work() -> None:
        with suppress(IndexError):  # No job is left.
            while True:
                future, job = waiting.popleft()
                _running.add(future)
                future.add_done_callback(_running.discard)
                try:
                    with jax.enable_x64(True), jax.default_device(device):
                        future.set_result(jax.device_get(function(*job)))
                except BaseException as error:
                    future.set_exception(error)

    try:
        for _ in range(min(threads, len(jobs))):
            _start(work)
        results = (future.result() for future in futures)
        return list(results if len(jobs) <= threads else progress(results, "Fitting", len(jobs)))
    finally:
        waiting.clear()
