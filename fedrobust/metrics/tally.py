"""Turns a stream of outputs into each user's value of each metric."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedrobust._util.errors import wrap_user_errors
from fedrobust.errors import InputError
from fedrobust.metrics.base import Metric, Sizes, Values
from fedrobust.models.tasks import Task

PENDING_BYTES = 32 << 20


class Tally:
    """Takes all the users' rows in order, in chunks that may span users.

    Statistics stay on their device until the end, or until they pass `PENDING_BYTES`.
    """

    def __init__(self, metrics: Sequence[Metric], task: Task, sizes: Sizes) -> None:
        self._metrics, self._task, self._sizes = metrics, task, np.asarray(sizes)
        self._ends = self._sizes.cumsum()
        self._values = {metric.name: np.full(len(sizes), np.nan) for metric in metrics}
        self._pending: dict[str, list[Tensor]] = {metric.name: [] for metric in metrics}
        self._bytes = self._rows_added = self._users_done = 0

    def add(self, outputs: Tensor, targets: Tensor) -> None:
        """Take the next examples. The caller may overwrite both tensors afterwards."""
        for metric in self._metrics:
            with wrap_user_errors(f"metric {metric.name}"):
                rows = rows_of(metric, outputs, targets, self._task)
            self._pending[metric.name].append(rows)
            self._bytes += rows.nbytes
        self._rows_added += len(targets)
        if self._bytes > PENDING_BYTES:
            self._finish_complete_users()

    def finish(self) -> dict[str, Values]:
        """Return each metric's values by user, with NaN where it is undefined."""
        assert self._rows_added == self._sizes.sum(), "the chunks must hold each row once"
        self._finish_complete_users()
        return self._values

    def _finish_complete_users(self) -> None:
        users = slice(self._users_done, int(self._ends.searchsorted(self._rows_added, "right")))
        sizes = self._sizes[users]
        if not (count := int(sizes.sum())):
            return
        self._users_done, self._bytes = users.stop, 0
        for metric in self._metrics:
            rows = torch.cat(self._pending[metric.name])
            self._pending[metric.name] = [rest := rows[count:].clone()]
            self._bytes += rest.nbytes
            with wrap_user_errors(f"metric {metric.name}"):
                self._values[metric.name][users] = metric.values(rows[:count].cpu().numpy(), sizes)


@torch.no_grad()
def rows_of(metric: Metric, outputs: Tensor, targets: Tensor, task: Task) -> Tensor:
    """Return the metric's statistics in memory of their own, and in a type that NumPy has."""
    rows = metric.statistics(_widened(outputs), targets, task)
    if not isinstance(rows, Tensor) or rows.shape[:1] != targets.shape[:1]:
        got = f"shape {tuple(rows.shape)}" if isinstance(rows, Tensor) else type(rows).__name__
        raise InputError(
            f"metric {metric.name}: statistics must return a tensor with a row for each of the "
            f"{len(targets)} examples; got {got}"
        )
    return _widened(rows).detach().clone()


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.dtype in (torch.bfloat16, torch.float16) else values
