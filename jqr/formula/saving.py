"""Opening a model file."""

import os
from typing import Any

from jqr.io import model_file


def load(path: str | os.PathLike[str]) -> Any:
    """Open a file that the `save` of a `Model`, `AdditiveFit` or `LocalFit` wrote."""
    return model_file.read(path)
