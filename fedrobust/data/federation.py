"""All users' examples in contiguous arrays."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedrobust._util.indices import Indices, concatenated_ranges
from fedrobust.data.columns import (
    as_column,
    checked_features,
    checked_ids,
    group_by_user,
    groups_of_users,
    numbered_groups,
    numbered_splits,
    require_size,
    unboxed,
)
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
            features, fields = packed({key: unboxed(values) for key, values in x.items()})
        else:
            features = unboxed(x)
        labels = unboxed(y) if task in (MULTILABEL, SEQUENCE) else as_column(unboxed(y))
        owners = as_column(np.asarray(users))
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
        owners = checked_ids(owners)
        labels = checked_labels(labels, owners, task)
        ids, offsets, order = group_by_user(owners)
        features = np.ascontiguousarray(checked_features(features, owners)[order])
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
