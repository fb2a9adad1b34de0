"""The messages between server and nodes. Users are addressed by their position on the node.

| message        | request                     | reply                                   |
|----------------|-----------------------------|-----------------------------------------|
| `query.users`  |                             | hosted (ids, sizes), node (description) |
| `query.pixels` | users                       | totals, to fit the scaling              |
| `query.path`   | scaling                     | node (the training path, and why)       |
| `evaluate`     | users, scaling, model       | scores                                  |
| `train`        | the same, weights and work  | change (one weighted sum), outcome      |
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.typing import ArrayLike

_Arrays = TypeVar("_Arrays", bound=NamedTuple)


def encode(**arrays: ArrayLike) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


def decode(kind: type[_Arrays], record: ArrayRecord) -> _Arrays:
    """Read a named tuple of arrays that `encode(**value._asdict())` wrote."""
    fields: list[Any] = [record[name].numpy() for name in kind._fields]
    return kind._make(fields)
