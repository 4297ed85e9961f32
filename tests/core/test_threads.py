import gc
import os
import signal
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from threadpoolctl import threadpool_info

import jqr
from jqr.core import programs, threads
from jqr.core.parallel import blas_threads


@pytest.mark.skipif(threads.workers() < 2, reason="XLA splits operations only between CPU cores")
def test_xla_still_knows_the_pass_that_is_disabled():
    """XLA ignores an unknown name, so look for the partitions that the pass leaves behind."""

    def function(x):
        return jnp.tanh(jnp.exp(x) + jnp.sin(x))

    x = jax.ShapeDtypeStruct((2**20,), jnp.float32)
    partitioned = 'outer_dimension_partitions":["'
    assert partitioned in jax.jit(function).lower(x).compile().as_text()
    assert (
        partitioned not in programs._jitted(function, (), True, None).lower(x).compile().as_text()
    )


def blas():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def test_blas_threads_are_restored_when_fits_overlap():
    entered, may_leave = threading.Event(), threading.Event()

    def second():
        with blas_threads(1):
            entered.set()
            may_leave.wait()

    with blas_threads(1):  # This loads every BLAS that jqr uses.
        pass
    before, other = blas(), threading.Thread(target=second)
    with blas_threads(before[0] + 1):
        other.start()
        entered.wait()
    may_leave.set()
    other.join()
    assert blas() == before


@pytest.mark.slow
def test_only_the_last_programs_are_kept():
    def programs_after(sizes):
        for size in sizes:
            programs.call(jnp.negative, (np.zeros(size, np.float32),), ())
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    kept = programs._jitted.cache_parameters()["maxsize"]
    full = programs_after(range(kept))
    assert programs_after(range(kept, kept + 20)) <= full


def test_a_program_compiles_once_and_not_on_the_main_thread():
    compiled_on = []

    def note(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            compiled_on.append(threading.current_thread())

    def double(x):
        return 2 * x

    x, y = jnp.ones(3), jnp.ones(4)
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        with jax.numpy_rank_promotion("raise"):
            assert programs.call(double, (x,), ()).tolist() == [2, 2, 2]
        jax.make_jaxpr(lambda: programs.call(double, (y,), ()))()
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert len(compiled_on) == 1 and compiled_on[0] is not threading.main_thread()


def test_a_fit_in_a_forked_child_names_the_cure(monkeypatch):
    threads.check_process()
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(RuntimeError, match="spawn"):
        jqr.expectile(jnp.arange(9.0), 0.5)
    for y in np.arange(9.0), jnp.arange(9.0):
        with pytest.raises(RuntimeError, match="spawn"):
            jqr.local_quantile(y, y, 0.5, 3.0)


def finished(code):
    """The run of a script, which fails if it has not ended within a generous time."""
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)


@pytest.mark.slow
def test_a_real_fork_does_not_hang():
    done = finished("""
import multiprocessing, jqr
def fit():
    return jqr.additive_expectile([jqr.terms.linear(range(5))], [1, 3, 5, 7, 9], 0.5).fitted
fit()
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.apply(fit)
""")
    assert "RuntimeError: This process was forked" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("data", ["[0.0]", "jax.numpy.zeros((1, 99_999))"])
def test_an_interrupt_ends_a_process_whose_compiled_code_never_would(data):
    done = finished(f"""
import os, signal, threading, jax, jqr
signal.signal(signal.SIGINT, signal.default_int_handler)
def forever(x):
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    return jax.lax.while_loop(lambda x: x.max() < 2, jax.numpy.cos, x)
print("begun")
jqr.for_each(forever, {data})
""")
    assert (done.returncode, done.stdout) == (-signal.SIGINT, "begun\n")
