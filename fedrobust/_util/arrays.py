"""The two forms in which numbers travel: flat vectors, and named arrays in sections."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


class ModelState(NamedTuple):
    """A model, or a change to one, as two flat vectors.

    Trainable parameters are float32. Buffers, such as BatchNorm's statistics, are float64.
    """

    parameters: NDArray[Any]
    buffers: NDArray[Any]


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
