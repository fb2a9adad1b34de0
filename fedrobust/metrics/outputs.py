"""What the built-in metrics read from a model's outputs."""

import torch
from torch import Tensor

from fedrobust.data.labels import CLASSIFICATION, MULTILABEL, SEQUENCE
from fedrobust.models.loss import class_scores
from fedrobust.models.tasks import Task, is_single, overrides

WITH_CLASSES = CLASSIFICATION, MULTILABEL, SEQUENCE
WITH_SOFTMAX = CLASSIFICATION, SEQUENCE


def logits(outputs: Tensor, task: Task) -> Tensor:
    """Return a logit for each class on the last axis, or for each label."""
    return class_scores(outputs.contiguous()) if task.kind == CLASSIFICATION else outputs


def is_broken(outputs: Tensor, task: Task) -> Tensor:
    """Mark the targets whose output is not finite. A class may be ruled out by -inf, though."""
    if task.kind == MULTILABEL:
        return ~outputs.isfinite()
    if is_single(outputs):
        return ~outputs.flatten().isfinite()
    return ~outputs.amax(dim=-1).isfinite()


def is_wrong(outputs: Tensor, targets: Tensor, task: Task) -> Tensor:
    if task.kind in WITH_SOFTMAX and not (is_single(outputs) or overrides(task, "predictions")):
        largest, classes = outputs.max(dim=-1)  # the same as below, in one pass and half the time
        return (classes != targets) | ~largest.isfinite()
    return (task.predictions(outputs) != targets) | is_broken(outputs, task)


def by_example(values: Tensor) -> Tensor:
    """Give each example one row, whether it has one target or many."""
    return values.flatten(1) if values.ndim > 1 else values[:, None]


def totals_and_counts(values: Tensor, counted: Tensor) -> Tensor:
    """Return each example's sum of the counted values, and how many there are."""
    pairs = torch.stack([torch.where(counted, values, 0), counted], dim=-1)
    return pairs.sum(dim=1) if values.ndim > 1 else pairs
