"""Inputs by name, which a model takes as keywords. They are stored side by side in one array."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrobust.errors import InputError

TARGETS = "y"
LARGEST_EXACT_IN_FLOAT32 = 2**24


class Field(NamedTuple):
    """One input: its keyword, the shape of an example's, and the name of its PyTorch type."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Fields = tuple[Field, ...]


def packed(inputs: Mapping[str, NDArray[Any]]) -> tuple[NDArray[Any], Fields]:
    """Return a row for each example. A single input keeps its shape, and is scaled as usual."""
    if not inputs or not all(isinstance(name, str) and name != TARGETS for name in inputs):
        raise InputError(f"x needs keys that are the model's keywords, other than {TARGETS!r}")
    fields = tuple(_field(name, values) for name, values in inputs.items())
    if len({len(values) for values in inputs.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(values)}" for name, values in inputs.items())
        raise InputError(f"the inputs in x differ in their number of rows: {lengths}")
    if len(inputs) == 1:
        return inputs[fields[0].name], fields

    for name, values in inputs.items():
        if values.dtype == np.uint8 and values.ndim == 4:
            raise InputError(
                f"x[{name!r}] holds 8-bit images, but among several inputs none is scaled; "
                "convert them to the floats that the model expects"
            )
    has_floats = any(field.dtype == "float32" for field in fields)
    dtype = np.float32 if has_floats else np.result_type(np.int8, *inputs.values())
    for field, values in zip(fields, inputs.values(), strict=True):
        is_rounded = np.dtype(dtype).kind == "f" and field.dtype == "int64"
        if is_rounded and np.abs(values).max(initial=0) > LARGEST_EXACT_IN_FLOAT32:
            raise InputError(
                f"x[{field.name!r}] has integers over {LARGEST_EXACT_IN_FLOAT32:,}, the limit "
                "beside inputs that are floats"
            )
    columns = [it.reshape(len(it), math.prod(it.shape[1:])) for it in inputs.values()]
    return np.concatenate(columns, axis=1, dtype=dtype, casting="unsafe"), fields


def _field(name: str, values: NDArray[Any]) -> Field:
    if values.dtype.kind not in "biuf" or not values.ndim:
        raise InputError(f"x[{name!r}] must hold numbers, one example a row; got {values.dtype}")
    dtype = {"b": "bool", "f": "float32"}.get(values.dtype.kind, "int64")
    return Field(name, values.shape[1:], dtype)
