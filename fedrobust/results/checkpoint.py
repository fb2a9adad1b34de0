"""A checkpoint is a flat set of named arrays, so that it can be stored without pickles."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.arrays import Arrays
from fedrobust._util.errors import first_line
from fedrobust._util.files import atomic_write
from fedrobust.errors import InputError

FORMAT = 2


def as_array(facts: Mapping[str, Any]) -> NDArray[np.bytes_]:
    return np.array(json.dumps(facts).encode())


def as_facts(array: NDArray[np.bytes_]) -> dict[str, Any]:
    return json.loads(array.item())


def write_checkpoint(path: Path, checkpoint: Arrays) -> None:
    arrays: dict[str, Any] = checkpoint | {"format": np.array(FORMAT)}
    with atomic_write(path) as scratch:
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
