"""Whether labels are class numbers or regression targets."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.errors import require_choice
from fedrobust.errors import InputError

CLASSIFICATION, REGRESSION = TASKS = ("classification", "regression")
MAX_CLASSES = 100_000
FEW_VALUES = 20
SMALL_CLASS_NUMBERS = 128
# The usual marks of an unlabelled row, for a loss's `ignore_index`.
MARKERS = (255, 999, 9999, 65535)
# A fifth of the range is a thin tail if it holds less than this share of the rows.
THIN_TAIL = 0.04


def checked_labels(labels: NDArray[Any], owners: NDArray[Any], task: str | None) -> NDArray[Any]:
    """Return int64 class numbers or float32 targets."""
    if labels.dtype.kind not in "biuf":
        raise InputError(f"labels must be class numbers or targets; got {labels.dtype}")
    valid, wanted = np.abs(labels) <= np.finfo(np.float32).max, "finite"
    if valid.all():
        task = task or _task_of(labels)
        require_choice("task", task, TASKS)
    if valid.all() and task == CLASSIFICATION:
        valid = are_class_numbers(labels)
        wanted = f"class numbers from 0 to {MAX_CLASSES - 1:,}, unless task is regression"
    if not valid.all():
        row = valid.argmin()
        raise InputError(
            f"row {row} (user {owners[row]}) has label {labels[row]}; labels must be {wanted}"
        )
    return labels.astype(np.int64 if task == CLASSIFICATION else np.float32, copy=False)


def are_class_numbers(labels: NDArray[Any]) -> NDArray[np.bool_]:
    return (labels >= 0) & (labels < np.int64(MAX_CLASSES)) & (labels == np.floor(labels))


def task_of_images(labels: NDArray[Any]) -> str | None:
    """In a file of images, small integers are classes, however few of them one writer used."""
    small = labels.dtype.kind in "iu" and (labels < SMALL_CLASS_NUMBERS).all()
    return CLASSIFICATION if small else None


def _task_of(labels: NDArray[Any]) -> str:
    floats = labels.dtype.kind == "f"
    if floats and (labels != np.floor(labels)).any():
        return REGRESSION
    values, counts = np.unique(labels, return_counts=True)
    values = values.astype(np.float64)
    if _look_like_targets(values, len(labels)):
        return REGRESSION
    if not are_class_numbers(values).all():
        return CLASSIFICATION  # and the caller names the row that is out of range
    # Whoever stores classes as floats counts them from 0, and uses most of them.
    counted = values[0] == 0 and 2 * len(values) > values[-1]
    if _look_like_classes(values, counts) and (counted or not floats):
        return CLASSIFICATION
    raise InputError(
        f"the labels are {len(values):,} different whole numbers from {values[0]:.0f} to "
        f"{values[-1]:.0f}, which could be classes or amounts; "
        "pass task='classification' or task='regression'"
    )


def _look_like_targets(values: NDArray[np.float64], rows: int) -> bool:
    """Regression targets rarely repeat, and lie where no numbering of classes would."""
    if len(values) <= max(FEW_VALUES, rows / 2):
        return False
    return bool(values[0] > len(values) or values[1] < 0 or values[-1] >= MAX_CLASSES)


def _look_like_classes(values: NDArray[np.float64], counts: NDArray[np.intp]) -> bool:
    """Class numbers fill a range that starts near 0. Targets thin out towards its ends."""
    if len(values) > 1 and values[-1] in MARKERS and _look_like_classes(values[:-1], counts[:-1]):
        return True
    span = values[-1] + 1
    small = span <= SMALL_CLASS_NUMBERS
    if small and len(values) <= FEW_VALUES:
        return True
    if values[0] > span / 10:
        return False
    fifths, _ = np.histogram(values, bins=5, range=(0, span), weights=counts / counts.sum())
    thin_start, thin_end = fifths[[0, -1]] < THIN_TAIL
    present = len(values) / span
    if thin_start or thin_end:
        # Classes that are numbered by frequency have one thin end, but nearly all occur.
        return bool(small and present >= 0.9 and thin_start != thin_end)
    return bool(small or present >= 0.5)
