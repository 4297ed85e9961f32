"""A document as a zip of one JSON text and NumPy arrays. Reading one runs none of its content.

In the JSON, {"array": name} stands for the member name.npy. The name is the array's path in the
document, such as model/terms/0/basis.
"""

import json
import math
import os
import zipfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from jqr.core.dispatch import is_traced
from jqr.io.atomic import replacing
from jqr.io.documents import Document

# Limits in bytes, once inflated. The largest Gibbs draws take 4 GB, the covariates of the largest
# design 2.4 GB, and a random effect's labels about 15 bytes of JSON each.
MAX_BYTES, MAX_JSON_BYTES = 8_000_000_000, 200_000_000
# Data shrink only a few times, so a small file that claims to be huge is refused too. The basis
# of a large factor is nearly all zeros, and takes up to 512 MB, so that much must always pass.
MAX_RATIO, ALWAYS_ALLOWED_BYTES = 100, 1_000_000_000

_JSON = "model.json"


class TooLargeError(ValueError):
    """A file would inflate past a limit."""


def _check_limits(members: list[zipfile.ZipInfo]) -> None:
    text = max((own.file_size for own in members if own.filename == _JSON), default=0)
    total = sum(own.file_size for own in members)
    for what, size, limit in ("content", total, MAX_BYTES), ("JSON", text, MAX_JSON_BYTES):
        if size > limit:
            raise TooLargeError(f"its {what} takes {size:,} bytes, and the limit is {limit:,}")


def _limit_for(file_size: int) -> int:
    """The most that a file of this size may inflate to."""
    return max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * file_size)


def _without_arrays(node: object, path: str, arrays: dict[str, np.ndarray]) -> object:
    """The node as plain JSON values. Its arrays are moved to `arrays`, with floats as float64."""
    if isinstance(node, dict):
        return {key: _without_arrays(node[key], f"{path}/{key}", arrays) for key in node}
    if isinstance(node, list | tuple):
        return [_without_arrays(item, f"{path}/{at}", arrays) for at, item in enumerate(node)]
    if node is None or isinstance(node, str | int | float):
        return node
    if is_traced(node):
        raise ValueError("A fit cannot be saved inside a JAX transform; return it first.")
    array = np.asarray(node)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"A {type(node).__name__} cannot be saved in a model file.")
    if not array.ndim and np.isfinite(array):
        return array.item()
    arrays[path[1:]] = array.astype(np.float64, copy=False) if array.dtype.kind == "f" else array
    return {"array": path[1:]}


def _write_zip(
    path: Path, text: bytes, arrays: Mapping[str, np.ndarray], compression: int
) -> list[zipfile.ZipInfo]:
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr(_JSON, text)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, version=(1, 0), allow_pickle=False)
        return archive.infolist()


def write(path: Path, document: Document) -> None:
    """Replace the file by the document. What `Container` would refuse is not written."""
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps(_without_arrays(document, "", arrays)).encode()
    with replacing(path) as draft:
        members = _write_zip(draft, text, arrays, zipfile.ZIP_DEFLATED)
        _check_limits(members)
        if sum(own.file_size for own in members) > _limit_for(draft.stat().st_size):
            _write_zip(draft, text, arrays, zipfile.ZIP_STORED)


class Container:
    """An open file whose declared sizes are within the limits. Nothing is read past those sizes.

    Attributes:
        json: The document, with references in place of its arrays.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._archive = zipfile.ZipFile(file)
        members, limit = self._archive.infolist(), _limit_for(file.seek(0, os.SEEK_END))
        _check_limits(members)
        if (total := sum(own.file_size for own in members)) > limit:
            raise TooLargeError(
                f"its content takes {total:,} bytes, and the limit for a file of its size is "
                f"{limit:,}"
            )
        # With other methods, zipfile inflates a whole block however little is asked for.
        if {own.compress_type for own in members} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            raise ValueError("a member has an unknown compression")
        with self._archive.open(_JSON) as member:
            self.json: Document = json.loads(member.read(self._archive.getinfo(_JSON).file_size))

    def with_arrays(self, key: str) -> Document:
        """A part of the document, with its arrays read. Each member is inflated only once."""
        return _with_arrays(self.json[key], cache(self._array))

    def _array(self, name: str) -> np.ndarray:
        info = self._archive.getinfo(f"{name}.npy")
        with self._archive.open(info) as member:
            if npy.read_magic(member) != (1, 0):
                raise ValueError(f"{name} has an unknown header")
            shape, _, dtype = npy.read_array_header_1_0(member)
            # NumPy allocates what the header says before it reads, so that must be the truth.
            claimed = math.prod(shape) * dtype.itemsize
            if claimed != info.file_size - member.tell() or dtype.kind not in "biufM":
                raise ValueError(f"the header of {name} does not match its content")
            member.seek(0)
            return npy.read_array(member, allow_pickle=False)[()]


def _with_arrays(node: object, read: Callable[[str], np.ndarray]) -> Any:
    if isinstance(node, list):
        return [_with_arrays(item, read) for item in node]
    if not isinstance(node, dict):
        return node
    if node.keys() == {"array"}:
        return read(node["array"])
    return {key: _with_arrays(item, read) for key, item in node.items()}
