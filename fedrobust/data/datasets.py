"""Users' own PyTorch or Hugging Face data sets, read into arrays."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust.errors import InputError


def stack_datasets(
    datasets: Mapping[Any, Any] | Iterable[Any], x: str | int, y: str | int
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the inputs, labels and owners of all items."""
    users, inputs, labels = [], [], []
    shape = None
    for user, dataset in datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets):
        # Iterating over a map-style data set ends only if it happens to raise IndexError.
        indexed = hasattr(dataset, "__len__") and not hasattr(dataset, "__iter__")
        items = (dataset[index] for index in range(len(dataset))) if indexed else dataset
        pairs = [(_part(item, x, user), _part(item, y, user)) for item in items]
        if not pairs:
            raise InputError(f"user {user} has no examples")
        for example, _ in pairs:
            shape = shape or example.shape
            if example.shape != shape:
                raise InputError(
                    f"user {user} has an example of shape {example.shape}, and earlier ones have "
                    f"{shape}; pad or resize them to one shape"
                )
        users.append(user)
        inputs.append(np.stack([example for example, _ in pairs]))
        labels.append(np.stack([label for _, label in pairs]))
    if not users:
        raise InputError("there are no data sets")
    owners = np.repeat(users, [len(part) for part in labels])
    return np.concatenate(inputs), np.concatenate(labels), owners


def _part(item: Any, key: str | int, user: object) -> NDArray[Any]:
    try:
        value = item[key]
    except (KeyError, IndexError, TypeError):
        keys = f"; its keys are {', '.join(map(str, item))}" if isinstance(item, Mapping) else ""
        raise InputError(
            f"an item of user {user} has nothing at {key!r}{keys}. Name its parts with x= and y="
        ) from None
    if hasattr(value, "getbands"):  # a Pillow image, whose channels come last
        return np.moveaxis(np.atleast_3d(value), 2, 0)
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
