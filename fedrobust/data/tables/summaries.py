"""Finds the rows that are about the table and not in it: totals, averages and footnotes."""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.indices import Indices
from fedrobust.data.tables.delimited import Cells
from fedrobust.data.tables.values import Values, matching
from fedrobust.errors import InputError

Flags = NDArray[np.bool_]
MAX_CLOSING_ROWS = 20
MIN_SUMMED = 10
MAX_LEVELS = 30
_SUMMARY = (
    r"(grand |sub[- ]?|overall |weighted )?(totals?|sum|averages?|avg|means?|median)|overall"
    r"|summary|all (sites|users|rows)|(gesamt|zwischen)?summe|(ins)?gesamt(ergebnis)?|mittelwert"
    r"|durchschnitt|moyenne|sous-total|total général"
    r"|totale|totaal|promedio|合计|合計|总计|平均|итого"
)
# These are also names and categories, so they count only beside other summary rows.
_STATISTIC = (
    r"min(imum)?|max(imum)?|count|n|std\.? ?(dev)?|stdev|sd|standard deviation|variance|range"
    r"|mode|25%|50%|75%"
)
_LABEL = rf"^\W*({_SUMMARY})\W*$"
_QUALIFIED = rf"^all\b|^({_SUMMARY})\W+\w|\w\W+({_SUMMARY})\W*$"
_STATISTIC_LABEL = rf"^({_STATISTIC})[.:]?$"
_ANY = rf"{_LABEL}|{_QUALIFIED}|{_STATISTIC_LABEL}"


def label_columns(cells: Cells, known: Collection[int] = ()) -> list[Values]:
    """Return the first two columns, where a summary row has its label, but for those `known`."""
    return [
        Values(cells.names[at], column)
        for at, column in enumerate(cells.columns[:2])
        if at not in known and str(column.type) in ("string", "large_string")
    ]


def summary_rows(
    columns: Sequence[Values],
    users: Values | None,
    usable: Flags,
    ends: Indices,
    target: Values | None = None,
) -> Flags:
    """`ends` has the row after each file's last. Only `usable` rows have a user and a target."""
    worded = [it for it in columns if it is users or not it.decimal_marks]
    found = _footnotes(columns, ends)
    found |= _sums([it for it in columns if it.decimal_marks and it is not users], ends)
    skipped = found | ~usable
    for values in worded:
        marks = matching(values.lowered, _ANY)
        if not marks.any():
            continue
        odd = ~_have_usual_class(marks[values.codes], target)
        found |= _closing_rows(values, marks, users, skipped, ends, odd)
        found |= _subtotals(values, odd | (values is users))
        if values is users:
            found |= _summary_users(values, usable & ~found)
    return found


def _have_usual_class(labelled: Flags, target: Values | None) -> Flags:
    """Find the rows whose class is also that of rows without a label, as a sum's rarely is."""
    if target is None:
        return np.zeros(len(labelled), bool)
    classes = np.unique(target.codes[~labelled])
    return np.isin(target.codes, classes) & (len(classes) <= MAX_LEVELS)


def _footnotes(columns: Sequence[Values], ends: Indices) -> Flags:
    """Find each file's last rows, as far as they have a single cell."""
    found = np.zeros(ends[-1], bool)
    if len(columns) < 3:
        return found
    for start, end in pairwise([0, *ends]):
        for row in range(end - 1, max(start, end - MAX_CLOSING_ROWS), -1):
            cells = [text for values in columns if (text := values.text_in(row))]
            if len(cells) != 1 or " " not in cells[0]:
                break
            found[row] = True
    return found


def _sums(numeric: Sequence[Values], ends: Indices) -> Flags:
    """Find each file's last row if, with no label, it holds the sums or means of the others."""
    found = np.zeros(ends[-1], bool)
    for start, end in pairwise([0, *ends]):
        if end - start < MIN_SUMMED:
            continue
        columns = (values.numbers(".")[start:end] for values in numeric)
        filled = [it for it in columns if it[-1] and np.isfinite(it[-2:]).all()]
        found[end - 1] = len(filled) > 1 and all(map(_ends_in_sum_or_mean, filled))
    return found


