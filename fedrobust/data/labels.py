"""Which task a data set's labels set. Their shape and type then tell it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.errors import require_choice
from fedrobust.errors import InputError

TASKS = ("classification", "regression", "multilabel", "sequence")
CLASSIFICATION, REGRESSION, MULTILABEL, SEQUENCE = TASKS
LABEL_TYPES = {
    CLASSIFICATION: np.int64,
    REGRESSION: np.float32,
    MULTILABEL: np.bool_,
    SEQUENCE: np.int64,
}
# Marks the places of a sequence that have no target, as in PyTorch.
PADDING = -100
MAX_CLASSES = 100_000
MAX_VOCABULARY = 1_000_000
FEW_VALUES = 20
SMALL_CLASS_NUMBERS = 128
# The usual marks of an unlabelled row, for a loss's `ignore_index`.
MARKERS = (255, 999, 9999, 65535)
# A fifth of the range is a thin tail if it holds less than this share of the rows.
THIN_TAIL = 0.04


def checked_labels(labels: NDArray[Any], owners: NDArray[Any], task: str | None) -> NDArray[Any]:
    """Return the labels in their task's type."""
    if labels.dtype.kind not in "biuf":
        raise InputError(f"labels must be class numbers or targets; got {labels.dtype}")
    if labels.dtype.kind == "f":
        _require(np.abs(labels) <= np.finfo(np.float32).max, labels, owners, "finite")
    task = task or (_task_of(labels) if labels.ndim == 1 else _task_of_rows(labels))
    require_choice("task", task, TASKS)
    if task == CLASSIFICATION and labels.ndim > 1:
        raise InputError(
            f"classification takes one class number a row, but y has shape {labels.shape}; pass "
            "y.argmax(1) for one-hot rows, or task='multilabel' or task='sequence'"
        )
    if task in (MULTILABEL, SEQUENCE) and labels.ndim == 1:
        raise InputError(f"the {task} task takes several labels a row; y has shape {labels.shape}")
    if task == CLASSIFICATION:
        wanted = f"class numbers from 0 to {MAX_CLASSES - 1:,}, unless task is regression"
        _require(are_class_numbers(labels), labels, owners, wanted)
    elif task == MULTILABEL:
        _require((labels == 0) | (labels == 1), labels, owners, "0 or 1 for multilabel")
    elif task == SEQUENCE:
        are_tokens = (labels >= 0) & (labels < np.int64(MAX_VOCABULARY)) & (labels % 1 == 0)
        wanted = f"tokens from 0 to {MAX_VOCABULARY - 1:,} or {PADDING} for padding"
        _require(are_tokens | (labels == PADDING), labels, owners, f"{wanted}, or set the task")
        if not are_tokens.any():
            raise InputError("every target is padding")
    return labels.astype(LABEL_TYPES[task], copy=False)


def task_of_checked(labels: NDArray[Any]) -> str:
    if labels.dtype.kind == "f":
        return REGRESSION
    if labels.ndim == 1:
        return CLASSIFICATION
    return MULTILABEL if labels.dtype.kind == "b" else SEQUENCE


def _require(
    valid: NDArray[np.bool_], labels: NDArray[Any], owners: NDArray[Any], wanted: str
) -> None:
    if not valid.all():
        place = np.unravel_index(valid.argmin(), valid.shape)
        raise InputError(
            f"row {place[0]} (user {owners[place[0]]}) has label {labels[place]}; "
            f"labels must be {wanted}"
        )


def _task_of_rows(labels: NDArray[Any]) -> str:
    if labels.dtype.kind != "f":
        return MULTILABEL if labels.dtype.kind == "b" else SEQUENCE
    if (labels != np.floor(labels)).any():
        return REGRESSION
    raise InputError(
        f"y has {labels.shape[1]} whole numbers a row, stored as floats; "
        "pass task='multilabel', task='regression' or task='sequence'"
    )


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
