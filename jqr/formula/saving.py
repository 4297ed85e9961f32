"""Opening a model file of any kind."""

import os
from collections.abc import Callable

from jqr.additive.result import AdditiveFit
from jqr.distribution.result import DistributionFit
from jqr.formula.distribution import Distribution
from jqr.formula.model import Model
from jqr.io import model_file
from jqr.io.documents import Document
from jqr.local.result import LocalFit

type SavedModel = Model | Distribution | AdditiveFit | DistributionFit | LocalFit

# Model files hold these keys, so none of them may ever change.
MODELS: dict[str, Callable[[Document], SavedModel]] = {
    "formula": Model.from_document,
    "calibrated formula": Model.from_document,
    "formula distribution": Distribution.from_document,
    "distribution": DistributionFit.from_document,
    "additive": AdditiveFit.from_document,
    "local": LocalFit.from_document,
}


def load(path: str | os.PathLike[str]) -> SavedModel:
    """Open a file that this or an earlier release saved. None of its content is run.

    The model predicts as it did when it was saved. Its intervals are computed afresh from its rows,
    so they improve with jqr. docs/model-file.md describes the format.

    Args:
        path: A file from the `save` of any of jqr's fits.

    Returns:
        An object of that class, with NumPy float64 arrays.

    Raises:
        ValueError: The file is damaged, would inflate past the limits, or needs a later jqr.

    Example:
        >>> import tempfile
        >>> from jqr import fit
        >>> model = fit("y ~ x", {"x": [0, 1, 2, 3, 4], "y": [1, 3, 99, 7, 9]})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save(f"{folder}/line.jqr")
        ...     load(f"{folder}/line.jqr").predict({"x": [10]}).round(6)
        array([21.])
    """
    return model_file.read(path, MODELS)
