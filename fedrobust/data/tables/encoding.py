"""From a table's columns to a model's inputs and labels."""

import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust.data.federation import MAX_CLASSES, Indices, concatenated_ranges, require_size
from fedrobust.data.schema import CATEGORY, DATE, NUMBER, TEXT, WORD_BUCKETS, Column
from fedrobust.data.tables.values import Values
from fedrobust.errors import InputError

MOST_CATEGORIES = 300
# With more values than this, a column of phrases that rarely repeat is free text.
MOST_PHRASES = 30
MOST_NUMBERED_CLASSES = 10


def describe_column(values: Values, mark: str | None, categorical: bool) -> Column:
    if not categorical:
        if values.decimal_marks:
            return Column(values.name, NUMBER, gaps=bool(np.isnan(values.numbers(mark)).any()))
        if values.is_date:
            return Column(values.name, DATE, gaps=bool(np.isnan(values.days()).any()))
        values.require_plain_words()
    words = sorted(set(values.words))
    phrases = len(words) > max(MOST_PHRASES, len(values.codes) // 3) and not categorical
    if phrases or len(words) > MOST_CATEGORIES:
        return Column(values.name, TEXT)
    return Column(values.name, CATEGORY, tuple(words))


def encode(
    columns: Sequence[Column], values: Sequence[Values], mark: str | None, rows: Indices
) -> NDArray[np.float32]:
    """Return the features of these rows. A category that the column does not list is all zeros."""
    width = sum(column.width for column in columns)
    require_size(len(rows), 4 * len(rows) * width)
    features, first = np.zeros((len(rows), width), np.float32), 0
    for column, cells in zip(columns, values, strict=True):
        block = features[:, first : (first := first + column.width)]
        if column.kind in (NUMBER, DATE):
            block[:, 0] = (cells.numbers(mark) if column.kind == NUMBER else cells.days())[rows]
            block[:, 1:] = np.isnan(block[:, :1])
            continue
        slots = {category: [slot] for slot, category in enumerate(column.categories)}
        # A data frame has read codes such as 01 as numbers.
        slots = {str(int(key)): at for key, at in slots.items() if key and key.isdecimal()} | slots
        lit = [
            _buckets(word) if column.kind == TEXT else slots.get(word, []) for word in cells.words
        ]
        counts, codes = np.array([len(places) for places in lit], np.int64), cells.codes[rows]
        places = np.array([place for places in lit for place in places], np.int64)
        picks = concatenated_ranges((counts.cumsum() - counts)[codes], counts[codes])
        block[np.repeat(np.arange(len(rows)), counts[codes]), places[picks]] = 1
    return features


def read_target(
    values: Values, mark: str | None, task: str | None
) -> tuple[NDArray[np.float64], tuple[Any, ...]]:
    """Return each row's amount or class number, NaN where it is missing, and the classes."""
    if values.decimal_marks or task == "regression":
        numbers = values.numbers(mark)
        levels = np.unique(numbers[~np.isnan(numbers)])
        if (task or _task_of(levels, values.name)) == "regression":
            return numbers, ()
        whole = (levels == levels.round()).all()
        classes = tuple((levels.astype(np.int64) if whole else levels).tolist())
        labels = np.where(np.isnan(numbers), np.nan, np.searchsorted(levels, numbers))
    else:
        if not task:
            values.require_plain_words(fewest=0)
        last = values.words[values.codes[-1]]
        longer = [word for word in values.words if last and word != last and word.startswith(last)]
        if longer and values.words.count(last) == (values.codes == values.codes[-1]).sum() == 1:
            raise InputError(f"its last row has the class {last!r}; is it {longer[0]!r} cut short?")
        # A class is called what most of its rows call it.
        texts, order = values.texts(), np.argsort(np.bincount(values.codes), kind="stable")
        spellings = {values.words[code]: texts[code] for code in order if values.words[code]}
        number = {word: index for index, word in enumerate(sorted(spellings))}
        classes = tuple(spellings[word] for word in number)
        labels = np.array([number.get(word, np.nan) for word in values.words])[values.codes]
    if not 2 <= len(classes) <= min(MAX_CLASSES, max(MOST_PHRASES, len(labels) // 2)):
        raise InputError(
            f"the target {values.name!r} has {len(classes):,} different values in {len(labels):,} "
            "rows, which cannot be classes"
        )
    return labels, classes


def _task_of(levels: NDArray[np.float64], name: str) -> str:
    if len(levels) <= 2 or (len(levels) <= MOST_NUMBERED_CLASSES and not (levels % 1).any()):
        return "classification"
    if levels[0] in (0, 1) and (np.diff(levels) == 1).all():
        raise InputError(
            f"the target {name!r} runs from {levels[0]:.0f} to {levels[-1]:.0f}, which could be "
            "classes or amounts; say which with --task classification or --task regression"
        )
    return "regression"


def _buckets(text: str) -> list[int]:
    return [
        zlib.crc32(word.encode()) % WORD_BUCKETS for word in re.findall(r"\w+", text.casefold())
    ]
