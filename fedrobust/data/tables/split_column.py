"""Finds the column in which a table holds its own split."""

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from fedrobust.data.federation import SPLIT_WORDS, TEST, TRAIN
from fedrobust.data.tables.names import listed, loose
from fedrobust.data.tables.values import Values
from fedrobust.errors import InputError

_SPLIT_NAME = re.compile(r".*(split|fold|partition)|(data|sub)?set")
# A bare `test` or `valid` is more often a finding than a split.
_FLAG_NAME = re.compile(r"(is|in)(test|train|holdout)(set)?|(test|train|training|holdout)set")
_YES, _NO = ("1", "1.0", "true", "t", "yes", "y"), ("0", "0.0", "false", "f", "no", "n")


def split_column(columns: Mapping[int, Values]) -> tuple[int, NDArray[np.str_]] | None:
    """Return the position of the column that holds a split, and each row's split."""
    named = {at: _named_splits(values) for at, values in columns.items()}
    found = {at: splits for at, splits in named.items() if splits}
    if not found:
        return None
    if len(found) > 1:
        raise InputError(
            f"several columns hold a split ({listed([columns[at].name for at in found])}); "
            "list all but one in --ignore"
        )
    at, splits = found.popitem()
    return at, np.array(splits)[columns[at].codes]


def _named_splits(values: Values) -> list[str] | None:
    """Return the split that each distinct value stands for, if the column is a split."""
    name = loose(values.name)
    if _FLAG_NAME.fullmatch(name):
        yes, no = (TRAIN, TEST) if "train" in name else (TEST, TRAIN)
        meanings = dict.fromkeys(_YES, yes) | dict.fromkeys(_NO, no)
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
