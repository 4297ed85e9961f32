"""What the studies share: timing, and tables in Markdown."""

import os
import resource
import subprocess
import sys
import time

import jax
import numpy as np


def seconds(function, repeats=1):
    """The median time of `repeats` calls."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return np.median(times)


def warm_seconds(function):
    """The time of a call after the first, from several if they are short."""
    function()
    once = seconds(function)
    return once if once > 3 else seconds(function, 3 if once > 0.5 else 9)


def peak_megabytes():
    """Of this process, or of a larger one that it ran."""
    processes = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return max(resource.getrusage(which).ru_maxrss for which in processes) / 1024


def fresh_process(case):
    """Run this script again with `--once case`: its seconds, then the numbers that it prints.

    Call it before this process touches the device: on a GPU it would keep most of the memory.
    """
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, *sys.argv, "--once", case])
    return time.perf_counter() - start, *map(float, printed.split())


def geometric_mean(values):
    return np.exp(np.mean(np.log(values)))


def hardware():
    return f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, jax {jax.__version__}"


def table(header, rows):
    """Print each row as soon as it is ready."""
    print("\n| " + " | ".join(map(str, header)) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
