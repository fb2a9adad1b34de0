"""All users' examples in contiguous arrays."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedrobust.errors import InputError

Indices = NDArray[np.int64]
MAX_CLASSES = 100_000


def concatenated_ranges(starts: Indices, lengths: Indices) -> Indices:
    """Join `arange(start, start + length)` for each pair, without a Python loop."""
    before = np.cumsum(lengths) - lengths
    return np.arange(lengths.sum()) + np.repeat(starts - before, lengths)


@dataclass(frozen=True, eq=False, repr=False)
class Federation:
    """Labelled examples grouped by user. Build one with `from_arrays` or `fedrobust.load`.

    User `users[k]` owns rows `offsets[k]` up to `offsets[k + 1]`. Ids are sorted.
    """

    features: NDArray[Any]
    labels: Indices
    users: NDArray[Any]
    offsets: Indices
    name: str

    @classmethod
    def from_arrays(
        cls, x: ArrayLike, y: ArrayLike, users: ArrayLike, name: str = "arrays"
    ) -> Self:
        """Group examples by user.

        Args:
            x: One example a row. `uint8` stays compact and is centred and scaled on the training
                users; anything else reaches the model unchanged, as `float32`.
            y: Class numbers, from 0.
            users: The owner of each row, as integers or text, in any order.
            name: What tables and figures call the data.
        """
        features, labels, owners = np.asarray(x), np.asarray(y), np.asarray(users)
        if features.ndim < 2 or not features.size:
            raise InputError(f"x must hold one example a row; got shape {features.shape}")
        if not labels.shape == owners.shape == features.shape[:1]:
            raise InputError(
                f"y and users need one entry for each of the {len(features)} rows of x; "
                f"got shapes {labels.shape} and {owners.shape}"
            )
        owners = _checked_ids(owners)
        features, labels = _checked_features(features, owners), _checked_labels(labels, owners)
        ids, owner_of_row, sizes = np.unique(owners, return_inverse=True, return_counts=True)
        if (np.diff(owner_of_row) < 0).any():
            order = np.argsort(owner_of_row, kind="stable")
            features, labels = features[order], labels[order]
        return cls(np.ascontiguousarray(features), labels, ids, np.r_[0, sizes.cumsum()], name)

    @cached_property
    def sizes(self) -> Indices:
        return np.diff(self.offsets)

    @cached_property
    def classes(self) -> int:
        return int(self.labels.max()) + 1

    @property
    def example_shape(self) -> tuple[int, ...]:
        return self.features.shape[1:]

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the examples, their labels and their owners."""
        digest = hashlib.sha256(repr((self.features.shape, self.users.tolist())).encode())
        for array in (self.features, self.labels, self.offsets):
            digest.update(array.data)
        return digest.hexdigest()

    def rows(self, positions: Indices) -> Indices:
        """Return the rows of the users at these positions, user after user."""
        return concatenated_ranges(self.offsets[positions], self.sizes[positions])

    def select(self, positions: Indices) -> "Federation":
        """Return a federation of only the users at these positions."""
        positions = np.unique(positions)
        rows, offsets = self.rows(positions), np.r_[0, self.sizes[positions].cumsum()]
        return Federation(
            self.features[rows], self.labels[rows], self.users[positions], offsets, self.name
        )

    def __repr__(self) -> str:
        return (
            f"{self.name}: {len(self.users):,} users, {len(self.labels):,} examples, "
            f"{self.classes} classes"
        )


def _checked_ids(owners: NDArray[Any]) -> NDArray[Any]:
    if owners.dtype.kind in "fO":
        missing = np.flatnonzero([owner is None or owner != owner for owner in owners])
        if missing.size:
            raise InputError(f"row {missing[0]} has no user")
    return owners if owners.dtype.kind in "iu" else owners.astype(str, copy=False)


def _checked_features(features: NDArray[Any], owners: NDArray[Any]) -> NDArray[Any]:
    if features.dtype == np.uint8:
        return features
    if features.dtype.kind not in "biuf":
        raise InputError(f"x must be numeric; got {features.dtype}")
    with np.errstate(over="ignore"):
        features = features.astype(np.float32, copy=False)
    finite = np.isfinite(features).reshape(len(features), -1).all(axis=1)
    if not finite.all():
        row = finite.argmin()
        raise InputError(f"row {row} (user {owners[row]}) has a NaN or infinite feature")
    return features


def _checked_labels(labels: NDArray[Any], owners: NDArray[Any]) -> Indices:
    if labels.dtype.kind not in "biuf":
        raise InputError(f"labels must be class numbers; got {labels.dtype}")
    valid = (labels >= 0) & (labels < np.int64(MAX_CLASSES)) & (labels == np.floor(labels))
    if not valid.all():
        row = valid.argmin()
        raise InputError(
            f"row {row} (user {owners[row]}) has label {labels[row]}; "
            f"labels must be class numbers from 0 to {MAX_CLASSES - 1:,}"
        )
    return labels.astype(np.int64)
