"""Replacing a file atomically, so that a failure spares the old one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write to, which is renamed to `path` only if the block succeeds."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent}.")
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".jqr-") as folder:
        draft = Path(folder, path.name)
        yield draft
        if path.exists():
            draft.chmod(path.stat().st_mode)
        os.replace(draft, path)
