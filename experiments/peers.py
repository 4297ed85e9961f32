"""Running `peers.R`. It needs Rscript, with quantreg, mgcv, qgam and mboost."""

import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

SCRIPT = "Rscript", Path(__file__).with_suffix(".R")


class Run(NamedTuple):
    seconds: float  # Of the fit alone, warm if it is short.
    process: float
    fitted: np.ndarray | None  # None if the peer was stopped at the limit.


def run(method, formula, data, tau, edges=None, *, repeats=1, limit=None):
    with tempfile.TemporaryDirectory() as folder:
        table, fitted, ends = (Path(folder, f"{name}.csv") for name in ("data", "fitted", "edges"))
        pd.DataFrame(data).to_csv(table, index=False)
        arguments = [table, formula, ",".join(map(str, np.ravel(tau))), str(repeats), fitted]
        if "mrf(" in formula:
            pd.DataFrame(edges).to_csv(ends, index=False)
            arguments.append(ends)
        if method == "saved":
            subprocess.check_output([*SCRIPT, "save", *arguments])
        start = time.perf_counter()
        try:
            printed = subprocess.check_output([*SCRIPT, method, *arguments], timeout=limit)
        except subprocess.TimeoutExpired:
            return Run(limit - 3, limit, None)  # R takes under 3 s to start and read the data.
        process = time.perf_counter() - start
        return Run(float(printed.split()[-1]), process, pd.read_csv(fitted).to_numpy().T)
