"""Examples by user, as LEAF's JSON or TensorFlow Federated's HDF5."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import combinations, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.errors import reading
from fedrobust.data.columns import require_size
from fedrobust.data.federation import Federation
from fedrobust.data.file_splits import splits_of_files
from fedrobust.data.labels import are_class_numbers, task_of_images
from fedrobust.data.leaf_text import as_tokens, is_text
from fedrobust.data.readers import require_names
from fedrobust.errors import InputError

SIDE = 28
# Fewer numbers than this may recur in another file by chance.
MIN_NUMBERS_IN_A_COPY = 100
# Asking for the machine's memory takes longer than reading a small user.
BYTES_BETWEEN_CHECKS = 1 << 20


class Part(NamedTuple):
    """One user's examples in one file."""

    user: str
    path: Path
    x: NDArray[Any]
    y: NDArray[Any]
    task: str | None = None  # of a text set


def read_shards(paths: Sequence[Path], name: str, task: str | None = None) -> Federation:
    """Read JSON or HDF5 files. A user who is in several gets the examples of all."""
    split_of = dict(zip(paths, splits_of_files(paths) or (), strict=False))
    images = _read_parts(paths, as_images=True)
    parts = sorted(images or _read_parts(paths, as_images=False), key=lambda part: part.user)
    with reading(paths[0]):
        if not parts:
            raise InputError("it has no examples")
    _require_one_shape(parts)
    _require_no_copies(parts, split_of)
    with reading(paths[0]):
        sizes = [len(part.y) for part in parts]
        labels = np.concatenate([part.y for part in parts])
        if labels.size == len(labels) and are_class_numbers(labels).all():
            labels = labels.astype(np.int64)  # many sets write class 3 as 3.0
        task = task or parts[0].task
        if images and labels.size == len(labels):
            task = task or task_of_images(labels)
        data = Federation.from_arrays(
            np.concatenate([part.x for part in parts]),
            labels,
            np.repeat([part.user for part in parts], sizes),
            name,
            task=task,
            split=np.repeat([split_of[part.path] for part in parts], sizes) if split_of else None,
        )
    return replace(data, is_text=parts[0].task is not None)


def _read_parts(paths: Sequence[Path], as_images: bool) -> list[Part]:
    """With `as_images`, return FEMNIST's bytes, or nothing if any example is of another kind."""
    parts, total_bytes, checked_bytes = [], 0, 0
    for path in paths:
        with reading(path):
            users = _leaf_users(path) if path.suffix.lower() == ".json" else _tff_users(path)
            for user, inputs, labels in users:
                task = None
                if is_text(inputs):
                    if as_images:
                        return []
                    x, y, task = as_tokens(inputs, labels, user)
                    y = _numbers(y, user, "y")
                else:
                    x, y = _numbers(inputs, user, "x"), _numbers(labels, user, "y")
                if not (x.size or y.size):
                    continue
                if as_images:
                    if x.size != len(y) * SIDE**2 or not ((x >= 0) & (x <= 1)).all():
                        return []
                    x = (x.astype(np.float32) * 255).round().astype(np.uint8)
                    x = x.reshape(-1, 1, SIDE, SIDE)
                if len(x) != len(y):
                    raise InputError(f"user {user} has {len(x)} examples but {len(y)} labels")
                total_bytes += x.nbytes
                if total_bytes > checked_bytes:
                    require_size(0, total_bytes)
                    checked_bytes = total_bytes + BYTES_BETWEEN_CHECKS
                parts.append(Part(user, path, x[:, None] if x.ndim == 1 else x, y, task))
    return parts


def _leaf_users(path: Path) -> Iterator[tuple[str, Any, Any]]:
    require_size(0, 4 * path.stat().st_size)
    shard = json.loads(path.read_bytes())
    require_names(("user_data",), shard if isinstance(shard, dict) else (), "key")
    if not isinstance(shard["user_data"], dict):
        raise InputError("'user_data' must map each user to their x and y")
    for user, theirs in shard["user_data"].items():
        require_names(("x", "y"), theirs, f"key, for user {user},")
        yield user, theirs["x"], theirs["y"]


def _tff_users(path: Path) -> Iterator[tuple[str, Any, Any]]:
    if not find_spec("h5py"):
        raise InputError("HDF5 needs h5py; install this package's hdf5 extra")
    import h5py

    with h5py.File(path) as file:
        require_names(("examples",), list(file), "group")
        for user, theirs in file["examples"].items():
            require_names(("pixels", "label"), list(theirs), f"data set, for user {user},")
            yield user, theirs["pixels"][()], theirs["label"][()]


def _numbers(values: Any, user: str, key: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"user {user} has rows of unequal length in {key}; pad them") from None
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise InputError(f"user {user} must have a list of numbers in {key}, with none missing")
    return array.astype(np.float32) if key == "x" and array.dtype.kind == "f" else array


def _require_one_shape(parts: list[Part]) -> None:
    first = parts[0]
    for part in parts:
        if part.x.shape[1:] != first.x.shape[1:]:
            raise InputError(
                f"user {part.user} in {part.path} has examples of shape {part.x.shape[1:]}, and "
                f"user {first.user} in {first.path} of {first.x.shape[1:]}; they must be alike"
            )
        if (part.task, part.y.shape[1:]) != (first.task, first.y.shape[1:]):
            raise InputError(
                f"user {part.user} in {part.path} has another kind of x or y than "
                f"user {first.user} in {first.path}; they must be alike"
            )


def _require_no_copies(parts: list[Part], split_of: dict[Path, str]) -> None:
    """Refuse a folder that holds two versions of one set, whose examples would count twice."""
    for user, theirs in groupby(parts, key=lambda part: part.user):
        for few, many in combinations(sorted(theirs, key=lambda part: len(part.y)), 2):
            same_split = split_of.get(few.path) == split_of.get(many.path)
            if not same_split or few.x.size < MIN_NUMBERS_IN_A_COPY:
                continue
            distinct = set(map(np.ndarray.tobytes, many.x))
            if len(distinct) == len(many.x) and distinct.issuperset(map(np.ndarray.tobytes, few.x)):
                raise InputError(
                    f"{few.path} repeats the examples of user {user} in {many.path}; "
                    "keep one version of the data set in the folder"
                )
