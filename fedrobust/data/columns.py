"""Checks and numbers what a federation is built from: features, owners, groups and splits."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedrobust._util.indices import Indices
from fedrobust._util.memory import usable_memory
from fedrobust.errors import InputError

TRAIN, VALIDATION, TEST = SPLITS = ("train", "validation", "test")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "t10k", "holdout"), TEST),
}
MISSING_TEXTS = ("", "nan", "None", "NaT", "<NA>")
MAX_GROUPS = 100
MAX_USER_GROUPS = 10_000
MAX_USERS = 5_000_000
MAX_ROWS = 200_000_000
NUMBERS_PER_CHECK = 1 << 22


def require_size(rows: int, features_bytes: int = 0) -> None:
    """Refuse data past the limits, before it is built."""
    if rows > MAX_ROWS:
        raise InputError(f"{rows:,} examples are over the limit of {MAX_ROWS:,}")
    limit = usable_memory() // 2
    if features_bytes > limit:
        raise InputError(
            f"the examples would take {features_bytes / 1e9:,.1f} GB; "
            f"the limit is half of this machine's memory, {limit / 1e9:,.1f} GB"
        )


def group_by_user(owners: NDArray[Any]) -> tuple[NDArray[Any], Indices, Indices | slice]:
    """Return the sorted ids, their offsets, and the order of rows that goes with them."""
    order: Indices | slice = slice(None)
    if (owners[1:] < owners[:-1]).any():
        order = np.argsort(owners, kind="stable")
        owners = owners[order]
    offsets = np.r_[0, np.flatnonzero(owners[1:] != owners[:-1]) + 1, len(owners)]
    if len(offsets) - 1 > MAX_USERS:
        raise InputError(f"{len(offsets) - 1:,} users are over the limit of {MAX_USERS:,}")
    return owners[offsets[:-1]], offsets, order


def numbered_groups(sensitive: ArrayLike, rows: int) -> Indices:
    if np.shape(sensitive) != (rows,):
        raise InputError(f"sensitive needs one entry for each of the {rows} rows")
    names, groups = np.unique(np.asarray(sensitive).astype(str), return_inverse=True)
    if missing := int(np.isin(names, MISSING_TEXTS)[groups].sum()):
        raise InputError(
            f"the sensitive attribute is missing in {missing:,} rows; "
            "give them a group, or leave them out"
        )
    if not 2 <= len(names) <= MAX_GROUPS:
        raise InputError(
            f"the sensitive attribute has {len(names):,} values; it needs from 2 to {MAX_GROUPS}"
        )
    return groups


def groups_of_users(
    by_row: NDArray[Any], users: NDArray[Any], offsets: Indices
) -> NDArray[np.str_]:
    """The rows must be grouped by user already."""
    names = by_row.astype(str, copy=False)
    groups = names[offsets[:-1]]
    if (missing := np.isin(groups, MISSING_TEXTS)).any():
        raise InputError(f"user {users[missing.argmax()]} has no group")
    if (differs := names != groups.repeat(np.diff(offsets))).any():
        user = offsets.searchsorted(differs.argmax(), "right") - 1
        raise InputError(
            f"user {users[user]} is in groups '{groups[user]}' and '{names[differs.argmax()]}'; "
            "a user has one group, and an attribute of rows is `sensitive`"
        )
    if (count := len(np.unique(groups))) > MAX_USER_GROUPS:
        raise InputError(f"{count:,} groups of users are over the limit of {MAX_USER_GROUPS:,}")
    return groups


def numbered_splits(split: ArrayLike, rows: int) -> NDArray[np.int8]:
    """Return each row's position in `SPLITS`. Validation stands in for a missing test split."""
    if np.shape(split) != (rows,):
        raise InputError(f"split needs one entry for each of the {rows} rows")
    words, codes = np.unique(np.asarray(split).astype(str, copy=False), return_inverse=True)
    names = [SPLIT_WORDS.get(word.lower(), "") for word in words]
    if "" in names:
        row = (np.array(names) == "")[codes].argmax()
        raise InputError(
            f"row {row} has split '{words[codes[row]]}'; choose from {', '.join(SPLITS)}"
        )
    if TEST not in names:
        names = [TEST if name == VALIDATION else name for name in names]
    return np.array([SPLITS.index(name) for name in names], np.int8)[codes]


def unboxed(values: ArrayLike) -> NDArray[Any]:
    """A data frame with nullable columns, or with flags beside numbers, gives Python objects."""
    try:
        array = np.asarray(values)
        return np.array(array.tolist()) if array.dtype == object else array
    except ValueError:
        raise InputError("the rows of x and y must each have one shape; pad them") from None


def as_column(column: NDArray[Any]) -> NDArray[Any]:
    return column[:, 0] if column.shape[1:] == (1,) else column


def checked_ids(owners: NDArray[Any]) -> NDArray[Any]:
    if owners.dtype.kind in "iu":
        return owners
    ids = owners.astype(str, copy=False)
    for row in np.flatnonzero(np.isin(ids, MISSING_TEXTS)):
        if not isinstance(owners[row], str | bytes):  # somebody may be called "None"
            raise InputError(f"row {row} has no user")
    return ids


def checked_features(features: NDArray[Any], owners: NDArray[Any]) -> NDArray[Any]:
    if features.dtype.kind not in "biuf":
        raise InputError(f"x must be numeric, with nothing missing; got {features.dtype}")
    require_size(len(features), features.size * min(features.itemsize, 4))
    if features.dtype.kind == "i" or features.dtype == np.uint8:
        return features
    if features.dtype.kind == "u":
        return features.astype(np.int64)
    with np.errstate(over="ignore"):
        features = features.astype(np.float32, copy=False)
    step = 1 + NUMBERS_PER_CHECK // features[0].size
    for first in range(0, len(features), step):
        finite = np.isfinite(features[first : first + step])
        if not finite.all():
            row = first + finite.argmin() // features[0].size
            raise InputError(f"row {row} (user {owners[row]}) has a NaN or infinite feature")
    return features
