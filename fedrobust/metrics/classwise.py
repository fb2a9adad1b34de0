"""Metrics in which a rare class weighs as much as a common one."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedrobust.data.labels import CLASSIFICATION, MULTILABEL, PADDING
from fedrobust.metrics.base import Rows, Sizes, Values, Vectorised
from fedrobust.metrics.grouping import defined_means, label_groups, macro_means, owners_of, ratio
from fedrobust.metrics.outputs import WITH_CLASSES, by_example, is_broken, is_wrong, logits
from fedrobust.models.tasks import Task

NO_CLASS = -1


class BalancedError(Vectorised):
    """The mean, over the classes that a user has, of the share of each that is missed.

    With several labels, the mean of that over the labels.
    """

    name, higher_is_better, is_share, tasks = "balanced_error", False, True, WITH_CLASSES

    def statistics(self, outputs: Tensor, targets: Tensor, task: Task) -> Tensor:
        """Return the class and whether it is missed, by example, token and label."""
        wrong = is_wrong(outputs, targets, task)
        pairs = torch.stack([by_example(targets.int()), by_example(wrong.int())], dim=-1)
        return pairs.unsqueeze(1 if task.kind == MULTILABEL else 2)

    def values(self, rows: Rows, sizes: Sizes) -> Values:
        users, labels = len(sizes), rows.shape[2]
        groups = label_groups(sizes, labels)[:, None]
        each = macro_means(groups, rows[..., 0], rows[..., 1], users * labels)
        return defined_means(each.reshape(users, labels))


class F1(Vectorised):
    """2 TP / (2 TP + FP + FN) of class 1; with more classes or labels, the mean over them.

    One that a user neither has nor is predicted to have is left out. With none left, F1 is
    undefined.
    """

    name, higher_is_better, is_share, tasks = "f1", True, True, WITH_CLASSES

    def statistics(self, outputs: Tensor, targets: Tensor, task: Task) -> Tensor:
        """Return the true and the predicted class of each target, where they count."""
        true, wrong = targets.int(), is_wrong(outputs, targets, task)
        if task.kind == MULTILABEL or logits(outputs, task).shape[-1] == 2:
            positive = torch.stack([true == 1, (true == 1) ^ wrong], dim=-1)
            labels = torch.arange(outputs.shape[-1], dtype=torch.int32, device=true.device)
            pairs = torch.where(
                positive, labels[:, None] if task.kind == MULTILABEL else 1, NO_CLASS
            )
        else:
            predicted = task.predictions(outputs).masked_fill(is_broken(outputs, task), NO_CLASS)
            pairs = torch.stack([true, predicted.int()], dim=-1)
        return pairs.masked_fill((true == PADDING)[..., None], NO_CLASS)

    def values(self, rows: Rows, sizes: Sizes) -> Values:
        # Of the times that a class is named, as true or as predicted, F1 is the share that agree.
        agree = rows[..., :1] == rows[..., 1:]
        owners = owners_of(sizes).reshape(-1, *[1] * (rows.ndim - 1))
        return macro_means(owners, rows, agree, len(sizes))


class Auc(Vectorised):
    """The chance that a positive example outscores a negative one, where a tie counts as half.

    With more classes or labels, the mean over those that a user has both sides of, each against
    the rest. It is undefined for a user with one class.
    """

    name, higher_is_better, is_share, tasks = "auc", True, True, (CLASSIFICATION, MULTILABEL)

    def statistics(self, outputs: Tensor, targets: Tensor, task: Task) -> Tensor:
        """Return a score and a side, 1 or 0, for each example and class."""
        # Probabilities, or float32, would round confident outputs into ties.
        scores, true = logits(outputs, task).double(), by_example(targets.long())
        if task.kind == MULTILABEL:
            sides = true
        elif scores.shape[1] == 2:
            scores, sides = scores.diff(), true
        else:
            scores = scores.log_softmax(dim=1)
            sides = functional.one_hot(true[:, 0].clamp(min=0), scores.shape[1])
        worst = torch.where(sides == 1, -math.inf, math.inf)
        scores = torch.where(by_example(is_broken(outputs, task)), worst, scores)
        return torch.stack([scores, sides.masked_fill(true == PADDING, NO_CLASS).double()], dim=-1)

    def values(self, rows: Rows, sizes: Sizes) -> Values:
        users, labels = len(sizes), rows.shape[1]
        groups, sides = label_groups(sizes, labels), rows[..., 1]
        negatives, positives = (
            np.bincount(groups[sides == side], minlength=users * labels) for side in (0, 1)
        )
        pairs = negatives * positives
        kept = pairs[groups] > 0
        groups, sides = groups[kept], sides[kept]
        # One whole number orders the entries by group, and within it by score.
        levels, ranks = np.unique(rows[..., 0][kept], return_inverse=True)
        keys = groups * len(levels) + ranks
        low, high = (np.sort(keys[sides == side]) for side in (0, 1))
        beaten = (low.searchsorted(high, "left") + low.searchsorted(high, "right")) / 2
        theirs = high // len(levels)
        beaten -= low.searchsorted(theirs * len(levels))  # those are in earlier groups
        wins = np.bincount(theirs, beaten, users * labels)
        return defined_means(ratio(wins, pairs).reshape(users, labels))
