"""Data that is not a table, as the release that wrote run folders of format 1 read it."""

from dataclasses import replace

import numpy as np

from fedrobust.data.columns import SPLITS, TEST, TRAIN, VALIDATION, group_by_user
from fedrobust.data.federation import Federation
from fedrobust.data.labels import REGRESSION, are_class_numbers


def as_in_format_1(data: Federation) -> Federation:
    """Undo the reading that has changed since. Only the stored fingerprint can confirm it."""
    if data.splits is not None and SPLITS.index(VALIDATION) in data.splits:
        return _without(data, VALIDATION)
    if data.task == REGRESSION and are_class_numbers(data.labels).all():
        return replace(data, labels=data.labels.astype(np.int64))
    if data.features.dtype == np.uint8 and data.features.ndim == 4 and data.example_shape[0] == 3:
        from PIL import Image

        count, _, height, width = data.features.shape
        strip = np.moveaxis(data.features, 1, -1).reshape(count * height, width, 3)
        grey = np.array(Image.fromarray(strip).convert("L"))
        return replace(data, features=grey.reshape(count, 1, height, width))
    if data.splits is not None and SPLITS.index(TRAIN) in data.splits:
        return _without(data, TEST)  # which may be validation shards that stand in for it
    return data


def _without(data: Federation, split: str) -> Federation:
    """A folder of validation shards was not read."""
    rows = np.flatnonzero(data.splits != SPLITS.index(split))
    users, offsets, _ = group_by_user(np.repeat(data.users, data.sizes)[rows])
    return data.regrouped(rows, users, offsets)
