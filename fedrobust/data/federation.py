"""All users' examples in contiguous arrays."""

import hashlib
import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedrobust._util.memory import usable_memory
from fedrobust.data.fields import Fields, packed
from fedrobust.data.labels import (
    CLASSIFICATION,
    MULTILABEL,
    REGRESSION,
    SEQUENCE,
    checked_labels,
    task_of_checked,
)
from fedrobust.data.schema import Schema
from fedrobust.errors import InputError

Indices = NDArray[np.int64]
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


def concatenated_ranges(starts: Indices, lengths: Indices) -> Indices:
    """Join `arange(start, start + length)` for each pair, without a Python loop."""
    before = np.cumsum(lengths) - lengths
    return np.arange(lengths.sum()) + np.repeat(starts - before, lengths)


def deal_by_size(sizes: Indices, shards: int) -> Indices:
    """Give each user, largest first, to the shard with the fewest examples so far."""
    dealt = np.zeros(len(sizes), np.int64)
    if shards > 1:
        loads = [(0, shard) for shard in range(shards)]
        for user in np.argsort(-sizes, kind="stable").tolist():
            load, shard = loads[0]
            dealt[user] = shard
            heapq.heapreplace(loads, (load + int(sizes[user]), shard))
    return dealt


@dataclass(frozen=True, eq=False, repr=False)
class Federation:
    """Labelled examples grouped by user. Build one with `from_arrays` or `fedrobust.load`.

    User `users[k]` owns rows `offsets[k]` up to `offsets[k + 1]`. Ids are sorted. `labels` are
    class numbers, float32 amounts, rows of flags, or rows of tokens. A table has a `schema`, and
    NaN among its features for missing numbers. Inputs that were given by name lie side by side, as
    `fields` says. `groups` numbers each row's value of a sensitive attribute. `splits` gives each
    row's position in `SPLITS`, if the data came with a split. `given_rows` is where each row stood
    before they were grouped by user, if any has moved. Only a `public` set's raw examples may enter
    a run folder unasked. `is_text` marks tokens that a reader made of text. `user_groups` names
    each user's group.
    """

    features: NDArray[Any]
    labels: NDArray[Any]
    users: NDArray[Any]
    offsets: Indices
    name: str
    schema: Schema | None = None
    groups: Indices | None = None
    splits: NDArray[np.int8] | None = None
    public: bool = False
    fields: Fields = ()
    given_rows: Indices | None = None
    is_text: bool = False
    user_groups: NDArray[np.str_] | None = None

    @classmethod
    def from_arrays(
        cls,
        x: ArrayLike | Mapping[str, ArrayLike],
        y: ArrayLike,
        users: ArrayLike,
        name: str = "arrays",
        *,
        task: str | None = None,
        sensitive: ArrayLike | None = None,
        split: ArrayLike | None = None,
        user_groups: ArrayLike | None = None,
    ) -> Self:
        """Group examples by user.

        Args:
            x: One example a row. `uint8` is centred and scaled on the training users. Anything
                else reaches the model unchanged: as `float32`, or as tokens for an embedding. A
                dict of such arrays reaches the model as keywords.
            y: Class numbers from 0, or numbers to predict. With a row for each example: a token
                for each position, with -100 for padding, or several labels or amounts.
            users: The owner of each row, as integers or text, in any order.
            name: What tables and figures call the data.
            task: `"classification"`, `"regression"`, `"multilabel"` or `"sequence"`. By default,
                fractions are amounts, rows of integers are sequences, and other whole numbers are
                refused unless they plainly are classes or amounts.
            sensitive: Each row's group, for fairness. The model does not see it.
            split: Each row's split, if the data has its own: `"train"`, `"validation"` or `"test"`.
                Without test rows, the validation rows are the test split.
            user_groups: The group of each row's user, such as their region, for results by group
                and for `group-dro`.
        """
        fields: Fields = ()
        if isinstance(x, Mapping):
            features, fields = packed({key: _unboxed(values) for key, values in x.items()})
        else:
            features = _unboxed(x)
        labels = _unboxed(y) if task in (MULTILABEL, SEQUENCE) else _flat(_unboxed(y))
        owners = _flat(np.asarray(users))
        if features.ndim < 2 or not features.size:
            raise InputError(f"x must hold one example a row; got shape {features.shape}")
        if not labels.shape[:1] == owners.shape == features.shape[:1]:
            raise InputError(
                f"y and users need one entry for each of the {len(features)} rows of x; "
                f"got shapes {labels.shape} and {owners.shape}"
            )
        if labels.ndim > 2 or not labels.size:
            raise InputError(f"y needs a number or a row of them an example; got {labels.shape}")
        require_size(len(features))
        owners = _checked_ids(owners)
        labels = checked_labels(labels, owners, task)
        ids, offsets, order = group_by_user(owners)
        features = np.ascontiguousarray(_checked_features(features, owners)[order])
        groups = None if sensitive is None else numbered_groups(sensitive, len(labels))[order]
        splits = None if split is None else numbered_splits(split, len(labels))[order]
        labels = np.ascontiguousarray(labels[order])
        extras: dict[str, Any] = {"groups": groups, "splits": splits, "fields": fields}
        extras["given_rows"] = None if isinstance(order, slice) else order
        if user_groups is not None:
            if np.shape(user_groups) != owners.shape:
                raise InputError(f"user_groups needs one entry for each of the {len(owners)} rows")
            extras["user_groups"] = groups_of_users(np.asarray(user_groups)[order], ids, offsets)
        return cls(features, labels, ids, offsets, name, **extras)

    @classmethod
    def from_datasets(
        cls,
        datasets: Mapping[Any, Any] | Iterable[Any],
        name: str = "datasets",
        *,
        x: str | int | Sequence[str] = 0,
        y: str | int = 1,
        task: str | None = None,
    ) -> Self:
        """Read one PyTorch or Hugging Face data set per user into memory, once.

        Args:
            datasets: By user id, or in a sequence whose positions become the ids.
            x: Where an item has its input: a position in a tuple, or a key such as `"image"`.
                Several keys give the model those inputs as keywords.
            y: Likewise for its label.
        """
        from fedrobust.data.datasets import stack_datasets

        return cls.from_arrays(*stack_datasets(datasets, x, y), name, task=task)

    @cached_property
    def sizes(self) -> Indices:
        """Each user's number of examples."""
        return np.diff(self.offsets)

    @property
    def task(self) -> str:
        """One of `"classification"`, `"regression"`, `"multilabel"` and `"sequence"`."""
        return task_of_checked(self.labels)

    @cached_property
    def classes(self) -> int:
        """The number of classes, of labels or of target tokens, or 0 for regression."""
        if self.task == REGRESSION:
            return 0
        if self.task == MULTILABEL:
            return self.labels.shape[1]
        if self.schema and self.schema.classes:
            return len(self.schema.classes)
        return int(self.labels.max()) + 1

    @property
    def outputs(self) -> int:
        """How many numbers a model must give for an example, or for each of its tokens."""
        return self.classes or self.labels[0].size

    @cached_property
    def vocabulary(self) -> int:
        """One more than the largest input, if the inputs are integers, and else 0."""
        return int(self.features.max()) + 1 if self.features.dtype.kind in "iu" else 0

    @cached_property
    def group_count(self) -> int:
        """The number of values of the sensitive attribute, or 0 without one."""
        return 0 if self.groups is None else int(self.groups.max()) + 1

    @property
    def example_shape(self) -> tuple[int, ...]:
        """The shape of one row of `features`."""
        return self.features.shape[1:]

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the examples, their labels and their owners."""
        digest = hashlib.sha256(repr((self.features.shape, self.users.tolist())).encode())
        for array in (self.features, self.labels, self.offsets, self.groups):
            digest.update(b"" if array is None else array.data)
        if self.fields or self.labels.ndim > 1:
            digest.update(repr((self.fields, self.task)).encode())
        return digest.hexdigest()

    def rows(self, positions: Indices) -> Indices:
        """Return the rows of the users at these positions, user after user."""
        return concatenated_ranges(self.offsets[positions], self.sizes[positions])

    def select(self, positions: Indices) -> "Federation":
        """Return a federation of only the users at these positions."""
        positions = np.unique(positions)
        rows, offsets = self.rows(positions), np.r_[0, self.sizes[positions].cumsum()]
        return self.regrouped(rows, self.users[positions], offsets)

    def regrouped(
        self, rows: Indices | slice, users: NDArray[Any], offsets: Indices
    ) -> "Federation":
        """Return these rows, in this order, as these users' examples."""
        given_rows = np.arange(len(self.labels)) if self.given_rows is None else self.given_rows
        user_groups = self.user_groups
        if user_groups is not None:  # that of whoever had a user's first row
            first_rows = np.arange(len(self.labels))[rows][offsets[:-1]]
            user_groups = user_groups[self.offsets.searchsorted(first_rows, "right") - 1]
        return replace(
            self,
            features=self.features[rows],
            labels=self.labels[rows],
            users=users,
            offsets=offsets,
            groups=None if self.groups is None else self.groups[rows],
            splits=None if self.splits is None else self.splits[rows],
            given_rows=given_rows[rows],
            user_groups=user_groups,
        )

    def __repr__(self) -> str:
        goal = {
            CLASSIFICATION: f"{self.classes} classes",
            REGRESSION: "regression" if self.outputs == 1 else f"{self.outputs} amounts each",
            MULTILABEL: f"{self.classes} labels each",
            SEQUENCE: f"{self.labels[0].size} targets each, of {self.classes} classes",
        }[self.task]
        return f"{self.name}: {len(self.users):,} users, {len(self.labels):,} examples, {goal}"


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


def _unboxed(values: ArrayLike) -> NDArray[Any]:
    """A data frame with nullable columns, or with flags beside numbers, gives Python objects."""
    try:
        array = np.asarray(values)
        return np.array(array.tolist()) if array.dtype == object else array
    except ValueError:
        raise InputError("the rows of x and y must each have one shape; pad them") from None


def _flat(column: NDArray[Any]) -> NDArray[Any]:
    return column[:, 0] if column.shape[1:] == (1,) else column


def _checked_ids(owners: NDArray[Any]) -> NDArray[Any]:
    if owners.dtype.kind in "iu":
        return owners
    ids = owners.astype(str, copy=False)
    for row in np.flatnonzero(np.isin(ids, MISSING_TEXTS)):
        if not isinstance(owners[row], str | bytes):  # somebody may be called "None"
            raise InputError(f"row {row} has no user")
    return ids


def _checked_features(features: NDArray[Any], owners: NDArray[Any]) -> NDArray[Any]:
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
