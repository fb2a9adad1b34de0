"""One copy of a large federation for the driver and all its local workers together."""

import copy
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from fedrobust.data.federation import Federation

MIN_BYTES = 32 << 20
ALIGNMENT = 64
_Layout = dict[str, tuple[str, int, tuple[int, ...]]]


@contextmanager
def shared_on_this_machine(shared: Any) -> Iterator[Any]:
    """Move a federation's examples into a nameless file, and yield what workers need to map it.

    Ray's object store would be a second copy beside the driver's. No crash leaves the file behind.
    """
    large = isinstance(shared, Federation) and shared.features.nbytes >= MIN_BYTES
    if not (large and Path("/proc/self/fd").exists()):
        yield shared
        return
    with TemporaryFile() as file:
        layout: _Layout = {}
        for name in ("labels", "features"):
            array = getattr(shared, name)
            offset = file.seek(math.ceil(file.tell() / ALIGNMENT) * ALIGNMENT)
            layout[name] = array.dtype.str, offset, array.shape
            file.write(array.data)
        del array
        file.flush()
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        yield _Mapped(_map_into(shared, path, layout), path, layout)


class _Mapped:
    """Arrives in a worker as the federation."""

    def __init__(self, federation: Federation, path: str, layout: _Layout) -> None:
        hollow = copy.copy(federation)
        vars(hollow).update(dict.fromkeys(layout))
        self._arguments = hollow, path, layout

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_into, self._arguments


def _map_into(federation: Federation, path: str, layout: _Layout) -> Federation:
    for name, (dtype, offset, shape) in layout.items():
        # Opened here, because NumPy would resolve the link to a name that no longer exists.
        with Path(path).open("rb") as file:
            vars(federation)[name] = np.asarray(np.memmap(file, dtype, "c", offset, shape))
    return federation
