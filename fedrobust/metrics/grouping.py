"""Sums and means over each user's consecutive rows, for all users at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust.metrics.base import Rows, Sizes, Values


def user_sums(rows: Rows, sizes: Sizes) -> Values:
    sums = np.zeros((len(sizes), *rows.shape[1:]))
    starts, has_rows = sizes.cumsum() - sizes, sizes > 0
    sums[has_rows] = np.add.reduceat(rows, starts[has_rows], dtype=np.float64)
    return sums


def owners_of(sizes: Sizes) -> Sizes:
    """Number each row by its user."""
    return np.arange(len(sizes)).repeat(sizes)


def label_groups(sizes: Sizes, labels: int) -> Sizes:
    """Give each pair of a user and a label a number, in an array of shape (rows, labels)."""
    return owners_of(sizes)[:, None] * labels + np.arange(labels)


@np.errstate(invalid="ignore")
def ratio(totals: NDArray[Any], counts: NDArray[Any]) -> Values:
    """Divide, with NaN for a total of nothing."""
    return totals / counts


def defined_means(values: Values) -> Values:
    """Average along the last axis, leaving NaN out."""
    return ratio(np.nansum(values, axis=-1), (~np.isnan(values)).sum(axis=-1))


def macro_means(groups: Sizes, classes: Rows, values: Rows, count: int) -> Values:
    """Average the values of each class in a group, and then the classes that the group has.

    Groups are numbered below `count`. Entries of a negative class are left out.
    """
    groups, classes, values = np.broadcast_arrays(groups, classes, values)
    kept, width = classes >= 0, int(classes.max(initial=0)) + 1
    pairs, members = np.unique(groups[kept] * width + classes[kept], return_inverse=True)
    means = np.bincount(members, values[kept]) / np.bincount(members)
    owners = pairs // width
    return ratio(np.bincount(owners, means, count), np.bincount(owners, minlength=count))
