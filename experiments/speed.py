"""Time every feature through every interface: `python experiments/speed.py --seed N`.

It runs local_speed.py and additive_speed.py, and then each case of interfaces.py in a new process.
With cases named, or `--only-interfaces`, it skips those two scripts.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import interfaces
from report import fresh_process, hardware, peak_megabytes, seconds, table, warm_seconds


def run(script, *arguments):
    subprocess.run([sys.executable, Path(__file__).with_name(script), *arguments], check=True)


def row(name, case):
    _, first, warm, peak = fresh_process(name)
    peer = case.peer_seconds()
    times = f"{first:.3g}", f"{warm:.3g}", f"{case.peer} {peer:.3g}"
    return [name, *times, f"{peer / warm:.1f}x", f"{peak:.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, help="for additive_speed.py")
    parser.add_argument("--only-interfaces", action="store_true")
    parser.add_argument("--once", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="pinball")
    with tempfile.TemporaryDirectory() as folder:
        cases = interfaces.cases(options.seed, Path(folder))
        if options.once:
            call = partial(cases[options.once].call, *cases[options.once].prepare())
            return print(seconds(call), warm_seconds(call), peak_megabytes())
        if not options.only_interfaces and not options.cases:
            run("local_speed.py", f"--seed={options.seed}")
            data = [] if options.data is None else ["--data", options.data]
            run("additive_speed.py", f"--seed={options.seed}", *data)
        header = ["Case", "First call, s", "Warm, s", "Peer, s", "Ratio", "Peak, MB"]
        table(header, (row(name, cases[name]) for name in options.cases or cases))
    print(hardware())


if __name__ == "__main__":
    main()
