"""Trains many users at once, each with a row of parameters of their own."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from fedrobust.data.federation import concatenated_ranges
from fedrobust.models.state import ModelState
from fedrobust.training.path import CohortUpdate, TrainingPath
from fedrobust.training.schedule import Schedule

# Takes rows and example rates, both (users, batch), and moves that many leading parameter rows.
Step = Callable[[torch.Tensor, torch.Tensor], None]

GPU_BYTES_PER_GROUP = 1 << 30
LARGEST_GROUP = 1024


def group_size(budget: int, bytes_per_user: int, largest_cohort: int) -> int:
    return max(1, min(budget // bytes_per_user, largest_cohort, LARGEST_GROUP))


class BatchedPath(TrainingPath):
    """Cuts a cohort into groups that fit the cache or the card, and steps each group together.

    Users are sorted by their number of steps, so those still training are always a prefix.
    """

    parameters: torch.Tensor
    step: Step

    @abstractmethod
    def pack(self, flat: torch.Tensor) -> torch.Tensor:
        """Turn the model's flat parameters into one row of `parameters`."""

    @abstractmethod
    def unpack(self, row: torch.Tensor) -> torch.Tensor:
        """Undo `pack`."""

    def begin_group(self, start: torch.Tensor, users: int) -> None:
        self.parameters[:users] = start

    def train(
        self, state: ModelState, schedule: Schedule, weights: NDArray[np.float64]
    ) -> CohortUpdate:
        capacity = len(self.parameters)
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
        total = torch.zeros_like(start)
        failed = np.zeros(len(order), bool)
        for first in range(0, len(order), capacity):
            users = order[first : first + capacity]
            self.begin_group(start, len(users))
            for _ in range(steps[first]):
                self.step(*next(moments))
            changes = self.parameters[: len(users)].sub_(start)
            group_shares = shares[first : first + capacity]
            change = group_shares @ changes
            if not change.sum().isfinite():
                finite = changes.isfinite().all(dim=1)
                failed[users] = ~finite.cpu().numpy()
                change = group_shares[finite] @ changes[finite]
            total += change
        summed = self.unpack(total).cpu().numpy()
        return CohortUpdate(ModelState(summed, np.zeros_like(state.buffers)), failed)

    def _on_device(self, array: NDArray[np.generic]) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)
