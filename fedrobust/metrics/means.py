"""Metrics that average something over a user's targets."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedrobust._util.errors import require_count
from fedrobust.data.labels import PADDING, REGRESSION
from fedrobust.metrics.base import Rows, Sizes, Values, Vectorised
from fedrobust.metrics.grouping import ratio, user_sums
from fedrobust.metrics.outputs import (
    WITH_CLASSES,
    WITH_SOFTMAX,
    by_example,
    is_broken,
    is_wrong,
    logits,
    totals_and_counts,
)
from fedrobust.models.tasks import Task


class Mean(Vectorised):
    """A row is a total and a count, so that every target weighs the same."""

    def values(self, rows: Rows, sizes: Sizes) -> Values:
        return ratio(*user_sums(rows, sizes).T)


class Error(Mean):
    """The share of wrong classes, tokens or label entries; for regression, the mean of |f - y|."""

    name, higher_is_better, is_share = "error", False, True

    def statistics(self, outputs: Tensor, targets: Tensor, task: Task) -> Tensor:
        if task.kind == REGRESSION:
            misses = _distances(outputs, targets)
            return totals_and_counts(misses, torch.ones_like(misses, dtype=torch.bool))
        return totals_and_counts(is_wrong(outputs, targets, task), targets != PADDING)


class Accuracy(Mean):
    """The share of right classes, tokens or label entries."""

    name, higher_is_better, is_share, tasks = "accuracy", True, True, WITH_CLASSES

    def statistics(self, outputs: Tensor, targets: Tensor, task: Task) -> Tensor:
        return totals_and_counts(~is_wrong(outputs, targets, task), targets != PADDING)


class TopK(Mean):
    """The share of targets that are among the k classes with the largest outputs.

    As in scikit-learn, a tie goes to the later class, but between two classes to the first.
    """

    higher_is_better, is_share, tasks = True, True, WITH_SOFTMAX

    def __init__(self, k: int = 5) -> None:
        require_count("top_k's k", k)
        self.k = int(k)
        self.name = f"top_{self.k}"

    def statistics(self, outputs: Tensor, targets: Tensor, task: Task) -> Tensor:
        scores, true = logits(outputs, task), targets.long().clamp(min=0)[..., None]
        own, classes = scores.gather(-1, true), torch.arange(scores.shape[-1], device=true.device)
        wins_ties = classes > true if len(classes) > 2 else classes < true
        ahead = torch.where(wins_ties, scores >= own, scores > own).sum(-1, dtype=torch.int32)
        return totals_and_counts((ahead < self.k) & ~is_broken(outputs, task), targets != PADDING)


class Perplexity(Mean):
    """exp(-(1/n) sum_i log p(y_i)), over a user's n tokens or examples."""

    name, higher_is_better, tasks = "perplexity", False, WITH_SOFTMAX

    def statistics(self, outputs: Tensor, targets: Tensor, task: Task) -> Tensor:
        scores = logits(outputs, task).flatten(0, -2)
        losses = functional.cross_entropy(scores, targets.long().flatten(), reduction="none")
        losses = losses.view(targets.shape).double().nan_to_num(math.inf, math.inf)
        return totals_and_counts(losses, targets != PADDING)

    @np.errstate(over="ignore")
    def values(self, rows: Rows, sizes: Sizes) -> Values:
        return np.exp(super().values(rows, sizes))


class Rmse(Vectorised):
    """sqrt((1/n) sum_i (f_i - y_i)^2); with several amounts, the mean of that over the amounts."""

    name, higher_is_better, tasks = "rmse", False, (REGRESSION,)

    def statistics(self, outputs: Tensor, targets: Tensor, task: Task) -> Tensor:
        return by_example(_distances(outputs, targets).square())

    def values(self, rows: Rows, sizes: Sizes) -> Values:
        return np.sqrt(ratio(user_sums(rows, sizes), sizes[:, None])).mean(axis=1)


def _distances(outputs: Tensor, targets: Tensor) -> Tensor:
    # NaN would pass for "undefined", and drop the user from the statistics.
    return (outputs.double().view(targets.shape) - targets).abs().nan_to_num(math.inf, math.inf)
