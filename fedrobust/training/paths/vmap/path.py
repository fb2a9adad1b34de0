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
# Past these the loop is as fast on a CPU, with its fused attention, norms, LSTM and convolutions.
MIN_USERS_ON_CPU = 4
MIN_USERS_WITH_BATCH_NORM_ON_CPU = 12
MAX_ACTIVATION_BYTES_ON_CPU = 512 << 10
# The loop has no fused GRU, and pays for a dozen operations at each position. So sequences of any
# length gain, until a batch's state or the model is so large that arithmetic outweighs that.
MAX_GRU_STATE = 4096
MAX_GRU_MODEL_BYTES = 1 << 20
MAX_GRUS_ON_CPU = 16
CPU_BYTES_PER_GROUP_OF_GRUS = 80 << 20


class VmappedPath(StackedPath):
    name = "batched PyTorch"

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, stand_ins={}, filters_last=False)
        if workload.format_1 and self._is_newer_than_format_1():
            raise UnsupportedError("these runs were begun on another path")
        capacity = self._users_in_a_group(workload.largest_cohort)
        self._keys = torch.zeros(capacity, dtype=torch.int32, device=self.device)
        self._parameters = torch.zeros(capacity, self.model.size, device=self.device)
        self._views: dict[int, list[Tensor]] = {}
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
        if users not in self._views:
            self._views[users] = self.model.views(self._parameters[:users])
        views, statistics = self._views[users], self._statistics[:users]
        batches = self.batches(rows, rates, self._keys[:users])
        descents, after = self.model.descents(views, statistics, batches, self.precision)
        if self.statistics:
            statistics.copy_(after)
        return views, descents

    def _graphed(self, step: Step) -> Step:
        if self.device.type != "cuda":
            return step
        return GraphedStep(step, len(self._parameters), self.batch_size, self.device)

    def _users_in_a_group(self, cohort: int) -> int:
        activations = self.activation_bytes()
        per_user = 2 * (4 * self.model.size + activations)
        if self.device.type == "cuda":
            return group_size(GPU_BYTES_PER_GROUP, per_user, cohort)
        if activations > MAX_ACTIVATION_BYTES_ON_CPU and self._is_a_small_gru():
            return group_size(CPU_BYTES_PER_GROUP_OF_GRUS, per_user, min(cohort, MAX_GRUS_ON_CPU))
        if self.statistics and self._convolves():
            raise UnsupportedError("on a CPU, the loop is as fast at convolutions with BatchNorm")
        users = group_size(CPU_BYTES_PER_GROUP, per_user, cohort)
        fewest = MIN_USERS_WITH_BATCH_NORM_ON_CPU if self.statistics else MIN_USERS_ON_CPU
        if activations > MAX_ACTIVATION_BYTES_ON_CPU or users < fewest:
            raise UnsupportedError("the steps are too large, or the users too few, for that to pay")
        return users

    def _is_a_small_gru(self) -> bool:
        layers = [part for part in self.module.modules() if isinstance(part, nn.RNNBase)]
        is_small = 4 * self.model.size <= MAX_GRU_MODEL_BYTES and all(
            isinstance(layer, nn.GRU) and self.batch_size * layer.hidden_size <= MAX_GRU_STATE
            for layer in layers
        )
        return bool(layers) and is_small and not self._convolves()

    def _convolves(self) -> bool:
        return any(isinstance(part, nn.modules.conv._ConvNd) for part in self.module.modules())

    def _is_newer_than_format_1(self) -> bool:
        newer = {torch.gru, *attention.STAND_INS}
        if self.device.type == "cuda":
            newer.add(torch.lstm)
        has_norm = any(isinstance(part, BatchNorm) for part in self.module.modules())
        return has_norm or bool(newer & self.model.replaced)
