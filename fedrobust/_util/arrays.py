"""Named arrays, in sections: `section/name`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
