"""Finds the column in which a table holds its own split."""

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from fedrobust.data.columns import SPLIT_WORDS, TEST, TRAIN
from fedrobust.data.tables.names import listed, loose
from fedrobust.data.tables.values import Values
from fedrobust.errors import InputError

_SPLIT_NAME = re.compile(r".*(split|fold|partition)|(data|sub)?set")
# A bare `test` or `valid` is more often a finding than a split.
_FLAG_NAME = re.compile(r"(is|in)(test|train|holdout)(set)?|(test|train|training|holdout)set")
_YES, _NO = ("1", "1.0", "true", "t", "yes", "y"), ("0", "0.0", "false", "f", "no", "n")


def find_split(columns: Mapping[int, Values]) -> tuple[int, NDArray[np.str_]] | None:
    """Return the position of the column that holds a split, and each row's split."""
    found = split_columns(columns)
    if not found:
        return None
    if len(found) > 1:
        raise InputError(
            f"several columns hold a split ({listed([columns[at].name for at in found])}); "
            "name one with --split-column, or list the others in --ignore"
        )
    at, splits = found.popitem()
    return at, np.array(splits)[columns[at].codes]


def split_columns(columns: Mapping[int, Values]) -> dict[int, list[str]]:
    named = {at: _named_splits(values) for at, values in columns.items()}
    return {at: splits for at, splits in named.items() if splits}


def read_split(values: Values) -> NDArray[np.str_]:
    """Return each row's split, from a column that is said to hold it."""
    meanings = dict(SPLIT_WORDS)
    flagged = {split for word, split in SPLIT_WORDS.items() if word in loose(values.name)}
    if len(flagged) == 1:
        meanings |= _flag_meanings(TRAIN in flagged)
    splits = np.array([meanings.get(word, "") for word in values.lowered.to_pylist()])
    if (unknown := splits == "").any():
        raise InputError(
            f"the split column {values.name!r} has {values.first(unknown)!r} in row "
            f"{values.row_of(unknown[values.codes])}; it takes train, validation and test, or "
            "true and false under a name such as is_test"
        )
    if TRAIN not in splits or set(splits) == {TRAIN}:
        raise InputError(
            f"the split column {values.name!r} has only {' and '.join(np.unique(splits))} rows; "
            "it needs some for training and some held out"
        )
    return splits[values.codes]


def _flag_meanings(marks_training: bool) -> dict[str, str]:
    yes, no = (TRAIN, TEST) if marks_training else (TEST, TRAIN)
    return dict.fromkeys(_YES, yes) | dict.fromkeys(_NO, no)


def _named_splits(values: Values) -> list[str] | None:
    """Return the split that each distinct value stands for, if the column is a split."""
    name = loose(values.name)
    if _FLAG_NAME.fullmatch(name):
        meanings = _flag_meanings("train" in name)
    elif values.decimal_marks or len(values.distinct) > 2 * len(SPLIT_WORDS):
        return None
    else:
        meanings = SPLIT_WORDS
    words = values.lowered.to_pylist()
    splits = [meanings[word] for word in words if word in meanings]
    if TRAIN not in splits or set(splits) == {TRAIN}:
        return None
    if len(splits) == len(words):
        return splits
    if _SPLIT_NAME.fullmatch(name) or _FLAG_NAME.fullmatch(name):
        other = next(word for word in words if word not in meanings)
        raise InputError(
            f"column {values.name!r} holds a split, but some rows have {other!r}; give them a "
            "split, or list the column in --ignore or --keep"
        )
    return None
