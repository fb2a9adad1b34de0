"""Keeps a few images of the worst-served users in the run folder, for the report."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedrobust._util.files import atomic_write
from fedrobust.data.federation import Federation
from fedrobust.data.split import TEST
from fedrobust.report.study import IMAGES
from fedrobust.report.tables import WORST_USERS
from fedrobust.results.measures import measures_of
from fedrobust.results.result import Result

IMAGES_PER_USER = 16
LARGEST_SIDE = 64


def save_worst_images(data: Federation | None, results: Sequence[Result], folder: Path) -> None:
    """Without `data`, only remove those that an earlier command saved."""
    (folder / IMAGES).unlink(missing_ok=True)
    if data is None:
        return
    shape = data.example_shape
    if data.features.dtype != np.uint8 or len(shape) != 3 or shape[0] not in (1, 3):
        return
    ids, leading = [], measures_of([result.summary for result in results])[0]
    for result in results:
        tested = result.users["split"] == TEST
        worst = leading.worst_first(result.users[leading.name][tested])[:WORST_USERS]
        ids.append(result.users["user"][tested][worst])
    users = np.searchsorted(data.users, np.unique(np.concatenate(ids)))
    if not len(users):  # the metric is undefined for all of them
        return
    picks = [np.linspace(0, size - 1, min(size, IMAGES_PER_USER)) for size in data.sizes[users]]
    owners = np.repeat(users, [len(part) for part in picks])
    rows = data.offsets[owners] + np.concatenate(picks).astype(np.int64)
    stride = math.ceil(max(shape[1:]) / LARGEST_SIDE)
    with atomic_write(folder / IMAGES) as scratch:
        np.savez(
            scratch,
            dataset=np.array(data.name.encode()),
            allowed=np.array(True),
            users=data.users[owners].astype(str),
            images=data.features[rows][..., ::stride, ::stride],
        )
