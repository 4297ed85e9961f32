"""Running `peers.R`. It needs Rscript, with quantreg, mgcv, qgam and mboost."""

import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd


class Run(NamedTuple):
    seconds: float  # Of the fit alone, warm if it is short.
    process: float
    fitted: np.ndarray | None  # None if the peer was stopped at the limit.


def run(method, formula, data, tau, edges=None, *, repeats=1, limit=None):
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("data.csv", "fitted.csv", "edges.csv")]
        pd.DataFrame(data).to_csv(files[0], index=False)
        levels = ",".join(map(str, np.ravel(tau)))
        command = [
            "Rscript",
            Path(__file__).with_suffix(".R"),
            method,
            files[0],
            formula,
            levels,
            str(repeats),
            files[1],
        ]
        if "mrf(" in formula:
            pd.DataFrame(edges).to_csv(files[2], index=False)
            command.append(files[2])
        start = time.perf_counter()
        try:
            printed = subprocess.check_output(command, timeout=limit)
        except subprocess.TimeoutExpired:
            return Run(limit - 3, limit, None)  # R takes under 3 s to start and read the data.
        return Run(
            float(printed.split()[-1]),
            time.perf_counter() - start,
            pd.read_csv(files[1]).to_numpy().T,
        )
