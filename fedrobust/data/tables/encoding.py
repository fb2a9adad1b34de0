"""From a table's columns to a model's inputs and labels."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.indices import Indices, concatenated_ranges
from fedrobust.data.columns import require_size
from fedrobust.data.labels import CLASSIFICATION, MAX_CLASSES, REGRESSION
from fedrobust.data.schema import CATEGORY, DATE, NUMBER, TEXT, TIME, WORD_BUCKETS, Column, spans
from fedrobust.data.tables.lookalikes import require_one_unit, require_plain_words
from fedrobust.data.tables.values import Values
from fedrobust.errors import InputError

MAX_CATEGORIES = 300
# With more values than this, a column of phrases that rarely repeat is free text.
MAX_PHRASES = 30
MAX_NUMBERED_CLASSES = 10
# Numbers that vary by less than this share of their size lose their differences in float32.
MIN_SPREAD = 1e-4


def describe_column(values: Values, mark: str | None, categorical: bool) -> Column:
    if not categorical:
        if values.decimal_marks:
            require_one_unit(values)
            return _measured(Column(values.name, NUMBER, unit=values.unit), values, mark)
        if values.is_date:
            return _measured(Column(values.name, DATE, day_first=values.day_first), values, mark)
        if values.is_time:
            return _measured(Column(values.name, TIME), values, mark)
        require_plain_words(values)
    words = sorted(set(values.words))
    phrases = len(words) > max(MAX_PHRASES, len(values.codes) // 3) and not categorical
    if phrases or len(words) > MAX_CATEGORIES:
        return Column(values.name, TEXT)
    return Column(values.name, CATEGORY, tuple(words))


def _measured(column: Column, values: Values, mark: str | None) -> Column:
    numbers = _numbers(column, values, mark)
    given = numbers[~np.isnan(numbers)]
    origin = 0.0 if values.literal or not len(given) else _origin(given)
    return replace(column, gaps=len(given) < len(numbers), origin=origin)


def _origin(numbers: NDArray[np.float64]) -> float:
    mean, spread = numbers.mean(), numbers.std()
    if numbers.min() == numbers.max() or spread >= MIN_SPREAD * abs(mean):
        return 0.0
    # It is saved with the model, so it is a round number and not one of the values.
    return round(float(mean), -1 - int(np.ceil(np.log10(spread))))


def _numbers(column: Column, values: Values, mark: str | None) -> NDArray[np.float64]:
    if column.kind == DATE:
        return values.days(column.day_first)
    if column.kind == TIME:
        return values.hours()
    if values.unit not in ("", column.unit):
        raise InputError(
            f"column {column.name!r} is in {values.unit!r}, but the model was trained on "
            f"{repr(column.unit) if column.unit else 'plain numbers'}; convert it"
        )
    return values.numbers(mark)


def encode(
    columns: Sequence[Column], values: Sequence[Values], mark: str | None, rows: Indices
) -> NDArray[np.float32]:
    """Return the features of these rows. A category that the column does not list is all zeros."""
    width = sum(column.width for column in columns)
    require_size(len(rows), 4 * len(rows) * width)
    features = np.zeros((len(rows), width), np.float32)
    for column, cells, span in zip(columns, values, spans(columns), strict=True):
        block = features[:, span]
        if column.kind in (NUMBER, DATE, TIME):
            block[:, 0] = _numbers(column, cells, mark)[rows] - column.origin
            block[:, 1:] = np.isnan(block[:, :1])
            continue
        slots = {category: [slot] for slot, category in enumerate(column.categories)}
        # A data frame has read codes such as 01 as numbers.
        slots = {str(int(key)): at for key, at in slots.items() if key and key.isdecimal()} | slots
        active = [
            _buckets(word) if column.kind == TEXT else slots.get(word, []) for word in cells.words
        ]
        counts, codes = np.array([len(places) for places in active], np.int64), cells.codes[rows]
        places = np.array([place for places in active for place in places], np.int64)
        picks = concatenated_ranges((counts.cumsum() - counts)[codes], counts[codes])
        block[np.repeat(np.arange(len(rows)), counts[codes]), places[picks]] = 1
    return features


def read_target(
    values: Values, mark: str | None, task: str | None
) -> tuple[NDArray[np.float64], tuple[Any, ...]]:
    """Return each row's target or class number, NaN where it is missing, and the classes."""
    numeric = bool(values.decimal_marks) or task == REGRESSION
    if numeric:
        require_one_unit(values)
        numbers = values.numbers(mark)
        levels = np.unique(numbers[~np.isnan(numbers)])
        task = task or _task_of(levels, values.name)
        if task == REGRESSION:
            return numbers, ()
    if numeric and not values.unit:
        whole = (levels == levels.round()).all()
        classes = tuple((levels.astype(np.int64) if whole else levels).tolist())
        labels = np.where(np.isnan(numbers), np.nan, np.searchsorted(levels, numbers))
    else:
        if not task:
            _require_classes(values)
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
    if not 2 <= len(classes) <= min(MAX_CLASSES, max(MAX_PHRASES, len(labels) // 2)):
        raise InputError(
            f"the target {values.name!r} has {len(classes):,} different values in {len(labels):,} "
            "rows, which cannot be classes"
        )
    return labels, classes


def _require_classes(values: Values) -> None:
    if not values.literal and (values.is_date or values.is_time):
        raise InputError(
            f"the target {values.name!r} holds dates or times, such as {values.texts()[0]!r}; "
            "turn them into amounts, or pass --task classification if they are classes"
        )
    require_plain_words(values, max_codes=0)


def _task_of(levels: NDArray[np.float64], name: str) -> str:
    if len(levels) <= 2 or (len(levels) <= MAX_NUMBERED_CLASSES and not (levels % 1).any()):
        return CLASSIFICATION
    if levels[0] in (0, 1) and (np.diff(levels) == 1).all():
        raise InputError(
            f"the target {name!r} runs from {levels[0]:.0f} to {levels[-1]:.0f}, which could be "
            "classes or amounts; say which with --task classification or --task regression"
        )
    return REGRESSION


def _buckets(text: str) -> list[int]:
    return [
        zlib.crc32(word.encode()) % WORD_BUCKETS for word in re.findall(r"\w+", text.casefold())
    ]
