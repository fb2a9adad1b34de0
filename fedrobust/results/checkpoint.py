"""A checkpoint is a flat set of named arrays, so that it can be stored without pickles."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust.errors import InputError, first_line
from fedrobust.files import replacing

FORMAT = 2
Arrays = dict[str, NDArray[Any]]


def joined(**sections: Mapping[str, NDArray[Any]]) -> Arrays:
    """Copy the arrays, with their section's name before their own."""
    return {
        f"{prefix}/{name}": np.array(array)
        for prefix, arrays in sections.items()
        for name, array in arrays.items()
    }


def section(arrays: Arrays, prefix: str) -> Arrays:
    parts = ((*name.partition("/"), array) for name, array in arrays.items())
    return {name: array.copy() for head, _, name, array in parts if head == prefix}


def as_array(facts: Mapping[str, Any]) -> NDArray[np.bytes_]:
    return np.array(json.dumps(facts).encode())


def as_facts(array: NDArray[np.bytes_]) -> dict[str, Any]:
    return json.loads(array.item())


def write_checkpoint(path: Path, checkpoint: Arrays) -> None:
    arrays: dict[str, Any] = checkpoint | {"format": np.array(FORMAT)}
    with replacing(path) as scratch:
        np.savez(scratch, **arrays)


def read_checkpoint(path: Path) -> Arrays:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            checkpoint = dict(archive)
        require_format(path, checkpoint.pop("format").item())
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
        raise InputError(f"cannot resume from {path}: {first_line(error)}") from error
    return checkpoint


def require_format(path: Path, found: object) -> None:
    if found not in range(1, FORMAT + 1):
        raise InputError(f"{path} has format {found}, and this release reads 1 to {FORMAT}")
