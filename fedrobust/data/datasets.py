"""Users' own PyTorch or Hugging Face data sets, read into arrays."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust.errors import InputError

Inputs = NDArray[Any] | dict[str, NDArray[Any]]


def stack_datasets(
    datasets: Mapping[Any, Any] | Iterable[Any], x: str | int | Sequence[str], y: str | int
) -> tuple[Inputs, NDArray[Any], NDArray[Any]]:
    """Return the inputs, labels and owners of all items. Several keys give inputs by name."""
    keys: list[str | int] = [x] if isinstance(x, str | int) else list(x)
    stacks: dict[str | int, list[NDArray[Any]]] = {key: [] for key in (*keys, y)}
    users = []
    for user, dataset in datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets):
        # Iterating over a map-style data set ends only if it happens to raise IndexError.
        indexed = hasattr(dataset, "__len__") and not hasattr(dataset, "__iter__")
        items = (dataset[index] for index in range(len(dataset))) if indexed else dataset
        rows = [{key: _part(item, key, user) for key in stacks} for item in items]
        if not rows:
            raise InputError(f"user {user} has no examples")
        users.append(user)
        for key, stack in stacks.items():
            parts = [row[key] for row in rows]
            shape = stack[0].shape[1:] if stack else parts[0].shape
            if odd := [part.shape for part in parts if part.shape != shape]:
                raise InputError(
                    f"user {user} has an example of shape {odd[0]} at {key!r}, and earlier ones "
                    f"have {shape}; pad or resize them to one shape"
                )
            stack.append(np.stack(parts))
    if not users:
        raise InputError("there are no data sets")
    owners = np.repeat(users, [len(part) for part in stacks[y]])
    arrays = {key: np.concatenate(stack) for key, stack in stacks.items()}
    inputs = arrays[x] if isinstance(x, str | int) else {key: arrays[key] for key in x}
    return inputs, arrays[y], owners


def _part(item: Any, key: str | int, user: object) -> NDArray[Any]:
    try:
        value = item[key]
    except (KeyError, IndexError, TypeError):
        keys = f"; its keys are {', '.join(map(str, item))}" if isinstance(item, Mapping) else ""
        raise InputError(
            f"an item of user {user} has nothing at {key!r}{keys}. Name its parts with x= and y="
        ) from None
    if isinstance(value, Mapping):
        raise InputError(
            f"an item of user {user} has a dict at {key!r}; give each item as one dict that holds "
            "its label too, and name the inputs with x=[...]"
        )
    if hasattr(value, "getbands"):  # a Pillow image, whose channels come last
        return np.moveaxis(np.atleast_3d(value), 2, 0)
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
