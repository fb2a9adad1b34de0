"""The general batched path: any model that `torch.vmap` can run with a weight set per user."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from fedrobust.training.paths.base import BatchNorm, UnsupportedError, Workload
from fedrobust.training.paths.batched import GPU_BYTES_PER_GROUP, Step, Workspace, group_size
from fedrobust.training.paths.cuda_graphs import GraphedStep
from fedrobust.training.paths.vmap import attention
from fedrobust.training.paths.vmap.stacked import StackedPath

CPU_BYTES_PER_GROUP = 16 << 20
# Past these the loop is as fast on a CPU, with its fused attention, LSTM and convolutions.
MIN_USERS_ON_CPU = 4
MAX_ACTIVATION_BYTES_ON_CPU = 512 << 10
GRU_USERS = 4


class VmappedPath(StackedPath):
    name = "batched PyTorch"

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, stand_ins={}, filters_last=False)
        on_gpu = self.device.type == "cuda"
        if workload.format_1 and self._is_newer_than_format_1():
            raise UnsupportedError("these runs were begun on another path")
        activations = self.activation_bytes()
        per_user, cohort = 2 * (4 * self.model.size + activations), workload.largest_cohort
        if on_gpu:
            capacity = group_size(GPU_BYTES_PER_GROUP, per_user, cohort)
        else:
            capacity = self._users_on_cpu(activations, per_user, cohort)
        self._keys = torch.zeros(capacity, dtype=torch.int32, device=self.device)
        self._parameters = torch.zeros(capacity, self.model.size, device=self.device)
        self._statistics = self.model.statistics.zeros(capacity)
        keys = self._keys if self.model.needs_stand_ins else None
        statistics = self._statistics if self.statistics else None
        self.workspaces = [Workspace(self._parameters, self._graphed(self._step), keys, statistics)]

    @contextmanager
    def descents(
        self, space: Workspace, rows: Tensor, rates: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        table, fill = self._table_of_descents
        fill(rows, rates)
        yield self._parameters[: len(rows)], table[: len(rows)]

    @cached_property
    def _table_of_descents(self) -> tuple[Tensor, Step]:
        """Plain steps do without it."""
        table = torch.zeros_like(self._parameters)

        def fill(rows: Tensor, rates: Tensor) -> None:
            _, descents = self._descend(rows, rates)
            torch._foreach_copy_(self.model.views(table[: len(rows)]), descents)

        return table, self._graphed(fill)

    def _step(self, rows: Tensor, rates: Tensor) -> None:
        torch._foreach_sub_(*self._descend(rows, rates))

    def _descend(self, rows: Tensor, rates: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Move the running statistics, and return the parameters with their descents."""
        users = len(rows)
        views, statistics = self.model.views(self._parameters[:users]), self._statistics[:users]
        batches = self.batches(rows, rates, self._keys[:users])
        descents, after = self.model.descents(views, statistics, batches, self.precision)
        if self.statistics:
            statistics.copy_(after)
        return views, descents

    def _graphed(self, step: Step) -> Step:
        if self.device.type != "cuda":
            return step
        return GraphedStep(step, len(self._parameters), self.batch_size, self.device)

    def _users_on_cpu(self, activations: int, per_user: int, cohort: int) -> int:
        """Return how many users step together, where that is faster than the loop."""
        users = group_size(CPU_BYTES_PER_GROUP, per_user, cohort)
        if torch.gru in self.model.replaced:
            return max(users, min(GRU_USERS, cohort))
        convolves = any(isinstance(it, nn.modules.conv._ConvNd) for it in self.module.modules())
        if convolves and self.statistics:
            raise UnsupportedError("on a CPU, the loop is as fast at convolutions with BatchNorm")
        if activations > MAX_ACTIVATION_BYTES_ON_CPU or users < MIN_USERS_ON_CPU:
            raise UnsupportedError("the steps are too large, or the users too few, for that to pay")
        return users

    def _is_newer_than_format_1(self) -> bool:
        newer = {torch.gru, *attention.STAND_INS}
        if self.device.type == "cuda":
            newer.add(torch.lstm)
        has_norm = any(isinstance(part, BatchNorm) for part in self.module.modules())
        return has_norm or bool(newer & self.model.replaced)
