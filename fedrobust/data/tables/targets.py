"""A table's target: one column of classes or amounts, or several of flags or amounts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrobust.data.labels import CLASSIFICATION, MULTILABEL, REGRESSION, SEQUENCE
from fedrobust.data.tables.encoding import read_target
from fedrobust.data.tables.names import listed
from fedrobust.data.tables.values import Values
from fedrobust.errors import InputError


class Targets(NamedTuple):
    """`labels` are NaN where missing. Each column has a role, for the list of columns.

    `classes` are one target's values, or the names of several flags.
    """

    task: str
    labels: NDArray[np.float64]
    classes: tuple[Any, ...]
    roles: list[str]


def read_targets(columns: Sequence[Values], mark: str | None, task: str | None) -> Targets:
    if task == SEQUENCE:
        raise InputError("a table holds no sequences; save their tokens in an npz file")
    if len(columns) == 1:
        if task == MULTILABEL:
            raise InputError("multilabel takes several --target columns, one for each label")
        labels, classes = read_target(columns[0], mark, task)
        return Targets(CLASSIFICATION if classes else REGRESSION, labels, classes, ["the target"])
    if task == CLASSIFICATION:
        names = listed([it.name for it in columns])
        raise InputError(f"classification takes one --target column; got {names}")
    counts = [_count_values(it, mark) for it in columns]
    if task == MULTILABEL or (not task and max(counts) <= 2):
        return _flags(columns, counts, mark)
    for column, count in zip(columns, counts, strict=True):
        if not column.decimal_marks and not column.mostly(column.is_numeric):
            raise InputError(
                "several targets must all have two values, or all be amounts; "
                f"{column.name!r} has {count:,} different words"
            )
    amounts = [read_target(column, mark, REGRESSION)[0] for column in columns]
    return Targets(REGRESSION, np.column_stack(amounts), (), ["a target"] * len(columns))


def _flags(columns: Sequence[Values], counts: Sequence[int], mark: str | None) -> Targets:
    """The value that sorts last, such as 1, true or yes, means that the label applies."""
    for column, count in zip(columns, counts, strict=True):
        if count != 2:
            raise InputError(
                f"each of several labels needs two values, but {column.name!r} has {count:,}; "
                "leave it out, or pass --task regression for amounts"
            )
    flags = [read_target(column, mark, CLASSIFICATION) for column in columns]
    labels = np.column_stack([numbers for numbers, _ in flags])
    roles = [f"a label, which applies where it is {classes[1]}" for _, classes in flags]
    return Targets(MULTILABEL, labels, tuple(column.name for column in columns), roles)


def _count_values(column: Values, mark: str | None) -> int:
    if column.decimal_marks:
        numbers = column.numbers(mark)
        return len(np.unique(numbers[~np.isnan(numbers)]))
    return len(set(column.words) - {""})
