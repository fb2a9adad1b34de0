"""Seeded choices: which users or examples train, validate or test."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.errors import require_choice
from fedrobust._util.indices import Indices, concatenated_ranges
from fedrobust._util.randomness import (
    Keys,
    Purpose,
    generator,
    round_keys,
    shuffled_ranges,
    user_keys,
)
from fedrobust.data.columns import SPLITS
from fedrobust.data.columns import TEST as TEST
from fedrobust.data.columns import TRAIN as TRAIN
from fedrobust.data.columns import VALIDATION as VALIDATION
from fedrobust.data.federation import Federation
from fedrobust.errors import InputError
from fedrobust.settings import Settings


class ExampleRange(NamedTuple):
    """A range of each user's examples, in an order that the seed fixes. By default, all.

    With `given`, it is a range of those that the data itself puts in that split.
    """

    start: float = 0.0
    stop: float = 1.0
    seed: int = 0
    given: str = ""

    def sizes(self, whole: Indices) -> Indices:
        return _cut(whole, self.stop) - _cut(whole, self.start)

    def rows(self, data: Federation, users: Indices, keys: Keys) -> tuple[Indices, Indices]:
        """Return these users' rows, user after user, and how many each has."""
        rows, whole = data.rows(users), data.sizes[users]
        if self.given and data.splits is not None and len(users):
            in_split = data.splits[rows] == SPLITS.index(self.given)
            rows, whole = rows[in_split], np.add.reduceat(in_split, whole.cumsum() - whole)
        if (self.start, self.stop) == (0, 1):
            return rows, whole
        order = shuffled_ranges(whole, round_keys(keys, self.seed, 0, Purpose.SPLIT))
        starts, sizes = whole.cumsum() - whole, self.sizes(whole)
        kept = concatenated_ranges(starts + _cut(whole, self.start), sizes)
        return rows[order[kept] + np.repeat(starts, sizes)], sizes


class Split(NamedTuple):
    """Users by position, and the number and range of their examples in this split."""

    users: Indices
    sizes: Indices
    example_range: ExampleRange

    def select(self, members: Indices | NDArray[np.bool_]) -> "Split":
        return Split(self.users[members], self.sizes[members], self.example_range)


class RowLayout:
    """Whose each row is and where it stood, without the examples themselves."""

    def __init__(self, data: Federation) -> None:
        self._data = replace(data, features=np.empty(0), labels=np.empty(0), groups=None)

    def rows(self, name: str, settings: Settings) -> Indices:
        """Return a split's positions in the rows as they were given, in ascending order."""
        require_choice("the split", name, SPLITS)
        data, split = self._data, split_data(self._data, settings)[name]
        keys = user_keys(data.users[split.users])
        rows, _ = split.example_range.rows(data, split.users, keys)
        return np.sort(rows if data.given_rows is None else data.given_rows[rows])


def given_sizes(data: Federation) -> Indices | None:
    """Count each user's examples in each of the data's own splits: a column for each split."""
    if data.splits is None:
        return None
    masks = (data.splits == number for number in range(len(SPLITS)))
    return np.stack([np.add.reduceat(mask, data.offsets[:-1]) for mask in masks], axis=1)


def split_data(data: Federation, settings: Settings) -> dict[str, Split]:
    return split_users(data.sizes, settings, given_sizes(data))


def split_users(
    sizes: Indices, settings: Settings, given: Indices | None = None
) -> dict[str, Split]:
    """Return the three splits. Validation comes out of the training split."""
    count, settings = len(sizes), settings.with_split(len(sizes), given is not None)
    fractions = settings.test_fraction or 0.0, settings.validation_fraction
    if given is not None and settings.split == "given":
        splits = _as_given(given, settings)
    elif settings.split == "users":
        splits = _by_user(sizes, *fractions, ExampleRange(seed=settings.seed))
    else:
        splits = _within_users(sizes, *fractions, ExampleRange(seed=settings.seed))

    train, validation, test = (len(splits[name].users) for name in SPLITS)
    if min(test, train) < 1 or (settings.validation_fraction and not validation):
        few = "examples per user" if settings.split == "within" else "users"
        raise InputError(
            f"too few {few} to split: of {count} users, {train} would be for training, "
            f"{validation} for validation and {test} for testing"
        )
    if settings.patience and not validation:
        raise InputError("patience needs a validation_fraction above 0")
    if (settings.users_per_round or 0) > train:
        raise InputError(
            f"{settings.users_per_round} users per round were asked for, "
            f"but only {train} of the {count} users are training users"
        )
    return splits


def _by_user(
    sizes: Indices, test: float, validation: float, whole: ExampleRange
) -> dict[str, Split]:
    users = np.flatnonzero(sizes)
    counts = [round(len(users) * fraction) for fraction in (test, validation)]
    names = np.repeat([TEST, VALIDATION, TRAIN], [*counts, max(0, len(users) - sum(counts))])
    names = names[generator(whole.seed, Purpose.SPLIT).permutation(len(users))]
    everyone = Split(users, sizes[users], whole)
    return {name: everyone.select(names == name) for name in SPLITS}


def _within_users(
    sizes: Indices, test: float, validation: float, whole: ExampleRange
) -> dict[str, Split]:
    held_out = test + validation
    return {
        TRAIN: _split_of(sizes, whole._replace(start=held_out)),
        VALIDATION: _split_of(sizes, whole._replace(start=test, stop=held_out)),
        TEST: _split_of(sizes, whole._replace(stop=test)),
    }


def _as_given(given: Indices, settings: Settings) -> dict[str, Split]:
    sizes = dict(zip(SPLITS, given.T, strict=True))
    whole = ExampleRange(seed=settings.seed)
    splits = {name: _split_of(sizes[name], whole._replace(given=name)) for name in SPLITS}
    if not settings.validation_fraction:
        return splits
    if sizes[VALIDATION].any():
        raise InputError("the data has a validation set of its own; leave validation_fraction out")
    # Validation is held out in the way that the test set is.
    tests_known_users = sizes[TRAIN][splits[TEST].users].any()
    hold_out = _within_users if tests_known_users else _by_user
    parts = hold_out(sizes[TRAIN], 0.0, settings.validation_fraction, splits[TRAIN].example_range)
    return parts | {TEST: splits[TEST]}


def _split_of(sizes: Indices, example_range: ExampleRange) -> Split:
    users = np.flatnonzero(example_range.sizes(sizes))
    return Split(users, example_range.sizes(sizes[users]), example_range)


def _cut(sizes: Indices, fraction: float) -> Indices:
    """Round down, so that the last range, which trains, is never empty."""
    return (sizes * fraction + 1e-9).astype(np.int64)
