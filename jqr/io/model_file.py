"""Model files: a zip of NumPy arrays and one JSON document. Reading one runs none of its content.

The document holds plain values, references to arrays, and records. A record names one of the
classes marked `storable`, and its fields. Those names are the format: changing one needs a new
version, and a migration in `read`.
"""

import dataclasses
import json
import os
import zipfile
from pathlib import Path
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jqr.core.dispatch import is_traced
from jqr.io.atomic import replacing

VERSION = 1
_CLASSES: dict[str, type] = {}
T = TypeVar("T", bound=type)


def storable[T: type](cls: T) -> T:
    """Let a dataclass or named tuple into model files.

    If it has `stored()`, that record is written in its place, and that record's `restored()`
    brings it back.
    """
    assert cls.__name__ not in _CLASSES
    _CLASSES[cls.__name__] = cls
    return cls


def _field_names(record: Any) -> list[str]:
    if isinstance(record, tuple):
        return list(cast(Any, record)._fields)
    return [field.name for field in dataclasses.fields(record)]


def _encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    value = value.stored() if hasattr(value, "stored") else value
    if is_traced(value):
        raise ValueError("A fit cannot be saved inside a JAX transform; return it first.")
    if _CLASSES.get(type(value).__name__) is type(value):
        fields = {name: _encode(getattr(value, name), arrays) for name in _field_names(value)}
        return {"record": type(value).__name__, "fields": fields}
    if isinstance(value, tuple | list):
        return [_encode(item, arrays) for item in value]
    if isinstance(value, dict):
        return {"pairs": _encode(list(value.items()), arrays)}
    if value is None or isinstance(value, str | int | float):
        return value
    array = np.asarray(value)
    if array.dtype.kind == "O":
        raise ValueError(f"A {type(value).__name__} cannot be saved in a model file.")
    if not array.ndim and array.dtype.kind in "iU" and isinstance(value, np.generic):
        return array.item()
    arrays[f"a{len(arrays)}"] = array.astype(np.float64) if array.dtype.kind == "f" else array
    return {"array": f"a{len(arrays) - 1}"}


def _decode(node: Any, arrays: Any) -> Any:
    if isinstance(node, list):
        return tuple(_decode(item, arrays) for item in node)
    if not isinstance(node, dict):
        return np.float64(node) if isinstance(node, float) else node
    if "array" in node:
        return arrays[node["array"]][()]
    if "pairs" in node:
        return dict(_decode(node["pairs"], arrays))
    fields = {name: _decode(item, arrays) for name, item in node["fields"].items()}
    record = _CLASSES[node["record"]](**fields)
    return record.restored() if hasattr(record, "restored") else record


def write(path: str | os.PathLike[str], value: Any) -> None:
    arrays: dict[str, Any] = {}
    document = json.dumps({"format": "jqr", "version": VERSION, "content": _encode(value, arrays)})
    with replacing(Path(path)) as draft:
        with draft.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)
        with zipfile.ZipFile(draft, "a") as container:
            container.writestr("model.json", document)


def read(path: str | os.PathLike[str]) -> Any:
    with open(path, "rb") as file:
        try:
            arrays: Any = np.lib.npyio.NpzFile(file, allow_pickle=False)
            document = json.loads(arrays.zip.read("model.json"))
            version = document["version"]
            if document["format"] == "jqr" and 1 <= version <= VERSION:
                with jax.ensure_compile_time_eval():
                    return _decode(document["content"], arrays)
        except Exception as error:  # Damage can show in any part of the zip, JSON or arrays.
            raise ValueError(f"{path} is damaged, or is not a jqr model ({error!r}).") from error
    raise ValueError(
        f"{path} has format version {version}, and this jqr reads up to {VERSION}. Upgrade jqr."
    )
