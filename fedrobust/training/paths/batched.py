"""Trains many users at once, each with a row of parameters of their own."""

from abc import abstractmethod
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from fedrobust._util.arrays import ModelState
from fedrobust._util.randomness import fold_in
from fedrobust.data.federation import concatenated_ranges
from fedrobust.training.local_step import LocalStep
from fedrobust.training.paths.base import RESIDENT_DEVICES, TrainingPath
from fedrobust.training.paths.threads import map_in_order
from fedrobust.training.requests import CohortUpdate, Weights
from fedrobust.training.schedule import Schedule

# Takes rows and example rates, both (users, batch), and moves that many leading parameter rows.
Step = Callable[[torch.Tensor, torch.Tensor], None]
_Moments = list[tuple[torch.Tensor, ...]]

GPU_BYTES_PER_GROUP = 1 << 30
LARGEST_GROUP = 1024


def group_size(budget: int, bytes_per_user: int, largest_cohort: int) -> int:
    return max(1, min(budget // bytes_per_user, largest_cohort, LARGEST_GROUP))


class Workspace(NamedTuple):
    """A row of parameters for each user of a group, and the step that moves them.

    `keys` is where the step wants an int32 for each user's (seed, round, step), if it draws any.
    """

    parameters: torch.Tensor
    step: Step
    keys: torch.Tensor | None = None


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
        """Undo `pack`, along the last axis."""

    def overwrite(self, parameters: torch.Tensor, values: torch.Tensor) -> None:
        """Set the leading rows of a workspace."""
        parameters[:] = values

    def train(self, state: ModelState, schedule: Schedule, weights: Weights) -> CohortUpdate:
        capacity = len(self.workspaces[0].parameters)
        order = np.argsort(-schedule.steps, kind="stable")
        steps = schedule.steps[order]
        step_of_batch = concatenated_ranges(np.zeros_like(steps), steps)
        group_of_batch = np.repeat(np.arange(len(order)) // capacity, steps)
        moment = group_of_batch * steps[0] + step_of_batch  # batches of one moment step together
        by_moment = np.argsort(moment, kind="stable")
        batches = concatenated_ranges(schedule.first_batches[order], steps)[by_moment]
        active = np.unique(moment, return_counts=True)[1].tolist()
        rows = self._on_device(schedule.rows[batches]).split(active)
        rates = self._on_device(schedule.example_rates()[batches]).split(active)
        columns = [rows, rates]
        if self.workspaces[0].keys is not None:
            keys = fold_in(np.repeat(schedule.keys[order], steps), step_of_batch)[by_moment]
            columns.append(self._on_device(keys.astype(np.int32)).split(active))
        moments = zip(*columns, strict=True)
        start, places = self.pack(self._on_device(state.parameters)), self._on_device(order)
        failed = torch.zeros(len(order), dtype=torch.bool, device=self.device)
        each = start.new_empty(len(order) if weights is None else 0, len(state.parameters))
        shares = None if weights is None else self._on_device(weights[order].astype(np.float32))

        def train_group(space: Workspace, group: tuple[slice, _Moments]) -> torch.Tensor | int:
            members, its_moments = group
            parameters = space.parameters[: len(order[members])]
            self.overwrite(parameters, start)
            self._take_steps(space, its_moments, start, schedule.step)
            changes = parameters.sub_(start)
            broken = ~changes.sum(dim=1).isfinite()
            # On a GPU, asking whether there are any would mean waiting for it.
            if self.device.type in RESIDENT_DEVICES or broken.any():
                failed.index_copy_(0, places[members], broken)
                changes.masked_fill_(broken[:, None], 0)
            if shares is not None:
                return shares[members] @ changes
            each.index_copy_(0, places[members], self.unpack(changes))
            return 0

        groups = (
            (slice(first, first + capacity), list(islice(moments, steps[first])))
            for first in range(0, len(order), capacity)
        )
        total = torch.zeros_like(start)
        for change in map_in_order(train_group, self.workspaces, groups):
            total += change
        moved = each if weights is None else self.unpack(total)
        still = np.zeros((*moved.shape[:-1], len(state.buffers)))
        return CohortUpdate(ModelState(self.handed_over(moved), still), self.handed_over(failed))

    def _take_steps(
        self, space: Workspace, moments: _Moments, start: torch.Tensor, step: LocalStep
    ) -> None:
        if step.is_plain:
            for moment in moments:
                self._step_once(space, *moment)
            return
        # The paths take plain steps in place, so the gradient is read off from the move.
        group = space.parameters[: len(moments[0][0])]
        saved, velocities = torch.empty_like(group), torch.zeros_like(group)
        for moment in moments:
            users = len(moment[0])
            parameters, before = group[:users], saved[:users].copy_(group[:users])
            self._step_once(space, *moment)
            descent = torch.sub(before, parameters, out=parameters)
            step.finish([before], [descent], [start], [velocities[:users]])
            self.overwrite(parameters, before)

    def _step_once(
        self, space: Workspace, rows: torch.Tensor, rates: torch.Tensor, *keys: torch.Tensor
    ) -> None:
        if space.keys is not None:
            space.keys[: len(rows)] = keys[0]
        space.step(rows, rates)

    def _on_device(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, device=self.device)
