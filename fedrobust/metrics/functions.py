"""A user's plain function as a metric."""

import inspect
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrobust.data.labels import MULTILABEL, PADDING, REGRESSION, SEQUENCE
from fedrobust.errors import InputError
from fedrobust.metrics.base import Metric, Rows
from fedrobust.metrics.outputs import WITH_CLASSES, logits
from fedrobust.models.tasks import Task

PROBABILITIES = "y_score", "y_prob", "y_proba"


class FunctionMetric(Metric):
    """Calls `function(outputs, targets)` once for each user, with CPU tensors like a loss.

    A row is an output with its target after it, on the last axis.
    """

    def __init__(self, function: Callable[..., Any], name: str, task_kind: str) -> None:
        self.function, self.name, self.task_kind = function, name, task_kind
        self.is_share = bool(attribute(function, "is_share"))

    def statistics(self, outputs: Tensor, targets: Tensor, task: Task) -> Tensor:
        if outputs.numel() == targets.numel():
            return torch.stack([outputs, targets.reshape(outputs.shape).to(outputs)], dim=-1)
        return torch.cat([outputs, targets[..., None].to(outputs)], dim=-1)

    def value(self, rows: Rows) -> float:
        if self.task_kind != REGRESSION:
            rows = rows[(rows[..., -1] != PADDING).any(axis=tuple(range(1, rows.ndim - 1)))]
        result = self.call(rows) if len(rows) else None
        if result is None:
            return math.nan
        if isinstance(result, Tensor):
            result = result.detach().double().numpy()
        if isinstance(result, tuple | list) or np.asarray(result).dtype.kind not in "biuf":
            raise InputError(
                f"metric {self.name} must return a number; got {type(result).__name__}"
            )
        if (count := np.size(result)) != 1:
            raise InputError(f"metric {self.name} must return one number for a user; got {count}")
        return float(np.asarray(result).item())

    def call(self, rows: Rows) -> Any:
        both = torch.from_numpy(rows)
        if rows.shape[-1] == 2:
            return self.function(both[..., 0].contiguous(), both[..., 1].contiguous())
        return self.function(both[..., :-1].contiguous(), both[..., -1].long())


class ScikitMetric(FunctionMetric):
    """Calls `function(y_true, y_pred)` or `function(y_true, y_score)`, with NumPy arrays."""

    def __init__(self, function: Callable[..., Any], name: str, task_kind: str) -> None:
        super().__init__(function, name, task_kind)
        self.takes_probabilities = any(it in PROBABILITIES for it in _parameters(function)[1:2])
        if self.takes_probabilities:
            self.tasks = WITH_CLASSES
        # Until the function has been seen to work, every exception is a fault.
        self.is_tried = False

    def statistics(self, outputs: Tensor, targets: Tensor, task: Task) -> Tensor:
        if task.kind == REGRESSION:
            given = outputs
        elif not self.takes_probabilities:
            given = task.predictions(outputs)
        elif task.kind == MULTILABEL:
            given = outputs.double().sigmoid()
        else:
            given = logits(outputs, task).double().softmax(dim=-1)
            given = given[..., 1] if given.shape[-1] == 2 else given
        return super().statistics(given.double(), targets, task)

    def call(self, rows: Rows) -> Any:
        if self.task_kind == SEQUENCE:
            rows = rows[rows[..., -1] != PADDING]
        given, true = rows[..., 0] if rows.shape[-1] == 2 else rows[..., :-1], rows[..., -1]
        if self.task_kind != REGRESSION:
            true = true.astype(np.int64)
            given = given if self.takes_probabilities else given.astype(np.int64)
        # scikit-learn warns, or raises ValueError, for every user who lacks a class.
        undefined = [ValueError] if self.is_tried else []
        with warnings.catch_warnings(action="ignore"), suppress(*undefined):
            return self.function(true, given)
        return None


def from_function(function: Callable[..., Any], name: str, task_kind: str) -> FunctionMetric:
    """Wrap the function. It gets `name` only if it has none of its own, as a lambda has not."""
    own = attribute(function, "name") or attribute(function, "__name__") or type(function).__name__
    kind = ScikitMetric if _parameters(function)[:1] == ["y_true"] else FunctionMetric
    return kind(function, name if own == "<lambda>" else own, task_kind)


def attribute(function: Callable[..., Any], name: str) -> Any:
    """Return None if neither the function has it, nor the one that it is a `partial` of."""
    if isinstance(function, partial) and not hasattr(function, name):
        return attribute(function.func, name)
    return getattr(function, name, None)


def _parameters(function: Callable[..., Any]) -> list[str]:
    with suppress(ValueError):  # compiled functions, such as torch.dist, have no signature
        return list(inspect.signature(function).parameters)
    return []
