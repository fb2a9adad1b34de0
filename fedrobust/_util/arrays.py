"""The two forms in which numbers travel: flat vectors, and named arrays in sections."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.devices import library_of, to_host

Arrays = dict[str, NDArray[Any]]


class ModelState(NamedTuple):
    """A model, or a change to one, as two flat vectors.

    Trainable parameters are float32. Buffers, such as BatchNorm's statistics, are float64. Each
    is a NumPy array, or a tensor that stays on its GPU: see `devices.py`.
    """

    parameters: Any
    buffers: Any

    @classmethod
    def joined(cls, changes: Sequence["ModelState"], summed: bool) -> "ModelState":
        """Add up groups' sums in this order, or put their rows one below the other."""
        if len(changes) == 1:
            return changes[0]
        fields = zip(*changes, strict=True)
        return cls._make(sum(it) if summed else library_of(it[0]).concatenate(it) for it in fields)

    def on_host(self) -> "ModelState":
        return ModelState(to_host(self.parameters), to_host(self.buffers))


def joined(**sections: Mapping[str, NDArray[Any]]) -> Arrays:
    """Put each section's name before its arrays' own."""
    return {
        f"{prefix}/{name}": np.asarray(array)
        for prefix, arrays in sections.items()
        for name, array in arrays.items()
    }


def section(arrays: Arrays, prefix: str) -> Arrays:
    names = [name for name in arrays if name.startswith(f"{prefix}/")]
    return {name.removeprefix(f"{prefix}/"): arrays[name].copy() for name in names}
