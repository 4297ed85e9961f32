import os
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from independent import wavy

import jqr
from jqr.core import parallel
from jqr.core.threads import run_jobs

PROGRAM = """
import sys, warnings
import jax, numpy as np
if sys.argv[1:]:
    address, rank = sys.argv[1:]
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
import jqr
warnings.simplefilter("ignore")
mesh = jax.sharding.Mesh(jax.devices(), "all")
assert mesh.size == (4 if sys.argv[1:] else 3)
x, y = np.random.default_rng(0).uniform(size=(2, 7, 150))
grid, line = np.linspace(0.1, 0.5, 30), [jqr.terms.linear(x[0])]

def spread(mesh):
    method = jqr.Gibbs(draws=20, warmup=0, chains=5, mesh=mesh)
    yield jqr.local_quantile(x[0], y[0], [[0.2], [0.7]], grid, mesh=mesh).fitted
    yield jqr.for_each(lambda x, y: jqr.expectile(y, 0.3, weights=x), x, y, mesh=mesh)
    yield jqr.additive_quantile(line, y[0], 0.4, method=method).details["linear"]
    if not sys.argv[1:]:
        yield jax.jit(lambda y: jqr.local_quantile(x[0], y, 0.3, 0.2, mesh=mesh).fitted)(y[0])
        yield jqr.for_each(lambda x, y: jqr.local_quantile(x, y, 0.3, 0.2).fitted, x, y, mesh=mesh)

for many, one in zip(spread(mesh), spread(None)):
    np.testing.assert_allclose(many, one, atol=1e-9)
print("same")
"""


def start(devices, *arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-c", PROGRAM, *arguments]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def finish(processes):
    try:
        for process in processes:
            assert process.communicate(timeout=400)[0].split()[-1:] == ["same"]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_several_devices_give_the_results_of_one():
    finish([start(3)])


@pytest.mark.slow
def test_two_processes_give_the_results_of_one():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    finish([start(2, address, str(rank)) for rank in range(2)])


@pytest.mark.slow
def test_each_series_gets_its_own_bandwidth():
    xs, ys = np.stack([wavy(150, seed) for seed in range(3)], axis=1)
    ys[1], ys[2, 100:] = ys[1] + np.sin(40 * xs[1]), np.nan
    found = jqr.for_each(lambda x, y: jqr.local_quantile(x, y, 0.5).bandwidth, xs, ys)
    expected = [
        jqr.local_quantile(x[y == y], y[y == y], 0.5).bandwidth for x, y in zip(xs, ys, strict=True)
    ]
    np.testing.assert_allclose(found, expected)
    assert found.dtype == np.float64 and found[1] < found[0] / 2


@pytest.mark.parametrize(
    ("criterion", "wrap"), [("cv", lambda f: f), ("auto", lambda f: f), ("gcv", jax.jit)]
)
@pytest.mark.slow
def test_scores_do_not_depend_on_the_chunks(criterion, wrap, monkeypatch):
    def scores(x, y):
        return jqr.select_bandwidth(x, y, [0.3, 0.6], criterion=criterion).scores

    expected = scores(*wavy(200))
    monkeypatch.setattr(parallel, "_HOST_BUDGET", 400_000)
    with jax.enable_x64(True):
        np.testing.assert_allclose(wrap(scores)(*wavy(200)), expected)


def test_an_interrupt_drops_the_jobs_that_are_waiting():
    begun = []

    def job(number):
        begun.append(number)
        if number == 3:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)

    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        pytest.skip("This process ignores interrupts.")
    with pytest.raises(KeyboardInterrupt):
        run_jobs(job, [(number,) for number in range(400)])
    time.sleep(0.3)
    assert len(begun) < 200
