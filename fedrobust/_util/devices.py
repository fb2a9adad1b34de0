"""Numbers that are a NumPy array on the host, or a tensor that stays on its GPU.

Arithmetic reads the same for both. Nothing here imports PyTorch: whoever has a tensor has done so.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_on_device(values: object) -> bool:
    return "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor)


def library_of(values: object) -> Any:
    """Return `torch` or `numpy`, for the functions that both have under one name."""
    return sys.modules["torch"] if is_on_device(values) else np


def to_host(values: Any) -> NDArray[Any]:
    """From a GPU, this waits for all the work that it has been given."""
    return values.cpu().numpy() if is_on_device(values) else np.asarray(values)


def like(values: Any, other: Any) -> Any:
    """Return the values where `other` is, and with its type. They are copied only if need be."""
    if is_on_device(other):
        return sys.modules["torch"].as_tensor(values, dtype=other.dtype, device=other.device)
    return to_host(values).astype(other.dtype, copy=False)
