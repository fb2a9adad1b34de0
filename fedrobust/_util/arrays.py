"""The two forms in which numbers travel: flat vectors, and named arrays in sections."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.devices import to_host

Arrays = dict[str, NDArray[Any]]


class ModelState(NamedTuple):
    """A model, or a change to one, as two flat vectors.

    Trainable parameters are float32. Buffers, such as BatchNorm's statistics, are float64. Each
    is a NumPy array, or a tensor that stays on its GPU: see `devices.py`.
    """

    parameters: Any
    buffers: Any

    def on_host(self) -> "ModelState":
        return ModelState(to_host(self.parameters), to_host(self.buffers))


def joined(**sections: Mapping[str, NDArray[Any]]) -> Arrays:
    """Copy the arrays, with their section's name before their own."""
    return {
        f"{prefix}/{name}": np.array(array)
        for prefix, arrays in sections.items()
        for name, array in arrays.items()
    }


def section(arrays: Arrays, prefix: str) -> Arrays:
    names = [name for name in arrays if name.startswith(f"{prefix}/")]
    return {name.removeprefix(f"{prefix}/"): arrays[name].copy() for name in names}
