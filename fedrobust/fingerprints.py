"""Text that changes when the values in an object do, and is the same in every process."""

import hashlib
import inspect
import random
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

DEEPEST = 8
LONGEST = 80


def fingerprint(value: Any, depth: int = 0) -> str:
    """Plain values stay readable. Code counts by its name and the values that it has captured."""
    if value is None or isinstance(value, int | float | str | bytes | np.generic):
        text = repr(value)
    elif hasattr(value, "detach") and not isinstance(value, type):
        return fingerprint(value.detach().cpu().double().numpy())
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _hashed(repr((value.shape, value.dtype)).encode() + value.tobytes())
    else:
        parts = [fingerprint(part, depth + 1) for part in _parts(value)] if depth < DEEPEST else []
        name = getattr(value, "__name__", type(value).__name__)
        text = (
            f"{name}({', '.join(sorted(parts) if isinstance(value, set | frozenset) else parts)})"
        )
    return text if len(text) <= LONGEST else _hashed(text.encode())


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple | set | frozenset | deque | np.ndarray):
        return list(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, np.random.Generator):
        return [value.bit_generator.state]
    if isinstance(value, np.random.RandomState | random.Random):
        return [value.__getstate__()]
    if inspect.isfunction(value):
        with suppress(ValueError):  # a variable that has no value yet
            return [value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or ())]
    if hasattr(value, "get_state") and not isinstance(value, type):  # PyTorch's generator
        return [value.get_state()]
    if inspect.ismodule(value) or isinstance(value, type) or inspect.isroutine(value):
        return []
    return _parts(getattr(value, "__dict__", {}))


def _hashed(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
