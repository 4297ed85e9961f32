"""The `jqr` command."""

import gc
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version

import jax
from cyclopts import App, CycloptsError
from platformdirs import user_cache_path

from jqr.cli.fit import fit
from jqr.cli.predict import predict
from jqr.cli.smooth import smooth
from jqr.core.checks import FitWarning

_INTERRUPTED = 130  # The exit status that a shell gives for Ctrl-C.

app = App("jqr", help="Quantile and expectile regression.", version=lambda: version("jqr"))
for command in smooth, fit, predict:
    app.command(command)


def _keep_compiled_code() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with suppress(OSError):  # Without a cache folder jqr is only slower.
            folder = user_cache_path("jqr", ensure_exists=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _complain(kind: str, message: object) -> None:
    print(f"jqr: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


def run(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A user's mistake is one line on standard error."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", FitWarning)
        warnings.showwarning = lambda message, *_: _complain("warning", message)
        try:
            command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
            command(*bound.args, **bound.kwargs)
        except (CycloptsError, ValueError, OSError) as error:
            _complain("error", error)
            return 2
        except KeyboardInterrupt:
            return _INTERRUPTED
    return 0


def main() -> None:
    _keep_compiled_code()
    # Imports, tracing and reading make millions of objects that last. Searching those for garbage,
    # and again at exit, would take a quarter of a short run.
    gc.set_threshold(1_000_000)
    status = run()
    if status == _INTERRUPTED:  # An ordinary exit would wait for compiled code that still runs.
        os._exit(status)
    gc.freeze()
    sys.exit(status)
