"""Trains many users at once, each with a row of parameters of their own."""

import math
from abc import abstractmethod
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fedrobust.data.federation import concatenated_ranges
from fedrobust.models.state import ModelState
from fedrobust.training.path import CohortUpdate, TrainingPath
from fedrobust.training.schedule import Schedule
from fedrobust.training.threads import map_in_order

# Takes rows and example rates, both (users, batch), and moves that many leading parameter rows.
Step = Callable[[torch.Tensor, torch.Tensor], None]
_Group = tuple[slice, list[tuple[torch.Tensor, torch.Tensor]]]

GPU_BYTES_PER_GROUP = 1 << 30
LARGEST_GROUP = 1024


def group_size(budget: int, bytes_per_user: int, largest_cohort: int) -> int:
    return max(1, min(budget // bytes_per_user, largest_cohort, LARGEST_GROUP))


class Workspace(NamedTuple):
    """A row of parameters for each user of a group, and the step that moves them."""

    parameters: torch.Tensor
    step: Step


class BatchedPath(TrainingPath):
    """Cuts a cohort into groups that fit the cache or the card, and steps each group together.

    Users are sorted by their number of steps, so those still training are always a prefix.
    Several workspaces mean as many threads, which do not change the result.
    """

    workspaces: list[Workspace]

    @abstractmethod
    def pack(self, flat: torch.Tensor) -> torch.Tensor:
        """Turn the model's flat parameters into one row of a workspace."""

    @abstractmethod
    def unpack(self, row: torch.Tensor) -> torch.Tensor:
        """Undo `pack`."""

    def begin_group(self, parameters: torch.Tensor, start: torch.Tensor) -> None:
        parameters[:] = start

    def train(
        self, state: ModelState, schedule: Schedule, weights: NDArray[np.float64]
    ) -> CohortUpdate:
        capacity = len(self.workspaces[0].parameters)
        order = np.argsort(-schedule.steps, kind="stable")
        steps = schedule.steps[order]
        step_of_batch = concatenated_ranges(np.zeros_like(steps), steps)
        group_of_batch = np.repeat(np.arange(len(order)) // capacity, steps)
        moment = group_of_batch * steps[0] + step_of_batch
        batches = concatenated_ranges(schedule.first_batches[order], steps)
        batches = batches[np.argsort(moment, kind="stable")]
        active = np.unique(moment, return_counts=True)[1].tolist()
        rows = self._on_device(schedule.rows[batches]).split(active)
        rates = self._on_device(schedule.example_rates()[batches]).split(active)
        moments = zip(rows, rates, strict=True)
        start = self.pack(self._on_device(state.parameters))
        shares = self._on_device(weights[order].astype(np.float32))
        failed = np.zeros(len(order), bool)

        def train_group(space: Workspace, group: _Group) -> torch.Tensor:
            members, its_moments = group
            parameters = space.parameters[: len(order[members])]
            self.begin_group(parameters, start)
            for moment_rows, moment_rates in its_moments:
                space.step(moment_rows, moment_rates)
            changes = parameters.sub_(start)
            change = shares[members] @ changes
            if not math.isfinite(change.sum()):
                finite = changes.isfinite().all(dim=1)
                failed[order[members]] = ~finite.cpu().numpy()
                change = shares[members][finite] @ changes[finite]
            return change

        groups = (
            (slice(first, first + capacity), list(islice(moments, steps[first])))
            for first in range(0, len(order), capacity)
        )
        total = torch.zeros_like(start)
        for change in map_in_order(train_group, self.workspaces, groups):
            total += change
        summed = self.unpack(total).cpu().numpy()
        return CohortUpdate(ModelState(summed, np.zeros_like(state.buffers)), failed)

    def _on_device(self, array: NDArray[np.generic]) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)