def _ends_in_sum_or_mean(numbers: NDArray[np.float64]) -> bool:
    above = numbers[:-1][np.isfinite(numbers[:-1])]
    last = numbers[-1]
    close = np.isclose(last, [above.sum(), above.mean()], rtol=1e-6)
    return bool(close.any()) and last not in above


def _closing_rows(
    values: Values, marks: Flags, users: Values | None, skipped: Flags, ends: Indices, odd: Flags
) -> Flags:
    """Find labels that stand only below a file's rows, or only below each user's.

    A category such as "Average" is not confined to those places. A label that may be a name,
    such as "Mean Street", or a rare category counts only if some row with it is `odd`.
    """
    rows = np.flatnonzero(marks[values.codes] & ~skipped)
    ordinary = np.flatnonzero(~marks[values.codes] & ~skipped)
    found = np.zeros(len(skipped), bool)
    if not len(rows) or len(rows) > len(ordinary):
        return found
    following = np.searchsorted(ordinary, rows)
    after, before = np.r_[ordinary, len(skipped)][following], ordinary[following - 1]
    closing = after >= ends[np.searchsorted(ends, rows, side="right")]
    if users is not None and users is not values:
        owners = users.codes
        grouped = 5 * np.count_nonzero(np.diff(owners[ordinary])) < len(ordinary)
        if grouped and len(rows) > 1:
            closing |= owners[after.clip(max=len(owners) - 1)] != owners[before]
    # A label repeated in consecutive rows is a category that the file is sorted by.
    repeated = (np.diff(rows) == 1) & (np.diff(values.codes[rows]) == 0)
    elsewhere = values.codes[np.r_[rows[~closing], rows[1:][repeated]]]
    rows = rows[~np.isin(values.codes[rows], elsewhere)]
    codes = values.codes[rows]
    plain = matching(values.lowered, _LABEL)[codes]
    qualified = matching(values.lowered, _QUALIFIED)[codes] & (not _is_free_text(values))
    statistics = np.unique(codes[matching(values.lowered, _STATISTIC_LABEL)[codes]])
    categories = values is not users and len(values.distinct) <= MAX_LEVELS
    certain = (plain.any() and not categories) or len(statistics) > 1
    if certain or (odd[rows] & (plain | qualified)).any():
        found[rows] = True
    return found


def _is_free_text(values: Values) -> bool:
    return bool(matching(values.lowered, r"\s\S+\s").sum() > len(values.codes) // 3)


def _subtotals(values: Values, odd: Flags) -> Flags:
    """Find labels that are clear wherever they stand, such as "Mean" among numbers.

    "North total" is one if the column also has "North", and has it more often. "Total knee"
    beside "knee" is not, unless some such row is `odd`.
    """
    labels = matching(values.lowered, r"^grand total\W*$")
    numeric = values.is_numeric
    if values.is_date or (values.mostly(numeric) and numeric.sum() > MIN_SUMMED):
        labels |= matching(values.lowered, _LABEL)
    qualified = matching(values.lowered, _QUALIFIED)
    if (qualified[values.codes] & odd).any():
        names, counts = values.lowered.to_pylist(), np.bincount(values.codes)
        known = dict(zip(names, counts, strict=True))
        for code in np.flatnonzero(qualified & (counts == 1)):
            rest = re.sub(rf"^({_SUMMARY})( for| of)?\W+|\W+({_SUMMARY})\W*$", "", names[code])
            labels[code] |= known.get(rest.strip("()"), 0) > 1
    return labels[values.codes]


def _summary_users(users: Values, usable: Flags) -> Flags:
    """A label with one row sums others up. With several, it may also be somebody's name."""
    counts = np.bincount(users.codes[usable], minlength=len(users.distinct))
    labels = matching(users.lowered, _LABEL)
    subtotals = matching(users.lowered, "^(sub|zwischen|sous)")
    several = labels & ~subtotals & (counts > 1)
    if several.any():
        raise InputError(
            f"{counts[several][0]:,} rows have the user {users.first(several)!r} in column "
            f"{users.name!r}; delete them if they sum up other rows, or else rename that user"
        )
    return labels[users.codes]
