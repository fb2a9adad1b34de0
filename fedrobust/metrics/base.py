"""The interface of a metric."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedrobust.data.labels import TASKS
from fedrobust.models.tasks import Task

Rows = NDArray[Any]
Sizes = NDArray[np.intp]
Values = NDArray[np.float64]


class Metric(ABC):
    """One number for each user, which becomes a column of the results.

    A user with examples 1 to n gets `value([s_1, ..., s_n])`, where s_i is the row that
    `statistics` gives example i. A row depends on its example alone, so the value is the same
    however the examples are batched.

    Attributes:
        name: The name of the column.
        higher_is_better: Which end of the users' values is the good one.
        is_share: Whether values lie between 0 and 1, and are shown in %.
        tasks: The kinds of task that it suits; by default, all.

    Examples:
        >>> import torch
        >>> from fedrobust.models.tasks import TASKS
        >>> class LargestMiss(Metric):
        ...     name, higher_is_better, tasks = "largest_miss", False, ("regression",)
        ...
        ...     def statistics(self, outputs, targets, task):
        ...         return (outputs - targets).abs()
        ...
        ...     def value(self, rows):
        ...         return rows.max()
        >>> outputs, targets = torch.tensor([1.0, 5.0, 2.0]), torch.tensor([2.0, 2.0, 2.5])
        >>> rows = LargestMiss().statistics(outputs, targets, TASKS["regression"]())
        >>> LargestMiss().values(rows.numpy(), np.array([2, 1]))
        array([3. , 0.5])
    """

    name: str
    higher_is_better: bool
    is_share: bool = False
    tasks: tuple[str, ...] = TASKS

    @abstractmethod
    def statistics(self, outputs: Tensor, targets: Tensor, task: Task) -> Tensor:
        """Return a row for each example, of any shape. Keep it small: a user's rows are all held.

        Args:
            outputs: Logits or log-probabilities, in the model's own shape and perhaps on a GPU.
                For regression, predictions in the data's units and the shape of the targets.
            targets: Except in regression, -100 marks padding and rows to ignore.
            task: Has `kind`, and `predictions(outputs)`.
        """

    @abstractmethod
    def value(self, rows: Rows) -> float:
        """Return the value of one user's rows, or NaN where it is undefined."""

    def values(self, rows: Rows, sizes: Sizes) -> Values:
        """Return the value of each user, who have `sizes` consecutive rows. Override for speed."""
        ends = sizes.cumsum()
        each = [self.value(rows[start:end]) for start, end in zip(ends - sizes, ends, strict=True)]
        return np.array(each, dtype=np.float64)


class Vectorised(Metric):
    """A metric that works out all users' values at once."""

    @abstractmethod
    def values(self, rows: Rows, sizes: Sizes) -> Values: ...

    def value(self, rows: Rows) -> float:
        return float(self.values(rows, np.array([len(rows)]))[0])
