"""Model files: a versioned document in a zip. docs/model-file.md describes the format.

This file knows only documents. Each model, term and engine converts itself to and from its part.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import jax

from jqr.io import container, format1
from jqr.io.container import Container, TooLargeError
from jqr.io.documents import Document, UnknownKindError, read_kind

# It rises only when an older reader would misread a file. Each rise needs a migration in `read`.
VERSION = 2


def write(path: str | os.PathLike[str], model: Document) -> None:
    """Save a model's document, which has a "kind"."""
    try:
        container.write(Path(path), {"format": "jqr", "version": VERSION, "model": model})
    except TooLargeError as error:
        raise ValueError(
            f"The model is too large to save: {error}. Keep fewer draws, levels or rows."
        ) from None


def read[M](path: str | os.PathLike[str], kinds: Mapping[str, Callable[[Document], M]]) -> M:
    """Open a file of any format so far, and build its model by the function for its kind."""
    with open(path, "rb") as file:
        try:
            opened = Container(file)
            version = opened.json["version"]
            if opened.json["format"] != "jqr" or version < 1:
                raise ValueError("the header is wrong")
            if version <= VERSION:
                if version == 1:
                    model = format1.migrate(opened.with_arrays("content"))
                else:
                    model = opened.with_arrays("model")
                with jax.ensure_compile_time_eval():
                    return read_kind(kinds, model, "kind of model")
        except TooLargeError as error:
            raise ValueError(f"{path} is too large to open: {error}.") from None
        except UnknownKindError as error:
            raise ValueError(f"{path} has {error}, which this jqr lacks. Upgrade jqr.") from None
        except Exception as error:  # Damage can show in any part of the zip, JSON or arrays.
            raise ValueError(f"{path} is damaged, or is not a jqr model ({error!r}).") from error
    raise ValueError(
        f"{path} has format version {version}, and this jqr reads up to {VERSION}. Upgrade jqr."
    )
