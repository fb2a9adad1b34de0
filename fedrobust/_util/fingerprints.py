"""Text that changes when the values in an object do, and is the same in every process."""

import hashlib
import inspect
import io
import logging
import random
import sys
from collections import deque
from collections.abc import Mapping, Set
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np

DEEPEST = 24
LONGEST = 80
DIGITS = 16
NUMBERS_PER_PASS = 1 << 20
_READABLE = int | float | str | bytes | range | PurePath | np.generic | None
_OPAQUE = ModuleType | type | io.IOBase | logging.Logger


def fingerprint(value: Any, seen: set[int] | None = None) -> str:
    """Plain values stay readable. Code counts by its name and the values that it has captured."""
    if isinstance(value, _READABLE):
        text = repr(value)
    elif is_tensor(value):
        return _of_tensor(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return hashed(repr((value.shape, value.dtype)).encode() + value.tobytes())
    else:
        # `seen` holds the objects above this one, which it may refer back to.
        above = (seen or set()) | {id(value)}
        below = _parts(value) if len(above) <= DEEPEST else []
        parts = [fingerprint(part, above) for part in below if id(part) not in above]
        name = getattr(value, "__name__", type(value).__name__)
        text = f"{name}({', '.join(sorted(parts) if isinstance(value, Set | Mapping) else parts)})"
    return text if len(text) <= LONGEST else hashed(text.encode())


def _of_tensor(tensor: Any) -> str:
    """The same as of its float64 array, which for a large embedding would fill the memory."""
    digest = hashlib.sha256(repr((tuple(tensor.shape), np.dtype(np.float64))).encode())
    for part in tensor.detach().reshape(-1).split(NUMBERS_PER_PASS):
        digest.update(part.cpu().double().contiguous().numpy())
    return digest.hexdigest()[:DIGITS]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple | set | frozenset | deque | np.ndarray):
        return list(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, np.random.Generator):
        return [value.bit_generator.state]
    if isinstance(value, np.random.RandomState | random.Random):
        return [value.__getstate__()]
    if inspect.ismethod(value):
        return [value.__self__]
    if inspect.isfunction(value):
        with suppress(ValueError):  # a variable that has no value yet
            return [value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or ())]
    if hasattr(value, "get_state") and not isinstance(value, type):  # PyTorch's generator
        return [value.get_state()]
    if isinstance(value, _OPAQUE) or inspect.isroutine(value):
        return []
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return [getattr(value, "__dict__", {}) | slots]


def is_tensor(value: object) -> bool:
    """Ask without importing PyTorch."""
    return "torch" in sys.modules and sys.modules["torch"].is_tensor(value)


def hashed(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGITS]
