"""Trains a cohort in steps of one fixed shape. When a row's user is done, the next takes over."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedrobust._util.indices import Indices
from fedrobust.training.local_step import LocalStep, Tensors
from fedrobust.training.paths.base import Workload
from fedrobust.training.paths.batched import Beginning, Moment, Workspace, batch_keys, group_size
from fedrobust.training.paths.compiled import layout
from fedrobust.training.paths.compiled.dealing import IDLE, deal
from fedrobust.training.paths.cuda_graphs import card_memory
from fedrobust.training.paths.lanes import MEMORY_SHARE
from fedrobust.training.paths.vmap.model import Batches
from fedrobust.training.paths.vmap.norms import group_norm
from fedrobust.training.paths.vmap.ops import StandIns
from fedrobust.training.paths.vmap.stacked import StackedPath
from fedrobust.training.schedule import Schedule

# The largest user tends to have about twice the mean's steps, so this many fill a row.
USERS_PER_ROW = 2
# These fill a card, and more would only idle at the end of a round.
MAX_ROWS = 128
# A row's weights, their gradient in two forms, the operands, and Adam's moments and spare.
COPIES_PER_ROW = 7
STAND_INS: StandIns = {
    functional.group_norm: group_norm,
    functional.adaptive_avg_pool2d: layout.adaptive_avg_pool2d,
    Tensor.view: layout.view,
}


class DealtPath(StackedPath):
    """The workspace only gathers where users end. They train in `width` rows of their own."""

    name = "uncompiled step"

    def __init__(self, workload: Workload, stand_ins: StandIns | None = None) -> None:
        super().__init__(workload, {**STAND_INS, **(stand_ins or {})}, filters_last=True)
        size, budget = self.model.size, int(MEMORY_SHARE * card_memory(self.device))
        capacity = group_size(budget, 4 * size, workload.largest_cohort)
        per_row = 4 * COPIES_PER_ROW * size + 2 * self.activation_bytes()
        self.width = group_size(budget, per_row, min(math.ceil(capacity / USERS_PER_ROW), MAX_ROWS))

        self._parameters = torch.zeros(self.width, size, device=self.device)
        self._statistics = self.model.statistics.zeros(self.width)
        self._examples = self.examples.sample(self.batch_size).repeat(self.width, 1)
        self._rates = torch.zeros(self.width, self.batch_size, device=self.device)
        self._keys = torch.zeros(self.width, dtype=torch.int32, device=self.device)
        self._function, self._replay = self._pure_step, self._run
        ends = torch.zeros(capacity, size, device=self.device)
        statistics = self.model.statistics.zeros(capacity) if self.statistics else None
        self.workspaces = [Workspace(ends, self._differentiate, self._keys, statistics)]

    def timetables(
        self, schedule: Schedule, order: Indices, capacity: int
    ) -> Iterator[list[Moment]]:
        """A moment also names the rows whose users end with it, and those users."""
        rates, keys = schedule.example_rates(), batch_keys(schedule)
        for users in np.split(order, range(capacity, len(order), capacity)):
            batches, rows, last = deal(
                schedule.steps[users], schedule.first_batches[users], self.width
            )
            its_rates = rates[batches] * (batches != IDLE)[..., None]
            columns = map(self._on_device, (schedule.rows[batches], its_rates, keys[batches]))
            by_end, ending = np.argsort(last, kind="stable"), np.bincount(last).tolist()
            endings = (self._on_device(it).split(ending) for it in (rows[by_end], by_end))
            yield list(zip(*columns, *endings, strict=True))

    def train_users(
        self, space: Workspace, users: int, moments: list[Moment], begun: Beginning, step: LocalStep
    ) -> Tensors:
        starts = begun.starts
        ends = [it[:users] for it in (space.parameters, space.statistics) if it is not None]
        tables = [self._parameters, self._statistics][: len(starts)]
        for table, start in zip(tables, starts, strict=True):
            table.copy_(start)
        memory = step.init(tables[:1])
        for examples, rates, keys, rows, their_users in moments:
            self._keys.copy_(keys)
            space.step(examples, rates)
            step.finish(tables[:1], [self._descents], starts[:1], memory)
            if not len(rows):
                continue
            for end, table, start in zip(ends, tables, starts, strict=True):
                end.index_copy_(0, their_users, table.index_select(0, rows))
                table.index_copy_(0, rows, start.expand(len(rows), -1))
            for part in memory[0]:
                part.index_fill_(0, rows, 0)
        return ends

    def _differentiate(self, examples: Tensor, rates: Tensor) -> None:
        """Fill `_descents`, and move the running statistics."""
        self._examples.copy_(examples)
        self._rates.copy_(rates)
        self._replay()

    def _run(self) -> None:
        self._descents, statistics = self._function(*self._arguments())
        self._statistics.copy_(statistics)

    def _arguments(self) -> Tensors:
        batches = self.batches(self._examples, self._rates, self._keys)
        return [self._parameters, self._statistics, *batches]

    def _pure_step(self, parameters: Tensor, statistics: Tensor, *batches: Tensor) -> Tensors:
        """It changes no argument and knows no optimiser, so one compilation serves all."""
        descents, statistics = self.model.descents(
            self.model.views(parameters), statistics, Batches(*batches), self.precision
        )
        return [self.model.rows(descents), statistics]
